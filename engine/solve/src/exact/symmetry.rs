//! Renumberings that leave a network as it is, and the smaller problem that they leave to solve.
//!
//! If a group of them moves every rank, one rank of each orbit can stand for the others: its
//! chunks are routed, and the group turns each route into the routes of the rest.

use std::collections::BTreeMap;
use std::sync::Arc;

use collsynth_model::{Rank, Transfer};
use fastrand::Rng;
use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::copies::Copies;
use super::network::{Hop, Network};
use super::ranks::Ranks;

/// Partial renumberings tried in the search for one automorphism.
const PLACEMENTS: usize = 2_000;
const TRIES_PER_RANK: usize = 8;

/// The new number of each rank.
type Permutation = Vec<Rank>;

/// A group of automorphisms in which only the identity leaves any rank in place.
#[derive(Debug)]
pub struct Symmetry {
    elements: Vec<Permutation>,
    /// For each limit, its orbit, if it is the first of that orbit.
    orbit_led_by: Vec<Option<usize>>,
}

struct Finder<'a> {
    network: &'a Network,
    /// Pairs of ranks that an automorphism can exchange have the same colour.
    colours: Vec<usize>,
    members: Vec<Vec<usize>>,
    limit_of_members: FxHashMap<Vec<usize>, usize>,
    /// Nearest to rank 0 first, so that each placement is checked against a neighbour.
    order: Vec<Rank>,
}

impl Symmetry {
    /// Grows a group greedily. It need not be the largest: a smaller one only saves less.
    pub fn of(network: &Network) -> Self {
        let finder = Finder::new(network);
        let ranks = network.ranks;
        let mut rng = Rng::with_seed(0);
        let mut generators: Vec<Permutation> = Vec::new();
        let mut elements = vec![(0..ranks).collect_vec()];
        for (attempt, image) in itertools::iproduct!(0..TRIES_PER_RANK, 1..ranks) {
            if elements.iter().any(|element| element[0] == image) {
                continue;
            }
            let mut preference = (0..ranks).collect_vec();
            if attempt > 0 {
                rng.shuffle(&mut preference);
            }
            let Some(generator) = finder.automorphism(image, &preference) else { continue };
            generators.push(generator);
            match free_group(&generators, ranks) {
                Some(larger) => elements = larger,
                None => drop(generators.pop()),
            }
        }
        let mut orbits = 0..;
        let leads = |limit| elements.iter().all(|g| finder.image_of_limit(g, limit) >= Some(limit));
        let orbit_if_leading = |limit| if leads(limit) { orbits.next() } else { None };
        let orbit_led_by = (0..network.capacity.len()).map(orbit_if_leading).collect();
        Self { elements, orbit_led_by }
    }

    /// `None` if the group is trivial, or if the demands are less symmetric than the network.
    pub fn quotient<'a>(&'a self, copies: &Copies) -> Option<Quotient<'a>> {
        if self.elements.len() == 1 {
            return None;
        }
        let mut chunks: BTreeMap<(Rank, Ranks), Vec<u32>> = BTreeMap::new();
        for demand in copies.moving() {
            chunks.entry((demand.source, demand.receivers())).or_default().extend(&demand.chunks);
        }
        let leads = |rank: Rank| self.elements.iter().all(|element| element[rank] >= rank);
        let mut images: FxHashMap<u32, Vec<u32>> = FxHashMap::default();
        for (&(source, receivers), own) in &chunks {
            for element in &self.elements {
                let receivers = receivers.iter().map(|rank| element[rank]).collect();
                let theirs = chunks.get(&(element[source], receivers))?;
                if theirs.len() != own.len() {
                    return None;
                }
                if leads(source) {
                    let pairs = own.iter().zip(theirs);
                    pairs.for_each(|(&a, &b)| images.entry(a).or_default().push(b));
                }
            }
        }
        let demands = copies.moving().filter(|demand| leads(demand.source)).cloned().collect();
        let network = Arc::new(self.folded(&copies.network));
        Some(Quotient { copies: Copies { network, demands }, symmetry: self, images })
    }

    /// The same hops with one limit for each orbit, which a hop uses as often as its images do.
    fn folded(&self, network: &Network) -> Network {
        let fold = |hop: &Hop| {
            let mut uses = BTreeMap::new();
            for element in &self.elements {
                let image = network.hop(element[hop.from], element[hop.to]);
                for &(limit, weight) in &network.hops[image.expect("hops map to hops")].uses {
                    if let Some(orbit) = self.orbit_led_by[limit] {
                        *uses.entry(orbit).or_default() += weight;
                    }
                }
            }
            Hop { from: hop.from, to: hop.to, uses: uses.into_iter().collect() }
        };
        let limits = network.capacity.iter().zip(&self.orbit_led_by);
        let capacity = limits.filter_map(|(&capacity, orbit)| orbit.and(Some(capacity))).collect();
        Network::new(network.ranks, network.hops.iter().map(fold).collect(), capacity)
    }
}

/// Its solutions are the symmetric solutions of the whole problem.
pub struct Quotient<'a> {
    pub copies: Copies,
    symmetry: &'a Symmetry,
    /// What each element of the group makes of a chunk of the quotient.
    images: FxHashMap<u32, Vec<u32>>,
}

impl Quotient<'_> {
    pub fn unfold(&self, transfers: Vec<Transfer>) -> Vec<Transfer> {
        let images = |transfer: Transfer| {
            let pairs = self.symmetry.elements.iter().zip(&self.images[&transfer.chunk]);
            pairs.map(move |(element, &chunk)| {
                let (from, to) = (element[transfer.from], element[transfer.to]);
                Transfer { from, to, chunk, ..transfer }
            })
        };
        transfers.into_iter().flat_map(images).collect()
    }
}

/// The group that these generate, unless some element other than the identity fixes a rank.
fn free_group(generators: &[Permutation], ranks: usize) -> Option<Vec<Permutation>> {
    let mut elements = vec![(0..ranks).collect_vec()];
    let mut next = 0;
    while next < elements.len() {
        for generator in generators {
            let product = elements[next].iter().map(|&rank| generator[rank]).collect_vec();
            if !elements.contains(&product) {
                let fixes_a_rank = product.iter().enumerate().any(|(rank, &image)| rank == image);
                if fixes_a_rank || elements.len() == ranks {
                    return None;
                }
                elements.push(product);
            }
        }
        next += 1;
    }
    Some(elements)
}

impl<'a> Finder<'a> {
    fn new(network: &'a Network) -> Self {
        let ranks = network.ranks;
        let members = network.hops_of_limits();
        let mut palette = FxHashMap::default();
        let colours = itertools::iproduct!(0..ranks, 0..ranks).map(|(from, to)| {
            let uses = network.hop(from, to).into_iter().flat_map(|hop| &network.hops[hop].uses);
            let limits = uses.map(|&(limit, _)| (network.capacity[limit], members[limit].len()));
            let shade = (network.distance(from, to), limits.sorted().collect_vec());
            let next = palette.len();
            *palette.entry(shade).or_insert(next)
        });
        let colours = colours.collect();
        let limit_of_members = members.iter().cloned().zip(0..).collect();
        let order = (0..ranks).sorted_by_key(|&rank| network.distance(0, rank)).collect();
        Self { network, colours, members, limit_of_members, order }
    }

    fn colour(&self, from: Rank, to: Rank) -> usize {
        self.colours[from * self.network.ranks + to]
    }

    fn image_of_limit(&self, element: &Permutation, limit: usize) -> Option<usize> {
        let network = self.network;
        let hops = self.members[limit].iter().map(|&hop| &network.hops[hop]);
        let images = hops.map(|hop| network.hop(element[hop.from], element[hop.to]));
        let mut images: Vec<usize> = images.collect::<Option<_>>()?;
        images.sort_unstable();
        let image = *self.limit_of_members.get(&images)?;
        (network.capacity[image] == network.capacity[limit]).then_some(image)
    }

    /// One that moves every rank, and rank 0 to `image_of_0`.
    fn automorphism(&self, image_of_0: Rank, preference: &[Rank]) -> Option<Permutation> {
        let mut element = vec![image_of_0; self.network.ranks];
        let mut placements = PLACEMENTS;
        self.extend(&mut element, 1, Ranks::only(image_of_0), preference, &mut placements)
            .then_some(element)
    }

    fn extend(
        &self,
        element: &mut Permutation,
        placed: usize,
        taken: Ranks,
        preference: &[Rank],
        placements: &mut usize,
    ) -> bool {
        let Some(&rank) = self.order.get(placed) else {
            let mut limits = 0..self.members.len();
            let keeps_limits = limits.all(|limit| self.image_of_limit(element, limit).is_some());
            *placements /= 2;
            return keeps_limits;
        };
        // In the plain order of preference, this tries a rotation of all ranks first.
        for offset in preference {
            let image = (rank + element[0] + offset) % self.network.ranks;
            let agrees = |&other: &Rank| {
                self.colour(rank, other) == self.colour(image, element[other])
                    && self.colour(other, rank) == self.colour(element[other], image)
            };
            if image == rank || taken.has(image) || !self.order[..placed].iter().all(agrees) {
                continue;
            }
            let Some(left) = placements.checked_sub(1) else { return false };
            *placements = left;
            element[rank] = image;
            if self.extend(element, placed + 1, taken | Ranks::only(image), preference, placements)
            {
                return true;
            }
        }
        false
    }
}

#[cfg(test)]
mod tests {
    use collsynth_topology::named;

    use super::*;

    fn order(name: &str, shuffled: bool) -> usize {
        let topology = named(name).unwrap();
        let mut numbers = (0..topology.gpus()).collect_vec();
        if shuffled {
            Rng::with_seed(7).shuffle(&mut numbers);
        }
        Symmetry::of(&Network::of(&topology.renumbered(&numbers), None).0).elements.len()
    }

    #[test]
    fn the_group_does_not_depend_on_the_numbering() {
        for (name, expected) in [("ring:7", 7), ("dgx1", 4), ("dgx2", 16), ("line:5", 1)] {
            assert_eq!((order(name, false), order(name, true)), (expected, expected), "{name}");
        }
    }
}
