//! `collsynth profile`: what a job sends, and which plans it needs.

mod needs;
mod sections;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use collsynth_model::{Runtime, Topology};
use collsynth_profile::{Profile, Workload};
use collsynth_report::workload_html;
use collsynth_topology::subset;
pub use needs::add_needs;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};
use serde_json::json;

use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, print_table, spinner, takes_stdout, write_file};
use crate::remote::{ServerArguments, block_on};
use crate::topology::{OptionalTopology, TopologyArguments};
use collsynth_client::v1::PlanSummary;
use collsynth_model::Request;
use collsynth_profile::{Forecast, Quote, forecast};

#[derive(clap::Args)]
pub struct Arguments {
    /// NCCL_DEBUG logs, PyTorch traces and flight recorder dumps, the inspector's output, reports of `exec`, earlier records, or folders of them
    #[arg(required_unless_present = "command", conflicts_with = "command")]
    files: Vec<PathBuf>,
    /// A job to run and record. It needs NCCL 2.27 or later
    #[arg(last = true)]
    command: Vec<OsString>,
    /// Where the job's records go, which every node must see [default: a new folder in this one]
    #[arg(long, value_name = "DIR", requires = "command")]
    records: Option<PathBuf>,
    /// Write a report with heat maps, histograms and the timeline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Write the bytes and transfers between each pair of GPUs
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    /// Have the server make the plans that matter most
    #[arg(long, requires = "topology")]
    warm: bool,
    /// How long the server searches for each of those
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = crate::parse::parse_budget)]
    budget: Duration,
    /// What would run the plans: agent (also called torch), msccl, azure or rccl
    #[arg(long, default_value = "agent")]
    runtime: Runtime,
    #[command(flatten)]
    topology: OptionalTopology,
    #[command(flatten)]
    server: ServerArguments,
}

pub fn run(arguments: &Arguments, json: bool) -> Outcome {
    let topology = arguments.topology.0.as_ref().map(TopologyArguments::load).transpose()?;
    let (files, job_succeeded) = match &arguments.command[..] {
        [] => (arguments.files.clone(), true),
        [program, rest @ ..] => {
            record(Command::new(program).args(rest), arguments.records.as_deref())?
        }
    };
    let workload = read(&files, topology.as_ref()).bad_input()?;
    let prediction =
        topology.map(|topology| predict(&workload, &topology, arguments)).transpose()?;
    let sections = sections::sections(&workload, prediction.as_ref());
    if let Some(path) = &arguments.html {
        write_file(path, workload_html(&workload, &sections).as_bytes())?;
    }
    if let Some(path) = &arguments.csv {
        write_file(path, &csv(&workload).could_not_finish()?)?;
    }
    let is_piped = takes_stdout([&arguments.html, &arguments.csv]);
    if json && !is_piped {
        let mut object = json!(workload);
        object["prediction"] = json!(prediction);
        print_json(&object);
    } else if !is_piped {
        for section in sections {
            println!("{}", section.title);
            print_table(section.header, section.rows);
            println!();
        }
    }
    Ok(if job_succeeded { Answer::Done } else { Answer::Unknown })
}

fn predict(
    workload: &Workload,
    topology: &Topology,
    arguments: &Arguments,
) -> Result<Forecast, Failure> {
    if workload.gpus as usize > topology.gpus() {
        let (job, machine) = (workload.gpus, topology.gpus());
        return Err(anyhow::anyhow!(
            "the job has {job} GPUs and the topology only {machine}: add --nodes"
        ))
        .bad_input();
    }
    topology.check_connected().bad_input()?;
    forecast(workload, topology, arguments.runtime, |requests| quotes(&requests, arguments))
}

/// From the server with `--warm`, and else from the quick stage.
fn quotes(requests: &[Request], arguments: &Arguments) -> Result<Vec<Quote>, Failure> {
    let progress = spinner(String::new());
    let requests = requests.iter().zip(1..).map(|(request, number)| {
        progress.set_message(format!("planning {number} of {}", requests.len()));
        request
    });
    if arguments.warm {
        return block_on(async {
            let (client, mut plans) = (arguments.server.connect().await?, Vec::new());
            for request in requests {
                let plan = client.request_plan(request, arguments.budget).await?.plan;
                let PlanSummary { predicted_us, nccl_us, use_nccl, id, .. } = plan;
                plans.push(Quote { predicted_us, nccl_us, use_nccl, plan_id: Some(id) });
            }
            Ok(plans)
        });
    }
    let quick = |request| {
        let plan = collsynth_synthesize::quick(request).could_not_finish()?;
        let (predicted_us, nccl_us, use_nccl) = (plan.predicted_us, plan.nccl_us, plan.use_nccl());
        Ok(Quote { predicted_us, nccl_us, use_nccl, plan_id: None })
    };
    requests.map(quick).collect()
}

/// Runs the job, with its output on stderr. Returns its records, and whether it succeeded.
fn record(job: &mut Command, folder: Option<&Path>) -> Result<(Vec<PathBuf>, bool), Failure> {
    let mut fresh = None;
    let folder = match folder {
        Some(folder) => folder.to_owned(),
        None => {
            let made = tempfile::Builder::new().prefix("collsynth-records-").tempdir_in(".");
            fresh.insert(made.context("cannot make a folder here").bad_input()?).path().to_owned()
        }
    };
    collsynth_capture::prepare(job, &folder)
        .with_context(|| format!("cannot write in {}", folder.display()))
        .bad_input()?;
    let earlier = files_in(&folder).bad_input()?;
    // Ctrl-C ends the job, and what it has done so far is still reported.
    extern "C" fn go_on(_: i32) {}
    let action = SigAction::new(
        SigHandler::Handler(go_on),
        SaFlags::SA_RESTART | SaFlags::SA_RESETHAND,
        SigSet::empty(),
    );
    // SAFETY: the handler does nothing.
    unsafe { sigaction(Signal::SIGINT, &action) }.could_not_finish()?;
    let status = job.stdout(std::io::stderr()).status();
    let status = status
        .with_context(|| format!("cannot run {}", job.get_program().display()))
        .bad_input()?;
    if !status.success() {
        eprintln!("warning: the job ended with {status}");
    }
    let mut files = files_in(&folder).could_not_finish()?;
    files.retain(|file| !earlier.contains(file));
    if files.is_empty() {
        return Err(anyhow!("the job has recorded nothing: it has not started NCCL 2.27 or later"))
            .could_not_finish();
    }
    _ = fresh.map(tempfile::TempDir::keep);
    eprintln!("the records are in {}", folder.display());
    Ok((files, status.success()))
}

fn files_in(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut files = std::fs::read_dir(folder)?
        .map(|entry| Ok(entry?.path()))
        .collect::<std::io::Result<Vec<_>>>()?;
    files.retain(|file| file.is_file() && file.extension().is_none_or(|end| end != "so"));
    files.sort();
    Ok(files)
}

fn read(paths: &[PathBuf], topology: Option<&Topology>) -> anyhow::Result<Workload> {
    let (mut profile, mut empty) = (Profile::default(), Vec::new());
    let progress = spinner("reading".into());
    for path in paths {
        for file in if path.is_dir() { files_in(path)? } else { vec![path.clone()] } {
            let name = file.display().to_string();
            progress.set_message(format!("reading {name}"));
            let read = match &*name {
                "-" => profile.read(&name, std::io::stdin().lock()),
                _ => profile
                    .read(&name, File::open(&file).with_context(|| format!("cannot read {name}"))?),
            };
            match read {
                Err(error) if error.is_only_empty() => empty.push(format!("{name}: {error}")),
                read => read.context(name)?,
            }
        }
    }
    drop(progress);
    let workload = profile.finish_on(|gpus| subset(topology?, gpus).ok());
    ensure!(
        !workload.operations.is_empty(),
        "{}",
        empty.first().map_or("there are no files", String::as_str)
    );
    empty.iter().for_each(|why| eprintln!("warning: {why}"));
    Ok(workload)
}

fn csv(workload: &Workload) -> anyhow::Result<Vec<u8>> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(["collective", "from", "to", "bytes", "transfers", "estimate"])?;
    for matrix in &workload.matrices {
        for pair in &matrix.pairs {
            writer.serialize((
                matrix.collective,
                pair.from,
                pair.to,
                pair.bytes,
                pair.transfers,
                matrix.estimate,
            ))?;
        }
    }
    Ok(writer.into_inner()?)
}
