//! Queue pairs: waiting, failing and flushing; datagrams; events; peers in other processes.

use std::io::{BufRead, BufReader};
use std::os::fd::BorrowedFd;
use std::process::{Command, Stdio};
use std::ptr::{null, null_mut};

use mlx5_model::library::abi::*;
use mlx5_model::library::device::ibv_query_gid;
use mlx5_model::library::events::*;
use mlx5_model::library::queues::*;
use mlx5_model::library::work;
use rustix::event::{PollFd, PollFlags, poll};

use crate::rig::*;

fn readable(fd: i32) -> bool {
    // SAFETY: the descriptor is open.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&Default::default())).unwrap() == 1
}

fn async_events(device: &Device) -> Vec<u32> {
    let next = || {
        let mut event = AsyncEvent::default();
        assert_eq!(ibv_get_async_event(device.context, &mut event), 0);
        // SAFETY: the event is the library's own.
        unsafe { ibv_ack_async_event(&event) };
        event.event_type
    };
    std::iter::from_fn(|| readable(device.context.public.async_fd).then(next)).collect()
}

fn statuses(queue: &Queue) -> Vec<u32> {
    std::iter::from_fn(|| queue.poll()).map(|completion| completion.status).collect()
}

#[test]
fn a_send_waits_for_a_receive_unless_its_retries_are_counted() {
    let device = Device::open("");
    let (near, far) = Queue::connected(&device, &device);
    let (source, target) = (device.buffer(5), device.buffer(8));
    poke(source.addr, *b"hello");
    near.post(&SendWr { opcode: 3, imm_data: 0x1234, ..request(SEND, &source, 0, 0) });
    assert_eq!(statuses(&near), []);
    far.receive(target);
    let arrival = far.poll().unwrap();
    assert_eq!(
        (arrival.wr_id, arrival.opcode, arrival.byte_len, arrival.imm_data),
        (9, 128, 5, 0x1234)
    );
    assert_eq!((statuses(&near), peek::<[u8; 5]>(target.addr)), (vec![0], *b"hello"));

    let (near, far) = (Queue::reliable(&device), Queue::reliable(&device));
    near.connect_with(far.qp.qp_num, |attr| attr.rnr_retry = 6);
    far.connect(&near);
    near.post(&request(SEND, &source, 0, 0));
    assert_eq!(statuses(&near), [13]);
}

#[test]
fn a_receive_that_is_too_short_fails_both_ends() {
    let device = Device::open("");
    let (near, far) = Queue::connected(&device, &device);
    far.receive(device.buffer(8));
    far.receive(device.buffer(8));
    near.post(&request(SEND, &device.buffer(9), 0, 0));
    assert_eq!((statuses(&near), statuses(&far)), (vec![INVALID_REQUEST], vec![1, FLUSHED]));
}

#[test]
fn an_error_flushes_both_queues_and_raises_events_at_the_responder() {
    let (target, initiator) = (Device::open(""), Device::open(""));
    let attr = SrqInitAttr { srq_context: null_mut(), max_wr: 4, max_sge: 1, srq_limit: 0 };
    let srq = ibv_create_srq(&target.pd, &attr).unwrap();
    let (near, far) = (Queue::reliable(&initiator), Queue::new(&target, false, Some(&srq), None));
    let (local, remote) = (initiator.buffer(8), target.buffer(8));
    near.connect(&far);
    near.post(&request(WRITE, &local, remote.addr, remote.lkey));
    assert_eq!(statuses(&near), [], "a peer that is still connecting is waited for");
    far.connect(&near);
    assert_eq!(statuses(&near), [0]);

    near.receive(local);
    for key in [remote.lkey, remote.lkey ^ 1, remote.lkey] {
        near.post(&SendWr { send_flags: 0, ..request(WRITE, &local, remote.addr, key) });
    }
    assert_eq!(statuses(&near), [REMOTE_ACCESS, FLUSHED, FLUSHED]);
    assert_eq!((async_events(&initiator), async_events(&target)), (vec![], vec![3, 16]));
}

#[test]
fn a_peer_that_could_not_answer_exceeds_the_retries() {
    let device = Device::open("");
    let local = device.buffer(8);
    let faults: [fn(&mut QpAttr); 3] =
        [|it| it.ah_attr.dlid += 1, |it| it.sq_psn = 1, |it| it.dest_qp_num = 1];
    for fault in faults {
        let (near, far) = (Queue::reliable(&device), Queue::reliable(&device));
        near.connect_with(far.qp.qp_num, fault);
        far.connect(&near);
        near.post(&request(WRITE, &local, local.addr, local.lkey));
        assert_eq!(statuses(&near), [RETRY_EXCEEDED]);
    }
    let (near, far) = Queue::connected(&device, &device);
    near.post(&request(SEND, &local, 0, 0));
    assert_eq!(ibv_destroy_qp(far.qp), 0);
    assert_eq!(statuses(&near), [RETRY_EXCEEDED]);
}

#[test]
fn only_polling_makes_room_in_a_send_queue() {
    let device = Device::open("");
    let ((near, _far), local) = (Queue::connected(&device, &device), device.buffer(8));
    let write = |send_flags| {
        near.try_post(&SendWr { send_flags, ..request(WRITE, &local, local.addr, local.lkey) })
    };
    assert_eq!([0, 2, 0, 0, 0].map(write), [0, 0, 0, 0, libc::ENOMEM]);
    assert_eq!(statuses(&near), [0]);
    assert_eq!([0, 0, 0].map(write), [0, 0, libc::ENOMEM]);
}

#[test]
fn a_transition_needs_exactly_its_attributes() {
    let device = Device::open("");
    let queue = Queue::reliable(&device);
    let attr = QpAttr { qp_state: 2, path_mtu: 5, ah_attr: by_lid(), ..QpAttr::default() };
    assert_eq!(queue.try_post(&request(SEND, &device.buffer(8), 0, 0)), libc::EINVAL);
    assert_eq!(ibv_modify_qp(&queue.qp, &QpAttr { qp_state: 3, ..attr }, 0x1_2e01), libc::EINVAL);
    let masks = [0x12_9081, 0x12_9381, 0x12_9181];
    assert_eq!(
        masks.map(|mask| ibv_modify_qp(&queue.qp, &attr, mask)),
        [libc::EINVAL, libc::EINVAL, 0]
    );
}

#[test]
fn a_completion_queue_can_overrun() {
    let device = Device::open("");
    let ((near, far), buffer) = (Queue::connected(&device, &device), device.buffer(8));
    for sent in 1..=9 {
        far.receive(buffer);
        near.post(&request(SEND, &buffer, 0, 0));
        near.poll().unwrap();
        assert_eq!(async_events(&device), if sent < 9 { vec![] } else { vec![0, 1] });
    }
}

#[test]
fn arming_gives_one_event_for_a_later_completion() {
    let device = Device::open("strict_arming=y");
    let channel = ibv_create_comp_channel(device.context).unwrap();
    let (near, far) = (Queue::reliable(&device), Queue::new(&device, false, None, Some(&channel)));
    near.connect(&far);
    far.connect(&near);
    let buffer = device.buffer(8);
    let wakes = |send_flags| {
        far.receive(buffer);
        near.post(&SendWr { send_flags, ..request(SEND, &buffer, 0, 0) });
        near.poll().unwrap();
        readable(channel.fd)
    };
    assert!(!wakes(2));
    assert_eq!(work::req_notify_cq(&far.cq, 1), 0);
    assert_eq!([2, 2 | 4].map(wakes), [false, true]);
    let mut cq = null();
    assert_eq!(ibv_get_cq_event(&channel, &mut cq, &mut null_mut()), 0);
    assert_eq!(cq, &raw const *far.cq);
    ibv_ack_cq_events(&far.cq, 1);
    assert!(!wakes(2 | 4));

    assert_eq!(work::req_notify_cq(&far.cq, 0), 0);
    assert!(wakes(2));
    assert_eq!((ibv_destroy_qp(far.qp), ibv_destroy_cq(far.cq)), (0, 0));
    assert!(!readable(channel.fd), "an event that nobody took goes with its queue");
}

#[test]
fn arming_behind_a_completion_gives_an_event_unless_it_is_strict() {
    for (settings, expected) in [("", true), ("strict_arming=y", false)] {
        let device = Device::open(settings);
        let channel = ibv_create_comp_channel(device.context).unwrap();
        let (queue, buffer) = (Queue::new(&device, false, None, Some(&channel)), device.buffer(8));
        queue.connect(&queue);
        queue.post(&request(WRITE, &buffer, buffer.addr, buffer.lkey));
        assert_eq!(work::req_notify_cq(&queue.cq, 0), 0);
        assert_eq!(readable(channel.fd), expected);
    }
}

/// Sends 3 bytes, and gives the flags and the bytes of what arrives.
fn datagram(
    device: &Device,
    (near, far): &(Queue, Queue),
    path: AhAttr,
    qkey: u32,
) -> Option<(u32, [u8; 43])> {
    let (ah, source, target) =
        (ibv_create_ah(&device.pd, &path).unwrap(), device.buffer(3), device.buffer(43));
    poke(source.addr, *b"abc");
    let wr = [&raw const *ah as u64, u64::from(qkey) << 32 | u64::from(far.qp.qp_num), 0, 0];
    far.receive(target);
    near.post(&SendWr { wr, ..request(SEND, &source, 0, 0) });
    assert_eq!(statuses(near), [0]);
    let arrival = far.poll()?;
    assert_eq!((arrival.byte_len, arrival.src_qp), (43, near.qp.qp_num));
    Some((arrival.wc_flags, peek(target.addr)))
}

#[test]
fn datagrams_need_the_right_address_and_can_be_lost() {
    let pair =
        |device| (Queue::new(device, true, None, None), Queue::new(device, true, None, None));
    let device = Device::open("");
    let (flags, bytes) = datagram(&device, &pair(&device), by_lid(), QKEY).unwrap();
    assert_eq!((flags, &bytes[40..]), (0, &b"abc"[..]));
    assert!(datagram(&device, &pair(&device), by_lid(), QKEY + 1).is_none());
    assert!(datagram(&device, &pair(&device), AhAttr { dlid: 2, ..by_lid() }, QKEY).is_none());

    let lossy = Device::open("lose=2");
    let arrived = [(); 4].map(|()| datagram(&lossy, &pair(&lossy), by_lid(), QKEY).is_some());
    assert_eq!(arrived, [true, false, true, false]);

    let roce = Device::open("link=roce");
    assert!(ibv_create_ah(&roce.pd, &by_lid()).is_none());
    let mut path = AhAttr { is_global: 1, ..by_lid() };
    path.grh.sgid_index = 3;
    assert!(datagram(&roce, &pair(&roce), path, QKEY).is_none());
    assert_eq!(ibv_query_gid(roce.context, 1, 3, &mut path.grh.dgid), 0);
    let (flags, bytes) = datagram(&roce, &pair(&roce), path, QKEY).unwrap();
    assert_eq!((flags, bytes[20], &bytes[36..40]), (1, 0x45, &[127, 0, 0, 1][..]));
}

/// The other process is this test again. It takes a named index, connects, and sleeps.
#[test]
fn a_process_serves_without_a_call_and_its_death_frees_its_objects() {
    const RESERVED: u64 = 0x80_0000;
    if let Ok(parent) = std::env::var("PARENT") {
        let (qp, vhca) = parent.split_once(' ').unwrap();
        let device = Device::open(&format!("vhca={vhca}"));
        let (queue, region) =
            (Queue::reliable(&device), device.register(pages(ENTRY), ENTRY, ALL_RIGHTS));
        let key = Ksm { index: RESERVED, ..Ksm::over(&device, &region) }.create(&device).1;
        poke(region.addr, 41u64);
        queue.connect_with(qp.parse().unwrap(), |_| {});
        eprintln!("{} {} {key}", queue.qp.qp_num, region.addr);
        // Until the parent closes the pipe, should it fail before it kills.
        std::io::stdin().lines().next();
        return;
    }
    let device = Device::open("");
    let (queue, local) = (Queue::reliable(&device), device.buffer(8));
    let mut child = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "--nocapture", std::thread::current().name().unwrap()])
        .env(PARENT_ADAPTER, &*ADAPTER)
        .env("PARENT", format!("{} {}", queue.qp.qp_num, device.vhca))
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(child.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let numbers: Vec<u64> = line.split(' ').map(|word| word.parse().expect(&line)).collect();
    queue.connect_with(numbers[0] as u32, |_| {});
    for expected in [41, 42] {
        queue.post(&request(FETCH_ADD, &local, numbers[1], numbers[2] as u32));
        assert_eq!((statuses(&queue), peek::<u64>(local.addr)), (vec![0], expected));
    }
    let region = device.register(pages(ENTRY), ENTRY, ALL_RIGHTS);
    let named = Ksm { index: RESERVED, ..Ksm::over(&device, &region) };
    assert_eq!(named.refusal(&device), Some(Refused::Firmware(6)));

    queue.post(&request(SEND, &local, 0, 0));
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(eventually(|| queue.poll()).status, RETRY_EXCEEDED);
    assert_eq!(named.refusal(&device), None);
}
