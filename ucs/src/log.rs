//! Diagnostics. They go to the application's [`log`] logger if it has enabled one, and otherwise
//! to standard error, filtered by `UCX_LOG_LEVEL`.

use std::fmt;
use std::panic::{AssertUnwindSafe, Location, catch_unwind};
use std::sync::atomic::{AtomicU8, Ordering};

crate::choice! {
    /// How much is printed, from least to most.
    #[derive(PartialOrd, Ord)]
    pub enum Level {
        /// Nothing.
        Fatal = "fatal",
        /// Failures that no caller can be told of.
        Error = "error",
        /// Things that work, but not as asked.
        Warn = "warn",
        /// Failed endpoints, and fall-backs to slower paths.
        Diag = "diag",
        /// The transport chosen for each endpoint.
        Info = "info",
        /// Set-up in detail.
        Debug = "debug",
        /// Everything.
        Trace = "trace" | "req" | "data" | "async" | "func" | "poll",
    }
}

// Relaxed throughout: the level guards no other data.
static LEVEL: AtomicU8 = AtomicU8::new(Level::Warn as u8);

/// Sets how much the whole process prints to standard error.
pub fn set_level(level: Level) {
    LEVEL.store(level as u8, Ordering::Relaxed);
}

/// What [`log!`](crate::log!) calls.
#[cold]
#[doc(hidden)]
#[track_caller]
pub fn write(level: Level, target: &str, message: fmt::Arguments<'_>) {
    if log::max_level() != log::LevelFilter::Off {
        let level = match level {
            Level::Fatal | Level::Error => log::Level::Error,
            Level::Warn => log::Level::Warn,
            Level::Diag | Level::Info => log::Level::Info,
            Level::Debug => log::Level::Debug,
            Level::Trace => log::Level::Trace,
        };
        if level > log::max_level() {
            return;
        }
        let (caller, mut record) = (Location::caller(), log::Record::builder());
        record.level(level).target(target).module_path(Some(target)).args(message);
        record.file_static(Some(caller.file())).line(Some(caller.line()));
        // Callers log in the middle of changing their state, which unwinding would leave half done.
        catch_unwind(AssertUnwindSafe(|| log::logger().log(&record.build())))
            .unwrap_or_else(std::mem::forget);
    } else if level as u8 <= LEVEL.load(Ordering::Relaxed) {
        // One write, so that the lines of several ranks do not mix.
        let line = format!("ucr[{}] {level}: {message}\n", std::process::id());
        crate::sys::write_stderr(line.as_bytes());
    }
}

/// Prints a report that the user has asked for to standard error, whatever the level.
#[doc(hidden)]
pub fn print(report: fmt::Arguments<'_>) {
    let (pid, report) = (std::process::id(), report.to_string());
    let text: String = report.lines().map(|line| format!("ucr[{pid}] {line}\n")).collect();
    crate::sys::write_stderr(text.as_bytes());
}

/// Logs a formatted message at the named [`Level`](crate::log::Level).
#[macro_export]
macro_rules! log {
    ($level:ident, $($message:tt)+) => {
        $crate::log::write($crate::log::Level::$level, module_path!(), format_args!($($message)+))
    };
}
