//! A method's wrong schedule is a bug, and must come to light.

use std::time::{Duration, Instant};

use collsynth_model::{Arrival, Kind, Request};
use collsynth_synthesize::{Offer, Solvers, deep_with, quick};

use crate::{GIB, cluster, request};

/// Offers one schedule that does not compile, one that is wrong, and one that is right.
fn faulty(request: &Request, _: Instant, offer: &mut Offer) {
    let right =
        quick(&Request { method: None, ..request.clone() }).unwrap().schedule.clone().unwrap();
    let (mut short, mut unsummed) = (right.clone(), right.clone());
    short.transfers.retain(|transfer| transfer.to != 0);
    unsummed.transfers.iter_mut().for_each(|transfer| transfer.arrival = Arrival::Copy);
    for schedule in [short, unsummed, right] {
        let _ = offer(schedule, "exact");
    }
}

#[test]
fn the_deep_stage_returns_what_fails_to_compile_or_verify_and_goes_on() {
    let request = request(&cluster("ring:4", 1), Kind::Allreduce, GIB);
    let first = quick(&Request { method: Some("exact".into()), ..request }).unwrap();
    let solvers = Solvers { sketch: |_, _| Vec::new(), exact: faulty };
    let mut plans = 0;
    let faults = deep_with(&solvers, &first, Duration::from_secs(600), &mut |_| plans += 1);
    assert_eq!((faults.len(), plans), (2, 1), "{faults:?}");
    assert!(faults[1].starts_with("exact: the program is wrong"), "{faults:?}");
}
