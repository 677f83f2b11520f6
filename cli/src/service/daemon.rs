//! `serve` and `worker`: the processes that run until they are told to stop.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::Context;
use collsynth_store::{Database, PrivatePostgres, Store};
use serde_json::json;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

use super::daemon_arguments::{ServeArguments, WorkerArguments, resolve, usual_data_dir};
use super::telemetry::Telemetry;
use crate::failure::{Answer, Blame, Failure, Outcome};

/// After a signal, the time that calls and tasks get to end.
const GRACE: Duration = Duration::from_secs(8);

pub async fn serve(arguments: ServeArguments, json: bool) -> Outcome {
    // All that can be wrong with the arguments comes to light before Postgres is started.
    let address = resolve(&arguments.listen).bad_input()?;
    let config = arguments.server_config(address).bad_input()?;
    let database = arguments.database_url.as_deref().map(database).transpose()?;
    let listener = listen(address).await?;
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
    let server_store = connect(database).await?;
    let worker_store = server_store.with_own_pool();
    if workers.quick_slots > 0 {
        // So that the server is ready from its first call on.
        worker_store.announce_worker(collsynth_worker::PRICER.version).await.could_not_finish()?;
    }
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
    let WorkerArguments { database_url, listen: probes, quick_slots, deep_slots, solver } =
        arguments;
    if quick_slots + deep_slots == 0 {
        return Err(Failure::BadInput(anyhow::anyhow!("a worker needs at least one slot")));
    }
    let database = database(&database_url)?;
    let probes = match probes {
        Some(address) => Some(listen(resolve(&address).bad_input()?).await?),
        None => None,
    };
    let _telemetry = Telemetry::start("collsynth-worker", json).bad_input()?;
    let store = connect(&database).await?;
    let stop = stop_on_signal()?;
    tracing::info!(quick_slots, deep_slots, "working");
    if let Some(listener) = probes {
        tokio::spawn(collsynth_server::serve_worker_probes(listener, store.clone()));
    }
    let config = solver.worker_config(quick_slots, deep_slots);
    within_grace(&stop, async {
        collsynth_worker::run(store, config, stop.clone()).await;
        Ok(())
    })
    .await
}

async fn listen(address: std::net::SocketAddr) -> Result<TcpListener, Failure> {
    let listener = TcpListener::bind(address).await;
    listener.with_context(|| format!("cannot listen on {address}")).could_not_finish()
}

/// Every user can read a command line. If the URL is on ours, this process starts again, with the
/// URL in its environment.
fn database(url: &str) -> Result<Database, Failure> {
    let database = url.parse().bad_input()?;
    let mut words: Vec<_> = std::env::args_os().collect();
    let starts = |word: &std::ffi::OsString| word.as_encoded_bytes().starts_with(b"--database-url");
    let Some(flag) = words.iter().position(starts) else { return Ok(database) };
    words.drain(flag..=flag + usize::from(words[flag] == "--database-url"));
    let mut again = Command::new(std::env::current_exe().could_not_finish()?);
    again.arg0(&words[0]).args(&words[1..]).env("COLLSYNTH_DATABASE_URL", url);
    Err(again.exec()).context("cannot start again without the database's URL").could_not_finish()
}

async fn connect(database: &Database) -> Result<Store, Failure> {
    Store::connect(database).await.could_not_finish()
}

fn stop_on_signal() -> Result<CancellationToken, Failure> {
    // Once it has been listened for, it no longer ends the process. Changed files are read anyway.
    drop(signal(SignalKind::hangup()).could_not_finish()?);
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
