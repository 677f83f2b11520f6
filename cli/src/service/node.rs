//! `node`: the agents, and runs on their GPUs.

use std::time::Duration;

use collsynth_client::v1;
use collsynth_client::v1::run::Ending;
use collsynth_server::describe;
use collsynth_topology::parse_gpus;

use super::paging::{PageArguments, print_page};
use crate::failure::{Answer, Outcome};
use crate::output::{print_all_described, print_described, print_json, spinner};
use crate::parse::List;
use crate::remote::ServerArguments;
use collsynth_proto::objects;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the nodes whose agents have registered
    List {
        /// Only those with a problem, or with one that has this text, such as NIC
        #[arg(long, value_name = "TEXT", num_args = 0..=1, default_missing_value = "")]
        problems: Option<String>,
        #[command(flatten)]
        page: PageArguments,
        #[command(flatten)]
        server: ServerArguments,
    },
    /// Print a node's problems and its NICs
    Show {
        node: String,
        #[command(flatten)]
        server: ServerArguments,
    },
    /// Have a node's agent run a plan, and keep the measured time
    Run {
        node: String,
        /// A plan's id, or its start
        id: String,
        /// The GPU of each rank, such as 4-7 [default: 0, 1, 2 and so on]
        #[arg(long, value_name = "LIST", value_parser = parse_list)]
        gpus: Option<List<u32>>,
        /// How long the run may take
        #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
        timeout: Duration,
        #[command(flatten)]
        server: ServerArguments,
    },
}

fn parse_list(text: &str) -> anyhow::Result<Vec<u32>> {
    Ok(parse_gpus(text)?.concat().into_iter().map(|gpu| gpu as u32).collect())
}

pub async fn run(command: Command, json: bool) -> Outcome {
    match command {
        Command::List { problems, page, server } => {
            let call = v1::ListNodesRequest {
                page_size: page.limit,
                page_token: page.page.unwrap_or_default(),
                problem: problems,
            };
            let page = server.connect().await?.list_nodes(call).await?;
            let objects = page.nodes.iter().map(objects::node);
            print_page(
                [("nodes", objects.collect(), describe::nodes(&page.nodes))],
                &page.next_page_token,
                json,
            );
            Ok(Answer::Done)
        }
        Command::Show { node, server } => {
            match server.connect().await?.node(&node).await? {
                node if json => print_json(&objects::node(&node)),
                node => print_all_described([
                    describe::nodes(std::slice::from_ref(&node)),
                    describe::nics(&node.nics),
                ]),
            }
            Ok(Answer::Done)
        }
        Command::Run { node, id, gpus, timeout, server } => {
            let progress = spinner(format!("running on {node}"));
            let (gpus, timeout) = (gpus.unwrap_or_default(), timeout.try_into().ok());
            let call = v1::RunPlanRequest { node, plan_id: id, gpus, timeout };
            let run = server.connect().await?.run_plan(call).await?;
            drop(progress);
            let measured = matches!(run.ending, Some(Ending::Measurement(_)));
            if json {
                print_json(&objects::run(&run))
            } else {
                print_described(describe::runs(&[run]))
            }
            Ok(if measured { Answer::Done } else { Answer::Unknown })
        }
    }
}
