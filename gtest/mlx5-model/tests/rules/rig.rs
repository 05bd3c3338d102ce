//! Devices, memory, mailboxes and connections for the tests. Most objects are left to the exit.

use std::ffi::CString;
use std::path::PathBuf;
use std::ptr::{null, null_mut};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};
use std::time::{Duration, Instant};

use mlx5_model::adapter::Server;
use mlx5_model::library::abi::*;
use mlx5_model::library::device::{Context, ibv_get_device_list};
use mlx5_model::library::events::CompChannel;
use mlx5_model::library::memory::{Mr, Pd, ibv_alloc_pd, ibv_reg_mr};
use mlx5_model::library::queues::*;
use mlx5_model::library::{control, devx::*, work};

pub(crate) const ALL_RIGHTS: u32 = 0xf;
pub(crate) const LID: u16 = 0x11;
pub(crate) const QKEY: u32 = 0x1ee7;

// Work request opcodes.
pub(crate) const WRITE: u32 = 0;
pub(crate) const SEND: u32 = 2;
pub(crate) const READ: u32 = 4;
pub(crate) const FETCH_ADD: u32 = 6;

// Completion statuses.
pub(crate) const LOCAL_PROTECTION: u32 = 4;
pub(crate) const FLUSHED: u32 = 5;
pub(crate) const INVALID_REQUEST: u32 = 9;
pub(crate) const REMOTE_ACCESS: u32 = 10;
pub(crate) const RETRY_EXCEEDED: u32 = 12;

/// A process that a test starts finds its parent's adapter here.
pub(crate) const PARENT_ADAPTER: &str = "PARENT_ADAPTER";

pub(crate) static ADAPTER: LazyLock<PathBuf> = LazyLock::new(|| {
    extern "C" fn remove() {
        std::fs::remove_dir_all(&*ADAPTER).ok();
    }
    if let Some(directory) = std::env::var_os(PARENT_ADAPTER) {
        return directory.into();
    }
    let directory = std::env::temp_dir().join(format!("mlx5-rules.{}", std::process::id()));
    std::fs::remove_dir_all(&directory).ok();
    let server = Server::new(&directory).unwrap();
    std::thread::spawn(|| server.run());
    // SAFETY: registers a function that lives as long as the process.
    unsafe { libc::atexit(remove) };
    directory
});

pub(crate) fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

pub(crate) fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(Instant::now() < deadline, "waited in vain");
        std::thread::sleep(Duration::from_micros(200));
    }
}

/// Zeroed memory, aligned to 64 KiB.
pub(crate) fn pages(length: u64) -> u64 {
    use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous};
    let (rights, flags) =
        (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
    // SAFETY: a new mapping.
    let start = unsafe { mmap_anonymous(null_mut(), length as usize + 0x1_0000, rights, flags) };
    (start.unwrap() as u64).next_multiple_of(0x1_0000)
}

pub(crate) fn peek<T: Copy>(address: u64) -> T {
    // SAFETY: the tests pass aligned addresses from `pages`, and types that are plain bytes.
    unsafe { (address as *const T).read_volatile() }
}

pub(crate) fn poke<T: Copy>(address: u64, value: T) {
    // SAFETY: as for `peek`.
    unsafe { (address as *mut T).write_volatile(value) }
}

/// A mailbox of `length` bytes with each `(offset, width, value)` set.
pub(crate) fn mailbox(length: usize, fields: &[(usize, usize, u64)]) -> Vec<u8> {
    let mut bytes = vec![0; length];
    for &(offset, width, value) in fields {
        for bit in (0..width).filter(|bit| value >> (width - 1 - bit) & 1 == 1) {
            bytes[(offset + bit) / 8] |= 0x80 >> ((offset + bit) % 8);
        }
    }
    bytes
}

#[derive(Debug, PartialEq)]
pub(crate) enum Refused {
    Kernel(i32),
    Firmware(u8),
}

pub(crate) const BAD_PARAMETER: Option<Refused> = Some(Refused::Firmware(3));
pub(crate) const BAD_RESOURCE: Option<Refused> = Some(Refused::Firmware(5));
pub(crate) const INVALID: Option<Refused> = Some(Refused::Kernel(libc::EINVAL));

pub(crate) fn refused(errno: i32, output: &[u8]) -> Refused {
    assert_eq!(
        errno == libc::EREMOTEIO,
        output[4..8] != [0; 4],
        "only the firmware gives syndromes"
    );
    if errno == libc::EREMOTEIO { Refused::Firmware(output[0]) } else { Refused::Kernel(errno) }
}

pub(crate) struct Device {
    pub context: &'static Context,
    pub pd: Box<Pd>,
    pub vhca: u16,
}

/// Begins a scope on a function that no other test uses, unless `settings` name one.
pub(crate) fn begin(settings: &str) -> (i32, u16) {
    static LAST: AtomicU16 = AtomicU16::new(1);
    // The counter orders nothing else.
    let vhca = LAST.fetch_add(1, Ordering::Relaxed) + 1;
    let text =
        CString::new(format!("adapter={},vhca={vhca},{settings}", ADAPTER.display())).unwrap();
    // SAFETY: a C string.
    (unsafe { control::mlx5_model_begin(text.as_ptr()) }, vhca)
}

impl Device {
    pub(crate) fn open(settings: &str) -> Self {
        Self::open_with(settings, true)
    }

    pub(crate) fn open_with(settings: &str, devx: bool) -> Self {
        let (status, vhca) = begin(settings);
        assert_eq!(status, 0);
        let context = mlx5dv_open_device(ibv_get_device_list(None).unwrap(), &devx.into());
        // SAFETY: the context stays open.
        let context = unsafe { context.as_ref() }.unwrap();
        Self { context, pd: ibv_alloc_pd(context).unwrap(), vhca }
    }

    pub(crate) fn with_new_pd(&self) -> Self {
        Self { pd: ibv_alloc_pd(self.context).unwrap(), ..*self }
    }

    pub(crate) fn register(&self, address: u64, length: u64, rights: u32) -> Box<Mr> {
        ibv_reg_mr(&self.pd, address, length, rights).unwrap()
    }

    pub(crate) fn buffer(&self, length: u32) -> Sge {
        let region = self.register(pages(length.into()), length.into(), ALL_RIGHTS);
        Sge { addr: region.addr, length, lkey: Box::leak(region).lkey }
    }

    /// The object, and the number at the place where every creation but an alias's puts it.
    pub(crate) fn create(&self, input: &[u8]) -> Result<(Box<DevxObject>, u32), Refused> {
        let mut output = [0; 80];
        // SAFETY: both mailboxes are slices.
        let object = unsafe {
            mlx5dv_devx_obj_create(
                self.context,
                input.as_ptr(),
                input.len(),
                output.as_mut_ptr(),
                80,
            )
        };
        let object = object.ok_or_else(|| refused(errno(), &output))?;
        Ok((object, u32::from_be_bytes(output[8..12].try_into().unwrap())))
    }

    pub(crate) fn general(&self, input: &[u8]) -> Result<Vec<u8>, Refused> {
        let mut output = vec![0; 4112];
        // SAFETY: both mailboxes are slices.
        let errno = unsafe {
            mlx5dv_devx_general_cmd(
                self.context,
                input.as_ptr(),
                input.len(),
                output.as_mut_ptr(),
                4112,
            )
        };
        if errno == 0 { Ok(output) } else { Err(refused(errno, &output)) }
    }

    /// Posts one request on a fresh connection to this device, and gives its status.
    pub(crate) fn access(&self, opcode: u32, local: Sge, address: u64, key: u32) -> u32 {
        let (near, _far) = Queue::connected(self, self);
        near.post(&request(opcode, &local, address, key));
        near.poll().unwrap().status
    }
}

/// Signalled. An atomic adds 1.
pub(crate) fn request(opcode: u32, local: &Sge, address: u64, key: u32) -> SendWr {
    SendWr {
        wr_id: 7,
        next: null(),
        sg_list: local,
        num_sge: 1,
        opcode,
        send_flags: 2,
        imm_data: 0,
        wr: if opcode == FETCH_ADD {
            [address, 1, 0, key.into()]
        } else {
            [address, key.into(), 0, 0]
        },
        remote_srqn: 0,
        bind_mw: BindMw { mw: null(), rkey: 0, mr: null(), addr: 0, length: 0, mw_access_flags: 0 },
    }
}

pub(crate) fn by_lid() -> AhAttr {
    AhAttr { dlid: LID, port_num: 1, ..AhAttr::default() }
}

/// A queue pair of depth 4, with one completion queue of 7 entries.
pub(crate) struct Queue {
    pub qp: Box<Qp>,
    pub cq: Box<Cq>,
}

impl Queue {
    pub(crate) fn new(
        device: &Device,
        datagram: bool,
        srq: Option<&Srq>,
        channel: Option<&CompChannel>,
    ) -> Self {
        let cq = ibv_create_cq(device.context, 7, null_mut(), channel, 0).unwrap();
        let attr = QpInitAttr {
            qp_context: null_mut(),
            send_cq: &*cq,
            recv_cq: &*cq,
            srq: srq.map_or(null(), |srq| srq),
            cap: QpCap {
                max_send_wr: 4,
                max_recv_wr: 4,
                max_send_sge: 1,
                max_recv_sge: 1,
                max_inline_data: 64,
            },
            qp_type: if datagram { 4 } else { 2 },
            sq_sig_all: 0,
        };
        // SAFETY: the queues are alive.
        let qp = unsafe { ibv_create_qp(&device.pd, &attr) }.unwrap();
        let attr = QpAttr {
            qp_state: 1,
            port_num: 1,
            qp_access_flags: ALL_RIGHTS,
            qkey: QKEY,
            ..QpAttr::default()
        };
        assert_eq!(ibv_modify_qp(&qp, &attr, if datagram { 0x71 } else { 0x39 }), 0);
        if datagram {
            assert_eq!(ibv_modify_qp(&qp, &QpAttr { qp_state: 2, ..attr }, 1), 0);
            assert_eq!(ibv_modify_qp(&qp, &QpAttr { qp_state: 3, ..attr }, 0x1_0001), 0);
        }
        Self { qp, cq }
    }

    pub(crate) fn reliable(device: &Device) -> Self {
        Self::new(device, false, None, None)
    }

    pub(crate) fn connect_with(&self, peer: u32, change: impl FnOnce(&mut QpAttr)) {
        let mut attr = QpAttr {
            qp_state: 2,
            path_mtu: 5,
            dest_qp_num: peer,
            ah_attr: by_lid(),
            rnr_retry: 7,
            ..QpAttr::default()
        };
        change(&mut attr);
        assert_eq!(ibv_modify_qp(&self.qp, &attr, 0x12_9181), 0);
        assert_eq!(ibv_modify_qp(&self.qp, &QpAttr { qp_state: 3, ..attr }, 0x1_2e01), 0);
    }

    pub(crate) fn connect(&self, peer: &Self) {
        self.connect_with(peer.qp.qp_num, |_| {});
    }

    pub(crate) fn connected(near: &Device, far: &Device) -> (Self, Self) {
        let (near, far) = (Self::reliable(near), Self::reliable(far));
        near.connect(&far);
        far.connect(&near);
        (near, far)
    }

    pub(crate) fn try_post(&self, wr: &SendWr) -> i32 {
        // SAFETY: the tests keep what the request points to alive.
        unsafe { work::post_send(&self.qp, wr, &mut null()) }
    }

    pub(crate) fn post(&self, wr: &SendWr) {
        assert_eq!(self.try_post(wr), 0);
    }

    pub(crate) fn receive(&self, buffer: Sge) {
        let wr = RecvWr { wr_id: 9, next: null(), sg_list: &buffer, num_sge: 1 };
        // SAFETY: a chain of one.
        assert_eq!(unsafe { work::post_recv(&self.qp, &wr, &mut null()) }, 0);
    }

    /// A verbs call returns only when the adapter has done all that the call made possible.
    pub(crate) fn poll(&self) -> Option<Wc> {
        let mut completion = Wc::default();
        // SAFETY: there is room for one.
        (unsafe { work::poll_cq(&self.cq, 1, &mut completion) } == 1).then_some(completion)
    }
}

pub(crate) const ENTRY: u64 = 0x4000;

/// A KSM key's mailbox.
#[derive(Clone)]
pub(crate) struct Ksm {
    pub pd: u32,
    pub start: u64,
    pub length: u64,
    pub log_entry: u64,
    /// Key and address.
    pub entries: Vec<(u32, u64)>,
    pub byte_count: u64,
    /// The bits `a`, `rw`, `rr`, `lw` and `lr`, from the top.
    pub rights: u64,
    pub index: u64,
}

pub(crate) const TAG: u32 = 0x42;

impl Ksm {
    /// Entries of 16 KiB that map a region to itself.
    pub(crate) fn over(device: &Device, region: &Mr) -> Self {
        let addresses = (region.addr..region.addr + region.length).step_by(ENTRY as usize);
        Self {
            pd: device.pd.handle,
            start: region.addr,
            length: region.length,
            log_entry: 14,
            entries: addresses.map(|address| (region.lkey, address)).collect(),
            byte_count: ENTRY,
            rights: 0x1f,
            index: 0,
        }
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let count = self.entries.len() as u64;
        let mut bytes = mailbox(
            272,
            &[
                (0, 16, 0x200),
                (0x48, 24, self.index),
                (0x91, 5, self.rights),
                (0x96, 2, 3),
                (0xa0, 24, 0xff_ffff),
                (0xb8, 8, TAG.into()),
                (0xe8, 24, self.pd.into()),
                (0x100, 64, self.start),
                (0x140, 64, self.length),
                (0x220, 32, count),
                (0x25b, 5, self.log_entry),
                (0x300, 32, count),
            ],
        );
        for &(key, address) in &self.entries {
            bytes.extend(mailbox(
                16,
                &[(0, 32, self.byte_count), (32, 32, key.into()), (64, 64, address)],
            ));
        }
        bytes
    }

    pub(crate) fn create(&self, device: &Device) -> (Box<DevxObject>, u32) {
        let (object, index) = device.create(&self.bytes()).unwrap();
        (object, index << 8 | TAG)
    }

    pub(crate) fn refusal(&self, device: &Device) -> Option<Refused> {
        device.create(&self.bytes()).err()
    }
}
