//! Which plan a running job should race, and what earlier races say about it.

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::{PlanId, Request};
use collsynth_proto::v1;
use collsynth_store::{Contender, Entry};
use tonic::{Code, Status};

use crate::Shared;
use crate::errors::{self, invalid, of_store};

const FIRST_PLAN_WAIT: Duration = Duration::from_secs(5);
/// A race can cost one job the gain of a plan that has won. So a further plan gets one only if it is
/// predicted to be this much faster than all that have had theirs.
const PROMISE: f64 = 1.05;

impl Shared {
    pub async fn offer_plan(
        self: &Arc<Self>,
        call: v1::OfferPlanRequest,
        caller: i64,
    ) -> Result<v1::OfferPlanResponse, Status> {
        let conditions = checked(call.conditions)?;
        let message = call.request.ok_or_else(|| invalid("the request is missing"))?;
        let ((request, _), shared) = (self.resolve(message).await?, self.clone());
        let renumber = move || {
            let Request { topology, collective, size, .. } = request;
            let root = collective.kind().has_root().then(|| collective.root());
            let numbering = shared.numberings.of(&topology, root);
            let request = numbering.request(collective.kind(), size).map_err(invalid)?;
            Ok((request, numbering.group_ranks.clone()))
        };
        let (request, ranks) = self.compute(renumber).await?;
        let mut entry =
            self.enter_resolved(&request, self.demand(self.budget(None)?, caller)).await?;
        self.count_request(&entry);
        if entry.plan.is_none() && call.wait {
            _ = tokio::time::timeout(FIRST_PLAN_WAIT, self.wait_for_plan(entry.key())).await;
            entry = self.entry(entry.key()).await?;
        }
        let choice = match (errors::check_has_hope(&entry), &entry) {
            (Err(status), _) if status.code() == Code::FailedPrecondition => {
                Err("every plan for it is banned".into())
            }
            (_, Entry { plan: None, .. }) => return Ok(v1::OfferPlanResponse::default()),
            (_, Entry { plan: Some(plan), pinned, .. }) if *pinned || call.prefer_plans => {
                Ok(plan.id())
            }
            _ => choose(&self.store.contenders(entry.key(), &conditions).await.map_err(of_store)?),
        };
        Ok(match choice {
            Ok(id) => {
                self.usage().fetched.insert(id);
                v1::OfferPlanResponse { plan_id: id.to_string(), ranks, refusal: String::new() }
            }
            Err(refusal) => v1::OfferPlanResponse { refusal, ..Default::default() },
        })
    }

    pub async fn verdict(
        &self,
        call: v1::GetVerdictRequest,
    ) -> Result<v1::GetVerdictResponse, Status> {
        let conditions = checked(call.conditions)?;
        let plan = call.plan.filter(v1::HeldPlan::is_sound);
        let plan = plan.ok_or_else(|| invalid("the plan needs a whole id"))?;
        let id = plan.id.parse().map_err(invalid)?;
        Ok(v1::GetVerdictResponse {
            banned: !self.store.banned_among(&[&plan]).await.map_err(of_store)?.is_empty(),
            verdict: self.store.verdict_of_plan(id, &conditions).await.map_err(of_store)?,
            ran_slowly: self.store.ran_slowly(id).await.map_err(of_store)?,
        })
    }
}

fn checked(conditions: Option<v1::Conditions>) -> Result<v1::Conditions, Status> {
    let conditions = conditions.filter(v1::Conditions::is_sound);
    conditions.ok_or_else(|| invalid("the conditions are missing or malformed"))
}

/// A plan, or why NCCL is better. `plans` has the best by prediction first.
fn choose(plans: &[Contender]) -> Result<PlanId, String> {
    let (tried, untried): (Vec<_>, Vec<_>) =
        plans.iter().partition(|plan| plan.won.is_some() || plan.ran_slowly);
    let is_promising = |plan: &&&Contender| {
        tried.iter().all(|tried| plan.predicted_us * PROMISE <= tried.predicted_us)
            && plan.predicted_nccl_us.is_none_or(|nccl_us| plan.predicted_us <= nccl_us)
    };
    let winners = tried.iter().filter(|plan| plan.won == Some(true));
    let fastest = winners.max_by(|a, b| a.gain.unwrap_or(0.0).total_cmp(&b.gain.unwrap_or(0.0)));
    match untried.first().filter(is_promising).or(fastest) {
        Some(plan) => Ok(PlanId(plan.id)),
        None if tried.is_empty() => Err("the server's plan is predicted to be slower".into()),
        None => Err("the server's plans were measured, and none was 10% faster".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_measured_outranks_what_is_predicted() {
        // Each plan has its predicted time as its id. NCCL is predicted to take 100.
        let chosen = |plans: &[(u8, Option<f64>)]| {
            let contender = |&(us, gain): &(u8, Option<f64>)| Contender {
                id: [us; 32],
                predicted_us: us.into(),
                predicted_nccl_us: Some(100.0),
                won: gain.map(|gain| gain >= 1.1),
                gain,
                ran_slowly: false,
            };
            choose(&Vec::from_iter(plans.iter().map(contender))).ok().map(|id| id.0[0])
        };
        assert_eq!(chosen(&[(50, None), (60, None)]), Some(50));
        assert_eq!(chosen(&[(120, None)]), None);
        assert_eq!(chosen(&[(120, Some(1.3))]), Some(120));
        assert_eq!(chosen(&[(50, Some(0.9)), (60, None)]), None);
        assert_eq!(chosen(&[(40, Some(0.9)), (50, Some(1.2)), (60, Some(1.5))]), Some(60));
        assert_eq!(chosen(&[(49, None), (50, Some(1.2))]), Some(50));
        assert_eq!(chosen(&[(40, None), (50, Some(1.2))]), Some(40));
    }
}
