//! The commands of exact synthesis.

mod pareto;
mod question;
mod solve;

use crate::failure::Outcome;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Find an algorithm with given chunks, steps and rounds, or prove that there is none
    Solve(Box<solve::Arguments>),
    /// Find the best algorithms from least latency to most bandwidth
    Pareto(Box<pareto::Arguments>),
}

pub fn run(command: Command, json: bool) -> Outcome {
    match command {
        Command::Solve(arguments) => solve::run(*arguments, json),
        Command::Pareto(arguments) => pareto::run(*arguments, json),
    }
}
