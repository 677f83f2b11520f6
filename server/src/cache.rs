//! The Cache service. Only operators reach it.

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::Kind;
use collsynth_proto::v1::cache_server::Cache;
use collsynth_proto::{WireEnum, decode_plan, v1};
use collsynth_store::{Author, Candidate, Filter, Reason, Submission, Verdict};
use collsynth_verify::verify;
use futures::stream::{BoxStream, StreamExt, TryStreamExt};
use prost::Message;
use tonic::{Code, Request, Response, Status};

use crate::access::caller_of;
use crate::arguments::{check_line, cut_page, number_token, page_size, token_of_number};
use crate::errors::{self, invalid, of_store};
use crate::{Reply, Shared, messages};

pub struct Service(pub Arc<Shared>);

#[tonic::async_trait]
impl Cache for Service {
    type GetItemsStream = BoxStream<'static, Result<v1::GetItemsResponse, Status>>;

    async fn get_items(&self, _: Request<v1::GetItemsRequest>) -> Reply<Self::GetItemsStream> {
        let items = self.0.clone().items().await?;
        let items = items.map_ok(|content| v1::Item { content: Some(content) });
        Ok(Response::new(items.map_ok(|item| v1::GetItemsResponse { item: Some(item) }).boxed()))
    }

    async fn import_item(
        &self,
        call: Request<v1::ImportItemRequest>,
    ) -> Reply<v1::ImportItemResponse> {
        self.0.import(caller_of(&call), call.into_inner().item.unwrap_or_default()).await?;
        Ok(Response::new(v1::ImportItemResponse {}))
    }

    async fn list_entries(
        &self,
        call: Request<v1::ListEntriesRequest>,
    ) -> Reply<v1::ListEntriesResponse> {
        let page_size = page_size(call.get_ref().page_size)?;
        let filter = filter(call.get_ref())?;
        self.0.record_usage().await;
        let mut entries = self.0.store.list(&filter, page_size + 1).await.map_err(of_store)?;
        let next_page_token =
            cut_page(&mut entries, page_size, |last| token_of_number(last.number));
        let entries = entries.into_iter().map(messages::entry).collect();
        Ok(Response::new(v1::ListEntriesResponse { entries, next_page_token }))
    }

    async fn get_entry(&self, call: Request<v1::GetEntryRequest>) -> Reply<v1::GetEntryResponse> {
        self.0.entry_in_full(&call.get_ref().key).await.map(Response::new)
    }

    async fn get_stats(&self, _: Request<v1::GetStatsRequest>) -> Reply<v1::GetStatsResponse> {
        self.0.record_usage().await;
        Ok(Response::new(messages::stats(self.0.store.stats().await.map_err(of_store)?)))
    }

    async fn pin_plan(&self, call: Request<v1::PinPlanRequest>) -> Reply<v1::PinPlanResponse> {
        let id = self.0.find_plan(&call.get_ref().id).await?;
        self.0.settle_if_copy(id, caller_of(&call)).await?;
        let entry = self.0.store.pin(id).await.map_err(of_store)?;
        tracing::info!(%id, "pinned");
        Ok(Response::new(v1::PinPlanResponse { entry: Some(messages::entry(entry)) }))
    }

    async fn unpin_entry(
        &self,
        call: Request<v1::UnpinEntryRequest>,
    ) -> Reply<v1::UnpinEntryResponse> {
        let key = self.0.find_entry(&call.get_ref().key).await?;
        let entry = self.0.store.unpin(key).await.map_err(of_store)?;
        tracing::info!(%key, "unpinned");
        Ok(Response::new(v1::UnpinEntryResponse { entry: Some(messages::entry(entry)) }))
    }

    async fn evict_entry(
        &self,
        call: Request<v1::EvictEntryRequest>,
    ) -> Reply<v1::EvictEntryResponse> {
        let key = self.0.find_entry(&call.get_ref().key).await?;
        self.0.store.evict(key).await.map_err(of_store)?;
        tracing::info!(%key, "evicted");
        Ok(Response::new(v1::EvictEntryResponse { key: key.to_string() }))
    }

    async fn ban_plan(&self, call: Request<v1::BanPlanRequest>) -> Reply<v1::BanPlanResponse> {
        let v1::BanPlanRequest { id, reason } = call.into_inner();
        check_line("reason", &reason)?;
        let id =
            self.0.store.ban(&id.parse().map_err(of_store)?, &reason).await.map_err(of_store)?;
        tracing::info!(%id, reason, "banned");
        Ok(Response::new(v1::BanPlanResponse { id: id.to_string() }))
    }

    async fn unban_plan(
        &self,
        call: Request<v1::UnbanPlanRequest>,
    ) -> Reply<v1::UnbanPlanResponse> {
        let prefix = call.get_ref().id.parse().map_err(of_store)?;
        let id = self.0.store.unban(&prefix).await.map_err(of_store)?;
        tracing::info!(%id, "unbanned");
        Ok(Response::new(v1::UnbanPlanResponse { id: id.to_string() }))
    }

    async fn cancel_synthesis(
        &self,
        call: Request<v1::CancelSynthesisRequest>,
    ) -> Reply<v1::CancelSynthesisResponse> {
        let key = self.0.find_entry(&call.get_ref().key).await?;
        let entry = self.0.store.cancel(key).await.map_err(of_store)?;
        tracing::info!(%key, "cancelled");
        Ok(Response::new(v1::CancelSynthesisResponse { entry: Some(messages::entry(entry)) }))
    }

    async fn submit_program(
        &self,
        call: Request<v1::SubmitProgramRequest>,
    ) -> Reply<v1::SubmitProgramResponse> {
        let demand = self.0.demand(Duration::ZERO, caller_of(&call));
        let v1::SubmitProgramRequest { request, program, pin } = call.into_inner();
        let request = request.ok_or_else(|| invalid("the request is missing"))?;
        let program = program.ok_or_else(|| invalid("the program is missing"))?;
        if request.collective.as_ref().is_some_and(|it| it.kind() == v1::Kind::Custom) {
            return Err(invalid("the cache takes no custom collectives"));
        }
        let (request, _) = self.0.resolve(request).await?;
        let candidate = self.0.price_submission(&request, program).await?;

        let key = self.0.enter_resolved(&request, demand).await?.key();
        // A synthesis that ends with no plan only leaves nothing to beat.
        if !pin
            && let Err(status) = self.0.wait_for_plan(key).await
            && status.code() == Code::Unavailable
        {
            return Err(status);
        }
        let published = self.0.publish(&candidate, Author::Operator { pin }).await?;
        tracing::info!(%key, ?published, pin, "took a submitted program");
        let plan = Some(messages::plan(candidate.summary().clone()));
        let entry = Some(messages::entry(self.0.entry(key).await?));
        Ok(Response::new(v1::SubmitProgramResponse { plan, entry }))
    }
}

impl Shared {
    async fn price_submission(
        &self,
        request: &collsynth_model::Request,
        program: v1::Program,
    ) -> Result<Candidate, Status> {
        let request = v1::Request::from(request).encode_to_vec();
        let pricing = self.store.price_submission(
            Submission { request, program: program.encode_to_vec() },
            self.engine.pricer.version,
        );
        let verdict = self.unless_stopping(pricing).await?;
        let failed = |why| errors::status(Code::Aborted, Reason::SolverFailed.name(), why);
        match verdict.map_err(of_store)? {
            Verdict::Refused(why) => Err(invalid(why)),
            Verdict::Failed(why) => Err(failed(why)),
            // Only what this process has verified can be stored by it.
            Verdict::Priced { plan_file, engine_version } => {
                let check = move || {
                    anyhow::Ok(Candidate::new(&verify(decode_plan(&plan_file)?)?, engine_version)?)
                };
                self.compute(move || check().map_err(|error| failed(error.to_string()))).await
            }
        }
    }
}

fn filter(call: &v1::ListEntriesRequest) -> Result<Filter, Status> {
    let kind = (call.kind != 0).then(|| Kind::from_wire(call.kind).map_err(invalid));
    let state = (call.state != 0).then(|| {
        let known = messages::STATES.into_iter().find(|&(_, wire)| wire as i32 == call.state);
        known
            .map(|(state, _)| state)
            .ok_or_else(|| invalid(format!("state {} is unknown", call.state)))
    });
    Ok(Filter {
        kind: kind.transpose()?.map(Kind::to_wire),
        ranks: call.ranks,
        state: state.transpose()?,
        pinned: call.pinned,
        before: number_token(&call.page_token)?,
    })
}
