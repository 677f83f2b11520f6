//! Errors that name the chunk, and the line of the user's program.

use pyo3::prelude::*;

use super::{Line, Place, Tracer};
use crate::ProgramError;

impl Tracer {
    pub fn error(&self, py: Python, text: &str) -> PyErr {
        ProgramError::new_err(self.located(py, text))
    }

    /// After the line of the nearest caller outside the package.
    pub(super) fn located(&self, py: Python, text: &str) -> String {
        let line = py
            .import("collsynth.language._program")
            .and_then(|module| module.call_method0("users_line"));
        line.map_or(text.into(), |line| format!("{line}: {text}"))
    }

    pub(super) fn line(&self, py: Python, operation: u32) -> String {
        let Line(code, number) = &self.moves[operation as usize].1;
        let file =
            code.bind(py).getattr("co_filename").map(|name| name.to_string()).unwrap_or_default();
        format!("{file}, line {number}")
    }

    pub(super) fn describe(&self, py: Python, Place { rank, buffer, index }: Place) -> String {
        let scratch =
            || self.name(py, buffer).map(|name| format!("scratch `{name}`")).unwrap_or_default();
        format!(
            "{}[{index}] of rank {rank}",
            ["input", "output"].get(buffer).map_or_else(scratch, |&name| name.into())
        )
    }
}
