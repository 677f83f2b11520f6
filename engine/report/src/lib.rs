//! Plots and HTML pages. Each is one string that needs no other file and no network.
//!
//! Internal to collsynth: this interface may change in any release.

mod drawing;
mod page;
mod plot;
mod timeline;
mod workload;

pub use drawing::{draw, link_kind_name};
pub use page::ProgramPage;
pub use plot::{Axis, Plot, Point, Scale, Series, Style};
pub use workload::{Section, workload_html};
