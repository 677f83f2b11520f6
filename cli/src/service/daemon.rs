//! `serve` and `worker`: the processes that run until they are told to stop.

use std::net::{SocketAddr, ToSocketAddrs};
use std::num::NonZeroU32;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, bail};
use collsynth_model::{MAX_RANKS, parse_size};
use collsynth_server::{Engine, Limits, Tls, Tokens};
use collsynth_store::{Database, PrivatePostgres, Store};
use collsynth_synthesize::{ENGINE_VERSION, check_method};
use humantime::parse_duration;
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::telemetry::Telemetry;
use super::{CHILD_COMMAND, DEFAULT_ADDRESS};
use crate::failure::{Answer, Blame, Failure, Outcome};

/// After a signal, the time that calls and tasks get to end.
const GRACE: Duration = Duration::from_secs(8);
const MAX_SLOTS: i64 = 1024;
const LONGEST_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(clap::Args)]
pub struct ServeArguments {
    /// Port 0 takes a free one
    #[arg(long, env = "COLLSYNTH_LISTEN", value_name = "HOST:PORT", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// A Postgres database. Without it, the server runs a private one
    #[arg(long, env = "COLLSYNTH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: Option<String>,
    /// Where the private Postgres keeps its data [default: ~/.local/share/collsynth, or
    /// /var/lib/collsynth for root]
    #[arg(long, env = "COLLSYNTH_DATA_DIR", value_name = "DIR", conflicts_with = "database_url")]
    data_dir: Option<PathBuf>,
    /// The syntheses of each stage that this process runs at once. 0 leaves all to `collsynth worker`
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    workers: u16,
    /// How long an entry or a replaced plan is kept after its last use
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = parse_duration)]
    retention: Duration,
    #[command(flatten)]
    solver: SolverArguments,
    #[command(flatten)]
    limits: LimitArguments,
    #[command(flatten)]
    access: AccessArguments,
}

#[derive(clap::Args)]
pub struct WorkerArguments {
    /// The Postgres database of the servers
    #[arg(long, env = "COLLSYNTH_DATABASE_URL", hide_env_values = true, value_name = "URL")]
    database_url: String,
    /// First plans to work on at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    quick_slots: u16,
    /// Searches for better plans to run at once
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = slots())]
    deep_slots: u16,
    #[command(flatten)]
    solver: SolverArguments,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct SolverArguments {
    /// The memory that one synthesis may take
    #[arg(long, value_name = "SIZE", default_value = "16G", value_parser = parse_size)]
    solver_memory: u64,
    /// The time that a first plan may take
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = parse_time_limit)]
    quick_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Limits")]
struct LimitArguments {
    /// The most GPUs in a request
    #[arg(long, value_name = "N", default_value_t = MAX_RANKS)]
    max_ranks: usize,
    /// The longest search that a request may ask for
    #[arg(long, value_name = "TIME", default_value = "1h", value_parser = parse_time_limit)]
    max_budget: Duration,
    /// The most requests that each stage may have queued or running
    #[arg(long, value_name = "N", default_value = "10000")]
    max_queued: NonZeroU32,
    /// The most calls a second for each token or, without tokens, each address
    #[arg(long, value_name = "N", default_value = "50000")]
    max_rate: NonZeroU32,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
struct AccessArguments {
    /// Who may call: lines of `ROLE TOKEN`, where ROLE is agent, scheduler or operator
    #[arg(long, env = "COLLSYNTH_TOKENS", value_name = "FILE")]
    tokens: Option<PathBuf>,
    /// The server's certificate chain, as PEM
    #[arg(long, env = "COLLSYNTH_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, env = "COLLSYNTH_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Listen beyond loopback without TLS or without tokens
    #[arg(long)]
    insecure: bool,
}

fn slots() -> clap::builder::RangedI64ValueParser<u16> {
    clap::value_parser!(u16).range(..=MAX_SLOTS)
}

fn parse_time_limit(text: &str) -> anyhow::Result<Duration> {
    let limit = parse_duration(text)?;
    anyhow::ensure!(limit <= LONGEST_TIME, "the longest is a year");
    Ok(limit)
}

pub async fn serve(arguments: ServeArguments, json: bool) -> Outcome {
    // All that can be wrong with the arguments comes to light before Postgres is started.
    let address = resolve(&arguments.listen).bad_input()?;
    let config = arguments.server_config(address).bad_input()?;
    let database = arguments.database_url.as_deref().map(str::parse::<Database>);
    let database = database.transpose().bad_input()?;
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.with_context(|| format!("cannot listen on {address}")).could_not_finish()?;
    let _telemetry = Telemetry::start("collsynth-server", json).bad_input()?;

    let workers = arguments.solver.worker_config(arguments.workers, arguments.workers);
    if let Some(database) = database {
        return serve_from(&database, listener, config, workers, json).await;
    }
    let data_dir = arguments.data_dir.map_or_else(usual_data_dir, Ok).bad_input()?;
    let postgres = PrivatePostgres::start(&data_dir).await.could_not_finish()?;
    let outcome = serve_from(postgres.database(), listener, config, workers, json).await;
    postgres.stop().await;
    outcome
}

async fn serve_from(
    database: &Database,
    listener: TcpListener,
    config: collsynth_server::Config,
    workers: collsynth_worker::Config,
    json: bool,
) -> Outcome {
    // Two pools, so that a flood of calls cannot keep the workers from publishing.
    let (server_store, worker_store) = (connect(database).await?, connect(database).await?);
    let stop = stop_on_signal()?;
    let scheme = if config.tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr().could_not_finish()?);
    let line = if json { json!({ "url": url }).to_string() } else { format!("listening on {url}") };
    println!("{line}");

    let serving = async {
        let _stop_the_workers_too = stop.drop_guard_ref();
        collsynth_server::serve(server_store, listener, config, stop.clone()).await
    };
    let working = collsynth_worker::run(worker_store, workers, stop.clone());
    within_grace(&stop, async { tokio::join!(serving, working).0 }).await
}

pub async fn work(arguments: WorkerArguments, json: bool) -> Outcome {
    let WorkerArguments { database_url, quick_slots, deep_slots, solver } = arguments;
    if quick_slots + deep_slots == 0 {
        return Err(Failure::BadInput(anyhow::anyhow!("a worker needs at least one slot")));
    }
    let database = database_url.parse::<Database>().bad_input()?;
    let _telemetry = Telemetry::start("collsynth-worker", json).bad_input()?;
    let store = connect(&database).await?;
    let stop = stop_on_signal()?;
    tracing::info!(quick_slots, deep_slots, "working");
    let config = solver.worker_config(quick_slots, deep_slots);
    within_grace(&stop, async {
        collsynth_worker::run(store, config, stop.clone()).await;
        Ok(())
    })
    .await
}

impl ServeArguments {
    fn server_config(&self, address: SocketAddr) -> anyhow::Result<collsynth_server::Config> {
        let AccessArguments { tokens, tls_cert, tls_key, insecure } = &self.access;
        let is_guarded = tokens.is_some() && tls_cert.is_some();
        if !(address.ip().is_loopback() || is_guarded || *insecure) {
            bail!(
                "other machines can reach {address}: give --tls-cert, --tls-key and --tokens, \
                 or else --insecure"
            );
        }
        let tokens = tokens
            .as_deref()
            .map(|path| read(path)?.parse::<Tokens>().with_context(|| path.display().to_string()));
        let tls = tls_cert.as_deref().zip(tls_key.as_deref()).map(|(certificates, key)| {
            let unusable =
                || format!("cannot use {} with {}", certificates.display(), key.display());
            Tls::new(read(certificates)?.as_bytes(), read(key)?.as_bytes()).with_context(unusable)
        });
        Ok(collsynth_server::Config {
            engine: Engine {
                version: ENGINE_VERSION,
                check: |request| check_method(request).map_err(|error| error.to_string()),
            },
            limits: Limits {
                ranks: self.limits.max_ranks,
                budget: self.limits.max_budget,
                queued: self.limits.max_queued.get(),
                calls_per_second: self.limits.max_rate,
            },
            retention: self.retention,
            tokens: tokens.transpose()?,
            tls: tls.transpose()?,
        })
    }
}

impl SolverArguments {
    fn worker_config(&self, quick_slots: u16, deep_slots: u16) -> collsynth_worker::Config {
        let child = || {
            // This very program, even after an upgrade has replaced its file.
            let mut command = tokio::process::Command::new("/proc/self/exe");
            command.arg0("collsynth").arg(CHILD_COMMAND);
            command
        };
        collsynth_worker::Config {
            quick_slots: quick_slots.into(),
            deep_slots: deep_slots.into(),
            memory_cap: self.solver_memory,
            quick_timeout: self.quick_timeout,
            child: Box::new(child),
        }
    }
}

fn resolve(listen: &str) -> anyhow::Result<SocketAddr> {
    let first = listen.to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first.with_context(|| {
        format!("--listen takes HOST:PORT, such as {DEFAULT_ADDRESS}, not `{listen}`")
    })
}

fn read(path: &Path) -> anyhow::Result<String> {
    std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn usual_data_dir() -> anyhow::Result<PathBuf> {
    let shared = match std::env::var_os("XDG_DATA_HOME").filter(|folder| !folder.is_empty()) {
        Some(folder) => folder.into(),
        None if nix::unistd::geteuid().is_root() => PathBuf::from("/var/lib"),
        None => std::env::home_dir().context("give --data-dir")?.join(".local/share"),
    };
    Ok(shared.join("collsynth"))
}

async fn connect(database: &Database) -> Result<Store, Failure> {
    Store::connect(database).await.could_not_finish()
}

fn stop_on_signal() -> Result<CancellationToken, Failure> {
    let stop = CancellationToken::new();
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, stop) = (signal(kind).could_not_finish()?, stop.clone());
        tokio::spawn(async move {
            signals.recv().await;
            tracing::info!("stopping");
            stop.cancel();
        });
    }
    Ok(stop)
}

async fn within_grace(
    stop: &CancellationToken,
    work: impl Future<Output = anyhow::Result<()>>,
) -> Outcome {
    let overdue = async {
        stop.cancelled().await;
        tokio::time::sleep(GRACE).await;
    };
    tokio::select! {
        ended = work => ended.could_not_finish()?,
        () = overdue => tracing::warn!("stopped without handing back every task"),
    }
    Ok(Answer::Done)
}
