//! The cache over the adapter that `UCR_TEST_RDMA` names, which really pins pages.

use gtest::interfaces::Pair;
use gtest::replacing::{Blind, Replaceable, Way};
use gtest::{rdma_settings, until};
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
