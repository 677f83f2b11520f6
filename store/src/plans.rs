//! Publishing plans, and reading their files.

use collsynth_model::{Plan, PlanId, RequestKey};
use collsynth_proto::encode_plan;
use collsynth_verify::Verified;
use futures::TryStreamExt;
use sqlx::PgConnection;

use crate::{Error, PlanSummary, Result, Stage, Store, Task, bans, entry};

pub const PIECE_BYTES: usize = 1 << 20;

/// A correct program that lacks a property which every cached plan has.
#[derive(Debug, thiserror::Error)]
pub enum Unfit {
    #[error("the program is out of place, yet overwrites its input")]
    OverwritesInput,
    #[error("the ranks add in different orders, so their floating-point results would differ")]
    SumOrder,
}

/// A verified plan, ready to be stored.
pub struct Candidate {
    pub(crate) key: RequestKey,
    pub(crate) torch_key: Option<RequestKey>,
    summary: PlanSummary,
    pub(crate) program_hash: [u8; 32],
    pub(crate) marks: Vec<i64>,
    engine_version: u32,
    score: i64,
    pub(crate) file: Vec<u8>,
}

impl Candidate {
    /// `engine_version` is that of the simulator in this program, which has priced the plan.
    pub fn new(plan: &Verified<Plan>, engine_version: u32) -> Result<Self, Unfit> {
        if !plan.properties().keeps_input {
            return Err(Unfit::OverwritesInput);
        }
        if !plan.properties().same_sum_order {
            return Err(Unfit::SumOrder);
        }
        let file = encode_plan(plan);
        let summary = PlanSummary {
            id: PlanId::of(&file).0,
            method: plan.method.clone(),
            predicted_us: plan.predicted_us,
            bound_us: plan.bound_us,
            limited_by: plan.limited_by.clone(),
            nccl_us: plan.nccl_us,
            use_nccl: plan.use_nccl(),
            file_bytes: file.len() as i64,
        };
        Ok(Self {
            key: plan.request.key(),
            torch_key: plan.request.torch_key(),
            summary,
            program_hash: bans::program_hash(&plan.program),
            marks: bans::marks(plan),
            engine_version,
            score: plan.score.0 as i64,
            file,
        })
    }

    pub fn key(&self) -> RequestKey {
        self.key
    }

    pub fn summary(&self) -> &PlanSummary {
        &self.summary
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Author {
    Worker(Task),
    Operator {
        pin: bool,
    },
    /// Its plan is kept even if it is not the best, and replaces no pin.
    Import {
        pin: bool,
    },
}

#[derive(Debug, PartialEq, Eq)]
pub enum Published {
    Stored,
    NotBetter,
    /// With the operator's reason.
    Banned(String),
    /// The task was cancelled or replaced, or the entry evicted.
    Unwanted,
}

impl Store {
    /// Stores a plan and points its entry to it, in one transaction, if it beats the best so far.
    /// The entry's plans must have been repriced. A copy moves to the entry of its own request.
    pub async fn publish(&self, candidate: &Candidate, author: Author) -> Result<Published> {
        let Candidate { key, summary, .. } = candidate;
        let (ticket, pin) = match author {
            Author::Worker(task) => (Some(task.ticket), false),
            Author::Operator { pin } | Author::Import { pin } => (None, pin),
        };
        let mut transaction = self.pool.begin().await?;
        sqlx::query(bans::SHARE_LOCK).execute(&mut *transaction).await?;
        let wanted =
            "select from entries where key = $1 and ($2::bigint is null or ticket = $2) for update";
        let wanted = sqlx::query(wanted).bind(key.0).bind(ticket);
        if wanted.fetch_optional(&mut *transaction).await?.is_none() {
            return Ok(Published::Unwanted);
        }
        if let Some(refusal) = bans::refusal(&mut transaction, candidate).await? {
            transaction.commit().await?;
            if refusal.has_grown {
                self.apply_ban(summary.id(), &refusal.reason).await?;
            }
            return Ok(Published::Banned(refusal.reason));
        }
        let best = "select score from entries e join plans on id = best_id where e.key = $1";
        let best = sqlx::query_scalar::<_, Option<i64>>(best).bind(key.0);
        let best = best.fetch_optional(&mut *transaction).await?.flatten();
        let is_import = matches!(author, Author::Import { .. });
        // An import's own score is not trusted. It competes once it has been priced again.
        let is_better = best.is_none_or(|best| !is_import && candidate.score < best);
        if !is_better && !pin && !is_import {
            return Ok(Published::NotBetter);
        }

        insert(&mut transaction, candidate, *key, None).await?;
        touch_served(&mut transaction, *key).await?;
        sqlx::query(
            "update entries set used_at = now(),
                best_id = case when $3 then $2 else best_id end,
                pinned_id = case when $4 and (not $5 or pinned_id is null) then $2 else pinned_id end
            where key = $1",
        )
        .bind(key.0)
        .bind(summary.id)
        .bind(is_better)
        .bind(pin)
        .bind(is_import)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(Published::Stored)
    }

    /// Keeps a plan's copy for another numbering, in the entry of the original.
    pub async fn add_copy(&self, original: PlanId, copy: &Candidate) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        sqlx::query(bans::SHARE_LOCK).execute(&mut *transaction).await?;
        let key = lock_entry_of(&mut transaction, original).await?;
        insert(&mut transaction, copy, key, Some(original)).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn is_copy(&self, id: PlanId) -> Result<bool> {
        let copy = sqlx::query("select from plans where id = $1 and copy_of is not null");
        Ok(copy.bind(id.0).fetch_optional(&self.pool).await?.is_some())
    }

    /// Does slow work on a plan's file. `None` also if the plan has gone.
    pub(crate) async fn with_plan_file<T: Send + 'static>(
        &self,
        id: PlanId,
        work: impl FnOnce(Vec<u8>) -> Option<T> + Send + 'static,
    ) -> Result<Option<T>> {
        let file = match self.plan_file(id).await {
            Err(Error::Damaged | Error::NotFound(_)) => return Ok(None),
            file => file?,
        };
        Ok(tokio::task::spawn_blocking(move || work(file)).await.ok().flatten())
    }

    /// All stored plans of an entry, the best first.
    pub async fn plans_of(&self, key: RequestKey) -> Result<Vec<PlanSummary>> {
        let plans = sqlx::query_as(
            "select * from plans where key = $1 and copy_of is null order by score, predicted_us",
        );
        Ok(plans.bind(key.0).fetch_all(&self.pool).await?)
    }

    /// A plan's file, checked against its id. A damaged plan is removed and made again.
    pub async fn plan_file(&self, id: PlanId) -> Result<Vec<u8>> {
        let pieces = "select data from plan_pieces where plan_id = $1 order by number";
        let pieces = sqlx::query_scalar::<_, Vec<u8>>(pieces).bind(id.0);
        let file = pieces.fetch(&self.pool).try_concat().await?;
        if PlanId::of(&file) == id {
            return Ok(file);
        }
        let mut transaction = self.pool.begin().await?;
        let key = lock_entry_of(&mut transaction, id).await?;
        // With no pieces the plan was not there at the time, though it may have come back since.
        let has_pieces = sqlx::query("select from plan_pieces where plan_id = $1").bind(id.0);
        if file.is_empty() && has_pieces.fetch_optional(&mut *transaction).await?.is_some() {
            return Err(Error::NotFound(format!("plan {id}")));
        }
        tracing::error!(%id, %key, "a stored plan does not match its id; removing it");
        self.withdraw(&mut transaction, key, &[id.0]).await?;
        transaction.commit().await?;
        Err(Error::Damaged)
    }

    /// Removes plans of a locked entry. If its best is among them, it falls back to the next best
    /// and is synthesized again.
    pub(crate) async fn withdraw(
        &self,
        transaction: &mut PgConnection,
        key: RequestKey,
        ids: &[[u8; 32]],
    ) -> Result<()> {
        sqlx::query("update entries set pinned_id = null where key = $1 and pinned_id = any($2)")
            .bind(key.0)
            .bind(ids)
            .execute(&mut *transaction)
            .await?;
        let fell_back = sqlx::query(
            "update entries set best_id = (
                select id from plans where key = $1 and usable and copy_of is null and id <> all($2)
                order by score, predicted_us limit 1
            ) where key = $1 and best_id = any($2)",
        );
        let fell_back = fell_back.bind(key.0).bind(ids).execute(&mut *transaction).await?;
        // A job keeps its bindings. Its ranks all use NCCL if some can no longer get the file.
        let release = sqlx::query("delete from job_plans where plan_id = any($1)").bind(ids);
        release.execute(&mut *transaction).await?;
        let delete = sqlx::query("delete from plans where id = any($1)").bind(ids);
        delete.execute(&mut *transaction).await?;
        if fell_back.rows_affected() > 0 {
            self.begin(transaction, key, Stage::Quick).await?;
        }
        Ok(())
    }
}

/// Locks the entry that a plan belongs to. The plan then stays until the transaction ends.
pub(crate) async fn lock_entry_of(
    transaction: &mut PgConnection,
    id: PlanId,
) -> Result<RequestKey> {
    let missing = || Error::NotFound(format!("plan {id}"));
    let key = sqlx::query_scalar("select key from plans where id = $1").bind(id.0);
    let key = RequestKey(key.fetch_optional(&mut *transaction).await?.ok_or_else(missing)?);
    entry::lock(transaction, key).await?;
    let hold = sqlx::query("select from plans where id = $1 for update").bind(id.0);
    hold.fetch_optional(transaction).await?.map(|_| key).ok_or_else(missing)
}

/// Call this before an entry moves on: the plan that callers know then has its full retention.
pub(crate) async fn touch_served(transaction: &mut PgConnection, key: RequestKey) -> Result<()> {
    let touch = sqlx::query(
        "update plans set used_at = now()
        where id = (select coalesce(pinned_id, best_id) from entries where key = $1)",
    );
    touch.bind(key.0).execute(transaction).await?;
    Ok(())
}

async fn insert(
    transaction: &mut PgConnection,
    candidate: &Candidate,
    key: RequestKey,
    copy_of: Option<PlanId>,
) -> Result<()> {
    let summary = &candidate.summary;
    sqlx::query(
        "insert into plans (id, key, program_hash, engine_version, method, predicted_us, bound_us,
            limited_by, nccl_us, use_nccl, file_bytes, marks, score, copy_of)
        values ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14)
        on conflict (id) do update set key = $2, copy_of = null
        where plans.copy_of is not null and $14 is null",
    )
    .bind(summary.id)
    .bind(key.0)
    .bind(candidate.program_hash)
    .bind(candidate.engine_version as i32)
    .bind(&summary.method)
    .bind(summary.predicted_us)
    .bind(summary.bound_us)
    .bind(&summary.limited_by)
    .bind(summary.nccl_us)
    .bind(summary.use_nccl)
    .bind(summary.file_bytes)
    .bind(&candidate.marks)
    .bind(candidate.score)
    .bind(copy_of.map(|id| id.0))
    .execute(&mut *transaction)
    .await?;
    for (number, data) in (0i32..).zip(candidate.file.chunks(PIECE_BYTES)) {
        let piece =
            sqlx::query("insert into plan_pieces values ($1, $2, $3) on conflict do nothing");
        piece.bind(summary.id).bind(number).bind(data).execute(&mut *transaction).await?;
    }
    Ok(())
}
