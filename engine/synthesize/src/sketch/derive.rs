//! A sketch for a request that has none, read off the graph.

use collsynth_model::{Crossings, Rank, Request, Sketch};
use itertools::iproduct;

use super::Sketched;
use super::rules::{MAX_GPUS, turned};

/// The narrowest of a few sketches that the topology allows, if any.
pub fn derive(request: &Request) -> Option<Sketch> {
    let topology = &request.topology;
    let (gpus, nodes) = (topology.gpus(), topology.nodes());
    if gpus > MAX_GPUS {
        return None;
    }
    let keeps_routes = |&(offset, group): &(usize, usize)| {
        let turn = |rank: Rank| turned(rank, offset, group);
        let speed = |from, to| topology.route(from, to).map(|route| route.bandwidth);
        iproduct!(0..gpus, 0..gpus).all(|(from, to)| speed(from, to) == speed(turn(from), turn(to)))
    };
    let node_gpus = gpus / nodes;
    let within =
        (1..node_gpus).map(|offset| (offset, node_gpus)).filter(|_| gpus.is_multiple_of(nodes));
    let between = (nodes > 1).then_some((node_gpus, gpus));
    let symmetries =
        within.into_iter().find(keeps_routes).into_iter().chain(between.filter(keeps_routes));
    let open = Sketch { symmetries: symmetries.collect(), ..Sketch::open(nodes) };
    let on_rails = Sketch { crossings: Crossings::SameNumber, ..open.clone() };
    [on_rails, open].into_iter().find(|sketch| Sketched::new(request, sketch).is_ok())
}
