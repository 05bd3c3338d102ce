//! The command line: that of `ucx_perftest`, and a few long flags beyond it.

use std::path::PathBuf;

use clap::{ArgAction, ArgGroup, Parser, ValueEnum};
use ucs::config::{Size, Value};
use ucs::{Result, error};

use crate::params::{
    Family, Layout, MAX_SEGMENTS, MemoryType, Params, Test, UcpParams, WaitMode, name_of,
};

const DEFAULT_ITERATIONS: u64 = 1_000_000;
const DEFAULT_WARMUP: u64 = 10_000;
/// A UCT operation is not split, and every transport copies this much.
const LONGEST_UCT_SWEEP: usize = 8 << 10;

/// Measures latency, bandwidth and message rate between two processes.
///
/// With no address it is a server, and runs the test that its client asks for. With --pair and no
/// test, it measures each transport at a range of sizes.
#[derive(Parser)]
#[command(name = "uct_perftest", version, args_override_self = true)]
#[command(group = ArgGroup::new("peer").args(["server", "pair", "loopback"]))]
pub(crate) struct Flags {
    /// The server's host name or address
    pub(crate) server: Option<String>,
    /// The test to run
    #[arg(short, value_name = "TEST")]
    pub(crate) test: Option<Test>,
    /// The message's size, or its segments' sizes: 16,48,8k, or 1k:16 for 16 of 1k
    #[arg(short, value_name = "SIZES", value_parser = parse_sizes)]
    pub(crate) sizes: Option<Sizes>,
    /// Iterations to measure [default: 1000000, or 4 for mem_reg]
    #[arg(short = 'n', value_name = "COUNT")]
    pub(crate) iterations: Option<u64>,
    /// Iterations before those [default: 10000, or a tenth of -n if that is less]
    #[arg(short, value_name = "COUNT")]
    warmup: Option<u64>,
    /// The processors to run on. With --pair, the peer takes the last of several
    #[arg(short, value_name = "LIST", value_delimiter = ',')]
    pub(crate) cpus: Vec<usize>,
    /// The most operations outstanding; 0 is the test's own default
    #[arg(short = 'O', value_name = "COUNT", default_value_t = 0)]
    outstanding: usize,
    /// The TCP port on which the two sides meet
    #[arg(short, default_value_t = 13337)]
    pub(crate) port: u16,
    /// Meet over IPv6
    #[arg(short = '6')]
    pub(crate) ipv6: bool,
    /// Communicate with this process itself
    #[arg(short)]
    pub(crate) loopback: bool,
    /// Start a peer process, and use no network device but loopback
    #[arg(long)]
    pub(crate) pair: bool,
    /// Measure the test, each test of the batch, or else each transport, at the sizes of -s or at
    /// each power of two from 8 to 16m. With no address and no -l, it implies --pair
    #[arg(long)]
    pub(crate) sweep: bool,
    /// Draw the sweep's latency and bandwidth by size, as SVG
    #[arg(long, value_name = "FILE", requires = "sweep")]
    pub(crate) plot: Option<PathBuf>,
    /// Check every payload, and fail on a wrong byte. The checking is timed too
    #[arg(long)]
    pub(crate) verify: bool,
    /// Use ordinary heap buffers, not the library's allocations
    #[arg(long)]
    heap: bool,
    /// The transport. UCP tests otherwise follow UCX_TLS
    #[arg(short = 'x', value_name = "TRANSPORT")]
    pub(crate) transport: Option<String>,
    /// The device [default: the transport's first]
    #[arg(short, value_name = "DEVICE")]
    pub(crate) device: Option<String>,
    /// The data layout; for UCP tests, the sender's and then the receiver's
    #[arg(short = 'D', value_name = "LAYOUT[,LAYOUT]", value_delimiter = ',', action = ArgAction::Set)]
    layouts: Vec<Layout>,
    /// Active messages: how many the sender may be ahead of the receiver
    #[arg(short = 'W', value_name = "COUNT", default_value_t = 127)]
    window: u64,
    /// Active messages: the header's size. It is part of -s for UCT [default: 8], and not for UCP
    /// [default: 0]
    #[arg(short = 'H', value_name = "SIZE")]
    header: Option<usize>,
    /// Tag tests: receive with a wildcard tag
    #[arg(short = 'C')]
    wildcard: bool,
    /// Tag tests: probe for each message first, so that all are unexpected
    #[arg(short = 'U')]
    unexpected: bool,
    /// The sender's memory, and the receiver's if that differs [default: host]
    #[arg(short, value_name = "TYPE[,TYPE]", value_delimiter = ',', action = ArgAction::Set)]
    memory: Vec<MemoryType>,
    /// UCP: run on so many threads, each with a worker of its own
    #[arg(short = 'T', value_name = "THREADS", default_value_t = 1)]
    threads: usize,
    /// UCP: the thread support that a worker needs. Only its own thread uses it, and takes no lock
    #[arg(short = 'M', value_name = "LEVEL", default_value = "single")]
    thread_level: ThreadLevel,
    /// UCP: how to wait
    #[arg(short = 'E', value_name = "MODE", default_value = "poll")]
    wait: WaitMode,
    /// UCP: make workers that are able to sleep
    #[arg(short = 'I')]
    wakeup: bool,
    /// UCP: give each endpoint an error handler
    #[arg(short)]
    error_handler: bool,
    /// UCP: map the buffers first, and pass their handles
    #[arg(short = 'z')]
    preregistered: bool,
    /// UCP active messages: copy each payload to a buffer of the receiver's
    #[arg(short = 'y')]
    am_copy: bool,
    /// Run the tests in a file: on each line a name, and flags that override these. With several
    /// files, each line of one goes with each of the next
    #[arg(short, value_name = "FILE")]
    pub(crate) batches: Vec<PathBuf>,
    /// The percentile of the latency that is reported
    #[arg(short = 'R', value_name = "RANK", default_value_t = 50.0, value_parser = parse_rank)]
    pub(crate) rank: f64,
    /// Print only the final numbers
    #[arg(short)]
    pub(crate) final_only: bool,
    /// Print CSV
    #[arg(short = 'v')]
    pub(crate) csv: bool,
    /// Print the final numbers as JSON
    #[arg(long, conflicts_with = "csv")]
    pub(crate) json: bool,
    /// Separate thousands in the table
    #[arg(short = 'N')]
    pub(crate) separators: bool,
    /// Serve the parent process on standard input
    #[arg(long, hide = true)]
    pub(crate) serve_parent: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum ThreadLevel {
    Single,
    Serialized,
    Multi,
}

#[derive(Clone)]
pub(crate) struct Sizes(pub(crate) Vec<usize>);

pub(crate) fn sweep_sizes() -> Vec<usize> {
    (3..=24).map(|power| 1 << power).collect()
}

fn parse_sizes(text: &str) -> Result<Sizes, String> {
    let mut sizes = Vec::new();
    for item in text.split(',') {
        let (size, count) = item.split_once(':').unwrap_or((item, "1"));
        let size =
            Size::parse(size.trim()).ok_or(format!("{size:?} is not a size such as 8 or 64k"))?;
        let count = count.trim().parse().ok().filter(|&n| n > 0 && n <= MAX_SEGMENTS - sizes.len());
        let count = count.ok_or(format!("it takes 1 to {MAX_SEGMENTS} segments"))?;
        sizes.extend(std::iter::repeat_n(size.0, count));
    }
    Ok(Sizes(sizes))
}

fn parse_rank(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rank| (0.0..=100.0).contains(rank)).ok_or("it takes 0 to 100")
}

impl Flags {
    /// The parameters of the test that `-t` names.
    pub(crate) fn checked_params(&self) -> Result<Params> {
        let test = self.test.ok_or(error!(InvalidParam, "give a test with -t; -h lists them"))?;
        let mut params = self.params(test)?;
        if !self.sweep {
            return params.check().map(|()| params);
        }
        if self.sizes.is_none() {
            params.sizes = match test.family() {
                Family::Atomic | Family::UcpAtomic => vec![4, 8],
                _ => sweep_sizes(),
            };
            params.sizes.retain(|&size| test.is_ucp() || size <= LONGEST_UCT_SWEEP);
        }
        params.sizes.iter().try_for_each(|&size| params.at_size(size).check())?;
        Ok(params)
    }

    /// Fails if `test` is a UCT test and a flag is given that only the UCP tests take.
    pub(crate) fn check_layer(&self, test: Test) -> Result<()> {
        let given = [
            ("-m", self.memory.iter().any(|&memory| memory != MemoryType::Host)),
            ("-T", self.threads != 1),
            ("-M", self.thread_level != ThreadLevel::Single),
            ("-E", self.wait != WaitMode::Poll),
            ("-I", self.wakeup),
            ("-e", self.error_handler),
            ("-z", self.preregistered),
            ("-y", self.am_copy),
        ];
        match given.into_iter().find(|&(_, is_given)| is_given && !test.is_ucp()) {
            Some((flag, _)) => {
                Err(error!(InvalidParam, "{flag} is for the UCP tests, not for {}", name_of(test)))
            }
            None => Ok(()),
        }
    }

    fn ucp_params(&self) -> Result<UcpParams> {
        let (send_memory, recv_memory) = match self.memory[..] {
            [] => (MemoryType::Host, MemoryType::Host),
            [both] => (both, both),
            [send, receive] => (send, receive),
            _ => return Err(error!(InvalidParam, "-m takes one type of memory, or two")),
        };
        Ok(UcpParams {
            threads: self.threads,
            wait: self.wait,
            wakeup: self.wakeup,
            error_handler: self.error_handler,
            preregistered: self.preregistered,
            am_copy: self.am_copy,
            send_memory,
            recv_memory,
        })
    }

    /// The parameters of `test`, not yet checked.
    pub(crate) fn params(&self, test: Test) -> Result<Params> {
        self.check_layer(test)?;
        let is_ucp = test.is_ucp();
        let default = if is_ucp { Layout::Contig } else { Layout::Short };
        let (send_layout, recv_layout) = match self.layouts[..] {
            [] => (default, default),
            [send] => (send, default),
            [send, receive] if is_ucp => (send, receive),
            _ => return Err(error!(InvalidParam, "-D takes one layout, or two for a UCP test")),
        };
        let iterations = self.iterations.unwrap_or(DEFAULT_ITERATIONS);
        Ok(Params {
            test,
            sizes: self.sizes.clone().map_or(vec![8], |sizes| sizes.0),
            iterations,
            warmup: self.warmup.unwrap_or(DEFAULT_WARMUP.min(iterations.div_ceil(10))),
            outstanding: if self.outstanding == 0 {
                test.default_outstanding()
            } else {
                self.outstanding
            },
            window: self.window,
            header: self.header.unwrap_or(if test.family() == Family::UcpAm { 0 } else { 8 }),
            send_layout,
            recv_layout,
            transport: self.transport.clone(),
            device: self.device.clone(),
            wildcard: self.wildcard,
            unexpected: self.unexpected,
            heap: self.heap,
            verify: self.verify,
            ucp: self.ucp_params()?,
            seed: u64::from(ucs::sys::random() as u32),
        })
    }
}
