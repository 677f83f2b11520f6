//! What a user asks for.

use std::fmt;
use std::str::FromStr;

use crate::{Collective, Kind, Program, Sketch, Topology, TopologyError, format_size};

const MAX_SIZE: u64 = 1 << 40;

/// What will run the plan. It sets the costs that a plan is priced with, and its limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Runtime {
    /// Our kernel, whether the agent runs it or a job does. `torch` is another name for it.
    #[default]
    Agent,
    Msccl,
    Azure,
    Rccl,
}

impl Runtime {
    pub const ALL: [Runtime; 4] = [Runtime::Agent, Runtime::Msccl, Runtime::Azure, Runtime::Rccl];

    /// Those that read MSCCL XML.
    pub const XML: [Runtime; 3] = [Runtime::Msccl, Runtime::Azure, Runtime::Rccl];

    pub fn name(self) -> &'static str {
        match self {
            Runtime::Agent => "agent",
            Runtime::Msccl => "msccl",
            Runtime::Azure => "azure",
            Runtime::Rccl => "rccl",
        }
    }

    /// These choose their own tiles, and may send a step of several chunks as several messages.
    pub fn reads_xml(self) -> bool {
        Runtime::XML.contains(&self)
    }
}

impl fmt::Display for Runtime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Runtime {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("torch") {
            return Ok(Runtime::Agent);
        }
        let named = |runtime: &Runtime| runtime.name().eq_ignore_ascii_case(text.trim());
        Runtime::ALL.into_iter().find(named).ok_or_else(|| RequestError::Runtime(text.to_owned()))
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum RequestError {
    #[error("the collective has {ranks} ranks but the topology has {gpus} GPUs")]
    Ranks { ranks: usize, gpus: usize },
    #[error("the size must be from 1 B to {}, not {}", format_size(MAX_SIZE), format_size(*.0))]
    Size(u64),
    #[error("unknown runtime `{0}`: choose agent, torch, msccl, azure or rccl")]
    Runtime(String),
    #[error(transparent)]
    Topology(#[from] TopologyError),
}

/// The largest power of two that divides a number.
fn twos_in(number: u64) -> u32 {
    1 << number.trailing_zeros().min(u32::BITS - 1)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Request {
    pub topology: Topology,
    pub collective: Collective,
    /// The bytes of a rank's longer buffer, as in nccl-tests, rounded up to a power of two.
    /// The plan is tuned for this size, and correct at every size.
    pub size: u64,
    pub in_place: bool,
    pub runtime: Runtime,
    /// The one synthesis method to use, in place of all of them.
    pub method: Option<String>,
    /// What every plan must obey.
    pub sketch: Option<Sketch>,
    /// Set by [`Self::at`], where the size before rounding allows fewer than `size` does.
    pub fewer_chunks: Option<u32>,
}

impl Request {
    /// An out-of-place request for the agent. Fails if no plan can exist.
    pub fn new(
        topology: Topology,
        collective: Collective,
        size: u64,
    ) -> Result<Self, RequestError> {
        if collective.ranks() != topology.gpus() {
            return Err(RequestError::Ranks { ranks: collective.ranks(), gpus: topology.gpus() });
        }
        if !(1..=MAX_SIZE).contains(&size) {
            return Err(RequestError::Size(size));
        }
        check_paths(&topology, &collective)?;
        Ok(Self {
            topology,
            collective,
            size: size.next_power_of_two(),
            in_place: false,
            runtime: Runtime::default(),
            method: None,
            sketch: None,
            fewer_chunks: None,
        })
    }

    /// The request for calls of just this size. Its runtime must have been set.
    pub fn at(self, bytes: u64) -> Self {
        let rounded = Self { size: bytes.next_power_of_two(), fewer_chunks: None, ..self };
        let own = twos_in(rounded.collective.floats_in_a_part(bytes));
        Self { fewer_chunks: (Some(own) < rounded.most_chunks()).then_some(own), ..rounded }
    }

    /// An MSCCL runtime runs a file only if its chunks divide the call's count. So the chunks of a
    /// part must divide this power of two. `None` if the runtime takes any number.
    pub fn most_chunks(&self) -> Option<u32> {
        // nccl-tests keeps each rank's part to whole 16 bytes, which hold this many floats.
        const FLOATS_IN_ANY_PART: u64 = 4;
        // Where the ranks do not divide the size, no call has just that size.
        let uneven = if self.collective.parts().is_power_of_two() { 0 } else { FLOATS_IN_ANY_PART };
        let counts = self.collective.floats_in_a_part(self.size) | uneven;
        self.runtime
            .reads_xml()
            .then(|| twos_in(counts | u64::from(self.fewer_chunks.unwrap_or(0))))
    }

    /// Whether its runtime would run the program for its calls.
    pub fn runs(&self, program: &Program) -> bool {
        let fits = |most: u32| most.is_multiple_of(program.chunks);
        !self.runtime.reads_xml()
            || program.divides(self.size) && self.fewer_chunks.is_none_or(fits)
    }

    /// See [`crate::Plan::is_stand_in`].
    pub fn takes_as_stand_in(&self, method: &str, program: &Program) -> bool {
        self.method.as_ref().is_some_and(|named| named != method) || !self.runs(program)
    }
}

/// Fails unless every input has a path to the outputs that need it.
fn check_paths(topology: &Topology, collective: &Collective) -> Result<(), TopologyError> {
    match collective.kind() {
        Kind::Broadcast | Kind::Scatter => topology.check_reaches_all(collective.root()),
        Kind::Reduce | Kind::Gather => topology.check_reached_by_all(collective.root()),
        Kind::Scan | Kind::Custom if topology.check_connected().is_err() => (0..collective.ranks())
            .try_for_each(|to| {
                let hops = topology.hops_to(to);
                let parts = 0..collective.output_parts();
                let mut sources = parts.flat_map(|part| collective.contributors(to, part));
                let cut_off = sources.find(|&from| hops[from].is_none());
                cut_off.map_or(Ok(()), |from| Err(TopologyError::Disconnected { from, to }))
            }),
        _ => topology.check_connected(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{LinkKind, Wiring};

    fn on_one_way_line(kind: Kind, root: usize) -> Result<Request, RequestError> {
        let mut wiring = Wiring::with_gpus(3);
        wiring.add_link(0, 1, 25.0, LinkKind::Nvlink);
        wiring.add_link(1, 2, 25.0, LinkKind::Nvlink);
        Request::new(Topology::new(wiring).unwrap(), Collective::new(kind, 3, root).unwrap(), 1000)
    }

    #[test]
    fn only_the_paths_that_a_collective_needs_must_exist() {
        assert_eq!(on_one_way_line(Kind::Broadcast, 0).unwrap().size, 1024);
        assert!(on_one_way_line(Kind::Reduce, 2).is_ok());
        assert!(on_one_way_line(Kind::Scan, 0).is_ok());
        let cut_off = Err(TopologyError::Disconnected { from: 1, to: 0 }.into());
        assert_eq!(on_one_way_line(Kind::Broadcast, 1), cut_off);
        assert_eq!(on_one_way_line(Kind::Allgather, 0), cut_off);
    }
}
