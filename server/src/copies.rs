//! Copies of plans for other numberings of their GPUs.

use std::time::Duration;

use collsynth_model::PlanId;
use collsynth_proto::{decode_plan, v1};
use collsynth_renumber::{canonical_request, renumbered_for};
use collsynth_store::{Author, Candidate};
use collsynth_verify::verify;
use tonic::Status;

use crate::errors::{invalid, of_store};
use crate::{Shared, messages};

impl Shared {
    pub async fn renumber(&self, call: v1::RenumberPlanRequest) -> Result<v1::PlanSummary, Status> {
        let ((id, file), version) = (self.plan_file(&call.id).await?, self.engine.pricer.version);
        let message = call.request.ok_or_else(|| invalid("the request is missing"))?;
        let (request, _) = self.resolve(message).await?;
        let copy = self.compute(move || {
            let plan = decode_plan(&file).map_err(invalid)?;
            let shared = canonical_request(&request).filter(|it| it.0.key() == plan.request.key());
            let (_, ranks) = shared.ok_or_else(|| invalid("the plan is for another request"))?;
            let plan = renumbered_for(request, plan, &ranks).map_err(invalid)?;
            Candidate::new(&plan, version).map_err(invalid)
        });
        let copy = copy.await?;
        self.store.add_copy(id, &copy).await.map_err(of_store)?;
        Ok(messages::plan(copy.summary().clone()))
    }

    /// A pin holds for one request. So a copy first moves to the entry of its own.
    pub async fn settle_if_copy(&self, id: PlanId, caller: i64) -> Result<(), Status> {
        if self.store.is_copy(id).await.map_err(of_store)? {
            let (_, file) = self.plan_file(&id.to_string()).await?;
            let version = self.engine.pricer.version;
            let read = self.compute(move || {
                let plan = verify(decode_plan(&file).map_err(invalid)?).map_err(invalid)?;
                Ok((Candidate::new(&plan, version).map_err(invalid)?, plan.into_inner().request))
            });
            let (copy, request) = read.await?;
            self.enter_resolved(&request, self.demand(Duration::ZERO, caller)).await?;
            self.store.publish(&copy, Author::Operator { pin: true }).await.map_err(of_store)?;
        }
        Ok(())
    }
}
