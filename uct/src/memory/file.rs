//! Anonymous files of memory. Having no name, they leave nothing behind after a crash.

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::process::{Resource, getrlimit};
use ucs::sys::Descriptor;
use ucs::{OsContext, Result, error};

/// Creates a zeroed file of `len` bytes that cannot be resized. `name` shows in `/proc`.
pub(crate) fn create_file(name: &str, len: usize) -> Result<Descriptor> {
    let action = format_args!("creating {len} bytes of shared memory");
    // The kernel would answer with SIGXFSZ.
    if getrlimit(Resource::Fsize).current.is_some_and(|limit| len as u64 > limit) {
        return Err(error!(ExceedsLimit, "{action}: no file may be so long; see `ulimit -f`"));
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Descriptor::open(|| fs::memfd_create(name, flags)).doing(action)?;
    fs::ftruncate(&file, len as u64).doing(action)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
        .doing(action)?;
    Ok(file)
}
