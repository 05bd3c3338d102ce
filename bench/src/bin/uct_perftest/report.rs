//! Printing one test: the table and CSV of `ucx_perftest`, JSON, and a progress bar.

use std::io::Write;
use std::time::Duration;

use indicatif::{HumanCount, ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use ucs::{OsContext, Result};

use crate::cli::Flags;
use crate::meter::{Figures, Meter};
use crate::params::{Family, Params, Test, name_of};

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
    let is_tag = params.test.family() == Family::Tag;
    let sizes: Vec<_> = params.sizes.iter().take(8).map(ToString::to_string).collect();
    let more = if params.sizes.len() > sizes.len() { ", ..." } else { "" };
    let rule = format!("+{}+", "-".repeat(RULE.len() - 2));
    print(&rule)?;
    for (name, value) in [
        ("API:", if is_tag { "protocol layer" } else { "transport layer" }.into()),
        ("Test:", params.test.description()),
        ("Data layout:", name_of(params.send_layout)),
        ("Send memory:", "host".into()),
        ("Recv memory:", "host".into()),
        ("Message size:", sizes.join(", ") + more),
        ("Window size:", params.outstanding.to_string()),
    ] {
        print(format_args!("| {name:<14}{value:<91}|"))?;
    }
    print(&rule)
}

#[derive(Serialize)]
struct Record<'a> {
    test: Test,
    size: usize,
    transport: Option<&'a str>,
    verified: bool,
    percentile_rank: f64,
    #[serde(flatten)]
    figures: Figures,
}

pub(crate) struct Report<'a> {
    flags: &'a Flags,
    params: &'a Params,
    bar: ProgressBar,
    has_header: bool,
}

impl<'a> Report<'a> {
    pub(crate) fn new(flags: &'a Flags, params: &'a Params) -> Self {
        let bar = progress_bar(params.iterations, name_of(params.test));
        Self { flags, params, bar, has_header: false }
    }

    fn print_header(&self) -> Result<()> {
        let rank = self.flags.rank;
        if self.flags.csv {
            return print(format_args!(
                "iterations,{rank:.1}_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr"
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
        if !std::mem::replace(&mut self.has_header, true) {
            self.print_header()?;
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
            print(cells.map(|(_, cell)| cell).join(","))
        } else {
            print(format_args!(
                "{stage:<10}{}",
                cells.map(|(width, cell)| format!("{cell:>width$}")).join(" ")
            ))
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

    pub(crate) fn finish(mut self, figures: Figures) -> Result<()> {
        self.bar.finish_and_clear();
        if !self.flags.json {
            return self.print_row(if self.flags.final_only { "" } else { "Final:" }, figures);
        }
        print_json(&Record {
            test: self.params.test,
            size: self.params.size(),
            transport: self.params.transport.as_deref(),
            verified: self.params.verify,
            percentile_rank: self.flags.rank,
            figures,
        })
    }
}
