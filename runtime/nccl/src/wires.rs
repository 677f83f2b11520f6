//! The library's own communicators of NCCL's, which carry its plans across the network.
//!
//! They are split from the job's. On that one, a receive of ours could take a message that the job
//! has sent and not yet received.

use std::ffi::c_int;
use std::sync::Mutex;
use std::thread::JoinHandle;

use collsynth_model::Rank;
use collsynth_runtime::cuda::Handle;

use crate::comm::Identity;
use crate::process::lock;
use crate::real::{SUCCESS, Status, nccl};

#[derive(Default)]
pub struct Wires {
    handles: Mutex<Vec<Handle>>,
    aborts: Mutex<Vec<JoinHandle<()>>>,
}

/// A child that shares its parent's resources shares its aborts too, and cannot run beside it.
pub fn can_split(identity: &Identity) -> Result<(), &'static str> {
    let refusal = "plans across nodes need communicators of their own, and the job has set splitShare. \
         NCCL_COMM_SPLIT_SHARE_RESOURCES=0 overrides that";
    if identity.heritage.shares_on_split { Err(refusal) } else { Ok(()) }
}

/// A new communicator of the ranks that give the same `color`, in the order of `place`. All ranks of
/// the job's must call this.
pub fn split(identity: &Identity, color: Rank, place: usize) -> Result<Handle, String> {
    let (mut new, no_config): (Handle, *const u8) = (0, std::ptr::null());
    // SAFETY: the job's communicator is alive, and no other thread is calling it.
    let status = unsafe {
        nccl!(ncclCommSplit(
            identity.handle => Handle, color as c_int => c_int, place as c_int => c_int,
            &raw mut new => *mut Handle, no_config => *const u8,
        ))
    };
    let made = (status == SUCCESS && new != 0).then_some(new);
    made.ok_or(format!("NCCL could not make a communicator for plans: error {status}"))
}

impl Wires {
    pub fn add(&self, handle: Handle) {
        lock(&self.handles).push(handle);
    }

    /// Whether it was still here.
    pub fn take_back(&self, handle: Handle) -> bool {
        lock(&self.handles).extract_if(.., |it| *it == handle).count() > 0
    }

    /// After this, to destroy them waits for no peer.
    pub fn finalize(&self) {
        for handle in lock(&self.handles).clone() {
            // SAFETY: the job may not end its communicator while it finalizes it.
            unsafe { nccl!(ncclCommFinalize(handle => Handle)) };
        }
    }

    /// The first error that NCCL has met on any of them.
    pub fn error(&self) -> Option<Status> {
        lock(&self.handles).iter().find_map(|&handle| {
            let mut status = SUCCESS;
            // SAFETY: a handle is taken off the list before it ends.
            unsafe {
                nccl!(ncclCommGetAsyncError(handle => Handle, &raw mut status => *mut Status))
            };
            (status != SUCCESS).then_some(status)
        })
    }

    /// NCCL's abort waits for all kernels on the GPU, also those that another abort must end. So each
    /// gets a thread. No other thread may be calling them.
    pub fn abort(&self, is_meant: impl Fn(Handle) -> bool) {
        let meant = Vec::from_iter(lock(&self.handles).extract_if(.., |it| is_meant(*it)));
        for handle in meant {
            // SAFETY: this is the handle's last use.
            let abort = move || _ = unsafe { nccl!(ncclCommAbort(handle => Handle)) };
            lock(&self.aborts)
                .extend(std::thread::Builder::new().name("collsynth".into()).spawn(abort));
        }
    }

    /// Their work must be done, or aborted.
    pub fn end(&self) {
        for handle in std::mem::take(&mut *lock(&self.handles)) {
            // SAFETY: this is the handle's last use.
            unsafe { nccl!(ncclCommDestroy(handle => Handle)) };
        }
        for abort in std::mem::take(&mut *lock(&self.aborts)) {
            let _ = abort.join();
        }
    }
}
