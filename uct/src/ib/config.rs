//! The settings of InfiniBand and RoCE.

use std::time::Duration;

use ucs::config::{Auto, Size};
use ucs::{Result, error};

ucs::settings! {
    /// The settings of InfiniBand and RoCE adapters, and of reliable connections on them.
    pub struct IbConfig {
        /// The entry of a port's GID table to use. On RoCE, auto prefers version 2 to version 1,
        /// and IPv4 to IPv6. On InfiniBand it is the first.
        "IB_GID_INDEX" gid_index: Auto<u32> = "auto",
        /// The largest packet: 256, 512, 1k, 2k or 4k. It is never more than either port's own.
        "IB_PATH_MTU" path_mtu: Auto<Size> = "auto",
        /// The service level, from 0 to 15.
        "IB_SL" service_level: u32 = "0",
        /// The traffic class of routed packets, from 0 to 255. On RoCE it is the IP header's.
        "IB_TRAFFIC_CLASS" traffic_class: u32 = "0",
        /// Whether the pages of an on-demand region are mapped when it is registered.
        "IB_ODP_PREFETCH" prefetch: bool = "n",
        /// The receive buffers of an interface, which all its peers share. Each pins 8.25 KiB.
        "RC_RX_QUEUE_LEN" receives: u32 = "512",
        /// The operations that one connection may have in the adapter.
        "RC_TX_QUEUE_LEN" sends: u32 = "128",
        /// The operations that all connections of an interface may have in the adapter.
        "RC_TX_CQ_LEN" all_sends: u32 = "4096",
        /// The messages that one peer may send before this side makes progress. At most half of
        /// the receive buffers are offered.
        "RC_FC_WND_SIZE" window: u32 = "128",
        /// The datagrams of connecting peers that can wait for progress. More are sent again.
        "RC_WIREUP_QUEUE_LEN" datagrams: u32 = "512",
        /// How long the adapter waits for an acknowledgement before it sends again.
        "RC_TIMEOUT" timeout: Duration = "1s",
        /// How often it sends again before the connection fails, from 0 to 7. Soft-RoCE takes 7
        /// to mean for ever.
        "RC_RETRY_COUNT" retries: u32 = "6",
        /// The time between probes of an idle connection. The peer's adapter answers them.
        "RC_KEEPALIVE_INTERVAL" keepalive: Duration = "500ms",
        /// How long a connect waits for a process that gives no sign of life. One that only makes
        /// no progress does give them.
        "RC_CONNECT_TIMEOUT" connect_timeout: Duration = "30s",
        /// The longest that dropping an interface blocks for completed sends which the peer has no room for.
        "RC_LINGER" linger: Duration = "10s",
    }
}

impl IbConfig {
    pub(super) fn validate(&self) -> Result<()> {
        for (name, value, allowed) in [
            ("IB_GID_INDEX", self.gid_index.value().unwrap_or(0), 0..=255),
            ("IB_SL", self.service_level, 0..=15),
            ("IB_TRAFFIC_CLASS", self.traffic_class, 0..=255),
            ("RC_RX_QUEUE_LEN", self.receives, 8..=32_768),
            ("RC_TX_QUEUE_LEN", self.sends, 4..=8192),
            ("RC_TX_CQ_LEN", self.all_sends, 64..=1 << 20),
            ("RC_FC_WND_SIZE", self.window, 4..=32_768),
            ("RC_WIREUP_QUEUE_LEN", self.datagrams, 1..=32_768),
            ("RC_RETRY_COUNT", self.retries, 0..=7),
        ] {
            if !allowed.contains(&value) {
                let (least, most) = allowed.into_inner();
                return Err(error!(
                    InvalidParam,
                    "UCX_{name} cannot be {value}: it takes {least} to {most}"
                ));
            }
        }
        match self.path_mtu.value() {
            Some(Size(mtu)) if !(mtu.is_power_of_two() && (256..=4096).contains(&mtu)) => {
                Err(error!(
                    InvalidParam,
                    "UCX_IB_PATH_MTU cannot be {mtu}: it takes 256, 512, 1k, 2k or 4k"
                ))
            }
            _ => Ok(()),
        }
    }
}
