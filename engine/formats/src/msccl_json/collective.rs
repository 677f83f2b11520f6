//! A collective as msccl-tools lists it: each chunk has the ranks that start with it, the ranks
//! that must get it, and an address. Chunks at one address are added. A rank's buffers hold its
//! addresses in rising order.

use std::collections::BTreeMap;

use collsynth_model::{Collective, Custom, CustomOutput, Kind, MAX_RANKS, Rank};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::{Value, json};

use super::Error;

/// Ranks times the parts of the longest buffer, which is the size of a custom collective's tables.
const MAX_TABLE: usize = 1 << 22;

#[derive(Clone, Debug, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
struct Chunk {
    addr: usize,
    pre: Vec<Rank>,
    post: Vec<Rank>,
}

#[derive(Deserialize)]
pub(super) struct File {
    name: String,
    nodes: usize,
    chunks: Vec<Chunk>,
    #[serde(default)]
    triggers: serde_json::Map<String, Value>,
}

/// A collective, and our number for each address of its file.
pub(super) struct Numbered {
    pub collective: Collective,
    pub addresses: BTreeMap<usize, usize>,
}

/// Reads a collective file. One that spells out a standard collective gives that collective.
pub fn read_collective(text: &str) -> Result<Collective, Error> {
    Ok(super::parse::<File>(text, "collective")?.interpret()?.collective)
}

/// A broadcast, scatter or gather from or to each of `roots` at once, laid out as in msccl-tools.
pub fn multi_root(kind: Kind, ranks: usize, roots: &[Rank]) -> Result<Collective, Error> {
    if let Some(root) = roots.iter().duplicates().next() {
        return Err(Error::Invalid(format!("root {root} is named twice")));
    }
    for &root in roots {
        Collective::new(kind, ranks, root)?;
    }
    let pairs = itertools::iproduct!(0..ranks, roots.iter().copied());
    let ends = match kind {
        Kind::Broadcast => roots.iter().map(|&root| (root, (0..ranks).collect())).collect_vec(),
        Kind::Scatter => pairs.map(|(rank, root)| (root, vec![rank])).collect(),
        Kind::Gather => pairs.map(|(rank, root)| (rank, vec![root])).collect(),
        _ => {
            let message =
                format!("only broadcast, scatter and gather take several roots, not {kind}");
            return Err(Error::Invalid(message));
        }
    };
    let chunk = |(addr, (from, post))| Chunk { addr, pre: vec![from], post };
    let chunks = ends.into_iter().enumerate().map(chunk).collect();
    let name = format!("multi-root {kind}");
    let file = File { name, nodes: ranks, chunks, triggers: Default::default() };
    Ok(file.interpret()?.collective)
}

/// msccl-tools numbers an alltoall's addresses by receiver, and we by sender. This converts either way.
pub(super) fn other_address(collective: &Collective, address: usize) -> usize {
    let ranks = collective.ranks();
    match collective.kind() {
        Kind::Alltoall => address % ranks * ranks + address / ranks,
        _ => address,
    }
}

/// In rising order of address, and then of origin.
fn chunks_of(collective: &Collective) -> Vec<Chunk> {
    let mut receivers: BTreeMap<(usize, Rank), Vec<Rank>> = BTreeMap::new();
    for (rank, part) in itertools::iproduct!(0..collective.ranks(), 0..collective.output_parts()) {
        let Some(address) = collective.output_address(rank, part) else { continue };
        for origin in collective.contributors(rank, part) {
            receivers.entry((other_address(collective, address), origin)).or_default().push(rank);
        }
    }
    let chunk = |((addr, origin), post)| Chunk { addr, pre: vec![origin], post };
    receivers.into_iter().map(chunk).collect()
}

/// The `collective` object, and its name.
pub(super) fn to_json(collective: &Collective) -> (Value, String) {
    let (ranks, kind) = (collective.ranks(), collective.kind());
    let capitalized = |word: &str| word[..1].to_uppercase() + &word[1..];
    let title = kind.name().split('-').map(capitalized).join("");
    let name = match kind {
        Kind::Custom => collective.name().to_owned(),
        _ if kind.has_root() => format!("{title}(n={ranks},root={})", collective.root()),
        _ => format!("{title}(n={ranks})"),
    };
    let runtime_name = match kind {
        Kind::Allgather | Kind::Allreduce | Kind::Alltoall => kind.name(),
        Kind::ReduceScatter => "reduce_scatter",
        _ => "custom",
    };
    let chunk = |Chunk { addr, pre, post }| json!({ "msccl_type": "chunk", "pre": pre, "post": post, "addr": addr });
    let object = json!({
        "msccl_type": "collective",
        "name": name,
        "nodes": ranks,
        "chunks": chunks_of(collective).into_iter().map(chunk).collect_vec(),
        "triggers": {},
        "runtime_name": runtime_name,
    });
    (object, name)
}

impl File {
    pub(super) fn interpret(mut self) -> Result<Numbered, Error> {
        self.check()?;
        self.chunks.sort_unstable();
        let addresses = self.chunks.iter().map(|chunk| chunk.addr).dedup().collect_vec();
        if let Some(collective) = self.standard() {
            let ours = |theirs| (theirs, other_address(&collective, theirs));
            let addresses = addresses.into_iter().map(ours).collect();
            return Ok(Numbered { collective, addresses });
        }
        let addresses = addresses.into_iter().zip(0..).collect();
        Ok(Numbered { collective: self.custom(&addresses)?, addresses })
    }

    fn check(&mut self) -> Result<(), Error> {
        let ranks = self.nodes;
        let invalid = |message: String| Err(Error::Invalid(message));
        if !(1..=MAX_RANKS).contains(&ranks) {
            return Err(collsynth_model::CollectiveError::Ranks(ranks).into());
        }
        if !self.triggers.is_empty() {
            let message = "the collective has `triggers`, which collsynth does not support";
            return invalid(message.into());
        }
        if self.chunks.iter().all(|chunk| chunk.post.is_empty()) {
            return invalid("the collective has no chunk that any rank must get".into());
        }
        for (index, Chunk { pre, post, .. }) in self.chunks.iter_mut().enumerate() {
            for set in [&mut *pre, post] {
                set.sort_unstable();
                set.dedup();
                if let Some(rank) = set.last().filter(|&&rank| rank >= ranks) {
                    let fault = format!("names rank {rank}, but there are {ranks} ranks");
                    return invalid(format!("chunk {index} {fault}"));
                }
            }
            if pre.len() != 1 {
                let count = pre.len();
                let fault = format!("starts on {count} ranks; it must start on exactly one");
                return invalid(format!("chunk {index} {fault}"));
            }
        }
        Ok(())
    }

    fn standard(&self) -> Option<Collective> {
        let first = &self.chunks[0];
        let deliveries: usize = self.chunks.iter().map(|chunk| chunk.post.len()).sum();
        let ranks = self.nodes;
        let candidate = |kind| {
            let (root, expected) = match kind {
                Kind::Broadcast | Kind::Scatter => (first.pre[0], ranks),
                Kind::Reduce | Kind::Gather => (*first.post.first()?, ranks),
                Kind::Scan => (0, ranks * (ranks + 1) / 2),
                _ => (0, ranks * ranks),
            };
            let collective = Collective::new(kind, ranks, root).ok()?;
            (deliveries == expected && chunks_of(&collective) == self.chunks).then_some(collective)
        };
        Kind::STANDARD.into_iter().chain([Kind::Scan]).find_map(candidate)
    }

    fn custom(&self, addresses: &BTreeMap<usize, usize>) -> Result<Collective, Error> {
        let mut inputs = vec![Vec::new(); self.nodes];
        let mut outputs: Vec<Vec<Option<CustomOutput>>> = vec![Vec::new(); self.nodes];
        for Chunk { addr, pre, post } in &self.chunks {
            let (address, origin) = (addresses[addr], pre[0]);
            inputs[origin].push(Some(address));
            for &rank in post {
                match outputs[rank].last_mut() {
                    Some(Some(sum)) if sum.address == address => sum.contributors.push(origin),
                    _ => outputs[rank]
                        .push(Some(CustomOutput { address, contributors: vec![origin] })),
                }
            }
        }
        let (inputs, outputs) = (padded(inputs)?, padded(outputs)?);
        Ok(Collective::custom(Custom { name: self.name.clone(), inputs, outputs })?)
    }
}

fn padded<T: Clone>(mut rows: Vec<Vec<Option<T>>>) -> Result<Vec<Vec<Option<T>>>, Error> {
    let parts = rows.iter().map(Vec::len).max().unwrap_or(0);
    if parts * rows.len() > MAX_TABLE {
        let message = format!("the collective's buffers have more than {MAX_TABLE} parts in all");
        return Err(Error::Invalid(message));
    }
    rows.iter_mut().for_each(|row| row.resize(parts, None));
    Ok(rows)
}
