//! Writes a topology as our JSON.

use std::path::Path;

use collsynth_model::Topology;
use collsynth_topology::write_json;

use crate::failure::Failure;
use crate::output::write_file;

/// `nics` is how many its source has.
pub fn write_topology(path: &Path, topology: &Topology, nics: usize) -> Result<(), Failure> {
    if nics > 0 && topology.nodes() == 1 {
        eprintln!(
            "warning: one node uses none of its {nics} NICs, so the file has none. For a cluster, \
             write the file with --nodes, or copy its \"calibration\" into such a file."
        );
    }
    write_file(path, write_json(topology).as_bytes())
}
