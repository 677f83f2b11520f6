//! Sums that several ranks want, in two halves: each chunk is added up on one rank, its owner,
//! and then copied to the others. For an allreduce, that is a reduce-scatter and an allgather.

use collsynth_model::{Rank, Transfer};
use itertools::Itertools;

use super::copies::{Copies, Demand, played_backwards};
use super::instance::{Instance, Verdict};
use super::portfolio::{Found, solve_copies};
use super::ranks::Ranks;
use super::search::Turn;
use super::task::{Address, Form, Task};

/// Ways to divide the steps and rounds between the halves that each level adds to the search.
const DIVISIONS_PER_LEVEL: usize = 2;

struct Halves {
    /// On the reversed network.
    summing: Copies,
    spreading: Copies,
    least_rounds: [u32; 2],
}

pub fn search(task: &Task, form: &Form, instance: &Instance, turn: Turn) -> Option<Found> {
    let &Instance { chunks, steps, rounds, .. } = instance;
    let from_the_middle = (1..steps).sorted_by_key(|first| (2 * first).abs_diff(steps));
    let divisions = from_the_middle.take_while(|_| !turn.search.is_over()).filter_map(|first| {
        let halves = divide(task, form, chunks, [first, steps - first])?;
        let least = halves.least_rounds[0].max(first);
        let spare = rounds.checked_sub(least + halves.least_rounds[1].max(steps - first))?;
        Some((halves, first, least + spare / 2))
    });
    let mut divisions = divisions.take(DIVISIONS_PER_LEVEL * (turn.level as usize + 1));
    divisions.find_map(|(halves, first_steps, first_rounds)| {
        let solve = |copies: &Copies, instance: Instance| {
            let climb = |verdict: Verdict<Found>, level| {
                let turn = Turn { level, ..turn };
                verdict.or_else(|| solve_copies(task, copies, &instance, turn, &|_| true))
            };
            (0..=turn.level).fold(Verdict::Unknown, climb).found()
        };
        let first = Instance::new(chunks, first_steps, first_rounds);
        let (sums, _) = solve(&halves.summing, first)?;
        let used: u32 = first.rounds_for(&task.reversed, &sums).iter().sum();
        let second = Instance::new(chunks, steps - first_steps, rounds - used);
        let (copies, method) = solve(&halves.spreading, second)?;
        let mut transfers = played_backwards(sums, first_steps);
        let later = |copy: Transfer| Transfer { step: copy.step + first_steps, ..copy };
        transfers.extend(copies.into_iter().map(later));
        // The halves were solved apart, but a pipeline and the scratch limit span both.
        let fits = instance.rounds_for(&task.network, &transfers).iter().sum::<u32>() <= rounds;
        (fits && form.fits_scratch(instance, &transfers)).then_some((transfers, method))
    })
}

/// Deals the chunks in turn to the ranks that are near enough for halves of these steps.
fn divide(task: &Task, form: &Form, chunks: u32, steps: [u32; 2]) -> Option<Halves> {
    let (mut summing, mut spreading) = (Vec::new(), Vec::new());
    let used = form.addresses.iter().zip(0..).filter(|(address, _)| !address.outputs.is_empty());
    for (address, number) in used {
        let is_near = |&rank: &Rank| {
            task.reversed.farthest(rank, address.inputs) <= steps[0]
                && task.network.farthest(rank, address.receivers()) <= steps[1]
        };
        let owners = address.receivers().iter().filter(is_near).collect_vec();
        if owners.is_empty() {
            return None;
        }
        for (turn, &source) in owners.iter().enumerate() {
            let dealt = |chunk: &u32| *chunk as usize % owners.len() == turn;
            let owned = (number * chunks..(number + 1) * chunks).filter(dealt).collect_vec();
            if !owned.is_empty() {
                summing.push(Demand { source, targets: address.inputs, chunks: owned.clone() });
                spreading.push(Demand { source, targets: address.receivers(), chunks: owned });
            }
        }
    }
    let least_rounds = [
        least_rounds(task, &summing, |d| (d.targets, Ranks::only(d.source))),
        least_rounds(task, &spreading, |d| (Ranks::only(d.source), d.targets)),
    ];
    let summing = Copies { network: task.reversed.clone(), demands: summing };
    let spreading = Copies { network: task.network.clone(), demands: spreading };
    Some(Halves { summing, spreading, least_rounds })
}

fn least_rounds(task: &Task, demands: &[Demand], ends: fn(&Demand) -> (Ranks, Ranks)) -> u32 {
    let address = |(inputs, receivers): (Ranks, Ranks)| Address {
        inputs,
        outputs: receivers.iter().map(|rank| (rank, inputs)).collect(),
    };
    let addresses = demands.iter().map(ends).map(address).collect_vec();
    let counted = addresses.iter().zip(demands.iter().map(|demand| demand.chunks.len() as u64));
    task.cuts.bottleneck(&task.network, &counted.collect_vec()).rounds().ceil().to_integer() as u32
}
