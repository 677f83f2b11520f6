//! Programs as text, one block to a line:
//!
//!     0 from 2 to 1: s i0*2; rrc i1 o1 after 1.0
//!
//! That is a block of rank 0. Steps have MSCCL's names, and give the slots that they use, source
//! first. `*2` is the count, and `on 1` in the heading a channel.

use collsynth_model::{
    Block, Buffer, Collective, Kind, Op, Program, Protocol, RankProgram, Slot, Step, StepRef,
};

pub const SCRATCH_CHUNKS: u32 = 4;

/// Out of place, with root 0.
pub fn program(kind: Kind, ranks: usize, chunks: u32, text: &str) -> Program {
    let mut programs = vec![RankProgram { scratch_chunks: SCRATCH_CHUNKS, blocks: vec![] }; ranks];
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let (heading, steps) = line.split_once(':').unwrap();
        let words: Vec<_> = heading.split_whitespace().collect();
        let number = |key| Some(words[words.iter().position(|&w| w == key)? + 1].parse().unwrap());
        programs[words[0].parse::<usize>().unwrap()].blocks.push(Block {
            send_to: number("to"),
            receive_from: number("from"),
            channel: number("on").unwrap_or(0) as u32,
            steps: steps.split(';').filter(|text| !text.trim().is_empty()).map(step).collect(),
        });
    }
    let (collective, protocol) = (Collective::new(kind, ranks, 0).unwrap(), Protocol::Simple);
    Program { collective, chunks, in_place: false, protocol, tile_bytes: 1024, ranks: programs }
}

pub fn in_place(program: Program) -> Program {
    Program { in_place: true, ..program }
}

pub fn step(text: &str) -> Step {
    let (text, after) = text.split_once("after").map_or((text, None), |(a, b)| (a, Some(b)));
    let after = after.map(|after| {
        let (block, step) = after.trim().split_once('.').unwrap();
        StepRef { block: block.parse().unwrap(), step: step.parse().unwrap() }
    });
    let (text, count) = text.split_once('*').unwrap_or((text, "1"));
    let mut words = text.split_whitespace();
    let op = match words.next().unwrap() {
        "s" => Op::Send,
        "r" => Op::Receive,
        "rcs" => Op::ReceiveCopySend,
        "rrs" => Op::ReceiveReduceSend,
        "rrc" => Op::ReceiveReduceCopy,
        "rrcs" => Op::ReceiveReduceCopySend,
        "cpy" => Op::Copy,
        "re" => Op::Reduce,
        "nop" => Op::Wait,
        other => panic!("no step is called {other}"),
    };
    let mut next = |used| if used { slot(words.next().unwrap()) } else { Slot::UNUSED };
    let (source, destination) = (next(op.reads_source()), next(op.writes_destination()));
    let count = if op == Op::Wait { 0 } else { count.trim().parse().unwrap() };
    Step { op, source, destination, count, after }
}

fn slot(text: &str) -> Slot {
    let buffer = match &text[..1] {
        "i" => Buffer::Input,
        "o" => Buffer::Output,
        _ => Buffer::Scratch,
    };
    Slot { buffer, index: text[1..].parse().unwrap() }
}
