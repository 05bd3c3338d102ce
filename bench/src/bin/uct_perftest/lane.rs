//! What the UCT tests share: a connected interface, and keeping count of pending operations.

use std::collections::VecDeque;
use std::sync::Arc;

use ucp::Config;
use ucs::config::Size;
use ucs::time::Spin;
use ucs::{Error, Result, Status, error};
use uct::{
    Access, Endpoint, Event, Interface, InterfaceParams, IoVec, LocalKey, MemoryDomain, Mode,
    Operation, Region, RegisterParams, Started, Ticket,
};

use crate::params::{Layout, Params, name_of};
use crate::peer::Peer;

/// Takes the events that carry data.
pub(crate) trait Sink {
    fn take(&mut self, event: Event<'_>) -> Result<()>;
}

pub(crate) struct Lane<S> {
    pub(crate) interface: Interface,
    pub(crate) endpoint: Endpoint,
    pub(crate) domain: Arc<dyn MemoryDomain>,
    pending: VecDeque<Ticket>,
    /// The zero-copy buffer, if the domain needs it registered.
    region: Option<Region>,
    /// Declared after the interface, so that memory in it outlives what may point there.
    pub(crate) sink: S,
}

/// Cuts `memory` into the segments of the -s list, less its first `skip` bytes.
pub(crate) fn segments(params: &Params, mut memory: IoVec, skip: usize) -> Vec<IoVec> {
    let mut segments: Vec<_> = params.sizes.iter().map(|&size| memory.split_to(size)).collect();
    segments[0].split_to(skip);
    segments
}

impl<S: Sink> Lane<S> {
    pub(crate) fn connect(
        params: &Params,
        peer: &mut Peer<'_>,
        config: &Config,
        sink: S,
    ) -> Result<Self> {
        let found = uct::discover(&config.uct, &uct::components(&config.uct))?.resources;
        let wanted = |name: &String| params.device.as_ref().is_none_or(|device| device == name);
        let Some(resource) = found.iter().find(|resource| wanted(&resource.device.name)) else {
            let devices: Vec<_> =
                found.iter().map(|resource| resource.device.to_string()).collect();
            return Err(error!(NoDevice, "-d names none of {}", devices.join(", ")));
        };
        let mut interface = resource.open(&InterfaceParams::default())?;
        let endpoint = interface.connect(&peer.swap(interface.address())?);
        let endpoint = endpoint
            .map_err(|why| why.context(format_args!("connecting over {}", resource.device)))?;
        Ok(Self {
            interface,
            endpoint,
            domain: resource.domain.clone(),
            pending: VecDeque::new(),
            region: None,
            sink,
        })
    }

    /// The local keys of the segments of a zero-copy test in the sink's `buffer`.
    pub(crate) fn register(
        &mut self,
        params: &Params,
        buffer: fn(&mut S) -> &mut [u8],
    ) -> Result<Vec<LocalKey>> {
        if params.send_layout != Layout::Zcopy || !self.domain.query().local_keys {
            return Ok(Vec::new());
        }
        let mut wanted = RegisterParams::from(Access::empty());
        wanted.local_write = true;
        // SAFETY: peers get no access, and the sink outlives the region and never moves its buffer.
        #[allow(unsafe_code)]
        let region = unsafe { self.domain.register(buffer(&mut self.sink).into(), wanted) }?;
        Ok(vec![self.region.insert(region).local_key(); params.sizes.len()])
    }

    /// Fails unless the transport can do `operation` as `params` ask, on `len` bytes.
    pub(crate) fn check_limits(
        &self,
        params: &Params,
        operation: Operation,
        len: usize,
    ) -> Result<()> {
        let is_zcopy = params.send_layout == Layout::Zcopy;
        let Mode { max, .. } = if is_zcopy { operation.zcopy } else { operation.copy };
        let max_iov = self.interface.capabilities().max_iov;
        let (device, test) = (self.interface.device(), name_of(params.test));
        let test = format!("{test} with -D {}", name_of(params.send_layout));
        if max == 0 {
            Err(error!(Unsupported, "{device} does not support {test}"))
        } else if len > max {
            Err(error!(
                ExceedsLimit,
                "-s is over the {} bytes that {device} allows for {test}",
                Size(max)
            ))
        } else if is_zcopy && params.sizes.len() > max_iov {
            Err(error!(ExceedsLimit, "-s has over the {max_iov} segments that {device} allows"))
        } else {
            Ok(())
        }
    }

    #[inline]
    pub(crate) fn progress(&mut self) -> Result<usize> {
        let mut failure = None;
        let count = self.interface.progress(|event| match event {
            Event::Completed { endpoint, through } if endpoint == self.endpoint => {
                self.pending.drain(..self.pending.partition_point(|&ticket| ticket <= through));
            }
            Event::Closed { error, .. } => drop(failure.get_or_insert(error)),
            event => {
                if let Err(error) = self.sink.take(event) {
                    failure.get_or_insert(error);
                }
            }
        });
        failure.map_or(Ok(count), Err)
    }

    #[inline(always)]
    pub(crate) fn wait(
        &mut self,
        peer: &mut Peer<'_>,
        mut done: impl FnMut(&Self) -> bool,
    ) -> Result<()> {
        let mut spin = Spin::default();
        while !done(self) {
            if self.progress()? > 0 {
                spin = Spin::default();
            }
            peer.idle(&mut spin)?;
        }
        Ok(())
    }

    /// Starts `operation`, making progress for as long as the transport pushes back.
    #[inline(always)]
    pub(crate) fn start(
        &mut self,
        peer: &mut Peer<'_>,
        mut operation: impl FnMut(&mut Interface, Endpoint, &mut S) -> Result<Started, Status>,
    ) -> Result<Started> {
        let mut spin = Spin::default();
        loop {
            match operation(&mut self.interface, self.endpoint, &mut self.sink) {
                Ok(started) => {
                    if let Started::Pending(ticket) = started {
                        self.pending.push_back(ticket);
                    }
                    return Ok(started);
                }
                // Progress delivers the cause of the second.
                Err(Status::NoResource | Status::NotConnected) => self.progress()?,
                Err(status) => return Err(Error::from(status).context(self.interface.device())),
            };
            peer.idle(&mut spin)?;
        }
    }

    /// Waits until fewer than `limit` operations are pending.
    #[inline(always)]
    pub(crate) fn wait_below(&mut self, peer: &mut Peer<'_>, limit: usize) -> Result<()> {
        self.wait(peer, |lane| lane.pending.len() < limit)
    }

    pub(crate) fn flush(&mut self, peer: &mut Peer<'_>) -> Result<()> {
        let _ = self.start(peer, |interface, endpoint, _| interface.flush(endpoint))?;
        self.wait_below(peer, 1)
    }
}
