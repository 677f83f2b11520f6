//! The kinds of collective, and their names.

use std::fmt;
use std::str::FromStr;

use crate::CollectiveError;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Allgather,
    ReduceScatter,
    Allreduce,
    Alltoall,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    /// Rank r gets the sum of the inputs of ranks 0 to r.
    Scan,
    Custom,
}

impl Kind {
    /// The collectives that NCCL has too.
    pub const STANDARD: [Kind; 8] = [
        Kind::Allgather,
        Kind::ReduceScatter,
        Kind::Allreduce,
        Kind::Alltoall,
        Kind::Broadcast,
        Kind::Reduce,
        Kind::Gather,
        Kind::Scatter,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Kind::Allgather => "allgather",
            Kind::ReduceScatter => "reduce-scatter",
            Kind::Allreduce => "allreduce",
            Kind::Alltoall => "alltoall",
            Kind::Broadcast => "broadcast",
            Kind::Reduce => "reduce",
            Kind::Gather => "gather",
            Kind::Scatter => "scatter",
            Kind::Scan => "scan",
            Kind::Custom => "custom",
        }
    }

    /// Those that groups in lockstep can run as one.
    pub const IN_LOCKSTEP: [Kind; 4] =
        [Kind::Allgather, Kind::ReduceScatter, Kind::Allreduce, Kind::Alltoall];

    /// Whether each result is a sum over all ranks.
    pub fn sums(self) -> bool {
        matches!(self, Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Kind::Broadcast | Kind::Reduce | Kind::Gather | Kind::Scatter)
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Takes our names, and NCCL's and MSCCL's: `ncclAllReduce`, `all_reduce`, `ReduceScatter`.
impl FromStr for Kind {
    type Err = CollectiveError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let letters = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let given = letters(text);
        let given = match given.strip_prefix("nccl").unwrap_or(&given) {
            "bcast" => "broadcast",
            other => other,
        };
        let mut kinds = Kind::STANDARD.into_iter().chain([Kind::Scan]);
        kinds
            .find(|kind| letters(kind.name()) == given)
            .ok_or_else(|| CollectiveError::Unknown(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_tools_spellings_are_understood() {
        for name in ["reduce-scatter", "reduce_scatter", "ReduceScatter", "ncclReduceScatter"] {
            assert_eq!(name.parse(), Ok(Kind::ReduceScatter));
        }
        assert_eq!("ncclBcast".parse(), Ok(Kind::Broadcast));
        assert!("custom".parse::<Kind>().is_err());
    }
}
