//! What is wrong with a topology or a sketch, and where.

use std::fmt;

use collsynth_model::{TopologyError, UnknownFabric};

/// Always the fault of the input.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    file: Option<String>,
    line: Option<usize>,
    message: String,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns an [`Error`] with a formatted message.
#[macro_export]
macro_rules! bail {
    ($($message:tt)+) => {
        return Err($crate::error::Error::new(format!($($message)+)))
    };
}
pub use bail;

impl Error {
    pub fn new(message: impl Into<String>) -> Self {
        // A parser's message may quote any part of the file.
        Self { file: None, line: None, message: shortened(&message.into(), 400) }
    }

    /// Lines count from 1.
    pub fn at(line: usize, message: impl Into<String>) -> Self {
        Self::new(message).on_line(line)
    }

    pub fn on_line(self, line: usize) -> Self {
        Self { line: Some(line), ..self }
    }

    pub fn in_file(self, file: &str) -> Self {
        Self { file: Some(file.to_owned()), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}, line {line}: ")?,
            (Some(file), None) => write!(f, "{file}: ")?,
            (None, Some(line)) => write!(f, "line {line}: ")?,
            (None, None) => {}
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<TopologyError> for Error {
    fn from(error: TopologyError) -> Self {
        Self::new(error.to_string())
    }
}

impl From<UnknownFabric> for Error {
    fn from(error: UnknownFabric) -> Self {
        Self::new(error.to_string())
    }
}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        let text = error.to_string();
        let what = text.rsplit_once(" at line ").map_or(&*text, |(what, _)| what);
        let what = what
            .replace("expected usize", "expected a whole number")
            .replace("expected f64", "expected a number");
        let start = if error.is_data() { "" } else { "the JSON is damaged or cut off: " };
        Self::at(error.line(), format!("{start}{what}"))
    }
}

/// A user's text as it appears in a message: short, and with no control characters.
pub fn quoted(text: &str) -> String {
    format!("`{}`", shortened(text, 60))
}

fn shortened(text: &str, length: usize) -> String {
    let shown = text.chars().take(length).map(|c| if c.is_control() { '?' } else { c });
    shown.collect::<String>() + if text.chars().nth(length).is_some() { "..." } else { "" }
}
