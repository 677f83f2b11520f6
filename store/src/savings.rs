//! What jobs have reported of their calls, and which plans they run.

use std::time::SystemTime;

use collsynth_model::{PlanId, RequestKey};
use collsynth_proto::v1;
use sqlx::types::chrono::{DateTime, Utc};

use crate::{Error, Result, Store};

const KEPT_DAYS: i32 = 400;
const MOST_KEPT_ROWS: i64 = 1_000_000;
const MOST_LISTED: i64 = 1000;

/// A row must match every field that is not empty.
pub struct SavingsFilter<'a> {
    pub since: SystemTime,
    pub team: &'a str,
    pub job: &'a str,
}

impl Store {
    /// Takes the savings and the plans of a report that has been checked. A repeat changes nothing.
    pub async fn add_savings(&self, report: &v1::ReportRequest) -> Result<()> {
        let jobs = report.jobs.iter();
        let savings = jobs.clone().map(|news| news.savings.unwrap_or_default());
        let ids = |news: &v1::JobNews| {
            Vec::from_iter(news.plans.iter().map(|plan| plan.id.as_str())).join(" ")
        };
        let add = sqlx::query(
            "with first_time as (
                update nodes set last_report = $2 where name = $1 and last_report <> $2 returning 1
            ), news as (
                select news.* from first_time,
                    unnest($3::text[], $4::text[], $5::bigint[], $6::bigint[], $7::float8[], $8::text[])
                    news (job, person, on_plan, on_nccl, gpu_seconds, ids)
            ), held as (
                insert into holdings
                select $1, job, array(select decode(unnest(string_to_array(ids, ' ')), 'hex')), now()
                from news
                on conflict (node, job) do update set plan_ids = excluded.plan_ids, seen_at = now()
            ), saved as (
                insert into savings as old
                select now() at time zone 'UTC', job, coalesce(nullif(team, ''), person),
                    on_plan, on_nccl, gpu_seconds
                from news left join jobs on id = job where on_plan + on_nccl > 0 order by job
                on conflict (date, job, team) do update set on_plan = old.on_plan + excluded.on_plan,
                    on_nccl = old.on_nccl + excluded.on_nccl,
                    gpu_seconds = old.gpu_seconds + excluded.gpu_seconds
            ), counted as (
                update reported set on_plan = on_plan + plan, on_nccl = on_nccl + nccl,
                    gpu_seconds = gpu_seconds + seconds
                from (select sum(on_plan), sum(on_nccl), sum(gpu_seconds) from news)
                    sums (plan, nccl, seconds)
                where plan + nccl > 0
            )
            select from nodes where name = $1",
        )
        .bind(&report.node)
        .bind(report.id)
        .bind(Vec::from_iter(jobs.clone().map(|news| news.job.as_str())))
        .bind(Vec::from_iter(jobs.clone().map(|news| news.user.as_str())))
        .bind(Vec::from_iter(savings.clone().map(|it| it.on_plan as i64)))
        .bind(Vec::from_iter(savings.clone().map(|it| it.on_nccl as i64)))
        .bind(Vec::from_iter(savings.map(|it| it.gpu_seconds)))
        .bind(Vec::from_iter(jobs.map(ids)));
        match add.execute(&self.pool).await?.rows_affected() {
            0 => Err(Error::NotFound(format!("node {}", report.node))),
            _ => Ok(()),
        }
    }

    /// The latest first.
    pub async fn savings(
        &self,
        grouping: v1::Grouping,
        filter: &SavingsFilter<'_>,
    ) -> Result<Vec<v1::SavingsRow>> {
        let rows = sqlx::query_as(
            "select case when $1 then job else '' end, case when $2 then '' else team end,
                to_char(min(date), 'YYYY-MM-DD'), to_char(max(date), 'YYYY-MM-DD'),
                least(sum(on_plan), 9e18)::bigint, least(sum(on_nccl), 9e18)::bigint, sum(gpu_seconds)
            from savings
            where date >= ($3 at time zone 'UTC')::date and $4 in ('', team) and $5 in ('', job)
            group by 1, 2, case when $2 then date end order by 4 desc, 7 desc, 1, 2 limit $6",
        )
        .bind(grouping == v1::Grouping::Unspecified)
        .bind(grouping == v1::Grouping::Date)
        .bind(DateTime::<Utc>::from(filter.since))
        .bind(filter.team)
        .bind(filter.job)
        .bind(MOST_LISTED);
        let rows: Vec<(_, _, _, _, i64, i64, _)> = rows.fetch_all(&self.pool).await?;
        let rows =
            rows.into_iter().map(|(job, team, first_date, last_date, plan, nccl, seconds)| {
                let savings = v1::Savings {
                    on_plan: plan as u64,
                    on_nccl: nccl as u64,
                    gpu_seconds: seconds,
                };
                v1::SavingsRow { job, team, first_date, last_date, savings: Some(savings) }
            });
        Ok(rows.collect())
    }

    /// The jobs that hold one of an entry's plans, or one that was banned from it.
    pub async fn holders_of(&self, key: RequestKey) -> Result<Vec<v1::Holder>> {
        let holders = sqlx::query_as(
            "with ours as (
                select id from plans where key = $1 union select plan_id from bans where key = $1
            )
            select distinct id, job from ours join held_plans on plan_id = id order by 1, 2 limit $2",
        );
        let holders = holders.bind(key.0).bind(MOST_LISTED).fetch_all(&self.pool);
        let holder = |(id, job)| v1::Holder { plan_id: PlanId(id).to_string(), job };
        Ok(holders.await?.into_iter().map(holder).collect())
    }

    pub(crate) async fn remove_old_savings(&self) -> Result<()> {
        let holdings =
            sqlx::query("delete from holdings where seen_at < now() - interval '1 hour'");
        holdings.execute(&self.pool).await?;
        let savings = sqlx::query(
            "delete from savings where date < current_date - $1 or (date, job, team) <= (
                select date, job, team from savings order by 1 desc, 2 desc, 3 desc offset $2 limit 1
            )",
        );
        savings.bind(KEPT_DAYS).bind(MOST_KEPT_ROWS).execute(&self.pool).await?;
        Ok(())
    }
}
