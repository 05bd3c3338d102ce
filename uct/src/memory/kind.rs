//! Where memory is.

use std::fmt;

/// Where a buffer's bytes are, and so who can touch them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory, pinned or not.
    #[default]
    Host,
    /// The memory of the CUDA device with this ordinal. The CPU cannot touch it.
    Cuda(u16),
    /// CUDA managed memory, allocated on the device with this ordinal.
    CudaManaged(u16),
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.pad("host"),
            Self::Cuda(device) => f.pad(&format!("cuda:{device}")),
            Self::CudaManaged(device) => f.pad(&format!("cuda-managed:{device}")),
        }
    }
}
