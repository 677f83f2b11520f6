//! The Dispatch service.

mod agents;
mod groups;
mod jobs;
mod numberings;
mod offers;
mod reports;
mod rewiring;
mod spec;
mod ties;

use std::sync::Arc;
use std::time::Duration;

use collsynth_proto::job::parts_of;
use collsynth_proto::v1;
use collsynth_proto::v1::dispatch_server::Dispatch;
use collsynth_store::{Error, JobFilter, NodeFilter};
use tonic::{Request, Response, Status};

pub use self::numberings::Numberings;
use crate::access::{caller_of, identity_of};
use crate::arguments::{
    check_line, check_name, cut_page, number_token, page_size, token_of_number,
};
use crate::errors::of_store;
use crate::tokens::Role;
use crate::{Reply, Shared};

pub struct Service(pub Arc<Shared>);

#[tonic::async_trait]
impl Dispatch for Service {
    async fn create_job(
        &self,
        call: Request<v1::CreateJobRequest>,
    ) -> Reply<v1::CreateJobResponse> {
        Role::Scheduler.require(&call)?;
        let (caller, time_left) = (caller_of(&call), time_left(&call));
        let identity = identity_of(&call);
        let job = self.0.create_job(call.into_inner(), caller, &identity.team, time_left).await?;
        job.summary.iter().try_for_each(|summary| identity.require_job(summary))?;
        Ok(Response::new(v1::CreateJobResponse { job: Some(job) }))
    }

    async fn get_job(&self, call: Request<v1::GetJobRequest>) -> Reply<v1::GetJobResponse> {
        let identity = identity_of(&call);
        let v1::GetJobRequest { id, node } = call.into_inner();
        check_name("job", &id)?;
        if identity.role == Role::Agent {
            identity.require_node(&node)?;
        }
        let mut job = self.0.store.job(&id).await.map_err(of_store)?;
        if !node.is_empty() {
            keep_node(&mut job, &node);
        }
        Ok(Response::new(v1::GetJobResponse { job: Some(job) }))
    }

    async fn list_jobs(&self, call: Request<v1::ListJobsRequest>) -> Reply<v1::ListJobsResponse> {
        Role::Scheduler.require(&call)?;
        let call = call.into_inner();
        let node = Some(call.node.as_str()).filter(|node| !node.is_empty());
        node.map(|node| check_name("node", node)).transpose()?;
        let team = Some(call.team.as_str()).filter(|team| !team.is_empty());
        let filter =
            JobFilter { only_live: !call.all, node, team, before: number_token(&call.page_token)? };
        check_line("team", &call.team)?;
        let size = page_size(call.page_size)?;
        let mut jobs = self.0.store.jobs(&filter, size + 1).await.map_err(of_store)?;
        let next_page_token = cut_page(&mut jobs, size, |&(number, _)| token_of_number(number));
        let jobs = jobs.into_iter().map(|(_, job)| job).collect();
        Ok(Response::new(v1::ListJobsResponse { jobs, next_page_token }))
    }

    async fn end_job(&self, call: Request<v1::EndJobRequest>) -> Reply<v1::EndJobResponse> {
        Role::Scheduler.require(&call)?;
        let id = &call.get_ref().id;
        check_name("job", id)?;
        identity_of(&call).require_job(&self.0.store.job_summary(id).await.map_err(of_store)?)?;
        let job = self.0.store.end_job(id).await.map_err(of_store)?;
        tracing::info!(job = id, "ended");
        Ok(Response::new(v1::EndJobResponse { job: Some(job) }))
    }

    async fn list_savings(
        &self,
        call: Request<v1::ListSavingsRequest>,
    ) -> Reply<v1::ListSavingsResponse> {
        Role::Scheduler.require(&call)?;
        Ok(Response::new(v1::ListSavingsResponse { rows: self.0.savings(call.get_ref()).await? }))
    }

    async fn list_nodes(
        &self,
        call: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesResponse> {
        Role::Scheduler.require(&call)?;
        let v1::ListNodesRequest { page_size: size, page_token, problem } = call.into_inner();
        if !page_token.is_empty() {
            check_name("page", &page_token)?;
        }
        let size = page_size(size)?;
        let filter = NodeFilter { after: &page_token, ..NodeFilter::default() };
        let mut nodes = self.0.nodes(filter, problem.as_deref(), size + 1).await?;
        let next_page_token = cut_page(&mut nodes, size, |node| node.name.clone());
        Ok(Response::new(v1::ListNodesResponse { nodes, next_page_token }))
    }

    async fn get_node(&self, call: Request<v1::GetNodeRequest>) -> Reply<v1::GetNodeResponse> {
        Role::Scheduler.require(&call)?;
        let name = &call.get_ref().node;
        check_name("node", name)?;
        let filter = NodeFilter { name: Some(name), ..NodeFilter::default() };
        let node = self.0.nodes(filter, None, 1).await?.pop();
        let node = node.ok_or_else(|| of_store(Error::NotFound(format!("node {name}"))))?;
        Ok(Response::new(v1::GetNodeResponse { node: Some(node) }))
    }

    async fn run_plan(&self, call: Request<v1::RunPlanRequest>) -> Reply<v1::RunPlanResponse> {
        Role::Operator.require(&call)?;
        let run = self.0.run_plan(call.into_inner()).await?;
        Ok(Response::new(v1::RunPlanResponse { run: Some(run) }))
    }

    async fn register_node(
        &self,
        call: Request<v1::RegisterNodeRequest>,
    ) -> Reply<v1::RegisterNodeResponse> {
        identity_of(&call).require_node(&call.get_ref().node)?;
        let notes = self.0.register_node(call.into_inner()).await?;
        Ok(Response::new(v1::RegisterNodeResponse { notes }))
    }

    async fn check_in(&self, call: Request<v1::CheckInRequest>) -> Reply<v1::CheckInResponse> {
        identity_of(&call).require_node(&call.get_ref().node)?;
        self.0.check_in(call.into_inner()).await.map(Response::new)
    }

    async fn report(&self, call: Request<v1::ReportRequest>) -> Reply<v1::ReportResponse> {
        identity_of(&call).require_node(&call.get_ref().node)?;
        Ok(Response::new(v1::ReportResponse { banned: self.0.report(call.into_inner()).await? }))
    }

    async fn offer_plan(
        &self,
        call: Request<v1::OfferPlanRequest>,
    ) -> Reply<v1::OfferPlanResponse> {
        let caller = caller_of(&call);
        self.0.offer_plan(call.into_inner(), caller).await.map(Response::new)
    }

    async fn get_verdict(
        &self,
        call: Request<v1::GetVerdictRequest>,
    ) -> Reply<v1::GetVerdictResponse> {
        self.0.verdict(call.into_inner()).await.map(Response::new)
    }
}

/// What the caller's deadline allows, from the header that gRPC has for it.
fn time_left<T>(call: &Request<T>) -> Option<Duration> {
    let header = call.metadata().get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = header.split_at_checked(header.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

fn keep_node(job: &mut v1::Job, node: &str) {
    let v1::Job { spec: Some(spec), bindings, stagings, runs, .. } = job else { return };
    bindings.retain(|binding| {
        let (_, group, _) = parts_of(spec, binding).expect("it was made from this spec");
        group.ranks.iter().any(|&rank| spec.ranks[rank as usize].node == node)
    });
    stagings.retain(|staging| staging.node == node);
    runs.retain(|run| run.node == node);
}

fn cannot_run(why: String) -> Status {
    of_store(Error::CannotRun(why))
}
