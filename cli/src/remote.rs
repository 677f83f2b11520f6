//! What a command needs to ask a server.

use std::time::Duration;

use anyhow::anyhow;
use collsynth_client::{Client, Code, ConnectOptions, DEFAULT_ADDRESS, Error, retry, v1};
use collsynth_model::{PlanId, Request};
use collsynth_renumber::canonical_request;
use futures::StreamExt;

use crate::failure::{Blame, Failure};

/// How long a command waits for a server that has gone away.
pub const RESTART_TIME: Duration = Duration::from_secs(30);
/// How much longer than its budget a command waits for a search to start and to end.
const SEARCH_GRACE: Duration = Duration::from_secs(10);
/// A copy for another numbering is slower where its messages must be cut up. Past this factor, that
/// numbering gets a search of its own.
const SAME_TIME: f64 = 1.03;
const SLOW_ANSWER: Duration = Duration::from_secs(10);
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

pub type Summary = v1::PlanSummary;

#[derive(clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ServerArguments {
    /// The server: HOST:PORT, or https://HOST:PORT
    #[arg(long, env = "COLLSYNTH_SERVER", value_name = "URL")]
    server: Option<String>,
    #[command(flatten)]
    options: ConnectOptions,
}

pub struct Answered {
    pub id: PlanId,
    /// The server had this plan before it was asked.
    pub cached: bool,
    pinned: bool,
    /// With today's times, where the plan's file has those of the engine that made it.
    pub summary: Summary,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        match error {
            Error::Unreachable { .. } => {
                Failure::CouldNotFinish(anyhow!("{error}. Is `collsynth serve` running there?"))
            }
            _ if error.is_bad_request() => Failure::BadInput(error.into()),
            _ => Failure::CouldNotFinish(error.into()),
        }
    }
}

impl ServerArguments {
    pub fn is_set(&self) -> bool {
        self.url().is_some()
    }

    /// A plan's file, checked against `id`, which may be the start of one.
    pub fn fetch_plan(&self, id: &str) -> Result<Vec<u8>, Failure> {
        block_on(async { Ok(self.connect().await?.fetch_plan(id).await?) })
    }

    /// As [`Self::plan`], from the entry that jobs use, in which the GPUs have their canonical
    /// numbers. But an entry for the request's own numbering goes first: it may hold a pin.
    pub fn shared_plan(
        &self,
        request: &Request,
        budget: Duration,
        mut on_better: impl FnMut(&Summary),
    ) -> Result<Answered, Failure> {
        let key = request.key().to_string();
        let lacks_entry = || {
            block_on(async {
                let client = self.connect().await?;
                let watched = retry(RESTART_TIME, || client.watch_entry(&key)).await;
                Ok(watched.is_err_and(|error| error.code() == Code::NotFound))
            })
        };
        if request.method.is_none()
            && let Some((shared, _)) = canonical_request(request)
            && shared.key().to_string() != key
            && lacks_entry()?
        {
            let Answered { cached, pinned, summary, .. } =
                self.plan(&shared, budget, &mut on_better)?;
            let copy = block_on(async {
                let client = self.connect().await?;
                Ok(retry(RESTART_TIME, || client.renumber_plan(&summary.id, request)).await)
            });
            match copy? {
                Ok(copy) if pinned || copy.predicted_us <= summary.predicted_us * SAME_TIME => {
                    return Ok(Answered {
                        id: copy.id.parse().could_not_finish()?,
                        cached,
                        pinned,
                        summary: copy,
                    });
                }
                Err(error) if pinned || !error.is_bad_request() => return Err(error.into()),
                _ => {}
            }
        }
        self.plan(request, budget, on_better)
    }

    /// Waits for the budget's search. `on_better` sees the first plan and each one after it.
    fn plan(
        &self,
        request: &Request,
        budget: Duration,
        mut on_better: impl FnMut(&Summary),
    ) -> Result<Answered, Failure> {
        block_on(async {
            let client = self.connect().await?;
            let notice = tokio::spawn(async {
                tokio::time::sleep(SLOW_ANSWER).await;
                eprintln!("still waiting for a worker's first plan: see `collsynth cache list`");
            });
            let first = retry(RESTART_TIME, || client.request_plan(request, budget)).await?;
            notice.abort();
            on_better(&first.plan);

            let mut entry = first.entry;
            let search = follow(&client, &mut entry, budget, on_better);
            match tokio::time::timeout(budget + SEARCH_GRACE, search).await {
                Ok(ended) => ended?,
                Err(_) => eprintln!(
                    "warning: the server's search has not ended; this is its best plan so far"
                ),
            }
            if let Some(failure) = &entry.failure {
                eprintln!("warning: the search for a better plan failed: {}", failure.message);
            }
            let plan = entry.plan.ok_or(anyhow!("the plan was withdrawn")).could_not_finish()?;
            let cached = first.cached && plan.id == first.plan.id;
            Ok(Answered {
                id: plan.id.parse().could_not_finish()?,
                cached,
                pinned: entry.pinned,
                summary: plan,
            })
        })
    }

    /// With no `--server`, this is the address that `serve` listens on by default.
    pub async fn connect(&self) -> Result<Client, Error> {
        Client::connect(self.url().unwrap_or(DEFAULT_ADDRESS), &self.options).await
    }

    /// An empty variable counts as unset.
    fn url(&self) -> Option<&str> {
        self.server.as_deref().filter(|url| !url.is_empty())
    }
}

/// Keeps `entry` up to date until `budget` has been searched, across restarts of the server.
async fn follow(
    client: &Client,
    entry: &mut v1::Entry,
    budget: Duration,
    mut on_better: impl FnMut(&Summary),
) -> Result<(), Error> {
    while is_searching(entry, budget) {
        let watched: Result<(), Error> = async {
            let mut changes = client.watch_entry(&entry.key).await?;
            while is_searching(entry, budget)
                && let Some(changed) = changes.next().await.transpose()?
            {
                changed.plan.iter().filter(|_| changed.plan != entry.plan).for_each(&mut on_better);
                *entry = changed;
            }
            Ok(())
        }
        .await;
        match watched {
            Err(error) if error.is_transient() => tokio::time::sleep(RECONNECT_PAUSE).await,
            other => return other,
        }
    }
    Ok(())
}

fn is_searching(entry: &v1::Entry, budget: Duration) -> bool {
    let searched = entry.searched.and_then(|searched| Duration::try_from(searched).ok());
    collsynth_proto::is_in_progress(entry)
        && !entry.pinned
        && searched.unwrap_or_default().as_millis() < budget.as_millis()
}

pub fn block_on<T>(work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
    let runtime = tokio::runtime::Runtime::new().could_not_finish()?;
    let result = runtime.block_on(work);
    // Dropping the runtime would wait for a verification that nobody needs any more.
    runtime.shutdown_background();
    result
}
