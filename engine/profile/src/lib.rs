//! From a job's logs and traces to its workload. Readers stream calls into a [`Profile`], which keeps
//! sums for each rank of each communicator, and joins the ranks at the end.
//!
//! Internal to collsynth: this interface may change in any release.

mod call;
mod communicator;
mod disagreement;
mod finish;
mod forecast;
mod links;
mod matrix;
mod member;
mod profile;
mod read;
mod timing;
mod workload;

pub use forecast::{Forecast, Quote, forecast};
pub use links::{LinkLoad, link_loads, weakened};
pub use profile::Profile;
pub use read::ReadError;
pub use timing::Timing;
pub use workload::*;
