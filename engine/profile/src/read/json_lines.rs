//! One JSON object a line, from NCCL's inspector or from our own capture.

use serde::Deserialize;

use super::ReadError;
use crate::Profile;
use crate::call::{Call, Method, Op};
use crate::member::Gpu;

#[derive(Deserialize)]
struct Line<'a> {
    #[serde(borrow)]
    call: Option<Captured<'a>>,
    dropped: Option<u64>,
    header: Option<Header<'a>>,
    metadata: Option<Metadata<'a>>,
    #[serde(alias = "p2p_perf")]
    coll_perf: Option<Inspected<'a>>,
}

#[derive(Deserialize)]
struct Captured<'a> {
    host: &'a str,
    pid: u64,
    comm: &'a str,
    rank: u32,
    ranks: u32,
    name: &'a str,
    count: u64,
    r#type: &'a str,
    root: u32,
    algorithm: &'a str,
    protocol: &'a str,
    group: u64,
    time_us: f64,
    gpu_ns: Option<f64>,
}

#[derive(Deserialize)]
struct Header<'a> {
    id: &'a str,
    rank: u32,
    n_ranks: u32,
}

#[derive(Deserialize)]
struct Metadata<'a> {
    dump_timestamp_us: f64,
    hostname: &'a str,
    pid: u64,
}

#[derive(Deserialize)]
struct Inspected<'a> {
    #[serde(alias = "p2p")]
    coll: &'a str,
    p2p_peer: Option<u32>,
    #[serde(alias = "p2p_msg_size_bytes")]
    coll_msg_size_bytes: u64,
    #[serde(alias = "p2p_exec_time_us")]
    coll_exec_time_us: f64,
}

struct Record<'a> {
    header: Header<'a>,
    host: &'a str,
    pid: u64,
    call: Call,
}

pub fn read(profile: &mut Profile, text: &[u8]) -> Result<(), ReadError> {
    if text.trim_ascii().is_empty() {
        return Ok(());
    }
    // A launcher may have put its label in front.
    let line = memchr::memchr(b'{', text)
        .and_then(|start| serde_json::from_slice::<Line>(&text[start..]).ok());
    if let Some(dropped) = line.as_ref().and_then(|line| line.dropped) {
        profile.dropped_calls = profile.dropped_calls.saturating_add(dropped);
        return Ok(());
    }
    let is_captured = line.as_ref().is_some_and(|line| line.call.is_some());
    let record =
        line.and_then(|line| if is_captured { captured(line.call?) } else { inspected(line) });
    let Some(Record { header, host, pid, call }) =
        record.filter(|it| it.header.rank < it.header.n_ranks)
    else {
        profile.skipped_lines += 1;
        return Ok(());
    };
    if !is_captured {
        profile.notes.insert(
            "The inspector keeps a sample of the calls, with no roots, and its times are those of \
             its dumps. So counts may be too low, and ranks are not compared.",
        );
    }
    let gpu = || Gpu { host: host.into(), pid: Some(pid), device: None };
    let member = profile.named_member((header.id, header.n_ranks, header.rank), gpu)?;
    profile.add(member, &call);
    if is_captured {
        profile.compare(member, &call);
    }
    Ok(())
}

fn captured(given: Captured) -> Option<Record> {
    // The first number in a name such as ncclBfloat16 is its bits. NCCL has no name for uint8.
    let digits =
        given.r#type.split(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
    let type_bytes = digits.map_or(Ok(8), str::parse::<u64>).ok()? / 8;
    let op = Op::of_nccl(given.name.as_bytes())?;
    let call = Call {
        method: Method::new(given.algorithm, given.protocol),
        group: given.group,
        start_us: Some(given.time_us),
        duration_us: given.gpu_ns.map(|ns| ns / 1e3),
        ..Call::new(op, given.count.checked_mul(type_bytes)?, Some(given.root), given.ranks)?
    };
    let header = Header { id: given.comm, rank: given.rank, n_ranks: given.ranks };
    Some(Record { header, host: given.host, pid: given.pid, call })
}

fn inspected(line: Line) -> Option<Record> {
    let (header, metadata, given) = (line.header?, line.metadata?, line.coll_perf?);
    let op = Op::of_nccl(given.coll.as_bytes())?;
    let call = Call {
        start_us: Some(metadata.dump_timestamp_us - given.coll_exec_time_us),
        duration_us: Some(given.coll_exec_time_us),
        ..Call::new(op, given.coll_msg_size_bytes, given.p2p_peer, header.n_ranks)?
    };
    Some(Record { header, host: metadata.hostname, pid: metadata.pid, call })
}
