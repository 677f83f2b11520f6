//! Connected topologies and numberings that nobody designed.

use collsynth_model::{Collective, LinkKind, Request, SwitchKind, Topology, Wiring};
use fastrand::Rng;

fn bandwidth(rng: &mut Rng) -> f64 {
    25.0 * f64::from(rng.u32(1..=4))
}

/// A cycle through all GPUs and about as many more links, of unequal speeds.
pub fn direct(gpus: usize, one_way: bool, rng: &mut Rng) -> Topology {
    let order = order(gpus, rng);
    let mut pairs: Vec<_> = (0..gpus).map(|at| (order[at], order[(at + 1) % gpus])).collect();
    pairs.extend((0..gpus).map(|_| (rng.usize(..gpus), rng.usize(..gpus))));
    let mut wiring = Wiring::with_gpus(gpus);
    for (from, to) in pairs {
        if from == to || wiring.links.iter().any(|link| (link.from, link.to) == (from, to)) {
            continue;
        }
        if one_way {
            wiring.add_link(from, to, bandwidth(rng), LinkKind::Nvlink);
        } else {
            wiring.join(from, to, bandwidth(rng), LinkKind::Nvlink);
        }
    }
    Topology::new(wiring).unwrap()
}

/// Nodes of unequal sizes, each with a switch inside and a NIC of its own speed for each GPU.
pub fn switched(gpus: usize, rng: &mut Rng) -> Topology {
    let mut wiring = Wiring::with_gpus(gpus);
    let network = wiring.add_switch(SwitchKind::Network);
    let (mut node, mut inside) = (0, wiring.add_switch(SwitchKind::Nvswitch));
    for gpu in 0..gpus {
        if gpu > 0 && rng.u32(..3) == 0 {
            (node, inside) = (node + 1, wiring.add_switch(SwitchKind::Nvswitch));
        }
        wiring.node_of_gpu[gpu] = node;
        wiring.join(gpu, inside, 300.0, LinkKind::Nvlink);
        let nic = wiring.add_switch(SwitchKind::Nic);
        wiring.join(gpu, nic, 64.0, LinkKind::Pcie);
        wiring.join(nic, network, bandwidth(rng) / 2.0, LinkKind::Network);
    }
    Topology::new(wiring).unwrap()
}

pub fn any(gpus: usize, rng: &mut Rng) -> Topology {
    match rng.u32(..3) {
        0 => switched(gpus, rng),
        choice => direct(gpus, choice == 1, rng),
    }
}

/// The ranks in any order.
pub fn order(gpus: usize, rng: &mut Rng) -> Vec<usize> {
    let mut order: Vec<usize> = (0..gpus).collect();
    rng.shuffle(&mut order);
    order
}

/// The same request, with other numbers for its GPUs.
pub fn renumbered(request: &Request, rng: &mut Rng) -> Request {
    let Request { topology, collective, .. } = request;
    let new_rank = order(topology.gpus(), rng);
    let collective =
        Collective::new(collective.kind(), new_rank.len(), new_rank[collective.root()]).unwrap();
    Request { topology: topology.renumbered(&new_rank), collective, ..request.clone() }
}
