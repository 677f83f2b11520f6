//! Release 0.1 kept requests for the runtime `torch` apart from those for `agent`. The two are one
//! request, so what was stored for `torch` moves to the key for `agent`.
//!
//! No SQL migration can do this, since only the model can compute a key.

use collsynth_model::{Request, RequestKey};
use collsynth_proto::v1;
use prost::Message;
use sqlx::PgConnection;

use crate::{Error, Result, Stage, Store, entry};

impl Store {
    /// Also takes what an older server has added since the last start.
    pub(crate) async fn move_torch_entries(&self) -> Result<()> {
        let keys = sqlx::query_scalar("select key from entries where runtime = $1 order by number");
        for key in keys.bind(v1::Runtime::Torch as i32).fetch_all(&self.pool).await? {
            let mut transaction = self.pool.begin().await?;
            self.move_entry(&mut transaction, RequestKey(key)).await?;
            transaction.commit().await?;
        }
        Ok(())
    }

    async fn move_entry(&self, transaction: &mut PgConnection, old: RequestKey) -> Result<()> {
        type Row = (Vec<u8>, Option<[u8; 32]>, Option<[u8; 32]>, bool);
        let row = sqlx::query_as::<_, Row>(
            "select request, best_id, pinned_id, ticket is not null
            from entries where key = $1 for update",
        );
        let row = row.bind(old.0).fetch_optional(&mut *transaction).await?;
        let Some((request, best, pinned, was_in_progress)) = row else { return Ok(()) };
        let request = v1::Request::decode(request.as_slice()).map_err(Error::database)?;
        let request = Request::try_from(request).map_err(Error::database)?;
        let key = request.key();

        // A new entry has engine version 0, so it is searched again at its next use.
        sqlx::query(
            "insert into entries as e (key, request, runtime, kind, collective, root, ranks, nodes,
                size, in_place, only_method, budget_ms, state, failure_reason, failure_message,
                syntheses, hits, created_at, used_at)
            select $2, $3, $4, kind, collective, root, ranks, nodes,
                size, in_place, only_method, budget_ms,
                case when ticket is null then state else 'cancelled' end,
                failure_reason, failure_message, syntheses, hits, created_at, used_at
            from entries where key = $1
            on conflict (key) do update
            set hits = e.hits + excluded.hits, used_at = greatest(e.used_at, excluded.used_at)",
        )
        .bind(old.0)
        .bind(key.0)
        .bind(v1::Request::from(&request).encode_to_vec())
        .bind(v1::Runtime::Agent as i32)
        .execute(&mut *transaction)
        .await?;
        let found = entry::lock(transaction, key).await?;
        if found.pinned && pinned.is_some() {
            tracing::warn!(%key, "a request had a pin for `torch` and one for `agent`, which stays");
        }

        // The plans' times are for PyTorch's sends and receives. Version 0 has them priced again.
        for statement in [
            "update entries set best_id = null, pinned_id = null where key = $1",
            "update plans set key = $2, engine_version = 0, used_at = now() where key = $1",
            "update entries set best_id = coalesce(best_id, $3), pinned_id = coalesce(pinned_id, $4)
            where key = $2",
            "delete from entries where key = $1",
        ] {
            let statement = sqlx::query(statement).bind(old.0).bind(key.0).bind(best).bind(pinned);
            statement.execute(&mut *transaction).await?;
        }

        move_bans(transaction, Some(old), key).await?;
        let banned = "select id from plans join bans using (key, program_hash) where key = $1";
        let banned = sqlx::query_scalar(banned).bind(key.0).fetch_all(&mut *transaction).await?;
        self.withdraw(transaction, key, &banned).await?;
        if was_in_progress && !found.in_progress() {
            self.begin(transaction, key, Stage::Quick).await?;
        }
        Ok(())
    }
}

/// A ban whose entry was evicted has only a key, from which no request can be read. So it moves
/// when its request comes again.
pub(crate) async fn move_bans(
    transaction: &mut PgConnection,
    torch_key: Option<RequestKey>,
    key: RequestKey,
) -> Result<()> {
    let update = sqlx::query("update bans set key = $2 where key = $1");
    update.bind(torch_key.map(|key| key.0)).bind(key.0).execute(transaction).await?;
    Ok(())
}
