//! Plans across a network: launches of the kernel, with NCCL's calls between them.

use std::collections::HashMap;

use collsynth_agent::wrong_elements_on_host;
use collsynth_model::{
    Buffer, Kind, Leg, Memory, Plan, Program, Rank, Request, Slot, Topology, Wiring,
};
use collsynth_proto::{decode_plan, decode_program, encode_plan};
use collsynth_renumber::{permuted_program, renumbered};
use collsynth_synthesize::{quick, quick_for_job};
use collsynth_topology::{Options, named_with};
use collsynth_verify::{Fault, Verified, verify};
use fastrand::Rng;
use itertools::{Itertools, iproduct};

use crate::{GIB, cluster, random, request, shuffled};

const SUMS_AND_GATHERS: [Kind; 3] = [Kind::Allgather, Kind::ReduceScatter, Kind::Allreduce];

fn h100s(gpus: &[usize]) -> Topology {
    let (nodes, gpus) =
        (Some(gpus.len()), gpus.iter().map(|&count| (0..count).collect()).collect());
    named_with("dgx-h100", &Options { nodes, gpus, ..Options::default() }).unwrap().topology
}

fn by_method(topology: &Topology, kind: Kind, size: u64, method: &str) -> Verified<Plan> {
    quick(&Request { method: Some(method.into()), ..request(topology, kind, size) }).unwrap()
}

/// Runs legs on random numbers, in any order that their streams and waits allow.
pub fn gives_right_result(program: &Program, rng: &mut Rng) -> bool {
    let (collective, chunks) = (&program.collective, program.chunks);
    let legs = program.legs.as_ref().unwrap();
    let cell = |rank: Rank, slot| {
        (rank, Memory::of(collective, chunks, program.in_place, rank).locate(slot))
    };
    let slot = |buffer, part: usize, piece| Slot { buffer, index: part as u32 * chunks + piece };
    let ranks = 0..collective.ranks();
    let inputs: HashMap<_, u64> = iproduct!(ranks.clone(), 0..collective.input_parts(), 0..chunks)
        .map(|(rank, part, piece)| {
            (cell(rank, slot(Buffer::Input, part, piece)), rng.u64(..1 << 40))
        })
        .collect();
    let (mut cells, mut is_done) = (inputs.clone(), vec![false; legs.list.len()]);
    loop {
        let can_run = |&(number, leg): &(usize, &Leg)| {
            let before = (0..number).filter(|&it| legs.list[it].stream == leg.stream);
            !is_done[number]
                && before.chain(leg.after.iter().map(|&it| it as usize)).all(|it| is_done[it])
        };
        let Some((number, leg)) =
            rng.choice(legs.list.iter().enumerate().filter(can_run).collect_vec())
        else {
            break;
        };
        for step in &leg.steps {
            let mut moves =
                step.iter().flat_map(|one| (0..one.count).map(move |at| (one, at))).collect_vec();
            rng.shuffle(&mut moves);
            for (one, at) in moves {
                let read = |cells: &HashMap<_, u64>, rank, slot: Slot| {
                    cells.get(&cell(rank, slot.plus(at))).copied().unwrap_or(1 << 50)
                };
                let sum: u64 =
                    legs.ranks(one.from).iter().map(|&it| read(&cells, it, one.source)).sum();
                for &rank in legs.ranks(one.to) {
                    let own = one.addend.map_or(0, |addend| read(&cells, rank, addend));
                    cells.insert(cell(rank, one.destination.plus(at)), sum + own);
                }
            }
        }
        is_done[number] = true;
    }
    let is_right = |(rank, part, piece)| {
        let Some(address) = collective.output_address(rank, part) else { return true };
        let term = |of| {
            inputs
                [&cell(of, slot(Buffer::Input, collective.input_part(of, address).unwrap(), piece))]
        };
        let expected = collective.contributors(rank, part).map(term).sum();
        cells.get(&cell(rank, slot(Buffer::Output, part, piece))) == Some(&expected)
    };
    !is_done.contains(&false)
        && iproduct!(ranks, 0..collective.output_parts(), 0..chunks).all(is_right)
}

#[test]
fn every_collective_is_right_on_random_clusters() {
    for (seed, (kind, _)) in (0..).zip(iproduct!(Kind::STANDARD, 0..8)) {
        let mut rng = Rng::with_seed(seed);
        let topology = match seed % 2 {
            0 => random::switched(rng.usize(5..=12), &mut rng),
            _ => h100s(&(0..rng.usize(2..=4)).map(|_| rng.usize(1..=4)).collect_vec()),
        };
        let topology = shuffled(&topology, &mut rng);
        let request = request(&topology, kind, 1 << rng.u32(4..=32));
        let plan = quick_for_job(&request, rng.usize(1..=32))
            .unwrap_or_else(|error| panic!("seed {seed}: {error}"));
        assert_eq!(plan.program.legs.is_some(), topology.domains() > 1, "seed {seed}");
        assert!(plan.predicted_us >= plan.bound_us, "seed {seed}");
        let file = encode_plan(&plan);
        assert!(
            decode_plan(&file).unwrap() == *plan && decode_program(&file).unwrap() == plan.program
        );
        assert_eq!(wrong_elements_on_host(&plan, 251).unwrap(), 0, "seed {seed}");
        assert!(
            plan.program.legs.is_none() || gives_right_result(&plan.program, &mut rng),
            "seed {seed}"
        );
    }
}

#[test]
fn collectives_on_rails_are_right_in_place_and_in_any_numbering() {
    let mut rng = Rng::with_seed(0);
    for (kind, in_place) in iproduct!(SUMS_AND_GATHERS, [false, true]) {
        let topology = shuffled(&h100s(&[3; 4]), &mut rng);
        let method = Some("rail-collectives".into());
        let plan =
            quick(&Request { method, in_place, ..request(&topology, kind, 1 << 16) }).unwrap();
        assert!(
            plan.program.legs.as_ref().unwrap().list.iter().any(|leg| leg.collective == Some(kind))
        );
        assert_eq!(plan.properties().either_placement, !in_place);
        assert_eq!(wrong_elements_on_host(&plan, 251).unwrap(), 0);
        let mut new_rank = (0..12).collect_vec();
        rng.shuffle(&mut new_rank);
        let permuted = verify(permuted_program(&plan.program, &new_rank).unwrap()).unwrap();
        assert!(
            gives_right_result(&plan.program, &mut rng) && gives_right_result(&permuted, &mut rng)
        );
        assert!(decode_plan(&encode_plan(&plan)).unwrap() == *plan);
    }
}

#[test]
fn the_network_is_crossed_in_the_way_that_is_priced_better() {
    let topology = cluster("dgx-h100", 4);
    let winners = [1 << 16, GIB].map(|size| {
        let best = quick(&request(&topology, Kind::Allreduce, size)).unwrap();
        for method in ["rails", "rail-collectives"] {
            assert!(
                best.predicted_us
                    <= 1.05 * by_method(&topology, Kind::Allreduce, size, method).predicted_us
            );
        }
        best.method.clone()
    });
    assert_eq!(winners, ["rail-collectives", "rails"]);
}

#[test]
fn a_ban_tells_legs_apart_in_any_numbering() {
    let plan = by_method(&h100s(&[2; 3]), Kind::Allgather, 1 << 16, "rail-collectives");
    let other = by_method(&h100s(&[2; 3]), Kind::Allgather, 1 << 16, "rails");
    let with_other_legs = Program { legs: other.program.legs.clone(), ..plan.program.clone() };
    assert_ne!(Plan { program: with_other_legs, ..Plan::clone(&plan) }.marks(), plan.marks());
    assert_eq!(renumbered(Plan::clone(&plan), &[3, 5, 0, 1, 4, 2]).unwrap().marks(), plan.marks());
}

fn mutate(program: &mut Program, rng: &mut Rng) {
    let legs = program.legs.as_mut().unwrap();
    let (teams, count) = (legs.teams.len() as u32, legs.list.len());
    let (number, other) = (rng.usize(..count), rng.usize(..count));
    let leg = &mut legs.list[number];
    let step = rng.usize(..leg.steps.len());
    let at = rng.usize(..leg.steps[step].len());
    let one = &mut leg.steps[step][at];
    match rng.u32(..12) {
        0 => one.source.index ^= 1 << rng.u32(..3),
        1 => one.destination.index ^= 1 << rng.u32(..3),
        2 => one.from = rng.u32(..=teams),
        3 => one.to = rng.u32(..=teams),
        4 => one.count = rng.choice([0, one.count + 1, u32::MAX]).unwrap(),
        5 => one.addend = one.addend.xor(Some(one.destination)),
        6 => drop(leg.steps[step].remove(at)),
        7 => leg.after.clear(),
        8 => leg.after.push(other as u32),
        9 => leg.stream = rng.u8(..4),
        10 => {
            leg.collective =
                rng.choice([None, Some(Kind::Allgather), Some(Kind::Allreduce)]).unwrap()
        }
        _ => legs.list.swap(number, other),
    }
}

#[test]
fn a_changed_program_that_the_verifier_accepts_is_still_right() {
    let (mut rng, mut counts) = (Rng::with_seed(1), [0, 0]);
    let cases = [
        (&[2, 2, 2][..], "rail-collectives", 1 << 16),
        (&[3, 2, 2], "rails", GIB),
        (&[2, 2], "ring", 1 << 20),
    ];
    for (kind, (gpus, method, size)) in iproduct!(SUMS_AND_GATHERS, cases) {
        let plan = by_method(&h100s(gpus), kind, size, method);
        for _ in 0..300 {
            let mut mutant = plan.program.clone();
            mutate(&mut mutant, &mut rng);
            let is_accepted = verify(&mutant).is_ok();
            counts[usize::from(is_accepted)] += usize::from(mutant != plan.program);
            assert!(
                !is_accepted || (0..8).all(|_| gives_right_result(&mutant, &mut rng)),
                "{kind} by {method}"
            );
        }
    }
    assert!(counts[0] > 1500 && counts[1] > 20, "{counts:?}");
}

#[test]
fn a_wait_for_a_later_leg_and_a_missing_wait_are_refused() {
    let plan = by_method(&h100s(&[4; 4]), Kind::Allgather, GIB, "rails");
    let changed = |change: fn(&mut Vec<Leg>)| {
        let mut program = plan.program.clone();
        change(&mut program.legs.as_mut().unwrap().list);
        verify(program).map(drop).unwrap_err()
    };
    let ahead = changed(|list| list[0].after.push(1));
    assert!(ahead.to_string().contains("deadlocks where streams take turns"), "{ahead}");
    let unordered = changed(|list| list.iter_mut().for_each(|leg| leg.after.clear()));
    assert!(matches!(unordered, Fault::LegRace { .. }), "{unordered}");
}

fn share_of_bound(topology: &Topology, kind: Kind) -> f64 {
    let plan = quick(&request(topology, kind, GIB)).unwrap();
    plan.bound_us / plan.predicted_us
}

#[test]
fn a_missing_gpu_costs_little_more_than_its_share() {
    let (whole, lacking) = (h100s(&[8; 4]), h100s(&[8, 7, 8, 8]));
    for kind in SUMS_AND_GATHERS {
        let (whole, lacking) = (share_of_bound(&whole, kind), share_of_bound(&lacking, kind));
        assert!(whole >= 0.88 && lacking >= whole - 0.08, "{kind}: {lacking} against {whole}");
    }
}

#[test]
fn a_slow_or_dead_nic_is_relieved_by_the_others_of_its_node() {
    let whole = h100s(&[8; 4]);
    let is_port = |wiring: &Wiring, vertex| {
        wiring.switch_kind(vertex) == Some(collsynth_model::SwitchKind::Nic)
    };
    let nic = (0..whole.wiring().vertices()).find(|&it| is_port(whole.wiring(), it)).unwrap();
    for share in [0.25, 0.0] {
        let mut wiring = whole.wiring().clone();
        wiring
            .links
            .iter_mut()
            .filter(|it| it.from == nic || it.to == nic)
            .for_each(|it| it.bandwidth *= share);
        wiring.links.retain(|link| link.bandwidth > 0.0);
        let damaged = Topology::new(wiring).unwrap();
        for kind in SUMS_AND_GATHERS {
            let found = share_of_bound(&damaged, kind);
            assert!(found >= 0.75, "{kind} with {share} of a NIC: {found}");
        }
    }
}
