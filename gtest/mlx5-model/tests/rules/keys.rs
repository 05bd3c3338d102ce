//! The rules for regions and KSM keys, numbered as in docs/mlx5-model.md.

use mlx5_model::library::abi::Sge;
use mlx5_model::library::devx::mlx5dv_devx_obj_destroy;
use mlx5_model::library::memory::{Mr, ibv_dealloc_pd, ibv_dereg_mr, ibv_reg_mr};

use crate::rig::*;

const ON_DEMAND: u32 = 64;

/// A region of three entries, and a key's mailbox for it.
fn three_entries(settings: &str) -> (Device, Box<Mr>, Ksm) {
    let device = Device::open(settings);
    let region = device.register(pages(3 * ENTRY), 3 * ENTRY, ALL_RIGHTS);
    let key = Ksm::over(&device, &region);
    (device, region, key)
}

fn write_word(device: &Device, address: u64, key: u32) -> u32 {
    let local = device.buffer(8);
    poke(local.addr, *b"abcdefgh");
    device.access(WRITE, local, address, key)
}

#[test]
fn rule_01_the_window_must_fit_the_entries() {
    let (device, region, key) = three_entries("");
    assert_eq!(key.refusal(&device), None);
    assert_eq!(Ksm { length: 3 * ENTRY + 8, ..key.clone() }.refusal(&device), BAD_PARAMETER);
    let mut shifted = Ksm { start: key.start + 0x1b0, ..key };
    assert_eq!(shifted.refusal(&device), BAD_PARAMETER);
    shifted.entries.push((region.lkey, region.addr + 3 * ENTRY));
    assert_eq!(shifted.refusal(&device), None);
}

#[test]
fn rule_02_translation_is_relative_to_the_window() {
    let (device, region, key) = three_entries("");
    let (_key, value) = Ksm { start: 0x1b0, length: 2 * ENTRY, ..key }.create(&device);
    assert_eq!(write_word(&device, 0x1b0 + ENTRY, value), 0);
    assert_eq!(peek::<[u8; 8]>(region.addr + ENTRY), *b"abcdefgh");
}

#[test]
fn rule_03_the_kernel_checks_length_opcode_and_context() {
    let (device, _region, key) = three_entries("");
    let with_entries = |count| Ksm { entries: vec![key.entries[0]; count], ..key.clone() };
    assert_eq!(with_entries(4078).refusal(&device), None);
    assert_eq!(with_entries(4079).refusal(&device), INVALID);
    assert_eq!(device.create(&key.bytes()[..79]).err(), INVALID);
    let mut tunnelled = key.bytes();
    tunnelled[5] = 1;
    assert_eq!(device.create(&tunnelled).err(), INVALID);

    let (query, query_lag) =
        (mailbox(16, &[(0, 16, 0x100), (0x30, 16, 1)]), mailbox(16, &[(0, 16, 0x842)]));
    assert_eq!(device.general(&key.bytes()).err(), INVALID);
    assert_eq!(device.create(&query).err(), INVALID);
    assert_eq!(device.general(&query_lag).err(), None);

    let plain = Device::open_with("", false);
    let region = plain.register(pages(ENTRY), ENTRY, ALL_RIGHTS);
    assert_eq!(plain.general(&query).err(), None);
    assert_eq!(plain.general(&query_lag).err(), INVALID);
    assert_eq!(Ksm::over(&plain, &region).refusal(&plain), INVALID);
}

#[test]
fn rule_04_the_list_must_be_whole_and_within_the_limits() {
    let (device, _region, key) = three_entries("log_max_entries=2");
    let mut little_room = key.bytes();
    little_room[0x220 / 8 + 3] = 2;
    assert_eq!(device.create(&little_room).err(), BAD_PARAMETER);
    assert_eq!(device.create(&key.bytes()[..272 + 32]).err(), Some(Refused::Firmware(0x50)));
    let with_entries = |count| Ksm { entries: vec![key.entries[0]; count], ..key.clone() };
    assert_eq!(with_entries(4).refusal(&device), None);
    assert_eq!(with_entries(5).refusal(&device), BAD_PARAMETER);

    let (device, _region, key) = three_entries("ksm=n");
    assert_eq!(key.refusal(&device), BAD_PARAMETER);
}

#[test]
fn rule_05_inner_keys_must_exist_in_the_domain_and_not_nest_too_deep() {
    let (device, region, key) = three_entries("");
    let over = |inner| Ksm { length: ENTRY, entries: vec![(inner, region.addr)], ..key.clone() };
    assert_eq!(over(region.lkey + 0x100).refusal(&device), BAD_RESOURCE);
    assert_eq!(over(region.lkey ^ 1).refusal(&device), BAD_RESOURCE);
    let other = device.with_new_pd();
    assert_eq!(Ksm { pd: other.pd.handle, ..key.clone() }.refusal(&device), BAD_RESOURCE);

    let outermost = (0..4).fold(region.lkey, |inner, _| over(inner).create(&device).1);
    assert_eq!(write_word(&device, region.addr, outermost), 0);
    assert_eq!(over(outermost).refusal(&device), BAD_PARAMETER);
}

#[test]
fn rule_06_entries_may_overhang_repeat_and_be_unaligned() {
    let device = Device::open("");
    let base = pages(3 * ENTRY);
    let region = device.register(base + 0x1008, 0x100, ALL_RIGHTS);
    let entries =
        vec![(region.lkey, base), (region.lkey, region.addr + 3), (region.lkey, base + 2 * ENTRY)];
    let (_key, value) =
        Ksm { start: 0, length: 3 * ENTRY, entries, ..Ksm::over(&device, &region) }.create(&device);
    assert_eq!(write_word(&device, 0x1008, value), 0);
    assert_eq!(write_word(&device, ENTRY, value), 0);
    assert_eq!(peek::<[u8; 11]>(region.addr), *b"abcabcdefgh");
    assert_eq!(write_word(&device, 0x1007, value), REMOTE_ACCESS);
    assert_eq!(write_word(&device, 2 * ENTRY, value), REMOTE_ACCESS);
}

#[test]
fn rule_07_an_access_is_split_at_entries() {
    let (device, region, mut key) = three_entries("");
    key.entries.reverse();
    let (_key, value) = key.create(&device);
    assert_eq!(write_word(&device, region.addr + ENTRY - 3, value), 0);
    assert_eq!(peek::<[u8; 3]>(region.addr + 3 * ENTRY - 3), *b"abc");
    assert_eq!(peek::<[u8; 5]>(region.addr + ENTRY), *b"defgh");
}

#[test]
fn rule_07_every_level_checks_tag_domain_bounds_and_rights() {
    let (device, region, key) = three_entries("");
    let (_key, value) = Ksm { length: 2 * ENTRY, ..key.clone() }.create(&device);
    assert_eq!(write_word(&device, region.addr + 2 * ENTRY - 8, value), 0);
    assert_eq!(write_word(&device, region.addr + 2 * ENTRY - 7, value), REMOTE_ACCESS);
    assert_eq!(write_word(&device, region.addr - 1, value), REMOTE_ACCESS);
    assert_eq!(write_word(&device, region.addr, value ^ 1), REMOTE_ACCESS);
    assert_eq!(write_word(&device.with_new_pd(), region.addr, value), REMOTE_ACCESS);

    let local = device.buffer(8);
    // Each operation, with its bit in a key's context and in a region's flags.
    for (opcode, outer, inner) in [(WRITE, 8, 2), (READ, 4, 4), (FETCH_ADD, 16, 8)] {
        assert_eq!(device.access(opcode, local, region.addr, value), 0);
        let (_key, weak) = Ksm { rights: 0x1f - outer, ..key.clone() }.create(&device);
        assert_eq!(device.access(opcode, local, region.addr, weak), REMOTE_ACCESS);
        let weak_region = device.register(region.addr, ENTRY, ALL_RIGHTS - inner);
        let (_key, strong) = Ksm::over(&device, &weak_region).create(&device);
        assert_eq!(device.access(opcode, local, region.addr, strong), REMOTE_ACCESS);
    }
    for (opcode, needed) in [(WRITE, 1), (READ, 2)] {
        let through = |rights| {
            let lkey = Ksm { rights, ..key.clone() }.create(&device).1;
            device.access(
                opcode,
                Sge { addr: region.addr, length: 8, lkey },
                local.addr,
                local.lkey,
            )
        };
        assert_eq!((through(needed), through(0x1f - needed)), (0, LOCAL_PROTECTION));
    }
}

#[test]
fn rule_08_an_atomic_window_starts_at_a_multiple_of_8() {
    let (device, _region, key) = three_entries("");
    let at = |start, rights| Ksm { start, length: 0x1008, rights, ..key.clone() }.refusal(&device);
    assert_eq!((at(8, 0x1f), at(4, 0x1f), at(4, 0xf)), (None, BAD_PARAMETER, None));
}

#[test]
fn rule_09_atomics_need_the_capability_and_alignment() {
    let (device, region, key) = three_entries("indirect_atomics=n");
    assert_eq!(key.refusal(&device), BAD_PARAMETER);
    assert_eq!(Ksm { rights: 0xf, ..key }.refusal(&device), None);
    let local = device.buffer(8);
    poke(region.addr, 41u64);
    assert_eq!(device.access(FETCH_ADD, local, region.addr + 4, region.rkey), INVALID_REQUEST);
    assert_eq!(device.access(FETCH_ADD, local, region.addr, region.rkey), 0);
    assert_eq!((peek::<u64>(local.addr), peek::<u64>(region.addr)), (41, 42));
}

#[test]
fn rule_10_byte_count_matters_only_to_on_demand_memory() {
    let device = Device::open("");
    for (flag, byte_count, expected) in
        [(0, 0, 0), (ON_DEMAND, 1, 0), (ON_DEMAND, 0, REMOTE_ACCESS)]
    {
        let region = device.register(pages(ENTRY), ENTRY, ALL_RIGHTS | flag);
        let (_key, value) = Ksm { byte_count, ..Ksm::over(&device, &region) }.create(&device);
        assert_eq!(write_word(&device, region.addr + 64, value), expected);
    }
}

#[test]
fn rule_11_what_is_in_use_cannot_be_destroyed() {
    let (device, region, key) = three_entries("");
    let (object, value) = key.create(&device);
    let (address, region) = (region.addr, Box::into_raw(region));
    // SAFETY: after a failed release the caller still has the object.
    let deregister = || ibv_dereg_mr(unsafe { Box::from_raw(region) });
    assert_eq!(deregister(), libc::EBUSY);
    assert_eq!(write_word(&device, address, value), 0);
    assert_eq!(mlx5dv_devx_obj_destroy(object), 0);
    assert_eq!(deregister(), 0);
    assert_eq!(ibv_dealloc_pd(device.with_new_pd().pd), 0);
    assert_eq!(ibv_dealloc_pd(device.pd), libc::EBUSY);
}

#[test]
fn rule_12_a_destroyed_key_fails_and_its_index_comes_back_at_once() {
    let (device, region, key) = three_entries("");
    let (local, (object, stale)) = (device.buffer(8), key.create(&device));
    assert_eq!(mlx5dv_devx_obj_destroy(object), 0);
    assert_eq!(device.access(WRITE, local, region.addr, stale), REMOTE_ACCESS);
    assert_eq!(key.create(&device).1, stale);
    assert_eq!(device.access(WRITE, local, region.addr, stale), 0);
}

#[test]
fn rule_13_a_named_index_is_in_the_reserve_and_free_on_the_whole_function() {
    const BASE: u64 = 0x80_0000;
    let (device, _region, key) = three_entries("log_reserve=4");
    let page = device.general(&mailbox(16, &[(0, 16, 0x100), (0x30, 16, 0x41)])).unwrap();
    assert_eq!(page[16 + 0x3c0 / 8..][..4], [0x84, 0x80, 0, 0]);
    let named = |index| Ksm { index, ..key.clone() };
    assert_eq!(named(BASE - 1).refusal(&device), BAD_PARAMETER);
    assert_eq!(named(BASE + 16).refusal(&device), BAD_PARAMETER);
    let (object, value) = named(BASE + 15).create(&device);
    assert_eq!(u64::from(value >> 8), BASE + 15);

    let (neighbour, _region, theirs) = three_entries(&format!("vhca={}", device.vhca));
    let theirs = Ksm { index: BASE + 15, ..theirs };
    assert_eq!(theirs.refusal(&neighbour), Some(Refused::Firmware(6)));
    assert_eq!(mlx5dv_devx_obj_destroy(object), 0);
    assert!(u64::from(key.create(&device).1 >> 8) < BASE);
    assert_eq!(theirs.refusal(&neighbour), None);

    let (without, _region, key) = three_entries("symmetric=n");
    assert_eq!(Ksm { index: BASE, ..key }.refusal(&without), BAD_PARAMETER);
}

#[test]
fn rule_17_registration_needs_local_write_and_mapped_pages() {
    use rustix::mm::{MprotectFlags, mprotect};
    let device = Device::open("");
    let base = pages(2 * ENTRY);
    let attempt =
        |length, rights| ibv_reg_mr(&device.pd, base, length, rights).map_or_else(errno, |_| 0);
    assert_eq!(
        [2, 8, 4, 3].map(|rights| attempt(ENTRY, rights)),
        [libc::EINVAL, libc::EINVAL, 0, 0]
    );

    // A hole could be filled by another test's mapping, and a page with no rights cannot.
    // SAFETY: the pages are this test's own.
    unsafe { mprotect((base + ENTRY) as *mut _, ENTRY as usize, MprotectFlags::empty()) }.unwrap();
    let whole = [ALL_RIGHTS, 4, ALL_RIGHTS | ON_DEMAND].map(|rights| attempt(2 * ENTRY, rights));
    assert_eq!(whole, [libc::EFAULT, libc::EFAULT, 0]);
    assert_eq!(
        ibv_reg_mr(&device.pd, 0x1000, 8, ALL_RIGHTS).map_or_else(errno, |_| 0),
        libc::EFAULT
    );
}

#[test]
fn rule_18_an_entry_is_at_least_a_page() {
    let (device, _region, key) = three_entries("");
    let sized = |log_entry| Ksm { log_entry, length: 8, ..key.clone() }.refusal(&device);
    assert_eq!((sized(11), sized(12), sized(31)), (BAD_PARAMETER, None, None));
}

#[test]
fn registration_brings_pages_in_unless_it_is_on_demand() {
    let device = Device::open("");
    for (flag, expected) in [(0, 1), (ON_DEMAND, 0)] {
        // Far enough from other mappings not to share a huge page with them.
        let (address, mut resident) = (pages(8 << 20) + (4 << 20), 0);
        let _region = device.register(address, 1, ALL_RIGHTS | flag);
        // SAFETY: one page needs one byte.
        assert_eq!(unsafe { libc::mincore(address as *mut _, 1, &mut resident) }, 0);
        assert_eq!(resident & 1, expected);
    }
}
