//! One rank's share of a verified program of legs: its messages, and pages for each launch.

use std::collections::{BTreeSet, HashMap, HashSet};

use collsynth_model::{
    Block, Buffer, Kind, Leg, Legs, Move, Op, PACK_BYTES, Peers, Program, Protocol, Rail, Rank,
    RankProgram, Slot, Step,
};
use collsynth_verify::{Verified, verify};

use crate::Error;
use crate::area::unit;
use crate::lower::Lowered;

/// A leg on one rank. Its launch is lowered at first, and then loaded.
pub struct OwnLeg<Launch> {
    pub stream: usize,
    pub after: Vec<u32>,
    /// Whether a later leg has it in `after`.
    pub is_awaited: bool,
    /// `None` for a group of NCCL's, and where the rank's domain has nothing to do.
    pub launch: Option<Launch>,
    /// Which of the library's communicators carries the messages.
    pub wire: usize,
    pub messages: Vec<OwnMessage>,
    /// In the place of messages, a collective of NCCL's.
    pub rail: Option<(Kind, Rail)>,
}

#[derive(Clone)]
pub struct OwnMessage {
    pub sends: bool,
    pub peer: Rank,
    /// How many of the leg's messages go the same way before it. Both ends count alike.
    pub turn: u32,
    pub(super) first: Slot,
    pub(super) count: u32,
    /// Where in a part it starts, if either end is the caller's. It then ends with the part.
    pub(super) piece: Option<u32>,
}

/// `domain` has the ranks that share memory with `rank`, and `rank` itself.
pub fn lower(
    verified: &Verified<Program>,
    legs: &Legs,
    rank: Rank,
    domain: &[Rank],
) -> Result<Vec<OwnLeg<Lowered>>, Error> {
    let awaited = HashSet::<_>::from_iter(legs.list.iter().flat_map(|leg| &leg.after));
    let own = |(number, leg): (u32, &Leg)| {
        let (launch, messages) = match leg.on_network {
            true if leg.collective.is_some() => (None, Vec::new()),
            true => (None, messages(verified, legs, leg, rank)),
            false => (launch(verified, legs, leg, rank, domain)?, Vec::new()),
        };
        let (stream, after) = (leg.stream.into(), leg.after.clone());
        let is_awaited = awaited.contains(&number);
        let mut rails = legs.rails(leg, verified.ranks.len()).into_iter().flatten();
        let rail = leg.collective.zip(rails.find(|rail| rail.ranks.contains(&rank)));
        Ok(OwnLeg { stream, after, is_awaited, launch, wire: leg.wire(), messages, rail })
    };
    (0..).zip(&legs.list).map(own).collect()
}

fn messages(program: &Program, legs: &Legs, leg: &Leg, rank: Rank) -> Vec<OwnMessage> {
    let mut turns = HashMap::new();
    let numbered = |own: OwnMessage| {
        let turn = *turns.entry((own.sends, own.peer)).and_modify(|it| *it += 1).or_default();
        OwnMessage { turn, ..own }
    };
    leg.moves().filter_map(|one| message(program, legs, one, rank)).map(numbered).collect()
}

fn message(program: &Program, legs: &Legs, one: &Move, rank: Rank) -> Option<OwnMessage> {
    let (from, to) = (legs.ranks(one.from)[0], legs.ranks(one.to)[0]);
    let (sends, peer, first) =
        if from == rank { (true, to, one.source) } else { (false, from, one.destination) };
    let in_a_part =
        [one.source, one.destination].into_iter().find(|it| it.buffer != Buffer::Scratch);
    let piece = in_a_part.map(|slot| slot.index % program.chunks);
    (sends || to == rank).then_some(OwnMessage {
        sends,
        peer,
        turn: 0,
        first,
        count: one.count,
        piece,
    })
}

/// All ranks of a domain build the same program here, and so agree on their FIFOs.
fn launch(
    program: &Program,
    legs: &Legs,
    leg: &Leg,
    rank: Rank,
    domain: &[Rank],
) -> Result<Option<Lowered>, Error> {
    let is_here = |rank: &Rank| domain.binary_search(rank).is_ok();
    let touches = |one: &&Move| legs.ranks(one.from).iter().chain(legs.ranks(one.to)).any(is_here);
    let steps = leg.steps.iter().map(|step| step.iter().filter(touches).collect());
    let steps: Vec<Vec<&Move>> = steps.collect();
    if steps.iter().all(Vec::is_empty) {
        return Ok(None);
    }
    let in_lanes = in_blocks(program, legs, &steps, domain, legs.lanes)?;
    Ok(Some(Lowered::of_ranks(&in_lanes, rank..rank + 1, program.protocol == Protocol::Ll)))
}

/// For ranks that all share memory: one launch that makes the moves of all legs, also those of NCCL's.
pub fn legs_in_one_launch(program: &Program, legs: &Legs) -> Result<Verified<Program>, Error> {
    let steps = Vec::from_iter(legs.list.iter().flat_map(|leg| &leg.steps).map(Vec::from_iter));
    let whole = in_blocks(program, legs, &steps, &Vec::from_iter(0..program.ranks.len()), 1);
    let mut whole =
        whole.map_err(|_| Error::NotOneLaunch(format!("a rank has over {} peers", Peers::MOST)))?;
    for (rank, old) in whole.ranks.iter_mut().zip(&program.ranks) {
        rank.scratch_chunks = old.scratch_chunks;
    }
    verify(whole).map_err(|fault| Error::NotOneLaunch(fault.to_string()))
}

fn in_blocks(
    program: &Program,
    legs: &Legs,
    steps: &[Vec<&Move>],
    domain: &[Rank],
    lanes: u32,
) -> Result<Program, Error> {
    let is_here = |rank: &Rank| domain.binary_search(rank).is_ok();
    let mut ranks = vec![RankProgram::default(); program.ranks.len()];
    let mut most_received = 1;
    for &member in domain {
        let block = block(legs, steps, member);
        let peers = || block.send_to.iter().chain(&block.receive_from);
        if !peers().all(is_here) || block.send_to.len().max(block.receive_from.len()) > Peers::MOST
        {
            return Err(Error::DoesNotFit("peers with shared memory"));
        }
        let received = |steps: &[Step]| steps.iter().map(|it| it.senders().count()).sum::<u32>();
        most_received = block.bursts().map(|it| received(it.steps)).fold(most_received, u32::max);
        let used = (0..lanes).filter(|_| !block.steps.is_empty());
        ranks[member].blocks = used.map(|lane| in_lane(&block, lane, lanes)).collect();
    }
    let tile_bytes = u64::from(legs.pass_bytes / most_received).max(PACK_BYTES);
    Ok(Program {
        collective: program.collective.clone(),
        chunks: program.chunks * lanes,
        in_place: program.in_place,
        protocol: program.protocol,
        tile_bytes: tile_bytes.next_multiple_of(unit(tile_bytes)) as u32,
        ranks,
        legs: None,
    })
}

/// Each step is two bursts. The first sends and copies, and the second receives. A burst waits only
/// for those of earlier steps and for the first of its own, so the launch cannot deadlock.
fn block(legs: &Legs, steps: &[Vec<&Move>], rank: Rank) -> Block {
    let pairs = || steps.iter().flatten().flat_map(|one| legs.pairs(one));
    let listed = |peers: &mut dyn Iterator<Item = Rank>| Vec::from_iter(BTreeSet::from_iter(peers));
    let send_to = listed(&mut pairs().filter(|pair| pair.0 == rank).map(|pair| pair.1));
    let receive_from = listed(&mut pairs().filter(|pair| pair.1 == rank).map(|pair| pair.0));
    let among = |listed: &[Rank], team: &[Rank]| {
        let places = team.iter().filter_map(|peer| listed.binary_search(peer).ok());
        places.filter(|&place| place < Peers::MOST).fold(Peers::NONE, Peers::with)
    };
    let mut all = Vec::new();
    for moves in steps {
        let mut bursts = [Vec::new(), Vec::new()];
        for &&Move { from, source, to, destination, count, addend } in moves {
            let (from, to) = (legs.ranks(from), legs.ranks(to));
            let (gives, gets) = (from.contains(&rank), to.contains(&rank));
            if gives && to != [rank] {
                let send = Step::new(Op::Send, source, Slot::UNUSED, count);
                bursts[0].push(Step { to: among(&send_to, to), ..send });
            }
            if gets && from == [rank] {
                let op = if addend.is_some() { Op::Reduce } else { Op::Copy };
                bursts[0].push(Step::new(op, source, destination, count));
            } else if gets {
                let own = if gives { Some(source) } else { addend };
                let op = if own.is_some() { Op::ReceiveReduceCopy } else { Op::Receive };
                let before = from.iter().filter(|&&other| !gives || other < rank).count();
                bursts[1].push(Step {
                    from: among(&receive_from, from),
                    source_place: before as u8,
                    ..Step::new(op, own.unwrap_or(Slot::UNUSED), destination, count)
                });
            }
        }
        for burst in bursts {
            // A lane's shares of two chunks are no neighbours, so each chunk is a step.
            let chunks = burst.into_iter().flat_map(|step| {
                let (source, destination) = (step.source, step.destination);
                (0..step.count).map(move |at| Step {
                    source: source.plus(at),
                    destination: destination.plus(at),
                    count: 1,
                    ..step
                })
            });
            all.extend(chunks.enumerate().map(|(at, step)| Step { joins: at > 0, ..step }));
        }
    }
    Block { send_to, receive_from, channel: 0, steps: all }
}

/// The kernel knows each lane's share of a chunk as a chunk of its own.
fn in_lane(block: &Block, lane: u32, lanes: u32) -> Block {
    let share = |slot: Slot| Slot { index: slot.index * lanes + lane, ..slot };
    let step = |&step: &Step| Step {
        source: share(step.source),
        destination: share(step.destination),
        ..step
    };
    let (send_to, receive_from) = (block.send_to.clone(), block.receive_from.clone());
    Block { send_to, receive_from, channel: lane, steps: block.steps.iter().map(step).collect() }
}
