//! Sends commands to the firmware through libmlx5, and owns the objects that they create.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use mlx5dv_sys::*;
use ucs::{Error, Result, Status, error, log};

use super::command::{Command, Create, Mailbox, status_text};
use crate::ib::verbs::{Context, Listed, ProtectionDomain, failure};

/// How often the release of an object is tried. Busy firmware can refuse it for a moment.
const RELEASE_ATTEMPTS: usize = 3;

fn library() -> Result<&'static Mlx5dv> {
    Mlx5dv::get().map_err(|why| error!(Unsupported, "{why}"))
}

/// Whether libmlx5 drives this adapter. Without the library, its name has to tell.
pub(super) fn is_mlx5(listed: &Listed) -> bool {
    match library() {
        // SAFETY: `listed` keeps the device.
        Ok(library) => unsafe { (library.mlx5dv_is_supported)(listed.as_ptr()) },
        Err(_) => listed.name().starts_with("mlx5"),
    }
}

/// Opens an mlx5 adapter so that it takes DevX commands.
pub(super) fn open_context(listed: &Listed) -> Result<Arc<Context>> {
    let open = library()?.mlx5dv_open_device;
    let mut wanted = mlx5dv_context_attr { flags: MLX5DV_CONTEXT_FLAGS_DEVX, comp_mask: 0 };
    // SAFETY: `listed` keeps the device, and the new context is ours alone.
    unsafe { listed.adopt(open(listed.as_ptr(), &mut wanted)) }
}

/// Calls `release`, which returns an `errno` and after a failure may be called again.
pub(super) fn release(what: &str, mut release: impl FnMut() -> c_int) -> bool {
    let mut code = 0;
    for _ in 0..RELEASE_ATTEMPTS {
        code = release();
        if code == 0 {
            return true;
        }
    }
    log!(Error, "releasing {what}: {}", io::Error::from_raw_os_error(code.saturating_abs()));
    false
}

/// A protection domain on an adapter that takes DevX commands.
pub(super) struct Devx {
    pub(super) library: &'static Mlx5dv,
    pub(super) pd: Arc<ProtectionDomain>,
    /// The firmware's number for `pd`.
    pub(super) domain: u32,
}

impl Devx {
    /// `pd` is on a context from [`open_context`].
    pub(super) fn new(pd: &Arc<ProtectionDomain>) -> Result<Arc<Self>> {
        let (library, mut found) = (library()?, mlx5dv_pd::default());
        let mut query = mlx5dv_obj { pd_in: pd.as_ptr(), pd_out: &mut found, ..Default::default() };
        // SAFETY: the domain is live, and `found` is writable.
        if unsafe { (library.mlx5dv_init_obj)(&mut query, MLX5DV_OBJ_PD) } != 0 {
            return Err(error!(Io, "libmlx5 does not tell a protection domain's number"));
        }
        Ok(Arc::new(Self { library, pd: pd.clone(), domain: found.pdn }))
    }

    pub(super) fn context(&self) -> &Arc<Context> {
        self.pd.context()
    }

    /// Has `call` carry a command's input and output. It returns an `errno`.
    fn exchange<C: Command>(
        &self,
        command: &C,
        call: impl FnOnce(&[u8], &mut [u8]) -> c_int,
    ) -> Result<Mailbox> {
        let mut output = Mailbox(vec![0; C::OUTPUT_LEN]);
        let code = call(&command.encode().0, &mut output.0);
        let (adapter, name) = (self.context().name(), command.name());
        match (code, output.refusal()) {
            (0, _) => Ok(output),
            (_, Some((status, syndrome))) => Err(Error::new(
                if matches!(status, 0x08 | 0x0f) { Status::ExceedsLimit } else { Status::Io },
                format!(
                    "the firmware of {adapter} refused {name}: {} (status {status:#x}, syndrome \
                     {syndrome:#x})",
                    status_text(status)
                ),
            )),
            (code, None) => Err(failure(
                format_args!("sending {name} to {adapter}"),
                io::Error::from_raw_os_error(code.saturating_abs()),
            )),
        }
    }

    /// Runs a command that belongs to no object, and returns its output.
    pub(super) fn run(&self, command: &impl Command) -> Result<Mailbox> {
        let (run, context) = (self.library.mlx5dv_devx_general_cmd, self.context().as_ptr());
        // SAFETY: the context is live, and each buffer is given with its length.
        self.exchange(command, |input, out| unsafe {
            run(context, input.as_ptr().cast(), input.len(), out.as_mut_ptr().cast(), out.len())
        })
    }

    pub(super) fn create<C: Create>(self: &Arc<Self>, command: &C) -> Result<Object> {
        let (create, context) = (self.library.mlx5dv_devx_obj_create, self.context().as_ptr());
        let mut raw = None;
        let output = self.exchange(command, |input, out| {
            let (from, to) = (input.as_ptr().cast(), out.as_mut_ptr().cast());
            // SAFETY: the context is live, and each buffer is given with its length. An object
            // can reach only memory that has been registered.
            raw = NonNull::new(unsafe { create(context, from, input.len(), to, out.len()) });
            let code = || io::Error::last_os_error().raw_os_error().filter(|&code| code != 0);
            if raw.is_some() { 0 } else { code().unwrap_or(libc::EIO) }
        })?;
        let raw = raw.expect("the command succeeded");
        let mut object = Object { raw, number: 0, devx: self.clone() };
        object.number = C::number(&output).map_err(|status| {
            let (adapter, name) = (self.context().name(), command.name());
            error!(Io, "{name} on {adapter} gave an object with the bad status {status:#x}")
        })?;
        Ok(object)
    }
}

/// An object of the firmware, which is destroyed with this.
pub(super) struct Object {
    raw: NonNull<mlx5dv_devx_obj>,
    number: u32,
    devx: Arc<Devx>,
}

// SAFETY: the handle never changes, and the kernel serialises the commands on it.
unsafe impl Send for Object {}
// SAFETY: as above.
unsafe impl Sync for Object {}

impl Object {
    /// The firmware's number for it. That of a key is its index.
    #[inline]
    pub(super) fn number(&self) -> u32 {
        self.number
    }

    pub(super) fn as_ptr(&self) -> *mut mlx5dv_devx_obj {
        self.raw.as_ptr()
    }

    pub(super) fn modify(&self, command: &impl Command) -> Result<()> {
        let (modify, raw) = (self.devx.library.mlx5dv_devx_obj_modify, self.as_ptr());
        // SAFETY: the object is live, and each buffer is given with its length.
        let output = self.devx.exchange(command, |input, out| unsafe {
            modify(raw, input.as_ptr().cast(), input.len(), out.as_mut_ptr().cast(), out.len())
        });
        output.map(drop)
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        let destroy = self.devx.library.mlx5dv_devx_obj_destroy;
        // SAFETY: the object is live until a call succeeds, and is not used after that.
        release("an object of the firmware", || unsafe { destroy(self.raw.as_ptr()) });
    }
}
