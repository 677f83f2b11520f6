//! The exact search, against recorded answers and against Z3 alone.

use std::time::{Duration, Instant};

use collsynth_formats::msccl_json::{MSCCL_UNIT, read_msccl};
use collsynth_model::{Collective, Kind, Request};
use collsynth_solve::exact::{Instance, Search, Solver, Task, Verdict};
use collsynth_synthesize::quick;
use fastrand::Rng;
use serde_json::Value;

use crate::{cluster, deep, path_from, random, request};

/// Whether there is an algorithm, which must then verify and keep to the instance.
fn is_sat(request: &Request, instance: Instance, solver: Solver) -> bool {
    let search = Search { solver, seed: 0, deadline: Instant::now() + Duration::from_secs(600) };
    match Task::new(request, None).unwrap().solve(instance, &search).unwrap() {
        Verdict::Sat(algorithm) => {
            algorithm.plan(request).unwrap();
            assert!(
                algorithm.schedule.steps() <= instance.steps
                    && algorithm.total_rounds() <= instance.rounds
            );
            true
        }
        Verdict::Unsat(_) => false,
        Verdict::Unknown => panic!("{instance:?} is not settled"),
    }
}

#[test]
fn every_recorded_instance_gets_its_answer_and_the_time_outs_are_sat() {
    let Some(corpus) = path_from("COLLSYNTH_CORPUS") else { return };
    let read = |name| {
        serde_json::from_slice::<Value>(&std::fs::read(corpus.join("sccl").join(name)).unwrap())
            .unwrap()
    };
    let topologies = read("topologies.json");
    for case in read("instances.json").as_array().unwrap() {
        let number = |field: &str| case[field].as_u64().unwrap_or(0) as u32;
        let topology =
            read_msccl(&topologies[case["topology"].as_str().unwrap()], MSCCL_UNIT).unwrap();
        let kind = case["collective"].as_str().unwrap().parse().unwrap();
        let collective = Collective::new(kind, topology.gpus(), number("root") as usize).unwrap();
        let instance = Instance::new(number("chunks"), number("steps"), number("rounds"));
        let found = is_sat(
            &Request::new(topology, collective, 1 << 20).unwrap(),
            instance,
            Solver::Portfolio,
        );
        assert_eq!(found, case["result"] != "unsat", "{case}");
    }
}

#[test]
fn the_portfolio_agrees_with_z3_on_small_random_instances() {
    let mut answers = [0, 0];
    for (seed, kind) in (0..).zip([&Kind::STANDARD[..], &[Kind::Scan]].concat().repeat(12)) {
        let mut rng = Rng::with_seed(seed);
        let request =
            request(&random::direct(rng.usize(2..=4), rng.bool(), &mut rng), kind, 1 << 20);
        let steps = rng.u32(1..=3);
        let instance = Instance {
            pipeline: (rng.u32(..5) == 0).then(|| rng.u32(1..=steps)),
            scratch: (rng.u32(..5) == 0).then(|| rng.u32(0..=1)),
            ..Instance::new(rng.u32(1..=2), steps, steps + rng.u32(0..=1))
        };
        let found = is_sat(&request, instance, Solver::Portfolio);
        assert_eq!(found, is_sat(&request, instance, Solver::Smt), "seed {seed}");
        answers[usize::from(found)] += 1;
    }
    assert!(answers.iter().all(|&count| count >= 20), "{answers:?}");
}

#[test]
fn the_deep_stage_finds_what_the_quick_stage_has_not() {
    let first = quick(&Request {
        method: Some("exact".into()),
        ..request(&cluster("dgx1", 1), Kind::Allgather, 1 << 28)
    })
    .unwrap();
    assert!(deep(&first, 600).last().unwrap().predicted_us < 0.85 * first.predicted_us);
}
