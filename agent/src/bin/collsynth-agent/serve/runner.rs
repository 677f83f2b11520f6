//! Runs a plan for the server. It runs in a child, so that ending a run always frees its GPUs.

use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use collsynth_client::v1::run_report::Ending;
use collsynth_client::{Client, v1};
use collsynth_model::{Runtime, Topology};
use collsynth_simulate::simulate;
use collsynth_target::target_of;
use nix::sys::signal::Signal;
use nvml_wrapper::Nvml;
use serde::Deserialize;
use tokio::process::Command;

use crate::DeviceName;

/// A graph holds launches for about this long, so that starting it hardly counts.
const GRAPH_US: f64 = 10_000.0;
const MOST_LAUNCHES_IN_A_GRAPH: u32 = 200;
const GRAPH_REPLAYS: u32 = 5;

const STATUS_OF_WRONG: i32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongResult(String);

#[derive(Deserialize)]
struct Printed {
    device: String,
    rows: Vec<Row>,
}

#[derive(Deserialize)]
struct Row {
    size: u64,
    time_us: f64,
}

pub async fn run(client: &Client, run: &v1::Run, device: DeviceName) -> Ending {
    let limit = run.timeout.and_then(|limit| Duration::try_from(limit).ok()).unwrap_or_default();
    match tokio::time::timeout(limit, measure(client, run, device)).await {
        Ok(Ok(measurement)) => Ending::Measurement(measurement),
        Ok(Err(error)) if error.is::<WrongResult>() => Ending::WrongResult(error.to_string()),
        Ok(Err(error)) => Ending::Failure(format!("{error:#}")),
        Err(_) => Ending::Failure(format!("it did not end within {limit:?}, and was stopped")),
    }
}

async fn measure(
    client: &Client,
    run: &v1::Run,
    device: DeviceName,
) -> anyhow::Result<v1::Measurement> {
    let on_gpus = matches!(device, DeviceName::Cuda);
    if on_gpus {
        check_idle(&run.gpus)?;
    }
    let mut file = tempfile::NamedTempFile::new()?;
    let plan = client.fetch_plan(&run.plan_id).await?;
    file.write_all(&plan)?;
    let gpus: Vec<_> = run.gpus.iter().map(u32::to_string).collect();
    let mut command = Command::new("/proc/self/exe");
    command.arg0("collsynth-agent").args(["run", "--json", "--device", device.name(), "--gpus"]);
    command
        // The server has checked their wiring.
        .arg(format!("0-{}", gpus.len().saturating_sub(1)))
        .args(["-g", &gpus.len().to_string()])
        .arg(file.path())
        // The numbers are nvidia-smi's, whatever this process was started with.
        .env("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        .env("CUDA_VISIBLE_DEVICES", gpus.join(","));
    if on_gpus {
        // One thread launches for all GPUs. Without a graph, that would set a small plan's time.
        let launches = ((GRAPH_US / run.predicted_us) as u32).clamp(2, MOST_LAUNCHES_IN_A_GRAPH);
        command.args(["-n", &launches.to_string(), "-G", &GRAPH_REPLAYS.to_string()]);
    }
    // SAFETY: this makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
    let output = command.stdin(Stdio::null()).kill_on_drop(true).output().await?;
    if !output.status.success() {
        let said = String::from_utf8_lossy(&output.stderr);
        let why = said.lines().last().unwrap_or_default().trim_start_matches("error: ");
        // A plan that this agent's verifier refuses has the same status, but was not run.
        let was_wrong = output.status.code() == Some(STATUS_OF_WRONG) && !output.stdout.is_empty();
        ensure!(!was_wrong, WrongResult(why.into()));
        bail!("{why} ({})", output.status);
    }
    let Printed { device, rows } = serde_json::from_slice(&output.stdout)?;
    let &Row { size, time_us } = rows.first().context("the run has printed no time")?;
    let predict = move || on_gpus.then(|| predict_in_graph_us(&plan, size)).transpose();
    let predicted_in_graph_us = tokio::task::spawn_blocking(predict).await??;
    Ok(v1::Measurement { device, size, measured_us: time_us, predicted_in_graph_us })
}

/// For our kernel, whichever runtime the plan was priced for.
fn predict_in_graph_us(plan_file: &[u8], size: u64) -> anyhow::Result<f64> {
    let plan = collsynth_proto::decode_plan(plan_file)?;
    let mut wiring = plan.request.topology.wiring().clone();
    wiring.calibration.kernel.launch_us = Some(0.0);
    let costs = target_of(Runtime::Agent).costs();
    Ok(simulate(&plan.program, &Topology::new(wiring)?, size, costs)?.time_us)
}

fn check_idle(gpus: &[u32]) -> anyhow::Result<()> {
    let nvml = Nvml::init().context("cannot ask NVIDIA's driver whether the GPUs are in use")?;
    for &gpu in gpus {
        let processes = nvml.device_by_index(gpu)?.running_compute_processes_count()?;
        ensure!(processes == 0, "GPU {gpu} is in use by another process");
    }
    Ok(())
}
