//! Memory for a short while, whose end never waits for the GPU as a plain free does.

use super::driver::{Handle, made};
use super::gpu::{Gpu, Stream};
use crate::Error;

const PINNED: u32 = 1;
const ON_DEVICE: u32 = 1;
const READ_AND_WRITE: u32 = 3;

/// A `CUmemPoolProps`.
#[repr(C)]
pub struct PoolProperties {
    allocation_type: u32,
    handle_types: u32,
    location: [u32; 2],
    rest: [u64; 9],
}

/// One allocation in a pool of its own, so that the job's pools neither grow nor change.
pub struct Borrowed<'a> {
    stream: &'a Stream,
    pool: Handle,
    pub address: u64,
}

impl<'a> Borrowed<'a> {
    /// Only work on `stream` may use it, and work on `peers` that this work waits for. The stream's
    /// GPU must stay selected.
    pub fn new(stream: &'a Stream, bytes: u64, peers: &[&Gpu]) -> Result<Self, Error> {
        let (driver, location) = (stream.gpu.driver, [ON_DEVICE, stream.gpu.device as u32]);
        let properties =
            PoolProperties { allocation_type: PINNED, handle_types: 0, location, rest: [0; 9] };
        // SAFETY: a context is current, and the layouts are those of cuda.h.
        unsafe {
            let pool = made(|pool| driver.create_pool(pool, &properties))?;
            let mut memory = Self { stream, pool, address: 0 };
            for peer in peers {
                driver.share_pool(pool, &[ON_DEVICE, peer.device as u32, READ_AND_WRITE], 1)?;
            }
            memory.address =
                made(|new| driver.allocate_from(new, bytes as usize, pool, stream.handle))?;
            Ok(memory)
        }
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        let (driver, stream) = (self.stream.gpu.driver, self.stream.handle);
        // SAFETY: the pool lasts until the free has happened. A failure leaves nothing to do.
        unsafe {
            let is_idle = driver.query_stream(stream).is_ok();
            if self.address != 0 && driver.free_on(self.address, stream).is_ok() && is_idle {
                // So the job has the memory back before its next call.
                let _ = driver.finish_stream(stream);
            }
            let _ = driver.destroy_pool(self.pool);
        }
    }
}
