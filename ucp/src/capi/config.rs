//! Settings, as `ucp_config_t` holds them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fmt::Write;

use ucs::config::PREFIX;
use ucs::{OsContext, Result, Status, log};

use super::abi::{UCS_CONFIG_PRINT_CONFIG, UCS_CONFIG_PRINT_DOC, UCS_CONFIG_PRINT_HEADER};
use super::args::{Out, Stream, Text, required, status_of};
use crate::Settings;

pub(super) struct Config {
    pub(super) settings: crate::Config,
    /// What the client has set that only UCX has. Clients stop if that fails, and read it back.
    ignored: BTreeMap<String, String>,
}

/// The `NAME=value` lines of a file, which need not exist.
fn variables_in(path: &str) -> Result<Vec<(OsString, OsString)>> {
    let text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => String::new(),
        read => read.doing(format_args!("reading {path}"))?,
    };
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Ok(pairs.map(|(name, value)| (name.trim().into(), value.into())).collect())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Config>>) -> i8 {
    status_of("ucp_config_read", || {
        // The later of two wins: the file, then UCX_NAME, then PREFIX_UCX_NAME.
        let mut variables = file.get().map_or(Ok(Vec::new()), |path| variables_in(&path))?;
        variables.extend(std::env::vars_os());
        if let Some(prefix) = prefix.get() {
            variables.extend(std::env::vars_os().filter_map(|(name, value)| {
                Some((name.to_str()?.strip_prefix(&*prefix)?.strip_prefix('_')?.into(), value))
            }));
        }
        let settings = crate::Config::from_vars(variables)?;
        config.write(Box::new(Config { settings, ignored: BTreeMap::new() }));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_release(_config: Option<Box<Config>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_modify(config: &mut Config, name: Text, value: Text) -> i8 {
    status_of("ucp_config_modify", || {
        let (name, value) =
            (required(name.get(), "the name")?, required(value.get(), "the value")?);
        match config.settings.set(&name, &value) {
            Err(error) if error.status() == Status::NoElement => {
                log!(Diag, "{PREFIX}{name} has no effect on this library");
                config.ignored.insert(name.into(), value.into());
                Ok(())
            }
            result => result,
        }
    })
}

/// Without the flags for comments, every line is a setting. UCXX depends on that.
#[unsafe(no_mangle)]
extern "C" fn ucp_config_print(config: &Config, stream: Stream, title: Text, flags: u32) {
    if flags & UCS_CONFIG_PRINT_HEADER != 0 {
        stream.print_comment(&title.get().unwrap_or_default());
    }
    if flags & UCS_CONFIG_PRINT_CONFIG == 0 {
        return;
    }
    for setting in config.settings.describe() {
        if flags & UCS_CONFIG_PRINT_DOC != 0 {
            stream.print_comment(&format!("{}\nsyntax: {}", setting.help, setting.syntax));
        }
        stream.print(&format!("{}={}\n", setting.name, setting.value));
    }
    let mut rest = String::new();
    for (name, value) in &config.ignored {
        let _ = writeln!(rest, "{PREFIX}{name}={value}");
    }
    stream.print(&rest);
}
