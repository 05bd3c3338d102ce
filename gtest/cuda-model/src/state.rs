//! The model's memory, contexts and streams.

use std::collections::BTreeMap;
use std::ffi::c_uint;

use crate::{Counters, INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, OUT_OF_MEMORY, Outcome};

pub(crate) const DEVICES: usize = 2;
/// The most that one allocation can have.
const CAPACITY: usize = 16 << 30;
/// What the first bytes of a new allocation hold, so that counting on zeroes shows.
const GARBAGE: (u8, usize) = (0xa5, 1 << 20);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    Device,
    Managed,
    Pinned,
}

#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub(crate) kind: Kind,
    pub(crate) device: usize,
    len: usize,
    /// Where its bytes really are. For device memory that is not its address.
    backing: usize,
}

/// Work on a stream, in backing addresses.
pub(crate) enum Work {
    Copy {
        to: usize,
        from: usize,
        len: usize,
    },
    /// The driver takes pageable bytes at once, and lands them later.
    Store {
        to: usize,
        bytes: Vec<u8>,
    },
    Fill {
        to: usize,
        byte: u8,
        len: usize,
    },
}

impl Work {
    fn run(self) {
        // SAFETY: blocks were checked when this was queued, and are freed only with idle streams.
        // Whoever named other memory vouched for it.
        unsafe {
            match self {
                Self::Copy { to, from, len } => (to as *mut u8).copy_from(from as _, len),
                Self::Store { to, bytes } => (to as *mut u8).copy_from(bytes.as_ptr(), bytes.len()),
                Self::Fill { to, byte, len } => (to as *mut u8).write_bytes(byte, len),
            }
        }
    }
}

struct Stream {
    device: usize,
    queue: Vec<Work>,
}

#[derive(Default)]
pub(crate) struct State {
    /// The references to each device's primary context.
    pub(crate) references: [u32; DEVICES],
    pub(crate) counters: Counters,
    /// How many more copies succeed.
    pub(crate) copies_left: Option<u64>,
    pub(crate) has_failed: bool,
    blocks: BTreeMap<usize, Block>,
    streams: BTreeMap<usize, Stream>,
    last_stream: usize,
}

fn map(len: usize, rights: i32) -> Outcome<usize> {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new mapping replaces nothing.
    let address = unsafe { libc::mmap(std::ptr::null_mut(), len, rights, flags, -1, 0) };
    if address == libc::MAP_FAILED { Err(OUT_OF_MEMORY) } else { Ok(address as usize) }
}

impl State {
    pub(crate) fn allocate(&mut self, kind: Kind, device: usize, len: usize) -> Outcome<usize> {
        match len {
            0 => return Err(INVALID_VALUE),
            1..=CAPACITY => {}
            _ => return Err(OUT_OF_MEMORY),
        }
        let backing = map(len, libc::PROT_READ | libc::PROT_WRITE)?;
        let address = if kind == Kind::Device { map(len, libc::PROT_NONE)? } else { backing };
        Work::Fill { to: backing, byte: GARBAGE.0, len: len.min(GARBAGE.1) }.run();
        self.blocks.insert(address, Block { kind, device, len, backing });
        self.counters.allocations += 1;
        Ok(address)
    }

    /// Waits for the device, as the driver does, and gives the address back to the kernel.
    pub(crate) fn free(&mut self, address: usize, pinned: bool) -> Outcome {
        let found =
            self.blocks.get(&address).filter(|block| (block.kind == Kind::Pinned) == pinned);
        let block = *found.ok_or(INVALID_VALUE)?;
        self.streams.values_mut().flat_map(|stream| stream.queue.drain(..)).for_each(Work::run);
        self.blocks.remove(&address);
        self.counters.allocations -= 1;
        // SAFETY: the mappings are the block's, and no work refers to them now.
        unsafe {
            libc::munmap(address as _, block.len);
            if block.backing != address {
                libc::munmap(block.backing as _, block.len);
            }
        }
        Ok(())
    }

    /// The block that holds `address`, and the offset in it.
    pub(crate) fn block(&self, address: usize) -> Option<(Block, usize)> {
        let (start, &block) = self.blocks.range(..=address).next_back()?;
        (address - start < block.len).then_some((block, address - start))
    }

    /// The backing address of `len` bytes, and their kind unless they are pageable.
    pub(crate) fn resolve(&self, address: usize, len: usize) -> Outcome<(usize, Option<Kind>)> {
        match self.block(address) {
            None if address == 0 => Err(INVALID_VALUE),
            None => Ok((address, None)),
            Some((block, offset)) if len > block.len - offset => Err(INVALID_VALUE),
            Some((block, offset)) => Ok((block.backing + offset, Some(block.kind))),
        }
    }

    pub(crate) fn create_stream(&mut self, device: usize) -> usize {
        self.last_stream += 16;
        self.streams.insert(self.last_stream, Stream { device, queue: Vec::new() });
        self.counters.streams += 1;
        self.last_stream
    }

    /// There is no default stream, and a stream works only in the context that made it.
    fn stream(&mut self, handle: usize, device: usize) -> Result<&mut Stream, c_uint> {
        let stream = self.streams.get_mut(&handle).ok_or(INVALID_HANDLE)?;
        if stream.device == device { Ok(stream) } else { Err(INVALID_CONTEXT) }
    }

    pub(crate) fn enqueue(&mut self, handle: usize, device: usize, work: Work) -> Outcome {
        self.stream(handle, device)?.queue.push(work);
        Ok(())
    }

    pub(crate) fn queued(&self) -> u64 {
        self.streams.values().map(|stream| stream.queue.len() as u64).sum()
    }

    pub(crate) fn synchronize(&mut self, handle: usize, device: usize) -> Outcome {
        self.stream(handle, device)?.queue.drain(..).for_each(Work::run);
        Ok(())
    }

    pub(crate) fn destroy_stream(&mut self, handle: usize, device: usize) -> Outcome {
        self.synchronize(handle, device)?;
        self.streams.remove(&handle);
        self.counters.streams -= 1;
        Ok(())
    }
}
