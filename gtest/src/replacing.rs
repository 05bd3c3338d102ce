//! Buffers whose pages a test replaces, at the same address, in each way that a program can.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_PRIVATE, PROT_READ, PROT_WRITE};
use uct::IoVec;
use uct::internals::cache::Monitor;

/// A monitor that watches anything and reports nothing.
pub struct Blind;

impl Monitor for Blind {
    fn watch(&self, _: std::ops::Range<usize>) -> ucs::Result<()> {
        Ok(())
    }

    fn settle(&self) -> bool {
        true
    }

    fn changes(&self, position: u64, _: &mut dyn FnMut(std::ops::Range<usize>)) -> u64 {
        position
    }
}

/// A way to put new pages at an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// `munmap`, then `mmap`.
    Unmap,
    /// `mmap` with `MAP_FIXED` over it.
    MapOver,
    /// `mremap` moves it away, and other pages in.
    Remap,
    /// `madvise` with `MADV_DONTNEED`.
    Discard,
    /// `munmap` and `mmap` as bare system calls, which a hook in libc would miss.
    SystemCall,
    /// `free`, then `malloc`.
    Free,
}

impl Way {
    /// All six.
    pub const ALL: [Self; 6] =
        [Self::Unmap, Self::MapOver, Self::Remap, Self::Discard, Self::SystemCall, Self::Free];
}

/// More than glibc ever takes from a heap, so that `free` unmaps it. Most of it is never touched.
const MALLOC_SIZE: usize = 80 << 20;
const PRIVATE: i32 = MAP_PRIVATE | MAP_ANONYMOUS;

fn map(at: *mut c_void, len: usize, flags: i32) -> *mut c_void {
    // SAFETY: callers pass `MAP_FIXED` only for pages of their own.
    let mapped = unsafe { libc::mmap(at, len, PROT_READ | PROT_WRITE, PRIVATE | flags, -1, 0) };
    assert_ne!(mapped, libc::MAP_FAILED, "{}", std::io::Error::last_os_error());
    mapped
}

/// Fresh pages far from where the kernel puts mappings, so that no other thread takes the address
/// while it is free.
fn map_apart(len: usize) -> *mut c_void {
    // Relaxed: it guards no data.
    static NEXT: AtomicUsize = AtomicUsize::new(0x20_0000_0000);
    let at = NEXT.fetch_add(len.next_multiple_of(1 << 16) + (1 << 16), Ordering::Relaxed);
    map(std::ptr::without_provenance_mut(at), len, 0)
}

/// The buffer.
pub struct Replaceable {
    memory: IoVec,
    way: Way,
}

impl Replaceable {
    /// `len` bytes that hold `byte`, and that [`replace`](Self::replace) treats in this `way`.
    pub fn new(way: Way, len: usize, byte: u8) -> Self {
        let base = match way {
            // SAFETY: `malloc` has no conditions.
            Way::Free => unsafe { libc::malloc(MALLOC_SIZE) },
            _ => map_apart(len),
        };
        assert!(!base.is_null() && len <= MALLOC_SIZE);
        let mut buffer = Self { memory: IoVec { base: base.cast(), len }, way };
        buffer.bytes().fill(byte);
        buffer
    }

    /// Where it is.
    pub fn memory(&self) -> IoVec {
        self.memory
    }

    /// What it holds.
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the memory is ours, and was filled when it was made.
        unsafe { std::slice::from_raw_parts_mut(self.memory.base, self.memory.len) }
    }

    /// Gives it new pages that hold `byte`. Returns whether it kept its address, which only
    /// `malloc` can fail to do.
    pub fn replace(&mut self, byte: u8) -> bool {
        let before = self.memory.base;
        if self.way == Way::Free {
            // SAFETY: the block is ours, and is replaced at once.
            self.memory.base = unsafe {
                libc::free(before.cast());
                libc::malloc(MALLOC_SIZE).cast()
            };
            assert!(!self.memory.base.is_null());
            self.bytes().fill(byte);
        } else {
            self.replace_part(self.way, 0..self.memory.len, byte);
        }
        self.memory.base == before
    }

    /// Replaces some whole pages of a buffer that is not from `malloc`.
    pub fn replace_part(&mut self, way: Way, part: std::ops::Range<usize>, byte: u8) {
        let (at, len) = (self.bytes()[part.clone()].as_mut_ptr().cast(), part.len());
        let moving = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: the pages are ours, and are mapped again before anything refers to them.
        unsafe {
            match way {
                Way::Unmap => {
                    assert_eq!(libc::munmap(at, len), 0);
                    map(at, len, MAP_FIXED_NOREPLACE);
                }
                Way::MapOver => assert_eq!(map(at, len, MAP_FIXED), at),
                Way::Remap => {
                    let (away, fresh) = (map_apart(len), map_apart(len));
                    assert_eq!(libc::mremap(at, len, len, moving, away), away);
                    assert_eq!(libc::mremap(fresh, len, len, moving, at), at);
                    assert_eq!(libc::munmap(away, len), 0);
                }
                Way::Discard => assert_eq!(libc::madvise(at, len, libc::MADV_DONTNEED), 0),
                Way::SystemCall => {
                    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};
                    let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
                    munmap(at, len).unwrap();
                    mmap_anonymous(at, len, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
                }
                Way::Free => panic!("a part cannot be freed"),
            }
        }
        self.bytes()[part].fill(byte);
    }
}

impl Drop for Replaceable {
    fn drop(&mut self) {
        // SAFETY: the memory is ours, and goes back to where it came from.
        unsafe {
            match self.way {
                Way::Free => libc::free(self.memory.base.cast()),
                _ => _ = libc::munmap(self.memory.base.cast(), self.memory.len),
            }
        }
    }
}
