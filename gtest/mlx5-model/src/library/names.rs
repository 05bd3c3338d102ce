//! Names for the values that the model produces.

use std::ffi::c_char;

#[unsafe(no_mangle)]
extern "C" fn ibv_wc_status_str(status: u32) -> *const c_char {
    match status {
        0 => c"success",
        1 => c"local length error",
        2 => c"local QP operation error",
        4 => c"local protection error",
        5 => c"Work Request Flushed Error",
        6 => c"memory management operation error",
        9 => c"remote invalid request error",
        10 => c"remote access error",
        11 => c"remote operation error",
        12 => c"transport retry counter exceeded",
        13 => c"RNR retry counter exceeded",
        _ => c"unknown",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_event_type_str(event: u32) -> *const c_char {
    match event {
        0 => c"CQ error",
        1 => c"local work queue catastrophic error",
        2 => c"invalid request local work queue error",
        3 => c"local access violation work queue error",
        16 => c"last WQE reached",
        _ => c"unknown",
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ibv_node_type_str(node: u32) -> *const c_char {
    if node == 1 { c"InfiniBand channel adapter" } else { c"unknown" }.as_ptr()
}
