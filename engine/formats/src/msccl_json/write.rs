//! Writes a plan's schedule as an algorithm file.

use collsynth_model::{Collective, Plan, Rank, Schedule, Transfer};
use collsynth_verify::Verified;
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::Error;
use super::collective::{other_address, to_json};
use super::topology::{MSCCL_UNIT, write_msccl};

const TOPOLOGY_NAME: &str = "collsynth";

/// The limits that msccl-tools checks an algorithm against when it loads one.
#[derive(Deserialize)]
struct Limits {
    links: Vec<Vec<usize>>,
    switches: Vec<(Vec<Rank>, Vec<Rank>, usize, String)>,
}

impl Limits {
    fn rounds(&self, step: &[Transfer]) -> usize {
        let loads = step.iter().counts_by(|transfer| (transfer.from, transfer.to));
        let links = loads.iter().map(|(&(from, to), load)| load.div_ceil(self.links[to][from]));
        let switches = self.switches.iter().map(|(sources, destinations, capacity, _)| {
            let pairs = itertools::iproduct!(sources.iter().copied(), destinations.iter().copied());
            pairs.filter_map(|pair| loads.get(&pair)).sum::<usize>().div_ceil(*capacity)
        });
        links.chain(switches).fold(1, usize::max)
    }
}

/// Each step gets the rounds that it needs on links of 25 GB/s a unit.
pub fn write_algorithm(plan: &Verified<Plan>) -> Result<String, Error> {
    let Schedule { collective, chunks, transfers } =
        plan.schedule.as_ref().ok_or(Error::NoSchedule)?;
    if collective.is_in_lockstep() {
        return Err(Error::Invalid("msccl-tools has no collective of groups in lockstep".into()));
    }
    let (topology, ranks) = (&plan.request.topology, collective.ranks());
    // The verifier has seen the program, but a plan file's schedule may be anything.
    let is_real = |t: &Transfer| t.from.max(t.to) < ranks && topology.route(t.from, t.to).is_some();
    if *chunks == 0 || ranks != topology.gpus() || !transfers.iter().all(is_real) {
        return Err(Error::Invalid("the plan's schedule does not fit its topology".into()));
    }
    let topology = write_msccl(topology, TOPOLOGY_NAME, MSCCL_UNIT);
    let limits = Limits::deserialize(&topology)?;
    let chunks = *chunks as usize;
    let send = |transfer: &Transfer| {
        let chunk = transfer.chunk as usize;
        let address = other_address(collective, chunk / chunks) * chunks + chunk % chunks;
        [address, transfer.from, transfer.to]
    };
    let transfers = transfers.iter().copied().sorted().collect_vec();
    let mut rounds = 0;
    let steps = transfers.chunk_by(|a, b| a.step == b.step).map(|step| {
        let own_rounds = limits.rounds(step);
        rounds += own_rounds;
        let sends = step.iter().map(send).sorted().collect_vec();
        json!({ "msccl_type": "step", "rounds": own_rounds, "sends": sends })
    });
    let steps = steps.collect_vec();
    let (collective_object, name) = to_json(collective);
    let file = json!({
        "msccl_type": "algorithm",
        "name": format!("{name}-{TOPOLOGY_NAME}-steps={},rounds={rounds},chunks={chunks}", steps.len()),
        "instance": {
            "msccl_type": "instance",
            "steps": steps.len(),
            "extra_rounds": rounds - steps.len(),
            "chunks": chunks,
            "pipeline": null,
            "extra_memory": null,
            "allow_exchange": false,
        },
        "input_map": buffer_map(collective, chunks, collective.input_parts(), Collective::input_address),
        "output_map": buffer_map(collective, chunks, collective.output_parts(), Collective::output_address),
        "steps": steps,
        "collective": collective_object,
        "topology": topology,
    });
    Ok(format!("{file}\n"))
}

/// The addresses in the buffer of each rank that has one.
fn buffer_map(
    collective: &Collective,
    chunks: usize,
    parts: usize,
    address_of: fn(&Collective, Rank, usize) -> Option<usize>,
) -> Map<String, Value> {
    let entry = |rank| {
        let addresses = (0..parts).filter_map(|part| address_of(collective, rank, part));
        let starts = addresses.map(|address| other_address(collective, address) * chunks);
        let pieces = starts.flat_map(|start| start..start + chunks).collect_vec();
        (!pieces.is_empty()).then(|| (rank.to_string(), json!(pieces)))
    };
    (0..collective.ranks()).filter_map(entry).collect()
}
