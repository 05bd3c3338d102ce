//! Listing and opening adapters, and what they say of themselves.

use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};
use std::ptr::{NonNull, null};
use std::sync::Arc;

use rdma_core_sys::*;
use ucs::sys::{ChildHook, PerProcess};
use ucs::{OsContext, Result, error};

use super::events::Subscribers;
use super::{Handle, check, report, string_of};

struct List {
    verbs: &'static Verbs,
    raw: Handle<*mut ibv_device>,
}

impl Drop for List {
    fn drop(&mut self) {
        // SAFETY: every `Listed` is gone, and an open context keeps its own device.
        unsafe { (self.verbs.ibv_free_device_list)(self.raw.get()) };
    }
}

/// An adapter that has not been opened.
pub(crate) struct Listed {
    list: Arc<List>,
    raw: Handle<ibv_device>,
}

/// This host's InfiniBand and RoCE adapters, or why it has none.
pub(crate) fn list_adapters() -> Result<Vec<Listed>> {
    static FORK: PerProcess<()> = PerProcess::new();
    let verbs = Verbs::get().map_err(|why| error!(NoDevice, "{why}"))?;
    // Before Linux 5.12, a fork could take pinned pages away from the parent. This call prevents
    // that. It fails, harmlessly, if other code of this process has registered memory already.
    // SAFETY: neither call has a requirement.
    FORK.cell().get_or_init(|| unsafe {
        if verbs.ibv_is_fork_initialized.is_none_or(|state| state() == IBV_FORK_DISABLED) {
            (verbs.ibv_fork_init)();
        }
    });
    let mut count = 0;
    // SAFETY: `count` is writable.
    let Some(raw) = NonNull::new(unsafe { (verbs.ibv_get_device_list)(&mut count) }) else {
        let why = std::io::Error::last_os_error();
        return Err(error!(NoDevice, "this host has no RDMA driver loaded: {why}"));
    };
    let list = Arc::new(List { verbs, raw: Handle(raw) });
    let adapters: Vec<_> = (0..count as usize)
        // SAFETY: the list has `count` entries.
        .filter_map(|index| NonNull::new(unsafe { *raw.as_ptr().add(index) }))
        // SAFETY: they live as long as the list.
        .filter(|device| unsafe { (*device.as_ptr()).transport_type } == IBV_TRANSPORT_IB)
        .map(|device| Listed { list: list.clone(), raw: Handle(device) })
        .collect();
    if adapters.is_empty() {
        return Err(error!(NoDevice, "this host has no InfiniBand or RoCE adapter"));
    }
    Ok(adapters)
}

impl Listed {
    pub(crate) fn name(&self) -> String {
        // SAFETY: the list keeps the device, whose name is a C string.
        unsafe { string_of((&raw const (*self.raw.get()).name).cast()) }
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_device {
        self.raw.get()
    }

    pub(crate) fn open(&self) -> Result<Arc<Context>> {
        // SAFETY: the list keeps the device, and the new context is ours alone.
        unsafe { self.adopt((self.list.verbs.ibv_open_device)(self.as_ptr())) }
    }

    /// Takes over the result of opening this adapter, by whichever call. If that is null, `errno`
    /// says why.
    ///
    /// # Safety
    /// `opened` is null, or a context that nothing else will close.
    pub(crate) unsafe fn adopt(&self, opened: *mut ibv_context) -> Result<Arc<Context>> {
        let raw = Handle::new(opened, "opening the adapter")?;
        // SAFETY: the context is live.
        let commands = unsafe { (*raw.get()).cmd_fd };
        let mut context = Context {
            // SAFETY: the context outlasts the hook, and a child never closes it.
            hook: Some(ChildHook::new(move || unsafe { rustix::io::close(commands) })),
            verbs: self.list.verbs,
            raw,
            name: self.name(),
            // SAFETY: the list keeps the device, whose path is a C string.
            sysfs: unsafe { string_of((&raw const (*self.as_ptr()).ibdev_path).cast()) }.into(),
            attributes: ibv_device_attr_ex::default(),
            subscribers: Subscribers::default(),
        };
        context.attributes = context.query()?;
        rustix::io::ioctl_fionbio(context.async_fd(), true).doing("preparing for events")?;
        Ok(Arc::new(context))
    }
}

/// An entry of a port's table of addresses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gid {
    pub(crate) index: u32,
    pub(crate) raw: [u8; 16],
    /// One of `IBV_GID_TYPE_*`.
    pub(crate) kind: u32,
}

/// An open adapter.
pub(crate) struct Context {
    pub(super) verbs: &'static Verbs,
    raw: Handle<ibv_context>,
    name: String,
    sysfs: PathBuf,
    attributes: ibv_device_attr_ex,
    pub(super) subscribers: Subscribers,
    /// Closes a child's copy of the device, which would keep our queues alive after our death.
    hook: Option<ChildHook>,
}

impl Context {
    pub(crate) fn as_ptr(&self) -> *mut ibv_context {
        self.raw.get()
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The directory under `/sys/devices` of its PCI function, or else of the adapter itself.
    pub(crate) fn device_directory(&self) -> Option<PathBuf> {
        let own = self.sysfs.canonicalize().ok()?;
        let function = own.parent().and_then(Path::parent).filter(|up| up.join("vendor").exists());
        Some(function.map_or(own.clone(), Path::to_path_buf))
    }

    pub(crate) fn limits(&self) -> &ibv_device_attr {
        &self.attributes.orig_attr
    }

    /// The `IBV_ODP_SUPPORT_*` operations that a reliable connection can do on unpinned memory.
    pub(crate) fn on_demand_operations(&self) -> u32 {
        let caps = &self.attributes.odp_caps;
        if caps.general_caps & IBV_ODP_SUPPORT == 0 { 0 } else { caps.rc_odp_caps }
    }

    /// The provider's data path.
    pub(super) fn ops(&self) -> ibv_context_ops {
        // SAFETY: the context is live, and its operations never change.
        unsafe { (*self.as_ptr()).ops }
    }

    pub(super) fn async_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).async_fd) }
    }

    fn query(&self) -> Result<ibv_device_attr_ex> {
        let (context, mut found) = (self.as_ptr(), ibv_device_attr_ex::default());
        // SAFETY: the context is live, and each call is given room for its answer.
        let code = unsafe {
            let size = size_of_val(&found);
            match extended_op!(context, query_device_ex)
                .map(|f| f(context, null(), &mut found, size))
            {
                None | Some(libc::EOPNOTSUPP | libc::ENOSYS) => {
                    (self.verbs.ibv_query_device)(context, &mut found.orig_attr)
                }
                Some(code) => code,
            }
        };
        check(code, "querying the adapter").map(|()| found)
    }

    pub(crate) fn port(&self, port: u8) -> Result<ibv_port_attr> {
        let (context, mut found) = (self.as_ptr(), ibv_port_attr::default());
        // SAFETY: the context is live, and each call is given room for its answer.
        let code = unsafe {
            match extended_op!(context, query_port) {
                Some(query) => query(context, port, &mut found, size_of::<ibv_port_attr>()),
                None => (self.verbs.ibv_query_port)(context, port, &mut found),
            }
        };
        check(code, format_args!("querying port {port}")).map(|()| found)
    }

    pub(crate) fn partition_key(&self, port: u8, index: u16) -> Result<u16> {
        let mut key = 0;
        // SAFETY: the context is live, and `key` is writable.
        let code =
            unsafe { (self.verbs.ibv_query_pkey)(self.as_ptr(), port, index.into(), &mut key) };
        check(code, "querying a partition key").map(|()| u16::from_be(key))
    }

    /// The entries in use of a port's table.
    pub(crate) fn gids(&self, port: u8, attributes: &ibv_port_attr) -> Vec<Gid> {
        let len = attributes.gid_tbl_len.max(0) as u32;
        self.gid_table(port, len).unwrap_or_else(|| {
            let is_roce = attributes.link_layer == IBV_LINK_LAYER_ETHERNET;
            (0..len).filter_map(|index| self.gid(port, index, is_roce)).collect()
        })
    }

    /// The whole table in one system call, if the library can do that.
    fn gid_table(&self, port: u8, len: u32) -> Option<Vec<Gid>> {
        let query = self.verbs._ibv_query_gid_table?;
        // The kernel takes a buffer of under 64 KiB. A fuller table is read entry by entry.
        let room = (len as usize * usize::from(self.limits().phys_port_cnt)).clamp(1, 1024);
        let mut entries = vec![ibv_gid_entry::default(); room];
        let size = size_of::<ibv_gid_entry>();
        // SAFETY: the context is live, and there is room for that many entries.
        let count = unsafe { query(self.as_ptr(), entries.as_mut_ptr(), room, 0, size) };
        let ours = entries.get(..usize::try_from(count).ok()?)?.iter();
        let gid = |e: &ibv_gid_entry| Gid { index: e.gid_index, raw: e.gid.raw, kind: e.gid_type };
        Some(ours.filter(|entry| entry.port_num == port.into()).map(gid).collect())
    }

    fn gid(&self, port: u8, index: u32, is_roce: bool) -> Option<Gid> {
        let mut gid = ibv_gid::default();
        // SAFETY: the context is live, and `gid` is writable.
        let code =
            unsafe { (self.verbs.ibv_query_gid)(self.as_ptr(), port, index as i32, &mut gid) };
        if code != 0 || gid.raw[8..] == [0; 8] {
            return None;
        }
        let kind = self.sysfs.join(format!("ports/{port}/gid_attrs/types/{index}"));
        let kind = match is_roce.then(|| std::fs::read_to_string(kind)) {
            None => IBV_GID_TYPE_IB,
            Some(Ok(text)) if text.starts_with("RoCE v2") => IBV_GID_TYPE_ROCE_V2,
            Some(_) => IBV_GID_TYPE_ROCE_V1,
        };
        Some(Gid { index, raw: gid.raw, kind })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        self.hook = None;
        // SAFETY: everything made from it is gone.
        report(unsafe { (self.verbs.ibv_close_device)(self.as_ptr()) }, "closing an adapter");
    }
}
