//! Runs verified programs with all their ranks in this process, on GPUs or on CPU threads, and
//! checks the results.
//!
//! Internal to collsynth: this interface may change in any release.

mod check;
mod device;
mod executor;
mod layout;
pub mod selftest;

use collsynth_model::Program;
use collsynth_verify::Verified;

pub use collsynth_runtime::{DataType, Error, Operator, protocol_used};

pub use crate::device::{Device, Repeat};
pub use crate::executor::{Executor, Options, Trouble};

/// Runs a program on CPU threads, summing floats, and counts the wrong elements.
pub fn wrong_elements_on_host(
    program: &Verified<impl AsRef<Program>>,
    elements_per_part: usize,
) -> Result<u64, Error> {
    let options = Options { elements_per_part: elements_per_part as u64, ..Options::default() };
    Executor::new(&Device::host(), program, options)?.check(0, Repeat::launches(2))
}
