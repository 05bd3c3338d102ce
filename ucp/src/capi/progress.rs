//! Making progress, which is when the client's callbacks run, and sleeping between.

use std::ffi::{c_int, c_uint};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use ucs::time::Spin;
use ucs::{OsContext, Result, Status, error};
use uct::{Inlet, IoVec, Outbox};

use super::abi::*;
use super::args::{Out, StatusPtr, report, status_of};
use super::request::{ucp_request_check_status, ucp_request_free};
use super::worker::{Entered, Worker};
use crate::Signal;
use crate::engine::{Engine, Notice, Sighted};
use crate::wire::{AmBrief, AmWord, Eager, Header};

const ONE_SIDED: u64 = UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64;
/// A peer's store to mapped memory, or an adapter's, raises no event. A client that may be waiting
/// for one gets to look this often.
const TARGET_NAP: Duration = Duration::from_millis(1);

/// What a worker of a context with `UCP_FEATURE_WAKEUP` has. It is used without the lock.
pub(super) struct Sleep {
    fd: OwnedFd,
    signal: Signal,
}

impl Sleep {
    pub(super) fn new(engine: &Engine, params: Masked<ucp_worker_params_t>) -> Result<Self> {
        let fd = engine.event_fd()?.try_clone_to_owned().doing("copying a worker's descriptor")?;
        if let Some(set) = params.event_fd().get() {
            if set < 0 {
                return Err(error!(InvalidParam, "event_fd is {set}"));
            }
            let is_edge = params.events().get().is_some_and(|events| events & UCP_WAKEUP_EDGE != 0);
            let flags = if is_edge { EventFlags::IN | EventFlags::ET } else { EventFlags::IN };
            let data = EventData::new_ptr(params.user_data().get().unwrap_or_default());
            // SAFETY: the caller has passed an open descriptor.
            let set = unsafe { BorrowedFd::borrow_raw(set) };
            epoll::add(set, &fd, data, flags).doing("adding the worker to event_fd")?;
        }
        Ok(Self { fd, signal: engine.signal()? })
    }
}

impl Entered<'_> {
    /// Does what a call into the engine has left to do, except for callbacks. Clients expect
    /// those only during progress.
    #[inline(always)]
    pub(super) fn settle(&mut self) {
        if self.engine.is_unsettled() {
            self.settle_tasks();
        }
    }

    #[inline(never)]
    fn settle_tasks(&mut self) {
        self.engine.settle(true);
        self.rouse();
    }

    /// There is new work for progress, which a thread that armed the worker earlier would miss.
    #[inline(always)]
    pub(super) fn rouse(&mut self) {
        if self.is_armed {
            self.is_armed = false;
            self.0.sleep.iter().for_each(|sleep| sleep.signal.raise());
        }
    }

    #[inline(always)]
    pub(super) fn run_callbacks(&mut self) -> usize {
        let mut count = 0;
        self.engine.settle(true);
        while let Some(callback) = self.engine.state.work.next_callback() {
            callback();
            count += 1;
        }
        count
    }

    /// Ends a progress call in which the engine had so much to do.
    #[inline(always)]
    fn call_back(&mut self, mut count: usize) -> c_uint {
        if self.engine.is_unsettled() {
            count += self.run_callbacks();
        }
        if self.engine.state.has_news() {
            count += self.run_handlers();
        }
        count as c_uint
    }

    /// No handler runs within another, since nesting would go as deep as the queue is long.
    #[inline(never)]
    fn run_handlers(&mut self) -> usize {
        if std::mem::replace(&mut self.is_in_handler, true) {
            return 0;
        }
        let mut count = 0;
        loop {
            while let Some((glance, parts)) = self.engine.state.handlers.glances.next() {
                self.on_glance(glance, parts);
                count += 1;
            }
            match self.engine.state.notices.pop_front() {
                None => break,
                Some(Notice::Message(arrival)) => self.on_message(arrival),
                Some(Notice::EndpointFailed(key)) => self.on_failure(key),
                Some(Notice::Petition) => self.on_petition(),
                Some(Notice::Wake(_)) => {}
            }
            count += 1;
        }
        self.is_in_handler = false;
        self.engine.state.handlers.glances.clear();
        count + self.run_callbacks()
    }
}

impl Worker {
    /// Makes progress until an operation is complete, and frees its request.
    pub(super) fn wait_for(&self, started: StatusPtr) -> i8 {
        let Some(request) = started.request() else { return started.code() };
        let mut spin = Spin::default();
        loop {
            match ucp_request_check_status(request) {
                UCS_INPROGRESS if ucp_worker_progress(self) == 0 => drop(spin.idle()),
                UCS_INPROGRESS => spin = Spin::default(),
                status => {
                    ucp_request_free(request);
                    return status;
                }
            }
        }
    }

    fn sleep(&self) -> Result<&Sleep> {
        let missing = || error!(InvalidParam, "the context was made without UCP_FEATURE_WAKEUP");
        self.sleep.as_ref().ok_or_else(missing)
    }

    /// Polls for a moment, and says whether that found work. Callbacks wait for progress.
    fn linger(&self) -> bool {
        let mut worker = self.enter();
        let Some(linger) = worker.engine.linger() else { return false };
        // What another thread does meanwhile must keep this one from sleeping afterwards.
        worker.is_armed |= self.is_shared.get();
        drop(worker);
        let found_work = linger.spin(|| {
            let engine = &mut self.enter().engine;
            engine.progress() > 0 || engine.state.has_news()
        });
        let mut worker = self.enter();
        worker.engine.lingered(found_work);
        if found_work {
            worker.rouse();
        }
        found_work
    }

    fn arm(&self) -> Result<bool> {
        self.sleep()?;
        let mut worker = self.enter();
        let is_armed = worker.engine.arm()?;
        // A lone thread arms again after whatever else it does.
        worker.is_armed |= is_armed && self.is_shared.get();
        Ok(is_armed)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    if worker.is_shared.get() { progress_locked(worker) } else { progress_entered(worker) }
}

#[inline(always)]
fn progress_entered(worker: &Worker) -> c_uint {
    let mut entered = ManuallyDrop::new(Entered(worker));
    if entered.engine.state.has_news() {
        return make_round(worker);
    }
    match entered.engine.look() {
        Sighted::Nothing => 0,
        Sighted::Leisure(interface) => use_spare_time(worker, interface),
        Sighted::Messages(interface, mut inlet, _) => match inlet.next_id() {
            Eager::ID => take_tagged(worker, interface, inlet),
            AmBrief::ID => take_active(worker, interface, inlet),
            _ => take_one(worker, interface, inlet),
        },
        Sighted::Unknown => make_round(worker),
    }
}

// The rest of a progress call, by a thread that has entered the worker. An inlet's memory is apart
// from the worker's own, and is not used once a callback has been called.

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn take_tagged(worker: &Worker, interface: usize, mut inlet: Inlet<'_>) -> c_uint {
    let mut entered = ManuallyDrop::new(Entered(worker));
    let Some(receive) = entered.engine.state.take_short_tagged(&mut inlet) else {
        std::hint::cold_path();
        return take_one(worker, interface, inlet);
    };
    let count = entered.engine.note_one();
    receive.finish_now()();
    count as c_uint
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn take_active(worker: &Worker, interface: usize, mut inlet: Inlet<'_>) -> c_uint {
    #[repr(align(8))]
    struct Payload([u8; Outbox::MAX_PAYLOAD]);

    let mut entered = ManuallyDrop::new(Entered(worker));
    let Some((word, len, mut payload)) = inlet.take_short(AmBrief::ID, |message| {
        let is_simple = !entered.is_in_handler
            && !AmWord::from_bits(message.word).reply
            && entered.engine.state.handlers.glances.takes_bare(message.word);
        is_simple.then_some((message.word, message.len, Payload(*message.room)))
    }) else {
        std::hint::cold_path();
        return take_one(worker, interface, inlet);
    };
    entered.is_in_handler = true;
    entered.show_bare(AmWord::from_bits(word).id, IoVec { base: payload.0.as_mut_ptr(), len });
    entered.is_in_handler = false;
    entered.engine.note_one() as c_uint
}

#[inline(never)]
extern "C" fn use_spare_time(worker: &Worker, interface: usize) -> c_uint {
    ManuallyDrop::new(Entered(worker)).engine.use_spare_time(interface) as c_uint
}

#[inline(never)]
#[allow(improper_ctypes_definitions)]
extern "C" fn take_one(worker: &Worker, interface: usize, inlet: Inlet<'_>) -> c_uint {
    let mut worker = ManuallyDrop::new(Entered(worker));
    let is_taken = worker.engine.state.take_one(interface, inlet);
    let count = worker.engine.after_one(is_taken);
    worker.call_back(count)
}

#[inline(never)]
extern "C" fn make_round(worker: &Worker) -> c_uint {
    let mut worker = ManuallyDrop::new(Entered(worker));
    let count = worker.engine.round();
    worker.call_back(count)
}

#[inline(never)]
extern "C" fn progress_locked(worker: &Worker) -> c_uint {
    let mut worker = worker.enter();
    let count = progress_entered(worker.0);
    // This thread may have taken the event that another is waiting for, and has at least disarmed
    // the transports. Rousing for that alone would have two waiters keep each other awake.
    if worker.is_armed && (count > 0 || !worker.engine.arm().unwrap_or(false)) {
        worker.rouse();
    }
    count
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, fd: Out<c_int>) -> i8 {
    status_of("ucp_worker_get_efd", || {
        fd.write(worker.sleep()?.fd.as_raw_fd());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &Worker) -> i8 {
    match worker.arm() {
        Ok(true) => UCS_OK,
        Ok(false) => Status::Busy.code(),
        Err(error) => report("ucp_worker_arm", &error),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &Worker) -> i8 {
    status_of("ucp_worker_wait", || {
        worker.sleep()?;
        if !worker.linger() && worker.arm()? {
            // Relaxed: see `ucp_mem_map`.
            let is_target = worker.context.features & ONE_SIDED != 0
                && worker.context.mappings.load(Ordering::Relaxed) > 0;
            ucs::sys::wait_readable(
                &worker.sleep()?.fd,
                if is_target { TARGET_NAP } else { Duration::MAX },
            )?;
        }
        Ok(())
    })
}

/// It may return at any time, and the caller looks at the memory again.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_worker: &Worker, _address: Opaque) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> i8 {
    status_of("ucp_worker_signal", || worker.sleep().map(|sleep| sleep.signal.raise()))
}
