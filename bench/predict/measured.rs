//! NVIDIA's measurements of NCCL, each beside our two predictions of it.

use std::path::Path;

use collsynth_model::{Collective, Kind};
use collsynth_simulate::{NCCL_COSTS, NcclModel, simulate};
use collsynth_topology::{Options, named_with};

use crate::ring::ring;

/// Each machine, and its file in `nccl-measured/`.
const MACHINES: [(&str, &str); 3] = [
    ("dgx-a100", "a100_sxm_nccl2.27.3.csv"),
    ("dgx-h100", "h100_sxm_nccl2.29.2.csv"),
    ("dgx-b200", "b200_sxm_nccl2.29.2.csv"),
];

pub struct Row {
    pub kind: Kind,
    pub gpus: usize,
    pub size: u64,
    pub measured_us: f64,
    pub nccl_model_us: f64,
    /// The simulator's time for the ring as a program, where NCCL is predicted to run a ring.
    pub simulated_us: Option<f64>,
}

/// Each machine's name and rows.
pub fn machines(corpus: &Path) -> [(&'static str, Vec<Row>); 3] {
    MACHINES.map(|(machine, file)| (machine, compare(corpus, machine, file)))
}

/// The file's columns are collective, gpus, size_bytes and time_us.
fn compare(corpus: &Path, machine: &str, file: &str) -> Vec<Row> {
    let path = corpus.join("nccl-measured").join(file);
    let text = std::fs::read_to_string(&path).unwrap_or_else(|e| panic!("{}: {e}", path.display()));
    let row = |line: &str| {
        let mut cells = line.split(',');
        let kind: Kind = cells.next()?.parse().ok()?;
        let gpus: usize = cells.next()?.parse().ok()?;
        let size: u64 = cells.next()?.parse().ok()?;
        let measured_us = cells.next()?.parse().ok()?;
        let options = Options { gpus: vec![(0..gpus).collect()], ..Options::default() };
        let topology = named_with(machine, &options).ok()?.topology;
        let nccl = NcclModel::new(&topology, &Collective::new(kind, gpus, 0).ok()?)?.predict(size);
        let simulated_us = (nccl.algorithm == "Ring").then(|| {
            let program = ring(kind, gpus, nccl.channels as u32, nccl.protocol);
            simulate(&program, &topology, size, &NCCL_COSTS).expect("a ring runs").time_us
        });
        Some(Row { kind, gpus, size, measured_us, nccl_model_us: nccl.time_us, simulated_us })
    };
    text.lines().skip(1).map(|line| row(line).unwrap_or_else(|| panic!("bad row {line}"))).collect()
}

/// How far predictions are from measurements, as shares of the measured time.
#[derive(Debug)]
pub struct Errors {
    pub rows: usize,
    pub median: f64,
    pub ninetieth: f64,
    pub worst: f64,
}

pub fn errors(rows: &[Row], predicted_us: impl Fn(&Row) -> Option<f64>) -> Errors {
    let error = |row: &Row| Some((predicted_us(row)? / row.measured_us - 1.0).abs());
    let mut errors: Vec<f64> = rows.iter().filter_map(error).collect();
    errors.sort_by(f64::total_cmp);
    let [median, ninetieth, worst] = [0.5, 0.9, 1.0].map(|share| percentile(&errors, share));
    Errors { rows: errors.len(), median, ninetieth, worst }
}

pub fn percentile(sorted: &[f64], share: f64) -> f64 {
    sorted[((share * sorted.len() as f64) as usize).min(sorted.len() - 1)]
}
