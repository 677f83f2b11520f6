//! This machine's RDMA NICs and their places on PCIe, as Linux lists them in sysfs.

mod choice;

use std::fs;
use std::path::{Path, PathBuf};

use collsynth_model::Fabric;
use itertools::Itertools;

use self::choice::Choice;
use super::MAX_DEVICES;
use super::pcie::{Distance, lane_bandwidth};

/// Amazon's, whose RDMA devices are EFAs.
const EFA_VENDOR: &str = "0x1d0f";

pub struct Sysfs(PathBuf);

/// Where a device is on PCIe.
#[derive(Clone)]
pub struct Place {
    /// The addresses of the bridges above it, from its root port down, and last its own.
    path: Vec<String>,
    numa_node: Option<String>,
}

/// One card, with all its ports.
pub struct Nic {
    pub name: String,
    pub place: Place,
    pub fabric: Fabric,
    /// In GB/s, of the ports that are up. `None` if one of them tells no rate.
    pub bandwidth: Option<f64>,
    /// As its PCIe link has been trained.
    pub slot: Option<f64>,
}

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().into())
}

/// The number that starts a file, as in `400 Gb/sec (4X NDR)`, if it is a possible rate or width.
fn number(path: impl AsRef<Path>) -> Option<f64> {
    read(path)?.split(' ').next()?.parse().ok().filter(|it| (1.0..=1e7).contains(it))
}

fn names_in(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok()).sorted().collect()
}

impl Place {
    /// `None` for a device that is not on PCIe, as one made in software.
    fn of(device: &Path) -> Option<Self> {
        let folder = device.canonicalize().ok()?;
        let is_address = |name: &&str| name.matches(':').count() == 2 && name.contains('.');
        let names = folder.iter().filter_map(|name| name.to_str());
        let path = names.filter(is_address).map(String::from).collect_vec();
        (!path.is_empty()).then(|| Self { path, numa_node: read(folder.join("numa_node")) })
    }

    /// A switch is an upstream port, and below it a port for each device.
    pub fn distance(&self, other: &Self) -> Distance {
        let shared = self.path.iter().zip(&other.path).take_while(|(a, b)| a == b).count();
        match shared {
            2.. if self.path.len().max(other.path.len()) <= shared + 2 => Distance::OneSwitch,
            2.. => Distance::SeveralSwitches,
            _ if self.numa_node == other.numa_node => Distance::OneCpu,
            _ => Distance::TwoCpus,
        }
    }

    /// The functions of one card have the same.
    fn card(&self) -> Option<&str> {
        Some(self.path.last()?.rsplit_once('.')?.0)
    }
}

impl Sysfs {
    /// `/sys`, unless `COLLSYNTH_SYSFS` names another place.
    pub fn new() -> Self {
        Self(
            std::env::var_os("COLLSYNTH_SYSFS")
                .filter(|it| !it.is_empty())
                .unwrap_or("/sys".into())
                .into(),
        )
    }

    pub fn place_of(&self, domain: u32, bus: u32, device: u32) -> Option<Place> {
        Place::of(&self.0.join(format!("bus/pci/devices/{domain:04x}:{bus:02x}:{device:02x}.0")))
    }

    /// Those that NCCL would use if they were up, by their addresses. `None` if it is told to use none.
    pub fn nics(&self) -> Option<Vec<Nic>> {
        let choice = Some(Choice::read()).filter(|choice| !choice.is_off)?;
        let devices = names_in(self.0.join("class/infiniband"));
        let functions = devices.iter().filter_map(|name| self.function(name, &choice));
        let functions = functions.sorted_by(|a, b| a.place.path.last().cmp(&b.place.path.last()));
        // The ports of one card share its slot, and NCCL joins them.
        #[expect(clippy::result_large_err, reason = "this is how `coalesce` keeps two apart")]
        let cards = functions.coalesce(|first, next| {
            if (first.place.card(), first.fabric) != (next.place.card(), next.fabric) {
                return Err((first, next));
            }
            let bandwidth = first.bandwidth.zip(next.bandwidth).map(|(a, b)| a + b);
            Ok(Nic { bandwidth, ..first })
        });
        Some(cards.take(MAX_DEVICES).collect())
    }

    fn function(&self, name: &str, choice: &Choice) -> Option<Nic> {
        let folder = self.0.join("class/infiniband").join(name);
        let device = folder.join("device");
        // A virtual function only shares the ports of its physical one.
        let is_shared = |owner: &String| choice.takes(owner, "1");
        if names_in(device.join("physfn/infiniband")).iter().any(is_shared) {
            return None;
        }
        let ports =
            names_in(folder.join("ports")).into_iter().filter(|port| choice.takes(name, port));
        let ports = ports.map(|port| folder.join("ports").join(port)).collect_vec();
        let fabric = match &*read(ports.first()?.join("link_layer"))? {
            _ if read(device.join("vendor")).is_some_and(|it| it == EFA_VENDOR) => Fabric::Efa,
            "InfiniBand" => Fabric::Infiniband,
            "Ethernet" => Fabric::Roce,
            _ => return None,
        };
        let active = ports
            .iter()
            .filter(|port| read(port.join("state")).is_some_and(|it| it.ends_with(": ACTIVE")));
        let rate = |port: &PathBuf| {
            self.bond_rate(name, &device).or_else(|| Some(number(port.join("rate"))? / 8.0))
        };
        let bandwidth = active.map(rate).try_fold(0.0, |sum, rate| Some(sum + rate?));
        let [speed, lanes] =
            ["current_link_speed", "current_link_width"].map(|it| number(device.join(it)));
        // A function that is not the card's first, or is virtual, may tell a width of 255.
        let slot = speed
            .zip(lanes.filter(|&it| it <= 32.0))
            .map(|(speed, lanes)| lanes * lane_bandwidth(speed));
        let name = name.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        Some(Nic { name, place: Place::of(&device)?, fabric, bandwidth, slot })
    }

    /// A card that bonds its ports has one RDMA device for them all, whose `rate` is that of one.
    fn bond_rate(&self, name: &str, device: &Path) -> Option<f64> {
        let bond = |own: &String| {
            Some(device.join("net").join(own).join("master/bonding")).filter(|it| it.exists())
        };
        let bond = names_in(device.join("net")).iter().find_map(bond)?;
        // Only the modes with one active port name it.
        let members = read(bond.join("active_slave"))
            .filter(|it| !it.is_empty())
            .or_else(|| read(bond.join("slaves")))?;
        let members =
            members.split_whitespace().map(|member| self.0.join("class/net").join(member));
        let ours = members
            .filter(|it| names_in(it.join("device/infiniband")).iter().all(|other| other == name));
        let up = ours
            .filter(|it| read(it.join("bonding_slave/mii_status")).is_some_and(|it| it == "up"));
        // `speed` is in Mb/s.
        up.filter_map(|it| Some(number(it.join("speed"))? / 8e3)).sum1()
    }
}
