//! The commands that make memory keys and share them.

use super::super::layout::Layout;
use super::{Bits, Command, Create, Mailbox};
use crate::Access;

const HEADER_LEN: usize = 272;
const ENTRY_LEN: usize = 16;

/// The most entries in a key, since the kernel takes mailboxes of up to 65,535 bytes.
pub const MAX_ENTRIES: usize = (u16::MAX as usize - HEADER_LEN) / ENTRY_LEN;

/// The type of object that a memory key is to the commands that share it.
const KEY_OBJECT: u16 = 0xff01;

/// What a key allows, besides local reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights {
    /// To peers.
    pub remote: Access,
    /// To this side's gets and receives.
    pub local_write: bool,
}

/// Where one stretch of a key's window leads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The index of a piece of the registration.
    pub piece: usize,
    /// The address of the stretch's first byte, which may lie outside that piece.
    pub address: u64,
}

/// CREATE_MKEY for a KSM key: a window that is cut into equal stretches, each of which leads
/// into another key.
#[derive(Clone, Debug)]
pub struct CreateKey<'a> {
    /// The protection domain's number.
    pub domain: u32,
    /// The index that it must have, or 0 for the firmware's choice.
    pub index: u32,
    /// The low byte of the key.
    pub tag: u8,
    /// What it allows.
    pub rights: Rights,
    /// Its window and entries.
    pub layout: &'a Layout,
    /// The local key of each piece that the entries name.
    pub pieces: &'a [u32],
}

impl Command for CreateKey<'_> {
    fn name(&self) -> &'static str {
        "CREATE_MKEY"
    }

    fn encode(&self) -> Mailbox {
        const KSM_MODE: u8 = 3;
        const ANY_QUEUE_PAIR: u32 = 0xff_ffff;
        let context = |offset, width| Bits(offset, width).at(0x80);
        let (layout, remote) = (self.layout, self.rights.remote);
        let count = layout.entries.len();
        let mut mailbox = Mailbox::input(0x200, 0, HEADER_LEN + count * ENTRY_LEN);
        mailbox
            .set(Bits(0x48, 24), self.index)
            .set(context(0x11, 1), remote.contains(Access::ATOMIC))
            .set(context(0x12, 1), remote.contains(Access::WRITE))
            .set(context(0x13, 1), remote.contains(Access::READ))
            .set(context(0x14, 1), self.rights.local_write)
            .set(context(0x15, 1), true)
            .set(context(0x16, 2), KSM_MODE)
            .set(context(0x20, 24), ANY_QUEUE_PAIR)
            .set(context(0x38, 8), self.tag)
            .set(context(0x68, 24), self.domain)
            .set(context(0x80, 64), layout.start)
            .set(context(0xc0, 64), layout.len)
            .set(context(0x1a0, 32), count as u32)
            .set(context(0x1db, 5), layout.stride.ilog2())
            .set(Bits(0x300, 32), count as u32);
        for (index, entry) in layout.entries.iter().enumerate() {
            let base = 8 * (HEADER_LEN + index * ENTRY_LEN);
            mailbox
                // Translation ignores this count, but the kernel's page-fault handler reads it.
                .set(Bits(0, 32).at(base), layout.stride)
                .set(Bits(0x20, 32).at(base), self.pieces[entry.piece])
                .set(Bits(0x40, 64).at(base), entry.address);
        }
        mailbox
    }
}

impl Create for CreateKey<'_> {}

/// ALLOW_OTHER_VHCA_ACCESS: lets whoever knows `secret` make an alias of a key.
#[derive(Clone, Debug)]
pub struct AllowAccess {
    /// The key's index.
    pub index: u32,
    /// What an importer must present.
    pub secret: [u8; 32],
}

impl Command for AllowAccess {
    fn name(&self) -> &'static str {
        "ALLOW_OTHER_VHCA_ACCESS"
    }

    fn encode(&self) -> Mailbox {
        let mut mailbox = Mailbox::input(0xb16, 0, 64);
        mailbox.set(Bits(0x90, 16), KEY_OBJECT).set(Bits(0xa0, 32), self.index);
        mailbox.set_bytes(0x100, &self.secret);
        mailbox
    }
}

/// CREATE_GENERAL_OBJECT for an alias: a key of ours that stands for another function's.
#[derive(Clone, Debug)]
pub struct CreateAlias {
    /// Our protection domain's number.
    pub domain: u32,
    /// The owner's function.
    pub vhca_id: u16,
    /// The index of the owner's key.
    pub index: u32,
    /// What the owner gave to [`AllowAccess`].
    pub secret: [u8; 32],
}

impl Command for CreateAlias {
    const OUTPUT_LEN: usize = 80;

    fn name(&self) -> &'static str {
        "CREATE_GENERAL_OBJECT"
    }

    fn encode(&self) -> Mailbox {
        let mut mailbox = Mailbox::input(0xa00, KEY_OBJECT, 80);
        mailbox
            .set(Bits(0x60, 1), true)
            .set(Bits(0x80, 16), self.vhca_id)
            .set(Bits(0xa0, 32), self.index)
            .set_bytes(0x100, &self.secret)
            .set(Bits(0x200, 32), self.domain);
        mailbox
    }
}

impl Create for CreateAlias {
    fn number(output: &Mailbox) -> Result<u32, u8> {
        match output.get(Bits(0x9d, 3)) {
            0 => Ok(output.get(Bits(0x40, 32)) as u32),
            status => Err(status as u8),
        }
    }
}
