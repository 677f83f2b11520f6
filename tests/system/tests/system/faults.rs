//! A method's wrong schedule is a bug, and must come to light.

use std::time::Duration;

use collsynth_model::{Arrival, Kind, Request};
use collsynth_synthesize::{Method, Search, deep_with, quick};

use crate::{GIB, cluster, request};

/// Offers one schedule that does not compile, one that is wrong, and one that is right.
struct Faulty;

impl Method for Faulty {
    fn name(&self) -> &'static str {
        "exact"
    }

    fn offer(&self, search: &mut Search) {
        let request = search.pricing.request;
        let right =
            quick(&Request { method: None, ..request.clone() }).unwrap().schedule.clone().unwrap();
        let (mut short, mut unsummed) = (right.clone(), right.clone());
        short.transfers.retain(|transfer| transfer.to != 0);
        unsummed.transfers.iter_mut().for_each(|transfer| transfer.arrival = Arrival::Copy);
        for schedule in [short, unsummed, right] {
            search.add(self, [schedule]);
            _ = search.publish_best();
        }
    }
}

#[test]
fn the_deep_stage_returns_what_fails_to_compile_or_verify_and_goes_on() {
    let request = request(&cluster("ring:4", 1), Kind::Allreduce, GIB);
    let first = quick(&Request { method: Some("exact".into()), ..request }).unwrap();
    let mut plans = 0;
    let faults =
        deep_with(&[&Faulty], &first, Duration::from_secs(600), &mut |_| plans += 1).faults;
    assert_eq!((faults.len(), plans), (2, 1), "{faults:?}");
    assert!(faults[1].starts_with("exact: the program is wrong"), "{faults:?}");
}
