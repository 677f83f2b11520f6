//! The `collsynth` command: arguments and printing only.

// First, so that all other modules get its `println!` and `eprintln!`.
#[macro_use]
mod terminal;

mod calibrate;
mod exact;
mod examples;
mod failure;
mod inspect;
mod output;
mod parse;
mod plan;
mod profile;
mod remote;
mod service;
mod topology;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser};

/// Finds, proves and caches plans for GPU collectives.
#[derive(Parser)]
#[command(name = "collsynth", version)]
struct Arguments {
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    json: bool,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Find the best plan for a collective on a topology
    Plan(Box<plan::Arguments>),
    #[command(flatten)]
    Exact(exact::Command),
    #[command(flatten)]
    Inspect(inspect::Command),
    /// Show how a topology was understood: its links, bounds and assumptions
    Topology(Box<topology::Arguments>),
    /// Fit a topology's link efficiency and latency to the output of nccl-tests
    Calibrate(Box<calibrate::Arguments>),
    /// Find out what a job sends, and which plans it needs
    Profile(Box<profile::Arguments>),
    #[command(flatten)]
    Service(service::Command),
    /// Print a shell's completions
    Completions { shell: clap_complete::Shell },
}

fn command() -> clap::Command {
    examples::add(Arguments::command(), "")
}

fn main() -> ExitCode {
    let arguments =
        command().try_get_matches().and_then(|matches| Arguments::from_arg_matches(&matches));
    let Arguments { json, command } = match arguments {
        Ok(arguments) => arguments,
        // It quotes the arguments.
        Err(error) if error.use_stderr() => {
            eprint!("{error}");
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    failure::finish(match command {
        Command::Plan(arguments) => plan::run(&arguments, json),
        Command::Exact(command) => exact::run(command, json),
        Command::Inspect(command) => inspect::run(command, json),
        Command::Topology(arguments) => topology::run(*arguments, json),
        Command::Calibrate(arguments) => calibrate::run(&arguments, json),
        Command::Profile(arguments) => profile::run(&arguments, json),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "collsynth", &mut script);
            print!("{}", String::from_utf8_lossy(&script));
            Ok(failure::Answer::Done)
        }
        Command::Service(command) => service::run(command, json),
    })
}
