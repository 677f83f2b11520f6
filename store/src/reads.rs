//! Reads single entries. Those that are asked for while the database is busy share its next query,
//! since a round trip costs far more than a row. No caller gets what was read before it asked.

use std::sync::Arc;
use std::time::Duration;

use collsynth_model::RequestKey;
use futures::StreamExt;
use futures::channel::{mpsc, oneshot};
use futures::future::join_all;
use sqlx::PgPool;

use crate::{Entry, Error, Result, entry};

/// Few, so that under load the queries grow and do not multiply.
const QUERIES_AT_ONCE: usize = 2;
/// A query that takes longer no longer counts, so a silent connection holds up only its own callers.
const SLOW_QUERY: Duration = Duration::from_millis(100);
const KEYS_PER_QUERY: usize = 1000;

type Answer = oneshot::Sender<Result<Option<Entry>, Arc<sqlx::Error>>>;

#[derive(Clone)]
pub struct Reads(mpsc::UnboundedSender<(RequestKey, Answer)>);

impl Reads {
    /// Its task ends when the last clone is dropped.
    pub fn start(pool: PgPool) -> Self {
        let (sender, asked) = mpsc::unbounded();
        let query = move |asked| {
            let query = tokio::spawn(read(pool.clone(), asked));
            async { _ = tokio::time::timeout(SLOW_QUERY, query).await }
        };
        tokio::spawn(
            asked.ready_chunks(KEYS_PER_QUERY).for_each_concurrent(QUERIES_AT_ONCE, query),
        );
        Self(sender)
    }

    pub async fn entry(&self, key: RequestKey) -> Result<Option<Entry>> {
        let (answer, answered) = oneshot::channel();
        self.0.unbounded_send((key, answer)).map_err(Error::database)?;
        answered.await.map_err(Error::database)?.map_err(Error::database)
    }
}

async fn read(pool: PgPool, asked: Vec<(RequestKey, Answer)>) {
    let (keys, mut answers): (Vec<_>, Vec<_>) = asked.into_iter().unzip();
    let all_have_left = async { join_all(answers.iter_mut().map(Answer::cancellation)).await };
    let entries = tokio::select! {
        biased;
        _ = all_have_left => return,
        entries = entry::read_many(&pool, &keys) => entries.map_err(Arc::new),
    };
    for (key, answer) in keys.iter().zip(answers) {
        _ = answer.send(entries.as_ref().map(|all| all.get(key).cloned()).map_err(Arc::clone));
    }
}
