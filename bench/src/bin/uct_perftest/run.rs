//! The loop that every test shares: warm up, meet, time the iterations, meet again.

use ucp::{Config, NameList, Settings};
use ucs::{Result, error};

use crate::meter::{Figures, Meter};
use crate::params::{Family, Params};
use crate::peer::{Peer, Role};
use crate::{am, protocol, rma};

/// One side of a test. Messages are numbered from 1, through the warm-up and on.
pub(crate) trait Exchange {
    /// Starts message `number`, waiting first if too many are outstanding.
    fn send(&mut self, peer: &mut Peer<'_>, number: u64) -> Result<()>;

    /// Waits for message `number`. None after `last` will come in this phase.
    fn receive(&mut self, _peer: &mut Peer<'_>, _number: u64, _last: u64) -> Result<()> {
        Ok(())
    }

    /// Waits until all up to `last` have arrived, so that the time covers them.
    fn finish(&mut self, peer: &mut Peer<'_>, last: u64) -> Result<()>;

    fn progress(&mut self) -> Result<usize>;

    /// Whether the receiving side of a one-way test takes part in each iteration.
    fn has_active_receiver(&self) -> bool {
        true
    }

    /// Checks what can be checked only when both sides have finished.
    fn conclude(&mut self, _role: Role, _last: u64) -> Result<()> {
        Ok(())
    }
}

pub(crate) struct Run<'a> {
    pub(crate) params: &'a Params,
    pub(crate) peer: Peer<'a>,
    pub(crate) rank: f64,
    /// Called about ten times a second while the timed phase runs.
    pub(crate) on_tick: &'a mut dyn FnMut(&mut Meter) -> Result<()>,
}

impl Run<'_> {
    /// Sets the test up and runs it.
    pub(crate) fn execute(mut self, mut config: Config) -> Result<Figures> {
        self.params.check()?;
        if let Some(transport) = &self.params.transport {
            config.set("TLS", transport).map_err(|error| error.context("-x"))?;
        }
        if let Some(device) = self.params.device.as_ref().filter(|&device| device != "memory") {
            if !config.uct.net_devices.allows(|name| name == device) {
                return Err(error!(
                    NoDevice,
                    "-d {device} is ruled out by UCX_NET_DEVICES or --pair"
                ));
            }
            config.uct.net_devices = NameList::Only(vec![device.clone()]);
        }
        match self.params.test.family() {
            Family::Registration => unreachable!("the check refuses it"),
            Family::Am => am::run(&mut self, &config),
            Family::Put | Family::Get | Family::Atomic => rma::run(&mut self, &config),
            _ => protocol::run(&mut self, config),
        }
    }

    pub(crate) fn measure(&mut self, exchange: &mut impl Exchange) -> Result<Figures> {
        let (warmup, last) = (self.params.warmup, self.params.warmup + self.params.iterations);
        self.phase(exchange, 0, warmup)?;
        let figures = self.phase(exchange, warmup, last)?;
        self.peer.barrier(|| exchange.progress())?;
        exchange.conclude(self.peer.role, last)?;
        // Neither side reports success before the other has checked what it got.
        self.peer.barrier(|| exchange.progress())?;
        Ok(figures)
    }

    #[inline(never)]
    fn phase(&mut self, exchange: &mut impl Exchange, done: u64, last: u64) -> Result<Figures> {
        let (ping_pong, role) = (self.params.test.is_ping_pong(), self.peer.role);
        let has_receiver = ping_pong || exchange.has_active_receiver();
        let (sends_first, sends_second) = (role != Role::Server, role == Role::Server && ping_pong);
        let receives = has_receiver && (ping_pong || role != Role::Client);
        let is_timed = last > self.params.warmup;

        Meter::calibrate();
        self.peer.barrier(|| exchange.progress())?;
        let mut meter = Meter::start(self.params, self.rank);
        if done == last || !(sends_first || receives) {
            return Ok(meter.row());
        }
        for number in (done..last).map(|before| before + 1) {
            if sends_first {
                exchange.send(&mut self.peer, number)?;
            }
            if receives {
                exchange.receive(&mut self.peer, number, last)?;
            }
            if sends_second {
                exchange.send(&mut self.peer, number)?;
            }
            if meter.count() {
                // A thread that has finished cannot see that the others have not.
                if !has_receiver || self.params.ucp.threads > 1 {
                    self.peer.reassure()?;
                }
                if is_timed {
                    (self.on_tick)(&mut meter)?;
                }
            }
        }
        exchange.finish(&mut self.peer, last)?;
        Ok(meter.row())
    }
}
