//! `-t mem_reg`: how fast an adapter's domain registers memory, and what each kind of key costs.
#![allow(unsafe_code)]

use std::io::Write;
use std::sync::Arc;
use std::time::Instant;

use memmap2::{MmapMut, MmapOptions};
use serde::Serialize;
use ucs::config::{Auto, NameList, Size};
use ucs::topology::Topology;
use ucs::{OsContext, Result, error};
use uct::{Access, ChunkSize, Config, MemoryDomain, Mlx5Config, Region, RegisterParams};

use crate::cli::Flags;

const DEFAULT_SIZE: usize = 1 << 30;
const DEFAULT_ROUNDS: u64 = 4;
const PAGE: usize = 4096;
/// Enough for a slow thread to leave some of its share to the others.
const CHUNKS_PER_THREAD: usize = 8;

/// The best rates, in MiB/s, of one way to register.
#[derive(Serialize)]
struct Rates {
    pages: &'static str,
    threads: u32,
    chunks: usize,
    register: f64,
    deregister: f64,
}

/// The least time that one kind of key took, unless the domain lacks it.
#[derive(Serialize)]
struct KeyCost {
    key: &'static str,
    timed: &'static str,
    microseconds: Option<f64>,
}

#[derive(Serialize)]
struct Results {
    device: String,
    size: usize,
    rounds: u64,
    rates: Vec<Rates>,
    keys: Vec<KeyCost>,
}

/// The domain of `device`, which is an adapter or one of its ports, or else the first.
fn open(config: &Config, device: Option<&str>) -> Result<Arc<dyn MemoryDomain>> {
    let found = uct::discover(config, &uct::components(config))?;
    let is_wanted = |port: &str| {
        device.is_none_or(|device| port == device || port.split(':').next() == Some(device))
    };
    let wanted = found.resources.iter().find(|resource| is_wanted(&resource.device.name));
    wanted.map(|resource| resource.domain.clone()).ok_or_else(|| {
        let ports: Vec<_> = found.resources.iter().map(|r| &*r.device.name).collect();
        error!(NoDevice, "-d {}: this host has {}", device.unwrap_or_default(), ports.join(", "))
    })
}

fn pages(size: usize, touched: bool) -> Result<MmapMut> {
    let mut options = MmapOptions::new();
    if touched {
        options.populate();
    }
    options.len(size).map_anon().doing(format_args!("mapping {size} bytes"))
}

/// What `work` gives, and the seconds that it took.
fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<(T, f64)> {
    let start = Instant::now();
    work().map(|made| (made, start.elapsed().as_secs_f64()))
}

/// Registers `memory` for `work`, and returns its result with the seconds taken before and after.
fn with_region<T>(
    domain: &dyn MemoryDomain,
    memory: &mut [u8],
    params: RegisterParams,
    work: impl FnOnce(&Region) -> Result<T>,
) -> Result<(T, [f64; 2])> {
    // SAFETY: the memory is borrowed for longer than the region lasts, and no peer gets its key.
    let (region, before) = timed(|| unsafe { domain.register(memory.into(), params) })?;
    let result = work(&region)?;
    let start = Instant::now();
    drop(region);
    Ok((result, [before, start.elapsed().as_secs_f64()]))
}

/// The ways take turns, so that a change in the machine's load meets them all.
fn rates(ways: &[(u32, Arc<dyn MemoryDomain>)], size: usize, rounds: u64) -> Result<Vec<Rates>> {
    let mut all = Vec::new();
    for (name, touched) in [("fresh", false), ("touched", true)] {
        let row = |&(threads, _): &(u32, _)| Rates {
            pages: name,
            threads,
            chunks: 0,
            register: 0.0,
            deregister: 0.0,
        };
        let mut best: Vec<_> = ways.iter().map(row).collect();
        for _ in 0..rounds {
            for ((_, domain), best) in ways.iter().zip(&mut best) {
                let (memory, params) = (&mut pages(size, touched)?, Access::all().into());
                let (chunks, seconds) = with_region(&**domain, memory, params, |r| Ok(r.chunks()))?;
                let [register, deregister] = seconds.map(|s| size as f64 / f64::from(1 << 20) / s);
                best.chunks = chunks;
                best.register = best.register.max(register);
                best.deregister = best.deregister.max(deregister);
            }
        }
        all.append(&mut best);
    }
    Ok(all)
}

const KEYS: [(&str, &str); 7] = [
    ("atomic", "the region's first pack, which makes it"),
    ("direct", "a later pack"),
    ("indirect", "the first pack of a revocable key"),
    ("exported", "the first export"),
    ("imported", "the import, in a second domain"),
    ("plain", "registering one page"),
    ("symmetric", "registering one page with such a key"),
];

/// The seconds that each of [`KEYS`] takes once.
fn key_seconds(
    owner: &dyn MemoryDomain,
    importer: &dyn MemoryDomain,
    memory: &mut [u8],
) -> Result<[Option<f64>; KEYS.len()]> {
    let (offers, mut params) = (owner.query(), RegisterParams::from(Access::all()));
    let ([atomic, direct, indirect, exported, imported], _) =
        with_region(owner, memory, params, |region| {
            let pack = || timed(|| Ok(region.pack_key())).map(|(_, seconds)| Some(seconds));
            let (atomic, direct) = (pack()?.filter(|_| offers.revocable_keys), pack()?);
            let (_, indirect) = timed(|| region.pack_revocable_key())?;
            let (mut exported, mut imported) = (None, None);
            if offers.exports {
                let (handle, seconds) = timed(|| region.export())?;
                (exported, imported) = (Some(seconds), Some(timed(|| importer.import(&handle))?.1));
            }
            Ok([atomic, direct, offers.revocable_keys.then_some(indirect), exported, imported])
        })?;
    let page = &mut pages(PAGE, true)?;
    let (_, [plain, _]) = with_region(owner, page, params, |_| Ok(()))?;
    params.symmetric = true;
    let (_, [symmetric, _]) = with_region(owner, page, params, |_| Ok(()))?;
    let symmetric = offers.symmetric_keys.then_some(symmetric);
    Ok([atomic, direct, indirect, exported, imported, Some(plain), symmetric])
}

fn measure(flags: &Flags, mut config: Config) -> Result<Results> {
    let size = match flags.sizes.as_ref().map(|sizes| &sizes.0[..]) {
        None => DEFAULT_SIZE,
        Some(&[size]) if size > 0 => size,
        Some(_) => return Err(error!(InvalidParam, "-s takes one size, above 0, for mem_reg")),
    };
    let rounds = flags.iterations.unwrap_or(DEFAULT_ROUNDS);
    if rounds == 0 {
        return Err(error!(InvalidParam, "-n must be at least 1"));
    }
    let device = flags.device.as_deref();
    config.transports = NameList::Only(vec![flags.transport.clone().unwrap_or("rc_verbs".into())]);
    if device.is_some() {
        config.net_devices = NameList::All;
    }
    let cpus = || Topology::of_host().allowed_cpus().len().clamp(1, 256) as u32;
    let threads = config.mlx5.threads.value().unwrap_or_else(cpus);
    if config.mlx5.chunk == Mlx5Config::default().chunk {
        let share = size / CHUNKS_PER_THREAD / threads.max(1) as usize;
        config.mlx5.chunk = ChunkSize::new(1 << share.max(PAGE).ilog2()).expect("a power of two");
    }
    let way = |threads, threshold| {
        let mut config = config.clone();
        (config.mlx5.threads, config.mlx5.threshold) = (Auto::Is(threads), threshold);
        open(&config, device).map(|domain| (threads, domain))
    };
    let ways = [way(1, Size::INFINITE)?, way(1, Size(0))?, way(threads, Size(0))?];
    let [(_, importer), _, (_, owner)] = &ways;

    let rates = rates(&ways, size, rounds)?;
    let mut keys = KEYS.map(|(key, timed)| KeyCost { key, timed, microseconds: None });
    let memory = &mut pages(size, true)?;
    for _ in 0..rounds {
        for (key, seconds) in keys.iter_mut().zip(key_seconds(&**owner, &**importer, memory)?) {
            let now = seconds.map(|seconds| seconds * 1e6);
            key.microseconds = key.microseconds.into_iter().chain(now).reduce(f64::min);
        }
    }
    Ok(Results { device: owner.query().name, size, rounds, rates, keys: keys.into() })
}

fn print_tables(results: &Results, out: &mut impl Write) -> std::io::Result<()> {
    let Results { device, size, rounds, rates, keys } = results;
    writeln!(out, "Registering {} with {device}, best of {rounds}\n", Size(*size))?;
    writeln!(out, "pages    threads  chunks  register MiB/s  speed-up  deregister MiB/s")?;
    for same_pages in rates.chunk_by(|a, b| a.pages == b.pages) {
        for Rates { pages, threads, chunks, register, deregister } in same_pages {
            let gain = register / same_pages[0].register;
            writeln!(
                out,
                "{pages:8} {threads:7} {chunks:7} {register:15.0} {gain:9.2} {deregister:17.0}"
            )?;
        }
    }
    writeln!(out, "\nkey        microseconds  what is timed")?;
    for KeyCost { key, timed, microseconds } in keys {
        match microseconds {
            Some(time) => writeln!(out, "{key:10} {time:12.1}  {timed}")?,
            None => writeln!(out, "{key:10} {:>12}  this domain has none", "-")?,
        }
    }
    Ok(())
}

pub(crate) fn run(flags: &Flags, config: Config) -> Result<()> {
    if flags.server.is_some() || flags.pair || flags.csv {
        return Err(error!(InvalidParam, "mem_reg takes no peer, and prints a table or --json"));
    }
    let (results, mut out) = (measure(flags, config)?, std::io::stdout());
    let printed = match flags.json {
        true => writeln!(out, "{}", serde_json::json!(results)),
        false => print_tables(&results, &mut out),
    };
    printed.doing("printing the results")
}
