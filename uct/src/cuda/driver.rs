//! The functions of the CUDA driver that we use, under the names of `<cuda.h>`.
#![allow(unsafe_code, non_snake_case)]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;
use ucs::sys::PerProcess;
use ucs::{Error, Result, Status, error};

const SONAME: &str = "libcuda.so.1";

pub(super) type Code = c_uint;
pub(super) const SUCCESS: Code = 0;
pub(super) const INVALID_VALUE: Code = 1;
const OUT_OF_MEMORY: Code = 2;
pub(super) const NOT_INITIALIZED: Code = 3;
const NO_DEVICE: Code = 100;
const INVALID_DEVICE: Code = 101;

pub(super) const ATTRIBUTE_MEMORY_TYPE: c_uint = 2;
pub(super) const ATTRIBUTE_IS_MANAGED: c_uint = 8;
pub(super) const ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;
pub(super) const MEMORY_TYPE_DEVICE: c_uint = 2;
pub(super) const ATTACH_GLOBAL: c_uint = 1;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;

/// A context or a stream. Any thread may use one.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub(super) struct Handle(usize);

macro_rules! functions {
    ($(fn $name:ident($($argument:ty),*);)*) => {
        pub(super) struct Driver {
            $(pub(super) $name: unsafe extern "C" fn($($argument),*) -> Code,)*
            _library: Library,
        }

        impl Driver {
            fn load() -> Result<Self, libloading::Error> {
                // SAFETY: loading the driver does not start it, each symbol is given the type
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

// A device pointer is a 64-bit integer in C, and is passed as an address is.
const _: () = assert!(size_of::<*mut u8>() == 8);

functions! {
    fn cuInit(c_uint);
    fn cuGetErrorName(Code, *mut *const c_char);
    fn cuDeviceGetCount(*mut c_int);
    fn cuDeviceGet(*mut c_int, c_int);
    fn cuDevicePrimaryCtxRetain(*mut Handle, c_int);
    fn cuDevicePrimaryCtxRelease_v2(c_int);
    fn cuCtxPushCurrent_v2(Handle);
    fn cuCtxPopCurrent_v2(*mut Handle);
    fn cuCtxGetDevice(*mut c_int);
    fn cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, usize);
    fn cuMemAlloc_v2(*mut *mut u8, usize);
    fn cuMemAllocManaged(*mut *mut u8, usize, c_uint);
    fn cuMemFree_v2(*mut u8);
    fn cuMemHostAlloc(*mut *mut u8, usize, c_uint);
    fn cuMemFreeHost(*mut u8);
    fn cuMemsetD8Async(*mut u8, u8, usize, Handle);
    fn cuMemcpyAsync(*mut u8, *const u8, usize, Handle);
    fn cuStreamCreate(*mut Handle, c_uint);
    fn cuStreamSynchronize(Handle);
    fn cuStreamDestroy_v2(Handle);
}

/// Calls a function of the driver, and names it in the error.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}
pub(super) use call;

impl Driver {
    /// The driver, which is loaded once and for good, or why there is none.
    pub(super) fn get() -> Result<&'static Self> {
        static DRIVER: PerProcess<Result<Driver>> = PerProcess::new();
        let load = || Self::load().map_err(|why| error!(NoDevice, "no CUDA driver: {why}"));
        DRIVER.cell().get_or_init(load).as_ref().map_err(Error::clone)
    }

    pub(super) fn check(&self, function: &str, code: Code) -> Result<()> {
        let status = match code {
            SUCCESS => return Ok(()),
            INVALID_VALUE => Status::InvalidParam,
            OUT_OF_MEMORY => Status::NoMemory,
            NO_DEVICE | INVALID_DEVICE => Status::NoDevice,
            _ => Status::Io,
        };
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` at a static string.
        let name = unsafe {
            let known = (self.cuGetErrorName)(code, &mut name) == SUCCESS;
            if known { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        Err(Error::new(
            status,
            format!("{function} failed with {} ({code})", name.to_string_lossy()),
        ))
    }
}
