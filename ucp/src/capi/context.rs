//! The library's version, and contexts.

use std::ffi::{CString, c_uint};
use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use ucs::{Status, error, log};

use super::abi::*;
use super::args::{Out, Stream, Text, name_from, required, status_of};
use super::config::Config;
use super::slot::{CLIENT_OFFSET, ClientArea};
use crate::Settings;

/// The most bytes that a client may have in each request.
const MAX_REQUEST_SIZE: usize = 1 << 24;

/// A `ucp_context_h`. Each worker has a clone.
#[derive(Clone)]
pub(super) struct Context {
    pub(super) core: crate::Context,
    /// A buffer may be on a device.
    pub(super) has_cuda: bool,
    pub(super) features: u64,
    pub(super) client_area: ClientArea,
    /// The transport and the device of each resource.
    pub(super) names: Arc<[(CString, CString)]>,
    /// How many of its memory handles the client has.
    pub(super) mappings: Arc<AtomicUsize>,
    is_shared: bool,
    name: Name,
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version(major: Out<c_uint>, minor: Out<c_uint>, release: Out<c_uint>) {
    major.write(UCP_API_MAJOR);
    minor.write(UCP_API_MINOR);
    release.write(0);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> Text {
    Text::of(c"1.22.0")
}

#[unsafe(no_mangle)]
extern "C" fn ucp_lib_query(attributes: Masked<ucp_lib_attr_t>) -> i8 {
    attributes.max_thread_level().set(UCS_THREAD_MODE_MULTI);
    UCS_OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_init_version(
    major: c_uint,
    minor: c_uint,
    params: Masked<ucp_params_t>,
    config: Option<&Config>,
    context: Out<Box<Context>>,
) -> i8 {
    status_of("ucp_init", || {
        let features = params.features().get().filter(|features| *features != 0);
        let features = required(features, "UCP_PARAM_FIELD_FEATURES")?;
        let client_area = ClientArea {
            size: params.request_size().get().unwrap_or(0),
            init: params.request_init().get().flatten(),
            cleanup: params.request_cleanup().get().flatten(),
        };
        if client_area.size > MAX_REQUEST_SIZE {
            return Err(error!(ExceedsLimit, "request_size is at most {MAX_REQUEST_SIZE}"));
        }
        let settings = config.map_or_else(crate::Config::from_env, |c| Ok(c.settings.clone()))?;
        let core = crate::Context::new(settings)?;
        if major != UCP_API_MAJOR || minor > UCP_API_MINOR {
            log!(Warn, "the program was built for UCX {major}.{minor}, and this library is 1.22");
        }
        let text = |name: &str| CString::new(name).unwrap_or_default();
        let devices = core.resources().iter().map(|(resource, _)| &resource.device);
        context.write(Box::new(Context {
            names: devices.map(|device| (text(device.transport), text(&device.name))).collect(),
            is_shared: params.mt_workers_shared().get().is_some_and(|shared| shared != 0),
            name: name_from(params.name().get(), "ucp_context", core.id()),
            has_cuda: core.cuda().is_ok(),
            core,
            features,
            mappings: Arc::default(),
            client_area,
        }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_cleanup(_context: Option<Box<Context>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_context_query(context: &Context, attributes: Masked<ucp_context_attr_t>) -> i8 {
    let mode = if context.is_shared { UCS_THREAD_MODE_MULTI } else { UCS_THREAD_MODE_SINGLE };
    attributes.request_size().set(CLIENT_OFFSET);
    attributes.thread_mode().set(mode);
    attributes.memory_types().set(context.memory_types());
    attributes.name().set(context.name);
    attributes.device_counter_size().set(size_of::<u64>());
    UCS_OK
}

/// Open MPI reads the lines of resources, to learn whether UCX is worth using.
#[unsafe(no_mangle)]
extern "C" fn ucp_context_print_info(context: &Context, stream: Stream) {
    let mut text = format!("UCP context (ucr {})\n\n", env!("CARGO_PKG_VERSION"));
    for (index, domain) in context.core.domains().iter().enumerate() {
        let _ = writeln!(text, "           md {index:<2} :  {}", domain.attributes.name);
    }
    for (index, (resource, domain)) in context.core.resources().iter().enumerate() {
        let (transport, device) = (resource.device.transport, &resource.device.name);
        let _ = writeln!(
            text,
            "     resource {index:<2} :  md {domain:<2} dev {index:<2} flags -- {transport}/{device}"
        );
    }
    stream.print_comment(&text);
}

/// Operations that a GPU's own threads start. Clients that import these must still load.
macro_rules! unsupported {
    ($($name:ident),*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> i8 {
            Status::Unsupported.code()
        }
    )*};
}

unsupported!(
    ucp_device_local_mem_list_create,
    ucp_device_remote_mem_list_create,
    ucp_device_counter_init
);

#[unsafe(no_mangle)]
extern "C" fn ucp_device_mem_list_release() {}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_counter_read() -> u64 {
    log!(Error, "ucp_device_counter_read: no device counter can be made");
    0
}

#[unsafe(no_mangle)]
extern "C" fn ucp_device_get_mem_list_length() -> u32 {
    0
}
