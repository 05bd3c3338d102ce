//! Reads a sample of a private format and writes it again, for the tests of fixtures.

use std::fmt::Debug;

use ucs::codec::Field;
use ucs::envelope::Format;

use crate::ib::key::IbKey;
use crate::ib::mlx5::export;
use crate::ib::rc::wire::{self as rc, Immediate, kind};
use crate::memory::Extent;
use crate::shm::{allocation, socket, transport as shm};
use crate::tcp::wire as tcp;
use crate::{IoVec, cma, loopback};

fn sealed<T: Field + Debug>(format: Format, bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let record: T = format.unpack(bytes).ok()?;
    Some((format!("{record:x?}"), format.pack(&record)))
}

/// The values in a sample of the format called `name`, and what is written for those values.
pub fn reread(name: &str, bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let mut out = Vec::new();
    let values = match name {
        "self address" => return sealed::<u128>(loopback::ADDRESS, bytes),
        "shm address" => return sealed::<shm::Address>(shm::ADDRESS, bytes),
        "cma address" => return sealed::<cma::Address>(cma::ADDRESS, bytes),
        "tcp address" => return sealed::<tcp::Address>(tcp::ADDRESS, bytes),
        "rc address" => return sealed::<rc::Address>(rc::ADDRESS, bytes),
        "rc datagram" => return sealed::<rc::Datagram>(rc::DATAGRAM, bytes),
        "self key" => return sealed::<Extent>(loopback::KEY, bytes),
        "shm key" => return sealed::<allocation::Key>(allocation::KEY, bytes),
        "cma key" => return sealed::<Extent>(cma::KEY, bytes),
        "tcp key" => return sealed::<Extent>(tcp::KEY, bytes),
        "exported region" => return sealed::<export::Handle>(export::FORMAT, bytes),
        "InfiniBand key" => {
            let key = IbKey::unpack(bytes).ok()?;
            let (names, len) = (IbKey::of(&key).ok()?, key.size() as usize);
            let base = std::ptr::without_provenance_mut(key.start() as usize);
            names.pack(IoVec { base, len }, key.access(), &mut out);
            format!("{names:x?} {key:?}")
        }
        "rc kinds" => {
            use kind::*;
            out.extend([
                REQUEST,
                ACCEPT,
                READY,
                REFUSE,
                CLOSE,
                ABORT,
                ACKNOWLEDGE,
                PROBE,
                ALIVE,
                GONE,
            ]);
            "request accept ready refuse close abort acknowledge probe alive gone".into()
        }
        "rc immediate" => {
            let immediate = Immediate::from_bits(u32::from_exact(bytes)?);
            immediate.to_bits().append_to(&mut out);
            format!("{:x?} with {:x} credits", immediate.id, immediate.credits)
        }
        "shm greeting" => {
            let read = socket::Greeting::from_exact(bytes)?;
            socket::Greeting::new(read.may_sleep != 0, read.channel as usize, read.interface)
                .append_to(&mut out);
            format!("{read:x?}")
        }
        _ => return None,
    };
    Some((values, out))
}
