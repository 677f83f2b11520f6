//! Runs verified programs with one interpreter kernel, whose source is in `kernel/`.
//!
//! Internal to collsynth: this interface may change in any release.

mod cache;
mod settings;

pub use crate::cache::{Cached, cache_folder, digest};
pub use crate::settings::Settings;
