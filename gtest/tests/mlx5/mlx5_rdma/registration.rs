//! Registration: its threads, its limits, revoked keys, and imports in another process.

use std::collections::HashSet;
use std::process::Command;

use ucs::Status;
use uct::{Access, IoVec, RegisterParams, Segments};

use super::rig::{
    Arena, Mapping, Rig, bytes_at, edge_words, edges, memory_at, names, open_domain, settings,
};

const CHUNK: u64 = 16 << 10;

/// Holds the handle, in the process that the test below starts.
const EXPORTED: &str = "UCR_TEST_EXPORTED";

/// Swaps the halves of the imported memory, with it as both the local and the remote buffer.
fn swap_halves_of(exported: &[u8]) {
    let mut rig = Rig::new(&settings(""));
    let [local, remote] =
        [&rig.pair.near.domain, &rig.domain].map(|domain| domain.import(exported).unwrap());
    assert_eq!(local.export().unwrap_err().status(), Status::Unsupported);
    let (mut back, key) = (local.memory(), rig.unpack(&remote.pack_key()));
    let front = back.split_to(back.len / 2);
    let saved = rig.domain.allocate(front.len, Access::all()).unwrap();
    let (saved_key, keys) = (rig.unpack(&saved.region().pack_key()), [local.local_key()]);
    for (memory, key, is_put) in
        [(front, &saved_key, true), (back, &key, true), (back, &saved_key, false)]
    {
        let memory = [memory];
        let segments = Segments::registered(&memory, &keys);
        // SAFETY: the exporter leaves its memory alone until this process has ended.
        let _ = (rig.pair)
            .run(|i, e| unsafe {
                match is_put {
                    true => i.put_zcopy(e, segments, key, key.start()),
                    false => i.get_zcopy(e, segments, key, key.start()),
                }
            })
            .unwrap();
        rig.pair.flush().unwrap();
    }
}

/// The CPUs of each thread of this process that registers chunks.
fn cpus_of_registering_threads() -> Vec<String> {
    let status = |task: std::fs::DirEntry| std::fs::read_to_string(task.path().join("status")).ok();
    let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten().filter_map(status);
    let cpus = |status: String| {
        status.lines().find_map(|line| Some(line.strip_prefix("Cpus_allowed_list:")?.trim().into()))
    };
    threads.filter(|status| status.starts_with("Name:\tucr-reg")).filter_map(cpus).collect()
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn chunked_memory_is_the_local_buffer_of_zero_copy_operations() {
    let mut rig = Rig::new(&settings("IB_PCI_RELAXED_ORDERING=y"));
    let [mut source, mut target, mut copy] =
        [5, CHUNK - 1, 0].map(|offset| Arena::new(offset, 4 * CHUNK));
    let (len, mut params) = (4 * CHUNK, RegisterParams::from(Access::empty()));
    let read_only = source.register(&*rig.pair.near.domain, params).unwrap();
    params.local_write = true;
    let writable = copy.register(&*rig.pair.near.domain, params).unwrap();
    let remote = target.register(&*rig.domain, Access::READ | Access::WRITE).unwrap();
    assert_eq!([&read_only, &remote, &writable].map(|region| region.chunks()), [5, 5, 4]);
    let key = rig.unpack(&remote.pack_key());
    let [from, via, to] = [&source, &target, &copy].map(|a| a.range.end - len..a.range.end);

    let (memory, keys) = ([memory_at(&from)], [read_only.local_key()]);
    let segments = Segments::registered(&memory, &keys);
    // SAFETY: `run` waits for the operation, and the arena is left alone meanwhile.
    let _ = rig.pair.run(|i, e| unsafe { i.put_zcopy(e, segments, &key, via.start) }).unwrap();
    rig.pair.flush().unwrap();
    let (memory, keys) = ([memory_at(&to)], [writable.local_key()]);
    let segments = Segments::registered(&memory, &keys);
    // SAFETY: as above.
    let _ = rig.pair.run(|i, e| unsafe { i.get_zcopy(e, segments, &key, via.start) }).unwrap();

    target.expected(via).copy_from_slice(source.expected(from.clone()));
    copy.expected(to).copy_from_slice(source.expected(from));
    [&source, &target, &copy].into_iter().for_each(Arena::assert_as_expected);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn another_process_imports_chunked_memory() {
    if let Ok(text) = std::env::var(EXPORTED) {
        let exported: Vec<u8> = text.split(' ').map(|byte| byte.parse().unwrap()).collect();
        return swap_halves_of(&exported);
    }
    let domain = open_domain(&settings("")).unwrap();
    let mut arena = Arena::new(77, 6 * CHUNK);
    let region = arena.register(&*domain, Access::all()).unwrap();
    assert_eq!(region.chunks(), 7);
    let exported = region.export().unwrap();
    assert_eq!(region.export().unwrap(), exported);

    let text: Vec<_> = exported.iter().map(u8::to_string).collect();
    let this_test = std::thread::current().name().unwrap().to_string();
    let mut importer = Command::new(std::env::current_exe().unwrap());
    importer.args(["--ignored", "--exact", &this_test]).env(EXPORTED, text.join(" "));
    let output = importer.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    let whole = arena.range.clone();
    arena.expected(whole).rotate_left(3 * CHUNK as usize);
    arena.assert_as_expected();
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_damaged_or_outlived_export_is_refused() {
    let (domain, arena) = (open_domain(&settings("")).unwrap(), Arena::new(0, 100));
    let exported = arena.register(&*domain, Access::all()).unwrap().export().unwrap();
    // This one is likely to have the index that the first had.
    let successor = arena.register(&*domain, Access::all()).unwrap();
    let fresh = successor.export().unwrap();
    let error = domain.import(&exported).unwrap_err().to_string();
    assert!(error.contains("may be gone") && error.contains("syndrome"), "{error}");
    for at in 0..fresh.len() {
        let mut damaged = fresh.clone();
        damaged[at] ^= 1;
        for bytes in [&damaged, &fresh[..at]] {
            assert_eq!(domain.import(bytes).unwrap_err().status(), Status::InvalidAddress);
        }
    }
    assert_eq!(domain.import(&fresh).unwrap().memory().len, 100);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn a_revoked_key_never_names_a_later_region() {
    // A function of its own, whose indexes other tests do not shuffle.
    if super::control::is_on_model() {
        super::control::begin("vhca=31");
    }
    let (mut rig, mut arena) = (Rig::new(&settings("")), Arena::new(0, 4096));
    let (mut revoked, mut first) = (HashSet::new(), None);
    // The tags go round several times.
    for _ in 0..600 {
        let region = arena.register(&*rig.domain, Access::all()).unwrap();
        let packed = region.pack_revocable_key().unwrap();
        assert!(!revoked.contains(&names(&*rig.domain, &region.pack_key())[0]));
        assert!(names(&*rig.domain, &packed).into_iter().all(|name| revoked.insert(name)));
        first.get_or_insert(packed);
    }
    let region = arena.register(&*rig.domain, Access::all()).unwrap();
    let key = rig.unpack(&region.pack_revocable_key().unwrap());
    let stale = rig.unpack_boundless(&first.unwrap());
    Access::all().iter().for_each(|right| rig.assert_refuses(&stale, right, arena.range.start));
    rig.assert_reaches(&key, &mut arena, CHUNK);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn threads_share_a_domain() {
    let domain = open_domain(&settings("IB_PCI_RELAXED_ORDERING=y")).unwrap();
    let work = || {
        let arena = Arena::new(9, 3 * CHUNK);
        let round = |_| {
            let region = arena.register(&*domain, Access::all()).unwrap();
            assert_eq!(region.chunks(), 4);
            names(&*domain, &region.pack_revocable_key().unwrap())
        };
        (0..40).flat_map(round).collect::<Vec<_>>()
    };
    let all: HashSet<_> = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(work));
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert_eq!(all.len(), 4 * 40 * 2);
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn threads_are_bound_on_request() {
    for binding in ["device", "memory"] {
        let more = format!("IB_REG_MT_BIND={binding} IB_REG_MT_THREADS=3");
        let (domain, arena) = (open_domain(&settings(&more)).unwrap(), Arena::new(0, 4 * CHUNK));
        assert_eq!(arena.register(&*domain, Access::all()).unwrap().chunks(), 4);
        // A listing of threads can skip some while others exit.
        gtest::until("three threads with one CPU each", || {
            cpus_of_registering_threads().iter().filter(|cpus| cpus.parse::<u32>().is_ok()).count()
                >= 3
        });
    }
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn empty_and_impossible_ranges_do_no_harm() {
    let domain = open_domain(&settings("")).unwrap();
    let empty = domain.allocate(0, Access::all()).unwrap();
    let key = domain.unpack_key(&empty.region().pack_revocable_key().unwrap()).unwrap();
    assert_eq!(key.size(), 0);
    for (start, len) in [(usize::MAX - 10, 100), (4096, usize::MAX), (1 << 62, 1 << 20)] {
        let memory = IoVec { base: std::ptr::without_provenance_mut(start), len };
        // SAFETY: no such memory exists.
        assert!(unsafe { domain.register(memory, Access::READ.into()) }.is_err());
    }
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn an_allocation_outlives_its_domain() {
    let allocation = open_domain(&settings("")).unwrap().allocate(100_000, Access::all()).unwrap();
    assert!(allocation.region().chunks() > 1);
    allocation.region().pack_revocable_key().unwrap();
}

#[test]
#[ignore = "needs an mlx5 adapter: run contrib/test-mlx5"]
fn huge_memory_is_chunked_by_default() {
    const GIB: u64 = 1 << 30;
    let (mut rig, mapping) = (Rig::new(&gtest::rdma_settings("")), Mapping::new(9 << 30));
    // It ends on a seam, where the atomic key needs its spare entry.
    let end = mapping.aligned(2 << 30) + 6 * GIB;
    let range = end - 4 * GIB - 12_345..end;
    // SAFETY: the pages are only copied from, between operations.
    let region = unsafe { rig.domain.register(memory_at(&range), Access::all().into()) }.unwrap();
    let cpus = ucs::topology::Topology::of_host().allowed_cpus().len();
    assert_eq!(region.chunks(), if cpus > 1 { 3 } else { 1 });
    for packed in [region.pack_key(), region.pack_revocable_key().unwrap()] {
        let key = rig.unpack(&packed);
        for edge in edges(&range, 2 * GIB) {
            assert_eq!(rig.put(&key, edge.clone()).unwrap(), bytes_at(edge.clone()));
            assert_eq!(rig.get(&key, edge.clone()).unwrap(), bytes_at(edge));
        }
        for at in edge_words(&range, 2 * GIB) {
            let sum = rig.add(&key, at, 5).unwrap().wrapping_add(5);
            assert_eq!(bytes_at(at..at + 8), sum.to_ne_bytes());
        }
        let boundless = rig.unpack_boundless(&packed);
        for right in Access::all() {
            rig.assert_refuses(&boundless, right, range.start - 1);
            rig.assert_refuses(&boundless, right, range.end);
        }
    }
}
