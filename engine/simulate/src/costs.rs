//! The parameters behind every prediction. `docs/predictions.md` lists them with their sources.

use collsynth_model::{Calibration, Generation, LinkKind, Protocol, Topology};

/// Reading the flag of another block on the same GPU. Assumed: about one trip to the L2 cache.
const WAIT_US: f64 = 0.25;
/// What each thread block on the fullest rank adds to a launch. Fitted.
const BLOCK_START_US: f64 = 0.08;
/// The barrier and fence that a Simple step pays on top of an LL step. Assumed: a part of the
/// Simple hop's total, which is fitted. The rest delays the message and leaves the block free.
const FENCE_US: f64 = 1.0;

/// What differs between generations of GPUs.
#[derive(Clone, Copy)]
struct Hardware {
    link_efficiency: f64,
    launch_us: f64,
    /// An LL step that moves next to nothing.
    step_us: f64,
    /// What a Simple hop over NVLink costs on top of an LL hop.
    simple_hop_us: f64,
    /// GB/s through one thread block under Simple.
    block_bandwidth: f64,
    /// The same under LL.
    ll_block_bandwidth: f64,
}

impl Hardware {
    /// Ampere and later are fitted to NVIDIA's measurements of NCCL. For Pascal and Volta there
    /// are none, so they take the rates of NCCL's tuning model and Ampere's fixed costs.
    fn of(generation: Generation) -> Self {
        let ampere = Hardware {
            link_efficiency: 0.76,
            launch_us: 7.8,
            step_us: 0.35,
            simple_hop_us: 5.0,
            block_bandwidth: 20.0,
            ll_block_bandwidth: 6.0,
        };
        match generation {
            Generation::Pascal | Generation::Volta => {
                Hardware { link_efficiency: 0.8, ll_block_bandwidth: 3.25, ..ampere }
            }
            Generation::Ampere => ampere,
            Generation::Hopper => Hardware {
                link_efficiency: 0.8,
                launch_us: 4.3,
                step_us: 0.2,
                simple_hop_us: 3.5,
                block_bandwidth: 40.0,
                ll_block_bandwidth: 10.0,
            },
            Generation::Blackwell => Hardware {
                link_efficiency: 0.77,
                launch_us: 7.1,
                step_us: 0.65,
                simple_hop_us: 5.0,
                block_bandwidth: 45.0,
                ll_block_bandwidth: 14.0,
            },
        }
    }
}

/// The costs of one protocol on one machine. Times are in microseconds, and rates in bytes of
/// payload per microsecond.
#[derive(Clone, Copy)]
pub(crate) struct Costs {
    hardware: Hardware,
    protocol: Protocol,
    latency_scale: f64,
}

impl Costs {
    pub(crate) fn new(topology: &Topology, protocol: Protocol) -> Self {
        Self::calibrated(topology.generation(), topology.wiring().calibration, protocol)
    }

    pub(crate) fn calibrated(
        generation: Generation,
        calibration: Calibration,
        protocol: Protocol,
    ) -> Self {
        let mut hardware = Hardware::of(generation);
        hardware.link_efficiency = calibration.link_efficiency.unwrap_or(hardware.link_efficiency);
        Self { hardware, protocol, latency_scale: calibration.latency_scale.unwrap_or(1.0) }
    }

    /// `blocks` is the most thread blocks on any rank.
    pub(crate) fn launch_us(&self, blocks: usize) -> f64 {
        // The differences between the base latencies of NCCL's tuning model.
        let protocol_us = match self.protocol {
            Protocol::Ll => 0.0,
            Protocol::Simple => 1.8,
            Protocol::Ll128 => 7.4,
        };
        self.scaled_us(self.hardware.launch_us + protocol_us + BLOCK_START_US * blocks as f64)
    }

    /// How long a step holds its block, apart from moving its bytes.
    pub(crate) fn step_us(&self) -> f64 {
        let fence_us = if self.protocol == Protocol::Simple { FENCE_US } else { 0.0 };
        self.scaled_us(self.hardware.step_us + fence_us)
    }

    pub(crate) fn wait_us(&self) -> f64 {
        self.scaled_us(WAIT_US)
    }

    /// From a message's last byte leaving the sender until the receiver knows of it.
    pub(crate) fn flight_us(&self, kind: LinkKind, latency_us: f64) -> f64 {
        // The constants are differences between the hop latencies of NCCL's tuning model.
        let slower_link_us = match kind {
            LinkKind::Nvlink => 0.0,
            LinkKind::Pcie | LinkKind::Socket => 1.9,
            LinkKind::Network => 8.5,
        };
        let signal_us = match self.protocol {
            Protocol::Ll => 0.0,
            Protocol::Ll128 => 1.3,
            Protocol::Simple => self.hardware.simple_hop_us - FENCE_US + slower_link_us,
        };
        self.scaled_us(latency_us + signal_us)
    }

    /// A fixed cost, as calibrated.
    pub(crate) fn scaled_us(&self, usual_us: f64) -> f64 {
        usual_us * self.latency_scale
    }

    /// The rate of a link of this many nominal GB/s.
    pub(crate) fn link_rate(&self, bandwidth: f64) -> f64 {
        bandwidth * 1e3 * self.hardware.link_efficiency * self.payload()
    }

    /// The rate of one block that sends or receives.
    pub(crate) fn block_rate(&self) -> f64 {
        match self.protocol {
            Protocol::Ll => self.hardware.ll_block_bandwidth * 1e3,
            Protocol::Simple | Protocol::Ll128 => self.copy_rate() * self.payload(),
        }
    }

    /// The rate of one block that copies or sums within its GPU, where no flags are needed.
    pub(crate) fn copy_rate(&self) -> f64 {
        self.hardware.block_bandwidth * 1e3
    }

    /// The share of the bytes on a link that are data and not flags.
    fn payload(&self) -> f64 {
        match self.protocol {
            Protocol::Simple => 1.0,
            Protocol::Ll => 0.5,
            Protocol::Ll128 => 120.0 / 128.0,
        }
    }
}

/// The share of their nominal bandwidth that links deliver. It is one number for all links, so
/// that a plan that is balanced at nominal rates stays balanced.
pub fn link_efficiency(topology: &Topology) -> f64 {
    Costs::new(topology, Protocol::Simple).hardware.link_efficiency
}

/// The GB/s of payload that one thread block can send, receive or pass on.
pub fn block_bandwidth(topology: &Topology, protocol: Protocol) -> f64 {
    Costs::new(topology, protocol).block_rate() / 1e3
}

/// No program whose longest chain has this many hops is predicted to be faster.
pub fn least_time_us(topology: &Topology, hops: u32) -> f64 {
    let costs = Costs::new(topology, Protocol::Ll);
    let hop_us = costs.step_us() + costs.scaled_us(least_route_latency_us(topology));
    costs.launch_us(0) + f64::from(hops) * hop_us
}

/// Looks at the links and not at the routes, of which there can be millions.
fn least_route_latency_us(topology: &Topology) -> f64 {
    let gpus = topology.gpus();
    let least = |from_gpu: bool, to_gpu: bool| {
        let links = topology.wiring().links.iter();
        let alike = links.filter(|link| (link.from < gpus, link.to < gpus) == (from_gpu, to_gpu));
        alike.map(|link| link.latency_us).fold(f64::INFINITY, f64::min)
    };
    let latency_us = least(true, true).min(least(true, false) + least(false, true));
    if latency_us.is_finite() { latency_us } else { 0.0 }
}
