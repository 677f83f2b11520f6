//! Gives each run of scratch its slots, and uses them again once the run is long dead.

use collsynth_model::{Buffer, Slot};

use super::LEG_SLACK;
use super::values::{Flow, Spot};

#[derive(Clone, Copy)]
struct Life {
    rank: u32,
    first_step: u32,
    last_step: u32,
}

/// Leaves every value with a slot. Returns the chunks of scratch that each rank needs.
pub fn assign(flow: &mut Flow) -> Vec<u32> {
    let Flow { values, runs, .. } = flow;
    for value in values.iter_mut().filter(|value| matches!(value.spot, Spot::Open(_))) {
        value.spot = Spot::Run(runs.len() as u32, 0);
        runs.push(1);
    }
    let mut lives: Vec<Option<Life>> = vec![None; runs.len()];
    for value in values.iter() {
        let Spot::Run(run, _) = value.spot else { continue };
        let own =
            Life { rank: value.rank, first_step: value.born.step, last_step: value.last_step };
        let life = lives[run as usize].get_or_insert(own);
        life.first_step = life.first_step.min(own.first_step);
        life.last_step = life.last_step.max(own.last_step);
    }
    let lives = lives.into_iter().enumerate().filter_map(|(run, life)| Some((life?, run)));
    let mut lives = Vec::from_iter(lives);
    lives.sort_unstable_by_key(|&(life, run)| (life.rank, life.first_step, run));

    let mut starts = vec![0; runs.len()];
    // For each slot of each rank, the first step that may write it.
    let mut free_from = vec![Vec::new(); flow.schedule.collective.ranks()];
    for together in
        lives.chunk_by(|(a, _), (b, _)| (a.rank, a.first_step) == (b.rank, b.first_step))
    {
        let (slots, mut start) = (&mut free_from[together[0].0.rank as usize], 0);
        for &(life, run) in together {
            let length = runs[run] as usize;
            let is_taken = |&free_from: &u32| free_from > life.first_step;
            while let Some(taken) = slots[start..].iter().take(length).rposition(is_taken) {
                start += taken + 1;
            }
            slots.resize(slots.len().max(start + length), 0);
            slots[start..start + length].fill(life.last_step + LEG_SLACK);
            starts[run] = start as u32;
        }
    }
    for value in values {
        if let Spot::Run(run, offset) = value.spot {
            let index = starts[run as usize] + offset;
            value.spot = Spot::Slot(Slot { buffer: Buffer::Scratch, index });
        }
    }
    free_from.iter().map(|slots| slots.len() as u32).collect()
}
