//! From a program to a plan: its predicted time, its score, its bound and NCCL's time.

use collsynth_formats::msccl_xml::ExportError;
use collsynth_model::{Layout, Plan, Program, Request, Score, Sketch, Standing};
use collsynth_simulate::{Prediction, SimulateError, predict_nccl, simulate};
use collsynth_verify::{Verified, verify};

use crate::bound::Limit;
use crate::{Target, TargetError, has_legs, target_of};

/// The most scratch that a plan should take, in buffers.
pub const MOST_SCRATCH: u64 = 2;

// Link loads and hops are counted, where times are modelled. So they settle near-ties, through
// surcharges that together stay under 5% of a large call's time.
/// The most for a link load above the bound. Half of it is reached at the second figure.
const LOAD_SURCHARGE: f64 = 0.04;
const NOTABLE_EXCESS: f64 = 0.02;
/// The most for hops, as a share of the time. Each also counts a little, which tells in small calls.
const HOP_SURCHARGE: f64 = 0.009;
const HOP_US: f64 = 0.2;
/// The least that each block counts for, in time and surcharge together. It takes a hundredth of
/// a GPU from the job, for a small call's 5 us.
const BLOCK_US: f64 = 0.05;
/// A second communicator of NCCL's takes memory and thread blocks from the job.
const WIRE_SURCHARGE: f64 = 0.02;
/// Only a solver heeds a sketch's policy in full, so its plan wins a tie with the greedy one.
const GREEDY_SURCHARGE: f64 = 0.02;

/// Prices the programs of one request.
pub struct Pricing<'a> {
    pub request: &'a Request,
    pub target: &'a dyn Target,
    pub limit: Limit,
}

impl<'a> Pricing<'a> {
    pub fn new(request: &'a Request, target: &'a dyn Target) -> Self {
        Self { request, target, limit: Limit::of(request, target) }
    }

    pub fn predict(&self, program: &Program) -> Result<Prediction, SimulateError> {
        let Request { topology, size, .. } = self.request;
        simulate(program, topology, *size, self.target.costs())
    }

    /// What is added to a time. `link_us` is the busiest link's time for the data alone.
    pub fn surcharge_us(&self, time_us: f64, link_us: f64, hops: u32) -> f64 {
        let excess = (link_us / self.limit.link_us - 1.0).max(0.0);
        LOAD_SURCHARGE * link_us * excess / (excess + NOTABLE_EXCESS)
            + HOP_SURCHARGE * time_us * (1.0 - 1.0 / f64::from(hops.max(1)))
            + HOP_US * f64::from(hops)
    }

    /// `blocks` is the most on any rank.
    pub fn block_surcharge_us(&self, blocks: usize) -> f64 {
        (BLOCK_US - self.target.costs().block_start_us).max(0.0) * blocks as f64
    }

    /// Bursts store straight into their peers' FIFOs, which no network lets them.
    pub fn has_bursts(&self) -> bool {
        self.target.limits().bursts && self.request.topology.domains() == 1
    }

    pub fn has_legs(&self) -> bool {
        has_legs(self.request, self.target)
    }

    pub fn score(&self, program: &Program, method: &str, prediction: &Prediction) -> Score {
        let room = MOST_SCRATCH * program.buffer_chunks();
        let cannot_run = self.has_legs() && program.legs.is_none();
        let standing = if cannot_run || self.request.takes_as_stand_in(method, program) {
            Standing::StandIn
        } else if program.legs.is_none() && u64::from(program.most_scratch_chunks()) > room {
            Standing::Bulky
        } else {
            Standing::Regular
        };
        let &Prediction { time_us, hops, busiest_us } = prediction;
        let link_us = busiest_us * program.protocol.payload();
        let for_method = if method == Sketch::GREEDY_METHOD { GREEDY_SURCHARGE } else { 0.0 };
        let has_two_wires = program.legs.as_ref().is_some_and(|legs| legs.wires() > 1);
        let for_wires = if has_two_wires { WIRE_SURCHARGE } else { 0.0 };
        let surcharge_us = time_us * (for_method + for_wires)
            + self.surcharge_us(time_us, link_us, hops)
            + self.block_surcharge_us(program.most_blocks_on_a_rank());
        Score::new(standing, time_us + surcharge_us)
    }

    /// A plan with no schedule.
    pub fn plan(&self, program: Program, method: &str, prediction: &Prediction) -> Plan {
        let Request { topology, collective, size, .. } = self.request;
        Plan {
            request: self.request.clone(),
            score: self.score(&program, method, prediction),
            program,
            schedule: None,
            layout: Layout::default(),
            method: method.into(),
            predicted_us: prediction.time_us,
            bound_us: self.limit.time_us,
            limited_by: self.limit.limited_by.clone(),
            nccl_us: predict_nccl(topology, collective, *size).map(|nccl| nccl.time_us),
        }
    }

    /// For a program that the verifier has accepted.
    pub fn price(&self, program: Program, method: &str) -> Result<Plan, TargetError> {
        let Request { collective, in_place, .. } = self.request;
        if program.collective != *collective || program.in_place != *in_place {
            return Err(TargetError::OtherRequest);
        }
        if !program.is_plain() && !self.target.limits().bursts {
            return Err(ExportError::NotPlain.into());
        }
        let prediction = self.predict(&program)?;
        Ok(self.plan(program, method, &prediction))
    }
}

/// The plan with this engine's figures for its request.
pub fn reprice(plan: Plan) -> Result<Plan, TargetError> {
    let Plan { request, program, method, schedule, layout, .. } = plan;
    let priced = Pricing::new(&request, target_of(request.runtime)).price(program, &method)?;
    Ok(Plan { schedule, layout, ..priced })
}

/// Verifies and prices a program that was made elsewhere, as a plan that the cache may hold.
pub fn adopt(
    request: &Request,
    program: Program,
    method: &str,
) -> Result<Verified<Plan>, TargetError> {
    verify(&program)?;
    let target = target_of(request.runtime);
    target.accept(&program, request)?;
    prove(Pricing::new(request, target).price(program, method)?)
}

/// Verifies a plan, and demands the two properties that every plan in the cache has.
pub fn prove(plan: Plan) -> Result<Verified<Plan>, TargetError> {
    let plan = verify(plan)?;
    if !plan.properties().keeps_input {
        return Err(TargetError::Lacks("it overwrites its input"));
    }
    if !plan.properties().same_sum_order {
        return Err(TargetError::SumOrder);
    }
    Ok(plan)
}
