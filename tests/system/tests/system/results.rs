//! Plans give the right numbers when the agent's kernel runs them.

use collsynth_agent::wrong_elements_on_host;
use collsynth_compile::{Options, compile};
use collsynth_formats::msccl_xml::check_loads;
use collsynth_model::{Collective, Kind, Request, Runtime};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_synthesize::quick;
use collsynth_verify::verify;
use fastrand::Rng;
use itertools::iproduct;

use crate::random;

fn random_request(kind: Kind, in_place: bool, gpus: usize, rng: &mut Rng) -> Request {
    let collective = Collective::new(kind, gpus, rng.usize(..gpus)).unwrap();
    let size = 1 << rng.u32(8..=28);
    Request { in_place, ..Request::new(random::any(gpus, rng), collective, size).unwrap() }
}

#[test]
fn plans_for_random_topologies_survive_their_file_and_run_with_no_wrong_element() {
    let cases = iproduct!(Kind::STANDARD, [false, true], [1..=2, 3..=5, 6..=7]);
    for (seed, (kind, in_place, gpus)) in (0..).zip(cases) {
        let mut rng = Rng::with_seed(seed);
        let request = random_request(kind, in_place, rng.usize(gpus), &mut rng);
        let planned = quick(&request).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert!(planned.bound_us <= planned.predicted_us, "seed {seed}");

        let plan = verify(decode_plan(&encode_plan(&planned)).unwrap()).unwrap();
        assert!(*plan == *planned, "seed {seed}");
        let one_over = plan.program.chunks as usize + 1;
        for elements in [0, 1, one_over, [7, 251, 4099][rng.usize(..3)]] {
            let wrong = wrong_elements_on_host(&plan, elements).unwrap();
            assert_eq!(wrong, 0, "seed {seed}, {elements} elements");
        }
    }
}

#[test]
fn plans_for_an_msccl_runtime_load_in_it_at_every_size() {
    let cases = iproduct!(Kind::STANDARD, [Runtime::Msccl, Runtime::Azure, Runtime::Rccl]);
    let cases = cases.filter(|case| !matches!(case, (Kind::Gather | Kind::Scatter, _)));
    for (seed, (kind, runtime)) in (0..).zip(cases) {
        let mut rng = Rng::with_seed(seed);
        let request = random_request(kind, rng.bool(), rng.usize(2..=10), &mut rng);
        let plan = quick(&Request { runtime, ..request }).unwrap();
        assert!(plan.properties().survives_splitting, "seed {seed}");
        check_loads(&plan, runtime, 1 << 34).unwrap_or_else(|error| panic!("seed {seed}: {error}"));
    }
}

#[test]
fn the_same_request_gets_the_same_plan() {
    let plan = || {
        let request = random_request(Kind::Allreduce, false, 9, &mut Rng::with_seed(1));
        encode_plan(&quick(&request).unwrap())
    };
    assert!(plan() == plan());
}

#[test]
fn a_schedule_verifies_under_any_options() {
    for (seed, (kind, in_place, _)) in (0..).zip(iproduct!(Kind::STANDARD, [false, true], 0..3)) {
        let mut rng = Rng::with_seed(seed);
        let request = random_request(kind, in_place, rng.usize(2..=8), &mut rng);
        let schedule = quick(&request).unwrap().schedule.clone().unwrap();
        for _ in 0..4 {
            let [phases, lanes, split, max_count] = [(); 4].map(|()| rng.u32(1..=4));
            let either_placement = !in_place && rng.bool();
            let options = Options {
                in_place,
                phases,
                lanes,
                split,
                either_placement,
                copy_blocks: rng.u32(0..=4),
                max_count,
                paired: rng.bool(),
                ..Options::default()
            };
            let program = verify(compile(&schedule, &request.topology, &options).unwrap());
            let properties =
                program.unwrap_or_else(|fault| panic!("seed {seed}: {fault}")).properties();
            assert!(properties.keeps_input && properties.same_sum_order, "seed {seed}");
            assert!(properties.either_placement || !either_placement, "seed {seed}");
        }
    }
}

#[test]
fn a_plan_for_an_msccl_runtime_keeps_to_its_peers_on_a_channel() {
    let request = crate::request(&crate::cluster("dgx-a100", 5), Kind::Alltoall, crate::GIB);
    for runtime in Runtime::XML {
        let plan = quick(&Request { runtime, ..request.clone() }).unwrap();
        check_loads(&plan, runtime, request.size).unwrap();
    }
}

#[test]
fn on_one_gpu_every_quick_method_has_the_plan() {
    let request = crate::request(&crate::cluster("full:1", 1), Kind::Allgather, 1024);
    for method in ["ring", "doubling", "all-pairs", "hierarchical", "trees", "flow"] {
        let plan = quick(&Request { method: Some(method.into()), ..request.clone() }).unwrap();
        assert_eq!(plan.method, method);
    }
}
