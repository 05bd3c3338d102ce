//! What `--pair` does with no test: latency and bandwidth by size, on each usable transport.

use std::time::Duration;

use serde::Serialize;
use ucp::Size;
use ucs::Result;
use uct::{InterfaceParams, Resource, Scope};

use crate::Client;
use crate::meter::Figures;
use crate::params::{Layout, Params, Test, name_of};
use crate::report::{print, print_json, progress_bar};

const SIZES: [usize; 7] = [8, 64, 1 << 10, 8 << 10, 64 << 10, 1 << 20, 16 << 20];
/// How long each figure is measured for. The survey has 56 of them, and must end in ten seconds.
const MEASURE_FOR: Duration = Duration::from_millis(40);
/// The verified pass moves at most so many messages and bytes, but at least two messages.
const VERIFIED_MESSAGES: u64 = 200;
const VERIFIED_BYTES: u64 = 8 << 20;

#[derive(Serialize)]
struct Row {
    transport: String,
    size: usize,
    latency_test: Test,
    latency_us: f64,
    bandwidth_test: Test,
    bandwidth_mib_s: f64,
    message_rate: f64,
}

/// Runs a pass that checks every payload, then a timed one whose length the first suggests.
fn measure(client: &mut Client<'_>, mut params: Params, alone: bool) -> Result<Figures> {
    let verify_all = std::mem::replace(&mut params.verify, true);
    params.warmup = 1;
    params.iterations = (VERIFIED_BYTES / params.size().max(1) as u64).clamp(2, VERIFIED_MESSAGES);
    let checked = client.run(&params, alone, &mut |_| Ok(()))?;

    let messages = checked.overall_message_rate * MEASURE_FOR.as_secs_f64();
    let iterations =
        (if params.test.is_ping_pong() { messages / 2.0 } else { messages } as u64).max(4);
    (params.verify, params.iterations, params.warmup) =
        (verify_all, iterations, iterations.div_ceil(10));
    client.run(&params, alone, &mut |_| Ok(()))
}

fn measure_row(client: &mut Client<'_>, resource: &Resource, size: usize) -> Result<Row> {
    let device = &resource.device;
    let has_messages = resource.open(&InterfaceParams::default())?.capabilities().am.copy.max > 0;
    let tests = if has_messages { [Test::TagLat, Test::TagBw] } else { [Test::Get, Test::GetBw] };
    let mut run = |test| {
        let mut params = client.flags.params(test)?;
        params.sizes = vec![size];
        (params.transport, params.device) =
            (Some(format!("\\{}", device.transport)), Some(device.name.clone()));
        if !has_messages {
            (params.send_layout, params.recv_layout) = (Layout::Zcopy, Layout::Zcopy);
            (params.wildcard, params.unexpected) = (false, false);
        }
        let measured = measure(client, params, device.scope == Scope::Process);
        measured.map_err(|error| error.context(format_args!("{} on {device}", name_of(test))))
    };
    let (latency, bandwidth) = (run(tests[0])?, run(tests[1])?);
    Ok(Row {
        transport: device.to_string(),
        size,
        latency_test: tests[0],
        latency_us: latency.overall_latency_us,
        bandwidth_test: tests[1],
        bandwidth_mib_s: bandwidth.overall_bandwidth_mib_s,
        message_rate: bandwidth.overall_message_rate,
    })
}

fn print_row(row: &Row, csv: bool, is_first_of_transport: bool) -> Result<()> {
    let Row { transport, size, latency_us, bandwidth_mib_s, message_rate, .. } = row;
    if csv {
        return print(format_args!(
            "{transport},{size},{latency_us:.3},{bandwidth_mib_s:.2},{message_rate:.0}"
        ));
    }
    if is_first_of_transport {
        let (latency, bandwidth) = (name_of(row.latency_test), name_of(row.bandwidth_test));
        print(format_args!("{transport} ({latency}, {bandwidth})"))?;
        print("      size   latency (us)   bandwidth (MiB/s)   messages/s")?;
    }
    print(format_args!(
        "{:>10} {latency_us:>14.3} {bandwidth_mib_s:>19.1} {message_rate:>12.0}",
        Size(*size)
    ))
}

pub(crate) fn run(client: &mut Client<'_>) -> Result<()> {
    let (flags, mut config) = (client.flags, client.config.uct.clone());
    if let Some(transport) = &flags.transport {
        ucp::Settings::set(&mut config, "TLS", transport)?;
    }
    let found = uct::discover(&config, &uct::components(&config))?;
    let sizes = flags.sizes.as_ref().map_or(&SIZES[..], |sizes| &sizes.0);
    let bar = progress_bar((found.resources.len() * sizes.len()) as u64, "measuring".into());
    let is_table = !flags.csv && !flags.json;
    if flags.csv {
        print("transport,size,latency_us,bandwidth_mib_s,message_rate")?;
    }

    let mut rows = Vec::new();
    for resource in &found.resources {
        for (place, &size) in sizes.iter().enumerate() {
            let row = match measure_row(client, resource, size) {
                // The kernel may forbid one process what it allows another, as Yama does for cma.
                Err(why) if place == 0 && why.status() == ucs::Status::Unreachable => {
                    client.restart_peer()?;
                    bar.suspend(|| ucs::log!(Warn, "skipped {why}"));
                    break;
                }
                row => row?,
            };
            if !flags.json {
                bar.suspend(|| print_row(&row, flags.csv, place == 0))?;
            }
            rows.push(row);
            bar.inc(1);
        }
        if is_table {
            bar.suspend(|| print(""))?;
        }
    }
    bar.finish_and_clear();

    if rows.is_empty() {
        Err(ucs::error!(Unreachable, "no transport could reach the peer process"))
    } else if flags.json {
        print_json(&rows)
    } else if flags.csv {
        Ok(())
    } else if flags.verify {
        print("Verified: every payload was checked, and the figures include the checking.")
    } else {
        print("Verified: before each figure was timed, a pass of that test checked every payload.")
    }
}
