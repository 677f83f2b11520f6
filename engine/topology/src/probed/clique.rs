//! The NVLink domain that NVML places this machine in.

use itertools::Itertools;
use nvml_wrapper::{Device, Nvml};
use nvml_wrapper_sys::bindings::{nvmlGpuFabricInfo_v2_t, nvmlGpuFabricInfoV_t};

/// `NVML_GPU_FABRIC_STATE_COMPLETED`: the GPU has joined its fabric.
const COMPLETED: u8 = 3;

/// The second version is the one that all drivers for racks know.
const VERSION: u32 = size_of::<nvmlGpuFabricInfo_v2_t>() as u32 | 2 << 24;

/// The name of this machine's NVLink domain, if NVML tells of one that can span nodes.
pub fn local_clique() -> Option<String> {
    let nvml = Nvml::init().ok()?;
    of_all(super::nvml::gpus(&nvml).ok()?.iter().flatten().map(|gpu| &gpu.device))
}

/// `None` unless all these GPUs are in one.
pub(super) fn of_all<'a>(devices: impl Iterator<Item = &'a Device<'a>>) -> Option<String> {
    devices.map(of).all_equal_value().ok()?
}

/// A clique's id is only unique within its cluster, so the name has both, as Kubernetes' label
/// `nvidia.com/gpu.clique` has.
fn of(device: &Device) -> Option<String> {
    let call = device.nvml().lib().nvmlDeviceGetGpuFabricInfoV.as_ref().ok()?;
    // SAFETY: the struct holds only integers.
    let mut info = nvmlGpuFabricInfoV_t { version: VERSION, ..unsafe { std::mem::zeroed() } };
    // SAFETY: the handle is of a live device, and later versions of the struct only add fields.
    let status = unsafe { call(device.handle(), &mut info) };
    // A server with NVSwitches of its own has joined a fabric too, whose UUID is all zeros.
    if (status, info.status, info.state) != (0, 0, COMPLETED) || info.clusterUuid == [0; 16] {
        return None;
    }
    let hex = format!("{:032x}", u128::from_be_bytes(info.clusterUuid));
    let uuid = [&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-");
    Some(format!("{uuid}.{}", info.cliqueId))
}
