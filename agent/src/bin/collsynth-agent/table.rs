//! The results of a sweep, in the columns and units of nccl-tests.

use std::time::Duration;

use collsynth_agent::{Options, protocol_used};
use collsynth_formats::nccl_tests::bus_factor;
use collsynth_model::{Collective, Kind, Program, Rank};

use crate::elements::ElementType;
use crate::load::Loaded;

#[derive(serde::Serialize)]
pub struct Row {
    size: u64,
    /// The elements of one part, which is what NCCL's calls take.
    count: u64,
    #[serde(rename = "type")]
    data_type: &'static str,
    redop: &'static str,
    root: Option<Rank>,
    in_place: bool,
    time_us: f64,
    algbw: f64,
    busbw: f64,
    /// `None` where nothing was checked.
    pub wrong: Option<u64>,
}

impl Row {
    pub fn new(
        program: &Program,
        element_type: ElementType,
        options: &Options,
        time: Duration,
        wrong: Option<u64>,
    ) -> Self {
        let collective = &program.collective;
        let count = options.elements_per_part;
        let size = count * options.data_type.bytes() * collective.parts() as u64;
        // A program with no steps launches nothing, and takes no time.
        let algbw = if time.is_zero() { 0.0 } else { size as f64 / time.as_nanos() as f64 };
        Self {
            size,
            count,
            data_type: element_type.name(),
            redop: if reduces(collective) { options.operator.name() } else { "none" },
            root: collective.kind().has_root().then_some(collective.root()),
            in_place: program.in_place,
            time_us: time.as_nanos() as f64 / 1e3,
            algbw,
            busbw: algbw * bus_factor(collective.kind(), collective.group_size()),
            wrong,
        }
    }
}

pub fn reduces(collective: &Collective) -> bool {
    let sums =
        |rank| (0..collective.output_parts()).any(|p| collective.contributors(rank, p).len() > 1);
    matches!(collective.kind(), Kind::Allreduce | Kind::ReduceScatter | Kind::Reduce)
        || (0..collective.ranks()).any(sums)
}

pub fn print_header(loaded: &Loaded, device: &str) {
    let first = &loaded.programs[0];
    let plan = loaded.plan.map(|(id, _)| format!("plan {id:.12}: ")).unwrap_or_default();
    println!(
        "# {plan}{} on {} ranks, {} protocol, up to {} blocks a rank, verified",
        first.collective.name().escape_debug(),
        first.ranks.len(),
        protocol_used(first).name(),
        first.most_blocks_on_a_rank(),
    );
    println!("# Measured on {device}\n#");
    let mut lines = [
        format!("#{:51}", ""),
        format!("#{:>11}  {:>12}  {:>8}  {:>6}  {:>6}", "size", "count", "type", "redop", "root"),
        format!("#{:>11}  {:>12}{:26}", "(B)", "(elements)", ""),
    ];
    for program in &loaded.programs {
        let placement = if program.in_place { "in-place" } else { "out-of-place" };
        lines[0] += &format!("  {placement:^35}");
        lines[1] += &format!("  {:>9}  {:>7}  {:>7}  {:>6}", "time", "algbw", "busbw", "#wrong");
        lines[2] += &format!("  {:>9}  {:>7}  {:>7}  {:>6}", "(us)", "(GB/s)", "(GB/s)", "");
    }
    for line in lines {
        println!("{}", line.trim_end());
    }
}

/// One size: a row for each placement.
pub fn print_line(rows: &[Row]) {
    let Row { size, count, data_type, redop, root, .. } = rows[0];
    let root = root.map_or(-1, |root| root as i64);
    let mut line = format!("{size:>12}  {count:>12}  {data_type:>8}  {redop:>6}  {root:>6}");
    for Row { time_us, algbw, busbw, wrong, .. } in rows {
        let wrong = wrong.map_or("N/A".into(), |wrong| wrong.to_string());
        line += &format!("  {time_us:>9.2}  {algbw:>7.2}  {busbw:>7.2}  {wrong:>6}");
    }
    println!("{line}");
}

pub fn print_footer(rows: &[Row], wrong: Option<u64>) {
    let verdict = match wrong {
        None => "not checked".into(),
        Some(0) => "0 OK".into(),
        Some(wrong) => format!("{wrong} FAILED"),
    };
    let busbw = rows.iter().map(|row| row.busbw).sum::<f64>() / rows.len() as f64;
    println!("# Out of bounds values : {verdict}\n# Avg bus bandwidth    : {busbw:.4}");
}
