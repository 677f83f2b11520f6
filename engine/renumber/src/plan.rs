//! A plan for other rank numbers. Ranks own parts of the buffers, so chunks that were neighbours
//! may be so no longer: the schedule is permuted, and compiled again.

use collsynth_compile::{CompileError, Options, compile};
use collsynth_model::{Collective, Kind, Plan, Program, Rank, Request, Schedule, Transfer};
use collsynth_simulate::{SimulateError, simulate};
use collsynth_verify::{Fault, Verified, verify};
use itertools::Itertools;

#[derive(Debug, thiserror::Error)]
pub enum RenumberError {
    #[error("the new ranks are not the plan's {0} ranks in another order")]
    Ranks(usize),
    #[error("the plan has no schedule, or its collective does not treat all ranks alike")]
    Fixed,
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    Simulate(#[from] SimulateError),
    #[error("the program is wrong: {0}")]
    Wrong(Fault),
}

impl From<Fault> for RenumberError {
    fn from(cause: Fault) -> Self {
        Self::Wrong(cause)
    }
}

/// The plan with rank `r` called `new_rank[r]`.
pub fn renumbered(plan: Plan, new_rank: &[Rank]) -> Result<Verified<Plan>, RenumberError> {
    let old = &plan.request.collective;
    if !new_rank.iter().copied().sorted().eq(0..old.ranks()) {
        return Err(RenumberError::Ranks(old.ranks()));
    }
    if new_rank.is_sorted() {
        return Ok(verify(plan)?);
    }
    let schedule = plan.schedule.as_ref().filter(|_| Kind::STANDARD.contains(&old.kind()));
    let schedule = schedule.ok_or(RenumberError::Fixed)?;
    collsynth_compile::check(schedule, &plan.request.topology)?;
    let schedule = permuted(schedule, new_rank);
    let topology = plan.request.topology.renumbered(new_rank);
    let Program { in_place, protocol, tile_bytes, chunks, .. } = plan.program;
    let split = (chunks / schedule.chunks).max(1);
    let options =
        Options { in_place, protocol, tile_bytes, split, ..Options::of_layout(plan.layout) };
    let program = compile(&schedule, &topology, &options)?;
    // A sketch names GPUs by their old numbers.
    let collective = schedule.collective.clone();
    let request = Request { topology, collective, sketch: None, ..plan.request };
    let plan = Plan { request, program, schedule: Some(schedule), ..plan };
    Ok(verify(Plan { predicted_us: repriced_us(&plan)?, ..plan })?)
}

/// What this version's simulator predicts for the plan on its runtime.
pub fn repriced_us(plan: &Plan) -> Result<f64, RenumberError> {
    let Request { topology, size, runtime, .. } = &plan.request;
    Ok(simulate(&plan.program, topology, *size, *runtime)?.time_us)
}

fn permuted(schedule: &Schedule, new_rank: &[Rank]) -> Schedule {
    let Schedule { collective, chunks, transfers } = schedule;
    let ranks = collective.ranks();
    let new_address = |address: usize| match collective.kind() {
        Kind::Allreduce | Kind::Broadcast | Kind::Reduce => address,
        Kind::Alltoall => new_rank[address / ranks] * ranks + new_rank[address % ranks],
        _ => new_rank[address],
    };
    let transfers = transfers.iter().map(|&transfer| Transfer {
        from: new_rank[transfer.from],
        to: new_rank[transfer.to],
        chunk: new_address((transfer.chunk / chunks) as usize) as u32 * chunks
            + transfer.chunk % chunks,
        ..transfer
    });
    let collective = Collective::new(collective.kind(), ranks, new_rank[collective.root()]);
    Schedule {
        collective: collective.expect("only its root has changed"),
        chunks: *chunks,
        transfers: transfers.collect(),
    }
}
