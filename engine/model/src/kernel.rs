//! The figures of our kernel on which the engine and the runtime must agree.

/// What a thread moves at once.
pub const PACK_BYTES: u64 = 16;
/// A cache line.
pub const LINE_BYTES: u64 = 128;

/// Blocks spin on each other, so all must be resident at once. Every GPU has room for this many.
pub const MOST_BLOCKS: usize = 64;
/// As many as NCCL takes at most. A job may allow more or fewer.
pub const JOB_BLOCKS: usize = 32;
