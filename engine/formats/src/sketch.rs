//! TACCL's sketch file.

use std::collections::BTreeMap;

use collsynth_model::{Crossings, Policy, Sketch};
use serde::Deserialize;

use crate::error::{Error, Result, bail, quoted};
use crate::input;

type Table = BTreeMap<usize, Vec<usize>>;

#[derive(Deserialize)]
struct File {
    nnodes: usize,
    intranode_sketch: Intranode,
    internode_sketch: Option<Internode>,
    #[serde(default)]
    symmetry_offsets: Vec<(usize, usize)>,
    hyperparameters: Option<Hyperparameters>,
}

#[derive(Deserialize)]
struct Intranode {
    strategy: String,
    #[serde(default)]
    switches: Vec<Vec<usize>>,
    #[serde(default)]
    switch_hyperedge_strategy: Vec<String>,
}

#[derive(Deserialize)]
struct Internode {
    strategy: String,
    internode_conn: serde_json::Value,
    gpus_to_sender_rev_map: Option<Table>,
    #[serde(default)]
    enforce_ordering: bool,
}

#[derive(Deserialize)]
struct Hyperparameters {
    input_chunkup: u32,
}

/// The sketch in a file, where `-` is stdin.
pub fn load_sketch(path: &str) -> Result<Sketch> {
    let text = input::read_description(path).map_err(|error| Error::new(error.to_string()));
    text.and_then(|text| read_sketch(&text)).map_err(|error| error.in_file(path))
}

/// Whether it fits a topology shows only when a plan is asked for.
pub fn read_sketch(text: &str) -> Result<Sketch> {
    let text = input::plain(text)?;
    let start = text.find('{').ok_or_else(|| Error::new("this is not a sketch, which is JSON"))?;
    let file: File = serde_json::from_str(&input::without_surroundings(&text, start, "}"))?;
    let (switches, policy) = inside(file.intranode_sketch)?;
    let symmetries = file.symmetry_offsets;
    let chunks = file.hyperparameters.map_or(1, |given| given.input_chunkup);
    let mut sketch = Sketch { switches, policy, symmetries, chunks, ..Sketch::open(file.nnodes) };
    match file.internode_sketch {
        None if file.nnodes > 1 => bail!("several nodes need an `internode_sketch`"),
        None => {}
        Some(between) if !between.strategy.eq_ignore_ascii_case("relay") => {
            return Err(unknown("strategy between nodes", &between.strategy, "relay"));
        }
        Some(between) => {
            sketch.crossings = crossings(between.internode_conn)?;
            let relays = pairs(between.gpus_to_sender_rev_map.unwrap_or_default());
            sketch.relays = relays.into_iter().map(|(sender, gpu)| (gpu, sender)).collect();
            sketch.own_chunks_first = between.enforce_ordering;
        }
    }
    Ok(sketch.normalized())
}

fn inside(given: Intranode) -> Result<(Vec<Vec<usize>>, Option<Policy>)> {
    let for_switches = given.switch_hyperedge_strategy.first().map(|word| word.to_lowercase());
    let policy = match (&*given.strategy.to_lowercase(), for_switches.as_deref()) {
        ("none", _) => return Ok((Vec::new(), None)),
        ("minmax", _) => Some(Policy::LowestPeak),
        ("maxmin", _) => Some(Policy::HighestFloor),
        ("switch", _) if given.switches.is_empty() => {
            bail!("the strategy `switch` needs `switches`")
        }
        ("switch", Some("uc-min")) => Some(Policy::FewestPeers),
        ("switch", Some("uc-max")) => Some(Policy::MostPeers),
        ("switch", Some("free") | None) => None,
        ("switch", Some(other)) => {
            return Err(unknown("switch strategy", other, "uc-min, uc-max or free"));
        }
        (other, _) => return Err(unknown("strategy", other, "none, switch, minmax or maxmin")),
    };
    Ok((given.switches, policy))
}

fn crossings(given: serde_json::Value) -> Result<Crossings> {
    match given.as_str().map(str::to_lowercase).as_deref() {
        Some("direct-map") => Ok(Crossings::SameNumber),
        Some("fully-connected") => Ok(Crossings::All),
        Some(other) => {
            Err(unknown("`internode_conn`", other, "direct-map, fully-connected or a table"))
        }
        None => serde_json::from_value(given).map(pairs).map(Crossings::Listed).map_err(|_| {
            Error::new("`internode_conn` must list each sender's receivers, as in {\"0\": [1]}")
        }),
    }
}

fn pairs(table: Table) -> Vec<(usize, usize)> {
    let rows = table.into_iter();
    rows.flat_map(|(key, values)| values.into_iter().map(move |value| (key, value))).collect()
}

fn unknown(what: &str, given: &str, known: &str) -> Error {
    Error::new(format!("unknown {what} {}: choose {known}", quoted(given)))
}
