//! Moving a cache: its bans and plans out, and another's in.

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::{PlanId, RequestKey};
use collsynth_proto::v1::item::Content;
use collsynth_proto::{decode_plan, v1};
use collsynth_store::{Author, Candidate, Error, StoredBan};
use collsynth_verify::verify;
use futures::stream::{self, Stream, StreamExt};
use tonic::Status;

use crate::Shared;
use crate::arguments::{check_line, past_time};
use crate::errors::{invalid, of_store};

/// Older than every engine, so that no figure in the file counts.
const UNKNOWN_ENGINE: u32 = 0;

impl Shared {
    /// Reads each plan only when the caller is ready for it.
    pub async fn items(
        self: Arc<Self>,
    ) -> Result<impl Stream<Item = Result<Content, Status>>, Status> {
        let bans = self.store.all_bans().await.map_err(of_store)?;
        let bans = bans.into_iter().map(|ban| Ok(Content::Ban(ban.into())));
        let plans = self.store.all_plans().await.map_err(of_store)?;
        let plans = stream::iter(plans).filter_map(move |(id, pinned)| {
            let store = self.store.clone();
            async move {
                let file = match store.plan_file(id).await {
                    // It has gone since the list was made.
                    Err(Error::NotFound(_) | Error::Damaged) => return None,
                    Err(error) => return Some(Err(of_store(error))),
                    Ok(file) => file,
                };
                let verdicts = store.verdicts_of_plan(id).await.map_err(of_store);
                Some(
                    verdicts
                        .map(|verdicts| Content::Plan(v1::StoredPlan { file, pinned, verdicts })),
                )
            }
        });
        Ok(stream::iter(bans).chain(plans))
    }

    pub async fn import(&self, caller: i64, item: v1::Item) -> Result<(), Status> {
        match item.content {
            Some(Content::Ban(ban)) => self.import_ban(ban).await,
            Some(Content::Plan(plan)) => self.import_plan(caller, plan).await,
            _ => Err(invalid("this release does not know the item")),
        }
    }

    async fn import_ban(&self, stored: v1::StoredBan) -> Result<(), Status> {
        let v1::Ban { plan_id, reason, create_time } = stored.ban.unwrap_or_default();
        check_line("reason", &reason)?;
        let ban = StoredBan {
            plan_id: plan_id.parse::<PlanId>().map_err(invalid)?.0,
            key: stored.key.parse::<RequestKey>().map_err(invalid)?.0,
            program_hash: stored.program_hash[..].try_into().map_err(invalid)?,
            marks: Some(stored.marks).filter(|marks| !marks.is_empty()),
            reason,
            was_stored: stored.was_stored,
            created_at: past_time(create_time.unwrap_or_default())?.into(),
        };
        self.store.import_ban(&ban).await.map_err(of_store)?;
        tracing::info!(id = plan_id, ban.reason, "imported a ban");
        Ok(())
    }

    async fn import_plan(&self, caller: i64, stored: v1::StoredPlan) -> Result<(), Status> {
        let v1::StoredPlan { file, pinned, verdicts } = stored;
        let own_id = PlanId::of(&file).to_string();
        if !verdicts.iter().all(|verdict| verdict.is_sound() && verdict.plan_id == own_id) {
            return Err(invalid("a verdict is malformed, or is another plan's"));
        }
        let times =
            verdicts.iter().map(|verdict| past_time(verdict.create_time.unwrap_or_default()));
        let times = times.collect::<Result<Vec<_>, _>>()?;
        let read = self.compute(move || {
            let plan = verify(decode_plan(&file).map_err(invalid)?).map_err(invalid)?;
            let candidate = Candidate::new(&plan, UNKNOWN_ENGINE).map_err(invalid)?;
            Ok((candidate, v1::Request::from(&plan.request)))
        });
        let (candidate, request) = read.await?;
        let (request, _) = self.resolve(request).await?;
        let key = self.enter_resolved(&request, self.demand(Duration::ZERO, caller)).await?.key();
        self.publish(&candidate, Author::Import { pin: pinned }).await?;
        self.store.reprice(key, self.engine.pricer).await.map_err(of_store)?;
        // A file of an older format is stored under another id.
        let id = candidate.summary().id();
        for (verdict, time) in verdicts.into_iter().zip(times) {
            let verdict = v1::Verdict { plan_id: id.to_string(), ..verdict };
            self.store.add_verdict(&verdict, time).await.map_err(of_store)?;
        }
        tracing::info!(%id, pinned, "imported a plan");
        Ok(())
    }
}
