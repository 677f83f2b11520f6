//! Drops the links and switches of a node that no transfer will use.
//!
//! Bounds count every link, so a PCIe slot beside an NVSwitch would promise bandwidth that no plan
//! can reach. It also makes a machine's key the same with and without its idle NICs.

use std::collections::HashSet;

use collsynth_model::{LinkKind, Topology, graph};
use itertools::Itertools;

use super::error::{Result, bail};
use super::machine::{Machine, Origin};

/// With `may_share`, other nodes may be behind its NVSwitches.
pub(super) fn keep_used_parts(
    node: &mut Machine,
    has_network: bool,
    may_share: bool,
) -> Result<()> {
    let gpus = node.wiring.gpus();
    if node.has_idle_links || matches!(node.origin, Origin::Probed | Origin::Priced) {
        keep_links_on_routes(node, has_network, may_share)?;
    }
    keep_with_linked_switches(node, &(0..gpus).collect_vec());
    Ok(())
}

fn keep_with_linked_switches(machine: &mut Machine, gpus: &[usize]) {
    let linked: HashSet<_> = machine.wiring.links.iter().map(|link| link.to).collect();
    machine.keep(gpus, |switch| linked.contains(&switch));
}

/// These GPUs of a topology, in this order, with what their routes to each other use.
pub fn subset(topology: &Topology, gpus: &[usize]) -> Result<Topology> {
    if gpus.iter().copied().eq(0..topology.gpus()) {
        return Ok(topology.clone());
    }
    if !gpus.iter().all_unique() || gpus.iter().any(|&gpu| gpu >= topology.gpus()) {
        bail!("a group names a GPU twice, or one that the topology lacks");
    }
    let routes = gpus.iter().cartesian_product(gpus).filter_map(|(&a, &b)| topology.route(a, b));
    let used: HashSet<_> = routes.flat_map(|route| route.uses).map(|&(link, _)| link).collect();
    let mut machine = Machine::new(Origin::Spelled, topology.wiring().clone());
    let links = topology.wiring().links.iter().enumerate();
    machine.wiring.links =
        links.filter(|(index, _)| used.contains(index)).map(|(_, &link)| link).collect();
    keep_with_linked_switches(&mut machine, gpus);
    Ok(Topology::new(machine.wiring)?)
}

/// GPUs that NVLinks connect, if need be through other GPUs, leave PCIe alone. So does NCCL, and
/// across sockets such GPUs often have no peer access at all.
fn keep_links_on_routes(node: &mut Machine, has_network: bool, may_share: bool) -> Result<()> {
    let outside = node.wiring.gpus();
    let (topology, shift) = node.with_outside()?;
    let on_nvlink = |a, b| topology.route(a, b).is_some_and(|route| route.kind == LinkKind::Nvlink);

    let islands = graph::groups(&topology, |route| route.kind == LinkKind::Nvlink);
    let island_of = |gpu| islands.iter().position(|island| island.contains(&gpu));
    let island = (0..=outside).map(island_of).collect_vec();
    let ends = outside + usize::from(has_network);
    let pairs = (0..ends).cartesian_product(0..ends);
    let pairs = pairs.filter(|&(a, b)| island[a] != island[b] || on_nvlink(a, b));
    let routes = pairs.filter_map(|(a, b)| topology.route(a, b));
    let links = routes.flat_map(|route| route.uses).map(|&(link, _)| topology.wiring().links[link]);
    let used: HashSet<_> =
        links.flat_map(|link| [(link.from, link.to), (link.to, link.from)]).collect();
    let shared =
        (0..node.wiring.vertices()).map(|it| may_share && node.is_nvswitch(it)).collect_vec();
    node.wiring.links.retain(|link| {
        shared[link.from] || shared[link.to] || used.contains(&(shift(link.from), shift(link.to)))
    });
    Ok(())
}
