//! Which chunk goes from which rank to which, in which step. What every method produces.

use crate::{Collective, Rank};

/// What the receiver does with a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Arrival {
    /// Takes it in place of what it holds.
    Copy,
    /// Adds it to what it holds, if it holds anything.
    Reduce,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Transfer {
    pub step: u32,
    pub from: Rank,
    pub to: Rank,
    /// Piece `chunk % chunks` of address `chunk / chunks`.
    pub chunk: u32,
    pub arrival: Arrival,
}

/// Each rank holds at most one value of each chunk, at first its own input. A transfer sends the
/// value that the sender held before its step. After the last step, a rank's values are its outputs.
///
/// A schedule names no buffers, so it serves in place and out of place alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schedule {
    pub collective: Collective,
    /// The chunks that each part is cut into.
    pub chunks: u32,
    /// In any order.
    pub transfers: Vec<Transfer>,
}

impl Schedule {
    /// The chunks of the longer of input and output.
    pub fn buffer_chunks(&self) -> u64 {
        self.collective.parts() as u64 * u64::from(self.chunks)
    }

    pub fn steps(&self) -> u32 {
        self.transfers.iter().map(|transfer| transfer.step + 1).max().unwrap_or(0)
    }
}
