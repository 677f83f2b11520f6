//! How the three runtimes differ, and what keeps each from loading a document.

use std::collections::HashMap;
use std::fmt;

use collsynth_model::{Buffer, Kind, Op, Rank, Runtime, Slot};
use collsynth_verify::Place;
use itertools::Itertools;

use super::document::{Document, Gpu, ThreadBlock};

/// The loaders keep offsets in 16 bits and block numbers in 8, and do not check for overflow.
const LARGEST_OFFSET: u32 = i16::MAX as u32;
const LAST_AWAITED_BLOCK: u32 = i8::MAX as u32;
pub const MOST_CHUNKS_PER_STEP: u32 = 71;
const MOST_PEERS_ON_A_CHANNEL: usize = 32;
/// An element holds no more children.
pub const MOST_RANKS: usize = 1024;
/// One of the 4,096 nodes must be free to read the closing tag.
pub const MOST_ELEMENTS: usize = 4095;

/// The constants of a runtime's loader.
pub struct Dialect {
    pub blocks_per_rank: usize,
    pub steps_per_block: usize,
    pub channels: u32,
}

impl Dialect {
    pub fn of(runtime: Runtime) -> Self {
        let (blocks_per_rank, steps_per_block, channels) = match runtime {
            Runtime::Azure => (1024, 64, 32),
            Runtime::Rccl => (64, 64, 128),
            _ => (216, 256, 32),
        };
        Self { blocks_per_rank, steps_per_block, channels }
    }
}

/// None of the runtimes sizes the chunks of a gather or a scatter rightly.
pub fn has_kind(kind: Kind) -> bool {
    !matches!(kind, Kind::Gather | Kind::Scatter)
}

/// Why some runtimes cannot load a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    pub runtimes: Vec<Runtime>,
    pub reason: String,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.runtimes.iter().join(", ");
        let names = names.rsplit_once(", ").map_or(names.clone(), |(a, b)| format!("{a} and {b}"));
        write!(f, "{names} cannot load it: {}", self.reason)
    }
}

/// The `coll` attribute. With no runtime named, it is the spelling that most of them take.
pub fn coll_name(kind: Kind, runtime: Option<Runtime>) -> &'static str {
    match kind {
        Kind::ReduceScatter if runtime == Some(Runtime::Msccl) => "reduce_scatter",
        Kind::ReduceScatter => "reducescatter",
        Kind::Scan | Kind::Custom => "custom",
        kind => kind.name(),
    }
}

/// The first obstacle of each runtime. Runtimes that have the same one share an entry.
pub fn obstacles(document: &Document, runtimes: &[Runtime]) -> Vec<Obstacle> {
    let mut found: Vec<Obstacle> = Vec::new();
    for &runtime in runtimes {
        let Err(reason) = load(document, runtime) else { continue };
        match found.iter_mut().find(|obstacle| obstacle.reason == reason) {
            Some(obstacle) => obstacle.runtimes.push(runtime),
            None => found.push(Obstacle { runtimes: vec![runtime], reason }),
        }
    }
    found
}

fn load(document: &Document, runtime: Runtime) -> Result<(), String> {
    check_coll(&document.coll, runtime)?;
    check_attributes(document, runtime)?;
    let ranks = document.gpus.len();
    at_most(MOST_RANKS, ranks, || format!("it has {ranks} ranks"))?;
    for (rank, gpu) in document.gpus.iter().enumerate() {
        if runtime == Runtime::Msccl {
            check_lengths(document, rank, gpu)?;
        }
        let (limits, blocks) = (Dialect::of(runtime), gpu.blocks.len());
        at_most(limits.blocks_per_rank, blocks, || format!("rank {rank} has {blocks} blocks"))?;
        check_channels(rank, gpu, runtime)?;
        for (index, block) in gpu.blocks.iter().enumerate() {
            check_block(rank, gpu, index, block, runtime)?;
        }
        let steps: usize = gpu.blocks.iter().map(|block| block.steps.len()).sum();
        let elements = 1 + ranks + blocks + steps;
        at_most(MOST_ELEMENTS, elements, || format!("rank {rank} needs {elements} XML elements"))?;
    }
    Ok(())
}

fn at_most<T: Ord + fmt::Display>(
    limit: T,
    amount: T,
    what: impl FnOnce() -> String,
) -> Result<(), String> {
    if amount > limit { Err(format!("{}, and the limit is {limit}", what())) } else { Ok(()) }
}

fn check_coll(coll: &str, runtime: Runtime) -> Result<(), String> {
    let kind = coll.parse().unwrap_or(Kind::Custom);
    let spelling = coll_name(kind, Some(runtime));
    match (kind, runtime) {
        (_, Runtime::Msccl) if !has_kind(kind) => Err(format!("there is no {kind} there")),
        _ if !has_kind(kind) => Err(format!(
            "they take one rank's part of a {kind} for the whole, and would size its chunks wrongly"
        )),
        (Kind::Custom, Runtime::Azure | Runtime::Rccl) => {
            Err("they run no custom collective".into())
        }
        _ if coll != spelling => Err(format!(r#"coll="{coll}" is spelled "{spelling}" there"#)),
        _ => Ok(()),
    }
}

fn check_attributes(document: &Document, runtime: Runtime) -> Result<(), String> {
    let optional = runtime == Runtime::Msccl;
    let attributes = [
        ("nchannels", document.channels.is_some()),
        ("outofplace", optional || document.out_of_place.is_some()),
        ("minBytes", optional || document.min_bytes.is_some()),
        ("maxBytes", optional || document.max_bytes.is_some()),
    ];
    let missing =
        attributes.iter().filter(|(_, present)| !present).map(|(name, _)| name).join(", ");
    if missing.is_empty() { Ok(()) } else { Err(format!("<algo> lacks {missing}")) }
}

fn check_lengths(document: &Document, rank: Rank, gpu: &Gpu) -> Result<(), String> {
    let parts = |sharded| if document.coll == sharded { document.gpus.len() as u64 } else { 1 };
    let lengths = [
        ("i_chunks", gpu.input_chunks, parts("allgather")),
        ("o_chunks", gpu.output_chunks, parts("reduce_scatter")),
    ];
    let whole = u64::from(document.chunks_per_loop);
    match lengths
        .iter()
        .find(|(_, chunks, parts)| ![0, whole].contains(&(u64::from(*chunks) * parts)))
    {
        Some((name, chunks, _)) => Err(format!(
            r#"{name}="{chunks}" of rank {rank} does not fit nchunksperloop="{whole}""#
        )),
        None => Ok(()),
    }
}

fn check_channels(rank: Rank, gpu: &Gpu, runtime: Runtime) -> Result<(), String> {
    let mut ends: HashMap<u32, (usize, usize)> = HashMap::new();
    for block in &gpu.blocks {
        let channel = block.channel;
        let channels = u64::from(channel) + 1;
        let limit = Dialect::of(runtime).channels.into();
        at_most(limit, channels, || format!("rank {rank} needs {channels} channels"))?;
        let (sending, receiving) = ends.entry(channel).or_default();
        *sending += usize::from(block.send_to.is_some());
        *receiving += usize::from(block.receive_from.is_some());
        at_most(MOST_PEERS_ON_A_CHANNEL, *sending.max(receiving), || {
            format!("rank {rank} has too many peers on channel {channel}")
        })?;
    }
    Ok(())
}

fn check_block(
    rank: Rank,
    gpu: &Gpu,
    index: usize,
    block: &ThreadBlock,
    runtime: Runtime,
) -> Result<(), String> {
    let (limits, steps) = (Dialect::of(runtime), block.steps.len());
    at_most(limits.steps_per_block, steps, || {
        format!("rank {rank} block {index} has {steps} steps")
    })?;
    let mut follows_a_wait = false;
    for (at, step) in block.steps.iter().map(|flagged| &flagged.step).enumerate() {
        let place = Place { rank, block: index, step: at };
        at_most(MOST_CHUNKS_PER_STEP, step.count, || {
            format!("{place} moves {} chunks", step.count)
        })?;
        if let Some(after) = step.after {
            at_most(LAST_AWAITED_BLOCK, after.block, || {
                format!("{place} waits for block {}", after.block)
            })?;
        }
        if step.op == Op::Wait {
            follows_a_wait |= step.after.is_some();
        } else if std::mem::take(&mut follows_a_wait) && step.after.is_none() {
            return Err(format!("{place} follows a nop, and so needs a dependency of its own"));
        }
        if step.op.reads_source() {
            check_slot(gpu, place, step.op, step.source)?;
        }
        if step.op.writes_destination() {
            check_slot(gpu, place, step.op, step.destination)?;
        }
    }
    Ok(())
}

fn check_slot(gpu: &Gpu, place: Place, op: Op, slot: Slot) -> Result<(), String> {
    at_most(LARGEST_OFFSET, slot.index, || format!("{place} has an offset of {}", slot.index))?;
    let (name, length) = match slot.buffer {
        Buffer::Input => ("i_chunks", gpu.input_chunks),
        Buffer::Output => ("o_chunks", gpu.output_chunks),
        Buffer::Scratch => ("s_chunks", gpu.scratch_chunks),
    };
    // The loaders skip this test for rrc.
    if slot.index >= length && op != Op::ReceiveReduceCopy {
        return Err(format!(r#"{place} uses {slot}, but its <gpu> has {name}="{length}""#));
    }
    Ok(())
}
