//! `collsynth calibrate` lays each run on the GPUs that it ran on.

mod binary;
#[path = "../../tests/needs.rs"]
mod needs;

use std::fmt::Write;
use std::path::Path;

use collsynth_model::{Collective, Kind, Topology};
use collsynth_simulate::NcclModel;
use collsynth_topology::{Options, named_with, parse, parse_gpus};
use serde_json::Value;

use crate::binary::collsynth;

/// The report, or else `Null`, and what went to stderr.
fn calibrate(folder: &Path, arguments: &str) -> (Value, String) {
    let output = collsynth(folder, &format!("calibrate --json {arguments}")).output().unwrap();
    let report = output.status.success().then(|| serde_json::from_slice(&output.stdout).unwrap());
    (report.unwrap_or_default(), String::from_utf8(output.stderr).unwrap())
}

fn part(nodes: usize, gpus: &str) -> Options {
    Options { nodes: Some(nodes), gpus: parse_gpus(gpus).unwrap(), ..Options::default() }
}

fn dgx(nodes: usize, gpus: &str) -> Topology {
    named_with("dgx-h100", &part(nodes, gpus)).unwrap().topology
}

/// An allreduce that takes just what is predicted on `topology`. Each rank has a group, a host and a device.
fn run(topology: &Topology, ranks: impl IntoIterator<Item = (usize, usize, usize)>) -> String {
    let mut text = String::from("# Collective test starting: all_reduce_perf\n");
    for (rank, (group, host, gpu)) in ranks.into_iter().enumerate() {
        writeln!(text, "# Rank {rank} Group {group} Pid 7 on n{host} device {gpu}").unwrap();
    }
    let collective = Collective::new(Kind::Allreduce, topology.gpus(), 0).unwrap();
    let model = NcclModel::new(topology, &collective).unwrap();
    for size in (10..32).map(|power| 1u64 << power) {
        let time = model.predict_with(size, Default::default()).time_us;
        let algbw = size as f64 / time / 1e3;
        let busbw = algbw * (2.0 - 2.0 / topology.gpus() as f64);
        let timing = format!("{time:.2} {algbw:.2} {busbw:.2} 0");
        writeln!(text, "{size} {} float sum -1 {timing} {timing}", size / 4).unwrap();
    }
    text
}

/// Gives what went to stderr.
#[track_caller]
fn assert_exact(files: &[(&str, String)], arguments: &str, tables: usize) -> String {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let (report, stderr) = calibrate(folder.path(), arguments);
    assert_eq!(report["tables"].as_array().map(Vec::len), Some(tables), "{stderr}");
    for table in report["tables"].as_array().unwrap() {
        assert!(table["error_before"].as_f64().unwrap() < 0.005, "{arguments}: {report}");
    }
    assert!(!stderr.contains("hosts in the run"), "{stderr}");
    stderr
}

#[test]
fn runs_on_one_node_and_on_several_go_into_one_call() {
    let ranks = |count| (0..count).map(|rank| (0, rank / 8, rank % 8));
    let (one, two) = (run(&dgx(1, "0-7"), ranks(8)), run(&dgx(2, "0-7"), ranks(16)));
    let bare = one.lines().filter(|line| !line.contains("Rank")).collect::<Vec<_>>().join("\n");
    let pinned = run(&dgx(2, "0-1"), [(0, 0, 0), (0, 1, 0), (0, 0, 0), (0, 1, 0)]);
    let both = one.clone() + &two;
    let files = [("one", one), ("two", two), ("bare", bare), ("pinned", pinned), ("both", both)];
    let stderr = assert_exact(&files, "one two bare pinned both -t dgx-h100 --nodes 2", 6);
    assert!(stderr.contains("one:10: The run was on GPUs 0 to 7"), "{stderr}");
    assert!(stderr.contains("GPUs 0, 1, 8, 9"), "{stderr}");
}

#[test]
fn a_run_on_some_gpus_of_a_node_is_laid_on_those() {
    let cube = named_with("dgx1", &part(1, "4-6")).unwrap().topology;
    assert_exact(&[("run", run(&cube, (4..7).map(|gpu| (0, 0, gpu))))], "run -t dgx1", 1);
}

#[test]
fn a_split_run_is_fitted_on_one_group() {
    let rails = [("run", run(&dgx(2, "0"), (0..16).map(|rank| (rank % 8, rank / 8, rank % 8))))];
    for flags in ["", " --gpus 0", " --gpus 5"] {
        let stderr = assert_exact(&rails, &format!("run -t dgx-h100 --nodes 2{flags}"), 1);
        assert!(stderr.contains("NCCL_TESTS_SPLIT made 8 groups of 2"), "{stderr}");
    }
    let nodes = [("run", run(&dgx(1, "0-7"), (0..16).map(|rank| (rank / 8, rank / 8, rank % 8))))];
    assert_exact(&nodes, "run -t dgx-h100 --nodes 2", 1);
    assert_exact(&nodes, "run -t dgx-h100", 1);
}

#[test]
fn groups_that_share_a_nic_each_get_half_of_it() {
    let node = "GPU0 GPU1 NIC0\nGPU0 X NV12 PIX\nGPU1 NV12 X PIX\n";
    let half = Options { nic_bandwidth: Some(5.0), ..part(2, "0") };
    let ranks = (0..4).map(|rank| (rank % 2, rank / 2, rank % 2));
    let files = [("run", run(&parse(node, &half).unwrap().topology, ranks)), ("node", node.into())];
    assert_exact(&files, "run -t node --nodes 2 --nic-bandwidth 10GB/s", 1);
}

#[test]
fn real_json_and_split_runs_are_read() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    let folder = corpus.join("reports");
    for (arguments, rows) in [
        ("nccl-tests-json-a.json -t dgx-h100", 4),
        ("nccl-tests-split.txt -t dgx-h100 --nodes 2", 3),
        ("nccl-tests-split.txt -t dgx-h100 --nodes 2 --gpus 0", 3),
    ] {
        let (report, stderr) = calibrate(&folder, arguments);
        assert_eq!(report["tables"][0]["rows"], rows, "{stderr}");
    }
    let (_, stderr) = calibrate(&folder, "nccl-tests-split.txt -t dgx-h100");
    assert!(stderr.contains("NCCL_TESTS_SPLIT made 8 groups of 2 ranks on 2 hosts"), "{stderr}");
}
