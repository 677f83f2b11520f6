//! A set of ranks in one word.

use std::fmt;
use std::ops::{BitOr, Sub};

use collsynth_model::Rank;
use itertools::Itertools;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Ranks(pub u64);

impl Ranks {
    pub const NONE: Ranks = Ranks(0);

    pub fn only(rank: Rank) -> Self {
        Self(1 << rank)
    }

    pub fn below(count: usize) -> Self {
        (0..count).collect()
    }

    pub fn has(self, rank: Rank) -> bool {
        self.0 >> rank & 1 == 1
    }

    pub fn insert(&mut self, rank: Rank) {
        self.0 |= 1 << rank;
    }

    pub fn remove(&mut self, rank: Rank) {
        self.0 &= !(1 << rank);
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    pub fn meets(self, other: Ranks) -> bool {
        self.0 & other.0 != 0
    }

    /// The one rank of a set that has exactly one.
    pub fn single(self) -> Option<Rank> {
        self.0.is_power_of_two().then(|| self.0.trailing_zeros() as Rank)
    }

    pub fn iter(self) -> impl Iterator<Item = Rank> + Clone {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let rank = (rest != 0).then(|| rest.trailing_zeros() as Rank)?;
            rest &= rest - 1;
            Some(rank)
        })
    }
}

impl FromIterator<Rank> for Ranks {
    fn from_iter<I: IntoIterator<Item = Rank>>(ranks: I) -> Self {
        ranks.into_iter().fold(Self::NONE, |set, rank| set | Self::only(rank))
    }
}

impl BitOr for Ranks {
    type Output = Ranks;

    fn bitor(self, other: Ranks) -> Ranks {
        Ranks(self.0 | other.0)
    }
}

impl Sub for Ranks {
    type Output = Ranks;

    fn sub(self, other: Ranks) -> Ranks {
        Ranks(self.0 & !other.0)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let noun = if self.len() == 1 { "GPU" } else { "GPUs" };
        write!(f, "{noun} {}", self.iter().join(", "))
    }
}
