//! The staged files: `jobs/ID/job.json` and its plans. An index appears only after all its plans.
//!
//! Others may keep files here too. So nothing is removed or replaced but an index that an agent has
//! written into the folder of that name, and the plans that it lists.

use std::collections::HashSet;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use collsynth_client::Client;
use collsynth_launch::staged::{INDEX, plan_name, write_files};
use collsynth_model::format_size;
use serde::Deserialize;
use tokio::sync::Mutex;

/// Starts the name of a folder in which a job is put together.
const DRAFT: &str = ".collsynth-draft-";

pub struct Folder {
    root: PathBuf,
    jobs: PathBuf,
    most_bytes: u64,
    /// One job at a time, so that the count of bytes holds.
    turn: Mutex<()>,
    locked_root: File,
}

#[derive(Deserialize)]
struct Index {
    #[serde(rename = "format_version")]
    _format_version: u32,
    id: String,
    /// Absent in what release 0.1 staged, and in what people write.
    job_version: Option<String>,
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Group {
    bindings: Vec<Binding>,
}

#[derive(Deserialize)]
struct Binding {
    file: Option<String>,
}

impl Index {
    fn read(folder: &Path, id: &str) -> Option<Self> {
        let index = serde_json::from_slice::<Self>(&fs::read(folder.join(INDEX)).ok()?).ok()?;
        (index.id == id).then_some(index)
    }

    fn plans(&self) -> HashSet<&str> {
        let bindings = self.groups.iter().flat_map(|group| &group.bindings);
        bindings.filter_map(|binding| binding.file.as_deref()).collect()
    }
}

impl Folder {
    pub fn open(root: &Path, most_bytes: u64) -> anyhow::Result<Self> {
        let jobs = root.join("jobs");
        fs::create_dir_all(&jobs)?;
        let locked_root = File::open(root)?;
        locked_root.try_lock().context("another agent uses this folder")?;
        for entry in fs::read_dir(root)?.flatten() {
            if entry.file_name().as_encoded_bytes().starts_with(DRAFT.as_bytes()) {
                fs::remove_dir_all(entry.path())?;
            }
        }
        Ok(Self { root: root.into(), jobs, most_bytes, turn: Mutex::default(), locked_root })
    }

    /// Only one agent at a time can have this name, and one that is restarted has it again.
    pub fn agent_name(&self) -> io::Result<String> {
        let (boot, root) =
            (fs::read("/proc/sys/kernel/random/boot_id")?, self.locked_root.metadata()?);
        Ok(collsynth_runtime::digest(&[
            &boot,
            &root.dev().to_le_bytes(),
            &root.ino().to_le_bytes(),
        ]))
    }

    pub fn has(&self, job: &str) -> bool {
        self.jobs.join(job).join(INDEX).exists()
    }

    pub fn keep_only(&self, is_live: impl Fn(&str) -> bool) -> io::Result<()> {
        for (folder, index) in self.staged()?.filter(|(_, index)| !is_live(&index.id)) {
            remove_index(&folder)?;
            remove_plans(&folder, index.plans())?;
            tracing::info!(job = index.id, "removed");
        }
        Ok(())
    }

    /// The folders that an agent has staged.
    fn staged(&self) -> io::Result<impl Iterator<Item = (PathBuf, Index)>> {
        // Something may have cleaned the folders away.
        fs::create_dir_all(&self.jobs)?;
        let folders =
            fs::read_dir(&self.jobs)?.flatten().filter(|entry| !entry.path().is_symlink());
        Ok(folders.filter_map(|entry| {
            let index = Index::read(&entry.path(), entry.file_name().to_str()?)?;
            index.job_version.is_some().then(|| (entry.path(), index))
        }))
    }

    /// An id is used again once its job is long gone, and a job's plans can be withdrawn. So files
    /// count only if they are of this `version`.
    pub async fn stage(
        &self,
        client: &Client,
        id: &str,
        version: &str,
        node: &str,
    ) -> anyhow::Result<()> {
        let _turn = self.turn.lock().await;
        let folder = self.jobs.join(id);
        let old = Index::read(&folder, id);
        ensure!(
            !folder.is_symlink() && (old.is_some() || !self.has(id)),
            "{} holds something that no agent has staged: move it away",
            folder.display()
        );
        let old = old.filter(|old| old.job_version.is_some());
        match &old {
            Some(old) if old.job_version.as_deref() == Some(version) => return Ok(()),
            Some(_) => remove_index(&folder)?,
            None if self.has(id) => {
                let mut names = (1..).map(|n| folder.join(format!("{INDEX}.kept-{n}")));
                let unused = names.find(|path| !path.exists()).expect("the numbers do not end");
                fs::rename(folder.join(INDEX), unused)?;
            }
            None => {}
        }
        let staged = self.write(client, id, node, &folder).await;
        if let Some(old) = old {
            let new = Index::read(&folder, id);
            let kept = new.as_ref().map(Index::plans).unwrap_or_default();
            remove_plans(&folder, &old.plans() - &kept)?;
        }
        staged
    }

    async fn write(&self, client: &Client, id: &str, node: &str, to: &Path) -> anyhow::Result<()> {
        let job = client.job_on(id, node).await?;
        let (mut bytes, mut names) = (self.bytes_used()?, Vec::new());
        let draft = tempfile::Builder::new().prefix(DRAFT).tempdir_in(&self.root)?;
        let write = |name: &str, content: &[u8]| {
            bytes += content.len() as u64;
            let most = format_size(self.most_bytes);
            ensure!(
                bytes <= self.most_bytes,
                "the staged files would take over {most}: raise --max-disk"
            );
            names.push(name.to_owned());
            Ok(fs::write(draft.path().join(name), content)?)
        };
        write_files(client, id, &job, write).await?;
        if !to.exists() {
            fs::set_permissions(draft.path(), Permissions::from_mode(0o755))?;
            return Ok(fs::rename(draft.path(), to)?);
        }
        // A plan's name is the hash of its content, and the index comes last.
        for name in names.iter().filter(|name| draft.path().join(name).exists()) {
            fs::rename(draft.path().join(name), to.join(name))?;
        }
        Ok(())
    }

    fn bytes_used(&self) -> io::Result<u64> {
        let bytes = self.staged()?.map(|(folder, index)| {
            let files = index.plans().into_iter().chain([INDEX]);
            let files = files.filter_map(|name| folder.join(name).metadata().ok());
            files.map(|file| file.len()).sum::<u64>()
        });
        Ok(bytes.sum())
    }
}

fn remove_index(folder: &Path) -> io::Result<()> {
    fs::remove_file(folder.join(INDEX))
}

/// The folder goes too, unless more is in it.
fn remove_plans(folder: &Path, names: HashSet<&str>) -> io::Result<()> {
    for name in names {
        let path = folder.join(name);
        if fs::read(&path).is_ok_and(|file| name == plan_name(&file)) {
            fs::remove_file(path)?;
        }
    }
    _ = fs::remove_dir(folder);
    Ok(())
}
