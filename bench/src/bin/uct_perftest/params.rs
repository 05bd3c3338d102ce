//! The tests, and the parameters of one run. The client sends these to the server.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucs::{Result, error};

/// The most segments in a message, and the most operations outstanding.
pub(crate) const MAX_SEGMENTS: usize = 1 << 16;
const MAX_WINDOW: usize = 1 << 16;
const MAX_THREADS: usize = 64;
const MAX_SIZE: usize = 1 << 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[value(rename_all = "snake_case")]
#[serde(rename_all = "snake_case")]
pub(crate) enum Test {
    /// UCT active message latency
    AmLat,
    /// UCT put latency
    PutLat,
    /// UCT atomic add latency
    AddLat,
    /// UCT get latency / bandwidth / message rate
    Get,
    /// UCT atomic fetch-and-add latency / rate
    Fadd,
    /// UCT atomic swap latency / rate
    Swap,
    /// UCT atomic compare-and-swap latency / rate
    Cswap,
    /// UCT active message bandwidth / message rate
    AmBw,
    /// UCT put bandwidth / message rate
    PutBw,
    /// UCT get bandwidth / message rate
    GetBw,
    /// UCT atomic add message rate
    AddMr,
    /// UCT memory registration rates and the cost of each kind of key, with no peer
    MemReg,
    /// UCP tag match latency
    TagLat,
    /// UCP tag match bandwidth
    TagBw,
    /// UCP tag sync match latency
    TagSyncLat,
    /// UCP tag sync match bandwidth
    TagSyncBw,
    /// UCP put latency
    UcpPutLat,
    /// UCP put bandwidth
    UcpPutBw,
    /// UCP get latency / bandwidth / message rate
    UcpGet,
    /// UCP atomic add bandwidth / message rate
    UcpAdd,
    /// UCP atomic fetch-and-add latency / bandwidth / rate
    UcpFadd,
    /// UCP atomic swap latency / bandwidth / rate
    UcpSwap,
    /// UCP atomic compare-and-swap latency / bandwidth / rate
    UcpCswap,
    /// UCP stream bandwidth
    StreamBw,
    /// UCP stream latency
    StreamLat,
    /// UCP am latency
    UcpAmLat,
    /// UCP am bandwidth / message rate
    UcpAmBw,
    /// UCP multi-receive bandwidth / message rate
    MultiRecvBw,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Am,
    Put,
    Get,
    Atomic,
    Registration,
    Tag,
    MultiRecv,
    Stream,
    UcpAm,
    UcpPut,
    UcpGet,
    UcpAtomic,
}

/// The name that a flag's value is typed as.
pub(crate) fn name_of(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|value| value.get_name().to_string()).unwrap_or_default()
}

impl Test {
    pub(crate) fn family(self) -> Family {
        match self {
            Self::TagLat | Self::TagBw | Self::TagSyncLat | Self::TagSyncBw => Family::Tag,
            Self::AmLat | Self::AmBw => Family::Am,
            Self::PutLat | Self::PutBw => Family::Put,
            Self::Get | Self::GetBw => Family::Get,
            Self::MemReg => Family::Registration,
            Self::AddLat | Self::AddMr | Self::Fadd | Self::Swap | Self::Cswap => Family::Atomic,
            Self::MultiRecvBw => Family::MultiRecv,
            Self::StreamBw | Self::StreamLat => Family::Stream,
            Self::UcpAmLat | Self::UcpAmBw => Family::UcpAm,
            Self::UcpPutLat | Self::UcpPutBw => Family::UcpPut,
            Self::UcpGet => Family::UcpGet,
            Self::UcpAdd | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap => Family::UcpAtomic,
        }
    }

    pub(crate) fn is_ucp(self) -> bool {
        use Family::{Am, Atomic, Get, Put, Registration};
        !matches!(self.family(), Am | Put | Get | Atomic | Registration)
    }

    /// An iteration is a round trip, and counts as two messages.
    pub(crate) fn is_ping_pong(self) -> bool {
        matches!(self, Self::AmLat | Self::PutLat | Self::AddLat | Self::TagLat | Self::TagSyncLat)
            || matches!(self, Self::UcpPutLat | Self::StreamLat | Self::UcpAmLat)
    }

    /// Whether an iteration waits for its result, so that its time is a latency.
    pub(crate) fn measures_latency(self) -> bool {
        self.is_ping_pong()
            || matches!(self, Self::Get | Self::Fadd | Self::Swap | Self::Cswap)
            || matches!(self, Self::UcpGet | Self::UcpFadd | Self::UcpSwap | Self::UcpCswap)
    }

    pub(crate) fn default_outstanding(self) -> usize {
        if self.measures_latency() || matches!(self, Self::UcpAdd | Self::StreamBw) {
            1
        } else {
            32
        }
    }

    pub(crate) fn description(self) -> String {
        let help =
            self.to_possible_value().and_then(|value| value.get_help().map(ToString::to_string));
        help.unwrap_or_default().split_once(' ').map(|(_, what)| what.into()).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Layout {
    /// UCT: short operations (the default)
    Short,
    /// UCT: a short active message gathered from the -s list
    Shortiov,
    /// UCT: copied by a callback
    Bcopy,
    /// UCT: zero-copy, with the -s list as segments
    Zcopy,
    /// UCP: one buffer (the default)
    Contig,
    /// UCP: a buffer for each size of the -s list
    Iov,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MemoryType {
    Host,
    Cuda,
    CudaManaged,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum WaitMode {
    Poll,
    Sleep,
}

/// What only the UCP tests take.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct UcpParams {
    pub(crate) threads: usize,
    pub(crate) wait: WaitMode,
    pub(crate) wakeup: bool,
    pub(crate) error_handler: bool,
    pub(crate) preregistered: bool,
    pub(crate) am_copy: bool,
    pub(crate) send_memory: MemoryType,
    pub(crate) recv_memory: MemoryType,
}

impl UcpParams {
    /// Whether the buffers are ranges of mappings.
    pub(crate) fn needs_mappings(&self) -> bool {
        self.preregistered || [self.send_memory, self.recv_memory] != [MemoryType::Host; 2]
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Params {
    pub(crate) test: Test,
    pub(crate) sizes: Vec<usize>,
    pub(crate) iterations: u64,
    pub(crate) warmup: u64,
    pub(crate) outstanding: usize,
    /// How far an active-message sender may be ahead of its receiver.
    pub(crate) window: u64,
    pub(crate) header: usize,
    pub(crate) send_layout: Layout,
    pub(crate) recv_layout: Layout,
    pub(crate) transport: Option<String>,
    pub(crate) device: Option<String>,
    pub(crate) wildcard: bool,
    pub(crate) unexpected: bool,
    pub(crate) heap: bool,
    pub(crate) verify: bool,
    pub(crate) ucp: UcpParams,
    /// Makes this run's payloads differ from those of any other.
    pub(crate) seed: u64,
}

impl Params {
    pub(crate) fn size(&self) -> usize {
        self.sizes.iter().fold(0, |sum, &size| sum.saturating_add(size))
    }

    /// One point of a sweep.
    pub(crate) fn at_size(&self, size: usize) -> Self {
        Self { sizes: vec![size], ..self.clone() }
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (family, test, size) = (self.test.family(), name_of(self.test), self.size());
        let layouts: &[Layout] = match family {
            Family::Am => &[Layout::Short, Layout::Shortiov, Layout::Bcopy, Layout::Zcopy],
            Family::Put | Family::Get => &[Layout::Short, Layout::Bcopy, Layout::Zcopy],
            Family::Atomic => &[Layout::Short],
            Family::Registration => return Err(error!(InvalidParam, "{test} takes no peer")),
            Family::UcpAtomic => &[Layout::Contig],
            _ => &[Layout::Contig, Layout::Iov],
        };
        let wrong = if !layouts.contains(&self.send_layout) || !layouts.contains(&self.recv_layout)
        {
            let names: Vec<_> = layouts.iter().map(|&layout| name_of(layout)).collect();
            format!("-D takes {} for {test}", names.join(", "))
        } else if self.iterations == 0 || self.iterations.checked_add(self.warmup).is_none() {
            "-n must be at least 1, and with -w under 2^64".into()
        } else if !(1..=MAX_SEGMENTS).contains(&self.sizes.len()) || size > MAX_SIZE {
            format!("-s takes 1 to {MAX_SEGMENTS} sizes, of at most 1T together")
        } else if !(1..=MAX_WINDOW).contains(&self.outstanding) {
            format!("-O must be at most {MAX_WINDOW}")
        } else if self.window < 2 {
            "-W must be at least 2".into()
        } else if matches!(family, Family::Atomic | Family::UcpAtomic) && size != 4 && size != 8 {
            format!("-s must be 4 or 8 for {test}")
        } else if !matches!(family, Family::Tag | Family::Am | Family::UcpAm) && size == 0 {
            format!("-s must be at least 1 for {test}")
        } else if family == Family::Am && self.send_layout == Layout::Short && size < 8 {
            "-s must be at least 8 for a short active message, which has an 8-byte header".into()
        } else if family == Family::Am
            && self.send_layout == Layout::Zcopy
            && self.header > self.sizes[0]
        {
            "-H must not exceed the first size of -s, which includes it".into()
        } else if !self.test.is_ucp() && self.transport.is_none() {
            format!("{test} needs a transport: give -x one that `uct_info -d` lists")
        } else if (self.wildcard && !matches!(family, Family::Tag | Family::MultiRecv))
            || (self.unexpected && family != Family::Tag)
        {
            "-C and -U are for the tag tests".into()
        } else if let Some(wrong) = self.ucp_mistake() {
            format!("{test}: {wrong}")
        } else {
            return Ok(());
        };
        Err(error!(InvalidParam, "{wrong}"))
    }

    fn ucp_mistake(&self) -> Option<String> {
        let (family, ucp) = (self.test.family(), &self.ucp);
        let [sends_iov, receives_iov] =
            [self.send_layout, self.recv_layout].map(|layout| layout == Layout::Iov);
        Some(if !(1..=MAX_THREADS).contains(&ucp.threads) {
            format!("-T takes 1 to {MAX_THREADS}")
        } else if ucp.am_copy && family != Family::UcpAm {
            "-y is for ucp_am_lat and ucp_am_bw".into()
        } else if ucp.needs_mappings() && (sends_iov || receives_iov) {
            "-z and -m cuda need -D contig: a handle is for one range of memory".into()
        } else if family == Family::MultiRecv && (ucp.needs_mappings() || receives_iov) {
            "its buffers are contiguous host memory with no handle (see -D, -m and -z)".into()
        } else if family == Family::UcpPut && receives_iov && !sends_iov {
            "the target of a put is contiguous (see -D)".into()
        } else if self.heap && ![ucp.send_memory, ucp.recv_memory].contains(&MemoryType::Host) {
            "--heap is host memory, and -m asks for none".into()
        } else {
            return None;
        })
    }
}
