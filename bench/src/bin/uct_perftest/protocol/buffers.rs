//! The kinds of buffer that a test can use, and writing and checking a message in each.

use std::rc::Rc;

use ucp::{Iov, MapOptions, MappedRange, Mapping, Memory, MemoryKind, RecvBuffer, SendBuffer};
use ucs::Result;

use super::session::Session;
use crate::params::MemoryType;
use crate::pattern::{Pattern, heap_buffer};

/// `ucx_perftest` posts all its receives on one buffer, which safe code cannot. So that ours stay
/// in the cache as its one does, they total at most this, though there are always two.
const RECEIVE_BYTES: usize = 256 << 10;
/// The most buffers of one side. Each may take a descriptor.
pub(super) const MOST_BUFFERS: usize = 64;
/// A mapping gives no reference to its bytes, so they are copied in pieces of this size.
const PIECE: usize = 64 << 10;

pub(super) type Heap = Box<[u8]>;

/// A buffer that several sends can own at once.
pub(super) struct Shared<T>(Rc<T>);

impl<T: AsRef<[u8]>> AsRef<[u8]> for Shared<T> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

impl<T: AsMut<[u8]>> AsMut<[u8]> for Shared<T> {
    #[inline]
    fn as_mut(&mut self) -> &mut [u8] {
        Rc::get_mut(&mut self.0).expect("only unshared buffers are rewritten").as_mut()
    }
}

/// Bytes that the processor can refer to.
pub(super) trait Bytes: AsRef<[u8]> + AsMut<[u8]> + Sized + 'static {
    fn allocate(session: &Session<'_>, len: usize) -> Result<Self>;
}

impl Bytes for Heap {
    fn allocate(session: &Session<'_>, len: usize) -> Result<Self> {
        heap_buffer(len, session.params.seed).map(Vec::into_boxed_slice)
    }
}

impl Bytes for Memory {
    fn allocate(session: &Session<'_>, len: usize) -> Result<Self> {
        let mut memory = session.worker.context().allocate(len)?;
        Pattern::new(session.params.seed, 0).fill(0, &mut memory);
        Ok(memory)
    }
}

impl<T: Bytes> Bytes for Shared<T> {
    fn allocate(session: &Session<'_>, len: usize) -> Result<Self> {
        T::allocate(session, len).map(|bytes| Self(Rc::new(bytes)))
    }
}

/// Room for one message. A new one holds message 0.
pub(super) trait Buffer: Sized {
    /// What else it takes to reach the bytes. It stays behind while a request has the buffer.
    type Owner: Clone;

    fn create(session: &Session<'_>, memory: MemoryType) -> Result<Held<Self>>;

    fn fill(&mut self, owner: &Self::Owner, pattern: Pattern) -> Result<()>;

    fn check(&self, owner: &Self::Owner, pattern: Pattern) -> Result<()>;

    /// Writes the message's last byte.
    fn mark(&mut self, owner: &Self::Owner, byte: u8) -> Result<()>;
}

pub(super) type Held<B> = (B, <B as Buffer>::Owner);

impl<T: Bytes> Buffer for T {
    type Owner = ();

    fn create(session: &Session<'_>, _: MemoryType) -> Result<Held<Self>> {
        Ok((T::allocate(session, session.size)?, ()))
    }

    fn fill(&mut self, (): &(), pattern: Pattern) -> Result<()> {
        pattern.fill(0, self.as_mut());
        Ok(())
    }

    fn check(&self, (): &(), pattern: Pattern) -> Result<()> {
        pattern.check(0, self.as_ref())
    }

    #[inline(always)]
    fn mark(&mut self, (): &(), byte: u8) -> Result<()> {
        if let Some(last) = self.as_mut().last_mut() {
            *last = byte;
        }
        Ok(())
    }
}

impl<T: Bytes> Buffer for Iov<T> {
    type Owner = ();

    fn create(session: &Session<'_>, _: MemoryType) -> Result<Held<Self>> {
        let parts = session.params.sizes.iter().map(|&len| T::allocate(session, len));
        let mut iov = Self::new(parts.collect::<Result<_>>()?);
        iov.fill(&(), Pattern::new(session.params.seed, 0))?;
        Ok((iov, ()))
    }

    fn fill(&mut self, (): &(), pattern: Pattern) -> Result<()> {
        let mut offset = 0;
        for part in self.parts_mut() {
            pattern.fill(offset, part.as_mut());
            offset += part.as_ref().len();
        }
        Ok(())
    }

    fn check(&self, (): &(), pattern: Pattern) -> Result<()> {
        let mut offset = 0;
        for part in self.parts() {
            pattern.check(offset, part.as_ref())?;
            offset += part.as_ref().len();
        }
        Ok(())
    }

    fn mark(&mut self, (): &(), byte: u8) -> Result<()> {
        let last = self.parts_mut().iter_mut().rfind(|part| !part.as_ref().is_empty());
        last.map_or(Ok(()), |part| part.mark(&(), byte))
    }
}

/// A mapping of `len` zeroed bytes that peers may do everything to.
pub(super) fn map(session: &Session<'_>, len: usize, memory: MemoryType) -> Result<Mapping> {
    let (context, options) = (session.worker.context(), MapOptions::default());
    let on_device = |kind| context.map(len, options.kind(kind)).map_err(|why| why.context("-m"));
    match memory {
        MemoryType::Cuda => on_device(MemoryKind::Cuda(0)),
        MemoryType::CudaManaged => on_device(MemoryKind::CudaManaged(0)),
        MemoryType::Host if session.params.heap => {
            let mut bytes = heap_buffer(len, 0)?;
            bytes.fill(0);
            context.map_owned(bytes, options)
        }
        MemoryType::Host => context.map(len, options),
    }
}

pub(super) fn fill_mapping(mapping: &Mapping, pattern: Pattern) -> Result<()> {
    let mut piece = vec![0; PIECE.min(mapping.size())];
    (0..mapping.size()).step_by(PIECE).try_for_each(|offset| {
        let piece = &mut piece[..PIECE.min(mapping.size() - offset)];
        pattern.fill(offset, piece);
        mapping.write(offset, piece)
    })
}

pub(super) fn check_mapping(mapping: &Mapping, pattern: Pattern) -> Result<()> {
    let mut piece = vec![0; PIECE.min(mapping.size())];
    (0..mapping.size()).step_by(PIECE).try_for_each(|offset| {
        let piece = &mut piece[..PIECE.min(mapping.size() - offset)];
        mapping.read(offset, piece)?;
        pattern.check(offset, piece)
    })
}

impl Buffer for MappedRange {
    type Owner = Mapping;

    fn create(session: &Session<'_>, memory: MemoryType) -> Result<Held<Self>> {
        let mapping = map(session, session.size, memory)?;
        fill_mapping(&mapping, Pattern::new(session.params.seed, 0))?;
        Ok((mapping.range(0..session.size)?, mapping))
    }

    fn fill(&mut self, mapping: &Mapping, pattern: Pattern) -> Result<()> {
        fill_mapping(mapping, pattern)
    }

    fn check(&self, mapping: &Mapping, pattern: Pattern) -> Result<()> {
        check_mapping(mapping, pattern)
    }

    fn mark(&mut self, mapping: &Mapping, byte: u8) -> Result<()> {
        mapping.write(mapping.size() - 1, &[byte])
    }
}

pub(super) trait Source: Buffer + SendBuffer {
    /// Another handle to the same bytes.
    fn share(&self) -> Self;
}

impl<T: Bytes> Source for Shared<T> {
    fn share(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: Bytes> Source for Iov<Shared<T>> {
    fn share(&self) -> Self {
        Self::new(self.parts().iter().map(Source::share).collect())
    }
}

impl Source for MappedRange {
    fn share(&self) -> Self {
        self.clone()
    }
}

pub(super) trait Sink: Buffer + RecvBuffer {}

impl<T: Buffer + RecvBuffer> Sink for T {}

/// The buffers of a side that receives messages, and none for one that does not.
pub(super) fn sinks<R: Sink>(session: &Session<'_>) -> Result<Vec<Held<R>>> {
    let params = session.params;
    let count = match session.receives() {
        false => 0,
        true if params.test.is_ping_pong() || params.unexpected => 1,
        true => {
            (RECEIVE_BYTES / session.size.max(1)).clamp(2, MOST_BUFFERS).min(params.outstanding)
        }
    };
    (0..count).map(|_| R::create(session, params.ucp.recv_memory)).collect()
}
