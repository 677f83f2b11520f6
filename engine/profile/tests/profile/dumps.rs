//! Dumps of PyTorch's flight recorder.

use std::process::Command;

use serde_json::{Value, json};

use crate::{pairs, refusal, totals, workload};

/// Calls of 100 floats in a group of three, numbered from `first`.
pub fn dump(first: u64, names: &[&str]) -> Value {
    let entries = (first..).zip(names).map(|(number, name)| {
        json!({
            "profiling_name": format!("nccl:{name}"), "process_group": ["0", "default_pg"],
            "record_id": number - 1, "collective_seq_id": number, "is_p2p": name.contains("->"),
            "input_sizes": [[10, 10]], "input_dtypes": ["Float"],
            "output_sizes": [[if name.contains("all_gather") { 300 } else { 100 }]], "output_dtypes": ["Float"],
            "time_created_ns": 1_800_000_000_000_000_000 + number * 1000, "duration_ms": 0.25,
            "time_discovered_started_ns": null, "frames": [{ "name": "é", "line": -1 }],
        })
    });
    json!({ "entries": Value::from_iter(entries), "pg_config": { "0": { "ranks": "[0, 1, 2]" } } })
}

pub fn pickled(data: &Value, protocol: u8) -> Vec<u8> {
    let script = "import json, pickle, sys; sys.stdout.buffer.write(pickle.dumps(json.loads(sys.argv[1]), int(sys.argv[2])))";
    let arguments = ["-c", script, &data.to_string(), &protocol.to_string()];
    Command::new("python3").args(arguments).output().unwrap().stdout
}

#[test]
fn both_forms_give_the_same_calls() {
    let dump = dump(1, &["all_reduce", "_all_gather_base", "barrier", "send 0->2", "shuffle"]);
    let from_json = workload(&[dump.to_string()]);
    assert_eq!(
        totals(&from_json),
        [("allgather", 1, 1200), ("allreduce", 1, 400), ("send", 1, 400)]
    );
    assert_eq!(pairs(&from_json), [(0, 1, 1333), (0, 2, 400)]);
    assert_eq!(json!(from_json.left_out), json!({ "nccl:shuffle": 1 }));
    for protocol in 2..=5 {
        assert_eq!(json!(workload(&[pickled(&dump, protocol)])), json!(from_json));
    }
}

#[test]
fn a_hang_is_found_though_ranks_have_kept_different_stretches() {
    let said = |last: Value| {
        let early = dump(7, &["broadcast", "barrier", "all_reduce", "all_to_all"]);
        let late = dump(9, &["all_reduce", "all_to_all"]);
        workload(&[early, late, last].map(|it| it.to_string())).communicators.remove(0).disagreement
    };
    assert_eq!(said(dump(8, &["barrier", "all_reduce", "all_to_all"])), None);
    let missing = "call 10 is missing on rank 2, but was made on rank 0 and 1 more";
    assert_eq!(said(dump(9, &["all_reduce"])).unwrap(), missing);
    let other =
        "call 10 is allreduce of 400 B (400 B) on rank 2, but alltoall on rank 0 and 1 more";
    assert_eq!(said(dump(10, &["all_reduce"])).unwrap(), other);
}

#[test]
fn a_pickle_with_code_or_without_bounds_is_refused() {
    assert!(
        refusal(b"\x80\x02cos\nsystem\n(X\x04\0\0\0truetR.").ends_with("byte 2 is not plain data")
    );
    let deep = [&b"\x80\x02N"[..], &[0x85; 100_000], b"."].concat();
    let within_itself = b"\x80\x02]q\0h\0a.".to_vec();
    let long_text = [&b"\x80\x02](X\0\0\x10\0"[..], &[b'a'; 1 << 20], b"q\0"].concat();
    let repeated = [long_text, b"h\0".repeat(100_000), b"e.".to_vec()].concat();
    for pickle in [deep, within_itself, repeated] {
        assert!(refusal(pickle).contains("over the limits"));
    }
}

/// Sets one field of each entry.
fn with(mut dump: Value, field: &str, values: Value) -> Value {
    for (entry, value) in
        dump["entries"].as_array_mut().unwrap().iter_mut().zip(values.as_array().unwrap())
    {
        entry[field] = value.clone();
    }
    dump
}

#[test]
fn a_call_of_an_unknown_type_is_named_and_not_counted_as_empty() {
    let dump = with(dump(1, &["all_reduce"; 2]), "input_dtypes", json!([["Int3"]]));
    let workload = workload(&[dump.to_string()]);
    assert_eq!((totals(&workload), workload.left_out.len()), (vec![("allreduce", 1, 400)], 1));
}

#[test]
fn a_scatter_has_one_size_whichever_list_has_the_parts() {
    let root = with(dump(1, &["scatter"]), "output_sizes", json!([[[100], [100], [100]]]));
    let root = with(root, "output_dtypes", json!([["Float", "Float", "Float"]]));
    let other = with(dump(1, &["scatter"]), "output_sizes", json!([[[0]]]));
    let workload = workload(&[root.to_string(), other.to_string()]);
    assert_eq!(totals(&workload), [("scatter", 2, 2400)]);
}

#[test]
fn the_end_of_a_batch_is_no_call_and_is_named_where_its_calls_are_missing() {
    let batches =
        dump(1, &["_broadcast_oop", "_broadcast_oop", "ALLGATHER_coalesced", "coalesced"]);
    let workload = workload(&[with(batches, "collective_seq_id", json!([1, 1, 1, 2])).to_string()]);
    assert_eq!(totals(&workload), [("broadcast", 2, 800)]);
    assert_eq!(json!(workload.left_out), json!({ "nccl:coalesced": 1 }));
}

#[test]
fn batches_of_sends_that_are_numbered_like_collectives_are_no_hang() {
    let once = dump(1, &["all_reduce", "send 0->1", "coalesced"]);
    let twice = dump(1, &["all_reduce", "send 1->0", "coalesced", "send 1->2", "coalesced"]);
    let dumps =
        [once, twice].map(|it| with(it, "collective_seq_id", json!([1, 2, 2, 3, 3])).to_string());
    assert_eq!(workload(&dumps).communicators[0].disagreement, None);
}

#[test]
fn a_rank_may_be_missing_from_a_groups_first_call() {
    let mut elsewhere = with(dump(1, &["all_reduce"]), "process_group", json!([["1", ""]]));
    elsewhere["pg_config"]["1"] = json!({ "ranks": "[1]" });
    let mut workload = workload(&[dump(1, &["all_reduce"]).to_string(), elsewhere.to_string()]);
    let said = workload.communicators.remove(0).disagreement.unwrap();
    assert_eq!(said, "call 1 is missing on rank 1, but was made on rank 0");
}
