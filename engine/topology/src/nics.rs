//! Which NICs are the GPUs' own, and which one a GPU without any takes.

use std::cmp::Reverse;
use std::collections::{HashMap, VecDeque};

use collsynth_model::{Link, LinkKind, SwitchKind, Vertex};
use itertools::Itertools;

use super::machine::{Interconnect, Machine};

/// A GPU's shortest way to a NIC, inside its machine.
#[derive(Clone, Copy)]
struct Way {
    links: u32,
    bandwidth: f64,
    latency_us: f64,
    passes_cpu: bool,
}

/// By GPU and port.
fn ways(machine: &Machine) -> Vec<Vec<Option<Way>>> {
    let wiring = &machine.wiring;
    let inside = wiring.links.iter().filter(|link| link.kind != LinkKind::Nvlink);
    let leaving = inside.into_group_map_by(|link| link.from);
    let of_gpu = |gpu: Vertex| {
        let start = Way { links: 0, bandwidth: f64::INFINITY, latency_us: 0.0, passes_cpu: false };
        let (mut found, mut open) = (HashMap::from([(gpu, start)]), VecDeque::from([gpu]));
        while let Some(near) = open.pop_front() {
            let way = found[&near];
            for link in leaving.get(&near).into_iter().flatten() {
                let kind = wiring.switch_kind(link.to);
                found.entry(link.to).or_insert_with(|| {
                    open.extend(kind.filter(|&it| it != SwitchKind::Nic).map(|_| link.to));
                    Way {
                        links: way.links + 1,
                        bandwidth: way.bandwidth.min(link.bandwidth),
                        latency_us: way.latency_us + link.latency_us,
                        passes_cpu: way.passes_cpu || kind == Some(SwitchKind::Cpu),
                    }
                });
            }
        }
        machine.ports.iter().map(|port| found.get(&port.nic).copied()).collect()
    };
    (0..wiring.gpus()).map(of_gpu).collect()
}

/// Whether every way to a NIC leads through a CPU.
fn is_flat(ways: &[Vec<Option<Way>>]) -> bool {
    ways.iter().flatten().flatten().all(|way| way.passes_cpu)
}

/// Ports that have the same nearest GPUs.
#[derive(Clone)]
struct Home {
    gpus: Vec<usize>,
    ports: Vec<usize>,
}

/// Where some NICs are behind the GPUs' own switches, the others are for storage and the like, and
/// have no home.
fn homes(machine: &Machine, ways: &[Vec<Option<Way>>]) -> Vec<Home> {
    let is_flat = is_flat(ways);
    let nearest = |port: usize| {
        let reaching =
            machine.working_gpus().into_iter().filter_map(|gpu| Some((gpu, ways[gpu][port]?)));
        let nearest = reaching
            .filter(|(_, way)| is_flat || !way.passes_cpu)
            .min_set_by_key(|(_, way)| way.links);
        nearest.into_iter().map(|(gpu, _)| gpu).collect_vec()
    };
    let all =
        (0..machine.ports.len()).into_group_map_by(|&port| nearest(port)).into_iter().sorted();
    all.filter(|(gpus, _)| !gpus.is_empty()).map(|(gpus, ports)| Home { gpus, ports }).collect()
}

/// Gives each port its rail: its GPU's number, and for each further port of that GPU as many more as
/// there are GPUs. Returns the first rail of the ports that no GPU has.
pub(super) fn number_rails(machine: &mut Machine) -> usize {
    if machine.ports.is_empty() || machine.nodes() != 1 {
        return 0;
    }
    let fastest = machine.ports.iter().map(|port| port.bandwidth).fold(0.0, f64::max);
    // A port that is down may be one for the GPUs that has failed, or a spare that was never plugged in.
    let worth = |port: usize| match machine.ports[port].bandwidth {
        0.0 => 0.99 * fastest,
        rate => rate,
    };
    let mut rails = HashMap::new();
    for Home { gpus, mut ports } in homes(machine, &ways(machine)) {
        ports.sort_by(|&a, &b| worth(b).total_cmp(&worth(a)));
        for layer in ports.chunks(gpus.len()) {
            for (&port, &gpu) in layer.iter().sorted().zip(&gpus) {
                let mut free =
                    (gpu..).step_by(machine.wiring.gpus()).filter(|it| !rails.contains_key(it));
                rails.insert(free.next().expect("the numbers do not end"), port);
            }
        }
    }
    let first_spare =
        rails.keys().max().map_or(0, |last| (last + 1).next_multiple_of(machine.wiring.gpus()));
    machine.ports.iter_mut().zip(first_spare..).for_each(|(port, rail)| port.rail = rail);
    rails.into_iter().for_each(|(rail, port)| machine.ports[port].rail = rail);
    first_spare
}

/// Leaves each GPU the NICs that NCCL would give it: those to which it has the most bandwidth, and of
/// those the nearest. Where GPUs must take turns, each gets one. The rails must be numbered.
pub(super) fn choose(machine: &mut Machine) {
    // A card has one slot for its peers and for the network, which a link of its own would hide.
    let has_nvlink =
        matches!(Interconnect::of(&machine.wiring), Interconnect::Switch | Interconnect::Direct);
    if machine.ports.is_empty() || machine.nodes() != 1 || !has_nvlink {
        return;
    }
    let ways = ways(machine);
    let mut lender =
        Lender { homes: homes(machine, &ways), ways, users: vec![0; machine.ports.len()] };
    let mut served = Vec::new();
    for Home { gpus, ports } in lender.homes.clone() {
        let fastest =
            ports.iter().map(|&port| lender.rate(machine, gpus[0], port)).fold(0.0, f64::max);
        let (usable, slower): (Vec<_>, Vec<_>) = ports
            .iter()
            .partition(|&&port| fastest > 0.0 && lender.rate(machine, gpus[0], port) == fastest);
        slower.into_iter().for_each(|port: usize| machine.ports[port].bandwidth = 0.0);
        served.extend(gpus.iter().copied().filter(|_| !usable.is_empty()));
        if (1..gpus.len()).contains(&usable.len()) && !gpus.len().is_multiple_of(usable.len()) {
            let own =
                |gpu: usize| usable.iter().copied().find(|&port| machine.ports[port].rail == gpu);
            let owned = gpus
                .iter()
                .map(|&gpu| (own(gpu), gpu))
                .sorted_by_key(|(own, _)| own.is_none())
                .collect_vec();
            for (own, gpu) in owned {
                lender.lend(machine, gpu, own.map_or(usable.clone(), |port| vec![port]), true);
            }
        }
    }
    for gpu in machine.working_gpus().into_iter().filter(|gpu| !served.contains(gpu)) {
        let working = machine.ports.iter().positions(|port| port.bandwidth > 0.0).collect_vec();
        let reached = working.iter().filter_map(|&port| Some((port, lender.ways[gpu][port]?)));
        if reached.clone().all(|(_, way)| way.passes_cpu) {
            // Where all NICs hang on CPUs, a link of its own would hide the host's limits, which
            // published times of alltoall show.
            let nearest = reached.min_set_by_key(|(_, way)| way.links).len();
            let is_split = nearest == 0 || nearest > 1 && !is_flat(&lender.ways);
            lender.lend(machine, gpu, working, is_split);
        }
    }
}

/// A route is split over all NICs that are equally near. So a GPU that is to have one gets a link to
/// it, which stands for its real way there.
struct Lender {
    ways: Vec<Vec<Option<Way>>>,
    homes: Vec<Home>,
    /// By port, the GPUs that it has been lent to.
    users: Vec<usize>,
}

impl Lender {
    fn rate(&self, machine: &Machine, gpu: usize, port: usize) -> f64 {
        self.way(gpu, port).map_or(0.0, |way| way.bandwidth.min(machine.ports[port].bandwidth))
    }

    /// A file may leave the host out. The way is then that of the NIC's own GPU, and up to a CPU and down again.
    fn way(&self, gpu: usize, port: usize) -> Option<Way> {
        self.ways[gpu][port].or_else(|| {
            let owner = self.homes.iter().find(|home| home.ports.contains(&port))?.gpus[0];
            let way = self.ways[owner][port]?;
            let latency_us = way.latency_us + 2.0 * LinkKind::Pcie.usual_latency_us();
            Some(Way { links: u32::MAX, latency_us, ..way })
        })
    }

    /// Unless its route `is_split`, a GPU needs no link to the port that is nearest anyway.
    fn lend(&mut self, machine: &mut Machine, gpu: usize, ports: Vec<usize>, is_split: bool) {
        let reached = ports.into_iter().filter_map(|port| Some((port, self.way(gpu, port)?)));
        let choice = reached.clone().min_by_key(|&(port, way)| {
            let apart = (machine.ports[port].rail % machine.wiring.gpus()).abs_diff(gpu);
            (Reverse(self.rate(machine, gpu, port).to_bits()), way.links, self.users[port], apart)
        });
        let Some((port, Way { bandwidth, latency_us, links, .. })) = choice else { return };
        if is_split || reached.into_iter().any(|(_, other)| other.links < links) {
            let (nic, kind) = (machine.ports[port].nic, LinkKind::Pcie);
            let link = |(from, to)| Link { from, to, bandwidth, latency_us, kind };
            machine.wiring.links.extend([(gpu, nic), (nic, gpu)].map(link));
        }
        self.users[port] += 1;
    }
}
