//! The library travels inside this program, and is written to the cache folder for jobs to load.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use collsynth_runtime::digest;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Uid;
use tempfile::NamedTempFile;

use crate::{preload, private_folder};

static LIBRARY: &[u8] = collsynth_embed::include_shared_library!(collsynth_nccl);
const NAME: &str = "libcollsynth_nccl";
const WRITABLE_BY_ALL: u32 = 0o002;

/// The library's path. Its name holds a digest, so no build ever loads the file of another.
pub fn install() -> anyhow::Result<PathBuf> {
    ensure!(!LIBRARY.is_empty(), "this program was built without the library");
    install_in_cache()
        .map_err(|error| anyhow!("{error:#}. COLLSYNTH_CACHE_DIR can name another folder"))
}

/// Also true for the library of another build.
pub fn is_ours(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(NAME.as_bytes()))
}

fn install_in_cache() -> anyhow::Result<PathBuf> {
    let folder = private_folder("libraries")?;
    check_folder(&folder)?;
    let path = folder.join(format!("{NAME}-{}.so", digest(&[LIBRARY])));
    write(&folder, &path).with_context(|| format!("cannot write {}", path.display()))?;
    Ok(path)
}

fn check_folder(folder: &Path) -> anyhow::Result<()> {
    preload::check_path(folder)?;
    let (shown, found) = (folder.display(), fs::metadata(folder)?);
    // Whoever can write there can run code in the job.
    let is_private =
        found.uid() == Uid::effective().as_raw() && found.mode() & WRITABLE_BY_ALL == 0;
    ensure!(is_private, "another user can write to {shown}");
    ensure!(!statvfs(folder)?.flags().contains(FsFlags::ST_NOEXEC), "{shown} is mounted noexec");
    Ok(())
}

/// Only a damaged file is replaced. Over NFS, replacing crashes the jobs that have it loaded.
fn write(folder: &Path, path: &Path) -> io::Result<()> {
    let is_damaged = match fs::read(path) {
        Ok(found) if found == LIBRARY => return Ok(()),
        found => found.is_ok(),
    };
    let mut draft = NamedTempFile::new_in(folder)?;
    draft.write_all(LIBRARY)?;
    draft.as_file().sync_all()?;
    let placed = if is_damaged { draft.persist(path) } else { draft.persist_noclobber(path) };
    match placed {
        // Another rank was faster.
        Err(failure) if failure.error.kind() == ErrorKind::AlreadyExists => Ok(()),
        placed => Ok(placed.map(drop)?),
    }
}
