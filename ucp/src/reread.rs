//! Reads a sample of a private format and writes it again, for the tests of fixtures.

use std::fmt::Debug;

use ucs::codec::Field;
use ucs::envelope::Format;

use crate::Address;
use crate::address::Card;
use crate::memory::{export, key};
use crate::wireup::handshake::{ANSWER, Greeting, REQUEST};

/// What is packed inside another format has samples of its own, and is only named here.
fn magic(packed: &[u8]) -> String {
    packed.iter().take(3).copied().map(char::from).collect()
}

fn with_entries<Head: Field + Debug>(
    format: Format,
    bytes: &[u8],
    out: &mut Vec<u8>,
) -> Option<String> {
    let mut body = format.open(bytes).ok()?;
    let (head, entries) = (Head::take(&mut body)?, key::entries(&format, body).ok()?);
    format.seal(out, |out| {
        head.append_to(out);
        entries.iter().for_each(|&(domain, packed)| key::append_entry(out, domain.into(), packed));
    });
    let entries = entries.iter().map(|(domain, packed)| format!(", {domain:x} {}", magic(packed)));
    Some(entries.fold(format!("{head:x?}"), |text, entry| text + &entry))
}

/// The values in a sample of the format called `name`, and what is written for those values.
pub fn reread(name: &str, bytes: &[u8]) -> Option<(String, Vec<u8>)> {
    let mut out = Vec::new();
    let values = match name {
        "worker address" => {
            let card = Card::unpack(bytes).ok()?;
            out.extend(card.pack().as_bytes());
            card.entries.iter().fold(format!("{:x?}", card.identity), |text, entry| {
                let (transport, device, traits) = (&entry.transport, &entry.device, entry.traits);
                format!("{text}, {transport}/{device} {traits:x?} {}", magic(&entry.address))
            })
        }
        "remote key" => with_entries::<key::Head>(key::FORMAT, bytes, &mut out)?,
        "exported mapping" => with_entries::<export::Head>(export::FORMAT, bytes, &mut out)?,
        "connection request" => {
            let mut data = REQUEST.open(bytes).ok()?;
            let greeting = Greeting::take(&mut data)?;
            REQUEST.seal(&mut out, |out| {
                greeting.append_to(out);
                out.extend(data);
            });
            format!("{greeting:x?} \"{}\"", data.escape_ascii())
        }
        "answer of a listener" => {
            let body = ANSWER.open(bytes).ok()?;
            ANSWER.seal(&mut out, |out| out.extend(body));
            Address::from_bytes(body).map_or(format!("{body:x?}"), |address| format!("{address:?}"))
        }
        _ => return None,
    };
    Some((values, out))
}
