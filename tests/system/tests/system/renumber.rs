//! Renumbered copies of a machine share one plan.

use collsynth_model::{Collective, Kind, Request};
use collsynth_renumber::{canonical, renumbered};
use collsynth_synthesize::quick;
use fastrand::Rng;

use crate::{cluster, random, shuffled};

#[test]
fn every_numbering_of_a_machine_has_the_same_canonical_form() {
    let mut rng = Rng::with_seed(0);
    let named = [
        ("dgx1", 1),
        ("dgx1", 3),
        ("dgx-h100", 8),
        ("mi250", 2),
        ("torus:6x6", 1),
        ("hub-and-spoke:5", 1),
    ];
    let mut topologies = Vec::from(named.map(|(name, nodes)| cluster(name, nodes)));
    topologies.extend((2..20).map(|gpus| random::any(gpus, &mut rng)));
    for (index, topology) in topologies.iter().enumerate() {
        let other = shuffled(topology, &mut rng);
        assert!(
            canonical(topology, None).topology == canonical(&other, None).topology,
            "topology {index}"
        );
    }
}

#[test]
fn the_canonical_plan_serves_the_original_numbering_as_fast() {
    for (seed, kind) in (0..).zip(Kind::STANDARD.repeat(3)) {
        let mut rng = Rng::with_seed(seed);
        let (topology, root) = (random::direct(6, rng.bool(), &mut rng), rng.usize(..6));
        let canonical = canonical(&topology, kind.has_root().then_some(root));
        let request =
            Request::new(canonical.topology, Collective::new(kind, 6, 0).unwrap(), 1 << 28)
                .unwrap();
        let shared = quick(&Request { in_place: rng.bool(), ..request }).unwrap().into_inner();
        let own = renumbered(shared.clone(), &canonical.original).unwrap();
        assert!(
            own.request.topology == topology
                && own.request.collective == Collective::new(kind, 6, root).unwrap()
        );
        assert!(own.predicted_us < 1.15 * shared.predicted_us, "seed {seed}");
    }
}
