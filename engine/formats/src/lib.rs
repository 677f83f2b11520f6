//! Other people's files, read into the model and written from it.
//!
//! Internal to collsynth: this interface may change in any release.

pub mod error;
pub mod input;
pub mod msccl_json;
pub mod msccl_xml;
pub mod nccl_tests;
pub mod sketch;
