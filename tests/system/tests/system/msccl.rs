//! The MSCCL runtimes run a file only if its chunks divide the call's count.

use collsynth_agent::wrong_elements_on_host;
use collsynth_model::{Kind, Plan, Request, Runtime, Sketch};
use collsynth_synthesize::quick;
use collsynth_target::{TargetError, adopt};
use collsynth_verify::verify;
use itertools::iproduct;

use crate::{GIB, cluster, deep, request};

fn for_azure(name: &str, kind: Kind, size: u64) -> Request {
    Request { runtime: Runtime::Azure, ..request(&cluster(name, 1), kind, size) }
}

#[track_caller]
fn assert_runs(Plan { request, program, .. }: &Plan) {
    // The floats of nccl-tests, which keeps each of several parts to whole 16 bytes.
    let parts = request.collective.parts() as u64;
    let floats = if parts > 1 { request.size / parts / 16 * 4 * parts } else { request.size / 4 };
    let chunks = program.buffer_chunks();
    assert_eq!(floats % chunks, 0, "{:?} of {}: {chunks} chunks", request.collective, request.size);
}

#[test]
fn the_first_plan_runs_at_its_size() {
    let kinds =
        Kind::STANDARD.into_iter().filter(|&kind| collsynth_formats::msccl_xml::has_kind(kind));
    for (name, kind, size) in iproduct!(["dgx1", "mesh:2x3"], kinds, [128, GIB]) {
        let plan = quick(&for_azure(name, kind, size)).unwrap();
        assert_runs(&plan);
        assert_eq!(wrong_elements_on_host(&plan, 256).unwrap(), 0);
    }
}

#[test]
fn so_do_the_plans_of_every_method_and_of_a_sketch() {
    let request = for_azure("full:3", Kind::Allreduce, 1 << 24);
    for method in ["ring", "all-pairs", "trees"] {
        assert_runs(&quick(&Request { method: Some(method.into()), ..request.clone() }).unwrap());
    }
    let sketch = Some(Sketch { chunks: 3, ..Sketch::open(1) });
    for (method, sketch) in [("exact", None), ("sketch", sketch)] {
        let first =
            quick(&Request { method: Some(method.into()), sketch, ..request.clone() }).unwrap();
        assert_runs(&first);
        let found = deep(&first, 4);
        assert!(!found.is_empty(), "{method}");
        found.iter().for_each(assert_runs);
    }
}

#[test]
fn a_program_that_would_not_run_is_refused_or_replaced() {
    let request = for_azure("full:3", Kind::Allreduce, 1 << 16);
    let ring = Request { runtime: Runtime::Agent, method: Some("ring".into()), ..request.clone() };
    let thirds = collsynth_synthesize::as_plain(&quick(&ring).unwrap(), None).unwrap();
    let submitted = adopt(&request, thirds.program.clone(), "submitted");
    assert!(matches!(submitted, Err(TargetError::Indivisible { .. })));

    let stored = verify(Plan { request, predicted_us: 0.0, ..thirds }).unwrap();
    assert_runs(&deep(&stored, 2)[0]);
}
