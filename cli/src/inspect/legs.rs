//! One rank's share of a program of legs, as people read it. The program may be wrong in any way.

use std::io::{self, Write};

use collsynth_model::{Legs, Move, Rank};
use itertools::Itertools;

use super::range::describe_range;

pub fn write_rank(
    out: &mut impl Write,
    legs: &Legs,
    rank: Rank,
    most_legs: usize,
    most_moves: usize,
) -> io::Result<()> {
    for (number, leg) in legs.list.iter().enumerate().take(most_legs) {
        let carrier = match leg.collective {
            Some(kind) => format!("NCCL's {kind} on each rail"),
            None => if leg.on_network { "NCCL" } else { "kernel" }.into(),
        };
        let after = leg.after.iter().map(|earlier| format!(", after leg {earlier}")).join("");
        writeln!(out, "  leg {number}: {carrier}, on stream {}{after}", leg.stream)?;
        let of_step = |(step, moves): (usize, &Vec<Move>)| {
            let own = moves.iter().flat_map(|one| describe(legs, one, rank)).enumerate();
            own.map(|(at, line)| format!("{step}{} {line}", if at > 0 { '&' } else { ' ' }))
                .collect_vec()
        };
        let lines = leg.steps.iter().enumerate().flat_map(of_step).collect_vec();
        lines.iter().take(most_moves).try_for_each(|line| writeln!(out, "    {line}"))?;
        if lines.len() > most_moves {
            writeln!(out, "    ... of {} moves", lines.len())?;
        }
    }
    if legs.list.len() > most_legs {
        writeln!(out, "  ... of {} legs", legs.list.len())?;
    }
    Ok(())
}

/// What the rank sends, and what it stores.
fn describe(legs: &Legs, one: &Move, rank: Rank) -> impl Iterator<Item = String> {
    let (from, to) = (legs.ranks(one.from), legs.ranks(one.to));
    let range = |slot| describe_range(slot, one.count);
    let sent = (from.contains(&rank) && to != [rank]).then(|| {
        format!("send {} to {}", range(one.source), to.iter().filter(|&&to| to != rank).join(" "))
    });
    let stored = to.contains(&rank).then(|| {
        let term =
            |&from: &Rank| if from == rank { range(one.source) } else { format!("from {from}") };
        let sum = from.iter().map(term).chain(one.addend.map(range)).join(" + ");
        format!("{} = {sum}", range(one.destination))
    });
    sent.into_iter().chain(stored)
}
