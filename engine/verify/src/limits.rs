//! Limits that keep the verifier's time and memory bounded, whatever a program claims.

use collsynth_model::Peers;

use crate::Fault;

pub struct Limit {
    what: &'static str,
    most: u64,
}

pub const BLOCKS_ON_A_RANK: Limit = Limit { what: "thread blocks on one rank", most: 1 << 13 };
pub const PEERS: Limit =
    Limit { what: "peers of one block in one direction", most: Peers::MOST as u64 };
pub const STEPS: Limit = Limit { what: "steps", most: 1 << 25 };
pub const LEG_STEPS: Limit = Limit { what: "steps in its legs", most: u16::MAX as u64 };
pub const CHUNKS: Limit = Limit { what: "chunks in the buffers of all ranks", most: 1 << 26 };
pub const MOVES: Limit = Limit { what: "chunks moved by all steps", most: 1 << 27 };
pub const SUMS: Limit = Limit { what: "different partial sums", most: 1 << 24 };
pub const TERMS: Limit = Limit { what: "terms in its different results", most: 1 << 29 };
pub const CLOCK_ENTRIES: Limit =
    Limit { what: "dependencies times thread blocks on one rank", most: 1 << 27 };
pub const SEARCHED_STEPS: Limit =
    Limit { what: "steps to search for orderings that pass through other ranks", most: 1 << 29 };

impl Limit {
    pub fn check(&self, amount: u64) -> Result<(), Fault> {
        if amount > self.most {
            return Err(Fault::TooLarge { what: self.what, limit: self.most });
        }
        Ok(())
    }
}
