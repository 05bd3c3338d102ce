//! Memory that peers map, so that put, get and atomics are plain loads and stores.
//!
//! An allocation is a file of its own: one page that describes it, then the data. A peer opens
//! the file through `/proc`, which needs nothing of the owner, and believes the key only if that
//! page agrees. Freeing empties the whole file, which both revokes the key and returns the memory
//! even while peers keep it mapped.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering, fence};

use memmap2::MmapRaw;
use rustix::fs::{self, FallocateFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::param::page_size;
use ucs::codec::Field;
use ucs::envelope::Format;
use ucs::sys::{Descriptor, Namespace};
use ucs::{Error, OsContext, Result, Status, error};

use super::segment;
use crate::memory::{Extent, Span, Target};
use crate::{Access, Allocation, IoVec, Region, Registration, RemoteKey};

pub(crate) const KEY: Format = Format { name: "shm key", magic: *b"UKs", version: 1 };
const FILE_NAME: &str = "ucr-allocation";
/// In the first page: a word that is nonzero while the allocation lives, then its extent.
const EXTENT_OFFSET: u64 = 8;

ucs::record! {
    pub(crate) struct Key {
        namespace: Namespace,
        pid: u32,
        fd: u32,
        extent: Extent,
    }
}

/// An allocation's file, mapped.
pub(crate) struct Attachment {
    pages: MmapRaw,
    data: IoVec,
}

impl Attachment {
    pub(crate) fn base(&self) -> *mut u8 {
        self.data.base
    }

    fn map(file: &impl AsFd, writable: bool) -> Result<Self> {
        let pages = segment::map(file.as_fd(), writable)?;
        let Some(len) = pages.len().checked_sub(page_size()) else { return Err(revoked()) };
        Ok(Self { data: IoVec { base: pages.as_mut_ptr().wrapping_add(page_size()), len }, pages })
    }

    fn description(&self) -> Span<'_> {
        // SAFETY: the first page is mapped, and is written only through the owner's mapping.
        unsafe { Span::new(IoVec { base: self.pages.as_mut_ptr(), len: page_size() }) }
    }

    #[inline]
    fn alive(&self) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned and not empty. Where it is read-only, the word
        // sees only relaxed loads, which do not write.
        unsafe { AtomicU64::from_ptr(self.pages.as_mut_ptr().cast()) }
    }

    #[inline]
    fn check_alive(&self) -> Result<(), Status> {
        if self.alive().load(Ordering::Relaxed) == 0 { Err(Status::InvalidAddress) } else { Ok(()) }
    }

    /// Runs `access`, and fails if the allocation was freed before it had ended. The mapping is
    /// read-only unless the key gives the right to write.
    #[inline(always)]
    pub(crate) fn with<T>(
        &self,
        access: impl FnOnce(Span<'_>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.check_alive()?;
        // SAFETY: `data` is mapped for as long as `self`, and the interface checked the rights.
        let result = access(unsafe { Span::new(self.data) })?;
        // Pairs with the fence in `Owned::revoke`: a read that saw the file emptied sees this too.
        fence(Ordering::Acquire);
        self.check_alive().map(|()| result)
    }
}

struct Owned {
    attachment: Attachment,
    file: Descriptor,
    key: Key,
}

impl Registration for Owned {
    fn pack_key(&self, out: &mut Vec<u8>) {
        KEY.seal(out, |out| self.key.append_to(out));
    }

    fn revoke(&self) {
        self.attachment.alive().store(0, Ordering::Relaxed);
        // Pairs with the fence in `Attachment::with`.
        fence(Ordering::SeqCst);
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        self.revoke();
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // On failure the memory lasts until the last peer has unmapped it.
        let _ = fs::fallocate(&self.file, punch, 0, self.attachment.pages.len() as u64);
    }
}

pub(super) fn allocate(len: usize, access: Access) -> Result<Allocation> {
    // A sparse file of any size can be made, and would fail only as its pages are touched. The
    // kernel judges private memory at once, so ask it about the same amount.
    drop(crate::memory::private_pages(len)?);
    let file = crate::memory::create_file(FILE_NAME, page_size() + len)?;
    let attachment = Attachment::map(&file, true)?;
    let memory = attachment.data;
    let extent = Extent::new(ucs::sys::random(), memory, access);
    let mut packed = [0; Extent::SIZE];
    extent.put(&mut &mut packed[..]);
    attachment.description().write(EXTENT_OFFSET, &packed)?;
    // Relaxed: whatever carries the key to a peer orders this before the peer's loads.
    attachment.alive().store(1, Ordering::Relaxed);

    let (namespace, pid) = (Namespace::pid(), std::process::id());
    let key = Key { namespace, pid, fd: file.as_raw_fd() as u32, extent };
    let region = Region::new(memory, Box::new(Owned { attachment, file, key }));
    // SAFETY: the registration owns the mapping, which nothing else refers to.
    Ok(unsafe { Allocation::new(region) })
}

fn revoked() -> Error {
    error!(
        InvalidAddress,
        "the key names no live allocation: it was freed, or its owner has exited"
    )
}

/// Opens a peer's descriptor, unless its number has come to mean something else, which merely
/// opening might disturb.
fn open_allocation(key: &Key, writable: bool) -> Result<OwnedFd> {
    let path = format!("/proc/{}/fd/{}", key.pid, key.fd);
    let handle = match fs::open(&path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()) {
        Err(Errno::NOENT) => return Err(revoked()),
        opened => opened.doing(format_args!("opening {path}"))?,
    };
    let pinned = format!("/proc/self/fd/{}", handle.as_raw_fd());
    let name = fs::readlink(&pinned, Vec::new()).doing(format_args!("examining {path}"))?;
    if !name.to_bytes().starts_with(format!("/memfd:{FILE_NAME}").as_bytes()) {
        return Err(revoked());
    }
    let mode = if writable { OFlags::RDWR } else { OFlags::RDONLY };
    fs::open(&pinned, mode | OFlags::CLOEXEC, Mode::empty()).doing(format_args!("opening {path}"))
}

pub(super) fn unpack_key(packed: &[u8]) -> Result<RemoteKey> {
    let key: Key = KEY.unpack(packed)?;
    Namespace::pid().check_shared_with(key.namespace, "PID")?;
    let extent = key.extent;
    let writable = Access::from_bits_truncate(extent.access) & !Access::READ != Access::empty();
    let attachment = Attachment::map(&open_allocation(&key, writable)?, writable)?;
    let mut described = [0; Extent::SIZE];
    attachment.description().read(EXTENT_OFFSET, &mut described)?;
    if attachment.check_alive().is_err() || Extent::from_exact(&described) != Some(extent) {
        return Err(revoked());
    }
    Ok(RemoteKey { extent, target: Target::Mapped(attachment) })
}
