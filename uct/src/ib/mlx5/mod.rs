//! mlx5 adapters (ConnectX and BlueField), through DevX: commands sent straight to the firmware.
//!
//! [`layout`] and [`command`] are pure. [`backing`] pins memory and builds every key over it,
//! [`issuer`] names those keys, and [`registration`] decides which a region has. [`queues`] is
//! the data path of rc_mlx5.

mod backing;
pub(crate) mod command;
mod config;
mod crew;
mod devx;
mod domain;
pub(crate) mod export;
pub(crate) mod history;
mod issuer;
pub(crate) mod layout;
mod queues;
mod registration;

use std::sync::Arc;

use command::{AdapterCapabilities, Page, QueryCapabilities};
pub use config::{Binding, ChunkSize, Mlx5Config, RelaxedOrdering, UseDevx};
pub(crate) use queues::Mlx5Queues;
use ucs::{Result, log};

use super::domain::VerbsDomain;
use super::verbs::Listed;
use super::{Adapter, RC_MLX5};
use crate::selection::is_selected;
use crate::{Config, MemoryDomain};

/// What an adapter needs in order to open rc_mlx5.
pub(crate) struct Direct {
    devx: Arc<devx::Devx>,
    capabilities: AdapterCapabilities,
}

impl Direct {
    /// Whether its queues can use memory that is not pinned.
    pub(super) fn resolves_page_faults(&self) -> bool {
        self.capabilities.devx_page_faults
    }
}

fn open_devx(listed: &Listed, config: &Config) -> Result<Arc<dyn MemoryDomain>> {
    let adapter = Adapter::new(devx::open_context(listed)?, &config.ib)?;
    let devx = devx::Devx::new(&adapter.pd)?;
    let capabilities =
        AdapterCapabilities::gather(|page: Page| devx.run(&QueryCapabilities(page)))?;
    if capabilities.direct_queues && is_selected(config, RC_MLX5) {
        let direct = || Direct { devx: devx.clone(), capabilities: capabilities.clone() };
        adapter.direct.get_or_init(direct);
    }
    if capabilities.max_entries == 0 {
        log!(Diag, "{} has no KSM keys, so each region is one piece with one key", listed.name());
        return Ok(Arc::new(VerbsDomain(adapter.into())));
    }
    let issuer = issuer::Issuer::new(&devx, capabilities, &config.mlx5)?;
    Ok(Arc::new(domain::DevxDomain::new(adapter, issuer, &config.mlx5)))
}

/// The adapter's DevX domain, or `None` if plain verbs are to serve it.
pub(super) fn open(listed: &Listed, config: &Config) -> Result<Option<Arc<dyn MemoryDomain>>> {
    if config.mlx5.devx == UseDevx::No || !devx::is_mlx5(listed) {
        return Ok(None);
    }
    match open_devx(listed, config) {
        Ok(domain) => Ok(Some(domain)),
        Err(why) if config.mlx5.devx == UseDevx::Yes => {
            let why = why.context("UCX_IB_MLX5_DEVX=yes, but DevX is not usable");
            // Other transports may hide the loss of this one.
            log!(Error, "{}: {why}", listed.name());
            Err(why)
        }
        Err(why) => {
            log!(Diag, "{} is used through plain verbs, without DevX: {why}", listed.name());
            Ok(None)
        }
    }
}
