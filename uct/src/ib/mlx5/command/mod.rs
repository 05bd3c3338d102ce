//! Firmware commands as typed values, and the mailboxes that carry them. Nothing here does I/O.
//!
//! A mailbox is a string of big-endian 32-bit words, and bit 0 is the top bit of its first byte.
//! No installed header has these layouts. They agree with rdma-core, Linux or UCX.
#![allow(unreachable_pub)]

mod capabilities;
mod keys;
mod queues;

pub use capabilities::{AdapterCapabilities, Page, QueryCapabilities};
pub use keys::{AllowAccess, CreateAlias, CreateKey, Entry, MAX_ENTRIES, Rights};
pub use queues::{
    AddressPath, CreateCompletionQueue, CreateQueuePair, CreateReceiveQueue, ModifyQueuePair,
    QueueMemory, Transition,
};

/// A field of a mailbox: its offset and its width, both in bits.
#[derive(Clone, Copy, Debug)]
pub struct Bits(usize, usize);

impl Bits {
    /// This field of a structure that starts `base` bits into the mailbox.
    const fn at(self, base: usize) -> Self {
        Self(base + self.0, self.1)
    }

    /// The whole bytes that hold it, and the bits of the last that follow it.
    fn span(self) -> (std::ops::Range<usize>, usize) {
        let end = self.0 + self.1;
        (self.0 / 8..end.div_ceil(8), end.next_multiple_of(8) - end)
    }
}

/// The input or the output of a command.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mailbox(pub Vec<u8>);

impl Mailbox {
    /// `len` bytes that start the command `opcode`.
    fn input(opcode: u16, modifier: u16, len: usize) -> Self {
        let mut mailbox = Self(vec![0; len]);
        mailbox.set(Bits(0, 16), opcode).set(Bits(0x30, 16), modifier);
        mailbox
    }

    /// Fills a field that is still zero.
    fn set(&mut self, field: Bits, value: impl Into<u64>) -> &mut Self {
        let value = u128::from(value.into());
        debug_assert!(value >> field.1 == 0, "{value:#x} does not fit {field:x?}");
        let (bytes, shift) = field.span();
        let value = (value & ((1 << field.1) - 1)) << shift;
        for (byte, bits) in self.0[bytes].iter_mut().rev().zip(value.to_le_bytes()) {
            *byte |= bits;
        }
        self
    }

    fn set_bytes(&mut self, offset: usize, bytes: &[u8]) -> &mut Self {
        self.0[offset / 8..][..bytes.len()].copy_from_slice(bytes);
        self
    }

    fn get(&self, field: Bits) -> u64 {
        let (bytes, shift) = field.span();
        let whole = self.0[bytes].iter().fold(0, |whole, &byte| whole << 8 | u128::from(byte));
        (whole >> shift & ((1 << field.1) - 1)) as u64
    }

    /// The status and the syndrome in this output, if the firmware refused the command.
    pub fn refusal(&self) -> Option<(u8, u32)> {
        let status = self.get(Bits(0, 8)) as u8;
        (status != 0).then(|| (status, self.get(Bits(0x20, 32)) as u32))
    }
}

/// A command to the firmware.
pub trait Command {
    /// The bytes of its output.
    const OUTPUT_LEN: usize = 16;

    /// Its name in the adapter's manual.
    fn name(&self) -> &'static str;

    /// Its input.
    fn encode(&self) -> Mailbox;
}

/// A command that creates an object.
pub trait Create: Command {
    /// The new object's number, or the status that says why it is unusable.
    fn number(output: &Mailbox) -> Result<u32, u8> {
        Ok(output.get(Bits(0x48, 24)) as u32)
    }
}

/// What the firmware means by `status`.
pub(super) fn status_text(status: u8) -> &'static str {
    match status {
        0x01 => "internal error",
        0x02 => "unknown command",
        0x03 => "bad parameter",
        0x04 => "bad system state",
        0x05 => "bad resource",
        0x06 => "resource busy",
        0x08 => "limit exceeded",
        0x09 => "bad resource state",
        0x0a => "bad index",
        0x0f => "no resources",
        0x10 => "bad queue pair state",
        0x50 => "bad input length",
        0x51 => "bad output length",
        _ => "unknown status",
    }
}
