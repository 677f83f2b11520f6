//! `collsynth topology` on files in the shape of users' reports: racks, NCCL's dumps and Slurm's
//! networks. These pass if COLLSYNTH_CORPUS is unset.

mod binary;
#[path = "../../tests/needs.rs"]
mod needs;

use std::process::Output;

use serde_json::{Value, json};

use crate::binary::collsynth;

fn run(arguments: &str) -> Option<Output> {
    let folder = needs::path_from("COLLSYNTH_CORPUS")?.join("reports");
    Some(collsynth(folder, &format!("topology --json {arguments}")).output().unwrap())
}

fn described(arguments: &str) -> Option<Value> {
    let output = run(arguments)?;
    assert!(output.status.success(), "{arguments}: {output:?}");
    Some(serde_json::from_slice(&output.stdout).unwrap())
}

#[test]
fn the_bounds_are_those_of_the_real_machines() {
    for (arguments, collective, bound, warnings) in [
        ("gb200 --nodes 18", "allreduce", 456.3, 0),
        ("nvl72-a-tray.txt --nodes 18", "allreduce", 456.3, 0),
        (
            "nvl72-b-tray.xml --network nvl72-b-blocks.conf --hosts gpu[01-18]",
            "allreduce",
            456.3,
            0,
        ),
        ("gb300 --network scontrol-blocks-a.txt --hosts gpu[19-36]", "allreduce", 456.3, 0),
        ("nvl72-nvls-rack.xml", "allreduce", 456.3, 0),
        ("nvl72-c-two-trays.xml --nodes 9 --nvlink-domain 18", "allreduce", 456.3, 0),
        ("c2c-a-gb10.xml --nodes 2", "allgather", 64.0, 0),
        ("impossible-a-peer-as-switch.xml", "allgather", 1028.6, 1),
        ("mi355x.xml", "allgather", 614.4, 0),
        ("mi300x", "allgather", 512.0, 0),
        ("mi250-false-warning.xml", "allgather", 333.3, 0),
    ] {
        let Some(found) = described(arguments) else { return };
        let error = found["bounds"][collective].as_f64().unwrap() - bound;
        assert!(error.abs() < 0.05, "{arguments}: {found}");
        assert_eq!(found["warnings"].as_array().unwrap().len(), warnings, "{arguments}: {found}");
    }
}

#[test]
fn nodes_are_placed_in_domains_and_networks() {
    for (arguments, gpus_nodes_and_domains) in [
        ("nvl72-c-two-trays.xml --nodes 2", [16, 4, 2]),
        ("nvl72-b-tray.xml --network nvl72-b-blocks.conf --hosts gpu[17-20]", [16, 4, 2]),
        ("dgx-h100 --network slurm-yaml-a-tree.yaml --hosts gpu[03-06]", [32, 4, 4]),
        ("dgx-h100 --network slurm-yaml-a-tree.yaml:fabric --nodes 2", [16, 2, 2]),
        ("dgx-h100 --network scontrol-blocks-a.txt --hosts gpu[03-06]", [32, 4, 4]),
        ("dgx-h100 --network slurm-ring.conf --hosts gpu[03-06]", [32, 4, 4]),
    ] {
        let Some(found) = described(arguments) else { return };
        let counts = json!([found["gpus"], found["nodes"], found["domains"]]);
        assert_eq!(counts, json!(gpus_nodes_and_domains), "{arguments}");
    }
}

#[test]
fn a_file_of_hints_is_refused_with_what_to_give_in_its_place() {
    let Some(output) = run("aws-hint-a-nics-only.xml --gpu-model h100") else { return };
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(said.contains("NCCL_TOPO_DUMP_FILE") && said.contains("nvidia-smi topo -m"), "{said}");
}
