//! What ucp does with each kind of key.

use std::cmp::Ordering;

use ::ucp::{Atomic, Context, MapOptions, RecvError, Status};
use gtest::workers::{EXACT, Pair, worker};
use gtest::{assert_same, payload, rdma_settings};

use crate::mlx5_rdma::control;

const LEN: usize = 200_000;
const CHUNKED: &str = "IB_REG_MT_THRESH=64K IB_REG_MT_CHUNK=32K";

fn context(model: &str, settings: &str) -> Context {
    control::begin(model);
    Context::new(gtest::config(&rdma_settings(settings))).unwrap()
}

/// The value of the first field with this name.
fn field(line: &str, name: &str) -> u64 {
    let value =
        line.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix("=0x"));
    u64::from_str_radix(value.unwrap_or_else(|| panic!("no {name} in {line}")), 16).unwrap()
}

/// Only the entries of rc_mlx5 are in the model's log. The peer is a local one.
#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_fetch_add_goes_through_the_atomic_key() {
    let path = std::env::temp_dir().join(format!("ucr-atomic-key-{}.log", std::process::id()));
    control::begin(&format!("log={}", path.display()));
    let pair = Pair::new(&rdma_settings(&format!("TLS=sm,rc_mlx5 {CHUNKED}")));
    let (mapping, key) = pair.map(false, LEN, MapOptions::default());
    let last = key.start() + LEN as u64 - 8;
    pair.sent(pair.endpoint.put(&key, last, 40u64.to_ne_bytes())).0.unwrap();
    pair.flush().unwrap();
    assert_eq!(pair.done(pair.endpoint.atomic_fetch(&key, last, Atomic::Add(2u64))), Ok(40));
    let mut sum = [0; 8];
    mapping.read(LEN - 8, &mut sum).unwrap();
    assert_eq!((u64::from_ne_bytes(sum), mapping.has_adapter_atomics()), (42, true));

    let log = std::fs::read_to_string(&path).unwrap();
    std::fs::remove_file(&path).unwrap();
    let entry = |opcode| {
        let is_it = |line: &&str| {
            line.starts_with("WQE") && line.contains("raddr") && field(line, "opcode") == opcode
        };
        log.lines().rfind(is_it).unwrap_or_else(|| panic!("no opcode {opcode:#x} in {log}"))
    };
    let (write, add) = (entry(0x8), entry(0x12));
    assert_ne!(field(add, "rkey"), field(write, "rkey"));
    // The atomic key is the one whose window is the region's, moved by the atomic offset.
    let offset = field(add, "addr") - last;
    let is_atomic_key = |line: &&str| {
        line.starts_with("CREATE_MKEY")
            && line.contains(" a=0x1")
            && field(line, "mkey_7_0") == field(add, "rkey") & 0xff
    };
    let made = log.lines().rfind(is_atomic_key).unwrap_or_else(|| panic!("no atomic key in {log}"));
    assert!(field(made, "start_addr") + field(made, "len") >= last + offset + 8, "{made}");
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_failed_rendezvous_destroys_the_indirect_key_before_it_completes() {
    control::begin("");
    let pair = Pair::new(&rdma_settings(&format!("RNDV_SCHEME=get_zcopy {CHUNKED}")));
    pair.flush().unwrap();
    let before = control::live(Some(c"mkey"));
    let send = pair.endpoint.tag_send(1, payload(1, LEN));
    pair.arrived(1);
    // The key that joins the chunks, and the indirect one.
    assert_eq!(control::live(Some(c"mkey")), before + 2);
    pair.endpoint.clone().abort();
    assert_eq!((send.is_complete(), control::live(Some(c"mkey"))), (true, before));
    let (result, _) = pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LEN)));
    assert!(matches!(result, Err(RecvError::Failed(_))), "{result:?}");
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn the_symmetric_key_of_one_peer_serves_for_another() {
    let transports =
        format!("TLS=cma,{} KEY_ADDRESSING=offset", std::env::var("UCR_TEST_TRANSPORT").unwrap());
    let peers = ["vhca=21", "vhca=22"].map(|function| context(function, &transports));
    let ours = context("vhca=23", &transports);
    let pairs =
        peers.each_ref().map(|peer| Pair::between(ours.clone(), Some(peer.worker().unwrap())));
    // Peers have their heaps at the same address.
    let mut heap = vec![0u64; 512];
    let mut map = |peer: &Context, options| {
        // SAFETY: the heap outlives the mappings, and is read only after they are gone.
        unsafe { peer.map_borrowed(heap.as_mut_ptr().cast(), 4096, options) }.unwrap()
    };
    let plain = peers.each_ref().map(|peer| map(peer, MapOptions::default()));
    let symmetric = peers.each_ref().map(|peer| map(peer, MapOptions::default().symmetric()));
    let keys = |mappings: &[ucp::Mapping; 2]| {
        [0, 1].map(|n| pairs[n].endpoint.unpack_key(&mappings[n].pack_key()).unwrap())
    };
    let ([first, second], [one, other]) = (keys(&symmetric), keys(&plain));
    assert_eq!(first.compare(&second), Ordering::Equal);
    assert_ne!(one.compare(&other), Ordering::Equal);
    for (pair, before) in pairs.iter().zip([0u64, 1]) {
        assert_eq!(pair.done(pair.endpoint.atomic_fetch(&first, 8, Atomic::Add(1))), Ok(before));
    }
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn an_imported_mapping_is_sent_from_received_into_and_opened_to_peers() {
    let owner = context("vhca=24", CHUNKED);
    let original = owner.map_owned(payload(1, LEN), MapOptions::default().exportable()).unwrap();
    let importer = context("vhca=25", "");
    let pair =
        Pair::between(importer.clone(), Some(worker(&rdma_settings("RNDV_SCHEME=get_zcopy"))));
    let imported = importer.import(&original.export().unwrap()).unwrap();
    let all = || imported.range(0..LEN).unwrap();
    let assert_holds = |seed| {
        let mut bytes = vec![0; LEN];
        original.read(0, &mut bytes).unwrap();
        assert_same(&bytes, &payload(seed, LEN));
    };
    assert_eq!(imported.read(0, &mut [0]).unwrap_err().status(), Status::Unsupported);

    let send = pair.endpoint.tag_send(1, all());
    assert_same(
        &pair.received(pair.receiver().tag_recv(1, EXACT, Vec::with_capacity(LEN))).1,
        &payload(1, LEN),
    );
    pair.sent(send).0.unwrap();

    let (remote, key) = pair.map(false, LEN, MapOptions::default());
    remote.write(0, &payload(2, LEN)).unwrap();
    pair.read(pair.endpoint.get(&key, key.start(), LEN, all())).0.unwrap();
    assert_holds(2);

    let back = pair.back();
    let _send = back.tag_send(3, payload(3, LEN));
    pair.received(pair.sender.tag_recv(3, EXACT, all())).0.unwrap();
    assert_holds(3);

    let key = back.unpack_key(&imported.pack_key()).unwrap();
    pair.sent(back.put(&key, key.start(), payload(4, LEN))).0.unwrap();
    pair.done(back.flush()).unwrap();
    assert_holds(4);
}

#[test]
#[ignore = "needs the adapter model: run contrib/test-mlx5"]
fn a_worker_does_without_an_adapter_that_it_cannot_open() {
    let context = context("", "TLS=rc,tcp NET_DEVICES=lo,mlx5_0:1 LOG_LEVEL=error");
    control::fail(Some(c"CREATE_CQ"), 1);
    let pair = Pair::between(context.clone(), None);
    assert_eq!((control::failures(), pair.flush()), (1, Ok(())));
    assert!(pair.endpoint.describe().contains("eager over tcp/lo"));
}
