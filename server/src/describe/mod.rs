//! The service's messages as tables for people, which the command line and the server's pages share.

mod cache;
mod cells;
mod jobs;
mod nodes;
mod totals;

pub use cache::{bans, entries, holders, plans, verdicts};
pub use cells::{NOTHING, time};
pub use jobs::{bindings, gain, jobs, staging};
pub use nodes::{nics, nodes, runs};
pub use totals::{savings, stats};

pub struct Table {
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}
