//! Is this program right? The verifier sees only the model, and trusts no field of a [`Program`].
//!
//! Internal to collsynth: this interface may change in any release.
//!
//! # What "verified" covers
//!
//! For every interleaving of the thread blocks, and any number of tiles:
//!
//! - Every access lies inside its buffer. No step touches a buffer that the collective does not use
//!   on that rank, where a caller may pass a null pointer.
//! - Each end of a connection belongs to one block, and both ends agree on every message.
//! - No block waits for ever when a connection holds [`Program::fifo_depth`] messages, or more.
//! - Two accesses to one chunk, one of them a write, are always ordered, also where input and
//!   output are the same memory. No chunk is read before it is written.
//! - Each output chunk is the sum of exactly the inputs that the collective names, each once.
//!
//! # Why one run proves it
//!
//! What a step waits for is fixed by the program: the step before it, its `after`, its message, and
//! room in its connection. So either every interleaving ends or none does. Once no two conflicting
//! accesses are unordered, every interleaving also computes the same values, and one symbolic run
//! shows which. A tile leaves all connections empty, waits for no later tile and touches its own
//! bytes of each chunk, so what holds for one tile holds for any number.
//!
//! # What it does not cover
//!
//! - That the ranks which talk have a link, or that a runtime can hold and co-schedule the blocks.
//! - The runtime itself. It must give each scratch chunk a whole chunk's bytes, and make a step's
//!   writes visible before the step counts as finished.
//! - Rounding. Sums are taken as exact; [`Properties::same_sum_order`] says whether ranks agree.
//!
//! A full connection also orders steps, but the race check does not rely on it, since runtimes
//! differ in depth. A program that is safe only thanks to a full connection is refused. So are two
//! that real kernels break: one whose step overwrites cells that the same message, further up its
//! chain of forwarding steps, has yet to read; and, under LL and LL128, one that counts on a step
//! to read its source only after its message has come.
//!
//! The steps of a burst are not ordered among themselves, and some may run before its messages have
//! come. So in a program that is not plain, no message orders any access.
//!
//! A program of legs is proved to do the same. `legs.rs` says why it cannot deadlock.

mod chain;
mod clocks;
mod deadlock;
mod detours;
mod fault;
mod graph;
mod legs;
mod limits;
mod memory;
mod outputs;
mod placements;
mod races;
mod shape;
mod sums;
mod values;

use std::ops::Deref;

use collsynth_model::{Buffer, Program, Step};

pub use crate::chain::longest_chain;
use crate::deadlock::Messages;
pub use crate::fault::{Direction, Fault, Mistake, Place, Wait};
use crate::graph::Graph;
use crate::memory::Memory;

/// What a correct program may still lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Properties {
    /// The program is in place, or writes to no input.
    pub keeps_input: bool,
    /// Ranks that get the same sum add it in the same order, up to commutativity, so their floats
    /// agree bit for bit.
    pub same_sum_order: bool,
    /// There is no deadlock even if a step of several chunks is sent as several messages. Only
    /// the runtimes of plain programs do that.
    pub survives_splitting: bool,
    /// There is no race even if messages carry data but no ordering, as they do without a fence.
    pub ordered_within_ranks: bool,
    /// The program is out of place, and all that is proved of it still holds when any of its ranks
    /// pass buffers that overlap as they would in place. The outputs are then the same, bit for
    /// bit. The runtime must skip a copy of a chunk onto itself.
    pub either_placement: bool,
}

/// A program, or something that holds one, that [`verify`] has accepted.
#[derive(Clone, Debug, PartialEq)]
pub struct Verified<T> {
    value: T,
    properties: Properties,
}

impl<T> Verified<T> {
    pub fn into_inner(self) -> T {
        self.value
    }

    pub fn properties(&self) -> Properties {
        self.properties
    }
}

impl<T> Deref for Verified<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// Proves a program right, or names the first fault found.
pub fn verify<T: AsRef<Program>>(value: T) -> Result<Verified<T>, Fault> {
    let properties = prove(value.as_ref())?;
    Ok(Verified { value, properties })
}

/// Each stage relies on those before it. A cause is thus reported before its effects: a race, not
/// the wrong value that it leads to.
fn prove(program: &Program) -> Result<Properties, Fault> {
    shape::check_header(program)?;
    if let Some(legs) = &program.legs {
        return legs::prove(program, legs);
    }
    let memories = Memory::of_each_rank(program, program.in_place)?;
    shape::check_steps(program, &memories)?;
    let graph = Graph::new(program)?;
    let depth = program.fifo_depth();
    let order = deadlock::find_order(&graph, depth, Messages::OnePerBurst)?;
    let ordered_within_ranks = races::check(&graph, &memories, &order, program.protocol)?;
    let same_sum_order = values::check(program, &graph, &memories, &order)?;

    let any_step =
        |test: fn(&Step) -> bool| program.blocks().any(|(_, block)| block.steps.iter().any(test));
    let keeps_input = program.in_place
        || !any_step(|s| s.op.writes_destination() && s.destination.buffer == Buffer::Input);
    // One message per chunk is the worst split: its order also serves every coarser one.
    let survives_splitting = !graph.is_plain
        || !any_step(|step| step.op.sends() && step.count > 1)
        || deadlock::find_order(&graph, depth, Messages::OnePerChunk).is_ok();
    let either_placement = !program.in_place
        && placements::any_mix_is_right(program, &graph, &memories, &order) == Ok(true);
    Ok(Properties {
        keeps_input,
        same_sum_order,
        survives_splitting,
        ordered_within_ranks,
        either_placement,
    })
}
