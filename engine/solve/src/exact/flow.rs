//! Chunks as flows through a network that is unrolled in time. Chunks with one source and one
//! receiver each are interchangeable, so all of a source's are one flow: a far smaller model.

use std::collections::BTreeMap;

use collsynth_model::{Rank, Transfer};
use num_rational::Ratio;

use super::copies::Copies;
use super::encode::{Encoding, Send, limit_bandwidth, loads};
use super::instance::Instance;
use super::milp;
use super::search::Turn;
use crate::linear::{Column, Model, TooLarge, Variable};

/// The largest linear program, in terms, that a bound is worth.
const MAX_BOUND_TERMS: usize = 60_000;
const MAX_DENOMINATOR: u64 = 10_000;
/// Above the error of HiGHS's simplex method, and below the gap between two such fractions.
const TOLERANCE: f64 = 2e-9;

/// The chunks that each rank takes from one source.
type Deliveries = BTreeMap<Rank, Vec<u32>>;

fn single_receiver_chunks(copies: &Copies) -> BTreeMap<Rank, Deliveries> {
    let mut by_source: BTreeMap<Rank, Deliveries> = BTreeMap::new();
    for demand in copies.moving() {
        if let Some(receiver) = demand.receivers().single() {
            let deliveries = by_source.entry(demand.source).or_default();
            deliveries.entry(receiver).or_default().extend(&demand.chunks);
        }
    }
    by_source
}

/// Adds a flow that makes these deliveries within `steps`, or in any number of steps.
fn add_flow(
    model: &mut Model,
    copies: &Copies,
    source: Rank,
    deliveries: &Deliveries,
    steps: Option<u32>,
    whole: bool,
) -> Result<Vec<Send>, TooLarge> {
    let network = &copies.network;
    let places = match steps {
        Some(steps) => copies.useful_sends(source, deliveries.keys().copied().collect(), steps),
        None => (0..network.hops.len()).map(|hop| (hop, 0)).collect(),
    };
    let most = deliveries.values().map(Vec::len).sum::<usize>() as f64;
    // Row t of a rank balances what it has after step t - 1 with what it sends or keeps in step t.
    let (rows, delay) = steps.map_or((1, 0), |steps| (steps as usize + 1, 1));
    let mut balances = vec![vec![Vec::new(); rows]; network.ranks];
    let mut sends = Vec::new();
    for (hop, step) in places {
        let variable = model.variable(Column { most, whole, cost: 0.0 });
        balances[network.hops[hop].from][step as usize].push((variable, -1));
        balances[network.hops[hop].to][step as usize + delay].push((variable, 1));
        sends.push(Send { hop, step, variable });
    }
    for (rank, balances) in balances.into_iter().enumerate().filter(|&(rank, _)| rank != source) {
        let mut kept: Option<Variable> = None;
        for (row, mut terms) in balances.into_iter().enumerate() {
            terms.extend(kept.take().map(|kept| (kept, 1)));
            if row + 1 == rows {
                model.exactly(terms, deliveries.get(&rank).map_or(0, Vec::len) as i32)?;
            } else if !terms.is_empty() {
                terms.push((*kept.insert(model.real(0.0)), -1));
                model.exactly(terms, 0)?;
            }
        }
    }
    Ok(sends)
}

/// The integer program of a problem in which no chunk has two receivers.
pub fn encode<'a>(copies: &'a Copies, instance: &Instance) -> Result<Encoding<'a>, TooLarge> {
    let mut model = Model::with_room_for(milp::MAX_TERMS);
    let mut flows = Vec::new();
    for (source, deliveries) in single_receiver_chunks(copies) {
        let sends = add_flow(&mut model, copies, source, &deliveries, Some(instance.steps), true)?;
        flows.push((source, deliveries, sends));
    }
    let sends = flows.iter().flat_map(|(_, _, sends)| sends);
    limit_bandwidth(&mut model, &copies.network, instance, sends)?;
    let decode = move |values: &[f64]| {
        let paths = flows.iter().flat_map(|(source, deliveries, sends)| {
            split_into_paths(copies, *source, deliveries, sends, values)
        });
        copies.tidy(paths.collect())
    };
    Ok(Encoding { model, decode: Box::new(decode) })
}

/// Walks back from each receiver, always by the latest arrival, which leaves a valid flow.
fn split_into_paths(
    copies: &Copies,
    source: Rank,
    deliveries: &Deliveries,
    sends: &[Send],
    values: &[f64],
) -> Vec<Transfer> {
    let hops = &copies.network.hops;
    let mut arrivals = vec![Vec::new(); copies.network.ranks];
    for send in sends {
        let chunks = values[send.variable].round() as usize;
        arrivals[hops[send.hop].to].extend(std::iter::repeat_n((send.step, send.hop), chunks));
    }
    arrivals.iter_mut().for_each(|arrivals| arrivals.sort_unstable());
    let mut transfers = Vec::new();
    for (&receiver, chunks) in deliveries {
        for &chunk in chunks {
            let (mut rank, mut before) = (receiver, u32::MAX);
            while rank != source {
                let latest = arrivals[rank].iter().rposition(|&(step, _)| step < before);
                let (step, hop) = arrivals[rank].remove(latest.expect("the flow is balanced"));
                transfers.push(copies.transfer(chunk, hop, step));
                (rank, before) = (hops[hop].from, step);
            }
        }
    }
    transfers
}

/// What the linear relaxation is asked about.
#[derive(Clone, Copy)]
pub enum Horizon<'a> {
    /// Any number of steps, each of any length.
    Endless,
    /// This many steps, each of any length.
    Steps(u32),
    /// The steps of an instance, each of at least one round.
    Of(&'a Instance),
}

/// The least rounds if chunks could be cut ever finer. A chunk's share of a hop must carry a whole
/// flow to each receiver. `None` if the program is too large, or was not solved in time.
pub fn least_rounds(copies: &Copies, horizon: Horizon, turn: Turn) -> Option<Ratio<u64>> {
    let (model, fixed_rounds) = relaxation(copies, horizon).ok()?;
    let values = milp::solve(&model, turn).found()?;
    let cost: f64 = model.columns.iter().zip(values).map(|(column, x)| column.cost * x).sum();
    Some(fraction(cost) + u64::from(fixed_rounds))
}

fn relaxation(copies: &Copies, horizon: Horizon) -> Result<(Model, u32), TooLarge> {
    let (steps, instance, fixed_rounds) = match horizon {
        Horizon::Endless => (None, Instance::new(1, 1, 1), 0),
        Horizon::Steps(steps) => (Some(steps), Instance::new(1, steps, steps), 0),
        Horizon::Of(instance) => (Some(instance.steps), *instance, 1),
    };
    let mut model = Model::with_room_for(MAX_BOUND_TERMS);
    let mut sends = Vec::new();
    for (source, deliveries) in single_receiver_chunks(copies) {
        sends.extend(add_flow(&mut model, copies, source, &deliveries, steps, false)?);
    }
    for demand in copies.moving().filter(|demand| demand.receivers().len() > 1) {
        let mut shares = BTreeMap::new();
        for receiver in demand.receivers().iter() {
            let deliveries = Deliveries::from([(receiver, demand.chunks.clone())]);
            for send in add_flow(&mut model, copies, demand.source, &deliveries, steps, false)? {
                let share = *shares.entry((send.hop, send.step)).or_insert_with(|| model.real(0.0));
                model.ordered(send.variable, share)?;
            }
        }
        for ((hop, step), variable) in shares {
            sends.push(Send { hop, step, variable });
        }
    }
    let network = &copies.network;
    for (phase, loads) in loads(network, &instance, &sends).into_iter().enumerate() {
        let rounds = model.real(instance.steps_in_phase(phase).into());
        for (mut load, &capacity) in loads.into_iter().zip(&network.capacity) {
            load.push((rounds, -(capacity as i32)));
            model.at_most(load, (capacity * fixed_rounds) as i32)?;
        }
    }
    Ok((model, instance.steps * fixed_rounds))
}

/// The fraction that a solver's optimum stands for or, failing that, one just below it.
fn fraction(value: f64) -> Ratio<u64> {
    let scaled = |denominator: u64| value.max(0.0) * denominator as f64;
    let is_whole = |&d: &u64| (scaled(d) - scaled(d).round()).abs() <= TOLERANCE * d as f64;
    match (1..=MAX_DENOMINATOR).find(is_whole) {
        Some(denominator) => Ratio::new(scaled(denominator).round() as u64, denominator),
        None => Ratio::new((scaled(MAX_DENOMINATOR) - 0.5) as u64, MAX_DENOMINATOR),
    }
}
