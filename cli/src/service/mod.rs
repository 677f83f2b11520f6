//! The commands that run or talk to the service.

mod cache;
mod cache_file;
mod daemon;
mod daemon_arguments;
mod job;
mod job_spec;
mod node;
mod paging;
mod telemetry;

use crate::failure::{Answer, Blame, Outcome};
use crate::remote::block_on;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Run the service: the gRPC server, its workers and, by default, a private Postgres
    Serve(Box<daemon_arguments::ServeArguments>),
    /// Run workers for the servers that share a database
    Worker(daemon_arguments::WorkerArguments),
    /// Look into a server's cache, and change it
    #[command(subcommand)]
    Cache(cache::Command),
    /// Give a scheduler's job its plans
    #[command(subcommand)]
    Job(job::Command),
    /// List the agents, and run plans on their GPUs
    #[command(subcommand)]
    Node(node::Command),
    #[command(name = daemon_arguments::CHILD_COMMAND, hide = true)]
    Child,
}

pub fn run(command: Command, json: bool) -> Outcome {
    match command {
        Command::Serve(arguments) => block_on(daemon::serve(*arguments, json)),
        Command::Worker(arguments) => block_on(daemon::work(arguments, json)),
        Command::Cache(command) => cache::run(command, json),
        Command::Job(command) => block_on(job::run(command, json)),
        Command::Node(command) => block_on(node::run(command, json)),
        Command::Child => collsynth_worker::run_child().map(|()| Answer::Done).could_not_finish(),
    }
}
