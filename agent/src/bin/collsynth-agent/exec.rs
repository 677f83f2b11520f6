//! `collsynth-agent exec`: becomes the job's command, with the library preloaded.

use std::ffi::OsString;
use std::process::{Command, ExitCode};

#[derive(clap::Args)]
pub struct Arguments {
    /// The job's command, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    launch: collsynth_launch::Arguments,
}

/// Returns only if the command could not be started.
pub fn run(Arguments { command: words, launch }: &Arguments) -> ExitCode {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    collsynth_launch::exec(launch, command).into()
}
