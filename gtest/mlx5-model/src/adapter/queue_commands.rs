//! The DevX commands for queues that lie in the client's own memory.

use super::capabilities::{LOG_MAX_COMPLETIONS, LOG_MAX_RECEIVES, LOG_MAX_SEND_BLOCKS};
use super::commands::first;
use super::completions::{CompletionQueue, Cursors};
use super::doorbells::SendRing;
use super::mailbox::{get, layout, put};
use super::queue_pairs::{QueuePair, mask};
use super::receives::{ReceiveQueue, ReceiveRing, Supply};
use super::{Adapter, Line, Outcome, Refusal, Status, firmware_requires};
use crate::protocol::{Id, Kind, Path, QpAttributes, QpShape, QpState, access};

const MAILBOX: usize = 272;
/// The one event queue.
pub(crate) const EVENT_QUEUE: u32 = 7;

layout! {
    CreateCq {
        opcode: 0x0 / 16,
        cqe_sz: 0x88 / 3,
        cc: 0x8b / 1,
        oi: 0x8e / 1,
        cqe_comp_en: 0x91 / 1,
        dbr_umem_id: 0xa0 / 32,
        log_cq_size: 0xe3 / 5,
        uar_page: 0xe8 / 24,
        c_eqn: 0x138 / 8,
        dbr_addr: 0x240 / 64,
        cq_umem_offset: 0x280 / 64,
        cq_umem_id: 0x2c0 / 32,
    }
}

layout! {
    CreateRmp {
        opcode: 0x0 / 16,
        state: 0x108 / 4,
        wq_type: 0x280 / 4,
        pd: 0x2c8 / 24,
        dbr_addr: 0x300 / 64,
        log_wq_stride: 0x38c / 4,
        log_wq_sz: 0x39b / 5,
        dbr_umem_id: 0x3c0 / 32,
        wq_umem_id: 0x3e0 / 32,
        wq_umem_offset: 0x400 / 64,
    }
}

layout! {
    CreateQp {
        opcode: 0x0 / 16,
        st: 0xc8 / 8,
        pm_state: 0xd3 / 2,
        pd: 0xe8 / 24,
        no_sq: 0x110 / 1,
        log_sq_size: 0x111 / 4,
        uar_page: 0x128 / 24,
        user_index: 0x148 / 24,
        cqn_snd: 0x4a8 / 24,
        cqn_rcv: 0x5a8 / 24,
        dbr_addr: 0x5c0 / 64,
        rq_type: 0x625 / 3,
        srqn_rmpn_xrqn: 0x628 / 24,
        cs_req: 0x6f0 / 8,
        cs_res: 0x6f8 / 8,
        dbr_umem_id: 0x7e0 / 32,
        wq_umem_offset: 0x800 / 64,
        wq_umem_id: 0x840 / 32,
    }
}

layout! {
    /// Every transition has this layout, and reads a part of it.
    ModifyQp {
        opcode: 0x0 / 16,
        qpn: 0x48 / 24,
        opt_param_mask: 0x80 / 32,
        pm_state: 0xd3 / 2,
        mtu: 0x100 / 3,
        log_msg_max: 0x103 / 5,
        remote_qpn: 0x168 / 24,
        pkey_index: 0x190 / 16,
        grh: 0x1a8 / 1,
        rlid: 0x1b0 / 16,
        ack_timeout: 0x1c0 / 5,
        src_addr_index: 0x1c8 / 8,
        hop_limit: 0x1d8 / 8,
        rgid_high: 0x200 / 64,
        rgid_low: 0x240 / 64,
        udp_sport: 0x290 / 16,
        vhca_port_num: 0x2a8 / 8,
        rmac: 0x2b0 / 48,
        log_ack_req_freq: 0x440 / 4,
        log_sra_max: 0x448 / 3,
        retry_count: 0x44d / 3,
        rnr_retry: 0x450 / 3,
        next_send_psn: 0x488 / 24,
        log_rra_max: 0x548 / 3,
        atomic_mode: 0x54c / 4,
        rre: 0x550 / 1,
        rwe: 0x551 / 1,
        rae: 0x552 / 1,
        min_rnr_nak: 0x563 / 5,
        next_rcv_psn: 0x568 / 24,
    }
}

impl ModifyQp {
    /// The rights after this command. All but the first transition change only those in the mask.
    fn access(&self, old: u32, all: bool) -> u32 {
        let rights = [
            (self.rre, 2, access::REMOTE_READ),
            (self.rae, 4, access::ATOMIC),
            (self.rwe, 8, access::REMOTE_WRITE),
        ];
        let after = |&(set, bit, right): &(u64, u64, u32)| {
            if all || self.opt_param_mask & bit != 0 { set as u32 * right } else { old & right }
        };
        rights.iter().map(after).sum()
    }

    fn path(&self, roce: bool) -> Path {
        Path {
            port: self.vhca_port_num as u8,
            lid: self.rlid as u16,
            global: roce || self.grh == 1,
            source_index: self.src_addr_index as u8,
            gid: (u128::from(self.rgid_high) << 64 | u128::from(self.rgid_low)).to_be_bytes(),
            mac: self.rmac.to_be_bytes()[2..].try_into().expect("6 bytes"),
        }
    }
}

impl Adapter {
    /// The address of `length` bytes at `offset` in a umem, which joins `uses`.
    fn inside(
        &self,
        context: Id,
        (umem, offset): (u64, u64),
        length: u64,
        uses: &mut Vec<Id>,
    ) -> Outcome<u64> {
        let id = self.find(context, Kind::Umem, umem)?;
        let (memory, _) = self.umems[&id];
        firmware_requires(offset.saturating_add(length) <= memory.length, "beyond the umem")?;
        let address = memory.address + offset;
        firmware_requires(address.is_multiple_of(length.min(64)), "misaligned in the umem")?;
        uses.push(id);
        Ok(address)
    }

    pub(super) fn create_cq(&mut self, context: Id, input: &[u8], line: &mut Line) -> Outcome<Id> {
        let fields = CreateCq::decode(first(input, MAILBOX)?, line);
        firmware_requires(fields.cqe_sz <= 1, "bad cqe_sz")?;
        firmware_requires(fields.cqe_comp_en == 0, "compression is not supported")?;
        firmware_requires(fields.log_cq_size <= LOG_MAX_COMPLETIONS, "too many entries")?;
        firmware_requires(fields.c_eqn == EVENT_QUEUE.into(), "no such event queue")?;
        self.find(context, Kind::Uar, fields.uar_page)?;
        let (mut uses, stride) = (Vec::new(), 64 << fields.cqe_sz);
        let buffer = (fields.cq_umem_id, fields.cq_umem_offset);
        let ring = self.inside(context, buffer, stride << fields.log_cq_size, &mut uses)?;
        firmware_requires(self.umems[&uses[0]].1 & access::LOCAL_WRITE != 0, "a read-only umem")?;
        let record = self.inside(context, (fields.dbr_umem_id, fields.dbr_addr), 8, &mut uses)?;
        let id = self.add(context, Kind::Cq, uses);
        let cq = CompletionQueue {
            ring,
            log_size: fields.log_cq_size as u8,
            stride,
            consumer: (fields.oi == 0).then_some(record),
            channel: None,
            hardware_format: true,
            cursors: Cursors::default(),
        };
        self.cqs.insert(id, cq);
        self.watch_arm_word(context, id, record + 4);
        Ok(id)
    }

    pub(super) fn create_rmp(&mut self, context: Id, input: &[u8], line: &mut Line) -> Outcome<Id> {
        let fields = CreateRmp::decode(first(input, MAILBOX)?, line);
        firmware_requires(self.contexts[&context].settings.rmp, "RMPs are not supported")?;
        firmware_requires(fields.state == 1, "the queue must start ready")?;
        firmware_requires(fields.wq_type <= 1, "striding queues are not supported")?;
        firmware_requires((5..=9).contains(&fields.log_wq_stride), "bad log_wq_stride")?;
        firmware_requires(fields.log_wq_sz <= LOG_MAX_RECEIVES, "too many entries")?;
        let pd = self.find(context, Kind::Pd, fields.pd)?;
        let mut uses = vec![pd];
        let (buffer, length) = (
            (fields.wq_umem_id, fields.wq_umem_offset),
            1 << (fields.log_wq_sz + fields.log_wq_stride),
        );
        let ring = ReceiveRing {
            pid: self.contexts[&context].pid,
            address: self.inside(context, buffer, length, &mut uses)?,
            record: self.inside(context, (fields.dbr_umem_id, fields.dbr_addr), 4, &mut uses)?,
            log_size: fields.log_wq_sz as u8,
            log_stride: fields.log_wq_stride as u8,
            linked: fields.wq_type == 0,
            next: 0,
            taken: 0,
        };
        let id = self.add(context, Kind::Rmp, uses);
        self.watch(context, id, ring.record);
        self.receive_queues.insert(id, ReceiveQueue { pd, supply: Supply::Ring(ring) });
        Ok(id)
    }

    pub(super) fn create_qp(&mut self, context: Id, input: &[u8], line: &mut Line) -> Outcome<Id> {
        let fields = CreateQp::decode(first(input, MAILBOX)?, line);
        firmware_requires(fields.st == 0 && fields.no_sq == 0, "only RC with a send queue")?;
        firmware_requires(fields.log_sq_size <= LOG_MAX_SEND_BLOCKS, "too many blocks")?;
        let uar = self.uar_pages[&self.find(context, Kind::Uar, fields.uar_page)?];
        let shared_queue = match fields.rq_type {
            1 => Some(self.find(context, Kind::Rmp, fields.srqn_rmpn_xrqn)?),
            3 => None,
            _ => return Err(Refusal::Firmware(Status::BadParameter, "rq_type is not modelled")),
        };
        let mut uses: Vec<Id> = shared_queue.into_iter().collect();
        let buffer = (fields.wq_umem_id, fields.wq_umem_offset);
        let address = self.inside(context, buffer, 64 << fields.log_sq_size, &mut uses)?;
        let record = self.inside(context, (fields.dbr_umem_id, fields.dbr_addr), 8, &mut uses)?;
        let mut qp = QueuePair::new(QpShape {
            datagram: false,
            pd: fields.pd as Id,
            send_cq: self.find_hardware_cq(context, fields.cqn_snd)?,
            receive_cq: self.find_hardware_cq(context, fields.cqn_rcv)?,
            shared_queue,
            receive_capacity: 0,
        });
        let scatter = (
            self.scatter_limit(fields.cs_req, 0x11, qp.shape.send_cq)?,
            self.scatter_limit(fields.cs_res, 0x01, qp.shape.receive_cq)?,
        );
        if self.contexts[&context].settings.scatter {
            qp.scatter = scatter;
        }
        qp.user_index = fields.user_index as u32;
        qp.ring = Some(SendRing {
            address,
            log_size: fields.log_sq_size as u8,
            fetched: 0,
            uar,
            newest: Vec::new(),
        });
        let id = self.add_qp(context, qp, uses)?;
        self.watch(context, id, record + 4);
        Ok(id)
    }

    fn find_hardware_cq(&self, context: Id, number: u64) -> Outcome<Id> {
        let id = self.find(context, Kind::Cq, number)?;
        firmware_requires(self.cqs[&id].hardware_format, "a verbs queue cannot serve DevX here")?;
        Ok(id)
    }

    /// `unit` is the setting's value for 32 bytes.
    fn scatter_limit(&self, setting: u64, unit: u64, cq: Id) -> Outcome<u64> {
        let limit = setting / unit * 32;
        let fits = setting.is_multiple_of(unit) && limit <= self.cqs[&cq].stride / 2;
        firmware_requires(fits, "the completion has no room for that payload")?;
        Ok(limit)
    }

    pub(super) fn modify_qp(
        &mut self,
        id: Id,
        opcode: u64,
        input: &[u8],
        line: &mut Line,
    ) -> Outcome<()> {
        let (from, state, given) = match opcode {
            0x502 => (QpState::Reset, QpState::Init, mask::PORT | mask::PKEY),
            0x503 => (
                QpState::Init,
                QpState::Rtr,
                mask::PATH | mask::MTU | mask::PEER | mask::RECEIVE_PSN,
            ),
            0x504 => (QpState::Rtr, QpState::Rts, mask::SEND_PSN | mask::RNR_RETRY),
            0x505 => (QpState::Rts, QpState::Rts, 0),
            _ => {
                line.add("qpn", id);
                let state = if opcode == 0x507 { QpState::Error } else { QpState::Reset };
                return self.apply(id, 0, QpAttributes { state, ..QpAttributes::default() });
            }
        };
        let fields = ModifyQp::decode(first(input, MAILBOX)?, line);
        let old = self.qps[&id].attributes;
        if old.state != from {
            return Err(Refusal::Firmware(
                Status::BadQpState,
                "the queue pair is in another state",
            ));
        }
        if state == QpState::Rtr {
            firmware_requires((1..=30).contains(&fields.log_msg_max), "bad log_msg_max")?;
        }
        let new = QpAttributes {
            state,
            access: fields.access(old.access, from == QpState::Reset),
            port: fields.vhca_port_num as u8,
            pkey_index: fields.pkey_index as u16,
            qkey: 0,
            path: fields.path(self.context_of(id).settings.roce),
            mtu: fields.mtu as u8,
            peer: fields.remote_qpn as Id,
            receive_psn: fields.next_rcv_psn as u32,
            send_psn: fields.next_send_psn as u32,
            rnr_retry: fields.rnr_retry as u8,
        };
        self.apply(id, given | mask::ACCESS, new)?;
        if state == QpState::Rtr {
            self.qp(id).atomic_mode = fields.atomic_mode as u8;
        }
        Ok(())
    }

    pub(super) fn query_qp(&self, id: Id, output: &mut [u8]) {
        let QpAttributes { state, peer, path, port, mtu, .. } = self.qps[&id].attributes;
        put(output, 0xc0, 4, if state == QpState::Error { 6 } else { state as u8 });
        put(output, 0x100, 3, mtu);
        put(output, 0x168, 24, peer);
        put(output, 0x1a8, 1, path.global && !self.context_of(id).settings.roce);
        put(output, 0x1b0, 16, path.lid);
        put(output, 0x1c8, 8, path.source_index);
        put(output, 0x200, 64, get(&path.gid, 0, 64));
        put(output, 0x240, 64, get(&path.gid, 64, 64));
        put(output, 0x2a8, 8, port);
    }
}
