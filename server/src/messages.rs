//! The store's rows as messages.

use std::time::SystemTime;

use collsynth_proto::v1;
use collsynth_store::{Entry, PlanSummary, Stage, State, Stats};

pub const STATES: [(State, v1::State); 5] = [
    (State::Queued, v1::State::Queued),
    (State::Running, v1::State::Running),
    (State::Done, v1::State::Done),
    (State::Failed, v1::State::Failed),
    (State::Cancelled, v1::State::Cancelled),
];

pub fn entry(entry: Entry) -> v1::Entry {
    let state = STATES.into_iter().find(|&(state, _)| state == entry.state);
    let stage = match entry.stage {
        Stage::Quick => v1::Stage::Quick,
        Stage::Deep => v1::Stage::Deep,
    };
    v1::Entry {
        key: entry.key().to_string(),
        budget: entry.budget().try_into().ok(),
        searched: entry.searched().try_into().ok(),
        request: Some(v1::RequestSummary {
            collective: entry.collective,
            root: entry.root as u32,
            ranks: entry.ranks as u32,
            nodes: entry.nodes as u32,
            size: entry.size as u64,
            in_place: entry.in_place,
            runtime: entry.runtime,
            only_method: entry.only_method,
        }),
        plan: entry.plan.map(plan),
        pinned: entry.pinned,
        state: state.map_or(0, |(_, state)| state.into()),
        stage: stage.into(),
        failure: (entry.failure_reason.zip(entry.failure_message))
            .map(|(reason, message)| v1::Failure { reason, message }),
        hits: entry.hits as u64,
        syntheses: entry.syntheses as u32,
        create_time: Some(SystemTime::from(entry.created_at).into()),
        use_time: Some(SystemTime::from(entry.used_at).into()),
    }
}

pub fn plan(plan: PlanSummary) -> v1::PlanSummary {
    v1::PlanSummary {
        id: plan.id().to_string(),
        method: plan.method,
        predicted_us: plan.predicted_us,
        bound_us: plan.bound_us,
        limited_by: plan.limited_by,
        nccl_us: plan.nccl_us,
        use_nccl: plan.use_nccl,
        file_bytes: plan.file_bytes as u64,
    }
}

pub fn stats(stats: Stats) -> v1::GetStatsResponse {
    v1::GetStatsResponse {
        entries: stats.entries as u64,
        pinned_entries: stats.pinned_entries as u64,
        failed_entries: stats.failed_entries as u64,
        plans: stats.plans as u64,
        plan_bytes: stats.plan_bytes as u64,
        banned_plans: stats.banned_plans as u64,
        hits: stats.hits as u64,
        misses: stats.misses as u64,
        quick_queued: stats.quick_queued as u64,
        quick_running: stats.quick_running as u64,
        deep_queued: stats.deep_queued as u64,
        deep_running: stats.deep_running as u64,
        live_jobs: stats.live_jobs as u64,
        nodes: stats.nodes as u64,
        silent_nodes: stats.silent_nodes as u64,
        median_gap: stats.median_gap,
        largest_gap: stats.largest_gap,
        savings: Some(v1::Savings {
            on_plan: stats.on_plan as u64,
            on_nccl: stats.on_nccl as u64,
            gpu_seconds: stats.gpu_seconds,
        }),
        wrong_results: stats.wrong_results as u64,
        model_error: stats.model_error,
    }
}
