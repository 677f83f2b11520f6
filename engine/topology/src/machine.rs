//! One machine as a reader understood it, before GPUs are picked and nodes are joined.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};

use collsynth_model::{
    Link, LinkKind, MAX_BANDWIDTH, SharedCap, SwitchKind, Topology, Vertex, Wiring,
};
use itertools::Itertools;

use super::Options;
use super::error::Result;
use super::gpu_model::usual_nic;
use super::peer_access::PeerAccess;

/// The trays of a GB200 or GB300 NVL72 rack.
pub(super) const TRAYS_IN_A_RACK: usize = 18;
pub(super) const GPUS_IN_A_TRAY: usize = 4;

/// A NIC that can be plugged into a network.
#[derive(Clone, Debug)]
pub(super) struct Port {
    pub nic: Vertex,
    /// Such as `mlx5_3`, where the input has one.
    pub name: Option<String>,
    /// 0 while it is down.
    pub bandwidth: f64,
    /// Its place in its node, which neither picking GPUs nor the loss of another NIC changes.
    pub rail: usize,
    /// Which of its machine's nodes it is in.
    pub node: usize,
}

/// How the GPUs of one machine are joined.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interconnect {
    /// Each GPU's links go to NVSwitches, and all its peers share them.
    Switch,
    /// Each link belongs to one pair of GPUs.
    Direct,
    /// Direct, with at most one partner for each GPU.
    Bridged,
    /// No NVLink or xGMI.
    Pcie,
}

impl Interconnect {
    pub(super) fn of(wiring: &Wiring) -> Self {
        let nvlinks = || wiring.links.iter().filter(|link| link.kind == LinkKind::Nvlink);
        let pairs = nvlinks().map(|link| (link.from.min(link.to), link.from.max(link.to)));
        if nvlinks().next().is_none() {
            Interconnect::Pcie
        } else if nvlinks().any(|link| link.to >= wiring.gpus()) {
            Interconnect::Switch
        } else if pairs.unique().flat_map(|(a, b)| [a, b]).all_unique() {
            Interconnect::Bridged
        } else {
            Interconnect::Direct
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Interconnect::Switch => "switch",
            Interconnect::Direct => "direct",
            Interconnect::Bridged => "bridged",
            Interconnect::Pcie => "pcie",
        }
    }
}

/// Where a machine's description came from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Origin {
    /// Our own JSON, which leaves nothing open.
    #[default]
    Spelled,
    /// A built-in name or an msccl-tools file: links counted in units.
    Counted,
    /// A file of TACCL: costs in place of bandwidths.
    Priced,
    /// A report of real hardware, which has more PCIe paths than a job uses.
    Probed,
}

/// A sentence for the user about something that the input left open.
#[derive(Clone, Debug)]
pub(super) struct Assumption {
    /// The sentence is only said if the finished topology has a link of this kind.
    pub about: Option<LinkKind>,
    pub text: String,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Machine {
    pub origin: Origin,
    pub wiring: Wiring,
    pub ports: Vec<Port>,
    /// How many NICs the input lists, of use or not.
    pub nics: usize,
    /// For a machine without ports: the speed of its NICs, where that is a known fact.
    pub nic_per_gpu: Option<f64>,
    /// Whether it lists links that no transfer may use, as a probed machine always does.
    pub has_idle_links: bool,
    /// They keep their numbers, and cannot be picked.
    pub lost_gpus: Vec<usize>,
    /// The GB/s of one NVLink, where they were counted.
    pub one_nvlink: Option<f64>,
    pub link_unit: Option<f64>,
    pub peer_access: PeerAccess,
    /// For a tray of an NVLink rack: how many such nodes usually share their NVLink switches.
    pub usual_domain: Option<usize>,
    /// Whether a name or a file states the generation. That of a probed machine is always real.
    pub has_real_generation: bool,
    /// For whoever names its GPUs, if a real machine numbers them otherwise.
    pub numbering_warning: Option<&'static str>,
    /// Put before each of its sentences, to tell unequal nodes apart.
    pub prefix: String,
    pub assumptions: Vec<Assumption>,
    pub warnings: Vec<String>,
}

impl Machine {
    pub fn new(origin: Origin, wiring: Wiring) -> Self {
        Self { origin, wiring, ..Self::default() }
    }

    pub fn nodes(&self) -> usize {
        self.wiring.node_of_gpu.iter().unique().count()
    }

    pub fn working_gpus(&self) -> Vec<usize> {
        (0..self.wiring.gpus()).filter(|gpu| !self.lost_gpus.contains(gpu)).collect()
    }

    pub fn is_nvswitch(&self, vertex: Vertex) -> bool {
        self.wiring.switch_kind(vertex) == Some(SwitchKind::Nvswitch)
    }

    pub fn is_on_nvswitch(&self) -> bool {
        let gpus = self.wiring.gpus();
        self.wiring.links.iter().any(|link| link.from < gpus && self.is_nvswitch(link.to))
    }

    /// Numbers the nodes from 0, and finds the node of each port by its way over PCIe.
    pub fn number_nodes(&mut self) {
        let nodes = self.wiring.number_nodes();
        if nodes == 1 {
            return;
        }
        let inside = self.wiring.links.iter().filter(|link| link.kind != LinkKind::Nvlink);
        let neighbours = inside.map(|link| (link.from, link.to)).into_group_map();
        let mut node_of = HashMap::new();
        let mut open = VecDeque::from_iter(self.wiring.node_of_gpu.iter().copied().enumerate());
        while let Some((vertex, node)) = open.pop_front() {
            if let Entry::Vacant(unseen) = node_of.entry(vertex) {
                unseen.insert(node);
                open.extend(neighbours.get(&vertex).into_iter().flatten().map(|&far| (far, node)));
            }
        }
        let mut rails = vec![0; nodes];
        self.ports.retain_mut(|port| {
            let Some(&node) = node_of.get(&port.nic) else { return false };
            (port.node, port.rail) = (node, rails[node]);
            rails[node] += 1;
            true
        });
    }

    /// The machine with one more GPU, on another node, which stands for all that lies beyond the
    /// NICs. Also gives the number that each vertex has there.
    pub fn with_outside(&self) -> Result<(Topology, impl Fn(Vertex) -> Vertex + use<>)> {
        let outside = self.wiring.gpus();
        let shift = move |vertex| if vertex < outside { vertex } else { vertex + 1 };
        let mut wiring = Wiring { switches: self.wiring.switches.clone(), ..Wiring::default() };
        wiring.no_peer_access = self.wiring.no_peer_access;
        wiring.node_of_gpu = [&self.wiring.node_of_gpu[..], &[usize::MAX]].concat();
        copy_links(&self.wiring, &mut wiring, |vertex| Some(shift(vertex)));
        for port in self.ports.iter().filter(|port| port.bandwidth > 0.0) {
            wiring.join(shift(port.nic), outside, port.bandwidth, LinkKind::Network);
        }
        Ok((Topology::new(wiring)?, shift))
    }

    pub fn add_port(&mut self, nic: Vertex, bandwidth: f64) -> &mut Port {
        let rail = self.ports.len();
        self.ports.push(Port { nic, name: None, bandwidth, rail, node: 0 });
        &mut self.ports[rail]
    }

    /// The speed of NICs whose speed the input does not give.
    pub fn assumed_nic_bandwidth(&mut self, options: &Options) -> f64 {
        let known = options.nic_bandwidth.or(self.nic_per_gpu);
        known.unwrap_or_else(|| self.assume_nics_carry(usual_nic(self.wiring.generation)))
    }

    /// Says so, and returns the speed.
    pub fn assume_nics_carry(&mut self, bandwidth: f64) -> f64 {
        let text = format!(
            "Each NIC carries {} Gb/s ({bandwidth} GB/s); --nic-bandwidth changes that.",
            bandwidth * 8.0
        );
        self.assume(LinkKind::Network, text);
        bandwidth
    }

    /// Adds a NIC in a slot that is faster than it.
    pub fn attach_nic(&mut self, host: Vertex, bandwidth: f64) {
        let nic = self.wiring.add_switch(SwitchKind::Nic);
        let slot = (bandwidth.log2().floor() + 1.0).exp2().min(MAX_BANDWIDTH);
        self.wiring.join(host, nic, slot, LinkKind::Pcie);
        self.add_port(nic, bandwidth);
    }

    pub fn assume(&mut self, about: impl Into<Option<LinkKind>>, text: impl Into<String>) {
        self.assumptions.push(Assumption { about: about.into(), text: text.into() });
    }

    /// Keeps these GPUs, in this order, and the switches that `keeps_switch` names.
    pub fn keep(&mut self, gpus: &[Vertex], keeps_switch: impl Fn(Vertex) -> bool) {
        let old = std::mem::take(&mut self.wiring);
        let mut renamed = vec![None; old.vertices()];
        self.wiring.generation = old.generation;
        self.wiring.fabric = old.fabric;
        self.wiring.no_peer_access = old.no_peer_access;
        self.wiring.calibration = old.calibration;
        for (rank, &gpu) in gpus.iter().enumerate() {
            renamed[gpu] = Some(rank);
            self.wiring.node_of_gpu.push(old.node_of_gpu[gpu]);
        }
        for (vertex, &kind) in (old.gpus()..).zip(&old.switches) {
            renamed[vertex] = keeps_switch(vertex).then(|| self.wiring.add_switch(kind));
        }
        copy_links(&old, &mut self.wiring, |vertex| renamed[vertex]);
        self.ports.retain_mut(|port| renamed[port.nic].map(|nic| port.nic = nic).is_some());
    }
}

/// Copies the links, limits and bars among those vertices to which `rename` gives a place in `target`.
pub(super) fn copy_links(
    source: &Wiring,
    target: &mut Wiring,
    rename: impl Fn(Vertex) -> Option<Vertex>,
) {
    let links = source.links.iter();
    let renamed =
        |link: &Link| Some(Link { from: rename(link.from)?, to: rename(link.to)?, ..*link });
    target.links.extend(links.filter_map(renamed));
    let barred = source.barred.iter();
    target.barred.extend(barred.filter_map(|&(from, to)| rename(from).zip(rename(to))));
    let ranks = |ranks: &[Vertex]| ranks.iter().filter_map(|&rank| rename(rank)).collect();
    let caps = source.shared_caps.iter().map(|cap| SharedCap {
        sources: ranks(&cap.sources),
        destinations: ranks(&cap.destinations),
        bandwidth: cap.bandwidth,
    });
    let in_use = caps.filter(|cap| !cap.sources.is_empty() && !cap.destinations.is_empty());
    target.shared_caps.extend(in_use);
}

/// Such as "GPU 3" or "GPUs 0, 1, 4".
pub(super) fn gpu_list(gpus: &[usize]) -> String {
    format!("GPU{} {}", if gpus.len() == 1 { "" } else { "s" }, gpus.iter().join(", "))
}
