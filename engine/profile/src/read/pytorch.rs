//! Traces of PyTorch's profiler, one for each rank. A trace shows one collective up to four times,
//! so only the kind of event that says most is counted.

use std::io::Read;

use collsynth_model::Kind;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde::de::{Deserializer, SeqAccess, Visitor};
use serde_json::Value;

use super::ReadError;
use crate::Profile;
use crate::call::{Call, MAX_COMMUNICATOR_RANKS, Op};
use crate::member::{Gpu, Member};

/// What `collsynth.torch` calls a collective that it has run on a plan.
const OWN_LABEL: &str = "collsynth:";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Trace {
    distributed_info: Option<Info>,
    #[serde(default)]
    base_time_nanoseconds: f64,
    #[serde(deserialize_with = "relevant_events")]
    trace_events: Vec<Event>,
}

#[derive(Deserialize)]
struct Info {
    rank: u32,
    world_size: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event {
    name: String,
    cat: String,
    ts: f64,
    dur: f64,
    args: Arguments,
}

/// Their types differ between versions.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Arguments {
    #[serde(rename = "Collective name")]
    collective: Value,
    #[serde(rename = "In msg nelems")]
    elements_in: Value,
    #[serde(rename = "Out msg nelems")]
    elements_out: Value,
    dtype: Value,
    #[serde(rename = "Group size")]
    group_size: Value,
    #[serde(rename = "Process Group Name")]
    group: Value,
    #[serde(rename = "Process Group Ranks")]
    group_ranks: Value,
    #[serde(rename = "Dst Rank", alias = "Src Rank")]
    peer: Value,
    #[serde(rename = "In split size")]
    splits: Value,
    #[serde(rename = "Input Dims")]
    dimensions: Value,
    #[serde(rename = "Input type")]
    types: Value,
    bytes: Value,
}

/// From what says most to what says least, and then the two that are always counted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum View {
    Kernel,
    Parameters,
    Annotation,
    OnPlan,
    Copy,
}

impl Event {
    fn view(&self) -> Option<View> {
        let is_labelled = |labels: &[&str]| labels.iter().any(|label| self.name.starts_with(label));
        Some(match &*self.cat.to_lowercase() {
            "gpu_memcpy" | "memcpy" => View::Copy,
            "gpu_user_annotation" => return None,
            "kernel" if self.args.collective.is_string() => View::Kernel,
            _ if self.args.collective.is_string() => View::Parameters,
            _ if is_labelled(&["nccl:", "gloo:"]) => View::Annotation,
            _ if is_labelled(&[OWN_LABEL]) => View::OnPlan,
            _ => return None,
        })
    }

    fn op(&self) -> Option<Op> {
        let name = self.args.collective.as_str().or(self.name.split([':', ' ']).nth(1))?;
        let name = name.to_lowercase().replace(['_', '-'], "");
        let kinds = Kind::STANDARD.map(|kind| (kind.name().replace('-', ""), Op::Collective(kind)));
        let mut known =
            kinds.into_iter().chain([("send".into(), Op::Send), ("recv".into(), Op::Recv)]);
        known.find(|(start, _)| name.starts_with(start)).map(|(_, op)| op)
    }

    /// A figure in our own label.
    fn labelled(&self, field: &str) -> Option<u64> {
        self.name
            .strip_prefix(OWN_LABEL)?
            .split(' ')
            .find_map(|word| word.strip_prefix(field)?.parse().ok())
    }

    /// As in nccl-tests.
    fn size(&self, op: Op, ranks: u32) -> Option<u64> {
        let Arguments { elements_in, elements_out, dtype, dimensions, types, .. } = &self.args;
        let of_tensor = |(shape, name): (&Value, &Value)| {
            let mut lengths = shape.as_array()?.iter().map(Value::as_u64);
            lengths.try_fold(type_bytes(name)?, |bytes, length| bytes.checked_mul(length?))
        };
        let of_annotation = || {
            let tensors = dimensions.as_array()?.iter().zip(types.as_array()?);
            tensors.filter_map(of_tensor).reduce(u64::saturating_add)
        };
        let of_parameters = |elements: &Value| elements.as_u64()?.checked_mul(type_bytes(dtype)?);
        let input = of_parameters(elements_in).or_else(of_annotation);
        let of_all = |part: Option<u64>| part?.checked_mul(ranks.into());
        self.labelled("size=").or(match op {
            Op::Collective(Kind::Allgather | Kind::Gather) => of_all(input),
            Op::Collective(Kind::Scatter) => of_all(of_parameters(elements_out)).or(input),
            _ => input,
        })
    }
}

fn type_bytes(name: &Value) -> Option<u64> {
    Some(match name.as_str()?.to_lowercase().trim_start_matches("c10::") {
        "bool" | "byte" | "char" | "signed char" | "unsigned char" => 1,
        "half" | "bfloat16" | "short" | "short int" => 2,
        "float" | "int" => 4,
        "double" | "long" | "long int" | "complexfloat" | "complex<float>" => 8,
        other if other.starts_with("float8") => 1,
        _ => return None,
    })
}

/// Nearly all events are of no use here, and are dropped as they are read.
fn relevant_events<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<Event>, D::Error> {
    struct Filter;
    impl<'de> Visitor<'de> for Filter {
        type Value = Vec<Event>;

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a list of events")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut all: A) -> Result<Vec<Event>, A::Error> {
            std::iter::from_fn(|| all.next_element::<Event>().transpose())
                .filter_ok(|event| event.view().is_some())
                .collect()
        }
    }
    deserializer.deserialize_seq(Filter)
}

pub fn read(profile: &mut Profile, text: impl Read) -> Result<(), ReadError> {
    let mut json = serde_json::Deserializer::from_reader(text);
    let mut trace = Trace::deserialize(&mut json).map_err(ReadError::Trace)?;
    trace.trace_events.sort_by(|a, b| a.ts.total_cmp(&b.ts));
    let views =
        trace.trace_events.iter().filter(|event| event.op().is_some()).filter_map(Event::view);
    let (best, has_plans) = (views.clone().min(), views.clone().contains(&View::OnPlan));
    let info = trace
        .distributed_info
        .take()
        .filter(|info| info.rank < info.world_size && info.world_size <= MAX_COMMUNICATOR_RANKS);
    let info = info.unwrap_or_else(|| {
        profile.notes.insert(
            "A PyTorch trace lacks `distributedInfo`, so its rank and the job's size are unknown.",
        );
        Info { rank: 0, world_size: 1 }
    });
    let mut members = FxHashMap::default();
    for event in &trace.trace_events {
        if event.view() == Some(View::Copy) {
            count_copy(profile, event);
            continue;
        }
        let Some(op) = event.op().filter(|_| [best, Some(View::OnPlan)].contains(&event.view()))
        else {
            continue;
        };
        // A plan runs as sends and receives.
        if has_plans && !matches!(op, Op::Collective(_)) {
            profile.notes.insert(
                "A trace has calls that ran on plans. Their sends and receives cannot be told from \
                 the job's own, so none is counted. Profile with COLLSYNTH_DISABLE=1 to see those.",
            );
            continue;
        }
        let ranks = event.args.group_size.as_u64().or(event.labelled("ranks="));
        let ranks = ranks.map_or(info.world_size, |ranks| ranks as u32);
        let peer = event.args.peer.as_u64().map(|peer| peer as u32);
        let size = event.size(op, ranks);
        let Some(call) =
            Call::new(op, size.unwrap_or(0).div_ceil(op.parts(ranks.max(1))), peer, ranks)
        else {
            profile.skipped_lines += 1;
            continue;
        };
        if size.is_none() {
            profile.notes.insert(
                "Some calls in a PyTorch trace lack their sizes: profile with record_shapes=True.",
            );
        }
        if event.view() == Some(View::Annotation) {
            profile.notes.insert(
                "A PyTorch trace names no groups and no roots, so its calls are taken to be of all \
                 ranks, with root 0. Its times are those on the CPU.",
            );
        }
        let group = (event.args.group.as_str().unwrap_or("0"), ranks);
        let member = match members.get(&group) {
            Some(&member) => member,
            None => {
                *members.entry(group).or_insert(profile.add_member(member(event, &info, group))?)
            }
        };
        let start_us = Some(event.ts + trace.base_time_nanoseconds / 1e3);
        let call = Call { size: size.unwrap_or(0), start_us, duration_us: Some(event.dur), ..call };
        // A kernel's name holds an algorithm, but NCCL runs any of them under that name.
        // Ranks may give an alltoall different sizes, and be right.
        profile.add(member, call, op != Op::Collective(Kind::Alltoall));
        let splits = event.args.splits.as_str().unwrap_or_default().trim_matches(['[', ']']);
        profile.members[member].has_uneven_alltoalls |=
            !splits.split(',').map(str::trim).all_equal();
    }
    Ok(())
}

fn member(event: &Event, info: &Info, (group, ranks): (&str, u32)) -> Member {
    let listed = event.args.group_ranks.as_str().and_then(|list| serde_json::from_str(list).ok());
    let listed = listed.filter(|list: &Vec<u32>| {
        list.len() == ranks as usize && list.iter().all(|&rank| rank < info.world_size)
    });
    let job_ranks = listed.or((ranks == info.world_size).then(|| (0..ranks).collect()));
    let rank = job_ranks.iter().flatten().position(|&rank| rank == info.rank).map(|at| at as u32);
    let id = job_ranks.as_ref().map(|list| format!("group {group} from rank {}", list[0]));
    let gpu = Gpu { device: Some(info.rank.into()), ..Gpu::default() };
    Member { gpu, ranks, rank, id, job_ranks, ..Member::default() }
}

fn count_copy(profile: &mut Profile, event: &Event) {
    let directions = [
        ("HtoD", "host to device"),
        ("DtoH", "device to host"),
        ("PtoP", "peer to peer"),
        ("DtoD", "within a device"),
    ];
    if let Some((_, direction)) = directions.into_iter().find(|(mark, _)| event.name.contains(mark))
    {
        let bytes = event.args.bytes.as_u64().unwrap_or(0);
        profile.copies.entry(direction).or_default().add_call(bytes);
    }
}
