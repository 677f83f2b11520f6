//! Other people's topology files, from the file to a verified plan.

use collsynth_model::Kind;
use collsynth_synthesize::quick;
use collsynth_topology::{Options, load, load_network};

use crate::{path_from, request};

#[test]
fn every_topology_file_gives_a_verified_plan_or_asks_for_the_model() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    let files =
        ["nvidia-smi", "nccl-xml"].map(|folder| std::fs::read_dir(corpus.join(folder)).unwrap());
    let files = files.into_iter().flatten().map(|file| file.unwrap().path().display().to_string());
    let mut planned = 0;
    for file in files.filter(|file| file.ends_with(".txt") || file.ends_with(".xml")) {
        let loaded = load(&file, &Options::default()).unwrap_or_else(|error| {
            assert!(error.to_string().contains("--gpu-model"), "{error}");
            load(&file, &Options { gpu_model: "a100".parse().ok(), ..Options::default() }).unwrap()
        });
        let plan = quick(&request(&loaded.topology, Kind::Allreduce, 64 << 20)).expect(&file);
        assert!(plan.predicted_us >= plan.bound_us, "{file}");
        planned += 1;
    }
    assert!(planned >= 26);
}

#[test]
fn every_slurm_file_gives_a_verified_plan() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    let files = std::fs::read_dir(corpus.join("slurm")).unwrap();
    let files = files.map(|file| file.unwrap().path().display().to_string());
    let files: Vec<_> = files.filter(|file| file.ends_with(".conf")).collect();
    assert!(files.len() >= 5);
    for file in files {
        let network = load_network(&file).unwrap();
        let options = Options { network, nodes: Some(4), ..Options::default() };
        let topology = load("dgx-h100", &options).expect(&file).topology;
        let plan = quick(&request(&topology, Kind::Allreduce, 64 << 20)).expect(&file);
        assert!(plan.predicted_us >= plan.bound_us, "{file}");
    }
}

#[test]
fn without_the_corpus_its_tests_fail_where_none_may_skip() {
    for (strict, passes) in [("", true), ("1", false)] {
        let mut tests = std::process::Command::new(std::env::current_exe().unwrap());
        tests.arg("every_slurm_file").env_remove("COLLSYNTH_CORPUS");
        let output = tests.env("COLLSYNTH_NO_SKIPS", strict).output().unwrap();
        assert_eq!(output.status.success(), passes, "{output:?}");
    }
}
