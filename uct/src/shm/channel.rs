//! One connection: a ring each way, the peer's doorbell, and a socket.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{Ordering, fence};

use ucs::sys::Descriptor;
use ucs::{Error, Result, error};

use super::RingSize;
use super::budget::Usage;
use super::ring::{Consumer, Producer};
use super::segment::{MappedDoorbell, MappedRing};
use super::socket::{self, Greeting, Received};
use super::stores::Chooser;

/// Wake-ups read from one socket in one go.
const SOCKET_BATCH: usize = 16;

/// How the interface learns of records in a channel's ring.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Watch {
    /// From the doorbell.
    Cold,
    /// It was rung, and is polled until it is empty.
    Rung,
    /// It is polled in every round, and the producer does not ring.
    Hot,
    /// The producer rings again, but may not have noticed yet, so it is still polled.
    Cooling,
}

/// What must still be done before the peer knows of us.
enum Introduction {
    Connect { interface: u128, rings: Descriptor },
    Greet { rings: Option<Descriptor> },
    Done,
}

struct Peer {
    doorbell: MappedDoorbell,
    channel: usize,
}

pub(super) struct Channel {
    pub(super) tx: Producer<MappedRing>,
    pub(super) rx: Consumer<MappedRing>,
    /// Unknown until the peer's greeting has been read.
    peer: Option<Peer>,
    /// Assumed while the peer is unknown.
    peer_may_sleep: bool,
    /// Why it ended. It stays until its ring has been emptied.
    pub(super) ended: Option<Error>,
    pub(super) watch: Watch,
    /// The consumer's position at the last sweep for idle rings.
    pub(super) swept_at: u64,
    /// The length of the message that was refused for lack of room.
    pub(super) blocked_on: Option<usize>,
    pub(super) usage: Usage,
    pub(super) stores: Chooser,
    introduction: Introduction,
    socket: Descriptor,
    socket_error: Option<Error>,
}

impl Channel {
    fn new(socket: Descriptor, [tx, rx]: [MappedRing; 2], introduction: Introduction) -> Self {
        Self {
            tx: Producer::new(tx, super::budget::smallest_window()),
            rx: Consumer::new(rx),
            peer: None,
            peer_may_sleep: true,
            ended: None,
            watch: Watch::Cold,
            swept_at: 0,
            blocked_on: None,
            usage: Usage::default(),
            stores: Chooser::default(),
            introduction,
            socket,
            socket_error: None,
        }
    }

    /// A channel to `interface`, which [`introduce`](Self::introduce) then connects.
    pub(super) fn dial(interface: u128, ring_size: RingSize) -> Result<Self> {
        let rings = crate::memory::create_file("ucr-rings", 2 * ring_size.bytes())?;
        let pair = MappedRing::pair(rings.as_fd(), RingSize::MIN)?;
        Ok(Self::new(socket::open()?, pair, Introduction::Connect { interface, rings }))
    }

    /// The channel that a peer's greeting offers.
    pub(super) fn accept(
        socket: Descriptor,
        greeting: Greeting,
        files: &[OwnedFd],
    ) -> Result<Self> {
        let [doorbell, rings] = files else {
            return Err(error!(SharedMemory, "the peer's greeting lacks its shared memory"));
        };
        let [rx, tx] = MappedRing::pair(rings.as_fd(), RingSize::MIN)?;
        let mut channel = Self::new(socket, [tx, rx], Introduction::Greet { rings: None });
        channel.meet(greeting, doorbell.as_fd())?;
        Ok(channel)
    }

    fn meet(&mut self, greeting: Greeting, doorbell: BorrowedFd<'_>) -> Result<()> {
        let doorbell = MappedDoorbell::map(doorbell, greeting.may_sleep != 0)?;
        self.peer_may_sleep = doorbell.get().may_sleep;
        self.peer = Some(Peer { doorbell, channel: greeting.channel as usize });
        Ok(())
    }

    pub(super) fn socket(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    /// Connects and greets as far as the kernel allows now, and says whether that is done.
    pub(super) fn introduce(
        &mut self,
        greeting: Greeting,
        doorbell: BorrowedFd<'_>,
    ) -> Result<bool> {
        if let Introduction::Connect { interface, .. } = self.introduction
            && socket::connect(self.socket(), interface)?
            && let Introduction::Connect { rings, .. } =
                std::mem::replace(&mut self.introduction, Introduction::Done)
        {
            self.introduction = Introduction::Greet { rings: Some(rings) };
        }
        if let Introduction::Greet { rings } = &self.introduction {
            let files: Vec<_> =
                [doorbell].into_iter().chain(rings.as_ref().map(AsFd::as_fd)).collect();
            if socket::greet(self.socket(), greeting, &files)? {
                self.introduction = Introduction::Done;
            }
        }
        Ok(self.is_introduced())
    }

    pub(super) fn is_introduced(&self) -> bool {
        matches!(self.introduction, Introduction::Done)
    }

    /// Reads the peer's greeting and wake-ups. Fails once the peer is gone.
    pub(super) fn read_socket(&mut self) -> Result<()> {
        if let Some(error) = self.socket_error.take() {
            return Err(error);
        }
        for _ in 0..SOCKET_BATCH {
            match socket::receive(self.socket())? {
                Received::Nothing => break,
                Received::WakeUp => {}
                Received::Greeting(greeting, files) => match (&self.peer, &files[..]) {
                    (None, [doorbell]) => self.meet(greeting, doorbell.as_fd())?,
                    _ => return Err(error!(SharedMemory, "the peer sent an unexpected greeting")),
                },
            }
        }
        Ok(())
    }

    /// Sends a plain record, if it can be one, and returns the address of the next line.
    #[inline(always)]
    pub(super) fn send_plain(&mut self, id: u8, header: u64, payload: &[u8]) -> Option<usize> {
        let next_line = self.tx.push_plain(id, header, payload)?;
        self.announce_if_needed();
        Some(next_line)
    }

    #[inline(always)]
    pub(super) fn announce_if_needed(&mut self) {
        if self.peer_may_sleep || !self.tx.memory().is_polled() {
            std::hint::cold_path();
            self.announce();
        }
    }

    /// Whether a record in a polled ring needs no announcing.
    pub(super) fn is_peer_wakeful(&self) -> bool {
        !self.peer_may_sleep
    }

    /// Takes no more records.
    pub(super) fn end(&mut self, error: Error) {
        self.ended = Some(error);
        self.tx.pen().lift();
    }

    /// Gets ready for a payload of `len` bytes, and says whether that is known to fit.
    pub(super) fn prepare_for(&mut self, len: usize) -> bool {
        if self.tx.fits(len) || self.ended.is_some() {
            return self.ended.is_none();
        }
        // Widening is left to a real send, and a wrap is not worth waking the peer for.
        let must_wrap = self.tx.end_of(len) > self.tx.window();
        if must_wrap && (self.peer_may_sleep || super::budget::is_narrow(self, len)) {
            return false;
        }
        let fits = self.tx.make_room(len);
        if must_wrap {
            self.announce();
        }
        fits
    }

    /// Makes sure that the peer will look at what we have written.
    #[inline(never)]
    pub(super) fn announce(&mut self) {
        match &self.peer {
            Some(peer) => self.announce_to(peer),
            None => self.announce_to_stranger(),
        }
    }

    #[inline(always)]
    fn announce_to(&self, peer: &Peer) {
        if peer.doorbell.get().announce(&self.tx.memory().flags().polled, peer.channel) {
            socket::wake(self.socket());
        }
    }

    /// A peer that has not greeted us yet looks at the ring after it does.
    #[cold]
    fn announce_to_stranger(&mut self) {
        // Pairs with the fence that the peer makes between greeting and looking.
        fence(Ordering::SeqCst);
        self.look_for_greeting();
        if let Some(peer) = &self.peer {
            self.announce_to(peer);
        }
    }

    #[cold]
    fn look_for_greeting(&mut self) {
        if let Err(error) = self.read_socket() {
            // Shutting the socket makes it readable, so that the interface asks again.
            self.socket_error = Some(error);
            let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Both);
        }
    }

    /// Hands the records that we have read back to the peer.
    #[inline(never)]
    pub(super) fn publish(&mut self) {
        self.rx.publish();
        if self.peer.is_none() {
            self.look_for_greeting();
        }
        let waiting = &self.rx.memory().flags().waiting;
        if self.peer.as_ref().is_some_and(|peer| peer.doorbell.get().announce_room(waiting)) {
            socket::wake(self.socket());
        }
    }

    /// Whether the peer is known to have closed, at a time after our earlier reads.
    #[inline]
    pub(super) fn has_peer_closed(&self) -> bool {
        // Pairs with the fence in `drop`: a read that saw the peer reuse a buffer sees this too.
        fence(Ordering::Acquire);
        self.rx.memory().flags().closed.load(Ordering::Relaxed) != 0
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.tx.pen().lift();
        self.tx.memory().flags().closed.store(1, Ordering::Relaxed);
        // Pairs with the fence in `has_peer_closed`.
        fence(Ordering::SeqCst);
    }
}
