//! Times of NCCL that others measured and published, on machines of every kind.

use std::path::Path;

use collsynth_model::{Collective, Kind, MachineKind, Topology};
use collsynth_simulate::{Measured, NcclModel};
use collsynth_topology::{Options, load, parse_bandwidth, parse_gpus};
use itertools::Itertools;
use serde_json::Value;

use crate::measured::{Row, percentile};

pub struct System {
    pub name: String,
    pub topology: Topology,
    /// One for each collective.
    pub runs: Vec<Measured>,
}

/// A prediction beside its measurement.
pub struct Miss {
    pub kind: MachineKind,
    pub size: u64,
    /// Predicted over measured time, minus 1.
    pub error: f64,
}

impl System {
    pub fn misses(&self, predicted_us: impl Fn(&NcclModel, u64) -> f64) -> Vec<Miss> {
        let kind = MachineKind::of(&self.topology);
        let rows = self.runs.iter().flat_map(|run| run.times_us.iter().map(move |row| (run, row)));
        let miss = |(run, &(size, us)): (&Measured, &(u64, f64))| Miss {
            kind,
            size,
            error: predicted_us(&run.model, size) / us - 1.0,
        };
        rows.map(miss).collect()
    }
}

/// The systems in `measured/` that ran NCCL on a known wiring.
pub fn systems(corpus: &Path) -> Vec<System> {
    let folder = corpus.join("measured");
    let read =
        |name: &str| std::fs::read_to_string(folder.join(name)).expect("the corpus is whole");
    let index: serde_json::Map<_, _> =
        serde_json::from_str(&read("index.json")).expect("it is JSON");
    let known =
        index.iter().filter(|(_, it)| it["wiring_known"] == true && it["kind"] != "other-runtime");
    let system = |(name, entry): (&String, &Value)| {
        let topology =
            topology(&folder, entry.get("better_arguments").unwrap_or(&entry["arguments"]));
        let runs = runs(&topology, &read(&format!("{name}.csv")));
        System { name: name.clone(), topology, runs }
    };
    known.map(system).collect()
}

/// Of the systems, and of NVIDIA's measurements on single nodes.
pub fn all_misses(systems: &[System], machines: &[(&str, Vec<Row>)]) -> Vec<Miss> {
    let rows = machines.iter().flat_map(|(_, rows)| rows);
    let on_switches = rows.map(|row| Miss {
        kind: MachineKind::Switch,
        size: row.size,
        error: row.nccl_model_us / row.measured_us - 1.0,
    });
    systems.iter().flat_map(|system| system.misses(as_shipped)).chain(on_switches).collect()
}

pub fn as_shipped(model: &NcclModel, size: u64) -> f64 {
    model.predict(size).time_us
}

/// The median and the 90th percentile of the errors' sizes, for each of [`MachineKind::BANDS`].
pub fn spread<'a>(misses: impl Iterator<Item = &'a Miss> + Clone) -> [Option<[f64; 2]>; 3] {
    std::array::from_fn(|band| {
        let in_band = misses.clone().filter(|miss| MachineKind::band(miss.size) == band);
        let errors = in_band.map(|miss| miss.error.abs()).sorted_by(f64::total_cmp).collect_vec();
        (!errors.is_empty()).then(|| [0.5, 0.9].map(|share| percentile(&errors, share)))
    })
}

fn topology(folder: &Path, arguments: &Value) -> Topology {
    let (mut source, mut options) = (String::new(), Options::default());
    let words = arguments.as_array().into_iter().flatten().filter_map(Value::as_str);
    for (flag, value) in words.tuples() {
        match flag {
            "-t" if value.contains('.') => source = folder.join(value).display().to_string(),
            "-t" => source = value.into(),
            "--nodes" => options.nodes = Some(value.parse().unwrap()),
            "--gpus" => options.gpus = parse_gpus(value).unwrap(),
            "--gpu-model" => options.gpu_model = Some(value.parse().unwrap()),
            "--nvlink" => options.nvlink = Some(value.parse().unwrap()),
            "--nic-bandwidth" => options.nic_bandwidth = Some(parse_bandwidth(value).unwrap()),
            "--fabric" => options.fabric = Some(value.parse().unwrap()),
            "--peer-access" => options.peer_access = Some(value == "yes"),
            _ => panic!("the corpus has the unknown flag {flag}"),
        }
    }
    load(&source, &options).unwrap_or_else(|error| panic!("{error}")).topology
}

/// Plans are for powers of two, so only sizes within 3% below one count, and count as it.
fn runs(topology: &Topology, table: &str) -> Vec<Measured> {
    let rows = table.lines().skip(1).filter_map(|line| {
        let (kind, size, time_us) = line.split(',').next_tuple().expect("a row has three cells");
        let (kind, size): (Kind, u64) = (kind.parse().unwrap(), size.parse().unwrap());
        let is_near = size as f64 >= 0.97 * size.next_power_of_two() as f64;
        is_near.then(|| (kind, (size.next_power_of_two(), time_us.parse().unwrap())))
    });
    let run = |(kind, times_us)| {
        let collective = Collective::new(kind, topology.gpus(), 0).unwrap();
        Measured { model: NcclModel::new(topology, &collective).expect("NCCL ran"), times_us }
    };
    rows.into_group_map().into_iter().sorted_by_key(|(kind, _)| kind.name()).map(run).collect()
}
