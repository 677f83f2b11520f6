//! May each rank choose for itself whether to run an out-of-place program in place?
//!
//! There are 2^ranks mixes, but two cases prove them all. What a step waits for does not depend on
//! where buffers lie, and a step touches only its own rank's memory. So overlaps and races are each
//! rank's own affair, and one check with all ranks in place covers them. Values pass between ranks
//! only as messages, so [`values::agree`] runs both placements side by side, and trusts a message
//! only if it is the same in both.

use collsynth_model::Program;

use crate::graph::{Graph, StepId};
use crate::memory::Memory;
use crate::{Fault, races, shape, values};

/// The program has been proved right with its buffers `apart`.
pub fn any_mix_is_right(
    program: &Program,
    graph: &Graph,
    apart: &[Memory],
    order: &[StepId],
) -> Result<bool, Fault> {
    let shared = Memory::of_each_rank(program, true)?;
    shape::check_steps(program, &shared)?;
    races::check(graph, &shared, order, program.protocol)?;
    values::agree(program, graph, [apart, &shared], order)
}
