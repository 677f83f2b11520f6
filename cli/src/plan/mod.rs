//! `collsynth plan`: the best plan for a size, or the few that cover a range of sizes.

mod range;

use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::anyhow;
use collsynth_formats::topology::load_sketch;
use collsynth_model::{Collective, Kind, Plan, PlanId, Request, Runtime, format_size};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_synthesize::SynthesisError;
use collsynth_verify::{Verified, verify};

use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::inspect::{plan_summary_json, print_plan_summary};
use crate::output::{format_time, print_json, spinner, takes_stdout, write_file};
use crate::parse::{parse_budget, parse_sizes};
use crate::service::{ServerArguments, Summary};
use crate::topology::TopologyArguments;

#[derive(clap::Args)]
pub struct Arguments {
    /// allgather, allreduce, reduce-scatter, alltoall, broadcast, reduce, gather or scatter
    collective: Kind,
    /// The bytes of a rank's longer buffer, as in nccl-tests, rounded up to a power of two
    #[arg(short, long, value_name = "SIZE|MIN..MAX", value_parser = parse_sizes)]
    size: RangeInclusive<u64>,
    /// The root rank of a broadcast, reduce, gather or scatter
    #[arg(long, default_value_t = 0)]
    root: usize,
    /// The input lies in the output's buffer, or the output in the input's, as in NCCL
    #[arg(long)]
    in_place: bool,
    /// How long to search for a better plan than the first; 0s does not search
    #[arg(long, default_value = "5s", value_parser = parse_budget)]
    budget: Duration,
    /// One of TACCL's sketch files, which the plan must obey. It sets --nodes
    #[arg(long, value_name = "FILE")]
    sketch: Option<String>,
    /// Use only this method: trees, flow, hierarchical, ring, doubling, all-pairs, sketch, smt, milp
    /// or exact
    #[arg(long, value_name = "NAME")]
    method: Option<String>,
    /// What will run the plan: agent (also called torch), msccl, azure or rccl
    #[arg(long, default_value = "agent")]
    runtime: Runtime,
    /// Write the plan to this file. For a range, each plan's first size is added to the name
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// For a range, plot the predicted bandwidth against the size
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    topology: TopologyArguments,
    #[command(flatten)]
    server: ServerArguments,
}

/// A plan, with its file.
struct Found {
    plan: Verified<Plan>,
    file: Vec<u8>,
    cached: bool,
}

impl Found {
    fn id(&self) -> PlanId {
        PlanId::of(&self.file)
    }

    fn json(&self) -> serde_json::Value {
        let mut summary = plan_summary_json(Some(self.id()), &self.plan);
        summary["cached"] = self.cached.into();
        summary
    }
}

pub fn run(arguments: &Arguments, json: bool) -> Outcome {
    let sketch = arguments.sketch.as_deref().map(load_sketch).transpose().bad_input()?;
    let topology =
        arguments.topology.load_as_nodes(sketch.as_ref().map_or(1, |sketch| sketch.nodes))?;
    if arguments.root != 0 && !arguments.collective.has_root() {
        eprintln!("warning: {} has no root, so --root has no effect", arguments.collective);
    }
    let collective =
        Collective::new(arguments.collective, topology.gpus(), arguments.root).bad_input()?;
    let request = |size: u64| -> Result<Request, Failure> {
        Ok(Request {
            in_place: arguments.in_place,
            sketch: sketch.clone(),
            runtime: arguments.runtime,
            method: arguments.method.as_deref().map(str::to_lowercase),
            ..Request::new(topology.clone(), collective.clone(), size).bad_input()?
        }
        .at(size))
    };
    let (smallest, largest) = (request(*arguments.size.start())?, request(*arguments.size.end())?);
    if arguments.size.start() != arguments.size.end() {
        return range::run(arguments, &smallest, largest.size, json);
    }
    if arguments.plot.is_some() {
        return Err(anyhow!("--plot needs a range of sizes, such as -s 1K..1G")).bad_input();
    }

    let found = find(&smallest, arguments.budget, &arguments.server)?;
    warn_of_stand_ins([&found]);
    if let Some(path) = &arguments.output {
        write_file(path, &found.file)?;
    }
    if takes_stdout([&arguments.output]) {
        return Ok(Answer::Done);
    }
    if json {
        print_json(&found.json());
    } else {
        print_plan_summary(Some(found.id()), &found.plan);
        if arguments.server.is_set() {
            println!(
                "\n{}",
                if found.cached { "cache hit" } else { "cache miss: the plan is new" }
            );
        }
    }
    Ok(Answer::Done)
}

fn warn_of_stand_ins<'a>(found: impl IntoIterator<Item = &'a Found>) {
    if found.into_iter().any(|found| found.plan.is_stand_in()) {
        eprintln!("warning: the method that was asked for has no plan yet: raise --budget");
    }
}

fn blame(error: SynthesisError) -> Failure {
    match error.is_bad_request() {
        true => Failure::BadInput(error.into()),
        false => Failure::CouldNotFinish(error.into()),
    }
}

fn find(request: &Request, budget: Duration, server: &ServerArguments) -> Result<Found, Failure> {
    let task = format!("planning {} for {}", request.collective.name(), format_size(request.size));
    let progress = spinner(task.clone());
    let report = |method: &str, us: f64| {
        progress
            .set_message(format!("{task}: best so far {} predicted, by {method}", format_time(us)));
    };
    if server.is_set() {
        let answered =
            server.plan(request, budget, |plan| report(&plan.method, plan.predicted_us))?;
        let file = server.fetch_plan(&answered.id.to_string())?;
        let Summary { predicted_us, bound_us, limited_by, nccl_us, .. } = answered.summary;
        let stored = decode_plan(&file).could_not_finish()?;
        let plan = Plan { predicted_us, bound_us, limited_by, nccl_us, ..stored };
        let plan = verify(plan).could_not_finish()?;
        return Ok(Found { plan, file, cached: answered.cached });
    }
    let first = collsynth_synthesize::quick(request).map_err(blame)?;
    report(&first.method, first.predicted_us);
    let mut better = None;
    let faults = collsynth_solve::deep(&first, budget, &mut |plan| {
        report(&plan.method, plan.predicted_us);
        better = Some(plan);
    });
    for fault in faults {
        progress.suspend(|| eprintln!("warning: the search met a bug in collsynth: {fault}"));
    }
    let plan = better.unwrap_or(first);
    Ok(Found { file: encode_plan(&plan), plan, cached: false })
}
