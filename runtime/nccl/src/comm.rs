//! Our state for one of the job's communicators: the route that each class of calls takes.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::time::Duration;

use collsynth_model::Rank;
use collsynth_runtime::cuda::Handle;
use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::call::{Call, Class};
use crate::chain::Chain;
use crate::decide::{self, AbortWords, Launch, Memory, Ready, Team, Tie, Times};
use crate::hub::Hub;
use crate::meeting::{Meeting, poll, poll_for};
use crate::process::{self, lock};
use crate::real::{CUDA_ERROR, SUCCESS, Status};
use crate::report::{self, Tally};
use crate::wires::Wires;
use crate::{agent, ban};

static COMMS: RwLock<FxHashMap<Handle, Arc<Comm>>> =
    RwLock::new(FxHashMap::with_hasher(FxBuildHasher));

pub struct Identity {
    pub handle: Handle,
    /// The same on all ranks, and on no other communicator.
    pub name: String,
    pub rank: Rank,
    pub ranks: usize,
    /// CUDA's ordinal.
    pub device: usize,
    pub heritage: Heritage,
}

/// What a child has from its parent, unless it has a config of its own.
#[derive(Clone, Default)]
pub struct Heritage {
    /// What the job allows NCCL.
    pub most_blocks: Option<usize>,
    pub shares_on_split: bool,
    pub shares_on_shrink: bool,
    /// Ranks that share NCCL's resources have the same, since an abort of one ends them all.
    pub family: Arc<()>,
    pub hub: Option<Hub>,
}

pub struct Comm {
    pub identity: Identity,
    /// Its own plans and those of its tie are in one order.
    pub chain: OnceLock<Arc<Chain>>,
    /// How many of its size this process made before it for this GPU.
    pub birth: u32,
    /// How the groups that it is tied to have broken their promise. A job may keep the text.
    pub breach: OnceLock<&'static CStr>,
    // These four serve a thread that aborts while another holds the state.
    stopped: AtomicBool,
    aborted: AtomicBool,
    pub abort_words: OnceLock<AbortWords>,
    pub wires: Wires,
    children: Mutex<FxHashMap<String, u32>>,
    state: Mutex<State>,
}

pub struct State {
    /// The collectives so far, which is the same number on all ranks.
    pub calls: u64,
    /// Why every call goes to NCCL.
    barred: Option<String>,
    pub routes: FxHashMap<Class, Route>,
    pub team: Option<Team>,
    /// Its calls need neither `team` nor that to be unbarred, so that no group leaves the others waiting.
    pub tie: Option<Tie>,
    /// The call before which there is no other try to form it.
    pub next_tie: u64,
    /// From the first plan that is kept. Until then NCCL's calls need no chain.
    pub is_chained: bool,
}

#[derive(Default)]
pub struct Route {
    pub is_decided: bool,
    /// Whether it is for a tie to decide. `None` until the staged job has been asked.
    pub is_tied: Option<bool>,
    /// `None` for NCCL.
    pub plan: Option<Arc<Ready>>,
    /// Why calls went to NCCL, if any did.
    pub reason: Cow<'static, str>,
    pub plan_id: Option<String>,
    pub times: Option<Times>,
    pub tally: Tally,
}

pub fn register(identity: Identity, meeting: Result<Meeting, String>) {
    static BIRTHS: Mutex<BTreeMap<(usize, usize), u32>> = Mutex::new(BTreeMap::new());
    let birth = *lock(&BIRTHS)
        .entry((identity.ranks, identity.device))
        .and_modify(|n| *n += 1)
        .or_default();
    agent::start_reporting(&identity.name);
    let barred = meeting.as_ref().err().cloned();
    let team = meeting.ok().map(Team::new);
    let state = State {
        calls: 0,
        barred,
        routes: FxHashMap::default(),
        team,
        tie: None,
        next_tie: 0,
        is_chained: false,
    };
    let comm = Comm {
        identity,
        chain: OnceLock::new(),
        birth,
        breach: OnceLock::new(),
        stopped: false.into(),
        aborted: false.into(),
        abort_words: OnceLock::new(),
        wires: Wires::default(),
        children: Mutex::default(),
        state: state.into(),
    };
    COMMS.write().unwrap_or_else(PoisonError::into_inner).insert(comm.identity.handle, comm.into());
}

#[inline]
pub fn find(handle: Handle) -> Option<Arc<Comm>> {
    COMMS.read().unwrap_or_else(PoisonError::into_inner).get(&handle).cloned()
}

pub fn all() -> Vec<Arc<Comm>> {
    COMMS.read().unwrap_or_else(PoisonError::into_inner).values().cloned().collect()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Finalize,
    Revoke,
    Destroy,
    Abort,
}

/// What must come before NCCL's side of an ending.
pub fn begin_ending(handle: Handle, ending: Ending) -> Option<Arc<Comm>> {
    let comm = find(handle)?;
    if ending == Ending::Abort {
        comm.aborted.store(true, SeqCst);
    }
    if matches!(ending, Ending::Abort | Ending::Revoke) {
        comm.stop();
    }
    if matches!(ending, Ending::Abort | Ending::Destroy) {
        COMMS.write().unwrap_or_else(PoisonError::into_inner).remove(&handle);
    }
    Some(comm)
}

impl Comm {
    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    /// Gives up after a second, since the thread that has the lock may be stuck in NCCL.
    pub fn try_lock(&self) -> Option<MutexGuard<'_, State>> {
        self.lock_within(Duration::from_secs(1))
    }

    pub fn lock_within(&self, patience: Duration) -> Option<MutexGuard<'_, State>> {
        let mut state = None;
        poll_for(patience, || {
            state = self.state.try_lock().ok();
            state.is_some()
        });
        state
    }

    /// A name for the next child of this sort, on which all ranks that make it agree.
    pub fn next_child(&self, sort: &str) -> String {
        let number = *lock(&self.children).entry(sort.into()).and_modify(|n| *n += 1).or_default();
        format!("{} {sort} {number}", self.identity.name)
    }

    /// Ends the family's kernels and waits. NCCL answers all later calls.
    pub fn stop(&self) {
        let mut family = all();
        family
            .retain(|it| Arc::ptr_eq(&it.identity.heritage.family, &self.identity.heritage.family));
        for comm in &family {
            comm.stopped.store(true, SeqCst);
            if let Some(words) = comm.abort_words.get() {
                words.abort();
            }
        }
        for comm in family {
            // A race or a launch may be about to call NCCL. It sees the flag within this time.
            drop(comm.try_lock());
            comm.wires.abort(|_| true);
        }
    }

    #[inline]
    pub fn is_stopped(&self) -> bool {
        self.stopped.load(SeqCst)
    }

    /// NCCL may then have freed the handle.
    #[inline]
    pub fn is_aborted(&self) -> bool {
        self.aborted.load(SeqCst)
    }

    /// What must come after NCCL's side of an ending.
    pub fn finish_ending(&self, ending: Ending) {
        let mut state = self.lock();
        if ending != Ending::Abort {
            poll(|| state.memory().is_none_or(|memory| memory.chain.is_idle()).then_some(()));
        }
        if ending == Ending::Finalize {
            self.wires.finalize();
        }
        if matches!(ending, Ending::Finalize | Ending::Revoke) {
            return state.bar("the communicator was ended".into());
        }
        report::keep(&self.identity, &state);
        agent::count_calls(&self.identity, &mut state);
        self.wires.end();
        let teams = [state.team.take(), state.tie.take().map(|tie| tie.team)];
        for memory in teams.map(|team| team?.memory).into_iter().flatten() {
            // Freeing waits for the whole GPU, on which another communicator may still hang.
            memory.retire(ending == Ending::Destroy);
        }
        drop(state);
        report::write();
    }
}

impl State {
    /// Only for a cause that all ranks have at the same call.
    pub fn bar(&mut self, reason: String) {
        self.barred.get_or_insert(reason);
    }

    pub fn barred(&self) -> Option<&str> {
        self.barred.as_deref()
    }

    /// Its own, or else its tie's. They have the same GPU and the same chain.
    pub fn memory(&self) -> Option<&Memory> {
        self.memory_of(false).or(self.memory_of(true))
    }

    #[inline]
    fn memory_of(&self, is_tied: bool) -> Option<&Memory> {
        if is_tied { &self.tie.as_ref()?.team } else { self.team.as_ref()? }.memory.as_ref()
    }

    pub fn team_of(&mut self, is_tied: bool) -> Option<&mut Team> {
        if is_tied { Some(&mut self.tie.as_mut()?.team) } else { self.team.as_mut() }
    }

    /// All tied groups give the same answer, once each has met.
    #[inline]
    pub fn is_tied(&mut self, class: Class) -> bool {
        self.team.as_ref().is_some_and(Team::may_tie)
            && self.route(class).is_tied.unwrap_or_else(|| {
                let is_tied =
                    self.team.as_ref().and_then(|team| team.tied_groups(&class)).is_some();
                *self.route(class).is_tied.insert(is_tied)
            })
    }

    pub fn route(&mut self, class: Class) -> &mut Route {
        self.routes.entry(class).or_insert_with(|| match class.refusal {
            Some(refusal) => {
                Route { is_decided: true, reason: refusal.reason().into(), ..Route::default() }
            }
            None => Route::default(),
        })
    }

    /// Counts a call. Returns its number if the ranks have yet to decide on its class.
    #[inline]
    pub fn number(&mut self, class: Class) -> Option<u64> {
        self.calls += 1;
        (self.barred.is_none() && !self.route(class).is_decided && !self.is_tied(class))
            .then_some(self.calls)
    }

    /// The plan that a call takes, if any. This goes into the report. A tie's plan needs the call to
    /// be `in_step` with the other groups'.
    #[inline]
    pub fn choose(
        &mut self,
        comm: &Comm,
        class: Class,
        call: &Call,
        in_step: bool,
    ) -> Option<Arc<Ready>> {
        let is_unbarred = self.barred.is_none();
        let is_open =
            |plan: &Ready| !comm.is_stopped() && if plan.is_tied { in_step } else { is_unbarred };
        let route = self.route(class);
        let mut plan = route.plan.as_ref().filter(|plan| is_open(plan)).cloned();
        if plan.take_if(|plan| !plan.permit.take()).is_some() {
            route.reason = ban::REASON.into();
        }
        route.tally.add(call.size(comm.identity.ranks), plan.is_some());
        plan
    }

    #[inline]
    pub fn launch<'a>(
        &'a self,
        comm: &'a Comm,
        plan: &'a Ready,
        call: &'a Call,
    ) -> Option<Launch<'a>> {
        Some(Launch { comm, memory: self.memory_of(plan.is_tied)?, plan, call, is_racing: false })
    }

    /// Before NCCL queues a kernel. If CUDA refuses the stream, NCCL will say so itself.
    #[inline]
    pub unsafe fn before_nccl(&self, stream: Handle) -> Option<Link> {
        let memory = if self.is_chained { self.memory() } else { None }?;
        let _current = memory.gpu.select().ok()?;
        Some(Link { stream, capture: unsafe { memory.chain.wait(stream) }.ok()? })
    }

    #[inline]
    pub unsafe fn after_nccl(&self, link: Link) {
        if let Some(memory) = self.memory()
            && let Ok(_current) = memory.gpu.select()
        {
            let _ = unsafe { memory.chain.record(link.stream, link.capture) };
        }
    }
}

/// Queues a call on each of the ranks of one communicator that this thread drives.
///
/// # Safety
/// As NCCL documents for the calls. NCCL has no group open on this thread, if they have legs.
#[inline]
pub unsafe fn launch(launches: Option<&[Launch]>) -> Status {
    match launches.map(|launches| unsafe { decide::launch(launches) }) {
        Some(Ok(())) => SUCCESS,
        Some(Err(error)) => {
            process::say(&format!("collsynth: error: {error}\n"));
            CUDA_ERROR
        }
        None => CUDA_ERROR,
    }
}

/// A kernel of NCCL's that is to join the chain.
pub struct Link {
    stream: Handle,
    capture: Option<u64>,
}
