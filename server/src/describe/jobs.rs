//! Jobs: their bindings, their gain, and their files on each node.

use std::collections::{BTreeMap, BTreeSet};

use collsynth_model::format_size;
use collsynth_proto::job::{self, Gain, parts_of, priced_size, tie_of};
use collsynth_proto::objects::{kind_name, state_name};
use collsynth_proto::v1;
use collsynth_topology::fold_hosts;
use itertools::Itertools;

use super::Table;
use super::cells::{NOTHING, collective_name, date, list, time};

pub fn jobs(jobs: &[v1::JobSummary]) -> Table {
    let row = |job: &v1::JobSummary| {
        vec![
            job.id.clone(),
            state_name(job.state().as_str_name()),
            job.ranks.to_string(),
            ready_nodes(job),
            format!("{} of {}", job.bindings - job.fallbacks, job.bindings),
            date(job.create_time),
            date(job.end_time),
            if job.team.is_empty() { NOTHING.into() } else { job.team.clone() },
        ]
    };
    let header =
        &["job", "state", "ranks", "nodes ready", "bindings with plans", "created", "end", "team"];
    Table { header, rows: jobs.iter().map(row).collect() }
}

/// Nobody waits for a node without an agent, but it has no plans either.
fn ready_nodes(job: &v1::JobSummary) -> String {
    let staged = job.ready_nodes.saturating_sub(job.nodes_without_agent);
    match job.nodes_without_agent {
        0 => format!("{staged} of {}", job.nodes),
        without => format!("{staged} of {} ({without} without an agent)", job.nodes),
    }
}

/// Groups that are bound alike share a row.
pub fn bindings(job: &v1::Job) -> Table {
    let mut alike = BTreeMap::<_, (&v1::Binding, Vec<u32>)>::new();
    for binding in &job.bindings {
        let plan = binding.plan.as_ref().map(|plan| &plan.id);
        let fallback = binding.fallback.as_ref().map(|fallback| &fallback.message);
        let row = (binding.group_set, binding.need, binding.min_size, fallback, plan);
        alike.entry(row).or_insert((binding, Vec::new())).1.push(binding.group);
    }
    let rows = alike.into_values().filter_map(|(binding, groups)| {
        let (set, _, need) = parts_of(job.spec.as_ref()?, binding)?;
        let plan = binding.plan.as_ref();
        let sizes =
            BTreeSet::from([binding.min_size, binding.max_size]).into_iter().map(format_size);
        Some(vec![
            set.name.clone(),
            list(&groups),
            collective_name(kind_name(need.kind), need.root, need.in_place).join(", "),
            sizes.collect::<Vec<_>>().join(" to "),
            plan.map_or(NOTHING.into(), |plan| format!("{:.12}", plan.id)),
            priced_size(binding).map_or(NOTHING.into(), format_size),
            plan.map_or(NOTHING.into(), |plan| time(plan.predicted_us)),
            plan.and_then(|plan| plan.nccl_us).map_or(NOTHING.into(), time),
            match (&binding.fallback, tie_of(set, binding)) {
                (Some(why), _) => format!("NCCL: {}", why.message),
                (None, Some(_)) => "the plan, in lockstep".into(),
                (None, None) => "the plan".into(),
            },
        ])
    });
    let header = &[
        "set",
        "groups",
        "need",
        "sizes",
        "plan",
        "priced at",
        "predicted",
        "NCCL, predicted",
        "runs on",
    ];
    Table { header, rows: rows.collect() }
}

pub fn gain(job: &v1::Job) -> Table {
    let mut rows = Vec::new();
    if let Some(Gain { predicted_us, nccl_us, counted, in_lockstep }) = job::gain(job) {
        let row = |label: String, us| vec![label, time(us), format!("{:.2}x", nccl_us / us)];
        let as_bound = match job.bindings.len() {
            all if all == counted => "as bound".into(),
            all => format!("as bound, counting only {counted} of {all} bindings"),
        };
        rows.extend([row("on NCCL alone".into(), nccl_us), row(as_bound, predicted_us)]);
        rows.extend(
            in_lockstep.into_iter().map(|(set, us)| row(format!("with --lockstep {set}"), us)),
        );
    }
    Table { header: &["one call at each priced size", "predicted", "predicted gain"], rows }
}

/// For each node, the reasons for which groups with a rank on it use NCCL.
fn fallbacks_by_node(job: &v1::Job) -> BTreeMap<&str, BTreeSet<&str>> {
    let mut reasons = BTreeMap::<_, BTreeSet<_>>::new();
    let Some(spec) = &job.spec else { return reasons };
    for binding in &job.bindings {
        let group = parts_of(spec, binding).map(|(_, group, _)| group);
        let Some((group, fallback)) = group.zip(binding.fallback.as_ref()) else { continue };
        for place in group.ranks.iter().filter_map(|&rank| spec.ranks.get(rank as usize)) {
            reasons.entry(place.node.as_str()).or_default().insert(fallback.reason.as_str());
        }
    }
    reasons
}

/// Nodes that are alike share a row.
pub fn staging(job: &v1::Job) -> Table {
    let mut fallbacks = fallbacks_by_node(job);
    let stagings = job
        .stagings
        .iter()
        .sorted_by_key(|it| (it.node.trim_end_matches(char::is_numeric), it.node.len()));
    let rows = stagings.map(|node| {
        let state = match node.state() {
            v1::StagingState::NotNeeded => "none".into(),
            state => state_name(state.as_str_name()),
        };
        let state =
            if node.message.is_empty() { state } else { format!("{state}: {}", node.message) };
        let reasons = fallbacks.remove(node.node.as_str()).map(Vec::from_iter);
        ((state, reasons.map_or(NOTHING.into(), |reasons| reasons.join(", "))), node.node.as_str())
    });
    let alike = rows.into_group_map().into_iter().sorted_by_key(|(_, nodes)| nodes[0]);
    let rows = alike.map(|((state, reasons), nodes)| vec![fold_hosts(&nodes), state, reasons]);
    Table { header: &["nodes", "files", "fallbacks to NCCL"], rows: rows.collect() }
}
