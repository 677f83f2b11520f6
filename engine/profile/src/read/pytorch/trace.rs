//! Counts the calls in a trace of PyTorch's profiler.

use std::io::Read;

use collsynth_model::Kind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde_json::Value;

use super::event::{Event, View};
use super::stream::{Info, Trace};
use super::views::{Found, views};
use super::{NO_ROOTS, add_member, is_bookkeeping, numbers, plain, whole_number};
use crate::call::{Call, MAX_COMMUNICATOR_RANKS, Op, Parts};
use crate::member::{Class, Member};
use crate::{Profile, ReadError};

const DEFAULT_GROUP: &str = "0";
const NO_SIZES: &str =
    "Some calls in a PyTorch trace lack their sizes: profile with record_shapes=True.";

pub fn read_trace(profile: &mut Profile, text: impl Read) -> Result<(), ReadError> {
    let mut trace = Trace::read(text)?;
    profile.skipped_lines += trace.damaged_events;
    if !trace.is_whole {
        profile.notes.insert("A PyTorch trace is cut off, and is read as far as it goes.");
    }
    trace.events.sort_by(|a, b| a.ts.total_cmp(&b.ts));
    let is_real =
        |info: &Info| info.rank < info.world_size && info.world_size <= MAX_COMMUNICATOR_RANKS;
    let mut infos = trace.info.take().into_iter().chain(trace.events.iter().filter_map(info_in));
    let info = infos.find(is_real).unwrap_or_else(|| {
        profile.notes.insert(
            "A PyTorch trace lacks `distributedInfo`, so its rank and the job's size are unknown.",
        );
        Info { rank: 0, world_size: 1, pg_config: Value::Null }
    });
    let views = views(&trace.events);
    let mut counter =
        Counter { profile, info, base_us: trace.base_time_ns / 1e3, members: FxHashMap::default() };
    views
        .calls
        .iter()
        .try_for_each(|call| counter.count(call, views.is_in_pieces(call.figures)))?;
    views.other_calls.iter().for_each(|event| count_other(profile, event));
    views.unexplained.iter().for_each(|event| profile.leave_out(event.short_name()));
    let copies = trace.events.iter().filter(|event| event.view() == Some(View::Copy));
    copies.for_each(|event| count_copy(profile, event));
    Ok(())
}

/// A trace that began before `init_process_group` has no header that tells the rank. A call of the
/// default group does.
fn info_in(event: &Event) -> Option<Info> {
    let names_caller = !event.op()?.has_root_or_peer();
    let (rank, world_size) = (rank_number(&event.args.rank)?, rank_number(&event.args.group_size)?);
    (names_caller && event.args.group == DEFAULT_GROUP).then_some(Info {
        rank,
        world_size,
        pg_config: Value::Null,
    })
}

fn rank_number(value: &Value) -> Option<u32> {
    whole_number(value)?.try_into().ok()
}

struct Counter<'a> {
    profile: &'a mut Profile,
    info: Info,
    base_us: f64,
    /// By group and size.
    members: FxHashMap<(&'a str, u32), usize>,
}

impl<'a> Counter<'a> {
    fn count(
        &mut self,
        &Found { figures: event, timed }: &Found<'a>,
        is_in_pieces: bool,
    ) -> Result<(), ReadError> {
        let Some(op) = event.op() else {
            if !is_bookkeeping(event.collective()) {
                self.profile.leave_out(event.collective());
            }
            return Ok(());
        };
        let ranks = rank_number(&event.args.group_size).unwrap_or(self.info.world_size);
        let size = event.size(op, ranks);
        let other = rank_number(&event.args.rank).filter(|&rank| rank < ranks);
        let Some(call) = Call::of_size(op, size.unwrap_or(0), other, ranks) else {
            self.profile.skipped_lines += 1;
            return Ok(());
        };
        self.profile.notes.extend(size.is_none().then_some(NO_SIZES));
        self.profile.notes.extend((event.view() == Some(View::Annotation)).then_some(
            "A PyTorch trace names no groups, so its calls are taken to be of all ranks. \
             Its times are those on the CPU.",
        ));
        self.profile.notes.extend(call.lacks_root().then_some(NO_ROOTS));
        let index = self.member(event, ranks)?;
        let member = &mut self.profile.members[index];
        // A kernel's name holds an algorithm, but NCCL runs any of them under that name.
        let call = Call {
            other: call.other.or_else(|| peer(member, event, op)),
            parts: if is_in_pieces { Parts::Unlisted } else { add_parts(member, event, &call) },
            start_us: Some(timed.unwrap_or(event).ts + self.base_us),
            duration_us: timed.map(|timed| timed.dur),
            ..call
        };
        self.profile.add(index, &call);
        self.profile.compare_pytorch(index, &call);
        Ok(())
    }

    fn member(&mut self, event: &'a Event, ranks: u32) -> Result<usize, ReadError> {
        let group = (event.args.group.as_str().unwrap_or(DEFAULT_GROUP), ranks);
        if let Some(&member) = self.members.get(&group) {
            return Ok(member);
        }
        // An event has only the first 30 of its group's ranks.
        let Info { rank, world_size, pg_config } = &self.info;
        let config = pg_config.as_array().into_iter().flatten().find(|it| it["pg_name"] == group.0);
        let lists = [&event.args.group_ranks].into_iter().chain(config.map(|it| &it["ranks"]));
        let listed = lists.filter_map(numbers).find(|list: &Vec<u32>| {
            list.len() == ranks as usize && list.iter().all(|rank| rank < world_size)
        });
        let job_ranks = listed.or((ranks == *world_size).then(|| (0..ranks).collect()));
        let member = add_member(self.profile, group, job_ranks, *rank)?;
        Ok(*self.members.entry(group).or_insert(member))
    }
}

/// A send's or a receive's, as a rank of the group, where only its kernel tells it.
fn peer(member: &Member, event: &Event, op: Op) -> Option<u32> {
    let job_rank = match op {
        Op::Send => event.args.destination.as_u64()?,
        Op::Recv => event.args.source.as_u64()?,
        Op::Collective(_) => return None,
    };
    let rank = member.job_ranks.as_ref()?.iter().position(|&rank| u64::from(rank) == job_rank);
    rank.map(|rank| rank as u32)
}

/// An alltoall's splits count rows or elements, so they are taken as shares of its size.
fn add_parts(member: &mut Member, event: &Event, call: &Call) -> Parts {
    let lists = [&event.args.splits_in, &event.args.splits_out];
    let are_equal = |list: &Value| {
        list.is_null() || numbers::<u64>(list).is_some_and(|parts| parts.iter().all_equal())
    };
    if call.op != Op::Collective(Kind::Alltoall) || lists.into_iter().all(are_equal) {
        return Parts::Equal;
    }
    let sent = numbers::<u64>(lists[0]).filter(|parts| parts.len() == member.ranks as usize);
    let Some(sent) = sent else { return Parts::Unlisted };
    let total = sent.iter().map(|&part| part as f64).sum::<f64>().max(1.0);
    member.listed_parts.resize(sent.len(), 0.0);
    for (bytes, part) in member.listed_parts.iter_mut().zip(sent) {
        *bytes += call.size as f64 * part as f64 / total;
    }
    Parts::Listed
}

/// An allreduce's size is that of its first tensor. The others' sizes depend on the unknown group.
fn count_other(profile: &mut Profile, event: &Event) {
    let size = event.tensor_bytes().next();
    profile.notes.extend(size.is_none().then_some(NO_SIZES));
    let size = size.filter(|_| plain(&event.name).contains("allreduce"));
    let call = size.and_then(|size| Call::of_size(Op::Collective(Kind::Allreduce), size, None, 1));
    let Some(call) = call else { return profile.leave_out(&event.name) };
    profile.calls += 1;
    profile.outside_nccl.entry(Class::of(&call)).or_default().add_call(call.size);
    profile.notes.insert(
        "Some allreduces ran outside NCCL, on symmetric memory or a framework's own kernels. They \
         count as calls, but are in no communicator, pair or need: no plan can take them.",
    );
}

fn count_copy(profile: &mut Profile, event: &Event) {
    let directions = [
        ("HtoD", "host to device"),
        ("DtoH", "device to host"),
        ("PtoP", "peer to peer"),
        ("DtoD", "within a device"),
    ];
    if let Some((_, direction)) = directions.into_iter().find(|(mark, _)| event.name.contains(mark))
    {
        let bytes = event.args.bytes.as_u64().unwrap_or(0);
        profile.copies.entry(direction).or_default().add_call(bytes);
    }
}
