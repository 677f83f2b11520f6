//! Starts the binary under test.

use std::path::Path;
use std::process::Command;

/// It runs in `folder`, and knows of no server.
pub fn collsynth(folder: impl AsRef<Path>, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_collsynth"));
    command.args(arguments.split_whitespace()).current_dir(folder).env_remove("COLLSYNTH_SERVER");
    command
}
