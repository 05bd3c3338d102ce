//! The exported functions.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use libloading::Library;
use rdma_core_sys::{ibv_context, ibv_device};

use crate::*;

const SONAME: &str = "libmlx5.so.1";

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The functions of libmlx5, which has had all of them since rdma-core 25.
        #[non_exhaustive]
        pub struct Mlx5dv {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _library: Library,
        }

        impl Mlx5dv {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: the library's initialisers are harmless, each symbol is given the type
                // that the header declares, and the library stays loaded beside them.
                unsafe {
                    let library = Library::new(SONAME)?;
                    Ok(Self {
                        $($name: *library.get(stringify!($name).as_bytes())?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    fn mlx5dv_is_supported(*mut ibv_device) -> bool;
    fn mlx5dv_open_device(*mut ibv_device, *mut mlx5dv_context_attr) -> *mut ibv_context;
    fn mlx5dv_init_obj(*mut mlx5dv_obj, u64) -> c_int;
    fn mlx5dv_devx_general_cmd(*mut ibv_context, *const c_void, usize, *mut c_void, usize) -> c_int;
    fn mlx5dv_devx_obj_create(
        *mut ibv_context, *const c_void, usize, *mut c_void, usize
    ) -> *mut mlx5dv_devx_obj;
    fn mlx5dv_devx_obj_modify(
        *mut mlx5dv_devx_obj, *const c_void, usize, *mut c_void, usize
    ) -> c_int;
    fn mlx5dv_devx_obj_destroy(*mut mlx5dv_devx_obj) -> c_int;
    fn mlx5dv_devx_umem_reg(*mut ibv_context, *mut c_void, usize, u32) -> *mut mlx5dv_devx_umem;
    fn mlx5dv_devx_umem_dereg(*mut mlx5dv_devx_umem) -> c_int;
    fn mlx5dv_devx_alloc_uar(*mut ibv_context, u32) -> *mut mlx5dv_devx_uar;
    fn mlx5dv_devx_free_uar(*mut mlx5dv_devx_uar);
    fn mlx5dv_devx_query_eqn(*mut ibv_context, u32, *mut u32) -> c_int;
    fn mlx5dv_devx_create_event_channel(*mut ibv_context, u32) -> *mut mlx5dv_devx_event_channel;
    fn mlx5dv_devx_destroy_event_channel(*mut mlx5dv_devx_event_channel);
    fn mlx5dv_devx_subscribe_devx_event(
        *mut mlx5dv_devx_event_channel, *mut mlx5dv_devx_obj, u16, *mut u16, u64
    ) -> c_int;
    fn mlx5dv_devx_get_event(
        *mut mlx5dv_devx_event_channel, *mut mlx5dv_devx_async_event_hdr, usize
    ) -> isize;
}

impl Mlx5dv {
    /// The library, which is loaded on the first call and stays loaded, or why it cannot be.
    pub fn get() -> Result<&'static Self, &'static str> {
        static LIBRARY: OnceLock<Result<Mlx5dv, String>> = OnceLock::new();
        let load = || Self::load().map_err(|why| format!("cannot load {SONAME}: {why}"));
        // Loaded outside the cell, which a child of `fork` could otherwise inherit locked.
        let loaded = LIBRARY.get().is_none().then(load);
        LIBRARY.get_or_init(|| loaded.unwrap_or_else(load)).as_ref().map_err(String::as_str)
    }
}
