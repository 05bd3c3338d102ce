//! A mapping as our own workers open it to their peers: every access is checked here.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex, PoisonError, RwLock};

use ucs::Status;
use uct::{Access, Atomic, IoVec, Span};

use super::{Device, Pages};
use crate::data::Staged;

/// The low and high words of a key. The high one is zero if the caller chose the key.
pub(crate) type WindowKey = (u64, u64);

pub(crate) struct Window {
    pub(crate) key: WindowKey,
    /// What peers call its first byte.
    start: u64,
    access: Access,
    /// `None` once closed. Each access holds the read lock, so closing waits for it to end.
    open: RwLock<Option<(IoVec, Option<Arc<Pages>>)>>,
    device: Option<Device>,
    /// The transfers whose copies outlast an access. Atomics on a device take turns by this lock.
    staged: Mutex<Vec<Arc<Staged>>>,
}

impl Window {
    /// # Safety
    /// Until it is closed, `memory` is valid for `access`, and references to it tolerate that.
    /// `pages`, if given, hold that memory. It is the host's unless `device` is given.
    pub(super) unsafe fn new(
        key: WindowKey,
        start: u64,
        access: Access,
        memory: IoVec,
        pages: Option<Arc<Pages>>,
        device: Option<Device>,
    ) -> Self {
        let open = RwLock::new(Some((memory, pages)));
        Self { key, start, access, open, device, staged: Mutex::default() }
    }

    pub(super) fn close(&self) {
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = None;
        let mut staged = self.staged.lock().unwrap_or_else(PoisonError::into_inner);
        staged.drain(..).for_each(|staged| staged.end());
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.device.is_some()
    }

    pub(super) fn is_open(&self) -> bool {
        self.open.read().unwrap_or_else(PoisonError::into_inner).is_some()
    }

    #[inline]
    fn enter<T>(
        &self,
        right: Access,
        address: u64,
        len: u64,
        visit: impl FnOnce(IoVec, Option<&Arc<Pages>>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        let (memory, pages) = open.as_ref().ok_or(Status::InvalidAddress)?;
        let offset = self.access.admit((self.start, memory.len as u64), right, (address, len))?;
        let base = memory.base.wrapping_add(offset as usize);
        visit(IoVec { base, len: len as usize }, pages.as_ref())
    }

    /// Runs `access` on `len` bytes at `address`, if the window gives `right` to them and they
    /// are the host's.
    #[inline]
    pub(crate) fn with<T>(
        &self,
        right: Access,
        address: u64,
        len: u64,
        access: impl FnOnce(Span<'_>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        self.enter(right, address, len, |memory, _| match self.device {
            // SAFETY: promised to `new`, and the window cannot close meanwhile.
            None => access(unsafe { Span::new(memory) }),
            Some(_) => Err(Status::Unsupported),
        })
    }

    /// Applies `atomic` to the word at `address`, if the window allows it.
    #[inline]
    pub(crate) fn apply(&self, address: u64, atomic: Atomic) -> Result<u64, Status> {
        let Some(device) = &self.device else {
            return self
                .with(Access::ATOMIC, address, atomic.width as u64, |span| span.apply(0, atomic));
        };
        self.enter(Access::ATOMIC, address, atomic.width as u64, |word, _| {
            let _turn = self.staged.lock().unwrap_or_else(PoisonError::into_inner);
            // SAFETY: promised to `new`, and the window cannot close meanwhile.
            unsafe { device.apply(word, atomic) }.map_err(|cause| cause.status())
        })
    }

    /// Checks like [`with`](Self::with), and begins a transfer of those bytes of a device, which
    /// is to use only `right`. Closing the window ends it.
    pub(crate) fn stage(
        &self,
        right: Access,
        address: u64,
        len: u64,
    ) -> Result<Arc<Staged>, Status> {
        self.enter(right, address, len, |memory, _| {
            // SAFETY: promised to `new`, and `close` will find it in the list.
            let new =
                unsafe { Staged::new(self.device.clone().ok_or(Status::Unsupported)?, memory) };
            let mut staged = self.staged.lock().unwrap_or_else(PoisonError::into_inner);
            if staged.len() == staged.capacity() {
                staged.retain(|staged| Arc::strong_count(staged) > 1);
            }
            staged.push(new.clone());
            Ok(new)
        })
    }

    /// Checks like [`with`](Self::with). If the library owns the memory, returns those bytes and
    /// the pages that keep them valid even after the window has closed.
    pub(crate) fn lend(
        &self,
        right: Access,
        address: u64,
        len: u64,
    ) -> Result<Option<(IoVec, Arc<Pages>)>, Status> {
        self.enter(right, address, len, |memory, pages| Ok(pages.map(|p| (memory, p.clone()))))
    }
}
