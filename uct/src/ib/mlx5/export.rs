//! Regions that one process exports, and another on the same adapter imports.

use std::sync::Arc;

use ucs::envelope::Format;
use ucs::{Result, error, log};

use super::issuer::{Issuer, Key};
use crate::ib::key::IbKey;
use crate::{Access, IoVec, LocalKey, Region, Registration};

pub(crate) const FORMAT: Format = Format { name: "exported region", magic: *b"UEm", version: 1 };

ucs::record! {
    /// What an importer needs.
    pub(crate) struct Handle {
        start: u64,
        len: u64,
        access: u8,
        vhca_id: u16,
        index: u32,
        secret: [u8; 32],
    }
}

impl Handle {
    pub(super) fn new(
        memory: IoVec,
        access: Access,
        vhca_id: u16,
        index: u32,
        secret: [u8; 32],
    ) -> Self {
        let (start, len) = (memory.base.addr() as u64, memory.len as u64);
        Self { start, len, access: access.bits(), vhca_id, index, secret }
    }

    pub(super) fn pack(&self) -> Vec<u8> {
        FORMAT.pack(self)
    }
}

/// Another process's memory under a key of ours, which dies with this or with the export.
struct Imported {
    alias: Key,
    flush_key: u32,
    memory: IoVec,
    access: Access,
}

impl Registration for Imported {
    fn pack_key(&self, out: &mut Vec<u8>) {
        let key = IbKey { flush_rkey: Some(self.flush_key), ..IbKey::plain(self.alias.value()) };
        key.pack(self.memory, self.access, out);
    }

    fn local_key(&self) -> LocalKey {
        LocalKey(self.alias.value())
    }

    fn export(&self) -> Result<Vec<u8>> {
        Err(error!(Unsupported, "an imported region cannot be exported again"))
    }
}

pub(super) fn import(issuer: &Arc<Issuer>, exported: &[u8]) -> Result<Region> {
    let Handle { start, len, access, vhca_id, index, secret } = FORMAT.unpack(exported)?;
    if index >> 24 != 0 || start.checked_add(len).is_none() {
        return Err(FORMAT.malformed("its key or its range is impossible"));
    }
    let alias = issuer.alias(vhca_id, index, secret).map_err(|why| {
        why.context("cannot import the region, which may be gone or on another adapter")
    })?;
    log!(Debug, "imported key {:#x}: alias of index {index:#x} of vhca {vhca_id}", alias.value());
    let memory =
        IoVec { base: std::ptr::without_provenance_mut(start as usize), len: len as usize };
    let (access, flush_key) = (Access::from_bits_truncate(access), issuer.flush_key());
    Ok(Region::new(memory, Box::new(Imported { alias, flush_key, memory, access })))
}
