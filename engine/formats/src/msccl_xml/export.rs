//! Turns a verified program into a file, with the sizes at which it is safe to run.

use std::ops::RangeInclusive;

use collsynth_model::{Buffer, Kind, Op, Program, Protocol, Runtime, format_size};
use collsynth_verify::{Properties, Verified};

use super::dialect::{Obstacle, coll_name, obstacles};
use super::document::{Document, Gpu};
use super::lower::{Rules, lower};

/// msccl keeps no more of a name.
const LONGEST_NAME: usize = 63;

#[derive(Clone, Debug)]
pub struct ExportOptions {
    /// The runtime that must load the file. With none, the file is written whatever they can load.
    pub runtime: Option<Runtime>,
    /// The sizes, in bytes, at which the runtime should choose this program.
    pub sizes: RangeInclusive<u64>,
    /// Goes into the name, after the collective.
    pub label: String,
}

impl Default for ExportOptions {
    fn default() -> Self {
        Self { runtime: None, sizes: 0..=1 << 40, label: "collsynth".into() }
    }
}

#[derive(Clone, Debug)]
pub struct Exported {
    pub xml: String,
    /// The range written: the one asked for, less any sizes at which the program could deadlock.
    pub sizes: RangeInclusive<u64>,
    /// Empty if a runtime was named.
    pub obstacles: Vec<Obstacle>,
    pub warnings: Vec<String>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExportError {
    #[error("{0} has no dialect of MSCCL XML: choose msccl, azure or rccl")]
    NoDialect(Runtime),
    #[error("MSCCL XML has no steps with many peers, and none that run at once")]
    NotPlain,
    #[error("MSCCL XML has no collective of groups in lockstep")]
    InLockstep,
    #[error("the range of sizes is empty")]
    NoSizes,
    #[error("{0}")]
    Unloadable(Obstacle),
    #[error(
        "above {} the runtimes split its steps and it can deadlock, so no size asked for is safe",
        format_size(*.0)
    )]
    NoSafeSize(u64),
}

pub fn export<T: AsRef<Program>>(
    verified: &Verified<T>,
    options: &ExportOptions,
) -> Result<Exported, ExportError> {
    if (**verified).as_ref().collective.is_in_lockstep() {
        return Err(ExportError::InLockstep);
    }
    let (document, sizes) = build(verified, options)?;
    let mut obstacles =
        obstacles(&document, options.runtime.as_ref().map_or(&Runtime::XML, std::slice::from_ref));
    if options.runtime.is_some()
        && let Some(obstacle) = obstacles.pop()
    {
        return Err(ExportError::Unloadable(obstacle));
    }
    let mut warnings = Vec::new();
    if sizes != options.sizes {
        warnings.push(format!(
            "the range ends at {}: above that the runtimes split steps, and this program can then \
             deadlock",
            format_size(*sizes.end())
        ));
    }
    let collective = &(**verified).as_ref().collective;
    if collective.kind().has_root() {
        let (kind, root) = (collective.kind(), collective.root());
        warnings.push(format!(
            "the runtimes do not compare roots: load this file only where every {kind} has root \
             {root}"
        ));
    }
    Ok(Exported { xml: document.to_string(), sizes, obstacles, warnings })
}

/// The calls within a file's range that all three runtimes silently leave to NCCL, as sentences.
pub fn left_to_nccl(program: &Program) -> Vec<String> {
    let (collective, chunks) = (&program.collective, program.chunks);
    let count = if collective.parts() > 1 { "count for each rank" } else { "count" };
    let by_count = (chunks > 1).then(|| {
        format!("the runtimes leave a call to NCCL unless its {count} is a multiple of {chunks} elements")
    });
    let reduces = matches!(collective.kind(), Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce);
    let by_operator = reduces.then(|| {
        "the runtimes leave the operators avg and PreMulSum to NCCL, and run sum, prod, min and max".into()
    });
    by_count.into_iter().chain(by_operator).collect()
}

/// Whether `runtime` could load the program and safely run it at `size`, without writing it.
pub fn check_loads<T: AsRef<Program>>(
    verified: &Verified<T>,
    runtime: Runtime,
    size: u64,
) -> Result<(), ExportError> {
    let options =
        ExportOptions { runtime: Some(runtime), sizes: size..=size, label: String::new() };
    let (document, _) = build(verified, &options)?;
    obstacles(&document, &[runtime]).pop().map(ExportError::Unloadable).map_or(Ok(()), Err)
}

/// The largest size at which no runtime splits a step of this program into several messages.
pub fn largest_unsplit_size(program: &Program) -> u64 {
    // The smallest message of any of the three with default buffers, ARM hosts included.
    let message_bytes = match (program.protocol, program.collective.kind()) {
        (Protocol::Simple, Kind::Broadcast | Kind::Reduce) => 128 << 10,
        (Protocol::Simple, _) => 512 << 10,
        (Protocol::Ll, _) => 16 << 10,
        (Protocol::Ll128, _) => 49 << 10,
    };
    let steps = program.blocks().flat_map(|(_, block)| &block.steps);
    let most_chunks = steps.filter(|step| step.op.sends()).map(|step| step.count).max();
    message_bytes / u64::from(most_chunks.unwrap_or(1).max(1)) * program.buffer_chunks()
}

fn build<T: AsRef<Program>>(
    verified: &Verified<T>,
    options: &ExportOptions,
) -> Result<(Document, RangeInclusive<u64>), ExportError> {
    let (program, properties) = ((**verified).as_ref(), verified.properties());
    if let Some(runtime) = options.runtime.filter(|runtime| !runtime.reads_xml()) {
        return Err(ExportError::NoDialect(runtime));
    }
    if !program.is_plain() {
        return Err(ExportError::NotPlain);
    }
    let sizes = safe_sizes(program, properties, &options.sizes)?;
    let merges_reductions = adds_each_sum_once(program);
    let rules = Rules { cuts_messages: properties.survives_splitting, merges_reductions };
    let coll = coll_name(program.collective.kind(), options.runtime);
    let chunks_per_loop = program.buffer_chunks() as u32;
    // msccl wants both buffers of a custom collective at full length.
    let length =
        |buffer| if coll == "custom" { chunks_per_loop } else { program.length(0, buffer) as u32 };
    let gpus = program.ranks.iter().map(|rank| Gpu {
        input_chunks: length(Buffer::Input),
        output_chunks: length(Buffer::Output),
        scratch_chunks: rank.scratch_chunks,
        blocks: lower(&rank.blocks, rules),
    });
    let last_channel = program.blocks().map(|(_, block)| block.channel).max().unwrap_or(0);
    // msccl alone leaves maxBytes itself out of the range.
    let past_the_end = u64::from(options.runtime == Some(Runtime::Msccl));
    let document = Document {
        name: name(program, &options.label),
        protocol: program.protocol,
        channels: Some(last_channel.saturating_add(1)),
        chunks_per_loop,
        coll: coll.into(),
        in_place: program.in_place,
        out_of_place: Some(!program.in_place),
        min_bytes: Some(*sizes.start()),
        max_bytes: Some(sizes.end().saturating_add(past_the_end)),
        gpus: gpus.collect(),
    };
    Ok((document, sizes))
}

fn safe_sizes(
    program: &Program,
    properties: Properties,
    wanted: &RangeInclusive<u64>,
) -> Result<RangeInclusive<u64>, ExportError> {
    // To azure and rccl, a maxBytes of 0 means no limit.
    let least = 1.max(*wanted.start());
    if *wanted.end() < least {
        return Err(ExportError::NoSizes);
    }
    let largest =
        if properties.survives_splitting { u64::MAX } else { largest_unsplit_size(program) };
    if largest < least {
        return Err(ExportError::NoSafeSize(largest));
    }
    Ok(*wanted.start()..=largest.min(*wanted.end()))
}

/// If no two ranks compute the same sum, the order of additions cannot make them disagree.
fn adds_each_sum_once(program: &Program) -> bool {
    let steps = program.blocks().flat_map(|(_, block)| &block.steps);
    let adding =
        steps.filter(|step| step.op == Op::Reduce || step.op.receives() && step.op.reads_source());
    let additions: u64 = adding.map(|step| u64::from(step.count)).sum();
    additions <= (program.ranks.len() as u64 - 1) * program.buffer_chunks()
}

/// The format has no root attribute, so the name holds it, the way msccl-tools writes it.
fn name(program: &Program, label: &str) -> String {
    let collective = &program.collective;
    let (kind, ranks) = (collective.kind(), collective.ranks());
    let root = if kind.has_root() { format!(",root={}", collective.root()) } else { String::new() };
    // The tokenizers decode no entities.
    let plain = |c: char| if c.is_ascii_alphanumeric() { c } else { '-' };
    let mut name = format!("{kind}(n={ranks}{root})-");
    name.extend(label.chars().map(plain).take(LONGEST_NAME - name.len()));
    name
}
