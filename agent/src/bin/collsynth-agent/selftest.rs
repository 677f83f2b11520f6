//! `collsynth-agent selftest`: the one command that checks a machine.

use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, anyhow};
use collsynth_agent::Device;
use collsynth_agent::selftest::job::{self, Nccl, Route, Times};
use collsynth_agent::selftest::{self, Benchmark, Check};
use collsynth_model::format_size;
use serde_json::json;

use crate::{DeviceName, Failure};

#[derive(clap::Args)]
pub struct Arguments {
    /// The NCCL to check the library against [default: the one that is installed, or else the one
    /// in the wheels of python3]
    #[arg(long, value_name = "FILE")]
    nccl: Option<PathBuf>,
    /// Run only one half of the suite
    #[arg(long, value_enum)]
    only: Option<Half>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Half {
    /// The kernel's results and speed, within this process
    Kernel,
    /// The library in front of NCCL, with a process for each rank
    Library,
}

pub fn run(arguments: &Arguments, device: DeviceName, json: bool) -> Result<(), Failure> {
    let (device, start) = (device.open()?, Instant::now());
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

    let has_kernel_half = arguments.only != Some(Half::Library);
    if has_kernel_half {
        selftest::check_all(&device, &mut report)?;
    }
    let skipped = (arguments.only == Some(Half::Kernel)).then(|| "--only kernel was given".into());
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
    let timed = (failed == 0 && has_kernel_half).then(|| selftest::benchmark(&device));
    let (benchmark, trouble) = match timed {
        None if failed == 0 => (None, None),
        None => (None, Some(Failure::Wrong(anyhow!("{failed} of {} checks failed", checks.len())))),
        Some(Err(error)) => (None, Some(error.into())),
        Some(Ok(benchmark)) => {
            benchmark_lines(&benchmark).into_iter().for_each(say);
            let wrong = benchmark.bandwidth.wrong + benchmark.latency.wrong;
            let failure = || Failure::Wrong(anyhow!("the benchmark left {wrong} elements wrong"));
            (Some(benchmark), (wrong > 0).then(failure))
        }
    };
    let (ok, seconds) = (trouble.is_none(), start.elapsed().as_secs_f64());
    if json {
        let result = json!({
            "ok": ok,
            "device": device.name(),
            "description": description,
            "duration_us": seconds * 1e6,
            "checks": checks,
            "benchmark": benchmark,
            "library": library,
        });
        println!("{result:#}");
    } else if ok && nccl.is_ok() && has_kernel_half {
        println!("All checks passed, in {seconds:.1} s.");
    } else if ok {
        let half = if has_kernel_half { "kernel" } else { "library" };
        println!("The {half}'s checks passed, in {seconds:.1} s. The others did not run.");
    }
    trouble.map_or(Ok(()), Err)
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
        (Some(Half::Library), Err(reason)) => {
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
    format!("{verdict:6}  {name:32}  {place:26}  runs: {runs:<3}  {seconds:5.1} s{reason}")
}

fn benchmark_lines(Benchmark { bandwidth, latency }: &Benchmark) -> [String; 2] {
    let verdict = |meets: Option<bool>, target: &str| match meets {
        Some(true) => format!(" (meets the target of {target})"),
        Some(false) => format!(" (MISSES the target of {target})"),
        None => String::new(),
    };
    [
        format!(
            "Allreduce of {}: the kernel moves {:.1} GB/s and a copy {:.1}, a ratio of {:.2}{}",
            format_size(bandwidth.size),
            bandwidth.kernel_gigabytes_per_second,
            bandwidth.copy_gigabytes_per_second,
            bandwidth.ratio,
            verdict(bandwidth.meets_target, "0.8 or more"),
        ),
        format!(
            "Allreduce of {}: the kernel takes {:.1} us and copies and adds {:.1}, a ratio of {:.2}{}",
            format_size(latency.size),
            latency.kernel_us,
            latency.copies_and_adds_us,
            latency.ratio,
            verdict(latency.meets_target, "a third or less"),
        ),
    ]
}
