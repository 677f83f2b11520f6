//! What a runtime's steps cost on a machine. `docs/predictions.md` lists the figures with their
//! sources.

use collsynth_model::{
    Calibration, Generation, Hardware, KernelCosts, LinkKind, Protocol, Topology,
};

use crate::network::FabricCosts;

/// A runtime's own costs. Those of the links are the same for all runtimes.
#[derive(Clone, Copy)]
pub struct CostTable {
    /// Also for Pascal.
    pub volta: GpuCosts,
    pub ampere: GpuCosts,
    pub ada: GpuCosts,
    pub hopper: GpuCosts,
    pub blackwell: GpuCosts,
    /// Reading the flag of another block on the same GPU.
    pub wait_us: f64,
    /// What each thread block on the fullest rank adds to a launch.
    pub block_start_us: f64,
    /// The barrier and fence that a Simple step pays on top of an LL step. The rest of a Simple
    /// hop's cost delays the message and leaves the block free.
    pub fence_us: f64,
    /// What a burst costs if one of its steps has several peers one way, in LL steps.
    pub wide_step: f64,
    /// What a block pays to begin each tile after its first, in LL steps.
    pub tile_steps: f64,
    /// What a launch under Simple costs on top of one under LL.
    pub simple_launch_us: f64,
    /// Whether these are our kernel's costs, for which a calibration may have measurements.
    pub is_our_kernel: bool,
    /// Whether it ignores a program's tile, and cuts steps into NCCL's messages.
    pub cuts_messages: bool,
}

/// What differs between generations of GPUs.
#[derive(Clone, Copy)]
pub struct GpuCosts {
    pub launch_us: f64,
    /// What a kernel takes apart from its launch and its steps, where that is known.
    pub start_us: f64,
    /// An LL step that moves next to nothing.
    pub step_us: f64,
    /// What a Simple hop over NVLink costs on top of an LL hop.
    pub simple_hop_us: f64,
    /// GB/s through one thread block under Simple.
    pub block_bandwidth: f64,
    /// The same under LL.
    pub ll_block_bandwidth: f64,
}

impl GpuCosts {
    /// In the order of the fields, with `start_us` left out.
    pub const fn new(launch: f64, step: f64, simple_hop: f64, block: f64, ll_block: f64) -> Self {
        let (launch_us, step_us, simple_hop_us) = (launch, step, simple_hop);
        let (block_bandwidth, ll_block_bandwidth) = (block, ll_block);
        Self {
            launch_us,
            start_us: 0.0,
            step_us,
            simple_hop_us,
            block_bandwidth,
            ll_block_bandwidth,
        }
    }
}

/// The costs of one protocol on one machine. Times are in microseconds, and rates in bytes of
/// payload per microsecond.
#[derive(Clone, Copy)]
pub struct Costs {
    table: &'static CostTable,
    /// As calibrated.
    gpu: GpuCosts,
    protocol: Protocol,
    hardware: Hardware,
    fabric: FabricCosts,
}

impl Costs {
    pub fn new(table: &'static CostTable, topology: &Topology, protocol: Protocol) -> Self {
        let hardware = topology.hardware();
        Self::on(table, hardware, FabricCosts::of(hardware.fabric), protocol)
    }

    pub(crate) fn on(
        table: &'static CostTable,
        hardware: Hardware,
        fabric: FabricCosts,
        protocol: Protocol,
    ) -> Self {
        let gpu = match hardware.generation {
            Generation::Pascal | Generation::Volta => table.volta,
            Generation::Ampere => table.ampere,
            Generation::Ada => table.ada,
            Generation::Hopper => table.hopper,
            Generation::Blackwell => table.blackwell,
        };
        let Calibration { latency_scale, kernel, .. } = hardware.calibration;
        let measured = if table.is_our_kernel { kernel } else { KernelCosts::UNMEASURED };
        let scaled_us = |usual_us: f64| usual_us * latency_scale.unwrap_or(1.0);
        let gpu = GpuCosts {
            launch_us: measured.launch_us.unwrap_or(scaled_us(gpu.launch_us)),
            start_us: measured.start_us.unwrap_or(scaled_us(gpu.start_us)),
            step_us: measured.step_us.unwrap_or(scaled_us(gpu.step_us)),
            simple_hop_us: measured.simple_hop_us.unwrap_or(scaled_us(gpu.simple_hop_us)),
            block_bandwidth: measured.block_bandwidth.unwrap_or(gpu.block_bandwidth),
            ll_block_bandwidth: measured.ll_block_bandwidth.unwrap_or(gpu.ll_block_bandwidth),
        };
        Self { table, gpu, protocol, hardware, fabric }
    }

    /// What a call saves inside a CUDA graph.
    pub fn host_launch_us(&self) -> f64 {
        self.gpu.launch_us
    }

    /// All that a call takes apart from its steps. `blocks` is the most thread blocks on any rank.
    pub fn launch_us(&self, blocks: usize) -> f64 {
        let protocol_us = match self.protocol {
            Protocol::Ll => 0.0,
            Protocol::Simple => self.table.simple_launch_us,
            // The difference between the base latencies of NCCL's tuning model.
            Protocol::Ll128 => 7.4,
        };
        let extra_us = self.scaled_us(protocol_us + self.table.block_start_us * blocks as f64);
        self.gpu.launch_us + self.gpu.start_us + extra_us
    }

    /// How long a step holds its block, apart from moving its bytes.
    pub fn step_us(&self) -> f64 {
        self.gpu.step_us + if self.protocol == Protocol::Simple { self.fence_us() } else { 0.0 }
    }

    /// What a burst pays on top if one of its steps has several peers one way.
    pub fn wide_us(&self) -> f64 {
        self.gpu.step_us * (self.table.wide_step - 1.0)
    }

    /// What a block pays to begin each tile after its first.
    pub fn tile_us(&self) -> f64 {
        self.gpu.step_us * self.table.tile_steps
    }

    /// What a burst of this many chunks costs apart from its bytes, in a launch of a leg.
    pub fn burst_us(&self, chunks: u64) -> f64 {
        // The kernel resolves this many at once, and each further page costs what a new tile does.
        const PAGE_CHUNKS: u64 = 64;
        let pages = chunks.div_ceil(PAGE_CHUNKS) as f64;
        pages * self.step_us() + (pages - 1.0).max(0.0) * self.tile_us()
    }

    fn fence_us(&self) -> f64 {
        self.scaled_us(self.table.fence_us).min(self.gpu.simple_hop_us)
    }

    pub(crate) fn wait_us(&self) -> f64 {
        self.scaled_us(self.table.wait_us)
    }

    /// From a message's last byte leaving the sender until the receiver knows of it.
    pub fn flight_us(&self, kind: LinkKind, latency_us: f64) -> f64 {
        // The constants are differences between the hop latencies of NCCL's tuning model.
        let slower_link_us = match kind {
            LinkKind::Nvlink => 0.0,
            LinkKind::Pcie | LinkKind::Socket => 1.9,
            LinkKind::Network => 8.5,
        };
        let signal_us = match self.protocol {
            Protocol::Ll => 0.0,
            Protocol::Ll128 => 1.3,
            Protocol::Simple => slower_link_us + self.rest_of_simple_hop_us(),
        };
        match kind {
            LinkKind::Network => {
                self.on_network_us(latency_us + signal_us + self.fabric.latency_us)
            }
            _ => self.scaled_us(latency_us + signal_us),
        }
    }

    /// The part that leaves the block free, before it is scaled for its kind of link.
    fn rest_of_simple_hop_us(&self) -> f64 {
        (self.gpu.simple_hop_us - self.fence_us()) / self.scaled_us(1.0)
    }

    /// What it takes a GPU to start on one more connection across the network.
    pub fn peer_us(&self) -> f64 {
        self.on_network_us(self.fabric.peer_us)
    }

    /// The least time between two messages of a connection across the network.
    pub fn message_us(&self) -> f64 {
        self.on_network_us(match self.protocol {
            Protocol::Ll => self.fabric.small_message_us,
            Protocol::Ll128 | Protocol::Simple => self.fabric.large_message_us,
        })
    }

    /// A fixed cost, as calibrated.
    pub(crate) fn scaled_us(&self, usual_us: f64) -> f64 {
        usual_us * self.hardware.calibration.latency_scale.unwrap_or(1.0)
    }

    fn on_network_us(&self, usual_us: f64) -> f64 {
        usual_us * self.hardware.calibration.network_latency_scale.unwrap_or(1.0)
    }

    /// The share of what a link delivers that is left for data under this protocol.
    pub fn payload(&self, kind: LinkKind) -> f64 {
        match (self.protocol, kind) {
            (Protocol::Ll, LinkKind::Network) => self.fabric.ll_share,
            _ => self.protocol.payload(),
        }
    }

    /// The rate of a link of this many nominal GB/s.
    pub(crate) fn link_rate(&self, kind: LinkKind, bandwidth: f64) -> f64 {
        bandwidth * 1e3 * self.hardware.efficiency(kind) * self.payload(kind)
    }

    /// What one of NCCL's connections holds.
    pub(crate) fn nccl_buffer_bytes(&self) -> f64 {
        f64::from(self.protocol.nccl_message_bytes()) * self.protocol.fifo_depth() as f64
    }

    /// The rate of one block that sends or receives.
    pub fn block_rate(&self) -> f64 {
        match self.protocol {
            Protocol::Ll => self.gpu.ll_block_bandwidth * 1e3,
            Protocol::Simple | Protocol::Ll128 => self.copy_rate() * self.protocol.payload(),
        }
    }

    /// The rate of one block that copies or sums within its GPU, where no flags are needed.
    pub fn copy_rate(&self) -> f64 {
        self.gpu.block_bandwidth * 1e3
    }
}

/// No program whose longest chain has this many hops is predicted to be faster.
pub fn least_time_us(topology: &Topology, hops: u32, table: &'static CostTable) -> f64 {
    let costs = Costs::new(table, topology, Protocol::Ll);
    let latency_us = least_route_latency_us(topology);
    let across_us = (topology.domains() > 1).then(|| costs.on_network_us(latency_us));
    let hop_us = costs.step_us() + costs.scaled_us(latency_us).min(across_us.unwrap_or(f64::MAX));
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
