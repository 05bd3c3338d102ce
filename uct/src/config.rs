//! The settings of this tier.

use ucs::config::NameList;

use crate::{CacheConfig, CmaConfig, CudaConfig, IbConfig, Mlx5Config, ShmConfig, TcpConfig};

ucs::settings! {
    /// Which transports and devices to use, and each transport's own settings.
    pub struct Config {
        /// The transports to use: self, shm, cma, tcp and rc_verbs. `sm` and `shm` stand for shm
        /// and cma; `mm`, `posix` and `sysv` for shm alone; `rc` and `ib` for rc_verbs. A backslash
        /// before a name turns this off.
        /// A list that names neither cuda nor cuda_copy turns device memory off.
        /// rc_mlx5 (or `rc_x`) has not run on hardware, and is used only if it is named.
        /// UCX's other transport names are accepted and select nothing.
        "TLS" transports: NameList = "all",
        /// The network devices to use, such as `lo`, `eth[0-1]` or `mlx5_0:1`.
        "NET_DEVICES" net_devices: NameList = "all",
        /// Warns once of each UCX_* variable that names no setting.
        "WARN_UNUSED_ENV_VARS" warn_unused_env_vars: bool = "y",
    }
    sections {
        /// The registration cache.
        cache: CacheConfig,
        /// Device memory.
        cuda: CudaConfig,
        /// Shared memory.
        shm: ShmConfig,
        /// Cross-memory attach.
        cma: CmaConfig,
        /// TCP.
        tcp: TcpConfig,
        /// InfiniBand and RoCE.
        ib: IbConfig,
        /// mlx5 adapters.
        mlx5: Mlx5Config,
    }
}
