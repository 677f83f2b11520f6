//! The one judge: every method's schedules are compiled, and ranked by the simulator.

use collsynth_model::{Plan, Protocol, Request};
use collsynth_simulate::{Prediction, simulate};
use collsynth_verify::{Verified, verify};
use itertools::Itertools;

use crate::candidate::{Candidate, Goal};
use crate::effort::Effort;
use crate::refine::refine;
use crate::tune::{Built, Setting};
use crate::{SynthesisError, sketch, tune};

/// Times within this factor are a tie.
const TIE: f64 = 1.015;
/// Where the links are busy for most of the time, what is left comes from the speed of thread
/// blocks, which the model knows least well. So there a lighter load wins within this factor.
const TIE_UNDER_LOAD: f64 = 1.12;
const MOSTLY_BUSY: f64 = 0.55;
/// A new plan must be faster by this factor to replace one that users may already hold.
const WORTH_REPLACING: f64 = 1.005;
/// Link loads within this factor are equal.
const SAME_LOAD: f64 = 1.012;
/// A setting is tried unless its corrected guess is this far behind.
const HOPELESS: f64 = 1.15;
/// Of the settings that look about as fast, those that load the links least go first.
const LOAD_WEIGHT: f64 = 3.0;
/// Each of `Effort::programs` stands for a schedule of this many transfers, or fewer.
const TRANSFERS_PER_PROGRAM: usize = 100_000;
/// Or for this many that splitting adds to a smaller schedule. A larger one has few tries as it is.
const PIECES_PER_PROGRAM: usize = 30_000;
/// Beside each, this many transfers may be compiled into programs that turn out not to fit.
const MISFITS_PER_PROGRAM: usize = 150_000;
/// The settings of one candidate that may be tried, as a share of `Effort::programs`.
const SHARE_PER_CANDIDATE: usize = 3;

/// The best program that the candidates compile to, if it is faster than `to_beat_us`.
pub fn best(
    goal: &Goal,
    candidates: Vec<Candidate>,
    effort: &Effort,
    to_beat_us: f64,
) -> Result<Option<Plan>, SynthesisError> {
    let request = goal.request;
    let runnable = |candidate| goal.runnable(candidate, effort.transfers);
    let mut candidates = candidates.into_iter().flat_map(runnable).collect_vec();
    // A candidate gets its settings only once its link load lets it be the next to try.
    let mut unopened = (0..candidates.len()).collect_vec();
    unopened
        .sort_by(|&a, &b| candidates[b].link_us.total_cmp(&candidates[a].link_us).then(b.cmp(&a)));
    let mut entries: Vec<(usize, Setting)> = Vec::new();
    let mut leader: Option<(usize, Built)> = None;
    let mut tries = vec![0; candidates.len()];
    let mut programs_left = effort.programs;
    let mut errors = Errors { candidates: &candidates, seen: Vec::new() };
    let mut misfits = 0;
    while !effort.is_over() && misfits < effort.programs * MISFITS_PER_PROGRAM {
        let cost = |index: usize, split: u32| {
            let transfers = candidates[index].schedule.transfers.len();
            let pieces =
                if transfers < PIECES_PER_PROGRAM { transfers * (split as usize - 1) } else { 0 };
            1 + transfers / TRANSFERS_PER_PROGRAM + pieces / PIECES_PER_PROGRAM
        };
        let lead = leader.as_ref().map(|(_, built)| built).filter(|built| built.fits_scratch());
        let lead = lead.map(|built| &built.prediction);
        let leading_us = lead.map_or(to_beat_us, |lead| to_beat_us.min(lead.time_us * TIE));
        let could_win = |index: usize, least_us: f64, split: u32| {
            let hops = candidates[index].traffic.steps();
            least_us < leading_us
                && lead.is_none_or(|lead| is_worth_trying(least_us, hops, lead, effort))
                && tries[index] * SHARE_PER_CANDIDATE < effort.programs
                && (leader.is_none() || cost(index, split) <= programs_left)
        };
        entries.retain(|(index, setting)| {
            let is_hopeless =
                leader.is_some() && errors.corrected_us(*index, setting) > leading_us * HOPELESS;
            could_win(*index, setting.least_us, setting.options.split) && !is_hopeless
        });
        unopened.retain(|&index| could_win(index, candidates[index].link_us, 1));
        let promise = |(index, setting): &(usize, Setting)| {
            errors.corrected_us(*index, setting) + LOAD_WEIGHT * setting.least_us
        };
        let could_be_next = |index: &mut usize| {
            let least = (1.0 + LOAD_WEIGHT) * candidates[*index].link_us;
            entries.iter().all(|entry| promise(entry) > least)
        };
        if let Some(index) = unopened.pop_if(could_be_next) {
            let settings = tune::settings(goal, &candidates[index], effort);
            entries.extend(settings.into_iter().map(|setting| (index, setting)));
            continue;
        }
        let Some(next) = entries.iter().map(promise).position_min_by(f64::total_cmp) else { break };
        let (index, setting) = entries.remove(next);
        let Some(built) = tune::build(goal, &candidates[index], setting.options)? else {
            misfits += candidates[index].schedule.transfers.len() * setting.options.split as usize;
            continue;
        };
        tries[index] += 1;
        programs_left = programs_left.saturating_sub(cost(index, setting.options.split));
        errors.note(index, &setting, built.prediction.time_us);
        let wins = |(_, lead): &(usize, Built)| match (built.fits_scratch(), lead.fits_scratch()) {
            (new, old) if new != old => new,
            _ => beats(&built.prediction, &lead.prediction),
        };
        if leader.as_ref().is_none_or(wins) {
            leader = Some((index, built));
        }
    }
    let Some((index, mut built)) = leader else { return Ok(None) };
    let winner = candidates.swap_remove(index);
    if winner.schedule.transfers.len() <= effort.programs * TRANSFERS_PER_PROGRAM {
        built = refine(goal, &winner, built, effort)?;
    }
    let Built { options, program, prediction } = built;
    Ok((prediction.time_us < to_beat_us).then(|| Plan {
        layout: options.layout(),
        schedule: Some(winner.schedule),
        ..goal.limit.plan(request, program, winner.method, prediction.time_us)
    }))
}

/// Whether a program with this link load and these hops could gain on the leader, or win a tie.
fn is_worth_trying(link_us: f64, hops: u32, lead: &Prediction, effort: &Effort) -> bool {
    effort.could_save(link_us, lead.time_us)
        || hops < lead.hops
        || link_us * SAME_LOAD < lead.busiest_us
}

/// Link loads and hops are counted, where times are modelled. So they settle near-ties.
fn beats(new: &Prediction, old: &Prediction) -> bool {
    let within = |factor: f64, a: f64, b: f64| a.max(b) <= a.min(b) * factor;
    let is_loaded = [new, old].iter().all(|it| it.busiest_us > MOSTLY_BUSY * it.time_us);
    if is_loaded
        && within(TIE_UNDER_LOAD, new.time_us, old.time_us)
        && !within(SAME_LOAD, new.busiest_us, old.busiest_us)
    {
        new.busiest_us < old.busiest_us
    } else if within(TIE, new.time_us, old.time_us) && new.hops != old.hops {
        new.hops < old.hops
    } else {
        new.time_us < old.time_us
    }
}

/// The plan that users may already hold, and what a new one must do to replace it.
pub struct Incumbent {
    pub time_us: f64,
    /// Without one, time alone decides.
    prediction: Option<Prediction>,
    least_gain: f64,
}

impl Incumbent {
    pub fn new(plan: &Plan) -> Result<Self, SynthesisError> {
        let Request { topology, size, runtime, .. } = &plan.request;
        if plan.is_stand_in() {
            return Ok(Self { time_us: f64::INFINITY, prediction: None, least_gain: 1.0 });
        }
        // Only the MILP stages heed a sketch's policy in full, so their plan wins a tie.
        if plan.method == sketch::GREEDY_METHOD {
            return Ok(Self {
                time_us: plan.predicted_us,
                prediction: None,
                least_gain: 1.0 / TIE,
            });
        }
        let prediction = Some(simulate(&plan.program, topology, *size, *runtime)?);
        Ok(Self { time_us: plan.predicted_us, prediction, least_gain: WORTH_REPLACING })
    }

    pub fn to_beat_us(&self) -> f64 {
        self.time_us / self.least_gain
    }

    /// Whether a faster plan also wins under the rules for near-ties.
    pub fn yields_to(&self, new: &Self) -> bool {
        new.prediction.zip(self.prediction).is_none_or(|(new, old)| beats(&new, &old))
    }
}

/// How far the guesses have been from the simulator: by candidate, pairing and protocol.
struct Errors<'a> {
    candidates: &'a [Candidate],
    seen: Vec<(usize, (bool, Protocol), f64)>,
}

impl Errors<'_> {
    fn note(
        &mut self,
        candidate: usize,
        Setting { options, guess_us, .. }: &Setting,
        time_us: f64,
    ) {
        self.seen.push((candidate, (options.paired, options.protocol), time_us / guess_us));
    }

    /// An untried candidate is credited with the least error of any other. But that another
    /// method's guess was too low says nothing about its own.
    fn corrected_us(&self, candidate: usize, Setting { options, guess_us, .. }: &Setting) -> f64 {
        let alike =
            self.seen.iter().filter(|(_, style, _)| *style == (options.paired, options.protocol));
        let own = alike.clone().rfind(|(tried, ..)| *tried == candidate).map(|&(.., error)| error);
        let is_kin =
            |tried: usize| self.candidates[tried].method == self.candidates[candidate].method;
        let others = alike.filter(|&&(tried, _, error)| is_kin(tried) || error < 1.0);
        guess_us * own.or(others.map(|&(.., error)| error).reduce(f64::min)).unwrap_or(1.0)
    }
}

/// Verifies a plan, and demands the two properties that every plan in the cache has.
pub fn prove(plan: Plan) -> Result<Verified<Plan>, SynthesisError> {
    let plan = verify(plan)?;
    let properties = plan.properties();
    if !properties.keeps_input {
        return Err(SynthesisError::Lacks("it overwrites its input"));
    }
    if !properties.same_sum_order {
        return Err(SynthesisError::SumOrder);
    }
    Ok(plan)
}
