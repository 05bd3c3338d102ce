//! Protection domains and memory regions.

use std::ffi::{c_int, c_void};

use super::device::Context;
use super::pin::{self, Pin};
use super::{DeviceMemory, Link, Object, Outcome, abi, array, object, require, status};
use crate::protocol::{Kind, Pages, Request, access};

pub type Pd = Object<abi::PdHead>;
pub type Mr = Object<abi::MrHead, Held>;

/// What a region keeps in place: its pages, and the mapping of a descriptor.
pub struct Held(#[expect(dead_code)] Pin, #[expect(dead_code)] Option<DeviceMemory>);

pub(super) fn address_of<T>(object: &T) -> *const c_void {
    std::ptr::from_ref(object).cast()
}

pub(super) fn pin(link: &Link, address: u64, length: u64, rights: u32) -> Outcome<(Pages, Pin)> {
    let on_demand = rights & access::ON_DEMAND != 0;
    let writable = rights & access::LOCAL_WRITE != 0;
    let pin =
        if on_demand { Pin::default() } else { link.pinner.pin(address, length, writable)? };
    Ok((Pages { address, length, access: rights, pinned: !on_demand && !pin.partial }, pin))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_alloc_pd(context: &Context) -> Option<Box<Pd>> {
    object(|| {
        let id = context.link.call("ALLOC_PD", Request::AllocPd)?.id;
        let public = abi::PdHead { context: address_of(context), handle: id };
        Ok(Object::new(&context.link, Kind::Pd, id, public, ()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dealloc_pd(pd: Box<Pd>) -> c_int {
    pd.release()
}

fn register(
    pd: &Pd,
    (address, length): (u64, u64),
    iova: u64,
    rights: u32,
    mapping: Option<DeviceMemory>,
) -> Outcome<Box<Mr>> {
    pd.link.scope.attempt("REG_MR")?;
    let (pages, pin) = pin(&pd.link, address, length, rights)?;
    let reply = pd.link.ask(&Request::RegisterRegion { pd: pd.id, iova, pages })?;
    let public = abi::MrHead {
        context: pd.context,
        pd: address_of(pd),
        addr: address,
        length,
        handle: reply.id,
        lkey: reply.value as u32,
        rkey: reply.value as u32,
    };
    Ok(Object::new(&pd.link, Kind::Mr, reply.id, public, Held(pin, mapping)))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova2(
    pd: &Pd,
    address: u64,
    length: u64,
    iova: u64,
    rights: u32,
) -> Option<Box<Mr>> {
    object(|| register(pd, (address, length), iova, rights, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr_iova(
    pd: &Pd,
    address: u64,
    length: u64,
    iova: u64,
    rights: u32,
) -> Option<Box<Mr>> {
    ibv_reg_mr_iova2(pd, address, length, iova, rights)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_mr(pd: &Pd, address: u64, length: u64, rights: u32) -> Option<Box<Mr>> {
    ibv_reg_mr_iova2(pd, address, length, address, rights)
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_reg_dmabuf_mr(
    pd: &Pd,
    offset: u64,
    length: u64,
    iova: u64,
    fd: c_int,
    rights: u32,
) -> Option<Box<Mr>> {
    object(|| {
        require(pd.link.scope.settings.dmabuf, libc::EOPNOTSUPP)?;
        let lead = offset % rustix::param::page_size() as u64;
        let span = length.checked_add(lead).ok_or(libc::EINVAL)?;
        let mapping = DeviceMemory::map(span as usize, libc::MAP_SHARED, fd, offset - lead)?;
        let mut region =
            register(pd, (mapping.address + lead, length), iova, rights, Some(mapping))?;
        region.public.addr = offset;
        Ok(region)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ibv_dereg_mr(mr: Box<Mr>) -> c_int {
    mr.release()
}

pub(super) unsafe extern "C" fn advise_mr(
    pd: &Pd,
    advice: u32,
    _flags: u32,
    list: *const abi::Sge,
    count: u32,
) -> c_int {
    const PREFETCH_WRITE: u32 = 1;
    status(|| {
        require(pd.link.scope.settings.odp, libc::EOPNOTSUPP)?;
        pd.link.scope.attempt("ADVISE_MR")?;
        // SAFETY: the caller vouches for the list.
        let mut ranges = unsafe { array(list, count as usize) }.iter();
        ranges.try_for_each(|it| pin::touch(it.addr, it.length.into(), advice == PREFETCH_WRITE))
    })
}
