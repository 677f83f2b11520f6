//! Finds the cause of a stuck run in what its blocks recorded.

use std::collections::HashSet;
use std::fmt;

use collsynth_model::Rank;

use crate::lower::{BlockId, Lowered};
use crate::tables::{State, awaited};

/// The wait that a stuck run is blamed on: one for a block that was not itself waiting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stall {
    pub rank: Rank,
    pub block: usize,
    pub step: usize,
    pub tile: u64,
    pub awaited_rank: Rank,
    awaited_block: usize,
    awaited: &'static str,
}

impl Stall {
    /// `states` is by rank and block. `None` if no block gave up.
    pub fn find(lowered: &Lowered, states: &[Vec<State>]) -> Option<Self> {
        let stall_of = |id: BlockId| Self::of(lowered, id, &states[id.0]);
        let mut blocks = (0..states.len())
            .flat_map(|rank| (0..states[rank].len()).map(move |block| (rank, block)));
        let mut stall = blocks.find_map(stall_of)?;
        let mut visited = HashSet::new();
        while visited.insert((stall.rank, stall.block))
            && let Some(cause) = stall_of((stall.awaited_rank, stall.awaited_block))
        {
            stall = cause;
        }
        Some(stall)
    }

    fn of(lowered: &Lowered, id: BlockId, states: &[State]) -> Option<Self> {
        let state = &states[id.1];
        let (rank, block, step) = (id.0, id.1, state.stuck_step as usize);
        let mut connections = lowered.connections.iter();
        let (awaited, (awaited_rank, awaited_block)) = match state.stuck_on {
            awaited::NOTHING => return None,
            awaited::STEP => {
                ("a step of", (rank, lowered.steps[rank][block][step].after_block as usize))
            }
            awaited::MESSAGE => ("a message from", connections.find(|c| c.receiver == id)?.sender),
            awaited::ROOM => ("room to send to", connections.find(|c| c.sender == id)?.receiver),
            awaited::ENTRY => ("the start of", connections.find(|c| c.sender == id)?.receiver),
            _ => {
                let blocks = 0..lowered.steps[rank].len();
                ("the scratch of", (rank, blocks.min_by_key(|&block| states[block].scratch_done)?))
            }
        };
        Some(Self {
            rank,
            block,
            step,
            tile: state.stuck_tile,
            awaited_rank,
            awaited_block,
            awaited,
        })
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rank, block, step, tile, awaited_rank, awaited_block, awaited } = self;
        write!(
            f,
            "the run is stuck: rank {rank}, block {block}, step {step} (tile {tile}) waited past \
             the timeout for {awaited} rank {awaited_rank}, block {awaited_block}"
        )
    }
}

impl std::error::Error for Stall {}
