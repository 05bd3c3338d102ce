//! Adapters that lack something, and the reserve of symmetric keys.

use std::cmp::Ordering;
use std::os::fd::AsRawFd;

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use ucs::Status;
use uct::{Access, Dmabuf, MemoryDomain, Region, RegisterParams};

use super::super::control;
use super::super::rig::{Arena, Rig, names, open_domain, settings};
use super::CHUNK;

fn symmetric(domain: &dyn MemoryDomain, arena: &Arena) -> Region {
    let mut params = RegisterParams::from(Access::all());
    params.symmetric = true;
    arena.register(domain, params).unwrap()
}

fn index(domain: &dyn MemoryDomain, region: &Region) -> u32 {
    names(domain, &region.pack_key())[0] >> 8
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn without_devx_there_are_plain_verbs_or_an_error() {
    for (adapter, more) in [("devx=n", ""), ("", "IB_MLX5_DEVX=no")] {
        control::begin(adapter);
        let mut rig = Rig::new(&settings(&format!("TLS=rc_verbs {more}")));
        let (offers, mut arena) = (rig.domain.query(), Arena::new(3, 3 * CHUNK));
        assert!(!offers.revocable_keys && !offers.symmetric_keys && !offers.exports);
        let region = arena.register(&*rig.domain, Access::all()).unwrap();
        let key = rig.unpack(&region.pack_key());
        rig.assert_reaches(&key, &mut arena, CHUNK);
        assert_eq!((region.chunks(), control::calls(c"CREATE_MKEY")), (1, 0));
    }
    control::begin("devx=n");
    let error = open_domain(&settings("IB_MLX5_DEVX=yes")).err().unwrap().to_string();
    assert!(error.contains("UCX_IB_MLX5_DEVX=yes"), "{error}");
    assert_eq!(control::live(None), 0);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn bad_settings_are_named() {
    for name in ["IB_REG_MT_THREADS", "IB_SMKEY_BLOCK_SIZE"] {
        let error = open_domain(&settings(&format!("{name}=0"))).err().unwrap().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn peers_that_register_alike_get_equal_symmetric_keys() {
    let arena = Arena::new(0, 4 * CHUNK);
    // Each function has a reserve of its own, as each host has.
    let [first, second] = [11, 12].map(|function| {
        control::begin(&format!("vhca={function}"));
        let domain = open_domain(&settings("IB_PCI_RELAXED_ORDERING=y")).unwrap();
        let others: Vec<_> = (10..function).map(|_| domain.allocate(1, Access::all())).collect();
        let regions = [(); 2].map(|()| symmetric(&*domain, &arena));
        assert!(others.iter().all(Result::is_ok) && regions[0].chunks() == 1);
        regions.map(|region| domain.unpack_key(&region.pack_key()).unwrap())
    });
    assert_eq!([0, 1].map(|n| first[n].compare(&second[n])), [Ordering::Equal; 2]);
    assert_eq!(first[0].compare(&second[1]), second[1].compare(&first[0]).reverse());
    assert_ne!(first[0].compare(&second[1]), Ordering::Equal);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn processes_take_blocks_of_the_reserve_until_it_is_spent() {
    control::begin("vhca=13,log_reserve=4");
    let settings = settings("IB_SMKEY_BLOCK_SIZE=4");
    let (other, mut rig) = (open_domain(&settings).unwrap(), Rig::new(&settings));
    let mut arena = Arena::new(8, 2 * CHUNK);
    let taken = symmetric(&*other, &arena);
    let base = index(&*other, &taken);
    let regions = [(); 6].map(|()| symmetric(&*rig.domain, &arena));
    let places = regions.each_ref().map(|region| index(&*rig.domain, region).wrapping_sub(base));
    assert_eq!(places[..4], [4, 5, 6, 7]);
    assert!(places[4..].iter().all(|&place| place >= 16), "{places:?}");
    assert_eq!(names(&*rig.domain, &regions[0].pack_key())[1] >> 8, base + 4 + 8);
    for region in &regions[3..5] {
        let key = rig.unpack(&region.pack_key());
        rig.assert_reaches(&key, &mut arena, CHUNK);
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn another_function_imports_a_region() {
    control::begin("vhca=14");
    let (owner, mut arena) = (open_domain(&settings("")).unwrap(), Arena::new(1, 3 * CHUNK));
    let region = arena.register(&*owner, Access::all()).unwrap();
    control::begin("vhca=15");
    let mut rig = Rig::new(&settings(""));
    let imported = rig.domain.import(&region.export().unwrap()).unwrap();
    let packed = imported.pack_revocable_key().unwrap();
    let (key, boundless) = (rig.unpack(&packed), rig.unpack_boundless(&packed));
    rig.assert_reaches(&key, &mut arena, CHUNK);
    drop(imported);
    rig.assert_refuses(&boundless, Access::READ, arena.range.start);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn relaxed_ordering_pins_twice_only_what_peers_write() {
    control::begin("");
    let domain = open_domain(&settings("IB_PCI_RELAXED_ORDERING=y")).unwrap();
    let (arena, before) = (Arena::new(0, 3 * CHUNK), control::live(Some(c"mr")));
    for (access, regions) in [(Access::READ, 3), (Access::WRITE, 6), (Access::ATOMIC, 6)] {
        let _region = arena.register(&*domain, access).unwrap();
        assert_eq!(control::live(Some(c"mr")) - before, regions);
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn the_atomic_key_is_made_once_and_only_when_it_is_packed() {
    control::begin("");
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 100));
    let before = control::calls(c"CREATE_MKEY");
    let region = arena.register(&*domain, Access::all()).unwrap();
    assert_eq!(control::calls(c"CREATE_MKEY"), before);
    assert_eq!(region.pack_key(), region.pack_key());
    assert_eq!(control::calls(c"CREATE_MKEY"), before + 1);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn on_demand_memory_and_dma_bufs_stay_in_one_piece() {
    control::begin("");
    let (mut rig, mut arena) = (Rig::new(&settings("TLS=rc_verbs")), Arena::new(0, 4 * CHUNK));
    let mut params = RegisterParams::from(Access::READ | Access::WRITE);
    params.on_demand = true;
    let region = arena.register(&*rig.domain, params).unwrap();
    assert_eq!(region.chunks(), 1);
    let key = rig.unpack(&region.pack_revocable_key().unwrap());
    rig.assert_reaches(&key, &mut arena, CHUNK);

    let file = memfd_create("dma-buf", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&file, 4 * CHUNK).unwrap();
    params.dmabuf = Some(Dmabuf { fd: file.as_raw_fd(), offset: 0 });
    let region = arena.register(&*rig.domain, params).unwrap();
    assert_eq!(region.chunks(), 1);
    assert_eq!(region.export().unwrap_err().status(), Status::Unsupported);
}
