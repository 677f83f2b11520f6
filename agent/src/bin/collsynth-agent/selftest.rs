//! `collsynth-agent selftest`: the one command that checks a machine.

use std::time::Instant;

use anyhow::anyhow;
use collsynth_agent::selftest::{self, Benchmark, Check};
use collsynth_model::format_size;
use serde_json::json;

use crate::{DeviceName, Failure};

pub fn run(device: DeviceName, json: bool) -> Result<(), Failure> {
    let (device, start) = (device.open()?, Instant::now());
    let description = device.describe_machine();
    // With --json, the lines are progress.
    let say = |line: String| if json { eprintln!("{line}") } else { println!("{line}") };
    say(format!("Measured on {description}"));
    let noun = if device.is_gpu() { "GPU" } else { "stand-in GPU" };
    let mut checks = Vec::new();
    selftest::check_all(&device, |check| {
        say(check_line(&check, noun));
        checks.push(check);
    })?;

    let failed = checks.iter().filter(|check| check.failure.is_some()).count();
    // A kernel that is wrong has no speed worth knowing. One that cannot be timed has a report.
    let (benchmark, trouble) = match (failed == 0).then(|| selftest::benchmark(&device)) {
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
        });
        println!("{result:#}");
    } else if ok {
        println!("All checks passed, in {seconds:.1} s.");
    }
    trouble.map_or(Ok(()), Err)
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
