//! Writes our topology file, one link to a line, for people to edit.

use std::collections::{HashMap, HashSet};

use collsynth_model::{Calibration, Fabric, Link, Topology, Vertex};
use itertools::Itertools;
use serde_json::{Value, json};

use super::{GENERATIONS, LINK_KINDS, SWITCH_KINDS, calibration, implied_kind};
use crate::machine::{Machine, Origin};

/// Reading the result gives an equal topology.
pub fn write_json(topology: &Topology) -> String {
    write_machine(&Machine::new(Origin::Spelled, topology.wiring().clone()))
}

/// Its wiring must be that of a [`Topology`].
pub(crate) fn write_machine(machine: &Machine) -> String {
    let wiring = &machine.wiring;
    let ports: HashMap<_, _> = machine.ports.iter().map(|port| (port.nic, port)).collect();
    let mut counts = HashMap::new();
    let switches = (wiring.gpus()..).zip(&wiring.switches).map(|(vertex, &kind)| {
        let (kind, number) = (name_of(kind, &SWITCH_KINDS), counts.entry(kind).or_insert(0));
        *number += 1;
        let mut entry = json!({ "name": format!("{kind}{}", *number - 1), "kind": kind });
        let Some(port) = ports.get(&vertex) else { return entry };
        if let Some(name) = &port.name {
            entry["device"] = json!(name);
        }
        match port.bandwidth {
            0.0 => entry["down"] = json!(true),
            rate => entry["bandwidth"] = json!(format!("{} Gb/s", 8.0 * rate)),
        }
        entry
    });
    let switches = switches.collect_vec();
    let end = |vertex: Vertex| match vertex.checked_sub(wiring.gpus()) {
        Some(switch) => switches[switch]["name"].clone(),
        None => json!(vertex),
    };

    let identity = |link: &Link, from, to| {
        (from, to, link.kind, link.bandwidth.to_bits(), link.latency_us.to_bits())
    };
    let all: HashSet<_> =
        wiring.links.iter().map(|link| identity(link, link.from, link.to)).collect();
    let links = wiring.links.iter().filter_map(|link| {
        let mut entry = match all.contains(&identity(link, link.to, link.from)) {
            true if link.from > link.to => return None,
            true => json!({ "between": [end(link.from), end(link.to)] }),
            false => json!({ "from": end(link.from), "to": end(link.to) }),
        };
        entry["bandwidth"] = json!(format!("{} GB/s", link.bandwidth));
        if link.latency_us != link.kind.usual_latency_us() {
            entry["latency"] = json!(format!("{} us", link.latency_us));
        }
        if link.kind != implied_kind(wiring, link.from, link.to) {
            entry["kind"] = json!(name_of(link.kind, &LINK_KINDS));
        }
        Some(entry)
    });
    let shared = wiring.shared_caps.iter().map(|cap| {
        json!({ "from": cap.sources, "to": cap.destinations, "bandwidth": format!("{} GB/s", cap.bandwidth) })
    });

    let calibration = calibration::figures(wiring.calibration);
    let is_calibrated = wiring.calibration != Calibration::default();
    let fields = [
        ("gpus", Some(wiring.gpus().to_string())),
        ("generation", Some(json!(name_of(wiring.generation, &GENERATIONS)).to_string())),
        ("fabric", (wiring.fabric != Fabric::default()).then(|| format!("\"{}\"", wiring.fabric))),
        ("peer_access", wiring.no_peer_access.then(|| false.to_string())),
        ("nvlink_domain", machine.usual_domain.map(|nodes| nodes.to_string())),
        ("one_nvlink", machine.one_nvlink.map(|rate| format!("\"{rate} GB/s\""))),
        (
            "lost_gpus",
            (!machine.lost_gpus.is_empty()).then(|| json!(machine.lost_gpus).to_string()),
        ),
        ("idle_links", machine.has_idle_links.then(|| true.to_string())),
        ("node_of_gpu", (machine.nodes() > 1).then(|| json!(wiring.node_of_gpu).to_string())),
        ("switches", list(switches.iter().cloned())),
        ("links", list(links)),
        ("shared", list(shared)),
        ("barred", (!wiring.barred.is_empty()).then(|| json!(wiring.barred).to_string())),
        ("calibration", is_calibrated.then(|| calibration.to_string())),
    ];
    let mut fields =
        fields.into_iter().filter_map(|(name, value)| Some(format!("  \"{name}\": {}", value?)));
    format!("{{\n{}\n}}\n", fields.join(",\n"))
}

/// `None` if it is empty.
fn list(entries: impl Iterator<Item = Value>) -> Option<String> {
    // No string that is written holds a colon or a comma.
    let spaced = entries.map(|entry| entry.to_string().replace(':', ": ").replace(',', ", "));
    let lines = spaced.map(|entry| format!("    {entry}")).join(",\n");
    (!lines.is_empty()).then(|| format!("[\n{lines}\n  ]"))
}

fn name_of<T: PartialEq>(value: T, names: &[(&'static str, T)]) -> &'static str {
    names.iter().find(|(_, named)| *named == value).expect("every variant has a name").0
}
