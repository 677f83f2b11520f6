//! What a method is, and those that need no solver.

mod classic;
mod forest;
mod levels;
mod overlay;
mod packed;
mod packing;
mod paths;
mod prices;
mod rails;
mod trees;

use classic::Classic;
use collsynth_model::Request;
pub use overlay::Overlay;
use packed::Packed;
use rails::RailCollectives;
pub use rails::{Lockstep, Rails};

use crate::Search;

/// In the order of their turns. A later method sees what the earlier ones have offered.
pub const METHODS: &[&dyn Method] = &[
    &Classic::AllPairs,
    &Classic::Doubling,
    &Classic::Hierarchical,
    &Rails,
    &RailCollectives,
    &Lockstep,
    &Classic::Ring,
    &Packed::Trees,
    &Packed::Flow,
    &crate::sketch::Greedy,
];

/// Anything that offers schedules for a request, within counted work. It never prices them.
pub trait Method: Sync {
    fn name(&self) -> &'static str;

    /// Gives its schedules to [`Search::add`], or whole programs to [`Search::add_programs`].
    fn offer(&self, search: &mut Search);

    /// Whether it could have a schedule, as far as that is quick to tell.
    fn takes(&self, _: &Request) -> bool {
        true
    }

    /// Whether it gets a turn where no method is named.
    fn is_worthwhile(&self, _: &Request) -> bool {
        true
    }

    /// Whether it plans groups in lockstep, and nothing else.
    fn is_for_lockstep(&self) -> bool {
        false
    }

    fn obeys_sketches(&self) -> bool {
        false
    }

    /// Whether it sends neighbouring parts together on purpose. Otherwise that is an accident of the
    /// numbering, on which a first plan must not depend. Asked for by name, it gets the caller's.
    fn joins_parts(&self) -> bool {
        false
    }

    /// Whether its schedules already overlap the network's work with that inside the nodes.
    fn is_pipelined(&self) -> bool {
        false
    }

    /// Whether its ranks may add in different orders. Such a schedule is dropped, and is no fault.
    fn leaves_sum_order_open(&self) -> bool {
        false
    }
}

/// Stands for the method of a schedule that is already there.
pub struct Given;

impl Method for Given {
    fn name(&self) -> &'static str {
        "the same schedule"
    }

    fn offer(&self, _: &mut Search) {}
}
