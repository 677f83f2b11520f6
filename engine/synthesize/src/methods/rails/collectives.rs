//! For equal nodes. The GPUs that have the same place in their nodes are a rail, and each rail makes
//! one call of NCCL's. Our kernel sums inside the nodes before that, and passes on after it.
//!
//! Nothing overlaps, so this is for small calls. There NCCL's one kernel crosses the network several
//! times in less time than several groups of messages take.

use collsynth_model::{
    Buffer, Kind, Leg, Legs, Move, Program, Protocol, Rank, RankProgram, Request, Slot, Team,
};
use itertools::{Itertools, iproduct};

use super::nodes::Nodes;
use crate::{Method, Search};

const LANES: [u32; 6] = [1, 2, 4, 8, 16, 32];
/// A lane with less than the first would mostly start, and one with more than the second is too few.
const LANE_BYTES: (u64, u64) = (512, 64 << 10);
const PASS_BYTES: u32 = 256 << 10;
/// Beyond this for a GPU's rail, overlapping gains more than fewer groups save.
const MOST_RAIL_BYTES: u64 = 4 << 20;

pub struct RailCollectives;

impl Method for RailCollectives {
    fn name(&self) -> &'static str {
        "rail-collectives"
    }

    fn takes(&self, request: &Request) -> bool {
        let is_grid = |nodes: Nodes| {
            nodes.members.iter().map(Vec::len).all_equal_value().is_ok_and(|gpus| gpus > 1)
                && nodes.rates.iter().all(|&rate| rate > 0.0)
        };
        matches!(request.collective.kind(), Kind::Allgather | Kind::ReduceScatter | Kind::Allreduce)
            && Nodes::of(&request.topology).is_some_and(is_grid)
    }

    fn is_worthwhile(&self, request: &Request) -> bool {
        let rails = request.topology.gpus() / request.topology.domains();
        request.size / rails as u64 <= MOST_RAIL_BYTES
    }

    fn offer(&self, search: &mut Search) {
        let request = search.pricing.request;
        let Some(nodes) = Nodes::of(&request.topology).filter(|_| search.pricing.has_legs()) else {
            return;
        };
        let program = Grid::new(&nodes).program(request);
        let chunk_bytes = request.size / program.buffer_chunks();
        let most = search.pricing.target.limits().blocks as u32;
        let [least, most] = [
            request.size / LANE_BYTES.1 / nodes.members[0].len() as u64,
            chunk_bytes / LANE_BYTES.0,
        ]
        .map(|lanes| lanes.clamp(1, most.into()) as u32);
        let lanes = LANES.into_iter().map(|lanes| lanes.clamp(least.min(most), most)).dedup();
        let programs = iproduct!(lanes, Protocol::SAFE).map(|(lanes, protocol)| {
            let mut program = Program { protocol, ..program.clone() };
            program.legs.iter_mut().for_each(|legs| legs.lanes = lanes);
            program
        });
        search.add_programs(self, programs);
    }
}

/// The teams are the single GPUs, then the nodes, and then the rails.
struct Grid<'a> {
    members: &'a [Vec<Rank>],
    nodes: usize,
    rails: usize,
}

impl<'a> Grid<'a> {
    fn new(nodes: &'a Nodes) -> Self {
        Self { members: &nodes.members, nodes: nodes.count(), rails: nodes.members[0].len() }
    }

    fn gpu(&self, node: usize, rail: usize) -> Team {
        self.members[node][rail] as Team
    }

    fn node(&self, node: usize) -> Team {
        (self.nodes * self.rails + node) as Team
    }

    fn rail(&self, rail: usize) -> Team {
        self.node(self.nodes) + rail as Team
    }

    fn teams(&self) -> Vec<Vec<Rank>> {
        let gpus = (0..self.nodes * self.rails).map(|gpu| vec![gpu]);
        let rails = (0..self.rails)
            .map(|rail| self.members.iter().map(|gpus| gpus[rail]).sorted().collect());
        gpus.chain(self.members.iter().cloned()).chain(rails).collect()
    }

    fn program(&self, request: &Request) -> Program {
        let (list, chunks, scratch_chunks) = match request.collective.kind() {
            Kind::Allgather => (self.allgather().into(), 1, self.nodes as u32),
            Kind::ReduceScatter => {
                (self.allgather().into_iter().rev().map(backwards).collect(), 1, self.nodes as u32)
            }
            _ => (self.allreduce().into(), self.rails as u32, 2),
        };
        Program {
            collective: request.collective.clone(),
            chunks,
            in_place: request.in_place,
            protocol: Protocol::Simple,
            tile_bytes: u32::MAX,
            ranks: vec![
                RankProgram { scratch_chunks, ..RankProgram::default() };
                self.nodes * self.rails
            ],
            legs: Some(Legs { lanes: 1, pass_bytes: PASS_BYTES, teams: self.teams(), list }),
        }
    }

    fn allgather(&self) -> [Leg; 2] {
        let gathered = iproduct!(0..self.rails, 0..self.nodes).map(|(rail, node)| {
            one((self.gpu(node, rail), Buffer::Input, 0), (self.rail(rail), Buffer::Scratch, node))
        });
        let passed_on =
            iproduct!(0..self.nodes, 0..self.rails, 0..self.nodes).map(|(node, rail, origin)| {
                let part = self.members[origin][rail];
                one(
                    (self.gpu(node, rail), Buffer::Scratch, origin),
                    (self.node(node), Buffer::Output, part),
                )
            });
        [leg(Some(Kind::Allgather), gathered), leg(None, passed_on)]
    }

    fn allreduce(&self) -> [Leg; 3] {
        let gpus = || iproduct!(0..self.nodes, 0..self.rails);
        let summed = gpus().map(|(node, rail)| {
            one((self.node(node), Buffer::Input, rail), (self.gpu(node, rail), Buffer::Scratch, 0))
        });
        let crossed = (0..self.rails).map(|rail| {
            one((self.rail(rail), Buffer::Scratch, 0), (self.rail(rail), Buffer::Scratch, 1))
        });
        let passed_on = gpus().map(|(node, rail)| {
            one((self.gpu(node, rail), Buffer::Scratch, 1), (self.node(node), Buffer::Output, rail))
        });
        [leg(None, summed), leg(Some(Kind::Allreduce), crossed), leg(None, passed_on)]
    }
}

fn one(from: (Team, Buffer, usize), to: (Team, Buffer, usize)) -> Move {
    let [source, destination] =
        [from, to].map(|(_, buffer, index)| Slot { buffer, index: index as u32 });
    Move { from: from.0, source, to: to.0, destination, count: 1, addend: None }
}

fn leg(collective: Option<Kind>, moves: impl Iterator<Item = Move>) -> Leg {
    Leg {
        on_network: collective.is_some(),
        collective,
        steps: vec![moves.collect()],
        ..Leg::default()
    }
}

/// A reduce-scatter is an allgather run backwards.
fn backwards(forwards: Leg) -> Leg {
    let other_end = |slot: Slot| match slot.buffer {
        Buffer::Input => Slot { buffer: Buffer::Output, ..slot },
        Buffer::Output => Slot { buffer: Buffer::Input, ..slot },
        Buffer::Scratch => slot,
    };
    let moves = forwards.moves().map(|it| {
        let (source, destination) = (other_end(it.destination), other_end(it.source));
        Move { from: it.to, source, to: it.from, destination, ..*it }
    });
    leg(forwards.collective.map(|_| Kind::ReduceScatter), moves)
}
