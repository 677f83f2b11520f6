//! A rank's area on its GPU, mapped by its peers, and its end.
//!
//! A peer may write to an area after its owner has finished. So an area is freed only once all
//! ranks have unmapped it, which may be when some later communicator comes or goes.

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use collsynth_model::{Rail, Rank};
use collsynth_runtime::cuda::{Gpu, Handle, IpcHandle, Stream, made};
use collsynth_runtime::{Communicator, Error, Loaded, Lowered, OwnLegs};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::legs::Sides;
use super::machine::Machine;
use super::node::visible;
use super::session::{Session, Stop};
use super::window::Window;
use crate::chain::{Chain, Relaxed};
use crate::comm::Comm;
use crate::meeting::{Presence, poll_for};
use crate::process::{self, lock};
use crate::wires;

/// With the area, these stay below 128 MiB on one node, and below 256 MiB on 1,024 ranks.
const TABLE_BYTES: u64 = 6 << 20;
const TABLE_BYTES_ACROSS_NODES: u64 = 32 << 20;
const ROOM_FOR_NCCL: u64 = 1 << 30;
/// This bounds what a process holds of a GPU.
const MOST_AREAS_ON_A_GPU: usize = 8;

const HOST_MEMORY_PORTABLE_AND_MAPPED: u32 = 3;
const IMPORT_ENABLES_PEER_ACCESS: u32 = 1;

/// The bus id of the GPU of each area that has not been freed.
static HELD: Mutex<Vec<&str>> = Mutex::new(Vec::new());
static RETIRED: Mutex<Vec<Memory>> = Mutex::new(Vec::new());

/// Two words of host memory that kernels poll: one ends the job's launches, and one a race's.
/// They are never freed, since that would wait for the GPU.
pub struct AbortWords {
    words: &'static [AtomicU64; 2],
    on_gpu: u64,
}

impl AbortWords {
    fn new(gpu: &Gpu) -> Result<Self, Error> {
        let mut memory: *mut c_void = std::ptr::null_mut();
        // SAFETY: a context is current. The memory is aligned, and lives as long as the process.
        unsafe {
            gpu.driver.allocate_host(&raw mut memory, 16, HOST_MEMORY_PORTABLE_AND_MAPPED)?;
            memory.write_bytes(0, 16);
            let on_gpu = made(|address| gpu.driver.host_address(address, memory, 0))?;
            Ok(Self { words: &*memory.cast(), on_gpu })
        }
    }

    pub fn abort(&self) {
        self.words.iter().for_each(|word| word.store(1, SeqCst));
    }

    pub fn of_race(&self) -> u64 {
        self.on_gpu + 8
    }

    pub fn race_was_ended(&self) -> bool {
        self.words[1].load(SeqCst) != 0
    }
}

pub struct Memory {
    pub gpu: &'static Gpu,
    pub communicator: Communicator,
    pub chain: Arc<Chain>,
    /// For loading and racing.
    pub stream: Stream,
    pub sides: Sides,
    /// For messages and for rails. The communicator ends them.
    pub wires: Vec<Handle>,
    rails: Vec<(Vec<Rank>, Handle)>,
    address: u64,
    /// Where racks span hosts, the memory is a window's.
    window: Option<Window>,
    /// The part of the allocation that is left for plans.
    free_tables: std::ops::Range<u64>,
    imports: Vec<u64>,
    presence: Presence,
    is_connected: bool,
}

#[derive(Serialize, Deserialize)]
struct Export {
    address: u64,
    /// Empty if no other process needs it.
    handle: Vec<u8>,
}

impl Memory {
    /// Does what is left to do. A meeting that was missed may have done some of it.
    pub fn set_up<'a>(
        place: &'a mut Option<Self>,
        session: &mut Session,
        machine: &Machine,
    ) -> Result<&'a mut Self, Stop> {
        if !place.as_ref().is_some_and(|memory| memory.is_connected) {
            // Twice: the peers unmap before the round, and so this rank can free after it.
            session.aside(free_retired)?;
            session.confirm(Ok::<_, String>(()))?;
            session.aside(free_retired)?;
            let connected = Self::connect(place, session, machine);
            // All ranks open a window together, so none may keep one that another lacks.
            let is_useless = matches!(connected, Err(Stop::Communicator(_)))
                || connected.is_err() && machine.has_racks;
            if let Some(useless) = place.take_if(|_| is_useless) {
                session.aside(|| useless.retire(true)).ok();
            }
            connected?;
        }
        place.as_mut().ok_or(Stop::Missed)
    }

    fn connect(
        place: &mut Option<Self>,
        session: &mut Session,
        machine: &Machine,
    ) -> Result<(), Stop> {
        let open = || Window::open(session, &machine.domain, bytes(machine));
        let mut window = machine.has_racks.then(open).transpose()?;
        let memory = match place {
            Some(memory) => Ok(memory),
            None => {
                Self::allocate(session, machine, &mut window).map(|memory| place.insert(memory))
            }
        };
        if let Some(unused) = window {
            session.aside(|| unused.close())?;
        }
        let memory = session.confirm(memory)?;
        let exports = session.share(memory.export(machine))?;
        session.confirm(memory.import(machine, &exports))?;
        memory.is_connected = true;
        Ok(())
    }

    fn allocate(
        session: &Session,
        machine: &Machine,
        window: &mut Option<Window>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        let (gpu, rank, ranks) = (machine.gpu, session.rank, machine.members.len());
        let (area, chain, stream) = (machine.area(), Chain::new(gpu)?, Stream::new(gpu)?);
        let chain = session.comm.chain.get_or_init(|| chain.into()).clone();
        let words = AbortWords::new(gpu)?;
        let abort = session.comm.abort_words.get_or_init(|| words).on_gpu;
        let presence = session.presence();
        presence.enter()?;

        let mut held = lock(&HELD);
        if held.iter().filter(|&&id| id == gpu.bus_id).count() == MOST_AREAS_ON_A_GPU {
            presence.leave();
            return Err(format!(
                "{MOST_AREAS_ON_A_GPU} communicators already hold memory for plans on a GPU"
            )
            .into());
        }
        let address = match window {
            Some(window) => Ok(window.address),
            // SAFETY: a context is current.
            None => made(|new| unsafe { gpu.driver.allocate(new, bytes(machine) as usize) }),
        };
        let address = address.inspect_err(|_| presence.leave())?;
        held.push(&gpu.bus_id);

        let mut areas = vec![0; ranks];
        for (&peer, &mapped) in machine.domain.iter().zip(window.iter().flat_map(|it| &it.peers)) {
            areas[peer] = mapped;
        }
        areas[rank] = address;
        let senders = vec![machine.peers.clone()];
        let communicator = Communicator { area, own: rank..rank + 1, areas, senders, abort };
        Ok(Self {
            gpu,
            communicator,
            chain,
            stream,
            sides: Sides::default(),
            wires: Vec::new(),
            rails: Vec::new(),
            address,
            window: window.take(),
            free_tables: address + area.bytes()..address + bytes(machine),
            imports: Vec::new(),
            presence,
            is_connected: false,
        })
    }

    /// No rank may have a kernel running.
    pub fn reset_counters(&self) -> Result<(), Error> {
        let bytes = self.communicator.area.counters_bytes() as usize;
        // SAFETY: they lie at the start of the area.
        self.stream
            .complete(|driver, stream| unsafe { driver.fill(self.address, 0, bytes, stream) })
    }

    fn export(&self, machine: &Machine) -> Result<Export, Error> {
        self.reset_counters()?;
        let mut export = Export { address: self.address, handle: Vec::new() };
        let is_apart = |&peer: &usize| machine.members[peer].process != process::identity();
        if self.window.is_none() && machine.peers.iter().any(is_apart) {
            let mut handle = IpcHandle([0; 64]);
            // SAFETY: the address is that of an allocation.
            unsafe { self.gpu.driver.export(&raw mut handle, self.address) }?;
            export.handle = handle.0.into();
        }
        Ok(export)
    }

    fn import(
        &mut self,
        machine: &Machine,
        exports: &[Export],
    ) -> Result<(), Box<dyn std::error::Error>> {
        let Communicator { senders, areas, .. } = &mut self.communicator;
        for &peer in senders[0].iter().filter(|_| self.window.is_none()) {
            let (member, export) = (&machine.members[peer], &exports[peer]);
            if member.process == process::identity() {
                self.gpu.connect(visible(member).ok_or("a rank's GPU cannot be seen")?)?;
                areas[peer] = export.address;
            } else if areas[peer] == 0 {
                let handle = IpcHandle(export.handle[..].try_into()?);
                // SAFETY: the handle is from another process, which keeps the memory until we leave.
                areas[peer] = made(|new| unsafe {
                    self.gpu.driver.import(new, handle, IMPORT_ENABLES_PEER_ACCESS)
                })?;
                self.imports.push(areas[peer]);
            }
        }
        Ok(())
    }

    pub fn load(&mut self, lowered: &Lowered) -> Result<Loaded, Error> {
        let address = self.free_tables.start;
        let (loaded, tables) = self.communicator.load(lowered, address);
        if address + tables.len() as u64 > self.free_tables.end {
            return Err(Error::DoesNotFit("room for its steps"));
        }
        // SAFETY: that part of the allocation is unused.
        self.stream.complete(|driver, stream| unsafe {
            driver.write(address, tables.as_ptr(), tables.len(), stream)
        })?;
        self.free_tables.start += tables.len() as u64;
        Ok(loaded)
    }

    /// Makes the streams and the wires that these legs need and no earlier ones did.
    pub fn prepare_legs(
        &mut self,
        session: &mut Session,
        legs: &OwnLegs<Loaded>,
    ) -> Result<(), Stop> {
        let comm = session.comm;
        session.confirm(wires::can_split(&comm.identity))?;
        // A rank on which NCCL ran out of memory would leave its peers waiting inside NCCL.
        let has_room = self.gpu.free_bytes().is_ok_and(|free| free >= ROOM_FOR_NCCL);
        let room =
            has_room.then_some(()).ok_or("a GPU has under 1 GiB free for NCCL's connections");
        session.confirm(room).map_err(Stop::of_class_only)?;
        let prepared = self.sides.prepare(self.gpu, legs.list.len());
        if !session.share(prepared.map(|()| self.wires.len()))?.iter().all_equal() {
            return Err(Stop::Communicator("NCCL could not make a communicator for plans".into()));
        }
        let split = |color, place| {
            wires::split(&comm.identity, color, place).inspect(|&it| comm.wires.add(it))
        };
        while self.wires.len() < legs.wires {
            let wire = split(0, session.rank).map(|wire| self.wires.push(wire));
            session.confirm(wire)?;
        }
        for (_, rail) in legs.list.iter().flat_map(|leg| &leg.rail) {
            if session.share(Ok::<_, String>(self.wire_of(rail).is_none()))?.contains(&true) {
                let place = rail.ranks.iter().position(|&it| it == session.rank).unwrap_or(0);
                let wire = split(rail.ranks[0], place)
                    .map(|wire| self.rails.push((rail.ranks.clone(), wire)));
                session.confirm(wire)?;
            }
        }
        Ok(())
    }

    /// Ends whatever a failed race has left waiting on them. No plan that is kept may have legs.
    pub fn abort_wires(&mut self, comm: &Comm) {
        comm.wires
            .abort(|wire| self.wires.contains(&wire) || self.rails.iter().any(|it| it.1 == wire));
        self.wires.clear();
        self.rails.clear();
    }

    /// The newest, which all its ranks have.
    pub fn wire_of(&self, rail: &Rail) -> Option<Handle> {
        self.rails.iter().rfind(|(ranks, _)| *ranks == rail.ranks).map(|&(_, wire)| wire)
    }

    /// With `frees_now`, waits a moment for peers in other processes to do the same.
    pub fn retire(self, frees_now: bool) {
        let (address, patience) =
            (self.address, Duration::from_secs((!self.imports.is_empty()).into()));
        lock(&RETIRED).push(self);
        if frees_now {
            poll_for(patience, || {
                free_retired();
                lock(&RETIRED).iter().all(|memory| memory.address != address)
            });
        }
    }

    fn leave(&mut self) -> bool {
        let (Ok(_current), true) = (self.gpu.select(), self.chain.is_idle()) else { return false };
        let _relaxed = Relaxed::new(self.gpu);
        for address in self.imports.drain(..) {
            // SAFETY: our kernels have ended. A failure leaves nothing to do.
            let _ = unsafe { self.gpu.driver.close_import(address) };
        }
        self.presence.leave();
        true
    }

    fn free(self) {
        let (_current, _relaxed) = (self.gpu.select(), Relaxed::new(self.gpu));
        match self.window {
            Some(window) => window.close(),
            // SAFETY: no rank can reach the memory any more.
            None => drop(unsafe { self.gpu.driver.free(self.address) }),
        }
        let mut held = lock(&HELD);
        if let Some(place) = held.iter().position(|&id| id == self.gpu.bus_id) {
            held.swap_remove(place);
        }
    }
}

fn bytes(machine: &Machine) -> u64 {
    let tables = if machine.nodes == 1 { TABLE_BYTES } else { TABLE_BYTES_ACROSS_NODES };
    machine.area().bytes() + tables
}

fn free_retired() {
    let mut retired = lock(&RETIRED);
    let mut have_left = Vec::from_iter(retired.iter_mut().map(Memory::leave)).into_iter();
    let is_unused =
        |memory: &mut Memory| have_left.next() == Some(true) && memory.presence.others_have_left();
    let unused: Vec<_> = retired.extract_if(.., is_unused).collect();
    drop(retired);
    unused.into_iter().for_each(Memory::free);
}
