//! The staged files: `jobs/ID/job.json` and its plans. A job's folder appears whole or not at all.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use collsynth_client::{Client, v1};
use collsynth_model::{PlanId, format_size};
use collsynth_proto::describe::runtime_name;
use collsynth_proto::job::{UsedPlan, parts_of, used_plan};
use collsynth_proto::{decode_plan, encode_plan, objects};
use collsynth_renumber::renumbered;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::Mutex;

const FORMAT_VERSION: u32 = 1;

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
        self.jobs.join(job).join("job.json").exists()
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
        let mut write = |name: &str, content: &[u8]| {
            bytes += content.len() as u64;
            let most = format_size(self.most_bytes);
            ensure!(
                bytes <= self.most_bytes,
                "the staged files would take over {most}: raise --max-disk"
            );
            Ok(fs::write(folder.path().join(name), content)?)
        };
        let mut names = HashMap::new();
        for key in job.bindings.iter().filter_map(used_plan) {
            if names.contains_key(&key) {
                continue;
            }
            let file = client.fetch_plan(key.0).await?;
            let new_rank: Vec<_> = key.1.iter().map(|&rank| rank as usize).collect();
            let renumber =
                move || anyhow::Ok(encode_plan(&renumbered(decode_plan(&file)?, &new_rank)?));
            let file = tokio::task::spawn_blocking(renumber)
                .await?
                .with_context(|| format!("plan {:.12}", key.0))?;
            let name = format!("{}.plan", PlanId::of(&file));
            write(&name, &file)?;
            names.insert(key, name);
        }
        let index = index(id, &job, &names).context("the server's job is incomplete")?;
        write("job.json", format!("{index:#}\n").as_bytes())?;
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

fn index(id: &str, job: &v1::Job, names: &HashMap<UsedPlan, String>) -> Option<Value> {
    let spec = job.spec.as_ref()?;
    let mut groups = BTreeMap::<_, Vec<Value>>::new();
    for binding in &job.bindings {
        let (set, group, need) = parts_of(spec, binding)?;
        let mut object = objects::binding(binding, need);
        object["plan_id"] = json!(used_plan(binding).map(|(id, _)| id));
        object["file"] = json!(used_plan(binding).and_then(|used| names.get(&used)));
        groups.entry((&set.name, &group.ranks)).or_default().push(object);
    }
    let groups = groups.into_iter().map(
        |((set, ranks), bindings)| json!({ "set": set, "ranks": ranks, "bindings": bindings }),
    );
    let places = spec.ranks.iter().map(|place| json!({ "node": place.node, "gpu": place.gpu }));
    Some(json!({
        "format_version": FORMAT_VERSION,
        "id": id,
        "runtime": runtime_name(spec.runtime),
        "ranks": Value::from_iter(places),
        "groups": Value::from_iter(groups),
    }))
}
