//! The library that records a running job's NCCL calls. It is C, in `plugin/`, so that it brings no
//! runtime into the job. `collsynth` carries it, and writes it beside the records.
//!
//! Internal to collsynth: this interface may change in any release.

use std::fs::Permissions;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;

const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/capture.so"));

/// Has every NCCL process that `command` starts write a `.jsonl` file into `folder`.
pub fn prepare(command: &mut Command, folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let folder = folder.canonicalize()?;
    let library = folder.join("libnccl-profiler-collsynth.so");
    // Another job may have the file mapped, and would crash if it were written in place.
    let readable = Permissions::from_mode(0o644);
    let mut draft =
        tempfile::Builder::new().suffix(".so").permissions(readable).tempfile_in(&folder)?;
    draft.write_all(LIBRARY)?;
    draft.persist(&library)?;
    command.env("NCCL_PROFILER_PLUGIN", library).env("COLLSYNTH_CAPTURE_DIR", folder);
    // Otherwise NCCL, from 2.29.2 on, tells a plugin of no broadcast, and gives it later kernels'
    // times for the wrong calls.
    command.env("NCCL_ALLGATHERV_ENABLE", "0");
    Ok(())
}
