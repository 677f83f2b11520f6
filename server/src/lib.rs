//! The gRPC front end. It keeps nothing that is not in the database, and never synthesizes.
//!
//! Internal to collsynth: this interface may change in any release.

mod access;
mod arguments;
mod cache;
mod copies;
mod credentials;
pub mod describe;
mod dispatch;
mod errors;
mod fleet;
mod items;
mod listener;
mod lookup;
mod messages;
mod metrics;
mod planner;
mod readiness;
mod reloaded;
mod requests;
mod sources;
mod tokens;
mod upkeep;
mod usage;
mod web;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use collsynth_model::Request;
use collsynth_proto::v1::cache_server::CacheServer;
use collsynth_proto::v1::dispatch_server::DispatchServer;
use collsynth_proto::v1::planner_server::PlannerServer;
use collsynth_store::{Changes, Pricer, Store, Usage, continue_trace};
use collsynth_topology::ClusterNetwork;
use futures::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tower::ServiceBuilder;
use tower::limit::GlobalConcurrencyLimitLayer;

use crate::access::Gate;
use crate::dispatch::Numberings;
pub use crate::listener::Tls;
use crate::lookup::HotFiles;
use crate::metrics::Metrics;
pub use crate::reloaded::Reloaded;
use crate::requests::Resolver;
use crate::tokens::Role;
pub use crate::tokens::Tokens;
pub use crate::web::serve_worker_probes;

const PLANNER_MESSAGE_BYTES: usize = 8 << 20;
/// A submitted program is one message. Only operators get as far as sending one.
const CACHE_MESSAGE_BYTES: usize = 256 << 20;
const CALLS_AT_ONCE: usize = 16_384;
const STREAMS_PER_CONNECTION: u32 = 1_024;
/// For a caller that sets no deadline.
const LONGEST_CALL: Duration = Duration::from_secs(3600);
const KEEP_ALIVE: Duration = Duration::from_secs(30);
/// An idle or stalled connection would hold up a graceful shutdown for ever.
const DRAIN: Duration = Duration::from_secs(2);

type Reply<T> = Result<tonic::Response<T>, Status>;

pub struct Config {
    pub engine: Engine,
    pub limits: Limits,
    /// What jobs are priced on.
    pub network: ClusterNetwork,
    /// How long an unused entry or a replaced plan is kept.
    pub retention: Duration,
    /// Without tokens, the server's own user and root are operators, as are callers from elsewhere.
    pub tokens: Option<Arc<Reloaded<Tokens>>>,
    pub tls: Option<Arc<Reloaded<Tls>>>,
}

/// The little that a server needs from the synthesizer, which it does not link.
pub struct Engine {
    pub pricer: Pricer,
    /// Refuses what no method will take.
    pub check: fn(&Request) -> Result<(), String>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub ranks: usize,
    pub budget: Duration,
    /// The entries that each stage may have in progress.
    pub queued: u32,
    /// For each token or, without tokens, each local user or other address.
    pub calls_per_second: std::num::NonZeroU32,
}

/// What the handlers of all services share.
struct Shared {
    store: Store,
    engine: Engine,
    limits: Limits,
    network: ClusterNetwork,
    tokens: Option<Arc<Reloaded<Tokens>>>,
    tls: Option<Arc<Reloaded<Tls>>>,
    resolver: Resolver,
    numberings: Numberings,
    cores: Arc<Semaphore>,
    changes: Changes,
    hot_files: HotFiles,
    usage: Mutex<Usage>,
    metrics: Metrics,
    is_ready: AtomicBool,
    stop: CancellationToken,
}

impl Shared {
    async fn unless_stopping<T>(&self, waiting: impl Future<Output = T>) -> Result<T, Status> {
        self.stop.run_until_cancelled(waiting).await.ok_or_else(errors::stopping)
    }

    /// Runs work that takes the processor away from the threads that answer calls, a few at a time.
    async fn compute<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, Status> + Send + 'static,
    ) -> Result<T, Status> {
        let turn = self.cores.clone().acquire_owned().await;
        let working = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            work()
        });
        working.await.map_err(errors::panicked)?
    }
}

/// Serves until `stop`, and then ends the calls that are waiting with UNAVAILABLE.
// Boxed, so that it is compiled here and not in the command line, which is less optimized.
pub fn serve(
    store: Store,
    listener: TcpListener,
    config: Config,
    stop: CancellationToken,
) -> LocalBoxFuture<'static, anyhow::Result<()>> {
    Box::pin(serve_until_stopped(store, listener, config, stop))
}

async fn serve_until_stopped(
    store: Store,
    listener: TcpListener,
    config: Config,
    stop: CancellationToken,
) -> anyhow::Result<()> {
    let Config { engine, limits, network, retention, tokens, tls } = config;
    let shared = Arc::new(Shared {
        store,
        engine,
        limits,
        network,
        tokens: tokens.clone(),
        tls: tls.clone(),
        resolver: Resolver::default(),
        numberings: Numberings::default(),
        cores: Arc::new(Semaphore::new(
            2 * std::thread::available_parallelism().map_or(1, usize::from),
        )),
        changes: Changes::default(),
        hot_files: HotFiles::default(),
        usage: Mutex::default(),
        metrics: Metrics::default(),
        is_ready: AtomicBool::default(),
        stop: stop.clone(),
    });
    let incoming = listener::connections(listener, tls, tokens.is_none())?;
    let gate = Arc::new(Gate::new(tokens, limits.calls_per_second));
    let planner = PlannerServer::new(planner::Service(shared.clone()))
        .max_decoding_message_size(PLANNER_MESSAGE_BYTES);
    let cache = CacheServer::new(cache::Service(shared.clone()))
        .max_decoding_message_size(CACHE_MESSAGE_BYTES);
    let dispatch = DispatchServer::new(dispatch::Service(shared.clone()))
        .max_decoding_message_size(PLANNER_MESSAGE_BYTES);
    let (health, health_service) = tonic_health::server::health_reporter();
    shared.report_readiness(&health, shared.can_serve_a_miss().await).await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(collsynth_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };

    let routes = Routes::new(health_service)
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(InterceptedService::new(planner, gate.clone().admitting(Role::Agent)))
        .add_service(InterceptedService::new(dispatch, gate.clone().admitting(Role::Agent)))
        .add_service(InterceptedService::new(cache, gate.clone().admitting(Role::Operator)))
        .into_axum_router()
        .layer(axum::middleware::from_fn(access::note_change))
        .layer(axum::middleware::from_fn_with_state(shared.clone(), metrics::count_call))
        .merge(web::routes(&shared, &gate))
        .fallback(web::not_found);

    let serving = Server::builder()
        .accept_http1(true)
        .trace_fn(|request| {
            let parent = request.headers().get("traceparent").and_then(|value| value.to_str().ok());
            let (path, by) = (request.uri().path(), tracing::field::Empty);
            continue_trace(tracing::info_span!("call", path, by), parent)
        })
        .timeout(LONGEST_CALL)
        .http2_keepalive_interval(Some(KEEP_ALIVE))
        .max_concurrent_streams(STREAMS_PER_CONNECTION)
        .layer(
            ServiceBuilder::new()
                .load_shed()
                .layer(GlobalConcurrencyLimitLayer::new(CALLS_AT_ONCE)),
        )
        .add_routes(routes.into())
        .serve_with_incoming_shutdown(incoming, async {
            stop.cancelled().await;
            shared.report_readiness(&health, false).await;
        });
    let background = async {
        stop.run_until_cancelled(shared.keep_up(&health, &gate, retention)).await;
        tokio::time::sleep(DRAIN).await;
    };
    tokio::select! {
        served = serving => served?,
        () = background => (),
    }
    _ = tokio::time::timeout(DRAIN, shared.record_usage()).await;
    Ok(())
}
