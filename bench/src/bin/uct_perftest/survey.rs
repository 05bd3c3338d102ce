//! Latency and bandwidth by size: on each usable transport, which is what `--pair` does with no
//! test, or with `--sweep` for each test.

use std::time::Duration;

use indicatif::ProgressBar;
use serde::Serialize;
use ucp::Size;
use ucs::{Result, Status};
use uct::{InterfaceParams, Resource, Scope};

use crate::batch::Case;
use crate::meter::Figures;
use crate::params::{Layout, Params, Test, name_of};
use crate::report::{csv_text, print, print_json, progress_bar};
use crate::{Client, plot};

const SIZES: [usize; 7] = [8, 64, 1 << 10, 8 << 10, 64 << 10, 1 << 20, 16 << 20];
/// How long each figure is measured for. The survey has 56 of them, and must end in ten seconds.
const MEASURE_FOR: Duration = Duration::from_millis(40);
/// The verified pass moves at most so many messages and bytes, but at least two messages.
const VERIFIED_MESSAGES: u64 = 200;
const VERIFIED_BYTES: u64 = 8 << 20;

#[derive(Clone, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Label {
    Transport(String),
    Name(String),
}

impl Label {
    pub(crate) fn text(&self) -> &str {
        let (Self::Transport(text) | Self::Name(text)) = self;
        text
    }
}

#[derive(Serialize)]
pub(crate) struct Row {
    #[serde(flatten)]
    pub(crate) series: Label,
    pub(crate) size: usize,
    pub(crate) latency_test: Test,
    pub(crate) latency_us: f64,
    bandwidth_test: Test,
    pub(crate) bandwidth_mib_s: f64,
    message_rate: f64,
}

/// What is measured at each size. The `sizes` of its parameters are those sizes.
struct Series {
    label: Label,
    latency: Params,
    /// Without it, one test gives both figures.
    bandwidth: Option<Params>,
    alone: bool,
}

impl Series {
    fn of_transport(client: &Client<'_>, resource: &Resource) -> Result<Self> {
        let (flags, device) = (client.flags, &resource.device);
        let has_messages =
            resource.open(&InterfaceParams::default())?.capabilities().am.copy.max > 0;
        let [latency, bandwidth] =
            if has_messages { [Test::TagLat, Test::TagBw] } else { [Test::Get, Test::GetBw] };
        let params = |test| {
            let mut params = flags.params(test)?;
            if flags.sizes.is_none() {
                params.sizes = if flags.sweep { crate::cli::sweep_sizes() } else { SIZES.into() };
            }
            (params.transport, params.device) =
                (Some(format!("\\{}", device.transport)), Some(device.name.clone()));
            if !has_messages {
                (params.send_layout, params.recv_layout) = (Layout::Zcopy, Layout::Zcopy);
                (params.wildcard, params.unexpected) = (false, false);
            }
            Result::<_>::Ok(params)
        };
        Ok(Self {
            label: Label::Transport(device.to_string()),
            latency: params(latency)?,
            bandwidth: Some(params(bandwidth)?),
            alone: device.scope == Scope::Process,
        })
    }

    fn of_case(client: &Client<'_>, Case { names, params }: &Case) -> Self {
        let name = if names.is_empty() { name_of(params.test) } else { names.join("/") };
        let alone = client.is_alone_in(params);
        Self { label: Label::Name(name), latency: params.clone(), bandwidth: None, alone }
    }

    fn measure_row(&self, client: &mut Client<'_>, size: usize) -> Result<Row> {
        let mut run = |params: &Params| {
            let (test, label) = (name_of(params.test), self.label.text());
            measure(client, params.at_size(size), self.alone)
                .map_err(|error| error.context(format_args!("{label}, {test} of {size} bytes")))
        };
        let latency = run(&self.latency)?;
        let bandwidth = self.bandwidth.as_ref().map_or(Ok(latency), run)?;
        Ok(Row {
            series: self.label.clone(),
            size,
            latency_test: self.latency.test,
            latency_us: latency.overall_latency_us,
            bandwidth_test: self.bandwidth.as_ref().unwrap_or(&self.latency).test,
            bandwidth_mib_s: bandwidth.overall_bandwidth_mib_s,
            message_rate: bandwidth.overall_message_rate,
        })
    }
}

/// Runs a pass that checks every payload, then a timed one whose length the first suggests. A
/// sweep then runs another, since checking makes that suggestion short.
fn measure(client: &mut Client<'_>, mut params: Params, alone: bool) -> Result<Figures> {
    let (verify_all, most) = (std::mem::replace(&mut params.verify, true), params.iterations);
    params.warmup = 1;
    params.iterations = (VERIFIED_BYTES / params.size().max(1) as u64).clamp(2, VERIFIED_MESSAGES);
    let mut figures = client.run(&params, alone, &mut |_| Ok(()))?;

    for _ in 0..=u8::from(client.flags.sweep) {
        let messages = MEASURE_FOR.as_secs_f64() * 1e6 / figures.overall_latency_us;
        let fitting = if params.test.is_ping_pong() { messages / 2.0 } else { messages } as u64;
        let iterations = fitting.max(4).min(most);
        (params.verify, params.iterations, params.warmup) =
            (verify_all, iterations, iterations.div_ceil(10));
        figures = client.run(&params, alone, &mut |_| Ok(()))?;
    }
    Ok(figures)
}

fn print_row(row: &Row, csv: bool, is_first_of_series: bool) -> Result<()> {
    let Row { size, latency_us, bandwidth_mib_s, message_rate, .. } = row;
    let series = row.series.text();
    if csv {
        let series = csv_text(series);
        return print(format_args!(
            "{series},{size},{latency_us:.3},{bandwidth_mib_s:.2},{message_rate:.0}"
        ));
    }
    if is_first_of_series {
        let mut tests = vec![name_of(row.latency_test), name_of(row.bandwidth_test)];
        tests.dedup();
        print(format_args!("{series} ({})", tests.join(", ")))?;
        print("      size   latency (us)   bandwidth (MiB/s)   messages/s")?;
    }
    print(format_args!(
        "{:>10} {latency_us:>14.3} {bandwidth_mib_s:>19.1} {message_rate:>12.0}",
        Size(*size)
    ))
}

/// Adds the rows of `series` to `rows`, and prints each as it comes unless JSON is wanted.
fn measure_series(
    client: &mut Client<'_>,
    series: &Series,
    bar: &ProgressBar,
    rows: &mut Vec<Row>,
) -> Result<()> {
    let flags = client.flags;
    for &size in &series.latency.sizes {
        let may_skip = rows.is_empty() && matches!(series.label, Label::Transport(_));
        let row = match series.measure_row(client, size) {
            // The kernel may forbid one process what it allows another, as Yama does for cma.
            Err(why) if may_skip && why.status() == Status::Unreachable => {
                bar.suspend(|| ucs::log!(Warn, "skipped {why}"));
                return client.restart_peer();
            }
            row => row?,
        };
        if !flags.json {
            bar.suspend(|| print_row(&row, flags.csv, rows.is_empty()))?;
        }
        rows.push(row);
        bar.inc(1);
    }
    if flags.csv || flags.json { Ok(()) } else { bar.suspend(|| print("")) }
}

fn transports(client: &mut Client<'_>) -> Result<Vec<Series>> {
    let transport = client.flags.transport.as_deref();
    client.choose_devices(transport);
    let mut config = client.config.uct.clone();
    if let Some(transport) = transport {
        ucp::Settings::set(&mut config, "TLS", transport)?;
    }
    let found = uct::discover(&config, &uct::components(&config))?;
    found.resources.iter().map(|resource| Series::of_transport(client, resource)).collect()
}

/// Sweeps `cases`, or with none the transports. What was measured before a failure is reported.
pub(crate) fn run(client: &mut Client<'_>, cases: &[Case]) -> Result<()> {
    let flags = client.flags;
    let (column, all) = match cases {
        [] => ("transport", transports(client)?),
        _ => ("name", cases.iter().map(|case| Series::of_case(client, case)).collect()),
    };
    let points = all.iter().map(|series| series.latency.sizes.len() as u64).sum();
    let bar = progress_bar(points, "measuring".into());
    if flags.csv {
        print(format_args!("{column},size,latency_us,bandwidth_mib_s,message_rate"))?;
    }

    let mut measured = Vec::new();
    let ran = all.iter().try_for_each(|series| {
        if !cases.is_empty() {
            client.choose_devices(series.latency.transport.as_deref());
        }
        measure_series(client, series, &bar, measured.push_mut(Vec::new()))
    });
    bar.finish_and_clear();
    measured.retain(|rows| !rows.is_empty());
    if measured.is_empty() {
        return ran.and(Err(ucs::error!(Unreachable, "no transport could reach the peer process")));
    }

    let plotted = flags.plot.as_ref().map_or(Ok(()), |path| plot::write(path, &measured));
    if flags.json {
        print_json(&measured.iter().flatten().collect::<Vec<_>>())?;
    }
    ran.and(plotted)?;
    if flags.json || flags.csv {
        Ok(())
    } else if flags.verify {
        print("Verified: every payload was checked, and the figures include the checking.")
    } else {
        print("Verified: before each figure was timed, a pass of that test checked every payload.")
    }
}
