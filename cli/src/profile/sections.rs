//! A profile as tables, for the terminal and for the HTML report.

use collsynth_model::format_size;
use collsynth_profile::{Communicator, Operation, Timing, Workload};
use collsynth_report::Section;
use itertools::Itertools;

use crate::output::format_time;
use collsynth_profile::Forecast;

/// The JSON has all rows.
const MOST_ROWS: usize = 12;

fn section(
    title: &'static str,
    header: &'static [&'static str],
    rows: impl IntoIterator<Item = Vec<String>>,
) -> Section {
    let mut rows = rows.into_iter();
    let mut shown = rows.by_ref().take(MOST_ROWS).collect_vec();
    shown.extend(
        Some(rows.count()).filter(|&more| more > 0).map(|more| vec![format!("and {more} more")]),
    );
    Section { title, header, rows: shown }
}

pub fn sections(workload: &Workload, prediction: Option<&Forecast>) -> Vec<Section> {
    let communicators = || (1..).zip(&workload.communicators);
    let disagreements = communicators().filter_map(|(number, it)| {
        Some(vec![format!("communicator {number}"), it.disagreement.clone()?])
    });
    let all = workload.matrices.first();
    let pairs = all
        .into_iter()
        .flat_map(|all| &all.pairs)
        .sorted_by_key(|pair| std::cmp::Reverse(pair.bytes));
    let pairs = pairs.map(|pair| {
        vec![
            pair.from.to_string(),
            pair.to.to_string(),
            format_size(pair.bytes),
            pair.transfers.to_string(),
        ]
    });
    let pairs_title = if all.is_some_and(|all| all.estimate) {
        "Busiest pairs of GPUs (estimate)"
    } else {
        "Busiest pairs of GPUs"
    };
    let copies = workload
        .copies
        .iter()
        .map(|it| vec![it.direction.into(), it.calls.to_string(), format_size(it.bytes)]);
    let lost = [
        (workload.skipped_lines, "Lines or events that are damaged or unknown, and skipped"),
        (workload.dropped_calls, "Calls that came too fast to be recorded"),
    ];
    let lost = lost
        .into_iter()
        .filter(|&(count, _)| count > 0)
        .map(|(count, what)| format!("{what}: {count}."));
    let mut sections = vec![
        section(
            "Calls, counted on each rank",
            &["collective", "calls", "bytes", "usual size", "algorithms"],
            workload.operations.iter().map(operation),
        ),
        section(
            "Communicators",
            &["", "GPUs", "in the input", "calls", "slowest rank"],
            communicators().map(communicator),
        ),
        section("Ranks disagree", &[], disagreements),
        section(pairs_title, &["from", "to", "bytes", "transfers"], pairs),
        section("Copies", &["direction", "calls", "bytes"], copies),
        section("Measured times", &[], workload.timing.iter().flat_map(timing)),
    ];
    sections.extend(prediction.into_iter().flat_map(predicted));
    let left_out = workload.left_out.iter().sorted_by_key(|&(_, count)| std::cmp::Reverse(count));
    sections.push(section(
        "Left out: it looks like communication, but the inputs do not say what it moved",
        &["name", "times"],
        left_out.map(|(name, count)| vec![name.clone(), count.to_string()]),
    ));
    sections.push(section(
        "What the inputs lack",
        &[],
        lost.chain(workload.notes.iter().map(|&note| note.into())).map(|note| vec![note]),
    ));
    sections.retain(|section| !section.rows.is_empty());
    sections
}

fn operation(operation: &Operation) -> Vec<String> {
    let usual = operation.sizes.iter().max_by_key(|&(_, calls)| calls).map_or(0, |(&size, _)| size);
    let (calls, usual) = (operation.calls.to_string(), format!("up to {}", format_size(usual)));
    vec![
        operation.collective.into(),
        calls,
        format_size(operation.bytes),
        usual,
        operation.algorithms.join(", "),
    ]
}

fn communicator((number, it): (u32, &Communicator)) -> Vec<String> {
    let mut calls = it
        .operations
        .iter()
        .map(|op| format!("{} {} ({})", op.calls, op.collective, format_size(op.bytes)))
        .join(", ");
    if it.alltoalls_in_sends > 0 {
        calls += &format!(", which hold {} alltoall", it.alltoalls_in_sends);
    }
    let name = format!("{number}{}", if it.estimate { " (estimate)" } else { "" });
    vec![
        name,
        it.gpus.to_string(),
        it.ranks_in_input.to_string(),
        calls,
        it.slowest_rank.map_or("-".into(), |rank| rank.to_string()),
    ]
}

fn timing(timing: &Timing) -> Vec<Vec<String>> {
    let (mean, peak) = (timing.mean_gigabytes_per_second, timing.peak_gigabytes_per_second);
    let (median, largest) =
        (format_size(timing.median_burst_bytes), format_size(timing.largest_burst_bytes));
    let gaps = timing.median_gap_us.zip(timing.longest_gap_us);
    let rows = [
        ("first call to last", format_time(timing.duration_us)),
        ("rate", format!("mean {mean:.3} GB/s, peak {peak:.3} GB/s")),
        ("bursts", format!("{}: median {median}, largest {largest}", timing.bursts)),
        (
            "gaps",
            gaps.map_or("none".into(), |(median, longest)| {
                format!("median {}, longest {}", format_time(median), format_time(longest))
            }),
        ),
    ];
    rows.map(|(label, value)| vec![label.into(), value]).into()
}

fn predicted(prediction: &Forecast) -> [Section; 3] {
    let links_title = match prediction.links_are_estimate {
        true => "Links, the bottleneck first (estimate)",
        false => "Links, the bottleneck first",
    };
    let links = prediction.links.iter().map(|load| {
        vec![load.link.clone(), format_size(load.bytes), format_time(load.predicted_busy_us)]
    });
    let savings = prediction.savings.iter().map(|it| {
        let saving =
            if it.saving_us > 0.0 { format_time(it.saving_us) } else { "none: use NCCL".into() };
        vec![
            it.collective.into(),
            it.gpus.to_string(),
            format_size(it.size),
            it.calls.to_string(),
            format_time(it.nccl_us),
            format_time(it.predicted_us),
            saving,
        ]
    });
    let share = |us: f64| {
        format!(
            "{} ({:.0}%)",
            format_time(us),
            100.0 * us / prediction.nccl_us.max(f64::MIN_POSITIVE)
        )
    };
    let warmed =
        prediction.savings.iter().filter_map(|saving| saving.plan_id.as_ref()).unique().count();
    let totals = [
        Some(("on NCCL", format_time(prediction.nccl_us))),
        prediction
            .nccl_us_with_slow_link
            .map(|us| ("with the busiest link at half its speed", share(us))),
        Some((
            "without that link",
            prediction.nccl_us_with_failed_link.map_or("a group is cut off".into(), share),
        )),
        Some(("saving from plans", share(prediction.saving_us))),
        (warmed > 0).then(|| ("plans now in the cache", warmed.to_string())),
    ];
    [
        section(links_title, &["link", "bytes", "busy, predicted"], links),
        section(
            "Predicted savings",
            &["collective", "GPUs", "up to", "calls", "NCCL", "plan", "saving"],
            savings,
        ),
        section(
            "Predicted time of all collectives",
            &[],
            totals.into_iter().flatten().map(|(label, value)| vec![label.into(), value]),
        ),
    ]
}
