//! Memory keys, and the walk from a key and an address to memory.

use std::collections::HashMap;

use super::dma::Extent;
use crate::protocol::{Buffer, Id, access};

/// How many indirect keys may lie between a key and memory, itself included.
pub(super) const MAX_INDIRECTION: u8 = 4;
/// Automatic indexes lie below the reserve.
pub(super) const RESERVE_BASE: u32 = 0x80_0000;
const FIRST_INDEX: u32 = 0x1000;

pub(super) struct Key {
    pub vhca: u16,
    pub index: u32,
    pub tag: u8,
    pub pd: Id,
    pub start: u64,
    pub length: u64,
    pub rights: u32,
    /// 0 for a region.
    pub depth: u8,
    /// The access key that other functions must show.
    pub password: Option<[u8; 32]>,
    pub backing: Backing,
}

pub(super) enum Backing {
    Region {
        memory: Extent,
        on_demand: bool,
    },
    Fixed {
        log_entry_size: u8,
        entries: Vec<Entry>,
    },
    /// Bound and freed by work requests.
    Umr(Option<Entry>),
    Alias(Id),
}

#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub key: Id,
    pub tag: u8,
    pub address: u64,
    pub byte_count: u32,
}

impl Key {
    pub(super) fn value(&self) -> u32 {
        self.index << 8 | u32::from(self.tag)
    }
}

#[derive(Default)]
struct Function {
    by_index: HashMap<u32, Id>,
    /// Reused first, newest first, which is the worst case for a stale key.
    freed: Vec<u32>,
    issued: u32,
    /// The kernel gives each region the next tag.
    last_tag: u8,
}

#[derive(Default)]
pub(super) struct Keys {
    keys: HashMap<Id, Key>,
    functions: HashMap<u16, Function>,
}

impl Keys {
    pub(super) fn get(&self, id: Id) -> Option<&Key> {
        self.keys.get(&id)
    }

    pub(super) fn get_mut(&mut self, id: Id) -> &mut Key {
        self.keys.get_mut(&id).expect("a live key")
    }

    pub(super) fn at(&self, vhca: u16, index: u32) -> Option<(Id, &Key)> {
        let id = *self.functions.get(&vhca)?.by_index.get(&index)?;
        Some((id, &self.keys[&id]))
    }

    pub(super) fn next_index(&mut self, vhca: u16) -> u32 {
        let function = self.functions.entry(vhca).or_default();
        function.freed.pop().unwrap_or_else(|| {
            function.issued += 1;
            FIRST_INDEX + function.issued
        })
    }

    pub(super) fn next_tag(&mut self, vhca: u16) -> u8 {
        let function = self.functions.entry(vhca).or_default();
        function.last_tag = function.last_tag.wrapping_add(1);
        function.last_tag
    }

    pub(super) fn insert(&mut self, id: Id, key: Key) {
        self.functions.entry(key.vhca).or_default().by_index.insert(key.index, id);
        self.keys.insert(id, key);
    }

    pub(super) fn remove(&mut self, id: Id) {
        let Some(key) = self.keys.remove(&id) else { return };
        let function = self.functions.get_mut(&key.vhca).expect("the key's function");
        function.by_index.remove(&key.index);
        if key.index < RESERVE_BASE {
            function.freed.push(key.index);
        }
    }

    /// Appends the memory behind `buffer` to `extents`, if `pd` has `right` to all of it.
    pub(super) fn resolve(
        &self,
        (vhca, pd): (u16, Id),
        buffer: Buffer,
        right: u32,
        extents: &mut Vec<Extent>,
    ) -> Result<(), &'static str> {
        if buffer.length == 0 {
            return Ok(());
        }
        let Buffer { place, length } = buffer;
        let (key, _) = self.at(vhca, place.key >> 8).ok_or("no such key")?;
        let entry = Entry { key, tag: place.key as u8, address: place.address, byte_count: 1 };
        self.walk(entry, pd, length, right, extents)
    }

    fn walk(
        &self,
        from: Entry,
        pd: Id,
        length: u64,
        right: u32,
        extents: &mut Vec<Extent>,
    ) -> Result<(), &'static str> {
        let require = |condition: bool, otherwise| condition.then_some(()).ok_or(otherwise);
        let key = self.keys.get(&from.key).ok_or("no such key")?;
        require(key.pd == pd, "the key is of another protection domain")?;
        if let Backing::Alias(target) = key.backing {
            let inner = self.keys.get(&target).ok_or("the alias has outlived its target")?;
            let from = Entry { key: target, tag: inner.tag, ..from };
            return self.walk(from, inner.pd, length, right, extents);
        }
        require(key.tag == from.tag, "wrong tag")?;
        require(!matches!(key.backing, Backing::Umr(None)), "the key is free")?;
        let mut offset = from.address.checked_sub(key.start).ok_or("below the key's window")?;
        require(length <= key.length && offset <= key.length - length, "beyond the key's window")?;
        require(key.rights & right != 0, "the key lacks the right")?;
        match key.backing {
            Backing::Region { memory, on_demand } => {
                require(!on_demand || from.byte_count != 0, "a page fault behind byte_count 0")?;
                let address = memory.address + offset;
                require(right != access::ATOMIC || address.is_multiple_of(length), "misaligned")?;
                extents.push(Extent { address, length, ..memory });
            }
            Backing::Fixed { log_entry_size, ref entries } => {
                let (size, end) = (1u64 << log_entry_size, offset + length);
                while offset < end {
                    let entry = entries[(offset / size) as usize];
                    let part = (size - offset % size).min(end - offset);
                    require(right != access::ATOMIC || part == length, "an atomic spans entries")?;
                    let address = entry.address.wrapping_add(offset % size);
                    self.walk(Entry { address, ..entry }, pd, part, right, extents)?;
                    offset += part;
                }
            }
            Backing::Umr(Some(entry)) => {
                let address = entry.address + offset;
                self.walk(Entry { address, ..entry }, pd, length, right, extents)?;
            }
            Backing::Umr(None) | Backing::Alias(_) => unreachable!("handled above"),
        }
        Ok(())
    }
}
