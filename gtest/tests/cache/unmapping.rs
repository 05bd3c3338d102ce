//! The cache with the kernel's userfaultfd.

use std::os::fd::AsRawFd;
use std::ptr::null_mut;

use gtest::host::{deny, in_forked_child};
use gtest::replacing::{Blind, Replaceable, Way};
use gtest::until;
use proptest::prelude::*;
use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use ucs::unmap::UnmapMonitor;
use uct::{Access, IoVec};

use crate::domain::{Rig, bytes_through, page, part, range_of};

/// The first byte that a device sees of a cached buffer of ones, after it became one of twos.
fn seen_after_replacing(rig: &Rig, way: Way) -> u8 {
    let mut seen = 0;
    until("malloc to reuse an address", || {
        rig.cache.evict_idle();
        let mut buffer = Replaceable::new(way, 4 * page(), 1);
        rig.warm(buffer.memory());
        let same_address = buffer.replace(2);
        seen = rig.read(buffer.memory())[0];
        same_address
    });
    seen
}

#[test]
fn a_replaced_buffer_is_registered_anew() {
    for way in Way::ALL {
        assert_eq!(seen_after_replacing(&Rig::new(""), way), 2, "{way:?}");
        assert_eq!(seen_after_replacing(&Rig::with_monitor("", &Blind), way), 1, "{way:?}, blind");
    }
}

#[test]
fn freed_memory_is_deregistered_in_every_cache_once_it_is_idle() {
    let (rigs, buffer) = ([Rig::new(""), Rig::new("")], Replaceable::new(Way::Unmap, page(), 1));
    rigs.iter().for_each(|rig| rig.warm(buffer.memory()));
    let held = rigs[0].get(buffer.memory());
    drop(buffer);
    rigs.iter().for_each(|rig| rig.cache.release_freed());
    assert_eq!((rigs[0].cache.counters().regions, rigs[0].live(), rigs[1].live()), (0, 1, 0));
    drop(held);
    assert_eq!(rigs[0].live(), 0);
}

#[test]
fn a_change_is_not_lost_among_more_than_the_journal_holds() {
    let rig = Rig::new("");
    let [mut buffer, mut noise] = [(); 2].map(|()| Replaceable::new(Way::Discard, page(), 1));
    rig.warm(buffer.memory());
    rig.warm(noise.memory());
    buffer.replace(2);
    (0..4200).for_each(|_| assert!(noise.replace(3)));
    assert_eq!(rig.read(buffer.memory())[0], 2);
}

#[test]
fn a_mapping_that_is_cached_in_part_can_still_be_moved_whole() {
    let (rig, mut buffer) = (Rig::new(""), Replaceable::new(Way::Remap, 8 * page(), 1));
    let middle = part(buffer.memory(), 2 * page()..3 * page());
    rig.warm(middle);
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let whole = range_of(buffer.memory());
    assert!(maps.contains(&format!("{:x}-{:x} ", whole.start, whole.end)), "{maps}");
    buffer.replace(2);
    assert_eq!(rig.read(middle)[0], 2);
}

#[test]
fn a_file_can_lose_its_pages_unseen_so_it_is_not_cached() {
    for sharing in [libc::MAP_SHARED, libc::MAP_PRIVATE] {
        let (rig, file) = (Rig::new(""), memfd_create("cache", MemfdFlags::CLOEXEC).unwrap());
        rustix::io::write(&file, &vec![1; page()]).unwrap();
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping replaces nothing.
        let base = unsafe { libc::mmap(null_mut(), page(), rights, sharing, file.as_raw_fd(), 0) };
        let memory = IoVec { base: base.cast(), len: page() };
        assert_eq!((rig.read(memory)[0], rig.live()), (1, 0));
        ftruncate(&file, 0).and_then(|()| ftruncate(&file, page() as u64)).unwrap();
        assert_eq!(rig.read(memory)[0], 0);
        // SAFETY: it is ours, and nothing refers to it.
        unsafe { libc::munmap(base, page()) };
    }
}

/// Each thread maps the addresses that the others have only just unmapped, and whose events may
/// not even be queued. Meanwhile the allocator gives back watched memory from inside the cache.
#[test]
fn threads_that_reuse_each_others_addresses_never_see_old_pages() {
    let rig = Rig::new("MAX_REGIONS=8");
    let churn = |thread: u8| {
        for round in 0..400 {
            let byte = thread * 64 + (round % 64) as u8;
            let (len, rights) = (2 * page(), libc::PROT_READ | libc::PROT_WRITE);
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
            // SAFETY: the mapping is new, and is used only until it is unmapped.
            unsafe {
                let base = libc::mmap(null_mut(), len, rights, flags, -1, 0).cast::<u8>();
                base.write_bytes(byte, len);
                assert_eq!(rig.read(IoVec { base, len })[0], byte);
                libc::munmap(base.cast(), len);
            }
            if round % 16 == 0 {
                rig.get(vec![byte; 300_000][..].into());
            }
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || churn(thread)))));
    assert!(rig.cache.counters().invalidations > 0);
}

#[test]
fn a_forked_child_neither_uses_nor_deregisters_its_parents_regions() {
    let (mut rig, mut buffer) = (Some(Rig::new("")), Replaceable::new(Way::Unmap, page(), 1));
    rig.as_ref().unwrap().warm(buffer.memory());
    let mut held = rig.as_ref().map(|rig| rig.get(buffer.memory()));
    in_forked_child(|| {
        let rig = rig.take().unwrap();
        buffer.bytes().fill(2);
        assert_eq!(rig.read(buffer.memory())[0], 2);
        held.take().unwrap().invalidate();
        drop(rig.cache);
        assert_eq!(rig.books.lock().unwrap().live.len(), 1);
        assert_eq!(seen_after_replacing(&Rig::new(""), Way::Unmap), 2, "a cache of its own works");
    });
    let rig = rig.unwrap();
    rig.warm(buffer.memory());
    buffer.replace(3);
    assert_eq!(rig.read(buffer.memory())[0], 3);
}

#[test]
fn without_userfaultfd_each_use_registers() {
    in_forked_child(|| {
        deny(libc::SYS_userfaultfd, libc::EPERM);
        let why = UnmapMonitor::of_process().err().unwrap().to_string();
        assert!(why.contains("userfaultfd") && why.contains("not permitted"), "{why}");
        let (rig, mut buffer) = (Rig::new(""), Replaceable::new(Way::Unmap, page(), 1));
        assert_eq!(
            (rig.cache.is_active(), rig.read(buffer.memory())[0], rig.live()),
            (false, 1, 0)
        );
        buffer.replace(2);
        assert_eq!(rig.read(buffer.memory())[0], 2);
    });
}

const PAGES: usize = 8;

#[derive(Clone, Debug)]
enum Step {
    /// In quarters of a page.
    Get {
        start: usize,
        len: usize,
        access: u8,
        hold: bool,
    },
    Release {
        invalidate: bool,
    },
    Replace {
        way: Way,
        page: usize,
    },
}

fn step() -> impl Strategy<Value = Step> {
    let get = (0..4 * PAGES, 0..12usize, 1..8u8, prop::bool::weighted(0.2));
    let ways = prop::sample::select(&Way::ALL[..5]);
    prop_oneof![
        6 => get.prop_map(|(start, len, access, hold)| Step::Get { start, len, access, hold }),
        1 => any::<bool>().prop_map(|invalidate| Step::Release { invalidate }),
        2 => (ways, 0..PAGES).prop_map(|(way, page)| Step::Replace { way, page }),
    ]
}

proptest! {
    #![proptest_config(gtest::cases(60))]

    /// The first page is read-only, and the domain has room for little more than what is in use.
    #[test]
    fn data_and_errors_are_the_same_for_every_limit(steps in prop::collection::vec(step(), 1..60)) {
        let mut buffer = Replaceable::new(Way::Unmap, PAGES * page(), 0);
        let mut rigs = [0, 1, usize::MAX].map(|limit| {
            let rig = Rig::new(&format!("MAX_REGIONS={limit}"));
            let mut books = rig.books.lock().unwrap();
            books.read_only = range_of(part(buffer.memory(), 0..page()));
            books.limit = Some(2 * PAGES * page());
            drop(books);
            (rig, limit, None)
        });
        for (step, byte) in steps.into_iter().zip(1..) {
            match step {
                Step::Replace { way, page: index } => {
                    buffer.replace_part(way, index * page()..(index + 1) * page(), byte);
                }
                Step::Release { invalidate } => {
                    let held = rigs.iter_mut().filter_map(|(_, _, held)| held.take());
                    held.filter(|_| invalidate).for_each(|held: uct::Cached| _ = held.invalidate());
                }
                Step::Get { start, len, access, hold } => {
                    let bytes = start * page() / 4..(start + len).min(4 * PAGES) * page() / 4;
                    let memory = part(buffer.memory(), bytes.clone());
                    let access = Access::from_bits_truncate(access);
                    let allowed = access == Access::READ || bytes.start >= page() || len == 0;
                    let expected = allowed.then(|| buffer.bytes()[bytes].to_vec());
                    let expected = expected.ok_or(ucs::Status::InvalidAddress);
                    for (rig, limit, held) in &mut rigs {
                        let got = rig.try_get(memory, access).map_err(|error| error.status());
                        let found = got.clone().map(|cached| bytes_through(&cached, memory));
                        prop_assert!(found == expected, "limit {limit}: {got:?}");
                        prop_assert!(rig.cache.counters().regions <= *limit);
                        if hold {
                            *held = got.ok();
                        }
                    }
                }
            }
        }
        for (rig, _, held) in rigs {
            drop((held, rig.cache));
            prop_assert!(rig.books.lock().unwrap().live.is_empty());
        }
    }
}
