//! `check`: is this program right?

use collsynth_formats::msccl_xml::largest_unsplit_size;
use collsynth_model::{Program, Rank, Topology, format_size};
use collsynth_verify::{Fault, Properties, Verified, longest_chain, verify};
use itertools::Itertools;
use serde_json::{Value, json};

use super::source::{Source, SourceArguments, Wrong};
use super::summary::{collective_json, describe_collective, extend, placement};
use crate::failure::{Answer, Blame, Failure, Outcome};
use crate::output::{print_json, spinner};

/// What holds of every program of a source.
pub struct Proof<'a> {
    programs: Vec<Verified<&'a Program>>,
    warnings: Vec<String>,
}

pub fn run(arguments: &SourceArguments, json: bool) -> Outcome {
    let source = match arguments.load()? {
        Ok(source) => source,
        Err(wrong) => return Ok(say_wrong(&wrong, json)),
    };
    let proof = match prove(&source)? {
        Ok(proof) => proof,
        Err(wrong) => return Ok(say_wrong(&wrong, json)),
    };
    let programs = source.programs();
    if json {
        let mut result = proof.to_json(&source);
        extend(&mut result, collective_json(programs[0]));
        print_json(&result);
    } else {
        let ranks = programs[0].ranks.len();
        let ranks = format!("{ranks} rank{}", if ranks == 1 { "" } else { "s" });
        println!("ok: {}, on {ranks}: {}", describe_collective(&programs), what_is_proved(&source));
    }
    proof.print_warnings();
    Ok(Answer::Done)
}

pub fn what_is_proved(source: &Source) -> &'static str {
    match source.has_definition() {
        true => "right results, no race, no deadlock, no access out of bounds",
        false => "no race, no deadlock, no access out of bounds; results not checked",
    }
}

impl Wrong {
    pub fn to_json(&self) -> Value {
        json!({ "ok": false, "reason": self.0 })
    }
}

pub fn say_wrong(wrong: &Wrong, json: bool) -> Answer {
    if json {
        print_json(&wrong.to_json());
    } else {
        println!("not ok: {}", wrong.0);
    }
    Answer::No
}

/// A program that is too large to verify is not thereby wrong.
pub fn verified<T: AsRef<Program>>(value: T) -> Result<Result<Verified<T>, Fault>, Failure> {
    let _spinner = spinner("verifying".into());
    match verify(value) {
        Err(fault @ Fault::TooLarge { .. }) => Err(fault).could_not_finish(),
        verdict => Ok(verdict),
    }
}

pub fn prove(source: &Source) -> Result<Result<Proof<'_>, Wrong>, Failure> {
    let mut proof = Proof { programs: Vec::new(), warnings: Vec::new() };
    for program in source.programs() {
        let proved = match verified(program)? {
            Ok(proved) => proved,
            Err(fault) => return Ok(Err(explain(source, program, &fault))),
        };
        if let Some((from, to)) = source.topology().and_then(|topology| unrouted(program, topology))
        {
            let reason =
                format!("rank {from} sends to rank {to}, and its topology has no such route");
            return Ok(Err(Wrong(reason)));
        }
        proof.warnings.extend(property_warnings(program, proved.properties()));
        proof.programs.push(proved);
    }
    if let Source::Xml(imported) = source {
        proof.warnings.extend(imported.obstacles.iter().map(ToString::to_string));
    }
    if !source.has_definition() {
        proof.warnings.push(
            "the collective is custom, so its results are not checked: name it with --collective"
                .into(),
        );
    }
    proof.warnings = proof.warnings.into_iter().unique().collect();
    Ok(Ok(proof))
}

pub fn explain(source: &Source, program: &Program, fault: &Fault) -> Wrong {
    let mut reason = fault.to_string();
    if source.programs().len() > 1 {
        reason = format!("{}: {reason}", placement(program));
    }
    if let (
        Source::Xml(_),
        Fault::OutOfBounds { place, slot, .. } | Fault::Unwritten { place, slot, .. },
    ) = (source, fault)
    {
        let step = &program.ranks[place.rank].blocks[place.block].steps[place.step];
        if step.op.receives() && step.op.reads_source() && step.source == *slot {
            reason += " (the source of rrc, rrs and rrcs is local, and msccl-tools can put the sender's address there)";
        }
    }
    Wrong(reason)
}

fn unrouted(program: &Program, topology: &Topology) -> Option<(Rank, Rank)> {
    program.pairs().find(|&(from, to)| topology.route(from, to).is_none())
}

fn property_warnings(program: &Program, properties: Properties) -> Vec<String> {
    let mut warnings = Vec::new();
    if !properties.keeps_input {
        warnings.push("the program is out of place, but overwrites its input".into());
    }
    if !properties.same_sum_order {
        warnings.push(
            "ranks add in different orders, so their floating-point results may differ".into(),
        );
    }
    if !properties.survives_splitting {
        warnings.push(format!(
            "the program can deadlock when steps are split, as MSCCL runtimes may do above {}",
            format_size(largest_unsplit_size(program))
        ));
    }
    warnings
}

impl Proof<'_> {
    pub fn longest_chain(&self) -> u32 {
        self.programs.iter().map(longest_chain).max().unwrap_or(0)
    }

    pub fn to_json(&self, source: &Source) -> Value {
        let all = |property: fn(Properties) -> bool| {
            self.programs.iter().map(Verified::properties).all(property)
        };
        json!({
            "ok": true,
            "results_checked": source.has_definition(),
            "keeps_input": all(|properties| properties.keeps_input),
            "same_sum_order": all(|properties| properties.same_sum_order),
            "survives_splitting": all(|properties| properties.survives_splitting),
            "either_placement": all(|properties| properties.either_placement),
            "warnings": self.warnings,
        })
    }

    pub fn print_warnings(&self) {
        self.warnings.iter().for_each(|text| eprintln!("warning: {text}"));
    }
}
