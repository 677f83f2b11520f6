//! The CUDA path, on the stand-ins: its order of calls, its contexts and its refusals.

use collsynth_model::{Protocol, Topology};
use collsynth_topology as topology;
use serde_json::Value;

use crate::support::{agent_on_stand_ins, expect_status, ring_allreduce, write_plan};

#[test]
fn the_cuda_path_keeps_the_rules_of_the_driver() {
    let folder = tempfile::tempdir().unwrap();
    let plan = write_plan(folder.path(), &ring_allreduce(4, Protocol::Simple));
    let run = |machine: &[(&str, &str)], flags: &str, status| {
        let mut command = agent_on_stand_ins(folder.path());
        command.envs(machine.iter().copied());
        let flags = ["--json", "-n", "2"].into_iter().chain(flags.split_whitespace());
        expect_status(command.arg("run").arg(&plan).args(flags), status)
    };
    let refusal = |machine: &[(&str, &str)], flags: &str, status, words: &str| {
        let (stdout, stderr) = run(machine, flags, status);
        assert!(stdout.is_empty() && stderr.contains(words), "{stdout}{stderr}");
    };
    refusal(&[("CUDA_VISIBLE_DEVICES", "")], "", 3, "pass --device host");
    refusal(&[("COLLSYNTH_NVRTC", "/no/libnvrtc.so.12")], "", 3, "/no/libnvrtc.so.12");
    refusal(&[("STAND_IN_NO_PEER", "1")], "", 3, "GPUs 0 and 1, which have no peer access");
    refusal(&[], "-g 5", 2, "1 to 4 of this machine's GPUs");
    refusal(&[("STAND_IN_SMS", "0")], "-g 1", 3, "4 thread blocks at once on GPU 0");
    refusal(&[("STAND_IN_MEMORY_MIB", "1024")], "-b 1G", 3, "of memory on GPU 0, which has");

    let three = [("CUDA_VISIBLE_DEVICES", "5,1,2"), ("STAND_IN_SMS", "4")];
    for (machine, flags, gpus, description) in [
        (&[][..], "-b 0 -e 8K -f 90 -d all -o avg -G 2", 4, "cuda: 4 x "),
        (&[], "-g 2", 2, "shared by 4 ranks. The times are not those of 4 GPUs"),
        (&three, "", 1, "shared by 4"),
    ] {
        let result: Value = serde_json::from_str(&run(machine, flags, 0).0).unwrap();
        assert_eq!((&result["device"], &result["gpus"]), (&"cuda".into(), &gpus.into()));
        assert!(result["description"].as_str().unwrap().contains(description), "{result}");
        assert!(result["rows"].as_array().unwrap().iter().all(|row| row["wrong"] == 0), "{result}");
    }
}

#[test]
fn a_plan_runs_on_gpus_that_are_wired_as_it_was_priced() {
    let folder = tempfile::tempdir().unwrap();
    let program = ring_allreduce(3, Protocol::Simple);
    let path = write_plan(folder.path(), &program);
    let mut plan = collsynth_proto::decode_plan(&std::fs::read(&path).unwrap()).unwrap();
    let of_dgx1 = |gpus: Vec<usize>| {
        let options = topology::Options { gpus: vec![gpus], ..Default::default() };
        topology::named_with("dgx1", &options).unwrap().topology
    };
    plan.request.topology = of_dgx1(vec![4, 6, 7]);
    std::fs::write(&path, collsynth_proto::v1::PlanFile::from(&plan).into_bytes()).unwrap();
    let run = |flags: &str, status| {
        let mut command = agent_on_stand_ins(folder.path());
        expect_status(command.arg("run").arg(&path).args(flags.split_whitespace()), status)
    };
    let gpus_of = |flags: &str| -> Vec<usize> {
        let (stdout, _) = run(flags, 0);
        let (list, _) = stdout.split_once("(GPUs ").unwrap().1.split_once(')').unwrap();
        list.split(',').map(|gpu| gpu.parse().unwrap()).collect()
    };
    let rates = |wiring: &Topology| {
        [(0, 1), (1, 2), (2, 0)]
            .map(|(from, to)| wiring.route(from, to).map(|route| route.bandwidth))
    };
    assert_ne!(rates(&of_dgx1(vec![0, 1, 2])), rates(&plan.request.topology));
    assert_eq!(rates(&of_dgx1(gpus_of("-n 1 -t dgx1"))), rates(&plan.request.topology));
    assert_eq!(gpus_of("-n 1 --gpus 5,0,3"), [5, 0, 3]);
    assert!(run("-t ring:8", 2).1.contains("no GPUs here have the links"));
    assert!(run("--gpus 0,1,1", 2).1.contains("different GPUs"));
}
