//! Which NICs are the GPUs' own, and which one a GPU without any takes.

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

/// For each port, the first of the nearest GPUs that reach it without passing a CPU.
fn owners(ways: &[Vec<Option<Way>>]) -> Vec<Option<usize>> {
    let owner = |port: usize| {
        let direct = ways.iter().zip(0..).filter_map(|(ways, gpu)| Some((ways[port]?, gpu)));
        direct.filter(|(way, _)| !way.passes_cpu).min_by_key(|(way, _)| way.links).map(|it| it.1)
    };
    (0..ways[0].len()).map(owner).collect()
}

/// Gives each port its rail, and each GPU without a working NIC of its own one of the others'.
/// Returns how many rails are the GPUs' own: the rest have NICs for storage and the like.
pub(super) fn settle(machine: &mut Machine) -> Option<usize> {
    if machine.ports.is_empty() || machine.nodes() != 1 {
        return None;
    }
    let ways = ways(machine);
    let owners = owners(&ways);
    owners.iter().flatten().next()?;
    let (mut next, mut own_rails) = (0, 0);
    for port in (0..owners.len()).sorted_by_key(|&port| owners[port].unwrap_or(usize::MAX)) {
        machine.ports[port].rail = next.max(owners[port].unwrap_or(machine.wiring.gpus()));
        next = machine.ports[port].rail + 1;
        own_rails = owners[port].map_or(own_rails, |_| next);
    }
    // A card has one slot for its peers and for the network, which a link of its own would hide.
    if matches!(Interconnect::of(&machine.wiring), Interconnect::Switch | Interconnect::Direct) {
        lend(machine, &ways, &owners);
    }
    Some(own_rails)
}

/// NCCL takes the NIC to which a GPU has the most bandwidth, and of those one of the nearest. A route
/// would be split over all that are equally near, so the GPU gets a link that stands for its way.
fn lend(machine: &mut Machine, ways: &[Vec<Option<Way>>], owners: &[Option<usize>]) {
    let mut borrowers = vec![0; owners.len()];
    for gpu in machine.working_gpus() {
        let working = machine.ports.iter().enumerate().filter(|(_, port)| port.bandwidth > 0.0);
        let mut reached =
            working.clone().filter_map(|(it, _)| Some((it, ways[gpu][it]?))).collect_vec();
        if reached.iter().any(|(_, way)| !way.passes_cpu) {
            continue;
        }
        let routed = reached.iter().min_set_by_key(|(_, way)| way.links);
        let routed = routed.into_iter().map(|&(port, _)| port).collect_vec();
        if routed.is_empty() {
            // The file leaves the host out. Its way is then the owner's, and up to a CPU and down again.
            let through_host = |(port, _): (usize, _)| {
                let way: Way = ways[owners[port]?][port]?;
                let latency_us = way.latency_us + 2.0 * LinkKind::Pcie.usual_latency_us();
                Some((port, Way { latency_us, ..way }))
            };
            reached = working.filter_map(through_host).collect();
        }
        let choice = reached.into_iter().min_by_key(|&(port, way)| {
            let bandwidth = way.bandwidth.min(machine.ports[port].bandwidth);
            let apart = owners[port].map(|owner| owner.abs_diff(gpu));
            (std::cmp::Reverse(bandwidth.to_bits()), way.links, borrowers[port], apart)
        });
        let Some((port, Way { bandwidth, latency_us, .. })) = choice else { continue };
        borrowers[port] += 1;
        if routed != [port] {
            let (nic, kind) = (machine.ports[port].nic, LinkKind::Pcie);
            let link = |(from, to)| Link { from, to, bandwidth, latency_us, kind };
            machine.wiring.links.extend([(gpu, nic), (nic, gpu)].map(link));
        }
    }
}
