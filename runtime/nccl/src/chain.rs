//! Keeps a communicator's kernels in order across streams and graphs, ours and NCCL's alike.
//!
//! NCCL does this for its own, but cannot see ours. So each waits for an event that the one before
//! has recorded.

use std::ptr::null_mut;
use std::sync::Mutex;

use collsynth_runtime::Error;
use collsynth_runtime::cuda::{Gpu, Handle, is_done, made};

use crate::process::lock;

const EVENT_WITHOUT_TIMING: u32 = 2;
/// Makes a wait or a record a node of the graph, which then acts at each replay.
const EXTERNAL: u32 = 1;
/// The graphs that one communicator may be captured into at once.
const CAPTURES: usize = 4;

pub struct Event {
    gpu: &'static Gpu,
    pub handle: Handle,
}

impl Event {
    pub fn new(gpu: &'static Gpu, is_timed: bool) -> Result<Self, Error> {
        let (_current, flags) = (gpu.select()?, if is_timed { 0 } else { EVENT_WITHOUT_TIMING });
        // SAFETY: a context is current.
        Ok(Self { gpu, handle: made(|event| unsafe { gpu.driver.create_event(event, flags) })? })
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if let Ok(_current) = self.gpu.select() {
            // SAFETY: the event is ours.
            let _ = unsafe { self.gpu.driver.destroy_event(self.handle) };
        }
    }
}

/// The id of the capture that a stream is in. The GPU must be selected.
#[inline]
pub unsafe fn capture_of(gpu: &Gpu, stream: Handle) -> Result<Option<u64>, Error> {
    let (mut status, mut id) = (0, 0);
    unsafe {
        gpu.driver.capture_info(
            stream,
            &raw mut status,
            &raw mut id,
            null_mut(),
            null_mut(),
            null_mut(),
        )
    }?;
    Ok((status != 0).then_some(id))
}

pub struct Chain {
    gpu: &'static Gpu,
    last: Event,
    /// Within one graph, order needs an edge, which an event of that capture gives. Newest first.
    captures: Mutex<Vec<(Option<u64>, Event)>>,
}

/// Waiting and recording need the GPU selected, and a stream of it.
impl Chain {
    pub fn new(gpu: &'static Gpu) -> Result<Self, Error> {
        let captures = (0..CAPTURES).map(|_| Ok((None, Event::new(gpu, false)?)));
        Ok(Self {
            gpu,
            last: Event::new(gpu, false)?,
            captures: Mutex::new(captures.collect::<Result<_, Error>>()?),
        })
    }

    /// Before a kernel. Returns what `record` needs.
    #[inline]
    pub unsafe fn wait(&self, stream: Handle) -> Result<Option<u64>, Error> {
        let capture = unsafe { capture_of(self.gpu, stream) }?;
        let (event, flags) = match capture {
            None => (self.last.handle, 0),
            Some(_) => self
                .place_of(capture)
                .map_or((self.last.handle, EXTERNAL), |at| (lock(&self.captures)[at].1.handle, 0)),
        };
        unsafe { self.gpu.driver.wait_for_event(stream, event, flags) }.map(|()| capture)
    }

    /// After a kernel.
    #[inline]
    pub unsafe fn record(&self, stream: Handle, capture: Option<u64>) -> Result<(), Error> {
        let driver = self.gpu.driver;
        if capture.is_none() {
            return unsafe { driver.record_event(self.last.handle, stream, 0) };
        }
        let place = self.place_of(capture).unwrap_or(CAPTURES - 1);
        let mut captures = lock(&self.captures);
        captures[..=place].rotate_right(1);
        captures[0].0 = capture;
        unsafe {
            driver.record_event(self.last.handle, stream, EXTERNAL)?;
            driver.record_event(captures[0].1.handle, stream, 0)
        }
    }

    fn place_of(&self, capture: Option<u64>) -> Option<usize> {
        lock(&self.captures).iter().position(|(id, _)| *id == capture)
    }

    /// Whether no kernel is left to run. After a fault of the GPU, none is.
    pub fn is_idle(&self) -> bool {
        let Ok(_current) = self.gpu.select() else { return true };
        let _relaxed = Relaxed::new(self.gpu);
        // SAFETY: the event is ours.
        is_done(unsafe { self.gpu.driver.query_event(self.last.handle) }).unwrap_or(true)
    }
}

/// While this lives, this thread's calls do not disturb a capture that is going on elsewhere.
pub struct Relaxed(&'static Gpu, u32);

impl Relaxed {
    pub fn new(gpu: &'static Gpu) -> Self {
        const RELAXED: u32 = 2;
        let mut relaxed = Self(gpu, RELAXED);
        relaxed.exchange();
        relaxed
    }

    fn exchange(&mut self) {
        // SAFETY: the driver reads and writes one number.
        let _ = unsafe { self.0.driver.exchange_capture_mode(&raw mut self.1) };
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        self.exchange();
    }
}
