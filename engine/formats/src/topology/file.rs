//! Reads a file, and tells its format by its content.

use super::error::{Error, Result};
use super::machine::Machine;
use super::network::slurm::is_slurm;
use super::probed::{nccl_xml, nvidia_smi};
use super::{Options, SlurmNetwork, json, msccl, taccl};

const MAX_MIB: usize = 16;

/// The text of a file, where `-` is stdin.
pub fn read_text(path: &str) -> std::io::Result<String> {
    crate::input::read_text(path, (MAX_MIB << 20) as u64)
}

/// With no byte order mark, and one kind of line end.
pub(super) fn plain(text: &str) -> Result<String> {
    if text.len() > MAX_MIB << 20 {
        return Err(Error::new(format!(
            "the file is larger than {MAX_MIB} MiB, the limit for a topology"
        )));
    }
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

/// The part from `start` to the last `closer`, without the prompts and titles around it. Its
/// lines keep their numbers.
pub(super) fn without_surroundings(text: &str, start: usize, closer: &str) -> String {
    let (before, rest) = text.split_at(start);
    let end = rest.rfind(closer).map_or(rest.len(), |at| at + closer.len());
    "\n".repeat(before.matches('\n').count()) + &rest[..end]
}

pub(super) fn machine(text: &str, options: &Options) -> Result<Machine> {
    let text = &*plain(text)?;
    let json_start = if text.trim_start().starts_with('{') {
        Some(0)
    } else {
        text.find("\n{")
            .filter(|_| text.contains("\"links\"") || text.contains("\"gpus_per_node\""))
    };
    if let Some(start) = json_start {
        from_json(&without_surroundings(text, start, "}"), options)
    } else if nccl_xml::is_nccl_xml(text) {
        nccl_xml::read(text, options)
    } else if is_slurm(text) {
        Err(Error::new(format!(
            "this Slurm topology has {}, but does not say what GPUs a node has; give the node as \
             the topology and this file as the network, as in \
             `-t dgx-h100 --network topology.conf --hosts \"$SLURM_JOB_NODELIST\"`",
            SlurmNetwork::parse(text)?.summary()
        )))
    } else if nvidia_smi::is_matrix(text) {
        nvidia_smi::read(text, options)
    } else if text.trim().is_empty() {
        Err(Error::new("the topology is empty"))
    } else {
        Err(Error::new(
            "this is no topology that collsynth knows: give the output of `nvidia-smi topo -m`, \
             NCCL's topology XML, or topology JSON",
        ))
    }
}

fn from_json(text: &str, options: &Options) -> Result<Machine> {
    let value = serde_json::from_str(text)?;
    if taccl::is_taccl(&value) {
        return taccl::machine(text, options);
    }
    match msccl::topology_in(&value) {
        Some(topology) => msccl::machine(topology, options),
        None => json::read(text, options),
    }
}
