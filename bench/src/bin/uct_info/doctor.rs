//! `--doctor`: tries what ucr needs of this host, and says what each lack costs and how to mend it.

use std::fmt;
use std::io::{Read, Write};
use std::process::{Command, Stdio};

use rustix::process::{Resource as Limit, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};
use ucs::config::{NameList, Value};
use ucs::unmap::UnmapMonitor;
use ucs::{OsContext, Result, error};
use uct::{Caching, Config, Interface, InterfaceParams, Resource};

const SECCOMP: &str = "allow it in the seccomp profile of the container or service";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Grade {
    Ok,
    /// A lack that is ordinary, or that costs nothing on this host.
    Note,
    /// Programs run, but worse than this host allows.
    Warning,
    /// Programs do not run.
    Failure,
}

pub(crate) struct Finding {
    pub(crate) grade: Grade,
    subject: &'static str,
    fact: String,
    /// What it costs, and how to mend it.
    advice: Option<(&'static str, String)>,
}

impl Finding {
    fn new(subject: &'static str, fact: impl ToString) -> Self {
        Self { grade: Grade::Ok, subject, fact: fact.to_string(), advice: None }
    }

    fn costs(self, grade: Grade, cost: &'static str, remedy: impl Into<String>) -> Self {
        Self { grade, advice: Some((cost, remedy.into())), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let grade = ["ok", "note", "warning", "FAILURE"][self.grade as usize];
        writeln!(f, "{grade:<8}{}: {}", self.subject, self.fact)?;
        let Some((cost, remedy)) = &self.advice else { return Ok(()) };
        writeln!(f, "        Cost: {cost}.\n        To mend: {remedy}.")
    }
}

/// The devices of `transport`, whatever the settings select.
fn devices(config: &Config, transport: &str) -> Result<Vec<Resource>> {
    let mut config = config.clone();
    // `self` is always there, so a lack is given as the transport's own reason.
    config.transports = NameList::Only(vec!["self".into(), format!("\\{transport}")]);
    config.net_devices = NameList::All;
    let mut found = uct::discover(&config, &uct::components(&config))?;
    found.resources.retain(|resource| resource.device.transport == transport);
    found.unavailable.pop().map_or(Ok(found.resources), |(_, why)| Err(why))
}

fn open(config: &Config, transport: &str) -> Result<Interface> {
    let found = devices(config, transport)?;
    found.first().ok_or(ucs::Status::NoDevice)?.open(&InterfaceParams::default())
}

fn locked_memory(has_rdma: bool) -> Finding {
    let finding = |fact| Finding::new("locked memory", fact);
    let Some(limit) = getrlimit(Limit::Memlock).current else {
        return finding("ulimit -l is unlimited".into());
    };
    let limit = format!("ulimit -l is {} (KiB)", limit >> 10);
    // The capability counts only in the first user namespace, which maps every id.
    let is_first = std::fs::read_to_string("/proc/self/uid_map")
        .map_or(true, |map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    if is_first && capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK))
    {
        return finding(format!("{limit}, but this process is exempt, as it has CAP_IPC_LOCK"));
    }
    let (grade, cost) = match has_rdma {
        true => (
            Grade::Warning,
            "a worker pins about 5 MiB for each RDMA port, and does without a port beyond the \
             limit; large mappings fail, and large messages are copied",
        ),
        false => (Grade::Note, "nothing here, since only RDMA pins memory"),
    };
    finding(limit).costs(
        grade,
        cost,
        "`ulimit -l unlimited`, which `* - memlock unlimited` in /etc/security/limits.conf allows; \
         LimitMEMLOCK=infinity for a service; `--ulimit memlock=-1` for Docker",
    )
}

/// The other process of the cma check: connects to the address on standard input.
pub(crate) fn read_parent(config: &Config) -> Result<()> {
    let mut address = Vec::new();
    std::io::stdin().read_to_end(&mut address).doing("reading an address")?;
    if let Err(why) = open(config, "cma").and_then(|mut interface| interface.connect(&address)) {
        write!(std::io::stdout(), "{why}").doing("printing")?;
    }
    Ok(())
}

/// A process may always read itself, and under Yama its children. So a child has to read us.
fn be_read_by_a_child(config: &Config) -> Result<()> {
    let (interface, action) = (open(config, "cma")?, "running a second process");
    let mut command = Command::new(std::env::current_exe().doing(action)?);
    command.arg("--read-parent").env("UCX_LOG_LEVEL", "error");
    let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().doing(action)?;
    let sent = child.stdin.take().map_or(Ok(()), |mut to| to.write_all(&interface.address()));
    let output = child.wait_with_output().doing(action)?;
    match String::from_utf8_lossy(&output.stdout) {
        _ if !output.status.success() => Err(error!(Io, "{action}: {}", output.status)),
        why if !why.is_empty() => Err(error!(Unreachable, "{why}")),
        _ => sent.doing(action),
    }
}

fn cma(config: &Config) -> Finding {
    let Err(why) = be_read_by_a_child(config) else {
        return Finding::new("CMA", "one process can read another's memory");
    };
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match scope.trim() {
        _ if devices(config, "cma").is_err() => format!("process_vm_readv is denied: {SECCOMP}"),
        "1" => "set UCX_CMA_ALLOW_PTRACE=y, or `sysctl kernel.yama.ptrace_scope=0`".into(),
        "2" => "`sysctl kernel.yama.ptrace_scope=0`".into(),
        "3" => "boot with kernel.yama.ptrace_scope=0, since 3 cannot be lowered".into(),
        _ => "let the security module allow ptrace, or give the program CAP_SYS_PTRACE".into(),
    };
    Finding::new("CMA", why).costs(
        Grade::Warning,
        "large messages and gets from a local peer's ordinary memory are copied twice, and move \
         only while that peer makes progress",
        remedy,
    )
}

fn userfaultfd(config: &Config, has_rdma: bool) -> Finding {
    let (finding, heap) = (|fact: &str| Finding::new("userfaultfd", fact), vec![1u8; 1 << 16]);
    let (grade, cost) = match has_rdma {
        true => {
            (Grade::Warning, "each large RDMA transfer registers its buffer anew, or is copied")
        }
        false => (Grade::Note, "nothing here, since only RDMA uses the registration cache"),
    };
    let range = heap.as_ptr_range();
    match UnmapMonitor::of_process().and_then(|it| it.watch(range.start.addr()..range.end.addr())) {
        Err(why) => finding(&why.to_string()).costs(
            grade,
            cost,
            format!("{SECCOMP}; before Linux 5.11, `sysctl vm.unprivileged_userfaultfd=1`"),
        ),
        Ok(()) if config.cache.enable == Caching::No => {
            finding("it works, but UCX_RCACHE_ENABLE=n").costs(grade, cost, "unset that")
        }
        Ok(()) => finding("it reports unmapping, so registrations can be cached"),
    }
}

fn shared_memory(config: &Config) -> Finding {
    match open(config, "shm") {
        Ok(_) => Finding::new("shared memory", "an interface opens"),
        Err(why) => Finding::new("shared memory", why).costs(
            Grade::Warning,
            "local peers talk through the network stack, with many times the latency",
            format!("if a system call is denied, {SECCOMP}"),
        ),
    }
}

/// Opens a network device, unless the settings leave it out.
fn network_device(config: &Config, subject: &'static str, resource: &Resource) -> Finding {
    let name = &resource.device.name;
    if !config.net_devices.allows(|listed| listed.eq_ignore_ascii_case(name)) {
        let fact = format!("UCX_NET_DEVICES={} leaves out {name}", config.net_devices.to_text());
        return Finding::new(subject, fact).costs(Grade::Note, "it is not used", "add it there");
    }
    match resource.open(&InterfaceParams::default()) {
        Ok(_) => Finding::new(subject, format!("{} opens", resource.device)),
        Err(why) => Finding::new(subject, why).costs(
            Grade::Warning,
            "no peer is reached through it",
            "remove that cause, or leave the device out with UCX_NET_DEVICES",
        ),
    }
}

/// The adapters that the kernel has, whether or not a library can open them.
fn kernel_adapters() -> Vec<String> {
    let entries = std::fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name().to_string_lossy().into()).collect()
}

fn rdma(config: &Config, found: &Result<Vec<Resource>>) -> Vec<Finding> {
    const COST: &str = "other hosts are reached by TCP, with more latency and processor time, and \
        puts, gets and atomics there need the target to make progress";
    let ports = found.as_deref().unwrap_or_default();
    let mut findings: Vec<_> = ports.iter().map(|it| network_device(config, "RDMA", it)).collect();
    let why = found.as_ref().err().map_or("it has no active port".into(), ToString::to_string);
    for adapter in kernel_adapters() {
        if !ports.iter().any(|port| port.device.name.starts_with(&format!("{adapter}:"))) {
            findings.push(Finding::new("RDMA", format!("{adapter} cannot be used: {why}")).costs(
                Grade::Warning,
                COST,
                "install rdma-core with its providers, give access to /dev/infiniband, and see \
                 with `rdma link` that a port is active",
            ));
        }
    }
    if findings.is_empty() {
        findings.push(Finding::new("RDMA", format!("no device: {why}")).costs(
            Grade::Note,
            COST,
            "nothing, unless there should be an adapter: then load its driver and install rdma-core",
        ));
    }
    findings
}

fn interfaces(config: &Config, found: &Result<Vec<Resource>>) -> Vec<Finding> {
    const REMEDY: &str =
        "bring up an interface with an address of UCX_TCP_AF_PRIO; see `ip address`";
    let devices = match found {
        Ok(devices) => devices,
        Err(why) => {
            let finding = Finding::new("interfaces", why);
            return vec![finding.costs(Grade::Warning, "no peer is reached by TCP", REMEDY)];
        }
    };
    let mut findings: Vec<_> =
        devices.iter().map(|device| network_device(config, "interfaces", device)).collect();
    if devices.iter().all(|resource| resource.device.name == "lo") {
        let finding = Finding::new("interfaces", "only loopback is up");
        findings.push(finding.costs(Grade::Note, "no other host is reached by TCP", REMEDY));
    }
    findings
}

fn settings(config: &ucp::Config, network: &[&Resource]) -> Vec<Finding> {
    let is_there =
        |name: &&String| network.iter().any(|it| it.device.name.eq_ignore_ascii_case(name));
    let absent = config.uct.net_devices.names().iter().filter(|name| !is_there(name)).map(|name| {
        Finding::new("settings", format!("UCX_NET_DEVICES names {name:?}, which is not up here"))
            .costs(
                Grade::Warning,
                "traffic takes other devices than were meant, or none",
                "name a device that is listed above",
            )
    });
    let transports = config.uct.transports.to_text();
    let worker = match ucp::Context::new(config.clone()).and_then(|context| context.worker()) {
        Ok(_) => Finding::new("settings", format!("a worker opens with UCX_TLS={transports}")),
        Err(why) => Finding::new("settings", why).costs(
            Grade::Failure,
            "no program can start",
            "remove that cause; `uct_info -c` lists the settings in force",
        ),
    };
    absent.chain([worker]).collect()
}

pub(crate) fn examine(all: &ucp::Config) -> Vec<Finding> {
    let config = &all.uct;
    let (ports, tcp) = (devices(config, "rc_verbs"), devices(config, "tcp"));
    let has_rdma = ports.is_ok() || !kernel_adapters().is_empty();
    let network: Vec<_> = ports.iter().chain(&tcp).flatten().collect();
    let host = [
        locked_memory(has_rdma),
        cma(config),
        userfaultfd(config, has_rdma),
        shared_memory(config),
    ];
    let devices = rdma(config, &ports).into_iter().chain(interfaces(config, &tcp));
    host.into_iter().chain(devices).chain(settings(all, &network)).collect()
}
