//! `plan`, `solve`, `pareto` and `profile`, as a user runs them.

mod binary;

use std::process::Command;

use collsynth_browser::Browser;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::binary::collsynth;

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        files
            .iter()
            .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        Self(folder)
    }

    /// Stdout and stderr.
    fn run(&self, arguments: &str, status: i32) -> (String, String) {
        let output = collsynth(&self.0, arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(status), "{arguments}: {output:?}");
        (String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    fn json(&self, arguments: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("--json {arguments}"), status).0).unwrap()
    }

    fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.0.path().join(name)).unwrap()
    }
}

#[test]
fn bad_input_to_plan_is_named_and_writes_nothing() {
    let link = |bandwidth: &str| {
        format!(r#"{{"gpus": 2, "links": [{{"between": [0, 1], "bandwidth": {bandwidth}}}]}}"#)
    };
    let folder = Folder::with(&[
        ("apart", r#"{"gpus": 2}"#),
        ("zero", &link(r#""0 GB/s""#)),
        ("bare", &link("25")),
    ]);
    for (arguments, cause) in [
        ("allreduce -t apart -s 1M", "disconnected"),
        ("allreduce -t zero -s 1M", "zero, line 1"),
        ("allreduce -t bare -s 1M", "has no unit"),
        ("broadcast -t dgx1 -s 1M --root 8", "root 8 is out of range"),
        ("allreduce -t dgx1 -s 0", "the size must be"),
        ("allreduce -t dgx-h100 --nodes 257 -s 1M", "the limit is 2048"),
        ("allsort -t dgx1 -s 1M", "unknown collective"),
        ("gather -t dgx1 -s 1M --runtime msccl", "has no gather"),
        ("allgather -t dgx1 -s 1M --sketch apart", "apart, line 1: missing field `nnodes`"),
    ] {
        let (stdout, stderr) = folder.run(&format!("plan {arguments} -o out"), 2);
        assert!(stdout.is_empty() && stderr.contains(cause), "{arguments}: {stderr}");
    }
    assert!(!folder.0.path().join("out").exists());
}

#[test]
fn a_range_of_sizes_gets_a_few_plans_and_a_plot() {
    let folder = Folder::with(&[]);
    folder.run("plan allreduce -t ring:3 -s 1M..8M --budget 0s --runtime torch", 0);
    folder.run("plan allreduce -t dgx1 --gpus 0-4 -s 1K..1G --budget 0s -o p.plan --plot p.svg", 0);
    let files = std::fs::read_dir(&folder.0)
        .unwrap()
        .map(|file| file.unwrap().file_name().into_string().unwrap());
    let plans: Vec<_> = files.filter(|name| name.ends_with(".plan")).collect();
    assert!((2..=8).contains(&plans.len()), "{plans:?}");
    assert!(plans.iter().all(|plan| folder.json(&format!("check {plan}"), 0)["ok"] == true));
    assert!(folder.read("p.svg").contains("NCCL"));
}

#[test]
fn solve_says_sat_unsat_or_unknown_and_repeats_itself() {
    let folder = Folder::with(&[]);
    let solve = |rest: &str, status| folder.json(&format!("solve {rest}"), status);
    let sat = "allgather -t dgx1 --chunks 6 --steps 3 --rounds 7 --seed 5 -o found";
    assert_eq!(solve(sat, 0), solve(sat, 0));
    folder.run("export found --format msccl-json -o found.json", 0);
    assert_eq!(folder.json("check found.json", 0)["ok"], true);
    let refuted = solve("allgather -t dgx1 --chunks 6 --steps 3 --rounds 6", 1);
    assert!(
        refuted["result"] == "unsat" && refuted["reason"].as_str().unwrap().contains("7 rounds")
    );
    assert_eq!(
        solve("allgather -t dgx1 --chunks 6 --steps 7 --method smt --budget 1ms", 3)["result"],
        "unknown"
    );
    for (question, steps) in [
        ("allreduce -t ring:5", 4),
        ("scan -t line:4", 3),
        ("broadcast --roots 0,3 -t ring:6", 3),
        ("allgather -t hub-and-spoke:4", 3),
    ] {
        assert_eq!(solve(question, 0)["steps"], steps, "{question}");
    }
}

#[test]
fn the_frontier_of_a_dgx1_allgather_has_the_points_of_the_paper() {
    let folder = Folder::with(&[]);
    let frontier = folder.json("pareto allgather -t dgx1 --plot f.svg", 0);
    let points = frontier["points"]
        .as_array()
        .unwrap()
        .iter()
        .map(|point| json!([point["chunks"], point["steps"], point["rounds"]]));
    assert_eq!(Value::from_iter(points), json!([[2, 2, 3], [6, 3, 7]]));
    assert!(folder.read("f.svg").starts_with("<svg"));
}

#[test]
fn a_profile_predicts_savings_and_draws_its_report() {
    let line = |rank: u32, call: u32| {
        let (header, metadata) = (
            json!({ "id": "<b>", "rank": rank, "n_ranks": 16 }),
            json!({ "inspector_output_format_version": "v4.0", "dump_timestamp_us": call * 9000, "hostname": "a", "pid": rank }),
        );
        json!({ "header": header, "metadata": metadata, "coll_perf": { "coll": "AllGather", "coll_msg_size_bytes": 1 << 26, "coll_exec_time_us": 900 + rank } }).to_string() + "\n"
    };
    let records: String = (0..48).map(|index| line(index % 16, index / 16)).collect();
    let folder = Folder::with(&[("records", &records), ("notes", "nothing here")]);
    let profile = folder.json(
        "profile records notes -t dgx-a100 --nodes 2 --runtime agent --html r.html --csv r.csv",
        0,
    );
    assert_eq!(
        (&profile["operations"][0]["bytes"], &profile["skipped_lines"]),
        (&json!(48u64 << 30), &json!(0))
    );
    let us = |field: &str| profile["prediction"][field].as_f64().unwrap();
    assert!(us("saving_us") > 0.2 * us("nccl_us") && us("nccl_us_with_slow_link") >= us("nccl_us"));
    let csv = folder.read("r.csv");
    let from_first = csv.lines().filter_map(|row| row.strip_prefix("all,0,")?.split(',').nth(1));
    assert!(
        from_first.map(|bytes| bytes.parse::<u64>().unwrap()).sum::<u64>().abs_diff(45 << 26) < 16
    );

    let mut browser = Browser::start();
    browser.open_html(&folder.read("r.html"));
    assert!(browser.texts(".heat")[0].contains("GPU 0 to GPU "));
    assert_eq!(browser.texts(".histogram td")[..2], ["1 GiB", "48"]);
    assert!(browser.texts("#timeline text").iter().any(|text| text.contains("Measured traffic")));
    assert!(
        !browser.overflows_at(400)
            && browser.problems().is_empty()
            && browser.requests().len() <= 1
    );

    assert!(folder.run("profile notes", 2).1.contains("notes: it has no calls"));
    assert!(folder.run("profile records -t dgx1", 2).1.contains("the job has 16 GPUs"));
}

#[test]
fn a_job_is_recorded_through_the_plugin() {
    let folder = Folder::with(&[]);
    let driver = concat!(env!("CARGO_MANIFEST_DIR"), "/../capture/tests/driver.c");
    assert!(
        Command::new("cc")
            .args([driver, "-ldl", "-o", "job"])
            .current_dir(&folder.0)
            .status()
            .unwrap()
            .success()
    );
    let live = folder.json("profile --records kept -- ./job 7", 0);
    assert_eq!(live["operations"][0]["calls"], 7);
    assert_eq!(folder.json("profile kept", 0), live);
    assert!(folder.run("profile -- true", 3).1.contains("recorded nothing"));
}

#[test]
fn a_reader_that_has_left_changes_neither_the_status_nor_stderr() {
    let folder = Folder::with(&[]);
    folder.run("plan allgather -t ring:4 -s 1M --budget 0s -o plan", 0);
    for arguments in
        ["topology ring:4", "show plan", "export plan --format msccl-json -o -", "completions bash"]
    {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = collsynth(&folder.0, arguments).stdout(writer).output().unwrap();
        assert!(output.status.success(), "{arguments}: {output:?}");
        assert_eq!(String::from_utf8(output.stderr).unwrap(), folder.run(arguments, 0).1);
    }
}

#[test]
fn solve_counts_rounds_in_the_unit_of_a_file_and_takes_any_scratch() {
    let wide = r#"{"links": [[0,2,0,2], [2,0,2,0], [0,2,0,2], [2,0,2,0]]}"#;
    let folder = Folder::with(&[("wide.json", wide)]);
    for question in [
        "allgather -t wide.json -c 2 --steps 2 -r 2",
        "allreduce -t ring:3 --steps 1 --scratch 2147483647",
        "gather -t line:3 --steps 2 -r 3 --method smt --scratch 4294967295",
    ] {
        assert_eq!(folder.json(&format!("solve {question}"), 0)["result"], "sat");
    }
}

#[test]
fn a_file_on_stdout_is_all_that_is_there() {
    let folder = Folder::with(&[]);
    folder.run("plan allgather -t ring:3 -s 1M --budget 0s -o plan", 0);
    for (arguments, end) in [
        ("show plan --html -", "</html>"),
        ("plan allgather -t ring:3 -s 1K..2K --budget 0s --plot -", "</svg>"),
        ("pareto allgather -t ring:3 --plot -", "</svg>"),
        ("topology ring:3 --plot -", "</svg>"),
    ] {
        let (out, _) = folder.run(arguments, 0);
        assert!(out.starts_with('<') && out.trim_end().ends_with(end), "{arguments}: {out}");
    }
}

#[test]
fn a_one_way_ring_in_a_taccl_file_keeps_its_links() {
    let ring = "[[0,0,1], [1,0,0], [0,1,0]]";
    let costs = ring.replace('1', "46");
    let file = format!(
        r#"{{"gpus_per_node": 3, "alpha": 0.3, "links": {ring}, "betas": {costs}, "invbws": {costs}}}"#
    );
    let folder = Folder::with(&[("ring.json", &file)]);
    assert_eq!(folder.json("plan allgather -t ring.json -s 1M --budget 0s", 0)["ranks"], 3);
}

#[test]
fn a_plan_for_an_msccl_runtime_runs_at_the_size_as_it_was_typed() {
    let folder = Folder::with(&[]);
    for (size, floats) in [("1G", 1 << 28), ("1000M", 250 << 20), ("4000008", 1_000_002)] {
        let plan = format!("plan allreduce -t dgx1 --gpus 0-5 -s {size} --runtime azure");
        folder.run(&format!("{plan} --budget 0s -o plan"), 0);
        let chunks = folder.json("show plan", 0)["program"]["buffer_chunks"].as_u64().unwrap();
        assert_eq!(floats % chunks, 0, "{size}: {chunks} chunks");
    }
}

#[test]
fn a_file_with_a_root_is_exported_only_for_calls_with_that_root() {
    let folder = Folder::with(&[]);
    folder.run("plan broadcast -t ring:3 -s 1K --runtime azure --budget 0s -o plan", 0);
    let export = "export plan --format msccl-xml --runtime azure -o out.xml";
    assert!(folder.run(export, 2).1.contains("--same-root"));
    folder.run(&format!("{export} --same-root"), 0);
}

#[test]
fn export_says_which_calls_a_file_will_not_get() {
    let folder = Folder::with(&[]);
    folder.run("plan allreduce -t ring:3 -s 1K --method ring --budget 0s -o plan", 0);
    let export = "export plan --format msccl-xml -o out.xml";
    // A plan of bursts is compiled again, and so fits a runtime that is named.
    assert!(!folder.run(&format!("{export} --runtime azure"), 0).1.contains("plan again"));
    let ((_, said), chunks) = (folder.run(export, 0), &folder.json(export, 0)["count_multiple"]);
    for part in [
        &format!("count is a multiple of {chunks} elements"),
        "avg",
        "plan again with --runtime msccl, azure or rccl",
    ] {
        assert!(said.contains(part), "{said}");
    }
}

#[test]
fn a_plan_that_would_be_too_large_is_refused_with_the_limit() {
    let folder = Folder::with(&[]);
    for (arguments, limit) in [
        ("alltoall -t ring:1024", "is 8388608"),
        ("alltoall -t torus:32x32 --without-link 0-1", "is 8388608"),
        ("alltoall -t dgx1 --nodes 256", "is 8388608"),
        ("alltoall -t line:80 --runtime rccl", "is 163800"),
        ("broadcast -t ring:1025 --runtime msccl", "is 1024"),
    ] {
        let (_, said) = folder.run(&format!("plan {arguments} -s 1G"), 2);
        assert!(said.contains(limit), "{said}");
    }
}
