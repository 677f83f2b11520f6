//! Memory that the GPUs of an NVLink rack can all write, also between hosts. CUDA's IPC ends at the
//! host, so NCCL does the mapping, in a window of a communicator that has just that rack's ranks.

use std::ffi::c_int;

use collsynth_model::Rank;
use collsynth_runtime::cuda::Handle;

use super::session::{Session, Stop};
use crate::real::{self, SUCCESS, nccl};
use crate::wires;

/// The first that has `ncclGetPeerDevicePointer`, and frees a communicator's windows with it.
const LEAST_VERSION: c_int = 22907;
const SYMMETRIC: c_int = 1;
/// One page of a GPU.
const TRIAL_BYTES: u64 = 2 << 20;

pub struct Window {
    comm: Handle,
    pub address: u64,
    /// Each rank's memory as this GPU sees it, in the order of the rack's ranks.
    pub peers: Vec<u64>,
}

impl Window {
    /// Whether every rack can have one. All ranks must call this, as for [`Self::open`].
    pub fn is_possible(session: &mut Session, rack: &[Rank]) -> Result<bool, Stop> {
        let may_try =
            real::version() >= LEAST_VERSION && wires::can_split(&session.comm.identity).is_ok();
        if session.share(Ok::<_, String>(may_try))?.contains(&false) {
            return Ok(false);
        }
        let is_possible = match Self::open(session, rack, TRIAL_BYTES) {
            Ok(window) => session.aside(|| window.close()).map(|()| true)?,
            Err(Stop::Missed) => return Err(Stop::Missed),
            Err(_) => false,
        };
        // Closing may have taken too long on some ranks.
        session.confirm(Ok::<_, String>(is_possible))
    }

    /// All ranks of the job's communicator call this, each with the ranks of its own rack. It fails on
    /// all or on none.
    pub fn open(session: &mut Session, rack: &[Rank], bytes: u64) -> Result<Self, Stop> {
        session.confirm(Ok::<_, String>(()))?;
        let comm = wires::split(&session.comm.identity, rack[0], session.rank);
        let mut window = Self { comm: comm.clone().unwrap_or(0), address: 0, peers: Vec::new() };
        // Meanwhile an abort must end it, since registering waits for the peers.
        comm.iter().for_each(|&comm| session.comm.wires.add(comm));
        // A rank that failed to register would leave the others waiting, so all must have memory first.
        let opened = (session.confirm(comm.and_then(|_| window.allocate(bytes))))
            .and_then(|()| session.confirm(window.register(rack.len(), bytes)));
        let was_aborted = !session.comm.wires.take_back(window.comm);
        if was_aborted {
            window.comm = 0;
        }
        match opened {
            Ok(()) => Ok(window),
            Err(stop) => session.aside(|| window.close()).and(Err(stop)),
        }
    }

    fn allocate(&mut self, bytes: u64) -> Result<(), String> {
        // SAFETY: a context is current, and NCCL stores one pointer.
        match unsafe {
            nccl!(ncclMemAlloc(&raw mut self.address => *mut u64, bytes as usize => usize))
        } {
            SUCCESS => Ok(()),
            status => Err(format!("NCCL could not allocate memory for a window: error {status}")),
        }
    }

    /// Where NCCL cannot map the memory, it tells of no error, and gives null.
    fn register(&mut self, ranks: usize, bytes: u64) -> Result<(), &'static str> {
        if ranks == 1 {
            self.peers = vec![self.address];
            return Ok(());
        }
        let mut window: Handle = 0;
        // SAFETY: the memory is NCCL's own, and each call stores one pointer.
        let peer = |window: Handle, peer: usize| unsafe {
            let mut address = 0;
            let status = nccl!(ncclGetPeerDevicePointer(
                window => Handle, 0 => usize, peer as c_int => c_int, &raw mut address => *mut u64,
            ));
            (status == SUCCESS && address != 0).then_some(address)
        };
        // SAFETY: as above.
        let status = unsafe {
            nccl!(ncclCommWindowRegister(
                self.comm => Handle, self.address => u64, bytes as usize => usize,
                &raw mut window => *mut Handle, SYMMETRIC => c_int,
            ))
        };
        let peers = (status == SUCCESS && window != 0)
            .then(|| (0..ranks).map(|it| peer(window, it)).collect());
        self.peers = peers.flatten().ok_or("NCCL cannot map memory between the rack's hosts")?;
        Ok(())
    }

    /// Waits for the whole GPU. No kernel of this rank may still use the window. A peer's may, since
    /// its mapping keeps the memory alive.
    pub fn close(self) {
        // SAFETY: this is their last use. An abort needs no peer, where a destroy might.
        unsafe {
            if self.comm != 0 {
                nccl!(ncclCommAbort(self.comm => Handle));
            }
            if self.address != 0 {
                nccl!(ncclMemFree(self.address => u64));
            }
        }
    }
}
