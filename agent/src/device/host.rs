//! Runs the kernel's host build. Each stand-in GPU has its own launches, as a real one has.

use std::alloc::Layout;
use std::time::{Duration, Instant};

use collsynth_model::MAX_RANKS;
use collsynth_runtime::tables::Sweep;
use collsynth_runtime::{HostKernel, Work};

use super::{Backend, Needs, Operation, Region, Repeat};
use crate::Error;

/// Half of Linux's usual limit on memory maps, of which a thread takes two, less some to spare.
const MAX_THREADS: usize = 30_000;
/// A check holds this many parts in memory beside the buffers.
const PARTS_TO_CHECK: u64 = 2;

pub struct Host {
    threads: u32,
    kernel: HostKernel,
}

impl Host {
    pub fn new(threads: u32, kernel: HostKernel) -> Self {
        assert!(threads.is_power_of_two(), "a block has a power of two of threads");
        Self { threads, kernel }
    }
}

fn layout(bytes: u64) -> Layout {
    Layout::from_size_align(bytes as usize, 256).expect("an admitted size fits in memory")
}

/// Three quarters of the machine's memory. Linux would promise more, and then kill the process.
fn spare_memory() -> u64 {
    // SAFETY: sysconf has no preconditions.
    let [pages, page_bytes] = [libc::_SC_PHYS_PAGES, libc::_SC_PAGESIZE]
        .map(|name| unsafe { libc::sysconf(name) } as u64);
    pages * page_bytes / 4 * 3
}

fn lacks_memory(needed: u64) -> Error {
    Error::Memory { place: "the host".into(), needed, free: spare_memory() }
}

impl Backend for Host {
    fn gpus(&self) -> usize {
        MAX_RANKS
    }

    fn describe(&self, _gpus: usize) -> String {
        "host: CPU threads, no GPU. The times say nothing about a GPU or a link".into()
    }

    fn admit(&self, needs: &Needs) -> Result<u32, Error> {
        let blocks = needs.launches.iter().map(|launch| launch.block_count as usize).sum();
        let most = MAX_THREADS / self.threads as usize;
        if blocks > most {
            return Err(Error::NotResident { place: "the host".into(), blocks, most });
        }
        let needed = needs.bytes.iter().sum::<u64>() + PARTS_TO_CHECK * needs.part_bytes;
        if needed > spare_memory() { Err(lacks_memory(needed)) } else { Ok(self.threads) }
    }

    fn allocate(&self, _gpu: usize, bytes: u64) -> Result<u64, Error> {
        // SAFETY: the size is not 0.
        let address = unsafe { std::alloc::alloc(layout(bytes)) };
        if address.is_null() { Err(lacks_memory(bytes)) } else { Ok(address as u64) }
    }

    unsafe fn free(&self, region: Region) {
        unsafe { std::alloc::dealloc(region.address as *mut u8, layout(region.bytes)) }
    }

    unsafe fn write(&self, to: Region, bytes: &[u8]) -> Result<(), Error> {
        unsafe { (to.address as *mut u8).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, from: Region, bytes: &mut [u8]) -> Result<(), Error> {
        unsafe { bytes.as_mut_ptr().copy_from_nonoverlapping(from.address as _, bytes.len()) };
        Ok(())
    }

    unsafe fn fill(&self, region: Region, byte: u8) -> Result<(), Error> {
        unsafe { (region.address as *mut u8).write_bytes(byte, region.bytes as usize) };
        Ok(())
    }

    unsafe fn run(&self, works: &[Work], threads: u32, repeat: Repeat) -> Result<Duration, Error> {
        unsafe { self.kernel.run(works, threads, repeat.total()) }
    }

    unsafe fn issue(&self, operations: &[Operation]) -> Result<Duration, Error> {
        let start = Instant::now();
        for &Operation { to, from, adds } in operations {
            let (target, source) = (to.address as *mut u8, from.address as *const u8);
            if adds {
                unsafe { HostKernel::sweep(&Sweep::add(to.address, from.address, to.bytes)) };
            } else {
                unsafe { target.copy_from(source, to.bytes as usize) };
            }
        }
        Ok(start.elapsed())
    }
}
