//! Calls that fail: nothing leaks, and what is made all the same works.

use gtest::interfaces::{Pair, Side};
use rustix::mm::{MprotectFlags, mprotect};
use ucs::{Result, Status};
use uct::{Access, InterfaceParams, MemoryDomain, Region, RegisterParams};

use super::super::control;
use super::super::rig::{Arena, Rig, memory_at, open_domain, settings};
use super::CHUNK;

/// Runs `attempt` with the first call failing, then the second, until it makes no more. Returns
/// how many it makes.
fn with_each_call_failing(mut attempt: impl FnMut()) -> u64 {
    let survives = |nth| {
        let before = control::failures();
        control::fail(None, nth);
        attempt();
        control::fail(None, 0);
        control::failures() == before
    };
    (1..).map(survives).position(|is_over| is_over).unwrap() as u64
}

fn mapped_objects() -> [u64; 3] {
    [c"mr", c"mkey", c"alias"].map(|kind| control::live(Some(kind)))
}

/// Registers `arena`, and returns the regions and every key that could be made.
fn all_keys(
    domain: &dyn MemoryDomain,
    arena: &Arena,
    symmetric: bool,
) -> Result<(Vec<Region>, Vec<Vec<u8>>)> {
    let mut params = RegisterParams::from(Access::all());
    params.symmetric = symmetric;
    let region = arena.register(domain, params)?;
    let mut keys = vec![region.pack_key()];
    keys.extend(region.pack_revocable_key());
    let imported = region.export().and_then(|exported| domain.import(&exported)).ok();
    keys.extend(imported.iter().map(Region::pack_key));
    Ok((imported.into_iter().chain([region]).collect(), keys))
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_failure_while_registering_leaks_nothing_and_leaves_working_keys() {
    for (relaxed, symmetric) in [("n", false), ("y", false), ("n", true), ("y", true)] {
        control::begin("");
        let more = format!("IB_PCI_RELAXED_ORDERING={relaxed} IB_MAX_IDLE_RKEY_COUNT=0");
        let (mut rig, mut arena) = (Rig::new(&settings(&more)), Arena::new(9, 3 * CHUNK - 9));
        let before = mapped_objects();
        let calls = with_each_call_failing(|| {
            let made = all_keys(&*rig.domain, &arena, symmetric);
            control::fail(None, 0);
            for packed in made.iter().flat_map(|(_, keys)| keys) {
                let key = rig.unpack(packed);
                rig.assert_reaches(&key, &mut arena, CHUNK);
            }
            drop(made);
            assert_eq!(mapped_objects(), before);
        });
        assert!(calls >= 7, "only {calls} calls were made");
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_failure_while_opening_leaks_nothing() {
    control::begin("");
    let (config, arena) = (gtest::config(&settings("")).uct, Arena::new(9, 3 * CHUNK));
    let calls = with_each_call_failing(|| {
        if let Ok(found) = uct::discover(&config, &uct::components(&config)) {
            let resource = &found.resources[0];
            drop(all_keys(&*resource.domain, &arena, false));
            if let Ok(mut interface) = resource.open(&InterfaceParams::default()) {
                drop(interface.connect(&interface.address()));
            }
        }
        assert_eq!(control::live(None), 0);
    });
    assert!(calls >= 30, "only {calls} calls were made");
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_failure_while_connecting_ends_that_connection_alone() {
    control::begin("link=roce");
    let (mut near, mut far) = (Side::open(&settings(""), false), Side::open(&settings(""), false));
    let calls = with_each_call_failing(|| {
        let Ok(endpoint) = near.interface.connect(&far.interface.address()) else { return };
        let arrived = far.seen.messages.len();
        let mut is_sent = false;
        gtest::until("a message or a failure", || {
            is_sent = is_sent || near.interface.am_short(endpoint, 1, 0, &[]).is_ok();
            near.progress();
            far.progress();
            far.seen.messages.len() > arrived || near.seen.failure(endpoint).is_some()
        });
        near.interface.close(endpoint);
    });
    assert!(calls >= 8 && !far.seen.messages.is_empty(), "{calls} calls were made");
    drop((near, far));
    assert_eq!(control::live(None), 0);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_hole_in_the_range_undoes_every_chunk() {
    control::begin("");
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 16 * CHUNK));
    let before = control::live(None);
    let hole = memory_at(&(arena.range.start + 12 * CHUNK..arena.range.start + 13 * CHUNK));
    // SAFETY: the arena is not read again. The addresses stay ours, as unmapped ones would not.
    unsafe { mprotect(hole.base.cast(), hole.len, MprotectFlags::empty()) }.unwrap();
    let error = arena.register(&*domain, Access::all()).unwrap_err();
    assert_eq!(error.status(), Status::InvalidAddress, "{error}");
    assert_eq!(control::live(None), before);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn chunks_that_cannot_be_joined_become_one_piece() {
    control::begin("");
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 4 * CHUNK));
    control::fail(Some(c"CREATE_MKEY"), 1);
    assert_eq!(arena.register(&*domain, Access::all()).unwrap().chunks(), 1);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_refusal_names_its_status_and_syndrome_and_can_be_retried() {
    control::begin("");
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 4 * CHUNK));
    let region = arena.register(&*domain, Access::READ).unwrap();
    control::fail(Some(c"CREATE_MKEY"), 1);
    let error = region.pack_revocable_key().unwrap_err().to_string();
    for part in ["indirect key", "CREATE_MKEY", "no resources", "status 0xf", "syndrome 0x"] {
        assert!(error.contains(part), "{error}");
    }
    assert_eq!(region.pack_revocable_key().unwrap(), region.pack_revocable_key().unwrap());
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_key_is_revoked_even_if_the_firmware_refuses_once() {
    control::begin("");
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 4 * CHUNK));
    let before = control::live(None);
    let made = all_keys(&*domain, &arena, false).unwrap();
    control::fail(Some(c"DESTROY_MKEY"), 2);
    drop(made);
    assert_eq!((control::failures(), control::live(None)), (1, before));
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn broken_queue_pairs_close_both_ends() {
    control::begin("");
    let mut pair = Pair::new(&settings(""));
    let (near, far) = (pair.endpoint, pair.accepted());
    control::break_connections();
    pair.until("both failures", |pair| {
        pair.near.seen.failure(near).is_some() && pair.far().seen.failure(far).is_some()
    });
    drop(pair);
    assert_eq!(control::live(None), 0);
}
