//! Whether this server should get calls.

use std::sync::atomic::Ordering;
use std::time::Duration;

use collsynth_proto::v1::{cache_server, dispatch_server, planner_server};
use tokio::time::timeout;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::Shared;

const SLOW_ANSWER: Duration = Duration::from_secs(2);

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
}
