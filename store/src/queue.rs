//! The queue of tasks. It runs each at least once, and takes them from workers that fall silent.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use collsynth_model::RequestKey;
use futures::FutureExt;
use futures::future::BoxFuture;
use graphile_worker::{
    IntoTaskHandlerResult, JobSpec, LocalQueueConfig, RefetchDelayConfig, TaskHandler,
    WorkerContext, WorkerOptions,
};
use serde::{Deserialize, Serialize};
use sqlx::types::chrono::{DateTime, Utc};
use sqlx::{PgConnection, PgPool};
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::trace::{continue_trace, traceparent};
use crate::{Error, Result, Stage, Store};

pub(crate) const SCHEMA: &str = "graphile_worker";
/// Apart from the store's, so that slow queries cannot hold up a heartbeat.
const CONNECTIONS: u32 = 3;
/// A first plan for up to this many GPUs takes under a second.
const MOST_SMALL_RANKS: i32 = 128;
/// A worker that makes first plans says so this often, and counts as gone after the second time.
const WORKER_CALL: Duration = Duration::from_secs(3);
const WORKER_GONE: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(500);
const HEARTBEAT: Duration = Duration::from_secs(1);
const SILENT_WORKER: Duration = Duration::from_secs(5);
const HAND_BACK_TIME: Duration = Duration::from_secs(3);

/// One stage of one synthesis.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub key: RequestKey,
    pub stage: Stage,
    pub(crate) ticket: i64,
}

pub enum Queued {
    Task(Task),
    /// The id of a submitted program. It takes a slot for large first plans.
    Submission(i64),
}

/// Each has its own slots, so that no task waits for a much longer one to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    SmallQuick,
    LargeQuick,
    Deep,
}

/// The tasks that one worker runs at once.
#[derive(Clone, Copy, Debug)]
pub struct Slots {
    pub lane: Lane,
    pub count: usize,
    /// Tasks of a newer engine are left for newer workers.
    pub engine_version: u32,
}

#[derive(Serialize, Deserialize)]
struct Payload<const LANE: usize> {
    key: String,
    ticket: i64,
    traceparent: Option<String>,
}

type Small = Payload<{ Lane::SmallQuick as usize }>;
type Large = Payload<{ Lane::LargeQuick as usize }>;
type Deep = Payload<{ Lane::Deep as usize }>;

#[derive(Clone)]
struct Handler(Arc<dyn Fn(Queued) -> BoxFuture<'static, Result<()>> + Send + Sync>);

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Handler")
    }
}

impl<const LANE: usize> TaskHandler for Payload<LANE> {
    const IDENTIFIER: &'static str = ["small", "quick", "deep"][LANE];

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        let Handler(handle) = context.get_ext().expect("`consume` sets the handler");
        let stage = if LANE == Lane::Deep as usize { Stage::Deep } else { Stage::Quick };
        let key = self.key.parse().map_err(Error::database)?;
        let span = tracing::info_span!(parent: None, "task");
        let span = continue_trace(span, self.traceparent.as_deref());
        handle(Queued::Task(Task { key, stage, ticket: self.ticket })).instrument(span).await
    }
}

#[derive(Serialize, Deserialize)]
struct SubmissionPayload {
    id: i64,
}

impl TaskHandler for SubmissionPayload {
    const IDENTIFIER: &'static str = "submission";

    async fn run(self, context: WorkerContext) -> impl IntoTaskHandlerResult {
        let Handler(handle) = context.get_ext().expect("`consume` sets the handler");
        handle(Queued::Submission(self.id)).await
    }
}

fn engine_flag(version: impl fmt::Display) -> String {
    format!("engine-{version}")
}

fn spec(version: impl fmt::Display, turn: DateTime<Utc>) -> JobSpec {
    JobSpec { flags: Some(vec![engine_flag(version)]), run_at: Some(turn), ..JobSpec::default() }
}

/// Tasks run in the order of their turns. A turn is when the task would end if its caller had a
/// worker to itself, and ran its short tasks first. So a short task passes long ones, a caller with
/// few passes one with many, and none waits for ever. A day is taken off, so that every turn is due.
async fn turn(transaction: &mut PgConnection, key: Option<RequestKey>) -> Result<DateTime<Utc>> {
    // The quick stage's seconds are those of docs/benchmarks.md, roughly.
    let turn = sqlx::query_scalar(
        "with tasks as (
            select key, caller, stage,
                case stage when 'deep' then budget_ms / 1e3 else 0.05 + ranks * ranks / 1e5 end as cost
            from entries where ticket is not null
        )
        select now() - interval '1 day' + interval '1 s' * least(coalesce(sum(other.cost), 0), 86400)
        from tasks own join tasks other using (caller, stage)
        where own.key = $1 and other.cost <= own.cost",
    );
    Ok(turn.bind(key.map(|key| key.0)).fetch_one(transaction).await?)
}

impl Store {
    /// Gives a locked entry a new ticket, and queues its task.
    pub(crate) async fn enqueue(
        &self,
        transaction: &mut PgConnection,
        key: RequestKey,
        stage: Stage,
    ) -> Result<()> {
        let (ticket, engine_version, ranks): (i64, i32, i32) = sqlx::query_as(
            "update entries set ticket = nextval('tickets'), state = 'queued', stage = $2, starts = 0
            where key = $1 returning ticket, engine_version, ranks",
        )
        .bind(key.0)
        .bind(stage)
        .fetch_one(&mut *transaction)
        .await?;
        let spec = spec(engine_version, turn(transaction, Some(key)).await?);
        let (mut queue, key) = (self.queue.clone().with_executor(transaction), key.to_string());
        let traceparent = traceparent();
        let added = match stage {
            Stage::Quick if ranks <= MOST_SMALL_RANKS => {
                queue.add_job(Small { key, ticket, traceparent }, spec).await
            }
            Stage::Quick => queue.add_job(Large { key, ticket, traceparent }, spec).await,
            Stage::Deep => queue.add_job(Deep { key, ticket, traceparent }, spec).await,
        };
        added.map(drop).map_err(Error::database)
    }

    pub(crate) async fn enqueue_submission(
        &self,
        transaction: &mut PgConnection,
        id: i64,
        engine_version: u32,
    ) -> Result<()> {
        let spec = spec(engine_version, turn(transaction, None).await?);
        let mut queue = self.queue.clone().with_executor(transaction);
        queue.add_job(SubmissionPayload { id }, spec).await.map(drop).map_err(Error::database)
    }

    /// Says that a worker for first plans lives, for as long as this is polled.
    pub async fn keep_announcing_worker(&self, engine_version: u32) {
        loop {
            tokio::time::sleep(WORKER_CALL).await;
            // The next call mends a failure.
            _ = self.announce_worker(engine_version).await;
        }
    }

    pub async fn announce_worker(&self, engine_version: u32) -> Result<()> {
        let announce = "insert into quick_workers values ($1, now())
            on conflict (engine_version) do update set seen_at = now()";
        sqlx::query(announce).bind(engine_version as i32).execute(&self.pool).await?;
        Ok(())
    }

    /// Whether a request for this engine would get a first plan.
    pub async fn has_worker(&self, engine_version: u32) -> Result<bool> {
        let found = sqlx::query_scalar(
            "select exists (select from quick_workers where engine_version >= $1 and seen_at > now() - $2)",
        );
        Ok(found.bind(engine_version as i32).bind(WORKER_GONE).fetch_one(&self.pool).await?)
    }

    /// Runs tasks until `stop`, across outages of the database.
    ///
    /// `Ok` from `handle` removes the task for good, so it must have ended or handed it back.
    pub async fn consume<F>(
        &self,
        slots: Slots,
        stop: &CancellationToken,
        handle: impl Fn(Queued) -> F + Send + Sync + 'static,
    ) where
        F: Future<Output = Result<()>> + Send + 'static,
    {
        let handler = Handler(Arc::new(move |task| handle(task).boxed()));
        let pool = self.database.pool(CONNECTIONS);
        while slots.count > 0 && !stop.is_cancelled() {
            let options = worker_options(slots, pool.clone())
                .add_extension(handler.clone())
                .shutdown_signal(stop.clone().cancelled_owned());
            let ran = async { anyhow::Ok(options.init().await?.run().await?) };
            if let Err(error) = ran.await {
                tracing::warn!(%error, lane = ?slots.lane, "lost the queue; connecting again");
                stop.run_until_cancelled(tokio::time::sleep(HEARTBEAT)).await;
            }
        }
    }
}

fn worker_options(slots: Slots, pool: PgPool) -> WorkerOptions {
    let options = WorkerOptions::default()
        .pg_pool(pool)
        .schema(SCHEMA)
        .concurrency(slots.count)
        .job_flag_allowlist((0..=slots.engine_version).map(engine_flag))
        .poll_interval(POLL)
        .heartbeat_interval(HEARTBEAT)
        .sweep_interval(HEARTBEAT)
        .sweep_threshold(SILENT_WORKER)
        .recovery_delay(Duration::ZERO)
        .listen_os_shutdown_signals(false)
        .shutdown_grace_period(HAND_BACK_TIME)
        .shutdown_interrupted_job_retry_delay(Duration::ZERO);
    match slots.lane {
        // Without a local queue, a slot that ends a task idles until the next poll.
        Lane::SmallQuick => options.define_job::<Small>().local_queue(local_queue()),
        Lane::LargeQuick => options.define_job::<Large>().define_job::<SubmissionPayload>(),
        Lane::Deep => options.define_job::<Deep>(),
    }
}

/// Without the delay it would ask an empty queue again at once, for ever. A new task ends the delay.
fn local_queue() -> LocalQueueConfig {
    let delay = RefetchDelayConfig::default().with_duration(POLL / 2).with_max_abort_threshold(1);
    LocalQueueConfig::default().with_size(1).with_ttl(SILENT_WORKER).with_refetch_delay(delay)
}
