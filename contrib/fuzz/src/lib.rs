//! What the fuzz targets share: the forms of their inputs, and live objects to feed them to.

#[path = "../../../gtest/src/forging.rs"]
mod forging;
pub mod rc;
pub mod tcp;
pub mod user;

use std::hash::{BuildHasher, RandomState};

pub use forging::{envelopes, find, reseal};
use ucp::{Config, Context, Settings, Worker};
use uct::{Interface, InterfaceParams, Resource};

/// Small thresholds let short inputs reach every protocol, and nothing waits when it is dropped.
const COMMON: &str = "LOG_LEVEL=fatal NET_DEVICES=lo,mlx5_0:1 RNDV_THRESH=2k ZCOPY_THRESH=512 \
    TCP_LINGER=0s RC_LINGER=0s RC_RX_QUEUE_LEN=16 RC_TX_CQ_LEN=256 CMA_ALLOW_PTRACE=y";

/// The common settings, changed by `NAME=value` words.
pub fn config(settings: &str) -> Config {
    let mut config = Config::default();
    for setting in COMMON.split_whitespace().chain(settings.split_whitespace()) {
        let (name, value) = setting.split_once('=').unwrap();
        config.set(name, value).unwrap();
    }
    config
}

pub fn context(settings: &str) -> Context {
    Context::new(config(settings)).unwrap()
}

/// A worker that [`settle`] can drive.
pub fn worker(context: &Context) -> Worker {
    context.worker_builder().with_wakeup(true).build().unwrap()
}

pub fn resources(settings: &str) -> Vec<Resource> {
    let config = config(settings).uct;
    uct::discover(&config, &uct::components(&config)).unwrap().resources
}

pub fn interface(resource: &Resource) -> Interface {
    let mut params = InterfaceParams::default();
    params.wakeup = true;
    resource.open(&params).unwrap()
}

/// Lets a worker do all that it can. Arming has it look at its sockets whatever the time is.
pub fn settle(worker: &Worker) {
    for _ in 0..64 {
        let is_idle = worker.arm().unwrap() == ucp::Armed::Yes;
        if worker.progress() == 0 && is_idle {
            return;
        }
    }
}

/// Stops unless `run` has isolated this process, and writes `seeds` to the corpus.
///
/// A fuzzed address or key can name any host, socket or process.
pub fn begin(seeds: impl FnOnce() -> Vec<Vec<u8>>) {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let is_isolated = read("/proc/1/cmdline").contains("fuzz/run\0--isolated\0")
        && read("/proc/net/dev").lines().filter(|line| line.contains(':')).count() == 1;
    assert!(is_isolated, "a fuzz target must be started by contrib/fuzz/run");
    // Seeds name live objects, and so are made by the process that uses them.
    let (seeds, names) = (seeds(), RandomState::new());
    if let Ok(corpus) = std::env::var("UCR_FUZZ_CORPUS") {
        for seed in seeds {
            std::fs::write(format!("{corpus}/{:x}", names.hash_one(&seed)), seed).unwrap();
        }
    }
}

/// Comes between the steps of an input. Unlike a length, it survives insertions and deletions.
pub const BREAK: [u8; 3] = *b"\xfe|\xfd";

/// The first steps of `input`.
pub fn steps(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut rest = Some(input);
    let next = move || {
        let bytes = rest?;
        let end = bytes.windows(BREAK.len()).position(|window| window == BREAK);
        rest = end.map(|end| &bytes[end + BREAK.len()..]);
        Some(&bytes[..end.unwrap_or(bytes.len())])
    };
    std::iter::from_fn(next).take(48)
}

/// The flags in the first byte of what [`forge`] reads.
const OVER_SAMPLE: u8 = 1;
const SEALED: u8 = 2;

/// Bytes for a parser: the rest of `input`, or the differences from a valid `sample` that it
/// holds, which is how it gets past secrets. Its checksums may then be made right.
pub fn forge(input: &[u8], sample: &[u8]) -> Vec<u8> {
    let Some((&flags, bytes)) = input.split_first() else { return Vec::new() };
    let mut bytes = bytes.to_vec();
    if flags & OVER_SAMPLE != 0 {
        bytes.iter_mut().zip(sample).for_each(|(byte, valid)| *byte ^= valid);
    }
    if flags & SEALED != 0 {
        reseal(&mut bytes);
    }
    bytes
}

/// The inputs from which [`forge`] makes `sample` itself.
pub fn forms_of(sample: &[u8]) -> [Vec<u8>; 2] {
    [[&[SEALED], sample].concat(), [vec![SEALED | OVER_SAMPLE], vec![0; sample.len()]].concat()]
}
