//! An open adapter: what its memory domain and its transports share.
#![allow(unsafe_code)]

use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use rdma_core_sys::*;
use rustc_hash::FxHashMap;
use ucs::{Result, error, log};

use super::IbConfig;
use super::mlx5::{Direct, Mlx5Queues};
use super::port::{Port, PortAddress};
use super::rc::{Beacon, Rc, VerbsQueues};
use super::verbs::{Context, MemoryRegion, ProtectionDomain};
use crate::interface::AnyTransport;
use crate::{
    Access, Device, DomainAttributes, Interface, InterfaceParams, IoVec, RegisterParams, Scope,
};

pub(super) const RC_VERBS: &str = "rc_verbs";
pub(crate) const RC_MLX5: &str = "rc_mlx5";

pub(crate) struct Adapter {
    pub(crate) pd: Arc<ProtectionDomain>,
    pub(crate) config: IbConfig,
    /// Set while its domain is opened, if it offers rc_mlx5.
    pub(super) direct: OnceLock<Direct>,
    /// The ports that were active when it was opened.
    ports: Vec<u8>,
    beacons: Mutex<FxHashMap<(u8, PortAddress), Arc<Beacon>>>,
}

impl Adapter {
    pub(crate) fn new(context: Arc<Context>, config: &IbConfig) -> Result<Arc<Self>> {
        let is_active = |&port: &u8| context.port(port).is_ok_and(|p| p.state == IBV_PORT_ACTIVE);
        let ports: Vec<_> = (1..=context.limits().phys_port_cnt).filter(is_active).collect();
        if ports.is_empty() {
            return Err(error!(NoDevice, "none of its ports is active"));
        }
        Ok(Arc::new(Self {
            pd: ProtectionDomain::new(&context)?,
            config: config.clone(),
            direct: OnceLock::new(),
            ports,
            beacons: Mutex::default(),
        }))
    }

    pub(crate) fn context(&self) -> &Arc<Context> {
        self.pd.context()
    }

    /// What every kind of domain can do.
    pub(crate) fn domain_attributes(&self) -> DomainAttributes {
        DomainAttributes {
            name: self.context().name().into(),
            allocates: true,
            registers: true,
            local_keys: true,
            // An estimate: two system calls that each wait for the adapter's firmware.
            registration_ns: 30_000.0,
            ..Default::default()
        }
    }

    fn port_name(&self, port: u8) -> String {
        format!("{}:{port}", self.context().name())
    }

    pub(crate) fn devices(&self) -> Vec<Device> {
        let sysfs = self.context().device_directory();
        let device = |(transport, &port)| Device {
            sysfs: sysfs.clone(),
            ..Device::new(transport, self.port_name(port), Scope::Network)
        };
        let transports = self.direct.get().map(|_| RC_MLX5).into_iter().chain([RC_VERBS]);
        transports.flat_map(|name| std::iter::repeat(name).zip(&self.ports)).map(device).collect()
    }

    pub(crate) fn open_interface(
        self: &Arc<Self>,
        device: &Device,
        _params: &InterfaceParams,
    ) -> Result<Interface> {
        let number = self.ports.iter().find(|&&port| self.port_name(port) == device.name);
        let direct = self.direct.get().filter(|_| device.transport == RC_MLX5);
        let Some(&number) = number.filter(|_| device.transport == RC_VERBS || direct.is_some())
        else {
            return Err(error!(NoDevice, "{} has no such device", self.context().name()));
        };
        let port = Port::open(self, number)?;
        if let Some(direct) = direct {
            let rc = Rc::new(self, port.clone(), Mlx5Queues::new(self, direct, &port)?)?;
            return Ok(Interface::of(
                device,
                rc.capabilities(),
                AnyTransport::RcMlx5(Box::new(rc)),
            ));
        }
        let rc = Rc::new(self, port.clone(), VerbsQueues::new(self, &port)?)?;
        Ok(Interface::of(device, rc.capabilities(), AnyTransport::RcVerbs(Box::new(rc))))
    }

    /// The port's beacon, which is started for its first interface.
    pub(super) fn beacon(&self, port: &Port) -> Result<Arc<Beacon>> {
        let mut beacons = self.beacons.lock().unwrap_or_else(PoisonError::into_inner);
        Ok(match beacons.entry((port.number, port.address)) {
            Entry::Occupied(running) => running.get().clone(),
            Entry::Vacant(place) => place.insert(Arc::new(Beacon::start(&self.pd, port)?)).clone(),
        })
    }

    /// The `IBV_ACCESS_*` flags that give what `params` ask and no more.
    pub(crate) fn access_flags(&self, params: &RegisterParams) -> u32 {
        let (mut flags, mut operations) =
            (0, IBV_ODP_SUPPORT_SEND | IBV_ODP_SUPPORT_READ | IBV_ODP_SUPPORT_WRITE);
        if params.access.contains(Access::READ) {
            flags |= IBV_ACCESS_REMOTE_READ;
        }
        if params.access.contains(Access::WRITE) {
            flags |= IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_LOCAL_WRITE;
        }
        if params.access.contains(Access::ATOMIC) && self.has_atomics() {
            flags |= IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_LOCAL_WRITE;
            operations |= IBV_ODP_SUPPORT_ATOMIC;
        }
        if params.local_write {
            flags |= IBV_ACCESS_LOCAL_WRITE;
        }
        let can_page = self.context().on_demand_operations() & operations == operations
            && self.direct.get().is_none_or(Direct::resolves_page_faults);
        if params.on_demand && params.dmabuf.is_none() && can_page {
            flags |= IBV_ACCESS_ON_DEMAND;
        }
        flags
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.context().limits().atomic_cap != IBV_ATOMIC_NONE
    }

    /// Registers `memory`, which is not empty, as one region with `extra` access flags.
    ///
    /// # Safety
    /// As for [`MemoryDomain::register`](crate::MemoryDomain::register).
    pub(crate) unsafe fn register(
        &self,
        memory: IoVec,
        params: &RegisterParams,
        extra: u32,
    ) -> Result<MemoryRegion> {
        let flags = self.access_flags(params) | extra;
        // SAFETY: the flags allow no more than the caller has vouched for.
        let region = unsafe { self.pd.register(memory, flags, params.dmabuf) }?;
        if flags & IBV_ACCESS_ON_DEMAND != 0
            && self.config.prefetch
            && let Err(why) = region.prefetch(flags & IBV_ACCESS_LOCAL_WRITE != 0)
        {
            log!(Diag, "pages will be mapped as they are used: {why}");
        }
        Ok(region)
    }
}
