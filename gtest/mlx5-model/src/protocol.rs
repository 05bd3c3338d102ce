//! What the library asks of the adapter. Each request is one packet, and gets one reply.
//!
//! Both ends come from one build, so the format has no version.

use serde::{Deserialize, Serialize};

use crate::settings::Settings;

/// No packet is longer.
pub(crate) const MAX_PACKET: usize = 128 << 10;

pub(crate) use postcard::from_bytes as decode;

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(message).expect("plain data")
}

/// An object's number, unique on the adapter. It also serves as its `pdn`, `cqn` or `qpn`.
pub(crate) type Id = u32;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Open {
        settings: Settings,
        devx: bool,
    },
    Close,
    AllocPd,
    AllocUar {
        page: u64,
    },
    CreateAh {
        pd: Id,
        path: Path,
    },
    RegisterRegion {
        pd: Id,
        iova: u64,
        pages: Pages,
    },
    RegisterUmem {
        pages: Pages,
    },
    CreateUmrKey {
        pd: Id,
    },
    /// An eventfd comes with it.
    CreateChannel {
        purpose: Purpose,
    },
    Subscribe {
        channel: Id,
        object: Id,
        events: Vec<u16>,
        cookie: u64,
    },
    NextEvent {
        channel: Id,
    },
    CreateCq {
        ring: u64,
        log_size: u8,
        record: u64,
        channel: Option<Id>,
        cookie: u64,
    },
    ArmCq {
        cq: Id,
        solicited: bool,
    },
    CreateSrq {
        pd: Id,
        capacity: u32,
    },
    CreateQp {
        shape: QpShape,
        cookie: u64,
    },
    ModifyQp {
        qp: Id,
        mask: u32,
        attributes: QpAttributes,
    },
    QueryQp {
        qp: Id,
    },
    PostSend {
        qp: Id,
        work: Work,
    },
    PostReceives {
        queue: Id,
        receives: Vec<Receive>,
    },
    Command {
        route: Route,
        input: Vec<u8>,
        output_length: u32,
    },
    Destroy {
        object: Id,
    },
    Hold {
        held: bool,
    },
    Break,
}

/// With an errno, `value` and `data` may still say more.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Reply {
    pub errno: i32,
    pub id: Id,
    pub value: u64,
    pub data: Vec<u8>,
}

/// Which of the kernel's entry points a mailbox comes through.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Route {
    General,
    Create,
    Modify(Id),
    Query(Id),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Asynchronous,
    Completions,
    Devx,
    /// Events of one subscription merge while they wait.
    DevxWithoutData,
}

/// A range of the client's memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Pages {
    pub address: u64,
    pub length: u64,
    pub access: u32,
    pub pinned: bool,
}

/// `enum ibv_access_flags`, which the adapter uses for every kind of key.
pub(crate) mod access {
    pub(crate) const LOCAL_WRITE: u32 = 1;
    pub(crate) const REMOTE_WRITE: u32 = 2;
    pub(crate) const REMOTE_READ: u32 = 4;
    pub(crate) const ATOMIC: u32 = 8;
    pub(crate) const ZERO_BASED: u32 = 32;
    pub(crate) const ON_DEMAND: u32 = 64;
    /// Implicit in verbs, and a bit of its own in a key's context.
    pub(crate) const LOCAL_READ: u32 = 1 << 31;
}

/// `enum ibv_qp_state`, less the states that the model never enters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) enum QpState {
    #[default]
    Reset,
    Init,
    Rtr,
    Rts,
    Error,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct QpShape {
    pub datagram: bool,
    pub pd: Id,
    pub send_cq: Id,
    pub receive_cq: Id,
    pub shared_queue: Option<Id>,
    pub receive_capacity: u32,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct QpAttributes {
    pub state: QpState,
    pub access: u32,
    pub port: u8,
    pub pkey_index: u16,
    pub qkey: u32,
    pub path: Path,
    pub mtu: u8,
    pub peer: Id,
    pub receive_psn: u32,
    pub send_psn: u32,
    pub rnr_retry: u8,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Path {
    pub port: u8,
    pub lid: u16,
    pub global: bool,
    pub source_index: u8,
    pub gid: [u8; 16],
    pub mac: [u8; 6],
}

/// An address and the key that it is meant for.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Place {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Buffer {
    pub place: Place,
    pub length: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Piece {
    Inline(Vec<u8>),
    Keyed(Buffer),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Receive {
    /// The caller's `wr_id`, or the entry's index.
    pub id: u64,
    pub buffers: Vec<Buffer>,
}

/// A send queue's entry, from verbs or decoded from a ring.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Work {
    /// The caller's `wr_id`, or the index of the entry's first block.
    pub id: u64,
    /// For verbs: how many requests the queue has taken, with this one.
    pub sequence: u32,
    /// As the completion reports it.
    pub opcode: u8,
    pub signalled: bool,
    pub solicited: bool,
    pub operation: Operation,
    pub data: Vec<Piece>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Operation {
    Nop,
    Send { immediate: Option<u32> },
    Datagram { immediate: Option<u32>, path: Path, qp: Id, qkey: u32 },
    Write { remote: Place, immediate: Option<u32> },
    Read { remote: Place },
    Atomic { remote: Place, atomic: Atomic },
    Bind { key: u32, new_key: u32, target: Buffer, access: u32 },
    Invalidate { key: u32 },
    Malformed { reason: String },
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Atomic {
    pub size: u8,
    pub masked: bool,
    pub change: Change,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Change {
    /// No carry leaves a bit that is set in `boundaries`.
    Add {
        addend: u64,
        boundaries: u64,
    },
    Swap {
        swap: u64,
        compare: u64,
        swap_mask: u64,
        compare_mask: u64,
    },
}

/// A verbs completion queue is a ring of 64-byte slots: an `ibv_wc`, then these.
pub(crate) mod slot {
    /// The `sequence` of a send, in host order.
    pub(crate) const SEQUENCE: usize = 48;
    /// 1 for a send, 0 for a receive.
    pub(crate) const IS_SEND: usize = 52;
    /// The parity of the lap, written last. A fresh ring holds 1.
    pub(crate) const OWNER: usize = 63;
}

/// The name of a DevX command, for the log and for failing it.
pub(crate) fn command_name(input: &[u8]) -> &'static str {
    match input.first_chunk().map_or(0, |opcode| u16::from_be_bytes(*opcode)) {
        0x100 => "QUERY_HCA_CAP",
        0x200 => "CREATE_MKEY",
        0x400 => "CREATE_CQ",
        0x500 => "CREATE_QP",
        0x502 => "RST2INIT_QP",
        0x503 => "INIT2RTR_QP",
        0x504 => "RTR2RTS_QP",
        0x505 => "RTS2RTS_QP",
        0x507 => "2ERR_QP",
        0x50a => "2RST_QP",
        0x50b => "QUERY_QP",
        0x842 => "QUERY_LAG",
        0x90c => "CREATE_RMP",
        0xa00 => "CREATE_GENERAL_OBJECT",
        0xb16 => "ALLOW_OTHER_VHCA_ACCESS",
        _ => "UNKNOWN_COMMAND",
    }
}

/// The kinds of object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Kind {
    Context,
    Pd,
    Mr,
    Mkey,
    Alias,
    Umem,
    Uar,
    Channel,
    Cq,
    Srq,
    Rmp,
    Qp,
    Ah,
}

impl Kind {
    /// Its name in the control interface, and the name of the call that releases it.
    pub(crate) fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Context => ("context", "CLOSE_DEVICE"),
            Self::Pd => ("pd", "DEALLOC_PD"),
            Self::Mr => ("mr", "DEREG_MR"),
            Self::Mkey => ("mkey", "DESTROY_MKEY"),
            Self::Alias => ("alias", "DESTROY_GENERAL_OBJECT"),
            Self::Umem => ("umem", "DEREG_UMEM"),
            Self::Uar => ("uar", "FREE_UAR"),
            Self::Channel => ("channel", "DESTROY_CHANNEL"),
            Self::Cq => ("cq", "DESTROY_CQ"),
            Self::Srq => ("srq", "DESTROY_SRQ"),
            Self::Rmp => ("rmp", "DESTROY_RMP"),
            Self::Qp => ("qp", "DESTROY_QP"),
            Self::Ah => ("ah", "DESTROY_AH"),
        }
    }
}
