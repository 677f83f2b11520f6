//! Logs, traces, dumps and reports in, workloads out.

mod corpus;
mod dumps;
mod logs;
#[path = "../../../../tests/needs.rs"]
mod needs;
mod traces;

use collsynth_profile::{Profile, Workload};
use serde_json::json;

/// Each file's name ends with its place in the list.
fn workload(files: &[impl AsRef<[u8]>]) -> Workload {
    let mut profile = Profile::default();
    for (rank, file) in files.iter().enumerate() {
        profile.read(&format!("run7/rank_{rank}.out"), file.as_ref()).unwrap();
    }
    profile.finish()
}

fn refusal(file: impl AsRef<[u8]>) -> String {
    Profile::default().read("", file.as_ref()).unwrap_err().to_string()
}

fn totals(workload: &Workload) -> Vec<(&str, u64, u64)> {
    workload.operations.iter().map(|it| (it.collective, it.calls, it.bytes)).collect()
}

fn pairs(workload: &Workload) -> Vec<(u32, u32, u64)> {
    workload.matrices[0].pairs.iter().map(|pair| (pair.from, pair.to, pair.bytes)).collect()
}

fn report(rank: u32) -> String {
    let row = json!({
        "collective": "broadcast", "communicator": "c", "rank": rank, "rank_count": 2, "ranks": [5, 3],
        "root": 1, "min_size": 600, "max_size": 1000, "bytes": 2600, "on_plan": 2, "on_nccl": 1,
    });
    format!("{:#}", json!({ "host": "a", "pid": rank, "nccl_version": 22703, "calls": [row] }))
}

#[test]
fn the_librarys_reports_give_needs_whether_calls_ran_on_plans_or_not() {
    let workload = workload(&[report(0), format!("$ cat report\r\n{}\r\n$ ", report(1))]);
    assert_eq!(
        (totals(&workload), pairs(&workload)),
        (vec![("broadcast", 6, 5200)], vec![(3, 5, 2600)])
    );
    let need = &workload.needs[0];
    assert_eq!(
        (need.ranks.clone(), need.root, need.max_size, need.calls),
        (Some(vec![5, 3]), Some(1), 1024, 3)
    );
}

#[test]
fn damaged_files_never_panic() {
    let mut rng = fastrand::Rng::with_seed(0);
    let captured = r#"{"capture":1,"call":{"host":"a","pid":1,"comm":"0x1","rank":1,"ranks":4,"name":"Scatter","count":5,"type":"ncclInt32","root":1,"algorithm":"","protocol":"","group":1,"time_us":9,"gpu_ns":70}}"#;
    let files = [
        logs::log(|rank| logs::call(rank, "Send", 9, 1) + &logs::call(rank, "Reduce", 9, 1)),
        traces::timed_trace(1, [1.0; 3]),
        traces::uneven_alltoall(0, "[1, 3]", "[1, 2]"),
        dumps::dump(7, &["all_reduce", "send 0->1", "gather"]).to_string(),
        report(1),
        format!("{captured}\n").repeat(3),
    ];
    let mut files = files.map(String::into_bytes).to_vec();
    files.push(dumps::pickled(&dumps::dump(1, &["all_reduce"]), 2));
    for file in files.iter().cycle().take(6000) {
        let mut bytes = file.clone();
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(..bytes.len());
            let with = rng
                .choice(["", "0", "9", "-", "\n", "99999", "18446744073709551615", "e99"])
                .unwrap();
            bytes.splice(at..at + rng.usize(..2), with.bytes());
        }
        let mut profile = Profile::default();
        let read = profile.read("", &bytes[..]);
        assert!(read.is_err() || !profile.finish().operations.is_empty());
    }
}
