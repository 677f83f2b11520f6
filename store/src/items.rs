//! The cache's bans and plans, as they move to another cache.

use std::time::SystemTime;

use collsynth_model::{PlanId, RequestKey};
use collsynth_proto::v1;
use sqlx::types::chrono::{DateTime, Utc};

use crate::{Result, Store};

/// A [`v1::StoredBan`] that has been checked.
#[derive(sqlx::FromRow)]
pub struct StoredBan {
    pub plan_id: [u8; 32],
    pub key: [u8; 32],
    pub program_hash: [u8; 32],
    pub marks: Option<Vec<i64>>,
    pub reason: String,
    pub was_stored: bool,
    pub created_at: DateTime<Utc>,
}

impl From<StoredBan> for v1::StoredBan {
    fn from(row: StoredBan) -> Self {
        let ban = v1::Ban {
            plan_id: PlanId(row.plan_id).to_string(),
            reason: row.reason,
            create_time: Some(SystemTime::from(row.created_at).into()),
        };
        Self {
            ban: Some(ban),
            key: RequestKey(row.key).to_string(),
            program_hash: row.program_hash.into(),
            marks: row.marks.unwrap_or_default(),
            was_stored: row.was_stored,
        }
    }
}

impl Store {
    pub async fn all_bans(&self) -> Result<Vec<StoredBan>> {
        Ok(sqlx::query_as("select * from bans order by created_at").fetch_all(&self.pool).await?)
    }

    /// Each with whether it is pinned. Copies for other numberings are made again when needed.
    pub async fn all_plans(&self) -> Result<Vec<(PlanId, bool)>> {
        let plans = sqlx::query_as(
            "select id, pinned_id is not distinct from id from plans join entries using (key)
            where copy_of is null order by number, score",
        );
        let plans = plans.fetch_all(&self.pool).await?;
        Ok(plans.into_iter().map(|(id, pinned)| (PlanId(id), pinned)).collect())
    }

    pub async fn import_ban(&self, ban: &StoredBan) -> Result<()> {
        let insert = sqlx::query(
            "insert into bans (plan_id, key, program_hash, marks, reason, was_stored, created_at)
            values ($1, $2, $3, $4, $5, $6, $7) on conflict do nothing",
        );
        insert
            .bind(ban.plan_id)
            .bind(ban.key)
            .bind(ban.program_hash)
            .bind(&ban.marks)
            .bind(&ban.reason)
            .bind(ban.was_stored)
            .bind(ban.created_at)
            .execute(&self.pool)
            .await?;
        self.apply_ban(PlanId(ban.plan_id), &ban.reason).await
    }
}
