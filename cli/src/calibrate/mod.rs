//! `collsynth calibrate`: fits a calibration, says how well it fits, and writes the topology with it.

mod placing;
mod tables;

use std::path::PathBuf;

use anyhow::{Context, anyhow};
use collsynth_model::{Calibration, Kind, LinkKind, Topology, format_size};
use collsynth_simulate::{Measured, NcclModel, calibrate};
use itertools::{Itertools, izip};
use serde_json::json;

use self::tables::Table;
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, print_table, takes_stdout, write_file};
use crate::topology::TopologyArguments;

/// Past this median error, the fit has not explained the measurements.
const POOR_FIT: f64 = 0.25;
/// A share outside this range says more about the topology than about its links.
const USUAL_EFFICIENCIES: std::ops::Range<f64> = 0.4..0.99;
const FIGURES: [&str; 4] =
    ["link efficiency", "latency scale", "network efficiency", "network latency scale"];

#[derive(clap::Args)]
pub struct Arguments {
    /// What all_reduce_perf and its kin printed on this machine; - is stdin
    #[arg(value_name = "NCCL_TESTS_OUTPUT", required = true)]
    files: Vec<PathBuf>,
    #[command(flatten)]
    topology: TopologyArguments,
    /// The collective of any table that does not tell its own
    #[arg(long, value_name = "NAME")]
    collective: Option<Kind>,
    /// Write the calibrated topology, for use with -t
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn run(arguments: &Arguments, json: bool) -> Outcome {
    let loaded = arguments.topology.loaded()?;
    let topology = loaded.topology.clone();
    let (tables, measured) = measurements(arguments, &topology)?;
    let before = topology.wiring().calibration;
    let fit = calibrate(&measured, before);
    let after = fit.or(before);
    let loaded = loaded.calibrated(after).could_not_finish()?;
    warn_of_doubts(fit, &measured, median_error(&measured, after));
    if let Some(path) = &arguments.output {
        write_file(path, loaded.to_json().as_bytes())?;
    }
    if takes_stdout([&arguments.output]) {
        return Ok(Answer::Done);
    }

    let errors = |run| [before, after].map(|at| median_error(std::slice::from_ref(run), at));
    if json {
        let tables = tables.iter().zip(&measured).map(|(table, run)| {
            let [error_before, error_after] = errors(run);
            json!({
                "source": table.place,
                "collective": table.collective.name(),
                "rows": table.times_us.len(),
                "error_before": error_before,
                "error_after": error_after,
            })
        });
        print_json(&json!({
            "link_efficiency": fit.link_efficiency,
            "latency_scale": fit.latency_scale,
            "network_efficiency": fit.network_efficiency,
            "network_latency_scale": fit.network_latency_scale,
            "tables": tables.collect_vec(),
        }));
        return Ok(Answer::Done);
    }
    let rows = izip!(FIGURES, in_force(&topology), in_force(&loaded.topology), fitted(fit));
    let rows = rows.take(if topology.domains() > 1 { 4 } else { 2 });
    let rows = rows.map(|(name, before, after, fitted)| {
        let note = if fitted.is_some() { "" } else { " (not fitted)" };
        vec![name.to_owned(), format!("{before:.3}"), format!("{after:.3}{note}")]
    });
    print_table(&["", "before", "calibrated"], rows);
    println!("\nMedian error of NCCL's predicted time, on the rows that were fitted:");
    let rows = tables.iter().zip(&measured).map(|(table, run)| {
        let errors = errors(run).map(|error| format!("{:.0}%", 100.0 * error));
        describe(table).into_iter().chain(errors).collect()
    });
    print_table(&["table", "collective", "rows", "sizes", "before", "calibrated"], rows);
    match &arguments.output {
        Some(path) => println!(
            "\nWrote {0}. Plan with -t {0}, or on other nodes with --calibration {0}",
            path.display()
        ),
        None => println!("\nNothing was saved. -o FILE writes the calibrated topology."),
    }
    Ok(Answer::Done)
}

fn measurements(
    arguments: &Arguments,
    topology: &Topology,
) -> Result<(Vec<Table>, Vec<Measured>), Failure> {
    if topology.gpus() == 1 {
        return Err(anyhow!("a single GPU has no links to calibrate")).bad_input();
    }
    let read = |path: &PathBuf| tables::read(path, topology, arguments.collective);
    let tables: Vec<Table> =
        arguments.files.iter().map(read).flatten_ok().try_collect().bad_input()?;
    if tables.is_empty() {
        return Err(anyhow!("no table has a row of a collective above 0 bytes")).bad_input();
    }
    let measure = |table: &Table| {
        let model = NcclModel::new(&table.topology, &table.collective).with_context(|| {
            format!("{}: NCCL cannot run {} on this topology", table.place, table.collective.name())
        })?;
        anyhow::Ok(Measured { model, times_us: table.times_us.clone() })
    };
    let measured = tables.iter().map(measure).try_collect().bad_input()?;
    Ok((tables, measured))
}

fn describe(table: &Table) -> [String; 4] {
    let sizes = table.times_us.iter().map(|&(size, _)| size);
    let ends = [sizes.clone().min(), sizes.max()].into_iter().flatten().dedup();
    let (name, rows) = (table.collective.name(), table.times_us.len());
    [table.place.clone(), name.to_owned(), rows.to_string(), ends.map(format_size).join(" to ")]
}

fn median_error(measured: &[Measured], calibration: Calibration) -> f64 {
    let errors = measured.iter().flat_map(|run| {
        run.times_us.iter().map(move |&(size, time_us)| {
            (run.model.predict_with(size, calibration).time_us / time_us - 1.0).abs()
        })
    });
    let errors = errors.sorted_by(f64::total_cmp).collect_vec();
    errors[errors.len() / 2]
}

/// In the order of [`FIGURES`].
fn fitted(fit: Calibration) -> [Option<f64>; 4] {
    [fit.link_efficiency, fit.latency_scale, fit.network_efficiency, fit.network_latency_scale]
}

/// Likewise, with the usual figures where the topology has none of its own.
fn in_force(topology: &Topology) -> [f64; 4] {
    let hardware = topology.hardware();
    let inside = if hardware.pcie_joins_gpus { LinkKind::Pcie } else { LinkKind::Nvlink };
    let [_, scale, _, network_scale] = fitted(hardware.calibration).map(|it| it.unwrap_or(1.0));
    [hardware.efficiency(inside), scale, hardware.efficiency(LinkKind::Network), network_scale]
}

fn warn_of_doubts(fit: Calibration, measured: &[Measured], error: f64) {
    let has_runs = |across| measured.iter().any(|run| run.model.crosses_network() == across);
    if !has_runs(false) {
        eprintln!(
            "warning: all runs cross the network, so only it is fitted: add a run on one node for \
             the links inside"
        );
    }
    for (across, links, latency, efficiency, scale) in [
        (false, "the links", "latency", fit.link_efficiency, fit.latency_scale),
        (
            true,
            "the network",
            "the network's latency",
            fit.network_efficiency,
            fit.network_latency_scale,
        ),
    ] {
        if !has_runs(across) {
            continue;
        }
        match efficiency {
            None if across => eprintln!(
                "warning: no row is limited by {links}: measure up to 1 GiB (-e 1G), with one GPU \
                 on each node or with alltoall_perf"
            ),
            None => eprintln!("warning: no row is limited by {links}: measure up to 1 GiB (-e 1G)"),
            Some(share) if !USUAL_EFFICIENCIES.contains(&share) => eprintln!(
                "warning: an efficiency of {share} for {links} is unusual: check that the topology \
                 has this machine's links and their speeds"
            ),
            Some(_) => {}
        }
        if scale.is_none() {
            eprintln!("warning: no row is limited by {latency}: measure from 1 KiB (-b 1K -f 2)");
        }
    }
    if error > POOR_FIT {
        eprintln!(
            "warning: the median error is still {:.0}%: the runs disagree with each other or with \
             the topology",
            100.0 * error
        );
    }
}
