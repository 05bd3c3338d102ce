//! Mappings and their keys: what they grant, who chooses them, and when they die.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::sync::atomic::Ordering::SeqCst;

use gtest::workers::{EXACT, Pair};
use gtest::{assert_same, payload};
use ucp::internals::KEY_FORMAT;
use ucp::{Access, Atomic, AtomicMode, Context, MapOptions, Mapping, RemoteKey, Status};

use crate::{LONG, status};

const LEN: usize = 4096;

/// How a put, a get and a fetching atomic of eight bytes end, a flush after each included.
fn try_all(pair: &Pair, key: &RemoteKey, address: u64) -> [Option<Status>; 3] {
    let endpoint = &pair.endpoint;
    [
        status(pair.sent(endpoint.put(key, address, [0xff; 8])).0.and(pair.flush())),
        status(pair.read(endpoint.get(key, address, 8, [0; 8])).0.and(pair.flush())),
        status(pair.done(endpoint.atomic_fetch(key, address, Atomic::Or(1u64))).and(pair.flush())),
    ]
}

#[track_caller]
fn assert_untouched(mapping: &Mapping) {
    let mut bytes = vec![1; mapping.size()];
    mapping.read(0, &mut bytes).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 0));
}

fn assert_unharmed(pair: &Pair) {
    let receive = pair.receiver().tag_recv(1, EXACT, [0]);
    pair.sent(pair.endpoint.tag_send_sync(1, [1])).0.unwrap();
    assert_eq!(pair.received(receive).1, [1]);
}

fn nothing_passes_the_bounds_or_rights_of_a_key(settings: &str) {
    let pair = Pair::new(settings);
    for allocated in [true, false] {
        let (mapping, key) = pair.map(allocated, LEN, MapOptions::default());
        for address in [key.start() + LEN as u64, key.start() - 8, u64::MAX - 7] {
            assert_eq!(try_all(&pair, &key, address), [Some(Status::OutOfRange); 3]);
        }
        let misaligned = pair.done(pair.endpoint.atomic(&key, key.start() + 2, Atomic::Add(1u32)));
        assert!(misaligned.unwrap_err().to_string().contains("not aligned"));
        assert_eq!(
            status(pair.read(pair.endpoint.get(&key, key.start(), 9, [0; 8])).0),
            Some(Status::InvalidParam)
        );
        assert_untouched(&mapping);

        let (mapping, key) = pair.map(allocated, LEN, MapOptions::new(Access::READ));
        assert_eq!(
            try_all(&pair, &key, key.start()),
            [Some(Status::Rejected), None, Some(Status::Rejected)]
        );
        assert_untouched(&mapping);
    }
}

/// The key with its length doubled and every right given, and with checksums to match.
fn widened(packed: &[u8]) -> Vec<u8> {
    let (mut body, mut forged) = (KEY_FORMAT.open(packed).unwrap().to_vec(), Vec::new());
    body[32..40].copy_from_slice(&(2 * LEN as u64).to_le_bytes());
    body[40] = Access::all().bits();
    KEY_FORMAT.seal(&mut forged, |out| out.extend(body));
    forged
}

fn a_forged_key_grants_nothing(settings: &str) {
    let pair = Pair::new(settings);
    for allocated in [true, false] {
        let (mapping, _) = pair.map(allocated, LEN, MapOptions::new(Access::READ));
        let key = pair.endpoint.unpack_key(&widened(&mapping.pack_key())).unwrap();
        let [put, get, atomic] = try_all(&pair, &key, key.start());
        assert_eq!([put, get, atomic], [Some(Status::Rejected), None, Some(Status::Rejected)]);
        assert!(try_all(&pair, &key, key.start() + LEN as u64).iter().all(Option::is_some));
        assert_untouched(&mapping);
        assert_unharmed(&pair);
    }
}

fn a_key_dies_with_the_last_handle_of_its_mapping(settings: &str) {
    for allocated in [true, false] {
        let pair = Pair::new(settings);
        let (mapping, key) = pair.map(allocated, LEN, MapOptions::default());
        let range = mapping.range(0..8).unwrap();
        drop(mapping);
        assert_eq!(try_all(&pair, &key, key.start()), [None; 3]);
        drop(range);
        assert!(try_all(&pair, &key, key.start()).iter().all(Option::is_some));
        // An adapter ends the connection on which it has refused an access.
        if !settings.contains("TLS=rc") {
            assert_unharmed(&pair);
        }
    }
}

fn a_range_mapped_twice_survives_the_closing_of_either(settings: &str) {
    let pair = Pair::new(settings);
    let mut words = vec![0u64; 512];
    let (base, context) = (words.as_mut_ptr().cast(), pair.receiver().context());
    for (closed, mode) in [(0, AtomicMode::Guess), (1, AtomicMode::Guess), (0, AtomicMode::Cpu)] {
        let map = |()| {
            // SAFETY: `words` outlives the mappings, and is not touched while they exist.
            unsafe { context.map_borrowed(base, LEN, MapOptions::default().atomics(mode)) }.unwrap()
        };
        let mut mappings = Vec::from([(); 2].map(map));
        let mut keys: Vec<_> =
            mappings.iter().map(|m| pair.endpoint.unpack_key(&m.pack_key()).unwrap()).collect();
        drop((mappings.remove(closed), keys.remove(closed)));
        assert_eq!(try_all(&pair, &keys[0], keys[0].start()), [None; 3]);
        pair.done(pair.endpoint.atomic_fetch(&keys[0], keys[0].start() + 8, Atomic::Add(1u32)))
            .unwrap();
    }
    assert_eq!(words[..2], [u64::MAX, 3]);
}

fn a_requested_key_is_ignored_by_default(settings: &str) {
    let pair = Pair::new(settings);
    let [(first, one), (_second, other)] =
        [(); 2].map(|()| pair.map(true, LEN, MapOptions::default().key(0)));
    assert_ne!(one.compare(&other), Ordering::Equal);
    assert_eq!(one.compare(&other), other.compare(&one).reverse());
    assert_eq!(one.compare(&pair.endpoint.unpack_key(&first.pack_key()).unwrap()), Ordering::Equal);
    assert_eq!(
        try_all(&pair, &RemoteKey::chosen(0), first.start()),
        [Some(Status::InvalidAddress); 3]
    );
    assert_untouched(&first);
    assert_unharmed(&pair);
}

fn an_empty_mapping_has_a_key(settings: &str) {
    let pair = Pair::new(settings);
    for allocated in [true, false] {
        let (_mapping, key) = pair.map(allocated, 0, MapOptions::default());
        pair.sent(pair.endpoint.put(&key, key.start(), [0; 0])).0.unwrap();
        assert_eq!(
            status(pair.sent(pair.endpoint.put(&key, key.start(), [0])).0),
            Some(Status::OutOfRange)
        );
    }
}

on_every_transport!("" [
    nothing_passes_the_bounds_or_rights_of_a_key,
    a_forged_key_grants_nothing,
    a_key_dies_with_the_last_handle_of_its_mapping,
    a_range_mapped_twice_survives_the_closing_of_either,
    a_requested_key_is_ignored_by_default,
    an_empty_mapping_has_a_key,
]);

#[test]
#[ignore = "needs an adapter; contrib/test-rdma runs it"]
fn a_range_mapped_twice_survives_with_the_rdma_cache_off() {
    a_range_mapped_twice_survives_the_closing_of_either(&gtest::rdma_settings("RCACHE_ENABLE=n"));
}

#[test]
fn a_chosen_key_needs_no_exchange_and_the_target_checks_all() {
    for transport in ["self", "sm", "tcp"] {
        for addressing in ["virtual", "offset"] {
            let pair =
                Pair::new(&format!("TLS={transport} KEY_MODE=caller KEY_ADDRESSING={addressing}"));
            let (context, key, options) =
                (pair.receiver().context(), RemoteKey::chosen(5), MapOptions::default().key(5));
            let mapping = context.map(LONG, options).unwrap();
            let start = mapping.start();
            assert_eq!(start, if addressing == "offset" { 0 } else { mapping.as_ptr() as u64 });
            assert_eq!(status(context.map(LEN, options)), Some(Status::AlreadyExists));
            assert_eq!(status(context.map(LEN, MapOptions::default())), Some(Status::InvalidParam));

            // No part of a put that is too long lands.
            pair.sent(pair.endpoint.put(&key, start + 1, payload(1, LONG))).0.unwrap();
            assert_eq!(status(pair.flush()), Some(Status::OutOfRange));
            assert_eq!(try_all(&pair, &key, start + LONG as u64), [Some(Status::OutOfRange); 3]);
            assert_untouched(&mapping);
            assert_eq!(try_all(&pair, &key, start + 8), [None; 3]);
            assert_eq!(mapping.atomic_u64(8).unwrap().load(SeqCst), u64::MAX);

            drop(mapping);
            assert_eq!(try_all(&pair, &key, start), [Some(Status::InvalidAddress); 3]);
            let again = context.map(LEN, MapOptions::new(Access::READ).key(5)).unwrap();
            assert_eq!(
                try_all(&pair, &key, again.start()),
                [Some(Status::Rejected), None, Some(Status::Rejected)]
            );
            assert_unharmed(&pair);
        }
    }
}

#[test]
#[ignore = "needs an adapter; contrib/test-rdma runs it"]
fn an_rdma_adapter_refuses_a_chosen_key() {
    let context = Context::new(gtest::config(&gtest::rdma_settings("KEY_MODE=caller"))).unwrap();
    let error = context.map(LEN, MapOptions::default().key(5)).unwrap_err();
    assert!(
        error.status() == Status::Unsupported && error.to_string().contains("UCX_KEY_MODE"),
        "{error}"
    );
}

#[test]
fn only_a_local_peers_allocation_has_a_direct_pointer() {
    for (settings, allocated) in [("TLS=sm", true), ("TLS=sm", false), ("TLS=tcp", true)] {
        let pair = Pair::new(settings);
        let (mapping, key) = pair.map(allocated, LEN, MapOptions::default());
        let pointer = key.pointer(key.start() + 5);
        assert_eq!(pointer.is_some(), settings == "TLS=sm" && allocated);
        assert_eq!(key.pointer(key.start() + LEN as u64 + 1), None);
        if let Some(pointer) = pointer {
            mapping.write(5, &[42]).unwrap();
            // SAFETY: the key is alive, and nothing writes meanwhile.
            assert_eq!(unsafe { pointer.read_volatile() }, 42);
        }
    }
}

#[test]
fn a_key_serves_only_on_an_endpoint_to_its_owner() {
    let (pair, stranger) = (Pair::new("TLS=sm"), gtest::workers::worker("TLS=sm"));
    let (mapping, key) = pair.map(true, LEN, MapOptions::default());
    let wrong = Pair::between(pair.context.clone(), Some(stranger));
    assert_eq!(try_all(&wrong, &key, key.start()), [Some(Status::InvalidAddress); 3]);
    assert_untouched(&mapping);
}

#[test]
fn a_damaged_key_is_refused_with_the_cause() {
    let pair = Pair::new("TLS=all");
    let good = pair.map(true, LEN, MapOptions::default()).0.pack_key();
    for at in 0..good.len() {
        let mut flipped = good.clone();
        flipped[at] ^= 1 << (at % 8);
        for bad in [&good[..at], &flipped] {
            let error = pair.endpoint.unpack_key(bad).unwrap_err();
            assert!(error.to_string().starts_with("malformed remote key: "), "{error}");
        }
    }
    assert_eq!(
        status(pair.context.map(8, MapOptions::default()).unwrap().export()),
        Some(Status::Unsupported)
    );
    assert_eq!(status(pair.context.import(&good)), Some(Status::InvalidAddress));
}

#[test]
fn a_get_that_is_being_answered_fails_when_borrowed_memory_is_unmapped() {
    let (pair, mut bytes) = (Pair::new("TLS=sm RMA_SCHEME=am"), payload(1, 8 << 20));
    // SAFETY: `bytes` is not touched until the mapping is gone.
    let mapping = unsafe {
        pair.receiver().context().map_borrowed(
            bytes.as_mut_ptr(),
            bytes.len(),
            MapOptions::default(),
        )
    };
    let key = pair.endpoint.unpack_key(&mapping.as_ref().unwrap().pack_key()).unwrap();
    let get = pair.endpoint.get(&key, key.start(), bytes.len(), vec![0; bytes.len()]);
    // A message behind the get shows that its answer has begun. The ring holds only a part.
    drop(pair.endpoint.tag_send(1, ""));
    gtest::until("the get", || {
        pair.receiver().progress() == 0 && pair.receiver().tag_probe(1, EXACT).is_some()
    });
    drop(mapping);
    bytes.fill(0xdd);
    let (result, found) = pair.read(get);
    assert_eq!(status(result), Some(Status::InvalidAddress));
    assert_same(&found[found.len() - 100..], &[0; 100]);
}
