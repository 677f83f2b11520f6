//! Both predictions against published measurements of NCCL.

use collsynth_model::{Kind, MachineKind, Protocol};

use crate::measured::{Row, errors, machines};
use crate::ring::ring;
use crate::systems::{all_misses, as_shipped, spread, systems};

fn assert_close(least_rows: usize, predicted_us: fn(&Row) -> Option<f64>) {
    let Some(corpus) = crate::needs::path_from("COLLSYNTH_CORPUS") else { return };
    for (machine, rows) in machines(&corpus) {
        let errors = errors(&rows, predicted_us);
        assert!(errors.rows >= least_rows, "{machine}: {errors:?}");
        assert!(errors.median <= 0.15 && errors.ninetieth <= 0.35, "{machine}: {errors:?}");
        assert!(errors.worst <= 0.65, "{machine}: {errors:?}");
        // Large sizes on a whole node are what most users look at.
        for row in rows.iter().filter(|row| row.gpus == 8 && row.size >= 256 << 20) {
            let error = predicted_us(row).map_or(0.0, |us| (us / row.measured_us - 1.0).abs());
            assert!(error <= 0.15, "{machine}: {} of {} is off by {error}", row.kind, row.size);
        }
    }
}

#[test]
fn the_model_of_nccl_is_close_to_measured_times() {
    assert_close(189, |row| Some(row.nccl_model_us));
}

#[test]
fn the_model_of_nccl_is_close_on_all_kinds_of_machine() {
    let Some(corpus) = crate::needs::path_from("COLLSYNTH_CORPUS") else { return };
    let mut misses = Vec::new();
    for system in systems(&corpus) {
        let own = system.misses(as_shipped);
        let [.., largest] = spread(own.iter());
        assert!(largest.is_some_and(|[median, _]| median <= 0.3), "{}: {largest:?}", system.name);
        misses.extend(own);
    }
    for (found, most) in
        spread(misses.iter()).into_iter().zip([[0.25, 0.6], [0.2, 0.5], [0.1, 0.25]])
    {
        let [median, ninetieth] = found.unwrap();
        assert!(median <= most[0] && ninetieth <= most[1], "{found:?} against {most:?}");
    }
}

#[test]
fn the_margins_are_the_measured_errors() {
    let Some(corpus) = crate::needs::path_from("COLLSYNTH_CORPUS") else { return };
    let misses = all_misses(&systems(&corpus), &machines(&corpus));
    for kind in MachineKind::ALL {
        let measured = spread(misses.iter().filter(|miss| miss.kind == kind));
        let rounded_up = measured.map(|band| (band.unwrap()[1] * 20.0).ceil() / 20.0);
        assert_eq!(MachineKind::BANDS.map(|size| kind.error(size)), rounded_up, "{kind}");
    }
}

#[test]
fn the_simulator_is_close_to_measured_times_of_rings() {
    assert_close(100, |row| row.simulated_us);
}

#[test]
fn the_ring_that_is_simulated_is_a_correct_program() {
    for kind in [Kind::Allgather, Kind::Allreduce] {
        for ranks in [2, 4, 8] {
            collsynth_verify::verify(ring(kind, ranks, 3, Protocol::Simple)).unwrap();
        }
    }
}
