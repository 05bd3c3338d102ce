//! What all workers of a process share: settings, memory domains and allocations.

use std::fmt;
use std::sync::Arc;

use ucs::{Result, log};
use uct::{Component, Resource};

use crate::memory::Allocator;
use crate::{Config, Memory, Worker};

/// The transports and devices that are in use. Clones are handles to the same context, and can
/// go to other threads.
#[derive(Clone)]
pub struct Context(Arc<Shared>);

struct Shared {
    config: Config,
    resources: Vec<Resource>,
    allocator: Arc<Allocator>,
}

impl Context {
    /// Opens the built-in transports that `config` selects.
    pub fn new(config: Config) -> Result<Self> {
        let components = uct::components(&config.uct);
        Self::with_components(config, &components)
    }

    /// Opens the transports that `config` selects among `components`, which may add to or
    /// replace [`uct::components`].
    pub fn with_components(config: Config, components: &[Box<dyn Component>]) -> Result<Self> {
        log::set_level(config.log_level);
        let found = uct::discover(&config.uct, components)?;
        for (transport, why) in &found.unavailable {
            log!(Diag, "{transport} is not available: {why}");
        }
        log!(Debug, "using {:?}", found.resources);
        let allocator = Allocator::new(&found.resources);
        Ok(Self(Arc::new(Shared { config, resources: found.resources, allocator })))
    }

    /// Makes a worker for the calling thread, with an interface on every device.
    pub fn worker(&self) -> Result<Worker> {
        Worker::new(self)
    }

    /// Allocates `len` zeroed bytes that peers on this host can receive from with a single copy.
    pub fn allocate(&self, len: usize) -> Result<Memory> {
        self.0.allocator.allocate(len)
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    pub(crate) fn resources(&self) -> &[Resource] {
        &self.0.resources
    }

    pub(crate) fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Context").field(&self.0.resources).finish()
    }
}
