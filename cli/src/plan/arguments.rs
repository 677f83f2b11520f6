//! The flags of `collsynth plan`.

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use collsynth_model::{Kind, Runtime};
use itertools::Itertools;

use crate::parse::{parse_budget, parse_sizes};
use crate::remote::ServerArguments;
use crate::topology::TopologyArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// allgather, allreduce, reduce-scatter, alltoall, broadcast, reduce, gather or scatter
    pub collective: Kind,
    /// The bytes of a rank's longer buffer, as in nccl-tests, rounded up to a power of two
    #[arg(short, long, value_name = "SIZE|MIN..MAX", value_parser = parse_sizes)]
    pub size: RangeInclusive<u64>,
    /// The root rank of a broadcast, reduce, gather or scatter
    #[arg(long, default_value_t = 0)]
    pub root: usize,
    /// The input lies in the output's buffer, or the output in the input's, as in NCCL
    #[arg(long)]
    pub in_place: bool,
    /// How long to search for a better plan than the first; 0s does not search
    #[arg(long, default_value = "5s", value_parser = parse_budget)]
    pub budget: Duration,
    /// One of TACCL's sketch files, which the plan must obey. It sets --nodes
    #[arg(long, value_name = "FILE")]
    pub sketch: Option<String>,
    #[arg(long, value_name = "NAME", help = method_help())]
    pub method: Option<String>,
    /// List what the search has tried, and why it ended
    #[arg(long)]
    pub explain: bool,
    /// What will run the plan: agent (also called torch), msccl, azure or rccl
    #[arg(long, default_value = "agent")]
    pub runtime: Runtime,
    /// Write the plan to this file. For a range, each plan's first size is added to the name
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// For a range, plot the predicted bandwidth against the size
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
    #[command(flatten)]
    pub topology: TopologyArguments,
    #[command(flatten)]
    pub server: ServerArguments,
}

fn method_help() -> String {
    let mut names = collsynth_solve::methods().into_iter().map(|method| method.name());
    format!("Use only this method: {}", names.join(", "))
}
