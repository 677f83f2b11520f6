//! A program laid on a topology: its blocks in one list, joined by their connections and routes.

use std::ops::Range;

use collsynth_model::{Block, LinkKind, Peers, Program, Rank, Resource, Step, Topology, mix};
use rustc_hash::FxHashMap;

use crate::costs::Costs;

/// A block's number must fit in the low bits of an event.
pub(crate) const BLOCK_BITS: u32 = 22;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SimulateError {
    #[error("the program has {ranks} ranks but the topology has {gpus} GPUs")]
    Ranks { ranks: usize, gpus: usize },
    #[error("the program sends from GPU {from} to GPU {to}, and the topology has no such route")]
    NoRoute { from: Rank, to: Rank },
    #[error("the program deadlocks: block {block} of rank {rank} never gets past step {step}")]
    Deadlock { rank: Rank, block: usize, step: usize },
    #[error("the program cannot be simulated: {0}")]
    Malformed(&'static str),
}

pub(crate) struct Placement<'a> {
    /// Rank by rank.
    pub(crate) blocks: Vec<Placed<'a>>,
    /// Block by block, in the order of their lists of receivers.
    pub(crate) connections: Vec<Connection>,
    /// The connections that each block receives on, in the order of its list.
    incoming: Vec<u32>,
    /// The resources of all routes, each with the microseconds for which a byte holds it.
    pub(crate) uses: Vec<(Resource, f64)>,
    pub(crate) resources: usize,
}

pub(crate) struct Placed<'a> {
    pub(crate) rank: Rank,
    pub(crate) steps: &'a [Step],
    /// The place in the list of the first block of this rank.
    pub(crate) first_of_rank: u32,
    first_outgoing: u32,
    /// Where its part of `Placement::incoming` starts.
    first_incoming: u32,
}

impl Placed<'_> {
    /// The number of its connection to the peer at this place.
    pub(crate) fn outgoing(&self, place: usize) -> usize {
        self.first_outgoing as usize + place
    }
}

#[derive(Default)]
pub(crate) struct Connection {
    pub(crate) sender: u32,
    pub(crate) receiver: u32,
    uses: Range<u32>,
    pub(crate) flight_us: f64,
    pub(crate) return_us: f64,
    pub(crate) crosses_network: bool,
    /// The chunks that it carries in one tile.
    chunks: u64,
}

/// Sorts the ranks by hashes of what they, and those near them, send over which routes.
fn in_order_of_work(program: &Program, topology: &Topology) -> Vec<Rank> {
    let mut loads = vec![0; topology.resources()];
    let ends = program.blocks().flat_map(|(from, block)| {
        block.send_to.iter().enumerate().map(move |(place, &to)| (from, to, block, place))
    });
    let sends =
        ends.filter(|end| end.1 < topology.gpus()).filter_map(|(from, to, block, place)| {
            let route = topology.route(from, to)?;
            let chunks = Traffic::of(block.messages_to(place)).chunks;
            route.uses.iter().for_each(|&(resource, _)| loads[resource] += chunks);
            Some((from, to, mix(route.bandwidth.to_bits() ^ route.latency_us.to_bits(), chunks)))
        });
    let (sends, mut marks) = (Vec::from_iter(sends), vec![0u64; topology.gpus()]);
    for &(from, to, _) in &sends {
        let uses = topology.route(from, to).map_or(&[][..], |route| route.uses);
        let shared = uses.iter().map(|&(resource, _)| mix(0, loads[resource]));
        marks[from] = shared.fold(marks[from], u64::wrapping_add);
    }
    // Ranks that do alike still differ in where they stand among a peer's blocks.
    for (place, block) in program.ranks.iter().flat_map(|rank| (0..).zip(&rank.blocks)) {
        for &peer in block.receive_from.iter().filter(|&&peer| peer < topology.gpus()) {
            marks[peer] = marks[peer].wrapping_add(mix(1, place));
        }
    }
    for _ in 0..2 {
        let old = marks.clone();
        for &(from, to, work) in &sends {
            marks[from] = marks[from].wrapping_add(mix(work, old[to]));
            marks[to] = marks[to].wrapping_add(mix(old[from], work));
        }
    }
    let mut ranks = Vec::from_iter(0..marks.len());
    ranks.sort_by_key(|&rank| marks[rank]);
    ranks
}

/// The messages and chunks that pass one end of a connection in one tile.
#[derive(Clone, Copy, Default, PartialEq)]
struct Traffic {
    messages: u64,
    chunks: u64,
}

impl Traffic {
    fn of(messages: impl Iterator<Item = u64>) -> Self {
        messages.fold(Self::default(), |sum, chunks| Self {
            messages: sum.messages + 1,
            chunks: sum.chunks + chunks,
        })
    }
}

impl<'a> Placement<'a> {
    pub(crate) fn new(
        program: &'a Program,
        topology: &Topology,
        costs: &Costs,
    ) -> Result<Self, SimulateError> {
        let (ranks, gpus) = (program.ranks.len(), topology.gpus());
        if ranks != gpus {
            return Err(SimulateError::Ranks { ranks, gpus });
        }
        require(ranks == program.collective.ranks(), "its collective has other ranks")?;
        require(program.chunks > 0 && program.tile_bytes > 0, "it has no chunks or no tile size")?;
        let count = program.blocks().count();
        require(count < 1 << BLOCK_BITS, "it has too many thread blocks")?;

        let mut placement = Placement {
            blocks: Vec::with_capacity(count),
            connections: Vec::new(),
            incoming: Vec::new(),
            uses: Vec::new(),
            resources: topology.resources(),
        };
        let rates = topology.rates_under(program.pairs().filter(|&(_, to)| to < ranks));
        let mut senders = Vec::new();
        let mut receivers = FxHashMap::default();
        // The replay breaks ties by this order, so it must not hang on the ranks' numbers.
        for rank in in_order_of_work(program, topology) {
            let program = &program.ranks[rank];
            let first_of_rank = placement.blocks.len() as u32;
            for block in &program.blocks {
                check_steps(block, &program.blocks)?;
                let index = placement.blocks.len() as u32;
                placement.blocks.push(Placed {
                    rank,
                    steps: &block.steps,
                    first_of_rank,
                    first_outgoing: placement.connections.len() as u32,
                    first_incoming: placement.incoming.len() as u32,
                });
                for (place, &to) in block.send_to.iter().enumerate() {
                    let sent = Traffic::of(block.messages_to(place));
                    let mut connection = Connection::default();
                    if sent.messages > 0 {
                        let to = Some(to).filter(|&to| to < ranks).ok_or(UNMATCHED)?;
                        connection = placement.routed(rank, to, topology, &rates, costs)?;
                        senders.push((
                            (rank, to, block.channel),
                            placement.connections.len(),
                            sent,
                        ));
                    }
                    let chunks = sent.chunks;
                    placement.connections.push(Connection { sender: index, chunks, ..connection });
                }
                for (place, &from) in block.receive_from.iter().enumerate() {
                    let received = Traffic::of(block.messages_from(place));
                    if received.messages > 0 {
                        let end = (index, placement.incoming.len(), received);
                        let earlier = receivers.insert((from, rank, block.channel), end);
                        require(earlier.is_none(), "two blocks receive on one connection")?;
                    }
                    placement.incoming.push(0);
                }
            }
        }
        for (name, connection, sent) in senders {
            let found = receivers.remove(&name).filter(|&(_, _, received)| received == sent);
            let (receiver, end, _) = found.ok_or(UNMATCHED)?;
            placement.connections[connection].receiver = receiver;
            placement.incoming[end] = connection as u32;
        }
        if receivers.is_empty() { Ok(placement) } else { Err(UNMATCHED) }
    }

    fn routed(
        &mut self,
        from: Rank,
        to: Rank,
        topology: &Topology,
        rates: &[f64],
        costs: &Costs,
    ) -> Result<Connection, SimulateError> {
        let route = topology.route(from, to).ok_or(SimulateError::NoRoute { from, to })?;
        let start = self.uses.len() as u32;
        self.uses.extend(route.uses.iter().map(|&(resource, share)| {
            (resource, share / (rates[resource] * 1e3 * costs.payload(topology.kind(resource))))
        }));
        Ok(Connection {
            uses: start..self.uses.len() as u32,
            flight_us: costs.flight_us(route.kind, route.latency_us),
            return_us: costs.scaled_us(route.latency_us),
            crosses_network: route.kind == LinkKind::Network,
            ..Connection::default()
        })
    }

    /// The number of a block's connection from the peer at this place.
    pub(crate) fn incoming(&self, block: &Placed, place: usize) -> usize {
        self.incoming[block.first_incoming as usize + place] as usize
    }

    pub(crate) fn uses_of(&self, connection: &Connection) -> &[(Resource, f64)] {
        &self.uses[connection.uses.start as usize..connection.uses.end as usize]
    }

    /// How long each resource is busy if every chunk has this many bytes.
    pub(crate) fn busy_us(&self, chunk_bytes: f64) -> Vec<f64> {
        let mut busy_us = vec![0.0; self.resources];
        for connection in &self.connections {
            for &(resource, us_per_byte) in self.uses_of(connection) {
                busy_us[resource] += connection.chunks as f64 * chunk_bytes * us_per_byte;
            }
        }
        busy_us
    }
}

const UNMATCHED: SimulateError = SimulateError::Malformed("its sends and receives do not pair up");

pub(crate) fn require(holds: bool, fault: &'static str) -> Result<(), SimulateError> {
    if holds { Ok(()) } else { Err(SimulateError::Malformed(fault)) }
}

/// Checks that the peers and the steps which a block's steps name exist.
fn check_steps(block: &Block, siblings: &[Block]) -> Result<(), SimulateError> {
    for step in &block.steps {
        let are_listed = |peers: Peers, listed: &[Rank]| {
            peers.are_among(listed.len()) && (peers == Peers::NONE || step.count > 0)
        };
        if !are_listed(step.senders(), &block.receive_from)
            || !are_listed(step.receivers(), &block.send_to)
        {
            return Err(UNMATCHED);
        }
        if let Some(after) = step.after {
            let steps = siblings.get(after.block as usize).map_or(0, |other| other.steps.len());
            require((after.step as usize) < steps, "a step waits for one that does not exist")?;
        }
    }
    Ok(())
}
