//! Real machines, as `nvidia-smi`, NCCL and NVML report them.

mod matrix;
pub(super) mod nccl_xml;
pub(super) mod nvidia_smi;
mod nvlinks;
pub(super) mod nvml;
mod pcie;

/// The most GPUs, and the most NICs, in a report of one machine.
const MAX_DEVICES: usize = 256;
