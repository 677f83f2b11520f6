//! The plugin, under a driver that loads it as NCCL does.

use std::path::Path;
use std::process::Command;

use collsynth_profile::{Profile, Workload};
use tempfile::TempDir;

fn driver(folder: &Path, arguments: &[&str]) -> Command {
    let driver = folder.join("driver");
    assert!(
        Command::new("cc")
            .args(["tests/driver.c", "-ldl", "-o"])
            .arg(&driver)
            .status()
            .unwrap()
            .success()
    );
    let mut command = Command::new(driver);
    collsynth_capture::prepare(command.args(arguments), folder).unwrap();
    command
}

fn recorded(arguments: &[&str]) -> Workload {
    let folder = TempDir::new().unwrap();
    assert!(driver(folder.path(), arguments).output().unwrap().status.success());
    let mut profile = Profile::default();
    let files = std::fs::read_dir(&folder).unwrap().map(|file| file.unwrap().path());
    for file in files.filter(|file| file.extension().is_some_and(|end| end == "jsonl")) {
        profile.read("", std::fs::File::open(file).unwrap()).unwrap();
    }
    profile.finish()
}

#[test]
fn every_call_is_recorded_even_if_the_job_never_destroys_its_communicator() {
    for arguments in [&["100"][..], &["100", "no-finalize"]] {
        let workload = recorded(arguments);
        let totals: Vec<_> =
            workload.operations.iter().map(|it| (it.collective, it.calls, it.bytes)).collect();
        assert_eq!(totals, [("allreduce", 100, 100 << 20), ("recv", 4, 4096), ("send", 4, 4096)]);
        let communicator = &workload.communicators[0];
        assert_eq!((communicator.gpus, communicator.alltoalls_in_sends), (4, 1));
        assert_eq!(communicator.operations[0].algorithms, ["tree ll128"]);
        assert_eq!(communicator.mean_us_by_rank[&1], 30.0);
    }
}

#[test]
fn in_a_flood_each_call_is_written_or_counted_as_dropped() {
    let workload = recorded(&["200000"]);
    assert_eq!(workload.operations[0].calls + workload.dropped_calls, 200_000);
}

#[test]
fn a_folder_that_cannot_be_written_does_not_fail_the_job() {
    let folder = TempDir::new().unwrap();
    let output = driver(folder.path(), &["10"])
        .env("COLLSYNTH_CAPTURE_DIR", folder.path().join("gone"))
        .output()
        .unwrap();
    assert!(
        output.status.success()
            && String::from_utf8(output.stderr).unwrap().contains("cannot write")
    );
}

#[test]
fn nccl_is_kept_from_the_broadcasts_that_it_hides_from_plugins() {
    let (folder, mut job) = (TempDir::new().unwrap(), Command::new("printenv"));
    collsynth_capture::prepare(job.arg("NCCL_ALLGATHERV_ENABLE"), folder.path()).unwrap();
    assert_eq!(job.output().unwrap().stdout, b"0\n");
}

#[test]
#[ignore = "needs a checkout of NCCL in COLLSYNTH_NCCL_SOURCE"]
fn the_structures_are_those_of_nccls_headers() {
    let source = std::env::var_os("COLLSYNTH_NCCL_SOURCE").expect("COLLSYNTH_NCCL_SOURCE is set");
    let mut compiler = Command::new("c++");
    compiler.args(["-std=c++17", "-fsyntax-only", "tests/layouts.cpp", "-I"]);
    assert!(compiler.arg(Path::new(&source).join("src/include")).status().unwrap().success());
}

#[test]
fn a_second_job_leaves_the_library_of_the_first_untouched() {
    use std::os::unix::fs::MetadataExt;
    let folder = tempfile::tempdir().unwrap();
    let prepare = || {
        collsynth_capture::prepare(&mut Command::new("true"), folder.path()).unwrap();
        std::fs::File::open(folder.path().join("libnccl-profiler-collsynth.so")).unwrap()
    };
    let (first, second) = (prepare(), prepare());
    assert_ne!(first.metadata().unwrap().ino(), second.metadata().unwrap().ino());
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
}
