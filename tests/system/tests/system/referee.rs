//! Exported plans, before a judge that shares no code with collsynth.

use std::path::Path;
use std::process::Command;

use collsynth_formats::msccl_xml::{ExportOptions, export};
use collsynth_model::{Collective, Kind, Request, Topology};
use collsynth_synthesize::{as_plain, quick};
use collsynth_target::bound::bandwidth_bound;
use collsynth_verify::verify;
use itertools::iproduct;
use serde_json::Value;

use crate::{GIB, cluster, path_from, request};

fn verdict(referee: &Path, request: &Request, fabric: &str) -> Value {
    let file = tempfile::NamedTempFile::new().unwrap();
    let plain = verify(as_plain(&quick(request).unwrap(), None).unwrap()).unwrap();
    let exported = export(&plain, &ExportOptions::default()).unwrap();
    std::fs::write(&file, exported.xml).unwrap();
    let root = request.collective.root().to_string();
    let mut command = Command::new("python3");
    command.arg("-B").arg(referee).arg(file.path());
    let output =
        command.args(["--fabric", fabric, "--root", &root, "--runs", "2"]).output().unwrap();
    assert!(output.status.success(), "{:?}: {output:?}", request.collective);
    serde_json::from_slice(&output.stdout).unwrap()
}

#[test]
fn every_collective_is_accepted_in_place_and_out_of_place() {
    let Some(referee) = path_from("COLLSYNTH_REFEREE") else { return };
    for (kind, in_place) in iproduct!(Kind::STANDARD, [false, true]) {
        let collective = Collective::new(kind, 8, 5).unwrap();
        let request = Request::new(cluster("dgx1", 1), collective, 1 << 24).unwrap();
        let verdict = verdict(&referee, &Request { in_place, ..request }, "dgx1");
        assert_eq!(verdict["ok"], true);
        assert_eq!(verdict["keeps_input"].as_bool(), (!in_place).then_some(true));
    }
}

#[test]
fn large_plans_reach_the_bound_by_their_links_and_by_their_order() {
    let Some(referee) = path_from("COLLSYNTH_REFEREE") else { return };
    let kinds = [Kind::Allgather, Kind::ReduceScatter, Kind::Allreduce, Kind::Alltoall];
    for (kind, (fabric, nodes)) in
        iproduct!(kinds, [("dgx1", 1), ("dgx-a100", 2), ("torus:4x4", 1)])
    {
        // The referee takes all links to deliver the same share of their bandwidth.
        let mut wiring = cluster(fabric, nodes).wiring().clone();
        wiring.calibration.link_efficiency = Some(0.8);
        wiring.calibration.network_efficiency = Some(0.8);
        let request = request(&Topology::new(wiring).unwrap(), kind, GIB);
        let bound = bandwidth_bound(&request.topology, &request.collective).algbw;
        let verdict = verdict(&referee, &request, fabric);
        let share = |field: &str| verdict[field].as_f64().unwrap() / bound;
        assert!(share("link_limited_algbw") >= 0.98, "{kind:?} on {fabric}: {verdict}");
        assert!(share("order_limited_algbw") >= 0.9, "{kind:?} on {fabric}: {verdict}");
    }
}
