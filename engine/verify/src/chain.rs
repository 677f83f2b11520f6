//! The longest chain of steps, which sets a small call's time.

use std::collections::VecDeque;

use collsynth_model::{Burst, Legs, Program};

use crate::Verified;
use crate::deadlock::{Messages, find_order};
use crate::graph::Graph;

/// The most steps, over all ranks, of which each waits for the one before: as the next in its block,
/// for its `after`, or for a message. The steps of a burst do not wait for each other.
pub fn longest_chain(verified: &Verified<impl AsRef<Program>>) -> u32 {
    let program: &Program = (**verified).as_ref();
    if let Some(legs) = &program.legs {
        return of_legs(legs);
    }
    let graph = Graph::new(program).expect("it is verified");
    let order = find_order(&graph, program.fifo_depth(), Messages::OnePerBurst);
    // The longest chain that ends in each step, and in the sender of each queued message.
    let mut chains = vec![0; graph.steps()];
    let mut queued = vec![VecDeque::new(); graph.connections.len()];
    for id in order.expect("it is verified").into_iter().filter(|&id| !graph.step(id).joins) {
        let (node, at) = (graph.node_of(id), id as usize);
        let burst = Burst::at(&node.block.steps, graph.place(id).step).expect("it has a step");
        let before = (burst.first > 0).then(|| chains[at - 1]);
        let after = burst.after().map(|after| chains[graph.resolve(node.rank, after) as usize]);
        let senders = graph.incoming(node, burst.senders()).filter_map(|it| queued[it].pop_front());
        let chain = 1 + senders.chain(before).chain(after).max().unwrap_or(0);
        node.outgoing(burst.receivers()).for_each(|it| queued[it].push_back(chain));
        chains[at..at + burst.steps.len()].fill(chain);
    }
    chains.into_iter().max().unwrap_or(0)
}

fn of_legs(legs: &Legs) -> u32 {
    let (mut chains, mut of_streams) = (Vec::new(), [0; Legs::STREAMS]);
    for leg in &legs.list {
        let chain = &mut of_streams[usize::from(leg.stream)];
        let awaited = leg.after.iter().map(|&earlier| chains[earlier as usize]);
        *chain = awaited.fold(*chain, u32::max) + leg.steps.len() as u32;
        chains.push(*chain);
    }
    chains.into_iter().max().unwrap_or(0)
}
