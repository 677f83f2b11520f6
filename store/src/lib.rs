//! All of the service's state: the SQL, the queue, and the private Postgres.
//!
//! Internal to collsynth: this interface may change in any release.

mod bans;
mod changes;
mod database;
mod entry;
mod items;
mod jobs;
mod nodes;
mod operator;
mod plans;
mod prices;
mod private;
mod queue;
mod reads;
mod runs;
mod savings;
mod submissions;
mod synthesis;
mod torch;
mod trace;
mod upkeep;
mod verdicts;

use std::time::Duration;

use collsynth_model::RequestKey;
use graphile_worker::WorkerUtils;
use sqlx::PgPool;
use tokio::sync::watch;

pub use crate::changes::{Changes, Waiter};
pub use crate::database::Database;
pub use crate::entry::{Entry, Filter, PlanSummary, Stage, State};
pub use crate::items::StoredBan;
pub use crate::jobs::{JobFilter, NewJob};
use crate::nodes::SILENCE;
pub use crate::nodes::{Health, NodeFilter, Registered};
pub use crate::operator::Prefix;
pub use crate::plans::{Author, Candidate, PIECE_BYTES, Published, Unfit};
pub use crate::prices::Pricer;
pub use crate::private::PrivatePostgres;
pub use crate::queue::{Lane, Queued, Slots, Task};
use crate::reads::Reads;
pub use crate::runs::NewRun;
pub use crate::savings::SavingsFilter;
pub use crate::submissions::{Submission, Verdict};
pub use crate::synthesis::{Demand, Reason, Work};
pub use crate::trace::continue_trace;
pub use crate::upkeep::{Stats, Usage};
pub use crate::verdicts::Contender;

const CONNECTIONS: u32 = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(20);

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
    #[error("this plan is banned{}{}", if .0.is_empty() { "" } else { ": " }, .0)]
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
    #[error("a live agent on {host:?} has the name {node}: give this one another with --node")]
    NameTaken { node: String, host: String },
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

/// A pool of connections. Cheap to clone.
#[derive(Clone)]
pub struct Store {
    database: Database,
    pool: PgPool,
    queue: WorkerUtils,
    reads: Reads,
    takes_writes: watch::Receiver<bool>,
}

impl Store {
    /// Brings the schema up to date. One that is newer than this program is left as it is.
    pub async fn connect(database: &Database) -> Result<Self> {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, database.connect());
        let mut connection = connecting.await.map_err(Error::database)??;
        let (_, not_yet_watched) = watch::channel(true);
        let store = Self::on(database, not_yet_watched);

        // One lock for all migrations. A failure ends the connection, and so the lock.
        let lock = sqlx::query("select pg_advisory_lock(hashtext('collsynth migrations'))");
        lock.execute(&mut connection).await?;
        let mut migrator = sqlx::migrate!("../migrations");
        migrator.set_ignore_missing(true).set_locking(false);
        migrator.run_direct(None, &mut connection, false).await.map_err(Error::database)?;
        store.queue.migrate().await.map_err(Error::database)?;
        store.move_torch_entries().await?;
        sqlx::query("select pg_advisory_unlock_all()").execute(&mut connection).await?;
        Ok(Self { takes_writes: database.watch(connection), ..store })
    }

    fn on(database: &Database, takes_writes: watch::Receiver<bool>) -> Self {
        let pool = database.pool(CONNECTIONS);
        let (queue, reads) =
            (WorkerUtils::new(pool.clone(), queue::SCHEMA), Reads::start(pool.clone()));
        Self { database: database.clone(), pool, queue, reads, takes_writes }
    }

    pub fn with_own_pool(&self) -> Self {
        Self::on(&self.database, self.takes_writes.clone())
    }

    /// As of the last probe.
    pub fn takes_writes(&self) -> bool {
        *self.takes_writes.borrow()
    }
}

fn milliseconds(duration: Duration) -> i64 {
    duration.as_millis().try_into().unwrap_or(i64::MAX)
}
