//! Endpoints: making, asking about, failing and closing them, and what every send goes through.

use std::cell::{Cell, OnceCell};
use std::net::SocketAddr;
use std::ptr::{self, NonNull};
use std::rc::Rc;

use ucs::slab::Key;
use ucs::{Result, Status, error};
use uct::{IoVec, Outbox, Posted, Started, Ticket};

use super::abi::*;
use super::args::{
    Bytes, Out, StatusPtr, Stream, Text, name_from, required, status_of, to_storage,
};
use super::buffer::{Buffer, Direction};
use super::worker::{Entered, Worker};
use crate::Address;
use crate::address::FORMAT;
use crate::data::Datatype;
use crate::engine::{Active, Engine, Sequel, Step, other_half};
use crate::message::Express;

/// A `ucp_ep_h`. Its cells belong to the thread that has entered its worker.
pub(super) struct Endpoint {
    pub(super) worker: &'static Worker,
    /// Its main link, once an operation has found that it has one.
    pub(super) link: Cell<Option<Key>>,
    /// Its worker's, to spare a load. A child of `fork` finds the express closed instead.
    pub(super) is_shared: bool,
    /// Unless a buffer could be a device's.
    express: OnceCell<Rc<Express>>,
    /// What the peer calls its pair.
    pub(super) pair: u64,
    pub(super) key: Key,
    pub(super) user_data: Cell<Opaque>,
    on_error: Cell<Option<ucp_err_handler_t>>,
    /// For a client or a server, its own address and its peer's.
    sockets: Option<(SocketAddr, SocketAddr)>,
    name: Name,
}

impl Entered<'_> {
    /// Takes over a handle that the engine has counted.
    pub(super) fn adopt(&mut self, key: Key, name: Option<Text>) -> &'static Endpoint {
        let pair = self.engine.state.endpoints.get(key).map_or(0, |state| other_half(state.pair));
        let endpoint = NonNull::from(Box::leak(Box::new(Endpoint {
            // SAFETY: the worker frees its endpoints before itself.
            worker: unsafe { &*ptr::from_ref(self.0) },
            link: Cell::new(self.engine.link_of_endpoint(key)),
            is_shared: self.0.is_shared.get(),
            express: OnceCell::new(),
            pair,
            key,
            user_data: Cell::default(),
            on_error: Cell::new(None),
            sockets: self.engine.socket_addresses(key),
            name: name_from(name, "ucp_ep", key.to_bits()),
        })));
        self.endpoints.insert(key, endpoint);
        // SAFETY: it lasts until the client closes it.
        unsafe { endpoint.as_ref() }
    }

    /// The client's handle to an endpoint, unless it has closed that.
    #[inline]
    pub(super) fn endpoint(&self, key: Key) -> Option<&'static Endpoint> {
        // SAFETY: it is taken off the list before it is freed.
        self.endpoints.get(&key).map(|endpoint| unsafe { endpoint.as_ref() })
    }

    pub(super) fn on_failure(&mut self, key: Key) {
        let error = self.engine.state.endpoints.get(key).and_then(|state| state.error());
        if let Some((endpoint, status)) = self.endpoint(key).zip(error.map(ucs::Error::status))
            && let Some(ucp_err_handler_t { cb: Some(handler), arg }) = endpoint.on_error.take()
        {
            handler(arg, endpoint, status.code());
        }
    }
}

impl Endpoint {
    /// Sends one of the shortest messages, whose header is one word, if it can. This thread has
    /// entered the worker, or need not.
    #[inline(always)]
    pub(super) fn send_express(
        &self,
        (id, word): (u8, u64),
        (param, buffer, count): (Param, Bytes, usize),
    ) -> Option<StatusPtr> {
        if count <= Outbox::MAX_PAYLOAD
            && let Some(express) = self.express.get()
            && param.is_plain_without(UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        {
            // SAFETY: that is the length of the client's buffer. No other thread is in the worker.
            match unsafe { express.post(id, word, buffer.slice(count)) } {
                Posted::Yes => return Some(StatusPtr::DONE),
                Posted::Unannounced => return Some(self.announce()),
                Posted::No => {}
            }
        }
        std::hint::cold_path();
        None
    }

    #[cold]
    #[inline(never)]
    extern "C" fn announce(&self) -> StatusPtr {
        self.worker.enter().engine.announce_express(self.link.get());
        StatusPtr::DONE
    }

    /// Notes its main link, if it has one.
    #[inline]
    fn find_link(&self, engine: &Engine) {
        self.link.set(engine.link_of_endpoint(self.key));
        if self.express.get().is_none()
            && !self.worker.context.has_cuda
            && let Some(express) = engine.express_of(self.link.get())
        {
            let _ = self.express.set(express);
        }
    }

    /// Sends by `inline` if that takes the buffer, and otherwise as a request.
    #[inline(always)]
    pub(super) fn send(
        &self,
        mut worker: Entered<'_>,
        (param, tag, buffer): (Param, u64, (Bytes, usize)),
        inline: impl FnOnce(&mut Engine, Key, &[u8]) -> Option<Started>,
        submit: impl FnOnce(&mut Engine, Key, Active),
    ) -> StatusPtr {
        // A message to the worker itself raises no event.
        worker.rouse();
        if let Some((link, memory)) = self.shortcut(param, buffer) {
            // SAFETY: that is the length of the client's buffer.
            match inline(&mut worker.engine, link, unsafe { buffer.0.slice(memory.len) }) {
                Some(Started::Done) => return StatusPtr::DONE,
                Some(Started::Pending(ticket)) => return self.await_ticket(param, link, ticket),
                None => {}
            }
        }
        self.submit((param, tag, buffer), Direction::Out, submit)
    }

    /// The link and the memory of an operation that may be done with no request.
    #[inline(always)]
    pub(super) fn shortcut(&self, param: Param, buffer: (Bytes, usize)) -> Option<(Key, IoVec)> {
        let link = self.link.get().filter(|_| !param.has(UCP_OP_ATTR_FLAG_NO_IMM_CMPL))?;
        Some((link, self.worker.context.plain(param, buffer)?))
    }

    /// The transport has copied a message, but has yet to send it.
    #[inline(never)]
    fn await_ticket(&self, param: Param, link: Key, ticket: Ticket) -> StatusPtr {
        let mut worker = self.worker.enter();
        if !param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            let wait = |engine: &mut Engine, send| engine.await_ticket(self.key, ticket, send);
            return worker.start((param, 0, Buffer::EMPTY), wait);
        }
        let send = worker.engine.state.work.spawn(Step::Receive, Datatype::EMPTY, Sequel::Nothing);
        worker.engine.await_ticket(self.key, ticket, send);
        worker.engine.push_out(link);
        worker.settle();
        StatusPtr::DONE
    }

    /// Starts a request on a buffer of any kind.
    #[inline(never)]
    pub(super) fn submit(
        &self,
        (param, tag, buffer): (Param, u64, (Bytes, usize)),
        direction: Direction,
        submit: impl FnOnce(&mut Engine, Key, Active),
    ) -> StatusPtr {
        self.start((param, tag), || self.worker.context.buffer(param, buffer, direction), submit)
    }

    #[inline(always)]
    pub(super) fn start(
        &self,
        (param, tag): (Param, u64),
        buffer: impl FnOnce() -> Result<Buffer<'static>>,
        submit: impl FnOnce(&mut Engine, Key, Active),
    ) -> StatusPtr {
        let mut worker = self.worker.enter();
        if param.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            self.find_link(&worker.engine);
            self.link.get().inspect(|&link| worker.engine.state.renew_credit(link));
            worker.settle();
            return Status::NoResource.into();
        }
        match buffer() {
            Ok(buffer) => worker.start((param, tag, buffer), |engine, request| {
                submit(engine, self.key, request);
                self.find_link(engine);
            }),
            Err(error) => StatusPtr::refuse(error),
        }
    }

    fn configure(&self, params: Masked<ucp_ep_params_t>) {
        if let Some(handler) = params.err_handler().get() {
            self.on_error.set(Some(handler));
            // As in UCX, the handler's argument serves if there is no other.
            self.user_data.set(handler.arg);
        }
        params.user_data().get().inspect(|&data| self.user_data.set(data));
    }
}

fn connect(worker: &mut Entered<'_>, params: Masked<ucp_ep_params_t>) -> Result<Key> {
    let flags = params.flags().get().unwrap_or(0);
    if flags & UCP_EP_PARAMS_FLAGS_CLIENT_SERVER != 0 {
        let listener =
            required(params.sockaddr().get(), "UCP_EP_PARAM_FIELD_SOCK_ADDR")?.parse()?;
        let from = params.local_sockaddr().get().map(ucs_sock_addr_t::parse).transpose()?;
        let id = worker.0.client_id.to_le_bytes();
        let data = if flags & UCP_EP_PARAMS_FLAGS_SEND_CLIENT_ID != 0 { &id[..] } else { &[] };
        return worker.engine.connect_from(from, listener, data);
    }
    if let Some(request) = params.conn_request().get() {
        // SAFETY: a listener's callback was given this box, and the client answers it once.
        let request = unsafe { Box::from_raw(required(request, "conn_request")?.as_ptr()) };
        return worker.engine.accept(request.0);
    }
    let address = required(params.address().get(), "the peer's address")?;
    worker.engine.connect(&Address::from_bytes(address.open(&FORMAT)?)?)
}

/// Every endpoint finds out when its peer fails, whichever error mode is asked for.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: Masked<ucp_ep_params_t>,
    endpoint: Out<&Endpoint>,
) -> i8 {
    status_of("ucp_ep_create", || {
        let mut worker = worker.enter();
        let key = connect(&mut worker, params);
        worker.settle();
        worker.rouse();
        endpoint.write(worker.adopt(key?, params.name().get())).configure(params);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_modify_nb(endpoint: &Endpoint, params: Masked<ucp_ep_params_t>) -> StatusPtr {
    if params.address().is_named() || params.sockaddr().is_named() || params.err_mode().is_named() {
        let error = error!(InvalidParam, "only an endpoint's handler and user data can change");
        return StatusPtr::refuse(error);
    }
    let _worker = endpoint.worker.enter();
    endpoint.configure(params);
    StatusPtr::DONE
}

#[unsafe(no_mangle)]
pub(super) extern "C" fn ucp_ep_close_nbx(endpoint: NonNull<Endpoint>, param: Param) -> StatusPtr {
    // SAFETY: it is the client's handle, which is freed below.
    let Endpoint { worker, key, .. } = *unsafe { endpoint.as_ref() };
    let (mut worker, is_forced) = (worker.enter(), param.has_flag(UCP_EP_CLOSE_FLAG_FORCE));
    worker.endpoints.remove(&key);
    let started = worker.start((param, 0, Buffer::EMPTY), |engine, close| {
        if is_forced {
            engine.abort(key);
            engine.state.work.finish(close);
        } else {
            engine.close(key, close);
        }
        engine.release_endpoint(key);
    });
    // A client that is told that it is closed may expect its requests to have ended.
    if started.request().is_none() {
        worker.run_callbacks();
    }
    // SAFETY: `adopt` made the box, and it is off the list.
    drop(unsafe { Box::from_raw(endpoint.as_ptr()) });
    started
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_query(endpoint: &Endpoint, attributes: Masked<ucp_ep_attr_t>) -> i8 {
    let worker = endpoint.worker.enter();
    attributes.name().set(endpoint.name);
    attributes.user_data().set(endpoint.user_data.get());
    if let Some(mut list) = attributes.transports().get() {
        let paths = worker.engine.paths_of(endpoint.key);
        list.num_entries = list.num_entries.min(paths.len() as u32);
        for (index, path) in paths.iter().take(list.num_entries as usize).enumerate() {
            let (transport, device) = &endpoint.worker.context.names[path.interface];
            let entry = ucp_transport_entry_t {
                transport_name: Text::of(transport),
                device_name: Text::of(device),
            };
            let whole_fields = size_of_val(&entry).min(list.entry_size & !(size_of::<Text>() - 1));
            // SAFETY: the caller has room for that many entries of that size.
            unsafe {
                let place = list.entries.byte_add(index * list.entry_size).cast::<u8>();
                place.copy_from((&raw const entry).cast(), whole_fields);
            }
        }
        attributes.transports().set(list);
    }
    match endpoint.sockets {
        Some((local, remote)) => {
            attributes.local_sockaddr().set(to_storage(local));
            attributes.remote_sockaddr().set(to_storage(remote));
        }
        None if attributes.local_sockaddr().is_named()
            || attributes.remote_sockaddr().is_named() =>
        {
            return Status::NotConnected.code();
        }
        None => {}
    }
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_evaluate_perf(
    endpoint: &Endpoint,
    params: Masked<ucp_ep_evaluate_perf_param_t>,
    attributes: Masked<ucp_ep_evaluate_perf_attr_t>,
) -> i8 {
    status_of("ucp_ep_evaluate_perf", || {
        let size = required(params.message_size().get(), "message_size")? as f64;
        let paths = endpoint.worker.enter().engine.paths_of(endpoint.key);
        let seconds = paths.iter().map(|path| {
            (f64::from(path.latency) + f64::from(path.distance)) * 1e-9
                + size / (f64::from(path.bandwidth.max(1)) * 1e6)
        });
        let unknown = || error!(NotConnected, "the endpoint has no path");
        attributes.estimated_time().set(seconds.reduce(f64::min).ok_or_else(unknown)?);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: Stream) {
    let lanes = endpoint.worker.enter().engine.describe_endpoint(endpoint.key);
    stream.print_comment(&format!("UCP endpoint\n\n{lanes}"));
}
