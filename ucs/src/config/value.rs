//! The types that settings take, spelled as UCX spells them, in any letter case.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

/// A type that a setting can have.
pub trait Value: Sized {
    /// What the type takes, as a phrase that follows "it takes".
    fn syntax() -> String;
    /// Reads text that has no space around it.
    fn parse(text: &str) -> Option<Self>;
    /// Text that [`parse`](Self::parse) reads back as this value.
    fn to_text(&self) -> String;
}

/// Splits `12.5ms` into its number and its lower-case unit.
fn split_unit(text: &str) -> (&str, String) {
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    (&text[..digits], text[digits..].trim_start().to_ascii_lowercase())
}

impl Value for bool {
    fn syntax() -> String {
        "y, yes, on or 1, or n, no, off or 0".into()
    }

    fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "y" | "yes" | "on" | "1" | "true" => Some(true),
            "n" | "no" | "off" | "0" | "false" => Some(false),
            _ => None,
        }
    }

    fn to_text(&self) -> String {
        if *self { "y" } else { "n" }.into()
    }
}

impl Value for f64 {
    fn syntax() -> String {
        "a number that is not negative, or inf".into()
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok().filter(|&number| number >= 0.0)
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

impl Value for u32 {
    fn syntax() -> String {
        format!("a whole number up to {}", Self::MAX)
    }

    fn parse(text: &str) -> Option<Self> {
        text.parse().ok()
    }

    fn to_text(&self) -> String {
        self.to_string()
    }
}

/// A number of bytes. Suffixes are powers of 1024.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub usize);

impl Size {
    /// `inf`: more than any message.
    pub const INFINITE: Self = Self(usize::MAX);
    const SUFFIXES: [&str; 5] = ["", "k", "m", "g", "t"];
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.to_text())
    }
}

impl Value for Size {
    fn syntax() -> String {
        "a size in bytes such as 512, 128k or 4G, or inf".into()
    }

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("inf") {
            return Some(Self::INFINITE);
        }
        let (number, unit) = split_unit(text);
        let prefix = (unit.strip_suffix("ib").filter(|prefix| !prefix.is_empty()))
            .or(unit.strip_suffix('b'))
            .unwrap_or(&unit);
        let power = Self::SUFFIXES.iter().position(|&suffix| suffix == prefix)?;
        number.parse::<usize>().ok()?.checked_mul(1 << (10 * power)).map(Self)
    }

    fn to_text(&self) -> String {
        match *self {
            Self::INFINITE => "inf".into(),
            Self(0) => "0".into(),
            Self(bytes) => {
                let power = (bytes.trailing_zeros() as usize / 10).min(Self::SUFFIXES.len() - 1);
                format!("{}{}", bytes >> (10 * power), Self::SUFFIXES[power].to_uppercase())
            }
        }
    }
}

const TIME_UNITS: [(&str, u64); 5] =
    [("m", 60_000_000_000), ("s", 1_000_000_000), ("ms", 1_000_000), ("us", 1_000), ("ns", 1)];

/// `inf` is [`Duration::MAX`].
impl Value for Duration {
    fn syntax() -> String {
        "a time such as 500ms, 2.5s or 1m (also us and ns; seconds without a unit), or inf".into()
    }

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("inf") {
            return Some(Self::MAX);
        }
        let (number, unit) = split_unit(text);
        let unit = if unit.is_empty() { "s" } else { &unit };
        let (_, scale) = TIME_UNITS.into_iter().find(|&(name, _)| name == unit)?;
        let nanoseconds = match number.parse::<u64>() {
            Ok(whole) => whole.checked_mul(scale)?,
            Err(_) => {
                u64::try_from((number.parse::<f64>().ok()? * scale as f64).round() as u128).ok()?
            }
        };
        Some(Self::from_nanos(nanoseconds))
    }

    fn to_text(&self) -> String {
        let Ok(nanoseconds) = u64::try_from(self.as_nanos()) else { return "inf".into() };
        let whole = TIME_UNITS[1..].iter().find(|&&(_, scale)| nanoseconds % scale == 0);
        let (unit, scale) = whole.copied().unwrap_or(("ns", 1));
        format!("{}{unit}", nanoseconds / scale)
    }
}

impl Value for RangeInclusive<u16> {
    fn syntax() -> String {
        "a number up to 65535, or a range such as 5000-5100".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.trim().parse().ok()?..=last.trim().parse().ok()?).filter(|r| !r.is_empty())
    }

    fn to_text(&self) -> String {
        let (first, last) = (self.start(), self.end());
        if first == last { first.to_string() } else { format!("{first}-{last}") }
    }
}

impl<T: Value> Value for Vec<T> {
    fn syntax() -> String {
        format!("a comma-separated list, each item {}", T::syntax())
    }

    fn parse(text: &str) -> Option<Self> {
        text.split(',').map(|item| T::parse(item.trim())).collect()
    }

    fn to_text(&self) -> String {
        self.iter().map(T::to_text).collect::<Vec<_>>().join(",")
    }
}

/// A value, or the library's own choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auto<T> {
    /// `auto`.
    Auto,
    /// This value.
    Is(T),
}

impl<T> Auto<T> {
    /// The value, unless it is left to the library.
    pub fn value(self) -> Option<T> {
        match self {
            Self::Auto => None,
            Self::Is(value) => Some(value),
        }
    }
}

impl<T: Value> Value for Auto<T> {
    fn syntax() -> String {
        format!("auto, or {}", T::syntax())
    }

    fn parse(text: &str) -> Option<Self> {
        if text.eq_ignore_ascii_case("auto") {
            Some(Self::Auto)
        } else {
            T::parse(text).map(Self::Is)
        }
    }

    fn to_text(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::Is(value) => value.to_text(),
        }
    }
}
