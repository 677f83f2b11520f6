//! What runs the kernel: the GPUs of this machine, or CPU threads that stand in for them.

mod cuda;
mod host;
mod queue;

use std::collections::BTreeSet;
use std::time::Duration;

use collsynth_runtime::cuda::Gpu;
use collsynth_runtime::tables::Launch;
use collsynth_runtime::{HostKernel, Work};

pub(crate) use self::cuda::{Cuda, Standalone};
use crate::Error;

/// Some memory on one GPU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Region {
    pub gpu: usize,
    pub address: u64,
    pub bytes: u64,
}

impl Region {
    pub fn slice(self, start: u64, bytes: u64) -> Self {
        assert!(start + bytes <= self.bytes, "a slice must lie inside its region");
        Self { address: self.address + start, bytes, ..self }
    }

    pub fn part(self, part: usize, part_bytes: u64) -> Self {
        self.slice(part as u64 * part_bytes, part_bytes)
    }
}

/// How many launches to queue before waiting for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Repeat {
    pub launches: u32,
    /// If not 0, the launches are captured in a CUDA graph, which is replayed this many times.
    pub graph_replays: u32,
}

impl Repeat {
    pub const ONCE: Self = Self::launches(1);

    pub const fn launches(launches: u32) -> Self {
        Self { launches, graph_replays: 0 }
    }

    pub(crate) fn total(self) -> u64 {
        u64::from(self.launches) * u64::from(self.graph_replays.max(1))
    }

    /// One launch, made in the same way.
    pub fn shortest(self) -> Self {
        Self { launches: 1, graph_replays: self.graph_replays.min(1) }
    }
}

/// What a run asks of a device.
#[derive(Default)]
pub(crate) struct Needs {
    /// By GPU. Their addresses are not yet real.
    pub launches: Vec<Launch>,
    pub bytes: Vec<u64>,
    /// The pairs of GPUs that write to each other's memory.
    pub peers: BTreeSet<(usize, usize)>,
    pub part_bytes: u64,
}

/// A copy or an addition outside any program, on the first GPU.
#[derive(Clone, Copy)]
pub(crate) struct Operation {
    pub to: Region,
    pub from: Region,
    pub adds: bool,
}

/// Every method waits for its work to end. The unsafe ones need regions and launches that name
/// only live allocations of this backend.
pub(crate) trait Backend {
    /// The GPUs that there are.
    fn gpus(&self) -> usize;
    /// Names the first `gpus` of them.
    fn describe(&self, gpus: usize) -> String;
    /// Refuses a run that cannot work. Otherwise loads its kernel, connects its GPUs, and returns
    /// the threads that each block gets.
    fn admit(&self, needs: &Needs) -> Result<u32, Error>;
    /// Aligned to 256 bytes.
    fn allocate(&self, gpu: usize, bytes: u64) -> Result<u64, Error>;
    unsafe fn free(&self, region: Region);
    unsafe fn write(&self, to: Region, bytes: &[u8]) -> Result<(), Error>;
    unsafe fn read(&self, from: Region, bytes: &mut [u8]) -> Result<(), Error>;
    unsafe fn fill(&self, region: Region, byte: u8) -> Result<(), Error>;
    /// `works` is by GPU. Returns the time of all repeats.
    unsafe fn run(&self, works: &[Work], threads: u32, repeat: Repeat) -> Result<Duration, Error>;
    /// Does the operations in order, and returns their time. Additions need aligned, whole packs of f32.
    unsafe fn issue(&self, operations: &[Operation]) -> Result<Duration, Error>;
    /// For what only CUDA can do.
    fn cuda(&self) -> Option<&Cuda> {
        None
    }
}

pub struct Device {
    backend: Box<dyn Backend>,
    is_gpu: bool,
}

impl Device {
    /// The GPUs of this machine. Never falls back to the host.
    pub fn cuda() -> Result<Self, Error> {
        Self::cuda_on(&Vec::from_iter(0..Gpu::all()?.len()))
    }

    /// Only those with these numbers in CUDA, in this order.
    pub fn cuda_on(numbers: &[usize]) -> Result<Self, Error> {
        Ok(Self { backend: Box::new(Cuda::open(numbers)?), is_gpu: true })
    }

    /// CPU threads, one for each block.
    pub fn host() -> Self {
        Self::host_with_threads(1)
    }

    /// With more than one thread for each block, the kernel's barriers matter as on a GPU.
    pub fn host_with_threads(threads_per_block: u32) -> Self {
        Self {
            backend: Box::new(host::Host::new(threads_per_block, HostKernel::built_in())),
            is_gpu: false,
        }
    }

    /// Like [`Self::host_with_threads`], on another build of the kernel, such as a sanitized one.
    ///
    /// # Safety
    /// `library` must be built from `kernel/host.cpp`.
    pub unsafe fn host_from_library(threads_per_block: u32, library: libloading::Library) -> Self {
        let kernel = unsafe { HostKernel::from_library(library) };
        Self { backend: Box::new(host::Host::new(threads_per_block, kernel)), is_gpu: false }
    }

    pub fn is_gpu(&self) -> bool {
        self.is_gpu
    }

    /// Whether its times are a GPU's. The stand-in for CUDA runs on CPU threads, and says so.
    pub fn is_real_gpu(&self) -> bool {
        self.is_gpu && !self.describe_machine().contains("(stand-in)")
    }

    /// The GPUs that there are. The host stands in for any number.
    pub fn gpus(&self) -> usize {
        self.backend.gpus()
    }

    /// The GPUs that a run will use.
    pub fn gpus_for(&self, ranks: usize, wanted: Option<usize>) -> Result<usize, Error> {
        let most = ranks.min(self.gpus());
        match wanted {
            None => Ok(if most == ranks { ranks } else { 1 }),
            Some(wanted) if (1..=most).contains(&wanted) => Ok(wanted),
            Some(wanted) => Err(Error::Gpus { ranks, wanted, most }),
        }
    }

    pub fn describe_machine(&self) -> String {
        self.backend.describe(self.gpus())
    }

    /// Says where the ranks run, and what their times therefore do not show.
    pub fn describe(&self, ranks: usize, gpus: usize) -> String {
        let used = self.backend.describe(gpus);
        if self.is_gpu && gpus < ranks {
            format!("{used}, shared by {ranks} ranks. The times are not those of {ranks} GPUs")
        } else {
            used
        }
    }

    pub(crate) fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    pub(crate) fn allocate(&self, gpu: usize, bytes: u64) -> Result<Allocation<'_>, Error> {
        // Neither CUDA nor Rust allocates 0 bytes.
        let bytes = bytes.max(1);
        let address = self.backend.allocate(gpu, bytes)?;
        Ok(Allocation { backend: self.backend(), region: Region { gpu, address, bytes } })
    }
}

pub(crate) struct Allocation<'a> {
    backend: &'a dyn Backend,
    pub region: Region,
}

impl Drop for Allocation<'_> {
    fn drop(&mut self) {
        // SAFETY: this backend allocated the region, and its owner is gone.
        unsafe { self.backend.free(self.region) }
    }
}
