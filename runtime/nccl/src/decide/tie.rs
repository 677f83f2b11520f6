//! Groups in lockstep, as one team. They have no communicator in common, so their ranks first find
//! each other on each node, and then all meet at the hub of the first group.
//!
//! Each group's data crosses the network on wires that are split from its own communicator.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use collsynth_model::Rank;
use itertools::Itertools;

use super::machine::Machine;
use super::session::{Session, Stop};
use super::staged::TiedGroups;
use super::{ARRIVAL_PATIENCE, Team};
use crate::comm::Comm;
use crate::hub::{Hub, Link};
use crate::lockstep::Steps;
use crate::meeting::{MOST_RANKS, Meeting, Room};
use crate::process::{self, lock};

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
    /// Succeeds on all ranks of all groups, or on none. `number` is that of the call on each group's
    /// communicator.
    pub fn form(
        comm: &Comm,
        machine: &Machine,
        groups: TiedGroups,
        number: u64,
    ) -> Result<Self, Stop> {
        // A process may have several communicators of one group, which form their ties in turn.
        static USES: Mutex<BTreeMap<(String, u32), u32>> = Mutex::new(BTreeMap::new());
        let name = format!("{} {} {:?} {number}", groups.job, groups.set, groups.numbers);
        let uses =
            *lock(&USES).entry((name.clone(), groups.own)).and_modify(|n| *n += 1).or_default();

        let (size, node) = (comm.identity.ranks, machine.members[comm.identity.rank].node);
        let here =
            machine.members.iter().filter(|it| it.node == node).count() * groups.numbers.len();
        let rank = groups.place() * size + comm.identity.rank;
        let met =
            meet_on_node(comm, &format!("{name} {uses}"), rank, here).and_then(|mut meeting| {
                let linked = meet_at_hub(comm, &mut meeting, &groups, number);
                if linked.is_none() {
                    meeting.cancel(FIRST_CALL);
                }
                linked.map(|(room, steps)| (meeting, room, steps))
            });
        let Some((mut meeting, _board, steps)) = met else {
            let cause =
                format!("the groups of `{}` did not all come to the same call in time", groups.set);
            process::warn(&cause, comm.identity.rank == 0 && !comm.is_stopped());
            return Err(Stop::Missed);
        };
        let mut session = Session::new(&mut meeting, comm, groups.numbers.len(), FIRST_CALL);
        // A thread that drove two of them would wait for itself.
        if !session
            .share(Ok::<_, String>(process::identity()))
            .map_err(Stop::of_class_only)?
            .iter()
            .all_unique()
        {
            return Err(Stop::Class("groups in lockstep need a process for each rank".into()));
        }
        Ok(Self {
            team: Team::of_groups(meeting, groups.numbers.len()),
            steps,
            groups,
            barred: None,
        })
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
