//! The service's messages as JSON, which `--json` prints and the Python client reads.

use collsynth_model::Kind;
use serde_json::{Value, json};

use crate::WireEnum;
use crate::job::{Gain, gain, parts_of, priced_size, tie_of};
use crate::v1;
use crate::v1::run::Ending;
use collsynth_model::Runtime;

pub fn stats(stats: &v1::GetStatsResponse) -> Value {
    json!({
        "entries": stats.entries,
        "pinned_entries": stats.pinned_entries,
        "failed_entries": stats.failed_entries,
        "plans": stats.plans,
        "plan_bytes": stats.plan_bytes,
        "banned_plans": stats.banned_plans,
        "hits": stats.hits,
        "misses": stats.misses,
        "hit_rate": hit_rate(stats),
        "quick_queued": stats.quick_queued,
        "quick_running": stats.quick_running,
        "deep_queued": stats.deep_queued,
        "deep_running": stats.deep_running,
        "median_gap": stats.median_gap,
        "largest_gap": stats.largest_gap,
        "live_jobs": stats.live_jobs,
        "nodes": stats.nodes,
        "silent_nodes": stats.silent_nodes,
        "savings": savings(stats.savings),
        "wrong_results": stats.wrong_results,
        "model_error": stats.model_error,
    })
}

pub fn entry(entry: &v1::Entry) -> Value {
    let request = entry.request.clone().unwrap_or_default();
    json!({
        "key": entry.key,
        "collective": request.collective,
        "root": root(&request.collective, request.root),
        "in_place": request.in_place,
        "ranks": request.ranks,
        "nodes": request.nodes,
        "size": request.size,
        "runtime": runtime_name(request.runtime),
        "only_method": Some(&request.only_method).filter(|method| !method.is_empty()),
        "plan": entry.plan.as_ref().map(plan),
        "pinned": entry.pinned,
        "state": state_name(entry.state().as_str_name()),
        "stage": state_name(entry.stage().as_str_name()),
        "failure": entry.failure.as_ref().map(failure),
        "hits": entry.hits,
        "syntheses": entry.syntheses,
        "create_time": entry.create_time.map(|time| time.to_string()),
        "use_time": entry.use_time.map(|time| time.to_string()),
    })
}

pub fn plan(plan: &v1::PlanSummary) -> Value {
    json!({
        "id": plan.id,
        "method": plan.method,
        "predicted_us": plan.predicted_us,
        "bound_us": plan.bound_us,
        "limited_by": plan.limited_by,
        "nccl_us": plan.nccl_us,
        "use_nccl": plan.use_nccl,
        "file_bytes": plan.file_bytes,
    })
}

pub fn ban(ban: &v1::Ban) -> Value {
    json!({
        "plan_id": ban.plan_id,
        "reason": ban.reason,
        "create_time": ban.create_time.map(|time| time.to_string()),
    })
}

pub fn verdict(verdict: &v1::Verdict) -> Value {
    json!({
        "plan_id": verdict.plan_id,
        "calls": verdict.conditions.as_ref().map(|conditions| &conditions.calls),
        "ran_on": verdict.ran_on,
        "size": verdict.size,
        "plan_us": verdict.plan_us,
        "nccl_us": verdict.nccl_us,
        "predicted_us": verdict.predicted_us,
        "won": verdict.plan_wins(),
        "create_time": verdict.create_time.map(|time| time.to_string()),
    })
}

pub fn holder(holder: &v1::Holder) -> Value {
    json!({ "plan_id": holder.plan_id, "job": holder.job })
}

fn savings(savings: Option<v1::Savings>) -> Value {
    let v1::Savings { on_plan, on_nccl, gpu_seconds } = savings.unwrap_or_default();
    json!({ "on_plan": on_plan, "on_nccl": on_nccl, "gpu_seconds": gpu_seconds })
}

pub fn savings_row(row: &v1::SavingsRow) -> Value {
    let mut object = savings(row.savings);
    object["job"] = json!(Some(&row.job).filter(|job| !job.is_empty()));
    object["team"] = json!(Some(&row.team).filter(|team| !team.is_empty()));
    object["first_date"] = json!(row.first_date);
    object["last_date"] = json!(row.last_date);
    object
}

pub fn run(run: &v1::Run) -> Value {
    let (measured, failure) = match &run.ending {
        Some(Ending::Measurement(measurement)) => {
            let object = json!({
                "device": measurement.device,
                "size": measurement.size,
                "measured_us": measurement.measured_us,
                "predicted_in_graph_us": measurement.predicted_in_graph_us,
            });
            (object, None)
        }
        Some(Ending::Failure(why)) => (Value::Null, Some(why)),
        None => (Value::Null, None),
    };
    json!({
        "plan_id": run.plan_id,
        "node": run.node,
        "gpus": run.gpus,
        "size": run.size,
        "predicted_us": run.predicted_us,
        "runtime": runtime_name(run.runtime),
        "measurement": measured,
        "failure": failure,
    })
}

pub fn job_summary(job: &v1::JobSummary) -> Value {
    json!({
        "id": job.id,
        "team": Some(&job.team).filter(|team| !team.is_empty()),
        "state": state_name(job.state().as_str_name()),
        "ranks": job.ranks,
        "nodes": job.nodes,
        "ready_nodes": job.ready_nodes,
        "nodes_without_agent": job.nodes_without_agent,
        "fallbacks": job.fallbacks,
        "create_time": job.create_time.map(|time| time.to_string()),
        "end_time": job.end_time.map(|time| time.to_string()),
    })
}

/// A binding, but for its group and its plan.
pub fn binding(binding: &v1::Binding, need: &v1::Need) -> Value {
    json!({
        "collective": kind_name(need.kind),
        "root": root(kind_name(need.kind), need.root),
        "in_place": need.in_place,
        "min_size": binding.min_size,
        "max_size": binding.max_size,
        "fallback": binding.fallback.as_ref().map(failure),
    })
}

pub fn job(job: &v1::Job) -> Value {
    let in_full = |bound: &v1::Binding| {
        let (set, group, need) = parts_of(job.spec.as_ref()?, bound)?;
        let mut object = binding(bound, need);
        object["set"] = json!(set.name);
        object["ranks"] = json!(group.ranks);
        object["plan"] = json!(bound.plan.as_ref().map(plan));
        object["priced_size"] = json!(priced_size(bound));
        object["tied_groups"] = json!(tie_of(set, bound).map(|tie| &tie.groups));
        Some(object)
    };
    let staging = |staging: &v1::Staging| {
        json!({
            "node": staging.node,
            "state": state_name(staging.state().as_str_name()),
            "message": Some(&staging.message).filter(|message| !message.is_empty()),
        })
    };
    let mut object = job_summary(&job.summary.clone().unwrap_or_default());
    object["bindings"] = job.bindings.iter().filter_map(in_full).collect();
    object["gain"] = json!(gain(job).map(|Gain { predicted_us, nccl_us, in_lockstep, .. }| {
        let of_set = |(set, us): (&str, f64)| json!({ "set": set, "predicted_us": us, "speedup": nccl_us / us });
        json!({
            "predicted_us": predicted_us,
            "nccl_us": nccl_us,
            "speedup": nccl_us / predicted_us,
            "with_lockstep": Value::from_iter(in_lockstep.into_iter().map(of_set)),
        })
    }));
    object["stagings"] = job.stagings.iter().map(staging).collect();
    object["runs"] = job.runs.iter().map(run).collect();
    object
}

pub fn node(node: &v1::Node) -> Value {
    let nic = |nic: &v1::Nic| {
        let device = Some(&nic.device).filter(|device| !device.is_empty());
        json!({ "number": nic.number, "device": device, "bandwidth": nic.bandwidth })
    };
    json!({
        "name": node.name,
        "gpus": node.gpus,
        "wiring": node.wiring,
        "device": node.device,
        "silent": node.silent,
        "live_jobs": node.live_jobs,
        "problems": node.problems,
        "nics": Value::from_iter(node.nics.iter().map(nic)),
        "seen_time": node.seen_time.map(|time| time.to_string()),
    })
}

fn failure(failure: &v1::Failure) -> Value {
    json!({ "reason": failure.reason, "message": failure.message })
}

fn root(collective: &str, root: u32) -> Option<u32> {
    collective.parse().is_ok_and(Kind::has_root).then_some(root)
}

/// `JOB_STATE_LIVE` becomes `live`.
pub fn state_name(wire_name: &str) -> String {
    let name = wire_name.rsplit_once("STATE_").or(wire_name.rsplit_once("STAGE_"));
    name.map_or(wire_name, |(_, name)| name).to_lowercase()
}

pub fn runtime_name(wire: i32) -> &'static str {
    Runtime::from_wire(wire).map_or("unknown", Runtime::name)
}

pub fn kind_name(wire: i32) -> &'static str {
    Kind::from_wire(wire).map_or("unknown", Kind::name)
}

pub fn hit_rate(stats: &v1::GetStatsResponse) -> Option<f64> {
    let requests = stats.hits + stats.misses;
    (requests > 0).then(|| stats.hits as f64 / requests as f64)
}
