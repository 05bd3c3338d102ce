//! InfiniBand and RoCE.
//!
//! Each adapter has one memory domain. Whichever kind that is, it is built on an [`Adapter`],
//! packs [`IbKey`](key::IbKey)s, and leaves its interfaces to the adapter.

mod adapter;
mod buffers;
mod config;
mod datagram;
mod domain;
pub(crate) mod key;
pub(crate) mod mlx5;
mod port;
pub(crate) mod rc;
mod verbs;

use std::sync::Arc;

use adapter::Adapter;
pub(crate) use adapter::RC_MLX5;
pub use config::IbConfig;
use ucs::config::{NameList, Value, with_origin};
use ucs::{Result, error, log};
use verbs::Listed;

use crate::{Component, Config, MemoryDomain};

pub(crate) struct IbComponent(pub(crate) Config);

impl IbComponent {
    /// The best kind of domain that the adapter has. Plain verbs serve every adapter, and so are
    /// tried last.
    fn open_domain(&self, listed: &Listed) -> Result<Arc<dyn MemoryDomain>> {
        if let Some(domain) = mlx5::open(listed, &self.0)? {
            return Ok(domain);
        }
        let adapter = Adapter::new(listed.open()?, &self.0.ib)?;
        Ok(Arc::new(domain::VerbsDomain(adapter.into())))
    }

    /// Whether `UCX_NET_DEVICES` could select one of its ports. If not, it is left unopened.
    fn is_wanted(&self, listed: &Listed) -> bool {
        let NameList::Only(names) = &self.0.net_devices else { return true };
        let adapters = names.iter().filter_map(|name| name.split_once(':'));
        adapters.into_iter().any(|(adapter, _)| adapter.eq_ignore_ascii_case(&listed.name()))
    }
}

impl Component for IbComponent {
    fn transports(&self) -> &[&'static str] {
        &[adapter::RC_VERBS, RC_MLX5]
    }

    fn open(&self) -> Result<Vec<Arc<dyn MemoryDomain>>> {
        let (mut domains, mut failure) = (Vec::new(), None);
        let adapters = verbs::list_adapters()?;
        // Other transports may take over, so the error alone could go unseen.
        let valid = self.0.ib.validate().and(self.0.mlx5.validate());
        valid.map_err(with_origin).inspect_err(|why| log!(Warn, "{why}"))?;
        for listed in adapters.iter().filter(|listed| self.is_wanted(listed)) {
            match self.open_domain(listed).map_err(|why| why.context(listed.name())) {
                Ok(domain) => domains.push(domain),
                Err(why) => {
                    log!(Diag, "{why}");
                    failure = Some(why);
                }
            }
        }
        if domains.is_empty() {
            let names: Vec<_> = adapters.iter().map(Listed::name).collect();
            let (wanted, names) = (self.0.net_devices.to_text(), names.join(", "));
            return Err(failure.unwrap_or_else(|| {
                error!(NoDevice, "UCX_NET_DEVICES={wanted} names no ADAPTER:PORT of {names}")
            }));
        }
        Ok(domains)
    }
}
