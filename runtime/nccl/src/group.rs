//! Holds a thread's calls until its group ends, and then sends each on its route.
//!
//! One thread may drive several GPUs, so nothing here waits for a peer before the outermost end.
//! The unsafe functions need calls that keep NCCL's rules.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;

use collsynth_runtime::cuda::Handle;
use itertools::Itertools;

use crate::call::{Call, Class, Message, Refusal};
use crate::comm::{self, Comm, Ending};
use crate::decide::{self, Question, Ready};
use crate::lockstep;
use crate::real::{INTERNAL_ERROR, SUCCESS, Status, nccl};
use crate::roll_call::RollCall;

const LEGACY_STREAM: Handle = 1;
const THREADS_OWN_STREAM: Handle = 2;

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
    /// Never dropped, since a job may still call NCCL from its own destructors.
    static OPEN: RefCell<ManuallyDrop<Option<Group>>> = const { RefCell::new(ManuallyDrop::new(None)) };
}

#[derive(Clone, Copy)]
pub enum Operation {
    Collective(Call),
    Message(Message),
}

impl Operation {
    fn comm_and_stream(&self) -> (Handle, Handle) {
        match self {
            Self::Collective(call) => (call.comm, call.stream),
            Self::Message(message) => (message.comm, message.stream),
        }
    }

    unsafe fn on_nccl(&self) -> Status {
        match self {
            Self::Collective(call) => unsafe { call.on_nccl() },
            Self::Message(message) => unsafe { message.on_nccl() },
        }
    }
}

#[derive(Default)]
pub struct Group {
    held: Vec<Operation>,
    /// Those that have been routed there, and not yet passed on.
    for_nccl: Vec<Operation>,
    /// Whether NCCL has been given a call. A race could then no longer use its communicator.
    has_reached_nccl: bool,
    /// In the order of their first calls.
    members: Vec<Member>,
    failure: Option<Status>,
    pub roll_calls: Vec<RollCall>,
    pub endings: Vec<(Arc<Comm>, Ending)>,
}

/// One communicator's share of a group.
struct Member {
    handle: Handle,
    /// `None` for one that we leave alone.
    comm: Option<Arc<Comm>>,
    launches: Vec<(Arc<Ready>, Call)>,
    streams_on_nccl: Vec<Handle>,
}

impl Member {
    /// NCCL's calls of a group wait for all its streams, and all of those wait for the calls. So
    /// where we launch, every stream joins the chain before our first kernel and after the last.
    unsafe fn join_streams(&self) {
        let Some(comm) = self.comm.as_ref().filter(|_| !self.launches.is_empty()) else { return };
        let ours = self.launches.iter().map(|(_, call)| call.stream);
        let streams = ours.chain(self.streams_on_nccl.iter().copied());
        if !streams.clone().all_equal() {
            let state = comm.lock();
            for stream in streams.unique() {
                if let Some(link) = unsafe { state.before_nccl(stream) } {
                    unsafe { state.after_nccl(link) };
                }
            }
        }
    }
}

fn in_open_group<T>(action: impl FnOnce(&mut Group) -> T) -> T {
    OPEN.with_borrow_mut(|group| action(group.get_or_insert_default()))
}

#[inline]
pub unsafe fn submit(operation: Operation) -> Status {
    match operation {
        _ if DEPTH.get() == 0 => unsafe { issue_alone(operation) },
        Operation::Collective(call) if call.has_own_operator() => in_open_group(|group| {
            group.held.push(operation);
            unsafe { group.route_now() };
            group.failure.unwrap_or(SUCCESS)
        }),
        _ => {
            in_open_group(|group| group.held.push(operation));
            SUCCESS
        }
    }
}

/// What a group of one call would do, without its bookkeeping.
#[inline]
unsafe fn issue_alone(operation: Operation) -> Status {
    let (handle, stream) = operation.comm_and_stream();
    let Some(comm) = comm::find(handle) else { return unsafe { operation.on_nccl() } };
    let mut state = comm.lock();
    if let Operation::Collective(call) = operation {
        let class = call.class(comm.identity.ranks);
        if let Some(number) = state.number(class) {
            drop(state);
            unsafe {
                decide::answer(&[Question {
                    comm: comm.clone(),
                    call,
                    class,
                    number,
                    is_tied: false,
                }])
            };
            state = comm.lock();
        }
        let mut in_step = false;
        if state.is_tied(class) {
            drop(state);
            in_step = match unsafe { lockstep::join(&comm, &call, true) } {
                Ok(in_step) => in_step,
                Err(status) => return status,
            };
            state = comm.lock();
        }
        if let Some(plan) = state.choose(&comm, class, &call, in_step) {
            let launch = state.launch(&comm, &plan, &call);
            return unsafe { comm::launch(launch.as_ref().map(std::slice::from_ref)) };
        }
    }
    // Aborted while we waited for the peers. NCCL would have queued the call, and then dropped it.
    if comm.is_aborted() {
        return SUCCESS;
    }
    unsafe {
        let link = state.before_nccl(stream);
        let status = operation.on_nccl();
        if let Some(link) = link {
            state.after_nccl(link);
        }
        status
    }
}

/// Makes a call that cannot wait for the end of the group, and notes what must follow it.
pub unsafe fn with(real: impl FnOnce() -> Status, note: impl FnOnce(&mut Group)) -> Status {
    if DEPTH.get() == 0 {
        let mut group = Group::default();
        note(&mut group);
        return unsafe { group.finish(real) };
    }
    in_open_group(|group| {
        unsafe { group.route_now() };
        note(group);
    });
    real()
}

/// An operation that only NCCL can do.
pub unsafe fn pass_on(handle: Handle, stream: Handle, real: impl FnOnce() -> Status) -> Status {
    unsafe { with(real, |group| group.member(handle).streams_on_nccl.push(stream)) }
}

pub unsafe fn pass_on_with_config(call: Call, real: impl FnOnce() -> Status) -> Status {
    if let Some(comm) = comm::find(call.comm) {
        let class = Class { refusal: Some(Refusal::Config), ..call.class(comm.identity.ranks) };
        comm.lock().choose(&comm, class, &call, false);
    }
    unsafe { pass_on(call.comm, call.stream, real) }
}

pub fn start(real: impl FnOnce() -> Status) -> Status {
    let status = real();
    DEPTH.set(DEPTH.get() + u32::from(status == SUCCESS));
    status
}

fn close() -> Option<Group> {
    let depth = DEPTH.replace(DEPTH.get().saturating_sub(1));
    (depth == 1).then(|| OPEN.with_borrow_mut(|group| group.take()))?
}

pub unsafe fn end(real: impl FnOnce() -> Status) -> Status {
    let Some(mut group) = close() else { return real() };
    unsafe {
        group.route();
        group.finish(real)
    }
}

/// NCCL estimates the calls, and runs none.
pub unsafe fn simulate_end(real: impl FnOnce() -> Status) -> Status {
    for operation in close().iter().flat_map(|group| &group.held) {
        unsafe { operation.on_nccl() };
    }
    real()
}

impl Group {
    fn member(&mut self, handle: Handle) -> &mut Member {
        let place =
            self.members.iter().position(|member| member.handle == handle).unwrap_or_else(|| {
                self.members.push(Member {
                    handle,
                    comm: comm::find(handle),
                    launches: Vec::new(),
                    streams_on_nccl: Vec::new(),
                });
                self.members.len() - 1
            });
        &mut self.members[place]
    }

    fn note(&mut self, status: Status) {
        self.failure = self.failure.or((status != SUCCESS).then_some(status));
    }

    unsafe fn route_now(&mut self) {
        self.has_reached_nccl = true;
        unsafe {
            self.route();
            self.pass_to_nccl();
        }
    }

    unsafe fn pass_to_nccl(&mut self) {
        for operation in std::mem::take(&mut self.for_nccl) {
            let comm = self.member(operation.comm_and_stream().0).comm.as_ref();
            if comm.is_none_or(|comm| !comm.is_aborted()) {
                self.note(unsafe { operation.on_nccl() });
            }
        }
    }

    /// Sorts the held calls into NCCL's and ours.
    unsafe fn route(&mut self) {
        let (held, mut questions) = (std::mem::take(&mut self.held), Vec::new());
        for operation in &held {
            let member = self.member(operation.comm_and_stream().0);
            if let (Operation::Collective(call), Some(comm)) = (*operation, &member.comm) {
                let class = call.class(comm.identity.ranks);
                let number = comm.lock().number(class);
                questions.extend(number.map(|number| Question {
                    comm: comm.clone(),
                    call,
                    class,
                    number,
                    is_tied: false,
                }));
            }
        }
        if self.has_reached_nccl {
            questions.iter().for_each(decide::put_off);
        } else if !questions.is_empty() {
            unsafe { decide::answer(&questions) };
        }
        for operation in held {
            let status = unsafe { self.sort(operation) }.err();
            self.note(status.unwrap_or(SUCCESS));
        }
    }

    unsafe fn sort(&mut self, operation: Operation) -> Result<(), Status> {
        let ((handle, stream), can_meet) = (operation.comm_and_stream(), !self.has_reached_nccl);
        let member = self.member(handle);
        if let (Operation::Collective(call), Some(comm)) = (operation, &member.comm) {
            let class = call.class(comm.identity.ranks);
            let in_step = unsafe { lockstep::join(comm, &call, can_meet) }?;
            if let Some(plan) = comm.lock().choose(comm, class, &call, in_step) {
                member.launches.push((plan, call));
                return Ok(());
            }
        }
        if member.comm.as_ref().is_none_or(|comm| !comm.is_aborted()) {
            member.streams_on_nccl.push(stream);
            self.for_nccl.push(operation);
        }
        Ok(())
    }

    /// Launches our kernels, and then has NCCL launch its own in `real`. Any order that depended on
    /// this thread's communicators or messages could differ from a peer's.
    unsafe fn finish(mut self, real: impl FnOnce() -> Status) -> Status {
        self.members.iter().for_each(|member| unsafe { member.join_streams() });
        unsafe {
            self.launch();
            self.pass_to_nccl();
        }
        let members = std::mem::take(&mut self.members);
        let link = |member: &Member| {
            // NCCL joins its streams, so one stands for the others.
            let (comm, stream) = (member.comm.clone()?, *member.streams_on_nccl.first()?);
            let link = unsafe { comm.lock().before_nccl(stream) }?;
            Some((comm, link))
        };
        let links: Vec<_> = members.iter().filter_map(link).collect();
        let status = real();
        for (comm, link) in links {
            unsafe { comm.lock().after_nccl(link) };
        }
        members.iter().for_each(|member| unsafe { member.join_streams() });

        if status == SUCCESS {
            self.roll_calls.into_iter().for_each(|roll_call| unsafe { roll_call.finish() });
        }
        self.endings.into_iter().for_each(|(comm, ending)| comm.finish_ending(ending));
        if status == SUCCESS { self.failure.unwrap_or(SUCCESS) } else { status }
    }

    /// Legs are groups of NCCL's themselves, which it would hold back while the job's is open.
    unsafe fn launch(&mut self) {
        let mut plans = self.members.iter().flat_map(|member| &member.launches);
        let has_legs = plans.any(|(plan, _)| plan.legs().is_some());
        let statuses = match (has_legs, self.has_reached_nccl) {
            (false, _) => unsafe { [launch(&self.members), SUCCESS, SUCCESS] },
            (true, false) => unsafe {
                [nccl!(ncclGroupEnd()), launch(&self.members), nccl!(ncclGroupStart())]
            },
            (true, true) => unsafe { [launch_aside(&mut self.members), SUCCESS, SUCCESS] },
        };
        statuses.into_iter().for_each(|status| self.note(status));
    }
}

/// For a group of NCCL's that cannot be closed early. It belongs to this thread alone.
unsafe fn launch_aside(members: &mut [Member]) -> Status {
    // No other thread can name this thread's own stream, but the legacy stream keeps in order with it.
    for (_, call) in members.iter_mut().flat_map(|member| &mut member.launches) {
        if call.stream == THREADS_OWN_STREAM {
            call.stream = LEGACY_STREAM;
        }
    }
    let work = || crate::exports::enter(|| unsafe { launch(members) });
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("collsynth".into()).spawn_scoped(scope, work);
        thread.ok()?.join().ok()?
    })
    .unwrap_or(INTERNAL_ERROR)
}

/// The ranks of one communicator take turns, so that none fills its GPU's queue with kernels that
/// wait for another. Returns the first failure.
unsafe fn launch(members: &[Member]) -> Status {
    let with_plans = members.iter().filter(|member| !member.launches.is_empty());
    let with_plans =
        with_plans.filter_map(|member| Some((member.comm.as_ref()?, &member.launches)));
    let mut failure = None;
    for ranks in decide::by_communicator(with_plans, |(comm, _)| comm) {
        let ranks =
            Vec::from_iter(ranks.into_iter().map(|(comm, calls)| (comm, comm.lock(), calls)));
        for turn in 0..ranks.iter().map(|(.., calls)| calls.len()).max().unwrap_or(0) {
            let launches = ranks.iter().filter_map(|(comm, state, calls)| {
                calls.get(turn).map(|(plan, call)| state.launch(comm, plan, call))
            });
            let status = unsafe { comm::launch(launches.collect::<Option<Vec<_>>>().as_deref()) };
            failure = failure.or((status != SUCCESS).then_some(status));
        }
    }
    failure.unwrap_or(SUCCESS)
}
