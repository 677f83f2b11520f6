//! What this process tells the agent, from a thread of its own. The answer names the banned plans.

use std::sync::{LazyLock, Mutex, OnceLock};
use std::time::Duration;

use collsynth_proto::v1::local_question::About;
use collsynth_proto::{is_name, v1};

use crate::ban;
use crate::comm::{self, Identity, State};
use crate::process::{self, lock};

const PAUSE: Duration = Duration::from_secs(2);
const SHORT_WAIT: Duration = Duration::from_millis(100);

/// Set once the thread runs.
static JOB: OnceLock<String> = OnceLock::new();
static UNSENT: LazyLock<Mutex<v1::JobNews>> = LazyLock::new(Mutex::default);

/// A job that has no name gets one from its first communicator.
pub fn start_reporting(communicator: &str) {
    if JOB.get().is_some() || !super::is_expected() {
        return;
    }
    let text = |name| process::variable(name)?.into_string().ok();
    let names = [text("COLLSYNTH_JOB_ID"), text("SLURM_JOB_ID").map(|id| format!("slurm-{id}"))];
    let name = names.into_iter().flatten().find(|name| is_name(name));
    let own = format!("run-{:.12}", collsynth_runtime::digest(&[communicator.as_bytes()]));
    if JOB.set(name.unwrap_or(own)).is_ok() {
        let report = || {
            loop {
                std::thread::sleep(PAUSE);
                let answer = send(PAUSE).and_then(|socket| super::receive(socket, PAUSE).ok());
                ban::withdraw(&answer.unwrap_or_default().banned);
            }
        };
        let _ = std::thread::Builder::new().name("collsynth-news".into()).spawn(report);
    }
}

pub fn note(news: v1::JobNews) {
    if JOB.get().is_some() {
        lock(&UNSENT).add(news);
    }
}

/// Notes the calls that have not been counted yet. Rank 0 counts for all.
pub fn count_calls(identity: &Identity, state: &mut State) {
    if identity.rank != 0 {
        return;
    }
    let mut savings = v1::Savings::default();
    for route in state.routes.values_mut() {
        let (on_plan, on_nccl) = route.tally.take_uncounted();
        let saved_us = route.times.map_or(0.0, |times| times.nccl_us - times.plan_us);
        savings.on_plan += on_plan;
        savings.on_nccl += on_nccl;
        savings.gpu_seconds += on_plan as f64 * identity.ranks as f64 * saved_us / 1e6;
    }
    note(v1::JobNews { savings: Some(savings), ..Default::default() });
}

pub fn send_last_news() {
    send(SHORT_WAIT);
}

fn send(patience: Duration) -> Option<std::os::unix::net::UnixStream> {
    let job = JOB.get()?.clone();
    for comm in comm::all().iter().filter(|comm| comm.identity.rank == 0) {
        // What is missed now counts the next time.
        if let Some(mut state) = comm.lock_within(SHORT_WAIT) {
            count_calls(&comm.identity, &mut state);
        }
    }
    let unsent = std::mem::take(&mut *lock(&UNSENT));
    let news = v1::JobNews { job, plans: ban::held_plans(), ..unsent.clone() };
    super::send(About::News(news), patience).inspect_err(|_| note(unsent)).ok()
}
