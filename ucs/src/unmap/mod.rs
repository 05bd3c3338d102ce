//! Learns from the kernel which addresses have lost their pages. No code is patched, and no
//! allocator is hooked.
//!
//! A thread that unmaps, moves or discards watched memory waits in the kernel until the monitor's
//! thread has read the event. That thread therefore only appends to a journal of fixed size, and
//! never ends: a forked child may hold the descriptor, so closing it would release nobody.

mod journal;
mod mappings;
mod userfault;

use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::time::{Duration, Instant};
use std::{io, ptr};

use journal::Journal;
use mappings::Mappings;
use userfault::Userfault;

use crate::sys::{PerProcess, without_signals};
use crate::{OsContext, Result};

/// How long [`UnmapMonitor::settle`] waits: about as long as a large registration takes.
const SETTLE_TIME: Duration = Duration::from_micros(200);

/// The one monitor of a process, since a mapping can belong to only one userfaultfd.
pub struct UnmapMonitor {
    userfault: Userfault,
    mappings: Mappings,
    journal: Journal,
}

impl UnmapMonitor {
    /// The monitor, or why the kernel denies us one. The first call in a process starts it. One
    /// that a child of `fork` inherits is its parent's, and the child must not use it.
    pub fn of_process() -> Result<&'static Self> {
        static MONITOR: PerProcess<Result<&'static UnmapMonitor>> = PerProcess::new();
        MONITOR.cell().get_or_init(Self::start).clone()
    }

    fn start() -> Result<&'static Self> {
        let (userfault, mappings) = (Userfault::open()?, Mappings::open()?);
        let monitor = Box::leak(Box::new(Self { userfault, mappings, journal: Journal::new() }));
        spawn_reader(monitor).doing("starting the thread that watches for unmapping")?;
        Ok(monitor)
    }

    /// Reports changes to `range` from now on. Fails unless it is all private, anonymous and
    /// readable memory that no other userfaultfd has.
    ///
    /// Whole mappings are watched. Watching a part would split the mapping, which uses up
    /// `vm.max_map_count` and makes the application's `mremap` of it fail.
    pub fn watch(&self, range: Range<usize>) -> Result<()> {
        self.userfault.register(self.mappings.plain_around(range)?)
    }

    /// Waits briefly until [`changes`](Self::changes) has every change that has begun, and says
    /// whether it has. It makes a system call.
    ///
    /// An address is free before its event is queued. So a thread can map it anew while the thread
    /// that unmapped it has yet to report that.
    #[inline]
    pub fn settle(&self) -> bool {
        self.userfault.is_settled() || {
            let start = Instant::now();
            let mut turns =
                std::iter::from_fn(|| (start.elapsed() < SETTLE_TIME).then(std::thread::yield_now));
            turns.any(|()| self.userfault.is_settled())
        }
    }

    /// Gives each range that lost its pages after `position`, and returns the position to pass
    /// next. Positions start at 0. A caller that has fallen too far behind is given all addresses.
    #[inline]
    pub fn changes(&self, position: u64, changed: &mut dyn FnMut(Range<usize>)) -> u64 {
        self.journal.read(position, changed)
    }

    /// Returns only if the application has closed the descriptor. Nothing settles after that.
    fn read_events(&self) {
        let _ = rustix::thread::set_name(c"ucr-unmap");
        while self.journal.write(|append| self.userfault.read(append)).is_ok() {
            self.userfault.wait();
        }
    }
}

/// A thread of the standard library frees memory and takes locks as it starts, so this is a bare
/// one. It blocks all signals, whose handlers might do the same.
#[allow(unsafe_code)]
fn spawn_reader(monitor: &'static UnmapMonitor) -> io::Result<()> {
    extern "C" fn run(monitor: *mut c_void) -> *mut c_void {
        // SAFETY: it is the static reference that was passed below.
        unsafe { &*monitor.cast::<UnmapMonitor>() }.read_events();
        ptr::null_mut()
    }
    let argument = ptr::from_ref(monitor).cast_mut().cast();
    let (mut thread, mut library) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each value is read only after the call that fills it has succeeded.
    let failure = unsafe {
        // The thread outlives a `dlclose` of the library that holds its code, so that must stay.
        if libc::dladdr(run as *const c_void, library.as_mut_ptr()) != 0 {
            let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD | libc::RTLD_NODELETE;
            libc::dlopen(library.assume_init().dli_fname, flags);
        }
        without_signals(|| libc::pthread_create(thread.as_mut_ptr(), ptr::null(), run, argument))
    };
    if failure == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(failure)) }
}
