//! The selftest's checks of the library, on the stand-ins.

use serde_json::Value;

use crate::support::{agent_on_stand_ins, expect_status};

fn library_checks(machine: &[(&str, &str)], status: i32) -> Value {
    let cache = tempfile::tempdir().unwrap();
    let mut command = agent_on_stand_ins(cache.path());
    command.envs(machine.iter().copied()).args(["selftest", "--only", "library", "--json"]);
    serde_json::from_str(&expect_status(&mut command, status).0).unwrap()
}

fn failures(result: &Value) -> Vec<&str> {
    let checks = result["checks"].as_array().unwrap();
    checks.iter().filter_map(|check| check["failure"].as_str()).collect()
}

#[test]
fn on_several_gpus_the_library_is_checked_and_raced() {
    let result = library_checks(&[("CUDA_VISIBLE_DEVICES", "4,1,6,0,7")], 0);
    let checks = result["checks"].as_array().unwrap();
    assert_eq!(checks.len(), 12);
    assert!(checks.iter().all(|check| check["ranks"] == 5 && check["runs"] != 0), "{result}");
    let races = result["library"]["races"].as_array().unwrap();
    assert_eq!(races.len(), 6);
    assert!(races.iter().any(|race| race["times"]["nccl_us"].as_f64() > Some(0.0)), "{result}");
}

#[test]
fn on_one_gpu_two_ranks_share_it_and_nothing_is_timed() {
    let result = library_checks(&[("CUDA_VISIBLE_DEVICES", "2"), ("STAND_IN_ONE_HOST", "1")], 0);
    let checks = result["checks"].as_array().unwrap();
    assert_eq!(checks.len(), 11);
    assert!(checks.iter().all(|check| check["gpus"] == 1), "{result}");
    assert!(checks[0]["ranks"] == 2 && checks[10]["ranks"] == 4, "{result}");
    assert_eq!(result["library"]["races"], Value::Array(Vec::new()));
}

#[test]
fn right_results_from_nccl_alone_do_not_pass() {
    for (knob, cause) in [("STAND_IN_WRONG_GPU", "differs from NCCL's"), ("STAND_IN_NO_IPC", "IPC")]
    {
        let result = library_checks(&[("CUDA_VISIBLE_DEVICES", "0,1"), (knob, "1")], 1);
        assert!(matches!(failures(&result)[..], [only] if only.contains(cause)), "{result}");
    }
}
