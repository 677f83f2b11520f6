//! Programs as text, one block to a line:
//!
//!     0 from 2 to 1: s i0*2; rrc i1 o1 after 1.0
//!
//! That is a block of rank 0. Steps have MSCCL's names, and give the slots that they use, source
//! first. `*2` is the count, and `on 1` in the heading a channel.
//!
//!     0 from 1,2 to 1,2: s i1 >0 & s i2 >1; rrcs i0 o0 <0,1 >0,1 @2
//!
//! `&` joins steps into a burst. `<` and `>` name senders and receivers by their places in the heading,
//! and `@` the messages that are added before the source.

use collsynth_model::{
    Block, Buffer, Collective, Kind, Op, Peers, Program, Protocol, RankProgram, Slot, Step, StepRef,
};

pub const SCRATCH_CHUNKS: u32 = 4;

/// Out of place, with root 0.
pub fn program(kind: Kind, ranks: usize, chunks: u32, text: &str) -> Program {
    let mut programs = vec![RankProgram { scratch_chunks: SCRATCH_CHUNKS, blocks: vec![] }; ranks];
    for line in text.lines().filter(|line| !line.trim().is_empty()) {
        let (heading, steps) = line.split_once(':').unwrap();
        let words: Vec<_> = heading.split_whitespace().collect();
        let list =
            |key| words.iter().position(|&w| w == key).map_or(vec![], |at| numbers(words[at + 1]));
        let bursts = steps.split(';').filter(|text| !text.trim().is_empty());
        let members = bursts.flat_map(|burst| burst.split('&').enumerate());
        programs[words[0].parse::<usize>().unwrap()].blocks.push(Block {
            send_to: list("to"),
            receive_from: list("from"),
            channel: list("on").pop().unwrap_or(0) as u32,
            steps: members.map(|(at, text)| Step { joins: at > 0, ..step(text) }).collect(),
        });
    }
    let (collective, protocol) = (Collective::new(kind, ranks, 0).unwrap(), Protocol::Simple);
    Program {
        collective,
        chunks,
        in_place: false,
        protocol,
        tile_bytes: 1024,
        legs: None,
        ranks: programs,
    }
}

fn numbers(text: &str) -> Vec<usize> {
    text.split(',').map(|number| number.parse().unwrap()).collect()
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
    let marked =
        |mark: char| text.split_whitespace().find_map(|it| it.strip_prefix(mark)).map(numbers);
    let peers = |mark| {
        marked(mark).map_or(Peers::FIRST, |it| it.into_iter().fold(Peers::NONE, Peers::with))
    };
    let (from, to, source_place) =
        (peers('<'), peers('>'), marked('@').map_or(0, |it| it[0] as u8));
    let text = text.split(['<', '>', '@']).next().unwrap();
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
    Step { op, source, destination, count, after, from, to, source_place, joins: false }
}

fn slot(text: &str) -> Slot {
    let buffer = match &text[..1] {
        "i" => Buffer::Input,
        "o" => Buffer::Output,
        _ => Buffer::Scratch,
    };
    Slot { buffer, index: text[1..].parse().unwrap() }
}
