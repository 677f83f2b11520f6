//! The stages of one decision, as one rank goes through them: the survey, the offer and the race.

use std::collections::hash_map::Entry;

use super::budget::Budget;
use super::fleet::{self, Known};
use super::machine::Machine;
use super::memory::Memory;
use super::plans::{self, Offer};
use super::session::{Session, Stop};
use super::staged::{Staged, note_lookup};
use super::{ARRIVAL_PATIENCE, Question, Team, gpu_of, race, ready};
use crate::ban;
use crate::chain::Relaxed;
use crate::comm::Route;
use crate::process::SETTINGS;

/// `staged` is for a tie. A communicator finds its own, and has no route for a class that is a tie's.
pub fn decide(
    team: &mut Team,
    question: &Question,
    staged: Option<Staged>,
) -> Result<Option<Route>, Stop> {
    let Question { comm, call, class, number, is_tied } = question;
    let (gpu, settings) = (gpu_of(comm), SETTINGS.as_ref().map_err(|_| Stop::Missed)?);
    let _relaxed = gpu.as_ref().map(|gpu| Relaxed::new(gpu));
    let current = gpu.clone().and_then(|gpu| gpu.select().map_err(|error| error.to_string()));

    let mut session = Session::new(&mut team.meeting, comm, team.groups, *number);
    let asked = current.as_ref().map(|_| format!("{class:?} {}", call.part_bytes()));
    let asked = session.share_within(ARRIVAL_PATIENCE, asked)?;
    let gpu = gpu.map_err(Stop::Communicator)?;
    if asked.iter().any(|other| *other != asked[0]) {
        return Err(Stop::Communicator("the ranks make different calls".into()));
    }
    let machine = match &mut team.machine {
        Some(machine) => &*machine,
        none => none.insert(Machine::survey(&mut session, gpu, settings)?),
    };
    let staged = staged.or_else(|| machine.find_staged(class));
    if machine.staged.is_some() {
        note_lookup(staged.is_some(), session.rank);
    }
    if !is_tied && matches!(staged, Some(Staged::Tied(..))) {
        return Ok(None);
    }

    // The plans of one node are small.
    let budget = if machine.nodes == 1 { &mut Budget::default() } else { &mut team.budget };
    let turn = team.offers.len();
    let key = (class.kind, class.root, class.size);
    // The server may refuse one type or operator, and not another.
    if machine.has_agents() && matches!(team.offers.get(&key), Some(Offer::Nccl(_))) {
        team.offers.remove(&key);
    }
    let offer = match team.offers.entry(key) {
        Entry::Occupied(known) => known.into_mut(),
        Entry::Vacant(new) => {
            new.insert(plans::offer(&mut session, machine, class, staged.as_ref(), budget, turn)?)
        }
    };
    try_offer(&mut session, machine, offer, question, budget, &mut team.memory).map(Some)
}

fn try_offer(
    session: &mut Session,
    machine: &Machine,
    offer: &mut Offer,
    Question { call, class, .. }: &Question,
    budget: &mut Budget,
    memory: &mut Option<Memory>,
) -> Result<Route, Stop> {
    let settings = SETTINGS.as_ref().map_err(|_| Stop::Missed)?;
    let on_nccl = |reason: String| Route { reason: reason.into(), ..Route::default() };
    let candidate = match offer {
        Offer::Plan(candidate) => candidate,
        Offer::Nccl(reason) => return Ok(on_nccl(reason.clone())),
    };
    if let Some(reason) = candidate.objection(class, settings.prefer_plans) {
        return Ok(on_nccl(reason));
    }

    let (plan_id, verdicts) =
        (Some(candidate.id.clone()), race::verdicts(machine, &candidate.content, class));
    let lost = |times| Route {
        plan_id: plan_id.clone(),
        times,
        ..on_nccl("the plan was not 10% faster in the race".into())
    };
    let mut times = if settings.prefer_plans { None } else { race::recall(session, &verdicts)? };
    let id = candidate.id.clone();
    let tell = |session: &Session, times| {
        if session.rank == 0 {
            fleet::tell_of_race(machine, &id, class, times);
        }
    };
    match fleet::recall(session, machine, &candidate.held(), class)? {
        Known::Banned => return Ok(Route { plan_id, ..on_nccl(ban::REASON.into()) }),
        Known::Nothing => times.iter().for_each(|&own| tell(session, own)),
        _ if settings.prefer_plans || times.is_some() => {}
        Known::Slow => {
            let reason = "an agent measured the plan as slower than NCCL is predicted to be";
            return Ok(Route { plan_id, ..on_nccl(reason.into()) });
        }
        Known::Raced(elsewhere) => times = Some(elsewhere),
    }
    if times.is_some_and(|times| !times.plan_wins()) {
        return Ok(lost(times));
    }
    if let Some(reason) = session.objection(budget.race(machine.members.len()).err())? {
        return Ok(on_nccl(reason));
    }
    let memory = Memory::set_up(memory, session, machine)?;
    let trial = race::Trial::new(call, machine);
    let ready = ready::prepare(session, memory, machine, candidate, class, &trial)?;
    let is_timed = !settings.prefer_plans && times.is_none();
    if let Some(measured) = race::run(session, memory, machine, &ready, &trial, is_timed)? {
        tell(session, measured);
        times = Some(race::remember(session, &verdicts, measured)?);
    }
    if times.is_some_and(|times| !times.plan_wins()) {
        return Ok(lost(times));
    }
    ready.permit.watch_for_bans();
    Ok(Route { plan: Some(ready.into()), plan_id, times, ..Route::default() })
}
