//! A mapping as our own workers open it to their peers: every access is checked here.
#![allow(unsafe_code)]

use std::sync::{Arc, PoisonError, RwLock};

use ucs::Status;
use uct::{Access, IoVec, Span};

use super::Pages;

/// The low and high words of a key. The high one is zero if the caller chose the key.
pub(crate) type WindowKey = (u64, u64);

pub(crate) struct Window {
    pub(crate) key: WindowKey,
    /// What peers call its first byte.
    start: u64,
    access: Access,
    /// `None` once closed. Each access holds the read lock, so closing waits for it to end.
    open: RwLock<Option<(IoVec, Option<Arc<Pages>>)>>,
}

impl Window {
    /// # Safety
    /// Until it is closed, `memory` is valid for `access`, and references to it tolerate that.
    /// `pages`, if given, hold that memory.
    pub(super) unsafe fn new(
        key: WindowKey,
        start: u64,
        access: Access,
        memory: IoVec,
        pages: Option<Arc<Pages>>,
    ) -> Self {
        Self { key, start, access, open: RwLock::new(Some((memory, pages))) }
    }

    pub(super) fn close(&self) {
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = None;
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
        if !self.access.contains(right) {
            return Err(Status::Rejected);
        }
        let last_offset = (memory.len as u64).checked_sub(len);
        let offset = address.checked_sub(self.start).filter(|&offset| Some(offset) <= last_offset);
        let base = memory.base.wrapping_add(offset.ok_or(Status::OutOfRange)? as usize);
        visit(IoVec { base, len: len as usize }, pages.as_ref())
    }

    /// Runs `access` on `len` bytes at `address`, if the window gives `right` to them.
    #[inline]
    pub(crate) fn with<T>(
        &self,
        right: Access,
        address: u64,
        len: u64,
        access: impl FnOnce(Span<'_>) -> Result<T, Status>,
    ) -> Result<T, Status> {
        // SAFETY: promised to `new`, and the window cannot close meanwhile.
        self.enter(right, address, len, |memory, _| access(unsafe { Span::new(memory) }))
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
