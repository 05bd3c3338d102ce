//! The adapter's one port: its addresses and limits.

use crate::protocol::Path;

pub(crate) const LID: u16 = 0x11;
pub(crate) const MAC: [u8; 6] = [0x02, 0, 0, 0x5e, 0, 0x01];
pub(crate) const GUID: [u8; 8] = [0, 0, 0, 0xff, 0xfe, 0x5e, 0, 0x01];
pub(crate) const MTU: u64 = 4096;
pub(crate) const LOG_MAX_MESSAGE: u32 = 30;

/// `enum ibv_gid_type`.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum GidType {
    InfiniBand,
    RoceV1,
    RoceV2,
}

const LINK_LOCAL: [u8; 16] = [0xfe, 0x80, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xfe, 0x5e, 0, 0x01];
const IPV4_LOOPBACK: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff, 127, 0, 0, 1];

/// The entries in use. As on hardware, the table is longer.
pub(crate) fn gids(roce: bool) -> &'static [([u8; 16], GidType)] {
    if roce {
        &[
            (LINK_LOCAL, GidType::RoceV1),
            (LINK_LOCAL, GidType::RoceV2),
            (IPV4_LOOPBACK, GidType::RoceV1),
            (IPV4_LOOPBACK, GidType::RoceV2),
        ]
    } else {
        &[(LINK_LOCAL, GidType::InfiniBand)]
    }
}

pub(crate) const GID_TABLE_LENGTH: usize = 8;

impl Path {
    /// Whether the port can send along this path at all.
    pub(crate) fn is_valid(&self, roce: bool) -> bool {
        self.port == 1
            && if self.global { usize::from(self.source_index) < gids(roce).len() } else { !roce }
    }

    /// Whether it leads back to the port, the only one on the fabric.
    pub(crate) fn arrives(&self, roce: bool) -> bool {
        (!self.global || gids(roce)[usize::from(self.source_index)].0 == self.gid)
            && if roce { self.mac == MAC } else { self.lid == LID }
    }

    /// The 40 bytes that precede a datagram of `length` bytes.
    pub(crate) fn routing_header(&self, roce: bool, length: u16) -> [u8; 40] {
        let mut header = [0; 40];
        if !self.global {
            return header;
        }
        let (source, kind) = gids(roce)[usize::from(self.source_index)];
        if kind == GidType::RoceV2 && source == IPV4_LOOPBACK {
            header[20] = 0x45;
            header[22..24].copy_from_slice(&length.to_be_bytes());
            header[29] = 17;
            header[32..36].copy_from_slice(&source[12..]);
            header[36..].copy_from_slice(&self.gid[12..]);
            let words = header.chunks(2).map(|it| u32::from(u16::from_be_bytes([it[0], it[1]])));
            let sum: u32 = words.sum();
            header[30..32].copy_from_slice(&(!(sum + (sum >> 16)) as u16).to_be_bytes());
        } else {
            header[0] = 0x60;
            header[4..6].copy_from_slice(&length.to_be_bytes());
            header[6] = if kind == GidType::RoceV2 { 17 } else { 0x1b };
            header[8..24].copy_from_slice(&source);
            header[24..].copy_from_slice(&self.gid);
        }
        header
    }
}
