//! `collsynth topology`: shows what was understood.

use std::path::PathBuf;

use anyhow::anyhow;
use collsynth_model::{Collective, Kind, Link, SwitchKind, Topology, TopologyError, Wiring};
use collsynth_report::{draw, link_kind_name};
use collsynth_target::bound::{Bound, bandwidth_bound};
use collsynth_topology::{Interconnect, Loaded};
use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::arguments::TopologyFlags;
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, print_table, spinner, takes_stdout, write_file};

const BOUNDED: [Kind; 3] = [Kind::Allgather, Kind::Allreduce, Kind::Alltoall];

/// The table of pairs would not fit a terminal beyond this.
const MAX_GPUS_IN_TABLE: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    /// A name such as dgx1, dgx-h100 or torus:8x8, a file, `local`, or `-` for stdin. Give one
    /// for each node if they are unequal
    #[arg(value_name = "TOPOLOGY", required_unless_present = "topology")]
    sources: Vec<String>,
    /// The same, spelled as the other commands take it
    #[arg(short, long, conflicts_with = "sources")]
    topology: Vec<String>,
    /// Write the topology as collsynth's JSON, for editing
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Draw the topology
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    flags: TopologyFlags,
}

pub fn run(mut arguments: Arguments, json: bool) -> Outcome {
    arguments.flags.only_to_look = arguments.output.is_none();
    let loaded = arguments.flags.load(&[arguments.sources, arguments.topology].concat())?;
    let topology = &loaded.topology;
    check_connected(&loaded)?;
    if let Some(path) = &arguments.output {
        write_file(path, loaded.to_json().as_bytes())?;
    }
    if let Some(path) = &arguments.plot {
        write_file(path, draw(topology).as_bytes())?;
    }
    if takes_stdout([&arguments.output, &arguments.plot]) {
        return Ok(Answer::Done);
    }
    let progress = spinner("finding the bounds".into());
    let bounds = BOUNDED.map(|kind| {
        let collective = Collective::new(kind, topology.gpus(), 0);
        let bound = bandwidth_bound(topology, &collective.expect("a topology has valid ranks"));
        (kind, Some(bound).filter(|bound| bound.algbw.is_finite()))
    });
    drop(progress);
    if json {
        print_json(&as_json(&loaded, &bounds))
    } else {
        print_text(&loaded, &bounds)
    }
    Ok(Answer::Done)
}

/// The user knows the GPUs by their numbers before `--gpus`.
fn check_connected(loaded: &Loaded) -> Result<(), Failure> {
    let Err(TopologyError::Disconnected { from, to }) = loaded.topology.check_connected() else {
        return Ok(());
    };
    let (from, to) = (loaded.gpu_numbers[from], loaded.gpu_numbers[to]);
    Err(anyhow!(TopologyError::Disconnected { from, to })).bad_input()
}

fn as_json(loaded: &Loaded, bounds: &[(Kind, Option<Bound>)]) -> Value {
    let by_collective = |field: fn(&Bound) -> Value| -> Map<String, Value> {
        bounds
            .iter()
            .map(|(kind, bound)| (kind.to_string(), json!(bound.as_ref().map(field))))
            .collect()
    };
    json!({
        "gpus": loaded.topology.gpus(),
        "nodes": loaded.topology.nodes(),
        "domains": loaded.topology.domains(),
        "nics": loaded.nics,
        "kind": loaded.interconnect.name(),
        "bounds": by_collective(|bound| json!(bound.algbw)),
        "limited_by": by_collective(|bound| json!(bound.limited_by)),
        "assumptions": loaded.assumptions,
        "warnings": loaded.warnings,
    })
}

fn print_text(loaded: &Loaded, bounds: &[(Kind, Option<Bound>)]) {
    let topology = &loaded.topology;
    print_table(&[], facts(loaded).into_iter().map(|(label, value)| vec![label.to_owned(), value]));
    if topology.gpus() > 1 {
        println!();
        print_table(
            &["links", "between", "GB/s", "one-way links"],
            link_classes(topology.wiring()),
        );
        if topology.gpus() <= MAX_GPUS_IN_TABLE {
            println!("\nGB/s from each rank (row) to each rank (column), for one transfer alone:");
            print_pairs(topology);
        }
        println!("\nNo plan can beat these at nominal link rates:");
        let rows = bounds.iter().filter_map(|(kind, bound)| {
            let Bound { algbw, limited_by, .. } = bound.as_ref()?;
            Some(vec![kind.to_string(), rounded(*algbw), limited_by.clone()])
        });
        print_table(&["collective", "algbw GB/s", "limited by"], rows);
    }
    if !loaded.assumptions.is_empty() {
        println!("\nAssumed:\n- {}", loaded.assumptions.join("\n- "));
    }
}

fn facts(loaded: &Loaded) -> Vec<(&'static str, String)> {
    let topology = &loaded.topology;
    let interconnect = match loaded.interconnect {
        Interconnect::Switch => "NVSwitch: a GPU's peers share its links",
        Interconnect::Direct => "direct mesh: each link is private to its pair",
        Interconnect::Bridged => "bridged pairs",
        Interconnect::Pcie => "no NVLink",
    };
    let mut facts = vec![
        ("GPUs", topology.gpus().to_string()),
        ("nodes", topology.nodes().to_string()),
        ("NICs", format!("{}, {} in use", loaded.nics, topology.nics())),
        ("in a node", interconnect.to_owned()),
        ("priced as", format!("{:?}", topology.generation())),
    ];
    if topology.domains() < topology.nodes() {
        facts.insert(2, ("NVLink domains", topology.domains().to_string()));
    }
    if !loaded.gpu_numbers.iter().copied().eq(0..topology.gpus()) {
        facts.push(("ranks", format!("are GPUs {}", loaded.gpu_numbers.iter().join(", "))));
    }
    let Wiring { shared_caps, barred, .. } = topology.wiring();
    for (label, count) in [("shared limits", shared_caps.len()), ("barred routes", barred.len())] {
        facts.extend((count > 0).then(|| (label, count.to_string())));
    }
    facts
}

/// Links of one kind and speed between the same kinds of ends are one row.
fn link_classes(wiring: &Wiring) -> Vec<Vec<String>> {
    let end = |vertex| match wiring.switch_kind(vertex) {
        None => (0, "GPU"),
        Some(SwitchKind::Nvswitch) => (1, "NVSwitch"),
        Some(SwitchKind::Pcie) => (2, "PCIe switch"),
        Some(SwitchKind::Cpu) => (3, "CPU"),
        Some(SwitchKind::Nic) => (4, "NIC"),
        Some(SwitchKind::Network) => (5, "network switch"),
    };
    let class = |link: &Link| {
        let (a, b) = (end(link.from), end(link.to));
        // The bits of positive floats sort as the floats do.
        (link.kind, a.min(b), a.max(b), link.bandwidth.to_bits())
    };
    let classes = wiring.links.iter().counts_by(class).into_iter().sorted();
    let row = |((kind, (_, a), (_, b), bits), count): (_, usize)| {
        let kind = link_kind_name(kind).to_owned();
        vec![kind, format!("{a} and {b}"), rounded(f64::from_bits(bits)), count.to_string()]
    };
    classes.map(row).collect()
}

fn print_pairs(topology: &Topology) {
    let ranks = || 0..topology.gpus();
    let header =
        [String::new()].into_iter().chain(ranks().map(|rank| rank.to_string())).collect_vec();
    let rows = ranks().map(|from| {
        let cell =
            |to| topology.route(from, to).map_or("-".to_owned(), |route| rounded(route.bandwidth));
        [from.to_string()].into_iter().chain(ranks().map(cell)).collect()
    });
    print_table(&header.iter().map(String::as_str).collect_vec(), rows);
}

fn rounded(bandwidth: f64) -> String {
    let scale = if bandwidth < 1.0 { 1e4 } else { 1e2 };
    ((bandwidth * scale).round() / scale).to_string()
}
