//! Logs and traces in, workloads out.

#[path = "../../../tests/needs.rs"]
mod needs;

use std::io::Write;

use collsynth_profile::{Profile, Workload, link_loads};
use itertools::Itertools;
use serde_json::{Value, json};

fn workload(files: &[impl AsRef<[u8]>]) -> Workload {
    let mut profile = Profile::default();
    files.iter().for_each(|file| profile.read(file.as_ref()).unwrap());
    profile.finish()
}

fn line(rank: u32, message: &str) -> String {
    format!("gpu1:{0}:{0} [{rank}] NCCL INFO {message}\n", 100 + rank)
}

/// Of floats, in a communicator of four.
fn call(rank: u32, name: &str, count: u64, root: u32) -> String {
    let buffers = "opCount 0 sendbuff (nil) recvbuff 0x1";
    let comm = format!("comm 0x5{rank} [nranks=4] stream 0x2");
    line(rank, &format!("{name}: {buffers} count {count} datatype 7 op 0 root {root} {comm}"))
}

/// The ring is 0 2 1 3, and the tree has 0 above 1, and 1 above 2 and 3.
fn log(calls: impl Fn(u32) -> String) -> String {
    let trees = ["1/-1/-1->0->-1", "2/3/-1->1->0", "-1/-1/-1->2->1", "-1/-1/-1->3->1"];
    let ranks = (0..4).map(|rank| {
        let init = format!("ncclCommInitRank comm 0x5{rank} rank {rank} nranks 4 cudaDev {rank} busId 7 commId 0xab - Init COMPLETE");
        line(rank, &format!("Trees [0] {}", trees[rank as usize])) + &line(rank, &init) + &calls(rank)
    });
    line(0, "Channel 00/01 :    0   2   1   3") + &ranks.collect::<String>()
}

fn bytes_sent(name: &str, algorithm: &str, root: u32) -> Vec<(u32, u32, u64)> {
    let chosen = line(0, &format!("{name}: 4000 Bytes -> Algo {algorithm} proto LL"));
    let count = if ["AllGather", "ReduceScatter"].contains(&name) { 250 } else { 1000 };
    let workload = workload(&[log(|rank| call(rank, name, count, root)) + &chosen]);
    let all = &workload.matrices[0];
    assert!(!all.estimate && all.pairs.iter().all(|pair| pair.transfers == 1));
    all.pairs.iter().map(|pair| (pair.from, pair.to, pair.bytes)).collect()
}

#[test]
fn matrices_follow_the_ring_or_the_tree_that_nccl_used() {
    let ring = |bytes| vec![(0, 2, bytes), (1, 3, bytes), (2, 1, bytes), (3, 0, bytes)];
    assert_eq!(bytes_sent("AllReduce", "RING", 0), ring(6000));
    assert_eq!(bytes_sent("AllGather", "RING", 0), ring(3000));
    assert_eq!(bytes_sent("ReduceScatter", "RING", 0), ring(3000));
    assert_eq!(bytes_sent("Broadcast", "RING", 1), [(0, 2, 4000), (1, 3, 4000), (3, 0, 4000)]);
    assert_eq!(bytes_sent("Reduce", "RING", 1), [(0, 2, 4000), (2, 1, 4000), (3, 0, 4000)]);
    let tree = [(0, 1), (1, 0), (1, 2), (1, 3), (2, 1), (3, 1)];
    assert_eq!(bytes_sent("AllReduce", "TREE", 0), tree.map(|(from, to)| (from, to, 4000)));
}

#[test]
fn a_matrix_without_init_lines_is_an_estimate_and_loads_the_links_on_its_way() {
    let workload =
        workload(&[(0..4).map(|rank| call(rank, "AllGather", 250, 0)).collect::<String>()]);
    assert!(workload.matrices[0].estimate && workload.needs[0].ranks.is_none());
    let loads = link_loads(&workload.matrices[0], &collsynth_topology::named("line:4").unwrap());
    assert_eq!(loads.iter().map(|load| load.bytes).collect_vec(), [3000; 6]);
}

#[test]
fn rings_that_the_input_lacks_are_searched_on_the_topology() {
    let topology = collsynth_topology::named("mesh:2x2").unwrap();
    let mut profile = Profile::default();
    let log: String = (0..4).map(|rank| call(rank, "AllGather", 250, 0)).collect();
    profile.read(log.as_bytes()).unwrap();
    let workload = profile.finish_on(|_| Some(topology.clone()));
    let loads = link_loads(&workload.matrices[0], &topology);
    assert_eq!(loads.iter().map(|load| load.bytes).collect_vec(), [1500; 8]);
}

#[test]
fn splits_are_joined_by_their_parent_and_colour_though_the_parent_has_no_calls() {
    let workload = workload(&[log(|rank| {
        let (within, colour) = (rank / 2, rank % 2);
        let split = format!(
            "ncclCommSplit comm 0x6{rank} rank {within} nranks 2 cudaDev {rank} parent 0x5{rank} splitCount 1 color {colour} key {rank}- Init START"
        );
        let call = call(rank, "AllReduce", 64 << colour, 0);
        line(rank, &split) + &call.replace("comm 0x5", "comm 0x6").replace("nranks=4", "nranks=2")
    })]);
    assert!(workload.communicators.iter().all(|it| it.disagreement.is_none() && !it.estimate));
    let groups = workload.needs.iter().map(|need| need.ranks.clone().unwrap()).collect_vec();
    assert_eq!(groups, [[1, 3], [0, 2]]);
}

#[test]
fn an_uneven_alltoall_is_an_estimate_and_no_disagreement() {
    let trace = |rank: u32| {
        let args = json!({ "Collective name": "all_to_allv", "In msg nelems": 10 + rank, "dtype": "Float", "In split size": format!("[10, {rank}]") });
        let events = [json!({ "cat": "kernel", "args": args })];
        json!({ "distributedInfo": { "rank": rank, "world_size": 2 }, "traceEvents": events })
            .to_string()
    };
    let workload = workload(&[trace(0), trace(1)]);
    assert!(workload.matrices[0].estimate && workload.communicators[0].disagreement.is_none());
}

#[test]
fn a_compressed_log_that_is_cut_off_keeps_its_calls() {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(log(|rank| call(rank, "AllReduce", 1, 0).repeat(2000)).as_bytes()).unwrap();
    let packed = packed.finish().unwrap();
    let workload = workload(&[&packed[..packed.len() / 2]]);
    assert!((2000..8000).contains(&workload.operations[0].calls));
    assert!(workload.notes.iter().any(|note| note.contains("cut off")));
}

#[test]
fn grouped_sends_to_all_are_an_alltoall_and_those_to_neighbours_are_not() {
    let exchange = |rank, peer| call(rank, "Send", 64, peer) + &call(rank, "Recv", 64, peer);
    let all = workload(&[log(|rank| (0..8).map(|peer| exchange(rank, peer % 4)).collect())]);
    let need = &all.needs[0];
    let in_sends = all.communicators[0].alltoalls_in_sends;
    assert_eq!((need.collective, need.calls, need.max_size, in_sends), ("alltoall", 2, 1024, 8));
    let halo =
        workload(&[log(|rank| [1, 3, 1, 3].map(|hop| exchange(rank, (rank + hop) % 4)).concat())]);
    assert!(halo.needs.is_empty());
}

#[test]
fn the_first_call_on_which_ranks_disagree_names_the_odd_rank_first() {
    let second = |rank| if rank == 2 { "Broadcast" } else { "AllReduce" };
    let calls = |rank| call(rank, "AllReduce", 8, 0) + &call(rank, second(rank), 8, 0);
    let said = "call 2 is broadcast of 32 B (32 B, root 0) on rank 2, but allreduce of 32 B (32 B) on rank 0 and 2 more";
    assert_eq!(workload(&[log(calls)]).communicators[0].disagreement.as_deref(), Some(said));
}

#[test]
fn a_log_reads_alike_however_it_was_saved() {
    let clean = log(|rank| call(rank, "AllReduce", 8, 0).repeat(700));
    let mut zipped = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    zipped.write_all(clean.as_bytes()).unwrap();
    let labelled =
        clean.lines().map(|line| format!("[1,3]<stdout>: {line}\r\n\r\n")).collect::<String>();
    let wide =
        "\u{feff}$ cat log\n".encode_utf16().chain(clean.encode_utf16()).flat_map(u16::to_le_bytes);
    let expected = json!(workload(&[&clean]));
    for saved in [zipped.finish().unwrap(), labelled.into_bytes(), wide.collect()] {
        assert_eq!(json!(workload(&[saved])), expected);
    }
    let coloured = clean.lines().zip(["\x1b[0m", "\x1b[1;32m", "\x1b[K"].iter().cycle());
    let coloured = coloured.map(|(line, code)| format!("{code}{line}\n")).collect::<String>();
    assert_eq!(json!(workload(&[coloured])), expected);
    let by_rank = (0..4)
        .map(|rank| clean.lines().filter(|line| line.contains(&format!(":10{rank}:"))).join("\n"));
    assert_eq!(json!(workload(&by_rank.collect_vec())), expected);
}

fn trace(rank: u32, durations: [f64; 3]) -> String {
    let events = [0.0, 500.0, 10_000.0].into_iter().zip(durations).flat_map(|(ts, dur)| {
        let args = json!({ "Input Dims": [[10, 100]], "Input type": ["float"] });
        [("cpu_op", "c10d::allreduce_"), ("user_annotation", "gloo:all_reduce")].map(
            |(cat, name)| json!({ "cat": cat, "name": name, "ts": ts, "dur": dur, "args": args }),
        )
    });
    json!({ "distributedInfo": { "rank": rank, "world_size": 2 }, "traceEvents": Value::from_iter(events) }).to_string()
}

#[test]
fn times_give_bursts_gaps_and_the_rank_that_the_others_wait_for() {
    let workload = workload(&[trace(0, [400.0; 3]), trace(1, [100.0; 3])]);
    let slowest_rank = workload.communicators[0].slowest_rank;
    assert_eq!((workload.operations[0].calls, slowest_rank), (6, Some(1)));
    let timing = workload.timing.unwrap();
    let bursts = (timing.bursts, timing.largest_burst_bytes, timing.longest_gap_us);
    assert_eq!(bursts, (2, 16_000, Some(9100.0)));
    assert!((timing.mean_gigabytes_per_second - 24.0 / 10_400.0).abs() < 1e-9);
}

#[test]
fn damaged_files_never_panic() {
    let mut rng = fastrand::Rng::with_seed(0);
    let captured = r#"{"capture":1,"call":{"host":"a","pid":1,"comm":"0x1","rank":1,"ranks":4,"name":"Scatter","count":5,"type":"ncclInt32","root":1,"algorithm":"","protocol":"","group":1,"time_us":9,"gpu_ns":70}}"#;
    let files = [
        log(|rank| call(rank, "Send", 9, 1) + &call(rank, "Reduce", 9, 1)),
        trace(1, [1.0; 3]),
        format!("{captured}\n").repeat(3),
    ];
    for file in files.iter().cycle().take(3000) {
        let mut bytes = file.clone().into_bytes();
        for _ in 0..rng.usize(1..6) {
            let at = rng.usize(..bytes.len());
            let with = rng
                .choice(["", "0", "9", "-", "\n", "99999", "18446744073709551615", "e99"])
                .unwrap();
            bytes.splice(at..at + rng.usize(..2), with.bytes());
        }
        let mut profile = Profile::default();
        let read = profile.read(&bytes[..]);
        assert!(read.is_err() || !profile.finish().operations.is_empty());
    }
}

#[test]
fn every_file_of_the_corpus_gives_its_counts_or_says_what_it_lacks() {
    let Some(corpus) = needs::path_from("COLLSYNTH_CORPUS") else { return };
    let read = |name: &str| std::fs::read(corpus.join("traces").join(name)).unwrap();
    let all: serde_json::Map<String, Value> =
        serde_json::from_slice(&read("expected.json")).unwrap();
    for (name, expected) in all {
        let mut profile = Profile::default();
        let result = profile.read(&read(&name)[..]);
        let Some(records) =
            expected["records"].as_object().or(expected["user_annotations"].as_object())
        else {
            assert!(result.unwrap_err().to_string().contains("lacks the calls"), "{name}");
            continue;
        };
        let workload = profile.finish();
        let plain = |name: &str| {
            name.to_lowercase().replace(['_', '-'], "").replace("nccl:", "").replace("base", "")
        };
        let wanted = records.iter().map(|(name, calls)| (plain(name), calls.as_u64().unwrap()));
        let wanted = wanted.sorted().collect_vec();
        let found = workload.operations.iter().map(|it| (plain(it.collective), it.calls));
        assert_eq!(found.collect_vec(), wanted, "{name}");
        let calls: u64 = wanted.iter().map(|(_, calls)| calls).sum();
        let has_others = expected["opcount_mentions"].as_u64().is_some_and(|all| all > calls);
        assert_eq!(workload.skipped_lines > 0, has_others, "{name}");
    }
    let mut disagreeing = workload(&[read("excerpt-ranks-disagree.log")]);
    let disagreement = disagreeing.communicators.remove(0).disagreement.unwrap();
    assert!(
        disagreement.starts_with("call 1 is allreduce") && disagreement.contains("GPU 2 of node01")
    );
    let runs = workload(&[read("nccl-2.12-allreduce-32ranks.log")]);
    assert_eq!(runs.gpus, 32);
    assert!(runs.communicators.iter().all(|it| it.disagreement.is_none()));
    let needs = workload(&[read("nccl-2.27-allreduce-tuning.log")]).needs;
    assert_eq!(needs.iter().map(|need| need.calls).sum::<u64>(), 495);
}
