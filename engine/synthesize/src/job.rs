//! Plans that can run inside a job, under NCCL's API.
//!
//! Such a plan is out of place, and has `either_placement`, `keeps_input` and `same_sum_order`. Its
//! blocks, FIFOs and scratch fit the job's room at any size, and it is priced as it runs.

use collsynth_model::{Plan, Program, Protocol, Request};
use collsynth_target::{Pricing, Target, TargetError, fit, has_legs, in_job};
use collsynth_verify::{Verified, verify};

use crate::SynthesisError;
use crate::search::{Effort, Search};
use crate::stages::{compile_given, first_plan};

/// The quick stage for a job. The same arguments always give the same plan. The request's placement
/// and runtime are ignored.
pub fn quick_for_job(request: &Request, blocks: usize) -> Result<Verified<Plan>, SynthesisError> {
    let (request, target) = in_job(request, blocks);
    checked(first_plan(&request, &target, Effort::IN_JOB)?.0, &target)
}

/// Keeps the plan's program if a job can run it, with a smaller tile if need be. Otherwise
/// compiles its schedule again.
pub fn refit_for_job(
    plan: &Verified<Plan>,
    blocks: usize,
) -> Result<Verified<Plan>, SynthesisError> {
    let (request, target) = in_job(&plan.request, blocks);
    let refitted = match (fitted(plan, &target), plan.schedule.clone()) {
        (Ok(program), schedule) => {
            let priced = Pricing::new(&request, &target).price(program, &plan.method)?;
            Plan { schedule, layout: plan.layout, ..priced }
        }
        (_, Some(schedule)) => {
            let search = Search::new(Pricing::new(&request, &target), Effort::IN_JOB);
            compile_given(search, schedule, &plan.method)?
        }
        (Err(cause), None) => return Err(SynthesisError::NoSchedule(cause)),
    };
    checked(verify(refitted).map_err(TargetError::from)?, &target)
}

fn checked(plan: Verified<Plan>, target: &dyn Target) -> Result<Verified<Plan>, SynthesisError> {
    Ok(fitted(&plan, target).map(|_| plan)?)
}

/// The plan's program, with a tile with which a job can run it.
fn fitted(plan: &Verified<Plan>, target: &dyn Target) -> Result<Program, TargetError> {
    let (mut program, properties) = (plan.program.clone(), plan.properties());
    let conditions = [
        (program.legs.is_some() == has_legs(&plan.request, target), "it reaches across a network"),
        (properties.keeps_input, "it overwrites its input"),
        (
            properties.either_placement || program.is_never_called_in_place(),
            "it is right only if all ranks call in place, or none does",
        ),
        (properties.same_sum_order, "its ranks add in different orders"),
        (Protocol::SAFE.contains(&program.protocol), "it uses LL128"),
    ];
    match conditions.into_iter().find(|(holds, _)| !holds) {
        Some((_, lack)) => Err(TargetError::Lacks(lack)),
        None => fit(target, &mut program).map(|()| program),
    }
}
