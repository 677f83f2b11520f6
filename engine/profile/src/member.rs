//! What one rank has done in one communicator.

use std::collections::BTreeMap;
use std::sync::Arc;

use collsynth_model::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::call::{Call, Method, Op, Parts, size_class};

/// Tells GPUs apart, as far as the input does.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gpu {
    pub host: String,
    pub device: Option<u64>,
    pub pid: Option<u64>,
}

impl Gpu {
    /// The same for the runs of a log, which have new processes.
    pub fn place(&self) -> (&str, Option<u64>, Option<u64>) {
        (&self.host, self.device, self.pid.filter(|_| self.device.is_none()))
    }
}

/// Calls that are counted together.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Class {
    pub op: Op,
    pub other: Option<u32>,
    pub size: u64,
    pub method: Method,
    pub parts: Parts,
}

impl Class {
    pub fn of(&Call { op, other, size, method, parts, .. }: &Call) -> Self {
        Self { op, other, size: size_class(size), method, parts }
    }
}

#[derive(Clone, Copy, Default)]
pub struct Count {
    pub calls: u64,
    pub bytes: u64,
}

impl Count {
    pub fn add(&mut self, other: Count) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }

    pub fn add_call(&mut self, bytes: u64) {
        self.add(Count { calls: 1, bytes });
    }
}

/// The rings and trees that NCCL has logged, by channel.
#[derive(Default)]
pub struct Routes {
    /// Each whole, as rank 0 prints it.
    pub rings: BTreeMap<u64, Vec<u32>>,
    /// This rank's next in the ring, and its parent and children.
    pub next: BTreeMap<u64, u32>,
    pub tree: BTreeMap<u64, Vec<u32>>,
}

/// In a sequence, a call that agrees with any other.
pub const NOT_COMPARED: u32 = u32::MAX;

#[derive(Default)]
pub struct Member {
    pub gpu: Gpu,
    pub ranks: u32,
    pub rank: Option<u32>,
    /// Equal on all ranks of the communicator.
    pub id: Option<String>,
    /// The job's rank of each of the communicator's.
    pub job_ranks: Option<Arc<[u32]>>,
    pub routes: Routes,
    pub counts: FxHashMap<Class, Count>,
    /// The alltoalls among its sends and receives, by size class.
    pub alltoalls: BTreeMap<u64, Count>,
    /// The bytes for each rank, over its alltoalls whose parts are listed.
    pub listed_parts: Vec<f64>,
    /// Its collectives in order, each as the number of its signature, or `NOT_COMPARED`.
    pub sequence: Vec<u32>,
    /// How many calls came before `sequence`, where the input numbers them and holds the last.
    pub calls_before: Option<u64>,
    /// Whether `sequence` starts with the communicator's first call.
    pub has_start: bool,
    /// The collectives that have a duration, and their total.
    pub timed: (u64, f64),
    pub open: OpenGroup,
}

/// The sends and receives since the last that cannot have been launched with them.
#[derive(Default)]
pub struct OpenGroup {
    number: u64,
    /// (peer, whether it is a send).
    ends: FxHashSet<(u32, bool)>,
    sends: u64,
    sent_bytes: u64,
}

impl Member {
    pub fn add(&mut self, call: &Call) {
        let &Call { op, size, other, group, .. } = call;
        self.counts.entry(Class::of(call)).or_default().add_call(size);
        if let Op::Collective(_) = op {
            self.close_group();
            call.duration_us.inspect(|us| self.timed = (self.timed.0 + 1, self.timed.1 + us));
        } else if let Some(end) = other.map(|peer| (peer, op == Op::Send)) {
            if group != self.open.number || self.open.ends.contains(&end) {
                self.close_group();
            }
            self.open.number = group;
            self.open.ends.insert(end);
            if op == Op::Send {
                (self.open.sends, self.open.sent_bytes) =
                    (self.open.sends + 1, self.open.sent_bytes + size);
            }
        }
    }

    /// A send to and a receive from every other rank is an alltoall. Between two ranks it could be
    /// any exchange, unless the rank sends to itself too.
    pub fn close_group(&mut self) {
        if self.open.ends.is_empty() {
            return;
        }
        let (OpenGroup { ends, sends, sent_bytes, .. }, ranks) =
            (&self.open, u64::from(self.ranks));
        let paired = ends.iter().filter(|&&(peer, sends)| sends && ends.contains(&(peer, false)));
        let others = paired.clone().filter(|&&(peer, _)| Some(peer) != self.rank).count() as u64;
        if others + 1 >= ranks && paired.count() >= 2 {
            let size = sent_bytes / sends * ranks;
            self.alltoalls.entry(size_class(size)).or_default().add_call(size);
        }
        self.open.ends.clear();
        (self.open.sends, self.open.sent_bytes) = (0, 0);
    }

    /// The calls that a plan could serve, by collective, root and size class. Unequal parts go as
    /// sends and receives, which no plan serves.
    pub fn needs(&self) -> FxHashMap<(Kind, u32, u64), Count> {
        let mut needs = FxHashMap::<_, Count>::default();
        for (class, &count) in &self.counts {
            if let (Op::Collective(kind), Parts::Equal) = (class.op, class.parts) {
                needs.entry((kind, class.other.unwrap_or(0), class.size)).or_default().add(count);
            }
        }
        for (&size, &count) in &self.alltoalls {
            needs.entry((Kind::Alltoall, 0, size)).or_default().add(count);
        }
        needs
    }
}
