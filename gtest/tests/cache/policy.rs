//! Hits, merging, limits and invalidation, with monitors that make every count exact.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};

use gtest::allocations::{Counting, allocations};
use gtest::replacing::{Blind, Replaceable, Way};
use ucs::Status;
use uct::internals::cache::Monitor;
use uct::{Access, Dmabuf, IoVec, RegisterParams};

use crate::domain::{Rig, page, part, range_of};

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Reports what the test tells it to.
#[derive(Default)]
struct Scripted {
    changes: Mutex<Vec<Range<usize>>>,
    // Relaxed: one thread uses it.
    unsettled: AtomicBool,
}

impl Monitor for Scripted {
    fn watch(&self, _: Range<usize>) -> ucs::Result<()> {
        Ok(())
    }

    fn settle(&self) -> bool {
        !self.unsettled.load(Ordering::Relaxed)
    }

    fn changes(&self, position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64 {
        let changes = self.changes.lock().unwrap();
        changes[position as usize..].iter().cloned().for_each(changed);
        changes.len() as u64
    }
}

/// Sixteen pages, and a way to name some of them.
fn pages() -> impl Fn(Range<usize>) -> IoVec {
    let buffer = Replaceable::new(Way::Unmap, 16 * page(), 1);
    move |pages| part(buffer.memory(), pages.start * page()..pages.end * page())
}

#[test]
fn a_hit_needs_the_whole_range_and_overlaps_merge() {
    let (rig, pages) = (Rig::with_monitor("", &Blind), pages());
    let first = rig.get(pages(0..3));
    assert!(rig.hits(part(pages(0..3), 5..9)));
    assert!(!rig.hits(pages(5..8)));
    assert_eq!(range_of(rig.get(pages(2..6)).region().memory()), range_of(pages(0..8)));
    assert!(rig.hits(pages(1..7)));
    assert_eq!((rig.cache.counters().regions, rig.live()), (1, 2), "the first is still in use");
    drop(first);
    assert_eq!(rig.live(), 1);
    drop(rig.cache);
    assert!(rig.books.lock().unwrap().live.is_empty());
}

#[test]
fn no_byte_gets_a_right_that_was_not_asked_for_it() {
    let (rig, pages) = (Rig::with_monitor("", &Blind), pages());
    rig.books.lock().unwrap().read_only = range_of(pages(0..2));
    rig.get(pages(0..4));
    let writable = rig.try_get(pages(2..6), Access::READ | Access::WRITE).unwrap();
    assert_eq!(range_of(writable.region().memory()), range_of(pages(2..6)));
    assert!(rig.hits(pages(0..4)) && rig.hits(pages(4..6)), "more rights serve a reader");

    let mut local = RegisterParams::from(Access::empty());
    local.local_write = true;
    rig.try_get(pages(3..5), local).unwrap();
    assert_eq!(rig.live(), 2, "a remote write implies a local one");
    rig.try_get(pages(3..5), Access::ATOMIC).unwrap();
    assert_eq!(rig.live(), 3);
    assert_eq!(rig.try_get(pages(0..1), local).unwrap_err().status(), Status::InvalidAddress);
}

#[test]
fn a_neighbour_that_cannot_be_registered_does_not_fail_a_request() {
    let (rig, pages) = (Rig::with_monitor("", &Blind), pages());
    rig.try_get(pages(0..4), Access::WRITE).unwrap();
    rig.books.lock().unwrap().read_only = range_of(pages(0..1));
    let second = rig.try_get(pages(3..6), Access::WRITE).unwrap();
    assert_eq!(range_of(second.region().memory()), range_of(pages(3..6)));
}

#[test]
fn idle_regions_are_evicted_least_recently_used_first() {
    for limit in ["MAX_REGIONS=3".into(), format!("MAX_SIZE={}", 3 * page())] {
        let (rig, pages) = (Rig::with_monitor(&limit, &Blind), pages());
        for index in [0, 1, 2, 0, 3] {
            rig.get(pages(index..index + 1));
        }
        let counters = rig.cache.counters();
        assert_eq!((counters.hits, counters.misses, counters.evictions), (1, 4, 1));
        assert_eq!((counters.regions, counters.bytes, rig.live()), (3, 3 * page(), 3));
        assert!(rig.hits(pages(0..1)) && rig.hits(pages(2..3)) && !rig.hits(pages(1..2)));
    }
}

#[test]
fn regions_in_use_are_never_evicted_and_more_succeed_uncached() {
    let (rig, pages) = (Rig::with_monitor("MAX_REGIONS=2", &Blind), pages());
    let held = [0, 1, 2].map(|index| rig.get(pages(index..index + 1)));
    assert_eq!((rig.cache.counters().regions, rig.live()), (2, 3));
    drop(held);
    assert_eq!((rig.cache.counters().evictions, rig.live()), (0, 2));
    assert!(rig.hits(pages(0..1)) && rig.hits(pages(1..2)));
}

#[test]
fn what_cannot_be_cached_is_registered_for_one_use() {
    let pages = pages();
    for off in ["ENABLE=n", "MAX_REGIONS=0", "MAX_SIZE=0"] {
        let rig = Rig::with_monitor(off, &Blind);
        assert!(!rig.cache.is_active() && !rig.hits(pages(0..1)) && !rig.hits(pages(0..1)));
        assert_eq!((rig.cache.counters().misses, rig.live()), (2, 0));
    }
    let rig = Rig::with_monitor(&format!("MAX_SIZE={}", 2 * page()), &Blind);
    let mut dmabuf = RegisterParams::from(Access::READ);
    dmabuf.dmabuf = Some(Dmabuf { fd: 0, offset: 0 });
    rig.get(pages(0..1));
    rig.get(pages(4..7));
    rig.get(pages(8..8));
    rig.try_get(pages(9..10), dmabuf).unwrap();
    assert!(rig.live() == 1 && rig.hits(pages(0..1)), "and it evicts nothing");
}

#[test]
fn a_failed_registration_evicts_idle_regions_and_is_retried() {
    let (rig, pages) = (Rig::with_monitor("", &Blind), pages());
    rig.books.lock().unwrap().limit = Some(6 * page());
    let _held = rig.get(pages(0..2));
    rig.get(pages(2..4));
    rig.get(pages(4..6));
    rig.get(pages(8..12));
    assert_eq!((rig.cache.counters().evictions, rig.live()), (2, 2));
    let refused = rig.try_get(pages(10..16), Access::READ).unwrap_err();
    assert!(refused.to_string().contains("ulimit -l"), "{refused}");
    assert!(rig.hits(pages(0..2)));
}

#[test]
fn two_handles_share_a_region_and_either_outlives_the_other_and_the_cache() {
    let (rig, pages) = (Rig::with_monitor("", &Blind), pages());
    let [first, second] = [(); 2].map(|()| rig.try_get(pages(0..1), Access::all()).unwrap());
    assert!(std::ptr::eq(first.region(), second.region()));
    let Rig { cache, books } = rig;
    drop((first, cache));
    assert_eq!(books.lock().unwrap().live.len(), 1);
    assert!(second.invalidate());
    assert!(books.lock().unwrap().live.is_empty());
}

#[test]
fn invalidation_completes_when_the_last_user_has_deregistered() {
    let (rig, pages) = (Arc::new(Rig::with_monitor("", &Blind)), pages());
    assert!(rig.get(pages(0..1)).invalidate());
    assert_eq!(rig.live(), 0);

    let [first, second, third] = [(); 3].map(|()| rig.get(pages(0..1)));
    let ((report, reports), inner) = (mpsc::channel(), rig.clone());
    first.invalidate_then(move || {
        report.send((inner.live(), inner.cache.counters().regions)).unwrap()
    });
    assert!(!rig.hits(pages(0..1)), "it leaves the index at once");
    assert!(!second.invalidate() && rig.hits(pages(0..1)), "its successor stays");
    assert!(reports.try_recv().is_err());
    drop(third);
    assert_eq!(reports.try_recv(), Ok((1, 1)));
}

#[test]
fn a_change_during_a_registration_keeps_it_out_of_the_cache() {
    let monitor: &Scripted = Box::leak(Box::default());
    let (rig, pages) = (Arc::new(Rig::with_monitor("", monitor)), pages());
    rig.get(pages(0..3));
    let (changed, inner) = (range_of(pages(0..1)), rig.clone());
    rig.books.lock().unwrap().meanwhile = Some(Box::new(move || {
        monitor.changes.lock().unwrap().push(changed);
        inner.cache.release_freed();
    }));
    rig.get(pages(2..5));
    assert_eq!(rig.live(), 0);
}

#[test]
fn nothing_hits_while_a_change_is_unreported() {
    let monitor: &Scripted = Box::leak(Box::default());
    let (rig, pages) = (Rig::with_monitor("", monitor), pages());
    rig.get(pages(0..1));
    monitor.unsettled.store(true, Ordering::Relaxed);
    assert!(!rig.hits(pages(0..1)));
    monitor.unsettled.store(false, Ordering::Relaxed);
    assert!(rig.hits(pages(0..1)));
}

#[test]
fn hits_without_the_lock_count_as_uses_and_see_every_change() {
    let monitor: &Scripted = Box::leak(Box::default());
    let (rig, pages) = (Rig::with_monitor("MAX_REGIONS=3", monitor), pages());
    for index in [0, 1, 2, 0, 1, 2, 1, 0, 3] {
        rig.get(pages(index..index + 1));
    }
    assert_eq!(rig.cache.counters().hits, 5);
    assert!(rig.hits(pages(1..2)) && rig.hits(pages(0..1)) && !rig.hits(pages(2..3)));

    // Each is still in use, so the thread could reach it.
    let held = [0, 1].map(|index| rig.get(pages(index..index + 1)));
    monitor.changes.lock().unwrap().push(range_of(pages(0..1)));
    assert!(!std::ptr::eq(rig.get(pages(0..1)).region(), held[0].region()));
    monitor.changes.lock().unwrap().push(range_of(pages(1..2)));
    std::thread::scope(|scope| drop(scope.spawn(|| rig.cache.release_freed())));
    assert!(!std::ptr::eq(rig.get(pages(1..2)).region(), held[1].region()));
}

/// Stops the thread that it is told to, which is then inside the cache's lock.
#[derive(Default)]
struct Trap(Mutex<Option<(mpsc::Sender<()>, mpsc::Receiver<()>)>>);

impl Monitor for Trap {
    fn watch(&self, _: Range<usize>) -> ucs::Result<()> {
        Ok(())
    }

    fn settle(&self) -> bool {
        true
    }

    fn changes(&self, position: u64, _: &mut dyn FnMut(Range<usize>)) -> u64 {
        let trap = self.0.lock().unwrap().take();
        if let Some((caught, release)) = trap {
            caught.send(()).unwrap();
            release.recv_timeout(gtest::DEADLINE).expect("the other thread waits for the lock");
        }
        position
    }
}

#[test]
fn a_thread_that_reuses_a_buffer_does_not_wait_for_another() {
    let monitor: &Trap = Box::leak(Box::default());
    let (rig, pages) = (Rig::with_monitor("", monitor), pages());
    rig.warm(pages(0..1));
    let ((caught, is_caught), (release, is_released)) = (mpsc::channel(), mpsc::channel());
    *monitor.0.lock().unwrap() = Some((caught, is_released));
    std::thread::scope(|scope| {
        scope.spawn(|| rig.cache.counters());
        is_caught.recv_timeout(gtest::DEADLINE).unwrap();
        rig.get(pages(0..1));
        release.send(()).unwrap();
    });
}

#[test]
fn a_hit_does_not_allocate() {
    let (rig, pages) = (Rig::new(""), pages());
    let start = allocations();
    (0..16).for_each(|index| rig.warm(pages(index..index + 1)));
    assert!(allocations() > start, "the allocator is not counting");
    gtest::until("a round in which all hit", || {
        let (before, earlier) = (rig.cache.counters(), allocations());
        (0..16).for_each(|index| drop(rig.get(pages(index..index + 1))));
        let after = rig.cache.counters();
        let all_hit = after.misses == before.misses && after.invalidations == before.invalidations;
        assert!(!all_hit || allocations() == earlier);
        all_hit
    });
}
