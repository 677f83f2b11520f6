//! The one definition of what each collective computes.
//!
//! A rank's input and output are rows of equal *parts*: an allgather has one input part and one
//! output part per rank. Every part that matters has an *address*. An output part must end up as
//! the sum of the input parts at its address on its *contributors*; with one contributor that is
//! a copy.
//!
//! Groups *in lockstep* each run the same collective, and are planned as one. Each group has
//! consecutive ranks, and addresses of its own.

use std::ops::Range;
use std::sync::Arc;

use crate::{Custom, Kind, MAX_RANKS, Rank};

/// The ranks whose inputs an output part sums, in rising order.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Contributors<'a> {
    Span(Range<Rank>),
    Listed(&'a [Rank]),
}

impl Iterator for Contributors<'_> {
    type Item = Rank;

    fn next(&mut self) -> Option<Rank> {
        match self {
            Contributors::Span(ranks) => ranks.next(),
            Contributors::Listed(ranks) => ranks.split_off_first().copied(),
        }
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        match self {
            Contributors::Span(ranks) => ranks.size_hint(),
            Contributors::Listed(ranks) => ranks.iter().size_hint(),
        }
    }
}

impl ExactSizeIterator for Contributors<'_> {}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum CollectiveError {
    #[error(
        "unknown collective `{0}`: choose allgather, reduce-scatter, allreduce, alltoall, \
         broadcast, reduce, gather, scatter or scan"
    )]
    Unknown(String),
    #[error("a collective takes 1 to {MAX_RANKS} ranks, not {0}")]
    Ranks(usize),
    #[error("root {root} is out of range: the ranks are 0 to {}", ranks - 1)]
    Root { root: Rank, ranks: usize },
    #[error("groups in lockstep can run allgather, reduce-scatter, allreduce or alltoall, not {0}")]
    NotInLockstep(Kind),
    #[error("{ranks} ranks cannot be {groups} equal groups")]
    Groups { ranks: usize, groups: usize },
    #[error("the custom collective is not well formed: {0}")]
    Custom(String),
}

/// A collective over a fixed number of ranks.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Collective {
    kind: Kind,
    ranks: usize,
    /// Less than `ranks` only for groups in lockstep.
    group_size: usize,
    root: Rank,
    custom: Option<Arc<Custom>>,
}

impl Collective {
    /// `root` must be a rank. A collective that has no root forgets it.
    pub fn new(kind: Kind, ranks: usize, root: Rank) -> Result<Self, CollectiveError> {
        if kind == Kind::Custom {
            return Err(CollectiveError::Custom("it has no definition".into()));
        }
        check_ranks(ranks)?;
        if root >= ranks {
            return Err(CollectiveError::Root { root, ranks });
        }
        let root = if kind.has_root() { root } else { 0 };
        Ok(Self { kind, ranks, group_size: ranks, root, custom: None })
    }

    /// `ranks` counts those of all groups.
    pub fn in_lockstep(kind: Kind, ranks: usize, groups: usize) -> Result<Self, CollectiveError> {
        if !Kind::IN_LOCKSTEP.contains(&kind) {
            return Err(CollectiveError::NotInLockstep(kind));
        }
        let whole = Self::new(kind, ranks, 0)?;
        if !ranks.is_multiple_of(groups) {
            return Err(CollectiveError::Groups { ranks, groups });
        }
        Ok(Self { group_size: ranks / groups, ..whole })
    }

    pub fn custom(custom: Custom) -> Result<Self, CollectiveError> {
        let ranks = custom.inputs.len();
        check_ranks(ranks)?;
        custom.check().map_err(CollectiveError::Custom)?;
        Ok(Self {
            kind: Kind::Custom,
            ranks,
            group_size: ranks,
            root: 0,
            custom: Some(Arc::new(custom)),
        })
    }

    pub fn kind(&self) -> Kind {
        self.kind
    }

    pub fn name(&self) -> &str {
        match (self.definition(), self.kind) {
            (Some(custom), _) => &custom.name,
            (_, kind) if !self.is_in_lockstep() => kind.name(),
            (_, Kind::Allgather) => "allgather in lockstep",
            (_, Kind::ReduceScatter) => "reduce-scatter in lockstep",
            (_, Kind::Allreduce) => "allreduce in lockstep",
            _ => "alltoall in lockstep",
        }
    }

    pub fn ranks(&self) -> usize {
        self.ranks
    }

    pub fn is_in_lockstep(&self) -> bool {
        self.group_size < self.ranks
    }

    pub fn groups(&self) -> usize {
        self.ranks / self.group_size
    }

    pub fn group_size(&self) -> usize {
        self.group_size
    }

    /// The ranks of this rank's group.
    pub fn group_of(&self, rank: Rank) -> Range<Rank> {
        let first = rank - rank % self.group_size;
        first..first + self.group_size
    }

    /// 0 for a collective that has no root.
    pub fn root(&self) -> Rank {
        self.root
    }

    /// The tables of a custom collective.
    pub fn definition(&self) -> Option<&Custom> {
        self.custom.as_deref()
    }

    pub fn input_parts(&self) -> usize {
        match (self.definition(), self.kind) {
            (Some(custom), _) => custom.inputs[0].len(),
            (_, Kind::ReduceScatter | Kind::Alltoall | Kind::Scatter) => self.group_size,
            _ => 1,
        }
    }

    pub fn output_parts(&self) -> usize {
        match (self.definition(), self.kind) {
            (Some(custom), _) => custom.outputs[0].len(),
            (_, Kind::Allgather | Kind::Alltoall | Kind::Gather) => self.group_size,
            _ => 1,
        }
    }

    /// The parts of the longer buffer, whose bytes are the collective's size in nccl-tests.
    pub fn parts(&self) -> usize {
        self.input_parts().max(self.output_parts())
    }

    /// The `count` of nccl-tests' call of this size with floats, and at least 1. It keeps the part
    /// of each rank to whole 16 bytes.
    pub fn floats_in_a_part(&self, bytes: u64) -> u64 {
        let parts = self.parts() as u64;
        let part_bytes = if parts > 1 { bytes / parts / 16 * 16 } else { bytes };
        (part_bytes / 4).max(1)
    }

    /// Addresses run from 0 up to this number.
    pub fn addresses(&self) -> usize {
        match (self.definition(), self.kind) {
            (Some(custom), _) => {
                custom.inputs.iter().flatten().flatten().max().map_or(0, |a| a + 1)
            }
            (_, Kind::Alltoall) => self.ranks * self.group_size,
            _ => self.groups() * self.parts(),
        }
    }

    /// `None` where the collective does not read this input part.
    pub fn input_address(&self, rank: Rank, part: usize) -> Option<usize> {
        match self.kind {
            Kind::Allgather | Kind::Gather => Some(rank),
            Kind::ReduceScatter => Some(self.group_of(rank).start + part),
            Kind::Allreduce | Kind::Reduce | Kind::Scan => Some(rank / self.group_size),
            Kind::Alltoall => Some(rank * self.group_size + part),
            Kind::Broadcast | Kind::Scatter => (rank == self.root).then_some(part),
            Kind::Custom => self.definition()?.inputs[rank][part],
        }
    }

    /// `None` where the collective does not write this output part.
    pub fn output_address(&self, rank: Rank, part: usize) -> Option<usize> {
        let first = self.group_of(rank).start;
        match self.kind {
            Kind::Allgather => Some(first + part),
            Kind::Allreduce | Kind::Broadcast | Kind::Scan => Some(rank / self.group_size),
            Kind::ReduceScatter | Kind::Scatter => Some(rank),
            Kind::Alltoall => Some((first + part) * self.group_size + rank - first),
            Kind::Reduce | Kind::Gather => (rank == self.root).then_some(part),
            Kind::Custom => Some(self.definition()?.outputs[rank][part].as_ref()?.address),
        }
    }

    /// The input part of `rank` that has this address.
    pub fn input_part(&self, rank: Rank, address: usize) -> Option<usize> {
        if let Some(custom) = self.definition() {
            return custom.inputs[rank].iter().position(|&held| held == Some(address));
        }
        let part = address % self.input_parts();
        (self.input_address(rank, part) == Some(address)).then_some(part)
    }

    /// Each rank and output part that has this address.
    pub fn outputs_at(&self, address: usize) -> impl Iterator<Item = (Rank, usize)> {
        let (only, size) = (|one: usize| one..one + 1, self.group_size);
        let (ranks, parts) = match self.kind {
            Kind::Alltoall => {
                let (sender, receiver) = (address / size, address % size);
                (only(self.group_of(sender).start + receiver), only(sender % size))
            }
            Kind::Allgather => (self.group_of(address), only(address % size)),
            Kind::Allreduce => (self.group_of(address * size), only(0)),
            Kind::ReduceScatter | Kind::Scatter => (only(address), only(0)),
            Kind::Custom => (0..self.ranks, 0..self.output_parts()),
            _ => (0..self.ranks, only(address)),
        };
        let all = ranks.flat_map(move |rank| parts.clone().map(move |part| (rank, part)));
        all.filter(move |&(rank, part)| self.output_address(rank, part) == Some(address))
    }

    /// The ranks whose inputs this output part sums. Empty where it is not written.
    pub fn contributors(&self, rank: Rank, part: usize) -> Contributors<'_> {
        if let Some(custom) = self.definition() {
            let output = custom.outputs[rank][part].as_ref();
            return Contributors::Listed(output.map_or(&[], |output| &output.contributors));
        }
        let group = self.group_of(rank);
        Contributors::Span(match self.kind {
            _ if self.output_address(rank, part).is_none() => 0..0,
            Kind::Allgather | Kind::Gather | Kind::Alltoall => {
                group.start + part..group.start + part + 1
            }
            Kind::Broadcast | Kind::Scatter => self.root..self.root + 1,
            Kind::Scan => 0..rank + 1,
            _ => group,
        })
    }

    /// In place, input and output share one buffer of [`Self::parts`]. These are the parts at
    /// which a rank's input and its output start in it.
    pub fn in_place_starts(&self, rank: Rank) -> (usize, usize) {
        match self.kind {
            Kind::Allgather | Kind::Gather => (rank % self.group_size, 0),
            Kind::ReduceScatter | Kind::Scatter => (0, rank % self.group_size),
            _ => (0, 0),
        }
    }
}

fn check_ranks(ranks: usize) -> Result<(), CollectiveError> {
    if (1..=MAX_RANKS).contains(&ranks) { Ok(()) } else { Err(CollectiveError::Ranks(ranks)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The outputs of `rank` when input part p of rank r is the number 10^r * (p + 1).
    fn outputs(kind: Kind, root: Rank, rank: Rank) -> Vec<usize> {
        let collective = Collective::new(kind, 3, root).unwrap();
        let value = |part| {
            let address = collective.output_address(rank, part)?;
            let input = |from| {
                10usize.pow(from as u32) * (collective.input_part(from, address).unwrap() + 1)
            };
            Some(collective.contributors(rank, part).map(input).sum())
        };
        (0..collective.output_parts()).filter_map(value).collect()
    }

    #[test]
    fn each_collective_means_what_it_means_in_nccl() {
        assert_eq!(outputs(Kind::Allgather, 0, 1), [1, 10, 100]);
        assert_eq!(outputs(Kind::ReduceScatter, 0, 1), [222]);
        assert_eq!(outputs(Kind::Allreduce, 0, 1), [111]);
        assert_eq!(outputs(Kind::Alltoall, 0, 1), [2, 20, 200]);
        assert_eq!(outputs(Kind::Broadcast, 2, 1), [100]);
        assert_eq!(outputs(Kind::Reduce, 2, 2), [111]);
        assert_eq!(outputs(Kind::Reduce, 2, 1), []);
        assert_eq!(outputs(Kind::Gather, 2, 2), [1, 10, 100]);
        assert_eq!(outputs(Kind::Gather, 2, 0), []);
        assert_eq!(outputs(Kind::Scatter, 2, 1), [200]);
        assert_eq!(outputs(Kind::Scan, 0, 1), [11]);
    }

    #[test]
    fn each_group_in_lockstep_gets_what_it_would_alone() {
        for kind in Kind::IN_LOCKSTEP {
            let alone = Collective::new(kind, 3, 0).unwrap();
            let tied = Collective::in_lockstep(kind, 6, 2).unwrap();
            assert_eq!((tied.parts(), tied.addresses()), (alone.parts(), 2 * alone.addresses()));
            for (rank, part) in
                (0..6).flat_map(|rank| (0..tied.output_parts()).map(move |it| (rank, it)))
            {
                let terms = |of: &Collective, rank, first: Rank| {
                    let address = of.output_address(rank, part).unwrap();
                    assert!(of.outputs_at(address).any(|it| it == (rank, part)));
                    let term = |from: Rank| (from - first, of.input_part(from, address).unwrap());
                    Vec::from_iter(of.contributors(rank, part).map(term))
                };
                assert_eq!(terms(&tied, rank, rank / 3 * 3), terms(&alone, rank % 3, 0));
                assert_eq!(tied.in_place_starts(rank), alone.in_place_starts(rank % 3));
            }
        }
        assert!(Collective::in_lockstep(Kind::Broadcast, 6, 2).is_err());
        assert!([0, 4].iter().all(|&it| Collective::in_lockstep(Kind::Allgather, 6, it).is_err()));
    }
}
