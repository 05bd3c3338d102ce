//! Settings, as `ucp_config_t` holds them.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use ucs::config::PREFIX;
use ucs::{Status, log};

use super::abi::{UCS_CONFIG_PRINT_CONFIG, UCS_CONFIG_PRINT_DOC, UCS_CONFIG_PRINT_HEADER};
use super::args::{Out, Stream, Text, required, status_of};
use crate::Settings;

pub(super) struct Config {
    pub(super) settings: crate::Config,
    /// What the client has set that only UCX has. Clients stop if that fails, and read it back.
    ignored: BTreeMap<String, String>,
}

#[unsafe(no_mangle)]
extern "C" fn ucp_config_read(prefix: Text, file: Text, config: Out<Box<Config>>) -> i8 {
    status_of("ucp_config_read", || {
        let (prefix, file) = (prefix.get(), file.get());
        let settings = ucs::config::load(prefix.as_deref(), file.as_deref().map(Path::new))?;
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
