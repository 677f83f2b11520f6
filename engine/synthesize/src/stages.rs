//! The quick stage and the deep stage. Each gives the methods their turns, and runs the search.

use std::time::{Duration, Instant};

use collsynth_model::{Kind, Plan, Request, Schedule, Sketch};
use collsynth_renumber::{canonical_request, permuted_program, permuted_schedule};
use collsynth_target::bound::Limit;
use collsynth_target::{
    MOST_TRANSFERS, Pricing, Target, TargetError, check_transfers, has_legs, prove, target_of,
};
use collsynth_verify::{Verified, verify};

use crate::SynthesisError;
use crate::methods::{Given, Lockstep, METHODS, Method, Overlay, Rails};
use crate::search::{Effort, Ending, Found, Search, Trace};

/// A plan within this factor of its bound is not searched further.
const FINISHED: f64 = 1.01;

/// Refuses what none of `methods` will take, without searching.
pub fn check(methods: &[&dyn Method], request: &Request) -> Result<(), SynthesisError> {
    if !Kind::STANDARD.contains(&request.collective.kind()) {
        return Err(SynthesisError::NeedsExactSearch(request.collective.name().into()));
    }
    if request.collective.is_in_lockstep() && !Lockstep.takes(request) {
        return Err(SynthesisError::NotInLockstep);
    }
    target_of(request.runtime).admit(request)?;
    if let Some(sketch) = &request.sketch {
        crate::sketch::Sketched::new(request, sketch)?;
    }
    if let Some(name) = request.method.clone() {
        let Some(method) = methods.iter().find(|method| method.name() == name) else {
            let known = methods.iter().map(|method| method.name()).collect();
            return Err(SynthesisError::UnknownMethod { name, known });
        };
        if request.sketch.is_some() && !method.obeys_sketches() {
            return Err(SynthesisError::IgnoresSketch(name));
        }
        if !takes(*method, request) {
            return Err(SynthesisError::MethodDoesNotFit(name));
        }
    }
    Ok(())
}

/// The first plan for a request. The same request always gets the same one.
///
/// A request that names a solver gets the plainest plan, which the deep stage replaces.
pub fn quick(request: &Request) -> Result<Verified<Plan>, SynthesisError> {
    quick_with_trace(request).map(|(plan, _)| plan)
}

pub fn quick_with_trace(request: &Request) -> Result<(Verified<Plan>, Trace), SynthesisError> {
    first_plan(request, target_of(request.runtime), Effort::QUICK)
}

pub(crate) fn first_plan(
    request: &Request,
    target: &dyn Target,
    effort: Effort,
) -> Result<(Verified<Plan>, Trace), SynthesisError> {
    let named = METHODS.iter().find(|method| request.method.as_deref() == Some(method.name()));
    let asked = Request { method: named.map(|method| method.name().into()), ..request.clone() };
    let effort = if asked.method == request.method { effort } else { Effort::LEAST };
    check(METHODS, &asked)?;
    // A GPU has too few blocks for all the peers of a large cluster, so chunks are relayed there too.
    if !(has_legs(request, target) && Rails.takes(request)) {
        check_transfers(request, MOST_TRANSFERS, || Overlay::thinned(&request.topology).hops)?;
    }

    let pricing = Pricing::new(request, target);
    let search_as = |request: &Request, is_renumbered| {
        // A bound takes long to find, and only another numbering needs another.
        let limit = if is_renumbered { Limit::of(request, target) } else { pricing.limit.clone() };
        let mut search = Search::new(Pricing { request, target, limit }, effort);
        search.is_renumbered = is_renumbered;
        let has_turn = |method: &&&dyn Method| has_turn(**method, request);
        METHODS.iter().filter(has_turn).for_each(|&method| method.offer(&mut search));
        if let (Some(name), false) = (&request.method, search.has_offers()) {
            return Err(SynthesisError::MethodDoesNotFit(name.clone()));
        }
        Ok((search.best()?, search.trace))
    };

    if !named.is_some_and(|method| method.joins_parts())
        && let Some((renumbered, original)) = canonical_request(&asked)
        && !is_numbered_alike(&renumbered, request)
        && let (Some(best), mut trace) = search_as(&renumbered, true)?
        && let Some(best) = numbered_back(best, &original, &pricing, effort, &mut trace)?
    {
        return Ok((prove(best.into_plan(&pricing))?, trace));
    }
    let (best, trace) = search_as(&asked, false)?;
    let best = best.ok_or(SynthesisError::BeyondLimits(request.runtime, target.limits()))?;
    Ok((prove(best.into_plan(&pricing))?, trace))
}

fn is_numbered_alike(one: &Request, other: &Request) -> bool {
    let route = |it: &Request, (from, to)| {
        it.topology.route(from, to).map(|it| (it.bandwidth, it.uses.len()))
    };
    let mut pairs = itertools::iproduct!(0..one.topology.gpus(), 0..one.topology.gpus());
    one.collective == other.collective && pairs.all(|pair| route(one, pair) == route(other, pair))
}

/// Where a message spans parts that are no neighbours in the caller's numbering, the schedule is
/// compiled again.
fn numbered_back(
    found: Found,
    original: &[usize],
    pricing: &Pricing,
    effort: Effort,
    trace: &mut Trace,
) -> Result<Option<Found>, TargetError> {
    let schedule = found.schedule.as_ref().map(|it| permuted_schedule(it, original));
    if let Some(program) = permuted_program(&found.program, original) {
        let prediction = pricing.predict(&program)?;
        return Ok(Some(Found { schedule, program, prediction, ..found }));
    }
    trace.lines.push("its messages span parts, so it is compiled again for these numbers".into());
    let mut search = Search::new(Pricing::new(pricing.request, pricing.target), effort);
    search.add(&Given, schedule);
    let best = search.best()?.map(|best| Found { method: found.method, ..best });
    trace.lines.append(&mut search.trace.lines);
    Ok(best)
}

fn has_turn(method: &dyn Method, request: &Request) -> bool {
    let is_wanted = match (&request.method, &request.sketch) {
        (Some(name), _) => name == method.name(),
        (None, Some(_)) => method.obeys_sketches(),
        (None, None) => method.is_worthwhile(request),
    };
    is_wanted && takes(method, request)
}

fn takes(method: &dyn Method, request: &Request) -> bool {
    method.is_for_lockstep() == request.collective.is_in_lockstep() && method.takes(request)
}

/// Reports the best plan of each quick method that the request leaves open. Returns a line for each
/// fault of collsynth's own.
pub fn runners_up(request: &Request, on_plan: &mut dyn FnMut(Verified<Plan>)) -> Vec<String> {
    let mut faults = Vec::new();
    for name in METHODS.iter().map(|method| method.name()).filter(|_| request.method.is_none()) {
        let found = quick(&Request { method: Some(name.into()), ..request.clone() })
            .and_then(|plan| Ok(prove(Plan { request: request.clone(), ..plan.into_inner() })?));
        match found {
            Ok(plan) => on_plan(plan),
            Err(error) if error.is_bad_request() => {}
            Err(error) => faults.push(format!("{name}: {error}")),
        }
    }
    faults
}

/// Compiles, verifies and prices one schedule of the request's collective.
pub fn plan_schedule(
    request: &Request,
    schedule: Schedule,
    method: &str,
) -> Result<Verified<Plan>, SynthesisError> {
    let mut search = Search::new(Pricing::new(request, target_of(request.runtime)), Effort::LEAST);
    search.keeps_schedules = true;
    Ok(verify(compile_given(search, schedule, method)?).map_err(TargetError::from)?)
}

pub(crate) fn compile_given(
    mut search: Search,
    schedule: Schedule,
    method: &str,
) -> Result<Plan, SynthesisError> {
    let Pricing { request, target, .. } = search.pricing;
    if schedule.collective != request.collective {
        return Err(TargetError::OtherRequest.into());
    }
    collsynth_compile::check(&schedule, &request.topology).map_err(TargetError::from)?;
    search.add(&Given, [schedule]);
    let best =
        search.best()?.ok_or(SynthesisError::BeyondLimits(request.runtime, target.limits()))?;
    Ok(Found { method: method.into(), ..best }.into_plan(&search.pricing))
}

/// Whether the deep stage has nothing left to gain.
pub fn is_finished(plan: &Plan) -> bool {
    plan.predicted_us <= plan.bound_us * FINISHED
        && plan.method != Sketch::GREEDY_METHOD
        && !plan.is_stand_in()
}

/// Searches until the budget ends or nothing is left to try, and reports each better plan.
pub fn deep_with(
    methods: &[&dyn Method],
    incumbent: &Verified<Plan>,
    budget: Duration,
    on_better: &mut dyn FnMut(Verified<Plan>),
) -> Trace {
    if budget.is_zero() || is_finished(incumbent) {
        let ending = if budget.is_zero() { Ending::OutOfTime } else { Ending::AtBound };
        return Trace { ending, ..Trace::default() };
    }
    let (request, start) = (&incumbent.request, Instant::now());
    let pricing = Pricing::new(request, target_of(request.runtime));
    let mut search = Search::new(pricing, Effort::deep(start + budget / 5));
    search.improve_on(incumbent, on_better);

    // The first plan gets its best program first, or a worse schedule could win by tuning alone.
    let own = METHODS.iter().find(|method| method.name() == incumbent.method);
    if let (Some(&method), Some(schedule), false) =
        (own, &incumbent.schedule, incumbent.is_stand_in())
    {
        search.add(method, [schedule.clone()]);
        _ = search.publish_best();
    }
    search.effort.deadline = Some(start + budget);
    let (quick, solvers): (Vec<_>, Vec<_>) = (methods.iter().copied())
        .filter(|&method| has_turn(method, request))
        .partition(|method| METHODS.iter().any(|ours| ours.name() == method.name()));
    for turn in std::iter::once(&quick[..]).chain(solvers.chunks(1)) {
        if search.is_over() {
            break;
        }
        turn.iter().for_each(|method| method.offer(&mut search));
        _ = search.publish_best();
    }
    search.trace
}
