//! Warns of variables that name no setting.

use ucs::config::take_unknown;
use ucs::log;

use crate::Config;

/// What job scripts and UCX's own `ucx.conf` set, and loses nothing by being ignored: it tunes
/// parts of UCX that have no counterpart here, or tells a build where UCX is. A name that ends
/// with `_` stands for all that begin with it.
///
/// UCX's other settings, such as `UCX_IB_PKEY`, ask for something that will not happen.
const MOOT: &str = "MEM_ MEMTYPE_ MEMTRACK_ MODULE_ MODULES PLUGIN_PATH VFS_ PROFILE_ STATS_ \
    HANDLE_ERRORS ERROR_SIGNALS DEBUG_SIGNO ASYNC_ PROTO_ENABLE UNIFIED_MODE USE_MT_MUTEX \
    ADDRESS_VERSION ADAPTIVE_PROGRESS NUM_EPS NUM_PPN BUILTIN_MEMCPY_ DISTANCE_ BCOPY_BW \
    PROTO_OVERHEAD RCACHE_OVERHEAD IB_SEND_OVERHEAD IB_MLX5_DEVX_OBJECTS IB_ODP_MEM_TYPES \
    REG_NONBLOCK_ CUDA_COPY_BW CUDA_COPY_ASYNC_MEM_TYPE MAX_RMA_RAILS RNDV_FRAG_ \
    MM_ POSIX_ SYSV_ KNEM_ XPMEM_ UD_ DC_ SRD_ GGA_ CUDA_IPC_ GDR_COPY_ ROCM_ ZE_ UGNI_ \
    HOME DIR ROOT PATH PREFIX VERSION";

fn is_moot(name: &str) -> bool {
    let stands_for = |item: &str| name == item || item.ends_with('_') && name.starts_with(item);
    MOOT.split_whitespace().any(stands_for)
}

impl Config {
    /// Logs each `UCX_*` variable that no settings read by this process have, once.
    /// [`discover`](crate::discover) calls this.
    #[doc(hidden)]
    pub fn warn_of_unknown(&self) {
        for unknown in take_unknown() {
            if is_moot(&unknown.bare_name) {
                log!(
                    Diag,
                    "UCX_{} has no effect on this library",
                    unknown.bare_name.escape_debug()
                );
            } else if self.warn_unused_env_vars {
                log!(Warn, "{}", unknown.complaint);
            }
        }
    }
}
