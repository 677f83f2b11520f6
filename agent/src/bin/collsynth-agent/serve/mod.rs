//! `collsynth-agent serve`: says what this node has, learns what it should have, and closes the gap.

mod folder;
mod relay;
mod runner;
mod wiring;

use std::collections::BTreeMap;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use collsynth_client::v1::run_report::Ending;
use collsynth_client::{Client, Code, ConnectOptions, DEFAULT_ADDRESS, Error, v1};
use collsynth_model::parse_size;
use collsynth_proto::is_name;
use collsynth_proto::news::{FOLDER_VARIABLE, USUAL_FOLDER};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};
use tracing_subscriber::EnvFilter;

use crate::{DeviceName, Failure};
use folder::Folder;
use relay::Relay;

const FIRST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
const RETRY_STAGING: Duration = Duration::from_secs(10);
/// The server answers a check-in within 3 s, and takes an agent for silent after 15.
const CALL_TIME: Duration = Duration::from_secs(8);
/// A link can die while the node lives.
const READ_WIRING_EVERY: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Arguments {
    /// The server: HOST:PORT, or https://HOST:PORT
    #[arg(long, env = "COLLSYNTH_SERVER", value_name = "URL", default_value = DEFAULT_ADDRESS)]
    server: String,
    /// What the scheduler calls this node [default: its host name, up to the first dot]
    #[arg(long, env = "COLLSYNTH_NODE", value_name = "NAME")]
    node: Option<String>,
    /// Each job gets a folder in here, and finds the agent's socket here
    #[arg(long, env = FOLDER_VARIABLE, value_name = "DIR", default_value = USUAL_FOLDER)]
    stage_dir: PathBuf,
    /// The most that all staged files may take. A job past it is not staged
    #[arg(long, value_name = "SIZE", default_value = "2G", value_parser = parse_size)]
    max_disk: u64,
    #[command(flatten)]
    connect: ConnectOptions,
    #[command(flatten)]
    wiring: wiring::Arguments,
}

/// What a task in the background ends with.
enum Done {
    Staging { job: String, version: String, result: anyhow::Result<()> },
    Run { id: u64, ending: Ending },
}

enum Staging {
    Working(AbortHandle),
    Staged,
    Failed { why: String, at: Instant },
}

struct Agent {
    arguments: Arguments,
    node: String,
    /// Tells this agent from another that claims the node's name.
    name: String,
    device: DeviceName,
    folder: Arc<Folder>,
    relay: Arc<Relay>,
    /// Each with its version.
    jobs: BTreeMap<String, (String, Staging)>,
    run: Option<(v1::RunReport, AbortHandle)>,
    tasks: JoinSet<Done>,
    pause: Duration,
}

pub fn run(arguments: Arguments, device: DeviceName, json: bool) -> Result<(), Failure> {
    let node = arguments.node.clone().map_or_else(host_name, Ok).map_err(Failure::BadInput)?;
    // Jobs run as other users, who must be able to read what is staged.
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let folder = Folder::open(&arguments.stage_dir, arguments.max_disk)
        .with_context(|| format!("cannot stage in {}", arguments.stage_dir.display()))
        .map_err(Failure::BadInput)?;
    // At boot the driver may not be ready yet, and a restart mends that.
    let blame =
        if arguments.wiring.is_local() { Failure::CouldNotFinish } else { Failure::BadInput };
    arguments.wiring.read().map_err(blame)?;
    start_logging(json).map_err(Failure::BadInput)?;
    let name = folder.agent_name().map_err(|error| Failure::CouldNotFinish(error.into()))?;
    let (folder, jobs, tasks) = (Arc::new(folder), BTreeMap::new(), JoinSet::new());
    let relay = Arc::default();
    let agent = Agent {
        arguments,
        node,
        name,
        device,
        folder,
        relay,
        jobs,
        run: None,
        tasks,
        pause: FIRST_PAUSE,
    };
    let runtime =
        tokio::runtime::Runtime::new().map_err(|error| Failure::CouldNotFinish(error.into()))?;
    runtime.block_on(async {
        let mut terminate = signal(SignalKind::terminate()).expect("SIGTERM can be handled");
        tokio::select! {
            refusal = agent.serve() => Err(refusal),
            _ = terminate.recv() => Ok(()),
            _ = tokio::signal::ctrl_c() => Ok(()),
        }
    })
}

impl Agent {
    /// Ends only if trying again is no use. Staged files stay, since jobs outlive an outage.
    async fn serve(mut self) -> Failure {
        match relay::bind(&self.arguments.stage_dir) {
            Ok(listener) => _ = tokio::spawn(self.relay.clone().listen(listener)),
            Err(error) => tracing::error!(%error, "cannot make the socket, so jobs cannot report"),
        }
        tokio::spawn(self.relay.clone().report(self.node.clone()));
        loop {
            let Err(error) = self.stay_connected().await else { continue };
            self.relay.use_client(None);
            match error.downcast_ref::<Error>() {
                Some(Error::Options(_)) => return Failure::BadInput(error),
                // A restart mends this once the other agent is gone.
                Some(refusal) if refusal.code() == Code::AlreadyExists => {
                    return Failure::CouldNotFinish(error);
                }
                _ => {}
            }
            tracing::warn!("{error:#}; trying again within {:?}", self.pause);
            // Jitter keeps a thousand agents from coming back at once.
            sleep(self.pause.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
            self.pause = LONGEST_PAUSE.min(self.pause * 2);
        }
    }

    /// Returns `Ok` when the wiring has changed.
    async fn stay_connected(&mut self) -> anyhow::Result<()> {
        let topology = self.arguments.wiring.read()?;
        let client = Client::connect(&self.arguments.server, &self.arguments.connect).await?;
        let (node, device) = (self.node.clone(), self.device.name().into());
        let (agent, host) = (self.name.clone(), whole_host_name()?);
        let call =
            v1::RegisterNodeRequest { node, topology: Some(topology.clone()), device, agent, host };
        self.relay.use_client(Some(client.clone()));
        let notes = timeout(CALL_TIME, client.register_node(call))
            .await
            .context("the server is silent")??;
        tracing::info!(node = self.node, ?notes, "registered");
        let mut read_at = Instant::now();
        loop {
            let answer = timeout(CALL_TIME, client.check_in(self.report()));
            tokio::select! {
                answer = answer => self.follow(answer.context("the server is silent")??, &client),
                // The server learns of it at once, from the next check-in.
                Some(Ok(done)) = self.tasks.join_next() => self.note(done),
            }
            if read_at.elapsed() > READ_WIRING_EVERY {
                if self.arguments.wiring.read()? != topology {
                    return Ok(());
                }
                read_at = Instant::now();
            }
        }
    }

    fn report(&self) -> v1::CheckInRequest {
        let jobs = self.jobs.iter().map(|(id, (version, staging))| {
            let (state, message) = match staging {
                Staging::Working(_) => (v1::StagingState::Waiting, ""),
                Staging::Staged => (v1::StagingState::Staged, ""),
                Staging::Failed { why, .. } => (v1::StagingState::Failed, why.as_str()),
            };
            v1::JobReport {
                id: id.clone(),
                state: state.into(),
                message: message.into(),
                version: version.clone(),
            }
        });
        let run = self.run.as_ref().map(|(report, _)| report.clone());
        v1::CheckInRequest {
            node: self.node.clone(),
            jobs: jobs.collect(),
            run,
            agent: self.name.clone(),
        }
    }

    fn follow(
        &mut self,
        v1::CheckInResponse { mut jobs, run, versions }: v1::CheckInResponse,
        client: &Client,
    ) {
        self.pause = FIRST_PAUSE;
        while let Some(ended) = self.tasks.try_join_next() {
            ended.into_iter().for_each(|done| self.note(done));
        }
        jobs.retain(|id| is_name(id));
        let version_of = |id: &str| versions.get(id).cloned().unwrap_or_default();
        let is_wanted = |id: &String, version: &str| jobs.contains(id) && version == version_of(id);
        self.jobs.retain(|id, (version, staging)| match staging {
            Staging::Working(task) if !is_wanted(id, version) => {
                task.abort();
                false
            }
            // It has panicked. Staging is safe to repeat.
            Staging::Working(task) if task.is_finished() => false,
            Staging::Failed { at, .. } if at.elapsed() > RETRY_STAGING => false,
            Staging::Staged if !self.folder.has(id) => false,
            _ => is_wanted(id, version),
        });
        if let Err(error) = self.folder.keep_only(|name| jobs.iter().any(|id| id == name)) {
            tracing::warn!(%error, "cannot remove the files of an ended job");
        }
        for job in jobs {
            let wanted = version_of(&job);
            self.jobs.entry(job.clone()).or_insert_with(|| {
                let (folder, client, node) =
                    (self.folder.clone(), client.clone(), self.node.clone());
                let version = wanted.clone();
                let staging = async move {
                    let result = folder.stage(&client, &job, &version, &node).await;
                    Done::Staging { job, version, result }
                };
                (wanted, Staging::Working(self.tasks.spawn(staging)))
            });
        }

        if self.run.as_ref().map(|(report, _)| report.id) != run.as_ref().map(|run| run.id) {
            self.run.take().inspect(|(_, task)| task.abort());
            self.run = run.map(|run| {
                let (id, client, device) = (run.id, client.clone(), self.device);
                let running = async move {
                    Done::Run { id, ending: runner::run(&client, &run, device).await }
                };
                (v1::RunReport { id, ending: None }, self.tasks.spawn(running))
            });
        }
    }

    fn note(&mut self, done: Done) {
        match done {
            Done::Staging { job, version, result } => {
                let staging = match result {
                    Ok(()) => Staging::Staged,
                    Err(error) => Staging::Failed { why: format!("{error:#}"), at: Instant::now() },
                };
                match &staging {
                    Staging::Failed { why, .. } => tracing::warn!(job, "cannot stage: {why}"),
                    _ => tracing::info!(job, "staged"),
                }
                if let Some(known) = self.jobs.get_mut(&job).filter(|known| known.0 == version) {
                    known.1 = staging;
                }
            }
            Done::Run { id, ending } => {
                tracing::info!(run = id, ?ending, "ran");
                if let Some((report, _)) = self.run.as_mut().filter(|(report, _)| report.id == id) {
                    report.ending = Some(ending);
                }
            }
        }
    }
}

fn whole_host_name() -> anyhow::Result<String> {
    Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned())
}

fn host_name() -> anyhow::Result<String> {
    let host = whole_host_name()?;
    let short = host.split('.').next().filter(|name| is_name(name));
    short.map(String::from).ok_or_else(|| anyhow!("`{host}` cannot name a node: give --node"))
}

fn start_logging(json: bool) -> anyhow::Result<()> {
    let filter = EnvFilter::try_new(std::env::var("COLLSYNTH_LOG").unwrap_or("info".into()));
    let logs = tracing_subscriber::fmt()
        .with_env_filter(filter.context("COLLSYNTH_LOG")?)
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .log_internal_errors(false);
    if json {
        logs.json().init()
    } else {
        logs.init()
    }
    Ok(())
}
