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
