//! Routes each chunk along a path of its own, for the collectives in which it has one receiver.

use collsynth_model::{Arrival, Collective, Kind, Rank, Schedule, Transfer};
use fastrand::Rng;
use itertools::Itertools;

use super::overlay::{Edge, Overlay};
use super::packing::Routing;
use super::prices::Prices;
use crate::waves;

/// Crossing a thinned network once takes a hop to the right rail, the crossing, and a hop from it.
const HOPS_ACROSS_A_NETWORK: u32 = 3;
/// Paths up to this long can all start together within the scratch that a plan may take.
const MOST_HOPS_IN_STEP: usize = 6;
/// By how much, as a share, each hop makes a path look dearer.
const HOP_PENALTY: f64 = 0.02;

#[derive(Clone, Copy)]
pub struct Demand {
    pub chunk: u32,
    pub from: u32,
    pub to: u32,
}

pub fn has_one_receiver_per_chunk(collective: &Collective) -> bool {
    matches!(collective.kind(), Kind::Alltoall | Kind::Gather | Kind::Scatter)
}

/// The chunks that have to move, and between which ranks.
pub fn demands(collective: &Collective, chunks: u32) -> Vec<Demand> {
    let mut demands = Vec::new();
    for (to, part) in itertools::iproduct!(0..collective.ranks(), 0..collective.output_parts()) {
        let Some(address) = collective.output_address(to, part) else { continue };
        for from in collective.contributors(to, part).filter(|&from| from != to) {
            let first = address as u32 * chunks;
            let (from, to) = (from as u32, to as u32);
            demands.extend((first..first + chunks).map(|chunk| Demand { chunk, from, to }));
        }
    }
    demands
}

#[derive(Clone)]
pub struct Paths<'a> {
    overlay: &'a Overlay,
    collective: &'a Collective,
    chunks: u32,
    may_alias: bool,
    /// Each demand, and how many of `edges` are its path.
    demands: Vec<(Demand, u16)>,
    edges: Vec<u32>,
    work_per_pass: usize,
}

impl<'a> Paths<'a> {
    pub fn new(
        overlay: &'a Overlay,
        collective: &'a Collective,
        chunks: u32,
        may_alias: bool,
        prices: &mut Prices,
        rng: &mut Rng,
    ) -> Self {
        let mut demands: Vec<_> =
            demands(collective, chunks).into_iter().map(|demand| (demand, 0)).collect();
        rng.shuffle(&mut demands);
        let mut paths = Self {
            overlay,
            collective,
            chunks,
            may_alias,
            demands,
            edges: Vec::new(),
            work_per_pass: 0,
        };
        paths.reroute(prices, 0, rng);
        paths
    }

    fn paths(&self) -> impl Iterator<Item = (Demand, &[u32])> {
        let mut rest = &self.edges[..];
        self.demands.iter().map(move |&(demand, hops)| {
            (demand, rest.split_off(..hops.into()).expect("paths fill the edges"))
        })
    }
}

impl Routing for Paths<'_> {
    fn reroute(&mut self, prices: &mut Prices, slack: u32, _: &mut Rng) {
        let has_network = self.overlay.edges.iter().any(|edge| edge.crosses_network);
        let always_allowed = if has_network { HOPS_ACROSS_A_NETWORK } else { 0 };
        let mut old = std::mem::take(&mut self.edges).into_iter();
        let mut search = Search::new(self.overlay);
        for (demand, hops) in &mut self.demands {
            old.by_ref().take((*hops).into()).for_each(|edge| _ = prices.remove(edge));
            let shortest = u32::from(self.overlay.hops[demand.from as Rank][demand.to as Rank]);
            let start = self.edges.len();
            search.cheapest(prices, *demand, shortest.max(always_allowed) + slack, &mut self.edges);
            self.edges[start..].iter().for_each(|&edge| _ = prices.add(edge));
            *hops = (self.edges.len() - start) as u16;
        }
        self.work_per_pass = search.work / 4;
    }

    fn work_per_pass(&self) -> usize {
        self.work_per_pass
    }

    /// Only compiling shows whether the room for arrivals is needed.
    fn schedules(&self) -> Vec<Schedule> {
        let timed = |may_alias| waves::fewest_that_fit(may_alias, |waves| self.schedule_in(waves));
        [false, self.may_alias].into_iter().dedup().map(timed).dedup().collect()
    }
}

impl Paths<'_> {
    /// All paths cross the network in the same step, so that they share its thread blocks. Other
    /// short paths start late, or all would need scratch at once.
    fn schedule_in(&self, waves: u32) -> Schedule {
        let edge = |&edge: &u32| &self.overlay.edges[edge as usize];
        let crossing = |path: &[u32]| path.iter().map(edge).position(|edge| edge.crosses_network);
        let network_step = self.paths().filter_map(|(_, path)| crossing(path)).max().unwrap_or(0);
        let mut transfers = Vec::with_capacity(self.edges.len());
        let longest = self.paths().map(|(_, path)| path.len()).max().unwrap_or(0);
        for (turn, (Demand { chunk, .. }, path)) in self.paths().enumerate() {
            let delay =
                if longest > MOST_HOPS_IN_STEP { turn % (longest - path.len() + 1) } else { 0 };
            let first_step =
                crossing(path).map_or(delay, |hop| network_step - hop) as u32 + turn as u32 % waves;
            for (step, &Edge { from, to, .. }) in (first_step..).zip(path.iter().map(edge)) {
                transfers.push(Transfer { step, from, to, chunk, arrival: Arrival::Copy });
            }
        }
        Schedule { collective: self.collective.clone(), chunks: self.chunks, transfers }
    }
}

/// A way to reach a vertex: its last edge, and the label that it extends.
#[derive(Clone, Copy)]
struct Label {
    vertex: u32,
    cost: f64,
    edge: u32,
    before: usize,
}

/// Bellman and Ford's method, hop by hop, kept to the vertices that can still make it in time.
struct Search<'a> {
    overlay: &'a Overlay,
    /// `hops_to[b][a]` from GPU a to GPU b, so that one search reads one row.
    hops_to: Vec<Vec<u16>>,
    labels: Vec<Label>,
    /// For each vertex, its cheapest label.
    best: Vec<Option<usize>>,
    work: usize,
}

impl<'a> Search<'a> {
    fn new(overlay: &'a Overlay) -> Self {
        let hops_to = (0..overlay.gpus())
            .map(|to| overlay.hops.iter().map(|row| row[to]).collect())
            .collect();
        Self { overlay, hops_to, labels: Vec::new(), best: vec![None; overlay.gpus()], work: 0 }
    }

    /// Appends the edges of the cheapest path of at most `most_hops` to `path`.
    fn cheapest(
        &mut self,
        prices: &Prices,
        Demand { from, to, .. }: Demand,
        most_hops: u32,
        path: &mut Vec<u32>,
    ) {
        let hops_to = &self.hops_to[to as usize];
        self.labels.push(Label { vertex: from, cost: 0.0, edge: 0, before: 0 });
        self.best[from as usize] = Some(0);
        let mut layer = 0..1;
        for hop in 0..most_hops {
            for before in layer.clone() {
                let Label { vertex, cost, .. } = self.labels[before];
                if self.best[to as usize].is_some_and(|arrived| self.labels[arrived].cost <= cost) {
                    continue;
                }
                let leaving = &self.overlay.leaving[vertex as usize];
                self.work += leaving.len();
                for &(vertex, edge) in leaving
                    .iter()
                    .filter(|(next, _)| hop + u32::from(hops_to[*next as usize]) < most_hops)
                {
                    let cost = (cost + prices.cost(edge)) * (1.0 + HOP_PENALTY);
                    let label = Label { vertex, cost, edge, before };
                    match self.best[vertex as usize] {
                        Some(known) if self.labels[known].cost <= cost => {}
                        Some(known) if known >= layer.end => self.labels[known] = label,
                        _ => {
                            self.best[vertex as usize] = Some(self.labels.len());
                            self.labels.push(label);
                        }
                    }
                }
            }
            layer = layer.end..self.labels.len();
        }
        let start = path.len();
        let mut at = self.best[to as usize].expect("a shortest path fits the limit");
        while at != 0 {
            path.push(self.labels[at].edge);
            at = self.labels[at].before;
        }
        path[start..].reverse();
        self.labels.drain(..).for_each(|label| self.best[label.vertex as usize] = None);
    }
}
