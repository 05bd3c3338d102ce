//! What the tests share: seeds, deadlines, payloads, and peers to talk to.

pub mod allocations;
pub mod child;
pub mod fabric;
pub mod fixtures;
pub mod forging;
pub mod host;
pub mod interfaces;
pub mod process;
pub mod replacing;
pub mod workers;

use std::time::{Duration, Instant};

use proptest::test_runner::RngSeed;
use ucp::{Config, Settings};

/// How long any one wait may take. It is generous, since tests share two processors.
pub const DEADLINE: Duration = Duration::from_secs(60);

fn number_from_env(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |text| text.parse().unwrap_or_else(|_| panic!("{name} takes a number")))
}

/// Whether this is the full tier, which has time for default timeouts and asserts tight bounds.
pub fn is_full() -> bool {
    number_from_env("UCR_TEST_FULL", 0) != 0
}

/// Runs `count` cases times `UCR_TEST_SCALE`, from the seed `UCR_TEST_SEED`.
pub fn cases(count: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: count * number_from_env("UCR_TEST_SCALE", 1) as u32,
        rng_seed: RngSeed::Fixed(number_from_env("UCR_TEST_SEED", 1)),
        failure_persistence: None,
        max_shrink_time: 30_000,
        ..Default::default()
    }
}

/// Calls `done` until it holds.
///
/// # Panics
/// After [`DEADLINE`].
#[track_caller]
pub fn until(what: &str, mut done: impl FnMut() -> bool) {
    let start = Instant::now();
    for turn in 1u64.. {
        if done() {
            return;
        }
        if turn % 256 == 0 {
            assert!(start.elapsed() < DEADLINE, "timed out waiting for {what}");
            std::thread::yield_now();
        }
    }
}

/// Calls `step` over and over for `time`, to show that something does not happen.
pub fn for_a_while(time: Duration, mut step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < time {
        step();
    }
}

/// The eight bytes at `index` of the payload with this `seed`.
pub fn payload_word(seed: u64, index: usize) -> [u8; 8] {
    let mixed = (seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ index as u64).wrapping_add(1);
    let mixed = mixed.wrapping_mul(0xd1b5_4a32_d192_ed03);
    (mixed ^ mixed >> 29).to_le_bytes()
}

/// Bytes that differ with `seed` and along their length.
pub fn payload(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, word) in bytes.as_chunks_mut().0.iter_mut().enumerate() {
        *word = payload_word(seed, index);
    }
    bytes.truncate(len);
    bytes
}

/// Compares without printing megabytes.
#[track_caller]
pub fn assert_same(found: &[u8], expected: &[u8]) {
    assert_eq!(found.len(), expected.len(), "the lengths differ");
    if found != expected {
        let at = found.iter().zip(expected).position(|(a, b)| a != b);
        panic!("byte {at:?} of {} differs", found.len());
    }
}

/// Settings that keep to loopback, changed by `NAME=value` words. The environment is ignored.
pub fn config(settings: &str) -> Config {
    let mut config =
        Config::from_vars([("UCX_NET_DEVICES", "lo"), ("UCX_CMA_ALLOW_PTRACE", "y")]).unwrap();
    for setting in settings.split_whitespace() {
        let (name, value) = setting.split_once('=').expect("a setting is NAME=value");
        config.set(name, value).unwrap();
    }
    config
}

/// The `ADAPTER:PORT` that `UCR_TEST_RDMA` names.
///
/// A test that needs one is `#[ignore]`d and has `rdma` in its name, which is how
/// `contrib/test-rdma` finds it.
pub fn rdma_device() -> String {
    std::env::var("UCR_TEST_RDMA").expect("this test needs an adapter: run contrib/test-rdma")
}

/// Settings for [`config`] that select rc_verbs, or `UCR_TEST_TRANSPORT`, on that adapter, followed
/// by `more`. They include the environment's `UCX_IB_*`, which a fabric may need, and keep the
/// queues quick to open.
pub fn rdma_settings(more: &str) -> String {
    let fabric = std::env::vars().filter(|(name, _)| name.starts_with("UCX_IB_"));
    let fabric: String = fabric.map(|(name, value)| format!("{name}={value} ")).collect();
    let device = rdma_device();
    let transport = std::env::var("UCR_TEST_TRANSPORT").unwrap_or("rc_verbs".into());
    format!(
        "TLS={transport} NET_DEVICES={device} RC_RX_QUEUE_LEN=64 RC_TX_CQ_LEN=1024 {fabric}{more}"
    )
}

/// Makes a module for each variant, in which each test is called with that variant's settings.
/// A variant's attributes go on each of its tests.
#[macro_export]
macro_rules! for_each_variant {
    ([$($(#[$attr:meta])* $variant:ident: $settings:expr),* $(,)?] $tests:tt) => {
        $($crate::for_each_variant!(@module $variant $settings, [$(#[$attr])*], $tests);)*
    };
    (@module $variant:ident $settings:expr, $attrs:tt, [$($test:ident),* $(,)?]) => {
        mod $variant {
            $($crate::for_each_variant!(@test $test $settings, $attrs);)*
        }
    };
    (@test $test:ident $settings:expr, [$($attrs:tt)*]) => {
        #[test] $($attrs)* fn $test() { super::$test($settings) }
    };
}

#[cfg(doctest)]
#[doc = include_str!("../../README.md")]
struct Readme;

#[cfg(doctest)]
#[doc = include_str!("../../docs/futures.md")]
struct Futures;
