//! What a client asks the adapter to be.

use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub roce: bool,
    pub vhca: u16,
    pub devx: bool,
    pub ksm: bool,
    pub atomics: bool,
    pub masked_atomics: bool,
    pub indirect_atomics: bool,
    pub atomic_size: u8,
    pub host_endian: bool,
    pub symmetric: bool,
    pub log_reserve: u8,
    pub export: bool,
    pub log_max_entries: u8,
    pub odp: bool,
    pub dmabuf: bool,
    pub relaxed_only: bool,
    pub rmp: bool,
    pub blueflame: bool,
    pub scatter: bool,
    pub strict_arming: bool,
    pub lose: u64,
    pub fail: Option<Failure>,
    pub log: String,
    /// The adapter's directory.
    pub adapter: String,
}

/// A call that is to fail.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub call: Option<String>,
    /// 1 for the next matching call.
    pub countdown: u64,
    /// 0 for the call's usual failure.
    pub errno: i32,
}

impl Settings {
    /// The defaults, then the environment, then `overrides`.
    pub(crate) fn new(overrides: &str) -> Result<Self, String> {
        let variable = |name| std::env::var(name).unwrap_or_default();
        let mut settings = Self {
            roce: false,
            vhca: 1,
            devx: true,
            ksm: true,
            atomics: true,
            masked_atomics: true,
            indirect_atomics: true,
            atomic_size: 32,
            host_endian: true,
            symmetric: true,
            log_reserve: 12,
            export: true,
            log_max_entries: 16,
            odp: true,
            dmabuf: true,
            relaxed_only: false,
            rmp: true,
            blueflame: true,
            scatter: true,
            strict_arming: false,
            lose: 0,
            fail: None,
            log: variable("MLX5_MODEL_LOG"),
            adapter: variable(crate::ADAPTER_VARIABLE),
        };
        let inherited = variable("MLX5_MODEL");
        for item in inherited.split(',').chain(overrides.split(',')).filter(|it| !it.is_empty()) {
            item.split_once('=')
                .and_then(|(name, value)| settings.set(name, value))
                .ok_or_else(|| format!("`{item}` is not a valid setting"))?;
        }
        if !settings.log.is_empty() {
            // The adapter has a working directory of its own.
            let path = std::path::absolute(&settings.log).map_err(|error| error.to_string())?;
            settings.log = path.to_string_lossy().into_owned();
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &str) -> Option<()> {
        let either = |no, yes| [no, yes].contains(&value).then_some(value == yes);
        let flag = either("n", "y");
        let up_to = |limit| value.parse::<u8>().ok().filter(|&number| number <= limit);
        match name {
            "link" => self.roce = either("ib", "roce")?,
            "vhca" => self.vhca = value.parse().ok()?,
            "devx" => self.devx = flag?,
            "ksm" => self.ksm = flag?,
            "atomics" => self.atomics = flag?,
            "masked_atomics" => self.masked_atomics = flag?,
            "indirect_atomics" => self.indirect_atomics = flag?,
            "atomic_size" => self.atomic_size = up_to(128).filter(|size| size.count_ones() <= 1)?,
            "host_endian" => self.host_endian = flag?,
            "symmetric" => self.symmetric = flag?,
            "log_reserve" => self.log_reserve = up_to(22)?,
            "export" => self.export = flag?,
            "log_max_entries" => self.log_max_entries = up_to(32)?,
            "odp" => self.odp = flag?,
            "dmabuf" => self.dmabuf = flag?,
            "relaxed_only" => self.relaxed_only = flag?,
            "rmp" => self.rmp = flag?,
            "blueflame" => self.blueflame = flag?,
            "scatter" => self.scatter = flag?,
            "strict_arming" => self.strict_arming = flag?,
            "lose" => self.lose = value.parse().ok()?,
            "fail" => self.fail = Some(Failure::parse(value)?),
            "log" => self.log = value.into(),
            "adapter" => self.adapter = value.into(),
            _ => return None,
        }
        Some(())
    }
}

impl Failure {
    fn parse(text: &str) -> Option<Self> {
        let (call, countdown, errno) = match text.split(':').collect::<Vec<_>>()[..] {
            [countdown] => (None, countdown, "0"),
            [call, countdown] => (Some(call.into()), countdown, "0"),
            [call, countdown, errno] => (Some(call.into()), countdown, errno),
            _ => return None,
        };
        Some(Self { call, countdown: countdown.parse().ok()?, errno: errno.parse().ok()? })
    }
}
