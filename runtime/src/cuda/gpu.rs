//! A GPU, its loaded kernels, and launches on it.

use std::collections::HashMap;
use std::ffi::{CStr, c_char};
use std::ptr::null_mut;
use std::sync::{Mutex, OnceLock, PoisonError};

use collsynth_model::PACK_BYTES;

use super::compile::{KernelKind, cached_kernel};
use super::driver::{Driver, Handle, PEER_ACCESS_ALREADY_ENABLED, made};
use crate::tables::{Action, Sweep};
use crate::{Error, Work};

/// The kernel's fences need Volta's memory model.
const LEAST_CAPABILITY: u32 = 70;
/// The shape of a sweep, whose threads stride over their data.
const SWEEP_THREADS: u32 = 256;

const MULTIPROCESSOR_COUNT: u32 = 16;
const CAPABILITY_MAJOR: u32 = 75;
const CAPABILITY_MINOR: u32 = 76;
const STREAM_NON_BLOCKING: u32 = 1;

/// Its context and its kernels stay until the process ends.
pub struct Gpu {
    pub driver: &'static Driver,
    pub(super) device: i32,
    pub name: String,
    pub bus_id: String,
    pub(super) capability: u32,
    pub multiprocessors: usize,
    /// Made on first use, since a context takes time and memory from a GPU that others may use.
    context: OnceLock<Handle>,
    kernels: Mutex<HashMap<KernelKind, Kernels>>,
}

#[derive(Clone, Copy)]
pub struct Kernels {
    run: Handle,
    sweep: Handle,
}

#[derive(Clone, Copy)]
pub struct Grid {
    pub threads: u32,
    /// Whether the launch waits until all of its blocks can start together.
    pub cooperative: bool,
}

impl Gpu {
    /// Those that this process sees, by CUDA's ordinal.
    pub fn all() -> Result<&'static [Self], Error> {
        static GPUS: OnceLock<Vec<Gpu>> = OnceLock::new();
        if let Some(gpus) = GPUS.get() {
            return Ok(gpus);
        }
        let driver = Driver::get()?;
        // SAFETY: the driver has started.
        let count = made(|count| unsafe { driver.device_count(count) })?;
        let gpus =
            (0..count).map(|ordinal| Self::find(driver, ordinal)).collect::<Result<_, _>>()?;
        Ok(GPUS.get_or_init(|| gpus))
    }

    fn find(driver: &'static Driver, ordinal: i32) -> Result<Self, Error> {
        // SAFETY: the device comes from the driver, and each text gets the length of its buffer.
        unsafe {
            let device = made(|device| driver.device(device, ordinal))?;
            let number = |of| made(|value| driver.attribute(value, of, device)).map(|n| n as u32);
            Ok(Self {
                driver,
                device,
                name: text(|name, length| driver.device_name(name, length, device))?,
                bus_id: text(|id, length| driver.bus_id(id, length, device))?,
                capability: 10 * number(CAPABILITY_MAJOR)? + number(CAPABILITY_MINOR)?,
                multiprocessors: number(MULTIPROCESSOR_COUNT)? as usize,
                context: OnceLock::new(),
                kernels: Mutex::default(),
            })
        }
    }

    fn context(&self) -> Result<Handle, Error> {
        if let Some(&context) = self.context.get() {
            return Ok(context);
        }
        // SAFETY: the device came from the driver.
        let context = made(|context| unsafe { self.driver.retain_context(context, self.device) })?;
        Ok(*self.context.get_or_init(|| context))
    }

    /// Sends this thread's driver calls to this GPU, for as long as the result lives.
    #[inline]
    pub fn select(&self) -> Result<Current, Error> {
        let (driver, context) = (self.driver, self.context()?);
        // SAFETY: the context is never released.
        unsafe {
            if made(|current| driver.current_context(current))? == context {
                return Ok(Current(None));
            }
            driver.push_context(context).map(|()| Current(Some(driver)))
        }
    }

    pub fn free_bytes(&self) -> Result<u64, Error> {
        let (_current, mut total) = (self.select()?, 0);
        // SAFETY: a context is current.
        Ok(made(|free| unsafe { self.driver.memory_info(free, &raw mut total) })? as u64)
    }

    pub fn can_reach(&self, peer: &Self) -> Result<bool, Error> {
        // SAFETY: both devices came from the driver.
        let can = |can| unsafe { self.driver.can_access_peer(can, self.device, peer.device) };
        Ok(self.device == peer.device || made(can)? != 0)
    }

    /// Lets kernels here reach this process's memory on `peer`, also what is allocated later.
    pub fn connect(&self, peer: &Self) -> Result<(), Error> {
        if self.device == peer.device {
            return Ok(());
        }
        let _current = self.select()?;
        // SAFETY: both contexts are alive.
        match unsafe { self.driver.enable_peer_access(peer.context()?, 0) } {
            Err(Error::Cuda { code: PEER_ACCESS_ALREADY_ENABLED, .. }) => Ok(()),
            outcome => outcome,
        }
    }

    /// Compiles and loads them on first use, which can wait for running kernels.
    pub fn kernels(&self, kind: KernelKind) -> Result<Kernels, Error> {
        let mut loaded = self.kernels.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(&kernels) = loaded.get(&kind) {
            return Ok(kernels);
        }
        if self.capability < LEAST_CAPABILITY {
            return Err(Error::NoGpu(format!("the {} is older than Volta", self.name)));
        }
        let (driver, _current) = (self.driver, self.select()?);
        // SAFETY: the image is a cubin, and the module stays. Asking for a function loads it, also
        // where CUDA loads lazily, so that no first launch waits behind a spinning kernel.
        let kernels = unsafe {
            let cuda = made(|version| driver.version(version))?;
            let cubin = cached_kernel(kind, self.capability, cuda / 1000)?;
            let module = made(|module| driver.load_module(module, cubin.as_ptr()))?;
            let entry = |name: &CStr| made(|entry| driver.function(entry, module, name.as_ptr()));
            let run =
                if kind.injects_faults { c"collsynth_run_with_faults" } else { c"collsynth_run" };
            Kernels { run: entry(run)?, sweep: entry(c"collsynth_sweep")? }
        };
        loaded.insert(kind, kernels);
        Ok(kernels)
    }

    /// How many blocks of this many threads can run at once.
    pub fn resident_blocks(&self, kernels: Kernels, threads: u32) -> Result<usize, Error> {
        let _current = self.select()?;
        // SAFETY: the function is loaded in the current context.
        let each = made(|n| unsafe { self.driver.occupancy(n, kernels.run, threads as i32, 0) })?;
        Ok(each as usize * self.multiprocessors)
    }

    /// Queues the work, and returns at once.
    ///
    /// # Safety
    /// This GPU is selected, the kernels are of the work's kind, and its memory outlives it.
    #[inline]
    pub unsafe fn launch(
        &self,
        kernels: Kernels,
        work: &Work,
        Grid { threads, cooperative }: Grid,
        stream: Handle,
    ) -> Result<(), Error> {
        let (driver, run, blocks) = (self.driver, kernels.run, work.launch.block_count);
        let sweep_all = |action| {
            let mut sweeps = work.sweeps.iter().filter(|sweep| sweep.action == action);
            sweeps
                .try_for_each(|sweep| unsafe { self.sweep(kernels, sweep, blocks.max(32), stream) })
        };
        let mut argument = work.argument();
        let mut arguments = [(&raw mut argument).cast()];
        let arguments = arguments.as_mut_ptr();
        sweep_all(Action::Scale)?;
        unsafe {
            if cooperative {
                driver
                    .launch_cooperative(run, blocks, 1, 1, threads, 1, 1, 0, stream, arguments)?;
            } else {
                driver.launch(
                    run,
                    blocks,
                    1,
                    1,
                    threads,
                    1,
                    1,
                    0,
                    stream,
                    arguments,
                    null_mut(),
                )?;
            }
        }
        sweep_all(Action::Divide)
    }

    /// # Safety
    /// As for [`Self::launch`].
    pub unsafe fn sweep(
        &self,
        kernels: Kernels,
        sweep: &Sweep,
        most_blocks: u32,
        stream: Handle,
    ) -> Result<(), Error> {
        let useful = sweep.bytes.div_ceil(PACK_BYTES * u64::from(SWEEP_THREADS));
        let (blocks, threads) = (useful.clamp(1, most_blocks.into()) as u32, SWEEP_THREADS);
        let mut arguments = [std::ptr::from_ref(sweep).cast_mut().cast()];
        let (kernel, arguments) = (kernels.sweep, arguments.as_mut_ptr());
        unsafe {
            self.driver.launch(
                kernel,
                blocks,
                1,
                1,
                threads,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut(),
            )
        }
    }
}

fn text(fill: impl FnOnce(*mut c_char, i32) -> Result<(), Error>) -> Result<String, Error> {
    let mut bytes = [0u8; 256];
    fill(bytes.as_mut_ptr().cast(), bytes.len() as i32 - 1)?;
    Ok(CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned())
}

/// Gives the thread its own context back.
pub struct Current(Option<&'static Driver>);

impl Drop for Current {
    #[inline]
    fn drop(&mut self) {
        if let Some(driver) = self.0 {
            // SAFETY: `select` pushed a context. A failure leaves nothing to do.
            let _ = made(|popped| unsafe { driver.pop_context(popped) });
        }
    }
}

/// A stream of our own, which waits for no other.
pub struct Stream {
    pub gpu: &'static Gpu,
    pub handle: Handle,
}

impl Stream {
    pub fn new(gpu: &'static Gpu) -> Result<Self, Error> {
        let _current = gpu.select()?;
        // SAFETY: a context is current.
        let handle = made(|new| unsafe { gpu.driver.create_stream(new, STREAM_NON_BLOCKING) })?;
        Ok(Self { gpu, handle })
    }

    /// Queues work, and waits for it.
    pub fn complete(
        &self,
        queue: impl FnOnce(&Driver, Handle) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let _current = self.gpu.select()?;
        let queued = queue(self.gpu.driver, self.handle);
        // SAFETY: the stream is alive.
        queued.and(unsafe { self.gpu.driver.finish_stream(self.handle) })
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.select() {
            // SAFETY: the stream is ours. Work that is still on it will finish.
            let _ = unsafe { self.gpu.driver.destroy_stream(self.handle) };
        }
    }
}
