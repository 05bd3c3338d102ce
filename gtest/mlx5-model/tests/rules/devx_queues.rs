//! Queues in the client's memory, driven by stores alone.

use std::sync::atomic::{Ordering, fence};

use mlx5_model::library::abi::Sge;
use mlx5_model::library::devx::*;
use mlx5_model::library::memory::ibv_alloc_pd;

use crate::rig::*;

// Where things lie in the one umem: 4 blocks to send, 8 slots of 128 bytes, 4 receives, the records.
const SEND_RING: u64 = 0;
const CQ_RING: u64 = 0x400;
const RECEIVE_RING: u64 = 0x800;
const QP_RECORD: u64 = 0xc00;
const CQ_RECORD: u64 = 0xc40;
const RMP_RECORD: u64 = 0xc80;

/// A queue pair that is connected to itself.
struct Loop {
    device: Device,
    base: u64,
    cq: Box<DevxObject>,
    qp: Box<DevxObject>,
    qpn: u64,
    posted: u16,
    polled: u32,
}

fn data(buffer: Sge) -> Vec<u8> {
    mailbox(
        16,
        &[(0, 32, buffer.length.into()), (32, 32, buffer.lkey.into()), (64, 64, buffer.addr)],
    )
}

fn remote(buffer: Sge) -> Vec<u8> {
    mailbox(16, &[(0, 64, buffer.addr), (64, 32, buffer.lkey.into())])
}

fn inline(bytes: &[u8]) -> Vec<u8> {
    let mut segment = [&(1 << 31 | bytes.len() as u32).to_be_bytes(), bytes].concat();
    segment.resize(segment.len().next_multiple_of(16), 0);
    segment
}

/// A completion's opcode and syndrome.
fn outcome(slot: &[u8; 128]) -> (u8, u8) {
    (slot[127] >> 4, slot[64 + 55])
}

impl Loop {
    fn new(settings: &str, scatter: bool) -> Self {
        let (device, base) = (Device::open(settings), pages(4096));
        let umem =
            u64::from(**Box::leak(mlx5dv_devx_umem_reg(device.context, base, 4096, 1).unwrap()));
        let uar = Box::leak(mlx5dv_devx_alloc_uar(device.context, 0).unwrap()).page_id.into();
        let (pd, mut eqn) = (device.pd.handle.into(), 0);
        assert_eq!(mlx5dv_devx_query_eqn(device.context, 0, &mut eqn), 0);
        (0..8).for_each(|slot| poke(base + CQ_RING + 128 * slot + 127, 0xf1u8));
        let cq = |log_size| {
            mailbox(
                272,
                &[
                    (0, 16, 0x400),
                    (0x88, 3, 1),
                    (0xa0, 32, umem),
                    (0xe3, 5, log_size),
                    (0xe8, 24, uar),
                    (0x138, 8, eqn.into()),
                    (0x240, 64, CQ_RECORD),
                    (0x280, 64, CQ_RING),
                    (0x2c0, 32, umem),
                ],
            )
        };
        assert_eq!(device.create(&cq(5)).err(), BAD_PARAMETER, "longer than its umem");
        let (cq, cqn) = device.create(&cq(3)).unwrap();
        let (_, rmpn) = device
            .create(&mailbox(
                272,
                &[
                    (0, 16, 0x90c),
                    (0x108, 4, 1),
                    (0x2c8, 24, pd),
                    (0x300, 64, RMP_RECORD),
                    (0x38c, 4, 5),
                    (0x39b, 5, 2),
                    (0x3c0, 32, umem),
                    (0x3e0, 32, umem),
                    (0x400, 64, RECEIVE_RING),
                ],
            ))
            .unwrap();
        let (qp, qpn) = device
            .create(&mailbox(
                272,
                &[
                    (0, 16, 0x500),
                    (0xe8, 24, pd),
                    (0x111, 4, 2),
                    (0x128, 24, uar),
                    (0x4a8, 24, cqn.into()),
                    (0x5a8, 24, cqn.into()),
                    (0x5c0, 64, QP_RECORD),
                    (0x625, 3, 1),
                    (0x628, 24, rmpn.into()),
                    (0x6f0, 16, if scatter { 0x2202 } else { 0 }),
                    (0x7e0, 32, umem),
                    (0x800, 64, SEND_RING),
                    (0x840, 32, umem),
                ],
            ))
            .unwrap();
        let this = Self { device, base, cq, qp, qpn: qpn.into(), posted: 0, polled: 0 };
        let path = [
            (0x80, 32, 14),
            (0x100, 3, 5),
            (0x103, 5, 30),
            (0x168, 24, this.qpn),
            (0x1b0, 16, LID.into()),
            (0x2a8, 8, 1),
            (0x54c, 4, 3),
            (0x550, 3, 7),
        ];
        assert_eq!(this.modify(0x503, &path), Some(Refused::Firmware(0x10)));
        assert_eq!(this.modify(0x502, &[(0x2a8, 8, 1)]), None);
        assert_eq!(this.modify(0x503, &path), None);
        assert_eq!(this.modify(0x504, &[(0x450, 3, 7)]), None);
        this
    }

    fn modify(&self, opcode: u64, fields: &[(usize, usize, u64)]) -> Option<Refused> {
        let input = mailbox(272, &[&[(0, 16, opcode), (0x48, 24, self.qpn)], fields].concat());
        let mut output = [0; 16];
        // SAFETY: both mailboxes are slices.
        let errno = unsafe {
            mlx5dv_devx_obj_modify(&self.qp, input.as_ptr(), 272, output.as_mut_ptr(), 16)
        };
        (errno != 0).then(|| refused(errno, &output))
    }

    /// Posts a signalled entry.
    fn post(&mut self, opcode: u64, opmod: u64, segments: &[Vec<u8>]) {
        let body = segments.concat();
        let control = mailbox(
            16,
            &[
                (0, 8, opmod),
                (8, 16, self.posted.into()),
                (24, 8, opcode),
                (32, 24, self.qpn),
                (56, 8, 1 + body.len() as u64 / 16),
                (88, 8, 8),
            ],
        );
        for (offset, &byte) in control.iter().chain(&body).enumerate() {
            poke(self.base + SEND_RING + (64 * u64::from(self.posted) + offset as u64) % 256, byte);
        }
        self.announce((16 + body.len()).div_ceil(64) as u16);
    }

    fn announce(&mut self, blocks: u16) {
        self.posted = self.posted.wrapping_add(blocks);
        self.record(QP_RECORD + 4, self.posted.into());
    }

    fn record(&self, offset: u64, value: u32) {
        // Release: the adapter reads the record before what it announces.
        fence(Ordering::Release);
        poke(self.base + offset, value.to_be());
    }

    fn try_poll(&mut self) -> Option<[u8; 128]> {
        let address = self.base + CQ_RING + 128 * u64::from(self.polled % 8);
        if u32::from(peek::<u8>(address + 127) & 1) != self.polled >> 3 & 1 {
            return None;
        }
        // Acquire: the adapter writes the owner bit last.
        fence(Ordering::Acquire);
        let slot = peek(address);
        self.polled += 1;
        self.record(CQ_RECORD, self.polled);
        Some(slot)
    }

    fn poll(&mut self) -> [u8; 128] {
        eventually(|| self.try_poll())
    }

    /// The adapter looks at a context's records before it answers a call.
    fn settle(&self) {
        ibv_alloc_pd(self.device.context).unwrap();
    }

    fn offer(&self, index: u64, next: u64, buffer: Sge) {
        let entry = [mailbox(16, &[(16, 16, next)]), data(buffer)].concat();
        poke::<[u8; 32]>(self.base + RECEIVE_RING + 32 * index, entry.try_into().unwrap());
    }
}

#[test]
fn entries_and_completions_wrap_their_rings() {
    let mut queue = Loop::new("", false);
    let target = queue.device.buffer(150);
    for round in 0..20u8 {
        let index = queue.posted;
        queue.post(0x08, 0, &[remote(target), inline(&[round; 150])]);
        let slot = queue.poll();
        assert_eq!((outcome(&slot), &slot[124..126]), ((0, 0), &index.to_be_bytes()[..]));
        assert_eq!(peek::<[u8; 150]>(target.addr), [round; 150]);
    }
}

#[test]
fn sends_wait_for_receives_and_follow_the_list() {
    let mut queue = Loop::new("", true);
    let buffer = queue.device.buffer(100);
    queue.post(0x0a, 0, &[inline(&[1; 65])]);
    queue.settle();
    assert!(queue.try_poll().is_none());
    [(0, 2), (2, 1), (1, 3)].into_iter().for_each(|(index, next)| queue.offer(index, next, buffer));
    queue.record(RMP_RECORD, 3);
    let slot = queue.poll();
    assert_eq!((slot[127] & 0xfc, slot[125], slot[111]), (0x20, 0, 65));
    assert_eq!(outcome(&queue.poll()), (0, 0));

    // Short messages come in the completion, and leave the buffer alone.
    for (length, index, flag, start) in [(32, 2, 4, 64), (64, 1, 8, 0)] {
        queue.post(0x0a, 0, &[inline(&vec![2; length])]);
        let slot = queue.poll();
        assert_eq!((slot[127] & 0xfc, slot[125]), (0x20 | flag, index));
        assert_eq!(slot[start..][..length], vec![2; length]);
        assert_eq!(outcome(&queue.poll()), (0, 0));
    }
    assert_eq!(peek::<[u8; 65]>(buffer.addr), [1; 65]);
}

#[test]
fn masked_atomics_keep_to_their_fields_and_reply_in_the_reported_order() {
    let mut queue = Loop::new("", false);
    let (target, reply) = (queue.device.buffer(8), queue.device.buffer(8));
    let mut apply = |opcode, size: usize, old: u64, operands: &[u64]| {
        poke(target.addr, old);
        let mut segment: Vec<u8> =
            operands.iter().flat_map(|it| it.to_be_bytes()[8 - size..].to_vec()).collect();
        segment.resize(segment.len().next_multiple_of(16), 0);
        let reply_segment = data(Sge { length: size as u32, ..reply });
        queue.post(
            opcode,
            if size == 4 { 8 } else { 9 },
            &[remote(target), segment, reply_segment],
        );
        assert_eq!(outcome(&queue.poll()), (0, 0));
        let fetched =
            if size == 4 { u32::from_be(peek(reply.addr)).into() } else { peek::<u64>(reply.addr) };
        assert_eq!(fetched, old & u64::MAX >> (64 - 8 * size));
        peek::<u64>(target.addr)
    };
    assert_eq!(apply(0x15, 4, 0x7_ffff_fffe, &[3, 0]), 0x7_0000_0001);
    assert_eq!(apply(0x15, 8, 0x01ff, &[0x0101, 0x80]), 0x0200);
    assert_eq!(apply(0x15, 8, 0b1100, &[0b1010, !0]), 0b0110);
    assert_eq!(apply(0x14, 4, 0x1234, &[0xabcd, 0x0034, 0xff00, 0x00ff]), 0xab34);
    assert_eq!(apply(0x14, 8, 0x1234, &[0xabcd, 0x0035, 0xff00, 0x00ff]), 0x1234);
}

#[test]
fn a_malformed_entry_fails_and_later_ones_are_flushed() {
    type Fault = fn(&mut Loop, Sge);
    let faults: [(u8, Fault); 6] = [
        (2, |queue, _| queue.post(0x7f, 0, &[])),
        (2, |queue, _| queue.post(0x08, 0, &[])),
        (2, |queue, buffer| queue.post(0x10, 0, &[remote(buffer), inline(b"12345678")])),
        (2, |queue, _| queue.announce(1)),
        (2, |queue, _| queue.announce(5)),
        (1, |queue, buffer| {
            queue.post(0x08, 0, &[remote(buffer), data(Sge { length: 0, ..buffer })])
        }),
    ];
    for (syndrome, fault) in faults {
        let mut queue = Loop::new("", false);
        let buffer = queue.device.buffer(8);
        fault(&mut queue, buffer);
        assert_eq!(outcome(&queue.poll()), (13, syndrome));
        queue.post(0, 0, &[]);
        assert_eq!(outcome(&queue.poll()), (13, 5));
    }
}

#[test]
fn events_follow_arming_and_the_error_state() {
    let mut queue = Loop::new("", false);
    let channel = mlx5dv_devx_create_event_channel(queue.device.context, 1).unwrap();
    // SAFETY: the descriptor is open, and each list has one event.
    unsafe {
        assert_eq!(libc::fcntl(**channel, libc::F_SETFL, libc::O_NONBLOCK), 0);
        assert_eq!(mlx5dv_devx_subscribe_devx_event(&channel, Some(&queue.cq), 2, &0, 1), 0);
        assert_eq!(mlx5dv_devx_subscribe_devx_event(&channel, Some(&queue.qp), 2, &0x13, 2), 0);
    }
    let event = |queue: &Loop| {
        queue.settle();
        let mut cookie = [0; 8];
        // SAFETY: there is room for a cookie.
        let length = unsafe { mlx5dv_devx_get_event(&channel, cookie.as_mut_ptr(), 8) };
        (length == 8).then(|| u64::from_ne_bytes(cookie))
    };
    queue.post(0, 0, &[]);
    assert_eq!(event(&queue), None, "not armed");
    queue.record(CQ_RECORD + 4, 0);
    assert_eq!(event(&queue), Some(1), "armed behind a completion");
    queue.record(CQ_RECORD + 4, 1);
    queue.post(0, 0, &[]);
    assert_eq!(event(&queue), None, "armed with a sequence number that is spent");
    queue.record(CQ_RECORD + 4, 1 << 28 | 2);
    assert_eq!(event(&queue), None, "armed with nothing new");
    queue.post(0, 0, &[]);
    assert_eq!(event(&queue), Some(1));
    assert_eq!(queue.modify(0x507, &[]), None);
    assert_eq!((event(&queue), event(&queue)), (Some(2), None));
}
