//! Reads a trace event by event. PyTorch writes its JSON by hand, and does not escape all names, so
//! the text is cut where events meet, and a damaged event costs only itself.

use std::io::{self, Read};

use memchr::memmem::find;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Deserializer, Value};

use super::event::Event;
use crate::ReadError;

const STEP_BYTES: u64 = 1 << 20;
const LONGEST_EVENT: usize = 256 << 20;
/// How far around a `{` the signs of a new event are looked for.
const NEAR_BYTES: usize = 256;
const FIRST_KEYS: [&[u8]; 7] =
    [b"\"ph\"", b"\"name\"", b"\"cat\"", b"\"args\"", b"\"ts\"", b"\"pid\"", b"\"tid\""];

#[derive(Default)]
pub struct Trace {
    pub info: Option<Info>,
    pub base_time_ns: f64,
    /// Those that have a view.
    pub events: Vec<Event>,
    pub damaged_events: u64,
    has_begun: bool,
    /// The list of events has its end.
    pub is_whole: bool,
}

#[derive(Deserialize)]
pub struct Info {
    pub rank: u32,
    pub world_size: u32,
    /// Each group's `pg_name` and `ranks`.
    #[serde(default)]
    pub pg_config: Value,
}

impl Trace {
    pub fn read(mut file: impl Read) -> Result<Self, ReadError> {
        let (mut trace, mut text, mut searched) = (Self::default(), Vec::new(), 0);
        loop {
            let is_over = match file.by_ref().take(STEP_BYTES).read_to_end(&mut text) {
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => true,
                length => length? == 0,
            };
            let end = text.len().saturating_sub(if is_over { 0 } else { NEAR_BYTES });
            let mut start = 0;
            for at in memchr::memchr_iter(b'{', &text[searched..end]).map(|at| searched + at) {
                if begins_event(&text, at) {
                    trace.add(&text[start..at]);
                    start = at;
                }
            }
            text.drain(..start);
            searched = end - start;
            if is_over {
                trace.add(&text);
                return Ok(trace);
            }
            if text.len() > LONGEST_EVENT {
                return Err(ReadError::TooLarge("an event of the PyTorch trace"));
            }
        }
    }

    /// A piece is mostly one event and a comma. The first and the last have the trace's other fields.
    fn add(&mut self, mut piece: &[u8]) {
        if !self.has_begun {
            self.note_fields(piece);
            let list = value_of(piece, "traceEvents").and_then(|rest| rest.strip_prefix(b"["));
            let Some(events) = list else { return };
            (self.has_begun, piece) = (true, events.trim_ascii_start());
        }
        let Some(rest) = self.add_events(piece) else { return };
        // Some versions write nothing at all for a group without a description.
        let mended = str::from_utf8(rest).map(|text| text.replace("\": ,", "\": null,"));
        if mended.ok().is_none_or(|text| self.add_events(text.as_bytes()).is_some()) {
            self.damaged_events += 1;
            let ends_list = |at| rest[..at].trim_ascii_end().ends_with(b"}");
            self.is_whole |= !rest.trim_ascii_end().ends_with(b",")
                && memchr::memchr_iter(b']', rest).any(ends_list);
            self.note_fields(rest);
        }
    }

    /// Returns the text from the first event that cannot be read.
    fn add_events<'a>(&mut self, mut text: &'a [u8]) -> Option<&'a [u8]> {
        while !text.is_empty() {
            if self.is_whole || text.starts_with(b"]") {
                self.is_whole = true;
                self.note_fields(text);
                break;
            }
            let mut events = Deserializer::from_slice(text).into_iter::<Event>();
            let Some(Ok(event)) = events.next() else { return Some(text) };
            self.events.extend(event.view().map(|_| event));
            let rest = text[events.byte_offset()..].trim_ascii_start();
            text = rest.strip_prefix(b",").unwrap_or(rest).trim_ascii_start();
        }
        None
    }

    fn note_fields(&mut self, text: &[u8]) {
        self.info = self.info.take().or_else(|| field(text, "distributedInfo"));
        self.base_time_ns = field(text, "baseTimeNanoseconds").unwrap_or(self.base_time_ns);
    }
}

/// Whether the `{` at this place is that of `}, {"ph"` or the like.
fn begins_event(text: &[u8], at: usize) -> bool {
    let before = text[at.saturating_sub(NEAR_BYTES)..at].trim_ascii_end();
    let after = text[at + 1..text.len().min(at + NEAR_BYTES)].trim_ascii_start();
    before.strip_suffix(b",").is_some_and(|before| before.trim_ascii_end().ends_with(b"}"))
        && FIRST_KEYS.iter().any(|key| after.starts_with(key))
}

/// The text from a key's value on.
fn value_of<'a>(text: &'a [u8], key: &str) -> Option<&'a [u8]> {
    let key = format!("\"{key}\"");
    let rest = &text[find(text, key.as_bytes())? + key.len()..];
    Some(rest.trim_ascii_start().strip_prefix(b":")?.trim_ascii_start())
}

fn field<T: DeserializeOwned>(text: &[u8], key: &str) -> Option<T> {
    T::deserialize(&mut Deserializer::from_slice(value_of(text, key)?)).ok()
}
