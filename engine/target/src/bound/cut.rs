//! Bounds from single cuts: all that starts on one side and is wanted on the other must cross.

use collsynth_model::Rank;
use itertools::Itertools;

use super::flow::{Cut, Network};

/// A cut, and the parts that must cross it.
#[derive(Clone)]
pub struct Crossing {
    pub inside: Vec<Rank>,
    pub capacities: Vec<f64>,
    pub parts: usize,
}

impl Crossing {
    pub fn new(network: &Network, cut: &Cut, parts: usize) -> Self {
        let inside = (0..network.gpus).filter(|&gpu| cut[gpu]).collect();
        Self { capacities: network.entering(cut).collect(), parts, inside }
    }

    /// The GB/s at which each part can cross.
    pub fn rate(&self) -> f64 {
        let capacity: f64 = self.capacities.iter().sum();
        if self.parts == 0 { f64::INFINITY } else { capacity / self.parts as f64 }
    }

    /// The least time per part, in the units of `1 / rate`, if links carry only whole chunks.
    pub fn time_in_whole_chunks(&self, chunks: u32) -> f64 {
        let mut time = f64::from(chunks) / self.rate();
        let carried = |time: f64, capacity: f64| (capacity * time + 1e-6).floor();
        let (capacities, wanted) = (&self.capacities, (self.parts * chunks as usize) as f64);
        // Alike links are many, so they fill up together, in few rounds.
        while capacities.iter().map(|&c| carried(time, c)).sum::<f64>() < wanted {
            let next_chunks = capacities.iter().map(|&c| (carried(time, c) + 1.0) / c);
            time = next_chunks.fold(f64::INFINITY, f64::min);
        }
        time / f64::from(chunks)
    }

    /// Names the smaller side: "the links into ranks 8-15".
    pub fn describe(&self, gpus: usize, reversed: bool) -> String {
        let flipped = 2 * self.inside.len() > gpus;
        let side: Vec<Rank> =
            (0..gpus).filter(|gpu| self.inside.binary_search(gpu).is_ok() != flipped).collect();
        let runs = side.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        let direction = if flipped == reversed { "into" } else { "out of" };
        let noun = if side.len() > 1 { "ranks" } else { "rank" };
        format!("the links {direction} {noun} {}", runs.format(", "))
    }
}

pub fn tightest(crossings: impl IntoIterator<Item = Crossing>) -> Crossing {
    crossings.into_iter().min_by(|a, b| a.rate().total_cmp(&b.rate())).expect("there is a GPU")
}

/// The tightest cut when each of `sinks` needs a part from each of `sources`, and a part that has
/// crossed once serves every sink behind the cut.
///
/// A rate is possible exactly if a flow of that rate from all sources at once reaches each sink.
/// Where it does not, the cut in its way gives the next rate to try.
pub fn multicast(network: &Network, sources: &[Rank], sinks: &[Rank]) -> Crossing {
    let outside = |cut: &Cut| sources.iter().filter(|&&source| !cut[source]).count();
    let crossing = |cut: &Cut| Crossing::new(network, cut, outside(cut));
    let mut best = tightest(sinks.iter().map(|&sink| crossing(&network.around(&[sink]))));
    let mut supply = vec![0.0; network.gpus];
    for &sink in sinks {
        loop {
            let others = sources.iter().filter(|&&source| source != sink);
            for &source in others.clone() {
                if supply[source] != f64::INFINITY {
                    supply[source] = best.rate();
                }
            }
            let demand = best.rate() * others.count() as f64 * (1.0 - 1e-9);
            match network.bottleneck(&supply, &[sink], demand).map(|cut| crossing(&cut)) {
                Some(found) if found.rate() < best.rate() => best = found,
                _ => break,
            }
        }
        // No cut around this sink is tighter, so later searches may end at it.
        supply[sink] = f64::INFINITY;
    }
    best
}
