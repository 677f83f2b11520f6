//! A Postgres of our own: the system's programs, run on one folder and reached only through it.

mod backup;
mod cluster;
mod programs;

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Child;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::backup::Backup;
use self::cluster::Cluster;
use crate::Database;

const RESTART_PAUSE: Duration = Duration::from_secs(1);
const BACKUP_PAUSE: Duration = Duration::from_secs(3600);

/// A running Postgres. It is restarted if it dies, and it ends with this process, however that ends.
pub struct PrivatePostgres {
    database: Database,
    stop: CancellationToken,
    supervisor: JoinHandle<()>,
    _only_server: File,
}

impl PrivatePostgres {
    /// Keeps its data in `data_dir/postgres` and its log in `data_dir/postgres.log`.
    pub async fn start(data_dir: &Path) -> Result<Self> {
        let cannot_use = || format!("cannot use {} as the data folder", data_dir.display());
        fs::create_dir_all(data_dir).with_context(cannot_use)?;
        let only_server =
            File::options().create(true).append(true).open(data_dir.join("serve.lock"));
        let only_server = only_server.with_context(cannot_use)?;
        ensure!(
            only_server.try_lock().is_ok(),
            "another `collsynth serve` is using {}: stop it, or give this one another --data-dir",
            data_dir.display()
        );
        let backup = Backup::of(data_dir);
        let cluster = backup.up_to_date_cluster().await?;
        let postgres = cluster.start().await?;
        let (database, stop) = (cluster.database(), CancellationToken::new());
        let supervisor = tokio::spawn(supervise(cluster, postgres, backup, stop.clone()));
        Ok(Self { database, stop, supervisor, _only_server: only_server })
    }

    pub fn database(&self) -> &Database {
        &self.database
    }

    pub async fn stop(self) {
        self.stop.cancel();
        self.supervisor.await.expect("the supervisor does not panic");
    }
}

async fn supervise(cluster: Cluster, mut postgres: Child, backup: Backup, stop: CancellationToken) {
    let keep_running = async {
        loop {
            let status = postgres.wait().await;
            tracing::error!(?status, "the private Postgres has ended; starting it again");
            sleep(RESTART_PAUSE).await;
            match cluster.start().await {
                Ok(restarted) => postgres = restarted,
                Err(error) => tracing::error!("{error:#}"),
            }
        }
    };
    let keep_backup = async {
        loop {
            sleep(BACKUP_PAUSE).await;
            _ = backup.write(&cluster).await.inspect_err(|error| tracing::error!("{error:#}"));
        }
    };
    stop.run_until_cancelled(async { tokio::join!(keep_running, keep_backup) }).await;
    _ = backup.write_and_stop(&cluster, postgres).await.inspect_err(|e| tracing::error!("{e:#}"));
}
