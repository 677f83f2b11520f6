//! NCCL's collective on a rail, which has one GPU in each domain.

use collsynth_model::{Collective, LinkKind, SwitchKind, Topology, Wiring};

use super::predict_nccl;

/// While all rails run, each GPU has `bandwidth` GB/s to the next, and `latency_us`.
pub(crate) fn rail_us(
    cluster: &Topology,
    collective: &Collective,
    size: u64,
    (bandwidth, latency_us): (f64, f64),
) -> Option<f64> {
    let &Wiring { generation, fabric, no_peer_access, calibration, .. } = cluster.wiring();
    let node_of_gpu = (0..collective.ranks()).collect();
    let mut rail = Wiring {
        generation,
        fabric,
        no_peer_access,
        calibration,
        node_of_gpu,
        ..Wiring::default()
    };
    let network = rail.add_switch(SwitchKind::Network);
    for gpu in 0..collective.ranks() {
        let nic = rail.add_switch(SwitchKind::Nic);
        // Wide enough not to count: `bandwidth` is that of the whole way.
        rail.join(gpu, nic, 4.0 * bandwidth, LinkKind::Pcie);
        rail.join(nic, network, bandwidth, LinkKind::Network);
    }
    rail.links.iter_mut().for_each(|link| link.latency_us = latency_us / 4.0);
    Some(predict_nccl(&Topology::new(rail).ok()?, collective, size)?.time_us)
}
