//! The commands that make and connect queues.

use super::{Bits, Command, Create, Mailbox};

const LEN: usize = 272;

/// Where a queue's ring and doorbell record lie. The ring starts the memory.
#[derive(Clone, Copy, Debug)]
pub struct QueueMemory {
    /// The number under which the memory is registered.
    pub id: u32,
    /// The offset of the doorbell record.
    pub record: u64,
    /// The base-2 logarithm of the ring's slots.
    pub log_slots: u32,
}

/// CREATE_CQ, for 64-byte entries. Its owner never lets it overrun, so the adapter need not check.
#[derive(Clone, Debug)]
pub struct CreateCompletionQueue {
    /// Its ring and record.
    pub memory: QueueMemory,
    /// The page of registers through which it is armed.
    pub page: u32,
    /// The event queue that it signals.
    pub event_queue: u32,
}

impl Command for CreateCompletionQueue {
    fn name(&self) -> &'static str {
        "CREATE_CQ"
    }

    fn encode(&self) -> Mailbox {
        let context = |offset, width| Bits(offset, width).at(0x80);
        let mut mailbox = Mailbox::input(0x400, 0, LEN);
        mailbox
            .set(context(0xe, 1), true)
            .set(context(0x20, 32), self.memory.id)
            .set(context(0x63, 5), self.memory.log_slots)
            .set(context(0x68, 24), self.page)
            .set(context(0xa0, 32), self.event_queue)
            .set(context(0x1c0, 64), self.memory.record)
            .set(Bits(0x2c0, 32), self.memory.id);
        mailbox
    }
}

impl Create for CreateCompletionQueue {}

/// CREATE_RMP: a shared receive queue whose entries form a linked list.
#[derive(Clone, Debug)]
pub struct CreateReceiveQueue {
    /// The protection domain's number.
    pub domain: u32,
    /// Its ring and record.
    pub memory: QueueMemory,
    /// The base-2 logarithm of an entry's bytes.
    pub log_stride: u32,
}

impl Command for CreateReceiveQueue {
    fn name(&self) -> &'static str {
        "CREATE_RMP"
    }

    fn encode(&self) -> Mailbox {
        const READY: u8 = 1;
        let queue = |offset, width| Bits(offset, width).at(0x280);
        let mut mailbox = Mailbox::input(0x90c, 0, LEN);
        mailbox
            .set(Bits(0x108, 4), READY)
            .set(queue(0x48, 24), self.domain)
            .set(queue(0x80, 64), self.memory.record)
            .set(queue(0x10c, 4), self.log_stride)
            .set(queue(0x11b, 5), self.memory.log_slots)
            .set(queue(0x140, 32), self.memory.id)
            .set(queue(0x160, 32), self.memory.id);
        mailbox
    }
}

impl Create for CreateReceiveQueue {}

/// A field of a queue pair's context.
fn pair(offset: usize, width: usize) -> Bits {
    Bits(offset, width).at(0xc0)
}

/// Where the primary path starts in a mailbox that holds a queue pair's context.
const PATH: usize = 0x180;

fn path(offset: usize, width: usize) -> Bits {
    Bits(offset, width).at(PATH)
}

/// The state of a queue pair that has no alternate path.
const MIGRATED: u8 = 3;

/// CREATE_QP, for a reliable connection that receives into a shared queue.
#[derive(Clone, Debug)]
pub struct CreateQueuePair {
    /// The protection domain's number.
    pub domain: u32,
    /// Its send ring and record.
    pub memory: QueueMemory,
    /// The page of registers through which it posts.
    pub page: u32,
    /// 24 bits that each of its completions carries.
    pub user_index: u32,
    /// The completion queue of its sends.
    pub send_completions: u32,
    /// The completion queue of its receives.
    pub receive_completions: u32,
    /// The shared receive queue.
    pub receive_queue: u32,
}

impl Command for CreateQueuePair {
    fn name(&self) -> &'static str {
        "CREATE_QP"
    }

    fn encode(&self) -> Mailbox {
        const DEFAULT_TIMESTAMPS: u8 = 1;
        const SHARED_RECEIVES: u8 = 1;
        const SHORT_MESSAGES_IN_COMPLETIONS: u8 = 1;
        let mut mailbox = Mailbox::input(0x500, 0, LEN);
        mailbox
            .set(pair(0x13, 2), MIGRATED)
            .set(pair(0x28, 24), self.domain)
            .set(pair(0x51, 4), self.memory.log_slots)
            .set(pair(0x58, 2), DEFAULT_TIMESTAMPS)
            .set(pair(0x68, 24), self.page)
            .set(pair(0x88, 24), self.user_index)
            .set(pair(0x3e8, 24), self.send_completions)
            .set(pair(0x4e8, 24), self.receive_completions)
            .set(pair(0x500, 64), self.memory.record)
            .set(pair(0x565, 3), SHARED_RECEIVES)
            .set(pair(0x568, 24), self.receive_queue)
            .set(pair(0x638, 8), SHORT_MESSAGES_IN_COMPLETIONS)
            .set(pair(0x720, 32), self.memory.id)
            .set(Bits(0x840, 32), self.memory.id);
        mailbox
    }
}

impl Create for CreateQueuePair {}

/// The way to a peer's port. What its link layer lacks stays zero.
#[derive(Clone, Copy, Debug, Default)]
#[allow(missing_docs)]
pub struct AddressPath {
    pub port: u8,
    pub source_gid_index: u8,
    pub gid: [u8; 16],
    pub hop_limit: u8,
    // InfiniBand.
    pub lid: u16,
    pub service_level: u8,
    pub global: bool,
    pub traffic_class: u8,
    // RoCE.
    pub mac: [u8; 6],
    pub priority: u8,
    pub udp_source_port: u16,
    pub dscp: u8,
}

/// A change of a queue pair's state. Times and sizes are in the encodings of InfiniBand.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub enum Transition {
    Init {
        port: u8,
        pkey_index: u16,
    },
    ReadyToReceive {
        peer: u32,
        path: AddressPath,
        mtu: u8,
        first_psn: u32,
        log_max_message: u8,
        log_reads: u8,
        min_rnr_timer: u8,
        masked_atomics: bool,
    },
    ReadyToSend {
        first_psn: u32,
        log_reads: u8,
        timeout: u8,
        retries: u8,
        rnr_retries: u8,
    },
    /// Refuses the peer's further reads, writes and atomics.
    NoRemoteAccess,
    Error,
}

/// Takes the queue pair `number` through `transition`.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct ModifyQueuePair {
    pub number: u32,
    pub transition: Transition,
}

impl AddressPath {
    fn encode(&self, mailbox: &mut Mailbox) {
        mailbox
            .set(path(0x28, 1), self.global)
            .set(path(0x30, 16), self.lid)
            .set(path(0x48, 8), self.source_gid_index)
            .set(path(0x58, 8), self.hop_limit)
            .set(path(0x64, 8), self.traffic_class)
            .set_bytes(PATH + 0x80, &self.gid)
            .set(path(0x10a, 6), self.dscp)
            .set(path(0x110, 16), self.udp_source_port)
            .set(path(0x121, 3), self.priority)
            .set(path(0x124, 4), self.service_level)
            .set(path(0x128, 8), self.port)
            .set_bytes(PATH + 0x130, &self.mac);
    }
}

impl Command for ModifyQueuePair {
    fn name(&self) -> &'static str {
        match self.transition {
            Transition::Init { .. } => "RST2INIT_QP",
            Transition::ReadyToReceive { .. } => "INIT2RTR_QP",
            Transition::ReadyToSend { .. } => "RTR2RTS_QP",
            Transition::NoRemoteAccess => "RTS2RTS_QP",
            Transition::Error => "2ERR_QP",
        }
    }

    fn encode(&self) -> Mailbox {
        const CHANGES_REMOTE_RIGHTS: u32 = 0b1110;
        let mut mailbox;
        match self.transition {
            Transition::Init { port, pkey_index } => {
                mailbox = Mailbox::input(0x502, 0, LEN);
                mailbox
                    .set(pair(0x13, 2), MIGRATED)
                    .set(path(0x10, 16), pkey_index)
                    .set(path(0x128, 8), port)
                    .set(pair(0x491, 1), true);
            }
            Transition::ReadyToReceive {
                peer,
                path,
                mtu,
                first_psn,
                log_max_message,
                log_reads,
                min_rnr_timer,
                masked_atomics,
            } => {
                const READS_WRITES_AND_ATOMICS: u8 = 0b111;
                let atomic_mode: u8 = if masked_atomics { 3 } else { 1 };
                mailbox = Mailbox::input(0x503, 0, LEN);
                path.encode(&mut mailbox);
                mailbox
                    .set(Bits(0x80, 32), CHANGES_REMOTE_RIGHTS)
                    .set(pair(0x40, 3), mtu)
                    .set(pair(0x43, 5), log_max_message)
                    .set(pair(0xa8, 24), peer)
                    .set(pair(0x488, 3), log_reads)
                    .set(pair(0x48c, 4), atomic_mode)
                    .set(pair(0x490, 3), READS_WRITES_AND_ATOMICS)
                    .set(pair(0x4a3, 5), min_rnr_timer)
                    .set(pair(0x4a8, 24), first_psn);
            }
            Transition::ReadyToSend { first_psn, log_reads, timeout, retries, rnr_retries } => {
                const LOG_PACKETS_PER_ACKNOWLEDGEMENT: u8 = 8;
                mailbox = Mailbox::input(0x504, 0, LEN);
                mailbox
                    .set(path(0x40, 5), timeout)
                    .set(pair(0x380, 4), LOG_PACKETS_PER_ACKNOWLEDGEMENT)
                    .set(pair(0x388, 3), log_reads)
                    .set(pair(0x38d, 3), retries)
                    .set(pair(0x390, 3), rnr_retries)
                    .set(pair(0x3c8, 24), first_psn);
            }
            Transition::NoRemoteAccess => {
                mailbox = Mailbox::input(0x505, 0, LEN);
                mailbox.set(Bits(0x80, 32), CHANGES_REMOTE_RIGHTS);
            }
            Transition::Error => mailbox = Mailbox::input(0x507, 0, 16),
        }
        mailbox.set(Bits(0x48, 24), self.number);
        mailbox
    }
}
