//! Starts a command with the library of `runtime/nccl` preloaded. `collsynth-agent exec` and
//! `python -m collsynth.torch` are both this.
//!
//! Internal to collsynth: this interface may change in any release.

mod arguments;
mod fetch;
mod library;
mod preload;
pub mod staged;

use std::ffi::OsString;
use std::fs::DirBuilder;
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{PathBuf, absolute};
use std::process::Command;

use anyhow::Context;
use collsynth_runtime::{Settings, cache_folder};

pub use crate::arguments::Arguments;

const BAD_INPUT: u8 = 2;
// As in a shell.
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

/// Replaces this process by `command`, so that signals and the exit status need no passing on.
/// If that fails, it prints why and returns the status to exit with.
pub fn exec(arguments: &Arguments, mut command: Command) -> u8 {
    if let Err(error) = prepare(arguments, &mut command) {
        say(format!("error: {error:#}"));
        return BAD_INPUT;
    }
    let error = command.exec();
    say(format!("error: cannot run {}: {error}", command.get_program().display()));
    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN }
}

/// Fails only for a mistake in the arguments. Any other trouble costs the job a warning.
fn prepare(arguments: &Arguments, command: &mut Command) -> anyhow::Result<()> {
    let nccl = arguments.nccl()?;
    command.env(Settings::VARIABLE, serde_json::to_string(&arguments.settings()?)?);
    // The job may change its working directory.
    for name in ["COLLSYNTH_CACHE_DIR", "COLLSYNTH_JOB_DIR"] {
        if let Some(path) = variable(name).and_then(|path| absolute(path).ok()) {
            command.env(name, path);
        }
    }

    let library = library::install()
        .inspect_err(|error| say(format!("collsynth: this job runs on NCCL alone: {error:#}")))
        .ok();
    if library.is_some() {
        match fetch::job_folder() {
            Ok(Some(folder)) => _ = command.env("COLLSYNTH_JOB_DIR", folder),
            Ok(None) => {}
            Err(error) => {
                say(format!("collsynth: this job gets no plans from the server: {error:#}"))
            }
        }
    }
    if let Some(list) = preload::list_with(library, nccl) {
        command.env(preload::VARIABLE, list);
    }
    Ok(())
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

/// A folder in the cache that only this user can enter. It is made if need be.
fn private_folder(name: &str) -> anyhow::Result<PathBuf> {
    let cache = cache_folder().context("there is no home folder")?;
    let folder = absolute(cache)?.join(name);
    let made = DirBuilder::new().recursive(true).mode(0o700).create(&folder);
    made.with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}

/// One write, so that the lines of several ranks do not mix.
fn say(line: String) {
    let _ = io::stderr().write_all((line + "\n").as_bytes());
}
