//! The one search. Methods add schedules, and it finds the program with the best [`Score`].

mod bursts;
mod candidate;
mod effort;
mod legs;
mod options;
mod trials;

use std::fmt;
use std::ops::ControlFlow;

pub use candidate::Candidate;
use collsynth_compile::Options;
use collsynth_model::{Plan, Program, Schedule, Score};
use collsynth_simulate::Prediction;
use collsynth_target::{Pricing, TargetError, fit, prove};
use collsynth_verify::Verified;
pub use effort::Effort;
pub use options::first_options;
use trials::Trials;

use crate::{Method, divide, is_finished};

/// A smaller gain is not worth replacing a plan that users may already hold.
const NOTABLE_GAIN: f64 = 1.005;

fn beats(new: Score, old: Score) -> bool {
    new < old && new.cost_to_beat_us() * NOTABLE_GAIN <= old.cost_to_beat_us()
}

fn better(pricing: &Pricing, first: Option<Found>, second: Option<Found>) -> Option<Found> {
    first
        .into_iter()
        .chain(second)
        .reduce(|a, b| if b.score(pricing) < a.score(pricing) { b } else { a })
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Ending {
    AtBound,
    #[default]
    NothingLeft,
    OutOfWork,
    OutOfTime,
}

impl fmt::Display for Ending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NothingLeft => "nothing that is left could be notably better",
            Self::AtBound => "the plan is within 1% of its bound",
            Self::OutOfWork => "its work is spent",
            Self::OutOfTime => "its time is up",
        })
    }
}

/// What a search has tried, and why it ended.
#[derive(Debug, Default)]
pub struct Trace {
    pub lines: Vec<String>,
    pub ending: Ending,
    /// Schedules that failed to compile, verify or simulate. Each is a bug of ours.
    pub faults: Vec<String>,
}

/// A schedule with its best program, or a program that has none.
pub struct Found {
    pub schedule: Option<Schedule>,
    pub method: String,
    pub leaves_sum_order_open: bool,
    pub options: Options,
    pub program: Program,
    pub prediction: Prediction,
}

impl Found {
    fn score(&self, pricing: &Pricing) -> Score {
        pricing.score(&self.program, &self.method, &self.prediction)
    }

    pub fn into_plan(self, pricing: &Pricing) -> Plan {
        let (schedule, layout) = (self.schedule, self.options.layout());
        Plan { schedule, layout, ..pricing.plan(self.program, &self.method, &self.prediction) }
    }
}

pub struct Search<'a> {
    pub pricing: Pricing<'a>,
    pub effort: Effort,
    pub(crate) is_renumbered: bool,
    /// Whether schedules must run as they are, and none as a one-shot.
    pub(crate) keeps_schedules: bool,
    pub(crate) trace: Trace,
    candidates: Vec<Candidate>,
    /// The best of the programs that have been added.
    program: Option<Found>,
    to_beat: Score,
    is_finished: bool,
    on_better: Option<&'a mut dyn FnMut(Verified<Plan>)>,
}

impl<'a> Search<'a> {
    pub(crate) fn new(pricing: Pricing<'a>, effort: Effort) -> Self {
        Self {
            keeps_schedules: pricing.request.sketch.is_some(),
            pricing,
            effort,
            is_renumbered: false,
            trace: Trace::default(),
            candidates: Vec::new(),
            program: None,
            to_beat: Score::WORST,
            is_finished: false,
            on_better: None,
        }
    }

    pub(crate) fn improve_on(&mut self, plan: &Plan, on_better: &'a mut dyn FnMut(Verified<Plan>)) {
        (self.to_beat, self.on_better) = (plan.score, Some(on_better));
    }

    /// Those that have been added, and not yet tried.
    pub fn candidates(&self) -> &[Candidate] {
        &self.candidates
    }

    /// A schedule that lacks a route is left out. One that the runtime would not run gives way to the
    /// nearest that it would.
    pub fn add(&mut self, method: &dyn Method, schedules: impl IntoIterator<Item = Schedule>) {
        let topology = &self.pricing.request.topology;
        let is_routed =
            |it: &Schedule| it.transfers.iter().all(|it| topology.route(it.from, it.to).is_some());
        for schedule in schedules.into_iter().filter(is_routed) {
            let runnable = match self.pricing.request.most_chunks() {
                Some(most) if !most.is_multiple_of(schedule.chunks) => {
                    divide::cuts(&schedule, most, self.effort.transfers)
                }
                _ => vec![schedule],
            };
            for schedule in runnable {
                let new = Candidate {
                    joins_parts: method.joins_parts() || !self.is_renumbered,
                    leaves_sum_order_open: method.leaves_sum_order_open(),
                    is_pipelined: method.is_pipelined(),
                    method: method.name(),
                    ..Candidate::new(&self.pricing, schedule)
                };
                if self.candidates.iter().all(|known| !known.is_like(&new)) {
                    self.candidates.push(new);
                }
            }
        }
    }

    /// One that lacks a route, or that the runtime could not run, is left out.
    pub fn add_programs(&mut self, method: &dyn Method, programs: impl Iterator<Item = Program>) {
        for mut program in programs {
            let fitted = fit(self.pricing.target, &mut program).ok();
            let Some(prediction) = fitted.and_then(|()| self.pricing.predict(&program).ok()) else {
                continue;
            };
            self.trace.lines.push(format!(
                "{}, {:?}, {} lanes: {:.1} us",
                method.name(),
                program.protocol,
                program.most_blocks_on_a_rank(),
                prediction.time_us
            ));
            let (method, options) = (method.name().into(), Options::default());
            let new = Found {
                schedule: None,
                method,
                leaves_sum_order_open: false,
                options,
                program,
                prediction,
            };
            self.program = better(&self.pricing, self.program.take(), Some(new));
        }
    }

    pub(crate) fn has_offers(&self) -> bool {
        !self.candidates.is_empty() || self.program.is_some()
    }

    pub fn is_over(&self) -> bool {
        self.is_finished || self.effort.is_over()
    }

    /// Tries what has been added.
    pub(crate) fn best(&mut self) -> Result<Option<Found>, TargetError> {
        let to_beat_us = self.to_beat.cost_to_beat_us() / NOTABLE_GAIN;
        let mut candidates = std::mem::take(&mut self.candidates);
        for index in (0..candidates.len()).filter(|_| !self.keeps_schedules) {
            let shorter = candidates[index].as_one_shot(&self.pricing);
            let is_new = |new: &Candidate| candidates.iter().all(|known| !known.is_like(new));
            candidates.extend(shorter.filter(is_new));
        }
        let compiled = Trials::new(&self.pricing, &self.effort, candidates)
            .best(to_beat_us, &mut self.trace)?;
        Ok(better(&self.pricing, compiled, self.program.take()))
    }

    /// In the deep stage: tries what has been added, and reports a plan that is worth replacing the
    /// last. A method that finds schedules one by one calls this after each.
    pub fn publish_best(&mut self) -> ControlFlow<()> {
        let method = self.candidates.last().map_or("", |last| last.method);
        if let Err(error) = self.try_to_publish() {
            self.trace.faults.push(format!("{method}: {error}"));
        }
        if self.is_finished {
            self.trace.ending = Ending::AtBound;
        } else if self.effort.is_over() {
            self.trace.ending = Ending::OutOfTime;
        }
        if self.is_over() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn try_to_publish(&mut self) -> Result<(), TargetError> {
        let Some(found) = self.best()? else { return Ok(()) };
        let (is_open, plan) = (found.leaves_sum_order_open, found.into_plan(&self.pricing));
        if !beats(plan.score, self.to_beat) {
            return Ok(());
        }
        let plan = match prove(plan) {
            Err(TargetError::SumOrder) if is_open => return Ok(()),
            proved => proved?,
        };
        (self.to_beat, self.is_finished) = (plan.score, is_finished(&plan));
        if let Some(on_better) = &mut self.on_better {
            on_better(plan);
        }
        Ok(())
    }
}
