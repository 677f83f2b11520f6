//! Hashes that name what a plan does on its wiring, whatever its size and its GPUs' numbers.
//!
//! Each rank starts with a colour for its routes, and then takes on the colours of those that it
//! talks to. Copies always get equal marks. Plans that only look alike from every rank do too.

use crate::{Legs, Plan, Rank, Schedule, Topology};

/// How many hops away a rank's colour still shows.
const REACH: usize = 4;

impl Plan {
    /// One for the program, and one for how it was made from its schedule, if renumbering may compile
    /// that again and so change the order of the program's steps.
    pub fn marks(&self) -> Vec<u64> {
        let (program, topology) = (&self.program, &self.request.topology);
        let collective = &program.collective;
        let root = collective.kind().has_root().then(|| collective.root());
        let colours: Vec<_> = (0..topology.gpus())
            .map(|rank| {
                let routes = topology.peers(rank).map(|peer| route(topology, rank, peer));
                mix(unordered(routes), u64::from(root == Some(rank)))
            })
            .collect();
        let form = [collective.name(), program.protocol.name()].concat();
        let form = ordered(form.bytes().map(u64::from));
        let form = ordered([form, program.chunks.into(), program.in_place.into()]);

        let mut marks = vec![mix(form, self.program_mark(colours.clone()))];
        if let Some(schedule) = self.schedule.as_ref().filter(|_| !self.layout.bursts) {
            let crate::Layout { phases, paired, lanes, copy_blocks, .. } = self.layout;
            let layout = ordered([phases, paired.into(), lanes, copy_blocks].map(u64::from));
            marks.push(ordered([form, layout, schedule_mark(schedule, topology, colours)]));
        }
        marks
    }

    fn program_mark(&self, mut colours: Vec<u64>) -> u64 {
        let (topology, is_plain) = (&self.request.topology, self.program.is_plain());
        // Where a chunk lies in its buffer depends on the numbering, so that is left out.
        let blocks = self.program.blocks().map(|(rank, block)| {
            let steps = block.steps.iter().map(|step| {
                let after = step.after.map_or(0, |after| u64::from(after.step) + 1);
                let buffers = [step.source.buffer as u64, step.destination.buffer as u64];
                let work = ordered([step.op as u64, step.count.into(), after, ordered(buffers)]);
                let in_burst = [work, step.from.0.into(), step.to.0.into(), step.joins.into()];
                if is_plain { work } else { ordered(in_burst) }
            });
            let link = of_peers(&block.send_to, |peer| route(topology, rank, peer));
            (rank, block, mix(link, ordered(steps)))
        });
        let blocks: Vec<_> = blocks.collect();
        self.program.legs.iter().for_each(|legs| add_legs(legs, &mut colours));
        for _ in 0..REACH {
            let old = colours.clone();
            let of = |peers| of_peers(peers, |peer| old[peer]);
            for &(rank, block, work) in &blocks {
                let peers = [of(&block.send_to), of(&block.receive_from)];
                add(&mut colours[rank], ordered([work, peers[0], peers[1]]));
            }
        }
        unordered(colours)
    }
}

/// Adds to each rank's colour what it does in each step of each leg.
fn add_legs(legs: &Legs, colours: &mut [u64]) {
    let steps = legs.list.iter().flat_map(|leg| leg.steps.iter().map(move |moves| (leg, moves)));
    for (number, (leg, moves)) in (0..).zip(steps) {
        let carrier = u64::from(leg.on_network) + u64::from(leg.collective.is_some());
        let step = ordered([number, carrier, leg.stream.into(), legs.lanes.into()]);
        for one in moves {
            let teams = [one.from, one.to].map(|team| legs.ranks(team));
            let [senders, receivers] = teams.map(|team| team.len() as u64);
            let buffers = [one.source.buffer as u64, one.destination.buffer as u64];
            let work = ordered([step, senders, receivers, one.count.into(), ordered(buffers)]);
            for (side, team) in (0..).zip(teams) {
                team.iter().for_each(|&rank| add(&mut colours[rank], mix(work, side)));
            }
        }
    }
}

fn schedule_mark(schedule: &Schedule, topology: &Topology, mut colours: Vec<u64>) -> u64 {
    let last_chunk = schedule.transfers.iter().map(|transfer| transfer.chunk).max().unwrap_or(0);
    let mut chunks = vec![0; last_chunk as usize + 1];
    for _ in 0..REACH {
        let (old, old_chunks) = (colours.clone(), chunks.clone());
        for transfer in &schedule.transfers {
            let (from, to, chunk) = (transfer.from, transfer.to, transfer.chunk as usize);
            let what = [transfer.step.into(), transfer.arrival as u64, route(topology, from, to)];
            let colour = ordered([ordered(what), old[from], old[to], old_chunks[chunk]]);
            add(&mut colours[from], mix(1, colour));
            add(&mut colours[to], mix(2, colour));
            add(&mut chunks[chunk], colour);
        }
    }
    unordered(colours)
}

fn of_peers(peers: &[Rank], number: impl Fn(Rank) -> u64) -> u64 {
    peers.iter().copied().map(number).reduce(mix).unwrap_or(0)
}

fn route(topology: &Topology, from: Rank, to: Rank) -> u64 {
    topology.route(from, to).map_or(0, |route| mix(route.bandwidth.to_bits(), route.kind as u64))
}

fn add(colour: &mut u64, other: u64) {
    *colour = colour.wrapping_add(other);
}

fn ordered(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().fold(0, mix)
}

fn unordered(numbers: impl IntoIterator<Item = u64>) -> u64 {
    numbers.into_iter().map(|number| mix(0, number)).fold(0, u64::wrapping_add)
}

/// Cache keys and bans depend on this, so it is no library's hash, which could change.
pub fn mix(a: u64, b: u64) -> u64 {
    let scramble = |x: u64| {
        let x = (x ^ (x >> 31)).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (x ^ (x >> 29)).wrapping_mul(0xd6e8_feb8_6659_fd93)
    };
    scramble(scramble(a).rotate_left(23) ^ b)
}
