//! What the host hands to the kernel. `kernel/tables.h` declares the same layouts, and says what
//! each field means. A pointer is a `u64` here, because it may point into a GPU.

use bytemuck::{Pod, Zeroable};

use crate::{DataType, Operator};

pub const PACK_BYTES: u64 = 16;
/// No block, or no rank.
pub const NOBODY: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Arithmetic {
    pub data_type: u32,
    pub operator: u32,
}

impl Arithmetic {
    pub fn new(data_type: DataType, operator: Operator) -> Self {
        Self { data_type: data_type as u32, operator: operator as u32 }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Place {
    pub area: u32,
    pub chunk: u32,
}

impl Place {
    pub const SCRATCH_AREA: u32 = 2;
    pub const FIFO: Self = Self { area: 3, chunk: 0 };
    pub const NONE: Self = Self { area: 4, chunk: 0 };
}

impl From<collsynth_model::Slot> for Place {
    fn from(slot: collsynth_model::Slot) -> Self {
        use collsynth_model::Buffer;
        let area = match slot.buffer {
            Buffer::Input => 0,
            Buffer::Output => 1,
            Buffer::Scratch => Self::SCRATCH_AREA,
        };
        Self { area, chunk: slot.index }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Step {
    pub from: Place,
    pub with: Place,
    pub to: Place,
    pub count: u32,
    pub after_block: u32,
    pub after_step: u32,
    pub receives: u8,
    pub sends: u8,
    pub announces: u8,
    pub unused: [u8; 9],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Connection {
    pub fifos: u64,
    pub sent: u64,
    pub consumed: u64,
    pub first_chunk: u32,
    pub slot_chunks: u32,
}

/// The values of [`State::stuck_on`], but for the last: room in scratch.
pub mod awaited {
    pub const NOTHING: u32 = 0;
    pub const STEP: u32 = 1;
    pub const MESSAGE: u32 = 2;
    pub const ROOM: u32 = 3;
    pub const ENTRY: u32 = 4;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct State {
    pub progress: u64,
    pub scratch_done: u64,
    pub launches: u64,
    pub base: u64,
    pub stuck_tile: u64,
    pub stuck_step: u32,
    pub stuck_on: u32,
    pub unused: [u64; 10],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Block {
    pub steps: u64,
    pub states: u64,
    pub scratch: u64,
    pub incoming: Connection,
    pub outgoing: Connection,
    pub entered: u64,
    pub greetings: u64,
    pub step_count: u32,
    pub greeting_count: u32,
    pub rank: u32,
    pub rank_on_gpu: u32,
    pub index: u32,
    pub blocks_of_rank: u32,
    pub uses_scratch: u32,
    pub input_start: u32,
    pub output_start: u32,
    pub unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Launch {
    pub blocks: u64,
    pub abort: u64,
    pub input: u64,
    pub output: u64,
    pub rank_stride: u64,
    pub part_bytes: u64,
    pub chunk_bytes: u64,
    pub tiles: u64,
    pub timeout_ns: u64,
    pub spill_bytes: u64,
    pub scratch_tiles: u64,
    pub low_latency_half: u64,
    pub simple_half: u64,
    pub scale: f64,
    pub block_count: u32,
    pub state_count: u32,
    pub chunks: u32,
    pub input_parts: u32,
    pub in_place: u32,
    pub tile_bytes: u32,
    pub most_steps: u32,
    pub fifo_depth: u32,
    pub low_latency: u32,
    pub arithmetic: Arithmetic,
    pub absent_rank: u32,
    pub most_delay_ns: u32,
    pub delay_seed: u32,
}

#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Scale,
    Divide,
    Add,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Sweep {
    pub to: u64,
    pub from: u64,
    pub bytes: u64,
    pub scale: f64,
    pub action: Action,
    pub divisor: u32,
    pub arithmetic: Arithmetic,
}

impl Sweep {
    /// Adds whole, aligned packs of floats.
    pub fn add(to: u64, from: u64, bytes: u64) -> Self {
        let arithmetic = Arithmetic::new(DataType::F32, Operator::Sum);
        Self { to, from, bytes, scale: 1.0, action: Action::Add, divisor: 1, arithmetic }
    }
}

const _: () = {
    assert!(size_of::<Step>() == 48 && size_of::<State>() == 128 && size_of::<Block>() == 144);
    assert!(size_of::<Launch>() == 168 && size_of::<Sweep>() == 48);
};
