//! The making and the end of communicators.

use std::ffi::{c_char, c_int, c_void};

use collsynth_runtime::cuda::Handle;

use super::export;
use crate::comm::{self, Comm, Ending};
use crate::group;
use crate::real::{self, INVALID_USAGE, SUCCESS, Status};
use crate::roll_call::{Config, RollCall, UniqueId};

const NO_COLOR: c_int = -1;
const SHRINK_ABORTS: c_int = 1;

export! {
    fn ncclGetUniqueId(id: *mut UniqueId) |real| {
        let status = real();
        id.as_mut().filter(|_| status == SUCCESS).into_iter().for_each(UniqueId::add_hub);
        status
    };
    fn ncclCommInitRank(new: *mut Handle, ranks: c_int, id: UniqueId, rank: c_int) |real| {
        create([RollCall::for_id(new, Some(&id), rank, std::ptr::null())], real)
    };
    fn ncclCommInitRankConfig(
        new: *mut Handle, ranks: c_int, id: UniqueId, rank: c_int, config: *const Config
    ) |real| create([RollCall::for_id(new, Some(&id), rank, config)], real);
    fn ncclCommInitRankScalable(
        new: *mut Handle, ranks: c_int, rank: c_int, id_count: c_int, ids: *const UniqueId,
        config: *const Config
    ) |real| create([RollCall::for_id(new, ids.as_ref(), rank, config)], real);
    fn ncclCommInitAll(new: *mut Handle, ranks: c_int, devices: *const c_int) |real| {
        create(RollCall::for_all(new, ranks), real)
    };

    fn ncclCommSplit(
        parent: Handle, color: c_int, key: c_int, new: *mut Handle, config: *const Config
    ) |real| {
        let child = comm::find(parent).and_then(|parent| {
            // Every rank counts the split, also one that joins no child.
            let name = format!("{} color {color}", parent.next_child("split"));
            let shares = parent.identity.heritage.shares_on_split;
            (color != NO_COLOR).then(|| RollCall::for_child(new, &parent, &name, shares, config))?
        });
        create([child], real)
    };
    fn ncclCommShrink(
        parent: Handle, excluded: *const c_int, count: c_int, new: *mut Handle,
        config: *const Config, flags: c_int
    ) |real| {
        let child = comm::find(parent).filter(|_| !excluded.is_null()).and_then(|parent| {
            if flags & SHRINK_ABORTS != 0 {
                parent.stop();
            }
            let mut excluded = std::slice::from_raw_parts(excluded, count.max(0) as usize).to_vec();
            excluded.sort_unstable();
            let name = parent.next_child(&format!("without {excluded:?}"));
            let shares = parent.identity.heritage.shares_on_shrink && !parent.is_stopped();
            RollCall::for_child(new, &parent, &name, shares, config)
        });
        create([child], real)
    };

    fn ncclCommWindowRegister(
        handle: Handle, buffer: u64, bytes: usize, window: *mut Handle, flags: c_int
    ) |real| group::with(real, |_| {
        // All ranks make this call. NCCL has other kernels for such memory than those that we race.
        if let Some(comm) = comm::find(handle) {
            comm.lock().bar("the job has registered a window with NCCL".into());
        }
    });

    fn ncclCommGetAsyncError(handle: Handle, error: *mut Status) |real| {
        let status = real();
        // Without plans, the network would have failed on the job's own communicator.
        if let Some(error) = error.as_mut().filter(|error| status == SUCCESS && **error == SUCCESS) {
            let ours = |comm: &Comm| comm.breach.get().map(|_| INVALID_USAGE).or_else(|| comm.wires.error());
            *error = comm::find(handle).and_then(|comm| ours(&comm)).unwrap_or(SUCCESS);
        }
        status
    };

    fn ncclCommFinalize(handle: Handle) |real| end(handle, Ending::Finalize, real);
    fn ncclCommDestroy(handle: Handle) |real| end(handle, Ending::Destroy, real);
    fn ncclCommAbort(handle: Handle) |real| end(handle, Ending::Abort, real);
    fn ncclCommRevoke(handle: Handle, flags: c_int) |real| end(handle, Ending::Revoke, real);
}

/// Frameworks put this text into the error that they raise.
#[unsafe(no_mangle)]
pub(super) unsafe extern "C" fn ncclGetLastError(handle: Handle) -> *const c_char {
    type Function = unsafe extern "C" fn(Handle) -> *const c_char;
    // NCCL has one text for all communicators, and takes null for the handle.
    let breach = comm::all().iter().find_map(|comm| comm.breach.get().copied());
    match (breach, real::find(c"ncclGetLastError")) {
        (Some(breach), _) => breach.as_ptr(),
        // SAFETY: that is its type in `nccl.h`.
        (None, Some(real)) => unsafe { std::mem::transmute::<*mut c_void, Function>(real)(handle) },
        (None, None) => c"".as_ptr(),
    }
}

unsafe fn create(
    roll_calls: impl IntoIterator<Item = Option<RollCall>>,
    real: impl FnOnce() -> Status,
) -> Status {
    unsafe { group::with(real, |group| group.roll_calls.extend(roll_calls.into_iter().flatten())) }
}

unsafe fn end(handle: Handle, ending: Ending, real: impl FnOnce() -> Status) -> Status {
    let ended = comm::begin_ending(handle, ending).map(|comm| (comm, ending));
    unsafe { group::with(real, |group| group.endings.extend(ended)) }
}
