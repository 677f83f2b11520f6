//! One page about a program on a topology.

use askama::Template;
use collsynth_model::{Program, Runtime, Topology, format_size};
use collsynth_simulate::{SimulateError, Timeline, timeline};

use crate::drawing::draw_with;
use crate::timeline::{RankRows, Rows, WIDTH};
use crate::{Axis, Plot, Scale, Series, Style};

/// The table lists this many resources, and a plot shows the rest.
const MOST_LISTED: usize = 12;
const MOST_PLOTTED: usize = 500;
/// A drawing with more links is a tangle.
const MOST_DRAWN: usize = 1_100;
const TICKS: u32 = 5;

/// A page with the predicted load of each link and the predicted timeline of each thread block.
pub struct ProgramPage<'a> {
    /// Plain text, like the facts.
    pub title: &'a str,
    /// Labelled values for the top of the page, such as the method and the bound.
    pub facts: &'a [(&'a str, String)],
    pub program: &'a Program,
    pub topology: &'a Topology,
    pub size: u64,
    pub runtime: Runtime,
}

#[derive(Template)]
#[template(path = "program.html")]
struct Page<'a> {
    about: &'a ProgramPage<'a>,
    size: String,
    timeline: Timeline,
    map: Option<String>,
    busiest: Vec<Load>,
    load_plot: Option<String>,
    ranks: Vec<RankRows>,
    /// The place and the time of each tick of the timeline.
    ticks: Vec<(f64, f64)>,
}

struct Load {
    name: String,
    bandwidth: f64,
    /// Of the predicted time, for which the resource is busy.
    percent: f64,
}

impl Load {
    /// A CSS class.
    fn level(&self) -> &'static str {
        match self.percent {
            ..=0.0 => "idle",
            ..25.0 => "low",
            ..50.0 => "fair",
            ..85.0 => "high",
            _ => "full",
        }
    }
}

impl ProgramPage<'_> {
    pub fn to_html(&self) -> Result<String, SimulateError> {
        let &Self { program, topology, size, runtime, .. } = self;
        let costs = collsynth_target::target_of(runtime).costs();
        // The first pass gives the scale, so that the second need not keep millions of spans.
        let length_us = timeline(program, topology, size, costs, |_| {})?.replayed_us;
        let mut rows = Rows::new(program, length_us);
        let timeline = timeline(program, topology, size, costs, |span| rows.add(span))?;

        let percent =
            |resource: usize| 100.0 * timeline.busy_us[resource] / timeline.prediction.time_us;
        let load = |resource| Load {
            name: topology.resource_name(resource),
            bandwidth: topology.bandwidth(resource),
            percent: percent(resource),
        };
        let mut by_load: Vec<usize> = (0..topology.resources()).collect();
        by_load.sort_by(|&a, &b| percent(b).total_cmp(&percent(a)));
        let links = topology.wiring().links.len();
        let map = (links <= MOST_DRAWN).then(|| {
            let title =
                |it: &Load| format!("{}: {} GB/s, busy {:.1}%", it.name, it.bandwidth, it.percent);
            let loads = Vec::from_iter((0..links).map(load).map(|it| (it.level(), title(&it))));
            draw_with(topology, Some(&loads))
        });
        let shares = (0..=TICKS).map(|tick| f64::from(tick) / f64::from(TICKS));
        let page = Page {
            about: self,
            size: format_size(size),
            busiest: by_load.iter().copied().take(MOST_LISTED).map(load).collect(),
            load_plot: map.is_none().then(|| load_plot(by_load.iter().map(|&at| percent(at)))),
            map,
            ranks: rows.finish(),
            ticks: shares.map(|share| (share * WIDTH, share * length_us)).collect(),
            timeline,
        };
        Ok(page.render().expect("nothing on the page can fail to print"))
    }
}

fn load_plot(percents: impl ExactSizeIterator<Item = f64>) -> String {
    let stride = percents.len().div_ceil(MOST_PLOTTED).max(1);
    let points = percents.enumerate().step_by(stride).map(|(at, percent)| (at as f64, percent));
    Plot {
        title: "Predicted load of every link".into(),
        x: Axis::new("links, busiest first", Scale::Linear),
        y: Axis::new("busy, % of the time", Scale::Linear),
        series: vec![Series::new("load", Style::Line, points)],
    }
    .to_svg()
}
