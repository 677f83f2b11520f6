//! An MSCCL XML file as plain data, and the spellings that reading and writing share.

use collsynth_model::{Buffer, Op, Protocol, Rank, Step};

pub const BUFFERS: [Buffer; 3] = [Buffer::Input, Buffer::Output, Buffer::Scratch];
pub const OPS: [Op; 9] = [
    Op::Send,
    Op::Receive,
    Op::ReceiveCopySend,
    Op::ReceiveReduceSend,
    Op::ReceiveReduceCopy,
    Op::ReceiveReduceCopySend,
    Op::Copy,
    Op::Reduce,
    Op::Wait,
];

/// The most sources that the kernels have room for in one merged reduction.
pub const MOST_MERGED_SOURCES: usize = 16;

pub fn op_name(op: Op) -> &'static str {
    match op {
        Op::Send => "s",
        Op::Receive => "r",
        Op::ReceiveCopySend => "rcs",
        Op::ReceiveReduceSend => "rrs",
        Op::ReceiveReduceCopy => "rrc",
        Op::ReceiveReduceCopySend => "rrcs",
        Op::Copy => "cpy",
        Op::Reduce => "re",
        Op::Wait => "nop",
    }
}

pub fn buffer_name(buffer: Buffer) -> &'static str {
    match buffer {
        Buffer::Input => "i",
        Buffer::Output => "o",
        Buffer::Scratch => "s",
    }
}

/// The `algo` element. An attribute that only some runtimes demand is an `Option`.
pub struct Document {
    pub name: String,
    pub protocol: Protocol,
    pub channels: Option<u32>,
    pub chunks_per_loop: u32,
    pub coll: String,
    pub in_place: bool,
    pub out_of_place: Option<bool>,
    pub min_bytes: Option<u64>,
    pub max_bytes: Option<u64>,
    pub gpus: Vec<Gpu>,
}

pub struct Gpu {
    pub input_chunks: u32,
    pub output_chunks: u32,
    pub scratch_chunks: u32,
    pub blocks: Vec<ThreadBlock>,
}

pub struct ThreadBlock {
    pub send_to: Option<Rank>,
    pub receive_from: Option<Rank>,
    pub channel: u32,
    pub steps: Vec<FlaggedStep>,
}

#[derive(Clone, Copy)]
pub struct FlaggedStep {
    pub step: Step,
    /// `hasdep`: the step raises its block's flag when it is done. Others can wait for nothing else.
    pub signals: bool,
}

impl FlaggedStep {
    /// Whether the loaders merge `next` into this step, as one reduction of several sources.
    pub fn merges_with(&self, next: &Step) -> bool {
        let step = &self.step;
        (step.op, next.op) == (Op::Reduce, Op::Reduce)
            && !self.signals
            && next.after.is_none()
            && step.destination == next.destination
            && step.source.buffer == next.source.buffer
    }
}
