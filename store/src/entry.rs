//! Reading entries.

use std::collections::HashMap;
use std::time::Duration;

use collsynth_model::{PlanId, RequestKey};
use sqlx::postgres::PgRow;
use sqlx::types::chrono::{DateTime, Utc};
use sqlx::{FromRow, PgConnection, PgExecutor, Row};

use crate::{Error, Result, Store};

#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum State {
    Queued,
    Running,
    Done,
    Failed,
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, sqlx::Type)]
#[sqlx(type_name = "text", rename_all = "lowercase")]
pub enum Stage {
    Quick,
    Deep,
}

/// A row of `entries`, with the plan that it serves.
#[derive(Clone, Debug, FromRow)]
pub struct Entry {
    key: [u8; 32],
    /// Rises with each new entry.
    pub number: i64,
    pub collective: String,
    pub root: i32,
    pub ranks: i32,
    pub nodes: i32,
    pub size: i64,
    pub in_place: bool,
    /// As on the wire.
    pub runtime: i32,
    pub only_method: String,
    #[sqlx(skip)]
    pub plan: Option<PlanSummary>,
    pub pinned: bool,
    /// The engine version that priced `plan`.
    pub(crate) priced_by: Option<i32>,
    pub(crate) engine_version: i32,
    pub(crate) budget_ms: i64,
    searched_ms: i64,
    pub(crate) at_bound: bool,
    pub state: State,
    pub stage: Stage,
    pub failure_reason: Option<String>,
    pub failure_message: Option<String>,
    pub syntheses: i32,
    pub hits: i64,
    pub created_at: DateTime<Utc>,
    pub used_at: DateTime<Utc>,
}

#[derive(Clone, Debug, PartialEq, FromRow)]
pub struct PlanSummary {
    pub(crate) id: [u8; 32],
    pub method: String,
    pub predicted_us: f64,
    pub bound_us: f64,
    pub limited_by: String,
    pub nccl_us: Option<f64>,
    pub use_nccl: bool,
    pub file_bytes: i64,
}

impl PlanSummary {
    pub fn id(&self) -> PlanId {
        PlanId(self.id)
    }
}

impl Entry {
    pub fn key(&self) -> RequestKey {
        RequestKey(self.key)
    }

    pub fn budget(&self) -> Duration {
        Duration::from_millis(self.budget_ms as u64)
    }

    pub fn searched(&self) -> Duration {
        Duration::from_millis(self.searched_ms as u64)
    }

    pub fn in_progress(&self) -> bool {
        matches!(self.state, State::Queued | State::Running)
    }

    fn with_plan(row: PgRow) -> sqlx::Result<Self> {
        let has_plan = row.try_get::<Option<&[u8]>, _>("id")?.is_some();
        let plan = has_plan.then(|| PlanSummary::from_row(&row)).transpose()?;
        Ok(Self { plan, ..Self::from_row(&row)? })
    }
}

/// An entry must match every field that is set.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// As on the wire.
    pub kind: Option<i32>,
    pub ranks: Option<u32>,
    pub state: Option<State>,
    pub pinned: Option<bool>,
    /// Only entries whose [`Entry::number`] is lower.
    pub before: Option<i64>,
}

macro_rules! select_entries {
    ($rest:literal) => {
        sqlx::query(concat!(
            "select e.key, number, collective, root, ranks, nodes, size, in_place, runtime,
                only_method, pinned_id is not null as pinned, e.engine_version, budget_ms,
                searched_ms, at_bound, state, stage, failure_reason, failure_message, syntheses,
                hits, created_at, e.used_at, plans.engine_version as priced_by,
                id, method, predicted_us, bound_us, limited_by, nccl_us, use_nccl, file_bytes
            from entries e left join plans on id = coalesce(pinned_id, best_id) ",
            $rest
        ))
    };
}

impl Store {
    /// A share of one query by primary key, of metadata alone: this is all that a hit costs.
    pub async fn entry(&self, key: RequestKey) -> Result<Option<Entry>> {
        self.reads.entry(key).await
    }

    pub async fn entries(&self, keys: &[RequestKey]) -> Result<HashMap<RequestKey, Entry>> {
        Ok(read_many(&self.pool, keys).await?)
    }

    /// Those that are queued or running, in the order of the queue.
    pub async fn in_progress(&self, limit: usize) -> Result<Vec<Entry>> {
        let entries = select_entries!("where ticket is not null order by ticket limit $1");
        Ok(entries.bind(limit as i64).try_map(Entry::with_plan).fetch_all(&self.pool).await?)
    }

    /// Newest first.
    pub async fn list(&self, filter: &Filter, limit: usize) -> Result<Vec<Entry>> {
        let entries = select_entries!(
            "where not refused and number < $1
                and ($2::integer is null or kind = $2)
                and ($3::bigint is null or ranks = $3)
                and ($4::text is null or state = $4)
                and ($5::boolean is null or (pinned_id is not null) = $5)
            order by number desc limit $6"
        )
        .bind(filter.before.unwrap_or(i64::MAX))
        .bind(filter.kind)
        .bind(filter.ranks.map(i64::from))
        .bind(filter.state)
        .bind(filter.pinned)
        .bind(limit as i64);
        Ok(entries.try_map(Entry::with_plan).fetch_all(&self.pool).await?)
    }
}

pub(crate) async fn read_many(
    executor: impl PgExecutor<'_>,
    keys: &[RequestKey],
) -> sqlx::Result<HashMap<RequestKey, Entry>> {
    let keys: Vec<_> = keys.iter().map(|key| key.0).collect();
    // The inner `select` hides how many keys there are, or Postgres would plan each query anew.
    let entries = select_entries!("where e.key = any((select $1)::bytea[])").bind(keys);
    let entries = entries.try_map(Entry::with_plan).fetch_all(executor).await?;
    Ok(entries.into_iter().map(|entry| (entry.key(), entry)).collect())
}

/// Locks an entry until the transaction ends, and reads it.
pub(crate) async fn lock(transaction: &mut PgConnection, key: RequestKey) -> Result<Entry> {
    // Two statements, since one that waited for the lock would join to the plans of before the wait.
    let lock = sqlx::query("select from entries where key = $1 for update").bind(key.0);
    lock.execute(&mut *transaction).await?;
    read_many(transaction, &[key]).await?.remove(&key).ok_or_else(|| Error::no_entry(key))
}
