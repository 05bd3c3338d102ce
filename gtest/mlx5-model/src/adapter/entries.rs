//! Decoding a send ring's entries, segment by segment.

use super::Line;
use super::mailbox::{get, layout};
use super::receives::data_segment;
use crate::protocol::{Atomic, Change, Id, Operation, Piece, Place, Work};

const SIGNALLED: u64 = 0x08;
const SOLICITED: u64 = 0x02;

layout! {
    Control {
        opmod: 0x0 / 8,
        index: 0x8 / 16,
        opcode: 0x18 / 8,
        qpn: 0x20 / 24,
        ds: 0x3a / 6,
        flags: 0x58 / 8,
        imm: 0x60 / 32,
    }
}

layout! {
    RemoteAddress {
        addr: 0x0 / 64,
        rkey: 0x40 / 32,
    }
}

/// The segments of one entry that are still to be read.
struct Segments<'a> {
    rest: &'a [u8],
    line: &'a mut Line,
}

impl<'a> Segments<'a> {
    fn take(&mut self, name: &str, length: usize) -> Result<&'a [u8], &'static str> {
        self.line.raw(format_args!("| {name}"));
        self.rest.split_off(..length.next_multiple_of(16)).ok_or("a segment lies beyond ds")
    }

    fn remote(&mut self) -> Result<Place, &'static str> {
        let fields = RemoteAddress::decode(self.take("raddr", 16)?, self.line);
        Ok(Place { address: fields.addr, key: fields.rkey as u32 })
    }

    /// Operands of `size` bytes each, padded to a whole segment.
    fn operands<const N: usize>(
        &mut self,
        size: u8,
        names: [&str; N],
    ) -> Result<[u64; N], &'static str> {
        let bits = 8 * usize::from(size);
        let bytes = self.take("atomic", N * bits / 8)?;
        Ok(std::array::from_fn(|index| {
            let value = get(bytes, index * bits, bits);
            self.line.add(names[index], value);
            value
        }))
    }

    fn atomic(&mut self, control: &Control) -> Result<Operation, &'static str> {
        let (remote, masked) = (self.remote()?, control.opcode >= 0x14);
        let size = match (masked, control.opmod) {
            (true, 8) => 4,
            (true, 9) | (false, 0) => 8,
            _ => return Err("bad opmod"),
        };
        let change = match control.opcode {
            0x11 => {
                let [swap, compare] = self.operands(size, ["swap", "compare"])?;
                Change::Swap { swap, compare, swap_mask: !0, compare_mask: !0 }
            }
            0x12 => Change::Add { addend: self.operands(size, ["add"])?[0], boundaries: 0 },
            0x14 => {
                let [swap, compare, swap_mask, compare_mask] =
                    self.operands(size, ["swap", "compare", "swap_mask", "compare_mask"])?;
                Change::Swap { swap, compare, swap_mask, compare_mask }
            }
            _ => {
                let [addend, boundaries] = self.operands(size, ["add", "boundary"])?;
                Change::Add { addend, boundaries }
            }
        };
        Ok(Operation::Atomic { remote, atomic: Atomic { size, masked, change } })
    }

    fn operation(&mut self, control: &Control) -> Result<Operation, &'static str> {
        let immediate = Some(control.imm as u32);
        Ok(match control.opcode {
            0x00 => Operation::Nop,
            0x08 => Operation::Write { remote: self.remote()?, immediate: None },
            0x09 => Operation::Write { remote: self.remote()?, immediate },
            0x0a => Operation::Send { immediate: None },
            0x0b => Operation::Send { immediate },
            0x10 => Operation::Read { remote: self.remote()? },
            0x11 | 0x12 | 0x14 | 0x15 => self.atomic(control)?,
            _ => return Err("unknown opcode"),
        })
    }

    fn data(&mut self) -> Result<Vec<Piece>, &'static str> {
        let mut pieces = Vec::new();
        while !self.rest.is_empty() {
            if get(self.rest, 0, 1) == 1 {
                let length = get(self.rest, 1, 31) as usize;
                let bytes = &self.take("inline", 4 + length)?[4..][..length];
                self.line.add("length", length as u64).bytes("bytes", bytes);
                pieces.push(Piece::Inline(bytes.to_vec()));
            } else {
                let buffer = data_segment(self.take("data", 16)?);
                self.line.add("length", buffer.length).add("lkey", buffer.place.key);
                self.line.add("addr", buffer.place.address);
                pieces.push(Piece::Keyed(buffer));
            }
        }
        Ok(pieces)
    }
}

pub(super) fn malformed(index: u16, opcode: u8, reason: &str) -> Work {
    Work {
        id: index.into(),
        sequence: 0,
        opcode,
        signalled: true,
        solicited: false,
        operation: Operation::Malformed { reason: reason.into() },
        data: Vec::new(),
    }
}

/// Decodes the entry at the front of `blocks`, and says how many blocks it takes.
pub(super) fn decode(blocks: &[u8], qp: Id, index: u16, line: &mut Line) -> (Work, usize) {
    let control = Control::decode(&blocks[..16], line);
    let (length, opcode) = (16 * control.ds as usize, control.opcode as u8);
    let decoded = (|| {
        let rest = blocks.get(16..length).ok_or("ds disagrees with the doorbell record")?;
        if control.qpn != qp.into() || control.index != index.into() {
            return Err("the entry names another queue pair or index");
        }
        let mut segments = Segments { rest, line };
        let operation = segments.operation(&control)?;
        let data = if opcode == 0 { Vec::new() } else { segments.data()? };
        let (signalled, solicited) =
            (control.flags & SIGNALLED != 0, control.flags & SOLICITED != 0);
        Ok(Work { id: index.into(), sequence: 0, opcode, signalled, solicited, operation, data })
    })();
    let work = decoded.unwrap_or_else(|reason| malformed(index, opcode, reason));
    (work, length.div_ceil(64).clamp(1, blocks.len() / 64))
}
