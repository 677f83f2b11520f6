//! The quick stage and the deep stage: which methods run, in which order, and for how long.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use collsynth_model::{Plan, Request, Schedule};
use collsynth_verify::{Verified, verify};
use itertools::Itertools;

use crate::SynthesisError;
use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::judge::{self, Incumbent};
use crate::method::{EXACT_METHODS, check_method, names_a_solver, sketch_of};
use crate::quick::{METHODS, candidates as quick_candidates};
use crate::scale::check_scale;
use crate::sketch::{self, Sketched};

/// A plan within this factor of its bound is not searched further.
const FINISHED: f64 = 1.01;

/// The first plan for a request. The same request always gets the same one.
///
/// A request that names a solver starts from the plainest plan, which the deep stage replaces
/// with the solver's.
pub fn quick(request: &Request) -> Result<Verified<Plan>, SynthesisError> {
    check_method(request)?;
    check_scale(request)?;
    let goal = Goal::new(request);
    let effort = if names_a_solver(request) { Effort::LEAST } else { Effort::QUICK };
    let plan = judge::best(&goal, first_candidates(&goal, &effort)?, &effort, f64::INFINITY)?;
    judge::prove(plan.ok_or(SynthesisError::BeyondLimits(request.runtime))?)
}

/// The schedules that need no solver, for a request that has passed [`check_method`].
pub fn first_candidates(goal: &Goal, effort: &Effort) -> Result<Vec<Candidate>, SynthesisError> {
    let request = goal.request;
    let only = request.method.as_deref().filter(|_| !names_a_solver(request));
    let candidates = match &request.sketch {
        Some(sketch) => {
            goal.candidates(Sketched::new(request, sketch)?.greedy(), sketch::GREEDY_METHOD)
        }
        None => quick_candidates(goal, only, effort),
    };
    match only {
        Some(method) if candidates.is_empty() => {
            Err(SynthesisError::MethodDoesNotFit(method.into()))
        }
        _ => Ok(candidates),
    }
}

/// Reports the best plan of each quick method that the request leaves open. Returns a line for each
/// fault of collsynth's own.
pub fn runners_up(request: &Request, on_plan: &mut dyn FnMut(Verified<Plan>)) -> Vec<String> {
    let mut faults = Vec::new();
    for &method in METHODS.iter().filter(|_| request.method.is_none()) {
        let found = quick(&Request { method: Some(method.into()), ..request.clone() })
            .and_then(|plan| Ok(verify(Plan { request: request.clone(), ..plan.into_inner() })?));
        match found {
            Ok(plan) => on_plan(plan),
            Err(error) if error.is_bad_request() => {}
            Err(error) => faults.push(format!("{method}: {error}")),
        }
    }
    faults
}

/// Whether the deep stage has nothing left to gain.
pub fn is_finished(plan: &Plan) -> bool {
    // Only the MILP stages heed a sketch's policy in full.
    plan.predicted_us <= plan.bound_us * FINISHED
        && plan.method != sketch::GREEDY_METHOD
        && !plan.is_stand_in()
}

/// Takes a schedule and the name of its method, and says whether the search is to go on.
pub type Offer<'a> = dyn FnMut(Schedule, &'static str) -> ControlFlow<()> + 'a;

/// The methods of the deep stage that need a solver. Each ends by its deadline.
pub struct Solvers {
    pub sketch: fn(&Sketched, Instant) -> Vec<Schedule>,
    pub exact: fn(&Request, Instant, &mut Offer),
}

/// Searches until the budget ends or nothing is left to try, and reports each better plan. Returns
/// a line for each schedule that failed to compile, verify or simulate, which is a bug of ours.
pub fn deep_with(
    solvers: &Solvers,
    incumbent: &Verified<Plan>,
    budget: Duration,
    on_better: &mut dyn FnMut(Verified<Plan>),
) -> Vec<String> {
    if budget.is_zero() || is_finished(incumbent) {
        return Vec::new();
    }
    let start = Instant::now();
    let goal = Goal::new(&incumbent.request);
    let mut best = match Incumbent::new(incumbent) {
        Ok(best) => best,
        Err(error) => return vec![format!("{}: {error}", incumbent.method)],
    };
    let mut faults = Vec::new();
    let consider = |candidates: Vec<Candidate>, effort: &Effort| {
        let methods = candidates.iter().map(|candidate| candidate.method).unique().join(", ");
        match better(&goal, candidates, effort, &best) {
            Ok(Some((plan, new))) => {
                best = new;
                on_better(plan);
            }
            Ok(None) => {}
            Err(error) => faults.push(format!("{methods}: {error}")),
        }
        if best.time_us <= goal.limit.time_us * FINISHED {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    run_methods(solvers, &goal, incumbent, start, budget, consider);
    faults
}

/// The candidates' best plan, if it is to replace `best`.
fn better(
    goal: &Goal,
    candidates: Vec<Candidate>,
    effort: &Effort,
    best: &Incumbent,
) -> Result<Option<(Verified<Plan>, Incumbent)>, SynthesisError> {
    let Some(plan) = judge::best(goal, candidates, effort, best.to_beat_us())? else {
        return Ok(None);
    };
    let is_exact = EXACT_METHODS.contains(&plan.method.as_str());
    let plan = match judge::prove(plan) {
        // The exact search leaves the order of an allreduce's sums open.
        Err(SynthesisError::SumOrder) if is_exact => return Ok(None),
        proved => proved?,
    };
    let new = Incumbent::new(&plan)?;
    Ok(best.yields_to(&new).then_some((plan, new)))
}

/// Gives each method its turn, until `consider` has enough.
fn run_methods(
    solvers: &Solvers,
    goal: &Goal,
    incumbent: &Plan,
    start: Instant,
    budget: Duration,
    mut consider: impl FnMut(Vec<Candidate>, &Effort) -> ControlFlow<()>,
) {
    let request = goal.request;
    let effort = Effort::deep(start + budget);
    if !names_a_solver(request) && request.sketch.is_none() {
        // The first plan gets its best program first, or a worse schedule could win by tuning alone.
        let method = METHODS.iter().find(|&&method| method == incumbent.method);
        if let Some((schedule, method)) = incumbent.schedule.clone().zip(method)
            && consider(vec![goal.candidate(schedule, method)], &Effort::deep(start + budget / 5))
                .is_break()
        {
            return;
        }
        let halfway = Instant::now() + budget.saturating_sub(start.elapsed()) / 2;
        let candidates = quick_candidates(goal, request.method.as_deref(), &Effort::deep(halfway));
        if consider(candidates, &effort).is_break() || request.method.is_some() {
            return;
        }
    }
    let only_sketches =
        request.sketch.is_some() || request.method.as_deref() == Some(sketch::METHOD);
    let wants_a_sketch =
        only_sketches || (request.method.is_none() && request.topology.nodes() > 1);
    if let Some(sketch) = wants_a_sketch.then(|| sketch_of(request)).flatten()
        && let Ok(sketched) = Sketched::new(request, &sketch)
    {
        // The rest is for compiling, and for the exact search.
        let share = budget.saturating_sub(start.elapsed()) / if only_sketches { 2 } else { 3 };
        let schedules = (solvers.sketch)(&sketched, Instant::now() + share);
        let candidates = goal.candidates(schedules, sketch::METHOD);
        if consider(candidates, &effort).is_break() || only_sketches {
            return;
        }
    }
    let effort = Effort { deadline: effort.deadline, ..Effort::QUICK };
    (solvers.exact)(request, start + budget, &mut |schedule, method| {
        consider(vec![goal.candidate(schedule, method)], &effort)
    });
}
