//! One process of the job: it follows the selftest's orders until its stdin ends.

use std::ffi::c_int;
use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, anyhow};
use collsynth_model::Rank;
use collsynth_runtime::cuda::{Current, Gpu, Handle, Stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::case::Placed;
use super::nccl::{Nccl, UniqueId, call};
use super::parts::{self, PARTS};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Only the first rank makes one.
    MakeId {
        rank: Rank,
    },
    Join {
        id: Vec<u8>,
        rank: Rank,
        ranks: usize,
        gpu: usize,
    },
    /// The place of one of [`PARTS`]. The answer is the number of calls that were checked.
    Check(usize),
    Race,
    Leave,
}

/// A rank of a communicator, with its GPU selected.
pub struct Member<'a> {
    pub nccl: &'a Nccl,
    pub comm: Handle,
    pub rank: Rank,
    pub ranks: usize,
    pub streams: [Stream; 2],
    /// The collectives that were called, and the results that were checked.
    pub calls: u64,
    pub runs: u32,
    /// While `comm` has a call that cannot end: the communicator of all, and that call.
    pub waiting: Option<(Handle, Placed)>,
    _current: Current,
}

pub fn follow_orders(nccl: &Path) -> anyhow::Result<()> {
    // NCCL's threads may run until the process ends, so it is never unloaded.
    let nccl = &*Box::leak(Box::new(Nccl::open(nccl)?));
    let (socket, mut member) = (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), None);
    for line in BufReader::new(&socket).lines() {
        let answer = follow(serde_json::from_str(&line?)?, nccl, &mut member);
        let answer = answer.map_err(|error| format!("{error:#}"));
        writeln!(&socket, "{}", serde_json::to_string(&answer)?)?;
    }
    Ok(())
}

fn follow<'a>(
    order: Order,
    nccl: &'a Nccl,
    joined: &mut Option<Member<'a>>,
) -> anyhow::Result<Value> {
    match (order, joined.as_mut()) {
        (Order::MakeId { rank }, _) => {
            let mut id = UniqueId([0; 128]);
            if rank == 0 {
                // SAFETY: NCCL stores one id.
                unsafe { call!(nccl, "ncclGetUniqueId", &raw mut id => *mut UniqueId) }?;
            }
            Ok(json!(id.0[..]))
        }
        (Order::Join { id, rank, ranks, gpu }, _) => {
            *joined = Some(join(nccl, UniqueId(id[..].try_into()?), rank, ranks, gpu)?);
            Ok(Value::Null)
        }
        (Order::Check(part), Some(member)) => Ok(json!(parts::run(member, PARTS[part].1)?)),
        (Order::Race, Some(member)) => Ok(json!(parts::race(member)?)),
        (Order::Leave, Some(member)) => {
            // SAFETY: no order follows this one.
            unsafe { call!(nccl, "ncclCommDestroy", member.comm => Handle) }?;
            Ok(Value::Null)
        }
        (_, None) => Err(anyhow!("there is no communicator yet")),
    }
}

fn join(
    nccl: &Nccl,
    id: UniqueId,
    rank: Rank,
    ranks: usize,
    gpu: usize,
) -> anyhow::Result<Member<'_>> {
    let gpu = Gpu::all()?.get(gpu).context("its GPU is gone")?;
    let (_current, mut comm) = (gpu.select()?, 0);
    // SAFETY: NCCL stores one handle, for the GPU that is selected.
    unsafe {
        call!(
            nccl, "ncclCommInitRank", &raw mut comm => *mut Handle, ranks as c_int => c_int,
            id => UniqueId, rank as c_int => c_int,
        )
    }?;
    let streams = [Stream::new(gpu)?, Stream::new(gpu)?];
    Ok(Member { nccl, comm, rank, ranks, streams, calls: 0, runs: 0, waiting: None, _current })
}
