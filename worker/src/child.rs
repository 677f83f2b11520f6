//! The child process: the only place where the service synthesizes.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::Context;
use collsynth_model::{Plan, Request};
use collsynth_proto::{decode_plan, encode_plan, v1};
use collsynth_solve::{deep, quick};
use collsynth_synthesize::{SynthesisError, runners_up};
use collsynth_target::{TargetError, adopt, reprice};
use collsynth_verify::{Verified, verify};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, raise};
use prost::Message;

use crate::frame::{self, Finding, Order, Report};

/// Talks to its worker over the socket that is its stdin, since solvers print on stdout.
pub fn run_child() -> anyhow::Result<()> {
    let mut worker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let order: Order = frame::read(&mut worker).context("only a worker can start this command")?;
    let mut lifeline = worker.try_clone()?;
    std::thread::spawn(move || {
        // The worker sends nothing more, so this returns when it is gone, however it ended.
        _ = lifeline.read(&mut [0]);
        _ = raise(Signal::SIGKILL);
    });
    // This limit counts the heap and stacks, but not address space that is merely reserved.
    let memory_cap = order.memory_cap.min(getrlimit(Resource::RLIMIT_DATA)?.1);
    setrlimit(Resource::RLIMIT_DATA, memory_cap, memory_cap)?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // When memory runs out, the kernel should kill a solver, and not its worker or Postgres.
    _ = std::fs::write("/proc/self/oom_score_adj", "1000");

    let mut report = |finding| {
        // If the worker is gone, the lifeline ends this process.
        _ = worker.write_all(&frame::encode(&Report { finding: Some(finding) }));
    };
    if let Some(program) = &order.program {
        report(match price(&order, program) {
            Ok(plan) => Finding::Plan(encode_plan(&plan)),
            Err(error) => Finding::Refused(error.to_string()),
        });
        return Ok(());
    }
    let offer = &mut |plan: &Verified<Plan>| report(Finding::Plan(encode_plan(plan)));
    let faults = synthesize(order, offer);
    faults.iter().flatten().for_each(|fault| report(Finding::Fault(fault.clone())));
    if let Err(error) = faults {
        let refused = error.downcast_ref().is_some_and(SynthesisError::is_bad_request);
        let message = error.to_string();
        report(if refused { Finding::Refused(message) } else { Finding::Failed(message) });
    }
    Ok(())
}

/// Returns the engine's bugs that the search has met.
fn synthesize(
    order: Order,
    offer: &mut impl FnMut(&Verified<Plan>),
) -> anyhow::Result<Vec<String>> {
    let (began, mut faults) = (Instant::now(), Vec::new());
    let incumbent = match order.incumbent {
        // Another version of the simulator may have priced it.
        Some(file) => verify(reprice(decode_plan(&file)?)?)?,
        None => {
            let (first, _) = quick(&request_of(&order)?)?;
            offer(&first);
            if order.runners_up {
                faults = runners_up(&first.request, &mut |plan| offer(&plan));
            }
            first
        }
    };
    let budget = Duration::from_millis(order.budget_ms).saturating_sub(began.elapsed());
    faults.extend(deep(&incumbent, budget, &mut |better| offer(&better)).faults);
    Ok(faults)
}

fn price(order: &Order, program: &[u8]) -> anyhow::Result<Verified<Plan>> {
    let request = request_of(order)?;
    if request.sketch.is_some() {
        return Err(TargetError::Lacks("nothing shows that it obeys the sketch").into());
    }
    Ok(adopt(&request, v1::Program::decode(program)?.try_into()?, "submitted")?)
}

fn request_of(order: &Order) -> anyhow::Result<Request> {
    Ok(v1::Request::decode(order.request.as_slice())?.try_into()?)
}
