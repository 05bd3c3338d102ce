//! Printing results: the table and CSV of `ucx_perftest`, JSON, and a progress bar.

use std::io::Write;
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use ucs::{OsContext, Result};

use crate::batch::Case;
use crate::cli::Flags;
use crate::meter::{Figures, Meter};
use crate::params::{Params, Test, name_of};

const ROW_PERIOD: Duration = Duration::from_secs(1);
const WIDE_RULE: &str = "+--------------+--------------+------------------------------+---------------------+-----------------------+";
const RULE: &str = "+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+";

pub(crate) fn print(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").doing("printing")
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(value).doing("encoding JSON")?)
}

/// A bar on standard error. It draws nothing unless that is a terminal.
pub(crate) fn progress_bar(len: u64, label: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%, {eta} left");
    ProgressBar::new(len)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(label)
        .with_finish(ProgressFinish::AndClear)
}

/// The box that says what is being measured.
pub(crate) fn print_description(params: &Params) -> Result<()> {
    let is_ucp = params.test.is_ucp();
    let sizes: Vec<_> = params.sizes.iter().take(8).map(ToString::to_string).collect();
    let more = if params.sizes.len() > sizes.len() { ", ..." } else { "" };
    let rule = format!("+{}+", "-".repeat(RULE.len() - 2));
    print(&rule)?;
    for (name, value) in [
        ("API:", if is_ucp { "protocol layer" } else { "transport layer" }.into()),
        ("Test:", params.test.description()),
        ("Data layout:", name_of(params.send_layout)),
        ("Send memory:", name_of(params.ucp.send_memory)),
        ("Recv memory:", name_of(params.ucp.recv_memory)),
        ("Message size:", sizes.join(", ") + more),
        ("Window size:", params.outstanding.to_string()),
    ] {
        print(format_args!("| {name:<14}{value:<91}|"))?;
    }
    print(&rule)
}

/// A CSV cell that a spreadsheet reads as `text`, and never as a formula.
pub(crate) fn csv_text(text: &str) -> String {
    let guard = if text.trim_start().starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    if text.contains([',', ';', '"', '\t', '\r', '\n']) {
        format!("\"{guard}{}\"", text.replace('"', "\"\""))
    } else {
        format!("{guard}{text}")
    }
}

/// The cells that come before the figures.
fn csv_prefix(texts: impl IntoIterator<Item = impl AsRef<str>>) -> String {
    texts.into_iter().map(|text| csv_text(text.as_ref()) + ",").collect()
}

#[derive(Serialize)]
struct Record<'a> {
    #[serde(skip_serializing_if = "String::is_empty")]
    name: String,
    test: Test,
    size: usize,
    transport: Option<&'a str>,
    threads: usize,
    verified: bool,
    percentile_rank: f64,
    #[serde(flatten)]
    figures: Figures,
}

pub(crate) struct Report<'a> {
    flags: &'a Flags,
    params: &'a Params,
    names: &'a [String],
    bar: ProgressBar,
    /// Whether the last header says "latency", once there is one.
    header: Option<bool>,
    has_row: bool,
    records: Vec<Record<'a>>,
}

impl<'a> Report<'a> {
    pub(crate) fn new(flags: &'a Flags, Case { names, params }: &'a Case) -> Self {
        let bar = ProgressBar::hidden();
        Self { flags, params, names, bar, header: None, has_row: false, records: Vec::new() }
    }

    pub(crate) fn begin(&mut self, Case { names, params }: &'a Case) {
        (self.params, self.names, self.has_row) = (params, names, false);
        let label = if names.is_empty() { name_of(params.test) } else { names.join("/") };
        self.bar = progress_bar(params.iterations, label);
    }

    fn print_header(&self) -> Result<()> {
        let rank = self.flags.rank;
        if self.flags.csv {
            let names = self.flags.batches.iter().map(|path| path.file_name().unwrap_or_default());
            let files = csv_prefix(names.map(|name| name.to_string_lossy()));
            return print(format_args!(
                "{files}iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
            ));
        }
        let time = if self.params.test.measures_latency() { " latency" } else { "overhead" };
        let first = if self.flags.final_only { "     Test     " } else { "    Stage     " };
        print(format_args!(
            "{WIDE_RULE}\n\
             |              |              |       {time} (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |\n\
             {RULE}\n\
             |{first}| # iterations |{rank:5.1}%ile | average | overall |  average |  overall |  average  |  overall  |\n\
             {RULE}"
        ))
    }

    fn print_row(&mut self, stage: &str, figures: Figures) -> Result<()> {
        // CSV has one header, and a table another when the meaning of its times changes.
        let kind = !self.flags.csv && self.params.test.measures_latency();
        if self.header.replace(kind) != Some(kind) {
            self.print_header()?;
        }
        let is_first = !std::mem::replace(&mut self.has_row, true);
        if is_first && !self.names.is_empty() && !self.flags.csv && !self.flags.final_only {
            let name = self.names.join("/");
            print(format_args!("+{name}{}", RULE.get(name.chars().count() + 1..).unwrap_or("+")))?;
        }
        let separate = self.flags.separators && !self.flags.csv;
        let count = |n: f64| {
            if separate { HumanCount(n.round() as u64).to_string() } else { format!("{n:.0}") }
        };
        let cells = [
            (18, count(figures.iterations as f64)),
            (10, format!("{:.3}", figures.percentile_latency_us)),
            (9, format!("{:.3}", figures.average_latency_us)),
            (9, format!("{:.3}", figures.overall_latency_us)),
            (11, format!("{:.2}", figures.average_bandwidth_mib_s)),
            (10, format!("{:.2}", figures.overall_bandwidth_mib_s)),
            (11, count(figures.average_message_rate)),
            (11, count(figures.overall_message_rate)),
        ];
        if self.flags.csv {
            print(csv_prefix(self.names) + &cells.map(|(_, cell)| cell).join(","))
        } else {
            let row = cells.map(|(width, cell)| format!("{cell:>width$}")).join(" ");
            // A long name takes the room that the count of iterations does not need.
            let (row, width) = (row.trim_start(), 9 + row.len() - row.trim_start().len());
            print(format_args!("{stage:<width$} {row}"))
        }
    }

    /// Shows how far the test is, and prints a row if one is due.
    pub(crate) fn tick(&mut self, meter: &mut Meter) -> Result<()> {
        self.bar.set_position(meter.iterations());
        let wanted = !self.flags.final_only && !self.flags.json;
        if wanted
            && meter.since_last_row() >= ROW_PERIOD
            && meter.iterations() < self.params.iterations
        {
            self.bar.clone().suspend(|| self.print_row("[thread 0]", meter.row()))?;
        }
        Ok(())
    }

    pub(crate) fn finish(&mut self, figures: Figures) -> Result<()> {
        self.bar.finish_and_clear();
        if !self.flags.json {
            let stage = if self.flags.final_only { self.names.join("/") } else { "Final:".into() };
            return self.print_row(&stage, figures);
        }
        self.records.push(Record {
            name: self.names.join("/"),
            test: self.params.test,
            size: self.params.size(),
            transport: self.params.transport.as_deref(),
            threads: self.params.ucp.threads,
            verified: self.params.verify,
            percentile_rank: self.flags.rank,
            figures,
        });
        Ok(())
    }

    /// Prints the JSON of the tests that have finished: for a batch, an array.
    pub(crate) fn close(self) -> Result<()> {
        self.bar.finish_and_clear();
        match &self.records[..] {
            [] => Ok(()),
            [only] if self.flags.batches.is_empty() => print_json(only),
            all => print_json(&all),
        }
    }
}
