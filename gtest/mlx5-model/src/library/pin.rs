//! Pinning pages. Registering a buffer with io_uring takes the same long-term pin as `ibv_reg_mr`,
//! at the same cost and against the same limit.

use std::cell::Cell;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::{Arc, Mutex};

use super::{Outcome, last_errno, lock, require};

/// io_uring takes at most 1 GiB at once.
const PIECE: u64 = 256 << 20;
const SLOTS: u32 = 1024;

const REGISTER_BUFFERS2: u32 = 15;
const REGISTER_BUFFERS_UPDATE: u32 = 16;
const SPARSE: u32 = 1;

/// Both `io_uring_rsrc_register` and `io_uring_rsrc_update2` fit this.
#[repr(C)]
#[derive(Default)]
struct Arguments {
    first: [u32; 2],
    data: u64,
    data_of_register: u64,
    count_of_update: [u32; 2],
}

struct Ring {
    descriptor: OwnedFd,
    owner: u32,
    /// Held while the kernel pins.
    free_slots: Mutex<Vec<u32>>,
}

/// A ring pins for one thread at a time, so there are as many as threads pin at once.
#[derive(Default)]
pub(super) struct Pinner(Mutex<Vec<Arc<Ring>>>);

/// Pages that stay in place until this is dropped.
#[derive(Default)]
pub struct Pin {
    slots: Vec<(Arc<Ring>, u32)>,
    /// Some pages were only touched.
    pub(super) partial: bool,
}

impl Ring {
    fn new() -> Option<Self> {
        // The kernel interrupts a ring's creator when the ring closes, so that thread is a brief one.
        let create = || {
            let mut parameters = [0u64; 15];
            // SAFETY: `parameters` is a zeroed `io_uring_params`.
            let fd = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, &raw mut parameters) };
            // SAFETY: the descriptor is new.
            (fd >= 0).then(|| unsafe { OwnedFd::from_raw_fd(fd as _) })
        };
        let descriptor = std::thread::Builder::new().spawn(create).ok()?.join().ok()??;
        let free_slots = Mutex::new((0..SLOTS).collect());
        let ring = Self { descriptor, owner: std::process::id(), free_slots };
        let table = Arguments { first: [SLOTS, SPARSE], ..Arguments::default() };
        ring.register(REGISTER_BUFFERS2, &table).then_some(ring)
    }

    fn register(&self, operation: u32, arguments: &Arguments) -> bool {
        let (fd, size) = (self.descriptor.as_raw_fd(), size_of::<Arguments>());
        // SAFETY: the kernel only reads the arguments, and never writes to a registered buffer
        // unless it is given a request, which this ring is not.
        unsafe { libc::syscall(libc::SYS_io_uring_register, fd, operation, arguments, size) >= 0 }
    }

    /// An empty range at 0 releases the slot's pages.
    fn set(&self, slot: u32, address: u64, length: u64) -> bool {
        let range = [address, length];
        let data = &raw const range as u64;
        let update =
            Arguments { first: [slot, 0], data, data_of_register: 0, count_of_update: [1, 0] };
        self.register(REGISTER_BUFFERS_UPDATE, &update)
    }
}

impl Pinner {
    /// Pages that cannot be pinned, or need not be writable, are faulted in instead.
    pub(super) fn pin(&self, address: u64, length: u64, writable: bool) -> Outcome<Pin> {
        let end = address.checked_add(length).ok_or(libc::EINVAL)?;
        let mut pin = Pin::default();
        for start in (address..end).step_by(PIECE as usize) {
            let length = PIECE.min(end - start);
            match writable.then(|| self.pin_piece(start, length)).flatten() {
                Some(slot) => pin.slots.push(slot),
                None => {
                    touch(start, length, writable)?;
                    pin.partial = true;
                }
            }
        }
        Ok(pin)
    }

    fn pin_piece(&self, address: u64, length: u64) -> Option<(Arc<Ring>, u32)> {
        thread_local! {
            /// Each thread keeps to one ring if it can, so that releases do not contend either.
            static PREFERRED: Cell<usize> = const { Cell::new(0) };
        }
        loop {
            let rings = lock(&self.0).clone();
            for index in (0..rings.len()).map(|step| (PREFERRED.get() + step) % rings.len()) {
                let ring = &rings[index];
                if let Ok(mut free) = ring.free_slots.try_lock()
                    && let Some(slot) = free.pop()
                {
                    if ring.set(slot, address, length) {
                        PREFERRED.set(index);
                        return Some((ring.clone(), slot));
                    }
                    free.push(slot);
                    return None;
                }
            }
            let ring = Arc::new(Ring::new()?);
            lock(&self.0).push(ring);
        }
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        for (ring, slot) in self.slots.iter().filter(|(ring, _)| ring.owner == std::process::id()) {
            let mut free = lock(&ring.free_slots);
            ring.set(*slot, 0, 0);
            free.push(*slot);
        }
    }
}

pub(super) fn touch(address: u64, length: u64, writable: bool) -> Outcome<()> {
    let start = address - address % rustix::param::page_size() as u64;
    let advice = if writable { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
    loop {
        // SAFETY: populating changes no byte.
        let done =
            unsafe { libc::madvise(start as *mut _, (address - start + length) as _, advice) };
        if done == 0 || last_errno() != libc::EINTR {
            return require(done == 0, libc::EFAULT);
        }
    }
}
