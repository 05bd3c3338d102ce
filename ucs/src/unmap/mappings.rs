//! Finds the mappings that hold a range of addresses.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, opcode};

use crate::{OsContext, Result, error};

const MAPS: &str = "/proc/self/maps";

/// `struct procmap_query` of `<linux/fs.h>`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    address: u64,
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    device: [u32; 2],
    /// The sizes and addresses of buffers for a name and a build id, of which we want neither.
    buffers: [u64; 3],
}

const PROCMAP_QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
const READABLE: u64 = 1;
const SHARED: u64 = 8;

struct Mapping {
    range: Range<usize>,
    /// Private, anonymous and readable: only a change to this mapping can replace its pages. A
    /// file can be truncated, and what the CPU cannot read may be a device's, freed by its driver.
    is_plain: bool,
}

impl Mapping {
    /// Reads `start-end permissions offset device inode name`.
    fn parse(line: &[u8]) -> Option<Self> {
        let line = String::from_utf8_lossy(line);
        let mut fields = line.split_ascii_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let (permissions, device, inode) = (fields.next()?, fields.nth(1)?, fields.next()?);
        let is_private = permissions.starts_with('r') && permissions.ends_with('p');
        Some(Self {
            range: usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?,
            is_plain: is_private && device == "00:00" && inode == "0",
        })
    }
}

/// The mappings of this process.
pub(super) struct Mappings {
    /// From Linux 6.11 this file answers for one address. Before, it has to be read.
    queries: Option<File>,
}

impl Mappings {
    pub(super) fn open() -> Result<Self> {
        let file = File::open(MAPS).doing(format_args!("opening {MAPS}"))?;
        let answers = query(&file, (&raw const file).addr()).is_ok();
        Ok(Self { queries: answers.then_some(file) })
    }

    /// The whole mappings that hold `range`, if all are plain memory.
    pub(super) fn plain_around(&self, range: Range<usize>) -> Result<Range<usize>> {
        let found = match &self.queries {
            Some(file) => cover(&range, |address| query(file, address).ok()),
            None => {
                cover_by_listing(&range, File::open(MAPS).doing(format_args!("opening {MAPS}"))?)
            }
        };
        found.ok_or_else(|| error!(Unsupported, "{range:#x?} is not all private, anonymous memory"))
    }
}

fn query(file: &File, address: usize) -> io::Result<Mapping> {
    let size = size_of::<Query>() as u64;
    let mut query = Query { size, address: address as u64, ..Query::default() };
    #[allow(unsafe_code)]
    // SAFETY: the kernel writes to `query` alone, since that names no buffer.
    if unsafe { libc::ioctl(file.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let is_anonymous = query.inode == 0 && query.device == [0, 0];
    Ok(Mapping {
        range: query.start as usize..query.end as usize,
        is_plain: is_anonymous && query.flags & (READABLE | SHARED) == READABLE,
    })
}

fn cover_by_listing(range: &Range<usize>, listing: impl io::Read) -> Option<Range<usize>> {
    let lines = BufReader::new(listing).split(b'\n');
    let mut mappings = lines.map_while(|line| Mapping::parse(&line.ok()?));
    cover(range, |address| mappings.find(|mapping| mapping.range.end > address))
}

/// `next` gives the first mapping that ends after an address.
fn cover(
    range: &Range<usize>,
    mut next: impl FnMut(usize) -> Option<Mapping>,
) -> Option<Range<usize>> {
    let mut covered = range.start..range.start;
    while covered.end < range.end {
        let mapping = next(covered.end).filter(|m| m.is_plain && m.range.contains(&covered.end))?;
        covered = covered.start.min(mapping.range.start)..mapping.range.end;
    }
    Some(covered)
}

#[cfg(test)]
mod tests {
    /// New kernels never take this path.
    #[test]
    fn a_listing_gives_whole_plain_mappings_without_gaps() {
        let listing = b"1000-3000 rw-p 00000000 00:00 0    [heap]\n\
            3000-4000 r--p 00000000 00:00 0\n\
            4000-5000 rw-s 00000000 00:01 7    /memfd:\xff (deleted)\n\
            5000-6000 rw-p 00000000 fe:00 12   /bin/x\n\
            6000-7000 ---p 00000000 00:00 0\n\
            7000-8000 rw-p 00000000 00:00 0\n\
            9000-a000 rw-p 00000000 00:00 0\n";
        let around = |range| super::cover_by_listing(&range, &listing[..]);
        assert_eq!(around(0x2ff0..0x3010), Some(0x1000..0x4000));
        assert_eq!(around(0x9010..0xa000), Some(0x9000..0xa000));
        for start in [0xff0, 0x3ff0, 0x5000, 0x6000, 0x7ff0, 0x9ff0] {
            assert_eq!(around(start..start + 0x20), None, "{start:#x}");
        }
    }
}
