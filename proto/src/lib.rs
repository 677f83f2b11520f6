//! The gRPC API and the plan file: the generated code, and conversions to and from the model.
//!
//! Internal to collsynth: this interface may change in any release. The `.proto` files are public.

mod convert;
mod file;
pub mod job;
pub mod news;
pub mod objects;

pub use convert::{Invalid, WireEnum};
pub use file::{PlanFileError, decode_plan, decode_program, encode_plan, is_plan_file};

/// The messages and services of `collsynth.v1`.
#[allow(clippy::doc_lazy_continuation, reason = "prost drops the indent of a list's lines")]
pub mod v1 {
    include!(concat!(env!("OUT_DIR"), "/collsynth.v1.rs"));
}

/// What gRPC reflection serves.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// Whether work on the entry is queued or running.
pub fn is_in_progress(entry: &v1::Entry) -> bool {
    matches!(entry.state(), v1::State::Queued | v1::State::Running)
}

/// As gRPC spells it, such as `NOT_FOUND`.
#[cfg(feature = "grpc")]
pub fn code_name(code: tonic::Code) -> String {
    heck::ToShoutySnakeCase::to_shouty_snake_case(&*format!("{code:?}"))
}

/// Whether this can name a job, a node or a group set. Such a name is safe as a file's name.
pub fn is_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    text.len() <= 128
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.bytes().all(is_allowed)
}
