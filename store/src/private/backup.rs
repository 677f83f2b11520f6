//! The dump through which the data moves to a newer Postgres, whose files have another format.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use tokio::process::Child;

use super::cluster::{Cluster, lock_folder, stop, succeed};
use super::programs::{self, Programs};

/// Only what has this name in the data folder is ever removed.
const DRAFT: &str = ".collsynth-draft-";

pub struct Backup {
    data_dir: PathBuf,
    file: PathBuf,
    /// The hash of the dump that we wrote, and after a clean stop that of Postgres's control file.
    record: PathBuf,
    cluster: PathBuf,
}

impl Backup {
    pub fn of(data_dir: &Path) -> Self {
        let (file, cluster) = (data_dir.join("collsynth-backup.dump"), data_dir.join("postgres"));
        Self { data_dir: data_dir.into(), record: file.with_extension("hashes"), file, cluster }
    }

    /// Creates, restores or upgrades the cluster as needed.
    pub async fn up_to_date_cluster(&self) -> Result<Cluster> {
        self.remove_drafts().await?;
        let installed = programs::installed();
        let newest = installed.first().context(
            "Postgres is not installed: run `apt-get install postgresql`, or name a database in \
             COLLSYNTH_DATABASE_URL",
        )?;
        if !self.cluster.exists() {
            fs::rename(self.new_cluster(newest).await?, &self.cluster)?;
        } else if self.file.exists() && !self.is_ours() {
            let file = self.file.display();
            tracing::warn!("{file} is not restored, since the folder already has a database");
        }
        let version = fs::read_to_string(self.cluster.join("PG_VERSION")).ok();
        let version: u32 =
            version.and_then(|text| text.trim().parse().ok()).with_context(|| {
                format!(
                    "{} holds no data of Postgres: give another --data-dir",
                    self.cluster.display()
                )
            })?;
        match installed.iter().find(|programs| programs.version == version) {
            Some(own) if version >= newest.version => return Cluster::open(own, &self.cluster),
            Some(own) => {
                let old = Cluster::open(own, &self.cluster)?;
                self.write_and_stop(&old, old.start().await?).await?;
            }
            None if version < newest.version && self.is_whole() => {}
            None => bail!(self.way_out(version, newest.version)),
        }
        let (new, aside) =
            (self.new_cluster(newest).await?, self.unused_name(&format!("postgres-{version}.old")));
        fs::rename(&self.cluster, &aside)?;
        fs::rename(new, &self.cluster)?;
        let (to, old) = (newest.version, aside.display());
        tracing::warn!("moved the data from Postgres {version} to {to}. {old} can be removed");
        Cluster::open(newest, &self.cluster)
    }

    pub async fn write(&self, cluster: &Cluster) -> Result<()> {
        let draft = tempfile::Builder::new().prefix(DRAFT).tempfile_in(&self.data_dir)?;
        let mut dump = cluster.client("pg_dump")?;
        dump.args(["--format=custom", "--compress=1"]).stdout(draft.reopen()?);
        succeed(dump).await.context("cannot back up the database")?;
        draft.as_file().sync_all()?;
        if self.file.exists() && !self.is_ours() {
            fs::rename(&self.file, self.unused_name("collsynth-backup.dump.kept"))?;
        }
        draft.persist(&self.file)?;
        Ok(fs::write(&self.record, hash(&self.file)?)?)
    }

    /// Nobody may write to the database any more.
    pub async fn write_and_stop(&self, cluster: &Cluster, postgres: Child) -> Result<()> {
        let written = self.write(cluster).await;
        stop(postgres).await.and(written)?;
        Ok(fs::write(&self.record, self.both_hashes()?)?)
    }

    fn is_ours(&self) -> bool {
        let found = fs::read_to_string(&self.record).ok().zip(hash(&self.file).ok());
        found.is_some_and(|(record, dump)| record.starts_with(&dump))
    }

    /// Whether Postgres has not run since the dump was made.
    fn is_whole(&self) -> bool {
        let found = fs::read_to_string(&self.record).ok().zip(self.both_hashes().ok());
        found.is_some_and(|(record, hashes)| record == hashes)
    }

    /// Postgres rewrites its control file at each start.
    fn both_hashes(&self) -> io::Result<String> {
        Ok(hash(&self.file)? + &hash(&self.cluster.join("global/pg_control"))?)
    }

    /// In a draft folder, so that an interruption leaves no half-made cluster.
    async fn new_cluster(&self, programs: &Programs) -> Result<PathBuf> {
        tracing::info!(folder = %self.cluster.display(), "creating a private Postgres");
        let mut draft = tempfile::Builder::new();
        let draft = draft.prefix(DRAFT).permissions(Permissions::from_mode(0o700));
        let draft = draft.tempdir_in(&self.data_dir)?;
        let cluster = Cluster::create(programs, draft.path()).await?;
        if self.file.exists() {
            tracing::warn!("restoring {}", self.file.display());
            let mut restore = cluster.client("pg_restore")?;
            restore.args(["--single-transaction", "--no-owner", "--no-privileges"]);
            restore.stdin(File::open(&self.file)?);
            let postgres = cluster.start().await?;
            let restored = succeed(restore).await;
            let restored = stop(postgres).await.and(restored);
            restored.with_context(|| format!("cannot restore {}", self.file.display()))?;
        }
        Ok(draft.keep())
    }

    async fn remove_drafts(&self) -> Result<()> {
        for entry in fs::read_dir(&self.data_dir)? {
            let entry = entry?;
            if !entry.file_name().as_encoded_bytes().starts_with(DRAFT.as_bytes()) {
                continue;
            }
            if entry.file_type()?.is_dir() {
                let _its_postgres_has_ended = lock_folder(&entry.path()).await?;
                fs::remove_dir_all(entry.path())?;
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    fn unused_name(&self, start: &str) -> PathBuf {
        let mut names = (1..).map(|n| self.data_dir.join(format!("{start}-{n}")));
        names.find(|path| path.symlink_metadata().is_err()).expect("the numbers do not end")
    }

    fn way_out(&self, version: u32, newest: u32) -> String {
        let (folder, variable) = (self.cluster.display(), programs::VARIABLE);
        let mut text = format!(
            "{folder} was written by Postgres {version}, and only {newest} is installed. Nothing \
             was changed. Install the package postgresql-{version} beside it, or run `micromamba \
             create -p DIR -c conda-forge postgresql={version}` and put DIR/bin on the PATH or in \
             {variable}. Then start again"
        );
        if self.file.exists() && version < newest {
            let file = self.file.display();
            text += &format!(". Or move {folder} away, to restore {file}, which may be older");
        }
        text
    }
}

fn hash(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(format!("{:x}\n", hasher.finalize()))
}
