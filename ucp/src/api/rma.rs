//! Put, get and atomics on a peer's mappings.
#![allow(unsafe_code)]

use ucs::{Result, error};
use uct::{AtomicOp, IoVec, Started, Width};

use super::request::State;
use super::slot::Handle;
use super::{Endpoint, ReadRequest, RecvBuffer, Request, SendBuffer, SendRequest};
use crate::RemoteKey;
use crate::data::{Datatype, Shape};
use crate::engine::Rma;

/// `u32` or `u64`: what an [`Atomic`] works on. The trait is sealed.
pub trait Word: sealed::Word {}

mod sealed {
    #[allow(unreachable_pub)]
    pub trait Word: Copy + Default + Into<u64> + 'static {
        const WIDTH: uct::Width;

        fn truncate(value: u64) -> Self;
    }
}

macro_rules! words {
    ($($int:ty: $width:ident),*) => {$(
        impl Word for $int {}

        impl sealed::Word for $int {
            const WIDTH: Width = Width::$width;

            #[inline(always)]
            fn truncate(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}
words!(u32: U32, u64: U64);

/// What to do to an aligned word. Operations on one word are atomic with respect to each other
/// only if they have the same width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Atomic<T: Word> {
    /// Adds, wrapping.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Stores.
    Swap(T),
    /// Stores `new` if the word equals `expected`.
    CompareSwap {
        /// The value to look for.
        expected: T,
        /// The value to store.
        new: T,
    },
}

impl<T: Word> Atomic<T> {
    #[inline(always)]
    fn widen(self) -> uct::Atomic {
        let (op, operand) = match self {
            Self::Add(operand) => (AtomicOp::Add, operand),
            Self::And(operand) => (AtomicOp::And, operand),
            Self::Or(operand) => (AtomicOp::Or, operand),
            Self::Xor(operand) => (AtomicOp::Xor, operand),
            Self::Swap(operand) => (AtomicOp::Swap, operand),
            Self::CompareSwap { expected, new } => {
                (AtomicOp::CompareSwap { expected: expected.into() }, new)
            }
        };
        uct::Atomic { op, width: T::WIDTH, operand: operand.into() }
    }
}

/// Operations on a peer's memory have no order among themselves, or with messages, but what
/// [`fence`](Endpoint::fence) and [`flush`](Endpoint::flush) give. One that is outside its key, or
/// lacks the right, fails and changes nothing.
impl Endpoint {
    /// Reads what the peer's [`Mapping::pack_key`](crate::Mapping::pack_key) gave.
    ///
    /// # Errors
    /// If the bytes are cut short, damaged, or of another format version.
    pub fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        RemoteKey::unpack(&self.worker.context, packed)
    }

    /// Writes `buffer` to `address`. It is complete once the buffer is free again, and has taken
    /// effect once a later flush is complete. If the request is dropped, it still takes effect.
    #[inline(always)]
    pub fn put<B: SendBuffer>(&self, key: &RemoteKey, address: u64, buffer: B) -> SendRequest<B> {
        self.send(
            (0, buffer),
            |engine, link, bytes| {
                engine.put_direct(link, (&key.0, address), bytes).then_some(Started::Done)
            },
            |engine, endpoint, put| engine.start_rma(endpoint, Rma::Put, (key, address), put),
        )
    }

    /// Reads `len` bytes at `address` to the start of `buffer`.
    ///
    /// If the request is dropped, the get carries on, and the buffer is dropped after it.
    #[inline]
    pub fn get<B: RecvBuffer>(
        &self,
        key: &RemoteKey,
        address: u64,
        len: usize,
        mut buffer: B,
    ) -> ReadRequest<B> {
        // SAFETY: the result is used only here, before the buffer moves.
        let data = unsafe { buffer.sink() };
        let room = data.range().filter(|room| data.shape() == Shape::Contiguous && len <= room.len);
        if let Some((link, room)) = self.link.get().zip(room)
            // SAFETY: it is the start of the buffer's room.
            && unsafe { self.worker.engine.borrow_mut().get_direct(link, (&key.0, address), IoVec { len, ..room }) }
        {
            return ReadRequest { state: State::Done(buffer), len };
        }
        let (handle, mut get) = Handle::receiving(&self.worker, 0, buffer);
        self.submit(|engine, endpoint| match get.data.len() {
            room if room < len => {
                let error = error!(InvalidParam, "a get of {len} bytes has room for only {room}");
                engine.state.work.fail(get, error);
            }
            _ => {
                get.len = len;
                engine.start_rma(endpoint, Rma::Get, (key, address), get);
            }
        });
        ReadRequest::started(handle)
    }

    /// Applies `atomic` to the word at `address`. It has taken effect once a later flush is
    /// complete. If the request is dropped, it still takes effect.
    #[inline]
    pub fn atomic<T: Word>(&self, key: &RemoteKey, address: u64, atomic: Atomic<T>) -> Request {
        if self.atomic_direct(key, address, atomic).is_some() {
            return Request(State::Done(()));
        }
        self.start_atomic((key, address), atomic.widen(), (), |()| Datatype::EMPTY)
    }

    /// Applies `atomic` to the word at `address`, and yields what the word held.
    ///
    /// If the request is dropped, it still takes effect, and that value is lost.
    #[inline]
    pub fn atomic_fetch<T: Word>(
        &self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic<T>,
    ) -> Request<T> {
        if let Some(previous) = self.atomic_direct(key, address, atomic) {
            return Request(State::Done(T::truncate(previous)));
        }
        // SAFETY: the request owns the word, for which any bytes are valid.
        let room = |word: &mut T| unsafe {
            Datatype::contiguous(IoVec {
                base: std::ptr::from_mut(word).cast(),
                len: size_of::<T>(),
            })
        };
        self.start_atomic((key, address), atomic.widen(), T::default(), room)
    }

    #[inline(always)]
    fn atomic_direct<T: Word>(
        &self,
        key: &RemoteKey,
        address: u64,
        atomic: Atomic<T>,
    ) -> Option<u64> {
        self.worker.engine.borrow_mut().atomic_direct(
            self.link.get()?,
            (&key.0, address),
            atomic.widen(),
        )
    }

    #[inline(never)]
    fn start_atomic<T>(
        &self,
        place: (&RemoteKey, u64),
        atomic: uct::Atomic,
        value: T,
        room: fn(&mut T) -> Datatype,
    ) -> Request<T> {
        let (handle, request) = Handle::start(&self.worker, 0, value, room);
        self.submit(|engine, endpoint| {
            engine.start_rma(endpoint, Rma::Atomic(atomic), place, request)
        });
        Request(State::Started(handle))
    }
}
