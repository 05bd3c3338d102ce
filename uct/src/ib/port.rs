//! Addressing on InfiniBand and RoCE: a port's own address, and the path to another's.

use std::net::{IpAddr, Ipv6Addr};

use if_addrs::IfAddr;
use rdma_core_sys::*;
use ucs::{Result, error};

use super::Adapter;
use super::verbs::Gid;
use crate::Route;

const FULL_MEMBER: u16 = 0x8000;
const HOP_LIMIT: u8 = 255;

ucs::record! {
    /// What a peer needs in order to send to a port.
    #[derive(Hash)]
    pub(crate) struct PortAddress {
        gid: [u8; 16],
        lid: u16,
        partition: u16,
        /// One of `IBV_GID_TYPE_*`.
        fabric: u8,
        /// One of `IBV_MTU_*`.
        mtu: u8,
        /// Whether packets to it need a routing header even within its subnet.
        needs_header: u8,
    }
}

impl PortAddress {
    fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.gid).to_canonical()
    }

    /// Ports reach each other only if this is the same.
    fn network(&self) -> &'static str {
        match (u32::from(self.fabric), self.ip()) {
            (IBV_GID_TYPE_IB, _) => "InfiniBand",
            (IBV_GID_TYPE_ROCE_V1, _) => "RoCE v1",
            (IBV_GID_TYPE_ROCE_V2, IpAddr::V4(_)) => "RoCE v2 over IPv4",
            (IBV_GID_TYPE_ROCE_V2, IpAddr::V6(_)) => "RoCE v2 over IPv6",
            _ => "an unknown kind of network",
        }
    }
}

/// The lesser is the better. Routable addresses come before those of one link.
fn rank(gid: &Gid) -> (bool, bool, bool, u32) {
    let (is_link_local, is_ipv6) = match Ipv6Addr::from(gid.raw).to_canonical() {
        IpAddr::V4(ip) => (ip.is_link_local(), false),
        IpAddr::V6(ip) => (ip.is_unicast_link_local(), true),
    };
    (gid.kind != IBV_GID_TYPE_ROCE_V2, is_link_local, is_ipv6, gid.index)
}

/// The length of the prefix that `ip` shares with the others on its link.
fn prefix_len(ip: IpAddr) -> Option<u32> {
    match if_addrs::get_if_addrs().ok()?.into_iter().find(|found| found.ip() == ip)?.addr {
        IfAddr::V4(found) => Some(96 + u32::from(found.prefixlen)),
        IfAddr::V6(found) => Some(found.prefixlen.into()),
    }
}

/// An active port, with the choices that the settings make on it.
#[derive(Clone)]
pub(crate) struct Port {
    pub(crate) number: u8,
    pub(crate) address: PortAddress,
    pub(crate) partition_index: u16,
    attributes: ibv_port_attr,
    /// Everything of a path but its destination.
    outward: ibv_ah_attr,
    /// The leading bits that GIDs on its own link have in common.
    subnet_bits: u32,
}

impl Port {
    pub(crate) fn open(adapter: &Adapter, number: u8) -> Result<Self> {
        let (context, config) = (adapter.context(), &adapter.config);
        let attributes = context.port(number)?;
        if attributes.state != IBV_PORT_ACTIVE {
            return Err(error!(NoDevice, "the port is not active"));
        }
        let is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
        let gids = context.gids(number, &attributes);
        let gid = match config.gid_index.value() {
            Some(index) => gids.iter().find(|gid| gid.index == index),
            None if is_roce => {
                gids.iter().filter(|gid| gid.index <= 255).min_by_key(|gid| rank(gid))
            }
            None => gids.iter().min_by_key(|gid| gid.index),
        };
        let Some(gid) = gid else {
            let used: Vec<_> = gids.iter().map(|gid| gid.index).collect();
            return Err(match config.gid_index.value() {
                Some(index) => error!(
                    InvalidParam,
                    "UCX_IB_GID_INDEX is {index}, but the port has only {used:?}"
                ),
                None => error!(NoDevice, "the port has no address"),
            });
        };

        // Two limited members of a partition cannot talk to each other.
        let partition = |index| Some((index, context.partition_key(number, index).ok()?));
        let (partition_index, partition) = (0..attributes.pkey_tbl_len)
            .filter_map(partition)
            .find(|&(_, key)| key > FULL_MEMBER)
            .or_else(|| partition(0))
            .unwrap_or((0, u16::MAX));

        let wanted_mtu = config.path_mtu.value().map_or(IBV_MTU_4096, |mtu| mtu.0.ilog2() - 7);
        let address = PortAddress {
            gid: gid.raw,
            lid: attributes.lid,
            partition,
            fabric: if is_roce { gid.kind } else { IBV_GID_TYPE_IB } as u8,
            mtu: attributes.active_mtu.clamp(IBV_MTU_256, wanted_mtu) as u8,
            needs_header: u8::from(is_roce || attributes.flags & IBV_QPF_GRH_REQUIRED != 0),
        };
        let grh = ibv_global_route {
            sgid_index: gid.index as u8,
            hop_limit: HOP_LIMIT,
            traffic_class: config.traffic_class as u8,
            ..Default::default()
        };
        let outward = ibv_ah_attr {
            grh,
            sl: config.service_level as u8,
            port_num: number,
            ..Default::default()
        };
        let subnet_bits = if is_roce { prefix_len(address.ip()).unwrap_or(128) } else { 64 };
        Ok(Self { number, address, partition_index, attributes, outward, subnet_bits })
    }

    fn shares_subnet(&self, peer: &PortAddress) -> bool {
        let difference = u128::from_be_bytes(self.address.gid) ^ u128::from_be_bytes(peer.gid);
        difference.leading_zeros() >= self.subnet_bits
    }

    pub(crate) fn reach(&self, peer: &PortAddress) -> Result<Route> {
        let (ours, theirs) = (self.address.network(), peer.network());
        if ours != theirs {
            return Err(error!(Unreachable, "this port is on {ours}, and the peer's on {theirs}"));
        }
        let (ours, theirs) = (self.address.partition, peer.partition);
        if (ours ^ theirs) & !FULL_MEMBER != 0 || (ours | theirs) & FULL_MEMBER == 0 {
            return Err(error!(
                Unreachable,
                "this port's partition key {ours:#x} does not admit the peer's {theirs:#x}"
            ));
        }
        Ok(if self.shares_subnet(peer) { Route::Direct } else { Route::Routed })
    }

    pub(crate) fn path_to(&self, peer: &PortAddress) -> ibv_ah_attr {
        let needs_header = self.address.needs_header | peer.needs_header != 0;
        let mut path = self.outward;
        path.is_global = u8::from(needs_header || !self.shares_subnet(peer));
        (path.dlid, path.grh.dgid.raw) = (peer.lid, peer.gid);
        path
    }

    /// The `IBV_MTU_*` that both ends allow.
    pub(crate) fn mtu_to(&self, peer: &PortAddress) -> u32 {
        u32::from(self.address.mtu.min(peer.mtu)).max(IBV_MTU_256)
    }

    pub(crate) fn max_transfer(&self) -> usize {
        self.attributes.max_msg_sz.min(1 << 30) as usize
    }

    /// Gigabits per second of one lane after line coding, and a typical latency in nanoseconds
    /// for adapters of that generation.
    fn generation(&self) -> (f64, f64) {
        match self.attributes.active_speed {
            1 => (2.0, 5000.0),
            2 => (4.0, 2500.0),
            4 => (8.0, 1500.0),
            8 => (10.0, 1200.0),
            16 => (13.6, 1000.0),
            32 => (25.0, 900.0),
            64 => (50.0, 900.0),
            _ => (100.0, 900.0),
        }
    }

    pub(crate) fn latency_ns(&self) -> f64 {
        self.generation().1
    }

    /// Gigabytes of payload per second.
    pub(crate) fn bandwidth(&self) -> f64 {
        let lanes = match self.attributes.active_width {
            2 => 4.0,
            4 => 8.0,
            8 => 12.0,
            16 => 2.0,
            _ => 1.0,
        };
        let headers = if u32::from(self.address.fabric) == IBV_GID_TYPE_IB { 26.0 } else { 82.0 };
        let payload = f64::from(128 << self.address.mtu);
        lanes * self.generation().0 / 8.0 * payload / (payload + headers)
    }
}
