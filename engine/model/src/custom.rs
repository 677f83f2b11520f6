//! Collectives that a user defines, and what makes their tables well formed.

use rustc_hash::FxHashSet;

use crate::Rank;

/// A collective spelled out as tables, indexed by rank and then by part.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Custom {
    pub name: String,
    /// The address of each input part, or `None` for one that is not used.
    pub inputs: Vec<Vec<Option<usize>>>,
    pub outputs: Vec<Vec<Option<CustomOutput>>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CustomOutput {
    pub address: usize,
    /// In rising order.
    pub contributors: Vec<Rank>,
}

impl Custom {
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.outputs.len() != self.inputs.len() {
            return Err("inputs and outputs are given for different numbers of ranks".into());
        }
        let (input_parts, output_parts) = (self.inputs[0].len(), self.outputs[0].len());
        if input_parts == 0 || output_parts == 0 {
            return Err("a buffer has no parts".into());
        }
        let address_limit = self.inputs.len() * input_parts;
        let mut held = FxHashSet::default();
        for (rank, (inputs, outputs)) in self.inputs.iter().zip(&self.outputs).enumerate() {
            if (inputs.len(), outputs.len()) != (input_parts, output_parts) {
                return Err(format!("the buffers of rank {rank} differ in length from rank 0's"));
            }
            for &address in inputs.iter().flatten() {
                if address >= address_limit {
                    return Err(format!("address {address} is above the number of input parts"));
                }
                if !held.insert((rank, address)) {
                    return Err(format!("rank {rank} has two inputs at address {address}"));
                }
            }
        }
        for (rank, outputs) in self.outputs.iter().enumerate() {
            let mut wanted = FxHashSet::default();
            for CustomOutput { address, contributors } in outputs.iter().flatten() {
                if !wanted.insert(address) {
                    return Err(format!("rank {rank} has two outputs at address {address}"));
                }
                if contributors.is_empty() || !contributors.is_sorted_by(|a, b| a < b) {
                    return Err(format!(
                        "the contributors to address {address} on rank {rank} must be \
                         one or more ranks in rising order"
                    ));
                }
                if let Some(other) = contributors.iter().find(|&&c| !held.contains(&(c, *address)))
                {
                    return Err(format!("rank {other} has no input at address {address}"));
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Collective;

    #[test]
    fn a_custom_output_needs_an_input_on_each_contributor() {
        let output = CustomOutput { address: 0, contributors: vec![0, 1] };
        let inputs = vec![vec![Some(0)], vec![None]];
        let outputs = vec![vec![None], vec![Some(output)]];
        let custom = Custom { name: "lopsided".into(), inputs, outputs };
        let error = Collective::custom(custom).unwrap_err().to_string();
        assert!(error.ends_with("rank 1 has no input at address 0"), "{error}");
    }
}
