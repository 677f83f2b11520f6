//! From a request's message to its entry, and on to its first plan.

use std::sync::Arc;
use std::time::Duration;

use collsynth_formats::sketch::read_sketch;
use collsynth_model::{Request, RequestKey};
use collsynth_proto::v1;
use collsynth_proto::v1::request::Guidance;
use collsynth_store::{Author, Candidate, Demand, Entry, Error, Published};
use prost::Message;
use sha2::{Digest, Sha256};
use tonic::Status;

use crate::Shared;
use crate::errors::{self, invalid, of_store, over_limit};
use crate::sources::read_topology;

const REMEMBERED_MESSAGES: usize = 100_000;

pub struct Resolver {
    /// By the hash of the message. Finding a key takes a topology's routes, which a hit must not pay for.
    known: quick_cache::sync::Cache<[u8; 32], Known>,
}

#[derive(Clone)]
struct Known {
    key: RequestKey,
    notes: Arc<[String]>,
}

impl Default for Resolver {
    fn default() -> Self {
        Self { known: quick_cache::sync::Cache::new(REMEMBERED_MESSAGES) }
    }
}

impl Shared {
    /// The request's entry, with all the work that `demand` needs done or queued, and the notes on
    /// how its topology was read.
    pub async fn enter(
        &self,
        message: v1::Request,
        demand: Demand,
    ) -> Result<(Entry, Vec<String>), Status> {
        let hash = Sha256::digest(message.encode_to_vec()).into();
        if let Some(Known { key, notes }) = self.resolver.known.get(&hash)
            && let Some(entry) = self.covering_entry(key, demand).await?
        {
            return Ok((entry, notes.to_vec()));
        }
        let (request, notes) = self.resolve(message).await?;
        let key = request.key();
        self.resolver.known.insert(hash, Known { key, notes: notes.as_slice().into() });
        Ok((self.enter_resolved(&request, demand).await?, notes))
    }

    pub async fn enter_resolved(&self, request: &Request, demand: Demand) -> Result<Entry, Status> {
        if let Some(entry) = self.covering_entry(request.key(), demand).await? {
            return Ok(entry);
        }
        self.store.request(request, demand, self.limits.queued).await.map_err(of_store)
    }

    pub fn demand(&self, budget: Duration, caller: i64) -> Demand {
        Demand { budget, engine_version: self.engine.pricer.version, caller }
    }

    async fn covering_entry(
        &self,
        key: RequestKey,
        demand: Demand,
    ) -> Result<Option<Entry>, Status> {
        let entry = self.priced_entry(key).await?;
        Ok(entry.filter(|entry| entry.covers(demand)))
    }

    /// Fails if the plan is banned, or its entry has been evicted.
    pub async fn publish(
        &self,
        candidate: &Candidate,
        author: Author,
    ) -> Result<Published, Status> {
        match self.store.publish(candidate, author).await.map_err(of_store)? {
            Published::Banned(reason) => Err(of_store(Error::Banned(reason))),
            Published::Unwanted => Err(errors::evicted()),
            published => Ok(published),
        }
    }

    pub async fn wait_for_plan(&self, key: RequestKey) -> Result<Entry, Status> {
        let mut changes = self.changes.of(key);
        loop {
            let entry = self.entry(key).await?;
            errors::check_has_hope(&entry)?;
            if entry.plan.is_some() {
                return Ok(entry);
            }
            self.unless_stopping(changes.next()).await?;
        }
    }

    /// Checks a request against the model, the limits and the engine.
    pub async fn resolve(
        &self,
        mut message: v1::Request,
    ) -> Result<(Request, Vec<String>), Status> {
        let (most_ranks, check) = (self.limits.ranks, self.engine.check);
        self.compute(move || {
            let (topology, notes) = read_topology(message.machine.take()).map_err(invalid)?;
            if topology.gpus() > most_ranks {
                let gpus = topology.gpus();
                return Err(over_limit(format!(
                    "the topology has {gpus} GPUs, and this server's limit is {most_ranks}"
                )));
            }
            if let Some(Guidance::SketchText(text)) = &message.guidance {
                let sketch =
                    read_sketch(text).map_err(|error| invalid(format!("the sketch: {error}")))?;
                message.guidance = Some(Guidance::Sketch((&sketch).into()));
            }
            let request = message.on(topology).map_err(invalid)?;
            check(&request).map_err(invalid)?;
            Ok((request, notes))
        })
        .await
    }
}
