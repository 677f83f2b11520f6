//! What PyTorch writes, one file for each rank: its profiler's traces, and its flight recorder's
//! dumps. Both have PyTorch's names for collectives, types and groups.

mod dump;
mod event;
mod pickle;
mod stream;
mod trace;
mod views;

use collsynth_model::Kind;
pub use dump::{read_json_dump, read_pickled_dump};
use serde_json::Value;
pub use trace::read_trace;

use crate::call::Op;
use crate::member::{Gpu, Member};
use crate::{Profile, ReadError};

pub const DUMP: &str = "flight recorder's dump";
const NO_ROOTS: &str = "Where PyTorch's files name no root, it is taken to be rank 0.";

/// Without the marks that PyTorch's spellings differ in: `_all_gather_base` is `allgatherbase`.
fn plain(name: &str) -> String {
    name.to_lowercase().replace(['_', '-'], "")
}

fn op_named(name: &str) -> Option<Op> {
    let name = plain(name);
    let kinds = Kind::STANDARD.map(Op::Collective);
    kinds.into_iter().chain([Op::Send, Op::Recv]).find(|op| name.starts_with(&plain(op.name())))
}

/// Recorded like calls, but they move none of the job's data.
fn is_bookkeeping(name: &str) -> bool {
    ["wait", "init", "barrier", "coalesced", "split"].contains(&&*plain(name))
}

fn type_bytes(name: &Value) -> Option<u64> {
    Some(match name.as_str()?.to_lowercase().trim_start_matches("c10::") {
        "bool" | "byte" | "char" | "signed char" | "unsigned char" => 1,
        "half" | "bfloat16" | "short" | "short int" | "uint16" => 2,
        "float" | "int" | "uint32" => 4,
        "double" | "long" | "long int" | "uint64" | "complexfloat" | "complex<float>" => 8,
        "complexdouble" | "complex<double>" => 16,
        other if other.starts_with("float8") || other.starts_with("float4") => 1,
        _ => return None,
    })
}

/// A tool that has rewritten the file may have made 1000 into 1000.0.
fn whole_number(value: &Value) -> Option<u64> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|it| it as u64)
}

/// The bytes of each tensor, from a list of shapes and one of types. Other arguments are passed over.
fn tensor_bytes<'a>(shapes: &'a Value, types: &'a Value) -> impl Iterator<Item = u64> + 'a {
    let items = |list: &'a Value| list.as_array().into_iter().flatten();
    items(shapes).zip(items(types)).filter_map(|(shape, name)| {
        let mut lengths = shape.as_array()?.iter().map(whole_number);
        lengths.try_fold(type_bytes(name)?, |bytes, length| bytes.checked_mul(length?))
    })
}

/// A list of numbers, or the text of one. `None` for one that PyTorch has shortened with `...`.
fn numbers<T: serde::de::DeserializeOwned>(list: &Value) -> Option<Vec<T>> {
    match list.as_str() {
        Some(text) => serde_json::from_str(text).ok(),
        None => serde_json::from_value(list.clone()).ok(),
    }
}

/// Adds the member that the job's rank `job_rank` is in a group.
fn add_member(
    profile: &mut Profile,
    (group, ranks): (&str, u32),
    job_ranks: Option<Vec<u32>>,
    job_rank: u32,
) -> Result<usize, ReadError> {
    let job_ranks = job_ranks.filter(|list| list.len() == ranks as usize);
    let rank = job_ranks.iter().flatten().position(|&rank| rank == job_rank).map(|at| at as u32);
    let id = job_ranks.as_ref().map(|list| format!("group {group} from rank {}", list[0]));
    let job_ranks = job_ranks.map(|list| profile.shared_list(&list));
    let gpu = Gpu { device: Some(job_rank.into()), ..Gpu::default() };
    profile.add_member(Member { gpu, ranks, rank, id, job_ranks, ..Member::default() })
}
