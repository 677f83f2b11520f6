//! Nodes, their NICs, and the runs of their agents.

use collsynth_model::format_size;
use collsynth_proto::objects::runtime_name;
use collsynth_proto::v1;
use collsynth_proto::v1::run::Ending;

use super::Table;
use super::cells::{NOTHING, date, list, time};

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
