//! The adapter model's controls, which `docs/mlx5-model.md` describes.

use std::ffi::{CStr, CString, c_char, c_int};

pub(super) fn is_on_model() -> bool {
    std::env::var_os("MLX5_MODEL_ADAPTER").is_some()
}

macro_rules! call {
    ($name:literal($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: the symbol is checked, has this type, and only reads the strings that it gets.
        unsafe {
            let symbol = libc::dlsym(libc::RTLD_DEFAULT, $name.as_ptr());
            assert!(!symbol.is_null(), "this test needs the model: run contrib/test-mlx5");
            let function: extern "C" fn($($type),*) -> $result = std::mem::transmute(symbol);
            function($($argument),*)
        }
    };
}

fn or_null(name: Option<&CStr>) -> *const c_char {
    name.map_or(std::ptr::null(), CStr::as_ptr)
}

/// Gives the devices that this thread opens from now on these settings, and counters of their own.
pub(super) fn begin(settings: &str) {
    let settings = CString::new(settings).unwrap();
    assert_eq!(call!(c"mlx5_model_begin"(settings.as_ptr() => *const c_char) -> c_int), 0);
}

/// Fails the `nth` call from now with this name, or of any kind. 0 fails none.
pub(super) fn fail(name: Option<&CStr>, nth: u64) {
    call!(c"mlx5_model_fail"(or_null(name) => *const c_char, nth => u64, 0 => c_int) -> ());
}

pub(super) fn failures() -> u64 {
    call!(c"mlx5_model_failures"() -> u64)
}

pub(super) fn calls(name: &CStr) -> u64 {
    call!(c"mlx5_model_calls"(name.as_ptr() => *const c_char) -> u64)
}

/// The objects of this kind, or of all kinds, that have not been released.
pub(super) fn live(kind: Option<&CStr>) -> u64 {
    call!(c"mlx5_model_live"(or_null(kind) => *const c_char) -> u64)
}

/// Keeps the adapter from executing requests, or lets it go on.
pub(super) fn hold(held: bool) {
    call!(c"mlx5_model_hold"(held.into() => c_int) -> ());
}

/// Puts the connected queue pairs in the error state.
pub(super) fn break_connections() {
    call!(c"mlx5_model_break"() -> ());
}
