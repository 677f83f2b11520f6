//! A program as people read it. The program may be wrong in any way.

use std::io::{self, Write};

use collsynth_model::{Block, Legs, Op, Peers, Program, Rank, Step, format_size};
use itertools::Itertools;
use serde_json::{Value, json};

use super::range::describe_range;
use super::summary::Facts;

/// A program of more lines than this is abridged.
const MOST_LINES: usize = 400;
const ABRIDGED_BLOCKS: usize = 4;
const ABRIDGED_STEPS: usize = 12;

struct Counts {
    steps: usize,
    most_blocks: usize,
    most_steps: usize,
    most_scratch: u32,
}

impl Counts {
    fn of(program: &Program) -> Self {
        let legs = program.legs.iter().flat_map(|legs| &legs.list);
        let of_legs = legs.map(|leg| leg.steps.len());
        Self {
            steps: program.steps() + of_legs.clone().sum::<usize>(),
            most_blocks: program.most_blocks_on_a_rank(),
            most_steps: of_legs.fold(program.most_steps_in_a_block(), usize::max),
            most_scratch: program.most_scratch_chunks(),
        }
    }
}

/// Launches of our kernel, and groups of NCCL's.
fn leg_counts(program: &Program) -> Option<[usize; 2]> {
    let list = &program.legs.as_ref()?.list;
    Some([false, true].map(|kind| list.iter().filter(|leg| leg.on_network == kind).count()))
}

pub fn program_facts(program: &Program) -> Facts {
    let Counts { steps, most_blocks, most_steps, most_scratch } = Counts::of(program);
    let scratch = match most_scratch {
        0 => String::new(),
        chunks => format!(", and up to {chunks} of scratch"),
    };
    let tile = format_size(program.tile_bytes.into());
    vec![
        ("protocol", format!("{}, in tiles of {tile}", program.protocol.name())),
        ("chunks", format!("{}{scratch}", program.buffer_chunks())),
        ("blocks", format!("up to {most_blocks} on a rank")),
        match leg_counts(program) {
            Some([kernel, nccl]) => ("legs", format!("{kernel} of our kernel, and {nccl} of NCCL")),
            None => ("steps", format!("{steps}, up to {most_steps} in a block")),
        },
    ]
}

pub fn program_json(program: &Program, longest_chain: u32) -> Value {
    let Counts { steps, most_blocks, most_steps, most_scratch } = Counts::of(program);
    json!({
        "protocol": program.protocol.name(),
        "tile_bytes": program.tile_bytes,
        "buffer_chunks": program.buffer_chunks(),
        "most_scratch_chunks": most_scratch,
        "steps_in_all_blocks": steps,
        "most_blocks_on_a_rank": most_blocks,
        "most_steps_in_a_block": most_steps,
        "longest_chain": longest_chain,
        "legs": leg_counts(program).map(|[kernel, nccl]| json!({ "kernel": kernel, "nccl": nccl })),
    })
}

/// Lists `ranks` in full. With none, lists a small program in full and a large one in part.
pub fn write_listing(out: &mut impl Write, program: &Program, ranks: &[Rank]) -> io::Result<()> {
    let in_full = |&rank: &Rank| write_rank(out, program, rank, usize::MAX, usize::MAX);
    if !ranks.is_empty() {
        return ranks.iter().try_for_each(in_full);
    }
    let of_legs = |legs: &Legs| legs.list.len() * program.ranks.len() + 2 * program.pairs().count();
    let lines =
        program.steps() + program.blocks().count() + program.legs.as_ref().map_or(0, of_legs);
    if lines + program.ranks.len() <= MOST_LINES {
        return Vec::from_iter(0..program.ranks.len()).iter().try_for_each(in_full);
    }
    write_rank(out, program, 0, ABRIDGED_BLOCKS, ABRIDGED_STEPS)?;
    writeln!(out, "\nThis is abridged: --rank R lists one rank in full, and --full all of them.")
}

fn write_rank(
    out: &mut impl Write,
    program: &Program,
    rank: Rank,
    most_blocks: usize,
    most_steps: usize,
) -> io::Result<()> {
    writeln!(out, "\nrank {rank}")?;
    if let Some(legs) = &program.legs {
        return super::legs::write_rank(out, legs, rank, most_blocks, most_steps);
    }
    let blocks = &program.ranks[rank].blocks;
    for (index, block) in blocks.iter().enumerate().take(most_blocks) {
        writeln!(out, "  block {index}: {}", describe_peers(block))?;
        let width = block.steps.len().to_string().len();
        for (at, step) in block.steps.iter().enumerate().take(most_steps) {
            let joins = if step.joins { '&' } else { ' ' };
            writeln!(out, "    {at:width$}{joins} {}", describe_step(block, step))?;
        }
        if block.steps.len() > most_steps {
            writeln!(out, "    ... of {} steps", block.steps.len())?;
        }
    }
    if blocks.len() > most_blocks {
        writeln!(out, "  ... of {} blocks", blocks.len())?;
    }
    Ok(())
}

fn describe_peers(block: &Block) -> String {
    let end = |way: &str, peers: &[Rank]| match peers {
        [] => String::new(),
        [rank] => format!("{way} rank {rank}, "),
        _ => format!("{way} ranks {}, ", peers.iter().join(" ")),
    };
    match end("from", &block.receive_from) + &end("to", &block.send_to) {
        ends if ends.is_empty() => "local".into(),
        ends => format!("{ends}channel {}", block.channel),
    }
}

fn describe_step(block: &Block, step: &Step) -> String {
    let ranks = |peers: Peers, listed: &[Rank]| -> Vec<Rank> {
        peers.places().filter_map(|place| listed.get(place).copied()).collect()
    };
    let range = |first| describe_range(first, step.count);
    let (source, destination) = (range(step.source), range(step.destination));
    // A block with one peer names it in its heading.
    let to = match block.send_to.len() {
        0 | 1 => String::new(),
        _ => format!(" to {}", ranks(step.to, &block.send_to).iter().join(" ")),
    };
    let sum = match block.receive_from.len() {
        0 | 1 if step.op.reads_source() => format!("receive + {source}"),
        0 | 1 => "receive".into(),
        _ => {
            let senders = ranks(step.from, &block.receive_from);
            let mut terms = senders.iter().map(|rank| format!("from {rank}")).collect_vec();
            if step.op.reads_source() {
                terms.insert(terms.len().min(step.source_place.into()), source.clone());
            }
            terms.join(" + ")
        }
    };
    let action = match step.op {
        Op::Send => format!("send {source}{to}"),
        Op::Receive | Op::ReceiveReduceCopy => format!("{destination} = {sum}"),
        Op::ReceiveCopySend | Op::ReceiveReduceCopySend => {
            format!("{destination} = {sum}, send it{to}")
        }
        Op::ReceiveReduceSend => format!("send {sum}{to}"),
        Op::Copy => format!("{destination} = {source}"),
        Op::Reduce => format!("{destination} += {source}"),
        Op::Wait => "wait".into(),
    };
    match step.after {
        Some(after) => format!("{action:32}  after block {} step {}", after.block, after.step),
        None => action,
    }
}
