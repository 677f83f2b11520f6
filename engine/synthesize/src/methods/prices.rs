//! Balances load by price. A resource costs more the fuller it is, exponentially, and more again
//! for each pass that it has ended among the fullest. Trees and paths move, one at a time, to
//! wherever they are cheapest.

use super::overlay::Overlay;

/// A resource as full as the fullest costs e to this power times an empty one.
const STEEPNESS: f64 = 12.0;
/// While the first routes are laid, loads say little about which resources will be scarce.
const FIRST_STEEPNESS: f64 = 4.0;
/// How much dearer a resource gets for each pass that it ends above the goal.
const SURCHARGE: f64 = 1.25;

#[derive(Clone)]
pub struct Prices<'a> {
    overlay: &'a Overlay,
    /// The time that each resource is busy.
    loads: Vec<f64>,
    surcharges: Vec<f64>,
    prices: Vec<f64>,
    /// For each of the overlay's uses, the factor by which it raises its resource's price.
    factors: Vec<f64>,
}

impl<'a> Prices<'a> {
    /// `expected` is about the load that the busiest resource will have.
    pub fn new(overlay: &'a Overlay, expected: f64) -> Self {
        let mut prices = Self {
            overlay,
            loads: vec![0.0; overlay.resources],
            surcharges: vec![1.0; overlay.resources],
            prices: vec![1.0; overlay.resources],
            factors: vec![1.0; overlay.uses.len()],
        };
        prices.set_prices(FIRST_STEEPNESS / expected);
        prices
    }

    /// What one more chunk on this edge adds to the sum of all prices.
    pub fn cost(&self, edge: u32) -> f64 {
        let uses = self.overlay.edges[edge as usize].uses.clone();
        let factors = &self.factors[uses.clone()];
        let uses = self.overlay.uses[uses].iter().zip(factors);
        uses.map(|(&(used, _), factor)| self.prices[used] * (factor - 1.0)).sum()
    }

    /// Puts a chunk on an edge, and returns its cost.
    pub fn add(&mut self, edge: u32) -> f64 {
        let cost = self.cost(edge);
        for index in self.overlay.edges[edge as usize].uses.clone() {
            let (used, time) = self.overlay.uses[index];
            self.loads[used] += time;
            self.prices[used] = (self.prices[used] * self.factors[index]).min(1e200);
        }
        cost
    }

    /// Takes a chunk off an edge, and returns what it had cost.
    pub fn remove(&mut self, edge: u32) -> f64 {
        for index in self.overlay.edges[edge as usize].uses.clone() {
            let (used, time) = self.overlay.uses[index];
            self.loads[used] -= time;
            self.prices[used] /= self.factors[index];
        }
        self.cost(edge)
    }

    pub fn busiest(&self) -> f64 {
        self.loads.iter().copied().fold(0.0, f64::max)
    }

    /// Starts a pass that tries to bring every load down to `goal`.
    pub fn start_pass(&mut self, goal: f64) {
        for (surcharge, &load) in self.surcharges.iter_mut().zip(&self.loads) {
            *surcharge = if load > goal { *surcharge * SURCHARGE } else { surcharge.powf(0.98) };
        }
        self.set_prices(STEEPNESS / self.busiest());
    }

    fn set_prices(&mut self, slope: f64) {
        for ((price, surcharge), load) in
            self.prices.iter_mut().zip(&self.surcharges).zip(&self.loads)
        {
            *price = surcharge * (slope * load).exp();
        }
        for (factor, (_, time)) in self.factors.iter_mut().zip(&self.overlay.uses) {
            *factor = (slope * time).min(60.0).exp();
        }
    }
}
