//! The `cma` transport: put and get by cross-memory attach, the kernel's copy between processes.
//!
//! The kernel would let us at all of a peer's memory. Each operation therefore first reads the
//! key's entry in the owner's [`Table`], which also proves that the process id still names the
//! owner, and a get reads it again afterwards.
#![allow(unsafe_code)]

mod table;

use std::sync::Arc;

use rustix::io::Errno;
use rustix::process::{PTracer, set_ptracer};
use smallvec::SmallVec;
use table::{Entry, Table};
use ucs::codec::Field;
use ucs::cost::Cost;
use ucs::envelope::Format;
use ucs::slab::Slab;
use ucs::sys::Namespace;
use ucs::{Error, Result, Status, error};

use crate::interface::AnyTransport;
use crate::memory::Target;
use crate::{
    Access, Allocation, Capabilities, Component, Device, DomainAttributes, Endpoint, Interface,
    InterfaceParams, IoVec, MemoryDomain, Mode, Operation, Region, RegisterParams, RemoteKey,
    Route, Scope, Segments, Started, Transport,
};

const NAME: &str = "cma";
pub(crate) const ADDRESS: Format = Format { name: "cma address", magic: *b"UAc", version: 1 };
pub(crate) const KEY: Format = Format { name: "cma key", magic: *b"UKc", version: 1 };

/// Below the 2 GiB at which the kernel cuts a transfer short, so a short one means a fault.
const MAX_TRANSFER: usize = 1 << 30;
const MAX_IOV: usize = 64;

ucs::settings! {
    /// The settings of the `cma` transport.
    pub struct CmaConfig {
        /// Lets every process of this user trace this one. Where the Yama security module is on
        /// (kernel.yama.ptrace_scope = 1), peers can use cma only with this. Without it, their
        /// messages take another path.
        "CMA_ALLOW_PTRACE" allow_ptrace: bool = "n",
    }
}

ucs::record! {
    pub(crate) struct Address {
        namespace: Namespace,
        pid: u32,
        table: u64,
        table_id: u128,
    }
}

impl Address {
    fn own(table: &Table) -> Self {
        let (namespace, pid) = (Namespace::pid(), std::process::id());
        Self { namespace, pid, table: table.address(), table_id: table.id() }
    }

    /// Copies between our memory and the peer's. Anything short of all of it is an error.
    ///
    /// # Safety
    /// `local` is valid for the direction. A write goes only where the peer has allowed it.
    unsafe fn transfer(&self, write: bool, local: &[IoVec], remote: &[IoVec]) -> Result<(), Errno> {
        let call = if write { libc::process_vm_writev } else { libc::process_vm_readv };
        let (ours, theirs) = (local.as_ptr().cast(), remote.as_ptr().cast());
        // SAFETY: `IoVec` is laid out as `iovec`, and the caller vouches for the ranges.
        let copied =
            unsafe { call(self.pid as _, ours, local.len() as _, theirs, remote.len() as _, 0) };
        match usize::try_from(copied) {
            Ok(copied) if copied == IoVec::total_len(local) => Ok(()),
            Ok(_) => Err(Errno::FAULT),
            Err(_) => {
                Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO))
            }
        }
    }

    fn read(&self, address: u64, into: &mut [u8]) -> Result<(), Errno> {
        let remote = remote_range(address, into.len());
        // SAFETY: `into` is a live mutable slice.
        unsafe { self.transfer(false, &[into.into()], &[remote]) }
    }

    /// Succeeds if we may read the process, and it is still the one that gave this address.
    fn probe(&self) -> Result<()> {
        let (pid, mut id) = (self.pid, [0; u128::SIZE]);
        match self.read(self.table, &mut id).and_then(|()| Table::exists_in(pid, self.table)) {
            Ok(true) if u128::from_le_bytes(id) == self.table_id => Ok(()),
            Ok(_) | Err(Errno::FAULT | Errno::SRCH) => {
                Err(error!(Unreachable, "process {pid} has exited or closed its cma domain"))
            }
            Err(errno) => {
                let action = format!("reading process {pid} (see UCX_CMA_ALLOW_PTRACE)");
                Err(Error::os(action, errno).with_status(Status::Unreachable))
            }
        }
    }
}

fn remote_range(address: u64, len: usize) -> IoVec {
    IoVec { base: std::ptr::with_exposed_provenance_mut(address as usize), len }
}

fn status_of(errno: Errno) -> Status {
    match errno {
        Errno::SRCH => Status::ConnectionReset,
        Errno::FAULT => Status::InvalidAddress,
        Errno::NOMEM => Status::NoMemory,
        _ => Status::Unreachable,
    }
}

impl Component for CmaConfig {
    fn transports(&self) -> &[&'static str] {
        &[NAME]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let table = Table::new()?;
        Address::own(&table).probe()?;
        if self.allow_ptrace {
            // Fails only without Yama, where nothing needs allowing.
            let _ = set_ptracer(PTracer::Any);
        }
        Ok(vec![Arc::new(CmaDomain(table))])
    }
}

struct CmaDomain(Arc<Table>);

// SAFETY: it describes itself truly, and its regions are as they were asked for.
unsafe impl MemoryDomain for CmaDomain {
    fn query(&self) -> DomainAttributes {
        DomainAttributes {
            name: NAME.into(),
            allocates: true,
            registers: true,
            mappable: false,
            registration_ns: 150.0,
            late_writes: true,
            ..DomainAttributes::default()
        }
    }

    fn devices(&self) -> Vec<Device> {
        vec![Device::new(NAME, "memory", Scope::Host)]
    }

    fn open_interface(&self, device: &Device, _: &InterfaceParams) -> Result<Interface> {
        // Cost: `uct_perftest --pair -x cma -t get_bw -D zcopy`.
        let mode = Mode { max: MAX_TRANSFER, cost: Cost::with_bandwidth(2000.0, 6.0) };
        let operation = Operation { copy: mode, zcopy: mode };
        let capabilities = Capabilities {
            put: operation,
            get: operation,
            max_iov: MAX_IOV,
            one_sided: true,
            ..Capabilities::default()
        };
        let transport =
            Cma { own: Address::own(&self.0), _table: self.0.clone(), peers: Slab::default() };
        Ok(Interface::of(device, capabilities, AnyTransport::Cma(transport)))
    }

    fn allocate(&self, len: usize, access: Access) -> Result<Allocation> {
        self.0.allocate(len, access)
    }

    unsafe fn register(&self, memory: IoVec, params: RegisterParams) -> Result<Region> {
        // SAFETY: the caller makes the same promise.
        unsafe { self.0.register(memory, params.access) }
    }

    fn unpack_key(&self, packed: &[u8]) -> Result<RemoteKey> {
        Ok(RemoteKey { extent: KEY.unpack(packed)?, target: Target::Token })
    }
}

pub(crate) struct Cma {
    own: Address,
    /// Our address points into it.
    _table: Arc<Table>,
    peers: Slab<Address>,
}

impl Cma {
    fn reachable(&self, address: &[u8]) -> Result<Address> {
        let peer: Address = ADDRESS.unpack(address)?;
        self.own.namespace.check_shared_with(peer.namespace, "PID").map(|()| peer)
    }

    /// The peer, and the entry in its table that confirms `key`.
    fn authorize(&self, endpoint: Endpoint, key: &RemoteKey) -> Result<(&Address, Entry), Status> {
        let peer = self.peers.get(endpoint.0).ok_or(Status::NotConnected)?;
        let mut entry = Entry::default();
        peer.read(Entry::address(peer.table, &key.extent), entry.bytes()).map_err(status_of)?;
        if entry.confirms(&key.extent) { Ok((peer, entry)) } else { Err(Status::InvalidAddress) }
    }
}

// SAFETY: every operation completes before it returns, and keeps no pointer.
unsafe impl Transport for Cma {
    fn address(&self) -> Vec<u8> {
        ADDRESS.pack(&self.own)
    }

    fn reach(&self, address: &[u8]) -> Result<Route> {
        self.reachable(address).map(|_| Route::Direct)
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let peer = self.reachable(address)?;
        peer.probe()?;
        Ok(Endpoint(self.peers.insert(peer)))
    }

    fn close(&mut self, endpoint: Endpoint) {
        self.peers.remove(endpoint.0);
    }

    fn check(&mut self, endpoint: Endpoint) -> Result<(), Status> {
        self.peers.get(endpoint.0).map(drop).ok_or(Status::NotConnected)
    }

    fn put(
        &mut self,
        endpoint: Endpoint,
        data: &[u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        // SAFETY: `data` outlives the call, within which the operation completes.
        unsafe { self.put_zcopy(endpoint, (&[data.into()]).into(), key, offset) }
    }

    unsafe fn put_zcopy(
        &mut self,
        endpoint: Endpoint,
        source: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let (peer, _) = self.authorize(endpoint, key)?;
        let remote = remote_range(key.start() + offset, IoVec::total_len(&source));
        // SAFETY: the caller vouches for `source`, and the peer's table has confirmed the key
        // that the interface checked the range and the right against.
        unsafe { peer.transfer(true, &source, &[remote]) }.map_err(status_of)?;
        Ok(Started::Done)
    }

    fn get(
        &mut self,
        endpoint: Endpoint,
        data: &mut [u8],
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        // SAFETY: `data` outlives the call, within which the operation completes.
        unsafe { self.get_zcopy(endpoint, (&[data.into()]).into(), key, offset) }
    }

    unsafe fn get_zcopy(
        &mut self,
        endpoint: Endpoint,
        destination: Segments<'_>,
        key: &RemoteKey,
        offset: u64,
    ) -> Result<Started, Status> {
        let (peer, mut entry) = self.authorize(endpoint, key)?;
        let mut local = SmallVec::<[IoVec; MAX_IOV + 1]>::from_slice(&destination);
        local.push(entry.bytes().into());
        let remote = [
            remote_range(key.start() + offset, IoVec::total_len(&destination)),
            remote_range(Entry::address(peer.table, &key.extent), size_of::<Entry>()),
        ];
        // SAFETY: the caller vouches for `destination`, and `entry` outlives the call.
        unsafe { peer.transfer(false, &local, &remote) }.map_err(status_of)?;
        if entry.confirms(&key.extent) { Ok(Started::Done) } else { Err(Status::InvalidAddress) }
    }
}
