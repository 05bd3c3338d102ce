//! QUERY_HCA_CAP.

use super::keys::{MAX_INDIRECTION, RESERVE_BASE};
use super::mailbox::put;
use super::{Outcome, Refusal, Status};
use crate::port::LOG_MAX_MESSAGE;
use crate::settings::Settings;

pub(super) const LOG_MAX_SEND_BLOCKS: u64 = 15;
pub(super) const LOG_MAX_COMPLETIONS: u64 = 22;
pub(super) const LOG_MAX_RECEIVES: u64 = 15;

pub(super) fn write_page(settings: &Settings, op_mod: u64, page: &mut [u8]) -> Outcome<()> {
    let mut set = |offset, width, value: u64| put(page, offset, width, value);
    match op_mod >> 1 {
        0 => {
            set(0x30, 16, settings.vhca.into());
            set(0x80, 8, LOG_MAX_RECEIVES); // log_max_srq_sz
            set(0x88, 8, LOG_MAX_SEND_BLOCKS); // log_max_qp_sz
            set(0x9b, 5, 18); // log_max_qp
            set(0xc8, 8, LOG_MAX_COMPLETIONS); // log_max_cq_sz
            set(0xea, 6, 24); // log_max_mkey
            set(0x100, 8, MAX_INDIRECTION.into());
            set(0x108, 1, settings.ksm.into()); // fixed_buffer_size
            set(0x118, 1, settings.odp.into()); // umr_extended_translation_offset
            set(0x11a, 6, settings.log_max_entries.into()); // log_max_klm_list_size
            set(0x14a, 6, 4); // log_max_ra_req_qp
            set(0x15a, 6, 4); // log_max_ra_res_qp
            set(0x1b6, 2, settings.roce.into()); // port_type
            set(0x1b8, 8, 1); // num_ports
            set(0x1c3, 5, LOG_MAX_MESSAGE.into());
            set(0x1fc, 4, 1); // cqe_version
            set(0x208, 1, (!settings.indirect_atomics).into()); // umr_modify_atomic_disabled
            set(0x21d, 1, settings.roce.into());
            set(0x21e, 1, settings.atomics.into());
            set(0x227, 1, settings.odp.into()); // pg
            set(0x260, 1, settings.blueflame.into());
            set(0x26b, 5, 9); // log_bf_reg_size
            set(0x383, 5, if settings.rmp { 17 } else { 0 }); // log_max_rmp
            set(0x3a9, 1, settings.relaxed_only.into());
        }
        2 if settings.odp => {
            set(0x600, 1, 1); // mem_page_fault: the second scheme
            set(0x200 + 0x80, 4, 0b1111); // RC: send, receive, write, read
            set(0x200 + 0xc0, 1, 1); // UD: send
        }
        3 if settings.atomics => {
            // Bit n stands for 2^n bytes, from 4 up.
            let sizes = (2 * u64::from(settings.atomic_size)).saturating_sub(1) & !3;
            set(0x40, 2, settings.host_endian.into());
            set(0x90, 16, if settings.masked_atomics { 15 } else { 3 });
            set(0xb0, 16, sizes);
            set(0xd0, 16, sizes);
        }
        0x20 => {
            if settings.export {
                set(0xe0, 32, 0x100); // cross_vhca_object_to_object_supported
                set(0x100, 64, 0x4); // allowed_object_for_other_vhca_access
            }
            if settings.symmetric {
                set(0x3c0, 1, 1);
                set(0x3c2, 6, settings.log_reserve.into());
                set(0x3c8, 24, RESERVE_BASE.into());
            }
        }
        _ => return Err(Refusal::Firmware(Status::BadParameter, "no such capability page")),
    }
    Ok(())
}
