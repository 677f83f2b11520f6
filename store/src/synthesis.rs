//! The life of a synthesis: asked for, queued, started, and ended.
//!
//! An entry holds the ticket of the one task whose results it wants. A task that runs twice, or
//! after a cancel or an eviction, finds another ticket there and changes nothing.

use std::time::Duration;

use collsynth_model::{PlanId, Request, RequestKey};
use collsynth_proto::{WireEnum, v1};
use prost::Message;
use sqlx::PgConnection;

use crate::{Entry, Error, Result, Stage, State, Store, Task, entry, milliseconds, torch};

/// A task that has lost this many workers may be what kills them.
const MAX_STARTS: i32 = 4;
/// A search that has failed this often is not tried again with the same budget.
const MAX_FAILURES: i32 = 3;
/// In a full queue, a caller who has less than one part in this many still gets a place.
const LEAST_SHARE: u32 = 100;

/// What a caller wants done for a request.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub budget: Duration,
    pub engine_version: u32,
    /// Any number that tells callers apart.
    pub caller: i64,
}

/// What a worker needs to run a task.
pub struct Work {
    /// A `v1::Request`.
    pub request: Vec<u8>,
    pub budget: Duration,
    pub best: Option<PlanId>,
    pub has_bans: bool,
}

/// Why a synthesis failed. None of these says that no plan exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    NoMethodApplies,
    SolverFailed,
    SolverTimedOut,
    WrongPlan,
    WorkerLost,
}

impl Reason {
    pub fn name(self) -> &'static str {
        match self {
            Reason::NoMethodApplies => "NO_METHOD_APPLIES",
            Reason::SolverFailed => "SOLVER_FAILED",
            Reason::SolverTimedOut => "SOLVER_TIMED_OUT",
            Reason::WrongPlan => "WRONG_PLAN",
            Reason::WorkerLost => "WORKER_LOST",
        }
    }
}

impl Entry {
    /// Whether all the work that `demand` asks for is done or under way.
    pub fn covers(&self, demand: Demand) -> bool {
        self.pinned || !(self.needs_quick(demand) || self.needs_deep(demand))
    }

    fn needs_quick(&self, demand: Demand) -> bool {
        let gave_up = self.plan.is_none() && matches!(self.state, State::Failed | State::Cancelled);
        gave_up || self.engine_version < demand.engine_version as i32
    }

    fn needs_deep(&self, demand: Demand) -> bool {
        !self.at_bound && self.budget_ms < milliseconds(demand.budget)
    }
}

impl Store {
    /// Creates the request's entry if need be, and queues the work that `demand` still needs, in
    /// one transaction. A stage takes no more work while it has `max_queued` entries.
    pub async fn request(
        &self,
        request: &Request,
        demand: Demand,
        max_queued: u32,
    ) -> Result<Entry> {
        let key = request.key();
        let insert = sqlx::query(
            "insert into entries (key, request, kind, collective, root, ranks, nodes, size,
                in_place, runtime, only_method)
            values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11)
            on conflict (key) do update set used_at = now()",
        )
        .bind(key.0)
        .bind(v1::Request::from(request).encode_to_vec())
        .bind(request.collective.kind().to_wire())
        .bind(request.collective.name())
        .bind(request.collective.root() as i32)
        .bind(request.collective.ranks() as i32)
        .bind(request.topology.nodes() as i32)
        .bind(request.size as i64)
        .bind(request.in_place)
        .bind(request.runtime.to_wire())
        .bind(request.method.as_deref().unwrap_or_default());
        let mut transaction = self.pool.begin().await?;
        insert.execute(&mut *transaction).await?;
        let entry = entry::lock(&mut transaction, key).await?;
        if entry.covers(demand) {
            return Ok(entry);
        }
        torch::move_bans(&mut transaction, request.torch_key(), key).await?;

        let (quick_queued, deep_queued, own): (i64, i64, i64) = sqlx::query_as(
            "select count(*) filter (where stage = 'quick'), count(*) filter (where stage = 'deep'),
                count(*) filter (where stage = 'quick' and caller = $2)
            from entries where ticket is not null and key <> $1",
        )
        .bind(key.0)
        .bind(demand.caller)
        .fetch_one(&mut *transaction)
        .await?;
        let quick = entry.needs_quick(demand);
        let has_share = own >= max_queued.div_ceil(LEAST_SHARE).into();
        if quick && quick_queued >= max_queued.into() && has_share {
            return if entry.plan.is_some() {
                Ok(entry)
            } else {
                Err(Error::QueueFull(max_queued))
            };
        }
        let budget = if deep_queued < max_queued.into() { demand.budget } else { Duration::ZERO };
        sqlx::query(
            "update entries set budget_ms = greatest(budget_ms, $2),
                engine_version = greatest(engine_version, $3), caller = $4
            where key = $1",
        )
        .bind(key.0)
        .bind(milliseconds(budget))
        .bind(demand.engine_version as i32)
        .bind(demand.caller)
        .execute(&mut *transaction)
        .await?;
        // Work in progress sees the higher budget when it ends.
        if quick {
            self.begin(&mut transaction, key, Stage::Quick).await?;
        } else if entry.needs_deep(Demand { budget, ..demand }) && !entry.in_progress() {
            self.begin(&mut transaction, key, Stage::Deep).await?;
        }
        let entry = entry::lock(&mut transaction, key).await?;
        transaction.commit().await?;
        Ok(entry)
    }

    /// Begins a synthesis on a locked entry, in place of any that is in progress.
    pub(crate) async fn begin(
        &self,
        transaction: &mut PgConnection,
        key: RequestKey,
        stage: Stage,
    ) -> Result<()> {
        sqlx::query(
            "update entries set syntheses = syntheses + 1, at_bound = false,
                searched_ms = case when $2 = 'quick' then 0 else searched_ms end,
                failures = case when $2 = 'quick' then 0 else failures end,
                failure_reason = null, failure_message = null
            where key = $1",
        )
        .bind(key.0)
        .bind(stage)
        .execute(&mut *transaction)
        .await?;
        self.enqueue(transaction, key, stage).await
    }

    /// Marks a task as running. `None` if it is not wanted any more.
    pub async fn start(&self, task: Task, engine_version: u32) -> Result<Option<Work>> {
        type Row = (Vec<u8>, i64, Option<[u8; 32]>, i32, bool);
        let started: Option<Row> = sqlx::query_as(
            "update entries set state = 'running', starts = starts + 1,
                engine_version = case when stage = 'quick' then $3 else engine_version end
            where key = $1 and ticket = $2
            returning request, budget_ms, best_id, starts, exists (select from bans where key = $1)",
        )
        .bind(task.key.0)
        .bind(task.ticket)
        .bind(engine_version as i32)
        .fetch_optional(&self.pool)
        .await?;
        let Some((request, budget_ms, best, starts, has_bans)) = started else { return Ok(None) };
        if starts > MAX_STARTS {
            let message = format!("{MAX_STARTS} workers died or lost the database while on it");
            self.fail(task, Reason::WorkerLost, &message).await?;
            return Ok(None);
        }
        let budget = Duration::from_millis(budget_ms as u64);
        Ok(Some(Work { request, budget, best: best.map(PlanId), has_bans }))
    }

    pub async fn is_wanted(&self, task: Task) -> Result<bool> {
        let wanted = "select exists (select from entries where key = $1 and ticket = $2)";
        let wanted = sqlx::query_scalar(wanted).bind(task.key.0).bind(task.ticket);
        Ok(wanted.fetch_one(&self.pool).await?)
    }

    /// Ends a task, and queues a search if the entry's budget is above `searched`.
    pub async fn finish(&self, task: Task, searched: Duration, at_bound: bool) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        let search_on: Option<bool> = sqlx::query_scalar(
            "update entries set ticket = null, state = 'done', at_bound = $4,
                searched_ms = greatest(searched_ms, $3)
            where key = $1 and ticket = $2
            returning budget_ms > searched_ms and not at_bound",
        )
        .bind(task.key.0)
        .bind(task.ticket)
        .bind(milliseconds(searched))
        .bind(at_bound)
        .fetch_optional(&mut *transaction)
        .await?;
        if search_on == Some(true) {
            self.enqueue(&mut transaction, task.key, Stage::Deep).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// The next request with a budget searches again, since the solver may only have been killed.
    pub async fn fail(&self, task: Task, reason: Reason, message: &str) -> Result<()> {
        sqlx::query(
            "update entries set ticket = null, state = 'failed', failure_reason = $3,
                failure_message = $4, used_at = now(), failures = failures + 1,
                budget_ms = case when failures + 1 < $5 then searched_ms else budget_ms end
            where key = $1 and ticket = $2",
        )
        .bind(task.key.0)
        .bind(task.ticket)
        .bind(reason.name())
        .bind(message.replace('\0', ""))
        .bind(MAX_FAILURES)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn count_engine_fault(&self) -> Result<()> {
        sqlx::query("update engine_faults set count = count + 1").execute(&self.pool).await?;
        Ok(())
    }

    /// Puts a task back for another worker, with no start counted against it.
    pub async fn hand_back(&self, task: Task) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        let wanted = sqlx::query("select from entries where key = $1 and ticket = $2 for update");
        let wanted = wanted.bind(task.key.0).bind(task.ticket).fetch_optional(&mut *transaction);
        if wanted.await?.is_some() {
            self.enqueue(&mut transaction, task.key, task.stage).await?;
        }
        Ok(transaction.commit().await?)
    }
}
