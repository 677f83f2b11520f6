//! Sums over the whole service, and what jobs have saved.

use collsynth_model::format_size;
use collsynth_proto::objects::hit_rate;
use collsynth_proto::v1;
use itertools::Itertools;

use super::Table;
use super::cells::{percent, time};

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
