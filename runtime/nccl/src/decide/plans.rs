//! Where a plan comes from. One rank picks it, and every rank proves it.

use std::error::Error;

use collsynth_model::{Collective, PlanId, Rank, Request};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_runtime::{Area, Cached, Loaded, Lowered, Operator, averages_in_place, build_digest};
use collsynth_synthesize::{quick_for_job, refit_for_job};
use collsynth_verify::verify;
use serde::{Deserialize, Serialize};

use super::machine::Node;
use super::session::{Session, Stop};
use super::staged::Staged;
use crate::call::Class;

pub enum Offer {
    Plan(Box<Candidate>),
    Nccl(String),
}

/// A proved plan, which all classes of its collective, root and size may race.
pub struct Candidate {
    /// As users know it, and as it is after renumbering and fitting.
    pub id: String,
    pub content: PlanId,
    pub lowered: Lowered,
    pub loaded: Option<std::sync::Arc<Loaded>>,
    averages: bool,
    /// The predicted times of the plan and of NCCL, unless a server has already compared them.
    predicted_us: Option<(f64, f64)>,
}

#[derive(Serialize, Deserialize)]
enum Pick {
    Plan { file: String, id: String, is_staged: bool },
    Nccl(String),
}

impl Candidate {
    /// Why this class need not race.
    pub fn objection(&self, class: &Class, prefer_plans: bool) -> Option<String> {
        if class.operator == Operator::Avg && class.data_type.is_float() && !self.averages {
            return Some("the plan cannot average in place".into());
        }
        let (plan_us, nccl_us) =
            self.predicted_us.filter(|(plan_us, nccl_us)| plan_us > nccl_us && !prefer_plans)?;
        Some(format!("the plan is predicted to be slower: {plan_us:.1} us against {nccl_us:.1}"))
    }
}

/// The ranks take turns as `picker`, which spreads the work of planning.
pub fn offer(
    session: &mut Session,
    machine: &Node,
    class: &Class,
    picker: Rank,
) -> Result<Offer, Stop> {
    let picked = session.hear(picker, || pick(machine, class).map_err(|cause| cause.to_string()));
    let offer = picked.and_then(|picked| match picked {
        Pick::Nccl(reason) => Ok(Offer::Nccl(reason)),
        Pick::Plan { file, id, is_staged } => {
            let proved = prove(machine, class, &file, id, is_staged);
            session
                .confirm(proved.map_err(|cause| format!("a plan was refused: {cause}")))
                .map(|plan| Offer::Plan(plan.into()))
        }
    });
    offer.map_err(Stop::of_class_only)
}

fn collective(machine: &Node, class: &Class) -> Result<Collective, Box<dyn Error>> {
    Ok(Collective::new(class.kind, machine.members.len(), class.root)?)
}

fn pick(machine: &Node, class: &Class) -> Result<Pick, Box<dyn Error>> {
    let (blocks, job_ranks) = (machine.most_blocks, machine.job_ranks());
    let staged = machine
        .staged
        .as_ref()
        .map(|job| job.find(class, &machine.gpu_numbers, job_ranks.as_deref()));
    let staged = staged.transpose()?.flatten();
    let is_staged = staged.is_some();
    let (file, id) = match staged {
        Some(Staged::Nccl(reason)) => return Ok(Pick::Nccl(reason)),
        Some(Staged::Plan(plan, id)) => {
            let fitted = refit_for_job(&plan, blocks)
                .map_err(|cause| format!("a staged plan cannot run in a job: {cause}"))?;
            (encode_plan(&fitted), id)
        }
        None => {
            let request =
                Request::new(machine.topology.clone(), collective(machine, class)?, class.size)?;
            let key = format!("{} {} {blocks}", build_digest(), request.key());
            let quick = || quick_for_job(&request, blocks).map(|plan| encode_plan(&plan));
            let file = Cached::new("plans", &[key.as_bytes()]).get_or_make(quick);
            (file.map_err(|cause| format!("there is no plan: {cause}"))?, None)
        }
    };
    let id = id.unwrap_or_else(|| PlanId::of(&file).to_string());
    Ok(Pick::Plan { file: hex::encode(file), id, is_staged })
}

fn prove(
    machine: &Node,
    class: &Class,
    file: &str,
    id: String,
    is_staged: bool,
) -> Result<Candidate, Box<dyn Error>> {
    let file = hex::decode(file)?;
    let plan = verify(decode_plan(&file)?)?;
    let proved = plan.properties();
    if plan.program.collective != collective(machine, class)? {
        return Err("it is for another collective".into());
    }
    if !(proved.either_placement && proved.keeps_input && proved.same_sum_order) {
        return Err("it is not proved for every way of calling it".into());
    }
    let lowered = Lowered::new(&plan);
    Area::for_job(machine.members.len(), machine.most_blocks).admit(&lowered.needs)?;
    if !lowered.connections.iter().all(|c| machine.are_peers(c.sender.0, c.receiver.0)) {
        return Err("it sends between GPUs that have no link or no peer access".into());
    }
    Ok(Candidate {
        id,
        content: PlanId::of(&file),
        lowered,
        loaded: None,
        averages: averages_in_place(&plan.program),
        predicted_us: plan
            .nccl_us
            .filter(|_| !is_staged)
            .map(|nccl_us| (plan.predicted_us, nccl_us)),
    })
}
