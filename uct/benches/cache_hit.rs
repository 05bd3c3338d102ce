//! The cost of a hit in the registration cache, with the kernel's monitor: `cargo bench -p ucr-uct`.
//!
//! A hit never reaches the domain, so the one of `self` stands in for an adapter's.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::Instant;

use ucs::config::Settings;
use ucs::{Result, error};
use uct::{Access, Config, RegistrationCache};

const BUFFER: usize = 4096;
const ROUNDS: usize = 9;
const GETS: usize = 500_000;
/// A prime, so that stepping by it visits every buffer, in an order that defeats prefetching.
const SCATTER: usize = 7919;

fn main() -> Result<()> {
    let unlimited = [("UCX_RCACHE_MAX_REGIONS", "inf"), ("UCX_RCACHE_MAX_SIZE", "inf")];
    let config = Config::from_vars([("UCX_TLS", "self")].into_iter().chain(unlimited))?;
    let domain = uct::discover(&config, &uct::components(&config))?.resources.remove(0).domain;
    println!("ns to get and drop, median of {ROUNDS} rounds");
    println!("{:>8} {:>12} {:>12} {:>8}", "regions", "one buffer", "all buffers", "misses");
    for regions in [100, 100_000] {
        let memory = vec![0; regions * BUFFER];
        let cache = RegistrationCache::new(domain.clone(), &config.cache);
        if !cache.is_active() {
            return Err(error!(Unsupported, "there is no cache, since userfaultfd is denied"));
        }
        let get = |index: usize| {
            // SAFETY: `memory` outlives the cache, and nobody is given a key.
            unsafe { cache.get(memory[index * BUFFER..][..BUFFER].into(), Access::READ.into()) }
        };
        (0..regions).try_for_each(|index| get(index).map(drop))?;
        let median_ns = |step: usize| {
            let mut rounds = [(); ROUNDS].map(|()| {
                let start = Instant::now();
                (0..GETS).for_each(|turn| drop(black_box(get(turn * step % regions))));
                start.elapsed()
            });
            rounds.sort();
            rounds[ROUNDS / 2].as_nanos() as f64 / GETS as f64
        };
        let (one, all) = (median_ns(0), median_ns(SCATTER));
        let misses = cache.counters().misses - regions as u64;
        println!("{regions:>8} {one:>12.0} {all:>12.0} {misses:>8}");
    }
    Ok(())
}
