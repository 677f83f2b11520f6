//! What a server does between calls.

use std::time::Duration;

use collsynth_model::Request;
use collsynth_proto::decode_plan;
use collsynth_target::{Pricing, target_of};
use tokio::time::sleep;
use tonic_health::server::HealthReporter;

use crate::Shared;
use crate::access::Gate;

const TICK: Duration = Duration::from_secs(1);
/// Each write rewrites the row of every entry that was hit, however often it was.
const USAGE_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(60);

fn predicted_us(plan_file: &[u8], size: u64) -> Option<f64> {
    let plan = decode_plan(plan_file).ok()?;
    let request = Request { size, ..plan.request };
    Some(Pricing::new(&request, target_of(request.runtime)).predict(&plan.program).ok()?.time_us)
}

impl Shared {
    /// Never returns.
    pub async fn keep_up(&self, health: &HealthReporter, gate: &Gate, retention: Duration) {
        let tick = async {
            loop {
                sleep(TICK).await;
                let is_ready = self.can_serve_a_miss().await;
                if is_ready != self.is_ready() {
                    tracing::warn!(
                        is_ready,
                        "a miss needs a database that takes writes, and a worker"
                    );
                    self.report_readiness(health, is_ready).await;
                }
                self.changes.forget_unwatched();
            }
        };
        let release = async {
            loop {
                sleep(TICK).await;
                if self.store.takes_writes() {
                    // A failure is mended at the next tick.
                    _ = self.store.release_jobs().await;
                    _ = self.store.fail_runs_of_silent_nodes().await;
                }
            }
        };
        let count = async {
            loop {
                sleep((retention / 4).clamp(TICK, USAGE_PAUSE)).await;
                if self.store.takes_writes() {
                    self.record_usage().await;
                }
            }
        };
        let sweep = async {
            loop {
                sleep((retention / 4).clamp(TICK, LONGEST_SWEEP_PAUSE)).await;
                gate.forget_idle_callers();
                self.record_usage().await;
                if let Err(error) = self.store.remove_unused(retention).await {
                    tracing::warn!(%error, "could not remove unused plans");
                }
            }
        };
        // A request does not wait for this. It brings up to date what an older engine has left.
        let reprice = async {
            loop {
                _ = self.store.remake_entries_of_old_bans(self.engine.pricer.version).await;
                for key in self.store.with_old_prices(self.engine.pricer).await.unwrap_or_default()
                {
                    _ = self.store.reprice(key, self.engine.pricer).await;
                }
                sleep(LONGEST_SWEEP_PAUSE).await;
            }
        };
        let predict = async {
            loop {
                sleep(TICK).await;
                _ = self.store.price_verdicts(predicted_us).await;
            }
        };
        let (changes, credentials) = (self.changes.listen(&self.store), self.watch_credentials());
        tokio::join!(changes, credentials, tick, release, count, sweep, reprice, predict);
    }
}
