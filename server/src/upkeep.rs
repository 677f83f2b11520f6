//! What a server does between calls.

use std::sync::MutexGuard;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use collsynth_model::Request;
use collsynth_proto::decode_plan;
use collsynth_proto::v1::{cache_server, dispatch_server, planner_server};
use collsynth_store::{Entry, Usage};
use collsynth_target::{Pricing, target_of};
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
const EXPIRY_NOTICE: Duration = Duration::from_secs(14 * 24 * 3600);
const NOTICE_PAUSE: Duration = Duration::from_secs(3600);

fn predicted_us(plan_file: &[u8], size: u64) -> Option<f64> {
    let plan = decode_plan(plan_file).ok()?;
    let request = Request { size, ..plan.request };
    Some(Pricing::new(&request, target_of(request.runtime)).predict(&plan.program).ok()?.time_us)
}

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
        let predict = async {
            loop {
                sleep(TICK).await;
                _ = self.store.price_verdicts(predicted_us).await;
            }
        };
        let (changes, credentials) = (self.changes.listen(&self.store), self.watch_credentials());
        tokio::join!(changes, credentials, tick, release, count, sweep, reprice, predict);
    }

    /// Never returns.
    async fn watch_credentials(&self) {
        let mut last_notice = None;
        loop {
            self.tokens.iter().for_each(|tokens| tokens.look_again());
            if let Some(tls) = &self.tls {
                tls.look_again();
                let expiry = tls.now().expiry;
                let left = expiry.duration_since(SystemTime::now()).ok();
                let notice = (expiry, left.is_some());
                let is_due = last_notice.is_none_or(|(last, when): (_, Instant)| {
                    last != notice || when.elapsed() > NOTICE_PAUSE
                });
                if is_due && left.is_none_or(|left| left < EXPIRY_NOTICE) {
                    let date = humantime::format_rfc3339_seconds(expiry);
                    match left {
                        Some(_) => tracing::warn!("the certificate expires at {date}: replace it"),
                        None => tracing::error!(
                            "the certificate expired at {date}, so callers cannot connect: replace it"
                        ),
                    }
                    last_notice = Some((notice, Instant::now()));
                }
            }
            sleep(TICK).await;
        }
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
