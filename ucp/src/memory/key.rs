//! The key to a mapping: one for our own software, and one for each domain that has it registered.

use std::cmp::Ordering;
use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;
use ucs::codec::{Field, append_string, take_string};
use ucs::envelope::Format;
use ucs::{Result, Status, log};
use uct::Access;

use super::{Mapped, WindowKey};
use crate::Context;

#[allow(unreachable_pub, missing_docs)]
pub const FORMAT: Format = Format { name: "remote key", magic: *b"UKp", version: 1 };
/// In place of a domain's index: processors make the atomics.
const NO_DOMAIN: u8 = u8::MAX;

ucs::record! {
    pub(crate) struct Head {
        /// The owner's context.
        owner: u64,
        low: u64,
        high: u64,
        start: u64,
        len: u64,
        access: u8,
        atomics: u8,
    }
}

/// Appends the index of a domain and something that it packed.
pub(crate) fn append_entry(out: &mut Vec<u8>, domain: usize, packed: &[u8]) {
    (domain as u8).append_to(out);
    append_string(out, packed);
}

/// Reads what calls of [`append_entry`] wrote.
pub(crate) fn entries<'a>(format: &Format, mut bytes: &'a [u8]) -> Result<Vec<(u8, &'a [u8])>> {
    let mut entries = Vec::new();
    while let Some(domain) = u8::take(&mut bytes) {
        let packed = take_string(&mut bytes).filter(|_| entries.len() < usize::from(NO_DOMAIN));
        entries.push((domain, packed.ok_or_else(|| format.malformed("its list cannot be read"))?));
    }
    Ok(entries)
}

impl Mapped {
    pub(crate) fn pack_key(&self) -> Vec<u8> {
        // No window has the key that an imported mapping packs.
        let (low, high) = self.window.as_ref().map_or((0, 2), |window| window.key);
        let head = Head {
            owner: self.context.id(),
            low,
            high,
            start: self.start,
            len: self.memory.len as u64,
            access: self.access.bits(),
            atomics: self.atomics.map_or(NO_DOMAIN, |domain| domain as u8),
        };
        let mut packed = Vec::new();
        FORMAT.seal(&mut packed, |out| {
            head.append_to(out);
            self.regions()
                .for_each(|(domain, region)| append_entry(out, domain, &region.pack_key()));
        });
        packed
    }
}

/// A key of one of the peer's domains, as one of ours unpacked it.
pub(crate) struct Native {
    pub(crate) domain: usize,
    pub(crate) peer_domain: u8,
    pub(crate) key: Arc<uct::RemoteKey>,
}

pub(crate) struct Unpacked {
    /// The context that has the mapping, and the one whose domains `natives` belong to.
    pub(crate) owner: u64,
    pub(crate) reader: u64,
    pub(crate) window: WindowKey,
    pub(crate) start: u64,
    pub(crate) len: u64,
    access: Access,
    /// The peer's domain whose adapter makes the atomics.
    pub(crate) atomics: Option<u8>,
    pub(crate) natives: SmallVec<[Native; 2]>,
    /// The one of those whose region this process has mapped.
    pub(crate) mapped: Option<Arc<uct::RemoteKey>>,
}

impl Unpacked {
    /// Whether it is meant to serve for other peers than its owner.
    pub(crate) fn is_symmetric(&self) -> bool {
        self.window.1 == super::mapped::SYMMETRIC
    }

    /// Fails unless the key gives `right` to `len` bytes at `address`.
    #[inline]
    pub(crate) fn check(&self, right: Access, address: u64, len: usize) -> Result<(), Status> {
        self.access.admit((self.start, self.len), right, (address, len as u64)).map(drop)
    }

    /// What `native` calls the byte at `address`. Its own checks catch one that is outside.
    #[inline(always)]
    pub(crate) fn translate(&self, native: &uct::RemoteKey, address: u64) -> u64 {
        native.start().wrapping_add(address.wrapping_sub(self.start))
    }
}

/// The right to reach one [`Mapping`](crate::Mapping) of a peer. Clones are cheap.
#[derive(Clone)]
pub struct RemoteKey(pub(crate) Arc<Unpacked>);

impl RemoteKey {
    pub(crate) fn unpack(context: &Context, packed: &[u8]) -> Result<Self> {
        let mut body = FORMAT.open(packed)?;
        let head = Head::take(&mut body).ok_or_else(|| FORMAT.malformed("its length is wrong"))?;
        let mut natives = SmallVec::new();
        for (peer_domain, packed) in entries(&FORMAT, body)? {
            let domains = context.domains().iter().enumerate();
            for (index, domain) in domains.filter(|(_, domain)| !domain.attributes.emulated) {
                match domain.inner.unpack_key(packed) {
                    Ok(key) => natives.push(Native { domain: index, peer_domain, key: key.into() }),
                    // It is of another kind of domain, or of another host.
                    Err(why)
                        if matches!(why.status(), Status::InvalidAddress | Status::Unreachable) => {
                    }
                    Err(why) => log!(Diag, "{} cannot use a key: {why}", domain.attributes.name),
                }
            }
        }
        Ok(Self(Arc::new(Unpacked {
            owner: head.owner,
            reader: context.id(),
            window: (head.low, head.high),
            start: head.start,
            len: head.len,
            access: Access::from_bits_truncate(head.access),
            atomics: (head.atomics != NO_DOMAIN).then_some(head.atomics),
            mapped: natives
                .iter()
                .map(|native: &Native| &native.key)
                .find(|key| key.is_mapped())
                .cloned(),
            natives,
        })))
    }

    /// The key that a peer with [`KeyMode::Caller`](crate::KeyMode::Caller) gave to
    /// [`MapOptions::key`](crate::MapOptions::key). It serves for any such peer, whose worker
    /// checks and carries out each operation.
    pub fn chosen(key: u64) -> Self {
        Self(Arc::new(Unpacked {
            owner: 0,
            reader: 0,
            window: (key, 0),
            start: 0,
            len: u64::MAX,
            access: Access::all(),
            atomics: None,
            natives: SmallVec::new(),
            mapped: None,
        }))
    }

    /// What to call the mapping's first byte. A chosen key knows nothing, and says 0.
    pub fn start(&self) -> u64 {
        self.0.start
    }

    /// The mapping's length in bytes. A chosen key says `u64::MAX`.
    pub fn size(&self) -> u64 {
        self.0.len
    }

    /// What it allows. A chosen key says everything.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// A total order in which keys, of whichever peers, are equal only if either serves in place
    /// of the other.
    pub fn compare(&self, other: &Self) -> Ordering {
        let rank = |Self(key): &Self| {
            (key.window, key.start, key.len, key.access.bits(), key.atomics, key.natives.len())
        };
        let compare = |(ours, theirs): (&Native, &Native)| {
            let domains = (ours.domain, ours.peer_domain).cmp(&(theirs.domain, theirs.peer_domain));
            domains.then_with(|| ours.key.compare(&theirs.key))
        };
        let natives = self.0.natives.iter().zip(&other.0.natives);
        natives.map(compare).fold(rank(self).cmp(&rank(other)), Ordering::then)
    }

    /// Where this process can load and store the byte at `address`, if the peer is on this host
    /// and allocated the mapping.
    ///
    /// The pointer lasts as long as the key, and may be written only if the key allows it. Nothing
    /// checks an access through it, and so safe code can make none:
    ///
    /// ```compile_fail,E0133
    /// fn first(key: &ucp::RemoteKey) -> u8 {
    ///     *key.pointer(key.start()).unwrap()
    /// }
    /// ```
    pub fn pointer(&self, address: u64) -> Option<*mut u8> {
        let pointer = |native: &Native| native.key.pointer(self.0.translate(&native.key, address));
        self.0.natives.iter().find_map(pointer)
    }
}

impl fmt::Debug for RemoteKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "RemoteKey({:#x}, {} bytes, {:?})", self.0.start, self.0.len, self.0.access)
    }
}
