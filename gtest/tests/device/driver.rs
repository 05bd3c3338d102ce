//! The driver, as an application that uses CUDA itself sees it.

use std::ffi::{c_int, c_uint};
use std::process::Command;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use libloading::Library;
use uct::IoVec;

/// Once the model is loaded, the library's own request for `libcuda.so.1` finds it by that name.
static LIBRARY: LazyLock<Library> = LazyLock::new(|| {
    let model = std::env::current_exe().unwrap().with_file_name("libcuda_model.so");
    let real = std::env::var_os("UCR_TEST_GPU").is_some();
    // SAFETY: neither library does anything as it loads.
    unsafe { Library::new(if real { "libcuda.so.1".into() } else { model }) }.unwrap()
});

/// Calls a function of the driver, with arguments of the types that it declares.
macro_rules! call {
    ($name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {
        // SAFETY: each use states the function's own types, and passes what it asks for.
        unsafe {
            let name = stringify!($name).as_bytes();
            LIBRARY.get::<unsafe extern "C" fn($($type),*) -> $result>(name).unwrap()($($argument),*)
        }
    };
    ($name:ident($($argument:expr => $type:ty),*)) => {
        assert_eq!(call!($name($($argument => $type),*) -> c_uint), 0, stringify!($name))
    };
}

/// Loads the driver, and keeps other tests from it, since its counters and faults are global.
pub(crate) fn alone() -> MutexGuard<'static, ()> {
    static LOCK: Mutex<()> = Mutex::new(());
    LazyLock::force(&LIBRARY);
    LOCK.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs the calling test again, in a new process, and returns how that ended. In that process it
/// returns nothing.
pub(crate) fn in_new_process() -> Option<std::process::Output> {
    const MARK: &str = "UCR_TEST_NEW_PROCESS";
    let test = std::thread::current().name().unwrap().to_owned();
    let mut again = Command::new(std::env::current_exe().unwrap());
    again.args(["--exact", &test]).env(MARK, "y");
    std::env::var_os(MARK).is_none().then(|| again.output().unwrap())
}

#[track_caller]
pub(crate) fn assert_passed(output: &std::process::Output) {
    assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
}

/// The model's `Counters`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Counters {
    pub(crate) initialized: u64,
    pub(crate) allocations: u64,
    pub(crate) streams: u64,
    pub(crate) context_references: u64,
    pub(crate) queued: u64,
    pub(crate) pinned_copies: u64,
    pub(crate) pageable_copies: u64,
    pub(crate) pointer_queries: u64,
}

pub(crate) fn counters() -> Counters {
    call!(cuda_model_counters() -> Counters)
}

/// Lets `count` more copies succeed and fails the rest, until the result is dropped.
pub(crate) fn fail_after(count: i64) -> impl Drop {
    struct Failing;
    impl Drop for Failing {
        fn drop(&mut self) {
            call!(cuda_model_fail_after(-1 => i64) -> ());
        }
    }
    call!(cuda_model_fail_after(count => i64) -> ());
    Failing
}

/// Runs `work` with the primary context of device 0 current. The context is kept for good.
pub(crate) fn in_context<T>(work: impl FnOnce() -> T) -> T {
    static CONTEXT: LazyLock<usize> = LazyLock::new(|| {
        let mut context = 0;
        call!(cuInit(0 => c_uint));
        call!(cuDevicePrimaryCtxRetain(&mut context => *mut usize, 0 => c_int));
        context
    });
    call!(cuCtxPushCurrent_v2(*CONTEXT => usize));
    let (result, mut popped) = (work(), 0);
    call!(cuCtxPopCurrent_v2(&mut popped => *mut usize));
    assert_eq!(popped, *CONTEXT, "the current context was changed");
    result
}

/// Memory on device 0 that the library did not allocate and has not been told of.
pub(crate) struct Foreign(pub(crate) IoVec);

impl Foreign {
    pub(crate) fn holding(bytes: &[u8]) -> Self {
        let (mut base, len) = (std::ptr::null_mut(), bytes.len());
        in_context(|| call!(cuMemAlloc_v2(&mut base => *mut *mut u8, len.max(1) => usize)));
        copy(base, bytes.as_ptr(), len);
        Self(IoVec { base, len })
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let mut bytes = vec![0; self.0.len];
        copy(bytes.as_mut_ptr(), self.0.base, self.0.len);
        bytes
    }
}

fn copy(to: *mut u8, from: *const u8, len: usize) {
    in_context(|| {
        let mut stream = 0;
        call!(cuStreamCreate(&mut stream => *mut usize, 1 => c_uint));
        if len > 0 {
            call!(cuMemcpyAsync(to => *mut u8, from => *const u8, len => usize, stream => usize));
        }
        call!(cuStreamSynchronize(stream => usize));
        call!(cuStreamDestroy_v2(stream => usize));
    });
}

impl Drop for Foreign {
    fn drop(&mut self) {
        in_context(|| call!(cuMemFree_v2(self.0.base => *mut u8)));
    }
}
