//! The command line of `python -m collsynth.torch`.

use std::ffi::OsString;
use std::process::Command;

use clap::Parser;
use pyo3::prelude::*;

/// Runs a Python script that uses NCCL, with its collectives on plans wherever those are faster.
#[derive(Parser)]
#[command(bin_name = "python -m collsynth.torch", no_binary_name = true)]
#[command(after_help = "Example: torchrun --nproc-per-node 8 -m collsynth.torch train.py")]
struct Arguments {
    /// SCRIPT names a module
    #[arg(short = 'm')]
    is_module: bool,
    /// The script, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    script: Vec<OsString>,
    #[command(flatten)]
    launch: collsynth_launch::Arguments,
}

/// Replaces this process by `python FLAGS SCRIPT`, or else returns the status to exit with.
#[pyfunction]
pub fn launch(python: OsString, flags: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let Arguments { is_module, script, launch } = Arguments::parse_from(arguments);
    let mut command = Command::new(python);
    command.args(flags).args(is_module.then_some("-m")).args(script);
    collsynth_launch::exec(&launch, command)
}
