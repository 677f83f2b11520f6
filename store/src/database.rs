//! Connections to the database, and the watch that ends them when it has moved.

use std::fs::File;
use std::net::{Shutdown, TcpStream};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::str::FromStr;
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgPoolOptions};
use sqlx::{Connection, PgConnection, PgPool};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const ACQUIRE_TIMEOUT: Duration = Duration::from_secs(5);
/// A connection in constant use is not tested first, which would double the cost of a hit.
const TEST_WHEN_IDLE: Duration = Duration::from_millis(500);
const PROBE_PAUSE: Duration = Duration::from_secs(2);
/// A database that leaves a probe unanswered for this long is gone.
const SILENCE: Duration = Duration::from_secs(8);
/// The SQLSTATE of a write in a read-only transaction.
const READ_ONLY: &str = "25006";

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
        Ok(Self::new(options))
    }
}

impl Database {
    pub(crate) fn new(options: PgConnectOptions) -> Self {
        // PgBouncer refuses this setting, and floats travel in binary anyway.
        Self(options.extra_float_digits(None))
    }

    /// Unlike a pool, one connection tells why it cannot be made.
    pub(crate) async fn connect(&self) -> sqlx::Result<PgConnection> {
        PgConnection::connect_with(&self.0).await
    }

    pub(crate) fn pool(&self, connections: u32) -> PgPool {
        PgPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(ACQUIRE_TIMEOUT)
            .after_connect(|connection, _| Box::pin(prepare(connection)))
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

    /// Keeps telling whether the database takes writes, for as long as anyone listens.
    pub(crate) fn watch(&self, connection: PgConnection) -> watch::Receiver<bool> {
        let (sender, receiver) = watch::channel(true);
        let (database, mut connection) = (self.clone(), Some(connection));
        tokio::spawn(async move {
            while timeout(PROBE_PAUSE, sender.closed()).await.is_err() {
                let probed = timeout(SILENCE, database.probe(connection.take())).await;
                let (trouble, has_moved) = match probed {
                    Ok(Ok(sound)) => {
                        connection = Some(sound);
                        (None, false)
                    }
                    Ok(Err(error)) => (Some(error.to_string()), is_read_only(&error)),
                    Err(_) => (Some(format!("it has not answered in {SILENCE:?}")), true),
                };
                if has_moved {
                    database.cut_connections();
                }
                match (sender.send_replace(trouble.is_none()), trouble) {
                    (true, Some(cause)) => tracing::warn!(cause, "the database takes no writes"),
                    (false, None) => tracing::warn!("the database is back"),
                    _ => {}
                }
            }
        });
        receiver
    }

    async fn probe(&self, connection: Option<PgConnection>) -> sqlx::Result<PgConnection> {
        let mut connection = match connection {
            Some(connection) => connection,
            None => self.connect().await?,
        };
        let write = sqlx::raw_sql("begin; insert into probes values (repeat('x', 900)); rollback");
        sqlx::Executor::execute(&mut connection, write).await?;
        Ok(connection)
    }

    /// Ends every connection of this process to the database's port. Whatever waits on one then
    /// fails at once, and whoever connects again looks the name up again. sqlx has no timeout for a
    /// query, and does not hand out its sockets, so they are found among the open files.
    fn cut_connections(&self) {
        let open = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
        for number in open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()) {
            // SAFETY: at worst the number is closed or reused by now. Only the copy is then examined.
            let Ok(copy) = unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned() else {
                continue;
            };
            let copy = File::from(copy);
            if copy.metadata().is_ok_and(|file| file.file_type().is_socket()) {
                let socket = TcpStream::from(OwnedFd::from(copy));
                if socket.peer_addr().is_ok_and(|peer| peer.port() == self.0.get_port()) {
                    _ = socket.shutdown(Shutdown::Both);
                }
            }
        }
    }
}

/// Refuses a standby, which a name may still lead to during a failover.
async fn prepare(connection: &mut PgConnection) -> sqlx::Result<()> {
    // A process that freezes inside a transaction must not keep its entry locked.
    // Compiling a long query takes Postgres far longer than running it, and holds the connection.
    let setup = sqlx::query_scalar(
        "select current_setting('transaction_read_only')::boolean,
            set_config('idle_in_transaction_session_timeout', '15s', false),
            set_config('jit', 'off', false)",
    );
    if setup.fetch_one(connection).await? {
        sleep(PROBE_PAUSE / 4).await;
        return Err(sqlx::Error::Configuration("the database is read-only".into()));
    }
    Ok(())
}

fn is_read_only(error: &sqlx::Error) -> bool {
    error.as_database_error().and_then(|error| error.code()).is_some_and(|code| code == READ_ONLY)
}
