//! Typed settings, each declared once with its name, default and help text.
//!
//! ```
//! use ucs::config::{Settings, Size};
//!
//! ucs::settings! {
//!     /// The settings of a queue.
//!     pub struct QueueConfig {
//!         /// How many bytes it holds.
//!         "QUEUE_SIZE" size: Size = "64k",
//!     }
//! }
//!
//! let mut config = QueueConfig::from_vars([("UCX_QUEUE_SIZE", "1M")])?;
//! assert_eq!(config.size, Size(1 << 20));
//! config.size = Size(4096);
//! assert!(config.set("QUEUE_SIZE", "big").unwrap_err().to_string().contains("UCX_QUEUE_SIZE"));
//! # Ok::<(), ucs::Error>(())
//! ```

mod environment;
mod file;
mod host;
mod names;
mod value;

use std::ffi::{OsStr, OsString};

#[doc(hidden)]
pub use environment::{Unknown, from_text, load, take_unknown, with_origin};
pub use names::NameList;
pub use value::{Auto, Size, Value};

use crate::{Error, Result, error};

/// What the name of every setting begins with in the environment.
pub const PREFIX: &str = "UCX_";

/// One setting, as [`Settings::describe`] lists it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Description {
    /// The environment variable.
    pub name: String,
    /// What it is for.
    pub help: String,
    /// What it takes.
    pub syntax: String,
    /// Its default.
    pub default: &'static str,
    /// Its present value, in a form that it would accept.
    pub value: String,
}

/// A name and a value, from the environment or from a file.
#[derive(Clone)]
struct Variable {
    name: String,
    value: OsString,
    /// As `FILE:LINE`.
    place: Option<String>,
}

impl Variable {
    fn placed(&self, error: Error) -> Error {
        self.place.iter().fold(error, Error::context)
    }
}

/// One field of a struct of settings. [`settings!`](crate::settings) makes these.
#[doc(hidden)]
pub struct Field<'a> {
    pub name: &'static str,
    pub help: &'static [&'static str],
    pub default: &'static str,
    pub slot: &'a mut dyn Slot,
}

/// A [`Value`] of any type.
#[doc(hidden)]
pub trait Slot {
    fn assign(&mut self, text: &str) -> bool;
    fn syntax(&self) -> String;
    fn text(&self) -> String;
}

impl<T: Value> Slot for T {
    fn assign(&mut self, text: &str) -> bool {
        T::parse(text.trim()).map(|value| *self = value).is_some()
    }

    fn syntax(&self) -> String {
        T::syntax()
    }

    fn text(&self) -> String {
        self.to_text()
    }
}

impl Field<'_> {
    fn assign(&mut self, variable: &str, text: &OsStr) -> Result<()> {
        if text.to_str().is_some_and(|text| self.slot.assign(text)) {
            return Ok(());
        }
        Err(error!(InvalidParam, "{variable} cannot be {text:?}: it takes {}", self.slot.syntax()))
    }
}

/// A struct declared with [`settings!`](crate::settings).
pub trait Settings: Clone + Default {
    /// Every field, those of nested sections included.
    #[doc(hidden)]
    fn fields(&mut self) -> Vec<Field<'_>>;

    /// The defaults, changed by each `ucx.conf` and then by the `UCX_*` variables of the
    /// environment. The file is looked for in `/etc/ucx`, in `../etc/ucx` from this program or
    /// library, in `$HOME`, in `$UCX_CONFIG_DIR` and in the working directory, and the later wins.
    ///
    /// A variable that names no setting draws a warning when transports are next opened, unless
    /// other settings that have it were read this way by then.
    fn from_env() -> Result<Self> {
        load(None, None)
    }

    /// The defaults, changed by these variables. As in an environment, each name has its `UCX_`,
    /// and one that names no setting of this struct is ignored. [`set`](Self::set) refuses that.
    fn from_vars(
        vars: impl IntoIterator<Item = (impl AsRef<OsStr>, impl AsRef<OsStr>)>,
    ) -> Result<Self> {
        let mut settings = Self::default();
        let mut fields = settings.fields();
        for (variable, text) in vars {
            let name = variable.as_ref().to_str().and_then(|name| name.strip_prefix(PREFIX));
            if let Some(field) = fields.iter_mut().find(|field| Some(field.name) == name) {
                field.assign(&variable.as_ref().to_string_lossy(), text.as_ref())?;
            }
        }
        drop(fields);
        Ok(settings)
    }

    /// Changes one setting by name, with or without `UCX_`. On failure nothing changes.
    fn set(&mut self, name: &str, text: &str) -> Result<()> {
        let upper = name.to_ascii_uppercase();
        let bare = upper.strip_prefix(PREFIX).unwrap_or(&upper);
        match self.fields().iter_mut().find(|field| field.name == bare) {
            Some(field) => field.assign(&format!("{PREFIX}{bare}"), text.as_ref()),
            None => Err(error!(NoElement, "there is no setting named {name:?}")),
        }
    }

    /// Every setting with its help and its present value.
    fn describe(&self) -> Vec<Description> {
        let describe = |field: &Field<'_>| Description {
            name: format!("{PREFIX}{}", field.name),
            help: field.help.iter().map(|line| line.trim()).collect::<Vec<_>>().join("\n"),
            syntax: field.slot.syntax(),
            default: field.default,
            value: field.slot.text(),
        };
        self.clone().fields().iter().map(describe).collect()
    }
}

/// Declares a struct of settings. A field's doc comment is its help text, and the fields after
/// `sections` are other such structs. See [`config`](crate::config) for an example.
#[macro_export]
macro_rules! settings {
    (
        $(#[$attr:meta])*
        $vis:vis struct $name:ident {
            $($(#[doc = $help:literal])+ $variable:literal $field:ident: $type:ty = $default:literal,)*
        }
        $(sections { $($(#[$section_attr:meta])* $section:ident: $section_type:ty,)* })?
    ) => {
        $(#[$attr])*
        #[derive(Clone, Debug, PartialEq)]
        #[non_exhaustive]
        $vis struct $name {
            $(
                $(#[doc = $help])+
                #[doc = concat!("\n\n`UCX_", $variable, "`, by default `", $default, "`.")]
                pub $field: $type,
            )*
            $($($(#[$section_attr])* pub $section: $section_type,)*)?
        }

        impl Default for $name {
            fn default() -> Self {
                Self {
                    $($field: $crate::config::Value::parse($default)
                        .expect(concat!("the default of ", $variable, " is valid")),)*
                    $($($section: Default::default(),)*)?
                }
            }
        }

        impl $crate::config::Settings for $name {
            fn fields(&mut self) -> Vec<$crate::config::Field<'_>> {
                [$($crate::config::Field {
                    name: $variable,
                    help: &[$($help),+],
                    default: $default,
                    slot: &mut self.$field,
                }),*]
                .into_iter()
                $($(.chain(self.$section.fields()))*)?
                .collect()
            }
        }
    };
}

/// Declares an enum that a setting can take. A variant is printed by its first spelling.
#[macro_export]
macro_rules! choice {
    (
        $(#[$attr:meta])*
        $vis:vis enum $name:ident {
            $($(#[$variant_attr:meta])* $variant:ident = $text:literal $(| $alias:literal)*,)*
        }
    ) => {
        $(#[$attr])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        $vis enum $name {
            $($(#[$variant_attr])* $variant,)*
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(match self { $(Self::$variant => $text,)* })
            }
        }

        impl $crate::config::Value for $name {
            fn syntax() -> String {
                format!("one of {}", [$($text),*].join(", "))
            }

            fn parse(text: &str) -> Option<Self> {
                match text.to_ascii_lowercase().as_str() {
                    $($text $(| $alias)* => Some(Self::$variant),)*
                    _ => None,
                }
            }

            fn to_text(&self) -> String {
                self.to_string()
            }
        }
    };
}
