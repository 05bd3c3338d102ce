//! The verbs memory domain.

use std::ptr::null_mut;

use gtest::interfaces::Pair;
use gtest::{assert_same, payload};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
use ucs::Status;
use uct::{Access, Dmabuf, IoVec, RegisterParams};

use crate::conformance::{get, put};

pub(super) fn a_registration_takes_only_the_access_asked_for(settings: &str) {
    let mut pair = Pair::new(settings);
    let domain = pair.far().domain.clone();
    // SAFETY: a new mapping disturbs nothing.
    let base =
        unsafe { mmap_anonymous(null_mut(), 4096, ProtFlags::READ, MapFlags::PRIVATE) }.unwrap();
    let read_only = IoVec { base: base.cast(), len: 4096 };
    // SAFETY: the mapping outlives each region, and nothing refers to it.
    let register = |memory, params| unsafe { domain.register(memory, params) };

    let region = register(read_only, Access::READ.into()).unwrap();
    let key = pair.near.domain.unpack_key(&region.pack_key()).unwrap();
    assert_eq!(get(&mut pair, &key, key.start() + 4090, 6), Ok(vec![0; 6]));
    drop(region);

    let unmapped = IoVec { base: std::ptr::without_provenance_mut(4096), len: 100 };
    for (memory, access) in [(read_only, Access::WRITE), (unmapped, Access::READ)] {
        assert_eq!(register(memory, access.into()).unwrap_err().status(), Status::InvalidAddress);
    }
    let mut params = RegisterParams::from(Access::READ);
    params.dmabuf = Some(Dmabuf { fd: -1, offset: 0 });
    let error = register(read_only, params).unwrap_err().to_string();
    assert!(error.contains("dma-buf"), "{error}");
    // SAFETY: every region of it is gone.
    unsafe { munmap(base, 4096) }.unwrap();
}

/// An adapter that cannot page pins the memory instead.
pub(super) fn on_demand_memory_is_reachable(settings: &str) {
    for prefetch in ["n", "y"] {
        let mut pair = Pair::new(&format!("{settings} IB_ODP_PREFETCH={prefetch}"));
        let (mut bytes, mut params) =
            (vec![0; 1 << 20], RegisterParams::from(Access::READ | Access::WRITE));
        params.on_demand = true;
        // SAFETY: `bytes` is left alone until the region has been dropped.
        let region =
            unsafe { pair.far().domain.register((&mut bytes[..]).into(), params) }.unwrap();
        let key = pair.near.domain.unpack_key(&region.pack_key()).unwrap();
        put(&mut pair, &key, key.start() + 500_000, &payload(1, 8000)).unwrap();
        assert_eq!(get(&mut pair, &key, key.start() + 900_000, 10), Ok(vec![0; 10]));
        drop(region);
        assert_same(&bytes[500_000..508_000], &payload(1, 8000));
    }
}
