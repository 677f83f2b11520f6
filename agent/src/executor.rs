//! A verified program, made ready to launch at one size. The same code serves every device.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::time::Duration;

use bytemuck::Zeroable;
use collsynth_model::{LINE_BYTES, Program, Rank};
use collsynth_runtime::tables::{Faults, NOBODY, State};
use collsynth_runtime::{Area, Call, Communicator, Lowered, Stall, Work};
use collsynth_verify::{Properties, Verified};

use crate::device::{Allocation, Needs, Region};
use crate::layout::{Layout, RankBuffers};
use crate::{DataType, Device, Error, Operator, Repeat};

/// A NaN in every float type.
pub(crate) const POISON: u8 = 0xff;
/// Keeps all sums of sizes far from overflow: a program has at most 2^26 chunks.
const MAX_PART_BYTES: u64 = 1 << 37;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub data_type: DataType,
    pub operator: Operator,
    pub elements_per_part: u64,
    /// How many elements past an aligned address inputs and outputs start.
    pub misalignment: u8,
    /// A bit for each GPU whose ranks call an out-of-place program in place, as those of a job may.
    pub in_place_on: u64,
    /// The GPUs to spread the ranks over. By default one for each rank, or else one for all.
    pub gpus: Option<usize>,
    /// How long any one wait may take.
    pub timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            data_type: DataType::default(),
            operator: Operator::default(),
            elements_per_part: 0,
            misalignment: 0,
            in_place_on: 0,
            gpus: None,
            timeout: Duration::from_secs(60),
        }
    }
}

/// Trouble to inject into launches, to test the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trouble {
    /// Before each burst, some threads sleep for a random time up to this.
    pub most_delay_ns: u32,
    pub delay_seed: u32,
    /// This rank never starts.
    pub absent_rank: Option<Rank>,
}

pub struct Executor<'a> {
    pub(crate) device: &'a Device,
    pub(crate) program: Cow<'a, Program>,
    pub(crate) properties: Properties,
    pub(crate) options: Options,
    /// By rank.
    pub(crate) buffers: Vec<RankBuffers>,
    areas: Vec<Region>,
    area: Area,
    lowered: Lowered,
    /// By GPU.
    works: Vec<Work>,
    memory: Vec<Memory<'a>>,
    _tables: Vec<Allocation<'a>>,
    threads: u32,
}

struct Memory<'a> {
    areas: Allocation<'a>,
    abort: Allocation<'a>,
    buffers: Allocation<'a>,
}

impl<'a> Executor<'a> {
    /// Does all loading and allocating, and refuses what could only hang.
    pub fn new(
        device: &'a Device,
        verified: &'a Verified<impl AsRef<Program>>,
        options: Options,
    ) -> Result<Self, Error> {
        let (program, properties): (&Program, _) = ((**verified).as_ref(), verified.properties());
        let whole = program
            .legs
            .as_ref()
            .map(|legs| collsynth_runtime::legs_in_one_launch(program, legs))
            .transpose()?;
        let lowered = whole.as_ref().map_or_else(|| Lowered::new(verified), Lowered::new);
        let program = whole.map_or(Cow::Borrowed(program), |whole| Cow::Owned(whole.into_inner()));
        assert!(options.in_place_on == 0 || properties.either_placement, "that is not proved");
        let (collective, ranks) = (&program.collective, program.ranks.len());
        let gpus = device.gpus_for(ranks, options.gpus)?;
        let Options { data_type, operator, .. } = options;
        let part_bytes = options.elements_per_part.saturating_mul(data_type.bytes());
        if part_bytes > MAX_PART_BYTES {
            return Err(Error::TooLarge { part_bytes, most: MAX_PART_BYTES });
        }
        let area = Area::for_one_run(ranks, &lowered.needs, part_bytes);
        let layout = |gpu: usize| {
            let own = (gpu * ranks).div_ceil(gpus)..((gpu + 1) * ranks).div_ceil(gpus);
            let in_place = program.in_place || gpu < 64 && options.in_place_on >> gpu & 1 == 1;
            let misalignment_bytes = u64::from(options.misalignment) * data_type.bytes();
            Layout::new(collective, own, in_place, part_bytes, misalignment_bytes)
        };
        let layouts: Vec<_> = (0..gpus).map(layout).collect();
        let mut senders = vec![BTreeSet::new(); ranks];
        for connection in &lowered.connections {
            senders[connection.receiver.0].insert(connection.sender.0);
        }
        // With all addresses 0, this tells what a GPU needs.
        let prepare = |layout: &Layout, areas: Vec<u64>, [abort, buffers, tables]: [u64; 3]| {
            let own = layout.ranks.clone();
            let senders = senders[own.clone()].iter().map(|all| all.iter().copied().collect());
            let communicator = Communicator { area, own, areas, senders: senders.collect(), abort };
            let (loaded, tables) = communicator.load(&lowered, tables);
            let call = Call {
                input: buffers + layout.input,
                output: buffers + layout.output,
                in_place: layout.in_place,
                rank_stride: layout.stride,
                part_bytes,
                data_type,
                operator,
            };
            (communicator.work(&loaded, &call), tables)
        };

        let mut needs = Needs { part_bytes, ..Needs::default() };
        let mut table_bytes = Vec::new();
        for layout in &layouts {
            let (work, tables) = prepare(layout, vec![0; ranks], [0; 3]);
            let area_bytes = area.bytes() * layout.ranks.len() as u64;
            needs.bytes.push(area_bytes + layout.bytes() + tables.len() as u64);
            needs.launches.push(work.launch);
            table_bytes.push(tables.len() as u64);
        }
        for connection in &lowered.connections {
            let [a, b] = [connection.sender.0, connection.receiver.0].map(|r| r * gpus / ranks);
            needs.peers.extend((a != b).then_some((a.min(b), a.max(b))));
        }
        let threads = device.backend().admit(&needs)?;

        let (mut memory, mut areas, mut buffers) = (Vec::new(), Vec::new(), Vec::new());
        for (gpu, layout) in layouts.iter().enumerate() {
            let own = Memory {
                areas: device.allocate(gpu, area.bytes() * layout.ranks.len() as u64)?,
                abort: device.allocate(gpu, LINE_BYTES)?,
                buffers: device.allocate(gpu, layout.bytes())?,
            };
            areas.extend((0..layout.ranks.len()).map(|n| own.areas.region.part(n, area.bytes())));
            let place = |rank| layout.place(collective, rank, own.buffers.region);
            buffers.extend(layout.ranks.clone().map(place));
            memory.push(own);
        }
        let (mut works, mut _tables) = (Vec::new(), Vec::new());
        for (gpu, (layout, own)) in layouts.iter().zip(&memory).enumerate() {
            let place = device.allocate(gpu, table_bytes[gpu])?;
            let addresses = [&own.abort, &own.buffers, &place].map(|memory| memory.region.address);
            let (work, tables) =
                prepare(layout, areas.iter().map(|a| a.address).collect(), addresses);
            // SAFETY: the memory was just allocated, at the tables' length.
            unsafe { device.backend().write(place.region, &tables) }?;
            works.push(work);
            _tables.push(place);
        }

        let mut executor = Self {
            device,
            program,
            properties,
            options,
            buffers,
            areas,
            area,
            lowered,
            works,
            memory,
            _tables,
            threads,
        };
        executor.set_timeout(options.timeout);
        executor.reset_counters()?;
        executor.poison()?;
        Ok(executor)
    }

    /// Launches on all ranks and waits for the end. Returns the time of one launch.
    pub fn run(&mut self, repeat: Repeat) -> Result<Duration, Error> {
        // SAFETY: the launches name only memory that `self` owns, and verification has shown
        // that the program stays inside it.
        let elapsed = unsafe { self.device.backend().run(&self.works, self.threads, repeat) }?;
        if let Some(stall) = self.stall()? {
            self.reset_counters()?;
            return Err(stall.into());
        }
        Ok(elapsed.div_f64(repeat.total().max(1) as f64))
    }

    pub fn set_timeout(&mut self, timeout: Duration) {
        for Work { launch, .. } in &mut self.works {
            launch.timeout_ns = timeout.as_nanos().min(i64::MAX as u128) as u64;
        }
    }

    /// Applies to all later launches. Without any trouble they take the kernel that jobs run.
    pub fn inject(&mut self, trouble: Trouble) {
        let Trouble { most_delay_ns, delay_seed, absent_rank } = trouble;
        let absent_rank = absent_rank.map_or(NOBODY, |rank| rank as u32);
        let faults = Faults { absent_rank, most_delay_ns, delay_seed, unused: 0 };
        for work in &mut self.works {
            work.faults = (trouble != Trouble::default()).then_some(faults);
        }
    }

    pub fn part_bytes(&self) -> u64 {
        self.works[0].launch.part_bytes
    }

    /// The bytes of data that one launch reads, plus those that it writes, on all ranks.
    pub fn bytes_touched(&self) -> u64 {
        self.lowered.chunks_touched() * self.works[0].launch.chunk_bytes
    }

    /// `bytes` must be as long as a part, and the collective must use this one.
    pub fn write_input(&mut self, rank: Rank, part: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write(self.buffers[rank].input.part(part, self.part_bytes()), bytes)
    }

    pub fn read_output(&self, rank: Rank, part: usize) -> Result<Vec<u8>, Error> {
        self.read(self.buffers[rank].output.part(part, self.part_bytes()))
    }

    /// Overwrites inputs, outputs, scratch and FIFOs, so that no launch can live off an earlier one.
    pub(crate) fn poison(&self) -> Result<(), Error> {
        let counters = self.area.counters_bytes();
        let rests = self.areas.iter().map(|area| area.slice(counters, area.bytes - counters));
        let buffers = self.memory.iter().map(|memory| memory.buffers.region);
        rests.chain(buffers).try_for_each(|region| self.fill(region, POISON))
    }

    fn reset_counters(&self) -> Result<(), Error> {
        let counters = self.areas.iter().map(|area| area.slice(0, self.area.counters_bytes()));
        let aborts = self.memory.iter().map(|memory| memory.abort.region);
        counters.chain(aborts).try_for_each(|region| self.fill(region, 0))
    }

    fn stall(&self) -> Result<Option<Stall>, Error> {
        let mut states = Vec::new();
        for area in &self.areas {
            let bytes = self.read(area.slice(0, self.area.states_bytes()))?;
            let mut blocks = vec![State::zeroed(); bytes.len() / size_of::<State>()];
            bytemuck::cast_slice_mut(&mut blocks).copy_from_slice(&bytes);
            states.push(blocks);
        }
        Ok(Stall::find(&self.lowered, &states))
    }

    // Each of these takes a region of memory that `self` owns.

    pub(crate) fn read(&self, region: Region) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; region.bytes as usize];
        // SAFETY: the region lies in memory that `self` owns, and no launch is running.
        unsafe { self.device.backend().read(region, &mut bytes) }?;
        Ok(bytes)
    }

    pub(crate) fn write(&self, region: Region, bytes: &[u8]) -> Result<(), Error> {
        assert_eq!(region.bytes, bytes.len() as u64);
        // SAFETY: as in `read`.
        unsafe { self.device.backend().write(region, bytes) }
    }

    fn fill(&self, region: Region, byte: u8) -> Result<(), Error> {
        // SAFETY: as in `read`.
        unsafe { self.device.backend().fill(region, byte) }
    }
}
