//! What the server knows: a plan for a class that no staged job covers, and how plans have done in
//! other jobs. Rank 0 asks its node's agent, and all go by the answer.

use collsynth_model::{PlanId, format_size};
use collsynth_proto::v1;
use collsynth_runtime::{Cached, digest};
use serde::{Deserialize, Serialize};

use super::machine::Machine;
use super::race::Times;
use super::session::{Session, Stop};
use super::staged::{Source, Staged, StagedPlan};
use crate::agent;
use crate::call::Class;
use crate::process::SETTINGS;

#[derive(Serialize, Deserialize)]
pub enum Known {
    Nothing,
    Banned,
    /// In an agent's own run.
    Slow,
    Raced(Times),
}

fn conditions(machine: &Machine, class: &Class) -> v1::Conditions {
    let software = format!("{} {}", machine.conditions(), machine.most_blocks);
    let mut calls = format!("{} up to {}", class.kind, format_size(class.size));
    if class.kind.sums() {
        calls += &format!(", {} {}", class.operator.name(), class.data_type.name());
    }
    if !class.whole_packs {
        calls += ", ragged";
    }
    v1::Conditions { software: digest(&[software.as_bytes()]), calls }
}

/// `None` leaves it to the ranks to make a plan.
pub fn offer(
    session: &mut Session,
    machine: &Machine,
    class: &Class,
) -> Result<Option<Staged>, Stop> {
    if !machine.has_agents() {
        return Ok(None);
    }
    let ask = || {
        let offer = agent::offer(v1::OfferPlanRequest {
            request: Some((&machine.request(class).ok()?).into()),
            conditions: Some(conditions(machine, class)),
            prefer_plans: SETTINGS.as_ref().is_ok_and(|settings| settings.prefer_plans),
            ..Default::default()
        })?;
        Some((offer.plan_id, offer.ranks, offer.refusal))
    };
    let Some((id, ranks, refusal)) = session.hear(0, || Ok(ask()))? else { return Ok(None) };
    if !refusal.is_empty() {
        return Ok(Some(Staged::Nccl(refusal)));
    }
    let fetch =
        || agent::plan_file(&id).filter(|file| PlanId::of(file).to_string() == id).ok_or(());
    let file = Cached::new("plans", &[id.as_bytes()]).get_or_make(fetch);
    let is_missing = session.objection(file.is_err().then(String::new))?.is_some();
    let (Ok(file), false) = (file, is_missing) else { return Ok(None) };
    Ok(Some(Staged::Plan(StagedPlan {
        name: format!("{id}.plan"),
        source: Source::Server(file),
        id: Some(id),
        new_rank: ranks.into_iter().map(|rank| rank as usize).collect(),
    })))
}

pub fn recall(
    session: &mut Session,
    machine: &Machine,
    plan: &v1::HeldPlan,
    class: &Class,
) -> Result<Known, Stop> {
    if !machine.members[0].has_agent {
        return Ok(Known::Nothing);
    }
    session.hear(0, || {
        let (plan, conditions) = (Some(plan.clone()), Some(conditions(machine, class)));
        let answer = agent::verdict(v1::GetVerdictRequest { plan, conditions }).unwrap_or_default();
        Ok(match answer.verdict.filter(v1::Verdict::is_sound) {
            _ if answer.banned => Known::Banned,
            Some(v1::Verdict { size, plan_us, nccl_us, .. }) => {
                Known::Raced(Times { size, plan_us, nccl_us, cached: true })
            }
            None if answer.ran_slowly => Known::Slow,
            None => Known::Nothing,
        })
    })
}

pub fn tell_of_race(machine: &Machine, plan_id: &str, class: &Class, times: Times) {
    let verdict = v1::Verdict {
        plan_id: plan_id.into(),
        conditions: Some(conditions(machine, class)),
        ran_on: machine.software_in_words.clone(),
        size: times.size,
        plan_us: times.plan_us,
        nccl_us: times.nccl_us,
        ..Default::default()
    };
    agent::note(v1::JobNews { verdicts: vec![verdict], ..Default::default() });
}
