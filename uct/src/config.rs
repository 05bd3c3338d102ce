//! The settings of this tier.

use ucs::config::NameList;

use crate::{CmaConfig, ShmConfig, TcpConfig};

ucs::settings! {
    /// Which transports and devices to use, and each transport's own settings.
    pub struct Config {
        /// The transports to use: self, shm, cma and tcp. `sm` and `shm` stand for both shm and
        /// cma; `mm`, `posix` and `sysv` for shm alone. A backslash before a name turns this off.
        /// UCX's other transport names are accepted and select nothing.
        "TLS" transports: NameList = "all",
        /// The network devices to use, such as `lo` or `eth[0-1]`.
        "NET_DEVICES" net_devices: NameList = "all",
    }
    sections {
        /// Shared memory.
        shm: ShmConfig,
        /// Cross-memory attach.
        cma: CmaConfig,
        /// TCP.
        tcp: TcpConfig,
    }
}
