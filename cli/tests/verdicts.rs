//! What `collsynth plan` claims, and how sure it says that it is.

mod binary;
#[path = "../../tests/needs.rs"]
mod needs;

use std::path::Path;
use std::process::Output;

use serde_json::Value;

use crate::binary::collsynth;

fn run(folder: &Path, arguments: &str) -> Output {
    collsynth(folder, &format!("plan --budget=0s {arguments}")).output().unwrap()
}

fn plan_in(folder: &Path, arguments: &str) -> Value {
    let output = run(folder, &format!("{arguments} --json"));
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn said(arguments: &str) -> String {
    String::from_utf8(run(Path::new("."), arguments).stdout).unwrap()
}

#[test]
fn each_verdict_is_said_with_its_margin() {
    for (arguments, verdict, words) in [
        ("allgather -t dgx-h100 -s 64K", "plan_is_faster", "the plan is predicted to be 1."),
        ("allgather -t dgx-h100 --nodes 2 --gpus 0 -s 32M", "too_close_to_call", "use NCCL"),
        (
            "allgather -t dgx-a100 --gpus 0,1 -s 512M",
            "too_close_to_call",
            "within the model's error",
        ),
        ("allreduce -t dgx-h100 -s 4G", "nccl_is_faster", "use NCCL: it is predicted to be 1."),
    ] {
        let (plan, text) = (plan_in(Path::new("."), arguments), said(arguments));
        assert_eq!(plan["verdict"], verdict);
        assert_eq!(plan["use_nccl"], verdict != "plan_is_faster");
        let margin = format!("error is {:.0}%", 100.0 * plan["margin"].as_f64().unwrap());
        assert!(text.contains(words) && text.contains(&margin), "{text}");
    }
}

#[test]
fn the_limits_of_the_bound_and_of_the_library_are_said_where_they_apply() {
    for (arguments, words, applies) in [
        ("allreduce -t dgx-h100", "summing in the NVSwitches", true),
        ("allreduce -t dgx-a100", "summing in the NVSwitches", false),
        ("allgather -t gb200 --nodes 2", "needs NCCL 2.29.7", true),
        ("allgather -t gb200", "needs NCCL", false),
    ] {
        assert_eq!(said(&format!("{arguments} -s 1G")).contains(words), applies, "{arguments}");
    }
}

#[test]
fn without_peer_access_only_other_runtimes_get_a_plan() {
    let folder = tempfile::tempdir().unwrap();
    let pairs = include_str!("../../bench/bridged_pairs.txt");
    std::fs::write(folder.path().join("pairs"), pairs).unwrap();
    let request = "allgather -t pairs --gpu-model a100 --peer-access no -s 1G";
    let verdict = |more| plan_in(folder.path(), &format!("{request} {more}"))["verdict"].clone();
    assert_eq!(verdict("--runtime agent"), "cannot_run");
    assert_eq!(verdict("--runtime msccl"), "plan_is_faster");
    assert_eq!(verdict("--gpus 0,1"), "too_close_to_call");
    assert_eq!(run(folder.path(), &format!("{request} -o out")).status.code(), Some(2));
    assert!(!folder.path().join("out").exists());
}

#[test]
fn a_card_has_one_slot_for_its_peers_and_its_nic() {
    let request = "allgather -t ../runtime/tests/pcie.txt --gpu-model l40s --nodes 2";
    let plan = plan_in(Path::new("."), &format!("{request} -s 1G"));
    let through_slot_us = f64::from(15 << 26) / 32e3;
    assert!(plan["bound_us"].as_f64().unwrap() >= through_slot_us, "{plan}");
}

#[test]
fn no_gain_is_claimed_where_nccl_was_measured_to_be_as_fast() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    for (arguments, measured_us) in [
        ("reports/nvl72-nvls-rack.xml -s 1G", Some(3108.8)),
        ("reports/nvl72-nvls-rack.xml -s 4G", Some(10094.0)),
        ("reports/no-p2p-a-5090.txt -s 1G", Some(67100.0)),
        ("plans/nvl72-two-racks.json -s 1G", None),
    ] {
        let plan = plan_in(&corpus, &format!("allreduce -t {arguments}"));
        let error = measured_us.map_or(0.0, |us| plan["nccl_us"].as_f64().unwrap() / us - 1.0);
        assert!(plan["use_nccl"] == true && error.abs() < 0.1, "{arguments}: {plan}");
    }
}
