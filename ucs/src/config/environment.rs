//! What a process is given from outside: its files and variables, and which of them nothing reads.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::ffi::OsString;
use std::path::Path;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use super::{PREFIX, Settings, Value, Variable, file};
use crate::log::Level;
use crate::{Error, Result, error, log};

/// Turns the search for `ucx.conf` off.
const USE_FILES: &str = "UCX_CONFIG_FILES";
/// What is read here, and is a field of no [`Settings`], or not of all.
const READ_HERE: [&str; 3] = ["CONFIG_DIR", "CONFIG_FILES", "LOG_LEVEL"];

/// What [`load`] has seen. Each tier and each outside transport declares settings of its own, so
/// only the whole process knows which names are in use.
#[derive(Default)]
struct Ledger {
    known: BTreeSet<&'static str>,
    /// The variables in force, by their names without a prefix.
    given: BTreeMap<String, Variable>,
    /// The full names of those that have been called unknown.
    reported: BTreeSet<String>,
}

static LEDGER: OnceLock<Mutex<Ledger>> = OnceLock::new();

fn ledger() -> Option<MutexGuard<'static, Ledger>> {
    Some(LEDGER.get()?.lock().unwrap_or_else(PoisonError::into_inner))
}

fn uses_files() -> Result<bool> {
    let text = env::var_os(USE_FILES).unwrap_or("y".into());
    let value = text.to_str().and_then(|text| bool::parse(text.trim()));
    let syntax = bool::syntax();
    value.ok_or_else(|| error!(InvalidParam, "{USE_FILES} cannot be {text:?}: it takes {syntax}"))
}

/// The `variables` that are meant for a `client`, each after its name without a prefix. The later
/// of two wins.
fn in_order(variables: Vec<Variable>, client: Option<&str>) -> Vec<(String, Variable)> {
    let own = client.map(|client| format!("{client}_{PREFIX}"));
    let (mut common, mut specific) = (Vec::new(), Vec::new());
    for variable in variables {
        let name = &*variable.name;
        if let Some(bare) = own.as_ref().and_then(|own| name.strip_prefix(own)) {
            specific.push((bare.into(), variable));
        } else if let Some(bare) = name.strip_prefix(PREFIX) {
            common.push((bare.into(), variable));
        } else if variable.place.is_some() && !name.contains(&format!("_{PREFIX}")) {
            // A file holds nothing but settings, so this is a mistake. The space matches no field.
            common.push((format!(" {name}"), variable));
        }
    }
    common.append(&mut specific);
    common
}

fn apply<S: Settings>(variables: &[(String, Variable)]) -> Result<S> {
    let mut settings = S::default();
    for field in &mut settings.fields() {
        let name = field.name;
        let mut given = variables.iter().filter(|(bare, _)| bare == name).peekable();
        while let Some((_, variable)) = given.next() {
            match field.assign(&variable.name, &variable.value).map_err(|why| variable.placed(why))
            {
                // A user can override a mistake in a file that is not theirs to mend.
                Err(why) if given.peek().is_some() => log!(Warn, "{why}; it is overridden"),
                assigned => assigned?,
            }
        }
    }
    Ok(settings)
}

/// As [`Settings::from_env`], with one `more` file after the others. `CLIENT_UCX_NAME` then
/// overrides `UCX_NAME`, wherever either is set.
pub fn load<S: Settings>(client: Option<&str>, more: Option<&Path>) -> Result<S> {
    let from_env = |(name, value): (OsString, _)| Variable {
        name: name.to_string_lossy().into(),
        value,
        place: None,
    };
    let set_level = |variables: &[(String, Variable)]| {
        let given = variables.iter().rfind(|(bare, _)| bare == "LOG_LEVEL");
        let level = given.and_then(|(_, given)| Level::parse(given.value.to_str()?.trim()));
        level.into_iter().for_each(crate::log::set_level);
    };
    let environment: Vec<_> = env::vars_os().map(from_env).collect();
    // Reading the files has things to say already.
    set_level(&in_order(environment.clone(), client));

    let places = if uses_files()? { file::places() } else { Vec::new() };
    let mut variables = Vec::new();
    for path in places.iter().map(AsRef::as_ref).chain(more) {
        variables.extend(file::read(path)?);
    }
    variables.extend(environment);
    let variables = in_order(variables, client.filter(|client| !client.is_empty()));
    set_level(&variables);
    let mut settings: S = apply(&variables)?;

    LEDGER.get_or_init(Mutex::default);
    if let Some(mut ledger) = ledger() {
        ledger.known.extend(settings.fields().iter().map(|field| field.name).chain(READ_HERE));
        ledger.given.extend(variables);
    }
    Ok(settings)
}

/// The defaults, changed by the `text` of one `ucx.conf`. Errors call it `file`.
pub fn from_text<S: Settings>(file: &str, text: &str) -> Result<S> {
    apply(&in_order(file::parse(file, text)?, None))
}

/// A variable that names no setting.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Unknown {
    /// Its name, without a prefix.
    pub bare_name: String,
    /// Says that it is ignored, and which setting has the nearest name.
    pub complaint: String,
}

/// The variables that were given to this process and that none of the settings which it has read
/// from its environment has. Each is returned once.
pub fn take_unknown() -> Vec<Unknown> {
    let Some(mut ledger) = ledger() else { return Vec::new() };
    let Ledger { known, given, reported } = &mut *ledger;
    let unknown = given.iter().filter(|(bare, _)| !known.contains(bare.as_str()));
    let describe = |(bare, variable): (&String, &Variable)| {
        let upper = bare.trim().to_uppercase();
        // The distance takes time in proportion to the length.
        let written: String = upper.rsplit(PREFIX).next().unwrap_or("").chars().take(64).collect();
        let likeness = |name: &str| strsim::normalized_damerau_levenshtein(name, &written);
        let nearest = known.iter().copied().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let (name, nearest) = (variable.name.escape_debug(), nearest.unwrap_or_default());
        let why = error!(
            NoElement,
            "{name} is unknown, and is ignored: the nearest setting is {PREFIX}{nearest}"
        );
        Unknown { bare_name: bare.clone(), complaint: variable.placed(why).to_string() }
    };
    unknown.filter(|(_, variable)| reported.insert(variable.name.clone())).map(describe).collect()
}

/// Adds the file and line of each setting that `error` names, for a value that proves wrong only
/// when it is used.
#[cold]
pub fn with_origin(error: Error) -> Error {
    let mut cause = error.to_string();
    let words = cause.split(|c: char| c != '_' && !c.is_ascii_alphanumeric());
    let named: BTreeSet<_> = words.filter_map(|word| word.strip_prefix(PREFIX)).collect();
    let mut origins = Vec::new();
    if let Some(ledger) = ledger() {
        let given = named.iter().filter_map(|&name| ledger.given.get(name));
        origins.extend(
            given.filter_map(|v| Some(format!(" ({} sets {})", v.place.as_ref()?, v.name))),
        );
    }
    origins.retain(|origin| !cause.contains(origin));
    cause.extend(origins);
    Error::new(error.status(), cause)
}
