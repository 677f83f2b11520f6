//! The errors and plots of `docs/predictions.md`.
//!
//!     cargo run -p collsynth-report --example predict -- CORPUS docs/plots

mod left_out;
mod measured;
mod ring;
mod systems;

use std::path::{Path, PathBuf};

use collsynth_model::{Kind, MachineKind};
use collsynth_report::{Axis, Plot, Scale, Series, Style};

use crate::left_out::misses_without;
use crate::measured::{Errors, Row, errors, machines};
use crate::systems::{Miss, all_misses, as_shipped, spread, systems};

type Predicted = fn(&Row) -> Option<f64>;

const PREDICTORS: [(&str, &str, Predicted); 2] = [
    ("nccl-model", "Model of NCCL", |row| Some(row.nccl_model_us)),
    ("simulator", "Simulator on NCCL's ring", |row| row.simulated_us),
];

fn main() -> std::io::Result<()> {
    let arguments: Vec<PathBuf> = std::env::args_os().skip(1).map(PathBuf::from).collect();
    let [corpus, folder] = &arguments[..] else {
        eprintln!("usage: predict CORPUS PLOT_FOLDER");
        std::process::exit(2);
    };
    std::fs::create_dir_all(folder)?;
    let machines = machines(corpus);
    print_errors(corpus, &machines);
    println!("| Prediction | Machine | Rows | Median error | 90th percentile | Worst |");
    println!("|---|---|--:|--:|--:|--:|");
    for (file, title, predicted) in PREDICTORS {
        for (machine, rows) in &machines {
            let Errors { rows, median, ninetieth, worst } = errors(rows, predicted);
            let shares = [median, ninetieth, worst].map(|share| format!("{:.0}%", 100.0 * share));
            println!("| {title} | `{machine}` | {rows} | {} |", shares.join(" | "));
        }
        let plot = ratios(title, &machines, predicted);
        std::fs::write(folder.join(format!("predict-{file}.svg")), plot.to_svg())?;
    }
    std::fs::write(folder.join("predict-allreduce.svg"), allreduce(&machines).to_svg())
}

/// By kind of machine, and then by system, as shipped and with the system left out of the fit.
fn print_errors(corpus: &Path, machines: &[(&str, Vec<Row>)]) {
    let systems = systems(corpus);
    let cells = |misses: &[&Miss]| {
        let text = |[median, ninetieth]: [f64; 2]| {
            format!("{:.0}% / {:.0}%", 100.0 * median, 100.0 * ninetieth)
        };
        spread(misses.iter().copied()).map(|band| band.map_or(String::new(), text)).join(" | ")
    };
    let all = all_misses(&systems, machines);
    println!("| Kind of machine | Rows | To 1 MiB | To 64 MiB | Above |\n|---|--:|--:|--:|--:|");
    for kind in MachineKind::ALL {
        let misses = Vec::from_iter(all.iter().filter(|miss| miss.kind == kind));
        println!("| {kind} | {} | {} |", misses.len(), cells(&misses));
    }
    println!(
        "\n| System | To 1 MiB | To 64 MiB | Above | Left out: to 1 MiB | To 64 MiB | Above |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let print = |name: &str, both: &[Vec<Miss>; 2]| {
        let both = both.each_ref().map(|misses| cells(&Vec::from_iter(misses)));
        println!("| {name} | {} |", both.join(" | "));
    };
    let mut together = [Vec::new(), Vec::new()];
    for system in &systems {
        let both = [system.misses(as_shipped), misses_without(system, &systems)];
        print(&system.name, &both);
        together.iter_mut().zip(both).for_each(|(all, misses)| all.extend(misses));
    }
    print("all", &together);
    println!();
}

fn ratios(title: &str, machines: &[(&str, Vec<Row>)], predicted: Predicted) -> Plot {
    let ratio = |row: &Row| Some((row.size as f64, predicted(row)? / row.measured_us));
    let of_machine = |(name, rows): &(&str, Vec<Row>)| {
        Series::new(*name, Style::Points, rows.iter().filter_map(ratio))
    };
    let sizes = || machines.iter().flat_map(|(_, rows)| rows).map(|row| row.size as f64);
    let ends = [sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max)];
    let band = |ratio| Series::new("15% off", Style::Dashed, ends.map(|size| (size, ratio)));
    Plot {
        title: format!("{title}, against measured NCCL"),
        x: Axis::new("size", Scale::Bytes),
        y: Axis::new("predicted time / measured time", Scale::Linear),
        series: machines.iter().map(of_machine).chain([0.85, 1.15].map(band)).collect(),
    }
}

fn allreduce(machines: &[(&str, Vec<Row>)]) -> Plot {
    let of_machine = |(name, rows): &(&str, Vec<Row>)| {
        let rows = || rows.iter().filter(|row| (row.kind, row.gpus) == (Kind::Allreduce, 8));
        [
            Series::new(*name, Style::Line, rows().map(|row| (row.size as f64, row.nccl_model_us))),
            Series::new(*name, Style::Points, rows().map(|row| (row.size as f64, row.measured_us))),
        ]
    };
    Plot {
        title: "NCCL's allreduce on 8 GPUs: measured (points) and predicted (lines)".into(),
        x: Axis::new("size", Scale::Bytes),
        y: Axis::new("time (us)", Scale::Log),
        series: machines.iter().flat_map(of_machine).collect(),
    }
}
