//! Generic datatypes: the client's own functions, as the engine calls them.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use ucs::{Result, Status};

use super::abi::*;
use super::args::{Bytes, Out, required, status_of};
use super::buffer::{Direction, describe};
use crate::data::{Datatype, Generic, GenericOps};

/// It is in an `Arc`, which each transfer shares, so that destroying it harms none.
#[repr(C)]
struct Table {
    engines: GenericOps,
    clients: ucp_generic_dt_ops_t,
    context: Opaque,
}

fn table_of(datatype: u64) -> *const Table {
    ptr::with_exposed_provenance((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
}

/// # Safety
/// `generic` came from [`start`], and has not been finished.
unsafe fn clients(generic: Generic) -> (ucp_generic_dt_ops_t, Opaque) {
    // SAFETY: its functions head a `Table`, which it keeps alive.
    (unsafe { generic.ops().cast::<Table>().as_ref() }.clients, generic.state().cast())
}

const ENGINE_OPS: GenericOps = GenericOps {
    pack: |generic, offset, out| {
        // SAFETY: only a `Table` has these functions.
        let (ops, state) = unsafe { clients(generic) };
        Ok(ops.pack.ok_or(Status::Unsupported)?(state, offset, out.as_mut_ptr(), out.len()))
    },
    unpack: |generic, offset, bytes| {
        // SAFETY: as for `pack`.
        let (ops, state) = unsafe { clients(generic) };
        match ops.unpack.ok_or(Status::Unsupported)?(state, offset, bytes.as_ptr(), bytes.len()) {
            UCS_OK => Ok(()),
            code => Err(Status::from_code(code).unwrap_or(Status::Io)),
        }
    },
    finish: |generic| {
        // SAFETY: as for `pack`.
        let (ops, state) = unsafe { clients(generic) };
        ops.finish.inspect(|finish| finish(state));
        // SAFETY: this is the share that `start` took.
        unsafe { Arc::decrement_strong_count(generic.ops().cast::<Table>().as_ptr()) };
    },
};

/// Begins to pack or unpack. The result has to be finished, as a request's buffer is.
pub(super) fn start(
    datatype: u64,
    (buffer, count): (Bytes, usize),
    direction: Direction,
) -> Result<Datatype> {
    let table = required(NonNull::new(table_of(datatype).cast_mut()), "the generic datatype")?;
    // SAFETY: the client has not destroyed it.
    let Table { clients, context, .. } = *unsafe { table.as_ref() };
    let begin = if direction == Direction::Out { clients.start_pack } else { clients.start_unpack };
    let (begin, size) = required(begin.zip(clients.packed_size), "a function of the datatype")?;
    let state = begin(context, buffer, count);
    // SAFETY: the table lives until `finish` gives up this share.
    let generic = unsafe {
        Arc::increment_strong_count(table.as_ptr());
        Generic::new(table.cast(), state.cast())
    };
    Ok(Datatype::generic(generic, size(state)))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_create_generic(
    ops: &ucp_generic_dt_ops_t,
    context: Opaque,
    datatype: Out<u64>,
) -> i8 {
    // The client's threads share its context as they see fit.
    #[allow(clippy::arc_with_non_send_sync)]
    let table = Arc::new(Table { engines: ENGINE_OPS, clients: *ops, context });
    datatype.write(Arc::into_raw(table).expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        // SAFETY: this is the client's share.
        unsafe { Arc::decrement_strong_count(table_of(datatype)) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_dt_query(datatype: u64, attributes: Masked<ucp_datatype_attr_t>) -> i8 {
    status_of("ucp_dt_query", || {
        if attributes.packed_size().is_named() {
            let buffer = match datatype & UCP_DATATYPE_CLASS_MASK {
                UCP_DATATYPE_CONTIG => Bytes::NONE,
                _ => required(attributes.buffer().get(), "UCP_DATATYPE_ATTR_FIELD_BUFFER")?,
            };
            let count = attributes.count().get().unwrap_or(1);
            let mut data = describe(datatype, (buffer, count), Direction::Out)?;
            attributes.packed_size().set(data.len());
            data.finish()?;
        }
        Ok(())
    })
}
