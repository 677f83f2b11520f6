//! Dependencies point one way, as `docs/architecture.md` describes.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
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
    const BELOW_TARGET: &[&str] = &["model", "compile", "formats", "simulate", "verify"];
    for (part, allowed) in [
        ("model", &[][..]),
        ("verify", &["model"]),
        ("simulate", &["model"]),
        ("compile", &["model", "verify"]),
        ("formats", &["model", "verify"]),
        ("topology", &["model", "formats", "verify"]),
        ("profile", &[BELOW_TARGET, &["target", "renumber", "topology"]].concat()),
        ("target", BELOW_TARGET),
        ("renumber", &[BELOW_TARGET, &["target"]].concat()),
        ("report", &[BELOW_TARGET, &["target", "renumber", "topology", "profile"]].concat()),
        ("synthesize", &[BELOW_TARGET, &["target", "renumber"]].concat()),
        ("solve", &[BELOW_TARGET, &["target", "renumber", "synthesize"]].concat()),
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

#[test]
fn the_store_links_no_compiler_and_no_simulator() {
    let ours =
        linked_into("collsynth-store").into_iter().filter(|name| name.starts_with("collsynth"));
    assert_eq!(Vec::from_iter(ours), ["collsynth-model", "collsynth-proto", "collsynth-verify"]);
}

/// The text of each file below a folder of the repository, by its path from there.
fn sources(folder: &str) -> BTreeMap<PathBuf, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(folder);
    let (mut found, mut waiting) = (BTreeMap::new(), vec![root.clone()]);
    while let Some(path) = waiting.pop() {
        if path.is_dir() {
            waiting.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else {
            let text = std::fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]").next().unwrap().to_owned();
            found.insert(path.strip_prefix(&root).unwrap().to_owned(), code);
        }
    }
    assert!(found.len() > 5, "{folder}");
    found
}

#[test]
fn synthesis_never_asks_which_runtime_it_serves() {
    for (path, code) in ["engine/synthesize/src", "engine/solve/src"].into_iter().flat_map(sources)
    {
        for word in ["Runtime::", "reads_xml", "collsynth_formats", "Kernel"] {
            assert!(!code.contains(word), "{} names {word}", path.display());
        }
    }
}

#[test]
fn no_files_of_the_command_line_import_each_other_in_a_circle() {
    let files = sources("cli/src").into_iter().map(|(path, code)| {
        let name = path.with_extension("").to_str().unwrap().replace("/mod", "").replace('/', "::");
        (name, code)
    });
    let files = BTreeMap::from_iter(files);
    let imports = |name: &str| {
        let parent = name.rsplit_once("::").map(|(parent, _)| parent);
        let code =
            files[name].replace("super::", &format!("crate::{}::", parent.unwrap_or("main")));
        // A path leads to the deepest module that it names.
        let paths = code.split("crate::").skip(1).filter_map(|path| {
            files.keys().rfind(|module| path.starts_with(&format!("{module}::")))
        });
        let children = files.keys().filter(|module| module.starts_with(&format!("{name}::")));
        BTreeSet::from_iter(paths.chain(children))
    };
    let mut left = BTreeMap::from_iter(files.keys().map(|name| (name, imports(name))));
    assert!(left.values().map(BTreeSet::len).sum::<usize>() > files.len());
    while let Some(&free) =
        left.keys().find(|&name| left[name].iter().all(|it| !left.contains_key(it)))
    {
        left.remove(free);
    }
    assert!(left.is_empty(), "{left:#?}");
}
