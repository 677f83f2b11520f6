//! The arguments that `solve` and `pareto` share.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use collsynth_formats::input::{MAX_FILE_BYTES, read_text};
use collsynth_formats::msccl_json::{multi_root, read_collective};
use collsynth_model::{Collective, Kind, Rank, Request};
use collsynth_solve::exact::{Search, Solver, Task};
use collsynth_topology::Loaded;

use crate::failure::{Blame, Failure};
use crate::topology::TopologyArguments;

#[derive(clap::Args)]
pub struct Question {
    /// allgather, reduce-scatter, allreduce, alltoall, broadcast, reduce, gather, scatter, scan, or
    /// an msccl-tools collective file
    collective: String,
    #[command(flatten)]
    topology: TopologyArguments,
    /// The root. A broadcast, scatter or gather may have several, such as 0,4
    #[arg(long, visible_alias = "roots", value_name = "RANKS", value_delimiter = ',')]
    root: Vec<Rank>,
    /// Let steps that are this far apart run at the same time, and share bandwidth
    #[arg(long, value_name = "STEPS")]
    pub pipeline: Option<u32>,
    /// The chunks that a GPU may hold at once, beyond the length of its input and output
    #[arg(long, visible_alias = "extra-memory", value_name = "CHUNKS")]
    pub scratch: Option<u32>,
    /// exact (every solver in turn), smt (Z3 alone) or milp (HiGHS alone)
    #[arg(long, value_name = "NAME", default_value = "exact", value_parser = parse_solver)]
    method: Solver,
    /// The same seed gives the same algorithm
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How long to search
    #[arg(long, default_value = "60s", value_parser = crate::parse::parse_time_limit)]
    pub budget: Duration,
}

fn parse_solver(name: &str) -> Result<Solver, &'static str> {
    Solver::named(name).ok_or("choose exact, smt or milp")
}

impl Question {
    pub fn search(&self, deadline: Instant) -> Search {
        Search { solver: self.method, seed: self.seed, deadline }
    }

    pub fn load(&self, size: u64) -> Result<(Request, Task), Failure> {
        let Loaded { topology, link_unit, .. } = self.topology.loaded()?;
        // A file of msccl-tools counts rounds in its own unit, which says nothing of a network.
        let unit = link_unit.filter(|_| topology.nodes() == 1);
        let collective = self.collective(topology.gpus()).bad_input()?;
        let request = Request::new(topology, collective, size).bad_input()?;
        let task = Task::new(&request, unit).bad_input()?;
        if task.unit().rounded {
            eprintln!(
                "warning: link bandwidths were rounded to whole multiples of {}; \
                 what is proved holds for the rounded ones",
                describe_unit(&task)
            );
        }
        Ok((request, task))
    }

    fn collective(&self, ranks: usize) -> anyhow::Result<Collective> {
        let name = self.collective.to_lowercase().replace(['-', '_'], "");
        let kind = match name.strip_prefix("multiroot").unwrap_or(&name).parse::<Kind>() {
            Ok(kind) => kind,
            Err(_) if Path::new(&self.collective).exists() => return self.collective_file(),
            Err(_) => {
                let unknown = collsynth_model::CollectiveError::Unknown(self.collective.clone());
                return Err(anyhow!("{unknown}, or name an msccl-tools collective file"));
            }
        };
        Ok(match self.root[..] {
            [] => Collective::new(kind, ranks, 0)?,
            [root] => Collective::new(kind, ranks, root)?,
            _ => multi_root(kind, ranks, &self.root)?,
        })
    }

    fn collective_file(&self) -> anyhow::Result<Collective> {
        let path = &self.collective;
        if !self.root.is_empty() {
            bail!("--root does not go with a collective file, which names its own ranks");
        }
        let text =
            read_text(path, MAX_FILE_BYTES).with_context(|| format!("cannot read {path}"))?;
        read_collective(&text).with_context(|| path.clone())
    }
}

pub fn describe_unit(task: &Task) -> String {
    format!("{} GB/s", (task.unit().bandwidth * 1e3).round() / 1e3)
}
