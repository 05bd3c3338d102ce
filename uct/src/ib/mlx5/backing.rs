//! The pinned memory behind a registration, and the one builder of the keys over it.
#![allow(unsafe_code)]

use std::sync::Arc;

use ucs::{Result, error, log};

use super::command::Rights;
use super::domain::Shared;
use super::issuer::Key;
use super::layout::Shape;
use crate::ib::verbs::MemoryRegion;
use crate::{IoVec, RegisterParams};

/// How often a piece is registered anew because the kernel gave it a key that was revoked lately.
const REPEATS: usize = 64;

/// A range of memory, registered in the pieces that its shape names.
pub(super) struct Backing {
    shape: Shape,
    pieces: Vec<MemoryRegion>,
    shared: Arc<Shared>,
}

/// A key to make over a backing.
#[derive(Clone, Copy)]
pub(super) struct KeySpec {
    /// What the log calls it.
    pub(super) kind: &'static str,
    pub(super) rights: Rights,
    /// What its users add to every address.
    pub(super) offset: u32,
    /// The index that it must have.
    pub(super) index: Option<u32>,
}

impl KeySpec {
    pub(super) fn new(kind: &'static str, rights: Rights) -> Self {
        Self { kind, rights, offset: 0, index: None }
    }
}

impl Backing {
    /// Registers each piece of `shape`, with `flags` beyond those of `params`, or none of them.
    ///
    /// # Safety
    /// As for [`MemoryDomain::register`](crate::MemoryDomain::register), of the shape's range,
    /// whose provenance is exposed.
    pub(super) unsafe fn pin(
        shared: &Arc<Shared>,
        shape: Shape,
        params: &RegisterParams,
        flags: u32,
    ) -> Result<Self> {
        let register = |index| {
            let range = shape.piece(index);
            let base = std::ptr::with_exposed_provenance_mut(range.start as usize);
            let memory = IoVec { base, len: (range.end - range.start) as usize };
            // Each is held until the next is made, so that the next gets another index.
            let mut rejected = Vec::new();
            loop {
                // SAFETY: the piece lies inside the range that the caller vouches for.
                let piece = unsafe { shared.adapter.register(memory, params, flags) }?;
                if !shared.issuer.is_revoked(piece.rkey()) {
                    return Ok(piece);
                }
                if rejected.len() == REPEATS {
                    return Err(error!(
                        ExceedsLimit,
                        "the kernel keeps giving out keys that were revoked lately"
                    ));
                }
                rejected.push(piece);
            }
        };
        let pieces = shared.crew.make(shape.range().start as usize, shape.count(), register)?;
        Ok(Self { shape, pieces, shared: shared.clone() })
    }

    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    /// The region, if one covers all of the range.
    pub(super) fn whole(&self) -> Option<&MemoryRegion> {
        self.pieces.first().filter(|_| self.pieces.len() == 1)
    }

    /// Makes a key over all of the range. It must be dropped before this is.
    pub(super) fn derive(&self, spec: KeySpec) -> Result<Key> {
        let (issuer, shape, kind) = (&self.shared.issuer, self.shape, spec.kind);
        let (alignment, limit) =
            (issuer.capabilities.atomic_alignment, issuer.capabilities.max_entries);
        let layout = shape.layout(spec.offset.into(), alignment, limit).ok_or_else(|| {
            error!(ExceedsLimit, "the {kind} key of {shape} needs more than {limit} entries")
        })?;
        let pieces: Vec<_> = self.pieces.iter().map(MemoryRegion::lkey).collect();
        let key = (issuer.key(&layout, &pieces, spec.rights, spec.index))
            .map_err(|why| why.context(format_args!("making the {kind} key of {shape}")))?;
        let (value, entries, offset) = (key.value(), layout.entries.len(), spec.offset);
        log!(Debug, "{kind} key {value:#x}: KSM of {entries} entries, offset {offset}, {shape}");
        Ok(key)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.shared.crew.release(std::mem::take(&mut self.pieces));
    }
}
