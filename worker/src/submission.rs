//! A submitted program, from the queue to its verdict.

use collsynth_store::{Result, Submission, Verdict};
use collsynth_synthesize::ENGINE_VERSION;
use tokio::time::timeout;

use crate::Worker;
use crate::frame::{Finding, Order};
use crate::solver::Solver;

impl Worker {
    pub(crate) async fn price_submission(&self, id: i64) -> Result<()> {
        let Some(submission) = self.store.submission(id).await? else { return Ok(()) };
        self.store.give_verdict(id, self.verdict(submission).await).await
    }

    async fn verdict(&self, Submission { request, program }: Submission) -> Verdict {
        let memory_cap = self.config.memory_cap;
        let order = Order { request, program: Some(program), memory_cap, ..Order::default() };
        let mut solver = match Solver::spawn((self.config.child)(), order) {
            Ok(solver) => solver,
            Err(error) => return Verdict::Failed(error.to_string()),
        };
        match timeout(self.config.quick_timeout, solver.next()).await {
            Ok(Some(Finding::Plan(plan_file))) => {
                Verdict::Priced { plan_file, engine_version: ENGINE_VERSION }
            }
            Ok(Some(Finding::Refused(why))) => Verdict::Refused(why),
            Ok(Some(Finding::Failed(why) | Finding::Fault(why))) => Verdict::Failed(why),
            Ok(None) | Err(_) => {
                Verdict::Failed(format!("there was no verdict in {:?}", self.config.quick_timeout))
            }
        }
    }
}
