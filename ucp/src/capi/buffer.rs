//! From a pointer, a count and the parameters of an operation to the engine's idea of a buffer.

use std::sync::Arc;

use ucs::{Result, error};
use uct::{CudaDomain, IoVec, MemoryKind};

use super::abi::*;
use super::args::Bytes;
use super::context::Context;
use super::datatype;
use super::memory::Memh;
use crate::data::{Datatype, Shape, Staged};
use crate::memory::Mapped;

/// Shorter buffers are copied, and holding their registration would only cost time.
const MIN_REGISTERED: usize = 1024;

/// The fields for memory types, handles and lists.
const UNUSUAL: u32 =
    UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_REMOTE;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Direction {
    Out,
    In,
}

/// It has to become a request's, so that a generic one is finished.
#[must_use]
pub(super) struct Buffer<'a> {
    pub(super) data: Datatype,
    /// The mapping that the client says it lies in.
    pub(super) mapping: Option<&'a Arc<Mapped>>,
}

impl Buffer<'_> {
    pub(super) const EMPTY: Self = Self { data: Datatype::EMPTY, mapping: None };

    /// For a range that an operation has been given.
    #[inline(always)]
    pub(super) fn contiguous(memory: IoVec) -> Self {
        // SAFETY: the client leaves it to the operation until that completes.
        Self { data: unsafe { Datatype::contiguous(memory) }, mapping: None }
    }
}

pub(super) const fn contiguous_type(element: usize) -> u64 {
    (element as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// The size of an element, if `datatype` is contiguous.
#[inline(always)]
pub(super) fn element_size(datatype: u64) -> Option<usize> {
    (datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG)
        .then_some((datatype >> UCP_DATATYPE_SHIFT) as usize)
}

pub(super) fn describe(
    datatype: u64,
    (buffer, count): (Bytes, usize),
    direction: Direction,
) -> Result<Datatype> {
    let too_long = || error!(InvalidParam, "a buffer of {count} elements is longer than memory");
    let fits = |len: &usize| isize::try_from(*len).is_ok();
    if let Some(size) = element_size(datatype) {
        let len = count.checked_mul(size).filter(fits).ok_or_else(too_long)?;
        return Ok(Buffer::contiguous(buffer.range(len)).data);
    }
    match datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_IOV => {
            // SAFETY: the buffer is such a list, and is left alone until the operation completes.
            let list = unsafe { buffer.slice::<IoVec>(count) };
            let len = list.iter().try_fold(0, |sum, part| part.len.checked_add(sum));
            len.filter(fits).ok_or_else(too_long)?;
            // SAFETY: so is each of its segments.
            Ok(unsafe { Datatype::scattered(list) })
        }
        UCP_DATATYPE_GENERIC => datatype::start(datatype, (buffer, count), direction),
        _ => Err(error!(InvalidParam, "this operation cannot take the datatype {datatype:#x}")),
    }
}

impl Param {
    /// Whether it has none of `flags`, and says no more of its buffer than that it is bytes.
    #[inline(always)]
    pub(super) fn is_plain_without(self, flags: u32) -> bool {
        if self.is_null() || self.has(UNUSUAL | flags) {
            std::hint::cold_path();
            return false;
        }
        if self.datatype().get().is_some_and(|datatype| datatype != contiguous_type(1)) {
            std::hint::cold_path();
            return false;
        }
        true
    }

    #[inline(always)]
    pub(super) fn datatype_or_bytes(self) -> u64 {
        self.datatype().get().unwrap_or(contiguous_type(1))
    }
}

impl Context {
    pub(super) fn memory_types(&self) -> u64 {
        let cuda = 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED;
        1 << UCS_MEMORY_TYPE_HOST | if self.has_cuda { cuda } else { 0 }
    }

    /// What is at `address`. The driver is asked unless the client says that it is the host's.
    pub(super) fn kind_of(&self, address: *const u8, stated: Option<u32>) -> Result<MemoryKind> {
        match stated.unwrap_or(UCS_MEMORY_TYPE_UNKNOWN) {
            UCS_MEMORY_TYPE_HOST => Ok(MemoryKind::Host),
            UCS_MEMORY_TYPE_UNKNOWN => self.core.memory_kind(address),
            UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_CUDA_MANAGED => self.cuda()?.kind_of(address),
            other => Err(error!(Unsupported, "memory of type {other} is not supported")),
        }
    }

    pub(super) fn cuda(&self) -> Result<&CudaDomain> {
        let unusable = |why| error!(Unsupported, "CUDA memory cannot be used: {why}");
        self.core.cuda().map(|cuda| &**cuda).map_err(unusable)
    }

    #[cold]
    #[inline(never)]
    pub(super) extern "C" fn is_host(&self, buffer: Bytes) -> bool {
        self.core.memory_kind(buffer.range(0).base) == Ok(MemoryKind::Host)
    }

    /// The buffer of an operation, if it is one range of the host's memory.
    #[inline(always)]
    pub(super) fn plain(&self, param: Param, (buffer, count): (Bytes, usize)) -> Option<IoVec> {
        if !self.has_cuda && param.is_plain_without(0) {
            return isize::try_from(count).is_ok().then_some(buffer.range(count));
        }
        let len = match param.datatype().get() {
            Some(datatype) => count.checked_mul(element_size(datatype)?)?,
            None => count,
        };
        let is_host = match (param.memh().get().flatten(), param.memory_type().get()) {
            (Some(memh), _) => memh.is_host,
            (_, None | Some(UCS_MEMORY_TYPE_UNKNOWN)) => !self.has_cuda || self.is_host(buffer),
            (_, Some(stated)) => stated == UCS_MEMORY_TYPE_HOST,
        };
        (is_host && isize::try_from(len).is_ok()).then_some(buffer.range(len))
    }

    #[inline(always)]
    pub(super) fn buffer(
        &self,
        param: Param,
        buffer: (Bytes, usize),
        direction: Direction,
    ) -> Result<Buffer<'static>> {
        match self.plain(param, buffer) {
            Some(memory) if memory.len < MIN_REGISTERED => Ok(Buffer::contiguous(memory)),
            _ => self.any_buffer(param, buffer, direction),
        }
    }

    #[inline(never)]
    fn any_buffer(
        &self,
        param: Param,
        (buffer, count): (Bytes, usize),
        direction: Direction,
    ) -> Result<Buffer<'static>> {
        let data = describe(param.datatype_or_bytes(), (buffer, count), direction)?;
        let stated = param.memory_type().get();
        if let Some(range) = data.range() {
            return self.place(range, param.memh().get().flatten(), stated);
        }
        if data.shape() == Shape::Scattered {
            // SAFETY: `describe` has found it to be such a list.
            let list = unsafe { buffer.slice::<IoVec>(count) };
            // As in UCX, all its segments are of one kind.
            let first = list.iter().find(|segment| segment.len > 0);
            if let Some(MemoryKind::Cuda(_)) =
                first.map(|s| self.kind_of(s.base, stated)).transpose()?
            {
                return Err(error!(Unsupported, "the segments of an iov cannot be device memory"));
            }
        }
        Ok(Buffer { data, mapping: None })
    }

    /// A range that an operation has been given, wherever that is.
    pub(super) fn place<'a>(
        &self,
        range: IoVec,
        memh: Option<&'a Memh>,
        stated: Option<u32>,
    ) -> Result<Buffer<'a>> {
        let (device, mapping) = match memh {
            _ if range.len == 0 => return Ok(Buffer::EMPTY),
            None => (self.core.device(self.kind_of(range.base, stated)?)?, None),
            Some(memh) if memh.contains(range) => {
                (memh.mapping.0.device.clone(), Some(&memh.mapping.0))
            }
            Some(_) => return Err(error!(InvalidParam, "the buffer is not within its memh")),
        };
        let data = match device {
            // SAFETY: it is on that device, and the operation's until that completes.
            Some(device) => Datatype::staged(unsafe { Staged::new(device, range) }, range.len),
            None if mapping.is_some_and(|mapping| mapping.imported) => Datatype::imported(range),
            None => Buffer::contiguous(range).data,
        };
        // A mapping of another context means nothing to this one's domains.
        Ok(Buffer { data, mapping: mapping.filter(|mapping| mapping.is_of(&self.core)) })
    }
}
