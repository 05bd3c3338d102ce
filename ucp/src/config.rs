//! The settings of this tier.

use std::time::Duration;

use ucs::config::{Auto, Size, Value};
use ucs::log::Level;

ucs::choice! {
    /// How the payload of a rendezvous moves.
    pub enum RndvScheme {
        /// Whichever the cost model finds cheaper.
        Auto = "auto",
        /// The receiver reads it from the sender's memory, wherever that is possible.
        Get = "get_zcopy" | "get_ppln" | "rkey_ptr",
        /// The sender streams it as active messages.
        Stream = "am" | "put_zcopy" | "put_ppln",
    }
}

ucs::choice! {
    /// How puts, gets and atomics are carried out.
    pub enum RmaScheme {
        /// By the transport wherever it can, and otherwise by the target's worker.
        Auto = "auto",
        /// By the target's worker, except for the atomics of an adapter.
        Software = "am",
    }
}

ucs::choice! {
    /// What makes the atomic operations on a mapping. The two are not atomic with each other.
    pub enum AtomicMode {
        /// An adapter if the context has one, and otherwise the processor.
        Guess = "guess",
        /// The processor. Over a network they then need the target to make progress.
        Cpu = "cpu",
        /// The context's first adapter, through which local peers then go too.
        Adapter = "device",
    }
}

ucs::choice! {
    /// Who chooses the key of a mapping.
    pub enum KeyMode {
        /// The library, which ignores a requested key.
        Library = "library",
        /// The caller, so that peers need no exchange.
        Caller = "caller",
    }
}

ucs::choice! {
    /// What peers call the bytes of a mapping.
    pub enum Addressing {
        /// Their addresses in the owner's process.
        Virtual = "virtual",
        /// Their offsets from its start.
        Offset = "offset",
    }
}

/// The size from which messages use rendezvous.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RndvThreshold {
    /// To a peer on this host.
    pub intra: Auto<Size>,
    /// To a peer on another host.
    pub inter: Auto<Size>,
}

impl From<Size> for RndvThreshold {
    fn from(size: Size) -> Self {
        Self { intra: Auto::Is(size), inter: Auto::Is(size) }
    }
}

impl Value for RndvThreshold {
    fn syntax() -> String {
        format!(
            "{}; or such values for intra: and inter:, with a comma between",
            Auto::<Size>::syntax()
        )
    }

    fn parse(text: &str) -> Option<Self> {
        let (mut intra, mut inter, mut both) = (None, None, None);
        for item in text.split(',') {
            let (place, value) = match item.split_once(':') {
                None => (&mut both, item),
                Some((key, value)) if key.trim().eq_ignore_ascii_case("intra") => {
                    (&mut intra, value)
                }
                Some((key, value)) if key.trim().eq_ignore_ascii_case("inter") => {
                    (&mut inter, value)
                }
                Some(_) => return None,
            };
            if place.replace(Auto::parse(value.trim())?).is_some() {
                return None;
            }
        }
        let or_both = |value: Option<_>| value.or(both).unwrap_or(Auto::Auto);
        Some(Self { intra: or_both(intra), inter: or_both(inter) })
    }

    fn to_text(&self) -> String {
        let (intra, inter) = (self.intra.to_text(), self.inter.to_text());
        if intra == inter { intra } else { format!("intra:{intra},inter:{inter}") }
    }
}

ucs::settings! {
    /// Every setting of a [`Context`](crate::Context). [`Settings`](crate::Settings) reads it
    /// from the environment and changes it by name.
    pub struct Config {
        /// How much is printed to standard error, unless the application has a logger of its own.
        "LOG_LEVEL" log_level: Level = "warn",
        /// The size from which a message waits at its sender until a receive matches it. Smaller
        /// ones are sent eagerly, and are copied once more if they arrive unexpected.
        "RNDV_THRESH" rndv_thresh: RndvThreshold = "auto",
        /// How the payload of a rendezvous moves: get_zcopy has the receiver read it, so that it
        /// arrives while the sender computes, and am has the sender stream it.
        "RNDV_SCHEME" rndv_scheme: RndvScheme = "auto",
        /// The size from which data is sent without being copied first, where the transport can.
        "ZCOPY_THRESH" zcopy_thresh: Auto<Size> = "auto",
        /// The most network devices that one long message is striped over: 1 to 8.
        "MAX_RNDV_RAILS" max_rails: u32 = "2",
        /// A rail is left out if the best is more than this many times as fast.
        "MULTI_LANE_MAX_RATIO" max_rail_ratio: f64 = "4",
        /// Prints the lanes and protocols of each endpoint configuration to standard error.
        /// auto does so where UCX_LOG_LEVEL is debug or trace.
        "PROTO_INFO" proto_info: Auto<bool> = "n",
        /// How puts, gets and atomics are carried out: am has the target's worker do it, even
        /// where the transport could.
        "RMA_SCHEME" rma_scheme: RmaScheme = "auto",
        /// What makes the atomics on memory that this process maps: the processor, or an RDMA
        /// adapter. guess takes an adapter if there is one.
        "ATOMIC_MODE" atomic_mode: AtomicMode = "guess",
        /// Who chooses the key of a mapping. An RDMA adapter cannot honour a caller's choice.
        "KEY_MODE" key_mode: KeyMode = "library",
        /// Whether peers name the bytes of a mapping by their addresses, or by offsets from zero.
        "KEY_ADDRESSING" addressing: Addressing = "virtual",
        /// The memory that a worker gives to messages that nothing has received yet, beyond the
        /// 128K that each peer may always use. Past it, only their headers are sent.
        "UNEXPECTED_BUDGET" unexpected_budget: Size = "32M",
        /// The further memory for those headers, at about 256 bytes each. Past it, sends wait at
        /// their sender.
        "UNEXPECTED_HEADERS" unexpected_headers: Size = "16M",
        /// How long a graceful close waits while its sends do not advance at all.
        "CLOSE_TIMEOUT" close_timeout: Duration = "10s",
        /// How long a peer may make no progress before its endpoint fails.
        "PEER_TIMEOUT" peer_timeout: Duration = "inf",
        /// How long to wait for the host of a listener, or of its client, to answer.
        "CM_CONNECT_TIMEOUT" listener_timeout: Duration = "20s",
    }
    sections {
        /// The choice of transports and devices, and their own settings.
        uct: uct::Config,
    }
}

impl Config {
    pub(crate) fn prints_protocols(&self) -> bool {
        self.proto_info.value().unwrap_or(self.log_level >= Level::Debug)
    }
}
