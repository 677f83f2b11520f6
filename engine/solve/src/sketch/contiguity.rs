//! Stage 3: which consecutive chunks between two nodes travel as one message. A message pays its
//! fixed cost once, but waits for its last chunk.

use std::time::Duration;

use itertools::Itertools;

use super::ordering::Send;
use crate::linear::{Model, Variable};
use collsynth_synthesize::sketch::Problem;

const MOST_CHUNKS_IN_A_MESSAGE: usize = 6;

/// The times of one send, in shares of the time with no chunks joined.
#[derive(Clone, Copy)]
struct Times {
    start: Variable,
    /// When its own last byte has left.
    sent: Variable,
    /// When its whole message has come.
    arrived: Variable,
}

/// The step of each send. Those of one message have the same.
pub fn steps(problem: &Problem, order: &[Send], time_limit: Duration) -> Vec<u32> {
    let crosses = |send: &Send| problem.classes[send.hop.edge.class].crosses;
    let ahead_on_link = |send: &Send| send.ahead.first().copied().filter(|_| crosses(send));
    let link_before = order.iter().map(ahead_on_link).collect_vec();
    let joined = join(order, &link_before, time_limit).unwrap_or(vec![false; order.len()]);
    // A message takes the step of its latest chunk, which can delay sends that came earlier.
    let mut steps = vec![0; order.len()];
    loop {
        let before = steps.clone();
        for (index, send) in order.iter().enumerate() {
            let after_parent = send.parent.map_or(0, |parent| steps[parent] + 1);
            let on_link =
                link_before[index].map_or(0, |ahead| steps[ahead] + u32::from(!joined[index]));
            steps[index] = steps[index].max(after_parent).max(on_link);
        }
        for index in joined.iter().positions(|&joined| joined).rev() {
            link_before[index].into_iter().for_each(|ahead| steps[ahead] = steps[index]);
        }
        if steps == before {
            return steps;
        }
    }
}

/// Whether each send travels with the one before it on its link.
fn join(order: &[Send], link_before: &[Option<usize>], time_limit: Duration) -> Option<Vec<bool>> {
    let unit_us = order.iter().map(Send::end_us).reduce(f64::max)?;
    let mut program = Model::with_room_for(usize::MAX);
    let last_arrival = program.real_from(1.0, 1.0, 1.0);
    let (mut times, mut flags) = (Vec::<Times>::new(), Vec::<Option<Variable>>::new());
    for (send, &before) in order.iter().zip(link_before) {
        let [start, sent, arrived] = [send.start_us, send.end_us(), send.end_us()]
            .map(|us| program.real_from(0.0, 1.0, us / unit_us));
        let mut later =
            |a, b, gap_us: f64| program.at_least([(a, 1.0), (b, -1.0)], gap_us / unit_us);
        later(sent, start, send.alpha_us + send.beta_us);
        later(arrived, sent, 0.0);
        later(last_arrival, arrived, 0.0);
        send.parent.into_iter().for_each(|parent| later(start, times[parent].arrived, 0.0));
        let joinable = before.filter(|&ahead| order[ahead].goes_first == send.goes_first);
        let flag = if let Some(ahead) = joinable.map(|ahead| times[ahead]) {
            later(start, ahead.start, 0.0);
            later(sent, ahead.sent, send.beta_us);
            let joined = program.flag_from(0.0, false);
            program.at_least([(start, 1.0), (ahead.sent, -1.0), (joined, 1.0)], 0.0);
            program.at_least([(ahead.start, 1.0), (start, -1.0), (joined, -1.0)], -1.0);
            program.at_least([(ahead.arrived, 1.0), (arrived, -1.0), (joined, -1.0)], -1.0);
            Some(joined)
        } else {
            send.ahead.iter().for_each(|&ahead| later(start, times[ahead].sent, 0.0));
            None
        };
        times.push(Times { start, sent, arrived });
        flags.push(flag);
        let run = std::iter::successors(Some(flags.len() - 1), |&index| link_before[index]);
        let terms = run.map_while(|index| Some((flags[index]?, 1.0)));
        let run = terms.take(MOST_CHUNKS_IN_A_MESSAGE).collect_vec();
        if run.len() == MOST_CHUNKS_IN_A_MESSAGE {
            program.between(0.0, run, (MOST_CHUNKS_IN_A_MESSAGE - 1) as f64);
        }
    }
    let solution = program.improve(super::GAP, time_limit)?;
    Some(flags.into_iter().map(|flag| flag.is_some_and(|flag| solution[flag])).collect())
}
