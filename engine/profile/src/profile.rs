//! Gathers the calls of all inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::sync::Arc;

use collsynth_model::Kind;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::call::{Call, Method, Op, Parts};
use crate::member::{Class, Count, Gpu, Member};
use crate::read::{self, LogState, ReadError};
use crate::timing::Span;

/// Calls past these are counted, but not compared between ranks, or not on the timeline.
const MOST_COMPARED: usize = 1 << 24;
const MOST_SIGNATURES: usize = 1 << 20;
const MOST_SPANS: usize = 1 << 22;
const MOST_MEMBERS: usize = 1 << 20;
const MOST_NAMES_LEFT_OUT: usize = 256;
const LONGEST_NAME: usize = 100;

/// What all ranks of a communicator must agree on: the operation, its size and its root.
pub type Signature = (Op, u64, Option<u32>);

#[derive(Default)]
pub struct Profile {
    pub(crate) members: Vec<Member>,
    pub(crate) signatures: FxHashMap<Signature, u32>,
    compared: usize,
    pub(crate) spans: Vec<Span>,
    /// What a log says NCCL chose, by process and size class. Old logs do not name the operation.
    pub(crate) methods: FxHashMap<(Option<u64>, Option<Op>, u64), Method>,
    pub(crate) copies: BTreeMap<&'static str, Count>,
    /// Calls through other libraries, whose groups the inputs do not name.
    pub(crate) outside_nccl: FxHashMap<Class, Count>,
    pub(crate) left_out: BTreeMap<String, u64>,
    pub(crate) notes: BTreeSet<&'static str>,
    pub(crate) calls: u64,
    pub(crate) skipped_lines: u64,
    pub(crate) dropped_calls: u64,
    pub(crate) log: LogState,
    /// The members that inputs name, by communicator, its size and rank.
    named: FxHashMap<(String, u32, u32), usize>,
    /// Every rank's file lists its groups, and one copy of each is kept.
    rank_lists: FxHashSet<Arc<[u32]>>,
}

impl Profile {
    /// Adds one file, of any kind that `docs/profiling.md` lists, plain or gzipped. Only its name
    /// tells the rank of a flight recorder's dump.
    pub fn read(&mut self, name: &str, mut file: impl Read) -> Result<(), ReadError> {
        read::any(self, name, &mut file)
    }

    pub(crate) fn add_member(&mut self, member: Member) -> Result<usize, ReadError> {
        if self.members.len() >= MOST_MEMBERS {
            return Err(ReadError::TooManyRanks(MOST_MEMBERS));
        }
        self.members.push(member);
        Ok(self.members.len() - 1)
    }

    /// The member that is this rank of this communicator. `gpu` is asked only for a new one.
    pub(crate) fn named_member(
        &mut self,
        (id, ranks, rank): (&str, u32, u32),
        gpu: impl FnOnce() -> Gpu,
    ) -> Result<usize, ReadError> {
        let key = (id.to_owned(), ranks, rank);
        if let Some(&known) = self.named.get(&key) {
            return Ok(known);
        }
        let (id, rank) = (Some(id.into()), Some(rank));
        let member = Member { gpu: gpu(), ranks, rank, id, has_start: true, ..Member::default() };
        let member = self.add_member(member)?;
        Ok(*self.named.entry(key).or_insert(member))
    }

    pub(crate) fn shared_list(&mut self, ranks: &[u32]) -> Arc<[u32]> {
        let list = self.rank_lists.get(ranks).cloned().unwrap_or_else(|| ranks.into());
        self.rank_lists.insert(list.clone());
        list
    }

    /// Notes what looks like a collective, but cannot be counted as one.
    pub(crate) fn leave_out(&mut self, name: &str) {
        let name: String = name.chars().take(LONGEST_NAME).collect();
        let has_room =
            self.left_out.len() < MOST_NAMES_LEFT_OUT || self.left_out.contains_key(&name);
        *self.left_out.entry(if has_room { name } else { "others".into() }).or_default() += 1;
    }

    /// Makes a collective the next of those that are compared between ranks.
    pub(crate) fn compare(&mut self, member: usize, &Call { op, size, other, .. }: &Call) {
        if !matches!(op, Op::Collective(_)) || self.compared > MOST_COMPARED {
            return;
        }
        let next = self.signatures.len() as u32;
        let signature = *self.signatures.entry((op, size, other)).or_insert(next);
        self.members[member].sequence.push(signature);
        let is_full = self.signatures.len() > MOST_SIGNATURES;
        self.compared = if is_full { usize::MAX } else { self.compared + 1 };
        if self.compared > MOST_COMPARED {
            self.notes
                .insert("There are so many calls that only the first were compared between ranks.");
        }
    }

    /// The same for a call of PyTorch, whose ranks may have different sizes and be right. Roots are
    /// left aside, since a kernel whose call came before the trace began names none.
    pub(crate) fn compare_pytorch(&mut self, member: usize, call: &Call) {
        let may_differ = call.op == Op::Collective(Kind::Alltoall) || call.parts != Parts::Equal;
        let size = if may_differ { 0 } else { call.size };
        self.compare(member, &Call { size, other: None, ..*call });
    }

    pub(crate) fn has_compared_all(&self) -> bool {
        self.compared <= MOST_COMPARED
    }

    pub(crate) fn add(&mut self, member: usize, call: &Call) {
        self.calls += 1;
        self.members[member].add(call);
        // A send and its receive are the same bytes.
        if let Some(start_us) = call.start_us.filter(|_| call.op != Op::Recv) {
            if self.spans.len() < MOST_SPANS {
                let duration_us = call.duration_us.unwrap_or(0.0) as f32;
                self.spans.push(Span { start_us, duration_us, bytes: call.size as f32 });
            } else {
                self.notes.insert(
                    "There are so many calls that the timeline has only the first 4 million.",
                );
            }
        }
    }
}
