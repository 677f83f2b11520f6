//! The one order of plans. The search, the deep stage and the store all compare by it.

/// Lower is better. As a number it fits an `i64`, and keeps its order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Score(pub u64);

/// A plan loses to every plan of an earlier standing, whatever their times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Regular,
    /// It needs more scratch than a plan should.
    Bulky,
    /// See [`crate::Plan::is_stand_in`].
    StandIn,
}

/// The cost is a positive float, whose bits rise with it. Its last two are given up.
const COST_BITS: u32 = 61;

impl Score {
    pub const WORST: Self = Self(i64::MAX as u64);

    /// `cost_us` is a predicted time, with the target's surcharges.
    pub fn new(standing: Standing, cost_us: f64) -> Self {
        Self((standing as u64) << COST_BITS | cost_us.abs().to_bits() >> 2)
    }

    pub fn standing(self) -> Standing {
        match self.0 >> COST_BITS {
            0 => Standing::Regular,
            1 => Standing::Bulky,
            _ => Standing::StandIn,
        }
    }

    /// What a regular plan must cost less than, to beat this one.
    pub fn cost_to_beat_us(self) -> f64 {
        if self.standing() == Standing::Regular {
            f64::from_bits(self.0 << 2)
        } else {
            f64::INFINITY
        }
    }
}
