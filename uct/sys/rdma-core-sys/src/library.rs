//! The exported functions.

use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;

use crate::*;

const SONAME: &str = "libibverbs.so.1";

macro_rules! functions {
    (
        required { $(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)* }
        optional { $(fn $newer:ident($($newer_argument:ty),*) -> $newer_result:ty;)* }
    ) => {
        /// The functions of libibverbs. Those that older releases lack are optional.
        #[non_exhaustive]
        pub struct Verbs {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
            _library: Library,
        }

        impl Verbs {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers are harmless, each symbol is given the type
                // that the header declares, and the library stays loaded beside them.
                unsafe {
                    let library = Library::new(SONAME)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        $($newer: library.get(stringify!($newer).as_bytes()).ok().map(|f| *f),)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    required {
        fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        fn ibv_free_device_list(*mut *mut ibv_device);
        fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        fn ibv_close_device(*mut ibv_context) -> c_int;
        fn ibv_fork_init() -> c_int;
        fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        fn ibv_ack_async_event(*mut ibv_async_event);
        fn ibv_event_type_str(u32) -> *const c_char;
        fn ibv_wc_status_str(u32) -> *const c_char;
        fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        fn ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
        fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        fn ibv_create_cq(
            *mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int
        ) -> *mut ibv_cq;
        fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        fn ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
        fn ibv_ack_cq_events(*mut ibv_cq, u32);
        fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
        fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
        fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
    optional {
        fn ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        fn ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;
        fn ibv_is_fork_initialized() -> u32;
        fn _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    }
}

impl Verbs {
    /// The library, which is loaded on the first call and stays loaded, or why it cannot be.
    pub fn get() -> Result<&'static Self, &'static str> {
        static VERBS: OnceLock<Result<Verbs, String>> = OnceLock::new();
        let load = || Self::load().map_err(|why| format!("cannot load {SONAME}: {why}"));
        // Loaded outside the cell, which a child of `fork` could otherwise inherit locked.
        let loaded = VERBS.get().is_none().then(load);
        VERBS.get_or_init(|| loaded.unwrap_or_else(load)).as_ref().map_err(String::as_str)
    }
}

/// The function in `$slot` of the [`verbs_context`] around a live `*mut ibv_context`, if the
/// provider has it. It expands to unsafe code.
#[macro_export]
macro_rules! extended_op {
    ($context:expr, $slot:ident) => {{
        let context: *mut $crate::ibv_context = $context;
        let outer = context
            .wrapping_byte_sub(::std::mem::offset_of!($crate::verbs_context, context))
            .cast::<$crate::verbs_context>();
        let needed = size_of::<$crate::verbs_context>()
            - ::std::mem::offset_of!($crate::verbs_context, $slot);
        if (*context).abi_compat.addr() == usize::MAX && (*outer).sz >= needed {
            (*outer).$slot
        } else {
            None
        }
    }};
}
