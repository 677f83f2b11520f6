//! Tries programs, the most promising first, until the work is spent or none could gain.
//!
//! A trial is a candidate with a way to compile it. What it promises is its guess, corrected by how
//! far earlier guesses were off. A trial that is the best of its line so far adds its neighbours.

use collsynth_compile::{Options, compile, retuned};
use collsynth_model::{Program, Protocol, Score, Standing};
use collsynth_simulate::{Prediction, replayed_tiles};
use collsynth_target::{Pricing, TargetError, fit};
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::options::{first_options, fitted, neighbours};
use super::{Candidate, Effort, Ending, Found, Trace, bursts, legs};

/// Compiling a transfer takes about as long as simulating this many steps.
const STEPS_PER_TRANSFER: usize = 4;
/// However large a request is, its further programs get no more work than this: some two seconds.
/// A search in which nothing has fitted yet gives up here too.
const MOST_STEPS: usize = 6_000_000;
/// About how far a guess is off. Each trial makes more of the same this much less promising.
const DOUBT: f64 = 1.1;
/// The formula can be far off for a whole style or method, so its first trial promises this much less.
const CURIOSITY: f64 = 0.7;

/// Styles differ too much to learn from each other.
#[derive(Clone, Copy, PartialEq)]
struct Style {
    bursts: bool,
    paired: bool,
    protocol: Protocol,
    has_pieces_in_a_lane: bool,
    side_streams: Option<u8>,
}

impl Style {
    fn of(&Options { bursts, paired, protocol, split, lanes, legs, .. }: &Options) -> Self {
        let side_streams = legs.map(|legs| legs.side_streams);
        Self { bursts, paired, protocol, has_pieces_in_a_lane: split > lanes, side_streams }
    }
}

#[derive(Clone, Copy)]
struct Trial {
    candidate: usize,
    options: Options,
    /// A formula's guess, or for a neighbour the time of the trial that it comes from.
    guess_us: f64,
    /// For a neighbour, which change made it.
    change: Option<usize>,
    /// That of the first trial of its line.
    style: Style,
}

pub struct Trials<'a> {
    pricing: &'a Pricing<'a>,
    effort: &'a Effort,
    candidates: Vec<Candidate>,
    waiting: Vec<Trial>,
    /// With their times and scores, if they fitted.
    tried: Vec<(Trial, Option<(f64, Score)>)>,
    /// For each method, with bursts or without, and each change: how often it has failed since it last gained.
    failures: FxHashMap<(&'static str, bool, usize), i32>,
    leader: Option<(Trial, Score, Program, Prediction)>,
}

impl<'a> Trials<'a> {
    pub fn new(pricing: &'a Pricing<'a>, effort: &'a Effort, candidates: Vec<Candidate>) -> Self {
        let (waiting, tried, failures) = Default::default();
        Self { pricing, effort, candidates, waiting, tried, failures, leader: None }
    }

    /// Leaves out what could not cost less than `to_beat_us`.
    pub fn best(
        mut self,
        to_beat_us: f64,
        trace: &mut Trace,
    ) -> Result<Option<Found>, TargetError> {
        let effort = self.effort;
        // A candidate gets its options only once it could be the next to try.
        let least = (0..self.candidates.len()).map(|index| (index, self.least_cost_us(index, 1.0)));
        let mut unopened = least.rev().sorted_by(|a, b| b.1.total_cmp(&a.1)).collect_vec();
        let (mut spent, mut allowed, mut by_method) = (0, 0, FxHashMap::<_, usize>::default());
        trace.ending = Ending::NothingLeft;
        while !effort.is_over() {
            let has_lead = self.leading_score().standing() == Standing::Regular;
            let lead_us = to_beat_us.min(self.leading_score().cost_to_beat_us());
            let could_win =
                |least_us| lead_us.is_infinite() || effort.could_save(least_us, lead_us);
            let promises = self.waiting.iter().map(|trial| self.promise_us(trial));
            let next = promises.enumerate().min_by(|a, b| a.1.total_cmp(&b.1));
            let is_due = |&mut (_, least_us): &mut (usize, f64)| {
                could_win(least_us) && next.is_none_or(|(_, promise_us)| least_us < promise_us)
            };
            if let Some((candidate, _)) = unopened.pop_if(is_due) {
                for (options, guess_us) in self.first_options(&self.candidates[candidate]) {
                    let style = Style::of(&options);
                    self.waiting.push(Trial { candidate, options, guess_us, change: None, style });
                }
                continue;
            }
            let has_hope = |&(_, us): &(_, f64)| !has_lead || us <= lead_us * effort.hopeless;
            let Some((next, _)) = next.filter(has_hope) else { break };
            let trial = self.waiting.remove(next);
            let least_us = self.least_cost_us(trial.candidate, trial.options.protocol.payload());
            let (work, old_score) = (self.work(&trial), self.leading_score());
            // Each method has some work of its own, so that it does about as well as it would alone.
            // So have its bursts.
            let (method, is_plain) =
                (self.candidates[trial.candidate].method, !trial.options.bursts);
            let own = by_method.entry((method, is_plain)).or_default();
            let is_afforded = match has_lead {
                true => is_plain && spent + work / 2 <= allowed || *own + work / 2 <= effort.steps,
                false => spent <= MOST_STEPS,
            };
            if could_win(least_us) && !is_afforded {
                trace.ending = Ending::OutOfWork;
            }
            let trial = (could_win(least_us) && is_afforded).then(|| self.completed(trial));
            let Some(trial) = trial.flatten() else { continue };
            trace.lines.push(self.run(trial)?);
            *own += work;
            spent += if is_plain || !has_lead { work } else { 0 };
            if self.leading_score() < old_score {
                // The budget is for improving on the first program that will do.
                spent = if has_lead { spent } else { 0 };
                let for_programs = (effort.programs * work).min(MOST_STEPS.max(10 * effort.steps));
                allowed = allowed.max(effort.steps + for_programs);
            }
        }
        Ok(self.leader.map(|(Trial { candidate, options, .. }, _, program, prediction)| {
            let Candidate { schedule, method, leaves_sum_order_open, .. } =
                self.candidates.swap_remove(candidate);
            let method = method.into();
            Found {
                schedule: Some(schedule),
                method,
                leaves_sum_order_open,
                options,
                program,
                prediction,
            }
        }))
    }

    fn first_options(&self, candidate: &Candidate) -> Vec<(Options, f64)> {
        let (pricing, gap) = (self.pricing, self.effort.gap);
        if pricing.has_legs() {
            return legs::first_options(pricing, candidate);
        }
        let plain = (!candidate.is_one_shot).then(|| first_options(pricing, candidate, gap));
        plain.into_iter().flatten().chain(bursts::first_options(pricing, candidate, gap)).collect()
    }

    /// `program` is what these options gave.
    fn neighbours(&self, trial: &Trial, program: &Program) -> Vec<Option<Options>> {
        let (pricing, candidate, from) =
            (self.pricing, &self.candidates[trial.candidate], trial.options);
        if let Some(of_legs) = from.legs {
            return legs::neighbours(pricing, candidate, from, of_legs);
        }
        if from.bursts {
            return bursts::neighbours(pricing, candidate, from);
        }
        let steps = program.blocks().flat_map(|(_, block)| &block.steps);
        let longest = steps.filter(|step| step.op.sends()).map(|step| step.count).max();
        let chunk_bytes = pricing.request.size / program.buffer_chunks();
        neighbours(pricing, from, longest.unwrap_or(0), chunk_bytes).into()
    }

    fn leading_score(&self) -> Score {
        self.leader.as_ref().map_or(Score::WORST, |leader| leader.1)
    }

    fn cost_us(&self, candidate: usize, time_us: f64) -> f64 {
        let Candidate { link_us, traffic, .. } = &self.candidates[candidate];
        time_us + self.pricing.surcharge_us(time_us, *link_us, traffic.steps())
    }

    /// `payload` is the share of a link's bytes that are data.
    fn least_cost_us(&self, candidate: usize, payload: f64) -> f64 {
        let Candidate { link_us, latency_us, .. } = self.candidates[candidate];
        self.cost_us(candidate, latency_us.max(link_us / payload))
    }

    /// An untried candidate is credited with the least error of any other of its method and style.
    fn promise_us(&self, trial: &Trial) -> f64 {
        let method = |trial: &Trial| self.candidates[trial.candidate].method;
        if trial.options.bursts && trial.change.is_none() {
            // Their formula is close to the simulator, and needs no correction.
            return self.cost_us(trial.candidate, trial.guess_us);
        }
        if let Some(change) = trial.change {
            let failures = self
                .failures
                .get(&(method(trial), trial.options.bursts, change))
                .copied()
                .unwrap_or(0);
            // A schedule that loads the links far less than the leader's is worth more patience.
            let link_us = |trial: &Trial| self.candidates[trial.candidate].link_us;
            let is_lighter = |leader: &Trial| link_us(trial) * DOUBT < link_us(leader);
            let hope =
                self.leader.as_ref().filter(|it| is_lighter(&it.0)).map_or(1.0, |_| CURIOSITY);
            return self.cost_us(trial.candidate, trial.guess_us * hope * DOUBT.powi(failures));
        }
        let is_kin = |old: &Trial| {
            (old.style, old.change, method(old)) == (trial.style, None, method(trial))
        };
        let (mut own, mut doubt, mut least) = (None, 1.0, None);
        for (old, outcome) in self.tried.iter().filter(|(old, _)| is_kin(old)) {
            let error = outcome.map_or(1.0, |(time_us, _)| time_us / old.guess_us);
            least = Some(error.min(least.unwrap_or(error)));
            if old.candidate == trial.candidate && outcome.is_some() {
                (own, doubt) = (Some(error), doubt * DOUBT);
            }
        }
        let is_new = self.tried.iter().all(|(old, _)| old.style != trial.style)
            || self.tried.iter().all(|(old, _)| method(old) != method(trial));
        let error =
            own.or(least).unwrap_or(if is_new && !self.tried.is_empty() { CURIOSITY } else { 1.0 });
        self.cost_us(trial.candidate, trial.guess_us * error * doubt)
    }

    /// The leader's program serves for a trial that differs from it only in the tile or, where
    /// it has legs, in their lanes and protocol.
    fn compiled(&self, trial: &Trial) -> Option<&Program> {
        let (Trial { candidate, options, .. }, _, program, _) = self.leader.as_ref()?;
        let Options { lanes, protocol, .. } =
            if options.legs.is_some() { *options } else { trial.options };
        let alike = Options { tile_bytes: options.tile_bytes, lanes, protocol, ..trial.options };
        ((*candidate, *options) == (trial.candidate, alike)).then_some(program)
    }

    /// About what it takes to compile and price it, in simulated steps.
    fn work(&self, trial: &Trial) -> usize {
        let Options { split, lanes, tile_bytes, bursts, .. } = trial.options;
        let Candidate { schedule, chunks, traffic, .. } = &self.candidates[trial.candidate];
        let pieces = if bursts { lanes } else { split };
        let chunks = schedule.collective.parts() as u64 * u64::from(chunks * pieces);
        let tiles = (self.pricing.request.size / chunks).div_ceil(tile_bytes.into());
        // Each rank takes some work, even with no transfers.
        let transfers =
            |pieces: u32| traffic.transfers() * pieces as usize + schedule.collective.ranks();
        // Bursts are compiled for one lane, and copied.
        let compiling = if self.compiled(trial).is_some() { 0 } else { STEPS_PER_TRANSFER };
        transfers(split) * compiling + transfers(pieces) * replayed_tiles(transfers(pieces), tiles)
    }

    /// `None` if it cannot fit, or has been tried.
    fn completed(&self, mut trial: Trial) -> Option<Trial> {
        if trial.change.is_some() && !trial.options.bursts && trial.options.legs.is_none() {
            trial.options = fitted(self.pricing, &self.candidates[trial.candidate], trial.options)?;
        }
        let is_same =
            |old: &Trial| (old.candidate, old.options) == (trial.candidate, trial.options);
        (!self.tried.iter().any(|(old, _)| is_same(old))).then_some(trial)
    }

    /// Returns a line for the trace.
    fn run(&mut self, trial: Trial) -> Result<String, TargetError> {
        let (request, candidate) = (self.pricing.request, &self.candidates[trial.candidate]);
        let (chunks, steps) = (candidate.chunks, candidate.traffic.steps());
        let line =
            format!("{}, chunks {chunks}, steps {steps}, {}", candidate.method, trial.options);
        let program = match self.compiled(&trial) {
            Some(program) => Ok(retuned(program.clone(), &trial.options)),
            None => compile(&candidate.schedule, &request.topology, &trial.options),
        };
        let priced = program.map_err(TargetError::from).and_then(|mut program| {
            self.price(&mut program, candidate.method).map(|price| (program, price))
        });
        let (program, (prediction, score)) = match priced {
            Err(misfit) if misfit.is_refusal() => {
                self.tried.push((trial, None));
                return Ok(format!("{line}: {misfit}"));
            }
            priced => priced?,
        };
        let time_us = prediction.time_us;
        self.learn(trial, &program, time_us, score);
        let remark = match score < self.leading_score() {
            _ if score.standing() == Standing::Bulky => ", with too much scratch",
            true => ", the best so far",
            false => "",
        };
        if score < self.leading_score() {
            self.leader = Some((trial, score, program, prediction));
        }
        Ok(format!("{line}: {time_us:.1} us{remark}"))
    }

    fn price(
        &self,
        program: &mut Program,
        method: &str,
    ) -> Result<(Prediction, Score), TargetError> {
        let Pricing { request, target, .. } = self.pricing;
        fit(*target, program)?;
        let prediction = self.pricing.predict(program)?;
        let score = self.pricing.score(program, method, &prediction);
        if score < self.leading_score() {
            target.accept(program, request)?;
        }
        Ok((prediction, score))
    }

    fn learn(&mut self, trial: Trial, program: &Program, time_us: f64, score: Score) {
        let is_sibling =
            |other: &Trial| (other.candidate, other.style) == (trial.candidate, trial.style);
        let siblings = self.tried.iter().filter(|(old, _)| is_sibling(old));
        let gains = siblings.filter_map(|&(_, outcome)| outcome).all(|(_, old)| score < old);
        self.tried.push((trial, Some((time_us, score))));
        if let Some(change) = trial.change {
            let failures = self
                .failures
                .entry((self.candidates[trial.candidate].method, trial.options.bursts, change))
                .or_default();
            *failures = if gains { 0 } else { *failures + 1 };
        }
        if score.standing() != Standing::Regular {
            // Other options of its kind would not change that.
            let kind = |it: &Trial| (it.candidate, it.options.bursts);
            self.waiting.retain(|other| kind(other) != kind(&trial));
        } else if gains {
            let all = self.neighbours(&trial, program);
            self.waiting.retain(|other| other.change.is_none() || !is_sibling(other));
            self.waiting.extend(all.into_iter().enumerate().filter_map(|(change, wish)| {
                Some(Trial { options: wish?, guess_us: time_us, change: Some(change), ..trial })
            }));
        }
    }
}
