//! Tells the inputs apart by their content, and streams them.

mod json_lines;
mod log;
mod pytorch;

use std::io::{self, BufRead, BufReader, Cursor, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;
pub use log::LogState;
use memchr::memmem::find;

use crate::Profile;

const START_BYTES: u64 = 1 << 16;
/// Also the longest line. A longer one is read as several.
const BUFFER_BYTES: usize = 1 << 18;

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the PyTorch trace is damaged or cut off: {0}")]
    Trace(serde_json::Error),
    #[error("the inputs have over {0} ranks in all their communicators together")]
    TooManyRanks(usize),
    #[error(
        "this is the table of nccl-tests, which lacks the calls: run it with NCCL_DEBUG=INFO and \
         NCCL_DEBUG_SUBSYS=INIT,COLL,TUNING, or give it to `collsynth calibrate`"
    )]
    OnlyBenchmark,
    #[error("this NCCL log lacks the calls: add COLL to NCCL_DEBUG_SUBSYS")]
    NoCallLines,
    #[error("it has no calls: give an NCCL_DEBUG log, a PyTorch trace, or the inspector's output")]
    NoCalls,
}

impl ReadError {
    /// The file was read to its end, and others may still have calls.
    pub fn is_only_empty(&self) -> bool {
        matches!(self, Self::OnlyBenchmark | Self::NoCallLines | Self::NoCalls)
    }
}

/// Not generic, so that its loops are compiled in this crate, with its optimization.
pub fn any(profile: &mut Profile, file: &mut dyn Read) -> Result<(), ReadError> {
    let (start, file) = peek(file)?;
    let file: Box<dyn Read> = if start.starts_with(b"\x1f\x8b") {
        Box::new(MultiGzDecoder::new(file))
    } else {
        Box::new(file)
    };
    let (start, text) =
        peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file))?;
    let mut text = BufReader::with_capacity(BUFFER_BYTES, text);
    let has = |word: &str| find(&start, word.as_bytes()).is_some();
    let calls_before = profile.calls;
    if has("\"traceEvents\"") || has("\"schemaVersion\"") {
        // A title or a prompt may stand above it.
        text.skip_until(b'{')?;
        pytorch::read(profile, BufReader::new(Cursor::new("{").chain(text)))?;
    } else {
        let is_json = has("\"inspector_output_format_version\"") || has("{\"capture\":");
        let read = if is_json { json_lines::read } else { log::read };
        match each_line(text, |line| read(profile, line)) {
            // A job that is killed leaves its compressed log unfinished.
            Err(ReadError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                let note = "A compressed file is cut off, and is read as far as it goes.";
                profile.notes.insert(note);
            }
            result => result?,
        }
    }
    match profile.calls > calls_before {
        true => Ok(()),
        false if has("NCCL INFO") => Err(ReadError::NoCallLines),
        false if has(" busbw ") => Err(ReadError::OnlyBenchmark),
        false => Err(ReadError::NoCalls),
    }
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
    mut text: impl BufRead,
    mut read: impl FnMut(&[u8]) -> Result<(), ReadError>,
) -> Result<(), ReadError> {
    let mut begun = Vec::new();
    loop {
        let buffer = text.fill_buf()?;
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
        if begun.len() > BUFFER_BYTES {
            read(&std::mem::take(&mut begun))?;
        }
        let length = buffer.len();
        text.consume(length);
    }
}
