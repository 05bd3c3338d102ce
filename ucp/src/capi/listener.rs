//! Listeners, and the requests of their clients.

use std::net::SocketAddr;
use std::ptr::NonNull;

use ucs::slab::Key;
use ucs::{Status, error, log};

use super::abi::*;
use super::args::{Out, required, status_of, to_storage};
use super::worker::{Entered, Worker};
use crate::wireup::Petition;

/// A `ucp_listener_h`. It has exactly one of the two callbacks.
#[derive(Clone, Copy)]
pub(super) struct Listener {
    worker: &'static Worker,
    key: Key,
    address: SocketAddr,
    on_request: Option<ucp_listener_conn_handler_t>,
    on_accept: Option<ucp_listener_accept_handler_t>,
}

/// A `ucp_conn_request_h`. Any worker may accept it.
pub(super) struct ConnectionRequest(pub(super) Petition);

impl Entered<'_> {
    pub(super) fn on_petition(&mut self) {
        let inner = &mut **self;
        // SAFETY: each is taken off the list before it is freed.
        let mut listeners = inner.listeners.iter().map(|listener| unsafe { listener.read() });
        let found = listeners.find_map(|one| Some((one, inner.engine.next_petition(one.key)?)));
        let Some((listener, petition)) = found else { return };
        if let Some(ucp_listener_conn_handler_t { cb: Some(handler), arg }) = listener.on_request {
            handler(Box::leak(Box::new(ConnectionRequest(petition))).into(), arg);
        } else if let Some(ucp_listener_accept_handler_t { cb: Some(handler), arg }) =
            listener.on_accept
        {
            match self.engine.accept(petition) {
                Ok(key) => handler(self.adopt(key, None), arg),
                Err(error) => log!(Diag, "a listener could not accept a client: {error}"),
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_create(
    worker: &'static Worker,
    params: Masked<ucp_listener_params_t>,
    listener: Out<NonNull<Listener>>,
) -> i8 {
    status_of("ucp_listener_create", || {
        let address =
            required(params.sockaddr().get(), "UCP_LISTENER_PARAM_FIELD_SOCK_ADDR")?.parse()?;
        let on_request = params.conn_handler().get().filter(|handler| handler.cb.is_some());
        let on_accept = params.accept_handler().get().filter(|handler| handler.cb.is_some());
        if on_request.is_some() == on_accept.is_some() {
            return Err(error!(InvalidParam, "a listener needs one of its two handlers"));
        }
        let mut entered = worker.enter();
        let (key, address) = entered.engine.listen(address)?;
        let made = Box::new(Listener { worker, key, address, on_request, on_accept });
        entered.listeners.push(*listener.write(Box::leak(made).into()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_destroy(listener: NonNull<Listener>) {
    // SAFETY: it is the client's handle.
    let Listener { worker, key, .. } = unsafe { listener.read() };
    let mut worker = worker.enter();
    worker.listeners.retain(|known| *known != listener);
    worker.engine.stop_listening(key);
    // SAFETY: it is a box, and off the list.
    drop(unsafe { Box::from_raw(listener.as_ptr()) });
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_query(
    listener: &Listener,
    attributes: Masked<ucp_listener_attr_t>,
) -> i8 {
    attributes.sockaddr().set(to_storage(listener.address));
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_listener_reject(_listener: Opaque, request: Box<ConnectionRequest>) -> i8 {
    drop(request);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_conn_request_query(
    ConnectionRequest(petition): &ConnectionRequest,
    attributes: Masked<ucp_conn_request_attr_t>,
) -> i8 {
    attributes.client_address().set(to_storage(petition.from));
    match petition.data[..].try_into() {
        Ok(id) => attributes.client_id().set(u64::from_le_bytes(id)),
        Err(_) if attributes.client_id().is_named() => return Status::Unsupported.code(),
        Err(_) => {}
    }
    UCS_OK
}
