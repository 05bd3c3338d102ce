//! A DevX mailbox's way through the kernel's checks to the command that it names.

use super::mailbox::{get, put};
use super::{Adapter, Line, Outcome, Refusal, Status, capabilities, kernel_requires};
use crate::protocol::{Id, Kind, Reply, Route, command_name};

/// The reply to a command that the firmware refuses. Each reason has its own syndrome.
pub(super) fn refusal(status: Status, reason: &str, length: usize) -> Reply {
    let mut data = vec![0; length];
    let syndrome = reason.bytes().fold(0u32, |hash, byte| hash.wrapping_mul(31) ^ u32::from(byte));
    put(&mut data, 0, 8, status as u8);
    put(&mut data, 0x20, 32, syndrome & 0xff_ffff | 1);
    Reply { errno: libc::EREMOTEIO, data, ..Reply::default() }
}

/// The first `length` bytes of a mailbox that must have as many.
pub(super) fn first(input: &[u8], length: usize) -> Outcome<&[u8]> {
    input.get(..length).ok_or(Refusal::Firmware(Status::BadInputLength, "the mailbox is too short"))
}

impl Adapter {
    pub(super) fn command(
        &mut self,
        context: Id,
        route: Route,
        input: &[u8],
        output_length: usize,
        line: &mut Line,
    ) -> Outcome {
        *line = Line::new(command_name(input));
        kernel_requires(input.len() >= 16 && output_length >= 16, "shorter than a header")?;
        let opcode = get(input, 0, 16);
        self.admit(context, route, opcode, input)?;
        let mut data = vec![0; output_length];
        let output = |length| {
            (output_length >= length)
                .then_some(())
                .ok_or(Refusal::Firmware(Status::BadOutputLength, "the output is too short"))
        };
        let mut id = 0;
        match (opcode, route) {
            (0x100, _) => {
                let op_mod = get(input, 0x30, 16);
                line.add("op_mod", op_mod);
                output(4112)?;
                let settings = &self.contexts[&context].settings;
                capabilities::write_page(settings, op_mod, &mut data[16..])?;
            }
            // All zeros: the port is in no bond.
            (0x842, _) => {}
            (0xb16, _) => self.allow_access(context, input, line)?,
            (0xa00, _) => {
                output(80)?;
                id = self.create_alias(context, input, line)?;
                put(&mut data, 0x40, 32, self.keys.get(id).expect("the new key").index);
            }
            (0x200, _) => {
                id = self.create_mkey(context, input, line)?;
                put(&mut data, 0x48, 24, self.keys.get(id).expect("the new key").index);
            }
            (0x400 | 0x500 | 0x90c, _) => {
                id = match opcode {
                    0x400 => self.create_cq(context, input, line)?,
                    0x500 => self.create_qp(context, input, line)?,
                    _ => self.create_rmp(context, input, line)?,
                };
                line.add("id", id);
                put(&mut data, 0x48, 24, id);
            }
            (_, Route::Modify(qp)) => self.modify_qp(qp, opcode, input, line)?,
            (_, Route::Query(qp)) => self.query_qp(qp, &mut data),
            _ => {
                line.add("opcode", opcode);
                return Err(Refusal::Firmware(Status::BadOpcode, "not modelled"));
            }
        }
        Ok(Reply { id, data, ..Reply::default() })
    }

    fn admit(&self, context: Id, route: Route, opcode: u64, input: &[u8]) -> Outcome<()> {
        if !(route == Route::General && matches!(opcode, 0x100 | 0x762)) {
            self.require_devx(context)?;
        }
        let listed = match route {
            Route::General => matches!(opcode, 0x100 | 0x762 | 0x842 | 0xb00..=0xcff),
            Route::Create => matches!(opcode, 0x200 | 0x400 | 0x500 | 0x90c | 0xa00),
            Route::Modify(_) => matches!(opcode, 0x502..=0x505 | 0x507 | 0x50a),
            Route::Query(_) => opcode == 0x50b,
        };
        kernel_requires(listed, "this call does not take the opcode")?;
        kernel_requires(route == Route::General || get(input, 0x20, 16) == 0, "vhca tunnel")?;
        if let Route::Modify(object) | Route::Query(object) = route {
            kernel_requires(
                get(input, 0x48, 24) == object.into()
                    && self.find(context, Kind::Qp, object).is_ok(),
                "the mailbox names another object than the handle",
            )?;
        }
        Ok(())
    }
}
