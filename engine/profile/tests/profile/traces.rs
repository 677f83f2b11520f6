//! Traces of PyTorch's profiler.

use itertools::Itertools;
use serde_json::{Value, json};

use crate::{pairs, refusal, totals, workload};

fn trace(rank: u32, world_size: u32, events: impl IntoIterator<Item = Value>) -> String {
    let (info, events) =
        (json!({ "rank": rank, "world_size": world_size }), Value::from_iter(events));
    json!({ "distributedInfo": info, "traceEvents": events, "baseTimeNanoseconds": 5 }).to_string()
}

fn event(category: &str, name: &str, ts: u32, args: Value) -> Value {
    json!({ "ph": "X", "cat": category, "name": name, "ts": ts, "dur": 5 + ts % 10, "args": args })
}

/// Of floats.
fn figures(collective: &str, elements: u64) -> Value {
    json!({ "Collective name": collective, "In msg nelems": elements, "dtype": "Float", "Process Group Name": "0" })
}

fn with(mut args: Value, more: Value) -> Value {
    args.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    args
}

fn left_out(workload: &collsynth_profile::Workload) -> Vec<(&str, u64)> {
    workload.left_out.iter().map(|(name, &count)| (&**name, count)).collect()
}

pub fn timed_trace(rank: u32, durations: [f64; 3]) -> String {
    let events = [0.0, 500.0, 10_000.0].into_iter().zip(durations).flat_map(|(ts, dur)| {
        let args = json!({ "Input Dims": [[10, 100]], "Input type": ["float"] });
        [("cpu_op", "c10d::allreduce_"), ("user_annotation", "gloo:all_reduce")].map(
            |(cat, name)| json!({ "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args }),
        )
    });
    trace(rank, 2, events)
}

#[test]
fn times_give_bursts_gaps_and_the_rank_that_the_others_wait_for() {
    let workload = workload(&[timed_trace(0, [400.0; 3]), timed_trace(1, [100.0; 3])]);
    let slowest_rank = workload.communicators[0].slowest_rank;
    assert_eq!((workload.operations[0].calls, slowest_rank), (6, Some(1)));
    let timing = workload.timing.unwrap();
    let bursts = (timing.bursts, timing.largest_burst_bytes, timing.longest_gap_us);
    assert_eq!(bursts, (2, 16_000, Some(9100.0)));
    assert!((timing.mean_gigabytes_per_second - 24.0 / 10_400.0).abs() < 1e-9);
}

#[test]
fn each_call_counts_once_whichever_of_its_events_the_trace_has() {
    let mut rng = fastrand::Rng::with_seed(1);
    for has_ids in [true, false].repeat(100) {
        let (mut events, mut bytes) = (Vec::new(), 0);
        for call in 0..8 {
            let id = json!({ "External id": if has_ids { call + 1 } else { 0 } });
            let (elements, ts) = (rng.u64(1..3), 100 * call);
            let full = with(figures("allreduce", elements), id.clone());
            // The first call may have come before the trace began.
            let has_call = call > 0 || rng.bool();
            let kernel = rng.choice([None, Some(&id), Some(&full)]).unwrap();
            let kernel = if has_call { kernel } else { Some(&full) };
            if has_call {
                events.push(event("cpu_op", "record_param_comms", ts, full.clone()));
                events.push(event("user_annotation", "nccl:all_reduce", ts + 1, json!({})));
                events.push(event("cpu_op", "record_param_comms", ts + 9, figures("wait", 0)));
            }
            events.extend(
                kernel.map(|args| event("kernel", "ncclDevKernel_X()", ts + 20, args.clone())),
            );
            bytes += 4 * elements;
        }
        rng.shuffle(&mut events);
        let workload = workload(&[trace(0, 2, events)]);
        assert_eq!(totals(&workload), [("allreduce", 8, bytes)]);
        assert!(!has_ids || workload.left_out.is_empty());
    }
}

#[test]
fn what_cannot_be_counted_is_named() {
    let tensor =
        json!({ "Input Dims": [[], [10], [10]], "Input type": ["Scalar", "float", "float"] });
    let kernel = |name, ts| event("kernel", name, ts, json!({}));
    let vllm = "void vllm::cross_device_reduce_1stage<float, 2>(vllm::RankData*)";
    let workload = workload(&[trace(
        0,
        2,
        [
            event("cpu_op", "record_param_comms", 0, figures("allreduce", 1)),
            kernel("ncclDevKernel_AllReduce_Sum_f32_RING_LL(x)", 10),
            // A graph's kernels have no calls.
            kernel("ncclDevKernel_AllGather_RING_LL(x)", 20),
            event("cpu_op", "_C_custom_ar::all_reduce", 30, tensor.clone()),
            kernel(vllm, 40),
            kernel(vllm, 50),
            event("cpu_op", "symm_mem::multimem_all_gather_out", 60, tensor),
            event("cpu_op", "record_param_comms", 70, figures("shuffle", 1)),
            event("user_annotation", "gloo:broadcast", 90, json!({})),
            kernel("void at::native::reduce_kernel<512, AllReduceLike>(x)", 95),
        ],
    )]);
    assert_eq!(
        (totals(&workload), workload.needs.len(), workload.needs[0].bytes),
        (vec![("allreduce", 2, 44)], 1, 4)
    );
    let names = [
        "gloo:broadcast",
        "ncclDevKernel_AllGather_RING_LL",
        "shuffle",
        "symm_mem::multimem_all_gather_out",
        "vllm::cross_device_reduce_1stage",
    ];
    assert_eq!(left_out(&workload), names.map(|name| (name, 1)));
    let said = refusal(trace(0, 2, [kernel("void deep_ep::intranode::dispatch<8>()", 0)]));
    assert!(said.ends_with("These are not counted: deep_ep::intranode::dispatch"), "{said}");
}

pub fn uneven_alltoall(rank: u32, sent: &str, received: &str) -> String {
    let splits = json!({ "In split size": sent, "Out split size": received });
    trace(rank, 2, [event("kernel", "nccl", 0, with(figures("all_to_allv", 100 << rank), splits))])
}

#[test]
fn an_uneven_alltoall_has_each_pairs_bytes_and_is_no_need_or_disagreement() {
    let listed =
        workload(&[uneven_alltoall(0, "[1, 3]", "[1, 4]"), uneven_alltoall(1, "[4, 4]", "[3, 4]")]);
    assert_eq!(pairs(&listed), [(0, 1, 300), (1, 0, 400)]);
    assert!(!listed.matrices[0].estimate && listed.needs.is_empty());
    assert!(listed.communicators[0].disagreement.is_none());
    assert!(workload(&[uneven_alltoall(0, "[1, ...]", "[]")]).matrices[0].estimate);
    assert_eq!(workload(&[uneven_alltoall(0, "[2, 2]", "[]")]).needs.len(), 1);
}

#[test]
fn a_groups_ranks_come_from_the_header_where_events_shorten_them_and_peers_are_the_jobs_ranks() {
    let group =
        json!({ "Group size": 2, "Process Group Ranks": "[4, ...]", "Dst Rank": 6, "Src Rank": 4 });
    let trace =
        trace(4, 8, [event("cpu_op", "record_param_comms", 0, with(figures("send", 5), group))]);
    let header =
        r#""pg_config":[{"pg_name":"1","ranks":[4,5]},{"pg_name":"0","ranks":[4,6]}],"rank""#;
    assert_eq!(pairs(&workload(&[trace.replace(r#""rank""#, header)])), [(4, 6, 20)]);
}

#[test]
fn calls_tell_their_roots_and_peers_and_the_rank_of_a_trace_without_a_header() {
    let traces = [0, 1, 2].map(|rank| {
        let call = |ts, name, named_rank, group: &str, size: u32| {
            let more =
                json!({ "Rank": named_rank, "Process Group Name": group, "Group size": size });
            event("cpu_op", "record_param_comms", ts, with(figures(name, 6), more))
        };
        let mut events =
            vec![call(0, "broadcast", 2, "0", 3), call(40, "all_reduce", rank, "0", 3)];
        events.extend((rank == 1).then(|| call(20, "send", 0, "0", 3)));
        events.extend((rank == 2).then(|| call(20, "all_reduce", 0, "1", 1)));
        json!({ "traceEvents": events }).to_string()
    });
    let workload = workload(&traces);
    let needs = workload.needs.iter().map(|it| (it.collective, it.root, it.calls));
    assert_eq!(needs.sorted().collect_vec(), [("allreduce", None, 1), ("broadcast", Some(2), 1)]);
    // The allreduce puts 32 bytes on each link of the ring, and the broadcast 24 on two.
    assert_eq!(
        pairs(&workload).into_iter().sorted().collect_vec(),
        [(0, 1, 56), (1, 0, 24), (1, 2, 32), (2, 0, 56)]
    );
    assert!(workload.notes.iter().all(|note| !note.contains("PyTorch")), "{:?}", workload.notes);
}

#[test]
fn a_damaged_event_costs_only_itself_wherever_it_stands() {
    let faults: [&[u8]; 6] = [b"a\"b", b"f(\"x\", {\"y\"})", b"\x01", b"a\nb", b"\xa8", b"C:\\x\\"];
    for (fault, place) in faults.into_iter().cartesian_product(0..4) {
        let mut events =
            (0..3).map(|ts| event("kernel", "nccl", ts, figures("allreduce", 1))).collect_vec();
        events.insert(place, event("python_function", "NAME", 0, json!({})));
        let trace = format!("{:#}", trace(1, 2, events).parse::<Value>().unwrap());
        let (before, after) = trace.split_once("NAME").unwrap();
        let workload = workload(&[[before.as_bytes(), fault, after.as_bytes()].concat()]);
        assert_eq!((totals(&workload), workload.skipped_lines), (vec![("allreduce", 3, 12)], 1));
        assert!(workload.notes.iter().all(|note| !note.contains("cut off")));
    }
}

#[test]
fn numbers_may_have_a_point_and_a_trace_of_only_damaged_events_says_so() {
    let trace = trace(0, 2, [event("kernel", "nccl", 7, figures("allreduce", 100))]);
    assert_eq!(totals(&workload(&[trace.replace("100", "100.0")])), [("allreduce", 1, 400)]);
    assert!(refusal(trace.replace(":7", r#":"7""#)).ends_with("Damaged entries: 1"));
}

#[test]
fn a_long_trace_keeps_its_calls_without_descriptions_and_as_far_as_it_goes() {
    let args = with(
        figures("allreduce", 1),
        json!({ "Process Group Description": "NONE", "x": [{ "y": 1 }, { "y": 2 }] }),
    );
    let trace = trace(
        0,
        2,
        (0..20_000).map(|ts| event("kernel", "nccl", ts, with(args.clone(), json!({ "z": 1 })))),
    );
    let trace = trace.replace(r#""NONE""#, " ");
    let whole = workload(&[&trace]);
    assert_eq!((totals(&whole), whole.skipped_lines), (vec![("allreduce", 20_000, 80_000)], 0));
    let cut = workload(&[&trace[..trace.find(r#""ts":15000"#).unwrap()]]);
    assert_eq!((cut.operations[0].calls, cut.skipped_lines), (15_000, 1));
    assert!(cut.notes.iter().any(|note| note.contains("cut off")));
}

#[test]
fn calls_without_kernels_of_their_own_hide_no_kernel_of_a_graph() {
    let kernel = |name, ts| event("kernel", name, ts, json!({}));
    let send = |ts| event("cpu_op", "record_param_comms", ts, figures("send", 1));
    let others = [
        kernel("void rcclGenericKernel<1>(x)", 20),
        kernel("ncclDevKernel_AllGather(x)", 30),
        kernel("triton_poi_fused_all_reduce_0", 40),
    ];
    let batch = workload(&[trace(0, 2, [send(0), send(10)].into_iter().chain(others.clone()))]);
    assert_eq!(left_out(&batch), [("ncclDevKernel_AllGather", 1)]);
    let on_gloo = event("user_annotation", "gloo:all_reduce", 0, json!({}));
    let on_gloo = workload(&[trace(0, 2, [on_gloo].into_iter().chain(others))]);
    assert_eq!(left_out(&on_gloo), [("ncclDevKernel_AllGather", 1), ("rcclGenericKernel", 1)]);
}

#[test]
fn an_allgather_of_unequal_parts_is_no_need_or_disagreement() {
    let workload = workload(&[0, 1].map(|rank| {
        let call = event("cpu_op", "record_param_comms", 0, figures("all_gather", 5 << rank));
        trace(rank, 2, [call, event("user_annotation", "nccl:_broadcast_oop", 1, json!({}))])
    }));
    assert!(workload.needs.is_empty() && workload.communicators[0].disagreement.is_none());
    assert!(workload.matrices[0].estimate && workload.left_out.is_empty());
}

#[test]
fn a_trace_that_is_cut_off_anywhere_in_its_events_says_so() {
    let call = |ts| {
        event(
            "kernel",
            "nccl",
            ts,
            with(figures("allreduce", 1), json!({ "In split size": "[]", "z": [[1]] })),
        )
    };
    let (first, whole) = (trace(0, 2, [call(0)]), trace(0, 2, [call(0), call(1)]));
    for end in first.rfind(']').unwrap()..whole.rfind(']').unwrap() {
        assert!(
            workload(&[&whole[..end]]).notes.iter().any(|note| note.contains("cut off")),
            "{end}"
        );
    }
}
