//! Reading and writing the memory of clients, which take no part in it.
#![allow(unsafe_code)]

/// A range of a process's memory.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    pub pid: i32,
    pub address: u64,
    pub length: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fault {
    ProcessGone,
    Unmapped,
}

const MAX_RANGES: usize = 1024;

/// Copies between `local` and the ranges of `pid`, in their order.
///
/// # Safety
/// `local` must be valid for the direction.
unsafe fn transfer(
    pid: i32,
    local: libc::iovec,
    ranges: impl Iterator<Item = (u64, usize)>,
    write: bool,
) -> Result<(), Fault> {
    let remote: Vec<_> = ranges
        .map(|(address, iov_len)| libc::iovec { iov_base: address as *mut _, iov_len })
        .collect();
    let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: the caller vouches for `local`, and the client gave the adapter the other ranges.
    let done = unsafe { call(pid, &local, 1, remote.as_ptr(), remote.len() as _, 0) };
    match (done, std::io::Error::last_os_error().raw_os_error()) {
        _ if done == local.iov_len as isize => Ok(()),
        (-1, Some(libc::ESRCH)) => Err(Fault::ProcessGone),
        _ => Err(Fault::Unmapped),
    }
}

pub(super) fn read(pid: i32, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    // SAFETY: `local` is a writable slice.
    unsafe { transfer(pid, local, [(address, bytes.len())].into_iter(), false) }
}

/// The last byte lands last, as an entry's owner bit must.
pub(super) fn write(pid: i32, address: u64, bytes: &[u8]) -> Result<(), Fault> {
    let local = libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    // A word goes in one piece, since the client may be polling it.
    let body = if bytes.len() <= 8 { 0 } else { bytes.len() - 1 };
    let ranges = [(address, body), (address + body as u64, bytes.len() - body)];
    // SAFETY: `local` is only read.
    unsafe { transfer(pid, local, ranges.into_iter(), true) }
}

/// Reads a word at each address. One that is being written may be torn.
pub(super) fn read_words(pid: i32, addresses: &[u64]) -> Result<Vec<u32>, Fault> {
    let mut words = vec![0u32; addresses.len()];
    for (words, addresses) in words.chunks_mut(MAX_RANGES).zip(addresses.chunks(MAX_RANGES)) {
        let local = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: 4 * words.len() };
        // SAFETY: `local` is a writable slice, of a type that any bytes are valid for.
        unsafe { transfer(pid, local, addresses.iter().map(|&address| (address, 4)), false) }?;
    }
    Ok(words.into_iter().map(u32::from_be).collect())
}

/// Reads a big-endian word whole. The kernel may copy it byte by byte, so two reads must agree.
pub(super) fn read_record(pid: i32, address: u64) -> Result<u32, Fault> {
    loop {
        if let [first, second] = read_words(pid, &[address; 2])?[..]
            && first == second
        {
            return Ok(first);
        }
    }
}

/// One part of a message's source.
pub(super) enum Source<'a> {
    Bytes(&'a [u8]),
    Memory(Extent),
}

impl Source<'_> {
    pub(super) fn length(&self) -> u64 {
        match self {
            Self::Bytes(bytes) => bytes.len() as u64,
            Self::Memory(extent) => extent.length,
        }
    }

    fn read(&self, offset: u64, block: &mut [u8]) -> Result<(), Fault> {
        match self {
            Self::Bytes(bytes) => block.copy_from_slice(&bytes[offset as usize..][..block.len()]),
            Self::Memory(extent) => read(extent.pid, extent.address + offset, block)?,
        }
        Ok(())
    }
}

pub(super) fn gather(sources: &[Source]) -> Result<Vec<u8>, Fault> {
    let mut bytes = Vec::new();
    for source in sources {
        let start = bytes.len();
        bytes.resize(start + source.length() as usize, 0);
        source.read(0, &mut bytes[start..])?;
    }
    Ok(bytes)
}

pub(super) enum CopyFault {
    Reading(Fault),
    Writing(Fault),
}

/// Copies all of `sources` to the front of `targets`, which must have room.
pub(super) fn copy(sources: &[Source], targets: &[Extent]) -> Result<(), CopyFault> {
    const BLOCK: u64 = 256 << 10;
    let longest = sources.iter().map(Source::length).max().unwrap_or(0);
    let mut block = vec![0; longest.min(BLOCK) as usize];
    let (mut target, mut filled) = (0, 0);
    for source in sources {
        let mut offset = 0;
        while offset < source.length() {
            let Extent { pid, address, length } = targets[target];
            let step = (source.length() - offset).min(length - filled).min(BLOCK);
            let block = &mut block[..step as usize];
            source.read(offset, block).map_err(CopyFault::Reading)?;
            write(pid, address + filled, block).map_err(CopyFault::Writing)?;
            offset += step;
            filled += step;
            if filled == length {
                (target, filled) = (target + 1, 0);
            }
        }
    }
    Ok(())
}
