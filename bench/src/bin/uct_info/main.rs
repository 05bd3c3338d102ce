//! Lists the memory domains, transports, settings and protocols of this host.

mod doctor;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::Parser;
use ucs::config::{Settings, Size};
use ucs::{OsContext, Result, error};
use uct::{AtomicOps, Capabilities, Discovery, InterfaceParams, Mode};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// Lists what ucr can use on this host, and how it is configured.
#[derive(Parser)]
#[command(name = "uct_info", version, arg_required_else_help = true)]
struct Flags {
    /// List memory domains, transports and capabilities, as UCX_TLS and UCX_NET_DEVICES allow
    #[arg(short)]
    devices: bool,
    /// List the settings, with their help and present values
    #[arg(short, short_alias = 'f')]
    config: bool,
    /// Show the lanes and protocols of an endpoint to a second worker of this host
    #[arg(short)]
    endpoint: bool,
    /// The features that ucx_info would ask for. A context has them all, and only w changes it
    #[arg(short = 'u', value_name = "FEATURES", requires = "endpoint", value_parser = parse_features)]
    features: Option<String>,
    /// Check locked memory, CMA, userfaultfd, RDMA devices and interfaces, and say what each
    /// finding costs and how to mend it
    #[arg(long)]
    doctor: bool,
    /// Be the second process of the doctor's CMA check
    #[arg(long, hide = true, exclusive = true)]
    read_parent: bool,
}

fn parse_features(text: &str) -> Result<String, &'static str> {
    let is_known = text.chars().all(|letter| "artsmxwe".contains(letter));
    is_known.then(|| text.into()).ok_or("it takes the letters a, r, t, s, m, x, w and e")
}

fn describe_endpoint(config: &ucp::Config, wakeup: bool) -> Result<String> {
    let worker = || ucp::Context::new(config.clone())?.worker_builder().with_wakeup(wakeup).build();
    let (ours, theirs) = (worker()?, worker()?);
    // With only a transport that stays inside one worker, that is the endpoint there is.
    let endpoint = ours.connect(theirs.address()).or_else(|why| {
        ucs::log!(Warn, "showing an endpoint to the same worker, as {why}");
        ours.connect(ours.address()).map_err(|_| why)
    })?;
    let (flush, start) = (endpoint.flush(), Instant::now());
    while !flush.wait_for(Duration::ZERO) {
        theirs.progress();
        if start.elapsed() > CONNECT_TIMEOUT {
            return Err(error!(TimedOut, "the endpoint did not connect in {CONNECT_TIMEOUT:?}"));
        }
    }
    flush.wait().map(|()| endpoint.describe())
}

fn print_capabilities(out: &mut impl Write, lane: &Capabilities) -> io::Result<()> {
    let mut line = |name: &str, value: String| writeln!(out, "    {name:<14}{value}");
    let mode = |Mode { max, cost, .. }| match max {
        0 => "no".to_string(),
        _ => format!("up to {}, {:.0} ns + {:.1} GB/s", Size(max), cost.fixed, 1.0 / cost.per_byte),
    };
    for (name, operation) in [("am", lane.am), ("put", lane.put), ("get", lane.get)] {
        line(&format!("{name} bcopy"), mode(operation.copy))?;
        line(&format!("{name} zcopy"), mode(operation.zcopy))?;
    }
    if lane.am.zcopy.max > 0 {
        line("am header", format!("up to {}", lane.max_header))?;
    }
    line("iov", format!("up to {}", Size(lane.max_iov)))?;
    let names = |ops: AtomicOps| match ops.iter_names().map(|(name, _)| name).collect::<Vec<_>>() {
        names if names.is_empty() => "no".to_string(),
        names => names.join(", ").to_lowercase(),
    };
    line("atomics 32", names(lane.atomics32))?;
    line("atomics 64", names(lane.atomics64))?;
    if lane.adapter_atomics {
        line("atomics by", "the adapter, so not atomic with a processor's".into())?;
    }
    line(
        "one-sided",
        if lane.one_sided { "yes" } else { "no, the target must make progress" }.into(),
    )?;
    if lane.am.copy.max > 0 {
        line("latency", format!("{} ns", lane.latency_ns))?;
    }
    Ok(())
}

fn print_devices(out: &mut impl Write, found: &Discovery) -> io::Result<()> {
    for resources in found.resources.chunk_by(|a, b| Arc::ptr_eq(&a.domain, &b.domain)) {
        let domain = resources[0].domain.query();
        let abilities = [
            (domain.allocates, "allocates"),
            (domain.registers, "registers"),
            (domain.mappable, "peers map its allocations"),
            (domain.local_keys, "zero-copy needs registration"),
            (domain.revocable_keys, "revocable keys"),
            (domain.symmetric_keys, "symmetric keys"),
            (domain.exports, "exports"),
        ];
        let abilities: Vec<_> =
            abilities.iter().filter(|(has, _)| *has).map(|(_, name)| *name).collect();
        writeln!(out, "Memory domain: {} ({})", domain.name, abilities.join(", "))?;
        for resource in resources {
            let device = &resource.device;
            writeln!(out, "  Transport: {}, device: {}", device.transport, device.name)?;
            if let Some(directory) = &device.sysfs {
                writeln!(out, "    {:<14}{}", "sysfs", directory.display())?;
            }
            match resource.open(&InterfaceParams::default()) {
                Ok(interface) => print_capabilities(out, interface.capabilities())?,
                Err(why) => writeln!(out, "    {why}")?,
            }
        }
        writeln!(out)?;
    }
    match found.cuda.as_ref().map(|cuda| cuda.device_count()) {
        Some(Ok(count)) => {
            writeln!(
                out,
                "Memory domain: cuda_copy (detects, allocates and copies device memory)"
            )?;
            writeln!(out, "  CUDA devices: {count}\n")?;
        }
        Some(Err(why)) => writeln!(out, "Not available: cuda_copy: {why}")?,
        None => {}
    }
    for (transport, why) in &found.unavailable {
        writeln!(out, "Not available: {transport}: {why}")?;
    }
    Ok(())
}

fn print_settings(out: &mut impl Write, config: &ucp::Config) -> io::Result<()> {
    for setting in config.describe() {
        for line in setting.help.lines() {
            writeln!(out, "# {line}")?;
        }
        writeln!(out, "# Takes: {}\n# Default: {}", setting.syntax, setting.default)?;
        writeln!(out, "{}={}\n", setting.name, setting.value)?;
    }
    Ok(())
}

fn run(flags: &Flags) -> Result<()> {
    let config = ucp::Config::from_env()?;
    if flags.read_parent {
        return doctor::read_parent(&config.uct);
    }
    config.uct.warn_of_unknown();
    let (mut out, mut printed) = (io::stdout().lock(), Ok(()));
    if flags.devices {
        printed =
            print_devices(&mut out, &uct::discover(&config.uct, &uct::components(&config.uct))?);
    }
    if flags.config {
        printed = printed.and_then(|()| print_settings(&mut out, &config));
    }
    if flags.endpoint {
        let wakeup = flags.features.as_ref().is_some_and(|features| features.contains('w'));
        let description = describe_endpoint(&config, wakeup)?;
        printed = printed.and_then(|()| out.write_all(description.as_bytes()));
    }
    if flags.doctor {
        let findings = doctor::examine(&config);
        printed = printed.and_then(|()| findings.iter().try_for_each(|it| write!(out, "{it}")));
        if findings.iter().any(|finding| finding.grade == doctor::Grade::Failure) {
            return Err(error!(
                NoDevice,
                "no worker can be opened on this host with these settings"
            ));
        }
    }
    match printed {
        // The reader has seen all that it wants, as `head` has.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.doing("printing"),
    }
}

fn main() -> ExitCode {
    let Err(error) = run(&Flags::parse()) else { return ExitCode::SUCCESS };
    let _ = writeln!(io::stderr(), "uct_info: {error}");
    ExitCode::FAILURE
}
