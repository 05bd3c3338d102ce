//! Memory that peers can put to, get from and apply atomics to.
#![allow(unsafe_code)]

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use ucs::{Result, error};
use uct::{Access, IoVec, MemoryKind, Span};

use super::mapped::Origin;
use super::{Mapped, Pages};
use crate::{AtomicMode, Context};

/// What a [`Mapping`] is for. By default peers may do everything to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct MapOptions {
    pub(super) access: Access,
    pub(super) local_write: bool,
    pub(super) atomics: Option<AtomicMode>,
    pub(super) key: Option<u64>,
    pub(super) symmetric: bool,
    pub(super) exportable: bool,
    pub(super) on_demand: bool,
    kind: Option<MemoryKind>,
}

impl Default for MapOptions {
    fn default() -> Self {
        Self::new(Access::all())
    }
}

impl MapOptions {
    /// Peers with the key have `access`.
    pub fn new(access: Access) -> Self {
        let (atomics, key, kind) = (None, None, None);
        let (symmetric, exportable, on_demand) = (false, false, false);
        Self { access, local_write: true, atomics, key, symmetric, exportable, on_demand, kind }
    }

    /// The kind of memory to allocate, in place of the host's. Of borrowed memory, the kind that
    /// it is, so that the driver need not be asked.
    pub fn kind(self, kind: MemoryKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// What makes its atomics, in place of `UCX_ATOMIC_MODE`.
    pub fn atomics(self, mode: AtomicMode) -> Self {
        Self { atomics: Some(mode), ..self }
    }

    /// The key for [`RemoteKey::chosen`](crate::RemoteKey::chosen). It is needed with
    /// [`KeyMode::Caller`](crate::KeyMode::Caller), and otherwise ignored.
    pub fn key(self, key: u64) -> Self {
        Self { key: Some(key), ..self }
    }

    /// A hint that peers which map in the same order should get keys that
    /// [compare](crate::RemoteKey::compare) equal. Such keys can be guessed.
    pub fn symmetric(self) -> Self {
        Self { symmetric: true, ..self }
    }

    /// A hint that it will be [exported](Mapping::export).
    pub fn exportable(self) -> Self {
        Self { exportable: true, ..self }
    }

    /// A hint that an adapter should pin its pages only as they are used.
    pub fn on_demand(self) -> Self {
        Self { on_demand: true, ..self }
    }

    /// For borrowed memory that this process may only read. Peers then may only read it too, and
    /// nothing may be received into it.
    pub fn read_only(self) -> Self {
        Self { access: self.access & Access::READ, local_write: false, ..self }
    }
}

/// Memory that peers with its [key](Self::pack_key) can reach. Clones are handles to the same
/// mapping. Its key dies when the last of them, and of its ranges, is dropped.
///
/// Peers may write to it at any time, so it offers copies and atomics but no reference to its
/// bytes. A copy that races with a write sees a mix of old and new bytes.
///
/// ```compile_fail,E0277
/// fn bytes(mapping: &ucp::Mapping) -> &[u8] {
///     AsRef::<[u8]>::as_ref(mapping)
/// }
/// ```
/// ```compile_fail,E0608
/// fn first(mapping: &ucp::Mapping) -> u8 {
///     mapping.range(0..1).unwrap()[0]
/// }
/// ```
/// Nor do its atomics outlive it:
/// ```compile_fail,E0515
/// fn word(mapping: ucp::Mapping) -> &'static std::sync::atomic::AtomicU64 {
///     mapping.atomic_u64(0).unwrap()
/// }
/// ```
#[derive(Clone)]
pub struct Mapping(pub(crate) Arc<Mapped>);

impl Context {
    /// Allocates and maps `len` zeroed bytes. Peers on this host reach host memory with plain
    /// loads and stores.
    pub fn map(&self, len: usize, options: MapOptions) -> Result<Mapping> {
        // SAFETY: there is no fixed address.
        unsafe { self.map_at(None, len, options) }
    }

    /// # Safety
    /// Whatever is mapped `at` that address may be replaced.
    pub(crate) unsafe fn map_at(
        &self,
        at: Option<*mut u8>,
        len: usize,
        options: MapOptions,
    ) -> Result<Mapping> {
        // SAFETY: the caller vouches for the address, and the pages are not borrowed.
        unsafe {
            let origin = match self.device(options.kind.unwrap_or_default())? {
                None => {
                    Origin::Allocated(Pages::allocate(self.domains(), len, options.access, at)?)
                }
                Some(_) if at.is_some() => {
                    return Err(error!(Unsupported, "device memory cannot have a fixed address"));
                }
                Some(device) => {
                    let allocation = device.cuda.allocate(device.kind, len)?;
                    Origin::AllocatedOn(device, allocation)
                }
            };
            Mapped::new(self, origin, Some(&options)).map(Mapping)
        }
    }

    /// Maps `bytes`, which the mapping then owns.
    pub fn map_owned(&self, bytes: Vec<u8>, options: MapOptions) -> Result<Mapping> {
        if let Some(kind) = options.kind.filter(|&kind| kind != MemoryKind::Host) {
            return Err(error!(InvalidParam, "a vector is not {kind} memory"));
        }
        let origin = Origin::Adopted(Pages::adopt(bytes));
        // SAFETY: it is not borrowed.
        unsafe { Mapped::new(self, origin, Some(&options)) }.map(Mapping)
    }

    /// Maps `len` bytes of the caller's at `base`, which may be on a device. Safe code cannot:
    ///
    /// ```compile_fail,E0133
    /// fn map(context: &ucp::Context, bytes: &mut [u8]) {
    ///     context.map_borrowed(bytes.as_mut_ptr(), bytes.len(), Default::default());
    /// }
    /// ```
    ///
    /// # Safety
    /// The bytes are initialised. They stay readable, and writable unless `options` are
    /// [`read_only`](MapOptions::read_only), until the mapping, its clones and its ranges are
    /// dropped. No reference to them exists while a peer or the mapping writes them, and no
    /// mutable one while one reads them. They are all of one kind: that which `options` state, or
    /// else that which [`memory_kind`](Self::memory_kind) finds.
    pub unsafe fn map_borrowed(
        &self,
        base: *mut u8,
        len: usize,
        options: MapOptions,
    ) -> Result<Mapping> {
        let memory = IoVec { base, len };
        let origin = match self.device(options.kind.map_or_else(|| self.memory_kind(base), Ok)?)? {
            Some(device) => Origin::BorrowedOn(device, memory),
            None => Origin::Borrowed(memory),
        };
        // SAFETY: the caller makes the same promise.
        unsafe { Mapped::new(self, origin, Some(&options)) }.map(Mapping)
    }
}

impl Mapping {
    /// What peers call its first byte: its address, or 0 with
    /// [`Addressing::Offset`](crate::Addressing::Offset).
    pub fn start(&self) -> u64 {
        self.0.start
    }

    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.0.memory.len
    }

    /// Its first byte. For an imported mapping, that is an address in another process.
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.memory.base
    }

    /// What kind of memory it is.
    pub fn kind(&self) -> MemoryKind {
        self.0.device.as_ref().map_or(MemoryKind::Host, |device| device.kind)
    }

    /// Whether an adapter makes peers' atomics on it. They are then not atomic with respect to
    /// [`atomic_u64`](Self::atomic_u64), so apply your own through an endpoint to yourself.
    pub fn has_adapter_atomics(&self) -> bool {
        self.0.atomics.is_some()
    }

    /// The key, for a peer's [`Endpoint::unpack_key`](crate::Endpoint::unpack_key).
    #[must_use]
    pub fn pack_key(&self) -> Vec<u8> {
        self.0.pack_key()
    }

    #[inline]
    fn span(&self) -> Result<Span<'_>> {
        if self.0.imported {
            return Err(error!(Unsupported, "only an adapter can reach an imported mapping"));
        }
        if self.0.device.is_some() {
            return Err(error!(Unsupported, "only copies can reach {} memory", self.kind()));
        }
        // SAFETY: the mapping owns the memory or was promised it, and gives out no reference.
        Ok(unsafe { Span::new(self.0.memory) })
    }

    /// Copies out the bytes at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match &self.0.device {
            // SAFETY: the mapping owns the memory or was promised it.
            Some(device) => unsafe { device.read(self.0.memory, offset, bytes) },
            None => Ok(self.span()?.read(offset as u64, bytes)?),
        }
    }

    /// Copies `bytes` in at `offset`, or fails with `OutOfRange`.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match &self.writable()?.0.device {
            // SAFETY: as for `read`, and it is writable.
            Some(device) => unsafe { device.write(self.0.memory, offset, bytes) },
            None => Ok(self.span()?.write(offset as u64, bytes)?),
        }
    }

    /// The aligned 32-bit word at `offset`.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> Result<&AtomicU32> {
        Ok(self.writable()?.span()?.word32(offset as u64)?)
    }

    /// The aligned 64-bit word at `offset`.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> Result<&AtomicU64> {
        Ok(self.writable()?.span()?.word64(offset as u64)?)
    }

    #[inline]
    fn writable(&self) -> Result<&Self> {
        if self.0.writable { Ok(self) } else { Err(error!(Rejected, "the mapping is read-only")) }
    }

    /// Some of its bytes, to send from or receive into with no further registration.
    ///
    /// # Errors
    /// `OutOfRange` unless it has them.
    pub fn range(&self, range: Range<usize>) -> Result<MappedRange> {
        if range.start > range.end || range.end > self.size() {
            let size = self.size();
            return Err(error!(OutOfRange, "{range:?} is not within a mapping of {size} bytes"));
        }
        let memory = IoVec { base: self.as_ptr().wrapping_add(range.start), len: range.len() };
        Ok(MappedRange { mapped: self.0.clone(), memory })
    }
}

impl fmt::Debug for Mapping {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Mapping({:#x}, {} bytes, {:?})", self.start(), self.size(), self.0.access)
    }
}

/// A part of a [`Mapping`], as the buffer of an operation. It keeps the mapping alive.
#[derive(Clone)]
pub struct MappedRange {
    pub(crate) mapped: Arc<Mapped>,
    pub(crate) memory: IoVec,
}

impl MappedRange {
    /// Its length in bytes.
    pub fn size(&self) -> usize {
        self.memory.len
    }
}

impl fmt::Debug for MappedRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MappedRange({:p}, {} bytes)", self.memory.base, self.memory.len)
    }
}
