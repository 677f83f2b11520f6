//! A plan for other rank numbers. Ranks own parts of the buffers, so chunks that were neighbours
//! may be so no longer. If a step spans such parts, the schedule is compiled again.

use collsynth_compile::{Options, compile};
use collsynth_model::{
    Buffer, Collective, Kind, Plan, Program, Rank, Request, Schedule, Slot, Transfer,
};
use collsynth_target::{TargetError, reprice, target_of};
use collsynth_verify::{Verified, verify};
use itertools::Itertools;

/// The plan with rank `r` called `new_rank[r]`.
pub fn renumbered(plan: Plan, new_rank: &[Rank]) -> Result<Verified<Plan>, TargetError> {
    if new_rank.iter().copied().eq(0..plan.request.collective.ranks()) {
        return Ok(verify(plan)?);
    }
    Ok(verify(reprice(permuted_plan(plan, new_rank)?)?)?)
}

/// Like [`renumbered`], for a request that has the new ranks, and its own numbers for its switches.
pub fn renumbered_for(
    request: Request,
    plan: Plan,
    new_rank: &[Rank],
) -> Result<Verified<Plan>, TargetError> {
    Ok(verify(reprice(Plan { request, ..permuted_plan(plan, new_rank)? })?)?)
}

/// It still has its old figures.
fn permuted_plan(plan: Plan, new_rank: &[Rank]) -> Result<Plan, TargetError> {
    let old = &plan.request.collective;
    if !new_rank.iter().copied().sorted().eq(0..old.ranks()) {
        return Err(TargetError::Lacks("the new ranks are not its own in another order"));
    }
    let plan = verify(plan)?.into_inner();
    if new_rank.is_sorted() {
        return Ok(plan);
    }
    let old = &plan.request.collective;
    if !Kind::STANDARD.contains(&old.kind()) || old.is_in_lockstep() {
        return Err(TargetError::Lacks("its collective does not treat all ranks alike"));
    }
    plan.schedule.iter().try_for_each(|it| collsynth_compile::check(it, &plan.request.topology))?;
    let schedule = plan.schedule.as_ref().map(|schedule| permuted_schedule(schedule, new_rank));
    let topology = plan.request.topology.renumbered(new_rank);
    let program = match permuted_program(&plan.program, new_rank) {
        Some(program) => program,
        None => {
            let schedule =
                schedule.as_ref().ok_or(TargetError::Lacks("it has no schedule to renumber"))?;
            let Program { in_place, protocol, tile_bytes, chunks, .. } = plan.program;
            let split = (chunks / schedule.chunks).max(1);
            let layout = Options::of_layout(plan.layout);
            let options = Options { in_place, protocol, tile_bytes, split, ..layout };
            compile(schedule, &topology, &options)?
        }
    };
    // A sketch names GPUs by their old numbers.
    let collective = program.collective.clone();
    let request = Request { topology, collective, sketch: None, ..plan.request };
    target_of(request.runtime).accept(&program, &request)?;
    Ok(Plan { request, program, schedule, ..plan })
}

/// The very same steps, for a right program of a standard collective. `None` if one of them spans
/// parts that are no longer neighbours.
pub fn permuted_program(program: &Program, new_rank: &[Rank]) -> Option<Program> {
    let (collective, chunks) = (&program.collective, program.chunks);
    let moved = |slot: Slot, count: u32| {
        let parts = match slot.buffer {
            Buffer::Input => collective.input_parts(),
            Buffer::Output => collective.output_parts(),
            Buffer::Scratch => 1,
        };
        if parts == 1 {
            return Some(slot);
        }
        let (first, last) = (slot.index / chunks, (slot.index + count - 1) / chunks);
        let new_parts = new_rank.get(first as usize..=last as usize)?;
        let index = new_parts[0] as u32 * chunks + slot.index % chunks;
        new_parts.windows(2).all(|pair| pair[0] + 1 == pair[1]).then_some(Slot { index, ..slot })
    };
    let mut new = Program { collective: permuted(collective, new_rank), ..program.clone() };
    for (rank, &place) in program.ranks.iter().zip(new_rank) {
        new.ranks[place].clone_from(rank);
        for block in &mut new.ranks[place].blocks {
            for peer in block.send_to.iter_mut().chain(&mut block.receive_from) {
                *peer = new_rank[*peer];
            }
            for step in &mut block.steps {
                if step.op.reads_source() {
                    step.source = moved(step.source, step.count)?;
                }
                if step.op.writes_destination() {
                    step.destination = moved(step.destination, step.count)?;
                }
            }
        }
    }
    if let Some(legs) = &mut new.legs {
        for team in &mut legs.teams {
            *team = team.iter().map(|&rank| new_rank[rank]).sorted().collect();
        }
        for one in legs.list.iter_mut().flat_map(|leg| leg.steps.iter_mut().flatten()) {
            for slot in [&mut one.source, &mut one.destination].into_iter().chain(&mut one.addend) {
                *slot = moved(*slot, one.count)?;
            }
        }
    }
    Some(new)
}

pub fn permuted_schedule(schedule: &Schedule, new_rank: &[Rank]) -> Schedule {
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
    let collective = permuted(collective, new_rank);
    Schedule { collective, chunks: *chunks, transfers: transfers.collect() }
}

fn permuted(collective: &Collective, new_rank: &[Rank]) -> Collective {
    Collective::new(collective.kind(), collective.ranks(), new_rank[collective.root()])
        .expect("only its root has changed")
}
