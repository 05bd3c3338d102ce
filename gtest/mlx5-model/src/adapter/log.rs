//! The log: a line for each command, with its name first and then `field=value` pairs.

use std::fmt::Write as _;
use std::io::Write as _;

use super::Adapter;
use crate::protocol::Id;

/// An empty line is not written.
#[derive(Default)]
pub(super) struct Line(String);

impl Line {
    pub(super) fn new(name: &str) -> Self {
        Self(name.into())
    }

    pub(super) fn field(mut self, name: &str, value: impl Into<u64>) -> Self {
        self.add(name, value);
        self
    }

    pub(super) fn add(&mut self, name: &str, value: impl Into<u64>) -> &mut Self {
        self.raw(format_args!("{name}={:#x}", value.into()))
    }

    pub(super) fn text(&mut self, name: &str, value: &str) -> &mut Self {
        self.raw(format_args!("{name}={value:?}"))
    }

    pub(super) fn bytes(&mut self, name: &str, bytes: &[u8]) -> &mut Self {
        let digits: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        self.raw(format_args!("{name}={digits}"))
    }

    pub(super) fn raw(&mut self, word: std::fmt::Arguments) -> &mut Self {
        if !self.0.is_empty() {
            write!(self.0, " {word}").expect("writing to a string");
        }
        self
    }
}

impl Adapter {
    pub(super) fn log(&self, context: Id, line: impl FnOnce() -> Line) {
        let context = &self.contexts[&context];
        let Some(mut file) = context.log.as_ref() else { return };
        let Line(text) = line();
        if !text.is_empty()
            && let Err(error) = file.write_all(format!("{text} pid={}\n", context.pid).as_bytes())
        {
            eprintln!("mlx5 model: cannot write to {}: {error}", context.settings.log);
        }
    }
}
