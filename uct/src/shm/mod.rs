//! The `shm` transport: active messages through rings in shared memory, and put, get and atomics
//! on allocations that peers map.

pub(crate) mod allocation;
mod budget;
mod channel;
mod express;
mod prefetch;
pub(crate) mod ring;
mod segment;
pub(crate) mod signal;
pub(crate) mod socket;
mod stores;
pub(crate) mod transport;
mod watchlist;

use std::sync::Arc;

pub(crate) use allocation::Attachment;
pub use express::{Inlet, Outbox, Posted, Sighting};
pub use ring::Plain;
pub(crate) use transport::{RING_BATCH, Shm};
use ucs::Result;
use ucs::config::{Size, Value};
use ucs::cost::Cost;

use crate::interface::AnyTransport;
use crate::{
    Access, Allocation, Capabilities, Component, Device, DomainAttributes, Interface,
    InterfaceParams, MemoryDomain, Mode, RemoteKey, Scope,
};

const NAME: &str = "shm";
/// 32 KiB of payload after a protocol's header. Streaming through a ring is fastest with
/// records of 16 to 32 KiB (`uct_perftest --pair -x shm -t am_bw -D bcopy`).
const MAX_MESSAGE: usize = (32 << 10) + 56;

/// The size of a ring: a power of two from 128 KiB to 64 MiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSize(usize);

impl RingSize {
    const MIN: usize = 128 << 10;
    const MAX: usize = 64 << 20;

    /// A ring of `bytes`, if that is allowed.
    pub fn new(bytes: usize) -> Option<Self> {
        (bytes.is_power_of_two() && (Self::MIN..=Self::MAX).contains(&bytes)).then_some(Self(bytes))
    }

    /// Its bytes.
    pub fn bytes(self) -> usize {
        self.0
    }
}

impl Value for RingSize {
    fn syntax() -> String {
        format!("a power of two from {} to {}", Size(Self::MIN), Size(Self::MAX))
    }

    fn parse(text: &str) -> Option<Self> {
        Self::new(Size::parse(text)?.0)
    }

    fn to_text(&self) -> String {
        Size(self.0).to_text()
    }
}

ucs::settings! {
    /// The settings of the `shm` transport.
    pub struct ShmConfig {
        /// The most that each ring grows to, on connections that this side makes. A ring starts
        /// with one page, and returns to that when it falls idle.
        "SHM_RING_SIZE" ring_size: RingSize = "1M",
        /// How much an interface's outgoing rings may grow, all together. Past this, a ring gets
        /// only the room for its largest message. Only half of it goes to rings past 256K.
        "SHM_RING_BUDGET" ring_budget: Size = "8M",
    }
}

impl Component for ShmConfig {
    fn transports(&self) -> &[&'static str] {
        &[NAME]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        crate::memory::create_file("ucr-probe", 0)?;
        Ok(vec![Arc::new(ShmDomain(self.clone()))])
    }
}

struct ShmDomain(ShmConfig);

// SAFETY: it describes itself truly, and its regions are as they were asked for.
#[allow(unsafe_code)]
unsafe impl MemoryDomain for ShmDomain {
    fn query(&self) -> DomainAttributes {
        DomainAttributes {
            name: NAME.into(),
            allocates: true,
            mappable: true,
            ..DomainAttributes::default()
        }
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new(NAME, "memory", Scope::Host)]
    }

    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface> {
        // Costs: `uct_perftest --pair -x shm` with am_bw and am_lat.
        let messages = Mode { max: MAX_MESSAGE, cost: Cost::with_bandwidth(20.0, 7.5) };
        let capabilities = Capabilities::of_direct_access(messages, 150.0);
        Ok(Interface::of(device, capabilities, AnyTransport::Shm(Shm::new(&self.0, params)?)))
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        allocation::allocate(len, access)
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        allocation::unpack_key(packed)
    }
}
