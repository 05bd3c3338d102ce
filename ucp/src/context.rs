//! What all workers of a process share: settings, memory domains and mappings.

use std::fmt;
use std::sync::Arc;

use ucs::sys::{ProcessBound, inherited};
use ucs::{Result, error, log};
use uct::{Component, CudaDomain, Resource};

use crate::Config;
use crate::address::MAX_ENTRIES;
use crate::memory::{Domain, Registry};
use crate::wireup::MAX_RAILS;

/// The transports and devices that are in use. Clones are handles to the same context, and can
/// go to other threads. A child of `fork` may drop it, and all that came from it, but needs a
/// context of its own to communicate.
#[derive(Clone)]
pub struct Context(Arc<ProcessBound<Shared>>);

struct Shared {
    id: u64,
    config: Config,
    /// Each with the index of its domain.
    resources: Vec<(Resource, usize)>,
    domains: Vec<Domain>,
    cuda: Result<Arc<CudaDomain>>,
    registry: Registry,
}

impl Context {
    /// Opens the built-in transports that `config` selects.
    ///
    /// # Errors
    /// If a setting is out of range or names an unknown transport, or if no device is left.
    pub fn new(config: Config) -> Result<Self> {
        let components = uct::components(&config.uct);
        Self::with_components(config, &components)
    }

    /// Opens the transports that `config` selects among `components`, which may add to or
    /// replace [`uct::components`].
    pub fn with_components(config: Config, components: &[Box<dyn Component>]) -> Result<Self> {
        // The level is the whole process's, so another library's defaults must not reset it.
        if config.log_level != Config::default().log_level {
            log::set_level(config.log_level);
        }
        if !(1..=MAX_RAILS).contains(&(config.max_rails as usize)) {
            let rails = config.max_rails;
            let why = error!(InvalidParam, "UCX_MAX_RNDV_RAILS={rails} is not 1 to {MAX_RAILS}");
            return Err(ucs::config::with_origin(why));
        }
        let found = uct::discover(&config.uct, components)?;
        for (transport, why) in &found.unavailable {
            log!(Diag, "{transport} is not available: {why}");
        }
        log!(Debug, "using {:?}", found.resources);
        if found.resources.len() > MAX_ENTRIES {
            return Err(error!(
                ExceedsLimit,
                "there are more than {MAX_ENTRIES} devices; choose some with UCX_NET_DEVICES"
            ));
        }
        let (mut resources, mut domains) = (Vec::new(), Vec::<Domain>::new());
        for resource in found.resources {
            let known = domains.iter().position(|known| known.is(&resource.domain));
            let index = known.unwrap_or(domains.len());
            if known.is_none() {
                domains.push(Domain::new(resource.domain.clone(), &config));
            }
            resources.push((resource, index));
        }
        let cuda = found.cuda.ok_or_else(|| {
            let absent = found.unavailable.into_iter().find(|(name, _)| *name == CudaDomain::NAME);
            absent.map_or_else(|| error!(Unsupported, "UCX_TLS leaves cuda out"), |(_, why)| why)
        });
        let (id, registry) = (ucs::sys::random() as u64, Registry::default());
        Ok(Self(Arc::new(Shared { id, config, resources, domains, cuda, registry }.into())))
    }

    /// The settings that it was made with.
    #[inline]
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    /// Fails in a child of the process that made it.
    pub(crate) fn check_own(&self) -> Result<()> {
        if self.is_inherited() { Err(inherited("the context")) } else { Ok(()) }
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.id
    }

    pub(crate) fn resources(&self) -> &[(Resource, usize)] {
        &self.0.resources
    }

    #[inline]
    pub(crate) fn domains(&self) -> &[Domain] {
        &self.0.domains
    }

    /// The domain of device memory, or why there is none.
    #[inline]
    pub(crate) fn cuda(&self) -> Result<&Arc<CudaDomain>, &ucs::Error> {
        self.0.cuda.as_ref()
    }

    #[inline]
    pub(crate) fn registry(&self) -> &Registry {
        &self.0.registry
    }
}

impl fmt::Debug for Context {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let devices = self.0.resources.iter().map(|(resource, _)| resource);
        f.debug_tuple("Context").field(&devices.collect::<Vec<_>>()).finish()
    }
}
