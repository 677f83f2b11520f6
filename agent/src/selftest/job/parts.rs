//! The checks that every rank of the job makes.
//!
//! They share two sizes, since the first call of each collective at a size is planned.

use std::ffi::c_int;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use collsynth_model::{Collective, Kind};
use collsynth_runtime::cuda::{Handle, Stream, is_done, made};
use collsynth_runtime::{DataType, Operator};

use super::case::{Case, Placed, in_group};
use super::nccl::call;
use super::rank::Member;
use super::report::{Report, Route};

/// Elements of a part. The first ends within a pack, and the second fills many blocks.
const SMALL: u64 = 37;
const LARGE: u64 = 100_000;
const RACED_SIZES: [u64; 3] = [4 << 10, 256 << 10, 16 << 20];
const REPLAYS: u64 = 3;
/// The strictest, and PyTorch's.
const CAPTURE_MODE_GLOBAL: u32 = 0;

type Outcome = anyhow::Result<()>;
type Part = fn(&mut Member) -> Outcome;

pub const PARTS: [(&str, Part); 10] = [
    ("library: every collective", collectives),
    ("library: types and operators", arithmetic),
    ("library: in place on some ranks", mixed_placements),
    ("library: misaligned buffers", misalignment),
    ("library: sizes in turn", sizes_in_turn),
    ("library: two streams", two_streams),
    ("library: a group", group),
    ("library: a replayed graph", graph),
    ("library: a call waits for all ranks", wait),
    ("library: an abort ends a wait", abort),
];

/// Returns the number of results that were checked.
pub fn run(member: &mut Member, part: Part) -> anyhow::Result<u32> {
    let earlier = member.runs;
    part(member)?;
    all_ran_on_plans(member)?;
    Ok(member.runs - earlier)
}

/// Right results alone show nothing, since the library falls back on NCCL.
fn all_ran_on_plans(&Member { calls, .. }: &Member) -> Outcome {
    let report = Report::read()?;
    let on_plan: u64 = report.calls.iter().map(|route| route.on_plan).sum();
    let reasons = report.calls.iter().filter_map(|route| route.reason.as_deref());
    let reason = report.warnings.iter().map(String::as_str).chain(reasons).next();
    let reason = reason.unwrap_or("the library did not see the others");
    ensure!(on_plan == calls, "{on_plan} of {calls} calls ran on plans: {reason}");
    Ok(())
}

/// Fills the buffers of all cases, has `queue` make their calls, and compares the results.
fn check_with(
    member: &mut Member,
    cases: &[Case],
    queue: impl FnOnce(&mut Member, &[Placed]) -> Outcome,
) -> Outcome {
    // The seed must be the same on all ranks, as the number of checked results is.
    let (placed, seed) = (place_all(member, cases)?, member.runs.into());
    fill_all(member, &placed, seed)?;
    queue(member, &placed)?;
    compare_all(member, &placed, seed)?;
    free_all(member, placed)
}

/// Nothing waits between the calls.
fn check(member: &mut Member, cases: &[Case]) -> Outcome {
    check_with(member, cases, queue_all)
}

fn place_all(member: &Member, cases: &[Case]) -> anyhow::Result<Vec<Placed>> {
    cases.iter().map(|&case| Placed::new(member, case)).collect()
}

fn fill_all(member: &Member, placed: &[Placed], first_seed: u64) -> Outcome {
    placed.iter().zip(first_seed..).try_for_each(|(placed, seed)| placed.fill(member, seed))
}

fn queue_all(member: &mut Member, placed: &[Placed]) -> Outcome {
    placed.iter().try_for_each(|placed| placed.queue(member))
}

fn compare_all(member: &mut Member, placed: &[Placed], first_seed: u64) -> Outcome {
    placed.iter().zip(first_seed..).try_for_each(|(placed, seed)| placed.compare(member, seed))
}

fn free_all(member: &Member, placed: Vec<Placed>) -> Outcome {
    placed.into_iter().try_for_each(|placed| placed.free(member))
}

fn every_collective(member: &Member) -> Vec<Case> {
    let kinds = member.nccl.collectives().into_iter();
    kinds.flat_map(|kind| [SMALL, LARGE].map(|elements| Case::new(kind, elements))).collect()
}

fn collectives(member: &mut Member) -> Outcome {
    check(member, &every_collective(member))
}

fn arithmetic(member: &mut Member) -> Outcome {
    let cases = [
        (Kind::Allreduce, DataType::Bf16, Operator::Sum),
        (Kind::Allreduce, DataType::F16, Operator::Avg),
        (Kind::Allreduce, DataType::I32, Operator::Max),
        (Kind::ReduceScatter, DataType::F32, Operator::Avg),
    ];
    let case = |(kind, data_type, operator)| Case { data_type, operator, ..Case::new(kind, LARGE) };
    check(member, &cases.map(case))
}

fn mixed_placements(member: &mut Member) -> Outcome {
    let mut cases = every_collective(member);
    // NCCL has no alltoall in place.
    cases.retain(|case| case.kind != Kind::Alltoall);
    for (turn, case) in cases.iter_mut().enumerate() {
        case.in_place = (member.rank + turn).is_multiple_of(2);
    }
    check(member, &cases)
}

fn misalignment(member: &mut Member) -> Outcome {
    let mut cases = every_collective(member);
    for (turn, case) in cases.iter_mut().enumerate() {
        case.misaligned = (member.rank + turn).is_multiple_of(2);
    }
    check(member, &cases)
}

/// All plans share the FIFOs, so a small call finds there what longer and shorter ones have left.
fn sizes_in_turn(member: &mut Member) -> Outcome {
    let sizes = [LARGE, SMALL, 2_003, SMALL, 1, SMALL, 2_003, LARGE, 1, 2_003];
    check(member, &sizes.map(|elements| Case::new(Kind::Allreduce, elements)))
}

/// Calls on plans before and after one that NCCL runs.
fn mixed_with_nccl() -> [Case; 5] {
    [
        Case::new(Kind::Allreduce, LARGE),
        Case::new(Kind::Allgather, SMALL),
        Case { as_messages: true, ..Case::new(Kind::Alltoall, SMALL) },
        Case::new(Kind::ReduceScatter, LARGE),
        Case::new(Kind::Allreduce, SMALL),
    ]
}

/// No event of the job's orders the calls.
fn two_streams(member: &mut Member) -> Outcome {
    let mut cases = mixed_with_nccl();
    for (turn, case) in cases.iter_mut().enumerate() {
        case.stream = turn % 2;
    }
    check(member, &cases)
}

fn group(member: &mut Member) -> Outcome {
    check_with(member, &mixed_with_nccl(), |member, placed| {
        in_group(member, |member| queue_all(member, placed))
    })
}

fn graph(member: &mut Member) -> Outcome {
    // A size that is first seen under capture would go to NCCL.
    check(member, &mixed_with_nccl())?;
    // Each replay is followed at once by a call on the other stream, which must wait for it.
    let beside = Case { stream: 1, ..Case::new(Kind::Allreduce, SMALL) };
    let placed = place_all(member, &[&[beside], &mixed_with_nccl()[..]].concat())?;
    let (driver, stream) = (member.streams[0].gpu.driver, member.streams[0].handle);
    // SAFETY: the stream and the graph are ours, and the buffers outlive the replays.
    unsafe {
        driver.begin_capture(stream, CAPTURE_MODE_GLOBAL)?;
        let queued = queue_all(member, &placed[1..]);
        let captured = made(|graph| driver.end_capture(stream, graph));
        let graph = queued.and(captured.context("the capture failed"))?;
        let executable = made(|executable| driver.instantiate(executable, graph, 0))?;
        driver.destroy_graph(graph)?;
        for _ in 0..REPLAYS {
            let seed = member.runs.into();
            fill_all(member, &placed, seed)?;
            driver.replay(executable, stream)?;
            placed[0].queue(member)?;
            compare_all(member, &placed, seed)?;
        }
        driver.destroy_executable(executable)?;
    }
    free_all(member, placed)
}

/// On a communicator that is split off, the last rank never makes the second call.
fn wait(member: &mut Member) -> Outcome {
    let (nccl, world, case) = (member.nccl, member.comm, Case::new(Kind::Allreduce, SMALL));
    // SAFETY: NCCL stores one handle, and the config may be null.
    unsafe {
        call!(
            nccl, "ncclCommSplit", world => Handle, 0 => c_int, member.rank as c_int => c_int,
            &raw mut member.comm => *mut Handle, 0 => usize,
        )
    }?;
    check(member, &[case])?;
    let placed = Placed::new(member, case)?;
    let (driver, stream) = (member.streams[0].gpu.driver, member.streams[0].handle);
    if member.rank + 1 < member.ranks {
        placed.queue(member)?;
        std::thread::sleep(Duration::from_millis(200));
        // SAFETY: the stream is ours.
        let has_ended = is_done(unsafe { driver.query_stream(stream) })?;
        ensure!(!has_ended, "a call ended although a rank never made it");
    }
    member.waiting = Some((world, placed));
    Ok(())
}

/// A part of its own, so that all ranks have looked first. One's abort may end another's call, as in NCCL.
fn abort(member: &mut Member) -> Outcome {
    let (world, placed) = member.waiting.take().context("no call waits")?;
    let Stream { gpu, handle } = member.streams[0];
    // SAFETY: the handle is not used again.
    unsafe {
        call!(member.nccl, "ncclCommAbort", member.comm => Handle)?;
        gpu.driver.finish_stream(handle)?;
    }
    member.comm = world;
    placed.free(member)?;
    check(member, &[Case::new(Kind::Allreduce, SMALL)])
}

/// Makes a few calls for which the library races, and returns what it measured.
pub fn race(member: &mut Member) -> anyhow::Result<Vec<Route>> {
    for kind in [Kind::Allreduce, Kind::Allgather] {
        let parts = Collective::new(kind, member.ranks, 0)?.parts() as u64;
        // Whole packs, also for a number of ranks that is no power of two.
        let case = |size: u64| Case::new(kind, size / parts / 16 * 4);
        check(member, &RACED_SIZES.map(case))?;
    }
    let Report { calls, warnings } = Report::read()?;
    if let Some(warning) = warnings.first() {
        bail!("the library fell back on NCCL: {warning}");
    }
    let seen = calls.len() as u64;
    ensure!(seen == member.calls, "the library saw {seen} of {} calls", member.calls);
    Ok(calls)
}
