//! An open device's connection to the adapter.

use std::collections::HashMap;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::net::{RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use super::control::Scope;
use super::pin::Pinner;
use super::{Outcome, lock, require};
use crate::protocol::{self, Id, MAX_PACKET, Purpose, Reply, Request};

pub(super) struct Link {
    pub scope: Arc<Scope>,
    pub pinner: Pinner,
    pub socket: OwnedFd,
    /// Held from a request to its reply.
    packet: Mutex<Vec<u8>>,
    owner: u32,
    acknowledged: Mutex<HashMap<Id, u64>>,
    acknowledgement: Condvar,
}

impl Link {
    pub(super) fn open(devx: bool) -> Outcome<Arc<Self>> {
        let scope = Scope::current()?;
        require(scope.settings.devx || !devx, libc::EOPNOTSUPP)?;
        scope.attempt("OPEN_DEVICE")?;
        let path = Path::new(&scope.settings.adapter).join(crate::SOCKET);
        let socket = retry_on_intr(|| {
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
            net::connect(&socket, &SocketAddrUnix::new(&path)?).map(|()| socket)
        });
        let link = Arc::new(Self {
            socket: socket.map_err(Errno::raw_os_error)?,
            pinner: Pinner::default(),
            packet: Mutex::new(vec![0; MAX_PACKET]),
            owner: std::process::id(),
            acknowledged: Mutex::default(),
            acknowledgement: Condvar::new(),
            scope,
        });
        link.ask(&Request::Open { settings: link.scope.settings.clone(), devx })?;
        link.scope.adopt(&link);
        Ok(link)
    }

    /// The reply, whatever its errno.
    pub(super) fn exchange(
        &self,
        request: &Request,
        descriptor: Option<BorrowedFd>,
    ) -> Outcome<Reply> {
        // The kernel refuses a forked child too.
        require(std::process::id() == self.owner, libc::EACCES)?;
        let bytes = protocol::encode(&request);
        require(bytes.len() <= MAX_PACKET, libc::EINVAL)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            control.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        let (mut packet, parts) = (lock(&self.packet), [IoSlice::new(&bytes)]);
        retry_on_intr(|| net::sendmsg(&self.socket, &parts, &mut control, SendFlags::NOSIGNAL))
            .and_then(|_| {
                retry_on_intr(|| net::recv(&self.socket, &mut packet[..], RecvFlags::empty()))
            })
            .ok()
            .and_then(|(length, _)| protocol::decode::<Reply>(&packet[..length]).ok())
            .ok_or(libc::EIO)
    }

    pub(super) fn ask(&self, request: &Request) -> Outcome<Reply> {
        let reply = self.exchange(request, None)?;
        require(reply.errno == 0, reply.errno).map(|()| reply)
    }

    /// Asks, unless this call is to fail.
    pub(super) fn call(&self, name: &str, request: Request) -> Outcome<Reply> {
        self.scope.attempt(name).and_then(|()| self.ask(&request))
    }

    pub(super) fn create_channel(&self, purpose: Purpose) -> Outcome<(Id, OwnedFd)> {
        let signal = eventfd(0, EventfdFlags::CLOEXEC).map_err(Errno::raw_os_error)?;
        let reply = self.exchange(&Request::CreateChannel { purpose }, Some(signal.as_fd()))?;
        require(reply.errno == 0, reply.errno).map(|()| (reply.id, signal))
    }

    /// Waits, unless the caller has made `signal` non-blocking.
    pub(super) fn next_event(&self, channel: Id, signal: &OwnedFd) -> Outcome<Reply> {
        let blocks = !fcntl_getfl(signal).map_err(Errno::raw_os_error)?.contains(OFlags::NONBLOCK);
        loop {
            // The socket is there for its hang-up alone.
            let mut descriptors =
                [PollFd::new(signal, PollFlags::IN), PollFd::new(&self.socket, PollFlags::empty())];
            let timeout = (!blocks).then(Default::default);
            let ready = retry_on_intr(|| poll(&mut descriptors, timeout.as_ref()));
            require(ready.map_err(Errno::raw_os_error)? > 0, libc::EAGAIN)?;
            match self.ask(&Request::NextEvent { channel }) {
                Err(libc::EAGAIN) if blocks => {}
                outcome => return outcome,
            }
        }
    }

    pub(super) fn acknowledge(&self, object: Id, count: u64) {
        *lock(&self.acknowledged).entry(object).or_default() += count;
        self.acknowledgement.notify_all();
    }

    /// The real library waits for ever for events that were taken and never acknowledged.
    pub(super) fn await_acknowledgements(&self, object: Id, taken: u64) {
        let behind =
            |counts: &mut HashMap<Id, u64>| counts.get(&object).copied().unwrap_or(0) != taken;
        let (mut counts, waited) = (self.acknowledgement)
            .wait_timeout_while(lock(&self.acknowledged), Duration::from_secs(60), behind)
            .expect("a panic in a C function aborts");
        assert!(!waited.timed_out(), "destroying an object whose events were not acknowledged");
        counts.remove(&object);
    }
}
