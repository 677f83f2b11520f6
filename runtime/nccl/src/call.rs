//! A collective as a job calls it, and the class of calls that share a route.

use std::ffi::c_int;

use collsynth_model::{Kind, PACK_BYTES, Rank};
use collsynth_runtime::cuda::Handle;
use collsynth_runtime::{DataType, Operator};

use crate::real::{INVALID_USAGE, Status, nccl};

/// By NCCL's numbers for them. The two types of fp8 come next.
const TYPES: [DataType; 10] = {
    use DataType::*;
    [I8, U8, I32, U32, I64, U64, F16, F32, F64, Bf16]
};
pub const BYTES: c_int = 1;
const FP8_TYPES: std::ops::Range<c_int> = 10..12;
const OPERATORS: [Operator; 5] =
    [Operator::Sum, Operator::Prod, Operator::Max, Operator::Min, Operator::Avg];
/// The most that a request may ask for.
const MOST_BYTES: u64 = 1 << 40;

/// The arguments, in NCCL's terms. Those that a collective lacks are 0.
#[derive(Clone, Copy)]
pub struct Call {
    pub kind: Kind,
    pub input: u64,
    pub output: u64,
    pub count: usize,
    pub data_type: c_int,
    pub operator: c_int,
    pub root: c_int,
    pub comm: Handle,
    pub stream: Handle,
}

/// Made only of what is the same on all ranks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Class {
    pub kind: Kind,
    pub root: Rank,
    /// Collectives that only move data move bytes.
    pub data_type: DataType,
    pub operator: Operator,
    /// The size as in nccl-tests, rounded up to a power of two.
    pub size: u64,
    /// Whether a part is whole packs. The others are slower, so they race apart.
    pub whole_packs: bool,
    pub refusal: Option<Refusal>,
}

/// Why no plan can take a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Refusal {
    Empty,
    Type,
    Operator,
    Arguments,
    Config,
}

impl Refusal {
    pub fn reason(self) -> &'static str {
        match self {
            Self::Empty => "the call has no elements",
            Self::Type => "the kernel cannot reduce this type",
            Self::Operator => "the operator is the job's own",
            Self::Arguments => "the root or the count is out of range",
            Self::Config => "the call has a config",
        }
    }
}

impl Call {
    /// A stage of this call, on bytes or on its type. An average's stages are sums.
    pub fn stage(&self, kind: Kind, bytes: u64) -> Self {
        let data_type = if kind.sums() { self.data_type } else { BYTES };
        let is_average = OPERATORS.get(self.operator as usize) == Some(&Operator::Avg);
        let stage = Self {
            kind,
            data_type,
            operator: if is_average { 0 } else { self.operator },
            root: 0,
            ..*self
        };
        Self { count: (bytes / stage.element_bytes()) as usize, ..stage }
    }

    /// An operator that the job made may be destroyed as soon as the call returns.
    pub fn has_own_operator(&self) -> bool {
        OPERATORS.get(self.operator as usize).is_none()
    }

    pub fn element_bytes(&self) -> u64 {
        TYPES.get(self.data_type as usize).map_or(1, |known| known.bytes())
    }

    pub fn type_name(&self) -> &'static str {
        TYPES.get(self.data_type as usize).map_or("fp8", |known| known.name())
    }

    pub fn part_bytes(&self) -> u64 {
        (self.count as u64).saturating_mul(self.element_bytes())
    }

    /// The parts of the longer buffer.
    pub fn parts(&self, ranks: usize) -> u64 {
        if matches!(self.kind, Kind::Allreduce | Kind::Broadcast | Kind::Reduce) {
            1
        } else {
            ranks as u64
        }
    }

    /// As in nccl-tests.
    pub fn size(&self, ranks: usize) -> u64 {
        self.part_bytes().saturating_mul(self.parts(ranks))
    }

    #[inline]
    pub fn class(&self, ranks: usize) -> Class {
        let (size, root) = (self.size(ranks), self.root as Rank);
        let known = TYPES.get(self.data_type as usize).copied();
        let refusal = if root >= ranks || size > MOST_BYTES {
            Some(Refusal::Arguments)
        } else if known.is_none() && (self.kind.sums() || !FP8_TYPES.contains(&self.data_type)) {
            Some(Refusal::Type)
        } else if self.has_own_operator() {
            Some(Refusal::Operator)
        } else {
            (size == 0).then_some(Refusal::Empty)
        };
        Class {
            kind: self.kind,
            root: root.min(ranks),
            data_type: known.filter(|_| self.kind.sums()).unwrap_or(DataType::U8),
            operator: OPERATORS.get(self.operator as usize).copied().unwrap_or_default(),
            size: size.min(MOST_BYTES).next_power_of_two(),
            whole_packs: self.part_bytes().is_multiple_of(PACK_BYTES),
            refusal,
        }
    }

    /// The call as the runtime takes it from this rank.
    #[inline]
    pub fn for_runtime(&self, class: &Class, rank: Rank) -> collsynth_runtime::Call {
        let (part_bytes, Self { input, output, .. }) = (self.part_bytes(), *self);
        let own_part = |buffer: u64| buffer.wrapping_add(rank as u64 * part_bytes);
        let shared = match self.kind {
            Kind::Allgather | Kind::Gather => (input == own_part(output)).then_some(output),
            Kind::ReduceScatter | Kind::Scatter => (output == own_part(input)).then_some(input),
            _ => (input == output).then_some(input),
        };
        collsynth_runtime::Call {
            input: shared.unwrap_or(input),
            output: shared.unwrap_or(output),
            in_place: shared.is_some(),
            rank_stride: 0,
            part_bytes,
            data_type: class.data_type,
            operator: class.operator,
        }
    }

    /// # Safety
    /// As NCCL documents for this collective.
    #[inline]
    pub unsafe fn on_nccl(&self) -> Status {
        let Self { input, output, count, data_type, operator, root, comm, stream, .. } = *self;
        macro_rules! collective {
            ($name:ident $(, $more:expr)*) => {
                nccl!($name(
                    input => u64, output => u64, count => usize, data_type => c_int,
                    $($more => c_int,)* comm => Handle, stream => Handle,
                ))
            };
        }
        unsafe {
            match self.kind {
                Kind::Allreduce => collective!(ncclAllReduce, operator),
                Kind::Allgather => collective!(ncclAllGather),
                Kind::ReduceScatter => collective!(ncclReduceScatter, operator),
                Kind::Alltoall => collective!(ncclAlltoAll),
                Kind::Broadcast => collective!(ncclBroadcast, root),
                Kind::Reduce => collective!(ncclReduce, operator, root),
                Kind::Gather => collective!(ncclGather, root),
                Kind::Scatter => collective!(ncclScatter, root),
                Kind::Scan | Kind::Custom => INVALID_USAGE,
            }
        }
    }
}

/// A send or a receive, which is always NCCL's.
#[derive(Clone, Copy)]
pub struct Message {
    pub sends: bool,
    pub buffer: u64,
    pub count: usize,
    pub data_type: c_int,
    pub peer: c_int,
    pub comm: Handle,
    pub stream: Handle,
}

impl Message {
    /// # Safety
    /// As NCCL documents for `ncclSend` and `ncclRecv`.
    pub unsafe fn on_nccl(&self) -> Status {
        let Self { sends, buffer, count, data_type, peer, comm, stream } = *self;
        macro_rules! message {
            ($name:ident) => {
                nccl!($name(
                    buffer => u64, count => usize, data_type => c_int, peer => c_int,
                    comm => Handle, stream => Handle,
                ))
            };
        }
        unsafe { if sends { message!(ncclSend) } else { message!(ncclRecv) } }
    }
}
