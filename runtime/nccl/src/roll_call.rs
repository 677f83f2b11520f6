//! Finds out whether all ranks of a new communicator have this library, and where they can meet.
//!
//! Each rank signs in a file of its node's, and at the hub, before it enters NCCL's own set-up. That
//! ends only when all have entered it. So afterwards all count the same signatures, and a rank without
//! the library is never sent a collective that it does not expect.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::offset_of;
use std::sync::Mutex;

use collsynth_runtime::cuda::Handle;
use collsynth_runtime::digest;

use crate::comm::{self, Comm, Heritage, Identity};
use crate::hub::{Hub, Link};
use crate::meeting::{MOST_RANKS, Room};
use crate::process::{self, SETTINGS, lock};
use crate::real::{self, SUCCESS, nccl};

/// From the first with `ncclCommSplit`, up to the next change of NCCL's interface.
const KNOWN_VERSIONS: std::ops::Range<c_int> = 21800..30000;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct UniqueId(pub [u8; 128]);

impl UniqueId {
    /// Names this process's hub in an id that NCCL has just made.
    pub fn add_hub(&mut self) {
        // With NCCL_COMM_ID each rank may make the id itself, and all must have the same.
        let is_off =
            process::is_on("COLLSYNTH_DISABLE") || process::variable("NCCL_COMM_ID").is_some();
        if !is_off && KNOWN_VERSIONS.contains(&real::version()) {
            Hub::mark(self);
        }
    }
}

/// How `ncclConfig_t` starts. An older one ends sooner. A number that is not set is negative.
#[repr(C)]
pub struct Config {
    size: usize,
    _magic_and_version: [u32; 2],
    blocking: c_int,
    _cluster_size_and_least_blocks: [c_int; 2],
    most_blocks: c_int,
    _network: usize,
    split_share: c_int,
    _others: [c_int; 5],
    shrink_share: c_int,
}

/// The field at this offset, or the variable that overrides it.
unsafe fn setting(config: *const Config, offset: usize, variable: &str) -> Option<usize> {
    process::number(variable).or_else(|| unsafe {
        let has_it = !config.is_null() && config.cast::<usize>().read() > offset;
        has_it.then(|| config.byte_add(offset).cast::<c_int>().read())?.try_into().ok()
    })
}

pub struct RollCall {
    new: *mut Handle,
    name: String,
    heritage: Heritage,
    room: Result<Room, Absence>,
    /// Or why this rank is not at a hub.
    link: Result<Link, String>,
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
        let heritage = Heritage { hub: Hub::of(id?), ..Heritage::default() };
        let id = digest(&[&id?.0]);
        let uses = *lock(&USES).entry((id.clone(), rank)).and_modify(|n| *n += 1).or_default();
        unsafe { Self::sign(new, format!("{id} {uses}"), heritage, config, rank == 0) }
    }

    pub unsafe fn for_all(new: *mut Handle, ranks: c_int) -> Vec<Option<Self>> {
        let name = format!("{:?} {}", process::identity(), fastrand::u64(..));
        let ranks =
            if new.is_null() { 0 } else { ranks.clamp(0, MOST_RANKS as c_int + 1) as usize };
        let sign = |rank| unsafe {
            Self::sign(
                new.add(rank),
                name.clone(),
                Heritage::default(),
                std::ptr::null(),
                rank == 0,
            )
        };
        (0..ranks).map(sign).collect()
    }

    pub unsafe fn for_child(
        new: *mut Handle,
        parent: &Comm,
        name: &str,
        shares: bool,
        config: *const Config,
    ) -> Option<Self> {
        let Identity { rank, heritage, .. } = &parent.identity;
        let mut inherited = if config.is_null() { heritage.clone() } else { Heritage::default() };
        inherited.hub = heritage.hub;
        inherited.family = if shares { heritage.family.clone() } else { Default::default() };
        unsafe { Self::sign(new, digest(&[name.as_bytes()]), inherited, config, *rank == 0) }
    }

    unsafe fn sign(
        new: *mut Handle,
        name: String,
        mut heritage: Heritage,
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
        let setting = |offset, variable| unsafe { setting(config, offset, variable) };
        if setting(offset_of!(Config, blocking), "NCCL_COMM_BLOCKING") == Some(0) {
            // Its calls return before NCCL has queued them, so ours could not be put in order.
            process::warn("a communicator is non-blocking", speaks && !is_disabled);
            return None;
        }
        let limits = [
            heritage.most_blocks,
            setting(offset_of!(Config, most_blocks), "NCCL_MAX_CTAS"),
            process::number("NCCL_MAX_NCHANNELS"),
        ];
        heritage.most_blocks = limits.into_iter().flatten().filter(|&limit| limit > 0).min();
        heritage.shares_on_split |=
            setting(offset_of!(Config, split_share), "NCCL_COMM_SPLIT_SHARE_RESOURCES") > Some(0);
        heritage.shares_on_shrink |=
            setting(offset_of!(Config, shrink_share), "NCCL_COMM_SHRINK_SHARE_RESOURCES") > Some(0);

        let room = match &*SETTINGS {
            _ if is_disabled => Err(Absence::Wanted("COLLSYNTH_DISABLE is set")),
            Err(cause) => Err(Absence::Trouble(cause.clone())),
            // Our kernels would stand outside that order, on which the job counts not to hang.
            _ if process::number("NCCL_LAUNCH_ORDER_IMPLICIT") > Some(0) => {
                Err(Absence::Trouble("NCCL_LAUNCH_ORDER_IMPLICIT is set".into()))
            }
            Ok(_) => Room::sign_in(&name).map_err(|error| {
                Absence::Trouble(format!("the ranks cannot meet in /dev/shm: {error}"))
            }),
        };
        let link = match heritage.hub.zip(room.as_ref().ok()) {
            Some((hub, room)) => {
                Link::sign_in(hub, &name, room.signed_first()).map_err(unreachable_hub)
            }
            None => Err(NO_HUB.into()),
        };
        (!new.is_null()).then_some(Self { new, name, heritage, room, link })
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
        let mut heritage = Heritage { hub: None, ..self.heritage };
        let meeting = match self.room {
            Err(Absence::Wanted(reason)) => Err(reason.into()),
            _ if ranks == 1 => Err("the communicator has one rank".into()),
            Err(Absence::Trouble(cause)) => warned(cause, rank == 0),
            Ok(room) if room.signatures() > MOST_RANKS => {
                warned(format!("a node has over {MOST_RANKS} ranks"), room.signed_first())
            }
            Ok(room) if room.signatures() == ranks => Ok(room.into_meeting(rank, None)),
            Ok(room) => {
                // A child may have only ranks that are at the hub.
                heritage.hub = self.link.as_ref().ok().map(|link| link.hub);
                match self.link.and_then(|link| with_all(link, ranks)) {
                    Ok(link) => Ok(room.into_meeting(rank, Some(link))),
                    Err(cause) => warned(cause, room.signed_first()),
                }
            }
        };
        let name = self.name;
        comm::register(Identity { handle, name, rank, ranks, device, heritage }, meeting);
    }
}

const NO_HUB: &str = "some ranks of a communicator run without collsynth, or are on another node \
    with an id that was made without it or from NCCL_COMM_ID";

fn unreachable_hub(error: std::io::Error) -> String {
    format!("the process that made a communicator's id cannot be reached: {error}")
}

fn with_all(mut link: Link, ranks: usize) -> Result<Link, String> {
    let has_all = link.signatures().map_err(unreachable_hub)? == ranks;
    has_all.then_some(link).ok_or("some ranks of a communicator run without collsynth".into())
}
