//! Finds out whether all ranks of a new communicator are on this node and have this library.
//!
//! Each rank signs in a shared file before it enters NCCL's own set-up, which ends only when all
//! have entered it. So afterwards all count the same signatures, and a rank without the library is
//! never sent a collective that it does not expect.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::sync::Mutex;

use collsynth_runtime::cuda::Handle;
use collsynth_runtime::digest;

use crate::comm::{self, Comm, Identity};
use crate::meeting::{MOST_RANKS, Room};
use crate::process::{self, SETTINGS, lock};
use crate::real::{self, SUCCESS, nccl};

/// From the first with `ncclCommSplit`, up to the next change of NCCL's interface.
const KNOWN_VERSIONS: std::ops::Range<c_int> = 21800..30000;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId([u8; 128]);

/// How every known version of `ncclConfig_t` starts. A number that is not set is negative.
#[repr(C)]
pub struct Config {
    _header: [u64; 2],
    blocking: c_int,
    _cluster_size: c_int,
    _least_blocks: c_int,
    most_blocks: c_int,
}

pub struct RollCall {
    new: *mut Handle,
    name: String,
    most_blocks: usize,
    room: Result<Room, Absence>,
}

/// Why a communicator stays with NCCL.
enum Absence {
    Wanted(&'static str),
    Trouble(String),
}

/// Each returns `None` for a communicator that we leave alone altogether. Their pointers must be
/// as NCCL wants them.
impl RollCall {
    pub unsafe fn for_id(
        new: *mut Handle,
        id: Option<&UniqueId>,
        rank: c_int,
        config: *const Config,
    ) -> Option<Self> {
        // With NCCL_COMM_ID, all of a job's communicators have the same id.
        static USES: Mutex<BTreeMap<(String, c_int), u32>> = Mutex::new(BTreeMap::new());
        let id = digest(&[&id?.0]);
        let uses = *lock(&USES).entry((id.clone(), rank)).and_modify(|n| *n += 1).or_default();
        unsafe { Self::sign(new, format!("{id} {uses}"), usize::MAX, config, rank == 0) }
    }

    pub unsafe fn for_all(new: *mut Handle, ranks: c_int) -> Vec<Option<Self>> {
        let name = format!("{:?} {}", process::identity(), fastrand::u64(..));
        let ranks =
            if new.is_null() { 0 } else { ranks.clamp(0, MOST_RANKS as c_int + 1) as usize };
        let sign = |rank| unsafe {
            Self::sign(new.add(rank), name.clone(), usize::MAX, std::ptr::null(), rank == 0)
        };
        (0..ranks).map(sign).collect()
    }

    pub unsafe fn for_child(
        new: *mut Handle,
        parent: &Comm,
        name: &str,
        config: *const Config,
    ) -> Option<Self> {
        let Identity { rank, most_blocks, .. } = parent.identity;
        let inherited = if config.is_null() { most_blocks } else { usize::MAX };
        unsafe { Self::sign(new, digest(&[name.as_bytes()]), inherited, config, rank == 0) }
    }

    unsafe fn sign(
        new: *mut Handle,
        name: String,
        most_blocks: usize,
        config: *const Config,
        speaks: bool,
    ) -> Option<Self> {
        crate::report::write_at_exit();
        let (is_disabled, version) = (process::is_on("COLLSYNTH_DISABLE"), real::version());
        if !KNOWN_VERSIONS.contains(&version) {
            let cause =
                format!("NCCL's version, {version}, is unknown: plans need 2.18 or a later 2.x");
            process::warn(&cause, speaks && !is_disabled);
            return None;
        }
        let config = unsafe { config.as_ref() };
        let asked = config.map(|config| config.blocking as usize);
        if process::number("NCCL_COMM_BLOCKING").or(asked) == Some(0) {
            // Its calls return before NCCL has queued them, so ours could not be put in order.
            process::warn("a communicator is non-blocking", speaks && !is_disabled);
            return None;
        }
        let limits =
            ["NCCL_MAX_CTAS", "NCCL_MAX_NCHANNELS"].into_iter().filter_map(process::number);
        let limits = limits.chain(config.and_then(|config| config.most_blocks.try_into().ok()));
        let most_blocks = limits.filter(|&limit| limit > 0).fold(most_blocks, usize::min);

        let node =
            process::variable("COLLSYNTH_HOSTID").or_else(|| process::variable("NCCL_HOSTID"));
        let place = digest(&[name.as_bytes(), node.unwrap_or_default().as_encoded_bytes()]);
        let room = match &*SETTINGS {
            _ if is_disabled => Err(Absence::Wanted("COLLSYNTH_DISABLE is set")),
            Err(cause) => Err(Absence::Trouble(cause.clone())),
            Ok(_) => Room::sign_in(&place).map_err(|error| {
                Absence::Trouble(format!("the ranks cannot meet in /dev/shm: {error}"))
            }),
        };
        (!new.is_null()).then_some(Self { new, name, most_blocks, room })
    }

    /// # Safety
    /// NCCL has made the communicator.
    pub unsafe fn finish(self) {
        let (handle, mut rank, mut ranks, mut device) = (unsafe { *self.new }, 0, 0, 0);
        let is_ready = handle != 0
            && unsafe {
                nccl!(ncclCommUserRank(handle => Handle, &raw mut rank => *mut c_int)) == SUCCESS
                    && nccl!(ncclCommCount(handle => Handle, &raw mut ranks => *mut c_int))
                        == SUCCESS
                    && nccl!(ncclCommCuDevice(handle => Handle, &raw mut device => *mut c_int))
                        == SUCCESS
            };
        if !is_ready {
            return;
        }
        let [rank, ranks, device] = [rank, ranks, device].map(|number| number as usize);
        let warned = |cause: String, speaks| {
            process::warn(&cause, speaks);
            Err(cause)
        };
        let meeting = match self.room {
            Err(Absence::Wanted(reason)) => Err(reason.into()),
            _ if ranks == 1 => Err("the communicator has one rank".into()),
            Err(Absence::Trouble(cause)) => warned(cause, rank == 0),
            Ok(room) if room.signatures() != ranks || ranks > MOST_RANKS => warned(
                "some ranks of a communicator are on another node, or run without collsynth".into(),
                room.signed_first,
            ),
            Ok(room) => Ok(room.into_meeting(rank, ranks)),
        };
        let (name, most_blocks) = (self.name, self.most_blocks);
        comm::register(Identity { handle, name, rank, ranks, device, most_blocks }, meeting);
    }
}
