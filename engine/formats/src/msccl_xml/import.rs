//! Turns a file into the programs that the runtimes would really run.

use collsynth_model::{
    Block, Collective, CollectiveError, Custom, Kind, Op, Program, Rank, RankProgram, Runtime,
};
use collsynth_verify::Place;

use super::dialect::{Obstacle, obstacles};
use super::document::{Document, FlaggedStep, Gpu, MOST_MERGED_SOURCES, ThreadBlock};
use super::read::{MAX_BYTES, read};

/// What the format cannot say, or the file says wrongly.
#[derive(Clone, Copy, Debug, Default)]
pub struct ImportOptions {
    pub collective: Option<Kind>,
    pub root: Option<Rank>,
}

#[derive(Clone, Debug)]
pub struct Imported {
    pub name: String,
    /// Not yet verified. A file that serves both placements gives two, out of place first.
    pub programs: Vec<Program>,
    /// False for a custom collective of unknown meaning. Its programs then demand no output, so
    /// verifying them proves them safe, but not right.
    pub has_definition: bool,
    /// `minBytes` and `maxBytes`, as written.
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    pub assumptions: Vec<String>,
    pub obstacles: Vec<Obstacle>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ImportError {
    #[error("the file is larger than {} GiB", MAX_BYTES >> 30)]
    TooLarge,
    #[error("line {line}: {message}")]
    Malformed { line: usize, message: String },
    #[error(transparent)]
    Collective(#[from] CollectiveError),
    /// The file is well formed, but the runtimes would hang or compute something else.
    #[error("{0}")]
    Wrong(String),
}

pub fn is_msccl_xml(text: &str) -> bool {
    let mut names = text.split('<').skip(1).filter_map(|tag| tag.get(..4));
    names.any(|name| name.eq_ignore_ascii_case("algo"))
}

pub fn import(text: &str, options: &ImportOptions) -> Result<Imported, ImportError> {
    let (document, remarks) = read(text)?;
    let mut assumptions = Vec::from_iter(remarks.misnumbered);
    let collective = identify(&document, options, &mut assumptions)?;
    let (whole, parts) = (document.chunks_per_loop, collective.parts() as u32);
    if !whole.is_multiple_of(parts) {
        let message = format!(r#"nchunksperloop="{whole}" does not divide among {parts} ranks"#);
        return Err(ImportError::Wrong(message));
    }
    let ranks = document.gpus.iter().enumerate().map(|(rank, gpu)| rank_program(rank, gpu));
    let has_definition = collective.kind() != Kind::Custom;
    let program = Program {
        collective,
        chunks: whole / parts,
        in_place: document.in_place,
        protocol: document.protocol,
        tile_bytes: document.protocol.nccl_message_bytes(),
        legs: None,
        ranks: ranks.collect::<Result<_, _>>().map_err(ImportError::Wrong)?,
    };
    let programs = match document.in_place && document.out_of_place == Some(true) {
        true => vec![Program { in_place: false, ..program.clone() }, program],
        false => vec![program],
    };
    let mut obstacles = obstacles(&document, &Runtime::XML);
    obstacles
        .extend(remarks.oddity.map(|reason| Obstacle { runtimes: Runtime::XML.to_vec(), reason }));
    let Document { name, min_bytes, max_bytes, .. } = document;
    Ok(Imported { name, programs, has_definition, min_bytes, max_bytes, assumptions, obstacles })
}

/// msccl-tools labels every rooted collective `custom`, but names it `Broadcast(n=8,root=0)-...`.
fn identify(
    document: &Document,
    options: &ImportOptions,
    assumptions: &mut Vec<String>,
) -> Result<Collective, CollectiveError> {
    let ranks = document.gpus.len();
    let (named_kind, arguments) = document.name.split_once('(').unwrap_or_default();
    let kind = match (options.collective, named_kind.parse()) {
        (Some(kind), _) => kind,
        (None, _) if !document.coll.eq_ignore_ascii_case("custom") => document.coll.parse()?,
        (None, Ok(kind)) => {
            assumptions.push(format!(r#"coll="custom" is taken for {kind}, from the name"#));
            kind
        }
        (None, Err(_)) => {
            let (inputs, outputs) = (vec![vec![Some(0)]; ranks], vec![vec![None]; ranks]);
            return Collective::custom(Custom { name: "custom".into(), inputs, outputs });
        }
    };
    let mut roots = arguments.split([',', ')']).filter_map(|given| given.strip_prefix("root="));
    let named_root = roots.find_map(|root| root.parse().ok());
    let root = match options.root.or(named_root.filter(|_| kind.has_root())) {
        Some(root) => root,
        None if kind.has_root() => {
            let root = likely_root(document, kind);
            assumptions.push(format!("the file names no root, so it is taken to be rank {root}"));
            root
        }
        None => 0,
    };
    Collective::new(kind, ranks, root)
}

/// The root of a broadcast or scatter need not receive, and that of a reduce or gather need not
/// send. Every other rank must.
fn likely_root(document: &Document, kind: Kind) -> Rank {
    let peer = |block: &ThreadBlock| match kind {
        Kind::Broadcast | Kind::Scatter => block.receive_from,
        _ => block.send_to,
    };
    document.gpus.iter().position(|gpu| gpu.blocks.iter().all(|b| peer(b).is_none())).unwrap_or(0)
}

fn rank_program(rank: Rank, gpu: &Gpu) -> Result<RankProgram, String> {
    let signals: Vec<_> = gpu.blocks.iter().map(|block| signals(&block.steps)).collect();
    let mut blocks = Vec::with_capacity(gpu.blocks.len());
    for (index, block) in gpu.blocks.iter().enumerate() {
        check_merges(rank, index, &block.steps)?;
        let mut steps: Vec<_> = block.steps.iter().map(|flagged| flagged.step).collect();
        for (at, step) in steps.iter_mut().enumerate() {
            let Some(after) = &mut step.after else { continue };
            let (awaited, goal) = (after.block as usize, after.step);
            if gpu.blocks.get(awaited).is_none_or(|block| goal as usize >= block.steps.len()) {
                continue; // The verifier names this fault.
            }
            // A waiter goes on once the flag has reached its goal, whichever step raises it.
            let signals = &signals[awaited];
            let first = signals.get(signals.partition_point(|signal| signal.flag < goal));
            after.step = first.map(|signal| signal.step).ok_or_else(|| {
                let place = Place { rank, block: index, step: at };
                let cause = why_silent(&gpu.blocks[awaited].steps[goal as usize]);
                format!("deadlock: {place} waits for block {awaited} step {goal}, {cause}")
            })?;
        }
        let ThreadBlock { send_to, receive_from, channel, .. } = *block;
        let [send_to, receive_from] = [send_to, receive_from].map(Vec::from_iter);
        blocks.push(Block { send_to, receive_from, channel, steps });
    }
    Ok(RankProgram { scratch_chunks: gpu.scratch_chunks, blocks })
}

fn why_silent(awaited: &FlaggedStep) -> &'static str {
    match awaited {
        _ if awaited.step.op == Op::Wait => "but a nop never signals that it is done",
        FlaggedStep { signals: false, .. } => {
            r#"which has hasdep="0" and so never signals that it is done"#
        }
        _ => "but a nop with no dependency before it makes it signal a lower number",
    }
}

struct Signal {
    step: u32,
    flag: u32,
}

/// The steps that raise a block's flag. The kernels count a `nop` only if it has a dependency.
fn signals(steps: &[FlaggedStep]) -> Vec<Signal> {
    let counted = (0..).zip(steps).filter(|(_, s)| s.step.op != Op::Wait || s.step.after.is_some());
    let raising = counted.zip(0..).filter(|((_, s), _)| s.signals && s.step.op != Op::Wait);
    raising.map(|((step, _), flag)| Signal { step, flag }).collect()
}

/// Fails where the loaders merge `re` steps into something that the steps do not say.
fn check_merges(rank: Rank, block: usize, steps: &[FlaggedStep]) -> Result<(), String> {
    let mut last: Option<&FlaggedStep> = None;
    let (mut sources, mut in_block, mut waited) = (0, 0, false);
    for (at, flagged) in steps.iter().enumerate() {
        let step = &flagged.step;
        if step.op == Op::Wait {
            waited |= step.after.is_some();
            continue;
        }
        // The loaders cut a run at the block's 16th reduction, and never again.
        let run = last.filter(|last| last.merges_with(step) && in_block != MOST_MERGED_SOURCES);
        sources = if run.is_some() { sources + 1 } else { 1 };
        let harm = match run {
            Some(_) if waited => Some("and so skip the nop between them"),
            Some(last) if last.step.count != step.count => Some("although their counts differ"),
            Some(_) if sources > MOST_MERGED_SOURCES => Some("beyond their room for 16 sources"),
            _ => None,
        };
        if let Some(harm) = harm {
            let place = Place { rank, block, step: at };
            return Err(format!(
                r#"the runtimes merge {place} with the `re` before it, {harm}: set hasdep="1" on that one"#
            ));
        }
        in_block += usize::from(step.op == Op::Reduce);
        (last, waited) = (Some(flagged), false);
    }
    Ok(())
}
