//! What the GPUs run across a network: a list of *legs*.
//!
//! A leg is one launch of our kernel, which moves and sums inside each domain, one group of NCCL's
//! sends and receives, or one of NCCL's collectives on each rail. Every rank queues all legs in the order of the list, each on its stream. A
//! large call is cut into tiles, and each tile runs the whole list before the next begins.

use crate::{Buffer, Kind, Rank, Slot};

/// A place in [`Legs::teams`].
pub type Team = u32;

/// Each rank of `to` gets the sum of what the ranks of `from` hold. With one of those it is a copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: Team,
    pub source: Slot,
    pub to: Team,
    pub destination: Slot,
    /// Consecutive chunks: of scratch, or of one part.
    pub count: u32,
    /// The sum's last term, which each rank of `to` takes from its own memory.
    pub addend: Option<Slot>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Leg {
    /// Then NCCL carries it, and it has one step.
    pub on_network: bool,
    /// With this, its moves are those of this collective on [`Legs::rails`]. Without, they are
    /// messages from one rank to one other.
    pub collective: Option<Kind>,
    /// Stream 0 is the caller's, and has all kernels.
    pub stream: u8,
    /// Earlier legs of other streams, which must have ended on a rank before this one starts there.
    pub after: Vec<u32>,
    /// The moves of a step run at once, so none may write what another uses.
    pub steps: Vec<Vec<Move>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Legs {
    /// The kernel's thread blocks on a rank. Each takes an equal share of every chunk.
    pub lanes: u32,
    /// A lane goes through a launch's steps in passes, and receives at most this much in one step of
    /// a pass. With less it would mostly wait, and with more the links would wait for it at the end.
    pub pass_bytes: u32,
    /// Sets of ranks, each in rising order.
    pub teams: Vec<Vec<Rank>>,
    pub list: Vec<Leg>,
}

/// Ranks that make one call of NCCL's together, with one chunk as the count.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rail {
    /// In the order of their chunks.
    pub ranks: Vec<Rank>,
    pub input: Slot,
    pub output: Slot,
}

impl Leg {
    pub fn has_messages(&self) -> bool {
        self.on_network && self.collective.is_none()
    }

    /// Which of the library's NCCL communicators carries it, if it has messages.
    pub fn wire(&self) -> usize {
        usize::from(self.stream).saturating_sub(1)
    }

    pub fn moves(&self) -> impl Iterator<Item = &Move> + Clone {
        self.steps.iter().flatten()
    }
}

impl Legs {
    /// The caller's, and two for NCCL, so that one group's data flows while the next is set up.
    pub const STREAMS: usize = 3;

    /// Empty if there is no such team.
    pub fn ranks(&self, team: Team) -> &[Rank] {
        self.teams.get(team as usize).map_or(&[], Vec::as_slice)
    }

    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.list.iter().flat_map(Leg::moves)
    }

    /// Each sender of a move with each receiver other than itself.
    pub fn pairs(&self, one: &Move) -> impl Iterator<Item = (Rank, Rank)> + use<'_> {
        let receivers = self.ranks(one.to);
        let to_others =
            move |&from| receivers.iter().filter(move |&&to| to != from).map(move |&to| (from, to));
        self.ranks(one.from).iter().flat_map(to_others)
    }

    /// `None` unless the leg is a collective, and each of this many ranks is on one of its rails.
    pub fn rails(&self, leg: &Leg, ranks: usize) -> Option<Vec<Rail>> {
        let (kind, [moves]) = (leg.collective?, &leg.steps[..]) else { return None };
        let team = |one: &Move| if kind == Kind::Allgather { one.to } else { one.from };
        let of_rails = moves.chunk_by(|a, b| team(a) == team(b));
        let rails = of_rails.map(|moves| self.rail(kind, self.ranks(team(&moves[0])), moves));
        let rails = rails.collect::<Option<Vec<_>>>()?;
        let mut all = Vec::from_iter(rails.iter().flat_map(|rail| &rail.ranks).copied());
        all.sort_unstable();
        (leg.on_network && all.into_iter().eq(0..ranks)).then_some(rails)
    }

    /// Where NCCL needs a chunk of each rank, those are neighbours in scratch.
    fn rail(&self, kind: Kind, team: &[Rank], moves: &[Move]) -> Option<Rail> {
        let Move { source: input, destination: output, to, .. } = moves[0];
        let ranks = match (kind, input.buffer, output.buffer) {
            (Kind::Allreduce, Buffer::Scratch, Buffer::Scratch) if moves.len() == 1 => vec![to],
            (Kind::Allgather, Buffer::Input, Buffer::Scratch) => {
                moves.iter().map(|it| it.from).collect()
            }
            (Kind::ReduceScatter, Buffer::Scratch, Buffer::Output) => {
                moves.iter().map(|it| it.to).collect()
            }
            _ => return None,
        };
        let ranks = Vec::from_iter(ranks.into_iter().flat_map(|team| self.ranks(team)).copied());
        let is_in_turn = |(place, one): (u32, &Move)| {
            let is_at = |slot: Slot, first: Slot| {
                let steps = if first.buffer == Buffer::Scratch { place } else { 0 };
                slot.buffer == first.buffer && slot.index.checked_sub(first.index) == Some(steps)
            };
            let is_single = [one.from, one.to].iter().any(|&it| self.ranks(it).len() == 1);
            is_at(one.source, input)
                && is_at(one.destination, output)
                && (one.count, one.addend) == (1, None)
                && (is_single || kind == Kind::Allreduce)
        };
        let mut sorted = ranks.clone();
        sorted.sort_unstable();
        (team.len() > 1 && sorted == team && (0..).zip(moves).all(is_in_turn)).then_some(Rail {
            ranks,
            input,
            output,
        })
    }

    /// How many NCCL communicators its messages need.
    pub fn wires(&self) -> usize {
        self.list
            .iter()
            .filter(|leg| leg.has_messages())
            .map(|leg| leg.wire() + 1)
            .max()
            .unwrap_or(0)
    }
}
