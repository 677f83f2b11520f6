//! One plan, from the search here or from a server.

use std::time::Duration;

use collsynth_model::{Plan, PlanId, Request, format_size};
use collsynth_proto::{decode_plan, encode_plan};
use collsynth_synthesize::{SynthesisError, Trace};
use collsynth_verify::{Verified, verify};

use super::arguments::Arguments;
use crate::failure::{Blame, Failure};
use crate::inspect::plan_summary_json;
use crate::output::{format_time, spinner};
use crate::remote::Summary;

/// A plan, with its file.
pub struct Found {
    pub plan: Verified<Plan>,
    pub file: Vec<u8>,
    pub cached: bool,
    /// With `--explain`, what the search has tried.
    pub trace: Vec<String>,
}

impl Found {
    pub fn id(&self) -> PlanId {
        PlanId::of(&self.file)
    }

    pub fn json(&self) -> serde_json::Value {
        let mut summary = plan_summary_json(Some(self.id()), &self.plan);
        summary["cached"] = self.cached.into();
        if !self.trace.is_empty() {
            summary["search"] = self.trace.clone().into();
        }
        summary
    }
}

impl AsRef<Plan> for Found {
    fn as_ref(&self) -> &Plan {
        &self.plan
    }
}

pub fn warn_of_stand_ins<'a>(found: impl IntoIterator<Item = &'a Found>) {
    if found.into_iter().any(|found| found.plan.is_stand_in()) {
        eprintln!("warning: the method that was asked for has no plan yet: raise --budget");
    }
}

fn blame(error: SynthesisError) -> Failure {
    match error.is_bad_request() {
        true => Failure::BadInput(error.into()),
        false => Failure::CouldNotFinish(error.into()),
    }
}

pub fn find(request: &Request, budget: Duration, arguments: &Arguments) -> Result<Found, Failure> {
    let server = &arguments.server;
    let task = format!("planning {} for {}", request.collective.name(), format_size(request.size));
    let progress = spinner(task.clone());
    let report = |method: &str, us: f64| {
        progress
            .set_message(format!("{task}: best so far {} predicted, by {method}", format_time(us)));
    };
    if server.is_set() {
        let answered =
            server.shared_plan(request, budget, |plan| report(&plan.method, plan.predicted_us))?;
        let file = server.fetch_plan(&answered.id.to_string())?;
        let Summary { predicted_us, bound_us, limited_by, nccl_us, .. } = answered.summary;
        let stored = decode_plan(&file).could_not_finish()?;
        let plan = Plan { predicted_us, bound_us, limited_by, nccl_us, ..stored };
        let plan = verify(plan).could_not_finish()?;
        return Ok(Found { plan, file, cached: answered.cached, trace: Vec::new() });
    }
    let (first, quick) = collsynth_solve::quick(request).map_err(blame)?;
    report(&first.method, first.predicted_us);
    let mut better = None;
    let deep = collsynth_solve::deep(&first, budget, &mut |plan| {
        report(&plan.method, plan.predicted_us);
        better = Some(plan);
    });
    for fault in &deep.faults {
        progress.suspend(|| eprintln!("warning: the search met a bug in collsynth: {fault}"));
    }
    let plan = better.unwrap_or(first);
    let size = format_size(request.size);
    let stages = [("quick", quick), ("deep", deep)].into_iter().filter(|_| arguments.explain);
    let trace = stages.flat_map(|(stage, Trace { lines, ending, .. })| {
        let lines = lines.into_iter().map(|line| format!("  {line}"));
        let title = format!("The {stage} stage for {size}, with predicted times:");
        std::iter::once(title).chain(lines).chain([format!("  It ended because {ending}.")])
    });
    Ok(Found { file: encode_plan(&plan), plan, cached: false, trace: trace.collect() })
}
