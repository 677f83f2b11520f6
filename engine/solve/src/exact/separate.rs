//! Collectives whose outputs are different sums of the same inputs, such as scan.
//!
//! With one running sum per chunk, a rank cannot pass on a sum that it is not part of, and scan has
//! no algorithm at all on a star or a DGX-1. With an address for each sum, it always has one.

use collsynth_model::{Buffer, Collective, Custom, CustomOutput, Program, Rank};
use rustc_hash::FxHashMap;

/// Unused parts lie between the inputs, so that the compiler never joins two of them in one step.
const SPACING: usize = 2;

/// The same outputs, where each distinct sum has an address and copies of its inputs to itself.
pub fn sums_of(collective: &Collective) -> Collective {
    let mut sums: FxHashMap<(usize, Vec<Rank>), usize> = FxHashMap::default();
    let mut output = |rank, part| {
        let contributors: Vec<Rank> = collective.contributors(rank, part).collect();
        let sum = (collective.output_address(rank, part)?, contributors.clone());
        let next = sums.len();
        Some(CustomOutput { address: *sums.entry(sum).or_insert(next), contributors })
    };
    let outputs_of = |rank| (0..collective.output_parts()).map(|part| output(rank, part)).collect();
    let outputs = (0..collective.ranks()).map(outputs_of).collect();
    let mut inputs = vec![vec![None; sums.len() * SPACING]; collective.ranks()];
    for ((_, contributors), address) in sums {
        contributors.iter().for_each(|&rank| inputs[rank][address * SPACING] = Some(address));
    }
    let name = collective.name().to_owned();
    Collective::custom(Custom { name, inputs, outputs }).expect("each sum has its inputs")
}

/// Makes an out-of-place program for [`sums_of`] a collective read that collective's own inputs.
pub fn rejoin(mut program: Program, collective: &Collective) -> Program {
    let mut original_address = vec![0; program.collective.addresses()];
    for (rank, part) in itertools::iproduct!(0..collective.ranks(), 0..collective.output_parts()) {
        let addresses = program.collective.output_address(rank, part);
        if let Some((sum, original)) = addresses.zip(collective.output_address(rank, part)) {
            original_address[sum] = original;
        }
    }
    let chunks = program.chunks;
    for (rank, rank_program) in program.ranks.iter_mut().enumerate() {
        let steps = rank_program.blocks.iter_mut().flat_map(|block| &mut block.steps);
        for step in
            steps.filter(|step| step.op.reads_source() && step.source.buffer == Buffer::Input)
        {
            let sum = (step.source.index / chunks) as usize / SPACING;
            let part = collective.input_part(rank, original_address[sum]);
            let part = part.expect("only contributors have inputs") as u32;
            step.source.index = part * chunks + step.source.index % chunks;
        }
    }
    Program { collective: collective.clone(), ..program }
}
