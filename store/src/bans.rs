//! Bans. Each holds for a program on its wiring, at every size and numbering.

use std::time::SystemTime;

use collsynth_model::{Plan, PlanId, Program, RequestKey};
use collsynth_proto::{decode_plan, decode_program, v1};
use itertools::Itertools;
use prost::Message;
use sha2::{Digest, Sha256};
use sqlx::PgConnection;
use sqlx::types::chrono::{DateTime, Utc};

use crate::{Candidate, Error, Prefix, Result, Stage, Store, entry, jobs, torch};

/// Those who publish share this lock, so that no plan slips in while a ban is applied.
pub(crate) const SHARE_LOCK: &str =
    "select pg_advisory_xact_lock_shared(hashtext('collsynth bans'))";
const TAKE_LOCK: &str = "select pg_advisory_xact_lock(hashtext('collsynth bans'))";

/// Past this many wrong results in a day, the node is the likelier culprit.
const DAILY_BANS_OF_A_NODE: i32 = 3;

pub(crate) fn marks(plan: &Plan) -> Vec<i64> {
    plan.marks().into_iter().map(u64::cast_signed).collect()
}

pub(crate) fn program_hash(program: &Program) -> [u8; 32] {
    Sha256::digest(v1::Program::from(program).encode_to_vec()).into()
}

pub(crate) struct Refusal {
    pub reason: String,
    /// The ban was stored for one request, without marks, and has just got them.
    pub has_grown: bool,
}

/// If a ban keeps the plan out, that is noted under its id and its entry.
pub(crate) async fn refusal(
    transaction: &mut PgConnection,
    candidate: &Candidate,
) -> Result<Option<Refusal>> {
    let Candidate { key, program_hash, marks, .. } = candidate;
    torch::move_bans(transaction, candidate.torch_key, *key).await?;
    let has_grown = grow(transaction, candidate).await?;
    let reason = sqlx::query_scalar(
        "with ban as (
            select * from bans where marks && $3 or (key, program_hash) = ($1, $2)
            order by created_at limit 1
        ), noted as (
            insert into bans (plan_id, key, program_hash, reason, created_at, marks, was_stored)
            select $4, $1, $2, reason, created_at, marks, false from ban on conflict do nothing
        )
        select reason from ban",
    );
    let reason = reason.bind(key.0).bind(program_hash).bind(marks).bind(candidate.summary().id);
    Ok(reason.fetch_optional(transaction).await?.map(|reason| Refusal { reason, has_grown }))
}

/// Gives the candidate's marks to its entry's bans that have none, if they name its program. That may
/// have had another tile then, as marks allow too.
async fn grow(transaction: &mut PgConnection, candidate: &Candidate) -> Result<bool> {
    let unmarked = sqlx::query("select from bans where key = $1 and marks is null limit 1");
    let unmarked = unmarked.bind(candidate.key.0).fetch_optional(&mut *transaction).await?;
    let Some(mut program) = unmarked.and_then(|_| decode_program(&candidate.file).ok()) else {
        return Ok(false);
    };
    let tiles = (14..=20).map(|power| 1 << power).chain([program.tile_bytes]);
    let with_tile = |tile_bytes| {
        program.tile_bytes = tile_bytes;
        program_hash(&program)
    };
    let grow =
        "update bans set marks = $3 where key = $1 and program_hash = any($2) and marks is null";
    let grow = sqlx::query(grow).bind(candidate.key.0).bind(tiles.map(with_tile).collect_vec());
    Ok(grow.bind(&candidate.marks).execute(transaction).await?.rows_affected() > 0)
}

impl Store {
    /// Banning twice does no harm.
    pub async fn ban(&self, prefix: &Prefix, reason: &str) -> Result<PlanId> {
        let (id, earlier_ban) = self.find_plan_or_ban(prefix).await?;
        if earlier_ban.is_none() {
            self.apply_ban(PlanId(id), reason).await?;
        }
        Ok(PlanId(id))
    }

    /// Counts a wrong result, and bans its plan if that is stored, or else one with its program.
    /// Returns whether it has.
    pub async fn ban_wrong_plan(
        &self,
        node: &str,
        plan: &v1::HeldPlan,
        reason: &str,
    ) -> Result<bool> {
        let find = sqlx::query_scalar(
            "with counted as (
                update reported set wrong_results = wrong_results + 1
            ), node as (
                update nodes set wrong_on = current_date,
                    wrong_results = case when wrong_on = current_date then wrong_results + 1 else 1 end
                where name = $1 returning wrong_results
            )
            select id from plans, node
            where (id = decode($2, 'hex') or marks && $3) and wrong_results <= $4 limit 1",
        );
        let find = find.bind(node).bind(&plan.id).bind(&plan.marks).bind(DAILY_BANS_OF_A_NODE);
        let Some(id) = find.fetch_optional(&self.pool).await? else { return Ok(false) };
        self.apply_ban(PlanId(id), reason).await.map(|()| true)
    }

    /// Lifts the ban on a plan's program, and has the entries that it has hit synthesized again.
    pub async fn unban(&self, prefix: &Prefix) -> Result<PlanId> {
        let (id, _) = self.find_plan_or_ban(prefix).await?;
        let mut transaction = self.pool.begin().await?;
        sqlx::query(TAKE_LOCK).execute(&mut *transaction).await?;
        let lift = sqlx::query_scalar(
            "with lifted as (
                delete from bans using (select * from bans where plan_id = $1) named
                where bans.marks && named.marks
                    or (bans.key, bans.program_hash) = (named.key, named.program_hash)
                returning bans.key
            )
            select key from entries where key in (select key from lifted) order by key for update",
        );
        for key in lift.bind(id).fetch_all(&mut *transaction).await? {
            self.begin(&mut transaction, RequestKey(key), Stage::Quick).await?;
        }
        transaction.commit().await?;
        Ok(PlanId(id))
    }

    /// The ids of those that are banned. All must be sound.
    pub async fn banned_among(&self, plans: &[&v1::HeldPlan]) -> Result<Vec<String>> {
        if plans.is_empty() {
            return Ok(Vec::new());
        }
        let marked = plans.iter().flat_map(|plan| plan.marks.iter().map(|mark| (&*plan.id, *mark)));
        let (marked, marks): (Vec<_>, Vec<_>) = marked.unzip();
        let banned = sqlx::query_scalar(
            "select id from unnest($1::text[]) id join bans on plan_id = decode(id, 'hex')
            union select id from unnest($2::text[], $3::bigint[]) held (id, mark)
                join bans on marks && array[mark]",
        );
        let ids = plans.iter().map(|plan| plan.id.as_str()).collect_vec();
        Ok(banned.bind(ids).bind(marked).bind(marks).fetch_all(&self.pool).await?)
    }

    /// Withdraws every plan that has a mark of this one, which is stored or banned.
    pub(crate) async fn apply_ban(&self, id: PlanId, reason: &str) -> Result<()> {
        self.mark_plans_like(id).await?;
        let mut transaction = self.pool.begin().await?;
        sqlx::query(TAKE_LOCK).execute(&mut *transaction).await?;
        let banned = sqlx::query_as(
            "insert into bans (plan_id, key, program_hash, reason, marks)
            select id, key, program_hash, $2, banned.marks from plans, (
                select marks from plans where id = $1
                union all select marks from bans where plan_id = $1 limit 1
            ) banned
            where id = $1 or plans.marks && banned.marks
            on conflict (plan_id) do update set was_stored = true
            returning key, plan_id",
        );
        let banned: Vec<([u8; 32], [u8; 32])> =
            banned.bind(id.0).bind(reason).fetch_all(&mut *transaction).await?;
        // Entries before jobs, and each in their order, as everyone locks them.
        let by_entry = banned.iter().copied().into_group_map().into_iter().sorted().collect_vec();
        for (key, _) in &by_entry {
            entry::lock(&mut transaction, RequestKey(*key)).await?;
        }
        let ids = banned.iter().map(|&(_, id)| id).collect_vec();
        // A job that is being fixed with one of them has finished once this returns.
        let hold = sqlx::query("select from plans where id = any($1) order by id for update");
        hold.bind(&ids).execute(&mut *transaction).await?;
        let holders = "select distinct job from job_plans where plan_id = any($1) order by job";
        let holders: Vec<String> =
            sqlx::query_scalar(holders).bind(&ids).fetch_all(&mut *transaction).await?;
        let names = ids.iter().map(|&id| PlanId(id).to_string()).collect_vec();
        let message = Error::Banned(reason.into()).to_string();
        for job in holders {
            jobs::withdraw_plans(&mut transaction, &job, |_, binding| {
                let is_banned = names.contains(&binding.plan.as_ref()?.id);
                is_banned.then(|| v1::Failure { reason: "BANNED".into(), message: message.clone() })
            })
            .await?;
        }
        for (key, ids) in by_entry {
            self.withdraw(&mut transaction, RequestKey(key), &ids).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Gives marks to the plans that were stored without, if they could share one with this plan.
    async fn mark_plans_like(&self, id: PlanId) -> Result<()> {
        let unmarked = sqlx::query_scalar(
            "select id from plans join entries using (key) where marks is null and (kind, ranks) in (
                select kind, ranks from entries where key in (
                    select key from plans where id = $1 union select key from bans where plan_id = $1
                )
            )",
        );
        for other in unmarked.bind(id.0).fetch_all(&self.pool).await? {
            let read = |file: Vec<u8>| decode_plan(&file).ok().as_ref().map(marks);
            let marks = self.with_plan_file(PlanId(other), read).await?;
            let update = sqlx::query("update plans set marks = $2 where id = $1");
            update.bind(other).bind(marks).execute(&self.pool).await?;
        }
        Ok(())
    }

    /// Has each entry with a ban that lacks marks made again, once for each engine. If that gives the
    /// banned program, the ban gets its marks, and so reaches every size and numbering.
    pub async fn remake_entries_of_old_bans(&self, engine_version: u32) -> Result<()> {
        let mut transaction = self.pool.begin().await?;
        let keys = sqlx::query_scalar(
            "update entries set engine_version = $1 where key in (
                select key from entries
                where engine_version < $1 and key in (select key from bans where marks is null)
                for update skip locked
            ) returning key",
        );
        for key in keys.bind(engine_version as i32).fetch_all(&mut *transaction).await? {
            self.begin(&mut transaction, RequestKey(key), Stage::Quick).await?;
        }
        Ok(transaction.commit().await?)
    }

    /// Those that have removed a plan of this entry, or kept one out. The newest come first.
    pub async fn bans_of(&self, key: RequestKey) -> Result<Vec<v1::Ban>> {
        let bans = sqlx::query_as(
            "select plan_id, reason, created_at from bans where key = $1
            order by created_at desc, was_stored desc limit 100",
        );
        let bans: Vec<([u8; 32], String, DateTime<Utc>)> =
            bans.bind(key.0).fetch_all(&self.pool).await?;
        let ban = |(id, reason, time)| v1::Ban {
            plan_id: PlanId(id).to_string(),
            reason,
            create_time: Some(SystemTime::from(time).into()),
        };
        Ok(bans.into_iter().map(ban).collect())
    }
}
