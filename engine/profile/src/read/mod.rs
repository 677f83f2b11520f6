//! Tells the inputs apart by their content, and streams them.

mod json_lines;
mod log;
mod pytorch;
mod report;

use std::io::{self, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
pub use log::LogState;
use memchr::memmem::find;
use serde::de::DeserializeOwned;

use crate::Profile;

const START_BYTES: u64 = 1 << 16;
const BUFFER_BYTES: usize = 1 << 16;
const PAGE_BYTES: usize = 4096;
/// A longer one is read as several.
const LONGEST_LINE: usize = 1 << 18;
/// For the inputs that are read whole: dumps and reports.
const MOST_DOCUMENT_BYTES: u64 = 256 << 20;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{what} is damaged or cut off: {cause}")]
    Damaged { what: &'static str, cause: String },
    #[error("{0} is over the limit of 256 MiB")]
    TooLarge(&'static str),
    #[error("the inputs have over {0} ranks in all their communicators together")]
    TooManyRanks(usize),
    #[error(
        "this is the table of nccl-tests, which lacks the calls: run it with NCCL_DEBUG=INFO and \
         NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING, or give it to `collsynth calibrate`"
    )]
    OnlyBenchmark,
    #[error("this NCCL log lacks the calls: add COLL to NCCL_DEBUG_SUBSYS")]
    NoCallLines,
    #[error("this {what} has no calls of NCCL or Gloo{}", not_counted(.left_out, *.damaged))]
    NoCallsIn { what: &'static str, left_out: Vec<String>, damaged: u64 },
    #[error(
        "it has no calls: give an NCCL_DEBUG log, a PyTorch trace or flight recorder's dump, \
         the inspector's output, or the library's reports"
    )]
    NoCalls,
}

fn not_counted(names: &[String], damaged: u64) -> String {
    match names {
        [] if damaged > 0 => format!(" that can be read. Damaged entries: {damaged}"),
        [] => String::new(),
        _ => format!(". These are not counted: {}", names.join(", ")),
    }
}

impl ReadError {
    /// The file was read to its end, and others may still have calls.
    pub fn is_only_empty(&self) -> bool {
        matches!(
            self,
            Self::OnlyBenchmark | Self::NoCallLines | Self::NoCallsIn { .. } | Self::NoCalls
        )
    }
}

/// Not generic, so that its loops are compiled in this crate, with its optimization.
pub fn any(profile: &mut Profile, name: &str, file: &mut dyn Read) -> Result<(), ReadError> {
    let (start, file) = peek(file)?;
    let file: Box<dyn Read> = if start.starts_with(b"\x1f\x8b") {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let (start, text) =
        peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file))?;
    let has = |word: &str| find(&start, word.as_bytes()).is_some();
    let (calls_before, left_out_before) = (profile.calls, profile.left_out.clone());
    let skipped_before = profile.skipped_lines;
    let (what, result) = if matches!(start[..], [0x80, 2..=5, ..]) {
        (Some(pytorch::DUMP), pytorch::read_pickled_dump(profile, name, text))
    } else if has("\"traceEvents\"") || has("\"schemaVersion\"") {
        (Some("PyTorch trace"), pytorch::read_trace(profile, text))
    } else if has("\"profiling_name\"") || has("\"pg_status\"") {
        (Some(pytorch::DUMP), pytorch::read_json_dump(profile, name, text))
    } else if has("\"nccl_version\"") && has("\"calls\"") {
        (Some("report"), report::read(profile, text))
    } else {
        let is_json = has("\"inspector_output_format_version\"") || has("{\"capture\":");
        let read = if is_json { json_lines::read } else { log::read };
        (None, each_line(text, |line| read(profile, line)))
    };
    match result {
        // A job that is killed leaves its compressed log unfinished.
        Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
            profile.notes.insert("A compressed file is cut off, and is read as far as it goes.");
        }
        result => result?,
    }
    let left_out = profile.left_out.iter();
    let left_out = left_out.filter(|&(name, count)| left_out_before.get(name) != Some(count));
    let left_out = left_out.map(|(name, _)| name.clone()).take(8).collect();
    let damaged = profile.skipped_lines - skipped_before;
    match what {
        _ if profile.calls > calls_before => Ok(()),
        Some(what) => Err(ReadError::NoCallsIn { what, left_out, damaged }),
        None if has("NCCL INFO") => Err(ReadError::NoCallLines),
        None if has(" busbw ") => Err(ReadError::OnlyBenchmark),
        None => Err(ReadError::NoCalls),
    }
}

fn whole(file: impl Read, what: &'static str) -> Result<Vec<u8>, ReadError> {
    let mut bytes = Vec::new();
    let read = file.take(MOST_DOCUMENT_BYTES + 1).read_to_end(&mut bytes);
    match read.map_err(|error| ReadError::Damaged { what, cause: error.to_string() })? as u64 {
        ..=MOST_DOCUMENT_BYTES => Ok(bytes),
        _ => Err(ReadError::TooLarge(what)),
    }
}

/// One JSON object. A title or a prompt may stand above and below it.
fn document<T: DeserializeOwned>(file: impl Read, what: &'static str) -> Result<T, ReadError> {
    let text = whole(file, what)?;
    let start = memchr::memchr(b'{', &text).unwrap_or(0);
    T::deserialize(&mut serde_json::Deserializer::from_slice(&text[start..]))
        .map_err(|error| ReadError::Damaged { what, cause: error.to_string() })
}

fn peek(mut file: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    // Whoever reads on meets an early end again.
    let read = file.by_ref().take(START_BYTES).read_to_end(&mut start);
    read.or_else(
        |error| if error.kind() == io::ErrorKind::UnexpectedEof { Ok(0) } else { Err(error) },
    )?;
    Ok((start.clone(), Cursor::new(start).chain(file)))
}

/// Lines that lie whole in the buffer are not copied.
fn each_line(
    mut text: impl Read,
    mut read: impl FnMut(&[u8]) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    // Some processors copy from a file several times faster if the buffer starts on a page.
    let (mut room, mut begun) = (vec![0; BUFFER_BYTES + PAGE_BYTES], Vec::new());
    let page = room.as_ptr().align_offset(PAGE_BYTES);
    let room = &mut room[page..page + BUFFER_BYTES];
    loop {
        let length = text.read(room)?;
        let buffer = &room[..length];
        if buffer.is_empty() {
            return read(&begun);
        }
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', buffer) {
            if begun.is_empty() {
                read(&buffer[start..end])?;
            } else {
                begun.extend(&buffer[..end]);
                read(&std::mem::take(&mut begun))?;
            }
            start = end + 1;
        }
        begun.extend(&buffer[start..]);
        if begun.len() > LONGEST_LINE {
            read(&std::mem::take(&mut begun))?;
        }
    }
}
