//! A worker's address: its host, and the address of each of its interfaces.

use std::fmt;

use ucs::Result;
use ucs::codec::{Field, append_string, take_string};
use ucs::envelope::{Format, OVERHEAD};
use uct::Interface;

#[allow(unreachable_pub, missing_docs)]
pub const FORMAT: Format = Format { name: "worker address", magic: *b"UAw", version: 1 };

/// What a peer needs to [`connect`](crate::Worker::connect) to a worker.
///
/// It holds the secrets that admit connections, so give it only to peers that you trust.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Vec<u8>);

/// One interface of a worker.
pub(crate) struct Entry<'a> {
    pub(crate) transport: &'a str,
    pub(crate) device: &'a str,
    pub(crate) address: &'a [u8],
}

fn parse(mut body: &[u8]) -> Option<(u128, Vec<Entry<'_>>)> {
    fn name<'a>(bytes: &mut &'a [u8]) -> Option<&'a str> {
        // Names end up in error messages and logs.
        str::from_utf8(take_string(bytes)?).ok().filter(|name| !name.contains(char::is_control))
    }
    let (host, mut entries) = (u128::take(&mut body)?, Vec::new());
    while !body.is_empty() {
        let (transport, device) = (name(&mut body)?, name(&mut body)?);
        entries.push(Entry { transport, device, address: take_string(&mut body)? });
    }
    Some((host, entries))
}

impl Address {
    pub(crate) fn of(interfaces: &[Interface]) -> Self {
        let mut packed = Vec::new();
        FORMAT.seal(&mut packed, |out| {
            ucs::sys::host_id().append_to(out);
            for interface in interfaces {
                append_string(out, interface.device().transport.as_bytes());
                append_string(out, interface.device().name.as_bytes());
                append_string(out, &interface.address());
            }
        });
        Self(packed)
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave. Padding after it is ignored.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let body = FORMAT.open(bytes)?;
        parse(body).ok_or_else(|| FORMAT.malformed("its list of interfaces cannot be read"))?;
        Ok(Self(bytes[..OVERHEAD + body.len()].to_vec()))
    }

    /// The packed form, to carry to another process.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// The worker's host and interfaces.
    pub(crate) fn contents(&self) -> (u128, Vec<Entry<'_>>) {
        parse(&self.0[OVERHEAD..]).unwrap_or_default()
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.contents().1.into_iter().map(|e| format!("{}/{}", e.transport, e.device));
        write!(f, "Address({})", names.collect::<Vec<_>>().join(", "))
    }
}
