//! The service's messages as tables for people, which the command line and the server's pages share.

use std::collections::{BTreeMap, BTreeSet};

use collsynth_model::{Runtime, format_size};

use collsynth_proto::job::{self, Gain, parts_of, priced_size, tie_of};
use collsynth_proto::objects::{hit_rate, kind_name, runtime_name, state_name};
use collsynth_proto::v1::run::Ending;
use collsynth_proto::{is_in_progress, v1};
use collsynth_topology::fold_hosts;
use itertools::Itertools;

/// The text of a cell that has no value.
pub const NOTHING: &str = "-";

pub struct Table {
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

pub fn time(us: f64) -> String {
    match us {
        ..1e3 => format!("{us:.1} us"),
        ..1e6 => format!("{:.2} ms", us / 1e3),
        _ => format!("{:.2} s", us / 1e6),
    }
}

pub fn stats(stats: &v1::GetStatsResponse) -> Table {
    let v1::GetStatsResponse {
        entries, pinned_entries, failed_entries, plans, hits, misses, ..
    } = stats;
    let work = |queued, running| format!("{queued} queued, {running} running");
    let (median, largest) = (percent(stats.median_gap), percent(stats.largest_gap));
    let rows = [
        ("entries", format!("{entries} ({pinned_entries} pinned, {failed_entries} failed)")),
        (
            "plans",
            format!(
                "{plans} in {}, and {} banned",
                format_size(stats.plan_bytes),
                stats.banned_plans
            ),
        ),
        ("hit rate", format!("{} (hits: {hits}, misses: {misses})", percent(hit_rate(stats)))),
        ("quick stage", work(stats.quick_queued, stats.quick_running)),
        ("deep stage", work(stats.deep_queued, stats.deep_running)),
        ("predicted gap to the bound", format!("median {median}, largest {largest}")),
        ("jobs' calls on plans", calls_on_plans(stats.savings)),
        ("GPU time saved, measured", saved(stats.savings)),
        ("measured against predicted", format!("median {} apart", percent(stats.model_error))),
        ("wrong results", stats.wrong_results.to_string()),
        ("live jobs", stats.live_jobs.to_string()),
        ("nodes", format!("{} ({} silent)", stats.nodes, stats.silent_nodes)),
    ];
    Table { header: &["", ""], rows: rows.map(|(label, value)| vec![label.into(), value]).into() }
}

pub fn entries(entries: &[v1::Entry]) -> Table {
    let row = |entry: &v1::Entry| {
        let request = entry.request.clone().unwrap_or_default();
        let of_plan =
            |cell: fn(&v1::PlanSummary) -> String| entry.plan.as_ref().map_or(NOTHING.into(), cell);
        let mut state = state_name(entry.state().as_str_name());
        if is_in_progress(entry) {
            state = format!("{} {state}", state_name(entry.stage().as_str_name()));
        }
        if entry.pinned {
            state += ", pinned";
        }
        if let Some(failure) = &entry.failure {
            state += &format!(": {}", failure.message);
        }
        vec![
            format!("{:.12}", entry.key),
            request_name(&request),
            request.ranks.to_string(),
            format_size(request.size),
            of_plan(|plan| format!("{:.12}", plan.id)),
            of_plan(method),
            of_plan(|plan| time(plan.predicted_us)),
            of_plan(gap),
            entry.hits.to_string(),
            state,
        ]
    };
    let header =
        &["key", "request", "GPUs", "size", "plan", "method", "predicted", "gap", "hits", "state"];
    Table { header, rows: entries.iter().map(row).collect() }
}

pub fn plans(plans: &[v1::PlanSummary]) -> Table {
    let row = |plan: &v1::PlanSummary| {
        let (nccl, file) =
            (plan.nccl_us.map_or(NOTHING.into(), time), format_size(plan.file_bytes));
        let id = format!("{:.12}", plan.id);
        vec![id, method(plan), time(plan.predicted_us), time(plan.bound_us), gap(plan), nccl, file]
    };
    let header = &["plan", "method", "predicted", "bound", "gap", "NCCL, predicted", "file"];
    Table { header, rows: plans.iter().map(row).collect() }
}

pub fn bans(bans: &[v1::Ban]) -> Table {
    let row = |ban: &v1::Ban| {
        let reason = if ban.reason.is_empty() { NOTHING } else { &ban.reason };
        vec![format!("{:.12}", ban.plan_id), date(ban.create_time), reason.into()]
    };
    Table { header: &["banned plan", "since", "reason"], rows: bans.iter().map(row).collect() }
}

pub fn verdicts(verdicts: &[v1::Verdict]) -> Table {
    let row = |verdict: &v1::Verdict| {
        vec![
            format!("{:.12}", verdict.plan_id),
            verdict.conditions.clone().unwrap_or_default().calls,
            format_size(verdict.size),
            verdict.predicted_us.map_or(NOTHING.into(), time),
            time(verdict.plan_us),
            time(verdict.nccl_us),
            if verdict.plan_wins() { "won" } else { "lost" }.into(),
            verdict.ran_on.clone(),
        ]
    };
    let header =
        &["plan", "calls", "size", "predicted", "measured", "NCCL, measured", "race", "on"];
    Table { header, rows: verdicts.iter().map(row).collect() }
}

pub fn holders(holders: &[v1::Holder]) -> Table {
    let row = |holder: &v1::Holder| vec![holder.job.clone(), format!("{:.12}", holder.plan_id)];
    Table { header: &["job", "holds the plan"], rows: holders.iter().map(row).collect() }
}

pub fn savings(grouping: v1::Grouping, rows: &[v1::SavingsRow]) -> Table {
    const HEADER: [&str; 5] =
        ["job", "team", "dates", "calls on plans", "GPU time saved, measured"];
    let summed_over = match grouping {
        v1::Grouping::Team => 1,
        v1::Grouping::Date => 2,
        _ => 0,
    };
    let row = |row: &v1::SavingsRow| {
        let dates = [&row.first_date, &row.last_date].iter().dedup().join(" to ");
        let cells = [
            row.job.clone(),
            row.team.clone(),
            dates,
            calls_on_plans(row.savings),
            saved(row.savings),
        ];
        cells[summed_over..].to_vec()
    };
    Table { header: &HEADER[summed_over..], rows: rows.iter().map(row).collect() }
}

fn calls_on_plans(savings: Option<v1::Savings>) -> String {
    let v1::Savings { on_plan, on_nccl, .. } = savings.unwrap_or_default();
    format!("{on_plan} of {}", on_plan.saturating_add(on_nccl))
}

fn saved(savings: Option<v1::Savings>) -> String {
    match savings.unwrap_or_default().gpu_seconds {
        seconds @ ..3600.0 => time(seconds * 1e6),
        seconds => format!("{:.1} h", seconds / 3600.0),
    }
}

pub fn runs(runs: &[v1::Run]) -> Table {
    let row = |run: &v1::Run| {
        let result = match &run.ending {
            Some(Ending::Failure(why)) => format!("failed: {why}"),
            Some(Ending::Measurement(measurement)) => {
                let v1::Measurement { device, size, measured_us, predicted_in_graph_us } =
                    measurement;
                let place = if device == "host" { "CPU threads, not GPUs" } else { "GPUs" };
                let note = |us| format!(" in a graph, where {} is predicted", time(us));
                let note = predicted_in_graph_us.map(note).unwrap_or_default();
                format!("{} for {} on {place}{note}", time(*measured_us), format_size(*size))
            }
            _ => "has not ended".into(),
        };
        let predicted = format!(
            "{} for {} on {}",
            time(run.predicted_us),
            format_size(run.size),
            runtime_name(run.runtime)
        );
        vec![format!("{:.12}", run.plan_id), run.node.clone(), list(&run.gpus), predicted, result]
    };
    Table {
        header: &["plan", "node", "GPUs", "predicted", "measured on the agent"],
        rows: runs.iter().map(row).collect(),
    }
}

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

pub fn nodes(nodes: &[v1::Node]) -> Table {
    let row = |node: &v1::Node| {
        let state = if node.silent {
            format!("silent since {}", date(node.seen_time))
        } else {
            "up".into()
        };
        let (gpus, jobs) = (node.gpus.to_string(), node.live_jobs.to_string());
        let problems =
            if node.problems.is_empty() { NOTHING.into() } else { node.problems.join("; ") };
        vec![
            node.name.clone(),
            gpus,
            node.wiring.clone(),
            node.device.clone(),
            jobs,
            state,
            problems,
        ]
    };
    let header = &["node", "GPUs", "wiring", "device", "live jobs", "agent", "problems"];
    Table { header, rows: nodes.iter().map(row).collect() }
}

pub fn nics(nics: &[v1::Nic]) -> Table {
    let row = |nic: &v1::Nic| {
        let device = if nic.device.is_empty() { NOTHING } else { &nic.device };
        let rate = if nic.bandwidth > 0.0 {
            format!("{:.0} Gb/s", 8.0 * nic.bandwidth)
        } else {
            "down".into()
        };
        vec![nic.number.to_string(), device.into(), rate]
    };
    Table { header: &["NIC", "device", "rate"], rows: nics.iter().map(row).collect() }
}

fn collective_name(name: &str, root: u32, in_place: bool) -> Vec<String> {
    let details = [
        Some(name.into()),
        (root != 0).then(|| format!("root {root}")),
        in_place.then(|| "in place".into()),
    ];
    details.into_iter().flatten().collect()
}

/// The collective, and whatever is not the default.
fn request_name(request: &v1::RequestSummary) -> String {
    let mut details = collective_name(&request.collective, request.root, request.in_place);
    let runtime = runtime_name(request.runtime);
    details.extend((runtime != Runtime::default().name()).then(|| runtime.into()));
    details
        .extend((!request.only_method.is_empty()).then(|| format!("{} only", request.only_method)));
    details.join(", ")
}

fn method(plan: &v1::PlanSummary) -> String {
    format!("{}{}", plan.method, if plan.use_nccl { " (use NCCL)" } else { "" })
}

fn gap(plan: &v1::PlanSummary) -> String {
    percent((plan.bound_us > 0.0).then(|| plan.predicted_us / plan.bound_us - 1.0))
}

fn percent(share: Option<f64>) -> String {
    share.map_or(NOTHING.into(), |share| format!("{:.1}%", share * 100.0))
}

fn date(time: Option<prost_types::Timestamp>) -> String {
    time.map_or(NOTHING.into(), |time| prost_types::Timestamp { nanos: 0, ..time }.to_string())
}

/// Such as `0-3,7`.
fn list(numbers: &[u32]) -> String {
    let runs = numbers.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    if numbers.is_empty() { NOTHING.into() } else { runs.collect::<Vec<_>>().join(",") }
}
