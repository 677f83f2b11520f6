//! Finds entries and plans by the start of their key or id, for all services and the pages.

use collsynth_model::{PlanId, RequestKey};
use collsynth_proto::v1;
use collsynth_store::Entry;
use prost::bytes::Bytes;
use tonic::Status;

use crate::errors::{self, of_store};
use crate::{Shared, messages};

const HOT_FILE_BYTES: u64 = 512 << 20;

impl Shared {
    pub async fn entry(&self, key: RequestKey) -> Result<Entry, Status> {
        self.priced_entry(key).await?.ok_or_else(errors::evicted)
    }

    /// No answer and no job rests on an older engine's times.
    pub async fn priced_entry(&self, key: RequestKey) -> Result<Option<Entry>, Status> {
        let entry = self.store.entry(key).await.map_err(of_store)?;
        if entry.as_ref().is_none_or(|entry| !entry.has_old_price(self.engine.pricer)) {
            return Ok(entry);
        }
        let _turn = self.cores.acquire().await;
        self.store.reprice(key, self.engine.pricer).await.map_err(of_store)?;
        self.store.entry(key).await.map_err(of_store)
    }

    pub async fn entry_in_full(&self, prefix: &str) -> Result<v1::GetEntryResponse, Status> {
        let key = self.find_entry(prefix).await?;
        self.record_usage().await;
        let entry = self.priced_entry(key).await?.map(messages::entry);
        let plans = self.store.plans_of(key).await.map_err(of_store)?;
        Ok(v1::GetEntryResponse {
            entry,
            verdicts: self.store.latest_verdicts(Some(key)).await.map_err(of_store)?,
            holders: self.store.holders_of(key).await.map_err(of_store)?,
            bans: self.store.bans_of(key).await.map_err(of_store)?,
            plans: plans.into_iter().map(messages::plan).collect(),
            runs: self.store.runs_of_entry(key).await.map_err(of_store)?,
        })
    }

    pub async fn find_entry(&self, prefix: &str) -> Result<RequestKey, Status> {
        self.store.find_entry(&prefix.parse().map_err(of_store)?).await.map_err(of_store)
    }

    pub async fn find_plan(&self, prefix: &str) -> Result<PlanId, Status> {
        self.store.find_plan(&prefix.parse().map_err(of_store)?).await.map_err(of_store)
    }

    pub async fn plan_file(&self, prefix: &str) -> Result<(PlanId, Bytes), Status> {
        // Asking the database even for a hot file makes a ban or an eviction hold on every server.
        let id = self.find_plan(prefix).await?;
        let read = async { self.store.plan_file(id).await.map(Bytes::from) };
        Ok((id, self.hot_files.0.get_or_insert_async(&id, read).await.map_err(of_store)?))
    }
}

/// Plan files that were fetched lately. A thousand agents that pull one plan cause one read.
pub struct HotFiles(quick_cache::sync::Cache<PlanId, Bytes, FileBytes>);

#[derive(Clone)]
struct FileBytes;

impl quick_cache::Weighter<PlanId, Bytes> for FileBytes {
    fn weight(&self, _: &PlanId, file: &Bytes) -> u64 {
        file.len() as u64
    }
}

impl Default for HotFiles {
    fn default() -> Self {
        // With so few items expected there is one shard, so one file may take all the room.
        Self(quick_cache::sync::Cache::with_weighter(32, HOT_FILE_BYTES, FileBytes))
    }
}
