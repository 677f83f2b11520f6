//! One event of a trace, and what it shows.

use collsynth_model::Kind;
use serde::Deserialize;
use serde_json::Value;

use super::{op_named, plain, tensor_bytes, type_bytes, whole_number};
use crate::call::Op;

/// The operators of symmetric memory, vLLM and SGLang.
const OTHER_LIBRARIES: [&str; 3] = ["symm_mem::", "_C_custom_ar::", "sgl_kernel::"];
const COLLECTIVE_WORDS: [&str; 6] =
    ["allreduce", "allgather", "reducescatter", "alltoall", "crossdevicereduce", "nvshmem"];
/// Inductor names these kernels after the operators around them, which may be collectives.
const COMPILED_ARITHMETIC: [&str; 4] = ["triton_poi_", "triton_red_", "triton_per_", "triton_tem_"];
/// DeepEP's kernels are `dispatch` and `combine` in these namespaces.
const EXPERT_NAMESPACES: [&str; 3] = ["internode::", "intranode::", "internode_ll::"];

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    pub name: String,
    cat: String,
    pub ts: f64,
    pub dur: f64,
    pub args: Arguments,
}

/// Their types differ between versions.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    /// A kernel has that of the call that launched it, in most versions.
    #[serde(rename = "External id")]
    pub id: Value,
    #[serde(rename = "Collective name")]
    collective: Value,
    #[serde(rename = "In msg nelems")]
    elements_in: Value,
    #[serde(rename = "Out msg nelems")]
    elements_out: Value,
    dtype: Value,
    #[serde(rename = "Group size")]
    pub group_size: Value,
    #[serde(rename = "Process Group Name")]
    pub group: Value,
    #[serde(rename = "Process Group Ranks")]
    pub group_ranks: Value,
    /// A rank of the group: the call's root or peer if it has one, and otherwise the caller.
    #[serde(rename = "Rank")]
    pub rank: Value,
    /// These two are ranks of the job, not of the group.
    #[serde(rename = "Dst Rank")]
    pub destination: Value,
    #[serde(rename = "Src Rank")]
    pub source: Value,
    #[serde(rename = "In split size")]
    pub splits_in: Value,
    #[serde(rename = "Out split size")]
    pub splits_out: Value,
    #[serde(rename = "Input Dims")]
    dimensions: Value,
    #[serde(rename = "Input type")]
    types: Value,
    pub bytes: Value,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum View {
    /// A call on the CPU, with its group and sizes.
    Parameters,
    /// A kernel with the same figures.
    Kernel,
    /// A kernel of NCCL's or ours without them.
    BareKernel,
    /// A call on the CPU with a name such as `gloo:all_reduce`, and at most its tensors' shapes.
    Annotation,
    OtherCall,
    OtherKernel,
    Copy,
}

impl Event {
    /// `None` for nearly all events, which are of no use here.
    pub fn view(&self) -> Option<View> {
        let starts_with = |starts: &[&str]| {
            starts.iter().any(|start| self.name.trim_start_matches("void ").starts_with(start))
        };
        let is_in = |category: &str| self.cat.eq_ignore_ascii_case(category);
        let names_collective = || {
            let name = plain(self.short_name());
            COLLECTIVE_WORDS.iter().any(|word| name.contains(word))
        };
        let has_figures = self.args.collective.is_string();
        if is_in("kernel") {
            let is_for_experts = EXPERT_NAMESPACES.iter().any(|space| self.name.contains(space));
            return match has_figures {
                true => Some(View::Kernel),
                _ if starts_with(&["nccl", "rccl", "msccl", "collsynth"]) => Some(View::BareKernel),
                _ if starts_with(&COMPILED_ARITHMETIC) => None,
                _ => (is_for_experts || names_collective()).then_some(View::OtherKernel),
            };
        }
        Some(match has_figures {
            _ if is_in("gpu_memcpy") || is_in("memcpy") => View::Copy,
            _ if is_in("gpu_user_annotation") => return None,
            true => View::Parameters,
            _ if starts_with(&["nccl:", "gloo:"]) => View::Annotation,
            _ if starts_with(&OTHER_LIBRARIES) && names_collective() => View::OtherCall,
            _ if starts_with(&["symm_mem::"]) && self.name.contains("reduce") => View::OtherCall,
            _ => return None,
        })
    }

    /// Without a kernel's return type and arguments.
    pub fn short_name(&self) -> &str {
        let name = self.name.trim_start_matches("void ");
        let name = name.trim_start_matches("(anonymous namespace)::");
        name.split(['<', '(']).next().unwrap_or(name)
    }

    /// PyTorch's name for the collective.
    pub fn collective(&self) -> &str {
        let annotated = || self.name.split([':', ' ']).nth(1);
        self.args.collective.as_str().or_else(annotated).unwrap_or_default()
    }

    pub fn op(&self) -> Option<Op> {
        op_named(self.collective())
    }

    /// Equal on a call and its kernel.
    pub fn figures(&self) -> (&str, Option<u64>, Option<&str>) {
        (self.collective(), self.args.elements_in.as_u64(), self.args.group.as_str())
    }

    pub fn tensor_bytes(&self) -> impl Iterator<Item = u64> {
        tensor_bytes(&self.args.dimensions, &self.args.types)
    }

    /// As in nccl-tests.
    pub fn size(&self, op: Op, ranks: u32) -> Option<u64> {
        let Arguments { elements_in, elements_out, dtype, .. } = &self.args;
        let bytes = |elements: &Value| whole_number(elements)?.checked_mul(type_bytes(dtype)?);
        let input = bytes(elements_in).or_else(|| self.tensor_bytes().reduce(u64::saturating_add));
        let of_all = |part: Option<u64>| part?.checked_mul(ranks.into());
        match op {
            Op::Collective(Kind::Allgather | Kind::Gather) => of_all(input),
            Op::Collective(Kind::Scatter) => of_all(bytes(elements_out)).or(input),
            Op::Recv => input.max(bytes(elements_out)),
            _ => input,
        }
    }
}
