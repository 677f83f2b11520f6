//! Checks the library as a job meets it: with a process for each rank, in front of the real NCCL.
//!
//! The ranks are this same program, started through `exec`, so the machine needs nothing else.

mod case;
mod nccl;
mod parts;
mod process;
mod rank;
mod ranks;
mod report;

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Context;
use collsynth_runtime::cache_folder;

pub use self::nccl::Nccl;
use self::parts::PARTS;
use self::rank::Order;
pub use self::rank::follow_orders;
use self::ranks::Ranks;
pub use self::report::{Route, Times};
use super::{Check, connected_gpus};
use crate::{Device, Error};

/// The hidden subcommand that calls [`follow_orders`].
pub const RANK_COMMAND: &str = "selftest-rank";
const MOST_GPUS: usize = 8;
/// The library's share of the suite's five minutes.
const TIME_LIMIT: Duration = Duration::from_secs(180);

#[derive(Clone, Copy)]
struct Job<'a> {
    nccl: &'a Nccl,
    ranks: usize,
    gpus: usize,
    /// How many NCCL and the library take this machine for.
    nodes: usize,
    deadline: Instant,
}

/// Runs every check on the first GPUs that all have peer access, and then returns the routes of a
/// race. On one GPU two ranks take turns, so nothing is timed.
pub fn check_all(
    device: &Device,
    nccl: &Nccl,
    mut report: impl FnMut(Check),
) -> Result<Vec<Route>, Error> {
    let gpus = connected_gpus(device)?.min(MOST_GPUS);
    let job =
        Job { nccl, ranks: gpus.max(2), gpus, nodes: 1, deadline: Instant::now() + TIME_LIMIT };
    let mut check = |job: &Job, name, test: &mut dyn FnMut() -> anyhow::Result<u32>| {
        let (start, outcome) = (Instant::now(), test());
        let (runs, seconds) = (*outcome.as_ref().unwrap_or(&0), start.elapsed().as_secs_f64());
        let failure = outcome.as_ref().err().map(|error| format!("{error:#}"));
        report(Check { name, ranks: job.ranks, gpus, runs, seconds, failure });
        outcome.is_ok()
    };

    // The ranks of a failed check are killed, and the next check starts new ones.
    let mut running = None;
    for (part, (name, _)) in PARTS.into_iter().enumerate() {
        let passed = check(&job, name, &mut || {
            let mut ranks = running.take().map_or_else(|| job.start(None), Ok)?;
            let runs = ranks.ask(|_| Order::Check(part))?;
            if part + 1 == PARTS.len() {
                ranks.finish()?;
            } else {
                running = Some(ranks);
            }
            Ok(runs)
        });
        // All others would only fail for the same reason.
        if part == 0 && !passed {
            return Ok(Vec::new());
        }
    }
    let mut routes = Vec::new();
    if gpus > 1 {
        check(&job, "library: a race against NCCL", &mut || {
            routes = job.race()?;
            Ok(routes.len() as u32)
        });
    }
    // With two ranks on each, the kernel has work between NCCL's calls.
    let spread = Job { ranks: gpus.max(4), nodes: 2, ..job };
    check(&spread, "library: the same across two nodes", &mut || spread.all_parts());
    Ok(routes)
}

impl Job<'_> {
    fn all_parts(&self) -> anyhow::Result<u32> {
        let (mut ranks, mut runs) = (self.start(None)?, 0);
        for (part, (name, _)) in PARTS.into_iter().enumerate() {
            runs += ranks.ask::<u32>(|_| Order::Check(part)).context(name)?;
        }
        ranks.finish().map(|()| runs)
    }

    fn race(&self) -> anyhow::Result<Vec<Route>> {
        // The library is loaded from this folder, which a /tmp that is mounted noexec forbids.
        let in_cache = cache_folder().and_then(|folder| tempfile::tempdir_in(folder).ok());
        let empty_cache = in_cache.map_or_else(tempfile::tempdir, Ok)?;
        let mut ranks = self.start(Some(empty_cache.path()))?;
        let routes = ranks.ask(|_| Order::Race)?;
        ranks.finish().map(|()| routes)
    }

    /// Without a cache for races, every right plan is taken.
    fn start(&self, cache_for_races: Option<&Path>) -> anyhow::Result<Ranks> {
        let agent = std::env::current_exe()?;
        let command = |rank: usize| {
            let mut command = Command::new(&agent);
            command.arg("exec");
            match cache_for_races {
                Some(folder) => command.env("COLLSYNTH_CACHE_DIR", folder),
                None => command.arg("--prefer-plans"),
            };
            if self.nccl.file.is_absolute() {
                command.arg("--nccl").arg(&self.nccl.file);
            }
            command.arg("--").arg(&agent).arg(RANK_COMMAND).arg(&self.nccl.file);
            // These are meant for the user's own jobs.
            for name in ["COLLSYNTH_DISABLE", "COLLSYNTH_JOB_DIR", "COLLSYNTH_JOB_ID"] {
                command.env_remove(name);
            }
            // The server's verdicts would spare it its races, and a faulty GPU would ban plans.
            command.env(collsynth_proto::news::FOLDER_VARIABLE, "/dev/null");
            command.env("NCCL_SOCKET_IFNAME", "lo");
            let node = rank * self.nodes / self.ranks;
            command.env("COLLSYNTH_HOSTID", format!("selftest-{node}"));
            // NCCL refuses two ranks on one GPU, unless it takes them for two machines.
            let host = if self.ranks > self.gpus { rank } else { node };
            if self.ranks > self.gpus || self.nodes > 1 {
                command.env("NCCL_HOSTID", format!("selftest-{host}")).env("NCCL_NET", "Socket");
            }
            command
        };
        let mut ranks = Ranks::start((0..self.ranks).map(command).collect(), self.deadline)?;
        let id: Vec<u8> = ranks.ask(|rank| Order::MakeId { rank })?;
        let (count, gpus) = (self.ranks, self.gpus);
        ranks.ask::<()>(|rank| Order::Join {
            id: id.clone(),
            rank,
            ranks: count,
            gpu: rank % gpus,
        })?;
        Ok(ranks)
    }
}
