//! What running jobs report, and the sums of it.

use std::time::{Duration, SystemTime};

use collsynth_proto::news::MOST_JOBS;
use collsynth_proto::v1;
use collsynth_store::SavingsFilter;
use itertools::Itertools;
use tonic::Status;

use crate::Shared;
use crate::arguments::{check_line, check_name, past_time};
use crate::errors::{invalid, of_store, over_limit};

const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

impl Shared {
    /// Returns the ids of the reported plans that are banned.
    pub async fn report(&self, call: v1::ReportRequest) -> Result<Vec<String>, Status> {
        check_name("node", &call.node)?;
        if call.jobs.len() > MOST_JOBS {
            return Err(over_limit(format!("a report may have {MOST_JOBS} jobs")));
        }
        let names = call.jobs.iter().map(|news| &news.job);
        if call.id == 0 || !call.jobs.iter().all(v1::JobNews::has_names) || !{ names }.all_unique()
        {
            return Err(invalid("a report needs an id, and a name of its own for each job"));
        }
        let jobs = call.jobs.into_iter().map(v1::JobNews::checked).collect();
        let report = v1::ReportRequest { jobs, ..call };
        self.store.add_savings(&report).await.map_err(of_store)?;
        for news in &report.jobs {
            for verdict in &news.verdicts {
                self.store.add_verdict(verdict, SystemTime::now()).await.map_err(of_store)?;
            }
            for plan in &news.wrong_plans {
                let detail = format!("in job {} of {}", news.job, news.user);
                self.ban_wrong_plan(&report.node, plan, &detail).await?;
            }
        }
        let held = report.jobs.iter().flat_map(|news| &news.plans).collect_vec();
        self.store.banned_among(&held).await.map_err(of_store)
    }

    pub async fn ban_wrong_plan(
        &self,
        node: &str,
        plan: &v1::HeldPlan,
        detail: &str,
    ) -> Result<(), Status> {
        let reason = format!("it gave a wrong result on {node} ({detail})");
        let is_banned = self.store.ban_wrong_plan(node, plan, &reason).await.map_err(of_store)?;
        tracing::error!(plan = plan.id, is_banned, "{reason}");
        Ok(())
    }

    pub async fn savings(
        &self,
        call: &v1::ListSavingsRequest,
    ) -> Result<Vec<v1::SavingsRow>, Status> {
        let grouping = v1::Grouping::try_from(call.grouping).map_err(invalid)?;
        check_line("team", &call.team)?;
        check_line("job", &call.job)?;
        let since = call.start_time.map_or(Ok(SystemTime::now() - WEEK), past_time)?;
        let filter = SavingsFilter { since, team: &call.team, job: &call.job };
        self.store.savings(grouping, &filter).await.map_err(of_store)
    }
}
