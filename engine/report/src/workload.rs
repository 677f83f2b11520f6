//! One page about a job's workload.

use std::collections::BTreeMap;

use askama::Template;
use collsynth_model::format_size;
use collsynth_profile::{Matrix, Operation, Timing, Workload};

use crate::{Axis, Plot, Scale, Series, Style};

/// With more GPUs than this, a cell of a heat map stands for several.
const MOST_CELLS_ACROSS: u32 = 64;

/// A table of plain text. With no header, its rows are labelled values.
pub struct Section {
    pub title: &'static str,
    pub header: &'static [&'static str],
    pub rows: Vec<Vec<String>>,
}

#[derive(Template)]
#[template(path = "workload.html")]
struct Page<'a> {
    sections: &'a [Section],
    maps: Vec<HeatMap>,
    histograms: Vec<Histogram>,
    timeline: Option<String>,
}

struct HeatMap {
    title: String,
    side: u32,
    cells: Vec<Mark>,
}

struct Histogram {
    title: &'static str,
    bars: Vec<(String, u64, f64)>,
}

struct Mark {
    row: u32,
    column: u32,
    strength: f64,
    text: String,
}

pub fn workload_html(workload: &Workload, sections: &[Section]) -> String {
    let maps = workload.matrices.iter().flat_map(|matrix| {
        [false, true].map(|transfers| heat_map(matrix, workload.gpus, transfers))
    });
    let histograms = workload.operations.iter().map(histogram).collect();
    let timeline = workload.timing.as_ref().map(timeline);
    let page = Page { sections, maps: maps.collect(), histograms, timeline };
    page.render().expect("nothing on the page can fail to print")
}

fn heat_map(matrix: &Matrix, gpus: u32, transfers: bool) -> HeatMap {
    let per_cell = gpus.div_ceil(MOST_CELLS_ACROSS).max(1);
    let mut totals = BTreeMap::<_, u64>::new();
    for pair in &matrix.pairs {
        let total = totals.entry((pair.from / per_cell, pair.to / per_cell)).or_default();
        *total = total.saturating_add(if transfers { pair.transfers } else { pair.bytes });
    }
    let most = totals.values().copied().max().unwrap_or(0).max(1);
    let name = |cell: u32| match per_cell {
        1 => format!("GPU {cell}"),
        _ => format!("GPUs {}-{}", cell * per_cell, gpus.min((cell + 1) * per_cell) - 1),
    };
    let cells = totals.into_iter().map(|((row, column), total)| {
        let amount = if transfers { format!("{total} transfers") } else { format_size(total) };
        let text = format!("{} to {}: {amount}", name(row), name(column));
        Mark { row, column, strength: 0.15 + 0.85 * total as f64 / most as f64, text }
    });
    let what = if transfers { "transfers" } else { "bytes" };
    let doubt = if matrix.estimate { " (estimate)" } else { "" };
    let title = format!("{}: {what}{doubt}", matrix.collective);
    HeatMap { title, side: gpus.div_ceil(per_cell), cells: cells.collect() }
}

fn histogram(operation: &Operation) -> Histogram {
    let most = operation.sizes.values().copied().max().unwrap_or(1) as f64;
    let sizes = operation.sizes.iter();
    let bars = sizes.map(|(&size, &calls)| (format_size(size), calls, calls as f64 / most));
    Histogram { title: operation.collective, bars: bars.collect() }
}

fn timeline(timing: &Timing) -> String {
    let bin_ms = timing.duration_us / 1e3 / timing.gigabytes_per_second.len() as f64;
    let bins = (0..).zip(&timing.gigabytes_per_second);
    let rates = bins.map(|(bin, &rate)| ((f64::from(bin) + 0.5) * bin_ms, rate));
    let (x, y) = (Axis::new("ms", Scale::Linear), Axis::new("GB/s", Scale::Linear));
    let series = vec![Series::new("all calls", Style::Line, rates)];
    Plot { title: "Measured traffic over time".into(), x, y, series }.to_svg()
}
