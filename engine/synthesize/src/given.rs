//! Plans from schedules and programs that need no search.

use collsynth_bound::Limit;
use collsynth_formats::msccl_xml::check_loads;
use collsynth_model::{Plan, Program, Request, Schedule};
use collsynth_simulate::simulate;
use collsynth_verify::{Verified, verify};

use crate::candidate::Goal;
use crate::effort::Effort;
use crate::{SynthesisError, judge};

/// Compiles, verifies and prices one schedule.
pub fn plan_schedule(
    request: &Request,
    schedule: Schedule,
    method: &str,
) -> Result<Verified<Plan>, SynthesisError> {
    if schedule.collective != request.collective {
        return Err(SynthesisError::OtherRequest);
    }
    collsynth_compile::check(&schedule, &request.topology)?;
    let goal = Goal::new(request);
    let plan =
        judge::best(&goal, vec![goal.candidate(schedule, "")], &Effort::LEAST, f64::INFINITY)?;
    let plan = plan.ok_or(SynthesisError::BeyondLimits(request.runtime))?;
    Ok(verify(Plan { method: method.into(), ..plan })?)
}

/// Verifies and prices a program that was made elsewhere, as a plan that the cache may hold.
pub fn plan_program(
    request: &Request,
    program: Program,
    method: &str,
) -> Result<Verified<Plan>, SynthesisError> {
    verify(&program)?;
    let plan = judge::prove(price_program(request, program, method)?)?;
    if request.runtime.reads_xml() {
        check_loads(&plan, request.runtime, request.size)?;
    }
    if !plan.runs_for(request) {
        let count = request.collective.floats_in_a_part(request.size);
        let (runtime, chunks) = (request.runtime, plan.program.chunks);
        return Err(SynthesisError::Indivisible { runtime, chunks, count });
    }
    Ok(plan)
}

/// Prices a program that the verifier has accepted.
pub fn price_program(
    request: &Request,
    program: Program,
    method: &str,
) -> Result<Plan, SynthesisError> {
    if (&program.collective, program.in_place) != (&request.collective, request.in_place) {
        return Err(SynthesisError::OtherRequest);
    }
    if request.sketch.is_some() {
        return Err(SynthesisError::Lacks("nothing shows that it obeys the sketch"));
    }
    let prediction = simulate(&program, &request.topology, request.size, request.runtime)?;
    Ok(Limit::of(request).plan(request, program, method, prediction.time_us))
}
