//! A trace shows one collective up to four times, and any of those may be missing. This finds each
//! call once.

use std::iter::zip;

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use super::event::{Event, View};
use super::is_bookkeeping;
use crate::call::Op;

pub struct Found<'a> {
    /// Has the call's name, group and sizes.
    pub figures: &'a Event,
    /// Has its time. A trace with NCCL's kernels gives no call the time that it took on the CPU.
    pub timed: Option<&'a Event>,
}

type CallAndKernel<'a> = (&'a Event, Option<&'a Event>);

#[derive(Default)]
pub struct Views<'a> {
    /// Those of NCCL and Gloo, in the order in which they were made.
    pub calls: Vec<Found<'a>>,
    /// Calls of other libraries.
    pub other_calls: Vec<&'a Event>,
    /// Kernels and annotations that belong to none of those.
    pub unexplained: Vec<&'a Event>,
    /// When the broadcasts and reduces began that stand for a collective of unequal parts.
    pieces: Vec<f64>,
}

impl Views<'_> {
    /// Whether PyTorch has run this call as one broadcast or reduce for each rank.
    pub fn is_in_pieces(&self, call: &Event) -> bool {
        let next = self.pieces.get(self.pieces.partition_point(|&ts| ts < call.ts));
        call.view() == Some(View::Parameters) && next.is_some_and(|&ts| ts <= call.ts + call.dur)
    }
}

/// The events must be in order of time.
pub fn views(events: &[Event]) -> Views<'_> {
    let mut by_view = events.iter().filter_map(|it| Some((it.view()?, it))).into_group_map();
    let mut take = |view| by_view.remove(&view).unwrap_or_default();
    let (parameters, annotations) = (take(View::Parameters), take(View::Annotation));
    let (kernels, bare_kernels) = (take(View::Kernel), take(View::BareKernel));
    let pieces =
        annotations.iter().filter(|it| it.name.ends_with("_oop")).map(|it| it.ts).collect();
    let mut views = Views { other_calls: take(View::OtherCall), pieces, ..Views::default() };
    views.unexplained = launched_by(&views.other_calls, &take(View::OtherKernel)).1;

    if parameters.is_empty() && kernels.is_empty() {
        let on_gpu = annotations.iter().copied().filter(|it| it.name.starts_with("nccl:"));
        views.unexplained.extend(with_bare_kernels(on_gpu.collect(), &bare_kernels).1);
        views.calls =
            annotations.into_iter().map(|it| Found { figures: it, timed: Some(it) }).collect();
        return views;
    }
    let has_kernels = !kernels.is_empty() || !bare_kernels.is_empty();
    let mut kernels = kernels.into_iter().into_group_map_by(|kernel| kernel.figures());
    let bare_ids: FxHashSet<u64> = bare_kernels.iter().filter_map(|kernel| id(kernel)).collect();
    let (mut without_kernel, others): (Vec<&Event>, Vec<&Event>) =
        parameters.iter().partition(|call| id(call).is_some_and(|id| bare_ids.contains(&id)));
    for (figures, calls) in others.into_iter().into_group_map_by(|call| call.figures()) {
        let (launched, others) = launched_by(&calls, &kernels.remove(&figures).unwrap_or_default());
        kernels.insert(figures, others);
        for (call, kernel) in calls.into_iter().zip(launched) {
            match kernel {
                Some(_) => views.calls.push(Found { figures: call, timed: kernel }),
                None if call.collective() == "wait" => {}
                None => without_kernel.push(call),
            }
        }
    }
    // Their calls came before the trace began, or it has no events of the CPU.
    views
        .calls
        .extend(kernels.into_values().flatten().map(|it| Found { figures: it, timed: Some(it) }));
    without_kernel.sort_by(|a, b| a.ts.total_cmp(&b.ts));
    let (launched, others) = with_bare_kernels(without_kernel, &bare_kernels);
    views.calls.extend(launched.into_iter().map(|(call, kernel)| {
        let kernel = kernel.filter(|kernel| id(kernel).is_some() && id(kernel) == id(call));
        Found { figures: call, timed: if has_kernels { kernel } else { Some(call) } }
    }));
    views.calls.sort_by(|a, b| a.figures.ts.total_cmp(&b.figures.ts));
    views.unexplained.extend(others);
    // Where only kernels have figures, nothing tells which of NCCL's annotations are theirs.
    let is_of_kernel = |it: &Event| parameters.is_empty() && it.name.starts_with("nccl:");
    let alone = outside_of(&parameters, annotations);
    views
        .unexplained
        .extend(alone.filter(|it| !is_of_kernel(it) && !is_bookkeeping(it.collective())));
    views
}

fn id(event: &Event) -> Option<u64> {
    event.args.id.as_u64().filter(|&id| id != 0)
}

/// As `launched_by`. A batch of sends has one kernel, so its other sends must not take those of collectives.
fn with_bare_kernels<'a>(
    calls: Vec<&'a Event>,
    kernels: &[&'a Event],
) -> (Vec<CallAndKernel<'a>>, Vec<&'a Event>) {
    let (sends, calls): (Vec<_>, Vec<_>) =
        calls.into_iter().partition(|call| matches!(call.op(), Some(Op::Send | Op::Recv)));
    let (of_calls, others) = launched_by(&calls, kernels);
    let may_send =
        |kernel: &&Event| ["SendRecv", "Generic"].iter().any(|it| kernel.name.contains(it));
    let (for_sends, mut others): (Vec<_>, Vec<_>) = others.into_iter().partition(may_send);
    let (of_sends, rest) = launched_by(&sends, &for_sends);
    others.extend(rest);
    (zip(calls, of_calls).chain(zip(sends, of_sends)).collect(), others)
}

/// Each call's kernel, and the kernels of no call. Ids decide, and then the order of time.
fn launched_by<'a>(
    calls: &[&Event],
    kernels: &[&'a Event],
) -> (Vec<Option<&'a Event>>, Vec<&'a Event>) {
    let ids: FxHashSet<u64> = calls.iter().filter_map(|call| id(call)).collect();
    let (named, unnamed): (Vec<&Event>, Vec<&Event>) =
        kernels.iter().partition(|kernel| id(kernel).is_some_and(|id| ids.contains(&id)));
    let by_id: FxHashMap<_, _> = named.into_iter().rev().map(|it| (id(it), it)).collect();
    let (mut unnamed, mut others) = (unnamed.into_iter(), Vec::new());
    let launched = calls.iter().map(|call| {
        by_id.get(&id(call)).copied().or_else(|| {
            others.extend(unnamed.take_while_ref(|kernel| kernel.ts < call.ts));
            unnamed.next()
        })
    });
    let launched = launched.collect();
    others.extend(unnamed);
    (launched, others)
}

/// The annotations that do not begin during one of the calls.
fn outside_of<'a>(
    calls: &[&Event],
    annotations: Vec<&'a Event>,
) -> impl Iterator<Item = &'a Event> {
    let (mut calls, mut busy_until) = (calls.iter().peekable(), f64::MIN);
    annotations.into_iter().filter(move |annotation| {
        while let Some(call) = calls.next_if(|call| call.ts <= annotation.ts) {
            busy_until = busy_until.max(call.ts + call.dur);
        }
        annotation.ts > busy_until
    })
}
