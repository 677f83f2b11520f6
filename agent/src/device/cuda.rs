//! Runs the kernel on the GPUs of this machine, all from one thread of one process.
//!
//! Blocks spin on each other, also across GPUs. So every launch is cooperative, whatever could
//! wait for a running kernel is done beforehand, and all GPUs get a launch before any gets its next.

use std::cell::OnceCell;
use std::time::{Duration, Instant};

use collsynth_runtime::Work;
use collsynth_runtime::cuda::{
    Driver, Gpu, Grid, Handle, KernelKind, Kernels, MOST_THREADS, Stream, made,
};
use collsynth_runtime::tables::{Launch, Sweep};

use super::{Backend, Needs, Operation, Region, Repeat};
use crate::{DataType, Error, Operator};

const WARP_THREADS: u32 = 32;
const MOST_BLOCKS_THAT_ADD: u32 = 1024;
const CAPTURE_MODE_THREAD_LOCAL: u32 = 1;

pub struct Cuda {
    gpus: Vec<&'static Gpu>,
    /// Each GPU's only stream, made on first use.
    streams: Vec<OnceCell<Stream>>,
}

/// The launches of one GPU, with all that is needed to make them.
struct Queue<'a> {
    stream: &'a Stream,
    kernels: Kernels,
    work: &'a Work,
    threads: u32,
}

impl Queue<'_> {
    unsafe fn launch(&self) -> Result<(), Error> {
        let (gpu, grid) = (self.stream.gpu, Grid { threads: self.threads, cooperative: true });
        let _current = gpu.select()?;
        unsafe { gpu.launch(self.kernels, self.work, grid, self.stream.handle) }
    }

    unsafe fn capture(&self, launches: u32) -> Result<Graph, Error> {
        let Stream { gpu, handle: stream } = *self.stream;
        let (driver, _current) = (gpu.driver, gpu.select()?);
        unsafe {
            driver.begin_capture(stream, CAPTURE_MODE_THREAD_LOCAL)?;
            let launched = (0..launches).try_for_each(|_| self.launch());
            // A capture must end even if a launch failed, or the stream stays unusable.
            let captured = launched.and(made(|graph| driver.end_capture(stream, graph)))?;
            let executable = made(|executable| driver.instantiate(executable, captured, 0));
            let graph = Graph(driver, driver.destroy_graph(captured).and(executable)?);
            self.stream.complete(|driver, stream| driver.upload_graph(graph.1, stream))?;
            Ok(graph)
        }
    }
}

struct Graph(&'static Driver, Handle);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is ours, and its replays have ended.
        let _ = unsafe { self.0.destroy_executable(self.1) };
    }
}

impl Cuda {
    pub fn open(numbers: &[usize]) -> Result<Self, Error> {
        let all = Gpu::all()?;
        let gpus: Vec<_> = numbers.iter().filter_map(|&number| all.get(number)).collect();
        if gpus.is_empty() {
            return Err(Error::NoGpu("the driver finds none".into()));
        }
        Ok(Self { streams: gpus.iter().map(|_| OnceCell::new()).collect(), gpus })
    }

    fn stream(&self, gpu: usize) -> Result<&Stream, Error> {
        if let Some(stream) = self.streams[gpu].get() {
            return Ok(stream);
        }
        let stream = Stream::new(self.gpus[gpu])?;
        Ok(self.streams[gpu].get_or_init(|| stream))
    }

    /// The most threads for each block with which all blocks of a launch are resident.
    fn resident_threads(&self, index: usize, launch: &Launch) -> Result<u32, Error> {
        let (gpu, blocks) = (&self.gpus[index], launch.block_count as usize);
        let (kernels, mut threads) = (gpu.kernels(KernelKind::of(launch))?, MOST_THREADS);
        loop {
            let most = gpu.resident_blocks(kernels, threads)?;
            if blocks <= most {
                return Ok(threads);
            }
            if threads == WARP_THREADS {
                return Err(Error::NotResident { place: format!("GPU {index}"), blocks, most });
            }
            threads /= 2;
        }
    }
}

impl Backend for Cuda {
    fn gpus(&self) -> usize {
        self.gpus.len()
    }

    fn describe(&self, gpus: usize) -> String {
        let mut names: Vec<_> = self.gpus[..gpus].iter().map(|gpu| gpu.name.as_str()).collect();
        names.dedup();
        format!("cuda: {gpus} x {}", names.join(", "))
    }

    fn admit(&self, needs: &Needs) -> Result<u32, Error> {
        for (from, to) in needs.peers.iter().flat_map(|&(a, b)| [(a, b), (b, a)]) {
            if !self.gpus[from].can_reach(self.gpus[to])? {
                return Err(Error::NoPeerAccess(from, to));
            }
            self.gpus[from].connect(self.gpus[to])?;
        }
        let mut threads = MOST_THREADS;
        for (index, (launch, &needed)) in needs.launches.iter().zip(&needs.bytes).enumerate() {
            threads = threads.min(self.resident_threads(index, launch)?);
            let free = self.gpus[index].free_bytes()?;
            if needed > free {
                return Err(Error::Memory { place: format!("GPU {index}"), needed, free });
            }
        }
        Ok(threads)
    }

    fn allocate(&self, gpu: usize, bytes: u64) -> Result<u64, Error> {
        let (driver, _current) = (self.gpus[gpu].driver, self.gpus[gpu].select()?);
        // Not from a stream's pool, whose memory peer access does not cover.
        // SAFETY: a context is current.
        made(|address| unsafe { driver.allocate(address, bytes as usize) })
    }

    unsafe fn free(&self, region: Region) {
        let gpu = &self.gpus[region.gpu];
        if let Ok(_current) = gpu.select() {
            let _ = unsafe { gpu.driver.free(region.address) };
        }
    }

    unsafe fn write(&self, to: Region, bytes: &[u8]) -> Result<(), Error> {
        self.stream(to.gpu)?.complete(|driver, stream| unsafe {
            driver.write(to.address, bytes.as_ptr(), bytes.len(), stream)
        })
    }

    unsafe fn read(&self, from: Region, bytes: &mut [u8]) -> Result<(), Error> {
        self.stream(from.gpu)?.complete(|driver, stream| unsafe {
            driver.read(bytes.as_mut_ptr(), from.address, bytes.len(), stream)
        })
    }

    unsafe fn fill(&self, region: Region, byte: u8) -> Result<(), Error> {
        self.stream(region.gpu)?.complete(|driver, stream| unsafe {
            driver.fill(region.address, byte, region.bytes as usize, stream)
        })
    }

    unsafe fn run(&self, works: &[Work], threads: u32, repeat: Repeat) -> Result<Duration, Error> {
        let (mut queues, mut graphs) = (Vec::new(), Vec::new());
        for (gpu, work) in works.iter().enumerate() {
            let kernels = self.gpus[gpu].kernels(KernelKind::of(&work.launch))?;
            let queue = Queue { stream: self.stream(gpu)?, kernels, work, threads };
            if repeat.graph_replays > 0 {
                graphs.push(unsafe { queue.capture(repeat.launches) }?);
            }
            queues.push(queue);
        }
        let replay = |(queue, Graph(driver, graph)): (&Queue, &Graph)| {
            let _current = queue.stream.gpu.select()?;
            unsafe { driver.replay(*graph, queue.stream.handle) }
        };

        let start = Instant::now();
        let mut outcome = if repeat.graph_replays > 0 {
            (0..repeat.graph_replays)
                .try_for_each(|_| queues.iter().zip(&graphs).try_for_each(replay))
        } else {
            let launch_all = |_| queues.iter().try_for_each(|queue| unsafe { queue.launch() });
            (0..repeat.launches).try_for_each(launch_all)
        };
        // Even after a failure: kernels that did start use the memory until their deadline.
        for queue in &queues {
            outcome = outcome.and(queue.stream.complete(|_, _| Ok(())));
        }
        outcome.map(|()| start.elapsed())
    }

    unsafe fn issue(&self, operations: &[Operation]) -> Result<Duration, Error> {
        let (gpu, stream) = (&self.gpus[0], self.stream(0)?);
        let kernels = gpu.kernels(KernelKind::new(DataType::F32, Operator::Sum, false))?;
        let issue = |&Operation { to, from, adds }: &Operation| unsafe {
            if adds {
                let sum = Sweep::add(to.address, from.address, to.bytes);
                gpu.sweep(kernels, &sum, MOST_BLOCKS_THAT_ADD, stream.handle)
            } else {
                gpu.driver.copy(to.address, from.address, to.bytes as usize, stream.handle)
            }
        };
        let start = Instant::now();
        stream.complete(|_, _| operations.iter().try_for_each(issue))?;
        Ok(start.elapsed())
    }
}
