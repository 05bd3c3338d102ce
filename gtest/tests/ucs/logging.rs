//! What a program with a logger of its own sees. Those without one are in `bench/tests`.

use std::sync::Mutex;

use gtest::child::{Child, nap};
use log::{Level, LevelFilter, Log, Metadata, Record};
use ucp::{Config, Context, Settings};

struct Logger(Mutex<Vec<(Level, String)>>);

static LOGGER: Logger = Logger(Mutex::new(Vec::new()));

impl Log for Logger {
    fn enabled(&self, _: &Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &Record<'_>) {
        let (target, file) = (record.target(), record.file().unwrap());
        let line = format!("{target} in {file}: {}", record.args());
        self.0.lock().unwrap().push((record.level(), line));
    }

    fn flush(&self) {}
}

ucs::settings! {
    /// What a transport of another crate would declare.
    struct OwnConfig {
        /// Anything.
        "OWN_DEPTH" depth: u32 = "1",
    }
}

#[test]
fn a_logger_gets_each_record_at_its_own_level_and_with_its_source() {
    let inherited = std::env::vars().map(|(name, _)| name).filter(|name| name.starts_with("UCX_"));
    let launcher = format!(
        "env {} UCX_CONFIG_FILES=n UCX_TLS=self UCX_LOG_LEVEL=fatal UCX_OWN_DEPTH=2 UCX_OWN_DEPT=3",
        inherited.map(|name| format!("-u {name} ")).collect::<String>()
    );
    let role: gtest::child::Role = |_, _| {
        log::set_logger(&LOGGER).unwrap();
        log::set_max_level(LevelFilter::Warn);
        let open = || {
            Context::new(Config::from_env().unwrap()).unwrap();
            std::mem::take(&mut *LOGGER.0.lock().unwrap())
        };
        assert_eq!(OwnConfig::from_env().unwrap().depth, 2);
        let warning = "uct::unknown in uct/src/unknown.rs: \
            UCX_OWN_DEPT is unknown, and is ignored: the nearest setting is UCX_OWN_DEPTH";
        assert_eq!(open(), [(Level::Warn, warning.into())]);
        assert_eq!(open(), []);
        log::set_max_level(LevelFilter::Debug);
        assert!(
            open().iter().any(|(level, line)| *level == Level::Debug && line.contains("self/"))
        );
    };
    Child::start_under(&launcher.split_whitespace().collect::<Vec<_>>(), role, "")
        .await_success(nap);
}
