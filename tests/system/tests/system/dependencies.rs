//! Dependencies point one way, as `docs/architecture.md` describes.

use std::collections::BTreeSet;
use std::process::Command;

/// Every crate that goes into a package.
fn linked_into(package: &str) -> BTreeSet<String> {
    let arguments = ["tree", "--offline", "--edges", "normal", "--prefix", "none", "--package"];
    let output = Command::new(env!("CARGO")).args(arguments).arg(package).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().skip(1).map(|line| line.split(' ').next().unwrap().to_owned()).collect()
}

#[test]
fn the_engine_has_no_network_no_database_and_no_async() {
    for (part, allowed) in [
        ("model", &[][..]),
        ("verify", &["model"]),
        ("simulate", &["model"]),
        ("compile", &["model", "verify"]),
        ("bound", &["model", "simulate"]),
        ("renumber", &["model", "compile", "simulate", "verify"]),
        ("formats", &["model", "verify"]),
        ("profile", &["model", "simulate"]),
        ("report", &["model", "profile", "simulate"]),
        ("synthesize", &["model", "bound", "compile", "formats", "simulate", "verify"]),
        ("solve", &["model", "bound", "compile", "formats", "simulate", "synthesize", "verify"]),
    ] {
        for name in linked_into(&format!("collsynth-{part}")) {
            let is_allowed = match name.strip_prefix("collsynth-") {
                Some(ours) => allowed.contains(&ours),
                None => !["tokio", "tonic", "prost", "sqlx"].contains(&&*name),
            };
            assert!(is_allowed, "{part} depends on {name}");
        }
    }
}

#[test]
fn solvers_and_the_database_stay_out_of_what_does_not_need_them() {
    for (package, barred) in [
        ("collsynth-agent", &["z3", "highs", "sqlx"][..]),
        ("collsynth-client", &["z3", "highs", "sqlx"]),
        ("collsynth-python", &["z3", "highs", "sqlx"]),
        ("collsynth-server", &["z3", "highs"]),
    ] {
        let linked = linked_into(package);
        assert!(linked.contains("tonic"));
        assert!(barred.iter().all(|&name| !linked.contains(name)), "{package}");
    }
}

#[test]
fn only_solve_brings_a_solver_into_the_engine() {
    let (solve, synthesize) = (linked_into("collsynth-solve"), linked_into("collsynth-synthesize"));
    for solver in ["z3", "highs"] {
        assert!(solve.contains(solver) && !synthesize.contains(solver), "{solver}");
    }
}

#[test]
fn what_is_loaded_into_a_job_has_no_solver_no_async_and_no_command_line() {
    for package in ["collsynth-runtime", "collsynth-nccl"] {
        let linked = linked_into(package);
        assert!(linked.contains("collsynth-verify"), "{package}");
        for name in ["z3", "highs", "tokio", "tonic", "clap"] {
            assert!(!linked.contains(name), "{package} depends on {name}");
        }
    }
}
