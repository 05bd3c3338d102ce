//! The fast paths to memory that this process has mapped: no request, and done at once.
//!
//! Each declines whatever it cannot finish, errors included, and leaves that to the full path.
#![allow(unsafe_code)]

use ucs::Status;
use ucs::slab::Key;
use uct::{Atomic, Interface, IoVec, RemoteKey, Started};

use crate::engine::Engine;
use crate::memory::Unpacked;

impl Engine {
    /// The key to memory that this process has mapped, if an operation on `link` may use it now,
    /// and what that calls `address`.
    #[inline(always)]
    fn mapped<'a>(
        &self,
        link: Key,
        (key, address): (&'a Unpacked, u64),
    ) -> Option<(&'a RemoteKey, u64)> {
        let mapped = key.mapped.as_deref()?;
        // This passes by the interface, which is what stops a child of `fork` elsewhere.
        let is_open = self.state.links.get(link)?.direct_owner == Some(key.owner)
            && !self.state.context.is_inherited();
        is_open.then(|| (mapped, key.translate(mapped, address)))
    }

    /// For what else the main link reaches with loads and stores.
    #[inline(never)]
    fn directly(
        &mut self,
        link: Key,
        (key, address): (&Unpacked, u64),
        access: impl FnOnce(&mut Interface, uct::Endpoint, &RemoteKey, u64) -> Result<Started, Status>,
    ) -> bool {
        let link = self.state.links.get(link).filter(|link| link.direct_owner == Some(key.owner));
        let Some(link) = link else { return false };
        let domain = self.ports[link.interface].domain;
        let Some(native) = key.natives.iter().find(|native| native.domain == domain) else {
            return false;
        };
        let address = key.translate(&native.key, address);
        access(&mut self.interfaces[link.interface], link.endpoint, &native.key, address).is_ok()
    }

    #[inline(always)]
    pub(crate) fn put_mapped(&self, link: Key, place: (&Unpacked, u64), bytes: &[u8]) -> bool {
        self.mapped(link, place).is_some_and(|(key, address)| key.write(address, bytes).is_ok())
    }

    #[inline(always)]
    pub(crate) fn put_direct(&mut self, link: Key, place: (&Unpacked, u64), bytes: &[u8]) -> bool {
        self.put_mapped(link, place, bytes)
            || self.directly(link, place, |interface, endpoint, key, address| {
                interface.put(endpoint, bytes, key, address)
            })
    }

    /// # Safety
    /// `room` is writable.
    #[inline(always)]
    pub(crate) unsafe fn get_direct(
        &mut self,
        link: Key,
        place: (&Unpacked, u64),
        room: IoVec,
    ) -> bool {
        // SAFETY: the caller vouches for `room`, and `Transport` has a direct lane be done at once.
        self.directly(link, place, |interface, endpoint, key, address| unsafe {
            interface.get_zcopy(endpoint, &[room], key, address)
        })
    }

    /// Returns the previous value.
    #[inline(always)]
    pub(crate) fn atomic_direct(
        &mut self,
        link: Key,
        place: (&Unpacked, u64),
        atomic: Atomic,
    ) -> Option<u64> {
        if place.0.atomics.is_some() {
            return None;
        }
        if let Some((key, address)) = self.mapped(link, place) {
            return key.apply(address, atomic).ok();
        }
        let mut previous = 0;
        let is_done = self.directly(link, place, |interface, endpoint, key, address| {
            interface.atomic_fetch(endpoint, atomic, key, address, &mut previous)
        });
        is_done.then_some(previous)
    }
}
