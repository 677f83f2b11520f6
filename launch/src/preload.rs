//! The loader's list of libraries that come before a program's own.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use anyhow::ensure;

use crate::{library, variable};

pub const VARIABLE: &str = "LD_PRELOAD";
/// The list has no way to quote these.
const SEPARATORS: &[u8] = b" :";

pub fn check_path(path: &Path) -> anyhow::Result<()> {
    let fits = !path.as_os_str().as_bytes().iter().any(|byte| SEPARATORS.contains(byte));
    ensure!(fits, "{VARIABLE} cannot hold {}, which has a space or a colon", path.display());
    Ok(())
}

/// Ours, then the chosen NCCL, then what this process was given. `None` if nothing is to be added.
pub fn list_with(ours: Option<PathBuf>, nccl: Option<PathBuf>) -> Option<OsString> {
    let added: Vec<&Path> = ours.iter().chain(&nccl).map(PathBuf::as_path).collect();
    if added.is_empty() {
        return None;
    }
    let given = variable(VARIABLE).unwrap_or_default();
    let given = given.as_bytes().split(|byte| SEPARATORS.contains(byte));
    let given =
        given.filter(|entry| !entry.is_empty()).map(|entry| OsStr::from_bytes(entry).as_ref());
    // An outer launcher may have put in a library of its own, which ours would take for NCCL.
    let kept = given.filter(|entry| !library::is_ours(entry) && !added.contains(entry));
    let entries = added.iter().copied().chain(kept).map(|path| path.as_os_str().as_bytes());
    Some(OsString::from_vec(entries.collect::<Vec<_>>().join(&b':')))
}
