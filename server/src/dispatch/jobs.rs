//! Creating a job: from its spec to its bindings.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use collsynth_model::PlanId;
use collsynth_proto::job::{parts_of, used_plan};
use collsynth_proto::v1;
use collsynth_store::{Demand, Entry, NewJob, NewRun, Registered};
use itertools::Itertools;
use tokio::time::{Instant, timeout_at};
use tonic::{Code, Status};
use tracing::Instrument;

use super::agents::{USUAL_RUN_TIME, check_gpu, spans_nodes};
use super::groups::{self, Resolved, Wish, absence, fallback};
use super::spec;
use super::ties::TieWish;
use crate::arguments::{check_name, duration};
use crate::errors::{self, invalid, of_store};
use crate::{LONGEST_CALL, Shared, messages};

const DAY: Duration = Duration::from_secs(24 * 3600);
const USUAL_WAIT: Duration = Duration::from_secs(30);
/// A quarter of the call's time, up to this, is kept for storing the job and answering.
const TIME_TO_ANSWER: Duration = Duration::from_secs(2);

type Nodes = HashMap<String, Registered>;

/// A job whose requests are in the cache or in the queue.
struct Entered {
    /// One for each request.
    entries: Vec<Result<Entry, v1::Failure>>,
    /// One for each binding.
    wishes: Vec<Result<Wish, v1::Failure>>,
    ties: Vec<TieWish>,
}

impl Shared {
    pub async fn create_job(
        self: &Arc<Self>,
        call: v1::CreateJobRequest,
        caller: i64,
        team: &str,
        time_left: Option<Duration>,
    ) -> Result<v1::Job, Status> {
        let time_left = time_left.map_or(LONGEST_CALL, |left| left.min(LONGEST_CALL));
        let deadline = Instant::now() + time_left - TIME_TO_ANSWER.min(time_left / 4);
        let wait_until = deadline.min(
            Instant::now()
                + duration("wait", call.wait, USUAL_WAIT, Duration::MAX)?.min(LONGEST_CALL),
        );
        let (id, demand) = (call.id.as_str(), self.demand(self.budget(call.budget)?, caller));
        check_name("job", id)?;
        let spec = call.spec.ok_or_else(|| invalid("the spec is missing"))?;
        let lifetime = duration("lifetime", spec.lifetime, 7 * DAY, 365 * DAY)?;
        if lifetime < Duration::from_secs(1) {
            return Err(invalid("the lifetime must be at least 1 s"));
        }
        let empty = spec::empty_bindings(&spec, self.limits.ranks)?;

        // Another call may fix the job first, or a chosen plan or a node may change before it is held.
        while !self.store.has_job(id, &spec).await.map_err(of_store)? {
            let nodes = self.nodes_of(&spec).await?;
            let staging = staging(&spec, &nodes);
            let mut bindings = empty.clone();
            // This goes on past the deadline, so that later jobs get the plans.
            let entering =
                self.clone().enter_job(spec.clone(), empty.clone(), nodes.clone(), demand);
            match timeout_at(deadline, tokio::spawn(entering.in_current_span())).await {
                Ok(entered) => {
                    let Entered { entries, wishes, ties } = entered.map_err(errors::panicked)??;
                    let plans = self.first_plans(entries, wait_until).await?;
                    for (binding, wish) in bindings.iter_mut().zip(wishes) {
                        let found = wish.and_then(|wish| Ok((plans[wish.request].clone()?, wish)));
                        bind(binding, found.map(|(plan, wish)| (plan, wish.group_ranks)), &spec);
                    }
                    for tie in ties {
                        plans[tie.request]
                            .iter()
                            .for_each(|plan| tie.bind(plan, &spec, &mut bindings));
                    }
                }
                Err(_) => {
                    bindings.iter_mut().for_each(|binding| binding.fallback = Some(too_late()))
                }
            }
            let used = bindings.iter().filter_map(|binding| {
                Some((binding, used_plan(binding)?.0.parse::<PlanId>().ok()?))
            });
            let plans: BTreeSet<_> = used.clone().map(|(_, plan)| plan).collect();
            let runs = if spec.measure { runs(&spec, used) } else { Vec::new() };
            tracing::info!(job = id, ranks = spec.ranks.len(), plans = plans.len(), "fixing");
            let wirings = nodes.values().collect();
            let job = NewJob {
                id,
                team,
                spec: &spec,
                bindings,
                plans,
                nodes: staging,
                wirings,
                runs,
                lifetime,
            };
            self.store.fix_job(job).await.map_err(of_store)?;
        }
        self.store.job(id).await.map_err(of_store)
    }

    async fn nodes_of(&self, spec: &v1::JobSpec) -> Result<Nodes, Status> {
        let names = spec.ranks.iter().map(|place| place.node.as_str()).unique().collect_vec();
        let nodes = self.store.registered(&names).await.map_err(of_store)?;
        let nodes: Nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
        for v1::Place { node, gpu } in &spec.ranks {
            if let Some(known) = nodes.get(node).filter(|known| !known.silent) {
                check_gpu(known, *gpu)?;
            }
        }
        Ok(nodes)
    }

    async fn enter_job(
        self: Arc<Self>,
        spec: v1::JobSpec,
        bindings: Vec<v1::Binding>,
        nodes: Nodes,
        demand: Demand,
    ) -> Result<Entered, Status> {
        let (runtime, shared) = (spec::runtime(&spec)?, self.clone());
        let resolve = move || Ok(groups::resolve(&spec, runtime, &bindings, &nodes, &shared));
        let Resolved { requests, wishes, ties } = self.compute(resolve).await?;
        let mut entries = Vec::new();
        for request in &requests {
            entries.push(match self.enter_resolved(request, demand).await {
                Err(status) if status.code() == Code::Unavailable => return Err(status),
                Err(status) => Err(fallback("NO_PLAN", status.message())),
                Ok(entry) => Ok(entry).inspect(|entry| self.count_request(entry)),
            });
        }
        Ok(Entered { entries, wishes, ties })
    }

    async fn first_plans(
        &self,
        entries: Vec<Result<Entry, v1::Failure>>,
        wait_until: Instant,
    ) -> Result<Vec<Result<v1::PlanSummary, v1::Failure>>, Status> {
        let missing = entries.iter().flatten().filter(|entry| entry.plan.is_none());
        let missing = missing.map(Entry::key).collect_vec();
        for &key in &missing {
            match timeout_at(wait_until, self.wait_for_plan(key)).await {
                Ok(Err(status)) if status.code() == Code::Unavailable => return Err(status),
                Ok(_) => (),
                Err(_) => break,
            }
        }
        let newer = self.store.entries(&missing).await.map_err(of_store)?;
        let keys = entries.iter().flatten().map(Entry::key).collect_vec();
        let winners = self.store.winners(&keys).await.map_err(of_store)?;
        let evicted = || fallback("NO_PLAN", errors::evicted().message());
        let plans = entries.into_iter().map(|entry| match entry? {
            // A race outranks the prediction. Only the job will know its own conditions.
            entry if winners.contains_key(&entry.key()) => Ok(v1::PlanSummary {
                use_nccl: false,
                ..messages::plan(winners[&entry.key()].clone())
            }),
            entry if entry.plan.is_some() => plan_of(entry),
            entry => plan_of(newer.get(&entry.key()).ok_or_else(evicted)?.clone()),
        });
        Ok(plans.collect())
    }
}

fn too_late() -> v1::Failure {
    fallback("DEADLINE", "no plan was ready in time")
}

fn plan_of(entry: Entry) -> Result<v1::PlanSummary, v1::Failure> {
    errors::check_has_hope(&entry).map_err(|status| fallback("NO_PLAN", status.message()))?;
    entry.plan.map(messages::plan).ok_or_else(too_late)
}

fn bind(
    binding: &mut v1::Binding,
    found: Result<(v1::PlanSummary, Vec<u32>), v1::Failure>,
    spec: &v1::JobSpec,
) {
    match found {
        Ok((plan, group_ranks)) => {
            binding.fallback = (plan.use_nccl && !spec.prefer_plans).then(|| {
                fallback(
                    "NCCL_IS_AS_GOOD",
                    "the plan is not predicted to beat NCCL by more than the model's error",
                )
            });
            (binding.plan, binding.group_ranks) = (Some(plan), group_ranks);
        }
        Err(failure) => binding.fallback = Some(failure),
    }
}

fn staging(spec: &v1::JobSpec, nodes: &Nodes) -> Vec<(v1::Staging, Vec<u32>)> {
    let mut gpus = BTreeMap::<_, Vec<_>>::new();
    for place in &spec.ranks {
        gpus.entry(&place.node).or_default().push(place.gpu);
    }
    let staging = gpus.into_iter().map(|(node, gpus)| {
        let (state, message) = match absence(node, nodes.get(node)) {
            Some(absence) => (v1::StagingState::NotNeeded, absence.message),
            None => (v1::StagingState::Waiting, String::new()),
        };
        (v1::Staging { node: node.clone(), state: state.into(), message }, gpus)
    });
    staging.collect()
}

/// One for each plan on each set of GPUs, and one refusal for each plan that spans nodes.
fn runs<'a>(
    spec: &v1::JobSpec,
    used: impl Iterator<Item = (&'a v1::Binding, PlanId)>,
) -> Vec<NewRun> {
    let runs = used.map(|(binding, plan)| {
        let (_, group, _) = parts_of(spec, binding).expect("it was made from this spec");
        let place = |rank: u32| &spec.ranks[group.ranks[rank as usize] as usize];
        let nodes = (0..group.ranks.len() as u32).map(|rank| &place(rank).node).unique().count();
        let gpus = binding
            .group_ranks
            .iter()
            .map(|&rank| place(rank).gpu)
            .filter(|_| nodes == 1)
            .collect();
        let refusal = (nodes > 1).then(|| spans_nodes(nodes));
        NewRun { node: place(0).node.clone(), plan, gpus, timeout: USUAL_RUN_TIME, refusal }
    });
    let place = |run: &NewRun| run.refusal.is_none().then(|| (run.node.clone(), run.gpus.clone()));
    runs.unique_by(|run| (run.plan, place(run))).collect()
}
