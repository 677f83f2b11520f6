//! The commands that run or talk to the service.

mod cache;
mod daemon;
mod daemon_arguments;
mod job;
mod job_spec;
mod node;
mod remote;
mod telemetry;

pub use remote::{ServerArguments, Summary};

use collsynth_client::DEFAULT_ADDRESS;
use collsynth_proto::describe::Table;
use collsynth_proto::objects;
use serde_json::{Value, json};

use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_described, print_json};

const CHILD_COMMAND: &str = "solver-process";
/// How long a command waits for a server that has gone away.
const RESTART_TIME: std::time::Duration = std::time::Duration::from_secs(30);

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
    #[command(name = CHILD_COMMAND, hide = true)]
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

#[derive(clap::Args)]
pub struct PageArguments {
    /// The rows on a page, up to 1000
    #[arg(long, value_name = "N", default_value_t = 100)]
    #[arg(value_parser = clap::value_parser!(i32).range(1..=1000))]
    limit: i32,
    /// Go on where the page before ended
    #[arg(long, value_name = "TOKEN")]
    page: Option<String>,
}

fn print_page(
    what: &str,
    objects: impl Iterator<Item = Value>,
    table: Table,
    next_page: &str,
    json: bool,
) {
    let next_page = Some(next_page).filter(|token| !token.is_empty());
    if json {
        print_json(&json!({ what: Value::from_iter(objects), "next_page": next_page }));
    } else if table.rows.is_empty() {
        eprintln!("no {what}");
    } else {
        print_described(table);
        next_page.inspect(|token| eprintln!("there are more: add --page {token}"));
    }
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Runtime::new().could_not_finish()?;
    let result = runtime.block_on(work);
    // Dropping the runtime would wait for a verification that nobody needs any more.
    runtime.shutdown_background();
    result
}
