//! Entries, and all that belongs to their plans.

use collsynth_model::{Runtime, format_size};
use collsynth_proto::objects::{runtime_name, state_name};
use collsynth_proto::{is_in_progress, v1};

use super::Table;
use super::cells::{NOTHING, collective_name, date, percent, time};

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
