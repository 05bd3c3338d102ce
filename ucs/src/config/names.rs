//! Lists that select transports or devices by name.

use super::Value;

/// The most names that one `[first-last]` range may stand for.
const MAX_RANGE: u32 = 1024;

/// Which of a set of named things to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum NameList {
    /// `all`.
    All,
    /// `a,b`: these alone.
    Only(Vec<String>),
    /// `^a,b`: all but these.
    Except(Vec<String>),
}

impl NameList {
    /// The names that were written.
    pub fn names(&self) -> &[String] {
        match self {
            Self::All => &[],
            Self::Only(names) | Self::Except(names) => names,
        }
    }

    /// Whether the list allows a thing that answers to the names for which `is_named` holds.
    pub fn allows(&self, is_named: impl Fn(&str) -> bool) -> bool {
        self.names().iter().any(|name| is_named(name)) == matches!(self, Self::Only(_))
    }
}

/// Expands `mlx5_[0-2]:1` into three names, and any other item into itself.
fn expand(item: &str) -> Option<Vec<String>> {
    if item.is_empty() || item.contains(|c: char| c == '^' || c.is_whitespace() || c.is_control()) {
        return None;
    }
    let Some((prefix, rest)) = item.split_once('[') else { return Some(vec![item.into()]) };
    let (range, suffix) = rest.split_once(']').filter(|(_, suffix)| !suffix.contains('['))?;
    let (first, last) = range.split_once('-')?;
    let (first, last): (u32, u32) = (first.parse().ok()?, last.parse().ok()?);
    (last.checked_sub(first)? < MAX_RANGE)
        .then(|| (first..=last).map(|n| format!("{prefix}{n}{suffix}")).collect())
}

impl Value for NameList {
    fn syntax() -> String {
        "all, a comma-separated list of names, or ^ and a list of names to leave out".into()
    }

    fn parse(text: &str) -> Option<Self> {
        let excluded = text.strip_prefix('^');
        let items = excluded.unwrap_or(text).split(',').map(|item| expand(item.trim()));
        let names = items.collect::<Option<Vec<_>>>()?.concat();
        match (excluded, names.iter().any(|name| name.eq_ignore_ascii_case("all"))) {
            (None, true) => Some(Self::All),
            (None, false) => Some(Self::Only(names)),
            (Some(_), false) => Some(Self::Except(names)),
            (Some(_), true) => None,
        }
    }

    fn to_text(&self) -> String {
        match self {
            Self::All => "all".into(),
            Self::Only(names) => names.join(","),
            Self::Except(names) => format!("^{}", names.join(",")),
        }
    }
}
