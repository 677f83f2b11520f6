//! Counting what is used, and removing what is not.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use collsynth_model::{PlanId, RequestKey};

use crate::{Result, SILENCE, Store};

/// What one server has seen since it last told the database, so that a hit writes nothing.
#[derive(Debug, Default, PartialEq)]
pub struct Usage {
    pub hits: HashMap<RequestKey, i64>,
    pub misses: i64,
    pub fetched: HashSet<PlanId>,
}

#[derive(Debug, sqlx::FromRow)]
pub struct Stats {
    pub entries: i64,
    pub pinned_entries: i64,
    pub failed_entries: i64,
    pub plans: i64,
    pub plan_bytes: i64,
    pub banned_plans: i64,
    pub engine_faults: i64,
    pub hits: i64,
    pub misses: i64,
    pub quick_queued: i64,
    pub quick_running: i64,
    pub deep_queued: i64,
    pub deep_running: i64,
    pub live_jobs: i64,
    pub nodes: i64,
    pub silent_nodes: i64,
    pub median_gap: Option<f64>,
    pub largest_gap: Option<f64>,
    pub on_plan: f64,
    pub on_nccl: f64,
    pub gpu_seconds: f64,
    pub wrong_results: i64,
    pub model_error: Option<f64>,
}

impl Store {
    pub async fn record(&self, mut usage: Usage) -> Result<()> {
        if usage == Usage::default() {
            return Ok(());
        }
        let fetched: Vec<_> = usage.fetched.iter().map(|id| id.0).collect();
        let keys_of_fetched = sqlx::query_scalar(
            "update plans set used_at = now()
            where id in (select id from plans where id = any($1) for update skip locked)
            returning key",
        );
        for key in keys_of_fetched.bind(fetched).fetch_all(&self.pool).await? {
            usage.hits.entry(RequestKey(key)).or_default();
        }
        let (keys, hits): (Vec<_>, Vec<_>) = usage.hits.iter().map(|(key, n)| (key.0, *n)).unzip();
        // Locking in key order keeps two servers from deadlocking.
        sqlx::query(
            "with locked as (select key from entries where key = any($1) order by key for update)
            update entries e set hits = e.hits + used.hits, used_at = now()
            from locked join unnest($1, $2) as used (key, hits) using (key)
            where e.key = used.key",
        )
        .bind(keys)
        .bind(&hits)
        .execute(&self.pool)
        .await?;
        let totals = sqlx::query("update totals set hits = hits + $1, misses = misses + $2");
        totals.bind(hits.iter().sum::<i64>()).bind(usage.misses).execute(&self.pool).await?;
        Ok(())
    }

    /// Removes the entries, replaced plans, jobs and nodes that nobody has used for `retention`,
    /// and the verdicts that are as old.
    pub async fn remove_unused(&self, retention: Duration) -> Result<()> {
        self.remove_old_savings().await?;
        for old in [
            "delete from verdicts where extract(epoch from now() - created_at) > $1",
            "delete from jobs where released and extract(epoch from now() - ends_at) > $1",
            "delete from nodes where extract(epoch from now() - seen_at) > greatest($1, 3600)
                and not exists (select from job_nodes where node = name and not released)",
        ] {
            sqlx::query(old).bind(retention.as_secs_f64()).execute(&self.pool).await?;
        }
        // Their callers have left: no call lasts this long.
        let left = "delete from submissions where created_at < now() - interval '2 hours'";
        sqlx::query(left).execute(&self.pool).await?;
        let entries = sqlx::query(
            "delete from entries where key in (
                select key from entries
                where pinned_id is null and ticket is null and (
                    extract(epoch from now() - used_at) > $1
                    or refused and used_at < now() - interval '1 minute'
                ) and key not in (select key from held_plans join plans on id = plan_id)
                limit 10000 for update skip locked
            )",
        );
        let entries = entries.bind(retention.as_secs_f64()).execute(&self.pool).await?;
        let plans = sqlx::query(
            "delete from plans where id in (
                select id from entries join plans using (key)
                where coalesce(copy_of, id) is distinct from best_id
                    and coalesce(copy_of, id) is distinct from pinned_id
                    and extract(epoch from now() - plans.used_at) > $1
                    and not exists (select from held_plans where plan_id = id)
                limit 10000 for update skip locked
            )",
        );
        let plans = plans.bind(retention.as_secs_f64()).execute(&self.pool).await?;
        let (entries, replaced_plans) = (entries.rows_affected(), plans.rows_affected());
        if entries + replaced_plans > 0 {
            tracing::info!(entries, replaced_plans, "removed what was past its retention");
        }
        Ok(())
    }

    pub async fn stats(&self) -> Result<Stats> {
        let stats = sqlx::query_as(
            "select * from totals, reported,
                (select percentile_cont(0.5) within group (order by abs(plan_us / predicted_us - 1))
                    as model_error from verdicts where predicted_us > 0) races,
                (select count(*) as banned_plans from bans where was_stored) bans,
                (select count as engine_faults from engine_faults) faults,
                (select count(*) as live_jobs from jobs where not released and ends_at > now()) jobs,
                (select count(*) as nodes,
                    count(*) filter (where seen_at <= now() - $1) as silent_nodes from nodes) nodes,
                (select count(*) as plans, coalesce(sum(file_bytes), 0)::bigint as plan_bytes
                    from plans where copy_of is null) plans,
                (select count(*) as entries,
                    count(pinned_id) as pinned_entries,
                    count(*) filter (where state = 'failed') as failed_entries,
                    count(*) filter (where (stage, state) = ('quick', 'queued')) as quick_queued,
                    count(*) filter (where (stage, state) = ('quick', 'running')) as quick_running,
                    count(*) filter (where (stage, state) = ('deep', 'queued')) as deep_queued,
                    count(*) filter (where (stage, state) = ('deep', 'running')) as deep_running
                    from entries where not refused) entries,
                (select percentile_cont(0.5) within group (order by predicted_us / bound_us) - 1
                        as median_gap,
                    max(predicted_us / bound_us) - 1 as largest_gap
                    from entries join plans on id = coalesce(pinned_id, best_id)
                    where bound_us > 0) gaps",
        );
        Ok(stats.bind(SILENCE).fetch_one(&self.pool).await?)
    }
}
