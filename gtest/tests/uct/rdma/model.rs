//! What only the adapter model can arrange, on the plain verbs domain. `contrib/test-mlx5` runs it.

#[allow(dead_code)]
#[path = "../../mlx5/mlx5_rdma/control.rs"]
mod control;

use std::os::fd::AsRawFd;

use gtest::interfaces::{Pair, Side};
use gtest::{assert_same, payload, until};
use rustix::fs::{MemfdFlags, memfd_create};
use ucs::Status;
use uct::{Access, Dmabuf, IoVec, RegisterParams, Segments, Started};

use super::{assert_carries_messages, messages_on};
use crate::conformance::{contents, expose, get, send};

const PLAIN: &str = "TLS=rc_verbs IB_MLX5_DEVX=n RC_KEEPALIVE_INTERVAL=inf";

fn a_lossy_fabric_opens_and_closes_each_connection_once(settings: &str) {
    const COUNT: u8 = 20;
    for fabric in ["link=ib,lose=5", "link=roce,lose=7"] {
        control::begin(fabric);
        let mut pair = Pair::new(settings);
        let address = pair.far().interface.address();
        for n in 0..COUNT {
            pair.endpoint = pair.near.interface.connect(&address).unwrap();
            assert_eq!(pair.start(|i, e| send(i, e, 1, &[n])), Ok(Started::Done));
            pair.near.interface.close(pair.endpoint);
            pair.until("Closed", |pair| pair.far().seen.closed.len() > n.into());
        }
        let far = pair.far();
        assert_eq!(far.seen.accepted.len(), 1 + usize::from(COUNT));
        for ((endpoint, error), n) in far.seen.closed.iter().zip(0..) {
            assert_eq!(messages_on(far, *endpoint), [[n]]);
            assert_eq!(error.status(), Status::ConnectionReset);
        }
    }
}

fn ports_on_different_networks_say_so(settings: &str) {
    let [mut infiniband, roce] = ["link=ib", "link=roce"].map(|link| {
        control::begin(link);
        Side::open(settings, false)
    });
    let error = infiniband.interface.connect(&roce.interface.address()).unwrap_err();
    assert_eq!(error.status(), Status::Unreachable);
    assert!(error.to_string().contains("on InfiniBand, and the peer's on RoCE"), "{error}");
}

fn a_peer_with_no_queue_pair_to_spare_refuses(settings: &str) {
    control::begin("");
    let mut pair = Pair::new(settings);
    let (healthy, far_end, address) =
        (pair.endpoint, pair.accepted(), pair.far().interface.address());
    pair.endpoint = pair.near.interface.connect(&address).unwrap();
    control::fail(Some(c"CREATE_QP"), 1);
    // Only the far side makes progress at first, so no repeated request can be accepted instead.
    until("the refusal", || pair.far().progress() == 0 && control::failures() == 1);
    let (near, refused) = (&mut pair.near, pair.endpoint);
    until("Closed", || near.progress() > 0 && !near.seen.closed.is_empty());
    assert_eq!(near.seen.failure(refused).unwrap().status(), Status::Rejected);
    pair.endpoint = healthy;
    assert_carries_messages(&mut pair, far_end);
}

fn a_close_that_gives_up_frees_its_buffers_and_its_queue_pair(settings: &str) {
    control::begin("");
    let mut pair = Pair::new(&format!("{settings} RC_LINGER=100ms"));
    let (_memory, key) = expose(&mut pair, 64, Access::READ);
    let mut bytes = payload(1, 64);
    let whole = [IoVec::from(&mut bytes[..])];
    // SAFETY: `bytes` outlives the region.
    let (_region, local) = unsafe { pair.near.pin(whole[0]) };
    let (interface, endpoint, before) =
        (&mut pair.near.interface, pair.endpoint, control::live(Some(c"qp")));
    control::hold(true);
    assert_eq!(send(interface, endpoint, 1, b"stuck"), Ok(Started::Done));
    // SAFETY: `bytes` is left alone until the endpoint is closed.
    let started = unsafe {
        interface.get_zcopy(endpoint, Segments::registered(&whole, &[local]), &key, key.start())
    };
    assert!(matches!(started, Ok(Started::Pending(_))));
    interface.close(endpoint);
    assert_eq!(control::live(Some(c"qp")), before - 1);
    control::hold(false);
    pair.until("Closed", |pair| !pair.far().seen.closed.is_empty());
    assert_same(&bytes, &payload(1, 64));
}

fn sequence_numbers_wrap(settings: &str) {
    control::begin("");
    let mut pair = Pair::new(settings);
    let (memory, key) = expose(&mut pair, 4, Access::all());
    for n in 1..=70_000u32 {
        let _ = pair.start(|i, e| i.put(e, &n.to_le_bytes(), &key, key.start())).unwrap();
        if n % 5000 == 0 {
            assert_eq!(get(&mut pair, &key, key.start(), 4).unwrap(), n.to_le_bytes());
        }
    }
    pair.flush().unwrap();
    assert_eq!(contents(&memory), 70_000u32.to_le_bytes());
}

fn pages_are_left_unpinned_only_if_the_adapter_can_fault_them_in(settings: &str) {
    for (adapter, prefetches) in [("odp=y", 1), ("odp=n", 0)] {
        control::begin(adapter);
        let side = Side::open(&format!("{settings} IB_ODP_PREFETCH=y"), false);
        let (mut bytes, mut params) = (vec![0; 1 << 16], RegisterParams::from(Access::WRITE));
        params.on_demand = true;
        // SAFETY: `bytes` outlives the region, whose key nobody has.
        unsafe { side.domain.register((&mut bytes[..]).into(), params) }.unwrap();
        assert_eq!(control::calls(c"ADVISE_MR"), prefetches);
    }
}

fn a_dma_buf_is_reachable_or_refused(settings: &str) {
    let file = memfd_create("dma-buf", MemfdFlags::CLOEXEC).unwrap();
    assert_eq!(rustix::io::write(&file, &payload(1, 8192)), Ok(8192));
    let mut params = RegisterParams::from(Access::READ);
    params.dmabuf = Some(Dmabuf { fd: file.as_raw_fd(), offset: 4096 });
    // The addresses are only names: the bytes are the descriptor's.
    let memory = IoVec { base: std::ptr::without_provenance_mut(1 << 40), len: 4096 };
    for adapter in ["dmabuf=y", "dmabuf=n"] {
        control::begin(adapter);
        let mut pair = Pair::new(settings);
        // SAFETY: the file outlives the region, and nothing refers to its pages.
        let region = unsafe { pair.far().domain.register(memory, params) };
        if adapter == "dmabuf=n" {
            assert_eq!(region.unwrap_err().status(), Status::Unsupported);
            continue;
        }
        let key = pair.near.domain.unpack_key(&region.as_ref().unwrap().pack_key()).unwrap();
        assert_same(&get(&mut pair, &key, key.start(), 4096).unwrap(), &payload(1, 8192)[4096..]);
    }
}

gtest::for_each_variant! {
    [
        #[ignore = "needs the adapter model: run contrib/test-mlx5"]
        verbs: &gtest::rdma_settings(super::PLAIN),
    ]
    [
        a_lossy_fabric_opens_and_closes_each_connection_once,
        ports_on_different_networks_say_so,
        a_peer_with_no_queue_pair_to_spare_refuses,
        a_close_that_gives_up_frees_its_buffers_and_its_queue_pair,
        sequence_numbers_wrap,
        pages_are_left_unpinned_only_if_the_adapter_can_fault_them_in,
        a_dma_buf_is_reachable_or_refused,
    ]
}
