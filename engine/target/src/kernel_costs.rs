//! What our kernel is taken to cost until it is measured: cycles that `bench/machine_code.py` counts,
//! and published latencies of memory. `docs/predictions.md` explains the figures.

use collsynth_simulate::{CostTable, GpuCosts, NCCL_COSTS};

// In cycles, as markdewing/AI_kernels measured them on a GH200. Shared memory is taken to be as L1.
const SHARED_READ: f64 = 40.0;
const L2_READ: f64 = 281.0;
const MEMORY_READ: f64 = 690.0;

/// A count's own cycles, and the reads that it makes one after another.
const fn cycles(stalls: f64, global_reads: f64, shared_reads: f64) -> f64 {
    stalls + global_reads * L2_READ + shared_reads * SHARED_READ
}

/// From the entry to the first burst, whose tables are taken to be in no cache, and from the last
/// burst to the exit.
const START: f64 = 470.0 + MEMORY_READ + 104.0;
/// Receive, reduce and send, under LL. One step in six must look for room, which is another read.
const STEP: f64 = cycles(316.0, 7.0 / 6.0, 5.0);
/// The first step of a later tile, whose addresses are then resolved.
const FIRST_STEP: f64 = cycles(992.0, 2.0, 7.0);
/// The mean of a send to 7 peers, a sum from 7, and a step that does both.
const WIDE_STEP: f64 =
    (cycles(516.0, 1.0, 5.0) + cycles(664.0, 1.0, 5.0) + cycles(854.0, 1.0, 8.0)) / 3.0;

pub static COSTS: CostTable = CostTable {
    // The boost clocks of V100, A100, L40S, H100 and B200.
    volta: at_clock(1530.0, NCCL_COSTS.volta),
    ampere: at_clock(1410.0, NCCL_COSTS.ampere),
    ada: at_clock(2520.0, NCCL_COSTS.ada),
    hopper: at_clock(1980.0, NCCL_COSTS.hopper),
    blackwell: at_clock(1965.0, NCCL_COSTS.blackwell),
    wide_step: WIDE_STEP / STEP,
    tile_steps: FIRST_STEP / STEP - 1.0,
    // No instruction at the start depends on the number of blocks, and few on the protocol.
    block_start_us: 0.0,
    simple_launch_us: 0.0,
    is_our_kernel: true,
    cuts_messages: false,
    ..NCCL_COSTS
};

/// What no count can tell stays as it was fitted to `nccl`: a launch, a fence, and the rate at
/// which one block stores to its peers.
const fn at_clock(megahertz: f64, nccl: GpuCosts) -> GpuCosts {
    GpuCosts {
        // NCCL's figure includes its own kernel's start, which reads more tables than ours.
        launch_us: nccl.launch_us - START / megahertz,
        start_us: START / megahertz,
        // Where NCCL's step is slower than the count, the machine may be the cause.
        step_us: (STEP / megahertz).max(nccl.step_us),
        // Half of what it stores are flags. The loops' instructions would allow more.
        ll_block_bandwidth: nccl.block_bandwidth / 2.0,
        ..nccl
    }
}
