//! The Planner service.

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::RequestKey;
use collsynth_proto::v1;
use collsynth_proto::v1::planner_server::Planner;
use collsynth_store::{PIECE_BYTES, Waiter};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status};

use crate::access::caller_of;
use crate::arguments::duration;
use crate::errors::{self, invalid, over_limit};
use crate::tokens::Role;
use crate::{Reply, Shared, messages};

const USUAL_BUDGET: Duration = Duration::from_secs(5);
const MOST_REQUESTS: usize = 1000;
const REQUESTS_AT_ONCE: usize = 16;

pub struct Service(pub Arc<Shared>);

#[tonic::async_trait]
impl Planner for Service {
    type WatchEntryStream = BoxStream<'static, Result<v1::WatchEntryResponse, Status>>;
    type FetchPlanStream = BoxStream<'static, Result<v1::FetchPlanResponse, Status>>;

    async fn request_plan(
        &self,
        call: Request<v1::RequestPlanRequest>,
    ) -> Reply<v1::RequestPlanResponse> {
        Role::Scheduler.require(&call)?;
        self.0.request_plan(caller_of(&call), call.into_inner()).await.map(Response::new)
    }

    async fn request_plans(
        &self,
        call: Request<v1::RequestPlansRequest>,
    ) -> Reply<v1::RequestPlansResponse> {
        Role::Scheduler.require(&call)?;
        let (caller, requests) = (caller_of(&call), call.into_inner().requests);
        if requests.len() > MOST_REQUESTS {
            return Err(over_limit(format!("one call may hold {MOST_REQUESTS} requests")));
        }
        let answers = stream::iter(requests).map(|request| self.0.request_plan(caller, request));
        let responses = answers.buffered(REQUESTS_AT_ONCE).try_collect().await?;
        Ok(Response::new(v1::RequestPlansResponse { responses }))
    }

    async fn watch_entry(
        &self,
        call: Request<v1::WatchEntryRequest>,
    ) -> Reply<Self::WatchEntryStream> {
        Role::Scheduler.require(&call)?;
        let key = self.0.find_entry(&call.get_ref().key).await?;
        let changes = self.0.changes.of(key);
        let watch = Watch { shared: self.0.clone(), key, changes, sent: None };
        let entries = stream::try_unfold(watch, async |mut watch| {
            let entry = watch.next().await?;
            Ok(entry.map(|entry| (v1::WatchEntryResponse { entry: Some(entry) }, watch)))
        });
        Ok(Response::new(entries.boxed()))
    }

    async fn renumber_plan(
        &self,
        call: Request<v1::RenumberPlanRequest>,
    ) -> Reply<v1::RenumberPlanResponse> {
        Role::Scheduler.require(&call)?;
        let plan = Some(self.0.renumber(call.into_inner()).await?);
        Ok(Response::new(v1::RenumberPlanResponse { plan }))
    }

    async fn fetch_plan(
        &self,
        call: Request<v1::FetchPlanRequest>,
    ) -> Reply<Self::FetchPlanStream> {
        let (id, file) = self.0.plan_file(&call.get_ref().id).await?;
        self.0.usage().fetched.insert(id);
        let pieces = (0..file.len()).step_by(PIECE_BYTES).map(move |start| {
            let data = file.slice(start..file.len().min(start + PIECE_BYTES));
            Ok(v1::FetchPlanResponse { id: id.to_string(), data })
        });
        Ok(Response::new(stream::iter(pieces).boxed()))
    }
}

impl Shared {
    async fn request_plan(
        &self,
        caller: i64,
        v1::RequestPlanRequest { request, budget, no_wait }: v1::RequestPlanRequest,
    ) -> Result<v1::RequestPlanResponse, Status> {
        let request = request.ok_or_else(|| invalid("the request is missing"))?;
        let demand = self.demand(self.budget(budget)?, caller);
        let (mut entry, notes) = self.enter(request, demand).await?;
        self.count_request(&entry);
        errors::check_has_hope(&entry)?;
        let cached = entry.plan.is_some();
        if !cached && !no_wait {
            entry = self.wait_for_plan(entry.key()).await?;
        }
        tracing::debug!(key = %entry.key(), cached, "answered");
        Ok(v1::RequestPlanResponse { entry: Some(messages::entry(entry)), cached, notes })
    }

    pub fn budget(&self, given: Option<prost_types::Duration>) -> Result<Duration, Status> {
        duration("budget", given, USUAL_BUDGET, self.limits.budget)
    }
}

/// It reads the entry only when its caller is ready for more, so a stalled one queues nothing.
struct Watch {
    shared: Arc<Shared>,
    key: RequestKey,
    changes: Waiter,
    sent: Option<v1::Entry>,
}

impl Watch {
    async fn next(&mut self) -> Result<Option<v1::Entry>, Status> {
        loop {
            if let Some(sent) = &self.sent {
                if !collsynth_proto::is_in_progress(sent) {
                    return Ok(None);
                }
                self.shared.unless_stopping(self.changes.next()).await?;
            }
            let entry = self.shared.entry(self.key).await?;
            errors::check_has_hope(&entry)?;
            let entry = messages::entry(entry);
            let but_for_use = Some(v1::Entry { hits: 0, use_time: None, ..entry.clone() });
            if self.sent != but_for_use {
                self.sent = but_for_use;
                return Ok(Some(entry));
            }
        }
    }
}
