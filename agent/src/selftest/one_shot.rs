//! A small allreduce with 8 ranks on one GPU, against a kernel that was written for only that.

use std::array;

use collsynth_model::{LINE_BYTES, Protocol};
use itertools::iproduct;
use serde::Serialize;

use super::RANKS_ON_ONE_GPU as RANKS;
use super::benchmark::on_one_gpu;
use super::programs::{Form, Pattern, allreduce, program};
use super::timing::{in_a_graph, median_us};
use crate::device::{Cuda, Standalone};
use crate::{DataType, Device, Error, Executor, Repeat};

pub const ONE_SHOT_SOURCE: &str = include_str!("one_shot.cu");
const SIZE: u64 = 64 << 10;
const BLOCKS: u32 = 8 * RANKS as u32;
/// One for each vector that a block sums.
const THREADS: u32 = 512;
/// The blocks of a rank that our programs are tried with.
const LANES: [u32; 5] = [1, 2, 4, 8, 16];
const MOST_RATIO: f64 = 1.2;

/// Both sides are timed in a graph.
#[derive(Debug, Serialize)]
pub struct OneShot {
    pub size: u64,
    /// The fastest of our programs.
    pub program: String,
    pub kernel_us: f64,
    pub plain_kernel_us: f64,
    pub ratio: f64,
    pub meets_target: Option<bool>,
    pub wrong: u64,
    pub plain_kernel_wrong: u64,
}

#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
struct Buffers {
    inputs: [u64; RANKS],
    outputs: [u64; RANKS],
    arrivals: u64,
}

/// `None` unless there is a GPU with an SM for each block of the plain kernel.
pub fn one_shot(device: &Device) -> Result<Option<OneShot>, Error> {
    let has_room = |cuda: &&Cuda| cuda.first_gpu().multiprocessors >= BLOCKS as usize;
    let Some(cuda) = device.backend().cuda().filter(has_room) else { return Ok(None) };
    let (repeat, mut wrong) = (in_a_graph(device, SIZE), 0);
    let (mut kernel_us, mut fastest) = (f64::INFINITY, String::new());
    let schedule = allreduce(RANKS, Pattern::AllPairs);
    let forms = [(Form::OneShot, "one-shot"), (Form::Bursts, "two-shot")];
    for ((form, name), protocol, lanes) in iproduct!(forms, Protocol::SAFE, LANES) {
        let candidate = program(&schedule, &form.options(protocol, lanes));
        let mut executor = match Executor::new(device, &candidate, on_one_gpu(SIZE, DataType::F32))
        {
            Err(Error::NotResident { .. }) if kernel_us.is_finite() => continue,
            executor => executor?,
        };
        wrong += executor.check(0, repeat)?;
        let time_us = median_us(|| executor.run(repeat))?;
        if time_us < kernel_us {
            (kernel_us, fastest) =
                (time_us, format!("{name}, {}, {lanes} x {RANKS} blocks", protocol.name()));
        }
    }
    let (plain_kernel_us, plain_kernel_wrong) = plain_kernel(device, cuda, repeat)?;
    let ratio = kernel_us / plain_kernel_us;
    Ok(Some(OneShot {
        size: SIZE,
        program: fastest,
        kernel_us,
        plain_kernel_us,
        ratio,
        meets_target: device.is_real_gpu().then_some(ratio <= MOST_RATIO),
        wrong,
        plain_kernel_wrong,
    }))
}

/// Its time, and the elements that it leaves wrong.
fn plain_kernel(device: &Device, cuda: &Cuda, repeat: Repeat) -> Result<(f64, u64), Error> {
    // This executor only lends its buffers and its check.
    let any = program(&allreduce(RANKS, Pattern::Ring), &Default::default());
    let mut executor = Executor::new(device, &any, on_one_gpu(SIZE, DataType::F32))?;
    executor.write_inputs(0)?;
    let arrivals = device.allocate(0, u64::from(BLOCKS) * LINE_BYTES)?;
    // SAFETY: the memory was just allocated.
    unsafe { device.backend().fill(arrivals.region, 0) }?;
    let buffers = Buffers {
        inputs: array::from_fn(|rank| executor.buffers[rank].input.address),
        outputs: array::from_fn(|rank| executor.buffers[rank].output.address),
        arrivals: arrivals.region.address,
    };
    let kernel = Standalone {
        function: cuda.first_gpu().load_standalone(ONE_SHOT_SOURCE, c"collsynth_one_shot")?,
        blocks: BLOCKS,
        threads: THREADS,
        argument: bytemuck::bytes_of(&buffers),
    };
    let time_us = median_us(|| {
        // SAFETY: the argument is the kernel's, and names live memory of the lengths that it needs.
        let all = unsafe { cuda.run_standalone(&kernel, repeat) }?;
        Ok(all.div_f64(repeat.total() as f64))
    })?;
    Ok((time_us, executor.wrong_elements(0)?))
}
