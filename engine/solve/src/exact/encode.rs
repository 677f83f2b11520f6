//! An instance as constraints on flags: which chunk takes which hop in which step.

use collsynth_model::{Arrival, Transfer};

use super::copies::Copies;
use super::instance::{Instance, Verdict};
use super::network::Network;
use super::ranks::Ranks;
use super::search::Turn;
use super::task::Address;
use crate::linear::{Model, TooLarge, Variable, times};

/// The variable that counts the chunks, of some kind, on one hop in one step.
#[derive(Clone, Copy, Debug)]
pub struct Send {
    pub hop: usize,
    pub step: u32,
    pub variable: Variable,
}

type Decoder<'a> = Box<dyn Fn(&[f64]) -> Vec<Transfer> + 'a>;
pub type Backend = fn(&Model, Turn) -> Verdict<Vec<f64>>;

pub struct Encoding<'a> {
    pub model: Model,
    pub decode: Decoder<'a>,
}

pub fn solve(
    encoding: Result<Encoding, TooLarge>,
    backend: Backend,
    turn: Turn,
) -> Verdict<Vec<Transfer>> {
    let Ok(Encoding { model, decode }) = encoding else { return Verdict::Unknown };
    backend(&model, turn).map(|values| decode(&values))
}

/// All that can happen to one chunk.
struct Chunk {
    number: u32,
    inputs: Ranks,
    outputs: Ranks,
    sends: Vec<Send>,
}

impl Chunk {
    /// The variables of its arrivals and of its departures, by rank and then by step.
    fn by_rank(&self, network: &Network, steps: u32) -> [Vec<Vec<Vec<Variable>>>; 2] {
        let mut arrivals = vec![vec![Vec::new(); steps as usize]; network.ranks];
        let mut departures = arrivals.clone();
        for &Send { hop, step, variable } in &self.sends {
            arrivals[network.hops[hop].to][step as usize].push(variable);
            departures[network.hops[hop].from][step as usize].push(variable);
        }
        [arrivals, departures]
    }

    fn chosen(&self, values: &[f64]) -> impl Iterator<Item = &Send> {
        self.sends.iter().filter(|send| values[send.variable] > 0.5)
    }
}

/// Each rank receives each chunk at most once, from a rank that has it.
pub fn copies<'a>(
    copies: &'a Copies,
    instance: &Instance,
    max_terms: usize,
) -> Result<Encoding<'a>, TooLarge> {
    let network = &copies.network;
    let mut model = Model::with_room_for(max_terms);
    let mut chunks = Vec::new();
    for demand in &copies.demands {
        let places = copies.useful_sends(demand.source, demand.receivers(), instance.steps);
        for &number in &demand.chunks {
            let sends =
                places.iter().map(|&(hop, step)| Send { hop, step, variable: model.flag() });
            let (inputs, outputs) = (Ranks::only(demand.source), demand.targets);
            let chunk = Chunk { number, inputs, outputs, sends: sends.collect() };
            let [arrivals, departures] = chunk.by_rank(network, instance.steps);
            for rank in (0..network.ranks).filter(|&rank| rank != demand.source) {
                let mut holds: Option<Variable> = None;
                for (arrivals, departures) in arrivals[rank].iter().zip(&departures[rank]) {
                    let held = || holds.map(|holds| (holds, -1));
                    for &send in departures {
                        model.at_most(held().into_iter().chain([(send, 1)]), 0)?;
                    }
                    if !arrivals.is_empty() {
                        let next = model.flag();
                        model.exactly(times(-1, arrivals).chain(held()).chain([(next, 1)]), 0)?;
                        holds = Some(next);
                    }
                }
                if outputs.has(rank) {
                    model.exactly(holds.map(|holds| (holds, 1)), 1)?;
                }
            }
            chunks.push(chunk);
        }
    }
    limit_resources(&mut model, network, instance, &chunks)?;
    let decode = move |values: &[f64]| {
        let transfers = chunks.iter().flat_map(|chunk| {
            chunk.chosen(values).map(|send| copies.transfer(chunk.number, send.hop, send.step))
        });
        copies.tidy(transfers.collect())
    };
    Ok(Encoding { model, decode: Box::new(decode) })
}

/// Each rank keeps one running sum of each chunk. It adds sums that share no input with its own or
/// with each other, or takes one sum that has all of its own in place of it.
pub fn sums<'a>(
    network: &'a Network,
    addresses: &'a [Address],
    instance: &Instance,
    max_terms: usize,
) -> Result<Encoding<'a>, TooLarge> {
    let mut model = Model::with_room_for(max_terms);
    let mut chunks = Vec::new();
    let numbered = addresses.iter().flat_map(|a| (0..instance.chunks).map(move |_| a)).zip(0..);
    for (address, number) in numbered {
        let mut sends = Vec::new();
        if !address.outputs.is_empty() {
            let places = itertools::iproduct!(0..network.hops.len(), 0..instance.steps);
            sends.extend(places.map(|(hop, step)| Send { hop, step, variable: model.flag() }));
        }
        let chunk = Chunk { number, inputs: address.inputs, outputs: address.receivers(), sends };
        track_inputs(&mut model, network, address, &chunk, instance.steps)?;
        chunks.push(chunk);
    }
    limit_resources(&mut model, network, instance, &chunks)?;
    let pieces = instance.chunks;
    let decode = move |values: &[f64]| {
        let transfers = |chunk: &Chunk| {
            let sends = chunk.chosen(values).map(|send| {
                let hop = &network.hops[send.hop];
                let (step, chunk) = (send.step, chunk.number);
                Transfer { step, from: hop.from, to: hop.to, chunk, arrival: Arrival::Reduce }
            });
            settle_arrivals(sends.collect(), &addresses[(chunk.number / pieces) as usize], network)
        };
        chunks.iter().flat_map(transfers).collect()
    };
    Ok(Encoding { model, decode: Box::new(decode) })
}

/// Follows which inputs are in each rank's sum, from step to step.
fn track_inputs(
    model: &mut Model,
    network: &Network,
    address: &Address,
    chunk: &Chunk,
    steps: u32,
) -> Result<(), TooLarge> {
    if chunk.sends.is_empty() {
        return Ok(());
    }
    let send = |hop: usize, step: u32| chunk.sends[hop * steps as usize + step as usize].variable;
    let mut replaces = Vec::new();
    for (step, rank) in itertools::iproduct!(0..steps, 0..network.ranks) {
        let (flag, entering) = (model.flag(), &network.entering[rank]);
        let senders = entering.iter().map(|&hop| (send(hop, step), 1));
        model.at_most(senders.chain([(flag, entering.len() as i32)]), entering.len() as i32 + 1)?;
        replaces.push(flag);
    }
    for origin in address.inputs.iter() {
        // `None` where the input cannot have come so far yet.
        let mut holds: Vec<Option<Variable>> = vec![None; network.ranks];
        let own = *holds[origin].insert(model.flag());
        model.exactly([(own, 1)], 1)?;
        for step in 0..steps {
            let before = holds.clone();
            for rank in 0..network.ranks {
                let mut brought = Vec::new();
                for &hop in &network.entering[rank] {
                    let Some(sender_holds) = before[network.hops[hop].from] else { continue };
                    let brings = model.flag();
                    model.ordered(brings, send(hop, step))?;
                    model.ordered(brings, sender_holds)?;
                    model.at_most([(send(hop, step), 1), (sender_holds, 1), (brings, -1)], 1)?;
                    brought.push(brings);
                }
                if brought.is_empty() && before[rank].is_none() {
                    continue;
                }
                let after = *holds[rank].insert(model.flag());
                model.at_most(times(1, &brought).chain([(after, -1)]), 0)?;
                let held = before[rank].map(|held| (held, -1));
                model.at_most(times(-1, &brought).chain(held).chain([(after, 1)]), 0)?;
                if let Some(held) = before[rank] {
                    let replace = replaces[step as usize * network.ranks + rank];
                    model.ordered(held, after)?;
                    model.at_most(times(1, &brought).chain([(held, 1), (replace, -1)]), 1)?;
                    model.at_most(times(-1, &brought).chain([(held, 1), (replace, 1)]), 1)?;
                }
            }
        }
        for &(rank, sum) in &address.outputs {
            model.exactly(holds[rank].map(|holds| (holds, 1)), sum.has(origin).into())?;
        }
    }
    Ok(())
}

/// Marks the transfers that replace a sum, and drops those that no output depends on.
fn settle_arrivals(
    mut sends: Vec<Transfer>,
    address: &Address,
    network: &Network,
) -> Vec<Transfer> {
    sends.sort_unstable();
    let own = |rank| if address.inputs.has(rank) { Ranks::only(rank) } else { Ranks::NONE };
    let mut sums: Vec<Ranks> = (0..network.ranks).map(own).collect();
    let mut steps = Vec::new();
    for step in sends.chunk_by(|a, b| a.step == b.step) {
        let before = sums.clone();
        let mut useful = Vec::new();
        for &send in step.iter().filter(|send| !(before[send.from] - before[send.to]).is_empty()) {
            let replaces = before[send.from].meets(before[send.to]);
            sums[send.to] = sums[send.to] | before[send.from];
            useful.push(if replaces { Transfer { arrival: Arrival::Copy, ..send } } else { send });
        }
        steps.push(useful);
    }
    let mut needed = address.receivers();
    for step in steps.iter_mut().rev() {
        step.retain(|send| needed.has(send.to));
        let replaced = step.iter().filter(|send| send.arrival == Arrival::Copy);
        needed = needed - replaced.map(|send| send.to).collect();
        needed = needed | step.iter().map(|send| send.from).collect();
    }
    steps.concat()
}

fn limit_resources(
    model: &mut Model,
    network: &Network,
    instance: &Instance,
    chunks: &[Chunk],
) -> Result<(), TooLarge> {
    limit_bandwidth(model, network, instance, chunks.iter().flat_map(|chunk| &chunk.sends))?;
    let Some(scratch) = instance.scratch else { return Ok(()) };
    let steps = instance.steps as usize;
    let mut occupants = vec![vec![Vec::new(); steps]; network.ranks];
    let mut room = vec![scratch.min(chunks.len() as u32) as i32; network.ranks];
    for chunk in chunks {
        let [arrivals, departures] = chunk.by_rank(network, instance.steps);
        for rank in 0..network.ranks {
            room[rank] += i32::from(chunk.inputs.has(rank)) + i32::from(chunk.outputs.has(rank));
            let has_come = once_any(model, chunk.inputs.has(rank), arrivals[rank].iter())?;
            let will_go = once_any(model, chunk.outputs.has(rank), departures[rank].iter().rev())?;
            let spans = has_come.into_iter().zip(will_go.into_iter().rev());
            for ((has_come, will_go), occupants) in spans.zip(&mut occupants[rank]) {
                let occupies = model.flag();
                model.at_most([(has_come, 1), (will_go, 1), (occupies, -1)], 1)?;
                occupants.push(occupies);
            }
        }
    }
    for (occupants, room) in occupants.iter().zip(room) {
        occupants.iter().try_for_each(|occupants| model.at_most(times(1, occupants), room))?;
    }
    Ok(())
}

/// A flag for each step, which is set from the first step that has one of its events.
fn once_any<'a>(
    model: &mut Model,
    from_the_start: bool,
    events: impl Iterator<Item = &'a Vec<Variable>>,
) -> Result<Vec<Variable>, TooLarge> {
    let mut earlier = model.flag();
    model.exactly([(earlier, 1)], from_the_start.into())?;
    let flags = events.map(|events| {
        let flag = model.flag();
        events.iter().chain([&earlier]).try_for_each(|&event| model.ordered(event, flag))?;
        earlier = flag;
        Ok(flag)
    });
    flags.collect()
}

/// The terms that add up to the load of each limit, by phase and then by limit.
pub fn loads<'a>(
    network: &Network,
    instance: &Instance,
    sends: impl IntoIterator<Item = &'a Send>,
) -> Vec<Vec<Vec<(Variable, i32)>>> {
    let mut loads = vec![vec![Vec::new(); network.capacity.len()]; instance.phases()];
    for send in sends {
        for &(limit, weight) in &network.hops[send.hop].uses {
            loads[instance.phase_of(send.step)][limit].push((send.variable, weight as i32));
        }
    }
    loads
}

/// Shares the spare rounds among the phases, and holds each limit to its phase's rounds.
pub fn limit_bandwidth<'a>(
    model: &mut Model,
    network: &Network,
    instance: &Instance,
    sends: impl IntoIterator<Item = &'a Send>,
) -> Result<(), TooLarge> {
    let mut spent = Vec::new();
    for (phase, loads) in loads(network, instance, sends).into_iter().enumerate() {
        let rounds_when_full = |(load, &capacity): (&Vec<(Variable, i32)>, &u32)| {
            let fullest = load.iter().map(|&(v, weight)| model.columns[v].most * f64::from(weight));
            (fullest.sum::<f64>() as u32).div_ceil(capacity)
        };
        let enough = loads.iter().zip(&network.capacity).map(rounds_when_full).fold(1, u32::max);
        let steps = instance.steps_in_phase(phase);
        let extra = model.whole((instance.spare_rounds() / steps).min(enough - 1));
        spent.push((extra, steps as i32));
        for (mut load, &capacity) in loads.into_iter().zip(&network.capacity) {
            if !load.is_empty() {
                load.push((extra, -(capacity as i32)));
                model.at_most(load, capacity as i32)?;
            }
        }
    }
    model.at_most(spent, instance.spare_rounds() as i32)
}
