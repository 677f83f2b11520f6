//! When the ranks meet to decide on the route of a class, and what they keep of it. In [`stages`] they
//! get a plan, load it, and race it.
//!
//! Each stage ends in a round of the meeting, in which a rank also tells of its failures. State
//! that a route depends on changes only after a round, and so on all ranks or on none.

mod budget;
mod cluster;
mod fleet;
mod legs;
mod machine;
mod memory;
mod node;
mod plans;
mod race;
mod ready;
mod session;
mod staged;
mod stages;
mod tie;
mod window;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use collsynth_model::{Kind, Rank};
use collsynth_runtime::Error;
use collsynth_runtime::cuda::{Gpu, is_done};
use rustc_hash::FxHashMap;

use self::budget::Budget;
use self::machine::Machine;
pub use self::memory::{AbortWords, Memory};
use self::plans::Offer;
pub use self::race::Times;
pub use self::ready::{Launch, Ready, launch};
use self::session::Stop;
pub use self::staged::warn_if_staged_in_vain;
use self::staged::{Staged, TiedGroups};
use self::stages::decide;
pub use self::tie::Tie;
use crate::call::{Call, Class};
use crate::chain::{Relaxed, capture_of};
use crate::comm::{Comm, Route, State};
use crate::meeting::{Meeting, poll_for};
use crate::process;

/// How long a rank waits for its stream, and then for its peers, before it takes NCCL for this
/// call. NCCL would not have waited, and the job may count on that.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(20);

/// A call whose class has no route yet.
pub struct Question {
    pub comm: Arc<Comm>,
    pub call: Call,
    pub class: Class,
    pub number: u64,
    /// Whether it is for the groups that the communicator is tied to. Those count their own calls.
    pub is_tied: bool,
}

/// What the ranks of a communicator, or of a tie, have set up together.
pub struct Team {
    meeting: Meeting,
    groups: usize,
    machine: Option<Machine>,
    pub memory: Option<Memory>,
    /// By collective, root and size.
    offers: FxHashMap<(Kind, Rank, u64), Offer>,
    budget: Budget,
    /// Whether a plan with legs has been kept, which a graph may then launch at any time.
    keeps_legs: bool,
    /// Meetings in a row that did not take place, and the call before which there is no other.
    misses: u32,
    next_try: u64,
}

impl Team {
    pub fn new(meeting: Meeting) -> Self {
        Self::of_groups(meeting, 1)
    }

    fn of_groups(meeting: Meeting, groups: usize) -> Self {
        Self {
            meeting,
            groups,
            machine: None,
            memory: None,
            offers: FxHashMap::default(),
            budget: Budget::default(),
            keeps_legs: false,
            misses: 0,
            next_try: 0,
        }
    }

    pub fn nodes(&self) -> Option<usize> {
        self.machine.as_ref().map(|machine| machine.nodes)
    }

    pub fn job_ranks(&self) -> Option<Vec<usize>> {
        self.machine.as_ref()?.job_ranks()
    }

    /// Whether the staged job has plans for ties. That is known once the ranks have met.
    #[inline]
    pub fn may_tie(&self) -> bool {
        self.machine.as_ref().and_then(|it| it.staged.as_ref()).is_some_and(|job| job.has_ties)
    }

    /// Those that the staged job ties for this class.
    pub fn tied_groups(&self, class: &Class) -> Option<TiedGroups> {
        let Staged::Tied(_, groups) = self.find_staged(class)? else { return None };
        Some(groups)
    }

    fn find_staged(&self, class: &Class) -> Option<Staged> {
        self.machine.as_ref()?.find_staged(class)
    }
}

/// Sorts items by the communicator that they are ranks of, in the order of first appearance.
pub fn by_communicator<T>(
    items: impl Iterator<Item = T>,
    comm_of: impl Fn(&T) -> &Comm,
) -> Vec<Vec<T>> {
    let mut all = Vec::<Vec<T>>::new();
    for item in items {
        let name = &comm_of(&item).identity.name;
        match all.iter_mut().find(|same| comm_of(&same[0]).identity.name == *name) {
            Some(same) => same.push(item),
            None => all.push(vec![item]),
        }
    }
    all
}

/// Decides what can be decided now. Each rank gets a thread, since ranks wait for each other and
/// their races must stay outside the caller's group.
///
/// # Safety
/// The calls keep NCCL's rules.
#[cold]
pub unsafe fn answer(questions: &[Question]) {
    let due = questions.iter().filter(|question| unsafe { is_due(question) });
    for same in by_communicator(due, |question| &question.comm) {
        let mut ranks: Vec<_> = same.iter().map(|question| question.comm.identity.rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        std::thread::scope(|scope| {
            for rank in ranks {
                let own = same.iter().copied().filter(move |q| q.comm.identity.rank == rank);
                let in_turn = own.clone();
                let work = move || {
                    crate::exports::enter(|| {
                        in_turn.for_each(meet);
                        0
                    })
                };
                if std::thread::Builder::new()
                    .name("collsynth".into())
                    .spawn_scoped(scope, work)
                    .is_err()
                {
                    own.for_each(put_off);
                }
            }
        });
    }
}

/// This rank cannot meet for this call, so all take NCCL.
pub fn put_off(question: &Question) {
    miss(question, "its group holds calls that only NCCL can take");
}

fn miss(Question { comm, class, number, is_tied, .. }: &Question, reason: &'static str) {
    let mut state = comm.lock();
    state.route(*class).reason = reason.into();
    if let Some(team) = state.team_of(*is_tied).filter(|team| *number >= team.next_try) {
        team.meeting.cancel(*number);
        team.misses += 1;
        team.next_try = number + 4u64.pow(team.misses.min(16) - 1);
    }
}

/// The hub ends with its process, which may be no rank of this communicator.
const MISSED: &str = "a rank was late for the race, or a process of the job has ended";

/// Waits for the work before the call, which would disturb the race.
unsafe fn is_due(question: &Question) -> bool {
    let Question { comm, call, class, number, is_tied } = question;
    let mut state = comm.lock();
    if state.team_of(*is_tied).is_none_or(|team| *number < team.next_try) {
        state.route(*class).reason = MISSED.into();
        return false;
    }
    // The meeting reports a GPU that cannot be used.
    let Ok(gpu) = gpu_of(comm) else { return true };
    let (Ok(_current), _relaxed) = (gpu.select(), Relaxed::new(gpu)) else { return true };
    if unsafe { is_captured(comm, call) } {
        state.route(*class).reason = "first seen under graph capture".into();
        return false;
    }
    let is_idle = poll_for(ARRIVAL_PATIENCE, || {
        let is_drained = is_done(unsafe { gpu.driver.query_stream(call.stream) }).unwrap_or(true);
        comm.is_stopped()
            || is_drained && state.memory().is_none_or(|memory| memory.chain.is_idle())
    });
    drop(state);
    if !is_idle {
        miss(question, MISSED);
    }
    is_idle
}

/// # Safety
/// The call keeps NCCL's rules.
pub unsafe fn is_captured(comm: &Comm, call: &Call) -> bool {
    let capture =
        |gpu: &Gpu| gpu.select().and_then(|_current| unsafe { capture_of(gpu, call.stream) });
    gpu_of(comm).is_ok_and(|gpu| matches!(capture(gpu), Ok(Some(_))))
}

fn gpu_of(comm: &Comm) -> Result<&'static Gpu, String> {
    let gpus = Gpu::all().map_err(|error| match error {
        Error::NoGpu(reason) => reason,
        other => other.to_string(),
    })?;
    gpus.get(comm.identity.device).ok_or_else(|| "the driver does not have NCCL's GPU".into())
}

fn meet(question: &Question) {
    let Question { comm, class, number, is_tied, .. } = question;
    let mut state = comm.lock();
    // An earlier call of the same group may have settled this.
    let is_ours = *is_tied || state.barred().is_none() && !state.is_tied(*class);
    if !is_ours || state.route(*class).is_decided {
        return;
    }
    // A tie's plans are staged for its groups' own communicators.
    let staged = state.team.as_ref().filter(|_| *is_tied).and_then(|own| own.find_staged(class));
    let Some(team) = state.team_of(*is_tied).filter(|team| *number >= team.next_try) else {
        state.route(*class).reason = MISSED.into();
        return;
    };
    let outcome = catch_unwind(AssertUnwindSafe(|| decide(team, question, staged)))
        .unwrap_or(Err(Stop::Missed));
    if !matches!(outcome, Err(Stop::Missed)) {
        team.misses = 0;
    }
    match (&outcome, &mut team.memory) {
        (Ok(Some(Route { plan: Some(plan), .. })), _) => team.keeps_legs |= plan.legs().is_some(),
        (Err(Stop::Missed | Stop::Communicator(_)), Some(memory)) if !team.keeps_legs => {
            memory.abort_wires(comm)
        }
        _ => {}
    }
    let speaks = team.meeting.rank == 0;
    match outcome {
        Ok(route) => route.into_iter().for_each(|route| keep(&mut state, class, route)),
        Err(Stop::Missed) => {
            drop(state);
            miss(question, MISSED);
        }
        Err(Stop::Class(cause)) => {
            process::warn(&cause, speaks);
            keep(&mut state, class, Route { reason: cause.into(), ..Route::default() });
        }
        Err(Stop::Communicator(cause)) => {
            process::warn(&cause, speaks);
            state.route(*class).reason = cause.clone().into();
            match state.tie.as_mut().filter(|_| *is_tied) {
                Some(tie) => tie.barred = Some(cause),
                None => state.bar(cause),
            }
        }
    }
}

fn keep(state: &mut State, class: &Class, decided: Route) {
    state.is_chained |= decided.plan.is_some();
    let route = state.route(*class);
    // A class that gets a plan keeps the reason for which its first calls did not.
    let reason = if decided.plan.is_some() { route.reason.clone() } else { decided.reason };
    *route =
        Route { is_decided: true, is_tied: route.is_tied, reason, tally: route.tally, ..decided };
}
