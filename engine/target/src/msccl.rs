//! The three runtimes that read MSCCL XML. `formats` knows what their loaders take.

use collsynth_compile::Options;
use collsynth_formats::msccl_xml::{Dialect, MOST_ELEMENTS, MOST_RANKS, check_loads, has_kind};
use collsynth_model::{MOST_BLOCKS, Program, Request, Runtime, graph};
use collsynth_simulate::{CostTable, NCCL_COSTS};
use collsynth_verify::verify;

use crate::{LARGEST_MESSAGE, Limits, Target, TargetError, check_transfers};

pub struct Msccl(pub Runtime);

impl Target for Msccl {
    /// They run on NCCL's primitives, and have not been measured apart from it.
    fn costs(&self) -> &'static CostTable {
        &NCCL_COSTS
    }

    fn limits(&self) -> Limits {
        let Dialect { channels, steps_per_block, .. } = Dialect::of(self.0);
        let (blocks, steps_per_rank) = (MOST_BLOCKS, MOST_ELEMENTS);
        Limits {
            blocks,
            talking_blocks: blocks - 1,
            channels,
            steps_per_block,
            steps_per_rank,
            bursts: false,
        }
    }

    fn admit(&self, request: &Request) -> Result<(), TargetError> {
        let (runtime, kind, gpus) = (self.0, request.collective.kind(), request.topology.gpus());
        if !has_kind(kind) {
            return Err(TargetError::NotInRuntime(runtime, kind));
        }
        if gpus > MOST_RANKS {
            return Err(TargetError::TooManyRanks { runtime, gpus, limit: MOST_RANKS });
        }
        // A transfer is two steps, and relayed chunks are seldom neighbours that share them.
        let hops = || graph::all_hops(&graph::peers(&request.topology, |_| true));
        check_transfers(request, gpus * MOST_ELEMENTS / 2, hops)
    }

    /// The XML has no tile size.
    fn tiles(&self) -> &'static [u32] {
        &[1 << 20]
    }

    /// Two blocks that both send a step in pieces before they receive would deadlock.
    fn largest_message(&self, options: &Options, _: usize) -> u64 {
        if options.paired { 0 } else { LARGEST_MESSAGE }
    }

    fn accept(&self, program: &Program, request: &Request) -> Result<(), TargetError> {
        let (runtime, chunks) = (self.0, program.chunks);
        check_loads(&verify(program)?, runtime, request.size)?;
        let count = request.collective.floats_in_a_part(request.size);
        let divides = request.runs(program);
        divides.then_some(()).ok_or(TargetError::Indivisible { runtime, chunks, count })
    }
}
