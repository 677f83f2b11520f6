//! The search and its score.

use std::time::Duration;

use collsynth_model::{Collective, Kind, Plan, Request, Runtime, Score, Standing, Topology};
use collsynth_synthesize::{
    Ending, METHODS, Method, Search, deep_with, plan_schedule, quick, quick_with_trace, runners_up,
    sizes_to_cover,
};
use collsynth_target::reprice;
use collsynth_topology::{Options, load};
use fastrand::Rng;
use itertools::Itertools;

use crate::{GIB, cluster, path_from, random, request};

fn seeded(seed: u64) -> Request {
    let rng = &mut Rng::with_seed(seed);
    let (topology, kind) = (random::any(rng.usize(3..=10), rng), Kind::STANDARD[rng.usize(..8)]);
    Request { in_place: rng.bool(), ..request(&topology, kind, 1 << rng.u32(10..=28)) }
}

#[test]
fn scores_order_by_standing_and_then_by_cost_also_as_signed_numbers() {
    let standings = [Standing::Regular, Standing::Bulky, Standing::StandIn];
    let all = itertools::iproduct!(standings, [0.0, 1e-3, 1.0, 1.000_001, 1e12]);
    let scores = all.map(|(standing, cost_us)| Score::new(standing, cost_us)).chain([Score::WORST]);
    assert!(scores.tuple_windows().all(|(a, b)| a < b && (a.0 as i64) < (b.0 as i64)));
    assert_eq!(Score::new(Standing::Regular, 12.5).cost_to_beat_us(), 12.5);
    assert_eq!(Score::new(Standing::Bulky, 12.5).cost_to_beat_us(), f64::INFINITY);
}

#[test]
fn a_first_plan_is_the_same_each_time_and_has_the_score_that_pricing_gives() {
    for request in (0..30).map(seeded) {
        let plan = quick(&request).unwrap().into_inner();
        assert_eq!(*quick(&request).unwrap(), plan);
        assert_eq!(reprice(plan.clone()).unwrap(), plan);
        let (hops, blocks) = (crate::prediction(&plan).hops, plan.program.most_blocks_on_a_rank());
        let most_us = 1.05 * plan.predicted_us + 0.2 * f64::from(hops) + 0.05 * blocks as f64;
        assert!((plan.predicted_us..most_us).contains(&(plan.score.cost_to_beat_us() + 1e-9)));
    }
}

#[test]
fn the_numbering_of_the_gpus_does_not_matter() {
    for seed in 0..40 {
        let request = seeded(seed);
        let other = random::renumbered(&request, &mut Rng::with_seed(seed));
        let ratio = quick(&request).unwrap().predicted_us / quick(&other).unwrap().predicted_us;
        assert!((1.0 / 1.03..1.03).contains(&ratio), "seed {seed}: {ratio}");
    }
}

#[test]
fn no_method_does_much_better_alone() {
    for seed in 0..30 {
        let (request, mut times) = (seeded(seed), Vec::new());
        assert_eq!(
            runners_up(&request, &mut |plan| times.push((plan.predicted_us, plan.method.clone()))),
            [""; 0]
        );
        let (least_us, method) = times.into_iter().min_by(|a, b| a.0.total_cmp(&b.0)).unwrap();
        let (plan, trace) = quick_with_trace(&request).unwrap();
        assert!(
            plan.predicted_us <= 1.05 * least_us,
            "seed {seed}: {least_us} us by {method}, but {trace:#?}"
        );
    }
}

#[test]
fn the_trace_has_each_trial_and_the_reason_for_the_end() {
    let (plan, trace) =
        quick_with_trace(&request(&cluster("dgx-h100", 1), Kind::Alltoall, GIB)).unwrap();
    assert_eq!(trace.ending, Ending::NothingLeft);
    let winner = trace.lines.iter().rfind(|line| line.ends_with("the best so far")).unwrap();
    assert!(
        winner.starts_with(&plan.method)
            && winner.contains(&format!("{:.1} us", plan.predicted_us))
    );

    let (plan, trace) =
        quick_with_trace(&request(&cluster("mi250", 2), Kind::Allgather, 16 << 20)).unwrap();
    assert_eq!(trace.ending, Ending::OutOfWork);
    assert!(trace.lines.len() > 2 && trace.lines.iter().all_unique(), "{trace:?}");
    assert_eq!(
        deep_with(METHODS, &plan, Duration::from_nanos(1), &mut |_| {}).ending,
        Ending::OutOfTime
    );
}

#[test]
fn each_plan_of_the_deep_stage_has_a_better_score() {
    let request = request(&cluster("dgx1", 1), Kind::Allgather, 16 << 20);
    let ring = quick(&Request { method: Some("ring".into()), ..request.clone() }).unwrap();
    let first = plan_schedule(&request, ring.schedule.clone().unwrap(), "ring").unwrap();
    let mut scores = vec![first.score];
    deep_with(METHODS, &first, Duration::from_secs(600), &mut |plan| scores.push(plan.score));
    assert!(scores.len() > 1 && scores.is_sorted_by(|a, b| a > b), "{scores:?}");
}

/// As in `docs/architecture.md`.
struct Direct;

impl Method for Direct {
    fn name(&self) -> &'static str {
        "direct"
    }

    fn takes(&self, request: &Request) -> bool {
        request.collective.kind() == Kind::Broadcast
    }

    fn offer(&self, search: &mut Search) {
        use collsynth_model::{Arrival, Schedule, Transfer};
        let collective = search.pricing.request.collective.clone();
        let from = collective.root();
        let send = |to| Transfer { step: 0, from, to, chunk: 0, arrival: Arrival::Copy };
        let transfers = (0..collective.ranks()).filter(|&to| to != from).map(send).collect();
        search.add(self, [Schedule { collective, chunks: 1, transfers }]);
    }
}

#[test]
fn a_new_method_needs_only_a_place_in_the_list() {
    let request = request(&cluster("full:4", 1), Kind::Broadcast, 1 << 20);
    let request = Request { method: Some("direct".into()), ..request };
    assert!(collsynth_synthesize::check(METHODS, &request).is_err());
    collsynth_synthesize::check(&[&Direct], &request).unwrap();
    let (stand_in, mut found) = (quick(&request).unwrap(), Vec::<Plan>::new());
    deep_with(&[&Direct], &stand_in, Duration::from_secs(600), &mut |plan| {
        found.push(plan.into_inner())
    });
    assert!(
        stand_in.is_stand_in() && found[0].method == "direct" && found[0].score < stand_in.score
    );
}

#[test]
fn a_range_is_covered_at_its_ends_and_the_powers_of_two_between() {
    assert_eq!(sizes_to_cover(&(1024..=4096)), [1024, 2048, 4096]);
    assert_eq!(sizes_to_cover(&(1000..=5000)), [1000, 2048, 4096, 5000]);
    assert_eq!(sizes_to_cover(&(1000..=1020)), [1000]);
}

#[test]
fn a_runtime_with_a_fixed_tile_still_pipelines_a_long_path() {
    for (name, kind) in [("line:6", Kind::Allreduce), ("ring:8", Kind::Reduce)] {
        let asked = request(&cluster(name, 1), kind, 64 << 20);
        let plan = quick(&Request { runtime: Runtime::Msccl, ..asked }).unwrap();
        assert!(plan.predicted_us < 1.15 * plan.bound_us, "{name}: {}", plan.predicted_us);
    }
}

#[test]
fn the_corpus_machines_that_misled_the_search_do_so_no_longer() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    let read = |name: &str| {
        let path = corpus.join(format!("plans/{name}.json"));
        load(path.to_str().unwrap(), &Options::default()).unwrap()
    };
    let times = |pair: [&str; 2], ask: &dyn Fn(&Topology) -> Request| {
        pair.map(|name| quick(&ask(&read(name).topology)).unwrap().predicted_us)
    };
    let [a, b] = times(["renumber-a", "renumber-b"], &|it| Request {
        in_place: true,
        ..request(it, Kind::Alltoall, 128 << 10)
    });
    assert!(a.max(b) <= 1.03 * a.min(b), "{a} and {b}");
    let [slow_link, fast_link] = times(["faster-a", "faster-b"], &|it| Request {
        collective: Collective::new(Kind::Broadcast, it.gpus(), 4).unwrap(),
        runtime: Runtime::Msccl,
        ..request(it, Kind::Broadcast, 8 << 20)
    });
    assert!(fast_link <= 1.03 * slow_link, "{fast_link} and {slow_link}");
    assert!(read("slow-direct").warnings.iter().any(|it| it.contains("their direct link")));
    assert_eq!(read("parallel").topology.route(0, 1).unwrap().bandwidth, 50.0);
}
