//! Real machines, as `nvidia-smi`, NCCL and NVML report them.

mod affinity;
pub(super) mod amd;
pub(super) mod clique;
mod matrix;
pub(super) mod nccl_xml;
pub(super) mod nvidia_smi;
mod nvlinks;
pub(super) mod nvml;
mod p2p_table;
mod pci_only;
mod pcie;
mod products;
mod sysfs;

/// The most GPUs, and the most NICs, in a report of one machine.
const MAX_DEVICES: usize = 256;
