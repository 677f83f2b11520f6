//! `collsynth pareto`: the algorithms from least latency to most bandwidth.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::Context;
use collsynth_model::{Plan, Request, format_size};
use collsynth_report::{Axis, Plot, Scale, Series, Style};
use collsynth_solve::exact::{Algorithm, Frontier, Optimality, Point, Scope, Task};
use collsynth_verify::Verified;
use itertools::Itertools;
use serde_json::json;

use super::question::{Question, describe_unit};
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, print_table, spinner, takes_stdout, write_file};

/// Points are compared at 1 KiB, 4 KiB and so on to 1 GiB.
const SMALLEST_SIZE: u64 = 1 << 10;
const SIZES: u32 = 11;
/// The rest of the budget is kept for compiling and comparing the points.
const SEARCH_SHARE: f64 = 0.9;
const PASSES: u32 = 3;

#[derive(clap::Args)]
pub struct Arguments {
    /// The most chunks to try (in an allreduce, for each GPU's share)
    #[arg(long, value_name = "N", default_value_t = 24, value_parser = clap::value_parser!(u32).range(1..))]
    max_chunks: u32,
    /// Draw the frontier and its bound in this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// Write each point's plan into this folder
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,
    #[command(flatten)]
    question: Question,
}

/// A point with its plan.
struct Priced<'a> {
    point: &'a Point,
    /// Tuned for the largest size at which it wins.
    plan: Verified<Plan>,
    /// The sizes at which no other point is predicted to be faster.
    wins: Vec<u64>,
}

pub fn run(arguments: Arguments, json: bool) -> Outcome {
    let Arguments { max_chunks, plot, output, question } = arguments;
    let start = Instant::now();
    let search = question.search(start + question.budget.mul_f64(SEARCH_SHARE));
    let (request, task) = question.load(SMALLEST_SIZE)?;
    let (pipeline, scratch) = (question.pipeline, question.scratch);
    let scope = Scope { max_chunks, pipeline, scratch, passes: PASSES };
    let progress = spinner(format!("walking the frontier of {}", request.collective.name()));
    let mut announce = |algorithm: &Algorithm| {
        let [chunks, steps, rounds] = numbers(algorithm);
        progress.suspend(|| eprintln!("found: chunks {chunks}, steps {steps}, rounds {rounds}"));
        ControlFlow::Continue(())
    };
    let frontier = task.frontier(scope, &search, &mut announce).bad_input()?;
    progress.set_message("comparing the points at each size");
    let points = price(&frontier, &request, start + question.budget)?;
    drop(progress);

    if takes_stdout([&plot]) {
        // The picture is on stdout.
    } else if json {
        print_as_json(&task, &frontier, &points);
    } else {
        print_as_text(&task, &frontier, &points);
    }
    if let Some(path) = plot {
        write_file(&path, draw(&frontier, &request).as_bytes())?;
    }
    if let Some(folder) = output {
        save(&points, &folder)?;
    }
    Ok(if points.is_empty() { Answer::Unknown } else { Answer::Done })
}

fn numbers(algorithm: &Algorithm) -> [u32; 3] {
    [algorithm.schedule.chunks, algorithm.rounds.len() as u32, algorithm.total_rounds()]
}

/// Every point is compiled and verified once. Further sizes are compared while there is time.
fn price<'a>(
    frontier: &'a Frontier,
    request: &Request,
    deadline: Instant,
) -> Result<Vec<Priced<'a>>, Failure> {
    let plan = |point: &Point, size| {
        let plan = point.algorithm.plan(&Request { size, ..request.clone() });
        plan.context("a point of the frontier has no plan").could_not_finish()
    };
    let mut priced: Vec<Priced> = Vec::new();
    for size in (0..SIZES).map(|index| SMALLEST_SIZE << (2 * index)) {
        let mut plans = Vec::new();
        for point in &frontier.points {
            if !priced.is_empty() && Instant::now() >= deadline {
                eprintln!("warning: no time was left to compare sizes from {}", format_size(size));
                return Ok(priced);
            }
            plans.push(plan(point, size)?);
        }
        if priced.is_empty() {
            let first = frontier.points.iter().zip(plans.iter().cloned());
            priced.extend(first.map(|(point, plan)| Priced { point, plan, wins: Vec::new() }));
        }
        let fastest =
            plans.iter().position_min_by(|a, b| a.predicted_us.total_cmp(&b.predicted_us));
        if let Some(index) = fastest {
            priced[index].wins.push(size);
            priced[index].plan = plans.swap_remove(index);
        }
    }
    Ok(priced)
}

fn print_as_json(task: &Task, frontier: &Frontier, points: &[Priced]) {
    let point = |Priced { point, wins, .. }: &Priced| {
        let [chunks, steps, rounds] = numbers(&point.algorithm);
        let optimal = match point.optimality {
            Optimality::AnyChunks => Some("any_chunks"),
            Optimality::SearchedChunks => Some("searched_chunks"),
            Optimality::NotProved => None,
        };
        json!({
            "chunks": chunks,
            "steps": steps,
            "rounds": rounds,
            "rounds_per_chunk_bound": point.bound.to_string(),
            "optimal": optimal,
            "fastest_at": wins,
        })
    };
    print_json(&json!({
        "points": points.iter().map(point).collect_vec(),
        "steps_bound": task.steps_bound(),
        "rounds_per_chunk_bound": frontier.bound.to_string(),
        "searched_chunks": frontier.searched_chunks,
        "finished": frontier.finished,
    }));
}

fn print_as_text(task: &Task, frontier: &Frontier, points: &[Priced]) {
    let row = |Priced { point, wins, .. }: &Priced| {
        let optimal = match point.optimality {
            Optimality::AnyChunks => "yes, for any chunks",
            Optimality::SearchedChunks => "yes, for the chunks searched",
            Optimality::NotProved => "not proved",
        };
        let mut row = numbers(&point.algorithm).map(|number| number.to_string()).to_vec();
        row.extend([point.algorithm.rounds_per_chunk(), point.bound].map(|cost| cost.to_string()));
        row.extend([optimal.to_owned(), describe_sizes(wins)]);
        row
    };
    let header =
        ["chunks", "steps", "rounds", "rounds/chunk", "bound", "optimal", "predicted fastest at"];
    print_table(&header, points.iter().map(row));
    println!(
        "\nNo algorithm takes fewer steps than {}, or fewer rounds per chunk than {}.",
        task.steps_bound(),
        frontier.bound
    );
    println!("In a round, a link moves one chunk for each {}.", describe_unit(task));
    if points.iter().any(|priced| priced.point.optimality != Optimality::AnyChunks) {
        let runs = runs(&frontier.searched_chunks, |a, b| a + 1 == b, |chunks| chunks.to_string());
        println!("Chunks searched: {runs}.");
    }
    if !frontier.finished {
        println!("The budget ended before the search did; a larger --budget may find more.");
    }
}

fn describe_sizes(sizes: &[u64]) -> String {
    if sizes.is_empty() { "no size".into() } else { runs(sizes, |a, b| 4 * a == b, format_size) }
}

/// Such as "1 to 4, 8".
fn runs<T: Copy>(values: &[T], follows: fn(T, T) -> bool, format: fn(T) -> String) -> String {
    let mut runs = values.chunk_by(|&a, &b| follows(a, b)).map(|run| match *run {
        [first, .., last] => format!("{} to {}", format(first), format(last)),
        _ => format(run[0]),
    });
    runs.join(", ")
}

fn draw(frontier: &Frontier, request: &Request) -> String {
    let found = frontier.points.iter().map(|point| {
        let [chunks, steps, rounds] = numbers(&point.algorithm);
        let label = Some(format!("({chunks}, {steps}, {rounds})"));
        collsynth_report::Point { x: steps.into(), y: f64::from(rounds) / f64::from(chunks), label }
    });
    let bounds = frontier.points.iter().map(|Point { algorithm, bound, .. }| {
        (algorithm.rounds.len() as f64, *bound.numer() as f64 / *bound.denom() as f64)
    });
    let plot = Plot {
        title: format!("{} on {} GPUs", request.collective.name(), request.topology.gpus()),
        x: Axis::new("steps", Scale::Linear),
        y: Axis::new("rounds per chunk", Scale::Linear),
        series: vec![
            Series::new("(chunks, steps, rounds)", Style::Points, found),
            Series::new("lower bound", Style::Dashed, bounds),
        ],
    };
    plot.to_svg()
}

fn save(points: &[Priced], folder: &Path) -> Result<(), Failure> {
    let created = std::fs::create_dir_all(folder);
    created.with_context(|| format!("cannot create {}", folder.display())).bad_input()?;
    points.iter().try_for_each(|Priced { point, plan, .. }| {
        let [chunks, steps, rounds] = numbers(&point.algorithm);
        let name = format!("{}-c{chunks}-s{steps}-r{rounds}.plan", plan.request.collective.kind());
        write_file(&folder.join(name), &collsynth_proto::encode_plan(plan))
    })
}
