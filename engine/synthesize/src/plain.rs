//! Plans that can leave as MSCCL XML.

use collsynth_model::{Plan, Request, Runtime};
use collsynth_target::{Pricing, plain_targets};
use itertools::Itertools;

use crate::SynthesisError;
use crate::methods::METHODS;
use crate::search::{Effort, Search};
use crate::stages::{compile_given, first_plan};

/// A schedule that compiles to within this factor of its bound is kept without a search for another.
const NEAR_ENOUGH: f64 = 1.2;

/// The plan with a program that MSCCL XML can express. One of bursts or legs is compiled again: for
/// `runtime` if that can run it, and otherwise for our kernel. Where there is no schedule, or one with more
/// peers than either has blocks, the quick stage makes another.
pub fn as_plain(plan: &Plan, runtime: Option<Runtime>) -> Result<Plan, SynthesisError> {
    let has_other_form =
        plan.program.legs.is_some() || plan.layout.bursts && plan.schedule.is_some();
    if !has_other_form || plan.program.collective.is_in_lockstep() {
        return Ok(plan.clone());
    }
    let request_for = |runtime| Request { runtime, method: None, ..plan.request.clone() };
    let mut compiled = plain_targets(runtime).filter_map(|(runtime, target)| {
        let request = Request { sketch: None, ..request_for(runtime) };
        let search = Search::new(Pricing::new(&request, target), Effort::QUICK);
        Some(compile_given(search, plan.schedule.clone()?, &plan.method))
    });
    let planned = plain_targets(runtime).map(|(runtime, target)| {
        Ok(first_plan(&request_for(runtime), target, Effort::QUICK)?.0.into_inner())
    });
    let fits = |it: &Result<_, _>| !matches!(it, Err(SynthesisError::BeyondLimits(..)));
    let Some(first) = compiled.find(fits).transpose()? else {
        return planned.find_or_last(fits).expect("there is a target");
    };
    // A schedule that was picked for its few groups may load the links badly.
    let is_picked = plan.program.legs.is_some()
        && (&plan.request.method, &plan.request.sketch) == (&None, &None)
        && METHODS.iter().any(|method| method.name() == plan.method);
    let is_worth_another = is_picked && first.predicted_us > NEAR_ENOUGH * first.bound_us;
    let other = is_worth_another.then(|| planned.flatten().next()).flatten();
    Ok(other.filter(|other| other.score < first.score).unwrap_or(first))
}
