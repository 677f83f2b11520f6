//! What can be wrong with a program, and where.

use std::fmt;

use collsynth_model::{Rank, Slot, StepRef};

/// The most waits of a deadlock that its message spells out.
const WAITS_SHOWN: usize = 6;

/// One step of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    pub rank: Rank,
    pub block: usize,
    pub step: usize,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} block {} step {}", self.rank, self.block, self.step)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    Send,
    Receive,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Direction::Send => "sends to",
            Direction::Receive => "receives from",
        })
    }
}

/// What keeps a step from running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Step(StepRef),
    Message { from: Rank },
    Room { to: Rank },
}

impl fmt::Display for Wait {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Wait::Step(StepRef { block, step }) => write!(f, "block {block} step {step}"),
            Wait::Message { from } => write!(f, "a message from rank {from}"),
            Wait::Room { to } => write!(f, "room in its connection to rank {to}"),
        }
    }
}

/// How an output chunk differs from what the collective defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mistake {
    #[error("is never written")]
    Unwritten,
    #[error("holds data that belongs elsewhere: {slot} of rank {rank}")]
    Misplaced { rank: Rank, slot: Slot },
    #[error("holds a sum of chunks that do not belong together")]
    Mixed,
    #[error("lacks the input of rank {0}")]
    Missing(Rank),
    #[error("counts the input of rank {0} twice")]
    Twice(Rank),
    #[error("includes the input of rank {0}, which is no part of it")]
    Extra(Rank),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The one fault that does not say that the program is wrong.
    #[error("the program is too large to verify: it has more than {limit} {what}")]
    TooLarge { what: &'static str, limit: u64 },
    #[error("the program has {programs} ranks but its collective has {ranks}")]
    Ranks { programs: usize, ranks: usize },
    #[error("the program cuts its buffers into no chunks")]
    NoChunks,
    #[error("a tile of {0} bytes is not a multiple of 16 from 16 B to 1 GiB")]
    TileBytes(u32),
    #[error("rank {rank} block {block} {direction} rank {peer}, which is not another rank")]
    BadPeer { rank: Rank, block: usize, direction: Direction, peer: Rank },
    #[error("{place} {direction} a peer, but its block names none")]
    NoPeer { place: Place, direction: Direction },
    #[error("{place} {direction} nobody, or a peer that its block does not list")]
    UnlistedPeer { place: Place, direction: Direction },
    #[error("{place} adds its source after more messages than it receives")]
    SourcePlace { place: Place },
    #[error("{place} joins a burst, so it must follow a step and must wait for none")]
    Joins { place: Place },
    #[error("{place} waits for block {} step {}, which does not end its burst", after.block, after.step)]
    InsideBurst { place: Place, after: StepRef },
    #[error("{place} has a count of {count}: a wait moves no chunk, any other step at least one")]
    Count { place: Place, count: u32 },
    #[error("{place} waits for block {} step {}, which does not exist", after.block, after.step)]
    NoSuchStep { place: Place, after: StepRef },
    #[error("out of bounds: {place} uses {slot}, but that buffer has {}", chunks(*length))]
    OutOfBounds { place: Place, slot: Slot, length: u64 },
    #[error("{place} uses {slot}, but that buffer exists only on the root")]
    UnusedBuffer { place: Place, slot: Slot },
    #[error("race: {place} reads from {from} and writes to {to}, and the two ranges overlap")]
    Overlap { place: Place, from: Slot, to: Slot },
    #[error(
        "rank {rank} block {} {direction} rank {peer} on channel {channel}, and so does block {}",
        blocks[0], blocks[1]
    )]
    SharedEnd { rank: Rank, blocks: [usize; 2], direction: Direction, peer: Rank, channel: u32 },
    #[error(
        "rank {rank} block {block} {direction} rank {peer} on channel {channel}, \
         but no block there has the other end"
    )]
    LooseEnd { rank: Rank, block: usize, direction: Direction, peer: Rank, channel: u32 },
    #[error("{sender} sends {}, but {receiver} receives {received}", chunks(*sent))]
    CountsDiffer { sender: Place, sent: u64, receiver: Place, received: u64 },
    #[error("{place} sends a message that rank {to} never receives")]
    NeverReceived { place: Place, to: Rank },
    #[error("deadlock: {place} waits for a message that rank {from} never sends")]
    NeverSent { place: Place, from: Rank },
    /// Each step waits for the block of the next, and the last for the block of the first.
    #[error("deadlock: {}", describe_cycle(cycle))]
    Deadlock { cycle: Vec<(Place, Wait)> },
    #[error(
        "race: {writer} writes {slot} while {other} may {} {}",
        if *other_writes { "write" } else { "read" },
        if slot == other_slot { "it".into() } else { format!("{other_slot}, the same memory in place") }
    )]
    Race { writer: Place, slot: Slot, other: Place, other_slot: Slot, other_writes: bool },
    /// `also` is a wrong output that this read does not explain.
    #[error(
        "{place} reads {slot} before anything is written there{}",
        also.as_ref().map_or(String::new(), |fault| format!("; also, {fault}"))
    )]
    Unwritten { place: Place, slot: Slot, also: Option<Box<Fault>> },
    #[error(
        "wrong result: {slot} of rank {rank} {mistake}{}",
        writer.map_or(String::new(), |place| format!(" (last written by {place})"))
    )]
    WrongOutput { rank: Rank, slot: Slot, mistake: Mistake, writer: Option<Place> },
    #[error("the program has legs, and {0}")]
    Legs(&'static str),
    #[error("leg {leg} {why}")]
    BadLeg { leg: usize, why: &'static str },
    #[error(
        "race: legs {} and {} may use {slot} of rank {rank} at once, and one writes it",
        legs[0], legs[1]
    )]
    LegRace { rank: Rank, slot: Slot, legs: [usize; 2] },
    #[error("leg {leg} reads {slot} of rank {rank} before anything is written there")]
    LegReadsUnwritten { leg: usize, rank: Rank, slot: Slot },
}

fn chunks(count: u64) -> String {
    format!("{count} chunk{}", if count == 1 { "" } else { "s" })
}

fn describe_cycle(cycle: &[(Place, Wait)]) -> String {
    let shown = cycle.iter().take(WAITS_SHOWN);
    let mut waits: Vec<_> = shown.map(|(at, wait)| format!("{at} waits for {wait}")).collect();
    if cycle.len() > WAITS_SHOWN {
        waits.push(format!("and so on, round a cycle of {} blocks", cycle.len()));
    }
    waits.join("; ")
}
