//! Lists the memory domains, transports and settings of this host.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use clap::Parser;
use ucs::config::{Settings, Size};
use ucs::{OsContext, Result};
use uct::{AtomicOps, Capabilities, Discovery, InterfaceParams, Mode};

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
}

fn print_capabilities(out: &mut impl Write, lane: &Capabilities) -> io::Result<()> {
    let mut line = |name: &str, value: String| writeln!(out, "    {name:<14}{value}");
    let mode = |Mode { max, cost }| match max {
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
    match found.cuda.as_ref().map(|cuda| cuda.devices()) {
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
    ucs::log::set_level(config.log_level);
    let (mut out, mut printed) = (io::stdout().lock(), Ok(()));
    if flags.devices {
        printed =
            print_devices(&mut out, &uct::discover(&config.uct, &uct::components(&config.uct))?);
    }
    if flags.config {
        printed = printed.and_then(|()| print_settings(&mut out, &config));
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
