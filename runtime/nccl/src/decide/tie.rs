//! Groups in lockstep, as one team. They have no communicator in common, so their ranks first find
//! each other on each node, and then all meet at the hub of the first group.
//!
//! Each group's data crosses the network on wires that are split from its own communicator.

use std::time::{Duration, Instant};

use collsynth_model::Rank;
use itertools::Itertools;

use super::session::Session;
use super::staged::TiedGroups;
use super::{ARRIVAL_PATIENCE, Team};
use crate::comm::Comm;
use crate::hub::{Hub, Link};
use crate::lockstep::Steps;
use crate::meeting::{MOST_RANKS, Meeting, Room};
use crate::process;

const FIRST_CALL: u64 = 1;
/// Every rank asks the hub whether all have come, so they ask seldom.
const HUB_NAP: Duration = Duration::from_millis(20);

pub struct Tie {
    pub team: Team,
    pub steps: Steps,
    pub groups: TiedGroups,
    /// Why their calls go to NCCL.
    pub barred: Option<String>,
}

impl Tie {
    /// Succeeds on all ranks of all groups, or on none. `own` is the communicator's team, and `number`
    /// that of its call. A failure is the reason for which calls take NCCL.
    pub fn form(comm: &Comm, own: &Team, groups: TiedGroups, number: u64) -> Result<Self, String> {
        let missed =
            format!("the groups of `{}` did not all come to the same call in time", groups.set);
        let (identity, count) = (&comm.identity, groups.numbers.len());
        let members = &own.machine.as_ref().ok_or(&missed)?.members;
        let here = members.iter().filter(|it| it.node == members[identity.rank].node).count();
        // A job may have several communicators for each group, which all make them in one order.
        let name =
            format!("{} {} {:?} {} {number}", groups.job, groups.set, groups.numbers, comm.birth);
        let rank = groups.place() * identity.ranks + identity.rank;
        let mut meeting = meet_on_node(comm, &name, rank, here * count).ok_or(&missed)?;
        let Some((_board, steps)) = meet_at_hub(comm, &mut meeting, &groups, number) else {
            meeting.cancel(FIRST_CALL);
            return Err(missed);
        };
        let mut session = Session::new(&mut meeting, comm, count, FIRST_CALL);
        let processes = session.share(Ok::<_, String>(process::identity())).or(Err(missed))?;
        // A thread that drove two of them would wait for itself.
        if !processes.iter().all_unique() {
            return Err("groups in lockstep need a process for each rank".into());
        }
        Ok(Self { team: Team::of_groups(meeting, count), steps, groups, barred: None })
    }
}

/// Whether something came true before this rank ran out of patience.
fn wait(comm: &Comm, nap: Duration, mut is_true: impl FnMut() -> bool) -> Option<()> {
    let start = Instant::now();
    while !is_true() {
        (!comm.is_stopped() && start.elapsed() < ARRIVAL_PATIENCE).then_some(())?;
        std::thread::sleep(nap);
    }
    Some(())
}

fn meet_on_node(comm: &Comm, name: &str, rank: Rank, ranks: usize) -> Option<Meeting> {
    let room = Room::sign_in(name).ok().filter(|_| ranks <= MOST_RANKS)?;
    let have_come = wait(comm, Duration::from_millis(1), || room.signatures() == ranks).is_some();
    let mut meeting = room.into_meeting_of_node(rank);
    if !have_come {
        meeting.cancel(FIRST_CALL);
    }
    have_come.then_some(meeting)
}

/// The board's room must stay until all ranks have signed in there too.
fn meet_at_hub(
    comm: &Comm,
    meeting: &mut Meeting,
    groups: &TiedGroups,
    number: u64,
) -> Option<(Room, Steps)> {
    let identity = &comm.identity;
    let name = format!("{} tie {number}", identity.name);
    let own = identity.heritage.hub.filter(|_| groups.place() == 0).map(|hub| (hub, name));
    let start = Instant::now();
    let gives_up = || comm.is_stopped() || start.elapsed() > ARRIVAL_PATIENCE;
    let said = meeting.on_node(FIRST_CALL, &serde_json::to_vec(&own).ok()?, gives_up)?;
    let read = |message: &Vec<u8>| serde_json::from_slice::<Option<(Hub, String)>>(message).ok()?;
    let (hub, name) = said.iter().find_map(read)?;

    let room = Room::sign_in(&name).ok()?;
    let steps = Steps::new(room.board().ok()?, &groups.set, groups.own, identity.ranks).ok()?;
    let mut link = Link::sign_in(hub, &name, meeting.is_first_on_node()).ok()?;
    let ranks = groups.numbers.len() * identity.ranks;
    let have_come = wait(comm, HUB_NAP, || link.signatures().is_ok_and(|it| it == ranks));
    meeting.link_up(link);
    have_come.map(|()| (room, steps))
}
