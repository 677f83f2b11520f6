//! Submitted programs. A worker verifies and prices each, since that can take any amount of memory.

use std::time::Duration;

use crate::{Result, Store};

const POLL: Duration = Duration::from_millis(50);

#[derive(sqlx::FromRow)]
pub struct Submission {
    /// A `v1::Request`.
    pub request: Vec<u8>,
    /// A `v1::Program`.
    pub program: Vec<u8>,
}

pub enum Verdict {
    Priced {
        plan_file: Vec<u8>,
        engine_version: u32,
    },
    /// The program is at fault.
    Refused(String),
    Failed(String),
}

impl Store {
    /// Queues the program, and waits for a worker of at least this engine version.
    pub async fn price_submission(
        &self,
        submission: Submission,
        engine_version: u32,
    ) -> Result<Verdict> {
        let mut transaction = self.pool.begin().await?;
        let insert = "insert into submissions (request, program) values ($1, $2) returning id";
        let insert = sqlx::query_scalar(insert).bind(submission.request).bind(submission.program);
        let id: i64 = insert.fetch_one(&mut *transaction).await?;
        self.enqueue_submission(&mut transaction, id, engine_version).await?;
        transaction.commit().await?;
        loop {
            tokio::time::sleep(POLL).await;
            let take = sqlx::query_as(
                "delete from submissions where id = $1 and engine_version is not null
                returning plan_file, engine_version, refusal, failure",
            );
            let taken: Option<(_, i32, _, _)> = take.bind(id).fetch_optional(&self.pool).await?;
            match taken {
                Some((Some(plan_file), version, ..)) => {
                    return Ok(Verdict::Priced { plan_file, engine_version: version as u32 });
                }
                Some((.., Some(why), _)) => return Ok(Verdict::Refused(why)),
                Some((.., why)) => return Ok(Verdict::Failed(Option::unwrap_or_default(why))),
                None => (),
            }
        }
    }

    /// `None` if it has its verdict already.
    pub async fn submission(&self, id: i64) -> Result<Option<Submission>> {
        let open =
            "select request, program from submissions where id = $1 and engine_version is null";
        Ok(sqlx::query_as(open).bind(id).fetch_optional(&self.pool).await?)
    }

    pub async fn give_verdict(&self, id: i64, verdict: Verdict) -> Result<()> {
        let text = |why: String| Some(why.replace('\0', ""));
        let (plan_file, engine_version, refusal, failure) = match verdict {
            Verdict::Priced { plan_file, engine_version } => {
                (Some(plan_file), engine_version, None, None)
            }
            Verdict::Refused(why) => (None, 0, text(why), None),
            Verdict::Failed(why) => (None, 0, None, text(why)),
        };
        sqlx::query(
            "update submissions set plan_file = $2, engine_version = $3, refusal = $4, failure = $5
            where id = $1",
        )
        .bind(id)
        .bind(plan_file)
        .bind(engine_version as i32)
        .bind(refusal)
        .bind(failure)
        .execute(&self.pool)
        .await?;
        Ok(())
    }
}
