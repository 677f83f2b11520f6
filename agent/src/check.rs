//! Fills the inputs, and compares the outputs with what the collective's definition says.

use std::collections::HashMap;

use collsynth_model::{Collective, Rank};
use collsynth_runtime::ExactData;

use crate::executor::POISON;
use crate::{Error, Executor, Repeat};

impl Executor<'_> {
    /// Runs on fresh inputs and poisoned buffers. Returns the number of wrong elements: in the
    /// outputs, beside the buffers, and in inputs that the program is proved to keep.
    pub fn check(&mut self, seed: u64, repeat: Repeat) -> Result<u64, Error> {
        // Where a launch changes the inputs, a second one would not compute the same.
        let repeat = if self.leaves_inputs() { repeat } else { repeat.shortest() };
        self.write_inputs(seed)?;
        self.run(repeat)?;
        self.wrong_elements(seed)
    }

    fn leaves_inputs(&self) -> bool {
        !self.program.in_place && self.options.in_place_on == 0 && self.properties.keeps_input
    }

    pub(crate) fn wrong_elements(&self, seed: u64) -> Result<u64, Error> {
        let mut wrong = self.wrong_outputs(seed)?;
        for &guard in self.buffers.iter().flat_map(|rank| &rank.guards) {
            wrong += self.differences(&self.read(guard)?, &vec![POISON; guard.bytes as usize]);
        }
        if self.leaves_inputs() {
            let data = self.data(seed);
            for (rank, part, address) in inputs(&self.program.collective) {
                let found = self.read(self.buffers[rank].input.part(part, self.part_bytes()))?;
                wrong += self.differences(&found, &data.part(address, &[rank]));
            }
        }
        Ok(wrong)
    }

    /// Poisons all buffers, and then fills the inputs.
    pub fn write_inputs(&mut self, seed: u64) -> Result<(), Error> {
        self.poison()?;
        let data = self.data(seed);
        inputs(&self.program.collective.clone()).try_for_each(|(rank, part, address)| {
            self.write_input(rank, part, &data.part(address, &[rank]))
        })
    }

    fn wrong_outputs(&self, seed: u64) -> Result<u64, Error> {
        let collective = &self.program.collective;
        // The ranks of an allreduce expect the same, which is worked out once.
        let mut alike = HashMap::<_, Vec<_>>::new();
        for rank in 0..collective.ranks() {
            for part in 0..collective.output_parts() {
                if let Some(address) = collective.output_address(rank, part) {
                    let contributors = collective.contributors(rank, part);
                    alike.entry((address, contributors)).or_default().push((rank, part));
                }
            }
        }
        let (data, mut wrong) = (self.data(seed), 0);
        for ((address, contributors), outputs) in alike {
            let expected = data.part(address, &contributors.collect::<Vec<_>>());
            for (rank, part) in outputs {
                wrong += self.differences(&self.read_output(rank, part)?, &expected);
            }
        }
        Ok(wrong)
    }

    fn data(&self, seed: u64) -> ExactData {
        let crate::Options { data_type, operator, elements_per_part, .. } = self.options;
        ExactData::new(data_type, operator, elements_per_part, &self.program.collective, seed)
    }

    fn differences(&self, found: &[u8], expected: &[u8]) -> u64 {
        if found == expected {
            return 0;
        }
        let width = self.options.data_type.bytes() as usize;
        found.chunks(width).zip(expected.chunks(width)).filter(|(a, b)| a != b).count() as u64
    }
}

/// The rank, part and address of each input that the collective reads.
fn inputs(collective: &Collective) -> impl Iterator<Item = (Rank, usize, usize)> {
    (0..collective.ranks()).flat_map(move |rank| {
        (0..collective.input_parts())
            .filter_map(move |part| Some((rank, part, collective.input_address(rank, part)?)))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selftest::programs::{Pattern, allreduce, program};
    use crate::{Device, Options};

    #[test]
    fn each_kind_of_wrong_element_is_counted() {
        let (device, program) =
            (Device::host(), program(&allreduce(3, Pattern::Ring), &Default::default()));
        let options = Options { elements_per_part: 50, ..Options::default() };
        let mut executor = Executor::new(&device, &program, options).unwrap();
        executor.write_inputs(0).unwrap();
        assert_eq!(executor.wrong_elements(0).unwrap(), 3 * 50, "no output is written yet");
        executor.run(Repeat::ONCE).unwrap();
        assert_eq!(executor.wrong_elements(0).unwrap(), 0);

        let rank = &executor.buffers[2];
        for (earlier, region) in
            (0..).zip([rank.output, rank.input, rank.guards[0], rank.guards[2]])
        {
            executor.write(region.slice(9, 1), &[0x5a]).unwrap();
            assert_eq!(executor.wrong_elements(0).unwrap(), earlier + 1);
        }
    }
}
