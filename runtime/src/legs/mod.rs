//! What a rank launches, sends and receives for a call that runs as legs. This only works out
//! addresses: the library queues the work.
//!
//! A tile is a stretch of every part. It is cut into chunks, and each of those into lanes.

mod lower;

use collsynth_model::{Buffer, Legs, MOST_BLOCKS, Move, PACK_BYTES, Program, Rail, Rank, Slot};
use collsynth_verify::Verified;

pub use self::lower::{OwnLeg, OwnMessage, legs_in_one_launch};
use crate::area::chunk_bytes;
use crate::lower::spill_bytes;
use crate::tables::Sweep;
use crate::{Area, Call, Communicator, Error, Loaded, Lowered, Work};

pub struct OwnLegs<Launch> {
    pub list: Vec<OwnLeg<Launch>>,
    /// How many NCCL communicators all ranks need for it.
    pub wires: usize,
    cutting: Cutting,
}

#[derive(Clone, Copy)]
struct Cutting {
    rank: Rank,
    chunks: u64,
    lanes: u64,
    /// The most that a lane has of a chunk in one tile.
    most_lane_bytes: u64,
    spill_bytes: u64,
    /// In place, the parts at which the input and the output start.
    starts: (usize, usize),
}

/// A call on one stretch of each part.
#[derive(Clone, Copy)]
pub struct Tile {
    call: Call,
    /// From one part to the next.
    part_stride: u64,
}

/// The buffers of a collective on a rail. A copy is its target, its source and its length.
pub struct RailCall {
    pub input: u64,
    pub output: u64,
    /// Of one rank's chunk.
    pub bytes: u64,
    pub before: Option<[u64; 3]>,
    pub after: Option<[u64; 3]>,
}

impl OwnLegs<Lowered> {
    /// `domain` has the ranks that share memory with `rank`, and `rank` itself, in rising order.
    pub fn new(
        program: &Verified<Program>,
        rank: Rank,
        domain: &[Rank],
        area: &Area,
    ) -> Result<Self, Error> {
        let legs = program.legs.as_ref().ok_or(Error::DoesNotFit("shared memory"))?;
        // Checked before the lanes are laid out, since a file may ask for any number.
        if legs.lanes as usize > MOST_BLOCKS {
            return Err(Error::DoesNotFit("thread blocks"));
        }
        let (chunks, lanes) = (u64::from(program.chunks), u64::from(legs.lanes));
        let spill_bytes = spill_bytes(&program.collective, chunks * lanes);
        let room = area.scratch_bytes().saturating_sub(spill_bytes);
        let tile_bytes =
            (room / u64::from(program.most_scratch_chunks().max(1))).min(program.tile_bytes.into());
        let most_lane_bytes = tile_bytes / lanes / PACK_BYTES * PACK_BYTES;
        if most_lane_bytes == 0 {
            return Err(Error::DoesNotFit("memory"));
        }
        let list = lower::lower(program, legs, rank, domain)?;
        list.iter().flat_map(|leg| &leg.launch).try_for_each(|it| area.admit(&it.needs))?;
        let starts = program.collective.in_place_starts(rank);
        let cutting = Cutting { rank, chunks, lanes, most_lane_bytes, spill_bytes, starts };
        Ok(Self { list, wires: legs.wires(), cutting })
    }

    pub fn load(
        &self,
        mut load: impl FnMut(&Lowered) -> Result<Loaded, Error>,
    ) -> Result<OwnLegs<Loaded>, Error> {
        let loaded = |leg: &OwnLeg<Lowered>| {
            let OwnLeg { stream, is_awaited, wire, .. } = *leg;
            let launch = leg.launch.as_ref().map(&mut load).transpose()?;
            let (after, messages) = (leg.after.clone(), leg.messages.clone());
            Ok(OwnLeg { stream, after, is_awaited, launch, wire, messages, rail: leg.rail.clone() })
        };
        let list = self.list.iter().map(loaded).collect::<Result<_, Error>>()?;
        Ok(OwnLegs { list, wires: self.wires, cutting: self.cutting })
    }
}

/// The kernel scales an average's terms as it reads them from the input. So NCCL must not read them,
/// and no copy may scale one where it lies, as a copy to the output does in place.
pub fn legs_can_average(legs: &Legs) -> bool {
    let keeps_own = |one: &Move| {
        let (from, to) = (legs.ranks(one.from), legs.ranks(one.to));
        one.destination.buffer == Buffer::Output
            && one.addend.is_none()
            && from.len() == 1
            && to.contains(&from[0])
    };
    legs.list.iter().all(|leg| {
        let mut readers = leg.moves().filter(|one| one.source.buffer == Buffer::Input);
        readers.all(|one| !leg.on_network && !keeps_own(one))
    })
}

impl OwnLegs<Loaded> {
    pub fn lanes(&self) -> usize {
        self.cutting.lanes as usize
    }

    /// Of each part.
    pub fn most_tile_bytes(&self) -> u64 {
        self.cutting.most_lane_bytes * self.cutting.lanes * self.cutting.chunks
    }

    /// As few as scratch allows, and all but the last equally long. All ranks have the same.
    pub fn tiles(&self, call: Call) -> impl Iterator<Item = Tile> + use<> {
        let Cutting { chunks, lanes, most_lane_bytes, .. } = self.cutting;
        let lane_bytes = self.cutting.lane_bytes(call.part_bytes);
        let lane_bytes = lane_bytes.div_ceil(lane_bytes.div_ceil(most_lane_bytes));
        let length = lane_bytes.next_multiple_of(PACK_BYTES) * lanes * chunks;
        (0..call.part_bytes).step_by(length as usize).map(move |start| Tile {
            call: Call {
                input: call.input.wrapping_add(start),
                output: call.output.wrapping_add(start),
                part_bytes: length.min(call.part_bytes - start),
                ..call
            },
            part_stride: call.part_bytes,
        })
    }

    pub fn work(&self, communicator: &Communicator, launch: &Loaded, tile: &Tile) -> Work {
        let mut work = communicator.work(launch, &tile.call);
        work.launch.part_stride = tile.part_stride;
        work.launch.scratch_stride = work.launch.chunk_bytes;
        work.sweeps.clear();
        work
    }

    /// What is left to do once all tiles have ended: an average of integers divides its sums.
    pub fn last_sweeps(&self, communicator: &Communicator, call: &Call) -> Vec<Sweep> {
        let launch = self.list.iter().find_map(|leg| leg.launch.as_ref());
        launch.map(|launch| communicator.work(launch, call).sweeps).unwrap_or_default()
    }

    /// Its address and its length.
    pub fn place(
        &self,
        communicator: &Communicator,
        message: &OwnMessage,
        tile: &Tile,
    ) -> (u64, u64) {
        let length = u64::from(message.count) * self.chunk_bytes(tile);
        let left = message.piece.map_or(length, |piece| self.left_of_part(piece, tile));
        (self.address(communicator, message.first, tile), left.min(length))
    }

    /// NCCL takes as much of each rank, but the caller's part may end within its chunk. Then the call
    /// is made in place in scratch, and what the part has is copied there or back.
    pub fn rail_call(&self, communicator: &Communicator, rail: &Rail, tile: &Tile) -> RailCall {
        let bytes = self.chunk_bytes(tile);
        let [input, output] =
            [rail.input, rail.output].map(|it| self.address(communicator, it, tile));
        let whole = RailCall { input, output, bytes, before: None, after: None };
        let place = rail.ranks.iter().position(|&it| it == self.cutting.rank).unwrap_or(0);
        let own = place as u64 * bytes;
        let left = |slot: Slot| {
            let left = self.left_of_part(slot.index % self.cutting.chunks as u32, tile);
            Some(left).filter(|&left| slot.buffer != Buffer::Scratch && left < bytes)
        };
        match (left(rail.input), left(rail.output)) {
            (Some(left), _) => {
                RailCall { input: output + own, before: Some([output + own, input, left]), ..whole }
            }
            (_, Some(left)) => {
                RailCall { output: input + own, after: Some([output, input + own, left]), ..whole }
            }
            _ => whole,
        }
    }

    fn chunk_bytes(&self, tile: &Tile) -> u64 {
        self.cutting.lane_bytes(tile.call.part_bytes) * self.cutting.lanes
    }

    fn left_of_part(&self, piece: u32, tile: &Tile) -> u64 {
        tile.call.part_bytes.saturating_sub(u64::from(piece) * self.chunk_bytes(tile))
    }

    fn address(&self, communicator: &Communicator, slot: Slot, tile: &Tile) -> u64 {
        let (Cutting { rank, chunks, spill_bytes, starts, .. }, call) = (self.cutting, tile.call);
        let (index, chunk_bytes) = (u64::from(slot.index), self.chunk_bytes(tile));
        let in_buffer = |buffer: u64, start: usize| {
            let part = index / chunks + if call.in_place { start as u64 } else { 0 };
            buffer + part * tile.part_stride + (index % chunks * chunk_bytes).min(call.part_bytes)
        };
        match slot.buffer {
            Buffer::Input => in_buffer(call.input, starts.0),
            Buffer::Output => in_buffer(call.output, starts.1),
            Buffer::Scratch => {
                communicator.areas[rank]
                    + communicator.area.scratch()
                    + spill_bytes
                    + index * chunk_bytes
            }
        }
    }
}

impl Cutting {
    /// As the kernel cuts a part of this length.
    fn lane_bytes(&self, part_bytes: u64) -> u64 {
        chunk_bytes(part_bytes, self.chunks * self.lanes)
    }
}
