//! How plans have done in jobs' races against NCCL.

use std::collections::HashMap;
use std::time::SystemTime;

use collsynth_model::{PlanId, RequestKey};
use collsynth_proto::v1;
use sqlx::postgres::PgRow;
use sqlx::types::chrono::{DateTime, Utc};
use sqlx::{FromRow, Row as _};

use crate::{PlanSummary, Result, Store};

/// Past this, a plan's oldest verdicts go.
const MOST_VERDICTS_OF_A_PLAN: i64 = 200;
const MOST_LISTED: i64 = 100;

/// A plan that an entry could offer, with its race under some conditions if it has had one.
#[derive(sqlx::FromRow)]
pub struct Contender {
    pub id: [u8; 32],
    pub predicted_us: f64,
    pub predicted_nccl_us: Option<f64>,
    pub won: Option<bool>,
    /// NCCL's measured time over the plan's.
    pub gain: Option<f64>,
    /// See [`v1::GetVerdictResponse::ran_slowly`].
    pub ran_slowly: bool,
}

#[derive(sqlx::FromRow)]
struct Row {
    plan_id: [u8; 32],
    software: String,
    calls: String,
    ran_on: String,
    size: i64,
    plan_us: f64,
    nccl_us: f64,
    predicted_us: Option<f64>,
    created_at: DateTime<Utc>,
}

impl From<Row> for v1::Verdict {
    fn from(row: Row) -> Self {
        Self {
            plan_id: PlanId(row.plan_id).to_string(),
            conditions: Some(v1::Conditions { software: row.software, calls: row.calls }),
            ran_on: row.ran_on,
            size: row.size as u64,
            plan_us: row.plan_us,
            nccl_us: row.nccl_us,
            predicted_us: row.predicted_us,
            create_time: Some(SystemTime::from(row.created_at).into()),
        }
    }
}

/// Of the plan `p` of the entry `e`.
macro_rules! ran_slowly {
    () => {
        "coalesce((
            select measured_us > p.nccl_us from runs r
            where r.plan_id = p.id and device = 'cuda' and measured_size = e.size
            order by r.id desc limit 1
        ), false) as ran_slowly"
    };
}

impl Store {
    /// Takes one that is sound. It is dropped if its plan is not stored, or if there is a later one.
    pub async fn add_verdict(&self, verdict: &v1::Verdict, time: SystemTime) -> Result<()> {
        let conditions = verdict.conditions.clone().unwrap_or_default();
        sqlx::query(
            "with oldest as (
                delete from verdicts where (plan_id, software, calls) in (
                    select plan_id, software, calls from verdicts
                    where plan_id = decode($1, 'hex') and (software, calls) <> ($2, $3)
                    order by created_at desc offset $10 - 1
                )
            )
            insert into verdicts (plan_id, software, calls, ran_on, size, plan_us, nccl_us, won, created_at)
            select id, $2, $3, $4, $5, $6, $7, $8, $9 from plans where id = decode($1, 'hex')
            on conflict (plan_id, software, calls) do update set ran_on = $4, size = $5, plan_us = $6,
                nccl_us = $7, won = $8, created_at = $9, is_priced = false, predicted_us = null
            where verdicts.created_at < $9",
        )
        .bind(&verdict.plan_id)
        .bind(conditions.software)
        .bind(conditions.calls)
        .bind(&verdict.ran_on)
        .bind(verdict.size as i64)
        .bind(verdict.plan_us)
        .bind(verdict.nccl_us)
        .bind(verdict.plan_wins())
        .bind(DateTime::<Utc>::from(time))
        .bind(MOST_VERDICTS_OF_A_PLAN)
        .execute(&self.pool)
        .await?;
        Ok(())
    }

    pub async fn verdict_of_plan(
        &self,
        id: PlanId,
        conditions: &v1::Conditions,
    ) -> Result<Option<v1::Verdict>> {
        let row = "select * from verdicts where plan_id = $1 and software = $2 and calls = $3";
        let row = sqlx::query_as::<_, Row>(row).bind(id.0);
        let row = row.bind(&conditions.software).bind(&conditions.calls);
        Ok(row.fetch_optional(&self.pool).await?.map(Into::into))
    }

    /// All of a plan's, newest first.
    pub async fn verdicts_of_plan(&self, id: PlanId) -> Result<Vec<v1::Verdict>> {
        let rows = "select * from verdicts where plan_id = $1 order by created_at desc";
        let rows: Vec<Row> = sqlx::query_as(rows).bind(id.0).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// The latest of one entry's plans, or of all.
    pub async fn latest_verdicts(&self, key: Option<RequestKey>) -> Result<Vec<v1::Verdict>> {
        let rows = sqlx::query_as(
            "select * from verdicts
            where $1::bytea is null or plan_id in (select id from plans where key = $1)
            order by created_at desc limit $2",
        );
        let rows: Vec<Row> =
            rows.bind(key.map(|key| key.0)).bind(MOST_LISTED).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(Into::into).collect())
    }

    /// The best by prediction first.
    pub async fn contenders(
        &self,
        key: RequestKey,
        conditions: &v1::Conditions,
    ) -> Result<Vec<Contender>> {
        let all = sqlx::query_as(concat!(
            "select p.id, p.predicted_us, p.nccl_us as predicted_nccl_us, won,
                v.nccl_us / v.plan_us as gain, ",
            ran_slowly!(),
            " from plans p join entries e using (key)
                left join verdicts v on (plan_id, software, calls) = (p.id, $2, $3)
            where key = $1 and usable and copy_of is null order by score"
        ));
        let all = all.bind(key.0).bind(&conditions.software).bind(&conditions.calls);
        Ok(all.fetch_all(&self.pool).await?)
    }

    /// See [`v1::GetVerdictResponse::ran_slowly`].
    pub async fn ran_slowly(&self, id: PlanId) -> Result<bool> {
        let slowly = sqlx::query_scalar(concat!(
            "select ",
            ran_slowly!(),
            " from plans p join entries e using (key) where p.id = $1"
        ));
        Ok(slowly.bind(id.0).fetch_optional(&self.pool).await?.unwrap_or(false))
    }

    /// For those of these entries that have one, a plan that has won a race under any conditions.
    /// It is not the plan that is served only if that is not pinned, and has lost or is doubted.
    pub async fn winners(&self, keys: &[RequestKey]) -> Result<HashMap<RequestKey, PlanSummary>> {
        let winners = sqlx::query(
            "select distinct on (p.key) p.*
            from entries e join plans served on served.id = coalesce(pinned_id, best_id)
                join plans p on p.key = e.key join verdicts v on v.plan_id = p.id
            where e.key = any($1) and won and p.usable and p.copy_of is null and (
                p.id = served.id or pinned_id is null
                    and (served.use_nccl or exists (select from verdicts where plan_id = served.id))
            )
            order by p.key, p.id = served.id desc, v.nccl_us / v.plan_us desc",
        );
        let winners = winners.bind(Vec::from_iter(keys.iter().map(|key| key.0)));
        let read = |row: PgRow| Ok((RequestKey(row.try_get("key")?), PlanSummary::from_row(&row)?));
        Ok(winners.try_map(read).fetch_all(&self.pool).await?.into_iter().collect())
    }

    /// Gives some verdicts their predictions. `predict` gets a plan's file and a size.
    pub async fn price_verdicts(&self, predict: fn(&[u8], u64) -> Option<f64>) -> Result<()> {
        let open = "select distinct plan_id, size from verdicts where not is_priced limit 100";
        for (id, size) in sqlx::query_as::<_, (_, i64)>(open).fetch_all(&self.pool).await? {
            let predict = move |file: Vec<u8>| predict(&file, size as u64);
            let predicted_us = self.with_plan_file(PlanId(id), predict).await?;
            let update = sqlx::query(
                "update verdicts set is_priced = true, predicted_us = $3
                where (plan_id, size) = ($1, $2)",
            );
            update.bind(id).bind(size).bind(predicted_us).execute(&self.pool).await?;
        }
        Ok(())
    }
}
