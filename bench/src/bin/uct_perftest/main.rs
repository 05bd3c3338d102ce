//! Measures latency, bandwidth and message rate, with the flags and output of `ucx_perftest`.

mod am;
mod batch;
mod cli;
mod control;
mod lane;
mod mem_reg;
mod meter;
mod params;
mod pattern;
mod peer;
mod plot;
mod protocol;
mod report;
mod rma;
mod run;
mod survey;
mod threads;

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use batch::Case;
use clap::Parser;
use cli::Flags;
use control::{Control, GREETING_TIMEOUT, Note, STALL_TIMEOUT, not_a_peer};
use meter::{Figures, Meter};
use params::Params;
use peer::{Peer, Role};
use report::{Report, print_description};
use run::Run;
use rustix::thread::{CpuSet, sched_setaffinity};
use ucp::{Config, NameList, Settings};
use ucs::{OsContext, Result, error};

fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        if cpu >= CpuSet::MAX_CPU {
            return Err(error!(InvalidParam, "-c {cpu}: there is no such processor"));
        }
        set.set(cpu);
    }
    if cpus.is_empty() {
        return Ok(());
    }
    sched_setaffinity(None, &set).doing(format_args!("-c: moving to processors {cpus:?}"))
}

/// The side that chooses the tests and reports them.
pub(crate) struct Client<'a> {
    pub(crate) flags: &'a Flags,
    /// As the environment has it, and as the next test is to use it.
    given_config: Config,
    pub(crate) config: Config,
    control: Option<Control>,
}

impl Client<'_> {
    /// Runs a test against the peer or, if `alone`, against this process.
    pub(crate) fn run(
        &mut self,
        params: &Params,
        alone: bool,
        on_tick: &mut dyn FnMut(&mut Meter) -> Result<()>,
    ) -> Result<Figures> {
        let (rank, config) = (self.flags.rank, self.config.clone());
        let Some(control) = self.control.as_mut().filter(|_| !alone) else {
            return Run { params, peer: Peer::new(None, Role::Both), rank, on_tick }
                .execute(config);
        };
        let result = control.send(&Note::run(params)).and_then(|()| {
            Run { params, peer: Peer::new(Some(control), Role::Client), rank, on_tick }
                .execute(config)
        });
        result.map_err(|error| control.share_failure(error))
    }

    /// Sets the devices for tests on `transport`.
    pub(crate) fn choose_devices(&mut self, transport: Option<&str>) {
        if self.flags.pair {
            self.config = keep_to_host(self.given_config.clone(), transport);
        }
    }

    /// A transport that stays inside one process has no use for a peer.
    pub(crate) fn is_alone_in(&self, params: &Params) -> bool {
        self.flags.loopback || (self.flags.pair && params.transport.as_deref() == Some("self"))
    }

    /// Starts the peer of `--pair`, in place of one that has failed.
    pub(crate) fn restart_peer(&mut self) -> Result<()> {
        self.control = Some(Control::spawn_peer(self.flags.cpus.last().copied())?);
        Ok(())
    }
}

/// The settings of `--pair`: loopback, and the RDMA ports if `transport` or `UCX_TLS` asks for them
/// by name. An adapter keeps what it sends to itself off the wire.
fn keep_to_host(mut config: Config, transport: Option<&str>) -> Config {
    let (mut asked, mut devices) = (config.uct.clone(), vec!["lo".to_string()]);
    // A bad name is reported when the test runs.
    let _ = transport.map(|transport| asked.set("TLS", transport));
    if matches!(asked.transports, NameList::Only(_)) {
        let found = uct::discover(&asked, &uct::components(&asked)).unwrap_or_default().resources;
        let (ports, others): (Vec<_>, Vec<_>) =
            found.iter().partition(|r| r.domain.query().local_keys);
        if !ports.is_empty() && others.iter().all(|other| other.device.scope != uct::Scope::Network)
        {
            devices.clear();
        }
        devices.extend(ports.iter().map(|port| port.device.name.clone()));
    }
    config.uct.net_devices = NameList::Only(devices);
    config
}

fn serve(control: &mut Control, flags: &Flags, config: &Config) -> Result<()> {
    let mut timeout = if flags.serve_parent { Duration::MAX } else { GREETING_TIMEOUT };
    loop {
        let params = match control.receive(timeout)? {
            Note::Run { params, .. } => params,
            Note::Quit => return Ok(()),
            _ => return Err(not_a_peer("it asked for no test")),
        };
        if flags.verify && !params.verify {
            return Err(error!(
                InvalidParam,
                "the server has --verify, so the client needs it too"
            ));
        }
        print_description(&params)?;
        let config = match flags.serve_parent {
            true => keep_to_host(config.clone(), params.transport.as_deref()),
            false => config.clone(),
        };
        let peer = Peer::new(Some(control), Role::Server);
        Run { params: &params, peer, rank: flags.rank, on_tick: &mut |_| Ok(()) }
            .execute(config)?;
        timeout = timeout.max(STALL_TIMEOUT);
    }
}

fn run_server(flags: &Flags, config: &Config) -> Result<()> {
    let mut control = if flags.serve_parent {
        Control::to_parent()?
    } else {
        Control::accept(flags.port, flags.ipv6, &mut std::io::stdout())?
    };
    let served = pin(&flags.cpus).and_then(|()| serve(&mut control, flags, config));
    served.map_err(|error| control.share_failure(error))
}

/// Runs `cases` in turn, until one fails.
fn run_cases(client: &mut Client<'_>, cases: &[Case]) -> Result<()> {
    let flags = client.flags;
    let mut report = Report::new(flags, &cases[0]);
    let ran = cases.iter().try_for_each(|case @ Case { names, params }| {
        if flags.server.is_none() && names.is_empty() && !flags.csv && !flags.json {
            print_description(params)?;
        }
        client.choose_devices(params.transport.as_deref());
        report.begin(case);
        match client.run(params, client.is_alone_in(params), &mut |meter| report.tick(meter)) {
            Ok(figures) => report.finish(figures),
            Err(error) if names.is_empty() => Err(error),
            Err(error) => Err(error.context(names.join("/"))),
        }
    });
    ran.and(report.close())
}

fn run_client(flags: &Flags, config: Config) -> Result<()> {
    let is_survey = flags.pair && flags.test.is_none() && flags.batches.is_empty();
    let cases = if is_survey { Vec::new() } else { batch::cases(flags)? };
    flags.plot.as_deref().map(plot::check_writable).transpose()?;
    let mut client = Client { flags, given_config: config.clone(), config, control: None };
    let mut cpus = &flags.cpus[..];
    if let Some(server) = &flags.server {
        client.control = Some(Control::connect(server, flags.port, flags.ipv6)?);
    } else if flags.pair {
        client.restart_peer()?;
        cpus = &cpus[..cpus.len().saturating_sub(1).max(cpus.len().min(1))];
    }
    pin(cpus)?;

    if is_survey || flags.sweep {
        survey::run(&mut client, &cases)?;
    } else {
        run_cases(&mut client, &cases)?;
    }
    client.control.map_or(Ok(()), |mut control| control.send(&Note::Quit))
}

fn run(flags: &Flags) -> Result<()> {
    let config = Config::from_env()?;
    if flags.test == Some(params::Test::MemReg) && flags.batches.is_empty() && !flags.sweep {
        flags.check_layer(params::Test::MemReg)?;
        return pin(&flags.cpus).and_then(|()| mem_reg::run(flags, config.uct));
    }
    if flags.server.is_some() || flags.pair || flags.loopback {
        run_client(flags, config)
    } else {
        run_server(flags, &config)
    }
}

fn main() -> ExitCode {
    let mut flags = Flags::parse();
    flags.pair |= flags.sweep && flags.server.is_none() && !flags.loopback;
    let Err(error) = run(&flags) else { return ExitCode::SUCCESS };
    // A parent reports its peer's failure itself.
    if !flags.serve_parent {
        let _ = writeln!(std::io::stderr(), "uct_perftest: {error}");
    }
    ExitCode::FAILURE
}
