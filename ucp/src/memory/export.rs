//! Handing a mapping to another process on the same adapter.

use ucs::codec::Field;
use ucs::envelope::Format;
use ucs::{Result, error};
use uct::{Access, IoVec};

use super::key::{append_entry, entries};
use super::{Mapped, Mapping};
use crate::Context;

pub(crate) const FORMAT: Format = Format { name: "exported mapping", magic: *b"UEp", version: 1 };

ucs::record! {
    pub(crate) struct Head {
        address: u64,
        len: u64,
        access: u8,
    }
}

impl Mapping {
    /// A handle with which another process on the same adapter can [import](Context::import) the
    /// mapping, for as long as it exists here. It needs an mlx5 adapter.
    pub fn export(&self) -> Result<Vec<u8>> {
        let Self(mapped) = self;
        let mut list = Vec::new();
        for (domain, region) in mapped.regions() {
            if mapped.context.domains()[domain].attributes.exports {
                append_entry(&mut list, domain, &region.export()?);
            }
        }
        if list.is_empty() {
            return Err(error!(Unsupported, "no memory domain in use can export this mapping"));
        }
        let (address, len) = (mapped.memory.base.addr() as u64, mapped.memory.len as u64);
        let mut packed = Vec::new();
        FORMAT.seal(&mut packed, |out| {
            Head { address, len, access: mapped.access.bits() }.append_to(out);
            out.extend(list);
        });
        Ok(packed)
    }
}

impl Context {
    /// Opens what [`Mapping::export`] gave in another process.
    ///
    /// Only an adapter can reach its bytes. Its ranges serve as the buffers of puts, gets and
    /// rendezvous messages over that adapter, and its key serves this process's peers.
    pub fn import(&self, exported: &[u8]) -> Result<Mapping> {
        self.check_own()?;
        let mut body = FORMAT.open(exported)?;
        let head = Head::take(&mut body).ok_or_else(|| FORMAT.malformed("its length is wrong"))?;
        let base = std::ptr::without_provenance_mut(head.address as usize);
        let (memory, entries) = (IoVec { base, len: head.len as usize }, entries(&FORMAT, body)?);

        let mut why = error!(Unsupported, "no memory domain in use can import a mapping");
        let mut regions = Vec::new();
        for (index, domain) in self.domains().iter().enumerate() {
            for (_, packed) in entries.iter().filter(|_| domain.attributes.exports) {
                match domain.inner.import(packed) {
                    Ok(region) => {
                        let found = region.memory();
                        if (found.base.addr(), found.len) != (base.addr(), memory.len) {
                            return Err(FORMAT.malformed("its parts cover different ranges"));
                        }
                        regions.push((index, region));
                        break;
                    }
                    Err(error) => why = error.context(&domain.attributes.name),
                }
            }
        }
        if regions.is_empty() {
            return Err(why);
        }
        Ok(Mapping(Mapped::imported(
            self,
            memory,
            Access::from_bits_truncate(head.access),
            regions,
        )))
    }
}
