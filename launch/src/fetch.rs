//! Gets a job's plans from the server, where no agent has staged them.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use collsynth_client::{Client, ConnectOptions};
use collsynth_runtime::digest;

use crate::{private_folder, staged, variable};

const PATIENCE: Duration = Duration::from_secs(60);

/// A folder like the one that an agent stages. `None` if the variables ask for none.
pub fn job_folder() -> anyhow::Result<Option<PathBuf>> {
    let is_disabled = variable("COLLSYNTH_DISABLE").is_some_and(|value| value == "1");
    let is_staged = variable("COLLSYNTH_JOB_DIR").is_some_and(|folder| is_whole(folder.as_ref()));
    let wanted = variable("COLLSYNTH_SERVER").zip(variable("COLLSYNTH_JOB_ID"));
    let Some((server, id)) = wanted.filter(|_| !is_disabled && !is_staged) else { return Ok(None) };

    let (server, id) = (server.to_string_lossy(), id.to_string_lossy());
    let threads = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let folder =
        threads.block_on(async { tokio::time::timeout(PATIENCE, fetch(&server, &id)).await });
    // A lookup of the server's name may still be waiting.
    threads.shutdown_background();
    folder.with_context(|| format!("{server} took over {PATIENCE:?}"))?.map(Some)
}

async fn fetch(server: &str, id: &str) -> anyhow::Result<PathBuf> {
    let options = ConnectOptions {
        token_file: variable("COLLSYNTH_TOKEN_FILE").map(PathBuf::from),
        ca_file: variable("COLLSYNTH_CA_FILE").map(PathBuf::from),
        insecure: variable("COLLSYNTH_INSECURE").is_some_and(|value| value == "1"),
    };
    let client = Client::connect(server, &options).await?;
    let jobs = private_folder("jobs")?;
    let draft = tempfile::tempdir_in(&jobs)?;
    let write = |name: &str, content: &[u8]| Ok(fs::write(draft.path().join(name), content)?);
    staged::write_files(&client, id, &client.job(id).await?, write).await?;

    // The index names each plan by its hash, so equal indexes mean equal folders.
    let folder = jobs.join(digest(&[&fs::read(draft.path().join(staged::INDEX))?]));
    match fs::rename(draft.path(), &folder) {
        // Another rank was faster.
        Err(_) if is_whole(&folder) => Ok(folder),
        moved => Ok(moved.map(|()| folder)?),
    }
}

fn is_whole(folder: &Path) -> bool {
    folder.join(staged::INDEX).exists()
}
