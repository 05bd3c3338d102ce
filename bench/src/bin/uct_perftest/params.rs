//! The tests, and the parameters of one run. The client sends these to the server.

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use ucs::{Result, error};

/// The most segments in a message, and the most operations outstanding.
pub(crate) const MAX_SEGMENTS: usize = 1 << 16;
const MAX_WINDOW: usize = 1 << 16;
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
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Family {
    Tag,
    Am,
    Put,
    Get,
    Atomic,
    Registration,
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
        }
    }

    /// An iteration is a round trip, and counts as two messages.
    pub(crate) fn is_ping_pong(self) -> bool {
        matches!(self, Self::AmLat | Self::PutLat | Self::AddLat | Self::TagLat | Self::TagSyncLat)
    }

    /// Whether an iteration waits for its result, so that its time is a latency.
    pub(crate) fn measures_latency(self) -> bool {
        self.is_ping_pong() || matches!(self, Self::Get | Self::Fadd | Self::Swap | Self::Cswap)
    }

    pub(crate) fn default_outstanding(self) -> usize {
        if self.measures_latency() { 1 } else { 32 }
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
    /// Makes this run's payloads differ from those of any other.
    pub(crate) seed: u64,
}

impl Params {
    pub(crate) fn size(&self) -> usize {
        self.sizes.iter().fold(0, |sum, &size| sum.saturating_add(size))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (family, test, size) = (self.test.family(), name_of(self.test), self.size());
        let layouts: &[Layout] = match family {
            Family::Tag => &[Layout::Contig, Layout::Iov],
            Family::Am => &[Layout::Short, Layout::Shortiov, Layout::Bcopy, Layout::Zcopy],
            Family::Put | Family::Get => &[Layout::Short, Layout::Bcopy, Layout::Zcopy],
            Family::Atomic => &[Layout::Short],
            Family::Registration => return Err(error!(InvalidParam, "{test} takes no peer")),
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
        } else if family == Family::Atomic && size != 4 && size != 8 {
            format!("-s must be 4 or 8 for {test}")
        } else if matches!(family, Family::Put | Family::Get) && size == 0 {
            format!("-s must be at least 1 for {test}")
        } else if family == Family::Am && self.send_layout == Layout::Short && size < 8 {
            "-s must be at least 8 for a short active message, which has an 8-byte header".into()
        } else if family == Family::Am
            && self.send_layout == Layout::Zcopy
            && self.header > self.sizes[0]
        {
            "-H must not exceed the first size of -s, which includes it".into()
        } else if family != Family::Tag && self.transport.is_none() {
            format!("{test} needs a transport: give -x one that `uct_info -d` lists")
        } else if family != Family::Tag && (self.wildcard || self.unexpected) {
            "-C and -U are for the tag tests".into()
        } else {
            return Ok(());
        };
        Err(error!(InvalidParam, "{wrong}"))
    }
}
