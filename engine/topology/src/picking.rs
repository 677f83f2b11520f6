//! What is left of a node without its lost GPUs, and after `--gpus` and `--without-link`.

use collsynth_model::{Link, LinkKind};
use itertools::Itertools;

use super::error::{Error, Result, bail};
use super::machine::{Interconnect, Machine, Origin, gpu_list};

/// Removes the link between each pair. Returns the pairs that meet at a switch instead: their
/// links serve other pairs too, so only the pair's own transfers can be barred.
pub(super) fn remove_links(
    nodes: &mut [Machine],
    first_gpus: &[usize],
    pairs: &[(usize, usize)],
) -> Result<Vec<(usize, usize)>> {
    let gpus = first_gpus[nodes.len()];
    let mut to_bar = Vec::new();
    for (a, b) in pairs.iter().map(|&(a, b)| (a.min(b), a.max(b))).unique() {
        let wrong = |why: &str| Err(Error::new(format!("--without-link {a}-{b}: {why}")));
        if b >= gpus {
            return wrong(&format!("there is no GPU {b}; the GPUs are 0 to {}", gpus - 1));
        }
        if a == b {
            return wrong("a link has two different ends");
        }
        let node_of = |gpu| first_gpus.partition_point(|&first| first <= gpu) - 1;
        let node = node_of(a);
        if node == node_of(b) {
            let (x, y) = (a - first_gpus[node], b - first_gpus[node]);
            let wiring = &mut nodes[node].wiring;
            let is_named = |link: &mut Link| [(x, y), (y, x)].contains(&(link.from, link.to));
            let removed = wiring.links.extract_if(.., is_named);
            if removed.count() > 0 {
                continue;
            }
            let on_a_switch =
                |gpu| wiring.links.iter().any(|link| link.from == gpu && link.to >= wiring.gpus());
            if !on_a_switch(x) && !on_a_switch(y) {
                return wrong(&format!("no link joins GPU {a} and GPU {b}"));
            }
        }
        to_bar.push((a, b));
    }
    Ok(to_bar)
}

/// `None` if it has lost none.
pub(super) fn without_lost_gpus(node: &mut Machine) -> Option<Vec<usize>> {
    let is_are = if node.lost_gpus.first()? == node.lost_gpus.last()? { "is" } else { "are" };
    let lost = gpu_list(&node.lost_gpus);
    node.warnings.push(format!("{lost} {is_are} lost or forbidden, and left out."));
    Some(node.working_gpus())
}

/// Returns the machine's own numbers of the GPUs that are left.
pub(super) fn pick_gpus(node: &mut Machine, picked: Option<&Vec<usize>>) -> Result<Vec<usize>> {
    let gpus = node.wiring.gpus();
    let Some(picked) = picked else { return Ok((0..gpus).collect()) };
    if let Some(gpu) = picked.iter().find(|&&gpu| gpu >= gpus) {
        bail!(
            "--gpus names GPU {gpu}, but a node has GPUs 0 to {}; \
             for different GPUs on each node, write one list for each, as in 0,1/2,3",
            gpus - 1
        );
    }
    if picked.is_empty() {
        bail!("--gpus leaves a node with no GPU");
    }
    if let Some(gpu) = picked.iter().find(|gpu| node.lost_gpus.contains(gpu)) {
        bail!("GPU {gpu} is lost or forbidden");
    }
    if let Some(gpu) = picked.iter().duplicates().next() {
        bail!("--gpus names GPU {gpu} twice");
    }
    if node.origin == Origin::Probed
        && Interconnect::of(&node.wiring) == Interconnect::Bridged
        && picked.len() > 1
    {
        let bridges = node.wiring.links.iter().filter(|link| link.kind == LinkKind::Nvlink);
        let is_cut = |link: &&Link| picked.contains(&link.from) && !picked.contains(&link.to);
        for bridge in bridges.filter(is_cut) {
            node.warnings.push(format!(
                "GPU {} is picked without GPU {}, its only NVLink peer, so all its transfers take \
                 PCIe. Pick whole pairs; only a job on one pair stays on NVLink.",
                bridge.from, bridge.to
            ));
        }
    }
    node.keep(picked, |_| true);
    node.lost_gpus.clear();
    Ok(picked.clone())
}

/// Names, in the machine's own numbers, a link that the user's choice of GPUs has left alone.
pub(super) fn warn_of_lone_links(cluster: &mut Machine, gpu_numbers: &[usize]) {
    let gpus = gpu_numbers.len();
    let arrivals = cluster.wiring.links.iter().into_group_map_by(|link| link.to);
    let lone = (0..gpus).filter_map(|rank| arrivals.get(&rank)?.iter().exactly_one().ok());
    let lone = lone.filter(|link| link.from < gpus).collect_vec();
    // Where most GPUs have one link, as in a star, that is the shape and no accident.
    for link in lone.iter().filter(|_| 2 * lone.len() <= gpus) {
        let (gpu, peer) = (gpu_numbers[link.to], gpu_numbers[link.from]);
        let (rank, bandwidth) = (link.to, link.bandwidth);
        let (low, high) = (gpu.min(peer), gpu.max(peer));
        cluster.warnings.push(format!(
            "GPU {gpu} (rank {rank}) has only link {low}-{high} left, which limits all that it \
             sends and receives to {bandwidth} GB/s."
        ));
    }
}
