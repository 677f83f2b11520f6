//! The GPUs that a communicator has on this rank's node, and how those are wired.

use collsynth_model::{LinkKind, Rank, Topology, Wiring};
use collsynth_runtime::cuda::Gpu;
use collsynth_runtime::{Settings, digest};
use itertools::Itertools;
use nvml_wrapper::Nvml;

use super::machine::Member;
use super::session::{Session, Stop};
use crate::process;

pub struct OwnNode {
    /// In rising order, which is also that of the topology.
    pub ranks: Vec<Rank>,
    pub topology: Topology,
    /// These two are of all nodes: each rank's GPU in `nvidia-smi`, and the pairs without peer access.
    pub gpu_numbers: Vec<usize>,
    pub barred: Vec<(Rank, Rank)>,
}

impl OwnNode {
    pub fn survey(
        session: &mut Session,
        gpu: &Gpu,
        members: &[Member],
        settings: &Settings,
    ) -> Result<Self, Stop> {
        let ranks = members.iter().positions(|member| member.node == session.node()).collect_vec();
        let place = ranks.binary_search(&session.rank).or(Err(Stop::Missed))?;
        let here = ranks.iter().map(|&rank| &members[rank]).collect_vec();
        let (numbers, topology) = session.confirm(wiring(&here, settings))?;
        let found = out_of_reach(gpu, place, &here, &topology).map(|peers| (numbers[place], peers));
        let (gpu_numbers, unreached): (Vec<_>, Vec<_>) = session.share(found)?.into_iter().unzip();

        // Each rank has named its peers by their places on its own node.
        let of_nodes = (0..members.len()).into_group_map_by(|&rank| members[rank].node);
        let mut barred = Vec::new();
        for (rank, places) in unreached.iter().enumerate() {
            let neighbours = &of_nodes[&members[rank].node];
            barred.extend(places.iter().filter_map(|&peer| Some((rank, *neighbours.get(peer)?))));
        }
        let pairs = ranks
            .iter()
            .enumerate()
            .flat_map(|(a, &rank)| unreached[rank].iter().map(move |&b| (a, b)));
        let topology = (topology.without_peer_access(&pairs.collect_vec()))
            .map_err(|_| "the GPUs have no peer access to each other");
        let drawn = topology.as_ref().map(|it| digest(&[format!("{:?}", it.wiring()).as_bytes()]));
        let (drawn, topology) = (session.share(drawn)?, topology.or(Err(Stop::Missed))?);
        if !of_nodes.values().all(|ranks| ranks.iter().map(|&rank| &drawn[rank]).all_equal()) {
            return Err(Stop::Communicator("the ranks disagree on the topology".into()));
        }
        Ok(Self { ranks, topology, gpu_numbers, barred })
    }

    /// Whether these two can map each other's memory. `None` unless both are on this node.
    pub fn joins(&self, a: Rank, b: Rank) -> Option<bool> {
        let (a, b) = (self.ranks.binary_search(&a).ok()?, self.ranks.binary_search(&b).ok()?);
        Some(a != b && (self.topology.route(a, b).is_some() || self.topology.route(b, a).is_some()))
    }
}

/// `None` where `CUDA_VISIBLE_DEVICES` hides it from this process.
pub fn visible(member: &Member) -> Option<&'static Gpu> {
    Gpu::all().ok()?.iter().find(|gpu| gpu.bus_id == member.bus_id)
}

fn wiring(members: &[&Member], settings: &Settings) -> Result<(Vec<usize>, Topology), String> {
    let nvml = Nvml::init().map_err(|error| format!("NVML cannot be loaded: {error}"))?;
    let number = |member: &&Member| {
        let found = nvml.device_by_pci_bus_id(&*member.bus_id).and_then(|device| device.index());
        found
            .map(|index| index as usize)
            .map_err(|error| format!("NVML cannot find a rank's GPU: {error}"))
    };
    let numbers = members.iter().map(number).collect::<Result<Vec<_>, _>>()?;
    let topology = if numbers.iter().all_unique() {
        settings.wiring(&numbers).map_err(|cause| format!("the wiring is unknown: {cause}"))?
    } else if settings.prefer_plans {
        all_joined(numbers.len())?
    } else {
        return Err("some ranks share a GPU".into());
    };
    Ok((numbers, topology))
}

/// For ranks that share a GPU, which only a test of results does. The rate means nothing.
fn all_joined(ranks: usize) -> Result<Topology, String> {
    let mut wiring = Wiring::with_gpus(ranks);
    for a in 0..ranks {
        (0..a).for_each(|b| wiring.join(a, b, 25.0, LinkKind::Nvlink));
    }
    Topology::new(wiring).map_err(|error| error.to_string())
}

/// The peers that this rank cannot or may not write to. A peer that this process cannot see
/// is taken to be in reach, until its memory is mapped.
fn out_of_reach(
    gpu: &Gpu,
    rank: Rank,
    members: &[&Member],
    topology: &Topology,
) -> Result<Vec<Rank>, String> {
    // A job sets these where peer access hangs. Each level but the widest bars some paths over
    // PCIe, so we use none of them.
    let level = process::variable("NCCL_P2P_LEVEL").map(|level| level.to_ascii_uppercase());
    let is =
        |names: &[&str]| level.as_ref().is_some_and(|level| names.iter().any(|name| level == name));
    if process::number("NCCL_P2P_DISABLE") == Some(1) || is(&["LOC", "0"]) {
        return Err("the job has turned peer access off for NCCL".into());
    }
    let only_nvlink = topology.goes_through_host() || level.is_some() && !is(&["SYS", "4", "5"]);
    let mut barred = Vec::new();
    for peer in topology.peers(rank) {
        let reaches = visible(members[peer]).map_or(Ok(true), |other| gpu.can_reach(other));
        let on_nvlink =
            topology.route(rank, peer).is_some_and(|route| route.kind == LinkKind::Nvlink);
        if !reaches.map_err(|error| error.to_string())? || only_nvlink && !on_nvlink {
            barred.push(peer);
        }
    }
    Ok(barred)
}
