//! Takes a banned plan out of a running job, on all ranks at the same call.
//!
//! Each rank hears of the ban from its own agent, and then waits for the others on a thread of its
//! own, while its calls go on. Once all are there, each holds its calls of that class for a moment,
//! and says how many it has queued. The greatest number is the last call on the plan for all.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use collsynth_model::Rank;
use collsynth_proto::v1;
use collsynth_runtime::cuda::Handle;

use crate::comm;
use crate::hub::{Hub, Link};
use crate::meeting::{Meeting, Room};
use crate::process::{self, lock};

pub const REASON: &str = "the plan was banned";

/// For the ranks to come while calls are held.
const HOLD: Duration = Duration::from_secs(1);
const NAP: Duration = Duration::from_millis(250);
/// Between a try that has failed and the next.
const PAUSE: Duration = Duration::from_secs(2);

static PERMITS: Mutex<Vec<Weak<Permit>>> = Mutex::new(Vec::new());

/// Where the ranks of one plan can meet.
#[derive(Clone)]
pub struct Venue {
    /// The same on all of them, and for nothing else.
    pub name: String,
    /// For ranks on several nodes.
    pub hub: Option<Hub>,
    pub comm: Handle,
    pub rank: Rank,
    pub ranks: usize,
    pub ranks_on_node: usize,
}

/// Lets the calls of one class take a plan.
pub struct Permit {
    pub plan: v1::HeldPlan,
    venue: Venue,
    calls: Mutex<Calls>,
    is_banned: AtomicBool,
    has_ended: AtomicBool,
}

struct Calls {
    taken: u64,
    most: u64,
}

impl Permit {
    pub fn new(plan: v1::HeldPlan, venue: Venue) -> Arc<Self> {
        let calls = Calls { taken: 0, most: u64::MAX }.into();
        Arc::new(Self { plan, venue, calls, is_banned: false.into(), has_ended: false.into() })
    }

    /// For a plan that all ranks have kept.
    pub fn watch_for_bans(self: &Arc<Self>) {
        let mut permits = lock(&PERMITS);
        permits.retain(|permit| permit.strong_count() > 0);
        permits.push(Arc::downgrade(self));
    }

    /// Whether the next call may take the plan.
    #[inline]
    pub fn take(&self) -> bool {
        let mut calls = lock(&self.calls);
        let may = calls.taken < calls.most;
        calls.taken += u64::from(may);
        may
    }

    /// Succeeds on all ranks or on none.
    fn agree_on_the_end(
        &self,
        meeting: &mut Meeting,
        attempt: u64,
        is_gone: impl Fn() -> bool,
    ) -> Option<()> {
        let (mut calls, start) = (lock(&self.calls), Instant::now());
        let all = meeting.round(
            attempt,
            &calls.taken.to_le_bytes(),
            || start.elapsed() > HOLD,
            is_gone,
        )?;
        let numbers = all.iter().filter_map(|number| number.first_chunk().copied());
        calls.most = numbers.map(u64::from_le_bytes).max()?;
        self.has_ended.store(true, SeqCst);
        Some(())
    }
}

fn permits() -> Vec<Arc<Permit>> {
    lock(&PERMITS).iter().filter_map(Weak::upgrade).collect()
}

pub fn held_plans() -> Vec<v1::HeldPlan> {
    let open = permits().into_iter().filter(|permit| !permit.has_ended.load(SeqCst));
    open.map(|permit| permit.plan.clone()).collect()
}

/// Takes the ids of banned plans.
pub fn withdraw(banned: &[String]) {
    for permit in permits().iter().filter(|permit| banned.contains(&permit.plan.id)) {
        if !permit.is_banned.swap(true, SeqCst) {
            let (weak, venue) = (Arc::downgrade(permit), permit.venue.clone());
            let thread = std::thread::Builder::new().name("collsynth-ban".into());
            permit.is_banned.store(thread.spawn(move || end(&weak, &venue)).is_ok(), SeqCst);
        }
    }
}

/// Tries until it is done, or the communicator is gone.
fn end(permit: &Weak<Permit>, venue: &Venue) -> Option<()> {
    let is_gone = || {
        permit.strong_count() == 0 || comm::find(venue.comm).is_none_or(|comm| comm.is_stopped())
    };
    let mut meeting = gather(venue, is_gone)?;
    for attempt in 1.. {
        // The first round brings the ranks into step, so that the second is short.
        if meeting.round(attempt, &[], || false, is_gone).is_some() {
            let permit = permit.upgrade()?;
            if permit.agree_on_the_end(&mut meeting, attempt, is_gone).is_some() {
                process::warn(&format!("plan {:.12} was banned", permit.plan.id), venue.rank == 0);
                break;
            }
        }
        (!is_gone()).then(|| std::thread::sleep(PAUSE))?;
    }
    Some(())
}

fn gather(venue: &Venue, is_gone: impl Fn() -> bool) -> Option<Meeting> {
    fn until<T>(is_gone: impl Fn() -> bool, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
        while !is_gone() {
            match ask() {
                None => std::thread::sleep(NAP),
                found => return found,
            }
        }
        None
    }
    let room = until(&is_gone, || Room::sign_in(&venue.name).ok())?;
    until(&is_gone, || (room.signatures() == venue.ranks_on_node).then_some(()))?;
    let Some(hub) = venue.hub else { return Some(room.into_meeting(venue.rank, None)) };
    let mut meeting = room.into_meeting_of_node(venue.rank);
    let speaks = meeting.is_first_on_node();
    let sign_in = || until(&is_gone, || Link::sign_in(hub, &venue.name, speaks).ok());
    // The hub has room for only so many connections. While the speaker's lasts, it remembers the rest.
    let link = if speaks { Some(sign_in()?) } else { None };
    meeting.on_node(1, &[], &is_gone)?;
    match link {
        Some(mut link) => {
            until(&is_gone, || (link.signatures().ok()? == venue.ranks).then_some(()))?;
            meeting.link_up(link);
        }
        None => drop(sign_in()?),
    }
    Some(meeting)
}
