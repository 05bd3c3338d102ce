//! Applies `UCX_TLS` and `UCX_NET_DEVICES` to what the components find.

use std::sync::Arc;

use rustix::event::{EventfdFlags, eventfd};
use ucs::config::{NameList, Value, with_origin};
use ucs::{Error, OsContext, Result, error, log};

use crate::ib::RC_MLX5;
use crate::{Component, Config, CudaDomain, Resource, Scope};

/// UCX's names for groups of transports, and for transports that ours stand in for.
const ALIASES: &[(&[&str], &[&str])] = &[
    (&["sm", "shm"], &["shm", "cma"]),
    (&["mm", "posix", "sysv"], &["shm"]),
    (&["rc", "rc_v", "ib"], &["rc_verbs"]),
    (&["rc_x"], &["rc_mlx5"]),
    (&["cuda"], &[CudaDomain::NAME]),
];

/// UCX's other transports. Job scripts name them on hosts that lack them, so they are no mistake.
const UCX_TRANSPORTS: &str = "rc_verbs rc_mlx5 rc_gda ud ud_v ud_x ud_verbs ud_mlx5 dc dc_x \
    dc_mlx5 gga gga_mlx5 srd knem xpmem cuda cuda_copy cuda_ipc gdr_copy rocm rocm_copy rocm_ipc \
    ze ze_copy ze_ipc gaudi ugni ugni_rdma ugni_smsg ugni_udt";

/// What [`discover`] found.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Discovery {
    /// The devices that the settings allow, in the order of their components.
    pub resources: Vec<Resource>,
    /// The domain of device memory, if the settings allow it and there is a driver.
    pub cuda: Option<Arc<CudaDomain>>,
    /// The transports that the settings allow but that cannot be used, each with the reason.
    pub unavailable: Vec<(&'static str, Error)>,
}

/// Whether the item `written` in `UCX_TLS` stands for `transport`.
fn stands_for(written: &str, transport: &str) -> bool {
    let written = written.to_ascii_lowercase();
    let written = written.strip_suffix(":aux").unwrap_or(&written);
    if let Some(exact) = written.strip_prefix('\\') {
        return exact == transport;
    }
    written == transport
        || ALIASES
            .iter()
            .any(|(names, group)| names.contains(&written) && group.contains(&transport))
}

/// Whether `UCX_TLS` selects `transport`. rc_mlx5 has never run on hardware, so it must be named.
pub(crate) fn is_selected(config: &Config, transport: &str) -> bool {
    (transport != RC_MLX5 || matches!(config.transports, NameList::Only(_)))
        && config.transports.allows(|name| stands_for(name, transport))
}

fn check_transport_names(list: &NameList, ours: &[&str]) -> Result<()> {
    let known = || ours.iter().copied().chain(UCX_TRANSPORTS.split_whitespace());
    let is_known =
        |name: &str| known().any(|known| stands_for(name.trim_start_matches('\\'), known));
    match list.names().iter().find(|name| !is_known(name)) {
        None => Ok(()),
        Some(name) => Err(error!(
            InvalidParam,
            "UCX_TLS names the unknown transport {name:?}: it takes all, or a comma-separated \
             list of {}, sm and rc, with ^ in front to leave them out",
            ours.join(", ")
        )),
    }
}

/// Without a few descriptors, transports would pass for absent, and their loss go unexplained.
fn check_descriptors() -> Result<()> {
    const NEEDED: usize = 4;
    let opened = (0..NEEDED).map(|_| eventfd(0, EventfdFlags::CLOEXEC));
    match opened.collect::<Result<Vec<_>, _>>().doing("looking for transports") {
        Err(error) if error.status() == ucs::Status::ExceedsLimit => Err(error),
        _ => Ok(()),
    }
}

/// Opens the domains of the `components` that `config` selects, and lists their devices.
///
/// Fails if `UCX_TLS` holds an unknown name, if the settings leave nothing to use, or if
/// descriptors have run out.
pub fn discover(config: &Config, components: &[Box<dyn Component>]) -> Result<Discovery> {
    config.warn_of_unknown();
    select(config, components).map_err(with_origin)
}

fn select(config: &Config, components: &[Box<dyn Component>]) -> Result<Discovery> {
    let ours: Vec<_> = components.iter().flat_map(|c| c.transports()).copied().collect();
    check_transport_names(&config.transports, &ours)?;
    check_descriptors()?;
    let selected = |transport: &str| is_selected(config, transport);

    let mut found = Discovery::default();
    let mut network_devices = Vec::new();
    for component in components {
        let wanted: Vec<_> =
            component.transports().iter().copied().filter(|t| selected(t)).collect();
        if wanted.is_empty() {
            continue;
        }
        let domains = component.open().unwrap_or_else(|error| {
            found.unavailable.extend(wanted.iter().map(|&transport| (transport, error.clone())));
            Vec::new()
        });
        let mut devices = domains.iter().flat_map(|domain| domain.devices());
        if wanted.contains(&RC_MLX5)
            && !domains.is_empty()
            && !devices.any(|d| d.transport == RC_MLX5)
        {
            let why = error!(Unsupported, "no adapter makes queues through DevX");
            found.unavailable.push((RC_MLX5, why));
        }
        for domain in domains {
            for device in domain.devices().into_iter().filter(|d| wanted.contains(&d.transport)) {
                if device.scope == Scope::Network {
                    network_devices.push(device.name.clone());
                    if !config.net_devices.allows(|name| name.eq_ignore_ascii_case(&device.name)) {
                        continue;
                    }
                }
                found.resources.push(Resource { domain: domain.clone(), device });
            }
        }
    }

    let present = network_devices.join(", ");
    if found.resources.is_empty() {
        let mut cause = format!("UCX_TLS={}", config.transports.to_text());
        if !network_devices.is_empty() {
            let devices = config.net_devices.to_text();
            cause += &format!(" with UCX_NET_DEVICES={devices} (this host has {present})");
        }
        cause += &format!(" leaves no transport to use; this library has {}", ours.join(", "));
        for (transport, why) in &found.unavailable {
            cause += &format!("; {transport}: {why}");
        }
        return Err(error!(NoDevice, "{cause}"));
    }
    if let (NameList::Only(names), false) = (&config.net_devices, network_devices.is_empty()) {
        let is_present = |name: &str| network_devices.iter().any(|d| d.eq_ignore_ascii_case(name));
        for name in names.iter().filter(|name| !is_present(name)) {
            let why = error!(
                NoDevice,
                "UCX_NET_DEVICES names {name:?}, but this host has only {present}"
            );
            log!(Warn, "{}", with_origin(why));
        }
    }
    if selected(CudaDomain::NAME) {
        match CudaDomain::open(&config.cuda) {
            Ok(domain) => found.cuda = Some(Arc::new(domain)),
            Err(why) => found.unavailable.push((CudaDomain::NAME, why)),
        }
    }
    Ok(found)
}
