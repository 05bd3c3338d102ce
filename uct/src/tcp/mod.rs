//! The `tcp` transport, over IPv4 and IPv6.

mod buffer;
mod connection;
mod handshake;
mod inbound;
mod outbound;
mod poll;
mod rma;
mod silence;
mod socket;
mod transport;
pub(crate) mod wire;

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use if_addrs::IfAddr;
use smallvec::SmallVec;
pub(crate) use transport::Tcp;
use ucs::config::{Auto, Size, Value};
use ucs::cost::Cost;
use ucs::{OsContext, Result, error};

use crate::interface::AnyTransport;
use crate::memory::{Target, WindowTable};
use crate::{
    Access, Allocation, AtomicOps, Capabilities, Component, Device, DomainAttributes, Interface,
    InterfaceParams, IoVec, MemoryDomain, Mode, Operation, Region, RegisterParams, RemoteKey,
    Scope,
};

const NAME: &str = "tcp";
/// The longest copied message: 64 KiB after a protocol's header.
const MAX_COPY: usize = (64 << 10) + 64;
const MAX_IOV: usize = 32;

ucs::choice! {
    /// A version of the Internet protocol.
    pub enum AddressFamily {
        /// IPv4.
        Inet = "inet" | "ipv4",
        /// IPv6.
        Inet6 = "inet6" | "ipv6",
    }
}

ucs::settings! {
    /// The settings of the `tcp` transport.
    pub struct TcpConfig {
        /// Gathers a burst of small sends into one write. The first send after a progress call
        /// still goes out at once, and no send completes before the kernel has its bytes.
        "TCP_GATHER" gather: bool = "y",
        /// The address families to use, best first. Each device uses the first that it has.
        "TCP_AF_PRIO" families: Vec<AddressFamily> = "inet,inet6",
        /// The ports to listen on, one for each interface. 0 lets the system choose.
        "TCP_PORT_RANGE" port_range: RangeInclusive<u16> = "0",
        /// How long to wait for a peer's host to answer a connect.
        "TCP_CONNECT_TIMEOUT" connect_timeout: Duration = "20s",
        /// How long a connection is idle before the peer's host is probed: 1 to 32767 whole seconds.
        /// inf turns probing off.
        "TCP_KEEPIDLE" keep_idle: Duration = "10s",
        /// The time between probes: 1 to 32767 whole seconds.
        "TCP_KEEPINTVL" keep_interval: Duration = "2s",
        /// The unanswered probes after which the connection fails: 1 to 127. auto is the system's
        /// default. The three keepalive settings are rounded into their ranges. A connection with
        /// bytes to deliver fails after the same silence as an idle one.
        "TCP_KEEPCNT" keep_count: Auto<u32> = "auto",
        /// How long dropping an interface waits for completed sends to reach peers that are
        /// slow to read. After that, a peer that writes to us may lose them.
        "TCP_LINGER" linger: Duration = "5s",
        /// The kernel's send buffer for each socket. auto lets the kernel tune it.
        "TCP_SNDBUF" send_buffer: Auto<Size> = "auto",
        /// The kernel's receive buffer for each socket. auto lets the kernel tune it.
        "TCP_RCVBUF" receive_buffer: Auto<Size> = "auto",
    }
}

/// The address that we use on a network device.
#[derive(Clone)]
struct NetDevice {
    name: String,
    ip: IpAddr,
    prefix_len: u8,
    /// Every address of this host. A peer elsewhere that has one of them is not reached by it.
    own_ips: Arc<[IpAddr]>,
}

impl NetDevice {
    fn is_on_link(&self, peer: IpAddr) -> bool {
        let common_bits = match (self.ip, peer) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix_len.into()
    }

    /// The link's speed in GB/s. Virtual devices report none, and are taken for 10 Gb/s.
    fn link_speed(&self) -> f64 {
        let text = std::fs::read_to_string(format!("/sys/class/net/{}/speed", self.name));
        let megabits = text.ok().and_then(|text| text.trim().parse::<u32>().ok());
        f64::from(megabits.filter(|&speed| speed > 0).unwrap_or(10_000)) / 8000.0
    }

    fn capabilities(&self) -> Capabilities {
        // Costs: `uct_perftest --pair -x tcp -d lo` with am_lat, am_bw and get_bw. Copied
        // messages share their system calls, and zero-copy ones do not.
        let (latency_ns, link) = if self.ip.is_loopback() {
            (4500.0, f64::INFINITY)
        } else {
            (15_000.0, self.link_speed())
        };
        let stack = 1.0 / link.min(6.0);
        let copy = Mode { max: MAX_COPY, cost: Cost { fixed: 300.0, per_byte: stack + 0.1 } };
        let zcopy = Mode { max: wire::MAX_PAYLOAD, cost: Cost { fixed: 2500.0, per_byte: stack } };
        let round_trip = copy.cost + Cost::fixed(2.0 * latency_ns);
        Capabilities {
            am: Operation { copy, zcopy },
            put: Operation { copy, zcopy },
            get: Operation {
                copy: Mode { max: MAX_COPY, cost: round_trip },
                zcopy: Mode { max: wire::MAX_GET, cost: round_trip },
            },
            max_header: wire::MAX_HEADER,
            max_iov: MAX_IOV,
            atomics32: AtomicOps::all(),
            atomics64: AtomicOps::all(),
            one_sided: false,
            adapter_atomics: false,
            latency_ns,
        }
    }
}

impl Component for TcpConfig {
    fn transports(&self) -> &[&'static str] {
        &[NAME]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let addresses = if_addrs::get_if_addrs().doing("listing network devices")?;
        let own_ips: Arc<[IpAddr]> = addresses.iter().map(if_addrs::Interface::ip).collect();
        let mut devices: Vec<NetDevice> = Vec::new();
        for &family in &self.families {
            for found in addresses.iter().filter(|found| found.is_oper_up()) {
                let prefix_len = match (&found.addr, family) {
                    (IfAddr::V4(address), AddressFamily::Inet) => address.prefixlen,
                    // A link-local address means nothing to a peer without its own scope.
                    (IfAddr::V6(address), AddressFamily::Inet6) if !found.is_link_local() => {
                        address.prefixlen
                    }
                    _ => continue,
                };
                if devices.iter().all(|device| device.name != found.name) {
                    devices.push(NetDevice {
                        name: found.name.clone(),
                        ip: found.ip(),
                        prefix_len,
                        own_ips: own_ips.clone(),
                    });
                }
            }
        }
        if devices.is_empty() {
            let families = self.families.to_text();
            return Err(error!(
                NoDevice,
                "no device is up with an address of UCX_TCP_AF_PRIO={families}"
            ));
        }
        let windows = WindowTable::new(wire::KEY);
        Ok(vec![Arc::new(TcpDomain { config: self.clone(), devices, windows })])
    }
}

struct TcpDomain {
    config: TcpConfig,
    devices: Vec<NetDevice>,
    windows: Arc<WindowTable>,
}

// SAFETY: it describes itself truly, and its regions are as they were asked for.
#[allow(unsafe_code)]
unsafe impl MemoryDomain for TcpDomain {
    fn query(&self) -> DomainAttributes {
        DomainAttributes {
            name: NAME.into(),
            allocates: true,
            registers: true,
            mappable: false,
            registration_ns: 600.0,
            emulated: true,
            ..DomainAttributes::default()
        }
    }

    fn devices(&self) -> Vec<Device> {
        let describe = |net: &NetDevice| Device {
            sysfs: std::fs::canonicalize(format!("/sys/class/net/{}/device", net.name)).ok(),
            ..Device::new(NAME, &net.name, Scope::Network)
        };
        self.devices.iter().map(describe).collect()
    }

    fn open_interface(&self, device: &Device, params: &InterfaceParams) -> Result<Interface> {
        let Some(net) = self.devices.iter().find(|net| net.name == device.name) else {
            return Err(error!(NoDevice, "there is no network device {:?}", device.name));
        };
        let transport = Tcp::new(net.clone(), &self.config, params, self.windows.clone())?;
        Ok(Interface::of(device, net.capabilities(), AnyTransport::Tcp(transport)))
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        self.windows.allocate(len, access)
    }

    #[allow(unsafe_code)]
    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        // SAFETY: the caller makes the same promise.
        Ok(unsafe { self.windows.register(memory, params.access) })
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        Ok(RemoteKey { extent: wire::KEY.unpack(packed)?, target: Target::Token })
    }
}

/// The segments of one operation. More than two allocate, on an operation that is a system call.
type Segments = SmallVec<[IoVec; 2]>;

/// Takes up to `len` bytes off `reversed`, which lists its last segment first. Returns how many
/// of them it did not have.
fn consume(reversed: &mut Segments, mut len: usize) -> usize {
    while let Some(segment) = reversed.last_mut() {
        len -= segment.split_to(len).len;
        if segment.len > 0 {
            break;
        }
        reversed.pop();
    }
    len
}

/// Copies `bytes` to the start of `destination`, as far as both go.
///
/// # Safety
/// `destination` is writable and does not overlap `bytes`.
#[allow(unsafe_code)]
unsafe fn scatter(mut bytes: &[u8], destination: &[IoVec]) {
    for segment in destination.iter().filter(|segment| segment.len > 0) {
        let (part, rest) = bytes.split_at(segment.len.min(bytes.len()));
        // SAFETY: `part` is no longer than the segment, for which the caller vouches.
        unsafe { std::ptr::copy_nonoverlapping(part.as_ptr(), segment.base, part.len()) };
        bytes = rest;
    }
}
