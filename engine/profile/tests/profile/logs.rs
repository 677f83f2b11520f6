//! NCCL's logs.

use std::io::Write;

use collsynth_profile::{Profile, link_loads};
use itertools::Itertools;
use serde_json::json;

use crate::{pairs, totals, workload};

fn line(rank: u32, message: &str) -> String {
    format!("gpu1:{0}:{0} [{rank}] NCCL INFO {message}\n", 100 + rank)
}

/// Of floats, in a communicator of four.
pub fn call(rank: u32, name: &str, count: u64, root: u32) -> String {
    let buffers = "opCount 0 sendbuff (nil) recvbuff 0x1";
    let comm = format!("comm 0x5{rank} [nranks=4] stream 0x2");
    line(rank, &format!("{name}: {buffers} count {count} datatype 7 op 0 root {root} {comm}"))
}

/// The ring is 0 2 1 3, and the tree has 0 above 1, and 1 above 2 and 3.
pub fn log(calls: impl Fn(u32) -> String) -> String {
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
    profile.read("", log.as_bytes()).unwrap();
    let workload = profile.finish_on(|_| Some(topology.clone()));
    let loads = link_loads(&workload.matrices[0], &topology);
    assert_eq!(loads.iter().map(|load| load.bytes).collect_vec(), [1500; 8]);
}

#[test]
fn splits_are_joined_by_their_parent_and_colour_though_the_parent_has_no_calls() {
    for count in ["splitCount", "childCount"] {
        let workload = workload(&[log(|rank| {
            let (within, colour) = (rank / 2, rank % 2);
            let split = format!(
                "ncclCommSplit comm 0x6{rank} rank {within} nranks 2 cudaDev {rank} parent 0x5{rank} {count} 1 color {colour} key {rank}- Init START"
            );
            let call = call(rank, "AllReduce", 64 << colour, 0).replace("comm 0x5", "comm 0x6");
            line(rank, &split) + &call.replace("nranks=4", "nranks=2")
        })]);
        assert!(workload.communicators.iter().all(|it| it.disagreement.is_none() && !it.estimate));
        let groups = workload.needs.iter().map(|need| need.ranks.clone().unwrap()).collect_vec();
        assert_eq!(groups, [[1, 3], [0, 2]]);
    }
}

#[test]
fn an_init_line_may_start_with_its_rank() {
    let log = log(|rank| call(rank, "AllReduce", 8, 0)).replace("Init COMPLETE", "Init START");
    let workload = workload(&[log.replace("INFO ncclComm", "INFO [Rank 12] ncclComm")]);
    assert_eq!(workload.needs[0].ranks, Some(vec![0, 1, 2, 3]));
}

#[test]
fn rccls_pivot_is_an_alltoall() {
    for name in ["AllToAllPivot", "AlltoAllPivot"] {
        let workload = workload(&[log(|rank| call(rank, name, 10, 0))]);
        assert_eq!((totals(&workload), workload.skipped_lines), (vec![("alltoall", 4, 640)], 0));
    }
}

#[test]
fn ranks_with_one_address_and_process_id_are_told_apart_by_their_hosts() {
    let on_host = |text: String, rank: u32| {
        let host = format!("{}node{rank}:7:7", ["", "sum"][usize::from(text.contains("count 9"))]);
        text.replace(&format!("gpu1:10{rank}:10{rank}"), &host)
            .replace(&format!("0x5{rank}"), "0x5")
    };
    let inits = (0..4).map(|rank| {
        on_host(
            line(rank, &format!("comm 0x5 rank {rank} nranks 4 commId 0xab - Init COMPLETE")),
            rank,
        )
    });
    let calls = [9, 8, 9].into_iter().cartesian_product(0..4);
    let calls = calls.map(|(count, rank)| on_host(call(rank, "AllGather", count, 0), rank));
    let workload = workload(&[inits.chain(calls).collect::<String>()]);
    assert_eq!((workload.communicators.len(), workload.communicators[0].ranks_in_input), (1, 4));
    assert_eq!(pairs(&workload), [(0, 1, 312), (1, 2, 312), (2, 3, 312), (3, 0, 312)]);
}

#[test]
fn a_host_is_cut_down_to_another_only_where_that_one_lacks_the_gpu() {
    let odd_rank = |device: u32| {
        let others = (0..3).map(|rank| call(rank, "AllReduce", 8, 0).repeat(2));
        let odd = call(3, "AllReduce", 9, 0).replace("gpu1", "biggpu1");
        let log = others.collect::<String>() + &odd.replace("[3]", &format!("[{device}]"));
        workload(&[log]).communicators.remove(0).disagreement.unwrap()
    };
    assert!(odd_rank(3).contains("on GPU 3 of gpu1,"));
    assert!(odd_rank(0).contains("on GPU 0 of biggpu1,"));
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
