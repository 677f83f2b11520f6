//! The machine that this process runs on, asked through NVML and sysfs. The library is loaded at run time.

use collsynth_model::{Fabric, SwitchKind, Vertex, Wiring};
use itertools::Itertools;
use nvml_wrapper::enum_wrappers::device::{P2pCapabilitiesIndex, P2pStatus, TopologyLevel};
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::struct_wrappers::device::PciInfo;
use nvml_wrapper::{Device, Nvml};

use super::clique;
use super::nvlinks::Nvlinks;
use super::pcie::{self, Distance};
use super::sysfs::{Nic, Place, Sysfs};
use crate::error::{Error, Result};
use crate::machine::{Machine, Origin, TRAYS_IN_A_RACK};
use crate::{GpuModel, Options, peer_access};

/// More than any GPU has. NVML refuses the numbers past a GPU's last link.
const LINK_NUMBERS: u32 = 72;

/// NVML's codes for what is at the far end of an NVLink.
const REMOTE_GPU: u32 = 0;
const REMOTE_SWITCH: u32 = 2;

pub(crate) fn read(options: &Options) -> Result<Machine> {
    let nvml = Nvml::init().map_err(|error| {
        Error::new(format!(
            "cannot ask NVIDIA's driver for the local GPUs ({error}); on the GPU machine, save \
             the output of `nvidia-smi topo -m` and give that file"
        ))
    })?;
    probe(&nvml, options)
        .map_err(|error| Error::new(format!("NVML cannot describe the local GPUs: {error}")))
}

/// A GPU that answers.
pub(super) struct Gpu<'a> {
    pub device: Device<'a>,
    address: PciInfo,
}

/// NVML also counts the GPUs that have fallen off the bus, and those that a cgroup forbids.
pub(super) fn gpus(nvml: &Nvml) -> Result<Vec<Option<Gpu<'_>>>, NvmlError> {
    let answering = |index| {
        nvml.device_by_index(index)
            .and_then(|device| Ok(Gpu { address: device.pci_info()?, device }))
    };
    let mut all = (0..nvml.device_count()?).map(answering).collect_vec();
    if all.iter().all(Result::is_err) {
        all.pop().transpose()?;
    }
    Ok(all.into_iter().map(Result::ok).collect())
}

fn probe(nvml: &Nvml, options: &Options) -> Result<Machine, NvmlError> {
    let gpus = gpus(nvml)?;
    let mut machine = Machine::new(Origin::Probed, Wiring::with_gpus(gpus.len()));
    machine.lost_gpus = gpus.iter().positions(Option::is_none).collect();
    let device = |gpu: usize| Some(&gpus[gpu].as_ref()?.device);
    let Some(first) = (0..gpus.len()).find_map(device) else { return Ok(machine) };

    let links = nvlinks(&gpus);
    let capability = first.cuda_compute_capability()?;
    let capability = (capability.major * 10 + capability.minor).unsigned_abs();
    let name = first.name().unwrap_or_default();
    let model = options.gpu_model.or_else(|| GpuModel::named_in(&name));
    let model = model.unwrap_or_else(|| {
        let nearest = GpuModel::of_capability(capability, links.most_on_one_gpu());
        nearest.standing_in()
    });
    links.wire(&mut machine, model, options);
    peer_access::report(&mut machine, "NVML", |a, b| {
        // A lost GPU says nothing against the others.
        let Some((a, b)) = device(a).zip(device(b)) else { return Some(true) };
        let status = a.p2p_status(b, P2pCapabilitiesIndex::Write).ok()?;
        (status != P2pStatus::Unknown).then_some(status == P2pStatus::Ok)
    });
    if clique::of_all((0..gpus.len()).filter_map(device)).is_some() {
        machine.usual_domain = Some(TRAYS_IN_A_RACK);
    }

    // A virtual machine may not answer these, and the tree is then the simplest that fits.
    let distance = |a: usize, b: usize| {
        Some(match nvml.topology_common_ancestor(device(a)?, device(b)?).ok()? {
            TopologyLevel::Internal | TopologyLevel::Single => Distance::OneSwitch,
            TopologyLevel::Multiple => Distance::SeveralSwitches,
            TopologyLevel::HostBridge | TopologyLevel::Node => Distance::OneCpu,
            TopologyLevel::System => Distance::TwoCpus,
        })
    };
    let (places, nics) = places_and_nics(&gpus, &mut machine);
    let distances_of = |gpu: usize| {
        let to_nics = nics.iter().map(|nic| Some(places[gpu].as_ref()?.distance(&nic.place)));
        (0..gpus.len()).map(|other| distance(gpu, other)).chain(to_nics).collect()
    };
    let distances = (0..gpus.len()).map(distances_of).collect_vec();
    let slot = first.max_pcie_link_gen().ok().zip(first.max_pcie_link_width().ok());
    // A lane of the third generation carries 1 GB/s, and each generation doubles that.
    let slot =
        slot.map(|(generation, lanes)| f64::from(lanes) * (f64::from(generation) - 3.0).exp2());
    let bandwidth =
        options.pcie_bandwidth.or(slot.filter(|&slot| slot > 0.0)).unwrap_or(model.pcie_bandwidth);
    let vertices = nics.iter().map(|nic| add_nic(&mut machine, nic, options)).collect_vec();
    let devices = (0..gpus.len()).chain(vertices.iter().copied()).collect_vec();
    pcie::add_tree(&mut machine, &devices, &distances, bandwidth, options);
    pcie::join_by_c2c(&mut machine, model);
    for (nic, vertex) in nics.iter().zip(vertices) {
        let links = machine.wiring.links.iter_mut().filter(|it| [it.from, it.to].contains(&vertex));
        links.for_each(|link| {
            link.bandwidth = options.pcie_bandwidth.or(nic.slot).unwrap_or(bandwidth)
        });
    }
    Ok(machine)
}

/// There are no NICs unless sysfs also has the place of each GPU that answers. This sets the fabric.
fn places_and_nics(gpus: &[Option<Gpu>], machine: &mut Machine) -> (Vec<Option<Place>>, Vec<Nic>) {
    let sysfs = Sysfs::new();
    let place =
        |Gpu { address, .. }: &Gpu| sysfs.place_of(address.domain, address.bus, address.device);
    let places = gpus.iter().map(|gpu| place(gpu.as_ref()?)).collect_vec();
    let Some(mut nics) = sysfs.nics() else {
        machine.wiring.fabric = Fabric::Tcp;
        return (places, Vec::new());
    };
    nics.retain(|_| places.iter().flatten().count() == gpus.iter().flatten().count());
    let nearest = |nic: &&Nic| places.iter().flatten().map(|gpu| gpu.distance(&nic.place)).min();
    // NCCL sees only ports that are up. With none, those beside the GPUs have all failed. A lone one
    // is rather a spare, on a machine whose network has no RDMA devices.
    let mut telling = nics.iter().filter(|nic| nic.bandwidth != Some(0.0)).collect_vec();
    if telling.is_empty() && nics.len() > 1 {
        telling.extend(nics.iter().filter(|nic| nearest(nic) < Some(Distance::OneCpu)));
    }
    let fabrics =
        telling.into_iter().min_set_by_key(nearest).into_iter().map(|nic| nic.fabric).counts();
    let commonest = fabrics.into_iter().max_by_key(|&(fabric, count)| (count, fabric as u8));
    let fabric = commonest.map(|(fabric, _)| fabric);
    machine.wiring.fabric = fabric.unwrap_or_default();
    // NICs of another kind lead to another network, such as that of the storage.
    nics.retain(|nic| Some(nic.fabric) == fabric);
    machine.nics = nics.len();
    (places, nics)
}

fn add_nic(machine: &mut Machine, nic: &Nic, options: &Options) -> Vertex {
    let vertex = machine.wiring.add_switch(SwitchKind::Nic);
    let bandwidth = match (nic.bandwidth, options.nic_bandwidth) {
        (Some(0.0), _) => 0.0,
        (read, told) => told.or(read).unwrap_or_else(|| machine.assumed_nic_bandwidth(options)),
    };
    machine.add_port(vertex, bandwidth).name = Some(nic.name.clone());
    vertex
}

fn nvlinks(gpus: &[Option<Gpu>]) -> Nvlinks {
    let mut links = Nvlinks::none(gpus.len());
    for (gpu, Gpu { device, .. }) in
        gpus.iter().enumerate().filter_map(|(at, it)| Some((at, it.as_ref()?)))
    {
        for number in 0..LINK_NUMBERS {
            let link = device.link_wrapper_for(number);
            if !link.is_active().unwrap_or(false) {
                continue;
            }
            let peer = link.remote_pci_info().ok().and_then(|remote| {
                let is_remote = |it: &Gpu| it.address.bus_id.eq_ignore_ascii_case(&remote.bus_id);
                gpus.iter().position(|it| it.as_ref().is_some_and(is_remote))
            });
            match (remote_type(device, number), peer) {
                (Some(REMOTE_SWITCH), _) | (None, None) => links.to_switch[gpu] += 1,
                (Some(REMOTE_GPU) | None, Some(peer)) if peer != gpu => {
                    links.to_gpu[gpu][peer] += 1
                }
                _ => {}
            }
        }
    }
    links
}

/// The wrapper's own `remote_device_type` loses the answer, so this calls NVML itself.
fn remote_type(device: &Device, link: u32) -> Option<u32> {
    let call = device.nvml().lib().nvmlDeviceGetNvLinkRemoteDeviceType.as_ref().ok()?;
    let mut kind = 0;
    // SAFETY: the handle is of a live device, and `kind` is the integer that the call fills in.
    let status = unsafe { call(device.handle(), link, &mut kind) };
    (status == 0).then_some(kind)
}
