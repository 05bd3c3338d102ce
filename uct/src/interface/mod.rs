//! The interface: one transport opened on one device, with the checks that all transports share.
#![allow(unsafe_code)]

mod atomic;
mod orphan;
mod skim;
mod transport;
mod types;

use std::fmt;
use std::os::fd::BorrowedFd;
use std::time::Instant;

pub use atomic::{Atomic, AtomicOp, AtomicOps, Width};
pub use transport::Transport;
pub(crate) use transport::direct_access;
pub use types::{Capabilities, Endpoint, Event, Mode, Operation, Route, Started, Ticket};
use ucs::sys::Origin;
use ucs::time::Pacer;
use ucs::{Result, Status};

use crate::ib::{mlx5, rc};
use crate::{Access, Device, IoVec, RemoteKey, Segments, cma, loopback, shm, tcp};

/// Built-in transports are variants, so that their data paths inline into the caller's.
#[allow(clippy::large_enum_variant)]
#[repr(u8)]
pub(crate) enum AnyTransport {
    Shm(shm::Shm),
    Tcp(tcp::Tcp),
    Loopback(loopback::Loopback),
    Cma(cma::Cma),
    RcVerbs(Box<rc::Rc<rc::VerbsQueues>>),
    RcMlx5(Box<rc::Rc<mlx5::Mlx5Queues>>),
    Other(Box<dyn Transport>),
}

macro_rules! dispatch {
    ($any:expr, $transport:ident => $call:expr) => {
        match $any {
            AnyTransport::Shm($transport) => $call,
            AnyTransport::Tcp($transport) => $call,
            AnyTransport::Loopback($transport) => $call,
            AnyTransport::Cma($transport) => $call,
            AnyTransport::RcVerbs($transport) => $call,
            AnyTransport::RcMlx5($transport) => $call,
            AnyTransport::Other($transport) => $call,
        }
    };
}

/// A transport opened on a device. It makes progress only while it is polled.
///
/// No operation blocks. One that is refused has had no effect, unless it was copying when its
/// key was revoked, and says why:
///
/// | Status | Meaning |
/// |---|---|
/// | `NoResource` | Back-pressure. Try again after [`Event::Writable`]. |
/// | `NotConnected` | The endpoint is gone, or its [`Event::Closed`] is about to be delivered. |
/// | `Unsupported`, `ExceedsLimit` | The [`Capabilities`] do not allow it. |
/// | `OutOfRange`, `Rejected` | The key does not cover that range, or does not give that right. |
/// | `InvalidAddress` | The key is revoked or of another kind, or the word is misaligned. |
/// | `ConnectionReset`, `Unreachable` | cma has no events, and found the peer gone or closed. |
///
/// Where only the peer can see that a key is bad, the endpoint closes with that cause.
pub struct Interface {
    transport: AnyTransport,
    /// The transport has no event until it is next called, so an idle poll tests only this.
    at_rest: bool,
    capabilities: Capabilities,
    device: Device,
    pacer: Pacer,
    origin: Origin,
}

impl Interface {
    /// Wraps a transport of another crate.
    pub fn new(device: Device, capabilities: Capabilities, transport: Box<dyn Transport>) -> Self {
        Self::of(&device, capabilities, AnyTransport::Other(transport))
    }

    pub(crate) fn of(device: &Device, capabilities: Capabilities, transport: AnyTransport) -> Self {
        Self {
            transport,
            at_rest: false,
            capabilities,
            device: device.clone(),
            pacer: Pacer::default(),
            origin: Origin::here(),
        }
    }

    /// The transport and device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// What it can do.
    #[inline]
    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// The bytes that a peer needs to connect to this interface.
    pub fn address(&self) -> Vec<u8> {
        dispatch!(&self.transport, t => t.address())
    }

    /// How the interface with this address would be reached, or why it cannot be. Sends nothing.
    pub fn reach(&self, address: &[u8]) -> Result<Route> {
        dispatch!(&self.transport, t => t.reach(address))
    }

    /// Connects without waiting for the peer. The endpoint can be used at once. On RoCE the kernel
    /// may take up to a second to resolve the address.
    ///
    /// If the peer connects to this interface too, a transport may give the two sides the ends
    /// of one connection. The result can therefore be an endpoint that was, or is about to be,
    /// [`Accepted`](Event::Accepted), but never one that `connect` has returned before.
    pub fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        dispatch!(self.stir(), t => t.connect(address))
    }

    /// Ends a connection at once. Completed sends still arrive, and then the peer sees
    /// [`Event::Closed`]. Pending operations are abandoned and their buffers are free. No more
    /// events name this endpoint. RC first waits for its adapter, for up to `UCX_RC_LINGER`.
    pub fn close(&mut self, endpoint: Endpoint) {
        self.disown_if_inherited();
        dispatch!(self.stir(), t => t.close(endpoint));
    }

    /// Fails if either side is known to have ended the connection. If it succeeds after a
    /// completed get on this endpoint, the peer had not closed it before the bytes were read.
    #[inline]
    pub fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        dispatch!(self.stir(), t => t.check(endpoint))
    }

    /// Sends an active message: `header` as eight little-endian bytes, then `payload`.
    #[inline(always)]
    pub fn am_short(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Started, Status> {
        let AnyTransport::Shm(shm) = &mut self.transport else {
            return self.am_short_posted(endpoint, id, header, payload);
        };
        if payload.len() <= shm::Outbox::MAX_PAYLOAD
            && shm.send_plain(endpoint, id, header, payload)
        {
            return Ok(Started::Done);
        }
        shm.send_copy(endpoint, id, header, payload)
    }

    #[inline(never)]
    fn am_short_posted(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Started, Status> {
        if let AnyTransport::RcMlx5(rc) = &mut self.transport
            && rc.am_short(endpoint, id, header, payload)
        {
            return Ok(Started::Done);
        }
        self.am_short_copied(endpoint, id, header, payload)
    }

    #[inline(never)]
    fn am_short_copied(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: u64,
        payload: &[u8],
    ) -> Result<Started, Status> {
        self.am_bcopy(endpoint, id, size_of::<u64>() + payload.len(), move |frame| {
            let (front, rest) = frame.split_at_mut(size_of::<u64>());
            ucs::copy::slice(payload, rest);
            front.copy_from_slice(&header.to_le_bytes());
            frame.len()
        })
    }

    /// Sends an active message that `pack` writes in place. It is given `len` bytes, and returns
    /// how many of them to send. It is not called if the message is refused.
    #[inline(always)]
    pub fn am_bcopy(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        len: usize,
        pack: impl FnMut(&mut [u8]) -> usize,
    ) -> Result<Started, Status> {
        check_size(self.capabilities.am.copy, len)?;
        // Moved into each arm, so that an inlined transport need not keep it in memory.
        dispatch!(self.stir(), t => t.am_bcopy(endpoint, id, len, &mut { pack }))
    }

    /// Sends an active message: a copy of `header`, then `payload` from where it is.
    ///
    /// # Safety
    /// The memory of `payload` stays readable and unchanged until the operation has completed
    /// or its endpoint has closed.
    pub unsafe fn am_zcopy<'a>(
        &mut self,
        endpoint: Endpoint,
        id: u8,
        header: &[u8],
        payload: impl Into<Segments<'a>>,
    ) -> Result<Started, Status> {
        let payload = payload.into();
        self.check_segments(self.capabilities.am.zcopy, &payload)?;
        if header.len() > self.capabilities.max_header {
            return Err(Status::ExceedsLimit);
        }
        // SAFETY: the caller's promise is the transport's requirement.
        dispatch!(self.stir(), t => unsafe { t.am_zcopy(endpoint, id, header, payload) })
    }

    /// Has the payload that the last poll announced with [`Event::Header`] written to
    /// `destination`, which must be exactly as long. [`Event::Landed`] follows.
    ///
    /// # Safety
    /// The memory of `destination` stays writable, and is not otherwise used, until the payload
    /// has landed or its endpoint has closed.
    pub unsafe fn land(&mut self, destination: &[IoVec]) -> Result<(), Status> {
        self.check_segments(self.capabilities.am.zcopy, destination)?;
        // SAFETY: the caller's promise is the transport's requirement.
        dispatch!(self.stir(), t => unsafe { t.land(destination) })
    }

    /// Copies `data` to `address` in the peer's memory. It is there once a later
    /// [`flush`](Self::flush) has completed.
    #[inline]
    pub fn put(
        &mut self,
        endpoint: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        address: u64,
    ) -> Result<Started, Status> {
        if let AnyTransport::RcMlx5(rc) = &mut self.transport
            && rc.put_short(endpoint, data, key, address)
        {
            return Ok(Started::Done);
        }
        check_size(self.capabilities.put.copy, data.len())?;
        let offset = key.offset_of(address, data.len(), Access::WRITE)?;
        dispatch!(self.stir(), t => t.put(endpoint, data, key, offset))
    }

    /// Like [`put`](Self::put), from where `source` is.
    ///
    /// # Safety
    /// As for the payload of [`am_zcopy`](Self::am_zcopy).
    pub unsafe fn put_zcopy<'a>(
        &mut self,
        endpoint: Endpoint,
        source: impl Into<Segments<'a>>,
        key: &RemoteKey,
        address: u64,
    ) -> Result<Started, Status> {
        let source = source.into();
        let len = self.check_segments(self.capabilities.put.zcopy, &source)?;
        let offset = key.offset_of(address, len, Access::WRITE)?;
        // SAFETY: the caller's promise is the transport's requirement.
        dispatch!(self.stir(), t => unsafe { t.put_zcopy(endpoint, source, key, offset) })
    }

    /// Reads `data.len()` bytes at `address` in the peer's memory: into `data` if it is done at
    /// once, and otherwise into an [`Event::Fetched`].
    #[inline]
    pub fn get(
        &mut self,
        endpoint: Endpoint,
        data: &mut [u8],
        key: &RemoteKey,
        address: u64,
    ) -> Result<Started, Status> {
        check_size(self.capabilities.get.copy, data.len())?;
        let offset = key.offset_of(address, data.len(), Access::READ)?;
        dispatch!(self.stir(), t => t.get(endpoint, data, key, offset))
    }

    /// Reads from `address` in the peer's memory straight into `destination`.
    ///
    /// # Safety
    /// The memory of `destination` stays writable, and is not otherwise used, until the
    /// operation has completed or its endpoint has closed.
    pub unsafe fn get_zcopy<'a>(
        &mut self,
        endpoint: Endpoint,
        destination: impl Into<Segments<'a>>,
        key: &RemoteKey,
        address: u64,
    ) -> Result<Started, Status> {
        let destination = destination.into();
        let len = self.check_segments(self.capabilities.get.zcopy, &destination)?;
        let offset = key.offset_of(address, len, Access::READ)?;
        // SAFETY: the caller's promise is the transport's requirement.
        dispatch!(self.stir(), t => unsafe {
            t.get_zcopy(endpoint, destination, key, offset)
        })
    }

    /// Applies `atomic` to the word at `address`. It has taken effect once a later
    /// [`flush`](Self::flush) has completed.
    #[inline]
    pub fn atomic_post(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        address: u64,
    ) -> Result<Started, Status> {
        let offset = self.check_atomic(atomic, key, address)?;
        dispatch!(self.stir(), t => t.atomic(endpoint, atomic, key, offset, None))
    }

    /// Applies `atomic` to the word at `address`, and returns what the word held: in `previous`
    /// if it is done at once, and otherwise in an [`Event::Fetched`].
    #[inline]
    pub fn atomic_fetch(
        &mut self,
        endpoint: Endpoint,
        atomic: Atomic,
        key: &RemoteKey,
        address: u64,
        previous: &mut u64,
    ) -> Result<Started, Status> {
        let offset = self.check_atomic(atomic, key, address)?;
        dispatch!(self.stir(), t => t.atomic(endpoint, atomic, key, offset, Some(previous)))
    }

    /// Starts whatever the transport is holding back. Completes when every earlier operation on
    /// `endpoint` has, and its puts and atomics have taken effect at the peer.
    #[inline]
    pub fn flush(&mut self, endpoint: Endpoint) -> Result<Started, Status> {
        dispatch!(self.stir(), t => t.flush(endpoint))
    }

    /// Makes earlier operations on `endpoint` take effect at the peer before later ones.
    #[inline]
    pub fn fence(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        dispatch!(self.stir(), t => t.fence(endpoint))
    }

    /// One progress call: services the interface if that is due, then polls a round of events
    /// into `handler`. Returns how many there were.
    #[inline]
    pub fn progress(&mut self, mut handler: impl FnMut(Event<'_>)) -> usize {
        if let Some(now) = self.pacer.tick() {
            self.service(now);
        }
        let mut count = 0;
        let mut handle = |event: Event<'_>| {
            handler(event);
            count += 1;
            true
        };
        if self.skim(|endpoint, id, data| handle(Event::Message { endpoint, id, data })) {
            while let Some(event) = self.poll() {
                handle(event);
            }
        }
        self.pacer.note_work(count);
        count
    }

    /// The transport, for a call that may give it something to do.
    #[inline(always)]
    fn stir(&mut self) -> &mut AnyTransport {
        self.at_rest = false;
        &mut self.transport
    }

    /// Looks, if enough time has passed, at what only a system call can tell: new peers, dead
    /// ones and idle sockets. Those who call [`poll`](Self::poll) themselves call this between
    /// rounds, with the time from a [`Pacer`] that their interfaces can share.
    pub fn service(&mut self, now: Instant) {
        dispatch!(&mut self.transport, t => t.service(now));
        self.check_rest();
    }

    /// The next event of this round, or `None` to end it. A round is finite even under a flood,
    /// and operations may be started between its events.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Event<'_>> {
        dispatch!(self.stir(), t => t.poll())
    }

    /// Prepares to sleep. On success, [`event_fd`](Self::event_fd) becomes readable when there is
    /// reason to make progress. Fails with `Busy` if there already is, and with `Unsupported` if
    /// the transport needed [`wakeup`](crate::InterfaceParams::wakeup) for this. After any other
    /// call on the interface, arm it again before sleeping.
    pub fn arm(&mut self) -> Result<(), Status> {
        dispatch!(self.stir(), t => t.arm())
    }

    /// The descriptor to wait on after [`arm`](Self::arm). A transport has none if only calls on
    /// the interface itself can cause its events.
    pub fn event_fd(&self) -> Option<BorrowedFd<'_>> {
        dispatch!(&self.transport, t => t.event_fd())
    }

    fn check_segments(&self, mode: Mode, segments: &[IoVec]) -> Result<usize, Status> {
        let len = IoVec::total_len(segments);
        check_size(mode, len)?;
        if segments.len() > self.capabilities.max_iov { Err(Status::ExceedsLimit) } else { Ok(len) }
    }

    #[inline]
    fn check_atomic(&self, atomic: Atomic, key: &RemoteKey, address: u64) -> Result<u64, Status> {
        let offered = match atomic.width {
            Width::U32 => self.capabilities.atomics32,
            Width::U64 => self.capabilities.atomics64,
        };
        if !offered.contains(atomic.op.into()) {
            Err(Status::Unsupported)
        } else if address & (atomic.width as u64 - 1) != 0 {
            Err(Status::InvalidAddress)
        } else {
            key.offset_of(address, atomic.width as usize, Access::ATOMIC)
        }
    }
}

#[inline(always)]
fn check_size(mode: Mode, len: usize) -> Result<(), Status> {
    match mode.max {
        0 => Err(Status::Unsupported),
        max if len > max => Err(Status::ExceedsLimit),
        _ => Ok(()),
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Interface({})", self.device)
    }
}
