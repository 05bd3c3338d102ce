//! Timing. As in `ucx_perftest`, every iteration takes a timestamp, so the two loops cost alike.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde::Serialize;

use crate::params::Params;

/// The percentile is over so many of the latest iterations.
const SAMPLES: usize = 2048;
const TICK_PERIOD: Duration = Duration::from_millis(100);
const MIB: f64 = 1024.0 * 1024.0;

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline(always)]
fn cycles() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn cycles() -> u64 {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

static CYCLES_PER_SECOND: LazyLock<f64> = LazyLock::new(|| {
    let (start, first) = (Instant::now(), cycles());
    std::thread::sleep(Duration::from_millis(5));
    cycles().wrapping_sub(first) as f64 / start.elapsed().as_secs_f64()
});

/// One row of results. An average covers the time since the previous row.
#[derive(Clone, Copy, Serialize)]
pub(crate) struct Figures {
    pub(crate) iterations: u64,
    pub(crate) percentile_latency_us: f64,
    pub(crate) average_latency_us: f64,
    pub(crate) overall_latency_us: f64,
    pub(crate) average_bandwidth_mib_s: f64,
    pub(crate) overall_bandwidth_mib_s: f64,
    pub(crate) average_message_rate: f64,
    pub(crate) overall_message_rate: f64,
}

impl Figures {
    /// The figures of threads that ran together: the sum of their rates, and their mean latency.
    pub(crate) fn combine(all: &[Self]) -> Self {
        let sum = |field: fn(&Self) -> f64| all.iter().map(field).sum::<f64>();
        let mean = |field| sum(field) / all.len() as f64;
        Self {
            iterations: all[0].iterations,
            percentile_latency_us: mean(|one| one.percentile_latency_us),
            average_latency_us: mean(|one| one.average_latency_us),
            overall_latency_us: mean(|one| one.overall_latency_us),
            average_bandwidth_mib_s: sum(|one| one.average_bandwidth_mib_s),
            overall_bandwidth_mib_s: sum(|one| one.overall_bandwidth_mib_s),
            average_message_rate: sum(|one| one.average_message_rate),
            overall_message_rate: sum(|one| one.overall_message_rate),
        }
    }
}

pub(crate) struct Meter {
    iterations: u64,
    last: u64,
    next_tick: u64,
    samples: Box<[u64; SAMPLES]>,
    start: Instant,
    /// When the previous row was made, and the iterations by then.
    row_start: (Instant, u64),
    messages_per_iteration: f64,
    size: f64,
    rank: f64,
}

impl Meter {
    /// Takes some milliseconds the first time, which must not fall in the peer's timing.
    pub(crate) fn calibrate() {
        LazyLock::force(&CYCLES_PER_SECOND);
    }

    pub(crate) fn start(params: &Params, rank: f64) -> Self {
        let period = (*CYCLES_PER_SECOND * TICK_PERIOD.as_secs_f64()) as u64;
        let samples = Box::new([0; SAMPLES]);
        let (start, last) = (Instant::now(), cycles());
        Self {
            iterations: 0,
            last,
            next_tick: last + period,
            samples,
            start,
            row_start: (start, 0),
            messages_per_iteration: if params.test.is_ping_pong() { 2.0 } else { 1.0 },
            size: params.size() as f64,
            rank,
        }
    }

    /// Counts an iteration. Returns true about ten times a second.
    #[inline(always)]
    pub(crate) fn count(&mut self) -> bool {
        let now = cycles();
        self.samples[self.iterations as usize % SAMPLES] = now.saturating_sub(self.last);
        (self.iterations, self.last) = (self.iterations + 1, now);
        let ticked = now >= self.next_tick;
        if ticked {
            self.next_tick = now + (*CYCLES_PER_SECOND * TICK_PERIOD.as_secs_f64()) as u64;
        }
        ticked
    }

    pub(crate) fn iterations(&self) -> u64 {
        self.iterations
    }

    pub(crate) fn since_last_row(&self) -> Duration {
        self.row_start.0.elapsed()
    }

    pub(crate) fn row(&mut self) -> Figures {
        let now = Instant::now();
        let rate = |(since, iterations): (Instant, u64)| {
            let messages = (self.iterations - iterations) as f64 * self.messages_per_iteration;
            messages / (now - since).as_secs_f64().max(1e-9)
        };
        let (average, overall) = (rate(self.row_start), rate((self.start, 0)));
        self.row_start = (now, self.iterations);

        let mut samples =
            self.samples[..self.iterations.clamp(1, SAMPLES as u64) as usize].to_vec();
        let place = ((samples.len() - 1) as f64 * self.rank / 100.0).round() as usize;
        let percentile = *samples.select_nth_unstable(place).1 as f64 / *CYCLES_PER_SECOND;
        Figures {
            iterations: self.iterations,
            percentile_latency_us: percentile * 1e6 / self.messages_per_iteration,
            average_latency_us: 1e6 / average,
            overall_latency_us: 1e6 / overall,
            average_bandwidth_mib_s: average * self.size / MIB,
            overall_bandwidth_mib_s: overall * self.size / MIB,
            average_message_rate: average,
            overall_message_rate: overall,
        }
    }
}
