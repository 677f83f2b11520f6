//! One task, from its start to its end.

use std::time::Duration;

use anyhow::ensure;
use collsynth_model::RequestKey;
use collsynth_proto::decode_plan;
use collsynth_store::{Author, Candidate, Error, Published, Reason, Result, Stage, Task, Work};
use collsynth_synthesize::{ENGINE_VERSION, is_finished};
use collsynth_verify::verify;
use tokio::time::{Instant, sleep, timeout_at};

use crate::frame::{Finding, Order};
use crate::solver::Solver;
use crate::{PRICER, Worker};

/// How long a search may overrun its budget before it is killed.
const OVERRUN: Duration = Duration::from_secs(3);
const CANCEL_POLL: Duration = Duration::from_millis(500);

enum Ending {
    Finished {
        searched: Duration,
        at_bound: bool,
    },
    Failed(Reason, String),
    Unwanted,
    /// The worker is stopping, or the task must start again.
    HandBack,
}

impl Worker {
    #[tracing::instrument(name = "synthesis", skip_all, fields(key = %format!("{:.12}", task.key), stage = ?task.stage))]
    pub(crate) async fn run(&self, task: Task) -> Result<()> {
        match self.store.reprice(task.key, PRICER).await {
            Err(Error::NotFound(_)) => return Ok(()),
            repriced => repriced?,
        }
        let Some(work) = self.store.start(task, ENGINE_VERSION).await? else { return Ok(()) };
        let began = Instant::now();
        let ending = tokio::select! {
            biased;
            () = self.stop.cancelled() => Ending::HandBack,
            ending = self.synthesize(task, work) => ending?,
            () = self.unwanted(task) => Ending::Unwanted,
        };
        match ending {
            Ending::Finished { searched, at_bound } => {
                tracing::info!(took = ?began.elapsed(), at_bound, "finished");
                self.store.finish(task, searched, at_bound).await
            }
            Ending::Failed(reason, message) => {
                tracing::warn!(reason = reason.name(), "{message}");
                self.store.fail(task, reason, &message).await
            }
            Ending::Unwanted => {
                tracing::info!("not wanted any more");
                Ok(())
            }
            Ending::HandBack => self.store.hand_back(task).await,
        }
    }

    /// An outage of the database is no reason to stop: the search may outlast it.
    async fn unwanted(&self, task: Task) {
        sleep(CANCEL_POLL).await;
        while self.store.is_wanted(task).await.unwrap_or(true) {
            sleep(CANCEL_POLL).await;
        }
    }

    #[tracing::instrument(name = "solver", skip_all)]
    async fn synthesize(&self, task: Task, work: Work) -> Result<Ending> {
        let (budget, time_limit, best) = match task.stage {
            Stage::Quick => (Duration::ZERO, self.config.quick_timeout, None),
            Stage::Deep => (work.budget, work.budget + OVERRUN, work.best),
        };
        let incumbent = match best {
            Some(id) => match self.store.plan_file(id).await {
                Err(Error::Damaged | Error::NotFound(_)) => None,
                file => Some(file?),
            },
            None => None,
        };
        let order = Order {
            request: work.request,
            incumbent,
            budget_ms: budget.as_millis() as u64,
            memory_cap: self.config.memory_cap,
            program: None,
            runners_up: work.has_bans,
        };
        let mut solver = match Solver::spawn((self.config.child)(), order) {
            Ok(solver) => solver,
            Err(error) => {
                let message = format!("the solver could not be started: {error}");
                return Ok(Ending::Failed(Reason::SolverFailed, message));
            }
        };

        let deadline = Instant::now() + time_limit;
        let (mut has_plan, mut at_bound) = (best.is_some(), false);
        loop {
            let file = match timeout_at(deadline, solver.next()).await {
                Ok(Some(Finding::Plan(file))) => file,
                Ok(Some(Finding::Refused(why))) => {
                    return Ok(Ending::Failed(Reason::NoMethodApplies, why));
                }
                Ok(Some(Finding::Failed(why))) => {
                    return Ok(Ending::Failed(Reason::SolverFailed, why));
                }
                Ok(Some(Finding::Fault(what))) => {
                    tracing::error!("a bug in the engine has cost a schedule: {what}");
                    self.store.count_engine_fault().await?;
                    continue;
                }
                Ok(None) | Err(_) if has_plan => {
                    return Ok(Ending::Finished { searched: budget, at_bound });
                }
                Ok(None) => {
                    let message = "the solver ended without a plan".into();
                    return Ok(Ending::Failed(Reason::SolverFailed, message));
                }
                Err(_) => {
                    let message = format!("the solver found no plan in {time_limit:?}");
                    return Ok(Ending::Failed(Reason::SolverTimedOut, message));
                }
            };
            let checked = tokio::task::spawn_blocking(move || check(&file, task.key)).await;
            let (candidate, is_at_bound) = match checked.unwrap_or_else(|panic| Err(panic.into())) {
                Ok(checked) => checked,
                Err(error) => {
                    let message = format!("the solver's plan was rejected: {error}");
                    return Ok(Ending::Failed(Reason::WrongPlan, message));
                }
            };
            let published = self.store.publish(&candidate, Author::Worker(task)).await?;
            let plan = candidate.summary();
            tracing::info!(id = %format!("{:.12}", plan.id()), plan.method, plan.predicted_us, ?published, "found a plan");
            if published == Published::Unwanted {
                return Ok(Ending::Unwanted);
            }
            let is_banned = matches!(published, Published::Banned(_));
            // The ban was new to this entry. The next start asks for the runners-up too.
            if is_banned && task.stage == Stage::Quick && !work.has_bans {
                return Ok(Ending::HandBack);
            }
            (has_plan, at_bound) = (true, at_bound || (is_at_bound && !is_banned));
        }
    }
}

/// Trusts nothing from a process in which solvers have run. Also says if the plan is at its bound.
fn check(file: &[u8], key: RequestKey) -> anyhow::Result<(Candidate, bool)> {
    let plan = verify(decode_plan(file)?)?;
    let candidate = Candidate::new(&plan, ENGINE_VERSION)?;
    ensure!(candidate.key() == key, "it is for another request");
    Ok((candidate, is_finished(&plan)))
}
