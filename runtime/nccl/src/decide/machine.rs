//! What a communicator runs on: its ranks' GPUs, their nodes, and which of them share memory.

use std::error::Error;

use collsynth_model::{Collective, CollectiveError, MOST_BLOCKS, Rank, Request, Topology};
use collsynth_runtime::cuda::{Gpu, made};
use collsynth_runtime::{Area, Settings, build_digest};
use itertools::Itertools;
use nvml_wrapper::Nvml;
use serde::{Deserialize, Serialize};

use super::cluster::Cluster;
use super::node::OwnNode;
use super::session::{Session, Stop};
use super::staged::{Staged, StagedJob};
use crate::ban::Venue;
use crate::call::Class;
use crate::hub::Hub;
use crate::{agent, process};

#[derive(Serialize, Deserialize)]
pub struct Member {
    pub process: (u64, u32),
    pub node: u64,
    pub host: String,
    pub bus_id: String,
    pub has_agent: bool,
    /// Rank 0 alone gives these: its communicator's name, and its hub.
    venue: Option<(String, Option<Hub>)>,
    job_rank: Option<usize>,
    most_blocks: usize,
}

pub struct Machine {
    pub gpu: &'static Gpu,
    /// By rank, as is the topology.
    pub members: Vec<Member>,
    /// By rank, the GPU's number in `nvidia-smi`.
    pub gpu_numbers: Vec<usize>,
    /// Or why the ranks make no plans themselves.
    pub topology: Result<Topology, String>,
    pub nodes: usize,
    /// More than 1 in a tie.
    pub groups: usize,
    /// Whether memory is shared between the nodes of each NVLink rack.
    pub has_racks: bool,
    /// The ranks of this rank's node or rack, in rising order.
    pub domain: Vec<Rank>,
    /// Those of them whose memory it maps.
    pub peers: Vec<Rank>,
    pub most_blocks: usize,
    pub staged: Option<StagedJob>,
    /// What a measured time depends on, beside the plan.
    pub hardware: String,
    software: String,
    pub software_in_words: String,
}

impl Machine {
    pub fn survey(
        session: &mut Session,
        gpu: &'static Gpu,
        settings: &Settings,
    ) -> Result<Self, Stop> {
        let staged = session.confirm(StagedJob::read())?;
        check_alike(session, settings, staged.as_ref())?;
        let identity = &session.comm.identity;
        let members = session.share(Ok::<_, String>(Member {
            process: process::identity(),
            node: session.node(),
            host: process::host(),
            bus_id: gpu.bus_id.clone(),
            has_agent: agent::is_expected(),
            venue: (session.rank == 0).then(|| (identity.name.clone(), identity.heritage.hub)),
            job_rank: process::number("RANK"),
            most_blocks: (identity.heritage.most_blocks.unwrap_or(usize::MAX))
                .min(settings.max_blocks)
                .min(gpu.multiprocessors)
                .clamp(1, MOST_BLOCKS),
        }))?;
        let own = OwnNode::survey(session, gpu, &members, settings)?;
        let Cluster { topology, nodes, has_racks, domain, hardware } =
            match own.ranks.len() == members.len() {
                true => Cluster::of_one(&own),
                false => Cluster::survey(session, &members, &own, settings)?,
            };
        let (software, software_in_words) = software(gpu);
        let is_peer = |&peer: &Rank| own.joins(session.rank, peer).unwrap_or(true);
        Ok(Self {
            gpu,
            peers: domain.iter().copied().filter(is_peer).collect(),
            most_blocks: members.iter().map(|member| member.most_blocks).min().unwrap_or(1),
            members,
            gpu_numbers: own.gpu_numbers,
            topology,
            nodes,
            groups: session.groups,
            has_racks,
            domain,
            staged,
            hardware,
            software,
            software_in_words,
        })
    }

    pub fn collective(&self, class: &Class) -> Result<Collective, CollectiveError> {
        match self.groups {
            1 => Collective::new(class.kind, self.members.len(), class.root),
            groups => Collective::in_lockstep(class.kind, self.members.len(), groups),
        }
    }

    pub fn request(&self, class: &Class) -> Result<Request, Box<dyn Error>> {
        Ok(Request::new(self.topology.clone()?, self.collective(class)?, class.size)?)
    }

    /// What a race's times depend on, beside the hardware, the plan and the calls.
    pub fn conditions(&self) -> String {
        format!("{} {}", self.software, self.has_shared_process())
    }

    pub fn find_staged(&self, class: &Class) -> Option<Staged> {
        self.staged.as_ref()?.find(class, self)
    }

    pub fn job_ranks(&self) -> Option<Vec<usize>> {
        self.members.iter().map(|member| member.job_rank).collect()
    }

    pub fn area(&self) -> Area {
        let ranks = self.members.len();
        let area = if self.domain.len() == ranks { Area::for_job } else { Area::for_legs };
        area(ranks, self.most_blocks)
    }

    pub fn has_agents(&self) -> bool {
        self.members.iter().all(|member| member.has_agent)
    }

    /// Where the ranks meet if the plan of this class is banned.
    pub fn venue(&self, session: &Session, class: &Class) -> Venue {
        let (rank, comm) = (session.rank, session.comm.identity.handle);
        let (name, hub) = self.members[0].venue.clone().unwrap_or_default();
        let is_here = |member: &&Member| member.node == self.members[rank].node;
        Venue {
            name: format!("{name} ban {} {class:?}", self.groups),
            hub: hub.filter(|_| self.nodes > 1),
            comm,
            rank,
            ranks: self.members.len(),
            ranks_on_node: self.members.iter().filter(is_here).count(),
        }
    }

    fn has_shared_process(&self) -> bool {
        !self.members.iter().map(|member| member.process).all_unique()
    }
}

/// Compares all that must be the same on every rank.
fn check_alike(
    session: &mut Session,
    settings: &Settings,
    staged: Option<&StagedJob>,
) -> Result<(), Stop> {
    let (names, own): (Vec<_>, Vec<_>) = [
        ("the release of collsynth", build_digest()),
        ("the version of NCCL", crate::real::version().to_string()),
        ("--prefer-plans", settings.prefer_plans.to_string()),
        ("--max-blocks", settings.max_blocks.to_string()),
        ("the staged job", staged.map(|job| job.digest.clone()).unwrap_or_default()),
    ]
    .into_iter()
    .unzip();
    let all = session.share(Ok::<_, String>(own))?;
    match (0..names.len()).find(|&which| !all.iter().map(|values| values.get(which)).all_equal()) {
        Some(which) => Err(Stop::Communicator(format!("the ranks disagree on {}", names[which]))),
        None => Ok(()),
    }
}

/// In full, and in words.
fn software(gpu: &Gpu) -> (String, String) {
    // These differ from run to run, and do not change NCCL's speed.
    const PASSING: [&str; 3] = ["NCCL_DEBUG", "NCCL_HOSTID", "NCCL_COMM_ID"];
    let tunes = |name: &str| {
        name.starts_with("NCCL_") && !PASSING.iter().any(|start| name.starts_with(start))
    };
    let mut tuning: Vec<_> =
        std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(tunes)).collect();
    tuning.sort();
    let driver = Nvml::init().and_then(|nvml| nvml.sys_driver_version()).unwrap_or_default();
    // SAFETY: the driver stores one number.
    let cuda = made(|version| unsafe { gpu.driver.version(version) }).unwrap_or_default();
    let (name, nccl) = (&gpu.name, crate::real::version());
    let in_words = format!(
        "{name}, driver {driver}, NCCL {}.{}.{}",
        nccl / 10_000,
        nccl / 100 % 100,
        nccl % 100
    );
    (format!("{} {name} {driver} {cuda} {nccl} {tuning:?}", build_digest()), in_words)
}
