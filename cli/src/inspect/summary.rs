//! How good a plan is: the one table, and the one JSON object, of every command that prints a plan.

use collsynth_model::{
    NO_PEER_ACCESS, Plan, PlanId, Program, Request, Runtime, Verdict, format_size,
};
use collsynth_simulate::{Costs, predict_nccl, sums_in_switches};
use collsynth_target::target_of;
use serde_json::{Value, json};

use crate::output::{format_time, print_table};

/// Labelled values, for a table or a page.
pub type Facts = Vec<(&'static str, String)>;

/// `id` is `None` for a program that was priced but has no plan file.
pub fn print_plan_summary(id: Option<PlanId>, plan: &Plan) {
    print_facts(&plan_facts(id, plan));
    println!();
    let rows = times(plan)
        .into_iter()
        .map(|(name, us, remark)| vec![name.to_owned(), format_time(us), algbw(plan, us), remark]);
    print_table(&["", "predicted time", "algbw", ""], rows);
    println!();
    remarks(plan).iter().for_each(|sentence| println!("{sentence}"));
    nccl_assumption(plan).inspect(|sentence| eprintln!("assumed: {sentence}"));
}

/// The verdict, how sure it is, and what else a reader of the times must know.
fn remarks(plan: &Plan) -> Vec<String> {
    let Request { topology, collective, runtime, .. } = &plan.request;
    let ratio = plan.nccl_us.map(|nccl_us| nccl_us / plan.predicted_us);
    let verdict = match (plan.verdict(), ratio) {
        (Verdict::CannotRun, _) => Some(format!("use NCCL: {NO_PEER_ACCESS}")),
        (_, None) => None,
        (Verdict::NcclIsFaster, Some(ratio)) => Some(format!(
            "use NCCL: it is predicted to be {:.2} times as fast as this plan",
            ratio.recip()
        )),
        (Verdict::TooCloseToCall, _) => Some(
            "use NCCL: the difference between it and this plan lies within the model's error"
                .into(),
        ),
        (Verdict::PlanIsFaster, Some(ratio)) => {
            Some(format!("the plan is predicted to be {ratio:.2} times as fast as NCCL"))
        }
    };
    let certainty = ratio.map(|_| {
        format!(
            "The margin for error is {:.0}%: nine in ten published times of NCCL lie that near to \
             the model, at such sizes, for {}.",
            100.0 * plan.request.margin(),
            plan.request.least_sure_kind()
        )
    });
    let in_switches = sums_in_switches(topology, collective.kind()).then(|| {
        "The bound is for sums made by GPUs. NCCL can beat it by summing in the NVSwitches.".into()
    });
    let has_racks = *runtime == Runtime::Agent && topology.domains() < topology.nodes();
    let in_jobs = has_racks.then(|| {
        "In a job, NVLink between nodes needs NCCL 2.29.7 or later, whose windows map the memory.".into()
    });
    [verdict, certainty, in_switches, in_jobs].into_iter().flatten().collect()
}

/// Links that only NCCL is credited with can put it below the bound.
fn nccl_assumption(plan: &Plan) -> Option<String> {
    let Request { topology, collective, size, .. } = &plan.request;
    plan.use_nccl().then(|| predict_nccl(topology, collective, *size)?.assumption)?
}

pub fn plan_summary_json(id: Option<PlanId>, plan: &Plan) -> Value {
    let request = &plan.request;
    let mut summary = json!({ "id": id.map(|id| id.to_string()) });
    extend(&mut summary, collective_json(&plan.program));
    let costs =
        Costs::new(target_of(request.runtime).costs(), &request.topology, plan.program.protocol);
    let priced = json!({
        "size": request.size,
        "runtime": request.runtime.name(),
        "method": plan.method,
        "predicted_us": plan.predicted_us,
        "launch_us": costs.host_launch_us(),
        "bound_us": plan.bound_us,
        "limited_by": plan.limited_by,
        "nccl_us": plan.nccl_us,
        "use_nccl": plan.use_nccl(),
        "verdict": plan.verdict().name(),
        "margin": request.margin(),
        "remarks": remarks(plan),
        "nccl_assumption": nccl_assumption(plan),
    });
    extend(&mut summary, priced);
    summary
}

pub fn collective_json(program: &Program) -> Value {
    let collective = &program.collective;
    json!({
        "collective": collective.name(),
        "root": collective.kind().has_root().then(|| collective.root()),
        "in_place": program.in_place,
        "ranks": collective.ranks(),
    })
}

/// Adds the fields of one JSON object to another.
pub fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

pub fn print_facts(facts: &Facts) {
    print_table(&[], facts.iter().map(|(label, value)| vec![label.to_string(), value.clone()]));
}

pub fn plan_facts(id: Option<PlanId>, plan: &Plan) -> Facts {
    let mut facts = Facts::from_iter(id.map(|id| ("id", id.to_string())));
    facts.extend([
        ("collective", describe_collective(&[&plan.program])),
        ("ranks", plan.program.collective.ranks().to_string()),
        ("size", format_size(plan.request.size)),
        ("runtime", plan.request.runtime.to_string()),
        ("method", on_one_line(&plan.method)),
    ]);
    facts
}

pub fn time_facts(plan: &Plan) -> Facts {
    let fact = |(name, us, remark): (_, f64, String)| {
        let figures = format!("{} predicted, {}; {remark}", format_time(us), algbw(plan, us));
        (name, figures.trim_end_matches("; ").to_owned())
    };
    times(plan).into_iter().map(fact).collect()
}

/// The programs differ only in their placement.
pub fn describe_collective(programs: &[&Program]) -> String {
    let collective = &programs[0].collective;
    let root = match collective.kind().has_root() {
        true => format!(" with root {}", collective.root()),
        false => String::new(),
    };
    let placements: Vec<_> = programs.iter().map(|program| placement(program)).collect();
    format!("{}{root}, {}", on_one_line(collective.name()), placements.join(" and "))
}

pub fn placement(program: &Program) -> &'static str {
    if program.in_place { "in place" } else { "out of place" }
}

/// Text from a file, without the control characters that a terminal would obey.
pub fn on_one_line(text: &str) -> String {
    text.replace(char::is_control, "\u{fffd}")
}

fn times(plan: &Plan) -> Vec<(&'static str, f64, String)> {
    let gap = match plan.predicted_us / plan.bound_us {
        ratio if !ratio.is_finite() => String::new(),
        ratio @ ..2.0 => format!("{:.1}% above the bound", (ratio - 1.0) * 100.0),
        ratio => format!("{ratio:.1} times the bound"),
    };
    let mut rows = vec![
        ("plan", plan.predicted_us, gap),
        ("model's bound", plan.bound_us, format!("limited by {}", on_one_line(&plan.limited_by))),
    ];
    rows.extend(plan.nccl_us.map(|us| {
        let ratio = us / plan.predicted_us;
        let remark = format!("{ratio:.2} times the plan's time");
        ("NCCL", us, if ratio.is_finite() { remark } else { String::new() })
    }));
    rows
}

fn algbw(plan: &Plan, us: f64) -> String {
    match plan.request.size as f64 / us / 1e3 {
        rate if !rate.is_finite() => "-".into(),
        rate @ ..10.0 => format!("{rate:.3} GB/s"),
        rate => format!("{rate:.1} GB/s"),
    }
}
