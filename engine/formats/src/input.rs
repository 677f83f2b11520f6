//! Reads a user's file whole, up to a limit. The path `-` is stdin.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use collsynth_model::format_size;

/// The limit for a plan, a program or a profile.
pub const MAX_FILE_BYTES: u64 = 1 << 30;

pub fn read_bytes(path: impl AsRef<Path>, limit: u64) -> io::Result<Vec<u8>> {
    let path = path.as_ref();
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!(
            "it is larger than {}, the limit",
            format_size(limit)
        )));
    }
    Ok(bytes)
}

pub fn read_text(path: impl AsRef<Path>, limit: u64) -> io::Result<String> {
    Ok(text(&read_bytes(path, limit)?).into_owned())
}

pub fn text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
