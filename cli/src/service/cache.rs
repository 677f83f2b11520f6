//! `cache`: what an operator does.

use anyhow::anyhow;
use collsynth_client::{Client, v1};
use collsynth_model::{Kind, Request, Runtime, parse_size};
use collsynth_proto::WireEnum;
use collsynth_server::describe;
use serde_json::json;

use super::cache_file::{FileArguments, export, import};
use super::paging::{PageArguments, print_page};
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::inspect::{SourceArguments, Wrong};
use crate::output::{print_all_described, print_described, print_json};
use crate::remote::{ServerArguments, block_on};
use crate::topology::TopologyArguments;
use collsynth_proto::objects;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the requests and their plans, newest first
    List(ListArguments),
    /// Print a request with all its plans, their races and runs, the jobs that hold them, and its bans
    Show(EntryArguments),
    /// Offer a program of your own, which is served if it beats the cache's plan
    Submit(Box<SubmitArguments>),
    /// Print the hit rate, the queue, and how far the plans are from their bounds
    Stats(ServerArguments),
    /// Serve this plan for its request, whatever else is found, and keep it
    Pin(PlanArguments),
    /// Serve the best plan again
    Unpin(EntryArguments),
    /// Remove a request and its plans
    Evict(EntryArguments),
    /// Remove a plan, and never serve its program on that wiring again, at any size
    Ban {
        /// Told to whoever fetches the plan
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
        #[command(flatten)]
        plan: PlanArguments,
    },
    /// Lift the ban on a plan, which may then be found again
    Unban(PlanArguments),
    /// Stop the work on a request
    Cancel(EntryArguments),
    /// Write all plans, pins, bans and verdicts to a file
    Export(FileArguments),
    /// Verify such a file's plans, and add all that it holds to the cache
    Import(FileArguments),
}

#[derive(clap::Args)]
pub struct ListArguments {
    /// Only this collective
    #[arg(long, value_name = "NAME")]
    collective: Option<Kind>,
    /// Only requests for this many GPUs
    #[arg(long, value_name = "N")]
    ranks: Option<u32>,
    /// Only those that are queued, running, done, failed or cancelled
    #[arg(long, value_parser = parse_state)]
    state: Option<v1::State>,
    /// Only pinned ones
    #[arg(long)]
    pinned: bool,
    #[command(flatten)]
    page: PageArguments,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(clap::Args)]
pub struct SubmitArguments {
    /// The size to price it at
    #[arg(short, long, value_parser = parse_size)]
    size: u64,
    /// What will run it: agent, msccl, azure or rccl
    #[arg(long, default_value = "agent")]
    runtime: Runtime,
    /// Serve it even if it is predicted to be slower
    #[arg(long)]
    pin: bool,
    #[command(flatten)]
    source: SourceArguments,
    #[command(flatten)]
    topology: TopologyArguments,
}

#[derive(clap::Args)]
pub struct PlanArguments {
    /// A plan's id, or its start
    id: String,
    #[command(flatten)]
    server: ServerArguments,
}

#[derive(clap::Args)]
pub struct EntryArguments {
    /// A request's key or the id of one of its plans, or the start of either
    #[arg(value_name = "KEY|ID")]
    key: String,
    #[command(flatten)]
    server: ServerArguments,
}

fn parse_state(text: &str) -> Result<v1::State, &'static str> {
    v1::State::from_str_name(&format!("STATE_{}", text.to_uppercase()))
        .filter(|&state| state != v1::State::Unspecified)
        .ok_or("choose queued, running, done, failed or cancelled")
}

pub fn run(command: Command, json: bool) -> Outcome {
    if let Command::Submit(arguments) = &command {
        return submit(arguments, json);
    }
    block_on(async {
        match command {
            Command::Submit(_) => unreachable!("it has returned above"),
            Command::Export(arguments) => return export(arguments, json).await,
            Command::Import(arguments) => return import(arguments, json).await,
            Command::List(arguments) => list(arguments, json).await?,
            Command::Show(EntryArguments { key, server }) => {
                show(&server.connect().await?, &key, json).await?
            }
            Command::Stats(server) => match server.connect().await?.stats().await? {
                stats if json => print_json(&objects::stats(&stats)),
                stats => print_described(describe::stats(&stats)),
            },
            Command::Pin(PlanArguments { id, server }) => {
                print_entry(server.connect().await?.pin_plan(&id).await?, json);
            }
            Command::Unpin(EntryArguments { key, server }) => {
                print_entry(server.connect().await?.unpin_entry(&key).await?, json);
            }
            Command::Cancel(EntryArguments { key, server }) => {
                print_entry(server.connect().await?.cancel_synthesis(&key).await?, json);
            }
            Command::Evict(EntryArguments { key, server }) => {
                print_done(
                    "evicted",
                    "key",
                    &server.connect().await?.evict_entry(&key).await?,
                    json,
                );
            }
            Command::Unban(PlanArguments { id, server }) => {
                print_done("unbanned", "id", &server.connect().await?.unban_plan(&id).await?, json);
            }
            Command::Ban { reason, plan: PlanArguments { id, server } } => {
                let id = server.connect().await?.ban_plan(&id, &reason.unwrap_or_default()).await?;
                print_done("banned", "id", &id, json);
                eprintln!("running jobs leave it within 20 s, except in their captured graphs");
            }
        }
        Ok(Answer::Done)
    })
}

async fn list(arguments: ListArguments, json: bool) -> Result<(), Failure> {
    let call = v1::ListEntriesRequest {
        page_size: arguments.page.limit,
        page_token: arguments.page.page.unwrap_or_default(),
        kind: arguments.collective.map_or(0, Kind::to_wire),
        ranks: arguments.ranks,
        state: arguments.state.unwrap_or_default().into(),
        pinned: arguments.pinned.then_some(true),
    };
    let page = arguments.server.connect().await?.list_entries(call).await?;
    let objects = page.entries.iter().map(objects::entry);
    print_page(
        [("entries", objects.collect(), describe::entries(&page.entries))],
        &page.next_page_token,
        json,
    );
    Ok(())
}

async fn show(client: &Client, key: &str, json: bool) -> Result<(), Failure> {
    let v1::GetEntryResponse { entry, plans, runs, bans, verdicts, holders } =
        client.entry(key).await?;
    if json {
        let mut object = entry.as_ref().map_or(json!({}), objects::entry);
        object["bans"] = bans.iter().map(objects::ban).collect();
        object["plans"] = plans.iter().map(objects::plan).collect();
        object["runs"] = runs.iter().map(objects::run).collect();
        object["verdicts"] = verdicts.iter().map(objects::verdict).collect();
        object["holders"] = holders.iter().map(objects::holder).collect();
        print_json(&object);
    } else {
        print_all_described([
            describe::entries(entry.as_slice()),
            describe::plans(&plans),
            describe::verdicts(&verdicts),
            describe::holders(&holders),
            describe::runs(&runs),
            describe::bans(&bans),
        ]);
    }
    Ok(())
}

fn submit(arguments: &SubmitArguments, json: bool) -> Outcome {
    let source = match arguments.source.load()? {
        Ok(source) => source,
        Err(Wrong(reason)) => return Err(anyhow!("the program is wrong: {reason}")).bad_input(),
    };
    let program = source.programs()[0];
    let request =
        Request::new(arguments.topology.load()?, program.collective.clone(), arguments.size);
    let request =
        Request { in_place: program.in_place, runtime: arguments.runtime, ..request.bad_input()? };
    let call = v1::SubmitProgramRequest {
        request: Some((&request).into()),
        program: Some(program.into()),
        pin: arguments.pin,
    };
    let answer = block_on(async {
        Ok(arguments.source.server.connect().await?.submit_program(call).await?)
    })?;
    let (plan, entry) = (answer.plan.unwrap_or_default(), answer.entry.unwrap_or_default());
    let served = entry.plan.as_ref() == Some(&plan);
    if json {
        print_json(
            &json!({ "served": served, "plan": objects::plan(&plan), "entry": objects::entry(&entry) }),
        );
    } else {
        print_all_described([describe::plans(&[plan]), describe::entries(&[entry])]);
        println!(
            "\n{}",
            if served {
                "it is served"
            } else {
                "it is not served: the cache has a plan that wins"
            }
        );
    }
    Ok(Answer::Done)
}

fn print_done(what: &str, field: &str, name: &str, json: bool) {
    if json { print_json(&json!({ field: name })) } else { println!("{what} {name}") }
}

fn print_entry(entry: v1::Entry, json: bool) {
    if json {
        print_json(&objects::entry(&entry))
    } else {
        print_described(describe::entries(&[entry]))
    }
}
