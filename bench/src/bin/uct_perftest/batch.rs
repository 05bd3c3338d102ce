//! `-b`: files with a test on each line, as a name and then flags.

use std::ffi::OsString;
use std::path::Path;

use clap::parser::ValueSource;
use clap::{CommandFactory, Parser};
use ucs::{Error, Result, error, text};

use crate::cli::Flags;
use crate::params::Params;

const MAX_TESTS: usize = 1 << 14;
/// The flags that hold for a whole run.
const NOT_IN_A_LINE: [&str; 15] = [
    "server",
    "cpus",
    "port",
    "ipv6",
    "loopback",
    "pair",
    "batches",
    "sweep",
    "plot",
    "rank",
    "final_only",
    "csv",
    "json",
    "separators",
    "serve_parent",
];

/// A test to run, with a name from each batch file.
pub(crate) struct Case {
    pub(crate) names: Vec<String>,
    pub(crate) params: Params,
}

struct Line {
    /// As `FILE:LINE`.
    place: String,
    name: String,
    words: Vec<String>,
}

/// What clap has to say, without its advice on usage.
fn complaint(error: clap::Error) -> Error {
    let text = error.to_string();
    let cause = text.split("\n\n").next().and_then(|cause| cause.strip_prefix("error: "));
    let words: Vec<_> = cause.unwrap_or("-h and -V name no test").split_whitespace().collect();
    error!(InvalidParam, "{}", words.join(" "))
}

fn check_line(name: &str, words: &[&str]) -> Result<()> {
    words.iter().copied().chain([name]).try_for_each(text::check_plain)?;
    if name.starts_with('-') {
        return Err(error!(InvalidParam, "a line starts with the test's name, not with {name}"));
    }
    let given = Flags::command().no_binary_name(true).try_get_matches_from(words);
    let given = given.map_err(complaint)?;
    let is_given = |id: &&str| given.value_source(id) == Some(ValueSource::CommandLine);
    let Some(id) = NOT_IN_A_LINE.into_iter().find(is_given) else { return Ok(()) };
    let command = Flags::command();
    let flag = command.get_arguments().find(|flag| flag.get_id() == id).and_then(|flag| {
        let short = flag.get_short().map(|letter| format!("-{letter}"));
        short.or(flag.get_long().map(|name| format!("--{name}")))
    });
    Err(match flag {
        Some(flag) => error!(InvalidParam, "{flag} is for the command line, not for one test"),
        None => {
            let word = given.get_one::<String>(id).cloned().unwrap_or_default();
            error!(InvalidParam, "{word:?} is not a flag, and a name is one word")
        }
    })
}

fn read(path: &Path) -> Result<Vec<Line>> {
    let (file, mut lines) = (path.display(), Vec::new());
    for (text, number) in text::read(path)?.lines().zip(1..) {
        let words: Vec<_> = text.split_whitespace().take_while(|w| !w.starts_with('#')).collect();
        let Some((&name, words)) = words.split_first() else { continue };
        let place = format!("{file}:{number}");
        check_line(name, words).map_err(|error| error.context(&place))?;
        let words = words.iter().map(ToString::to_string).collect();
        lines.push(Line { place, name: name.into(), words });
    }
    if lines.is_empty() {
        return Err(error!(InvalidParam, "the batch file {file} has no test"));
    }
    Ok(lines)
}

/// The test that the command line and then `lines` describe.
fn case(lines: &[&Line]) -> Result<Case> {
    let words = lines.iter().flat_map(|line| &line.words).map(OsString::from);
    let params = Flags::try_parse_from(std::env::args_os().chain(words))
        .map_err(complaint)
        .and_then(|flags| flags.checked_params())
        .map_err(|error| {
            let places: Vec<_> = lines.iter().map(|line| &*line.place).collect();
            error.context(places.join(" with "))
        })?;
    Ok(Case { names: lines.iter().map(|line| line.name.clone()).collect(), params })
}

/// The tests that `flags` ask for, all checked: each line of a file with each of the next's.
pub(crate) fn cases(flags: &Flags) -> Result<Vec<Case>> {
    if flags.batches.is_empty() {
        return Ok(vec![Case { names: Vec::new(), params: flags.checked_params()? }]);
    }
    let files = flags.batches.iter().map(|path| read(path)).collect::<Result<Vec<_>>>()?;
    let mut combinations = vec![Vec::new()];
    for lines in &files {
        if combinations.len() * lines.len() > MAX_TESTS {
            return Err(error!(ExceedsLimit, "the batch files make over {MAX_TESTS} tests"));
        }
        combinations = combinations
            .iter()
            .flat_map(|before| lines.iter().map(move |line| [&before[..], &[line]].concat()))
            .collect();
    }
    combinations.iter().map(|lines| case(lines)).collect()
}
