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

use collsynth_store::{Queued, Slots, Stage, Store};
use collsynth_synthesize::ENGINE_VERSION;
use tokio::process::Command;
use tokio_util::sync::CancellationToken;

pub use crate::child::run_child;

pub struct Config {
    /// Each stage has its own slots, so that long searches never delay a first answer.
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
    let consume = |stage, count| {
        let slots = Slots { stage, count, engine_version: ENGINE_VERSION };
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
    tokio::join!(
        consume(Stage::Quick, worker.config.quick_slots),
        consume(Stage::Deep, worker.config.deep_slots)
    );
}
