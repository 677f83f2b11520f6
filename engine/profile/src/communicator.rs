//! Joins ranks into communicators, and numbers the job's GPUs.

use std::collections::BTreeMap;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::member::{Gpu, Member};

pub struct Joined<'a> {
    pub id: Option<&'a str>,
    pub ranks: u32,
    /// Those that the inputs have, by rank.
    pub members: BTreeMap<u32, &'a Member>,
    /// The job's number of each rank's GPU.
    pub numbers: Numbers<'a>,
    /// Which ranks belong together, or which GPUs they are, is a guess.
    pub is_guess: bool,
    /// For each rank, its next ones on the rings that NCCL is predicted to pick, with their shares.
    pub likely_rings: FxHashMap<u32, Vec<(u32, f64)>>,
}

/// Ranks that the inputs lack are taken to follow on from `first`.
#[derive(Default)]
pub struct Numbers<'a> {
    listed: Option<&'a [u32]>,
    known: FxHashMap<u32, u32>,
    first: u32,
}

impl Numbers<'_> {
    pub fn of(&self, rank: u32) -> u32 {
        let listed = self.listed.and_then(|listed| listed.get(rank as usize));
        listed.or(self.known.get(&rank)).copied().unwrap_or(self.first.saturating_add(rank))
    }

    /// One more than the highest number of these many ranks.
    pub fn end(&self, ranks: u32) -> u32 {
        let listed = self.listed.unwrap_or_default();
        let last_other = (listed.len() as u32..ranks).rfind(|rank| !self.known.contains_key(rank));
        let numbers = listed.iter().chain(self.known.values()).copied();
        numbers
            .chain(last_other.map(|rank| self.of(rank)))
            .max()
            .map_or(0, |last| last.saturating_add(1))
    }
}

/// Other output may stick to the front of a host's name. A rank's next line shows that, but for a
/// rank with one line only the other ranks can: its host is cut down to any of theirs that it ends
/// with. It stays whole if that host lacks its process and has its GPU already, as with `bignode1`
/// beside `node1`.
pub fn mend_hosts(members: &mut [Member]) {
    let has_one_line = |member: &Member| !member.has_start && member.sequence.len() == 1;
    let sure = members.iter().filter(|member| !has_one_line(member));
    let sure: FxHashSet<&str> = sure.map(|member| &*member.gpu.host).collect();
    let taken: FxHashSet<_> =
        members.iter().map(|it| (&*it.gpu.host, it.gpu.device, it.ranks)).collect();
    let processes: FxHashSet<_> = members.iter().map(|it| (&*it.gpu.host, it.gpu.pid)).collect();
    let mut cuts = FxHashMap::<String, usize>::default();
    for Member { gpu: Gpu { host, device, pid }, ranks, .. } in
        members.iter().filter(|member| has_one_line(member))
    {
        let start = host.char_indices().map(|(at, _)| at).find(|&at| sure.contains(&host[at..]));
        let start = start.filter(|&at| {
            processes.contains(&(&host[at..], *pid))
                || !taken.contains(&(&host[at..], *device, *ranks))
        });
        let cut = cuts.entry(host.clone()).or_insert(usize::MAX);
        *cut = start.unwrap_or(0).min(*cut);
    }
    for member in members.iter_mut().filter(|member| has_one_line(member)) {
        member.gpu.host.drain(..cuts[&member.gpu.host]);
    }
}

/// The largest first.
pub fn join(members: &[Member]) -> Vec<Joined<'_>> {
    let (mut named, mut unnamed) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::<_, Vec<_>>::new());
    let mut seen = FxHashMap::<_, u32>::default();
    let places = members.iter().map(|member| member.gpu.place()).unique().count();
    for member in members.iter().filter(|member| !member.counts.is_empty() || member.id.is_some()) {
        match &member.id {
            Some(id) => named.entry((id, member.ranks)).or_default().push(member),
            // GPUs make their communicators in one order, so each one's nth of a size go together.
            None => {
                // With too few places, each process sees only its own GPU, and calls it device 0.
                let process = member.gpu.pid.filter(|_| places < member.ranks as usize);
                let nth = seen
                    .entry((member.gpu.place(), process, member.ranks))
                    .and_modify(|nth| *nth += 1)
                    .or_default();
                unnamed.entry((member.ranks, *nth)).or_default().push(member);
            }
        }
    }
    let mut all = Vec::new();
    for ((id, _), members) in named {
        // Two runs, or two splits, can have one id.
        let by_rank = members.into_iter().into_group_map_by(|member| member.rank);
        for copy in 0..by_rank.values().map(Vec::len).max().unwrap_or(0) {
            let members = by_rank.values().filter_map(|members| members.get(copy).copied());
            all.push(of_members(Some(id), &members.collect_vec()));
        }
    }
    for ((ranks, _), mut members) in unnamed {
        members.sort_by_key(|member| &member.gpu);
        // Their init lines may be torn, where those of the other ranks are whole.
        let has_room = |joined: &&mut Joined| {
            joined.id.is_some()
                && joined.ranks == ranks
                && joined.members.len() + members.len() <= ranks as usize
        };
        if let Ok(joined) = all.iter_mut().filter(has_room).exactly_one() {
            let mut untried = 0..ranks;
            for member in members {
                let likely = member.rank.or(member.gpu.device.map(|device| device as u32));
                let mut choices =
                    likely.filter(|&rank| rank < ranks).into_iter().chain(&mut untried);
                let free = choices.find(|rank| !joined.members.contains_key(rank));
                joined.members.extend(free.map(|rank| (rank, member)));
            }
            joined.is_guess = true;
            continue;
        }
        all.extend(members.chunks(ranks as usize).map(|members| of_members(None, members)));
    }
    all.sort_by_key(|joined| std::cmp::Reverse((joined.ranks, joined.members.len())));
    // A communicator with no calls still tells which ranks its GPUs are.
    number_gpus(&mut all);
    all.retain(|joined| joined.members.values().any(|member| !member.counts.is_empty()));
    all
}

fn of_members<'a>(id: Option<&'a str>, members: &[&'a Member]) -> Joined<'a> {
    let knows_ranks = members.iter().map(|member| member.rank).all_unique()
        && members.iter().all(|member| member.rank.is_some());
    let ranked = (0..)
        .zip(members)
        .map(|(place, &member)| (member.rank.filter(|_| knows_ranks).unwrap_or(place), member));
    let numbers = Numbers { listed: members[0].job_ranks.as_deref(), ..Numbers::default() };
    Joined {
        id,
        ranks: members[0].ranks,
        members: ranked.collect(),
        numbers,
        likely_rings: FxHashMap::default(),
        is_guess: id.is_none() || !knows_ranks,
    }
}

/// The ranks of the largest communicator are taken for the job's.
fn number_gpus(all: &mut [Joined]) {
    let (mut numbers, mut gpus) = (FxHashMap::<&Gpu, u32>::default(), 0u32);
    // Where each process sees only its own GPU, all are device 0, and a place tells nothing.
    let has_places = all
        .iter()
        .all(|joined| joined.members.values().map(|member| member.gpu.place()).all_unique());
    let mut at_place = FxHashMap::default();
    for Joined { ranks, members, numbers: own, is_guess, .. } in all {
        if own.listed.is_none() {
            own.known = members
                .iter()
                .filter_map(|(&rank, member)| {
                    let earlier_run = at_place.get(&member.gpu.place()).filter(|_| has_places);
                    Some((rank, *numbers.get(&member.gpu).or(earlier_run)?))
                })
                .collect();
            // One process that drives several GPUs may look like one GPU.
            if !own.known.values().all_unique() {
                own.known = FxHashMap::from_iter([(0, 0)]);
            }
            *is_guess |= gpus > 0 && own.known.len() < *ranks as usize;
            let anchor = own.known.iter().min().map(|(&rank, &number)| number.saturating_sub(rank));
            own.first = anchor.map_or(gpus, |first| first.min(gpus.saturating_sub(*ranks)));
        }
        for (&rank, member) in members.iter() {
            numbers.entry(&member.gpu).or_insert(own.of(rank));
            at_place.entry(member.gpu.place()).or_insert(own.of(rank));
        }
        gpus = gpus.max(own.first.saturating_add(*ranks));
    }
}
