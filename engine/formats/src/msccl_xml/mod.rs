//! MSCCL XML, the program format of three runtimes: microsoft/msccl, Azure's msccl-executor-nccl
//! and RCCL. Their loaders, not the XML standard, decide what a file means.

mod dialect;
mod document;
mod export;
mod import;
mod lower;
mod read;
mod write;

pub use dialect::{Dialect, MOST_ELEMENTS, MOST_RANKS, Obstacle, has_kind};
pub use export::{
    ExportError, ExportOptions, Exported, check_loads, export, largest_unsplit_size, left_to_nccl,
};
pub use import::{ImportError, ImportOptions, Imported, import, is_msccl_xml};
