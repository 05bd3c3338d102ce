//! A worker's address: who it is, and the address and speed of each of its interfaces.

use std::fmt;

use ucs::Result;
use ucs::codec::{Field, append_string, take_string};
use ucs::envelope::{Format, OVERHEAD};

#[allow(unreachable_pub, missing_docs)]
pub const FORMAT: Format = Format { name: "worker address", magic: *b"UAw", version: 1 };

/// What a peer needs to [`connect`](crate::Worker::connect) to a worker.
///
/// It holds the secrets that admit connections, so give it only to peers that you trust.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(Vec<u8>);

ucs::record! {
    /// Random numbers that tell workers apart.
    pub(crate) struct Identity {
        host: u128,
        context: u64,
        worker: u128,
    }

    /// What an interface's owner knows of it and its peers cannot. Both use these same integers.
    pub(crate) struct Traits {
        /// The index of its memory domain.
        domain: u8,
        /// Nanoseconds that its distance from the owner adds to a message.
        distance: u32,
        /// Megabytes a second, at that distance.
        bandwidth: u32,
    }
}

/// One interface of a worker.
pub(crate) struct Entry {
    pub(crate) transport: String,
    pub(crate) device: String,
    pub(crate) traits: Traits,
    pub(crate) address: Vec<u8>,
}

/// An address, unpacked.
pub(crate) struct Card {
    pub(crate) identity: Identity,
    pub(crate) entries: Vec<Entry>,
}

/// The most interfaces in an address, which bounds the work of matching two of them.
pub(crate) const MAX_ENTRIES: usize = 255;

impl Card {
    fn parse(mut body: &[u8]) -> Option<Self> {
        fn name(bytes: &mut &[u8]) -> Option<String> {
            // Names end up in error messages and logs.
            let name = str::from_utf8(take_string(bytes)?).ok()?;
            (!name.contains(char::is_control)).then(|| name.into())
        }
        let (identity, mut entries) = (Identity::take(&mut body)?, Vec::new());
        while !body.is_empty() && entries.len() < MAX_ENTRIES {
            entries.push(Entry {
                transport: name(&mut body)?,
                device: name(&mut body)?,
                traits: Traits::take(&mut body)?,
                address: take_string(&mut body)?.to_vec(),
            });
        }
        // Every idle endpoint keeps them.
        entries.shrink_to_fit();
        body.is_empty().then_some(Self { identity, entries })
    }

    pub(crate) fn unpack(packed: &[u8]) -> Result<Self> {
        let card = Self::parse(FORMAT.open(packed)?);
        card.ok_or_else(|| FORMAT.malformed("its list of interfaces cannot be read"))
    }

    pub(crate) fn pack(&self) -> Address {
        self.pack_only(|_| true)
    }

    /// The other entries keep their places, by which peers name them, but nothing matches them.
    pub(crate) fn pack_only(&self, is_wanted: impl Fn(usize) -> bool) -> Address {
        let mut packed = Vec::new();
        FORMAT.seal(&mut packed, |out| {
            self.identity.append_to(out);
            for (index, entry) in self.entries.iter().enumerate() {
                let append_string = |out: &mut Vec<u8>, bytes: &[u8]| {
                    append_string(out, if is_wanted(index) { bytes } else { &[] })
                };
                append_string(out, entry.transport.as_bytes());
                append_string(out, entry.device.as_bytes());
                entry.traits.append_to(out);
                append_string(out, &entry.address);
            }
        });
        Address(packed)
    }
}

impl Address {
    /// Reads what [`as_bytes`](Self::as_bytes) gave. Padding after it is ignored.
    ///
    /// # Errors
    /// If the bytes are cut short, damaged, or of another format version.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Card::unpack(bytes)?;
        Ok(Self(bytes[..OVERHEAD + FORMAT.open(bytes)?.len()].to_vec()))
    }

    /// The packed form, to carry to another process.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl AsRef<[u8]> for Address {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl TryFrom<&[u8]> for Address {
    type Error = ucs::Error;

    fn try_from(bytes: &[u8]) -> Result<Self> {
        Self::from_bytes(bytes)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = Card::unpack(&self.0).map(|card| card.entries).unwrap_or_default();
        let names = entries.iter().map(|entry| format!("{}/{}", entry.transport, entry.device));
        write!(f, "Address({})", names.collect::<Vec<_>>().join(", "))
    }
}
