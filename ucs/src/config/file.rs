//! `ucx.conf`: where it is looked for, and what its lines mean.

use std::env;
use std::ffi::{CStr, OsStr, c_void};
use std::io::ErrorKind;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::{Variable, host};
use crate::{Result, error, log, text};

/// The file of the program or shared library that holds this code.
#[allow(unsafe_code)]
fn own_path() -> Option<PathBuf> {
    let object = |address: *const c_void| {
        let mut found = MaybeUninit::<libc::Dl_info>::uninit();
        // SAFETY: the call only compares `address`, and has filled `found` if it succeeds.
        unsafe { (libc::dladdr(address, found.as_mut_ptr()) != 0).then(|| found.assume_init()) }
    };
    // SAFETY: the call takes no pointer.
    let program = object(unsafe { libc::getauxval(libc::AT_PHDR) } as _);
    let library = object(own_path as _).filter(|ours| {
        // For the program itself the loader has only `argv[0]`.
        !ours.dli_fname.is_null() && program.is_some_and(|it| it.dli_fbase != ours.dli_fbase)
    });
    let Some(library) = library else { return env::current_exe().ok() };
    // SAFETY: the loader keeps the name for as long as this code is loaded.
    Some(OsStr::from_bytes(unsafe { CStr::from_ptr(library.dli_fname) }.to_bytes()).into())
}

/// The files that UCX would read, in its order.
pub(super) fn places() -> Vec<PathBuf> {
    let installed = own_path().and_then(|path| Some(path.parent()?.join("../etc/ucx")));
    let mut directories = vec![PathBuf::from("/etc/ucx")];
    #[allow(unsafe_code)]
    // SAFETY: the call takes no pointer.
    let has_gained_privilege = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
    // Its caller chooses all the others, and could learn a secret file's lines from our errors.
    if !has_gained_privilege {
        let named = ["HOME", "UCX_CONFIG_DIR"].into_iter().filter_map(env::var_os);
        directories.extend(installed);
        directories.extend(named.filter(|name| !name.is_empty()).map(PathBuf::from));
        directories.push(".".into());
    }
    directories.iter().map(|directory| directory.join("ucx.conf")).collect()
}

/// The variables of a file. As in UCX, it need not exist, and one that is closed to us stops
/// nothing.
pub(super) fn read(path: &Path) -> Result<Vec<Variable>> {
    let Ok(found) = path.metadata() else { return Ok(Vec::new()) };
    // Opening a pipe would wait for its writer.
    let is_closed =
        || std::fs::File::open(path).is_err_and(|e| e.kind() == ErrorKind::PermissionDenied);
    if !found.is_file() || is_closed() {
        log!(Warn, "{} is ignored: it is not a file that this process may read", path.display());
        return Ok(Vec::new());
    }
    log!(Debug, "reading {}", path.display());
    parse(&path.display().to_string(), &text::read(path)?)
}

enum Line<'a> {
    Blank,
    Section,
    Pair(&'a str, &'a str),
}

/// A comment starts a line or follows a space.
fn without_comment(line: &str) -> &str {
    let begins_word = |at: usize| line[..at].chars().next_back().is_none_or(char::is_whitespace);
    let comment = line.match_indices([';', '#']).find(|&(at, _)| begins_word(at));
    &line[..comment.map_or(line.len(), |(at, _)| at)]
}

fn parse_line(line: &str) -> Result<Line<'_>> {
    if let Some(title) = line.trim_start().strip_prefix('[') {
        return match title.split_once(']').map(|(_, rest)| without_comment(rest).trim()) {
            Some("") => Ok(Line::Section),
            Some(rest) => Err(error!(InvalidParam, "{rest:?} must have a line of its own")),
            None => Err(error!(InvalidParam, "the name of a section ends with ]")),
        };
    }
    let line = without_comment(line).trim();
    line.split_whitespace().try_for_each(text::check_plain)?;
    match line.split_once(['=', ':']) {
        Some((name, value)) if !name.is_empty() => Ok(Line::Pair(name.trim(), value.trim())),
        _ if line.is_empty() => Ok(Line::Blank),
        _ => Err(error!(InvalidParam, "{line:?} is not NAME=value, a [section] or a comment")),
    }
}

/// The variables that `text` sets on this host. Errors call it `file`.
pub(super) fn parse(file: &str, text: &str) -> Result<Vec<Variable>> {
    let (mut variables, mut applies) = (Vec::new(), true);
    for (line, number) in text.lines().zip(1..) {
        let place = || format!("{file}:{number}");
        match parse_line(line).map_err(|error| error.context(place()))? {
            Line::Section => applies = true,
            Line::Pair(name, value) if applies => match host::matches(name, value) {
                Some(is_this_host) => applies = is_this_host,
                None => variables.push(Variable {
                    name: name.into(),
                    value: value.into(),
                    place: Some(place()),
                }),
            },
            Line::Pair(..) | Line::Blank => {}
        }
    }
    Ok(variables)
}
