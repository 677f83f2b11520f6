//! All of the service's state: the SQL, the queue, and the private Postgres.
//!
//! Internal to collsynth: this interface may change in any release.

mod changes;
mod entry;
mod jobs;
mod nodes;
mod operator;
mod plans;
mod private;
mod queue;
mod reads;
mod runs;
mod submissions;
mod synthesis;
mod torch;
mod trace;
mod upkeep;

use std::str::FromStr;
use std::time::Duration;

use collsynth_model::RequestKey;
use graphile_worker::WorkerUtils;
use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool};

pub use crate::changes::{Changes, Waiter};
pub use crate::entry::{Entry, Filter, PlanSummary, Stage, State};
pub use crate::jobs::{JobFilter, NewJob};
pub use crate::nodes::{Registered, SILENCE};
pub use crate::operator::Prefix;
pub use crate::plans::{Author, Candidate, PIECE_BYTES, Published, Unfit};
pub use crate::private::PrivatePostgres;
pub use crate::queue::{Queued, Slots, Task};
use crate::reads::Reads;
pub use crate::runs::NewRun;
pub use crate::submissions::{Submission, Verdict};
pub use crate::synthesis::{Demand, Reason, Work};
pub use crate::trace::continue_trace;
pub use crate::upkeep::{Stats, Usage};

const CONNECTIONS: u32 = 10;
const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection in constant use is not tested first, which would double the cost of a hit.
const TEST_WHEN_IDLE: Duration = Duration::from_millis(500);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the database failed: {0}")]
    Database(Box<dyn std::error::Error + Send + Sync>),
    #[error("`{0}` is not an id or a key: give 4 to 64 of its hexadecimal digits")]
    Malformed(String),
    #[error("several ids or keys start with {0}: give more digits")]
    Ambiguous(String),
    #[error("the service has no {0}")]
    NotFound(String),
    #[error("an operator has banned this plan{}{}", if .0.is_empty() { "" } else { ": " }, .0)]
    Banned(String),
    #[error("the entry is pinned: unpin it first")]
    Pinned,
    #[error("the stored plan was damaged, and is being made again")]
    Damaged,
    #[error("{0} requests already wait for a first plan, which is the limit")]
    QueueFull(u32),
    #[error("job {0} holds a plan of this entry: end the job first, or ban the plan")]
    InUse(String),
    #[error("job {0} exists, with other ranks, groups or needs")]
    JobDiffers(String),
    #[error("job {0} has ended or expired: take a new id")]
    JobOver(String),
    #[error("{0}")]
    CannotRun(String),
}

impl Error {
    fn database(error: impl std::error::Error + Send + Sync + 'static) -> Self {
        Self::Database(Box::new(error))
    }

    fn no_entry(key: RequestKey) -> Self {
        Self::NotFound(format!("entry {key}"))
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        Self::database(error)
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Where a Postgres database is.
#[derive(Clone)]
pub struct Database(PgConnectOptions);

impl FromStr for Database {
    type Err = anyhow::Error;

    /// The error does not repeat the URL, which may hold a password.
    fn from_str(url: &str) -> anyhow::Result<Self> {
        let is_postgres = url.starts_with("postgres://") || url.starts_with("postgresql://");
        anyhow::ensure!(is_postgres, "the database URL must start with postgres://");
        let options = url.parse().map_err(|error| anyhow::anyhow!("bad database URL: {error}"))?;
        Ok(Self(options))
    }
}

impl Database {
    fn pool(&self, connections: u32) -> PgPool {
        PgPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .after_connect(|connection, _| {
                // A process that freezes inside a transaction must not keep its entry locked.
                let limit = sqlx::query("set idle_in_transaction_session_timeout = '15s'");
                Box::pin(async move { limit.execute(connection).await.map(drop) })
            })
            .test_before_acquire(false)
            .before_acquire(|connection, metadata| {
                Box::pin(async move {
                    if metadata.idle_for > TEST_WHEN_IDLE {
                        connection.ping().await?;
                    }
                    Ok(true)
                })
            })
            .connect_lazy_with(self.0.clone())
    }
}

/// A pool of connections. Cheap to clone.
#[derive(Clone)]
pub struct Store {
    database: Database,
    pool: PgPool,
    queue: WorkerUtils,
    reads: Reads,
}

impl Store {
    /// Brings the schema up to date. One that is newer than this program is left as it is.
    pub async fn connect(database: &Database) -> Result<Self> {
        // Unlike a pool, one connection tells why it cannot be made.
        let connecting = PgConnection::connect_with(&database.0);
        let mut connection = tokio::time::timeout(4 * ACQUIRE_TIMEOUT, connecting)
            .await
            .map_err(Error::database)??;
        let pool = database.pool(CONNECTIONS);
        let queue = WorkerUtils::new(pool.clone(), queue::SCHEMA);

        // One lock for all migrations. It ends with the connection.
        let lock = sqlx::query("select pg_advisory_lock(hashtext('collsynth migrations'))");
        lock.execute(&mut connection).await?;
        let mut migrator = sqlx::migrate!("../migrations");
        migrator.set_ignore_missing(true).set_locking(false);
        migrator.run_direct(None, &mut connection, false).await.map_err(Error::database)?;
        queue.migrate().await.map_err(Error::database)?;
        let store =
            Self { database: database.clone(), reads: Reads::start(pool.clone()), pool, queue };
        store.move_torch_entries().await?;
        connection.close().await?;
        Ok(store)
    }

    pub async fn is_reachable(&self) -> bool {
        let answer = sqlx::query("select").execute(&self.pool);
        matches!(tokio::time::timeout(ACQUIRE_TIMEOUT, answer).await, Ok(Ok(_)))
    }
}

fn milliseconds(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
