//! Stored plans get their times anew from each newer engine. Their files and ids stay.

use collsynth_model::{Plan, PlanId, RequestKey};
use collsynth_proto::decode_plan;

use crate::plans::touch_served;
use crate::{Entry, Result, Store, entry};

/// The engine of this program, which the store does not link.
#[derive(Clone, Copy)]
pub struct Pricer {
    pub version: u32,
    /// `None` if the plan's runtime would not run it.
    pub price: fn(Plan) -> Option<Plan>,
}

impl Entry {
    pub fn has_old_price(&self, pricer: Pricer) -> bool {
        self.priced_by.is_some_and(|version| version < pricer.version as i32)
    }
}

impl Store {
    /// Prices the entry's plans that an older engine has priced, and then serves the best.
    pub async fn reprice(&self, key: RequestKey, pricer: Pricer) -> Result<()> {
        let old = sqlx::query_scalar("select id from plans where key = $1 and engine_version < $2");
        let old = old.bind(key.0).bind(pricer.version as i32).fetch_all(&self.pool).await?;
        if old.is_empty() {
            return Ok(());
        }
        let mut priced = Vec::new();
        for id in old {
            let price = move |file: Vec<u8>| {
                let plan = (pricer.price)(decode_plan(&file).ok()?)?;
                Some((
                    plan.use_nccl(),
                    plan.score.0 as i64,
                    plan.predicted_us,
                    plan.bound_us,
                    plan.nccl_us,
                    plan.limited_by,
                ))
            };
            priced.push((id, self.with_plan_file(PlanId(id), price).await?));
        }

        let mut transaction = self.pool.begin().await?;
        entry::lock(&mut transaction, key).await?;
        for (id, price) in priced {
            let update = match price {
                None => sqlx::query(
                    "update plans set use_nccl = true, usable = false, engine_version = $1
                    where id = $2 and engine_version < $1",
                ),
                Some((use_nccl, score, predicted_us, bound_us, nccl_us, limited_by)) => sqlx::query(
                    "update plans set use_nccl = $1, predicted_us = $2, bound_us = $3, nccl_us = $4,
                        limited_by = $5, score = $6, usable = true, engine_version = $7
                    where id = $8 and engine_version < $7",
                )
                .bind(use_nccl)
                .bind(predicted_us)
                .bind(bound_us)
                .bind(nccl_us)
                .bind(limited_by)
                .bind(score),
            };
            update.bind(pricer.version as i32).bind(id).execute(&mut *transaction).await?;
        }
        touch_served(&mut transaction, key).await?;
        let choose = sqlx::query(
            "update entries set best_id = (
                select id from plans where key = $1 and usable and copy_of is null
                order by score limit 1
            ) where key = $1",
        );
        choose.bind(key.0).execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Some entries that have plans with old prices.
    pub async fn with_old_prices(&self, pricer: Pricer) -> Result<Vec<RequestKey>> {
        let keys = "select distinct key from plans where engine_version < $1 limit 1000";
        let keys =
            sqlx::query_scalar(keys).bind(pricer.version as i32).fetch_all(&self.pool).await?;
        Ok(keys.into_iter().map(RequestKey).collect())
    }
}
