//! The threads that register and release the chunks of a long range.

use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread::JoinHandle;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use ucs::sys::{Origin, without_signals};
use ucs::topology::{CpuSet, Topology};
use ucs::{Result, log};

use super::config::Binding;

/// More threads than this are made only on request. They all take the locks of one address space.
const MAX_AUTOMATIC_THREADS: usize = 16;

/// A domain's own pool, started when it is first needed.
pub(super) struct Crew {
    threads: Option<usize>,
    binding: Binding,
    device: Option<PathBuf>,
    started: OnceLock<Option<Started>>,
}

struct Started {
    pool: ThreadPool,
    threads: Vec<JoinHandle<()>>,
    /// A forked child has none of the threads.
    origin: Origin,
}

fn bind(cpus: &CpuSet) {
    if let Err(error) = Topology::of_host().bind_thread(cpus) {
        log!(Diag, "a registering thread stays unbound: {error}");
    }
}

impl Crew {
    pub(super) fn new(threads: Option<usize>, binding: Binding, device: Option<PathBuf>) -> Self {
        Self { threads, binding, device, started: OnceLock::new() }
    }

    fn size(&self) -> usize {
        let cpus = || Topology::of_host().allowed_cpus().len().min(MAX_AUTOMATIC_THREADS);
        self.threads.unwrap_or_else(cpus)
    }

    /// Whether to cut ranges into chunks. On one CPU that would only add a step to each access.
    pub(super) fn is_wanted(&self) -> bool {
        self.threads.is_some() || self.size() > 1
    }

    fn start(&self) -> Option<Started> {
        let mut threads = Vec::new();
        let pool = ThreadPoolBuilder::new()
            .num_threads(self.size())
            // They would inherit the CPUs of the thread that happens to register first.
            .start_handler(|_| bind(&Topology::of_host().allowed_cpus()))
            .spawn_handler(|thread| {
                let named = std::thread::Builder::new().name(format!("ucr-reg{}", thread.index()));
                threads.push(without_signals(|| named.spawn(|| thread.run()))?);
                Ok(())
            })
            .build();
        let pool = pool.inspect_err(|error| log!(Diag, "one thread registers all chunks: {error}"));
        Some(Started { pool: pool.ok()?, threads, origin: Origin::here() })
    }

    fn pool(&self) -> Option<&ThreadPool> {
        let started = self.started.get_or_init(|| self.start()).as_ref()?;
        (!started.origin.is_inherited()).then_some(&started.pool)
    }

    /// Gives each thread one of the CPUs that the binding names for the memory at `address`.
    fn place(&self, pool: &ThreadPool, address: usize) {
        let host = Topology::of_host();
        let near = match (self.binding, &self.device) {
            (Binding::None, _) => return,
            (Binding::Device, Some(device)) => host.cpus_near_device(device),
            (Binding::Device, None) => host.allowed_cpus(),
            (Binding::Memory, _) => host.cpus_near_memory(address),
        };
        log!(Debug, "binding the registering threads to the CPUs {near}");
        pool.broadcast(|thread| {
            if let Some(cpu) = near.iter().cycle().nth(thread.index()) {
                bind(&[cpu].into_iter().collect());
            }
        });
    }

    /// Makes `count` pieces of the memory at `address`. If one fails, no more are begun and the
    /// others are dropped.
    pub(super) fn make<T: Send>(
        &self,
        address: usize,
        count: usize,
        make: impl Fn(usize) -> Result<T> + Send + Sync,
    ) -> Result<Vec<T>> {
        let Some(pool) = (count > 1).then(|| self.pool()).flatten() else {
            return (0..count).map(make).collect();
        };
        self.place(pool, address);
        pool.install(|| (0..count).into_par_iter().with_max_len(1).map(make).collect())
    }

    /// Drops `pieces` in parallel.
    pub(super) fn release<T: Send>(&self, pieces: Vec<T>) {
        if let Some(pool) = (pieces.len() > 1).then(|| self.pool()).flatten() {
            pool.install(|| pieces.into_par_iter().with_max_len(1).for_each(drop));
        }
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        let Some(started) = self.started.take().flatten() else { return };
        drop(started.pool);
        for thread in started.threads {
            // rayon hands a job's panic to the job's caller, so there is none to report here.
            let _ = thread.join();
        }
    }
}
