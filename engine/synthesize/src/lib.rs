//! Finds plans. The quick stage always has an answer, and the deep stage improves on it until its
//! budget ends. `docs/synthesis.md` explains the methods.
//!
//! Internal to collsynth: this interface may change in any release.

mod candidate;
mod effort;
pub mod exact;
mod judge;
mod quick;
mod refine;
mod sketch;
mod torch;
mod tune;
mod waves;

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use collsynth_bound::Limit;
pub use collsynth_bound::{Bound, bandwidth_bound};
use collsynth_compile::CompileError;
use collsynth_model::{Kind, Plan, Program, Request, Runtime, Schedule, Sketch};
use collsynth_simulate::{SimulateError, simulate};
use collsynth_verify::{Fault, Verified, verify};

use candidate::Goal;
use effort::Effort;
use judge::Incumbent;
use sketch::Sketched;

/// Rises whenever the methods or the simulator change, so that cached plans get another search.
pub const ENGINE_VERSION: u32 = 1;

/// A plan within this factor of its bound is not searched further.
const FINISHED: f64 = 1.01;

#[derive(Debug, thiserror::Error)]
pub enum SynthesisError {
    #[error("unknown method `{0}`: choose {methods}", methods = methods().collect::<Vec<_>>().join(", "))]
    UnknownMethod(String),
    #[error("only `solve` can synthesize {0}")]
    NeedsExactSearch(String),
    #[error("the method `{0}` has no plan for this collective on this topology")]
    MethodDoesNotFit(String),
    #[error("the method `{0}` cannot obey a sketch: leave out one of the two")]
    IgnoresSketch(String),
    #[error("the runtime `{0}` has no {1}")]
    NotInRuntime(Runtime, Kind),
    #[error("no plan was found within the limits of the runtime `{0}` on blocks and steps")]
    BeyondLimits(Runtime),
    #[error("the sketch is impossible: {0}")]
    Sketch(sketch::Impossible),
    #[error("the program is for another collective, or another placement, than the request")]
    OtherRequest,
    #[error("the program cannot be a plan: {0}")]
    Lacks(&'static str),
    #[error(transparent)]
    Compile(#[from] CompileError),
    #[error(transparent)]
    Simulate(#[from] SimulateError),
    #[error("the program is wrong: {0}")]
    Wrong(Fault),
}

impl From<Fault> for SynthesisError {
    fn from(cause: Fault) -> Self {
        Self::Wrong(cause)
    }
}

impl From<sketch::Impossible> for SynthesisError {
    fn from(cause: sketch::Impossible) -> Self {
        Self::Sketch(cause)
    }
}

impl SynthesisError {
    /// Whether the request itself is at fault, so that asking again is no use.
    pub fn is_bad_request(&self) -> bool {
        use SynthesisError::*;
        matches!(
            self,
            UnknownMethod(_)
                | NeedsExactSearch(_)
                | MethodDoesNotFit(_)
                | IgnoresSketch(_)
                | NotInRuntime(..)
                | BeyondLimits(_)
                | Sketch(_)
                | OtherRequest
        )
    }
}

/// The names that `Request::method` may have.
pub fn methods() -> impl Iterator<Item = &'static str> {
    quick::METHODS.iter().chain([&sketch::METHOD]).chain(exact::METHODS).copied()
}

/// Refuses what no method will take, without searching.
pub fn check_method(request: &Request) -> Result<(), SynthesisError> {
    if !Kind::STANDARD.contains(&request.collective.kind()) {
        return Err(SynthesisError::NeedsExactSearch(request.collective.name().into()));
    }
    if !request.runtime.runs(request.collective.kind()) {
        return Err(SynthesisError::NotInRuntime(request.runtime, request.collective.kind()));
    }
    if let Some(sketch) = &request.sketch {
        Sketched::new(request, sketch)?;
    }
    match &request.method {
        Some(name) if !methods().any(|known| known == name) => {
            Err(SynthesisError::UnknownMethod(name.clone()))
        }
        Some(name) if name != sketch::METHOD && request.sketch.is_some() => {
            Err(SynthesisError::IgnoresSketch(name.clone()))
        }
        Some(name) if name == sketch::METHOD => match sketch_of(request) {
            Some(_) => Ok(()),
            None => Err(SynthesisError::MethodDoesNotFit(name.clone())),
        },
        Some(name) if names_a_solver(request) && request.topology.gpus() > exact::MAX_GPUS => {
            Err(SynthesisError::MethodDoesNotFit(name.clone()))
        }
        _ => Ok(()),
    }
}

/// The first plan for a request. The same request always gets the same one.
///
/// A request that names a solver starts from the plainest plan, which the deep stage replaces
/// with the solver's.
pub fn quick(request: &Request) -> Result<Verified<Plan>, SynthesisError> {
    check_method(request)?;
    let goal = Goal::new(request);
    let effort = if names_a_solver(request) { Effort::LEAST } else { Effort::QUICK };
    let only = request.method.as_deref().filter(|_| !names_a_solver(request));
    let candidates = match &request.sketch {
        Some(sketch) => {
            goal.candidates(Sketched::new(request, sketch)?.greedy(), sketch::GREEDY_METHOD)
        }
        None => quick::candidates(&goal, only, &effort),
    };
    if let Some(method) = only.filter(|_| candidates.is_empty()) {
        return Err(SynthesisError::MethodDoesNotFit(method.into()));
    }
    let plan = judge::best(&goal, candidates, &effort, f64::INFINITY)?;
    judge::prove(plan.ok_or(SynthesisError::BeyondLimits(request.runtime))?)
}

/// The best plan of each quick method that the request leaves open.
pub fn each_quick_method(request: &Request) -> impl Iterator<Item = Verified<Plan>> {
    quick::METHODS.iter().filter(|_| request.method.is_none()).filter_map(|&method| {
        let plan = quick(&Request { method: Some(method.into()), ..request.clone() }).ok()?;
        verify(Plan { request: request.clone(), ..plan.into_inner() }).ok()
    })
}

fn names_a_solver(request: &Request) -> bool {
    request.method.as_deref().is_some_and(|method| !quick::METHODS.contains(&method))
}

fn sketch_of(request: &Request) -> Option<Sketch> {
    request.sketch.clone().or_else(|| sketch::derive(request))
}

/// Whether the deep stage has nothing left to gain.
pub fn is_finished(plan: &Plan) -> bool {
    // Only the MILP stages heed a sketch's policy in full.
    plan.predicted_us <= plan.bound_us * FINISHED
        && plan.method != sketch::GREEDY_METHOD
        && !plan.is_stand_in()
}

/// Searches until the budget ends or nothing is left to try, and reports each better plan.
pub fn deep(
    incumbent: &Verified<Plan>,
    budget: Duration,
    on_better: &mut dyn FnMut(Verified<Plan>),
) {
    if budget.is_zero() || is_finished(incumbent) {
        return;
    }
    let request = &incumbent.request;
    let start = Instant::now();
    let goal = Goal::new(request);
    let mut best = Incumbent::new(incumbent);
    let mut consider = |candidates, effort: &Effort| {
        let found = judge::best(&goal, candidates, effort, best.to_beat_us()).ok().flatten();
        // A solver's allreduce may add in an order that the cache does not take.
        if let Some(plan) = found.and_then(|plan| judge::prove(plan).ok()) {
            let new = Incumbent::new(&plan);
            if best.yields_to(&new) {
                best = new;
                on_better(plan);
            }
        }
        if best.time_us <= goal.limit.time_us * FINISHED {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };

    let effort = Effort::deep(start + budget);
    if !names_a_solver(request) && request.sketch.is_none() {
        let candidates =
            quick::candidates(&goal, request.method.as_deref(), &Effort::deep(start + budget / 2));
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
        let candidates = goal.candidates(sketched.solve(Instant::now() + share), sketch::METHOD);
        if consider(candidates, &effort).is_break() || only_sketches {
            return;
        }
    }
    let effort = Effort { deadline: effort.deadline, ..Effort::QUICK };
    exact::improve(request, start + budget, &mut |schedule, method| {
        consider(vec![goal.candidate(schedule, method)], &effort)
    });
}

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
    judge::prove(price_program(request, program, method)?)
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
    if request.runtime == Runtime::Torch {
        return Err(SynthesisError::Lacks("PyTorch runs schedules, and a program has none"));
    }
    let prediction = simulate(&program, &request.topology, request.size, request.runtime)?;
    Ok(Limit::of(request).plan(request, program, method, prediction.time_us))
}
