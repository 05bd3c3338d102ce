//! The cache over the adapter that `UCR_TEST_RDMA` names, which really pins pages.

use gtest::interfaces::Pair;
use gtest::replacing::{Blind, Replaceable, Way};
use gtest::workers::{self, EXACT};
use gtest::{assert_same, rdma_settings, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};
use ucs::Status;
use uct::{Access, CacheConfig, IoVec, RegistrationCache, RemoteKey, Segments};

const LEN: usize = 16 << 10;

/// Has the adapter itself read `memory`, as the cache has it registered, and write it to the peer.
fn put(
    pair: &mut Pair,
    cache: &RegistrationCache,
    memory: IoVec,
    to: &RemoteKey,
) -> Result<(), Status> {
    // SAFETY: the adapter pins the pages, and the put runs to its end while they are left alone.
    unsafe {
        let cached = cache.get(memory, Access::empty().into()).unwrap();
        let (parts, keys) = ([memory], [cached.region().local_key()]);
        let _ =
            pair.run(|i, e| i.put_zcopy(e, Segments::registered(&parts, &keys), to, to.start()))?;
    }
    pair.flush()
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn a_replaced_buffer_delivers_its_new_bytes_unless_the_monitor_is_blind() {
    let (mut pair, config) = (Pair::new(&rdma_settings("")), CacheConfig::default());
    let target = pair.far().domain.allocate(LEN, Access::all()).unwrap();
    let key = pair.near.domain.unpack_key(&target.region().pack_key()).unwrap();
    let watching = RegistrationCache::new(pair.near.domain.clone(), &config);
    let blind = RegistrationCache::with_monitor(pair.near.domain.clone(), &config, &Blind);
    assert!(watching.is_active());
    let mut send = |cache: &RegistrationCache, buffer: &Replaceable| {
        let mut delivered = vec![0; LEN];
        put(&mut pair, cache, buffer.memory(), &key).unwrap();
        target.read(0, &mut delivered).unwrap();
        delivered.dedup();
        delivered
    };
    for way in Way::ALL {
        for (cache, expected) in [(&watching, 2), (&blind, 1)] {
            until("malloc to reuse an address", || {
                cache.evict_idle();
                let (mut buffer, hits) = (Replaceable::new(way, LEN, 1), cache.counters().hits);
                until("a hit", || {
                    assert_eq!(send(cache, &buffer), [1]);
                    cache.counters().hits > hits
                });
                let same_address = buffer.replace(2);
                if same_address {
                    assert_eq!(send(cache, &buffer), [expected], "{way:?}");
                }
                same_address
            });
        }
    }
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn a_key_outlasts_either_handle_but_not_its_invalidation() {
    let mut pair = Pair::new(&rdma_settings(""));
    let (source, mut target) =
        (Replaceable::new(Way::Unmap, LEN, 1), Replaceable::new(Way::Unmap, LEN, 0));
    let near = RegistrationCache::new(pair.near.domain.clone(), &CacheConfig::default());
    let far = RegistrationCache::new(pair.far().domain.clone(), &CacheConfig::default());
    // SAFETY: the adapter pins the pages, and they are read only between puts.
    let first = unsafe { far.get(target.memory(), Access::all().into()) }.unwrap();
    let (second, key) =
        (first.clone(), pair.near.domain.unpack_key(&first.region().pack_key()).unwrap());
    drop(first);
    put(&mut pair, &near, source.memory(), &key).unwrap();
    assert_eq!(target.bytes(), [1; LEN]);

    target.bytes().fill(0);
    assert!(second.invalidate());
    assert!(put(&mut pair, &near, source.memory(), &key).is_err());
    assert_eq!(target.bytes(), [0; LEN]);
}

/// Workers whose messages the receiver's adapter reads from the sender's buffer.
fn reading_pair() -> workers::Pair {
    workers::Pair::new(&rdma_settings("RNDV_THRESH=0 RNDV_SCHEME=get_zcopy RCACHE_MAX_SIZE=inf"))
}

fn tag_send(pair: &workers::Pair, buffer: &mut Replaceable, sink: Vec<u8>) -> Vec<u8> {
    // SAFETY: the send ends before the borrow does.
    let bytes: &'static [u8] = unsafe { &*std::ptr::from_ref(buffer.bytes()) };
    let send = pair.endpoint.tag_send(1, bytes);
    let (received, sink) = pair.received(pair.receiver().tag_recv(1, EXACT, sink));
    assert!(received.is_ok() && pair.sent(send).0.is_ok());
    sink
}

/// The kernel's count for this process. These tests run one at a time.
fn pinned_bytes() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace().skip_while(|&word| word != "VmPin:");
    words.nth(1).unwrap().parse::<usize>().unwrap() << 10
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn ucp_sends_a_replaced_buffers_new_bytes_and_unpins_a_freed_one() {
    let (pair, mut sink) = (reading_pair(), Vec::with_capacity(LEN));
    for way in Way::ALL {
        let mut buffer = Replaceable::new(way, LEN, 1);
        sink = tag_send(&pair, &mut buffer, sink);
        buffer.replace(2);
        sink = tag_send(&pair, &mut buffer, sink);
        assert_same(&sink, &[2; LEN]);
        let pinned = pinned_bytes();
        drop(buffer);
        pair.until("its pages to be unpinned", || pinned_bytes() + LEN <= pinned);
    }
}

#[test]
#[ignore = "needs an adapter: run contrib/test-rdma"]
fn idle_regions_make_way_for_a_mapping_at_the_locking_limit() {
    const LARGE: usize = 256 << 10;
    let (pair, mut buffer) = (reading_pair(), Replaceable::new(Way::Unmap, LARGE, 1));
    let _sink = tag_send(&pair, &mut buffer, Vec::with_capacity(LARGE));
    let (sets, limit) = (capabilities(None).unwrap(), getrlimit(Resource::Memlock));
    let effective = sets.effective - CapabilitySet::IPC_LOCK;
    set_capabilities(None, CapabilitySets { effective, ..sets }).unwrap();
    setrlimit(Resource::Memlock, Rlimit { current: Some(pinned_bytes() as u64), ..limit }).unwrap();
    let [fits, too_much] = [(); 2].map(|()| pair.context.map(LARGE, ucp::MapOptions::default()));
    setrlimit(Resource::Memlock, limit).and_then(|()| set_capabilities(None, sets)).unwrap();
    fits.unwrap();
    assert!(too_much.unwrap_err().to_string().contains("ulimit -l"));
}
