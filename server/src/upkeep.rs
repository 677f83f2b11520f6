//! What a server does between calls.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::Duration;

use collsynth_proto::v1::{cache_server, dispatch_server, planner_server};
use collsynth_store::{Entry, Usage};
use tokio::time::{sleep, timeout};
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::Shared;
use crate::access::Gate;

const TICK: Duration = Duration::from_secs(1);
const SLOW_ANSWER: Duration = Duration::from_secs(2);
/// Each write rewrites the row of every entry that was hit, however often it was.
const USAGE_PAUSE: Duration = Duration::from_secs(10);
const LONGEST_SWEEP_PAUSE: Duration = Duration::from_secs(60);

impl Shared {
    /// The health of the service "" is left alone: it says that the process lives.
    pub async fn report_readiness(&self, health: &HealthReporter, is_ready: bool) {
        self.is_ready.store(is_ready, Ordering::Relaxed);
        let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
        for service in [
            planner_server::SERVICE_NAME,
            dispatch_server::SERVICE_NAME,
            cache_server::SERVICE_NAME,
        ] {
            health.set_service_status(service, status).await;
        }
    }

    pub fn is_ready(&self) -> bool {
        self.is_ready.load(Ordering::Relaxed)
    }

    /// The database takes writes, and a worker lives.
    pub async fn can_serve_a_miss(&self) -> bool {
        let has_worker = timeout(SLOW_ANSWER, self.store.has_worker(self.engine.pricer.version));
        // When all connections are busy, the last answer stands.
        self.store.takes_writes()
            && has_worker.await.map_or(self.is_ready(), |has| has.unwrap_or(false))
    }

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
        tokio::join!(self.changes.listen(&self.store), tick, release, count, sweep, reprice);
    }

    pub fn usage(&self) -> MutexGuard<'_, Usage> {
        self.usage.lock().expect("counting does not panic")
    }

    pub fn count_request(&self, entry: &Entry) {
        match entry.plan {
            Some(_) => *self.usage().hits.entry(entry.key()).or_default() += 1,
            None => self.usage().misses += 1,
        }
    }

    pub async fn record_usage(&self) {
        let usage = std::mem::take(&mut *self.usage());
        if let Err(error) = self.store.record(usage).await {
            tracing::warn!(%error, "lost the latest counts of hits");
        }
    }
}
