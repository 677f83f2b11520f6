//! Where a plan comes from. Every rank gets and proves it by itself, and then they compare.

use std::error::Error;
use std::sync::Arc;

use collsynth_model::{Plan, PlanId, Program, Rank};
use collsynth_proto::{decode_plan, decode_program, encode_plan, v1};
use collsynth_renumber::{permuted_program, renumbered};
use collsynth_runtime::{
    Cached, Loaded, Lowered, Operator, OwnLeg, OwnLegs, averages_in_place, build_digest, digest,
    legs_can_average,
};
use collsynth_synthesize::{quick_for_job, refit_for_job};
use collsynth_verify::{Verified, verify};
use itertools::Itertools;

use super::budget::Budget;
use super::fleet;
use super::machine::Machine;
use super::memory::Memory;
use super::session::{Session, Stop};
use super::staged::{Staged, StagedPlan};
use crate::call::Class;

pub enum Offer {
    Plan(Box<Candidate>),
    Nccl(String),
}

/// One rank's share of a plan.
pub enum Form<Launch> {
    /// A single launch of our kernel.
    Whole(Launch),
    Legs(OwnLegs<Launch>),
}

impl<Launch> Form<Launch> {
    pub fn launches(&self) -> Vec<&Launch> {
        match self {
            Self::Whole(launch) => vec![launch],
            Self::Legs(legs) => legs.list.iter().flat_map(|leg| &leg.launch).collect(),
        }
    }
}

/// A proved plan, which all classes of its collective, root and size may race.
pub struct Candidate {
    /// As users know it, and as it is after renumbering and fitting.
    pub id: String,
    pub content: String,
    /// Of a plan that was made here, if a server may have banned its program.
    pub marks: Vec<i64>,
    pub runs_in_place: bool,
    stage: Stage,
    averages_floats: bool,
    averages_integers: bool,
    /// The predicted times of the plan and of NCCL, unless a server has already compared them.
    predicted_us: Option<(f64, f64)>,
}

enum Stage {
    Lowered(Form<Lowered>),
    Loaded(Arc<Form<Loaded>>),
}

impl Candidate {
    pub fn held(&self) -> v1::HeldPlan {
        v1::HeldPlan { id: self.id.clone(), marks: self.marks.clone() }
    }

    /// Why this class need not race.
    pub fn objection(&self, class: &Class, prefer_plans: bool) -> Option<String> {
        let averages =
            if class.data_type.is_float() { self.averages_floats } else { self.averages_integers };
        if class.operator == Operator::Avg && !averages {
            return Some("the plan cannot average in place".into());
        }
        let (plan_us, nccl_us) =
            self.predicted_us.filter(|(plan_us, nccl_us)| plan_us > nccl_us && !prefer_plans)?;
        Some(format!("the plan is predicted to be slower: {plan_us:.1} us against {nccl_us:.1}"))
    }

    pub fn load(
        &mut self,
        memory: &mut Memory,
    ) -> Result<Arc<Form<Loaded>>, collsynth_runtime::Error> {
        let loaded = Arc::new(match &self.stage {
            Stage::Loaded(loaded) => return Ok(loaded.clone()),
            Stage::Lowered(Form::Whole(lowered)) => Form::Whole(memory.load(lowered)?),
            Stage::Lowered(Form::Legs(legs)) => Form::Legs(legs.load(|it| memory.load(it))?),
        });
        self.stage = Stage::Loaded(loaded.clone());
        Ok(loaded)
    }
}

/// From the staged job, or else from the server, or else of the ranks' own making.
pub fn offer(
    session: &mut Session,
    machine: &Machine,
    class: &Class,
    staged: Option<&Staged>,
    budget: &mut Budget,
    turn: usize,
) -> Result<Offer, Stop> {
    let offered = if staged.is_none() { fleet::offer(session, machine, class)? } else { None };
    if let Some(offered) = &offered {
        match (agree(session, machine, class, Some(offered), budget, turn), offered) {
            // The server's plan may not suit this job, where one of its own would.
            (Err(Stop::Class(_)) | Ok(Offer::Nccl(_)), Staged::Plan(_)) => {}
            (outcome, _) => return outcome,
        }
    }
    agree(session, machine, class, staged, budget, turn)
}

/// The ranks of a node take turns to plan. The others then find the plan in the cache.
fn agree(
    session: &mut Session,
    machine: &Machine,
    class: &Class,
    staged: Option<&Staged>,
    budget: &mut Budget,
    turn: usize,
) -> Result<Offer, Stop> {
    let neighbours = machine.members.iter().positions(|it| it.node == session.node()).collect_vec();
    let plans = neighbours[turn % neighbours.len()] == session.rank;
    let mut finder = Finder { machine, class, staged, rank: session.rank, budget, plans };
    let first = plans.then(|| finder.find());
    let refusal = first.iter().find_map(|found| match found {
        Err(NoPlan::Meant(reason)) => Some(reason.clone()),
        _ => None,
    });
    if let Some(reason) = session.objection(refusal)? {
        return Ok(Offer::Nccl(reason));
    }
    let own = match first.unwrap_or_else(|| finder.find()) {
        Ok(candidate) => Ok(Ok(candidate)),
        Err(NoPlan::Meant(reason)) => Ok(Err(reason)),
        Err(NoPlan::Trouble(cause)) => Err(cause),
    };
    let told = own
        .as_ref()
        .map(|found| found.as_ref().map(|it| it.content.clone()).map_err(String::clone));
    let told = session.share(told).map_err(Stop::of_class_only)?;
    match (told.into_iter().collect::<Result<Vec<_>, _>>(), own) {
        (Err(reason), _) => Ok(Offer::Nccl(reason)),
        (Ok(all), Ok(Ok(candidate))) if all.iter().all_equal() => Ok(Offer::Plan(candidate.into())),
        _ => Err(Stop::Class("the ranks have different plans".into())),
    }
}

enum NoPlan {
    /// This needs no warning.
    Meant(String),
    Trouble(String),
}

fn trouble<E: std::fmt::Display>(what: &str) -> impl Fn(E) -> NoPlan {
    move |cause| NoPlan::Trouble(format!("{what}: {cause}"))
}

struct Finder<'a> {
    machine: &'a Machine,
    class: &'a Class,
    staged: Option<&'a Staged>,
    rank: Rank,
    budget: &'a mut Budget,
    /// Whether it is this rank's turn.
    plans: bool,
}

impl Finder<'_> {
    fn find(&mut self) -> Result<Candidate, NoPlan> {
        match self.staged {
            Some(Staged::Nccl(reason)) => Err(NoPlan::Meant(reason.clone())),
            Some(Staged::Plan(staged) | Staged::Tied(staged, _)) => {
                let candidate = self.staged(staged)?;
                Ok(Candidate { id: staged.id.clone().unwrap_or(candidate.id), ..candidate })
            }
            None => self.made_here(),
        }
    }

    fn made_here(&mut self) -> Result<Candidate, NoPlan> {
        let topology = self.machine.topology.as_ref().map_err(|why| NoPlan::Meant(why.clone()))?;
        if self.plans {
            self.budget.plan(topology.gpus()).map_err(NoPlan::Meant)?;
        }
        let blocks = self.machine.most_blocks;
        let request = self.machine.request(self.class).map_err(trouble("there is no plan"))?;
        let key = format!("{} {} {blocks}", build_digest(), request.key());
        let quick = || quick_for_job(&request, blocks).map(|plan| encode_plan(&plan));
        let file = Cached::new("plans", &[key.as_bytes()]).get_or_make(quick);
        let file = file.map_err(trouble("there is no plan"))?;
        self.budget.read(file.len() as u64).map_err(NoPlan::Meant)?;
        let plan = decode_plan(&file).map_err(trouble(REFUSED))?;
        let marks = if self.machine.members[0].has_agent { plan.marks() } else { Vec::new() };
        let marks = marks.into_iter().map(u64::cast_signed).collect();
        let Plan { program, predicted_us, nccl_us, .. } = plan;
        let candidate = self.prove(program, PlanId::of(&file).to_string())?;
        Ok(Candidate {
            predicted_us: nccl_us.map(|nccl_us| (predicted_us, nccl_us)),
            marks,
            ..candidate
        })
    }

    fn staged(&mut self, staged: &StagedPlan) -> Result<Candidate, NoPlan> {
        let unusable = format!("the staged plan {} cannot be used", staged.name);
        self.budget.read(staged.bytes()).map_err(NoPlan::Meant)?;
        let file = staged.read().map_err(trouble(&unusable))?;
        let mut program = decode_program(&file).map_err(trouble(&unusable))?;
        let (blocks, new_rank) = (self.machine.most_blocks, &staged.new_rank);
        if let (Some(legs), false) = (&mut program.legs, program.in_place) {
            drop(file);
            // Legs are right with any number of lanes.
            legs.lanes = legs.lanes.min(blocks as u32);
            if !new_rank.is_sorted() {
                self.budget.prove(&program).map_err(NoPlan::Meant)?;
                program = permuted(program, new_rank).map_err(trouble(&unusable))?;
            }
            let content = digest(&[format!("{} {new_rank:?} {blocks}", staged.name).as_bytes()]);
            return self.prove(program, content);
        }
        if self.machine.groups > 1 {
            return Err(NoPlan::Trouble(format!("{unusable}: it has no legs")));
        }
        let admitted = Budget::admit_planning(new_rank.len(), self.machine.nodes);
        admitted.and_then(|()| self.budget.plan(new_rank.len())).map_err(NoPlan::Meant)?;
        let plan = decode_plan(&file).map_err(trouble(&unusable))?;
        let plan = renumbered(plan, new_rank).map_err(trouble(&unusable))?;
        let plan =
            refit_for_job(&plan, blocks).map_err(trouble("a staged plan cannot run in a job"))?;
        let content = PlanId::of(&encode_plan(&plan)).to_string();
        self.prove(plan.into_inner().program, content)
    }

    fn prove(&mut self, program: Program, content: String) -> Result<Candidate, NoPlan> {
        self.budget.prove(&program).map_err(NoPlan::Meant)?;
        let program = verify(program).map_err(trouble(REFUSED))?;
        let form = self.lower(&program).map_err(trouble(REFUSED))?;
        let legs_average = program.legs.as_ref().map(legs_can_average);
        Ok(Candidate {
            id: content.clone(),
            content,
            marks: Vec::new(),
            runs_in_place: !program.is_never_called_in_place(),
            stage: Stage::Lowered(form),
            averages_floats: legs_average.unwrap_or_else(|| averages_in_place(&program)),
            averages_integers: legs_average.unwrap_or(true),
            predicted_us: None,
        })
    }

    fn lower(&self, program: &Verified<Program>) -> Result<Form<Lowered>, Box<dyn Error>> {
        let Self { machine, rank, .. } = *self;
        let (proved, has_legs) = (program.properties(), program.legs.is_some());
        if program.collective != machine.collective(self.class)? {
            return Err("it is for another collective".into());
        }
        if !((proved.either_placement || program.is_never_called_in_place())
            && proved.keeps_input
            && proved.same_sum_order)
        {
            return Err("it is not proved for every way of calling it".into());
        }
        let form = if has_legs {
            Form::Legs(OwnLegs::new(program, rank, &machine.domain, &machine.area())?)
        } else {
            let lowered = Lowered::new(program);
            machine.area().admit(&lowered.needs)?;
            Form::Whole(lowered)
        };
        // A wire has the ranks of one group.
        let group = program.collective.group_of(rank);
        let leaves_group = |leg: &OwnLeg<_>| {
            leg.rail.is_some() && machine.groups > 1
                || leg.messages.iter().any(|it| !group.contains(&it.peer))
        };
        if matches!(&form, Form::Legs(legs) if legs.list.iter().any(leaves_group)) {
            return Err("it crosses the network between groups".into());
        }
        // Each rank checks its own connections.
        let connections = form.launches().into_iter().flat_map(|launch| &launch.connections);
        let ends =
            connections.flat_map(|it| [(it.sender.0, it.receiver.0), (it.receiver.0, it.sender.0)]);
        if ends.filter(|&(own, _)| own == rank).any(|(_, peer)| !machine.peers.contains(&peer)) {
            return Err("it sends between GPUs that have no link or no peer access".into());
        }
        Ok(form)
    }
}

const REFUSED: &str = "a plan was refused";

fn permuted(program: Program, new_rank: &[Rank]) -> Result<Program, Box<dyn Error>> {
    let program = verify(program)?;
    let permuted =
        (program.ranks.len() == new_rank.len()).then(|| permuted_program(&program, new_rank));
    Ok(permuted.flatten().ok_or("it cannot be put in the order of the communicator's ranks")?)
}
