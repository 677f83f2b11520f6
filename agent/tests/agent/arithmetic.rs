//! Rounding, subnormals, infinities and NaNs, which the usual exact inputs never meet.

use collsynth_agent::{DataType, Device, Executor, Operator, Options, Repeat};
use collsynth_model::Protocol;
use half::{bf16, f16};

use crate::support::ring_allreduce;

/// Reduces each of the 65,536 values with a random one, and with a neighbour of its opposite.
fn assert_agrees(data_type: DataType, widen: fn(u16) -> f32, narrow: fn(f32) -> u16) {
    let mut random = fastrand::Rng::with_seed(1);
    let left: Vec<u16> = (0..=u16::MAX).chain(0..=u16::MAX).collect();
    let mut right: Vec<u16> = (0..=u16::MAX).map(|_| random.u16(..)).collect();
    right.extend((0..=u16::MAX).map(|bits| bits ^ 0x8000 ^ (bits % 3)));

    let (device, program) = (Device::host(), ring_allreduce(2, Protocol::Simple));
    for operator in Operator::ALL {
        let elements_per_part = left.len() as u64;
        let options = Options { data_type, operator, elements_per_part, ..Options::default() };
        let mut executor = Executor::new(&device, &program, options).unwrap();
        executor.write_input(0, 0, bytemuck::cast_slice(&left)).unwrap();
        executor.write_input(1, 0, bytemuck::cast_slice(&right)).unwrap();
        executor.run(Repeat::ONCE).unwrap();
        let found = executor.read_output(0, 0).unwrap();
        for ((&a, &b), found) in left.iter().zip(&right).zip(found.as_chunks().0) {
            let (x, y, found) = (widen(a), widen(b), widen(u16::from_le_bytes(*found)));
            let numbers = [x, y].into_iter().filter(|value| !value.is_nan());
            let expected = widen(narrow(match operator {
                Operator::Sum => x + y,
                Operator::Prod => x * y,
                Operator::Avg => widen(narrow(x / 2.0)) + widen(narrow(y / 2.0)),
                Operator::Min => numbers.min_by(f32::total_cmp).unwrap_or(f32::NAN),
                Operator::Max => numbers.max_by(f32::total_cmp).unwrap_or(f32::NAN),
            }));
            let same =
                found.to_bits() == expected.to_bits() || (found.is_nan() && expected.is_nan());
            assert!(same, "{operator:?} of {x:e} and {y:e} is {expected:e}, not {found:e}");
        }
    }
}

#[test]
fn f16_agrees_with_the_half_crate() {
    assert_agrees(
        DataType::F16,
        |bits| f16::from_bits(bits).to_f32(),
        |x| f16::from_f32(x).to_bits(),
    );
}

#[test]
fn bf16_agrees_with_the_half_crate() {
    assert_agrees(
        DataType::Bf16,
        |bits| bf16::from_bits(bits).to_f32(),
        |x| bf16::from_f32(x).to_bits(),
    );
}
