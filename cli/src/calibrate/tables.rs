//! The tables in files of nccl-tests output, matched to a topology.

use std::path::Path;

use anyhow::{Context, Result, bail};
use collsynth_formats::input::read_text;
use collsynth_formats::nccl_tests::{self, MAX_BYTES, Run};
use collsynth_model::{Collective, Kind, Topology};
use itertools::Itertools;

/// All rows of one collective in one file, which may come from many runs.
pub struct Table {
    /// The file, and the line of the first row.
    pub place: String,
    pub collective: Collective,
    /// Sizes, each with its measured time.
    pub times_us: Vec<(u64, f64)>,
}

/// `unnamed` is the collective of tables that do not tell theirs. Prints warnings to stderr.
pub fn read(path: &Path, topology: &Topology, unnamed: Option<Kind>) -> Result<Vec<Table>> {
    let file = path.display();
    let text = read_text(path, MAX_BYTES).with_context(|| format!("cannot read {file}"))?;
    let mut tables: Vec<Table> = Vec::new();
    for run in nccl_tests::read(&text).with_context(|| file.to_string())? {
        let place = format!("{file}:{}", run.line);
        if !run.is_collective() {
            let name = run.name.as_deref().unwrap_or("this benchmark");
            eprintln!("warning: {place}: table left out, since {name} is not a collective");
            continue;
        }
        let kind = kind_of(&run, topology.gpus(), unnamed).with_context(|| place.clone())?;
        if let Some(first) = run.damaged.first() {
            let count = run.damaged.len();
            eprintln!("warning: {file}:{first}: {count} cut-off or inconsistent rows left out");
        }
        let root = run.rows[0].root;
        let rows = run.rows.iter().filter(|row| row.size > 0 && row.root == root);
        let collective = Collective::new(kind, topology.gpus(), root.unwrap_or(0))
            .with_context(|| place.clone())?;
        let times_us = rows.map(|row| (row.size, row.time_us)).collect_vec();
        if let Some(table) = tables.iter_mut().find(|table| table.collective == collective) {
            table.times_us.extend(times_us);
        } else if !times_us.is_empty() {
            let (hosts, nodes) = (run.hosts, topology.nodes());
            if hosts > 0 && hosts != nodes {
                eprintln!(
                    "warning: {place}: hosts in the run: {hosts}; nodes in the topology: {nodes}"
                );
            }
            tables.push(Table { place, collective, times_us });
        }
    }
    Ok(tables)
}

fn kind_of(run: &Run, gpus: usize, unnamed: Option<Kind>) -> Result<Kind> {
    const ADVICE: &str = "give the GPUs that it ran on with --gpus or --nodes";
    if let Some(ranks) = run.ranks.filter(|&ranks| ranks != gpus) {
        bail!("the run has {ranks} ranks but the topology has {gpus} GPUs: {ADVICE}");
    }
    let kinds = run.kinds(gpus);
    match (&kinds[..], unnamed) {
        ([], _) => bail!("the table's bus bandwidths are not those of {gpus} ranks: {ADVICE}"),
        (&[kind], _) => Ok(kind),
        (_, Some(kind)) if kinds.contains(&kind) => Ok(kind),
        _ => bail!(
            "the table could be of {}: say which with --collective",
            kinds.iter().format(" or ")
        ),
    }
}
