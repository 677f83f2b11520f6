//! Holds tied groups to their promise. Before a call on their plan is queued, the ranks of a node show
//! each other what they have been asked for. A plan thus never runs on calls that differ.
//!
//! Each node has ranks of all groups, and a group's own ranks call alike. So all nodes see a call
//! that differs. A single rank that never calls is seen only on its own node.

use std::ffi::{CString, c_int};
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use collsynth_model::{Kind, format_size};
use itertools::Itertools;

use crate::call::{Call, Class};
use crate::comm::{Comm, State};
use crate::decide::{self, Question, Tie};
use crate::meeting::{Board, Note, poll};
use crate::process;
use crate::real::{INVALID_USAGE, Status};

/// A group that is merely late, as for a checkpoint, is no error. PyTorch waits a third as long for NCCL.
const USUAL_PATIENCE_SECONDS: usize = 1800;
const PATIENCE: &str = "COLLSYNTH_LOCKSTEP_TIMEOUT";

/// One rank's count of the calls that its groups make together.
pub struct Steps {
    board: Board,
    set: String,
    /// As `job show` numbers it.
    group: u32,
    group_size: usize,
    taken: u64,
}

impl Steps {
    pub fn new(board: Board, set: &str, group: u32, group_size: usize) -> io::Result<Self> {
        // From now on the others can name this rank's group.
        (0..2).try_for_each(|round| board.post(round, [0, group.into(), 0, 0]))?;
        Ok(Self { board, set: set.into(), group, group_size, taken: 0 })
    }

    /// Waits until all groups make this call. Returns its number, or `None` if the communicator is stopped.
    fn take(&mut self, call: &Call, comm: &Comm) -> Result<Option<u64>, String> {
        self.taken += 1;
        let (number, start) = (self.taken, Instant::now());
        let own: Note = [number, self.group.into(), call.count as u64, arguments(call)];
        let unreadable =
            |error| format!("the groups of `{}` cannot meet in /dev/shm: {error}", self.set);
        self.board.post(number, own).map_err(unreadable)?;
        let mut seconds = None;
        poll(|| {
            let notes = match self.board.read(number) {
                Ok(notes) => notes,
                Err(error) => return Some(Err(unreadable(error))),
            };
            let differs = notes.iter().any(|note| note[0] == number && note[2..] != own[2..]);
            let awaited = notes.iter().positions(|note| note[0] != number).collect_vec();
            if !differs && awaited.is_empty() {
                return Some(Ok(Some(number)));
            }
            let seconds = *seconds.get_or_insert_with(patience_seconds);
            // A rank may have posted, and left, since its note was read.
            let has_left = |&place: &usize| {
                self.board.has_left(place)
                    && self.board.read(number).is_ok_and(|it| it[place][0] != number)
            };
            if comm.is_stopped() {
                return Some(Ok(None));
            }
            let is_late = start.elapsed() > Duration::from_secs(seconds as u64);
            let deed = |(place, note): (usize, &Note)| match note[0] == number {
                true => Some(format!("called {}", self.describe(note))),
                false if has_left(&place) => Some("ended".into()),
                false => is_late.then(|| format!("did not call within {seconds} s ({PATIENCE})")),
            };
            (differs || is_late || awaited.iter().any(has_left)).then(|| {
                let deeds = notes.iter().enumerate().filter_map(|it| Some((deed(it)?, it.1[1])));
                Err(self.breach(deeds))
            })
        })
    }

    /// Takes what ranks have done, each with its group.
    fn breach(&self, deeds: impl Iterator<Item = (String, u64)>) -> String {
        let deeds = deeds.sorted().dedup().into_group_map();
        let sentence = |(deed, groups): (String, Vec<u64>)| {
            format!(
                "group{} {} {deed}",
                if groups.len() > 1 { "s" } else { "" },
                groups.iter().join(", ")
            )
        };
        format!(
            "the groups of `{}` broke the promise of --lockstep at their tied call {}: {}",
            self.set,
            self.taken,
            deeds.into_iter().sorted_by_key(|(_, groups)| groups[0]).map(sentence).join("; ")
        )
    }

    fn describe(&self, &[.., count, arguments]: &Note) -> String {
        let [kind, data_type, operator, ..] = arguments.to_le_bytes();
        let call = Call {
            kind: Kind::IN_LOCKSTEP[usize::from(kind) % Kind::IN_LOCKSTEP.len()],
            count: count as usize,
            data_type: c_int::from(data_type),
            operator: c_int::from(operator),
            input: 0,
            output: 0,
            root: 0,
            comm: 0,
            stream: 0,
        };
        let Class { kind, operator, .. } = call.class(self.group_size);
        let operator = if kind.sums() { format!(" {}", operator.name()) } else { String::new() };
        let size = format_size(call.size(self.group_size));
        format!("{kind}{operator} of {size} with a count of {count} {}", call.type_name())
    }
}

/// All but its count that two calls must have in common.
fn arguments(call: &Call) -> u64 {
    let kind = Kind::IN_LOCKSTEP.iter().position(|&it| it == call.kind).unwrap_or(0);
    u64::from_le_bytes([kind as u8, call.data_type as u8, call.operator as u8, 0, 0, 0, 0, 0])
}

fn patience_seconds() -> usize {
    process::number(PATIENCE).filter(|&it| it > 0).unwrap_or(USUAL_PATIENCE_SECONDS)
}

/// Whether all tied groups make this call, so that it may take their plan. If they have yet to decide
/// on its class, they do so now, provided that this rank `can_meet`.
///
/// # Safety
/// The call keeps NCCL's rules.
pub unsafe fn join(comm: &Arc<Comm>, call: &Call, can_meet: bool) -> Result<bool, Status> {
    let (mut state, class) = (comm.lock(), call.class(comm.identity.ranks));
    if !state.is_tied(class) {
        return Ok(false);
    }
    if comm.breach.get().is_some() {
        return Err(INVALID_USAGE);
    }
    let route = state.route(class);
    let is_decided = route.is_decided;
    if is_decided && route.plan.is_none() {
        return Ok(false);
    }
    // No check could see a graph's replays. NCCL has all ranks of a group capture, or none.
    let refusal = match unsafe { decide::is_captured(comm, call) } {
        true => Err("a call in a graph cannot be tied to other groups'".into()),
        false if is_decided => Ok(()),
        false => find_tie(comm, &mut state, &class),
    };
    if let Some(reason) = refusal.err().or_else(|| state.tie.as_ref()?.barred.clone()) {
        state.route(class).reason = reason.into();
        return Ok(false);
    }
    let Some(tie) = &mut state.tie else { return Ok(false) };
    let number = tie.steps.take(call, comm).map_err(|breach| {
        process::say(&format!("collsynth: error: {breach}\n"));
        let text = CString::new(format!("collsynth: {breach}")).unwrap_or_default();
        comm.breach.get_or_init(|| Box::leak(text.into_boxed_c_str()));
        INVALID_USAGE
    })?;
    drop(state);
    if let Some(number) = number.filter(|_| !is_decided) {
        // The tie's first round had the number 1.
        let question =
            Question { comm: comm.clone(), call: *call, class, number: number + 1, is_tied: true };
        if can_meet { unsafe { decide::answer(&[question]) } } else { decide::put_off(&question) }
    }
    Ok(number.is_some())
}

/// Forms the communicator's tie if need be, or says why this class has none.
fn find_tie(comm: &Comm, state: &mut State, class: &Class) -> Result<(), String> {
    const APART: &str = "its groups have not met";
    let own = state.team.as_ref().ok_or(APART)?;
    let groups = own.tied_groups(class).ok_or(APART)?;
    match &state.tie {
        Some(tie) if tie.groups == groups => Ok(()),
        Some(_) => Err("the communicator is tied to the groups of another set".into()),
        None if state.calls < state.next_tie => Err(APART.into()),
        None => {
            // The next power of 4 is the same call for all groups, whichever tries each has missed.
            state.next_tie = 4u64.pow(state.calls.max(1).ilog(4) + 1);
            let tie = Tie::form(comm, own, groups, state.calls);
            state.tie =
                Some(tie.inspect_err(|cause| process::warn(cause, comm.identity.rank == 0))?);
            Ok(())
        }
    }
}
