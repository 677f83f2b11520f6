//! One call by one rank.

use collsynth_model::Kind;
use itertools::Itertools;

/// More ranks in a communicator, or more bytes in a call, mean a damaged record.
pub const MAX_COMMUNICATOR_RANKS: u32 = 1 << 20;
pub const MAX_BYTES: u64 = 1 << 44;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Collective(Kind),
    Send,
    Recv,
}

impl Op {
    /// As NCCL spells it.
    pub fn of_nccl(name: &[u8]) -> Option<Self> {
        Some(Op::Collective(match name {
            b"AllReduce" => Kind::Allreduce,
            b"AllGather" => Kind::Allgather,
            b"ReduceScatter" => Kind::ReduceScatter,
            b"AlltoAll" | b"AllToAll" => Kind::Alltoall,
            // RCCL's kernels for it.
            b"AlltoAllPivot" | b"AllToAllPivot" | b"AlltoAllGda" => Kind::Alltoall,
            b"Broadcast" => Kind::Broadcast,
            b"Reduce" => Kind::Reduce,
            b"Gather" => Kind::Gather,
            b"Scatter" => Kind::Scatter,
            b"Send" => return Some(Op::Send),
            b"Recv" => return Some(Op::Recv),
            _ => return None,
        }))
    }

    pub fn name(self) -> &'static str {
        match self {
            Op::Collective(kind) => kind.name(),
            Op::Send => "send",
            Op::Recv => "recv",
        }
    }

    pub fn has_root_or_peer(self) -> bool {
        match self {
            Op::Collective(kind) => kind.has_root(),
            Op::Send | Op::Recv => true,
        }
    }

    /// NCCL's count is for one of this many parts.
    pub fn parts(self, ranks: u32) -> u64 {
        match self {
            Op::Collective(Kind::Allreduce | Kind::Broadcast | Kind::Reduce)
            | Op::Send
            | Op::Recv => 1,
            Op::Collective(_) => ranks.into(),
        }
    }
}

/// By NCCL's numbers.
const ALGORITHMS: [&str; 7] =
    ["tree", "ring", "collnet_direct", "collnet_chain", "nvls", "nvls_tree", "pat"];
const PROTOCOLS: [&str; 3] = ["ll", "ll128", "simple"];

/// Kept as numbers, since it is hashed for every call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Method {
    algorithm: Option<u8>,
    protocol: Option<u8>,
}

impl Method {
    /// By name, or by number as older logs have them.
    pub fn new(algorithm: &str, protocol: &str) -> Self {
        let find = |known: &[&str], given: &str| {
            let is_it = |&(number, name): &(u8, &&str)| {
                given.parse() == Ok(number) || name.eq_ignore_ascii_case(given)
            };
            (0..).zip(known).find(is_it).map(|(number, _)| number)
        };
        Self { algorithm: find(&ALGORITHMS, algorithm), protocol: find(&PROTOCOLS, protocol) }
    }

    pub fn algorithm(self) -> Option<&'static str> {
        self.algorithm.map(|number| ALGORITHMS[usize::from(number)])
    }

    /// Such as `ring ll128`.
    pub fn name(self) -> Option<String> {
        let protocol = self.protocol.map(|number| PROTOCOLS[usize::from(number)]);
        Some([self.algorithm()?].into_iter().chain(protocol).join(" "))
    }
}

/// The ranks' parts of a call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Parts {
    #[default]
    Equal,
    /// They differ, and the member has their sums.
    Listed,
    /// They differ, and the input does not say how.
    Unlisted,
}

#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub op: Op,
    /// As in nccl-tests. 0 if the input does not say.
    pub size: u64,
    /// The root, or the peer of a send or a receive, where that is known.
    pub other: Option<u32>,
    pub method: Method,
    pub parts: Parts,
    /// Equal for sends and receives that were launched together. 0 if unknown.
    pub group: u64,
    pub start_us: Option<f64>,
    pub duration_us: Option<f64>,
}

impl Call {
    /// `part_bytes` is NCCL's count in bytes. `None` for figures that no real call has.
    pub fn new(op: Op, part_bytes: u64, other: Option<u32>, ranks: u32) -> Option<Self> {
        Self::of_size(op, part_bytes.checked_mul(op.parts(ranks))?, other, ranks)
    }

    pub fn of_size(op: Op, size: u64, other: Option<u32>, ranks: u32) -> Option<Self> {
        let other = other.filter(|_| op.has_root_or_peer());
        let is_real = size <= MAX_BYTES
            && (1..=MAX_COMMUNICATOR_RANKS).contains(&ranks)
            && other.is_none_or(|other| other < ranks);
        is_real.then_some(Self {
            op,
            size,
            other,
            method: Method::default(),
            parts: Parts::Equal,
            group: 0,
            start_us: None,
            duration_us: None,
        })
    }

    pub fn lacks_root(&self) -> bool {
        self.other.is_none() && matches!(self.op, Op::Collective(kind) if kind.has_root())
    }
}

/// The power of two that a size rounds up to, as plans are made for. 0 stays 0.
pub fn size_class(size: u64) -> u64 {
    if size == 0 { 0 } else { size.next_power_of_two() }
}
