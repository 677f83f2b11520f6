//! One call of a rank: its buffers on the GPU, and what they must hold afterwards.

use std::ffi::c_int;

use anyhow::ensure;
use collsynth_model::{Collective, Kind};
use collsynth_runtime::cuda::{Handle, made};
use collsynth_runtime::{DataType, ExactData, Operator};

use super::nccl::{call, function_of};
use super::rank::Member;
use crate::executor::POISON;
use crate::layout::Layout;

const ROOT: usize = 1;

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    pub elements_per_part: u64,
    pub data_type: DataType,
    pub operator: Operator,
    /// An alltoall made of sends and receives, which the library leaves to NCCL.
    pub as_messages: bool,
    // These three may differ between ranks.
    pub in_place: bool,
    pub misaligned: bool,
    pub stream: usize,
}

impl Case {
    pub fn new(kind: Kind, elements_per_part: u64) -> Self {
        Self {
            kind,
            elements_per_part,
            data_type: DataType::F32,
            operator: Operator::Sum,
            as_messages: false,
            in_place: false,
            misaligned: false,
            stream: 0,
        }
    }
}

/// A case with its memory: one allocation, in which poison lies around the input and the output.
pub struct Placed {
    case: Case,
    collective: Collective,
    address: u64,
    bytes: usize,
    part_bytes: u64,
    /// From `address`.
    input: u64,
    output: u64,
}

impl Placed {
    pub fn new(member: &Member, case: Case) -> anyhow::Result<Self> {
        let (rank, width) = (member.rank, case.data_type.bytes());
        let collective = Collective::new(case.kind, member.ranks, ROOT)?;
        let (part_bytes, shift) = (case.elements_per_part * width, u64::from(case.misaligned));
        let layout =
            Layout::new(&collective, rank..rank + 1, case.in_place, part_bytes, shift * width);
        let (input, output) = layout.starts(&collective, rank);
        let bytes = layout.bytes() as usize;
        // SAFETY: a context is current.
        let address = made(|new| unsafe { member.streams[0].gpu.driver.allocate(new, bytes) })?;
        Ok(Self { case, collective, address, bytes, part_bytes, input, output })
    }

    /// Not on drop: after a failure a kernel may still wait, and so would the free.
    pub fn free(self, member: &Member) -> anyhow::Result<()> {
        // SAFETY: the allocation is ours, and its calls have ended.
        Ok(unsafe { member.streams[0].gpu.driver.free(self.address) }?)
    }

    /// Writes the input, and poison everywhere else.
    pub fn fill(&self, member: &Member, seed: u64) -> anyhow::Result<()> {
        let memory = self.before(member, seed);
        // SAFETY: it is as long as the allocation.
        Ok(member.streams[self.case.stream].complete(|driver, stream| unsafe {
            driver.write(self.address, memory.as_ptr(), memory.len(), stream)
        })?)
    }

    /// Waits for the stream. The output must then be right, and all else as it was.
    pub fn compare(&self, member: &mut Member, seed: u64) -> anyhow::Result<()> {
        let (mut found, expected) = (vec![0; self.bytes], self.after(member, seed));
        // SAFETY: it is as long as the allocation.
        member.streams[self.case.stream].complete(|driver, stream| unsafe {
            driver.read(found.as_mut_ptr(), self.address, found.len(), stream)
        })?;
        member.runs += 1;
        let width = self.case.data_type.bytes() as usize;
        let pairs = found.chunks(width).zip(expected.chunks(width));
        let wrong = pairs.filter(|(found, expected)| found != expected);
        ensure!(found == expected, "{} elements are wrong, in {:?}", wrong.count(), self.case);
        Ok(())
    }

    fn data(&self, seed: u64) -> ExactData {
        let Case { data_type, operator, elements_per_part, .. } = self.case;
        ExactData::new(data_type, operator, elements_per_part, &self.collective, seed)
    }

    fn before(&self, &Member { rank, .. }: &Member, seed: u64) -> Vec<u8> {
        let (mut memory, data) = (vec![POISON; self.bytes], self.data(seed));
        let parts = memory[self.input as usize..].chunks_mut(self.part_bytes as usize);
        for (part, bytes) in parts.take(self.collective.input_parts()).enumerate() {
            if let Some(address) = self.collective.input_address(rank, part) {
                bytes.copy_from_slice(&data.part(address, &[rank]));
            }
        }
        memory
    }

    fn after(&self, member: &Member, seed: u64) -> Vec<u8> {
        let (mut memory, data) = (self.before(member, seed), self.data(seed));
        let parts = memory[self.output as usize..].chunks_mut(self.part_bytes as usize);
        for (part, bytes) in parts.take(self.collective.output_parts()).enumerate() {
            if let Some(address) = self.collective.output_address(member.rank, part) {
                let contributors = Vec::from_iter(self.collective.contributors(member.rank, part));
                bytes.copy_from_slice(&data.part(address, &contributors));
            }
        }
        memory
    }

    /// Makes the call, and does not wait for it.
    pub fn queue(&self, member: &mut Member) -> anyhow::Result<()> {
        let Case { kind, elements_per_part, data_type, operator, as_messages, .. } = self.case;
        let (nccl, comm) = (member.nccl, member.comm);
        let (input, output) = (self.address + self.input, self.address + self.output);
        let (count, stream) = (elements_per_part as usize, member.streams[self.case.stream].handle);
        let (data_type, operator) = (type_number(data_type), operator_number(operator));
        macro_rules! on_stream {
            ($name:expr, $($buffer:expr),+; $($number:expr),*) => {
                // SAFETY: the buffers hold the collective's parts, and outlive the call.
                unsafe {
                    call!(
                        nccl, $name, $($buffer => u64,)+ count => usize, data_type => c_int,
                        $($number as c_int => c_int,)* comm => Handle, stream => Handle,
                    )
                }
            };
        }
        if as_messages {
            return in_group(member, |member| {
                (0..member.ranks as u64).try_for_each(|peer| {
                    on_stream!("ncclSend", input + peer * self.part_bytes; peer)?;
                    on_stream!("ncclRecv", output + peer * self.part_bytes; peer)
                })
            });
        }
        member.calls += 1;
        let name = function_of(kind);
        match kind {
            Kind::Reduce => on_stream!(name, input, output; operator, ROOT),
            Kind::Allreduce | Kind::ReduceScatter => on_stream!(name, input, output; operator),
            _ if kind.has_root() => on_stream!(name, input, output; ROOT),
            _ => on_stream!(name, input, output;),
        }
    }
}

pub fn in_group(
    member: &mut Member,
    calls: impl FnOnce(&mut Member) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    // SAFETY: neither has an argument.
    unsafe {
        call!(member.nccl, "ncclGroupStart")?;
        calls(member).and(call!(member.nccl, "ncclGroupEnd"))
    }
}

// From nccl.h, and not from the library, whose own tables are under test.

fn type_number(data_type: DataType) -> c_int {
    match data_type {
        DataType::I8 => 0,
        DataType::U8 => 1,
        DataType::I32 => 2,
        DataType::U32 => 3,
        DataType::I64 => 4,
        DataType::U64 => 5,
        DataType::F16 => 6,
        DataType::F32 => 7,
        DataType::F64 => 8,
        DataType::Bf16 => 9,
    }
}

fn operator_number(operator: Operator) -> c_int {
    match operator {
        Operator::Sum => 0,
        Operator::Prod => 1,
        Operator::Max => 2,
        Operator::Min => 3,
        Operator::Avg => 4,
    }
}
