//! A PCIe tree that fits the distances between a machine's devices.

use collsynth_model::{LinkKind, SwitchKind, Vertex};
use itertools::Itertools;

use crate::gpu_model::usual_socket_link;
use crate::machine::Machine;
use crate::{GpuModel, Options};

/// What lies between two devices, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Distance {
    OneSwitch,
    SeveralSwitches,
    OneCpu,
    TwoCpus,
}

/// For each device, the first device of its group.
struct Groups(Vec<usize>);

impl Groups {
    fn of_one_each(devices: usize) -> Self {
        Self((0..devices).collect())
    }

    fn merge(&mut self, a: usize, b: usize) {
        let (kept, gone) = (self.0[a].min(self.0[b]), self.0[a].max(self.0[b]));
        if kept != gone {
            self.0.iter_mut().filter(|group| **group == gone).for_each(|group| *group = kept);
        }
    }

    fn members(&self) -> Vec<Vec<usize>> {
        let firsts = self.0.iter().unique();
        firsts.map(|first| self.0.iter().positions(|group| group == first).collect()).collect()
    }
}

/// The GB/s of a lane at so many GT/s. The first two generations spend a fifth on their code.
pub(super) fn lane_bandwidth(transfers: f64) -> f64 {
    transfers / if transfers < 8.0 { 10.0 } else { 8.0 }
}

/// The speed of PCIe links whose speed the input does not give.
pub(super) fn assumed_bandwidth(machine: &mut Machine, model: GpuModel, options: &Options) -> f64 {
    options.pcie_bandwidth.unwrap_or_else(|| {
        let usual = model.pcie_bandwidth;
        let text = format!("Every PCIe link carries {usual} GB/s; --pcie-bandwidth changes that.");
        machine.assume(LinkKind::Pcie, text);
        usual
    })
}

/// In a tree that [`add_tree`] made, gives Grace GPUs their C2C links in the place of PCIe.
pub(super) fn join_by_c2c(machine: &mut Machine, model: GpuModel) {
    let Some(bandwidth) = model.link_to_grace() else { return };
    let wiring = &mut machine.wiring;
    let (gpus, switches) = (wiring.gpus(), &wiring.switches);
    for link in &mut wiring.links {
        let (low, high) = (link.from.min(link.to), link.from.max(link.to));
        if low < gpus && high >= gpus && switches[high - gpus] == SwitchKind::Cpu {
            link.bandwidth = bandwidth;
        }
    }
}

/// Joins `devices`, the GPUs first, to switches and CPUs, and the CPUs to each other.
/// `distances[gpu][device]` is `None` where it is not known, as when `nvidia-smi` prints the
/// NVLinks of a pair in its place.
pub(super) fn add_tree(
    machine: &mut Machine,
    devices: &[Vertex],
    distances: &[Vec<Option<Distance>>],
    pcie_bandwidth: f64,
    options: &Options,
) {
    let cells = || {
        let rows = distances.iter().enumerate();
        rows.flat_map(|(a, row)| row.iter().enumerate().map(move |(b, &distance)| (a, b, distance)))
    };
    let mut groups = Groups::of_one_each(devices.len());
    let mut tops = devices.to_vec();
    let mut cpus = Vec::new();
    for level in [Distance::OneSwitch, Distance::SeveralSwitches, Distance::OneCpu] {
        for (a, b, _) in cells().filter(|&(_, _, distance)| distance == Some(level)) {
            groups.merge(a, b);
        }
        let is_cpu = level == Distance::OneCpu;
        if is_cpu {
            merge_unless_apart(&mut groups, distances);
        }
        for members in groups.members() {
            let children: Vec<_> = members.iter().map(|&member| tops[member]).unique().collect();
            if children.len() == 1 && !is_cpu {
                continue;
            }
            let kind = if is_cpu { SwitchKind::Cpu } else { SwitchKind::Pcie };
            let parent = machine.wiring.add_switch(kind);
            for child in children {
                machine.wiring.join(child, parent, pcie_bandwidth, LinkKind::Pcie);
            }
            members.iter().for_each(|&member| tops[member] = parent);
            cpus.extend(is_cpu.then_some(parent));
        }
    }
    join_cpus(machine, &cpus, usual_socket_link(machine.wiring.generation), options);
}

/// Gives each pair of CPUs a link, as NCCL does.
pub(super) fn join_cpus(machine: &mut Machine, cpus: &[Vertex], usual: f64, options: &Options) {
    let bandwidth = options.socket_bandwidth.unwrap_or_else(|| {
        let text =
            format!("A link between CPUs carries {usual} GB/s; --socket-bandwidth changes that.");
        machine.assume(LinkKind::Socket, text);
        usual
    });
    for (&a, &b) in cpus.iter().tuple_combinations() {
        machine.wiring.join(a, b, bandwidth, LinkKind::Socket);
    }
}

/// Puts groups under one CPU unless some distance says otherwise. Inventing a CPU for each
/// would invent links between sockets too.
fn merge_unless_apart(groups: &mut Groups, distances: &[Vec<Option<Distance>>]) {
    let far =
        |a: usize, b: usize| distances.get(a).is_some_and(|row| row[b] == Some(Distance::TwoCpus));
    let mut cpus: Vec<Vec<usize>> = Vec::new();
    for group in groups.members() {
        let fits = |cpu: &&mut Vec<usize>| {
            !cpu.iter().cartesian_product(&group).any(|(&a, &b)| far(a, b) || far(b, a))
        };
        match cpus.iter_mut().find(fits) {
            Some(cpu) => {
                groups.merge(cpu[0], group[0]);
                cpu.extend(group);
            }
            None => cpus.push(group),
        }
    }
}
