//! Posting and polling, which callers reach through the context's table of operations.

use std::ffi::c_int;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU8, AtomicU32};

use super::abi::{RecvWr, SendWr, Sge, Wc};
use super::queues::{Ah, Cq, Qp, Srq, UD};
use super::{Link, Outcome, array, lock, require, status};
use crate::protocol::{Atomic, Buffer, Change, Id, Operation, Piece, Place, Receive, Request};
use crate::protocol::{Work, slot};

const SIGNALLED: u32 = 2;
const SOLICITED: u32 = 4;
const INLINE: u32 = 8;
/// So many of the longest receives fit a packet.
const RECEIVES_AT_ONCE: usize = 128;

/// The entries that hold bytes. libmlx5 skips the others.
unsafe fn buffers(list: *const Sge, count: u32) -> impl Iterator<Item = Buffer> {
    // SAFETY: the caller vouches for the list.
    unsafe { array(list, count as usize) }.iter().filter(|sge| sge.length > 0).map(|sge| Buffer {
        place: Place { address: sge.addr, key: sge.lkey },
        length: sge.length.into(),
    })
}

/// The operation, and the opcode of its completion. Only what the opcode uses is initialised.
unsafe fn operation(qp: &Qp, wr: &SendWr) -> Outcome<(Operation, u8)> {
    let immediate = matches!(wr.opcode, 1 | 3).then(|| u32::from_be(wr.imm_data));
    let remote = |key: usize| Place { address: wr.wr[0], key: wr.wr[key] as u32 };
    let atomic = |change| Operation::Atomic {
        remote: remote(3),
        atomic: Atomic { size: 8, masked: false, change },
    };
    Ok(match wr.opcode {
        2 | 3 if qp.qp_type == UD => {
            // SAFETY: the caller passes a live address handle, or null.
            let path =
                unsafe { (wr.wr[0] as *const Ah).as_ref() }.ok_or(libc::EINVAL)?.private.path;
            let (qp, qkey) = (wr.wr[1] as u32, (wr.wr[1] >> 32) as u32);
            (Operation::Datagram { immediate, path, qp, qkey }, 0)
        }
        _ if qp.qp_type == UD => return Err(libc::EINVAL),
        0 | 1 => (Operation::Write { remote: remote(1), immediate }, 1),
        2 | 3 => (Operation::Send { immediate }, 0),
        4 => (Operation::Read { remote: remote(1) }, 2),
        5 => (
            atomic(Change::Swap {
                compare: wr.wr[1],
                swap: wr.wr[2],
                swap_mask: !0,
                compare_mask: !0,
            }),
            3,
        ),
        6 => (atomic(Change::Add { addend: wr.wr[1], boundaries: 0 }), 4),
        7 => (Operation::Invalidate { key: wr.imm_data }, 6),
        8 => {
            let bind = &wr.bind_mw;
            // SAFETY: the caller passes a window and a region, or null.
            let (mw, mr) = unsafe { bind.mw.as_ref().zip(bind.mr.as_ref()) }.ok_or(libc::EINVAL)?;
            let target =
                Buffer { place: Place { address: bind.addr, key: mr.lkey }, length: bind.length };
            (
                Operation::Bind {
                    key: mw.rkey,
                    new_key: bind.rkey,
                    target,
                    access: bind.mw_access_flags,
                },
                5,
            )
        }
        _ => return Err(libc::EINVAL),
    })
}

unsafe fn post_one(qp: &Qp, wr: &SendWr) -> Outcome<()> {
    qp.link.scope.attempt_by_name("POST_SEND")?;
    let (queues, mut posted) = (&qp.private, lock(&qp.private.posted));
    let outstanding = posted.wrapping_sub(lock(&queues.readers[0]).retired[&qp.id]);
    require(outstanding < queues.cap.max_send_wr, libc::ENOMEM)?;
    require(wr.num_sge <= queues.cap.max_send_sge.max(1), libc::ENOMEM)?;
    // SAFETY: the caller vouches for the request.
    let ((operation, opcode), buffers) =
        unsafe { (operation(qp, wr)?, buffers(wr.sg_list, wr.num_sge)) };
    let buffers: Vec<Buffer> = buffers.collect();
    let inline = wr.send_flags & INLINE != 0;
    let length: u64 = buffers.iter().map(|buffer| buffer.length).sum();
    require(!inline || length <= queues.cap.max_inline_data.into(), libc::ENOMEM)?;
    let piece = |buffer: Buffer| match inline {
        // SAFETY: the caller vouches for inline data.
        true => Piece::Inline(
            unsafe { array(buffer.place.address as *const u8, buffer.length as usize) }.to_vec(),
        ),
        false => Piece::Keyed(buffer),
    };
    let work = Work {
        id: wr.wr_id,
        sequence: posted.wrapping_add(1),
        opcode,
        signalled: queues.signals_all || wr.send_flags & SIGNALLED != 0,
        solicited: wr.send_flags & SOLICITED != 0,
        operation,
        data: buffers.into_iter().map(piece).collect(),
    };
    qp.link.ask(&Request::PostSend { qp: qp.id, work })?;
    *posted = posted.wrapping_add(1);
    Ok(())
}

pub unsafe extern "C" fn post_send(
    qp: &Qp,
    mut next: *const SendWr,
    bad: &mut *const SendWr,
) -> c_int {
    status(|| {
        // SAFETY: the caller vouches for the chain.
        while let Some(wr) = unsafe { next.as_ref() } {
            // SAFETY: and for each request in it.
            unsafe { post_one(qp, wr) }.inspect_err(|_| *bad = next)?;
            next = wr.next;
        }
        Ok(())
    })
}

unsafe fn post_receives(
    link: &Link,
    (queue, max_sge): (Id, u32),
    first: *const RecvWr,
    bad: &mut *const RecvWr,
) -> Outcome<()> {
    // SAFETY: the caller vouches for the chain.
    let follow = |wr: *const RecvWr| unsafe { wr.as_ref() };
    let chain: Vec<&RecvWr> = std::iter::successors(follow(first), |wr| follow(wr.next)).collect();
    let valid = chain.iter().take_while(|wr| wr.num_sge <= max_sge).count();
    let mut posted = 0;
    let outcome = link.scope.attempt_by_name("POST_RECV").and_then(|()| {
        for batch in chain[..valid].chunks(RECEIVES_AT_ONCE) {
            // SAFETY: the caller vouches for each list.
            let lists =
                batch.iter().map(|wr| (wr.wr_id, unsafe { buffers(wr.sg_list, wr.num_sge) }));
            let receives =
                lists.map(|(id, list)| Receive { id, buffers: list.collect() }).collect();
            let reply = link.exchange(&Request::PostReceives { queue, receives }, None)?;
            posted += reply.value as usize;
            require(reply.errno == 0, reply.errno)?;
        }
        require(valid == chain.len(), libc::EINVAL)
    });
    if let Some(&refused) = chain.get(posted) {
        *bad = refused;
    }
    outcome
}

pub unsafe extern "C" fn post_recv(
    qp: &Qp,
    first: *const RecvWr,
    bad: &mut *const RecvWr,
) -> c_int {
    // SAFETY: the caller vouches for the chain.
    status(|| unsafe { post_receives(&qp.link, (qp.id, qp.private.cap.max_recv_sge), first, bad) })
}

pub unsafe extern "C" fn post_srq_recv(
    srq: &Srq,
    first: *const RecvWr,
    bad: &mut *const RecvWr,
) -> c_int {
    // SAFETY: the caller vouches for the chain.
    status(|| unsafe { post_receives(&srq.link, (srq.id, srq.private), first, bad) })
}

pub unsafe extern "C" fn poll_cq(cq: &Cq, room: c_int, completions: *mut Wc) -> c_int {
    let (ring, mut reader) = (&cq.private, lock(&cq.private.reader));
    let (size, mut count) = (1 << ring.log_size, 0);
    while count < room {
        let start = 64 * (reader.consumed as usize % size);
        // SAFETY: a byte of the ring. Acquire: the adapter writes this byte last.
        let owner =
            unsafe { AtomicU8::from_ptr(ring.memory.at(start + slot::OWNER)) }.load(Acquire);
        if u32::from(owner) != reader.consumed >> ring.log_size & 1 {
            break;
        }
        // SAFETY: the slot is the reader's until the consumer index passes it.
        let (completion, sequence, is_send): (Wc, u32, u8) = unsafe {
            let memory = &ring.memory;
            (
                *memory.at(start),
                *memory.at(start + slot::SEQUENCE),
                *memory.at(start + slot::IS_SEND),
            )
        };
        reader.consumed = reader.consumed.wrapping_add(1);
        // SAFETY: the word after the slots. Release: the adapter reads it before it reuses one.
        unsafe { AtomicU32::from_ptr(ring.memory.at(64 * size)) }
            .store(reader.consumed.to_be(), Release);
        let Some(retired) = reader.retired.get_mut(&completion.qp_num) else { continue };
        // A reset has retired everything, completions that were still to be polled included.
        if is_send == 1 && sequence.wrapping_sub(*retired) as i32 > 0 {
            *retired = sequence;
        }
        // SAFETY: the caller vouches for `room` completions.
        unsafe { completions.add(count as usize).write(completion) };
        count += 1;
    }
    count
}

pub extern "C" fn req_notify_cq(cq: &Cq, solicited_only: c_int) -> c_int {
    status(|| {
        cq.link.scope.attempt_by_name("ARM_CQ")?;
        cq.link.ask(&Request::ArmCq { cq: cq.id, solicited: solicited_only != 0 })
    })
}
