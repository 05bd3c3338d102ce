//! Mappings, and the keys to them.

use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucs::config::{Size, Value};
use ucs::{Result, Status, error};

use super::abi::*;
use super::args::{Out, Packed, Stream, Text, required, status_of};
use super::context::Context;
use super::endpoint::Endpoint;
use crate::memory::{EXPORT_FORMAT, Unpacked, key};
use crate::{Access, MapOptions, Mapping, MemoryKind, RemoteKey};

/// A `ucp_mem_h`.
pub(super) struct Memh {
    /// This processor can reach its bytes.
    pub(super) is_host: bool,
    pub(super) mapping: Mapping,
}

/// A `ucp_rkey_h`: the client's share of an `Arc`.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub(super) struct Rkey(NonNull<Unpacked>);

impl Rkey {
    #[inline(always)]
    pub(super) fn key(self) -> ManuallyDrop<RemoteKey> {
        // SAFETY: the client has not destroyed it.
        ManuallyDrop::new(RemoteKey(unsafe { Arc::from_raw(self.0.as_ptr()) }))
    }
}

fn options_for(context: &Context, flags: u32, protection: Option<u32>) -> MapOptions {
    type Hint = fn(MapOptions) -> MapOptions;
    let allows = |right| protection.is_none_or(|protection| protection & right != 0);
    let mut access = Access::empty();
    access.set(Access::READ, allows(UCP_MEM_MAP_PROT_REMOTE_READ));
    access.set(Access::WRITE | Access::ATOMIC, allows(UCP_MEM_MAP_PROT_REMOTE_WRITE));
    let is_written = allows(UCP_MEM_MAP_PROT_LOCAL_WRITE | UCP_MEM_MAP_PROT_REMOTE_WRITE);
    let hints: [(bool, Hint); 4] = [
        (!is_written && flags & UCP_MEM_MAP_ALLOCATE == 0, MapOptions::read_only),
        (flags & UCP_MEM_MAP_SYMMETRIC_RKEY != 0, MapOptions::symmetric),
        (
            flags & (UCP_MEM_MAP_NONBLOCK | UCP_MEM_MAP_LOCK) == UCP_MEM_MAP_NONBLOCK,
            MapOptions::on_demand,
        ),
        (context.features & UCP_FEATURE_EXPORTED_MEMH != 0, MapOptions::exportable),
    ];
    let wanted = hints.into_iter().filter(|(is_wanted, _)| *is_wanted);
    wanted.fold(MapOptions::new(access), |options, (_, hint)| hint(options))
}

fn map(context: &Context, params: Masked<ucp_mem_map_params_t>) -> Result<Memh> {
    if let Some(exported) = params.exported_memh_buffer().get() {
        let mapping = context.core.import(exported.open(&EXPORT_FORMAT)?)?;
        return Ok(Memh { is_host: false, mapping });
    }
    let len = required(params.length().get(), "UCP_MEM_MAP_PARAM_FIELD_LENGTH")?;
    let (base, flags) =
        (params.address().get().unwrap_or_default(), params.flags().get().unwrap_or(0));
    let (allocates, is_fixed) = (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
    if is_fixed && (!allocates || base.is_null()) {
        return Err(error!(
            InvalidParam,
            "UCP_MEM_MAP_FIXED needs an address and UCP_MEM_MAP_ALLOCATE"
        ));
    }
    if !allocates && len > 0 && (base.is_null() || base.addr().checked_add(len).is_none()) {
        return Err(error!(InvalidParam, "there are no {len} bytes at {base:p}"));
    }
    let kind = match params.memory_type().get() {
        _ if len == 0 => MemoryKind::Host,
        Some(UCS_MEMORY_TYPE_CUDA) if allocates => {
            MemoryKind::Cuda(context.cuda()?.current_device().unwrap_or(0))
        }
        Some(UCS_MEMORY_TYPE_CUDA_MANAGED) if allocates => {
            MemoryKind::CudaManaged(context.cuda()?.current_device().unwrap_or(0))
        }
        None | Some(UCS_MEMORY_TYPE_UNKNOWN) if allocates => MemoryKind::Host,
        stated => context.kind_of(base, stated)?,
    };
    let options = options_for(context, flags, params.prot().get()).kind(kind);
    // SAFETY: the client gives up what is at a fixed address, and keeps its own memory mapped
    // for as long as it has the handle.
    let mapping = unsafe {
        if allocates {
            context.core.map_at(is_fixed.then_some(base), len, options)?
        } else {
            context.core.map_borrowed(base, len, options)?
        }
    };
    Ok(Memh { is_host: kind == MemoryKind::Host, mapping })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_map(
    context: &Context,
    params: Masked<ucp_mem_map_params_t>,
    memh: Out<Box<Memh>>,
) -> i8 {
    status_of("ucp_mem_map", || {
        memh.write(Box::new(map(context, params)?));
        // Relaxed: it only chooses how long `ucp_worker_wait` sleeps.
        context.mappings.fetch_add(1, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(context: &Context, memh: Option<Box<Memh>>) -> i8 {
    status_of("ucp_mem_unmap", || {
        drop(required(memh, "the memh")?);
        // Relaxed: as in `ucp_mem_map`.
        context.mappings.fetch_sub(1, Ordering::Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(memh: &Memh, attributes: Masked<ucp_mem_attr_t>) -> i8 {
    let len = memh.mapping.size();
    attributes.address().set(if len == 0 { std::ptr::null_mut() } else { memh.mapping.as_ptr() });
    attributes.length().set(len);
    attributes.mem_type().set(match memh.mapping.kind() {
        MemoryKind::Cuda(_) => UCS_MEMORY_TYPE_CUDA,
        MemoryKind::CudaManaged(_) => UCS_MEMORY_TYPE_CUDA_MANAGED,
        _ => UCS_MEMORY_TYPE_HOST,
    });
    UCS_OK
}

/// Advice has no effect on what a program sees, and none is followed.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise(
    _context: Opaque,
    memh: &Memh,
    params: Masked<ucp_mem_advise_params_t>,
) -> i8 {
    status_of("ucp_mem_advise", || {
        let range = params.address().get().zip(params.length().get());
        let (base, len) = required(range.filter(|_| params.advice().is_named()), "a field")?;
        if !memh.contains(uct::IoVec { base, len }) {
            return Err(error!(InvalidParam, "{len} bytes at {base:p} are not within the memh"));
        }
        Ok(())
    })
}

impl Memh {
    pub(super) fn contains(&self, range: uct::IoVec) -> bool {
        let offset = range.base.addr().checked_sub(self.mapping.as_ptr().addr());
        offset.is_some() && offset <= self.mapping.size().checked_sub(range.len)
    }
}

/// `specification` is a size, which a comma and a memory type may follow.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_print_info(specification: Text, context: &Context, stream: Stream) {
    let text = specification.get().unwrap_or_default();
    let mapping = match text.split_once(',').unwrap_or((&text, "host")) {
        (size, "host") => Size::parse(size).ok_or_else(|| error!(InvalidParam, "it is not a size")),
        _ => Err(error!(Unsupported, "only host memory is described")),
    };
    let report = match mapping.and_then(|Size(len)| context.core.map(len, MapOptions::default())) {
        Ok(mapping) => format!("{mapping:?}\nkey: {} bytes", mapping.pack_key().len()),
        Err(error) => format!("cannot allocate {text}: {error}"),
    };
    stream.print_comment(&format!("UCP memory allocation\n\n{report}"));
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_memh_pack(
    memh: &Memh,
    params: Masked<ucp_memh_pack_params_t>,
    buffer: Out<Packed>,
    size: Out<usize>,
) -> i8 {
    status_of("ucp_memh_pack", || {
        let exports =
            params.flags().get().is_some_and(|flags| flags & UCP_MEMH_PACK_FLAG_EXPORT != 0);
        let packed = if exports { memh.mapping.export()? } else { memh.mapping.pack_key() };
        buffer.write(Packed::copy_of(&packed, 0)?);
        size.write(packed.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_memh_buffer_release(buffer: Packed, _params: Opaque) {
    buffer.release();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &Endpoint,
    buffer: Packed,
    rkey: Out<*const Unpacked>,
) -> i8 {
    status_of("ucp_ep_rkey_unpack", || {
        let key = RemoteKey::unpack(&endpoint.worker.context.core, buffer.open(&key::FORMAT)?)?;
        rkey.write(Arc::into_raw(key.0));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(rkey: Option<Rkey>) {
    drop(rkey.map(|rkey| ManuallyDrop::into_inner(rkey.key())));
}

/// Clients ask in order to find out whether they may, so a refusal is not logged.
#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(rkey: Rkey, address: u64, pointer: Out<*mut u8>) -> i8 {
    rkey.key().pointer(address).map_or(Status::InvalidAddress.code(), |found| {
        pointer.write(found);
        UCS_OK
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_compare(
    _worker: Opaque,
    first: Rkey,
    second: Rkey,
    params: Masked<ucp_rkey_compare_params_t>,
    result: Option<Out<c_int>>,
) -> i8 {
    status_of("ucp_rkey_compare", || {
        if params.mask() != 0 {
            return Err(error!(InvalidParam, "its parameters have no fields"));
        }
        required(result, "the result")?.write(first.key().compare(&second.key()) as c_int);
        Ok(())
    })
}
