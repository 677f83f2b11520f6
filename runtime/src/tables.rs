//! What the host hands to the kernel. `kernel/tables.h` declares the same layouts, and says what
//! each field means. A pointer is a `u64` here, because it may point into a GPU.

use bytemuck::{Pod, Zeroable};

use crate::{DataType, Operator};

/// No rank.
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

pub const PAGE_ROWS: usize = 128;
pub const PAGE_BURSTS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counters {
    pub first: u8,
    pub count: u8,
    pub idle_tiles: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Burst {
    pub waits: [Counters; 2],
    pub signals: [Counters; 2],
    pub first_move: u8,
    pub moves: u8,
    pub flags: u8,
    pub unused: u8,
}

pub const SENDS: u8 = 1;
pub const ANNOUNCES: u8 = 2;
pub const ENDS_PAGE: u8 = 4;
pub const ENDS_TILE: u8 = 8;

/// The values of [`Side::area`].
pub mod area {
    pub const NONE: u8 = 0;
    pub const INPUT: u8 = 1;
    pub const OUTPUT: u8 = 2;
    pub const SCRATCH: u8 = 3;
}

/// As [`Side::own_place`]: the sum has only messages.
pub const NO_PLACE: u8 = u8::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Side {
    pub part: u32,
    pub chunk: u32,
    pub area: u8,
    pub first_port: u8,
    pub ports: u8,
    pub own_place: u8,
    pub accumulates: u8,
    pub same_in_place: u8,
    pub unused: [u8; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Port {
    pub fifos: u64,
    pub chunk: u32,
    pub slot_chunks: u32,
    pub message: u32,
    pub messages: u32,
    pub unused: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counter {
    pub address: u64,
    pub first: i32,
    pub per_tile: u32,
}

/// The values of [`State::stuck_on`], but for the last: room in scratch.
pub mod awaited {
    pub const NOTHING: u32 = 0;
    pub const COUNTER: u32 = 1;
    pub const PORT: u32 = 2;
    pub const ENTRY: u32 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct State {
    pub progress: u64,
    pub scratch_done: u64,
    pub launches: [[u64; 2]; 2],
    pub base: u64,
    pub stopped_from: u64,
    pub stuck_tile: u64,
    pub stuck_page: u64,
    pub stuck_on: u32,
    pub stuck_row: u32,
    pub unused: [u64; 5],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Block {
    pub states: u64,
    pub fifos: u64,
    pub scratch: u64,
    pub later_pages: u64,
    pub entries: u64,
    pub greetings: u64,
    pub rank_on_gpu: u32,
    pub input_start: u32,
    pub output_start: u32,
    pub page_count: u32,
    pub entry_count: u32,
    pub greeting_count: u32,
    pub rank: u32,
    pub index: u32,
    pub blocks_of_rank: u32,
    pub uses_scratch: u32,
    pub unused: [u32; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Rows {
    pub start: u32,
    pub count: u32,
}

/// Where the rows lie in each page of a plan.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct PageLayout {
    pub sides: Rows,
    pub ports: Rows,
    pub counters: Rows,
    pub bursts: Rows,
    pub bytes: u32,
    pub unused: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
pub struct Launch {
    pub blocks: u64,
    pub pages: u64,
    pub states: u64,
    pub abort: u64,
    pub input: u64,
    pub output: u64,
    pub rank_stride: u64,
    pub part_stride: u64,
    pub scratch_stride: u64,
    pub part_bytes: u64,
    pub chunk_bytes: u64,
    pub tiles: u64,
    pub timeout_ns: u64,
    pub spill_bytes: u64,
    pub scratch_tiles: u64,
    pub halves_start: u64,
    pub half_bytes: u64,
    pub scale: f64,
    pub page: PageLayout,
    pub block_count: u32,
    pub state_count: u32,
    pub chunks: u32,
    pub input_parts: u32,
    pub in_place: u32,
    pub tile_bytes: u32,
    pub most_steps: u32,
    pub fifo_depth: u32,
    pub low_latency: u32,
    pub hears_all: u32,
    pub arithmetic: Arithmetic,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Faults {
    pub absent_rank: u32,
    pub most_delay_ns: u32,
    pub delay_seed: u32,
    pub unused: u32,
}

impl Faults {
    pub const NONE: Self = Self { absent_rank: NOBODY, most_delay_ns: 0, delay_seed: 0, unused: 0 };
}

/// It starts with the launch, so it also serves as the argument of the kernel without faults.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct FaultyLaunch {
    pub launch: Launch,
    pub faults: Faults,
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
    assert!(size_of::<Burst>() == 16 && size_of::<Side>() == 16 && size_of::<Port>() == 32);
    assert!(size_of::<Counter>() == 16 && size_of::<State>() == 128 && size_of::<Block>() == 96);
    assert!(size_of::<Launch>() == 232 && size_of::<Sweep>() == 48);
};
