//! The plans that a server has staged for this job, in `COLLSYNTH_JOB_DIR`.

use std::fs;
use std::path::PathBuf;

use collsynth_model::{Kind, Plan, PlanId, Rank};
use collsynth_proto::decode_plan;
use collsynth_renumber::renumbered;
use collsynth_runtime::digest;
use collsynth_verify::Verified;
use serde::Deserialize;

use crate::call::Class;
use crate::process;

const FORMAT_VERSION: u32 = 1;

pub struct StagedJob {
    folder: PathBuf,
    index: Index,
    pub digest: String,
}

#[derive(Deserialize)]
struct Index {
    format_version: u32,
    ranks: Vec<Place>,
    groups: Vec<Group>,
}

#[derive(Deserialize)]
struct Place {
    node: String,
    gpu: usize,
}

#[derive(Deserialize)]
struct Group {
    ranks: Vec<usize>,
    bindings: Vec<Binding>,
}

#[derive(Deserialize)]
struct Binding {
    collective: String,
    root: Option<Rank>,
    in_place: bool,
    min_size: u64,
    max_size: u64,
    fallback: Option<Fallback>,
    plan_id: Option<String>,
    file: Option<String>,
}

#[derive(Deserialize)]
struct Fallback {
    message: String,
}

pub enum Staged {
    /// In the communicator's rank order, with the server's id for it.
    Plan(Box<Verified<Plan>>, Option<String>),
    Nccl(String),
}

impl StagedJob {
    pub fn read() -> Result<Option<Self>, String> {
        let Some(folder) = process::variable("COLLSYNTH_JOB_DIR").map(PathBuf::from) else {
            return Ok(None);
        };
        let path = folder.join("job.json");
        let unreadable = |cause: String| format!("{} cannot be read: {cause}", path.display());
        let text = fs::read(&path).map_err(|error| unreadable(error.to_string()))?;
        let index: Index =
            serde_json::from_slice(&text).map_err(|error| unreadable(error.to_string()))?;
        if index.format_version != FORMAT_VERSION {
            return Err(unreadable(format!("its format version is {}", index.format_version)));
        }
        Ok(Some(Self { folder, index, digest: digest(&[&text]) }))
    }

    /// What the job says about a class, on a communicator whose ranks have these GPUs and whose
    /// processes have these ranks in the job.
    pub fn find(
        &self,
        class: &Class,
        gpus: &[usize],
        job_ranks: Option<&[usize]>,
    ) -> Result<Option<Staged>, String> {
        let groups = self.index.groups.iter();
        let mut matches: Vec<_> =
            groups.filter_map(|group| Some((self.fit(group, gpus, job_ranks)?, group))).collect();
        matches.sort_by_key(|((doubt, _), _)| *doubt);
        let least_doubt = matches.first().map(|((doubt, _), _)| *doubt);
        let matches = matches.iter().filter(|((doubt, _), _)| Some(*doubt) == least_doubt);
        let bindings = matches.flat_map(|((_, new_rank), group)| {
            group.bindings.iter().map(move |binding| (binding, new_rank))
        });
        let serves = |(binding, new_rank): &(&Binding, &Vec<Rank>)| {
            binding.collective.parse::<Kind>() == Ok(class.kind)
                && binding.root.is_none_or(|root| new_rank.get(root) == Some(&class.root))
                && binding.min_size <= class.size
                && binding.max_size > class.size / 2
        };
        let best = bindings
            .filter(serves)
            .min_by_key(|(b, _)| (b.max_size < class.size, b.file.is_none(), b.in_place));
        let Some((binding, new_rank)) = best else { return Ok(None) };
        let Some(name) = &binding.file else {
            let why =
                binding.fallback.as_ref().map_or("it has no plan", |fallback| &fallback.message);
            return Ok(Some(Staged::Nccl(format!("the staged job says so: {why}"))));
        };
        let plan = self
            .plan(name, new_rank)
            .map_err(|cause| format!("the staged plan {name} cannot be used: {cause}"))?;
        Ok(Some(Staged::Plan(plan.into(), binding.plan_id.clone())))
    }

    /// If the group is this communicator: how doubtful that is, and each of its ranks' new number.
    /// The GPUs set the order wherever they can, since the plan was made for their wiring.
    fn fit(
        &self,
        group: &Group,
        gpus: &[usize],
        job_ranks: Option<&[usize]>,
    ) -> Option<(u8, Vec<Rank>)> {
        let places = group
            .ranks
            .iter()
            .map(|&rank| self.index.ranks.get(rank))
            .collect::<Option<Vec<_>>>()?;
        let node = &places.first()?.node;
        let order = |theirs: &[usize], ours: &[usize]| {
            let order = theirs.iter().map(|wanted| ours.iter().position(|own| own == wanted));
            order.collect::<Option<Vec<_>>>().filter(|order| order.len() == ours.len())
        };
        let by_gpu = order(&Vec::from_iter(places.iter().map(|place| place.gpu)), gpus);
        let by_rank = job_ranks.and_then(|ranks| order(&group.ranks, ranks));
        let doubt = if by_rank.is_some() { 0 } else { 1 + u8::from(*node != process::host()) };
        Some((doubt, by_gpu.or(by_rank)?))
            .filter(|_| places.iter().all(|place| place.node == *node))
    }

    fn plan(
        &self,
        name: &str,
        new_rank: &[Rank],
    ) -> Result<Verified<Plan>, Box<dyn std::error::Error>> {
        let id: PlanId = name.strip_suffix(".plan").unwrap_or_default().parse()?;
        let file = fs::read(self.folder.join(name))?;
        if PlanId::of(&file) != id {
            return Err("it has changed since it was staged".into());
        }
        Ok(renumbered(decode_plan(&file)?, new_rank)?)
    }
}
