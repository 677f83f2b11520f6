//! What a sketch allows on a topology, and why it may allow nothing.

use collsynth_model::{Crossings, Kind, Rank, Sketch, Topology};
use itertools::Itertools;

pub const MAX_GPUS: usize = 128;
const MAX_CHUNKS: u32 = 32;

/// Names the field of TACCL's file that is at fault.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Impossible {
    #[error("sketches are for allgather, alltoall, reduce-scatter and allreduce, not for {0}")]
    Collective(Kind),
    #[error("a sketch takes at most {MAX_GPUS} GPUs, not {0}")]
    Gpus(usize),
    #[error(
        "`nnodes` is {0}, and the topology does not have that many equal nodes, one after another"
    )]
    Nodes(usize),
    #[error("`input_chunkup` must be from 1 to {MAX_CHUNKS}, not {0}")]
    Chunks(u32),
    #[error("`{field}` names GPU {gpu}, but a node has GPUs 0 to {last}")]
    UnknownGpu { field: &'static str, gpu: usize, last: usize },
    #[error("`switches` has GPU {0} in two different switches")]
    Switches(usize),
    #[error("`symmetry_offsets`: the group of [{0}, {1}] does not divide the number of ranks")]
    Group(usize, usize),
    #[error("`symmetry_offsets` together turn rank {0} onto itself while they move others")]
    Tangled(Rank),
    #[error(
        "`symmetry_offsets` turn a send from rank {0} to rank {1} into one from {2} to {3}, which \
         the links, `internode_conn` or `gpus_to_sender_rev_map` do not allow"
    )]
    Asymmetric(Rank, Rank, Rank, Rank),
    #[error("{cause} leaves no way between ranks {owner} and {other}")]
    CutOff { cause: &'static str, owner: Rank, other: Rank },
}

#[derive(Clone)]
pub struct Rules<'a> {
    pub topology: &'a Topology,
    pub sketch: &'a Sketch,
    pub node_gpus: usize,
    /// Every renumbering that the symmetries add up to. No two agree on any rank.
    pub turns: Vec<Vec<Rank>>,
}

impl<'a> Rules<'a> {
    pub fn new(topology: &'a Topology, sketch: &'a Sketch) -> Result<Self, Impossible> {
        let gpus = topology.gpus();
        if gpus > MAX_GPUS {
            return Err(Impossible::Gpus(gpus));
        }
        let node_gpus = gpus / topology.nodes();
        if sketch.nodes != topology.nodes()
            || (0..gpus).any(|gpu| topology.node_of(gpu) != gpu / node_gpus)
        {
            return Err(Impossible::Nodes(sketch.nodes));
        }
        if !(1..=MAX_CHUNKS).contains(&sketch.chunks) {
            return Err(Impossible::Chunks(sketch.chunks));
        }
        let most = |pairs: &[(usize, usize)]| pairs.iter().map(|&(a, b)| a.max(b)).max();
        let listed =
            if let Crossings::Listed(pairs) = &sketch.crossings { most(pairs) } else { None };
        for (field, most) in [
            ("switches", sketch.switches.iter().flatten().copied().max()),
            ("internode_conn", listed),
            ("gpus_to_sender_rev_map", most(&sketch.relays)),
        ] {
            if let Some(gpu) = most.filter(|&gpu| gpu >= node_gpus) {
                return Err(Impossible::UnknownGpu { field, gpu, last: node_gpus - 1 });
            }
        }
        if let Some(&gpu) = sketch.clone().normalized().switches.concat().iter().duplicates().next()
        {
            return Err(Impossible::Switches(gpu));
        }
        Ok(Self { topology, sketch, node_gpus, turns: turns(gpus, &sketch.symmetries)? })
    }

    pub fn crosses(&self, a: Rank, b: Rank) -> bool {
        a / self.node_gpus != b / self.node_gpus
    }

    pub fn share_a_switch(&self, a: Rank, b: Rank) -> bool {
        let holds = |switch: &[usize], gpu: Rank| switch.contains(&(gpu % self.node_gpus));
        !self.crosses(a, b)
            && self.sketch.switches.iter().any(|switch| holds(switch, a) && holds(switch, b))
    }

    /// Whether `sender` may send a chunk of `owner` to `receiver`.
    pub fn allows(&self, owner: Rank, sender: Rank, receiver: Rank) -> bool {
        let [owner_number, from, to] = [owner, sender, receiver].map(|gpu| gpu % self.node_gpus);
        let Sketch { crossings, relays, .. } = self.sketch;
        let may_cross = || {
            crossings.allow(from, to)
                && (relays.is_empty() || relays.contains(&(owner_number, from)))
        };
        self.topology.route(sender, receiver).is_some()
            && (!self.crosses(sender, receiver) || may_cross())
    }
}

fn turns(gpus: usize, symmetries: &[(usize, usize)]) -> Result<Vec<Vec<Rank>>, Impossible> {
    if let Some(&(offset, group)) =
        symmetries.iter().find(|(_, group)| !gpus.is_multiple_of(*group))
    {
        return Err(Impossible::Group(offset, group));
    }
    let mut turns = vec![(0..gpus).collect_vec()];
    let mut next = 0;
    while next < turns.len() {
        for &(offset, group) in symmetries {
            let turned = turns[next].iter().map(|&rank| turned(rank, offset, group)).collect_vec();
            if turns.contains(&turned) {
                continue;
            }
            if let Some(rank) =
                (0..gpus).find(|&rank| turns.iter().any(|known| known[rank] == turned[rank]))
            {
                return Err(Impossible::Tangled(rank));
            }
            turns.push(turned);
        }
        next += 1;
    }
    Ok(turns)
}

/// The rank that lies `offset` further round its own group of ranks.
pub fn turned(rank: Rank, offset: usize, group: usize) -> Rank {
    (rank % group + offset % group) % group + rank / group * group
}
