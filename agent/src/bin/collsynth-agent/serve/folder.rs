//! The staged files: `jobs/ID/job.json` and its plans. A job's folder appears whole or not at all.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use collsynth_client::Client;
use collsynth_launch::staged::{INDEX, write_files};
use collsynth_model::format_size;
use tempfile::TempDir;
use tokio::sync::Mutex;

pub struct Folder {
    jobs: PathBuf,
    /// Where folders are put together, and taken apart.
    unfinished: PathBuf,
    most_bytes: u64,
    /// One job at a time, so that the count of bytes holds.
    turn: Mutex<()>,
    _only_agent: File,
}

impl Folder {
    pub fn open(root: &Path, most_bytes: u64) -> anyhow::Result<Self> {
        let (jobs, unfinished) = (root.join("jobs"), root.join("unfinished"));
        fs::create_dir_all(&jobs)?;
        let lock = File::create(root.join("lock"))?;
        lock.try_lock().context("another agent uses this folder")?;
        if unfinished.exists() {
            fs::remove_dir_all(&unfinished)?;
        }
        Ok(Self { jobs, unfinished, most_bytes, turn: Mutex::default(), _only_agent: lock })
    }

    pub fn has(&self, job: &str) -> bool {
        self.jobs.join(job).join(INDEX).exists()
    }

    /// Leaves alone whatever is not a job's folder.
    pub fn keep_only(&self, jobs: &[String]) -> io::Result<()> {
        fs::create_dir_all(&self.jobs)?;
        for entry in fs::read_dir(&self.jobs)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if !jobs.contains(&name) && self.has(&name) {
                self.remove(&name)?;
                tracing::info!(job = name, "removed");
            }
        }
        Ok(())
    }

    fn remove(&self, job: &str) -> io::Result<()> {
        fs::rename(self.jobs.join(job), self.scratch()?.path())
    }

    /// Something may have cleaned the folders away.
    fn scratch(&self) -> io::Result<TempDir> {
        fs::create_dir_all(&self.jobs)?;
        fs::create_dir_all(&self.unfinished)?;
        tempfile::tempdir_in(&self.unfinished)
    }

    pub async fn stage(&self, client: &Client, id: &str, node: &str) -> anyhow::Result<()> {
        let _turn = self.turn.lock().await;
        if self.has(id) {
            return Ok(());
        }
        let job = client.job_on(id, node).await?;
        let folder = self.scratch()?;
        let mut bytes = self.bytes_used()?;
        let write = |name: &str, content: &[u8]| {
            bytes += content.len() as u64;
            let most = format_size(self.most_bytes);
            ensure!(
                bytes <= self.most_bytes,
                "the staged files would take over {most}: raise --max-disk"
            );
            Ok(fs::write(folder.path().join(name), content)?)
        };
        write_files(client, id, &job, write).await?;
        fs::set_permissions(folder.path(), Permissions::from_mode(0o755))?;
        Ok(fs::rename(folder.path(), self.jobs.join(id))?)
    }

    fn bytes_used(&self) -> io::Result<u64> {
        let folders =
            fs::read_dir(&self.jobs)?.flatten().filter_map(|job| fs::read_dir(job.path()).ok());
        Ok(folders
            .flatten()
            .flatten()
            .filter_map(|file| file.metadata().ok())
            .map(|file| file.len())
            .sum())
    }
}
