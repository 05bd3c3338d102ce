//! The few userfaultfd requests that we make, from `<linux/userfaultfd.h>`.
#![allow(unsafe_code)]

use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, opcode};

use crate::{OsContext, Result};

const USER_MODE_ONLY: libc::c_int = 1;
const API_VERSION: u64 = 0xaa;
/// Write-protect mode, and the events of remapping, removing and unmapping.
const FEATURES: u64 = 1 | 1 << 2 | 1 << 3 | 1 << 6;
const MODE_WRITE_PROTECT: u64 = 2;

const API: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 0x3f);
const REGISTER: Opcode = opcode::read_write::<[u64; 4]>(0xaa, 0);
const WRITE_PROTECT: Opcode = opcode::read_write::<[u64; 3]>(0xaa, 6);

const EVENT_REMAP: u8 = 0x14;
const EVENT_REMOVE: u8 = 0x15;
const EVENT_UNMAP: u8 = 0x16;
const EVENT_SIZE: usize = 32;

/// A userfaultfd that reports changes to mappings, and never has a fault to serve: its ranges are
/// in write-protect mode, and nothing is ever protected.
pub(super) struct Userfault(OwnedFd);

impl Userfault {
    pub(super) fn open() -> Result<Self> {
        let open = |flags: libc::c_int| {
            let flags = flags | libc::O_CLOEXEC | libc::O_NONBLOCK;
            // SAFETY: the call takes no pointer.
            let fd = unsafe { libc::syscall(libc::SYS_userfaultfd, flags) };
            // SAFETY: the descriptor is new, so nothing else owns it.
            (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as _) })
        };
        // The flag spares us the need for privilege, but Linux knows it only from 5.11.
        let fd = open(USER_MODE_ONLY).or_else(|| open(0)).ok_or_else(io::Error::last_os_error);
        let userfault = Self(fd.doing("opening a userfaultfd")?);
        (userfault.request(API, &mut [API_VERSION, FEATURES, 0]))
            .doing("asking userfaultfd for unmap events and write-protect mode")?;
        Ok(userfault)
    }

    fn request<const N: usize>(&self, code: Opcode, words: &mut [u64; N]) -> io::Result<()> {
        // SAFETY: each caller passes as many words as its code states, and none is a pointer that
        // the kernel follows.
        match unsafe { libc::ioctl(self.0.as_raw_fd(), code as _, words.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Asks for the events of `pages`. Fails if another userfaultfd has them.
    pub(super) fn register(&self, pages: Range<usize>) -> Result<()> {
        let mut words = [pages.start as u64, pages.len() as u64, MODE_WRITE_PROTECT, 0];
        self.request(REGISTER, &mut words).doing("watching memory with userfaultfd")
    }

    /// Whether the event of every change that has begun has been read.
    ///
    /// The kernel answers `EAGAIN` to this request while one has not, before it looks at the
    /// range. An empty range is then refused as invalid.
    #[inline]
    pub(super) fn is_settled(&self) -> bool {
        let answer = self.request(WRITE_PROTECT, &mut [0; 3]);
        answer.is_err_and(|error| error.raw_os_error() == Some(libc::EINVAL))
    }

    /// Sleeps until there may be an event.
    pub(super) fn wait(&self) {
        // After a failure the caller reads, and so learns whether it matters.
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
    }

    /// Reads some events, which lets the threads that caused them go on. It does not allocate.
    pub(super) fn read(&self, mut changed: impl FnMut(Range<usize>)) -> Result<(), Errno> {
        let mut events = [0; 32 * EVENT_SIZE];
        let len = match rustix::io::read(&self.0, &mut events) {
            Err(Errno::AGAIN | Errno::INTR) => 0,
            result => result?,
        };
        for event in events[..len].as_chunks::<EVENT_SIZE>().0 {
            let word = |index: usize| u64::from_ne_bytes(event.as_chunks().0[index]) as usize;
            match event[0] {
                EVENT_REMOVE | EVENT_UNMAP => changed(word(1)..word(2)),
                // What lay at the destination has an unmap event of its own.
                EVENT_REMAP => changed(word(1)..word(1).saturating_add(word(3))),
                _ => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::{Duration, Instant};

    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

    /// The kernel does not document this, and the cache depends on it.
    #[test]
    fn an_unmapping_is_unsettled_until_its_event_is_read() {
        let (userfault, len) = (super::Userfault::open().unwrap(), rustix::param::page_size());
        // SAFETY: a new mapping replaces nothing.
        let page = unsafe {
            mmap_anonymous(std::ptr::null_mut(), len, ProtFlags::READ, MapFlags::PRIVATE)
        };
        let page = page.unwrap().expose_provenance();
        userfault.register(page..page + len).unwrap();
        assert!(userfault.is_settled());
        // SAFETY: the page is ours, and nothing refers to it.
        let unmapping = std::thread::spawn(move || unsafe { munmap(page as _, len) });
        let start = Instant::now();
        let wait = || {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::yield_now();
        };
        while userfault.is_settled() {
            wait();
        }
        let mut changed = None;
        while changed.is_none() {
            assert!(!userfault.is_settled());
            userfault.read(|range| changed = Some(range)).unwrap();
            wait();
        }
        unmapping.join().unwrap().unwrap();
        assert_eq!((changed, userfault.is_settled()), (Some(page..page + len), true));
    }
}
