//! How long NCCL would take. It is credited with the best of its algorithms and protocols at every
//! size.

mod algorithm;
mod channels;
mod collectives;
mod direct;
mod group;
mod limits;
mod node;
mod paths;
mod rail;

use collsynth_model::{Calibration, Collective, Hardware, Kind, Protocol, Rank, Topology};

use self::algorithm::Algorithm;
pub use self::group::Group;
pub(crate) use self::rail::rail_us;
use crate::costs::{CostTable, Costs, GpuCosts};
use crate::network::FabricCosts;

/// Ampere and later are fitted to NVIDIA's measurements. For Pascal and Volta there are none, so
/// they take the rates of NCCL's tuning model and Ampere's fixed costs. Ada has Ampere's rates and
/// Hopper's fixed costs.
pub static NCCL_COSTS: CostTable = CostTable {
    volta: GpuCosts::new(7.8, 0.35, 5.0, 20.0, 3.25),
    ampere: GpuCosts::new(7.8, 0.35, 5.0, 20.0, 6.0),
    ada: GpuCosts::new(4.3, 0.2, 3.5, 20.0, 6.0),
    hopper: GpuCosts::new(4.3, 0.2, 3.5, 40.0, 10.0),
    blackwell: GpuCosts::new(7.1, 0.65, 5.0, 45.0, 14.0),
    // Assumed: about one trip to the L2 cache.
    wait_us: 0.25,
    block_start_us: 0.08,
    // Assumed: a part of the Simple hop, which is fitted.
    fence_us: 1.0,
    wide_step: 1.0,
    tile_steps: 0.0,
    simple_launch_us: 1.8,
    is_our_kernel: false,
    cuts_messages: true,
};

#[derive(Clone, Debug, PartialEq)]
pub struct NcclPrediction {
    pub time_us: f64,
    /// As NCCL names it: "Ring", "Tree", "NVLS", "NVLSTree" or "PAT". Else "direct sends" or "copy".
    pub algorithm: &'static str,
    pub protocol: Protocol,
    /// Its thread blocks on each GPU.
    pub channels: usize,
    /// A sentence, if the time rests on links that the topology does not describe.
    pub assumption: Option<String>,
}

/// NCCL's algorithms for one collective, laid on one topology. The search for rings is the costly
/// part of a prediction, and this keeps its result for any number of sizes.
pub struct NcclModel {
    hardware: Hardware,
    crosses_network: bool,
    /// Never empty.
    algorithms: Vec<Algorithm>,
}

/// `None` if NCCL lacks the collective, or needs a network between nodes that have none.
pub fn predict_nccl(
    topology: &Topology,
    collective: &Collective,
    size: u64,
) -> Option<NcclPrediction> {
    Some(NcclModel::new(topology, collective)?.predict(size))
}

/// Whether NCCL can have NVSwitches do the sums, which saves traffic that the bounds count.
pub fn sums_in_switches(topology: &Topology, kind: Kind) -> bool {
    kind == Kind::Allreduce && collectives::in_switch_bandwidth(topology).is_some()
}

/// The hops of the rings that NCCL would pick, each with its ring's share of the data.
pub fn nccl_ring_hops(topology: &Topology) -> Vec<(Rank, Rank, f64)> {
    let paths = paths::Paths::new(topology);
    let rings = (topology.gpus() > 1).then(|| channels::Search::new(&paths).rings());
    let rings = rings.flatten().unwrap_or_default();
    rings.pairs.iter().map(|&(from, to, width)| (from, to, width / rings.bandwidth)).collect()
}

impl NcclModel {
    /// `None` where [`predict_nccl`] is.
    pub fn new(topology: &Topology, collective: &Collective) -> Option<Self> {
        if collective.ranks() != topology.gpus() || collective.is_in_lockstep() {
            return None;
        }
        let algorithms = collectives::available(topology, collective)?;
        let (hardware, crosses_network) = (topology.hardware(), topology.domains() > 1);
        Some(Self { hardware, crosses_network, algorithms })
    }

    pub fn crosses_network(&self) -> bool {
        self.crosses_network
    }

    pub fn predict(&self, size: u64) -> NcclPrediction {
        self.predict_with(size, self.hardware.calibration)
    }

    /// As if the topology had this calibration in place of its own.
    pub fn predict_with(&self, size: u64, calibration: Calibration) -> NcclPrediction {
        self.predict_on(size, calibration, FabricCosts::of(self.hardware.fabric))
    }

    /// As if its fabric also had these costs.
    pub fn predict_on(
        &self,
        size: u64,
        calibration: Calibration,
        fabric: FabricCosts,
    ) -> NcclPrediction {
        let hardware = Hardware { calibration, ..self.hardware };
        let choices = self.algorithms.iter().flat_map(|algorithm| {
            algorithm.protocols.iter().map(move |&protocol| {
                let costs = Costs::on(&NCCL_COSTS, hardware, fabric, protocol);
                (algorithm.time_us(size as f64, &costs), algorithm, protocol)
            })
        });
        let fastest = choices.min_by(|(a, ..), (b, ..)| a.0.total_cmp(&b.0));
        let ((time_us, channels), algorithm, protocol) = fastest.expect("there is an algorithm");
        let assumption = (algorithm.reach == paths::Reach::Assumed).then(|| {
            format!(
                "NCCL needs paths that the topology does not describe. They are taken to cross \
                 the host on PCIe, at {} GB/s for each GPU.",
                paths::pcie_bandwidth(hardware.generation)
            )
        });
        NcclPrediction { time_us, algorithm: algorithm.name, protocol, channels, assumption }
    }
}
