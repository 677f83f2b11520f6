//! Reads a user's file whole, up to a limit. The path `-` is stdin.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use collsynth_model::format_size;

use crate::error::{Result, bail};

/// The limit for a plan, a program or a profile.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

pub fn read_bytes(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let path = path.as_ref();
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        let message = format!("it is larger than {}, the limit", format_size(limit));
        return Err(io::Error::other(message));
    }
    Ok(bytes)
}

pub fn read_text(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    Ok(text(&read_bytes(path, limit)?).into_owned())
}

pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}

/// The limit for a topology or a sketch.
const MAX_MIB: usize = 16;

/// The text of a topology or a sketch.
pub fn read_description(path: &str) -> io::Result<String> {
    read_text(path, (MAX_MIB << 20) as u64)
}

/// With no byte order mark, and one kind of line end.
pub fn plain(text: &str) -> Result<String> {
    if text.len() > MAX_MIB << 20 {
        bail!("the file is larger than {MAX_MIB} MiB, the limit for a topology");
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The part from `start` to the last `closer`, without the prompts and titles around it. Its
/// lines keep their numbers.
pub fn without_surroundings(text: &str, start: usize, closer: &str) -> String {
    let (before, rest) = text.split_at(start);
    let end = rest.rfind(closer).map_or(rest.len(), |at| at + closer.len());
    "\n".repeat(before.matches('\n').count()) + &rest[..end]
}
