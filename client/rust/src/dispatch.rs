//! Jobs, nodes and runs.

use std::time::Duration;

use collsynth_proto::v1;
use collsynth_proto::v1::dispatch_client::DispatchClient;

use crate::connect::Connection;
use crate::{Client, Error};

/// The largest job that a server accepts is smaller than this with all its bindings.
const LARGEST_ANSWER: usize = 64 << 20;
/// With less, the server could not even store that every group uses NCCL.
const LEAST_DEADLINE: Duration = Duration::from_secs(1);

/// The tensor-, pipeline- and data-parallel groups of `tp * pp * dp` ranks, under the names `tp`,
/// `pp` and `dp`. As in Megatron-LM, the tensor index changes fastest and the pipeline stage slowest.
pub fn parallel_groups(tp: u32, pp: u32, dp: u32) -> [(&'static str, Vec<v1::Group>); 3] {
    let groups = |size: u32, stride: u32| {
        let firsts = (0..tp * pp * dp).filter(|rank| (rank / stride).is_multiple_of(size));
        let group = |first| v1::Group { ranks: (0..size).map(|at| first + at * stride).collect() };
        firsts.map(group).collect()
    };
    [("tp", groups(tp, 1)), ("pp", groups(pp, tp * dp)), ("dp", groups(dp, tp))]
}

impl Client {
    pub async fn create_job(&self, call: v1::CreateJobRequest) -> Result<v1::Job, Error> {
        self.reply(self.dispatch().create_job(call).await)?.job.ok_or(Error::Incomplete)
    }

    /// Like [`Self::create_job`], with a deadline by which the server fixes whatever it has. It
    /// counts as at least 1 s.
    pub async fn create_job_within(
        &self,
        call: v1::CreateJobRequest,
        deadline: Duration,
    ) -> Result<v1::Job, Error> {
        let mut call = tonic::Request::new(call);
        call.set_timeout(deadline.max(LEAST_DEADLINE));
        self.reply(self.dispatch().create_job(call).await)?.job.ok_or(Error::Incomplete)
    }

    pub async fn job(&self, id: &str) -> Result<v1::Job, Error> {
        self.job_on(id, "").await
    }

    /// With only what concerns this node.
    pub async fn job_on(&self, id: &str, node: &str) -> Result<v1::Job, Error> {
        let call = v1::GetJobRequest { id: id.into(), node: node.into() };
        self.reply(self.dispatch().get_job(call).await)?.job.ok_or(Error::Incomplete)
    }

    pub async fn list_jobs(
        &self,
        call: v1::ListJobsRequest,
    ) -> Result<v1::ListJobsResponse, Error> {
        self.reply(self.dispatch().list_jobs(call).await)
    }

    pub async fn end_job(&self, id: &str) -> Result<v1::JobSummary, Error> {
        let call = v1::EndJobRequest { id: id.into() };
        self.reply(self.dispatch().end_job(call).await)?.job.ok_or(Error::Incomplete)
    }

    pub async fn list_savings(
        &self,
        call: v1::ListSavingsRequest,
    ) -> Result<Vec<v1::SavingsRow>, Error> {
        Ok(self.reply(self.dispatch().list_savings(call).await)?.rows)
    }

    pub async fn list_nodes(
        &self,
        call: v1::ListNodesRequest,
    ) -> Result<v1::ListNodesResponse, Error> {
        self.reply(self.dispatch().list_nodes(call).await)
    }

    pub async fn node(&self, name: &str) -> Result<v1::Node, Error> {
        let call = v1::GetNodeRequest { node: name.into() };
        Ok(self.reply(self.dispatch().get_node(call).await)?.node.unwrap_or_default())
    }

    /// Waits for the run to end.
    pub async fn run_plan(&self, call: v1::RunPlanRequest) -> Result<v1::Run, Error> {
        self.reply(self.dispatch().run_plan(call).await)?.run.ok_or(Error::Incomplete)
    }

    /// For agents. Returns the notes on how the topology was read.
    #[doc(hidden)]
    pub async fn register_node(&self, call: v1::RegisterNodeRequest) -> Result<Vec<String>, Error> {
        Ok(self.reply(self.dispatch().register_node(call).await)?.notes)
    }

    /// For agents.
    #[doc(hidden)]
    pub async fn check_in(&self, call: v1::CheckInRequest) -> Result<v1::CheckInResponse, Error> {
        self.reply(self.dispatch().check_in(call).await)
    }

    /// For agents. Returns the ids of the plans that are banned.
    #[doc(hidden)]
    pub async fn report(&self, call: v1::ReportRequest) -> Result<Vec<String>, Error> {
        Ok(self.reply(self.dispatch().report(call).await)?.banned)
    }

    /// For agents.
    #[doc(hidden)]
    pub async fn offer_plan(
        &self,
        call: v1::OfferPlanRequest,
    ) -> Result<v1::OfferPlanResponse, Error> {
        self.reply(self.dispatch().offer_plan(call).await)
    }

    /// For agents.
    #[doc(hidden)]
    pub async fn verdict(
        &self,
        call: v1::GetVerdictRequest,
    ) -> Result<v1::GetVerdictResponse, Error> {
        self.reply(self.dispatch().get_verdict(call).await)
    }

    fn dispatch(&self) -> DispatchClient<Connection> {
        DispatchClient::new(self.connection.clone()).max_decoding_message_size(LARGEST_ANSWER)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_are_laid_out_as_in_megatron() {
        let ranks =
            |groups: &[v1::Group]| Vec::from_iter(groups.iter().map(|group| group.ranks.clone()));
        let [(_, tp), (_, pp), (_, dp)] = parallel_groups(2, 4, 2);
        assert_eq!(ranks(&tp[..2]), [[0, 1], [2, 3]]);
        assert_eq!(ranks(&dp[..3]), [[0, 2], [1, 3], [4, 6]]);
        assert_eq!(ranks(&pp), [[0, 4, 8, 12], [1, 5, 9, 13], [2, 6, 10, 14], [3, 7, 11, 15]]);
    }
}
