//! The plans that a server has staged for this job, in `COLLSYNTH_JOB_DIR`.

use std::collections::HashMap;
use std::fs;
use std::hash::Hash;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use collsynth_model::{Kind, PlanId, Rank};
use collsynth_runtime::digest;
use itertools::Itertools;
use serde::Deserialize;

use super::machine::Machine;
use crate::call::Class;
use crate::process;

const FORMAT_VERSION: u32 = 1;

static HAS_MATCHED: AtomicBool = AtomicBool::new(false);
/// As the first rank of a communicator, which speaks for the others.
static HAS_MISSED: AtomicBool = AtomicBool::new(false);

pub fn note_lookup(is_match: bool, rank: Rank) {
    HAS_MATCHED.fetch_or(is_match, Relaxed);
    HAS_MISSED.fetch_or(!is_match && rank == 0, Relaxed);
}

/// Only the end of the process tells that no call will match.
pub fn warn_if_staged_in_vain() {
    if HAS_MISSED.load(Relaxed) && !HAS_MATCHED.load(Relaxed) {
        let warning = "the staged job matched none of this process's calls: it has other groups, \
                       collectives or sizes. `collsynth profile` finds the right ones in the files of --report";
        process::lock(&process::WARNINGS).push(warning.into());
        process::say(&format!("collsynth: warning: {warning}\n"));
    }
}

pub struct StagedJob {
    folder: PathBuf,
    index: Index,
    /// The same on all its nodes, whose indexes each have only the groups that are there.
    pub digest: String,
    pub has_ties: bool,
}

#[derive(Deserialize)]
struct Index {
    format_version: u32,
    job_version: Option<String>,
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
    #[serde(default)]
    set: String,
    #[serde(default)]
    number: u32,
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
    tied_groups: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Fallback {
    message: String,
}

pub enum Staged {
    Plan(StagedPlan),
    /// For the ranks of all these groups.
    Tied(StagedPlan, TiedGroups),
    Nccl(String),
}

#[derive(PartialEq)]
pub struct TiedGroups {
    pub job: String,
    pub set: String,
    /// Within the set. This communicator's is among them.
    pub numbers: Vec<u32>,
    pub own: u32,
}

impl TiedGroups {
    pub fn place(&self) -> usize {
        self.numbers.iter().take_while(|&&number| number != self.own).count()
    }
}

pub struct StagedPlan {
    pub name: String,
    pub source: Source,
    /// The server's.
    pub id: Option<String>,
    /// For each of the plan's ranks, that of the communicator.
    pub new_rank: Vec<Rank>,
}

pub enum Source {
    Folder(PathBuf),
    /// The file, as the node's agent has fetched it.
    Server(Vec<u8>),
}

impl StagedPlan {
    pub fn bytes(&self) -> u64 {
        match &self.source {
            Source::Folder(path) => fs::metadata(path).map_or(0, |file| file.len()),
            Source::Server(file) => file.len() as u64,
        }
    }

    pub fn read(&self) -> Result<Vec<u8>, Box<dyn std::error::Error>> {
        let id: PlanId = self.name.strip_suffix(".plan").unwrap_or_default().parse()?;
        let file = match &self.source {
            Source::Folder(path) => fs::read(path)?,
            Source::Server(file) => file.clone(),
        };
        if PlanId::of(&file) != id {
            return Err("it has changed since it was staged".into());
        }
        Ok(file)
    }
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
        let digest = digest(&[index.job_version.as_ref().map_or(&text[..], String::as_bytes)]);
        let mut bindings = index.groups.iter().flat_map(|group| &group.bindings);
        let has_ties = bindings.any(|binding| binding.tied_groups.is_some());
        Ok(Some(Self { folder, index, digest, has_ties }))
    }

    /// What the job says about a class on this communicator.
    pub fn find(&self, class: &Class, machine: &Machine) -> Option<Staged> {
        let groups =
            self.index.groups.iter().filter(|group| group.ranks.len() == machine.members.len());
        let mut matches: Vec<_> =
            groups.filter_map(|group| Some((self.fit(group, machine)?, group))).collect();
        matches.sort_by_key(|((doubt, _), _)| *doubt);
        let least_doubt = matches.first().map(|((doubt, _), _)| *doubt);
        let matches = matches.iter().filter(|((doubt, _), _)| Some(*doubt) == least_doubt);
        let bindings = matches.flat_map(|((_, new_rank), group)| {
            group.bindings.iter().map(move |binding| (binding, new_rank, *group))
        });
        let serves = |(binding, new_rank, _): &(&Binding, &Vec<Rank>, &Group)| {
            binding.collective.parse::<Kind>() == Ok(class.kind)
                && binding.root.is_none_or(|root| new_rank.get(root) == Some(&class.root))
                && binding.min_size <= class.size
                && binding.max_size > class.size / 2
        };
        let best = bindings.filter(serves).min_by_key(|(b, ..)| {
            (b.max_size < class.size, b.tied_groups.is_none(), b.file.is_none(), b.in_place)
        });
        let (binding, new_rank, group) = best?;
        let Some(name) = &binding.file else {
            let why =
                binding.fallback.as_ref().map_or("it has no plan", |fallback| &fallback.message);
            return Some(Staged::Nccl(format!("the staged job says so: {why}")));
        };
        let (source, id, new_rank) =
            (Source::Folder(self.folder.join(name)), binding.plan_id.clone(), new_rank.clone());
        let plan = StagedPlan { name: name.clone(), source, id, new_rank };
        let Some(numbers) = binding.tied_groups.clone() else { return Some(Staged::Plan(plan)) };
        let can_be_tied = numbers.len() > 1
            && numbers.contains(&group.number)
            && Kind::IN_LOCKSTEP.contains(&class.kind);
        if !can_be_tied || !plan.new_rank.is_sorted() {
            let reason = "groups in lockstep must have their ranks in the order of the staged job";
            return Some(Staged::Nccl(reason.into()));
        }
        let (job, set) = (self.digest.clone(), group.set.clone());
        Some(Staged::Tied(plan, TiedGroups { job, set, numbers, own: group.number }))
    }

    /// If the group is this communicator: how doubtful that is, and each of its ranks' new number.
    /// The GPUs set the order wherever they can, since the plan was made for their wiring.
    fn fit(&self, group: &Group, machine: &Machine) -> Option<(u8, Vec<Rank>)> {
        let places = group.ranks.iter().map(|&rank| self.index.ranks.get(rank));
        let places = places.collect::<Option<Vec<_>>>()?;
        let is_one_node = places.iter().map(|place| &place.node).all_equal();
        if is_one_node != (machine.nodes == 1) {
            return None;
        }
        let ours = machine.members.iter().zip(&machine.gpu_numbers);
        let by_place = order(
            places.iter().map(|place| (without_domain(&place.node), place.gpu)),
            ours.map(|(member, &gpu)| (without_domain(&member.host), gpu)),
        );
        // A container may have another name than its node.
        let by_gpu =
            order(places.iter().map(|place| place.gpu), machine.gpu_numbers.iter().copied());
        let by_rank = machine.job_ranks().and_then(|ours| order(&group.ranks, &ours));
        let doubt = if by_rank.is_some() { 0 } else { 1 + u8::from(by_place.is_none()) };
        Some((doubt, by_place.or(by_gpu.filter(|_| is_one_node)).or(by_rank)?))
    }
}

fn without_domain(host: &str) -> &str {
    host.split('.').next().unwrap_or(host)
}

/// The place of each of theirs among ours, which are as many. `None` unless each has one of its own.
fn order<T: Hash + Eq>(
    theirs: impl IntoIterator<Item = T>,
    ours: impl IntoIterator<Item = T>,
) -> Option<Vec<Rank>> {
    let mut places: HashMap<T, Rank> = ours.into_iter().zip(0..).collect();
    theirs.into_iter().map(|wanted| places.remove(&wanted)).collect()
}
