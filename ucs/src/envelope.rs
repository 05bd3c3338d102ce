//! The wrapper around every address and key that users carry between processes.
//!
//! Its header has a fixed size and a checksum of its own, so that a caller who was given no
//! length can trust the one inside.

use crate::codec::Field;
use crate::{Error, Result, error};

crate::record! {
    struct Header {
        magic: [u8; 3],
        version: u8,
        body_len: u32,
        body_checksum: u32,
    }
}

/// The bytes that an envelope adds to its body.
pub const OVERHEAD: usize = Header::SIZE + u32::SIZE;

/// One kind of packed object.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// What errors call it.
    pub name: &'static str,
    /// The first bytes of every such object.
    pub magic: [u8; 3],
    /// The version that is written and read.
    pub version: u8,
}

impl Format {
    /// Appends an envelope to `out`, around whatever `body` appends.
    pub fn seal(&self, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        let start = out.len();
        out.resize(start + OVERHEAD, 0);
        body(out);
        let (front, body) = out[start..].split_at_mut(OVERHEAD);
        let (header, mut checksum) = front.split_at_mut(Header::SIZE);
        Header {
            magic: self.magic,
            version: self.version,
            body_len: u32::try_from(body.len()).expect("a packed object is under 4 GiB"),
            body_checksum: crc32fast::hash(body),
        }
        .put(&mut &mut *header);
        crc32fast::hash(header).put(&mut checksum);
    }

    /// Packs one record.
    pub fn pack(&self, record: &impl Field) -> Vec<u8> {
        let mut out = Vec::new();
        self.seal(&mut out, |out| record.append_to(out));
        out
    }

    fn header(&self, packed: &[u8]) -> Result<Header> {
        let mut rest = packed;
        let (Some(header), Some(checksum)) = (Header::take(&mut rest), u32::take(&mut rest)) else {
            let len = packed.len();
            return Err(self.malformed(format_args!("{len} bytes are too short for its header")));
        };
        if header.magic != self.magic {
            return Err(self.malformed("its first bytes are those of something else"));
        }
        if checksum != crc32fast::hash(&packed[..Header::SIZE]) {
            return Err(self.malformed("the checksum of its header is wrong"));
        }
        if header.version != self.version {
            let (name, theirs, ours) = (self.name, header.version, self.version);
            return Err(error!(
                Unsupported,
                "the {name} has format version {theirs}, and this library reads version {ours}"
            ));
        }
        Ok(header)
    }

    /// The length of the whole envelope that begins with these [`OVERHEAD`] bytes or more.
    pub fn packed_len(&self, start: &[u8]) -> Result<usize> {
        self.header(start).map(|header| OVERHEAD + header.body_len as usize)
    }

    /// Checks an envelope and returns its body. Bytes after the envelope are ignored, since
    /// launchers exchange addresses in fixed-size slots.
    pub fn open<'a>(&self, packed: &'a [u8]) -> Result<&'a [u8]> {
        let (header, rest) = (self.header(packed)?, &packed[OVERHEAD..]);
        let Some(body) = rest.get(..header.body_len as usize) else {
            let (len, full) = (packed.len(), OVERHEAD + header.body_len as usize);
            return Err(self.malformed(format_args!("it is truncated to {len} of {full} bytes")));
        };
        if header.body_checksum != crc32fast::hash(body) {
            return Err(self.malformed("the checksum of its contents is wrong"));
        }
        Ok(body)
    }

    /// Reads what [`pack`](Self::pack) wrote.
    pub fn unpack<T: Field>(&self, packed: &[u8]) -> Result<T> {
        T::from_exact(self.open(packed)?).ok_or_else(|| self.malformed("its length is wrong"))
    }

    /// The error for an object of this kind that cannot be read.
    #[cold]
    pub fn malformed(&self, why: impl std::fmt::Display) -> Error {
        error!(InvalidAddress, "malformed {}: {why}", self.name)
    }
}
