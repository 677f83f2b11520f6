//! The readers of topologies. Tests that need the corpus say so and pass
//! if COLLSYNTH_CORPUS is unset.

mod amd;
mod built_in;
mod calibration;
mod corpus;
mod damage;
mod gpu_models;
mod json;
mod nccl_xml;
#[path = "../../../../tests/needs.rs"]
mod needs;
mod networks;
mod nics;
mod nvidia_smi;
mod peer_access;
mod plausible;
mod racks;
mod slurm;
mod taccl;

use std::path::PathBuf;

use collsynth_topology::{Error, Loaded, Options, parse, parse_gpus};

fn corpus(path: &str) -> Option<PathBuf> {
    Some(needs::path_from("COLLSYNTH_CORPUS")?.join(path))
}

fn corpus_text(path: &str) -> Option<String> {
    Some(std::fs::read_to_string(corpus(path)?).unwrap())
}

fn read(text: &str) -> Loaded {
    parse(text, &Options::default()).unwrap_or_else(|error| panic!("{error}\n{text}"))
}

fn nodes(count: usize) -> Options {
    Options { nodes: Some(count), ..Options::default() }
}

fn picking(gpus: &str) -> Options {
    Options { gpus: parse_gpus(gpus).unwrap(), ..Options::default() }
}

/// The GB/s of one transfer alone, or 0 with no route.
fn rate(loaded: &Loaded, from: usize, to: usize) -> f64 {
    loaded.topology.route(from, to).map_or(0.0, |route| route.bandwidth)
}

/// The GB/s that each of these transfers gets when all run at once.
fn rate_together(loaded: &Loaded, pairs: &[(usize, usize)]) -> f64 {
    let topology = &loaded.topology;
    let mut loads = vec![0.0; topology.resources()];
    for &(from, to) in pairs {
        for &(resource, share) in topology.route(from, to).unwrap().uses {
            loads[resource] += share;
        }
    }
    let rates =
        loads.iter().enumerate().map(|(resource, load)| topology.bandwidth(resource) / load);
    rates.fold(f64::INFINITY, f64::min)
}

#[track_caller]
fn assert_says(sentences: &[String], words: &str) {
    let is_said = sentences.iter().any(|sentence| sentence.contains(words));
    assert!(is_said, "no `{words}` in {sentences:#?}");
}

#[track_caller]
fn assert_refused<T>(result: Result<T, Error>, words: &str) {
    match result {
        Ok(_) => panic!("accepted, where `{words}` was expected"),
        Err(error) => assert_says(&[error.to_string()], words),
    }
}
