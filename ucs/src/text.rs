//! Text files that people write, however their editor saved them.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{OsContext, Result, error};

const MAX_FILE: u64 = 1 << 20;

/// The text of a file of at most 1 MiB, as [`decode`] gives it.
pub fn read(path: &Path) -> Result<String> {
    let (file, mut bytes) = (path.display(), Vec::new());
    File::open(path)
        .and_then(|opened| opened.take(MAX_FILE + 1).read_to_end(&mut bytes))
        .doing(format_args!("reading {file}"))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(error!(ExceedsLimit, "{file} is over 1 MiB"));
    }
    Ok(decode(&bytes))
}

/// Takes UTF-8, or UTF-16 with a byte-order mark, and ends each line with `\n`. What is neither
/// becomes U+FFFD, so that it matters only outside comments.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into_owned(),
    };
    // Files that were joined have a mark each.
    text.replace('\u{feff}', "").replace("\r\n", "\n").replace('\r', "\n")
}

/// Fails if `word` holds a control character, or what [`decode`] could not read.
pub fn check_plain(word: &str) -> Result<()> {
    if word.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        return Err(error!(InvalidParam, "{word:?} is not plain UTF-8 text"));
    }
    Ok(())
}
