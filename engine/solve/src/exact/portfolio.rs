//! Gives each solver its turn, with four times the work at each level, until one settles the
//! instance. The order and the amounts are fixed, so the same seed gives the same algorithm.

use collsynth_model::{Schedule, Transfer};
use itertools::Itertools;

use super::copies::{Copies, played_backwards};
use super::flow::{self, Horizon};
use super::instance::{Algorithm, Instance, Verdict};
use super::search::{Search, Solver, Turn};
use super::task::{ExactError, Form, MAX_STEPS, Summing, Task};
use super::{compose, encode, milp, reroute, smt};

/// Work at this level outlasts any budget.
const LAST_LEVEL: u32 = 15;

const REROUTING: &str = "rerouting";

/// Transfers, and the name of the method that found them.
pub type Found = (Vec<Transfer>, &'static str);

/// An algorithm with as few steps as could be found.
#[derive(Clone, Debug, PartialEq)]
pub struct Shortest {
    pub algorithm: Algorithm,
    /// Whether every smaller number of steps was refuted.
    pub proved: bool,
}

/// An instance, and how far the work on it has come.
pub struct Attempt {
    instance: Instance,
    next_level: u32,
    /// For each form of the task, why it has no algorithm.
    refuted: Vec<Option<String>>,
}

impl Attempt {
    pub fn new(task: &Task, instance: Instance) -> Self {
        Self { instance, next_level: 0, refuted: vec![None; task.forms.len()] }
    }

    /// Runs the levels up to `level` that have not run yet.
    pub fn work_up_to(&mut self, level: u32, task: &Task, search: &Search) -> Verdict {
        let instance = &self.instance;
        while self.next_level <= level && self.refuted.contains(&None) {
            // Level 0 has the bounds, which are worth their time even after the deadline.
            if self.next_level > 0 && search.is_over() {
                break;
            }
            let turn = search.at_level(self.next_level);
            let forms = task.forms.iter().zip(&mut self.refuted);
            for (form, refuted) in forms.filter(|(_, refuted)| refuted.is_none()) {
                match solve_form(task, form, instance, turn) {
                    Verdict::Sat((mut transfers, method)) => {
                        transfers.sort_unstable();
                        let rounds = instance.rounds_for(&task.network, &transfers);
                        let (collective, chunks) = (form.collective.clone(), instance.chunks);
                        let schedule = Schedule { collective, chunks, transfers };
                        return Verdict::Sat(Algorithm { schedule, rounds, method });
                    }
                    Verdict::Unsat(reason) => *refuted = Some(reason),
                    Verdict::Unknown => {}
                }
            }
            self.next_level += 1;
        }
        match self.refuted.iter().cloned().collect::<Option<Vec<_>>>() {
            Some(reasons) => Verdict::Unsat(
                reasons.iter().dedup().join("; and with one running sum per chunk, "),
            ),
            None => Verdict::Unknown,
        }
    }
}

impl Task {
    pub fn solve(&self, instance: Instance, search: &Search) -> Result<Verdict, ExactError> {
        self.check(&instance)?;
        Ok(Attempt::new(self, instance).work_up_to(LAST_LEVEL, self, search))
    }

    /// The fewest steps within `rounds` or, without that, with one round for each step. The steps
    /// and rounds of `like` are not read.
    pub fn solve_least_steps(
        &self,
        like: Instance,
        rounds: Option<u32>,
        search: &Search,
    ) -> Result<Verdict<Shortest>, ExactError> {
        let with_steps = |steps| Instance { steps, rounds: rounds.unwrap_or(steps), ..like };
        self.check(&with_steps(1))?;
        let most = rounds.map_or(MAX_STEPS, |rounds| rounds.min(MAX_STEPS));
        let mut attempts: Vec<Attempt> = Vec::new();
        let mut best: Option<Algorithm> = None;
        let mut reason = String::new();
        // The attempts below this number of steps are all refuted.
        let mut least = 1;
        for level in 0..=LAST_LEVEL {
            let end = best.as_ref().map_or(most + 1, |best| best.rounds.len() as u32);
            let (first, mut open) = (least, 0);
            for steps in first..end {
                if attempts.len() < steps as usize {
                    attempts.push(Attempt::new(self, with_steps(steps)));
                }
                match attempts[steps as usize - 1].work_up_to(level, self, search) {
                    Verdict::Sat(algorithm) => {
                        best = Some(algorithm);
                        break;
                    }
                    Verdict::Unsat(why) if steps == least => (least, reason) = (steps + 1, why),
                    Verdict::Unsat(_) => {}
                    Verdict::Unknown => open += 1,
                }
                // More steps are easier, but where nothing is found they must not take all the time.
                if open > least + 2 * self.steps_bound() || (open > 0 && search.is_over()) {
                    break;
                }
            }
            if open == 0 || search.is_over() {
                break;
            }
        }
        // With one round for each step, steps beyond a pipeline's length bring no bandwidth.
        let pipeline_is_full = rounds.is_none() && self.is_short_of_bandwidth(&with_steps(most));
        Ok(match best {
            Some(algorithm) => {
                let proved = least == algorithm.rounds.len() as u32;
                Verdict::Sat(Shortest { algorithm, proved })
            }
            None if least > most && (rounds == Some(most) || pipeline_is_full) => {
                Verdict::Unsat(format!("no number of steps will do: {reason}"))
            }
            None => Verdict::Unknown,
        })
    }

    fn is_short_of_bandwidth(&self, instance: &Instance) -> bool {
        instance.pipeline.is_some() && self.forms.iter().all(|form| overloads(form, instance))
    }
}

fn overloads(form: &Form, instance: &Instance) -> bool {
    let rounds = form.bottleneck.rounds() * u64::from(instance.chunks);
    rounds > u64::from(instance.usable_rounds()).into()
}

fn solve_form(task: &Task, form: &Form, instance: &Instance, turn: Turn) -> Verdict<Found> {
    let solver = turn.search.solver;
    if task.farthest.hops == 0 {
        return Verdict::Sat((Vec::new(), solver.name()));
    }
    if solver == Solver::Portfolio && task.farthest.hops > instance.steps {
        let super::bounds::Farthest { hops, from, to } = task.farthest;
        let reason = format!("data must go from GPU {from} to GPU {to}, which takes {hops} steps");
        return Verdict::Unsat(reason);
    }
    if solver == Solver::Portfolio && overloads(form, instance) {
        return Verdict::Unsat(form.bottleneck.explain(instance.chunks));
    }
    let Some(copies) = task.copies(form, instance.chunks) else {
        return solve_sums(task, form, instance, turn);
    };
    let forwards = |transfers| match form.summing {
        Summing::Sums => played_backwards(transfers, instance.steps),
        _ => transfers,
    };
    let fits = |transfers: &[Transfer]| {
        instance.scratch.is_none() || form.fits_scratch(instance, &forwards(transfers.to_vec()))
    };
    solve_copies(task, &copies, instance, turn, &fits)
        .map(|(transfers, method)| (forwards(transfers), method))
}

fn solve_sums(task: &Task, form: &Form, instance: &Instance, turn: Turn) -> Verdict<Found> {
    if form.summing == Summing::SharedSums
        && let Some(found) = compose::search(task, form, instance, turn)
    {
        return Verdict::Sat(found);
    }
    let encoded = |max_terms| encode::sums(&task.network, &form.addresses, instance, max_terms);
    let by_smt = |turn| {
        let verdict = encode::solve(encoded(smt::MAX_TERMS), smt::solve, turn);
        verdict.map(|transfers| (transfers, Solver::Smt.name()))
    };
    match turn.search.solver {
        Solver::Portfolio => turn.lowered_by(1).map_or(Verdict::Unknown, by_smt),
        Solver::Smt => by_smt(turn),
        Solver::Milp => encode::solve(encoded(milp::MAX_TERMS), milp::solve, turn)
            .map(|transfers| (transfers, Solver::Milp.name())),
    }
}

/// One level's work. `fits` judges what the solvers that do not know of the scratch limit find.
pub fn solve_copies(
    task: &Task,
    copies: &Copies,
    instance: &Instance,
    turn: Turn,
    fits: &dyn Fn(&[Transfer]) -> bool,
) -> Verdict<Found> {
    if copies.moving().next().is_none() {
        return Verdict::Sat((Vec::new(), turn.search.solver.name()));
    }
    let quotient = task.symmetry().quotient(copies);
    let unlimited = Instance { scratch: None, ..*instance };
    let accept = |transfers: Option<Vec<Transfer>>, method| {
        let transfers = transfers.filter(|transfers| fits(transfers));
        transfers.map_or(Verdict::Unknown, |transfers| Verdict::Sat((transfers, method)))
    };
    let on_quotient = |method, find: &dyn Fn(&Copies) -> Option<Vec<Transfer>>| {
        let unfolded = quotient.as_ref().and_then(|q| Some(q.unfold(find(&q.copies)?)));
        accept(unfolded, method)
    };
    let (milp_name, smt_name) = (Solver::Milp.name(), Solver::Smt.name());
    let milp_on_quotient = |turn| on_quotient(milp_name, &|q| by_milp(q, &unlimited, turn).found());
    let milp_on_whole = |turn| by_milp(copies, instance, turn).map(|found| (found, milp_name));
    let smt_on_whole = |turn| {
        let encoding = encode::copies(copies, instance, smt::MAX_TERMS);
        encode::solve(encoding, smt::solve, turn).map(|found| (found, smt_name))
    };
    let relaxation = || {
        let smallest = quotient.as_ref().map_or(copies, |quotient| &quotient.copies);
        match flow::least_rounds(smallest, Horizon::Of(instance), turn) {
            Some(rounds) if rounds > u64::from(instance.rounds).into() => Verdict::Unsat(format!(
                "even if chunks could be split, these steps would take {rounds} rounds \
                 (linear programming bound)"
            )),
            _ => Verdict::Unknown,
        }
    };
    let from_level = |first, solve: &dyn Fn(Turn) -> Verdict<Found>| {
        turn.lowered_by(first).map_or(Verdict::Unknown, solve)
    };
    match turn.search.solver {
        Solver::Smt => smt_on_whole(turn),
        Solver::Milp => milp_on_quotient(turn).or_else(|| milp_on_whole(turn)),
        Solver::Portfolio => (if turn.level == 1 { relaxation() } else { Verdict::Unknown })
            .or_else(|| on_quotient(REROUTING, &|q| reroute::search(q, instance, turn)))
            .or_else(|| accept(reroute::search(copies, instance, turn), REROUTING))
            .or_else(|| from_level(1, &milp_on_quotient))
            .or_else(|| from_level(2, &smt_on_whole))
            .or_else(|| from_level(if is_flow(copies, instance) { 1 } else { 3 }, &milp_on_whole)),
    }
}

fn is_flow(copies: &Copies, instance: &Instance) -> bool {
    instance.scratch.is_none() && copies.moving().all(|demand| demand.receivers().len() == 1)
}

fn by_milp(copies: &Copies, instance: &Instance, turn: Turn) -> Verdict<Vec<Transfer>> {
    let encoding = if is_flow(copies, instance) {
        flow::encode(copies, instance)
    } else {
        encode::copies(copies, instance, milp::MAX_TERMS)
    };
    encode::solve(encoding, milp::solve, turn)
}
