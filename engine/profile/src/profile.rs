//! Gathers the calls of all inputs.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;

use rustc_hash::FxHashMap;

use crate::call::{Call, Method, Op};
use crate::member::{Count, Member};
use crate::read::{self, LogState, ReadError};
use crate::timing::Span;

/// Calls past these are counted, but not compared between ranks, or not on the timeline.
const MOST_COMPARED: usize = 1 << 24;
const MOST_SIGNATURES: usize = 1 << 20;
const MOST_SPANS: usize = 1 << 22;
const MOST_MEMBERS: usize = 1 << 20;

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
    pub(crate) notes: BTreeSet<&'static str>,
    pub(crate) calls: u64,
    pub(crate) skipped_lines: u64,
    pub(crate) dropped_calls: u64,
    pub(crate) log: LogState,
    /// The members that JSON lines name, by communicator and rank.
    pub(crate) named: FxHashMap<(String, u32), usize>,
}

impl Profile {
    /// Adds one file, of any kind that `docs/profiling.md` lists, plain or gzipped.
    pub fn read(&mut self, mut file: impl Read) -> Result<(), ReadError> {
        read::any(self, &mut file)
    }

    pub(crate) fn add_member(&mut self, member: Member) -> Result<usize, ReadError> {
        if self.members.len() >= MOST_MEMBERS {
            return Err(ReadError::TooManyRanks(MOST_MEMBERS));
        }
        self.members.push(member);
        Ok(self.members.len() - 1)
    }

    /// `in_sequence` is false for an input that holds only a sample of the calls.
    pub(crate) fn add(&mut self, member: usize, call: Call, in_sequence: bool) {
        self.calls += 1;
        let member = &mut self.members[member];
        member.add(&call);
        if in_sequence && matches!(call.op, Op::Collective(_)) && self.compared <= MOST_COMPARED {
            let next = self.signatures.len() as u32;
            let signature = (call.op, call.size, call.other);
            member.sequence.push(*self.signatures.entry(signature).or_insert(next));
            let is_full = self.signatures.len() > MOST_SIGNATURES;
            self.compared = if is_full { usize::MAX } else { self.compared + 1 };
            if self.compared > MOST_COMPARED {
                self.notes.insert(
                    "There are so many calls that only the first were compared between ranks.",
                );
            }
        }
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
