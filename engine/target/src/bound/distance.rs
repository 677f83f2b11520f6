//! The alltoall bound. Give each link any length: every pair's data travels at least the pair's
//! distance, and the links offer only the sum of length times bandwidth. The search for good
//! lengths routes along shortest paths again and again, and lengthens the links that fill up.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use collsynth_model::Vertex;

use super::flow::Network;

/// The visits of a link that the search for lengths may make.
const WORK: usize = 8_000_000;
const MOST_ROUNDS: usize = 120;
/// How fast lengths follow loads.
const RESPONSE: f64 = 0.35;

/// The GB/s that all pairs can have at once, at most. `known` is such a rate from a cut.
pub fn pair_rate(network: &Network, known: f64) -> f64 {
    let rounds = (WORK / (network.gpus * network.arcs.len())).min(MOST_ROUNDS);
    let mut best = known.min(rate_by(network, &vec![1.0; network.arcs.len()]));
    let mut lengths: Vec<f64> = network.arcs.iter().map(|arc| 1.0 / arc.capacity).collect();
    for round in 1..=rounds {
        for source in 0..network.gpus {
            let tree = shortest_paths(network, source, &lengths);
            let mut behind = vec![0.0; network.touching.len()];
            for &(vertex, arc, _) in tree.iter().rev() {
                behind[vertex] += f64::from(vertex < network.gpus);
                behind[network.arcs[arc].from] += behind[vertex];
                let filled = behind[vertex] * best / network.arcs[arc].capacity;
                lengths[arc] *= 1.0 + RESPONSE * filled.min(4.0);
            }
        }
        let longest = lengths.iter().copied().fold(0.0, f64::max);
        lengths.iter_mut().for_each(|length| *length = (*length / longest).max(1e-100));
        if round == rounds || round % 20 == 0 {
            best = best.min(rate_by(network, &lengths));
            // The best lengths are often just 1 on the full links and 0 on the rest.
            for least in [0.3, 0.1, 0.01] {
                let rounded: Vec<f64> =
                    lengths.iter().map(|&length| f64::from(length >= least)).collect();
                best = best.min(rate_by(network, &rounded));
            }
        }
    }
    best
}

fn rate_by(network: &Network, lengths: &[f64]) -> f64 {
    let offered: f64 =
        network.arcs.iter().zip(lengths).map(|(arc, length)| arc.capacity * length).sum();
    let reached = (0..network.gpus).flat_map(|source| shortest_paths(network, source, lengths));
    let needed: f64 =
        reached.filter(|&(vertex, ..)| vertex < network.gpus).map(|(.., distance)| distance).sum();
    if needed > 0.0 { offered / needed } else { f64::INFINITY }
}

/// (vertex, the arc into it, its distance), nearest first and without the source.
fn shortest_paths(network: &Network, source: Vertex, lengths: &[f64]) -> Vec<(Vertex, usize, f64)> {
    let mut distances = vec![f64::INFINITY; network.touching.len()];
    distances[source] = 0.0;
    let mut tree = Vec::new();
    // The bits of non-negative floats sort as the floats do.
    let mut heap = BinaryHeap::from([Reverse((0, source, 0))]);
    while let Some(Reverse((bits, near, arrival))) = heap.pop() {
        let distance = f64::from_bits(bits);
        if distance > distances[near] {
            continue;
        }
        if near != source {
            tree.push((near, arrival, distance));
        }
        for &arc in network.touching[near].iter().filter(|&&arc| network.arcs[arc].from == near) {
            let (far, through) = (network.arcs[arc].to, distance + lengths[arc]);
            if through < distances[far] {
                distances[far] = through;
                heap.push(Reverse((through.to_bits(), far, arc)));
            }
        }
    }
    tree
}
