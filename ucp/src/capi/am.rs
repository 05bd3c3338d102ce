//! Active messages. The pointer that a handler is given as `data` also names its message.

use std::ffi::c_uint;
use std::ptr;

use rustc_hash::FxHashMap;
use ucs::slab::Key;
use ucs::{Result, Status, error, log};
use uct::IoVec;

use super::abi::*;
use super::args::{Bytes, StatusPtr, required, status_of};
use super::buffer::Direction;
use super::endpoint::Endpoint;
use super::request::Length;
use super::worker::{Entered, Worker};
use crate::am::Incoming;
use crate::am::glance::{ALIGNMENT, Glance, MAX_LEN};
use crate::engine::Urge;
use crate::wire::{AmBrief, AmWord, Header};

#[derive(Clone, Copy)]
enum Handler {
    Current(AmCallback, Opaque),
    Old(OldAmCallback, Opaque),
}

/// A message that the client has neither received nor released.
struct Held {
    data: *mut u8,
    message: Incoming,
    /// What `data` points into, if that is not the message's own payload.
    backing: Vec<u8>,
}

/// A worker's handlers, and the messages that they have been shown.
pub(super) struct Inbound {
    handlers: Vec<Option<Handler>>,
    /// The one whose handler is running.
    current: Option<Held>,
    /// Their arrivals, in which each has its backing in place of its header.
    kept: FxHashMap<*mut u8, Key>,
    alignment: usize,
}

impl Inbound {
    pub(super) fn new(alignment: usize) -> Result<Self> {
        if !alignment.max(1).is_power_of_two() || alignment > 1 << 30 {
            return Err(error!(
                InvalidParam,
                "am_alignment {alignment} is not a power of two up to 1G"
            ));
        }
        let (handlers, kept) = Default::default();
        Ok(Self { handlers, current: None, kept, alignment: alignment.max(1) })
    }
}

impl Entered<'_> {
    fn keep(&mut self, Held { data, mut message, backing }: Held) {
        message.header = backing;
        let arrival = self.engine.am_shelve(message);
        self.inbound.kept.insert(data, arrival);
    }

    fn take_held(&mut self, data: *mut u8) -> Result<Held> {
        let held = self.inbound.current.take_if(|held| held.data == data).or_else(|| {
            let arrival = self.inbound.kept.remove(&data)?;
            let mut message = self.engine.am_unshelve(arrival)?;
            Some(Held { data, backing: std::mem::take(&mut message.header), message })
        });
        held.ok_or_else(|| error!(InvalidParam, "{data:p} is not the data of a message in hand"))
    }

    /// Gives a message an aligned address of its own, where its payload is if that has come.
    #[inline(always)]
    fn hold(&mut self, mut message: Incoming) -> Held {
        let alignment = self.inbound.alignment;
        let payload = message.payload.as_deref_mut().unwrap_or_default();
        let data = payload.as_mut_ptr();
        if !payload.is_empty() && data.addr() & (alignment - 1) == 0 {
            return Held { data, message, backing: Vec::new() };
        }
        let mut backing = self.engine.state.work.spares.take(payload.len() + alignment);
        let gap = backing.as_ptr().addr().wrapping_neg() & (alignment - 1);
        backing.resize(gap, 0);
        backing.extend_from_slice(payload);
        Held { data: backing.as_mut_ptr().wrapping_add(gap), message, backing }
    }

    #[inline(always)]
    fn release(&mut self, held: Held) {
        self.engine.state.work.spares.give(held.backing);
        self.engine.am_release(held.message);
        self.settle();
    }

    #[inline(never)]
    fn reply_endpoint(&mut self, link: Key, pair: u64) -> &'static Endpoint {
        let key = self.engine.state.reply_endpoint(link, pair);
        let Some(known) = self.endpoint(key) else { return self.adopt(key, None) };
        self.engine.release_endpoint(key);
        known
    }

    /// Calls the handler of a message, with these attributes, and returns what that does.
    #[inline(always)]
    fn show(
        &mut self,
        (word, link, pair): (AmWord, Key, u64),
        recv_attr: u64,
        header: *const u8,
        payload: IoVec,
    ) -> i8 {
        let mut param = ucp_am_recv_param_t { recv_attr, reply_ep: ptr::null() };
        if word.reply {
            param.recv_attr |= UCP_AM_RECV_ATTR_FIELD_REPLY_EP;
            param.reply_ep = self.reply_endpoint(link, pair);
        }
        let header = if word.header_len == 0 { ptr::null() } else { header };
        self.call_handler(word.id, (header, word.header_len.into()), payload, param)
    }

    #[inline(always)]
    fn call_handler(
        &mut self,
        id: u16,
        (header, header_len): (*const u8, usize),
        payload: IoVec,
        param: ucp_am_recv_param_t,
    ) -> i8 {
        match self.inbound.handlers[usize::from(id)] {
            Some(Handler::Current(handler, arg)) => {
                handler(arg, header, header_len, payload.base, payload.len, &param)
            }
            Some(Handler::Old(handler, arg))
                if param.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV == 0 =>
            {
                let may_keep = param.recv_attr & UCP_AM_RECV_ATTR_FLAG_DATA != 0;
                let flags = if may_keep { UCP_CB_PARAM_FLAG_DATA } else { 0 };
                handler(arg, payload.base, payload.len, param.reply_ep, flags)
            }
            _ => drop_rendezvous(id),
        }
    }

    /// Shows a payload that cannot be kept, of a message with no header that wants no reply.
    #[inline(always)]
    pub(super) fn show_bare(&mut self, id: u16, payload: IoVec) {
        let param = ucp_am_recv_param_t { recv_attr: 0, reply_ep: ptr::null() };
        check_unkept(id, self.call_handler(id, (ptr::null(), 0), payload, param));
    }

    #[inline(always)]
    pub(super) fn on_glance(&mut self, glance: Glance, [header, payload]: [IoVec; 2]) {
        let word = AmWord::from_bits(glance.word);
        if word.header_len == 0 && !word.reply {
            return self.show_bare(word.id, payload);
        }
        std::hint::cold_path();
        check_unkept(word.id, self.show((word, glance.link, glance.pair), 0, header.base, payload));
    }

    #[inline(never)]
    pub(super) fn on_message(&mut self, arrival: Key) {
        let Some(mut message) = self.engine.am_take(arrival) else { return };
        let (origin, len) = ((message.word, message.link, message.pair), message.len);
        let attribute = if message.payload.is_some() {
            UCP_AM_RECV_ATTR_FLAG_DATA
        } else {
            UCP_AM_RECV_ATTR_FLAG_RNDV
        };
        // It lasts for the whole call, even if the handler receives the message.
        let header = std::mem::take(&mut message.header);
        let held = self.hold(message);
        let data = self.inbound.current.insert(held).data;
        let status = self.show(origin, attribute, header.as_ptr(), IoVec { base: data, len });
        self.engine.state.work.spares.give(header);
        match self.inbound.current.take() {
            Some(held) if status == UCS_INPROGRESS => self.keep(held),
            Some(held) => self.release(held),
            None => {}
        }
    }

    fn set_handler(&mut self, id: u16, handler: Option<Handler>, flags: u32) {
        let takes_glances = handler.is_some()
            && flags & UCP_AM_FLAG_PERSISTENT_DATA == 0
            && self.inbound.alignment <= ALIGNMENT;
        self.engine.state.handlers.glances.allow(id, takes_glances, MAX_LEN);
        let (handlers, index) = (&mut self.inbound.handlers, usize::from(id));
        handlers.resize(handlers.len().max(index + 1), None);
        handlers[index] = handler;
        self.engine.set_am_handled(id, handler.is_some());
        self.rouse();
    }
}

#[inline(always)]
fn check_unkept(id: u16, status: i8) {
    #[cold]
    fn complain(id: u16) {
        log!(Error, "the handler of id {id} kept data that was not flagged for that");
    }

    if status == UCS_INPROGRESS {
        complain(id);
    }
}

#[cold]
fn drop_rendezvous(id: u16) -> i8 {
    log!(Error, "the handler of id {id} takes no rendezvous, so a message was dropped");
    UCS_OK
}

#[cold]
fn bad_id(id: c_uint) -> ucs::Error {
    error!(InvalidParam, "the id of an active message is at most 65535, and not {id}")
}

/// Every payload is whole, whichever flags are given.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &Worker,
    params: Masked<ucp_am_handler_param_t>,
) -> i8 {
    status_of("ucp_worker_set_am_recv_handler", || {
        let id = required(params.id().get(), "UCP_AM_HANDLER_PARAM_FIELD_ID")?;
        let callback = required(params.cb().get(), "UCP_AM_HANDLER_PARAM_FIELD_CB")?;
        let arg = params.arg().get().unwrap_or_default();
        let handler = callback.map(|callback| Handler::Current(callback, arg));
        worker.enter().set_handler(
            id.try_into().map_err(|_| bad_id(id))?,
            handler,
            params.flags().get().unwrap_or(0),
        );
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &Worker,
    id: u16,
    callback: Option<OldAmCallback>,
    arg: Opaque,
    flags: u32,
) -> i8 {
    worker.enter().set_handler(id, callback.map(|callback| Handler::Old(callback, arg)), flags);
    UCS_OK
}

/// The header is always copied.
#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: c_uint,
    header: Bytes,
    header_len: usize,
    buffer: Bytes,
    count: usize,
    param: Param,
) -> StatusPtr {
    if !endpoint.is_shared
        && let Some(done) = send_bare(endpoint, (id, header_len), (param, buffer, count))
    {
        return done;
    }
    std::hint::cold_path();
    send_any(endpoint, id, header, header_len, buffer, count, param)
}

#[inline(always)]
fn send_bare(
    endpoint: &Endpoint,
    (id, header_len): (c_uint, usize),
    (param, buffer, count): (Param, Bytes, usize),
) -> Option<StatusPtr> {
    if header_len > 0 || param.is_null() {
        return None;
    }
    let mut word = AmWord { id: id.try_into().ok()?, header_len: 0, reply: false };
    if let Some(flags) = param.flags().get() {
        std::hint::cold_path();
        if flags & UCP_AM_SEND_FLAG_RNDV != 0 {
            return None;
        }
        word.reply = flags & UCP_AM_SEND_FLAG_REPLY != 0;
    }
    let AmBrief { word } = AmBrief::new(word.to_bits(), endpoint.pair)?;
    endpoint.send_express((AmBrief::ID, word), (param, buffer, count))
}

#[inline(never)]
extern "C" fn send_any(
    endpoint: &Endpoint,
    id: c_uint,
    header: Bytes,
    header_len: usize,
    buffer: Bytes,
    count: usize,
    param: Param,
) -> StatusPtr {
    #[cold]
    fn bad_header(limit: usize) -> StatusPtr {
        StatusPtr::refuse(error!(InvalidParam, "a header has at most {limit} bytes"))
    }

    let worker = endpoint.worker.enter();
    if endpoint.is_shared
        && let Some(done) = send_bare(endpoint, (id, header_len), (param, buffer, count))
    {
        return done;
    }
    let Ok(id) = u16::try_from(id) else { return StatusPtr::refuse(bad_id(id)) };
    if header_len > endpoint.worker.max_am_header {
        return bad_header(endpoint.worker.max_am_header);
    }
    // SAFETY: that is the length of the client's header.
    let (header, flags) = (unsafe { header.slice(header_len) }, param.flags().get().unwrap_or(0));
    let reply = flags & UCP_AM_SEND_FLAG_REPLY != 0;
    endpoint.send(
        worker,
        (param, 0, (buffer, count)),
        #[inline(always)]
        |engine, link, bytes| match flags & UCP_AM_SEND_FLAG_RNDV {
            0 => engine.am_send_inline((link, endpoint.pair), (id, reply), header, bytes),
            _ => None,
        },
        move |engine, key, send| {
            let urge = match flags & (UCP_AM_SEND_FLAG_EAGER | UCP_AM_SEND_FLAG_RNDV) {
                0 => Urge::None,
                UCP_AM_SEND_FLAG_RNDV => Urge::Rendezvous,
                _ => Urge::Eager,
            };
            engine.am_send(key, (id, reply, urge), header, send);
        },
    )
}

/// A rendezvous never completes before this returns, since MPICH could not cope with that.
#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: &Worker,
    data: *mut u8,
    buffer: Bytes,
    count: usize,
    param: Param,
) -> StatusPtr {
    let mut entered = worker.enter();
    let held = match entered.take_held(data) {
        Ok(held) => held,
        Err(error) => return StatusPtr::refuse(error),
    };
    let is_here = held.message.payload.is_some();
    if !is_here && param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
        entered.keep(held);
        return Status::NoResource.into();
    }
    let buffer = match worker.context.buffer(param, (buffer, count), Direction::In) {
        Ok(buffer) => buffer,
        Err(error) => {
            entered.release(held);
            return StatusPtr::refuse(error);
        }
    };
    let Held { message, backing, .. } = held;
    entered.engine.state.work.spares.give(backing);
    let submit = |engine: &mut crate::engine::Engine, receive| engine.am_receive(message, receive);
    if is_here {
        entered.start_with::<Length>((param, 0, buffer), submit, drop)
    } else {
        entered.start_deferred::<Length>((param, buffer), submit)
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &Worker, data: *mut u8) {
    let mut worker = worker.enter();
    if !worker.0.context.core.is_inherited() {
        status_of("ucp_am_data_release", || {
            worker.take_held(data).map(|held| worker.release(held))
        });
    }
}
