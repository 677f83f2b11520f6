//! Hits, misses and fetches, which a server counts in memory and stores from time to time.

use std::sync::MutexGuard;

use collsynth_store::{Entry, Usage};

use crate::Shared;

impl Shared {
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
