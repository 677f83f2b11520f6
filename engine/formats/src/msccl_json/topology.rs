//! The topology JSON of msccl-tools: `links[destination][source]` and shared `switches`, in units.

use std::collections::BTreeSet;

use collsynth_model::{LinkKind, SharedCap, Topology, Wiring};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{Error, Result, bail};

/// What one link of msccl-tools carries, in GB/s: an NVLink of the DGX-1 that it was made for.
pub const MSCCL_UNIT: f64 = 25.0;

#[derive(Deserialize)]
struct File {
    links: Vec<Vec<f64>>,
    #[serde(default)]
    switches: Vec<(Vec<usize>, Vec<usize>, f64, serde::de::IgnoredAny)>,
}

/// The topology in a file of msccl-tools, which may be an algorithm's.
pub fn topology_in(file: &Value) -> Option<&Value> {
    let topology = file.get("topology").unwrap_or(file);
    (topology.get("msccl_type").is_some() || topology["links"][0].is_array()).then_some(topology)
}

/// Reads the `topology` object of an msccl-tools file. One unit carries `unit` GB/s.
pub fn read_msccl(value: &Value, unit: f64) -> Result<Topology> {
    let file = File::deserialize(value)
        .map_err(|error| Error::new(format!("not an msccl-tools topology: {error}")))?;
    let gpus = file.links.len();
    let mut wiring = Wiring::with_gpus(gpus);
    for (to, row) in file.links.iter().enumerate() {
        if row.len() != gpus {
            bail!("`links` has {gpus} rows, but row {to} has {} entries", row.len());
        }
        for (from, &units) in row.iter().enumerate() {
            if from != to && units != 0.0 {
                wiring.add_link(from, to, units * unit, LinkKind::Nvlink);
            }
        }
    }
    for (sources, destinations, units, _name) in file.switches {
        wiring.shared_caps.push(SharedCap { sources, destinations, bandwidth: units * unit });
    }
    Ok(Topology::new(wiring)?)
}

/// Writes each route as a link, and each resource that routes share as a switch, in units of
/// `unit` GB/s, rounded up.
///
/// A switch of msccl-tools limits all pairs of its sources and destinations. A resource whose
/// users are not all such pairs, or that carries only a share of each, is left out, so what is
/// written never allows less than the topology does.
pub fn write_msccl(topology: &Topology, name: &str, unit: f64) -> Value {
    let units = |bandwidth: f64| (bandwidth / unit - 1e-9).ceil().max(1.0) as u64;
    let gpus = topology.gpus();
    let mut links = vec![vec![0; gpus]; gpus];
    let mut users = vec![Vec::new(); topology.resources()];
    for from in 0..gpus {
        for (to, row) in links.iter_mut().enumerate() {
            let Some(route) = topology.route(from, to) else { continue };
            row[from] = units(route.bandwidth);
            for &(resource, _) in route.uses.iter().filter(|&&(_, share)| share > 1.0 - 1e-9) {
                users[resource].push((from, to));
            }
        }
    }
    let switches = users.iter().enumerate().filter(|(_, pairs)| pairs.len() > 1);
    let switches = switches.filter_map(|(resource, pairs)| {
        let (sources, destinations): (BTreeSet<_>, BTreeSet<_>) = pairs.iter().copied().unzip();
        let reached =
            |&from: &usize| destinations.iter().filter(|&&to| links[to][from] > 0).count();
        let bandwidth = units(topology.bandwidth(resource));
        (sources.iter().map(reached).sum::<usize>() == pairs.len())
            .then(|| json!([sources, destinations, bandwidth, topology.resource_name(resource)]))
    });
    let switches: Vec<Value> = switches.collect();
    json!({ "msccl_type": "topology", "name": name, "switches": switches, "links": links })
}
