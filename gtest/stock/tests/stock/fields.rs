//! Comparing the logs of the two twins, field by field.

use std::collections::{BTreeMap, BTreeSet};

use crate::run::{on_model, path_from};

/// Where both twins map the memory that they register.
pub(crate) const ARENA: u64 = 0x20_1234_0000;

/// Names, such as `atomic.len`, and their values.
pub(crate) type Fields = BTreeMap<String, String>;

/// The logs of ucr and of stock, each on a fresh adapter.
pub(crate) fn twin_logs(settings: &str, arguments: &str) -> [String; 2] {
    let twins = [env!("CARGO_BIN_EXE_twin"), &path_from("contrib/stock-twin", "--path")];
    twins.map(|twin| on_model(settings, &[twin], arguments).clean())
}

/// The lines between a mark and the next.
pub(crate) fn after<'a>(log: &'a str, mark: &'a str) -> impl Iterator<Item = &'a str> {
    let rest = log.lines().skip_while(move |line| line.strip_prefix("MARK ") != Some(mark));
    rest.skip(1).take_while(|line| !line.starts_with("MARK "))
}

pub(crate) fn pairs(line: &str) -> impl Iterator<Item = (&str, &str)> {
    line.split(' ').filter_map(|word| word.split_once('=')).filter(|(name, _)| *name != "pid")
}

pub(crate) fn field<'a>(line: &'a str, name: &str) -> &'a str {
    pairs(line).find(|pair| pair.0 == name).unwrap_or_else(|| panic!("no {name} in {line}")).1
}

pub(crate) fn number(text: &str) -> u64 {
    u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap()
}

/// Each difference as `name: ours, stock's`.
pub(crate) fn differences([ours, theirs]: [Fields; 2]) -> Vec<String> {
    assert!(!theirs.is_empty(), "there is nothing to compare");
    let names: BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let shown = |fields: &Fields, name| fields.get(name).cloned().unwrap_or("none".into());
    (names.into_iter().filter(|&name| ours.get(name) != theirs.get(name)))
        .map(|name| format!("{name}: {}, {}", shown(&ours, name), shown(&theirs, name)))
        .collect()
}
