//! `collsynth solve`: is there an algorithm with these chunks, steps and rounds?

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Context;
use collsynth_model::{PlanId, format_size, parse_size};
use collsynth_solve::exact::{Algorithm, Instance, Shortest, Verdict};
use itertools::Itertools;
use serde_json::json;

use super::question::{Question, describe_unit};
use crate::failure::{Answer, Blame, Outcome};
use crate::output::{format_time, print_json, print_table, spinner, takes_stdout, write_file};

#[derive(clap::Args)]
pub struct Arguments {
    /// The chunks that each GPU's data is cut into (in an alltoall, its data for each peer)
    #[arg(short, long, default_value_t = 1)]
    chunks: u32,
    /// A chunk makes one hop in a step [default: the least that will do]
    #[arg(long)]
    steps: Option<u32>,
    /// The most rounds of all steps together. In a round, a link moves one chunk for each unit of
    /// its bandwidth [default: one for each step]
    #[arg(short, long)]
    rounds: Option<u32>,
    /// The size that the plan is tuned and priced for, as in nccl-tests
    #[arg(short, long, default_value = "1M", value_parser = parse_size)]
    size: u64,
    /// Write the plan to this file
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    question: Question,
}

pub fn run(arguments: Arguments, json: bool) -> Outcome {
    let Arguments { chunks, steps, rounds, size, output, question } = arguments;
    let search = question.search(Instant::now() + question.budget);
    let (request, task) = question.load(size)?;
    let instance = |steps| Instance {
        pipeline: question.pipeline,
        scratch: question.scratch,
        ..Instance::new(chunks, steps, rounds.unwrap_or(steps))
    };
    let progress = spinner(format!("solving {}", request.collective.name()));
    let verdict: Verdict<(Algorithm, Option<bool>)> = match steps {
        Some(steps) => task.solve(instance(steps), &search).bad_input()?.map(|found| (found, None)),
        None => (task.solve_least_steps(instance(1), rounds, &search).bad_input()?)
            .map(|Shortest { algorithm, proved }| (algorithm, Some(proved))),
    };
    drop(progress);

    let unit = format!("one chunk for each {} of a link", describe_unit(&task));
    let (algorithm, least_steps) = match verdict {
        Verdict::Sat(found) => found,
        Verdict::Unsat(reason) => {
            return Ok(report_none("unsat", &reason, &unit, json, Answer::No));
        }
        Verdict::Unknown => {
            let reason = match Instant::now() >= search.deadline {
                true => "the budget ended first; a larger --budget may settle it",
                false => "the instance is too large for the solvers",
            };
            return Ok(report_none("unknown", reason, &unit, json, Answer::Unknown));
        }
    };
    let plan = algorithm.plan(&request).context("the algorithm has no plan").could_not_finish()?;
    if !plan.properties().same_sum_order {
        eprintln!(
            "warning: the GPUs add in different orders, so their floating-point sums may differ"
        );
    }
    let file = collsynth_proto::encode_plan(&plan);
    if let Some(path) = &output {
        write_file(path, &file)?;
    }
    let (steps, rounds) = (algorithm.rounds.len(), algorithm.total_rounds());
    if takes_stdout([&output]) {
        // The plan is on stdout.
    } else if json {
        print_json(&json!({
            "result": "sat",
            "chunks": chunks,
            "steps": steps,
            "rounds": rounds,
            "rounds_per_step": algorithm.rounds,
            "least_steps": least_steps,
            "method": algorithm.method,
            "id": PlanId::of(&file).to_string(),
            "predicted_us": plan.predicted_us,
        }));
    } else {
        let note = match least_steps {
            Some(true) => ", proved the least",
            Some(false) => "; fewer were neither found nor refuted",
            None => "",
        };
        let by_step = match rounds as usize > steps {
            true => format!(" ({})", algorithm.rounds.iter().join(" + ")),
            false => String::new(),
        };
        let time = format!("{} for {}", format_time(plan.predicted_us), format_size(request.size));
        print_rows([
            ("result", "sat: compiled and verified"),
            ("chunks", &chunks.to_string()),
            ("steps", &format!("{steps}{note}")),
            ("rounds", &format!("{rounds}{by_step}")),
            ("a round", &unit),
            ("found by", algorithm.method),
            ("predicted", &time),
        ]);
    }
    Ok(Answer::Done)
}

fn report_none(result: &str, reason: &str, unit: &str, json: bool, answer: Answer) -> Answer {
    if json {
        print_json(&json!({ "result": result, "reason": reason }));
    } else {
        print_rows([("result", result), ("reason", reason), ("a round", unit)]);
    }
    answer
}

fn print_rows<const N: usize>(rows: [(&str, &str); N]) {
    print_table(&[], rows.map(|(label, value)| vec![label.to_owned(), value.to_owned()]));
}
