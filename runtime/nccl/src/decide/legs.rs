//! Queues a plan's legs: launches of our kernel on the caller's stream, and NCCL's messages or
//! collectives beside them.
//!
//! All ranks queue them in the plan's order, which the proof shows to be enough where streams never
//! overlap. So a rank may also put them all on one stream.

use std::error::Error;
use std::ffi::c_int;
use std::sync::LazyLock;

use collsynth_model::Legs;
use collsynth_runtime::cuda::{Gpu, Handle, Stream};
use collsynth_runtime::{Loaded, OwnLeg, OwnLegs, RailCall, Tile};

use super::ready::Launch;
use crate::call::{BYTES, Call, Message};
use crate::chain::{Event, capture_of};
use crate::real::{self, SUCCESS, Status, nccl};

/// One for calls outside graphs, and the others for graphs that are being captured at once.
const SETS_OF_STREAMS: usize = 3;
/// The most that a kernel of NCCL's takes.
const NCCL_BLOCKS: usize = 32;
/// An older NCCL can hang where a group has several messages for one peer, and ranks have unequal
/// numbers of them. It gets a group for each turn.
const FIRST_TO_KEEP_TURNS: c_int = 22907;

type SideStreams = [Stream; Legs::STREAMS - 1];

/// A communicator's streams for NCCL's legs, and the events that order them.
#[derive(Default)]
pub struct Sides {
    sets: Vec<SideStreams>,
    /// One to fork and to join, and then one for each leg.
    events: Vec<Event>,
}

impl Sides {
    pub fn prepare(
        &mut self,
        gpu: &'static Gpu,
        legs: usize,
    ) -> Result<(), collsynth_runtime::Error> {
        while self.sets.len() < SETS_OF_STREAMS {
            self.sets.push([Stream::new(gpu)?, Stream::new(gpu)?]);
        }
        while self.events.len() <= legs {
            self.events.push(Event::new(gpu, false)?);
        }
        Ok(())
    }

    /// A stream stays in a capture until that ends, and is of no use to others meanwhile.
    unsafe fn beside(&self, gpu: &Gpu, stream: Handle) -> Option<&SideStreams> {
        let capture = |stream| unsafe { capture_of(gpu, stream) }.ok();
        let own = capture(stream)?;
        let is_usable =
            |side: &Stream| capture(side.handle).is_some_and(|it| it.is_none() || it == own);
        self.sets.iter().find(|set| set.iter().all(is_usable))
    }
}

/// One rank's call, on its way through the legs.
struct Run<'a> {
    launch: &'a Launch<'a>,
    legs: &'a OwnLegs<Loaded>,
    streams: [Handle; Legs::STREAMS],
    call: collsynth_runtime::Call,
    /// For the chain.
    capture: Option<u64>,
}

/// Takes the ranks of one communicator that this thread drives, which NCCL wants in one group.
///
/// # Safety
/// Their calls keep NCCL's rules, and no group is open.
pub unsafe fn queue(launches: &[Launch]) -> Result<(), Box<dyn Error>> {
    // NCCL looks at streams on the current GPU, and would take one for a thread that has none.
    let _current = launches[0].memory.gpu.select()?;
    let runs = launches.iter().map(|it| unsafe { Run::new(it) }).collect::<Result<Vec<_>, _>>()?;
    let mut tiles = Vec::from_iter(runs.iter().map(|run| run.legs.tiles(run.call)));
    while let Some(tiles) = tiles.iter_mut().map(Iterator::next).collect::<Option<Vec<_>>>() {
        let all = || runs.iter().zip(&tiles);
        unsafe {
            runs.iter().try_for_each(|run| run.fork())?;
            for number in 0..runs[0].legs.list.len() {
                all().try_for_each(|(run, tile)| run.start(number, tile))?;
                for group in 0..runs.iter().map(|run| run.groups(number)).max().unwrap_or(0) {
                    succeeded(nccl!(ncclGroupStart()))?;
                    let sent = all().try_for_each(|(run, tile)| run.exchange(number, group, tile));
                    succeeded(nccl!(ncclGroupEnd())).and(sent)?;
                }
                all().try_for_each(|(run, tile)| run.end(number, tile))?;
            }
            runs.iter().try_for_each(|run| run.join())?;
        }
    }
    runs.iter().try_for_each(|run| unsafe { run.finish() })
}

fn group_of(turn: u32) -> u32 {
    static KEEPS_TURNS: LazyLock<bool> = LazyLock::new(|| real::version() >= FIRST_TO_KEEP_TURNS);
    if *KEEPS_TURNS { 0 } else { turn }
}

fn succeeded(status: Status) -> Result<(), Box<dyn Error>> {
    let error = || format!("NCCL answered a leg of a plan with error {status}").into();
    (status == SUCCESS).then_some(()).ok_or_else(error)
}

impl<'a> Run<'a> {
    unsafe fn new(launch: &'a Launch<'a>) -> Result<Self, Box<dyn Error>> {
        let (memory, stream) = (launch.memory, launch.call.stream);
        let legs = launch.plan.legs().ok_or("the ranks of one thread have different plans")?;
        let _current = memory.gpu.select()?;
        // If only some could be resident, ranks could each start another, and wait for each other.
        let all_fit = legs.lanes() + legs.wires * NCCL_BLOCKS <= memory.gpu.multiprocessors;
        let overlaps = all_fit
            && legs.list.iter().any(|leg| leg.stream > 0)
            && legs.list.iter().all(|leg| leg.rail.is_none());
        let sides = overlaps.then(|| unsafe { memory.sides.beside(memory.gpu, stream) }).flatten();
        let mut streams = [stream; Legs::STREAMS];
        for (used, side) in
            streams[1..].iter_mut().zip(sides.into_iter().flatten()).take(legs.wires)
        {
            *used = side.handle;
        }
        let capture = unsafe { memory.chain.wait(stream) }?;
        Ok(Self { launch, legs, streams, call: launch.for_runtime(), capture })
    }

    fn side_streams(&self) -> impl Iterator<Item = Handle> {
        self.streams.into_iter().filter(|&stream| stream != self.streams[0])
    }

    unsafe fn record(&self, event: usize, stream: Handle) -> Result<(), Box<dyn Error>> {
        let memory = self.launch.memory;
        let _current = memory.gpu.select()?;
        Ok(unsafe { memory.gpu.driver.record_event(memory.sides.events[event].handle, stream, 0) }?)
    }

    unsafe fn wait(&self, event: usize, stream: Handle) -> Result<(), Box<dyn Error>> {
        let memory = self.launch.memory;
        let _current = memory.gpu.select()?;
        Ok(unsafe {
            memory.gpu.driver.wait_for_event(stream, memory.sides.events[event].handle, 0)
        }?)
    }

    unsafe fn fork(&self) -> Result<(), Box<dyn Error>> {
        self.side_streams()
            .try_for_each(|side| unsafe { self.record(0, self.streams[0]).and(self.wait(0, side)) })
    }

    unsafe fn join(&self) -> Result<(), Box<dyn Error>> {
        self.side_streams()
            .try_for_each(|side| unsafe { self.record(0, side).and(self.wait(0, self.streams[0])) })
    }

    fn stream_of(&self, number: usize) -> Handle {
        self.streams[self.legs.list[number].stream]
    }

    /// A leg that has no work on this rank still waits, since later legs count on that.
    unsafe fn start(&self, number: usize, tile: &Tile) -> Result<(), Box<dyn Error>> {
        let (OwnLeg { after, launch, .. }, stream) =
            (&self.legs.list[number], self.stream_of(number));
        for earlier in
            after.iter().map(|&it| it as usize).filter(|&it| self.stream_of(it) != stream)
        {
            unsafe { self.wait(1 + earlier, stream) }?;
        }
        if let Some(loaded) = launch {
            let (memory, _current) = (self.launch.memory, self.launch.memory.gpu.select()?);
            unsafe { self.launch.queue_work(self.legs.work(&memory.communicator, loaded, tile)) }?;
        }
        unsafe { self.copy(self.rail_call(number, tile).and_then(|call| call.before), stream) }
    }

    fn rail_call(&self, number: usize, tile: &Tile) -> Option<RailCall> {
        let (_, rail) = self.legs.list[number].rail.as_ref()?;
        Some(self.legs.rail_call(&self.launch.memory.communicator, rail, tile))
    }

    unsafe fn copy(&self, copy: Option<[u64; 3]>, stream: Handle) -> Result<(), Box<dyn Error>> {
        let Some([to, from, bytes]) = copy else { return Ok(()) };
        let (gpu, _current) = (self.launch.memory.gpu, self.launch.memory.gpu.select()?);
        Ok(unsafe { gpu.driver.copy(to, from, bytes as usize, stream) }?)
    }

    fn groups(&self, number: usize) -> u32 {
        let leg = &self.legs.list[number];
        let of_messages = leg.messages.iter().map(|it| group_of(it.turn) + 1).max();
        of_messages.unwrap_or(leg.rail.is_some().into())
    }

    unsafe fn exchange(
        &self,
        number: usize,
        group: u32,
        tile: &Tile,
    ) -> Result<(), Box<dyn Error>> {
        let (leg, memory) = (&self.legs.list[number], self.launch.memory);
        // An abort frees the wires.
        if self.launch.comm.is_stopped() {
            return Ok(());
        }
        let _current = memory.gpu.select()?;
        if let Some(((kind, rail), RailCall { input, output, bytes, .. })) =
            leg.rail.as_ref().zip(self.rail_call(number, tile))
        {
            let (comm, stream) =
                (memory.wire_of(rail).ok_or("a rail has no communicator")?, self.stream_of(number));
            let call = Call { input, output, comm, stream, ..self.launch.call.stage(*kind, bytes) };
            return succeeded(unsafe { call.on_nccl() });
        }
        leg.messages.iter().filter(|own| group_of(own.turn) == group).try_for_each(|own| {
            let (buffer, bytes) = self.legs.place(&memory.communicator, own, tile);
            let message = Message {
                sends: own.sends,
                buffer,
                count: bytes as usize,
                data_type: BYTES,
                // In a tie, the wires have only this rank's group.
                peer: (own.peer % self.launch.comm.identity.ranks) as c_int,
                comm: memory.wires[leg.wire],
                stream: self.stream_of(number),
            };
            succeeded(unsafe { message.on_nccl() })
        })
    }

    unsafe fn end(&self, number: usize, tile: &Tile) -> Result<(), Box<dyn Error>> {
        unsafe {
            self.copy(
                self.rail_call(number, tile).and_then(|call| call.after),
                self.stream_of(number),
            )
        }?;
        if self.legs.list[number].is_awaited && self.side_streams().next().is_some() {
            unsafe { self.record(1 + number, self.stream_of(number)) }?;
        }
        Ok(())
    }

    unsafe fn finish(&self) -> Result<(), Box<dyn Error>> {
        let memory = self.launch.memory;
        let _current = memory.gpu.select()?;
        for sweep in self.legs.last_sweeps(&memory.communicator, &self.call) {
            unsafe { self.launch.queue_sweep(&sweep, self.legs.lanes()) }?;
        }
        Ok(unsafe { memory.chain.record(self.streams[0], self.capture) }?)
    }
}
