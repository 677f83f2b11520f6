//! Finding entries and plans by the start of their names, and what an operator does to them.

use std::fmt;
use std::str::FromStr;

use collsynth_model::{PlanId, RequestKey};

use crate::plans::{lock_entry_of, touch_served};
use crate::{Entry, Error, Result, Store, entry};

/// The first digits of an id or a key, as the range of hashes that start with them.
pub struct Prefix {
    digits: String,
    first: [u8; 32],
    last: [u8; 32],
}

impl FromStr for Prefix {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits = text.trim().to_lowercase();
        let ends = (format!("{digits:0<64}").parse(), format!("{digits:f<64}").parse());
        match ends {
            (Ok(PlanId(first)), Ok(PlanId(last))) if digits.len() >= 4 => {
                Ok(Self { digits, first, last })
            }
            _ => Err(Error::Malformed(format!("{text:.80}"))),
        }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.digits)
    }
}

impl Prefix {
    fn only<T>(&self, what: &str, mut found: Vec<T>) -> Result<T> {
        match found.pop() {
            Some(only) if found.is_empty() => Ok(only),
            Some(_) => Err(Error::Ambiguous(self.to_string())),
            None => Err(Error::NotFound(format!("{what} {self}"))),
        }
    }
}

impl Store {
    /// The entry that has this key, or has or had a plan with this id.
    pub async fn find_entry(&self, prefix: &Prefix) -> Result<RequestKey> {
        let keys = sqlx::query_scalar(
            "select key from entries where key between $1 and $2
            union select key from plans where id between $1 and $2
            union select key from bans where plan_id between $1 and $2 limit 2",
        );
        let keys = keys.bind(prefix.first).bind(prefix.last).fetch_all(&self.pool).await?;
        prefix.only("entry or plan", keys).map(RequestKey)
    }

    /// Fails for a plan that has been banned.
    pub async fn find_plan(&self, prefix: &Prefix) -> Result<PlanId> {
        match self.find_plan_or_ban(prefix).await? {
            (id, None) => Ok(PlanId(id)),
            (_, Some(reason)) => Err(Error::Banned(reason)),
        }
    }

    pub(crate) async fn find_plan_or_ban(
        &self,
        prefix: &Prefix,
    ) -> Result<([u8; 32], Option<String>)> {
        let found = sqlx::query_as(
            "select id, null from plans where id between $1 and $2
            union all select plan_id, reason from bans where plan_id between $1 and $2 limit 2",
        );
        prefix.only("plan", found.bind(prefix.first).bind(prefix.last).fetch_all(&self.pool).await?)
    }

    pub async fn pin(&self, id: PlanId) -> Result<Entry> {
        let mut transaction = self.pool.begin().await?;
        let key = lock_entry_of(&mut transaction, id).await?;
        set_pin(transaction, key, Some(id)).await
    }

    pub async fn unpin(&self, key: RequestKey) -> Result<Entry> {
        let mut transaction = self.pool.begin().await?;
        entry::lock(&mut transaction, key).await?;
        set_pin(transaction, key, None).await
    }

    pub async fn evict(&self, key: RequestKey) -> Result<()> {
        self.release_jobs().await?;
        let mut transaction = self.pool.begin().await?;
        if entry::lock(&mut transaction, key).await?.pinned {
            return Err(Error::Pinned);
        }
        let holder = "select job from held_plans join plans on id = plan_id where key = $1 limit 1";
        let holder = sqlx::query_scalar(holder).bind(key.0).fetch_optional(&mut *transaction);
        if let Some(job) = holder.await? {
            return Err(Error::InUse(job));
        }
        let delete = sqlx::query("delete from entries where key = $1").bind(key.0);
        delete.execute(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    /// Does nothing to an entry whose work has ended.
    pub async fn cancel(&self, key: RequestKey) -> Result<Entry> {
        let mut transaction = self.pool.begin().await?;
        let cancel = sqlx::query(
            "update entries set ticket = null, state = 'cancelled', budget_ms = searched_ms
            where key = $1 and ticket is not null",
        );
        cancel.bind(key.0).execute(&mut *transaction).await?;
        let entry = entry::lock(&mut transaction, key).await?;
        transaction.commit().await?;
        Ok(entry)
    }
}

async fn set_pin(
    mut transaction: sqlx::PgTransaction<'_>,
    key: RequestKey,
    id: Option<PlanId>,
) -> Result<Entry> {
    touch_served(&mut transaction, key).await?;
    let update = sqlx::query("update entries set pinned_id = $2, used_at = now() where key = $1");
    update.bind(key.0).bind(id.map(|id| id.0)).execute(&mut *transaction).await?;
    let entry = entry::lock(&mut transaction, key).await?;
    transaction.commit().await?;
    Ok(entry)
}
