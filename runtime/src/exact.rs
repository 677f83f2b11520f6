//! Random inputs that are chosen so that every order of reducing them gives the same bits.

use collsynth_model::{Collective, Kind, Rank};
use half::{bf16, f16};

use crate::{DataType, Operator};

/// At most this many factors of a float product are not 1 or -1. 3^5 fits the 8 bits of a bf16.
const LARGE_FACTORS: u64 = 5;

/// Every input element, as a function of its rank, address and index.
pub struct ExactData {
    data_type: DataType,
    operator: Operator,
    elements: u64,
    seed: u64,
    /// For floats: the terms of a sum are whole numbers up to this, so that all sums are exact.
    largest_term: u64,
    /// For floats: one rank in this many gives more than the operator's neutral element.
    spacing: u64,
    /// Whether an average scales its terms. Otherwise it divides their sum.
    scales: bool,
    /// Whether the factor is inexact. The terms are then powers of two, so that it does not matter
    /// whether a product is rounded or, as in NCCL, fused with the sum.
    rounds: bool,
}

impl ExactData {
    pub fn new(
        data_type: DataType,
        operator: Operator,
        elements: u64,
        collective: &Collective,
        seed: u64,
    ) -> Self {
        let exact_up_to: u64 = match data_type {
            DataType::Bf16 => 1 << 8,
            DataType::F16 => 1 << 11,
            _ => 1 << 24,
        };
        let ranks = collective.group_size() as u64;
        let scales = !matches!(collective.kind(), Kind::Scan | Kind::Custom);
        let rounds = operator == Operator::Avg && scales && !ranks.is_power_of_two();
        let spacing = match operator {
            Operator::Prod => ranks.div_ceil(LARGE_FACTORS),
            // Such sums are rounded, and only two terms add up alike in every order.
            Operator::Avg if rounds => ranks.div_ceil(2),
            Operator::Sum | Operator::Avg => ranks.div_ceil(exact_up_to),
            Operator::Min | Operator::Max => 1,
        };
        let largest_term = (exact_up_to / ranks).max(1);
        Self {
            data_type,
            operator,
            elements,
            seed: mix(seed),
            largest_term,
            spacing,
            scales,
            rounds,
        }
    }

    /// The reduction of the inputs of `ranks` at an address. For one rank, that is its input.
    pub fn part(&self, address: usize, ranks: &[Rank]) -> Vec<u8> {
        let float = |key| self.reduce_floats(key, ranks);
        let integer = |key, widen| self.reduce_integers(key, ranks, widen);
        match self.data_type {
            DataType::F16 => self.fill(address, |key| f16::from_f32(float(key) as f32).to_bits()),
            DataType::Bf16 => self.fill(address, |key| bf16::from_f32(float(key) as f32).to_bits()),
            DataType::F32 => self.fill(address, |key| float(key) as f32),
            DataType::F64 => self.fill(address, float),
            DataType::I8 => self.fill(address, |key| integer(key, |x| (x as i8).into()) as i8),
            DataType::U8 => self.fill(address, |key| integer(key, |x| (x as u8).into()) as u8),
            DataType::I32 => self.fill(address, |key| integer(key, |x| (x as i32).into()) as i32),
            DataType::I64 => self.fill(address, |key| integer(key, |x| (x as i64).into()) as i64),
            DataType::U32 => self.fill(address, |key| integer(key, |x| (x as u32).into()) as u32),
            DataType::U64 => self.fill(address, |key| integer(key, |x| (x as u64).into()) as u64),
        }
    }

    fn fill<T: bytemuck::Pod>(&self, address: usize, element: impl Fn(u64) -> T) -> Vec<u8> {
        let first_key = mix(self.seed ^ address as u64);
        let mut bytes = vec![0; self.elements as usize * size_of::<T>()];
        for (index, bytes) in (0..).zip(bytes.chunks_exact_mut(size_of::<T>())) {
            bytes.copy_from_slice(bytemuck::bytes_of(&element(first_key.wrapping_add(index))));
        }
        bytes
    }

    fn reduce_floats(&self, key: u64, ranks: &[Rank]) -> f64 {
        let terms = ranks.iter().map(|&rank| {
            let random = random(key, rank);
            let sign = if random & 1 == 0 { 1.0 } else { -1.0 };
            let counts = self.spacing == 1 || (key % self.spacing) == rank as u64 % self.spacing;
            let term = 1 + (((random >> 32) * self.largest_term) >> 32);
            match self.operator {
                Operator::Prod if counts => sign * [0.5, 1.5, 2.0, 3.0][(random >> 62) as usize],
                Operator::Prod => sign,
                _ if counts && self.rounds => sign * f64::from(1 << (term % 8)),
                _ if counts => sign * term as f64,
                _ => 0.0,
            }
        });
        match self.operator {
            Operator::Sum => terms.sum(),
            Operator::Avg if self.scales => {
                let factor = self.rounded(1.0 / ranks.len() as f64);
                terms.map(|term| self.rounded(term * factor)).sum()
            }
            Operator::Avg => terms.sum::<f64>() / ranks.len() as f64,
            Operator::Prod => terms.product(),
            Operator::Min => terms.fold(f64::INFINITY, f64::min),
            Operator::Max => terms.fold(f64::NEG_INFINITY, f64::max),
        }
    }

    fn rounded(&self, value: f64) -> f64 {
        match self.data_type {
            DataType::F16 => f16::from_f32(value as f32).into(),
            DataType::Bf16 => bf16::from_f32(value as f32).into(),
            DataType::F32 => (value as f32).into(),
            _ => value,
        }
    }

    /// `wrap` brings a number into the type's range.
    fn reduce_integers(&self, key: u64, ranks: &[Rank], wrap: fn(i128) -> i128) -> i128 {
        let terms = ranks.iter().map(|&rank| wrap(random(key, rank).into()));
        match self.operator {
            Operator::Sum => terms.fold(0, i128::wrapping_add),
            Operator::Avg => wrap(terms.fold(0, i128::wrapping_add)) / ranks.len() as i128,
            // Even factors would soon make every product 0.
            Operator::Prod => terms.map(|term| term | 1).fold(1, i128::wrapping_mul),
            Operator::Min => terms.fold(i128::MAX, i128::min),
            Operator::Max => terms.fold(i128::MIN, i128::max),
        }
    }
}

fn random(key: u64, rank: Rank) -> u64 {
    mix(key ^ (rank as u64) << 48)
}

fn mix(number: u64) -> u64 {
    let round = |x: u64| (x ^ x >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let mixed = round(round(number));
    mixed ^ mixed >> 32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_contribution_or_a_wrong_address_changes_many_elements() {
        let collective = Collective::new(Kind::Allreduce, 4, 0).unwrap();
        for (data_type, operator) in
            DataType::ALL.into_iter().flat_map(|t| Operator::ALL.map(|o| (t, o)))
        {
            let data = ExactData::new(data_type, operator, 1000, &collective, 0);
            let (right, width) = (data.part(0, &[0, 1, 2, 3]), data_type.bytes() as usize);
            for wrong in [data.part(0, &[0, 1, 3]), data.part(1, &[0, 1, 2, 3])] {
                let changed = right.chunks(width).zip(wrong.chunks(width)).filter(|(a, b)| a != b);
                assert!(changed.count() > 150, "{data_type:?} {operator:?}");
            }
        }
    }
}
