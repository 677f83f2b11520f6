//! Turns the simulator's spans into rows of bars, one row for each thread block or stream.

use collsynth_model::{Block, Burst, Op, Peers, Program, Rank};
use collsynth_simulate::Span;

/// Of the part of a row that stands for time, in pixels.
pub(crate) const WIDTH: f64 = 900.0;
/// Neighbouring steps are drawn as one bar until it is this wide.
const NARROWEST_BAR: f64 = 2.0;
const MOST_RANKS: usize = 16;
const MOST_ROWS: usize = 128;
/// No further rank is drawn once the page has this many bars.
const BAR_BUDGET: usize = 12_000;

pub(crate) struct RankRows {
    pub(crate) rank: Rank,
    pub(crate) rows: Vec<Row>,
    pub(crate) blocks: usize,
}

pub(crate) struct Row {
    pub(crate) label: String,
    pub(crate) bars: Vec<Bar>,
}

pub(crate) struct Bar {
    pub(crate) x: f64,
    pub(crate) width: f64,
    /// A CSS class, which names what its first step does.
    pub(crate) class: &'static str,
    pub(crate) first: Span,
    pub(crate) steps: usize,
    pub(crate) end_us: f64,
}

pub(crate) struct Rows<'a> {
    program: &'a Program,
    pixels_per_us: f64,
    ranks: Vec<RankRows>,
}

impl<'a> Rows<'a> {
    pub(crate) fn new(program: &'a Program, length_us: f64) -> Self {
        let legs = program.legs.iter().flat_map(|legs| &legs.list);
        let streams = legs.map(|leg| leg.stream + 1).max().unwrap_or(0);
        let ranks = program.ranks.iter().take(MOST_RANKS).enumerate().map(|(rank, program)| {
            let blocks = program.blocks.iter().take(MOST_ROWS).enumerate();
            let labels = blocks.map(|(index, block)| label(index, block));
            let labels = labels.chain((0..streams).map(|stream| format!("stream {stream}")));
            let rows = labels.map(|label| Row { label, bars: vec![] });
            RankRows { rank, rows: rows.collect(), blocks: program.blocks.len() }
        });
        Self { program, pixels_per_us: WIDTH / length_us.max(1e-9), ranks: ranks.collect() }
    }

    pub(crate) fn add(&mut self, span: Span) {
        let Some(rank) = self.ranks.get_mut(span.rank) else { return };
        let Some(row) = rank.rows.get_mut(span.block) else { return };
        let (x, end) = (span.start_us * self.pixels_per_us, span.end_us * self.pixels_per_us);
        match row.bars.last_mut() {
            Some(bar) if x - bar.x < NARROWEST_BAR && end - x < NARROWEST_BAR => {
                (bar.width, bar.end_us) = (end - bar.x, span.end_us);
                bar.steps += 1;
            }
            _ => {
                let class = match &self.program.legs {
                    Some(legs) if legs.list[span.step].on_network => "network",
                    Some(_) => "kernel",
                    None => {
                        let steps = &self.program.ranks[span.rank].blocks[span.block].steps;
                        Burst::at(steps, span.step).map_or("wait", class)
                    }
                };
                let (width, end_us) = (end - x, span.end_us);
                row.bars.push(Bar { x, width, class, first: span, steps: 1, end_us });
            }
        }
    }

    /// The first ranks, as many as make a page of fair size.
    pub(crate) fn finish(self) -> Vec<RankRows> {
        let mut bars = 0;
        let fits = |rank: &RankRows| {
            let has_room = bars < BAR_BUDGET;
            bars += rank.rows.iter().map(|row| row.bars.len()).sum::<usize>();
            has_room
        };
        self.ranks.into_iter().take_while(fits).collect()
    }
}

fn label(index: usize, block: &Block) -> String {
    let end = |way: &str, peers: &[Rank]| match peers {
        [] => String::new(),
        [rank] => format!(" {way} {rank}"),
        _ => format!(" {way} {} peers", peers.len()),
    };
    format!("block {index}{}{}", end("from", &block.receive_from), end("to", &block.send_to))
}

fn class(burst: Burst) -> &'static str {
    match (burst.senders() != Peers::NONE, burst.receivers() != Peers::NONE) {
        (true, true) => "forward",
        (true, false) => "receive",
        (false, true) => "send",
        (false, false) if burst.steps.iter().all(|step| step.op == Op::Wait) => "wait",
        (false, false) => "local",
    }
}
