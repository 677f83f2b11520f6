//! `collsynth calibrate`.

mod binary;
#[path = "../../tests/needs.rs"]
mod needs;

use std::fmt::Write;
use std::path::Path;
use std::process::Output;

use collsynth_model::{Calibration, Collective, Kind, Request, Topology};
use collsynth_simulate::NcclModel;
use collsynth_topology::{Options, load, named};
use serde_json::Value;

use crate::binary::collsynth;

const SLOW: Calibration = Calibration {
    link_efficiency: Some(0.5),
    latency_scale: Some(2.0),
    network_efficiency: None,
    network_latency_scale: None,
    kernel: collsynth_model::KernelCosts::UNMEASURED,
};

fn calibrate(folder: &Path, arguments: &str) -> Output {
    collsynth(folder, &format!("calibrate {arguments}")).output().unwrap()
}

fn json_of(output: &Output) -> Value {
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice(&output.stdout).unwrap()
}

fn allgather() -> Collective {
    Collective::new(Kind::Allgather, 8, 0).unwrap()
}

/// The rows of an allgather on a slow DGX A100, with no header and no checks to tell it by.
fn table(powers: std::ops::Range<u32>) -> String {
    let model = NcclModel::new(&named("dgx-a100").unwrap(), &allgather()).unwrap();
    let mut text = String::new();
    for size in powers.map(|power| 1u64 << power) {
        let time = model.predict_with(size, SLOW).time_us;
        let algbw = size as f64 / time / 1e3;
        let timing = format!("{time:.2} {algbw:.2} {:.2} N/A", algbw * 7.0 / 8.0);
        writeln!(text, "{size} {} float none -1 {timing} {timing}", size / 32).unwrap();
    }
    text
}

fn folder_with(files: &[(&str, &str)]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    folder
}

fn saved(folder: &Path, file: &str) -> Topology {
    load(folder.join(file).to_str().unwrap(), &Options::default()).unwrap().topology
}

fn assert_slow(Calibration { link_efficiency, latency_scale, .. }: Calibration) {
    assert!((link_efficiency.unwrap() - 0.5).abs() < 0.01, "{link_efficiency:?}");
    assert!((latency_scale.unwrap() - 2.0).abs() < 0.04, "{latency_scale:?}");
}

#[test]
fn the_written_topology_has_the_calibration_and_a_cache_key_of_its_own() {
    let folder = folder_with(&[("run", &format!("./all_gather_perf\n{}", table(10..32)))]);
    let report = json_of(&calibrate(folder.path(), "run -t dgx-a100 -o slow.json --json"));
    assert!(report["tables"][0]["error_before"].as_f64().unwrap() > 0.3);
    assert!(report["tables"][0]["error_after"].as_f64().unwrap() < 0.01);

    let (usual, slow) = (named("dgx-a100").unwrap(), saved(folder.path(), "slow.json"));
    assert_slow(slow.wiring().calibration);
    assert_eq!(slow.wiring().links, usual.wiring().links);
    let key = |topology| Request::new(topology, allgather(), 1 << 20).unwrap().key();
    assert_ne!(key(usual), key(slow));
}

#[test]
fn a_calibration_carries_over_to_other_nodes_and_a_tray_stays_a_tray() {
    let folder = folder_with(&[("run", &format!("./all_gather_perf\n{}", table(10..32)))]);
    json_of(&calibrate(folder.path(), "run -t dgx-a100 -o slow.json --json"));
    let topology = |arguments: &str| {
        json_of(&collsynth(&folder, &format!("topology --json {arguments}")).output().unwrap())
    };
    topology("gb300 --calibration slow.json -o tray.json");
    assert_eq!(topology("tray.json --nodes 36 -o racks.json")["domains"], 2);
    assert_slow(saved(folder.path(), "racks.json").wiring().calibration);
}

#[test]
fn the_kernels_costs_stay_in_force_beside_the_fitted_figures() {
    let folder = folder_with(&[
        ("run", &format!("./all_gather_perf\n{}", table(10..32))),
        ("old.json", r#"{"calibration": {"kernel": {"start_us": 1.5, "step_us": 9}}}"#),
        ("new.json", r#"{"calibration": {"kernel": {"step_us": 0.25}}}"#),
    ]);
    let given = "--calibration old.json --calibration new.json";
    json_of(&calibrate(folder.path(), &format!("run -t dgx-a100 {given} -o both --json")));
    json_of(&calibrate(folder.path(), "run -t both -o again --json"));
    let calibration = saved(folder.path(), "again").wiring().calibration;
    assert_slow(calibration);
    assert_eq!((calibration.kernel.start_us, calibration.kernel.step_us), (Some(1.5), Some(0.25)));
}

#[test]
fn a_figure_that_the_sizes_do_not_tell_is_kept() {
    let folder = folder_with(&[("small", &table(6..12)), ("large", &table(29..34))]);
    let first = calibrate(folder.path(), "small -t dgx-a100 --collective allgather -o a --json");
    assert_eq!(json_of(&first)["link_efficiency"], Value::Null);
    assert!(String::from_utf8_lossy(&first.stderr).contains("no row is limited by the links"));
    let second = calibrate(folder.path(), "large -t a --collective allgather -o b --json");
    assert_eq!(json_of(&second)["latency_scale"], Value::Null);
    assert_slow(saved(folder.path(), "b").wiring().calibration);
}

#[test]
fn bad_input_is_named_and_nothing_is_written() {
    let listed = format!("# Rank 3 Pid 7 on host device 3\n{}", table(20..30));
    let files = [("bare", &*table(20..30)), ("listed", &listed), ("notes", "to do\n")];
    let folder = folder_with(&files);
    for (arguments, message) in [
        ("bare -t dgx-a100", "bare:1: the table could be of allgather or alltoall"),
        ("bare -t dgx-a100 --gpus 0,1", "not those of 2 ranks"),
        ("bare -t dgx-a100 --gpus 0", "a single GPU"),
        ("listed -t dgx-a100", "listed:2: the run has 4 ranks but the topology has 8 GPUs"),
        ("notes -t dgx-a100", "notes: it has no row of nccl-tests results"),
        ("absent -t dgx-a100", "cannot read absent"),
        ("bare -t dgx-a100 --calibration notes", "notes: it has no calibration"),
    ] {
        let output = calibrate(folder.path(), &format!("{arguments} -o out"));
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && stderr.contains(message), "{stderr}");
        assert!(!folder.path().join("out").exists());
    }
}

#[test]
fn real_runs_that_the_usual_figures_were_not_fitted_to_confirm_them() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    for (arguments, efficiency) in [
        ("nccl-tests-2024-h100.txt -t dgx-h100 --json", 0.8),
        ("nccl-tests-old-allgather.txt -t dgx-a100 --json", 0.76),
    ] {
        let report = json_of(&calibrate(&corpus.join("traces"), arguments));
        assert!(
            (report["link_efficiency"].as_f64().unwrap() - efficiency).abs() < 0.03,
            "{report}"
        );
        assert!(report["tables"][0]["error_after"].as_f64().unwrap() < 0.1, "{report}");
    }
}
