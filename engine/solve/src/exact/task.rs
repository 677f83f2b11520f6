//! A collective on a topology, in the terms of the exact search.

use std::sync::{Arc, OnceLock};

use collsynth_model::{Collective, Rank, Request, Transfer};
use num_rational::Ratio;

use super::bounds::{self, Bottleneck, Cuts, Farthest};
use super::copies::{Copies, Demand};
use super::flow::{self, Horizon};
use super::instance::Instance;
use super::network::{Network, Unit};
use super::ranks::Ranks;
use super::search::Search;
use super::separate;
use super::symmetry::Symmetry;

/// A set of ranks is one word.
pub const MOST_EXACT_GPUS: usize = u64::BITS as usize;
pub const MAX_STEPS: u32 = 256;
pub const MAX_ROUNDS: u32 = 10_000;
/// Ranks times chunks. The search keeps a place in a tree for each.
const MAX_PLACES: usize = 1 << 20;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ExactError {
    #[error("the exact search takes up to {MOST_EXACT_GPUS} GPUs, not {0}; `plan` takes more")]
    Gpus(usize),
    #[error("the {what} must be from 1 to {most}, not {value}")]
    Range { what: &'static str, value: u32, most: u32 },
    #[error("{steps} steps do not fit in {rounds} rounds: each step takes at least one")]
    FewerRoundsThanSteps { steps: u32, rounds: u32 },
}

/// The inputs and outputs that have one address.
#[derive(Clone, Debug, Default)]
pub struct Address {
    pub inputs: Ranks,
    /// Each rank that has an output here, and the ranks whose inputs that output sums.
    pub outputs: Vec<(Rank, Ranks)>,
}

impl Address {
    pub fn receivers(&self) -> Ranks {
        self.outputs.iter().map(|&(rank, _)| rank).collect()
    }

    /// The sum that every output is, if they are all the same.
    pub fn common_sum(&self) -> Option<Ranks> {
        let &(_, first) = self.outputs.first()?;
        self.outputs.iter().all(|&(_, sum)| sum == first).then_some(first)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Summing {
    /// Nothing is added: allgather, alltoall, broadcast, gather, scatter.
    Copies,
    /// Each sum ends on one rank: reduce, reduce-scatter.
    Sums,
    /// Each sum ends on several: allreduce.
    SharedSums,
    /// The outputs of one address are different sums: scan.
    PartialSums,
}

/// One way to give addresses to a collective's values.
#[derive(Debug)]
pub struct Form {
    pub collective: Collective,
    pub addresses: Vec<Address>,
    pub summing: Summing,
    /// With one chunk.
    pub bottleneck: Bottleneck,
}

impl Form {
    fn new(collective: Collective, network: &Network, cuts: &Cuts) -> Self {
        let mut addresses = vec![Address::default(); collective.addresses()];
        for (rank, part) in itertools::iproduct!(0..network.ranks, 0..collective.output_parts()) {
            if let Some(address) = collective.output_address(rank, part) {
                let contributors = collective.contributors(rank, part).collect();
                addresses[address].outputs.push((rank, contributors));
            }
        }
        for (rank, part) in itertools::iproduct!(0..network.ranks, 0..collective.input_parts()) {
            let address =
                collective.input_address(rank, part).map(|address| &mut addresses[address]);
            if let Some(address) = address.filter(|address| !address.outputs.is_empty()) {
                address.inputs.insert(rank);
            }
        }
        let all = |holds: fn(&Address) -> bool| {
            addresses.iter().all(|address| address.outputs.is_empty() || holds(address))
        };
        let summing = if all(|address| address.inputs.len() == 1) {
            Summing::Copies
        } else if !all(|address| address.common_sum() == Some(address.inputs)) {
            Summing::PartialSums
        } else if all(|address| address.outputs.len() == 1) {
            Summing::Sums
        } else {
            Summing::SharedSums
        };
        let counted: Vec<_> = addresses.iter().map(|address| (address, 1)).collect();
        let bottleneck = cuts.bottleneck(network, &counted);
        Self { collective, addresses, summing, bottleneck }
    }

    /// Whether no rank holds more chunks at once than the instance allows. A chunk is held from
    /// the step in which it arrives to the last in which it is sent.
    pub fn fits_scratch(&self, instance: &Instance, transfers: &[Transfer]) -> bool {
        let Some(scratch) = instance.scratch else { return true };
        let chunks = self.addresses.len() * instance.chunks as usize;
        let mut arrives = vec![vec![instance.steps; chunks]; self.collective.ranks()];
        let mut is_gone = vec![vec![0; chunks]; self.collective.ranks()];
        for &Transfer { step, from, to, chunk, .. } in transfers {
            arrives[to][chunk as usize] = arrives[to][chunk as usize].min(step);
            is_gone[from][chunk as usize] = is_gone[from][chunk as usize].max(step + 1);
        }
        (0..arrives.len()).all(|rank| {
            let mut held = vec![0; instance.steps as usize];
            let mut room = u64::from(scratch);
            let spans = arrives[rank].iter().zip(&is_gone[rank]);
            for (chunk, (&arrives, &is_gone)) in spans.enumerate() {
                let address = &self.addresses[chunk / instance.chunks as usize];
                let (is_input, is_output) =
                    (address.inputs.has(rank), address.receivers().has(rank));
                room += u64::from(is_input) + u64::from(is_output);
                let first = if is_input { 0 } else { arrives };
                let end = if is_output { instance.steps } else { is_gone };
                (first..end).for_each(|step| held[step as usize] += 1);
            }
            held.into_iter().all(|held| held <= room)
        })
    }
}

/// What all instances of one collective on one topology share.
#[derive(Debug)]
pub struct Task {
    pub(super) network: Arc<Network>,
    pub(super) reversed: Arc<Network>,
    pub(super) cuts: Cuts,
    /// An algorithm may have any of these forms.
    pub(super) forms: Vec<Form>,
    pub(super) farthest: Farthest,
    unit: Unit,
    symmetry: OnceLock<Symmetry>,
}

impl Task {
    /// `unit` is the GB/s of a link that moves one chunk a round. Without it, the largest that
    /// fits the links is taken. Of the request, only the topology and the collective matter.
    pub fn new(request: &Request, unit: Option<f64>) -> Result<Self, ExactError> {
        if request.topology.gpus() > MOST_EXACT_GPUS {
            return Err(ExactError::Gpus(request.topology.gpus()));
        }
        let (network, unit) = Network::of(&request.topology, unit);
        let cuts = Cuts::of(&network);
        let form = Form::new(request.collective.clone(), &network, &cuts);
        let distances = form.addresses.iter().map(|address| bounds::farthest(&network, address));
        let farthest = distances.max().unwrap_or_default();
        let mut forms = vec![form];
        if forms[0].summing == Summing::PartialSums {
            forms.insert(0, Form::new(separate::sums_of(&request.collective), &network, &cuts));
        }
        let reversed = Arc::new(network.reversed());
        let symmetry = OnceLock::new();
        Ok(Self { network: Arc::new(network), reversed, cuts, forms, farthest, unit, symmetry })
    }

    pub fn unit(&self) -> Unit {
        self.unit
    }

    /// No algorithm has fewer steps: some input must make this many hops.
    pub fn steps_bound(&self) -> u32 {
        self.farthest.hops
    }

    /// No algorithm has fewer rounds per chunk, in this many steps or, with `None`, in any number.
    /// `steps` must be at least [`Self::steps_bound`].
    pub fn rounds_bound(&self, steps: Option<u32>, search: &Search) -> Ratio<u64> {
        let horizon = steps.map_or(Horizon::Endless, Horizon::Steps);
        let bound = |form: &Form| {
            let relaxed = self.copies(form, 1).and_then(|copies| {
                let quotient = self.symmetry().quotient(&copies);
                let smallest = quotient.as_ref().map_or(&copies, |quotient| &quotient.copies);
                flow::least_rounds(smallest, horizon, search.at_level(0))
            });
            relaxed.unwrap_or_default().max(form.bottleneck.rounds())
        };
        self.forms.iter().map(bound).min().unwrap_or_default()
    }

    /// The most chunks that an instance may have.
    pub fn max_chunks(&self) -> u32 {
        let addresses = self.forms.iter().map(|form| form.addresses.len()).fold(1, usize::max);
        (MAX_PLACES / (addresses * self.network.ranks)).max(1) as u32
    }

    pub fn check(&self, instance: &Instance) -> Result<(), ExactError> {
        let &Instance { chunks, steps, rounds, pipeline, .. } = instance;
        for (what, value, most) in [
            ("chunks of this collective", chunks, self.max_chunks()),
            ("steps", steps, MAX_STEPS),
            ("rounds", rounds, MAX_ROUNDS),
            ("steps of a pipeline", pipeline.unwrap_or(1), MAX_STEPS),
        ] {
            if !(1..=most).contains(&value) {
                return Err(ExactError::Range { what, value, most });
            }
        }
        if rounds < steps {
            return Err(ExactError::FewerRoundsThanSteps { steps, rounds });
        }
        Ok(())
    }

    pub(super) fn symmetry(&self) -> &Symmetry {
        self.symmetry.get_or_init(|| Symmetry::of(&self.network))
    }

    /// The form as a problem of copies, if it is one, forwards or backwards.
    pub(super) fn copies(&self, form: &Form, chunks: u32) -> Option<Copies> {
        let network = match form.summing {
            Summing::Copies => self.network.clone(),
            Summing::Sums => self.reversed.clone(),
            Summing::SharedSums | Summing::PartialSums => return None,
        };
        let demand = |(address, number): (&Address, u32)| {
            let (mut sources, mut targets) = (address.inputs, address.receivers());
            if form.summing == Summing::Sums {
                std::mem::swap(&mut sources, &mut targets);
            }
            let chunks = (number * chunks..(number + 1) * chunks).collect();
            Some(Demand { source: sources.single()?, targets, chunks })
        };
        let demands = form.addresses.iter().zip(0..).filter_map(demand).collect();
        Some(Copies { network, demands })
    }
}
