//! Takes syntheses from the queue, runs each in a child process, and publishes the plans.
//!
//! Internal to collsynth: this interface may change in any release.

mod child;
mod frame;
mod solver;
mod submission;
mod task;

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::Plan;
use collsynth_store::{Lane, Pricer, Queued, Slots, Store};
use collsynth_synthesize::ENGINE_VERSION;
use collsynth_target::adopt;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

pub use crate::child::run_child;

/// Prices a stored plan as if it were submitted today.
pub const PRICER: Pricer = Pricer {
    version: ENGINE_VERSION,
    price: |Plan { request, program, method, .. }| {
        Some(adopt(&request, program, &method).ok()?.into_inner())
    },
};

pub struct Config {
    /// Small requests get as many again, so that large ones never delay them.
    pub quick_slots: usize,
    pub deep_slots: usize,
    /// In bytes, for each child.
    pub memory_cap: u64,
    /// The quick stage has no budget, so this is its deadline.
    pub quick_timeout: Duration,
    /// Makes the command of a process that calls [`run_child`].
    pub child: Box<dyn Fn() -> Command + Send + Sync>,
}

struct Worker {
    store: Store,
    config: Config,
    stop: CancellationToken,
}

/// Works until `stop`, and then hands unfinished tasks back to the queue.
pub async fn run(store: Store, config: Config, stop: CancellationToken) {
    let worker = Arc::new(Worker { store, config, stop });
    let consume = |lane, count| {
        let slots = Slots { lane, count, engine_version: ENGINE_VERSION };
        let runner = worker.clone();
        worker.store.consume(slots, &worker.stop, move |queued| {
            let runner = runner.clone();
            async move {
                match queued {
                    Queued::Task(task) => runner.run(task).await,
                    Queued::Submission(id) => runner.price_submission(id).await,
                }
            }
        })
    };
    let Config { quick_slots, deep_slots, .. } = worker.config;
    let announce = async {
        if quick_slots > 0 {
            _ = worker.store.announce_worker(ENGINE_VERSION).await;
            worker.store.keep_announcing_worker(ENGINE_VERSION).await;
        }
    };
    tokio::join!(
        consume(Lane::SmallQuick, quick_slots),
        consume(Lane::LargeQuick, quick_slots),
        consume(Lane::Deep, deep_slots),
        worker.stop.run_until_cancelled(announce),
    );
}
