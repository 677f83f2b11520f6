//! `collsynth-agent selftest`: the one command that checks a machine.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, anyhow};
use collsynth_agent::Device;
use collsynth_agent::selftest::job::{self, Nccl, Route, Times};
use collsynth_agent::selftest::{self, Check};
use collsynth_model::format_size;
use serde_json::json;

use crate::speed::{Speed, check_output};
use crate::{DeviceName, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// The NCCL to check the library against [default: the one that is installed, or else the one
    /// in the wheels of python3]
    #[arg(long, value_name = "FILE")]
    nccl: Option<PathBuf>,
    /// Run only a part of the suite
    #[arg(long, value_enum)]
    only: Option<Part>,
    /// Write the kernel's measured costs, for use with --calibration
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The kernel's results and speed, within this process
    Kernel,
    /// The kernel's speed alone: its benchmarks and its costs
    Speed,
    /// The library in front of NCCL, with a process for each rank
    Library,
}

pub fn run(arguments: &Arguments, device_name: DeviceName, json: bool) -> Result<(), Failure> {
    if arguments.output.is_some() && arguments.only == Some(Part::Library) {
        return Err(Failure::BadInput(anyhow!("--only library measures no costs for -o to write")));
    }
    let (device, start) = (device_name.open()?, Instant::now());
    if let Some(path) = &arguments.output {
        check_output(path, &device).context("-o").map_err(Failure::BadInput)?;
    }
    // This comes first, since NVRTC is also looked for beside a wheel's NCCL that is loaded.
    let nccl = nccl(arguments, &device)?;
    let description = device.describe_machine();
    // With --json, the lines are progress.
    let say = |line: String| if json { eprintln!("{line}") } else { println!("{line}") };
    say(format!("Measured on {description}"));
    let noun = if device.is_gpu() { "GPU" } else { "stand-in GPU" };
    let mut checks = Vec::new();
    let mut report = |check| {
        say(check_line(&check, noun));
        checks.push(check);
    };

    if matches!(arguments.only, None | Some(Part::Kernel)) {
        selftest::check_all(&device, &mut report)?;
    }
    let skipped = match arguments.only {
        Some(Part::Kernel) => Some("--only kernel was given".into()),
        Some(Part::Speed) => Some("--only speed was given".into()),
        Some(Part::Library) | None => None,
    };
    let nccl = skipped.as_ref().map_or(nccl.as_ref(), Err);
    let library = match nccl {
        Ok(nccl) => {
            say(format!("The library runs in front of {}", nccl_name(nccl)));
            let races = job::check_all(&device, nccl, report)?;
            races.iter().map(race_line).for_each(say);
            json!({ "skipped": null, "nccl": nccl_name(nccl), "races": races })
        }
        Err(reason) => {
            say(format!("SKIPPED the library's checks: {reason}"));
            json!({ "skipped": reason, "nccl": null, "races": [] })
        }
    };

    let failed = checks.iter().filter(|check| check.failure.is_some()).count();
    // A kernel that is wrong has no speed worth knowing. One that cannot be timed has a report.
    let mut speed = Speed::default();
    let outcome = if failed > 0 {
        Err(Failure::Wrong(anyhow!("{failed} of {} checks failed", checks.len())))
    } else if arguments.only == Some(Part::Library) {
        Ok(())
    } else {
        speed.measure(&device, arguments.output.as_deref(), say)
    };
    let (ok, seconds) = (outcome.is_ok(), start.elapsed().as_secs_f64());
    if json {
        let result = json!({
            "ok": ok,
            "device": device_name.name(),
            "description": description,
            "duration_us": seconds * 1e6,
            "checks": checks,
            "benchmark": speed.benchmark,
            "costs": speed.costs,
            "library": library,
        });
        println!("{result:#}");
    } else if ok && nccl.is_ok() && arguments.only.is_none() {
        println!("All checks passed, in {seconds:.1} s.");
    } else if ok {
        let part = match arguments.only {
            Some(Part::Kernel) | None => "kernel's",
            Some(Part::Speed) => "benchmarks'",
            Some(Part::Library) => "library's",
        };
        println!("The {part} checks passed, in {seconds:.1} s. The others did not run.");
    }
    outcome
}

/// One process of the library's checks.
pub fn run_rank(nccl: &Path) -> Result<(), Failure> {
    job::follow_orders(nccl).map_err(Failure::CouldNotFinish)
}

/// The NCCL for the library's checks, or why those are skipped.
fn nccl(arguments: &Arguments, device: &Device) -> Result<Result<Nccl, String>, Failure> {
    let found = match &arguments.nccl {
        _ if !device.is_gpu() => Err("they need a GPU".into()),
        Some(file) => {
            let named = std::path::absolute(file).map_err(Into::into).and_then(|f| Nccl::open(&f));
            Ok(named.context("--nccl").map_err(Failure::BadInput)?)
        }
        None => Nccl::find().map_err(|error| format!("{error:#}. --nccl can name one")),
    };
    match (arguments.only, found) {
        (Some(Part::Library), Err(reason)) => {
            Err(Failure::CouldNotFinish(anyhow!("the library's checks cannot run: {reason}")))
        }
        (_, found) => Ok(found),
    }
}

fn nccl_name(Nccl { file, version, .. }: &Nccl) -> String {
    let (major, minor, patch) = (version / 10_000, version / 100 % 100, version % 100);
    format!("NCCL {major}.{minor}.{patch} ({})", file.display())
}

fn race_line(Route { collective, max_size, reason, times, .. }: &Route) -> String {
    let measured = times.as_ref().map_or("no race".into(), |Times { plan_us, nccl_us }| {
        format!("the plan takes {plan_us:.1} us and NCCL {nccl_us:.1}")
    });
    let route = reason.as_ref().map_or("the plan".into(), |reason| format!("NCCL: {reason}"));
    format!("Race of {collective} of {}: {measured}. It runs on {route}", format_size(*max_size))
}

fn check_line(check: &Check, noun: &str) -> String {
    let Check { name, ranks, gpus, runs, seconds, failure } = check;
    let (verdict, reason) = match failure {
        None => ("ok", String::new()),
        Some(reason) => ("FAILED", format!("\n        {reason}")),
    };
    let place = format!("{ranks} ranks on {gpus} {noun}{}", if *gpus == 1 { "" } else { "s" });
    format!("{verdict:6}  {name:35}  {place:26}  runs: {runs:<3}  {seconds:5.1} s{reason}")
}
