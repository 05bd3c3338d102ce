//! The settings of the DevX memory domain.

use ucs::config::{Auto, Size, Value};

ucs::choice! {
    /// Whether an mlx5 adapter is opened through DevX.
    pub enum UseDevx {
        /// It must be.
        Yes = "yes" | "y" | "on" | "1",
        /// If it can be.
        Try = "try" | "auto",
        /// Never.
        No = "no" | "n" | "off" | "0",
    }
}

ucs::choice! {
    /// Where the threads that register chunks run.
    pub enum Binding {
        /// On any of the process's CPUs.
        None = "n" | "no" | "off" | "0",
        /// Each on one of those that are nearest to the adapter.
        Device = "device" | "y" | "yes" | "on" | "1",
        /// Each on one of those that are nearest to the memory.
        Memory = "memory",
    }
}

ucs::choice! {
    /// Whether an adapter's writes to memory may pass each other on the PCI bus.
    pub enum RelaxedOrdering {
        /// If the adapter can keep fences and atomics in order all the same.
        Yes = "yes" | "y" | "on" | "1" | "try",
        /// Likewise, but only on the processors that need it for full bandwidth.
        Auto = "auto",
        /// Never.
        No = "no" | "n" | "off" | "0",
    }
}

/// The bytes in a chunk of a registration: a power of two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkSize(usize);

impl ChunkSize {
    /// `bytes`, if that is a power of two.
    pub fn new(bytes: usize) -> Option<Self> {
        bytes.is_power_of_two().then_some(Self(bytes))
    }

    /// The bytes.
    pub fn bytes(self) -> usize {
        self.0
    }
}

impl Value for ChunkSize {
    fn syntax() -> String {
        "a size that is a power of two, such as 32k or 2G".into()
    }

    fn parse(text: &str) -> Option<Self> {
        Self::new(Size::parse(text)?.0)
    }

    fn to_text(&self) -> String {
        Size(self.0).to_text()
    }
}

ucs::settings! {
    /// The settings of mlx5 adapters (ConnectX and BlueField).
    pub struct Mlx5Config {
        /// Whether mlx5 adapters are opened through DevX, which the settings below need. With try,
        /// one that lacks it gets plain verbs. With yes, that is an error and it is not used.
        "IB_MLX5_DEVX" devx: UseDevx = "try",
        /// The shortest range that is registered in chunks, by several threads.
        "IB_REG_MT_THRESH" threshold: Size = "4G",
        /// The size of those chunks. It is kept within 4k and 2G, and is raised if there would be
        /// more chunks than one key can join.
        "IB_REG_MT_CHUNK" chunk: ChunkSize = "2G",
        /// The number of those threads, from 1 to 256. With auto there is one for each of the
        /// process's CPUs, up to 16, and a process with only one CPU registers in one piece.
        "IB_REG_MT_THREADS" threads: Auto<u32> = "auto",
        /// Whether each of those threads is bound to one of the process's CPUs, near the device
        /// (also y) or near the memory.
        "IB_REG_MT_BIND" binding: Binding = "n",
        /// Whether atomics go through a key of their own, whose addresses differ between processes.
        "IB_INDIRECT_ATOMIC" atomic_keys: bool = "y",
        /// Whether the adapter's writes may pass each other on the PCI bus. Memory that peers write
        /// is then registered twice, so that fences and atomics hold. auto means on AMD Zen.
        "IB_PCI_RELAXED_ORDERING" relaxed_ordering: RelaxedOrdering = "auto",
        /// How many of the keys that were revoked last are never given out again.
        "IB_MAX_IDLE_RKEY_COUNT" remembered_keys: u32 = "4096",
        /// How many indexes for symmetric keys a process claims at a time.
        "IB_SMKEY_BLOCK_SIZE" symmetric_block: u32 = "8",
    }
}

impl Mlx5Config {
    pub(in crate::ib) fn validate(&self) -> ucs::Result<()> {
        let wrong = match self.threads {
            Auto::Is(count @ (0 | 257..)) => {
                format!("UCX_IB_REG_MT_THREADS cannot be {count}: it takes auto, or 1 to 256")
            }
            _ if self.symmetric_block == 0 => "UCX_IB_SMKEY_BLOCK_SIZE cannot be 0".into(),
            _ => return Ok(()),
        };
        Err(ucs::error!(InvalidParam, "{wrong}"))
    }

    pub(super) fn wants_relaxed_ordering(&self) -> bool {
        match self.relaxed_ordering {
            RelaxedOrdering::Yes => true,
            RelaxedOrdering::Auto => is_amd_zen(),
            RelaxedOrdering::No => false,
        }
    }
}

#[cfg(target_arch = "x86_64")]
fn is_amd_zen() -> bool {
    use std::arch::x86_64::__cpuid;
    let (vendor, signature) = (__cpuid(0), __cpuid(1).eax);
    let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    let vendor = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
    vendor.as_flattened() == b"AuthenticAMD" && family >= 0x17
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd_zen() -> bool {
    false
}
