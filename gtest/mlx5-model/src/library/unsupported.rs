//! Functions that clients link to, and that this adapter answers with "not supported".

use std::ffi::{c_int, c_void};

use super::set_errno;

macro_rules! unsupported {
    ($($($name:ident),* -> $type:ty = $result:expr;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $type {
            set_errno(libc::EOPNOTSUPP);
            $result
        }
    )*)*};
}

unsupported! {
    ibv_query_ece, ibv_set_ece, mlx5dv_get_data_direct_sysfs_path -> c_int = libc::EOPNOTSUPP;
    mlx5dv_create_cq, mlx5dv_reg_dmabuf_mr -> *const c_void = std::ptr::null();
}
