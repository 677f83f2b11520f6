//! `show`: what a program does, and how fast it is predicted to be.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use collsynth_model::{Plan, PlanId, Rank, Request, Runtime, parse_size};
use collsynth_report::ProgramPage;
use collsynth_target::{Pricing, target_of};
use serde_json::json;

use super::check::{prove, say_wrong, what_is_proved};
use super::listing::{program_facts, program_json, write_listing};
use super::source::{Source, SourceArguments};
use super::summary::{
    Facts, collective_json, describe_collective, extend, plan_facts, plan_summary_json,
    print_facts, print_plan_summary, time_facts,
};
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, takes_stdout, write_file, write_stdout};
use crate::topology::OptionalTopology;

#[derive(clap::Args)]
pub struct Arguments {
    /// List these ranks in full, such as 0,3
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    rank: Vec<Rank>,
    /// List every rank in full
    #[arg(long, conflicts_with = "rank")]
    full: bool,
    /// Also write a page with the predicted load of each link and timeline of each thread block
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Price the program at this size, such as 64M [default: a plan's own]
    #[arg(short, long, value_parser = parse_size)]
    size: Option<u64>,
    /// Price it for agent, msccl, azure or rccl [default: a plan's own, or msccl]
    #[arg(long, value_name = "NAME")]
    runtime: Option<Runtime>,
    #[command(flatten)]
    source: SourceArguments,
    #[command(flatten)]
    topology: OptionalTopology,
}

pub fn run(arguments: &Arguments, json: bool) -> Outcome {
    let source = match arguments.source.load()? {
        Ok(source) if arguments.runtime.is_some_and(Runtime::reads_xml) => {
            source.into_plain(arguments.runtime)?
        }
        Ok(source) => source,
        Err(wrong) => return Ok(say_wrong(&wrong, json)),
    };
    let program = source.programs()[0];
    let ranks = arguments.listed_ranks(program.ranks.len())?;
    let list = || write_stdout(|out| write_listing(out, program, &ranks)).could_not_finish();
    let proof = match prove(&source)? {
        Ok(proof) => proof,
        Err(wrong) if json => return Ok(say_wrong(&wrong, json)),
        // The listing is what one needs to find the fault.
        Err(wrong) => {
            print_facts(&[heading(&source), program_facts(program)].concat());
            list()?;
            println!();
            return Ok(say_wrong(&wrong, json));
        }
    };
    let repriced = arguments.reprice(&source)?;
    let (id, plan) = match &source {
        Source::Plan { id, plan } => (Some(*id), repriced.as_ref().or(Some(plan))),
        _ => (None, repriced.as_ref()),
    };
    if let (Some(path), Some(plan)) = (&arguments.html, plan) {
        write_page(path, id, plan)?;
    }
    if takes_stdout([&arguments.html]) {
        return Ok(Answer::Done);
    }
    if json {
        let mut result = plan.map_or(collective_json(program), |plan| plan_summary_json(id, plan));
        extend(&mut result, json!({ "program": program_json(program, proof.longest_chain()) }));
        extend(&mut result, proof.to_json(&source));
        print_json(&result);
    } else {
        let mut facts = program_facts(program);
        facts.push(("longest chain", proof.longest_chain().to_string()));
        facts.push(("verified", what_is_proved(&source).into()));
        match plan {
            Some(plan) => {
                print_plan_summary(id, plan);
                println!();
                print_facts(&facts);
            }
            None => print_facts(&[heading(&source), facts].concat()),
        }
        list()?;
    }
    proof.print_warnings();
    Ok(Answer::Done)
}

fn heading(source: &Source) -> Facts {
    let programs = source.programs();
    vec![
        ("name", source.name()),
        ("collective", describe_collective(&programs)),
        ("ranks", programs[0].ranks.len().to_string()),
    ]
}

impl Arguments {
    fn listed_ranks(&self, ranks: usize) -> Result<Vec<Rank>, Failure> {
        if let Some(rank) = self.rank.iter().find(|&&rank| rank >= ranks) {
            return Err(anyhow!("--rank {rank} is out of range: the program has {ranks} ranks"))
                .bad_input();
        }
        Ok(if self.full { (0..ranks).collect() } else { self.rank.clone() })
    }

    /// The program, priced as the flags ask. `None` if they ask for nothing that the file lacks.
    fn reprice(&self, source: &Source) -> Result<Option<Plan>, Failure> {
        let needs_a_price = self.html.is_some() && !matches!(source, Source::Plan { .. });
        if self.topology.0.is_none()
            && self.size.is_none()
            && self.runtime.is_none()
            && !needs_a_price
        {
            return Ok(None);
        }
        let (own_size, own_runtime) = match source {
            Source::Plan { plan, .. } => (Some(plan.request.size), plan.request.runtime),
            _ => (None, Runtime::Msccl),
        };
        let missing = |what| Failure::BadInput(anyhow!("to price this program, give {what}"));
        let topology = match &self.topology.0 {
            Some(arguments) => arguments.load()?,
            None => source.topology().ok_or_else(|| missing("a topology with -t"))?.clone(),
        };
        let size = self.size.or(own_size).ok_or_else(|| missing("a size with -s"))?;
        if !source.has_definition() {
            return Err(missing("its collective with --collective"));
        }
        let program = source.programs()[0];
        let request = Request {
            size,
            in_place: program.in_place,
            runtime: self.runtime.unwrap_or(own_runtime),
            ..Request::new(topology, program.collective.clone(), size).bad_input()?
        };
        let plan = Pricing::new(&request, target_of(request.runtime))
            .price(program.clone(), &source.name());
        plan.map(Some).bad_input()
    }
}

fn write_page(path: &Path, id: Option<PlanId>, plan: &Plan) -> Result<(), Failure> {
    let Plan { program, request, .. } = plan;
    let page = ProgramPage {
        title: &format!("{} on {} ranks", program.collective.name(), program.ranks.len()),
        facts: &[plan_facts(id, plan), time_facts(plan), program_facts(program)].concat(),
        program,
        topology: &request.topology,
        size: request.size,
        runtime: request.runtime,
    };
    write_file(path, page.to_html().bad_input()?.as_bytes())
}
