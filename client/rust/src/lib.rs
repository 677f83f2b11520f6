//! The client of a collsynth server. The comments in `proto/collsynth/v1` describe each call.
//!
//! ```no_run
//! use std::time::Duration;
//!
//! use collsynth_client::{Client, ConnectOptions, Error, v1};
//!
//! # async fn example() -> Result<(), Error> {
//! let client = Client::connect("127.0.0.1:7470", &ConnectOptions::default()).await?;
//! let source = Some(v1::topology_source::Source::Name("dgx1".into()));
//! let topology = v1::TopologySource { source, ..Default::default() };
//! let request = v1::Request {
//!     machine: Some(v1::request::Machine::TopologySource(topology)),
//!     collective: Some(v1::Collective { kind: v1::Kind::Allreduce.into(), ..Default::default() }),
//!     size: 64 << 20,
//!     ..Default::default()
//! };
//! let answer = client.request_plan(request, Duration::from_secs(5)).await?;
//! let file = client.fetch_plan(&answer.plan.id).await?;
//! # Ok(())
//! # }
//! ```

mod connect;
mod dispatch;
mod error;
mod retry;

use std::time::Duration;

use collsynth_model::PlanId;
pub use collsynth_proto::v1;
use collsynth_proto::v1::cache_client::CacheClient;
use collsynth_proto::v1::planner_client::PlannerClient;
use futures::{Stream, StreamExt};
pub use prost_types;
pub use tonic::Code;
use tonic::{Response, Status};

pub use crate::connect::ConnectOptions;
use crate::connect::Connection;
pub use crate::dispatch::parallel_groups;
pub use crate::error::Error;
pub use crate::retry::retry;

/// Where `collsynth serve` listens unless it is told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7470";

/// A connection to one server. Cheap to clone, and it reconnects by itself.
#[derive(Clone)]
pub struct Client {
    url: String,
    connection: Connection,
}

/// The best plan so far for a request.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Answer {
    pub plan: v1::PlanSummary,
    pub entry: v1::Entry,
    /// The plan was there when the request came.
    pub cached: bool,
    /// What the server assumed, or doubts, about a topology that was given as a name or as text.
    pub notes: Vec<String>,
}

impl Client {
    /// `url` is `http://HOST:PORT`, `https://HOST:PORT`, or `HOST:PORT` for the first.
    pub async fn connect(url: &str, options: &ConnectOptions) -> Result<Self, Error> {
        Ok(Self {
            url: url.trim().to_owned(),
            connection: connect::open(url.trim(), options).await?,
        })
    }

    /// On a miss this waits for the first plan. The search for better ones then goes on for
    /// `budget`: see [`Self::watch_entry`].
    pub async fn request_plan(
        &self,
        request: impl Into<v1::Request>,
        budget: Duration,
    ) -> Result<Answer, Error> {
        let longest = prost_types::Duration { seconds: i64::MAX, nanos: 0 };
        let budget = Some(budget.try_into().unwrap_or(longest));
        let call = v1::RequestPlanRequest { request: Some(request.into()), budget, no_wait: false };
        let response = self.reply(self.planner().request_plan(call).await)?;
        let entry = response.entry.ok_or(Error::Incomplete)?;
        let plan = entry.plan.clone().ok_or(Error::Incomplete)?;
        Ok(Answer { plan, entry, cached: response.cached, notes: response.notes })
    }

    /// The entry now and at each change, until no work on it is left.
    pub async fn watch_entry(
        &self,
        key: &str,
    ) -> Result<impl Stream<Item = Result<v1::Entry, Error>> + Unpin + use<>, Error> {
        let call = v1::WatchEntryRequest { key: key.into() };
        let changes = self.reply(self.planner().watch_entry(call).await)?;
        let url = self.url.clone();
        Ok(changes.map(move |change| {
            change.map_err(|status| Error::of(&url, status))?.entry.ok_or(Error::Incomplete)
        }))
    }

    /// A copy, in the request's own numbering, of a plan for it in the canonical one.
    pub async fn renumber_plan(
        &self,
        id: &str,
        request: &collsynth_model::Request,
    ) -> Result<v1::PlanSummary, Error> {
        let call = v1::RenumberPlanRequest { id: id.into(), request: Some(request.into()) };
        self.reply(self.planner().renumber_plan(call).await)?.plan.ok_or(Error::Incomplete)
    }

    /// A plan's file, checked against `id`, which may be the start of one. The program in it still
    /// has to be verified.
    pub async fn fetch_plan(&self, id: &str) -> Result<Vec<u8>, Error> {
        let id = id.trim().to_lowercase();
        let call = v1::FetchPlanRequest { id: id.clone() };
        let mut pieces = self.reply(self.planner().fetch_plan(call).await)?;
        let (mut file, mut whole_id) = (Vec::new(), String::new());
        while let Some(piece) = pieces.next().await {
            let piece = piece.map_err(|status| Error::of(&self.url, status))?;
            file.extend_from_slice(&piece.data);
            whole_id = piece.id;
        }
        let found = PlanId::of(&file).to_string();
        if found != whole_id || !found.starts_with(&id) {
            return Err(Error::WrongHash { id, found });
        }
        Ok(file)
    }

    /// One page of entries.
    pub async fn list_entries(
        &self,
        call: v1::ListEntriesRequest,
    ) -> Result<v1::ListEntriesResponse, Error> {
        self.reply(self.cache().list_entries(call).await)
    }

    /// An entry with all its plans, their latest runs, and its bans.
    pub async fn entry(&self, key: &str) -> Result<v1::GetEntryResponse, Error> {
        self.reply(self.cache().get_entry(v1::GetEntryRequest { key: key.into() }).await)
    }

    pub async fn stats(&self) -> Result<v1::GetStatsResponse, Error> {
        self.reply(self.cache().get_stats(v1::GetStatsRequest {}).await)
    }

    pub async fn pin_plan(&self, id: &str) -> Result<v1::Entry, Error> {
        let call = v1::PinPlanRequest { id: id.into() };
        self.reply(self.cache().pin_plan(call).await)?.entry.ok_or(Error::Incomplete)
    }

    pub async fn unpin_entry(&self, key: &str) -> Result<v1::Entry, Error> {
        let call = v1::UnpinEntryRequest { key: key.into() };
        self.reply(self.cache().unpin_entry(call).await)?.entry.ok_or(Error::Incomplete)
    }

    /// Returns the whole key.
    pub async fn evict_entry(&self, key: &str) -> Result<String, Error> {
        let call = v1::EvictEntryRequest { key: key.into() };
        Ok(self.reply(self.cache().evict_entry(call).await)?.key)
    }

    /// Returns the whole id.
    pub async fn ban_plan(&self, id: &str, reason: &str) -> Result<String, Error> {
        let call = v1::BanPlanRequest { id: id.into(), reason: reason.into() };
        Ok(self.reply(self.cache().ban_plan(call).await)?.id)
    }

    /// Returns the whole id.
    pub async fn unban_plan(&self, id: &str) -> Result<String, Error> {
        Ok(self.reply(self.cache().unban_plan(v1::UnbanPlanRequest { id: id.into() }).await)?.id)
    }

    pub async fn cancel_synthesis(&self, key: &str) -> Result<v1::Entry, Error> {
        let call = v1::CancelSynthesisRequest { key: key.into() };
        self.reply(self.cache().cancel_synthesis(call).await)?.entry.ok_or(Error::Incomplete)
    }

    pub async fn submit_program(
        &self,
        call: v1::SubmitProgramRequest,
    ) -> Result<v1::SubmitProgramResponse, Error> {
        self.reply(self.cache().submit_program(call).await)
    }

    /// Every ban, and then every plan with its verdicts.
    pub async fn items(
        &self,
    ) -> Result<impl Stream<Item = Result<v1::Item, Error>> + Unpin + use<>, Error> {
        let mut cache = self.cache().max_decoding_message_size(usize::MAX);
        let (items, url) =
            (self.reply(cache.get_items(v1::GetItemsRequest {}).await)?, self.url.clone());
        Ok(items.map(move |next| {
            next.map_err(|status| Error::of(&url, status))?.item.ok_or(Error::Incomplete)
        }))
    }

    pub async fn import_item(&self, item: v1::Item) -> Result<(), Error> {
        self.reply(self.cache().import_item(v1::ImportItemRequest { item: Some(item) }).await)
            .map(drop)
    }

    fn planner(&self) -> PlannerClient<Connection> {
        PlannerClient::new(self.connection.clone())
    }

    fn cache(&self) -> CacheClient<Connection> {
        CacheClient::new(self.connection.clone())
    }

    fn reply<T>(&self, reply: Result<Response<T>, Status>) -> Result<T, Error> {
        reply.map(Response::into_inner).map_err(|status| Error::of(&self.url, status))
    }
}
