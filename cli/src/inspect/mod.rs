//! The commands that take a finished program: `check`, `show` and `export`.

mod check;
mod export;
mod legs;
mod listing;
mod range;
mod show;
mod source;
mod summary;

pub use source::{SourceArguments, Wrong};
pub use summary::{plan_summary_json, print_plan_summary};

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Prove a program right, or name its fault
    Check(SourceArguments),
    /// Print a program, and its predicted time
    Show(Box<show::Arguments>),
    /// Write a program as MSCCL XML, or its schedule as msccl-tools JSON
    Export(export::Arguments),
}

pub fn run(command: Command, json: bool) -> Outcome {
    match command {
        Command::Check(arguments) => check::run(&arguments, json),
        Command::Show(arguments) => show::run(&arguments, json),
        Command::Export(arguments) => export::run(&arguments, json),
    }
}
