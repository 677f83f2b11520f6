//! Processes, requests, and waiting.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Output, Stdio};
use std::time::{Duration, Instant};

use collsynth_client::{Client, ConnectOptions, v1};
use collsynth_model::{Collective, Kind, Plan, Request};
use collsynth_topology as topology;
use collsynth_verify::{Verified, verify};
use futures::TryStreamExt;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

use crate::postgres::Postgres;

pub const NO_SEARCH: Duration = Duration::ZERO;
pub const LONG: Duration = Duration::from_secs(600);
/// Only a test that has failed waits this long.
const PATIENCE: Duration = Duration::from_secs(90);

pub fn collsynth(arguments: &str) -> Command {
    command(env!("CARGO_BIN_EXE_collsynth").into(), arguments)
}

/// `cargo test --workspace` builds it beside `collsynth`.
pub fn collsynth_agent(arguments: &str) -> Command {
    command(Path::new(env!("CARGO_BIN_EXE_collsynth")).with_file_name("collsynth-agent"), arguments)
}

fn command(program: PathBuf, arguments: &str) -> Command {
    let mut command = Command::new(program);
    command
        .args(arguments.split_whitespace())
        .env("COLLSYNTH_LOG", "error")
        .env_remove("COLLSYNTH_SERVER");
    command
}

/// Dropping it kills it.
pub struct Process(Child);

impl Process {
    pub fn start(command: &mut Command) -> Self {
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    pub fn signal(&self, signal: Signal) {
        send(self.0.id(), signal);
    }

    pub async fn stop(&mut self) {
        self.signal(Signal::SIGTERM);
        let status = self.wait().await;
        assert!(status.success(), "{status}");
    }

    pub async fn wait(&mut self) -> ExitStatus {
        eventually(async || self.0.try_wait().unwrap()).await
    }

    /// What a process that must end by itself, with this status, says on its piped stderr.
    pub fn refusal(&mut self, status: i32) -> String {
        let began = Instant::now();
        while self.0.try_wait().unwrap().is_none() {
            assert!(began.elapsed() < PATIENCE, "it has not refused");
            std::thread::sleep(Duration::from_millis(20));
        }
        let said = std::io::read_to_string(self.0.stderr.take().unwrap()).unwrap();
        assert_eq!(self.0.wait().unwrap().code(), Some(status), "{said}");
        said
    }

    pub fn command_line(&self) -> String {
        std::fs::read_to_string(format!("/proc/{}/cmdline", self.0.id())).unwrap()
    }

    pub fn children(&self) -> Vec<u32> {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.0.id())).unwrap().flatten();
        let lists = threads
            .filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok());
        let lists: Vec<_> = lists.collect();
        lists
            .iter()
            .flat_map(|list| list.split_whitespace())
            .map(|pid| pid.parse().unwrap())
            .collect()
    }

    /// Waits until the child has its own command line. To stop it earlier would stop its parent.
    pub async fn child(&self) -> u32 {
        let command = |pid: u32| std::fs::read(format!("/proc/{pid}/cmdline")).ok();
        let has_started = |&pid: &u32| is_alive(pid) && command(pid) != command(self.0.id());
        eventually(async || self.children().into_iter().find(has_started)).await
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

pub fn send(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn is_alive(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub struct Server {
    pub process: Process,
    pub url: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command.args(["--listen", "127.0.0.1:0"]));
        let line = BufReader::new(process.0.stdout.as_mut().unwrap()).lines().next();
        let url = line.unwrap().unwrap().strip_prefix("listening on ").unwrap().into();
        Self { process, url }
    }

    pub fn on(postgres: &Postgres, arguments: &str) -> Self {
        Self::start(&mut collsynth(&format!("serve --database-url {} {arguments}", postgres.url)))
    }

    pub async fn client(&self) -> Client {
        connect(&self.url).await
    }

    pub fn run(&self, arguments: &str) -> Output {
        collsynth(arguments).env("COLLSYNTH_SERVER", &self.url).output().unwrap()
    }

    pub fn json(&self, arguments: &str) -> Value {
        let output = self.run(&format!("{arguments} --json"));
        assert!(output.status.success(), "{arguments}: {output:?}");
        serde_json::from_slice(&output.stdout).unwrap()
    }

    /// What a command prints, with one space between columns.
    pub fn text(&self, arguments: &str) -> String {
        let printed = String::from_utf8(self.run(arguments).stdout).unwrap();
        printed.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    /// What a command that must end with this status says on stderr.
    pub fn refusal(&self, arguments: &str, status: i32) -> String {
        let output = self.run(arguments);
        assert_eq!(output.status.code(), Some(status), "{arguments}: {output:?}");
        String::from_utf8(output.stderr).unwrap()
    }
}

pub struct Agent {
    pub process: Process,
    pub folder: TempDir,
}

impl Agent {
    /// Returns once it has registered.
    pub async fn start(url: &str, node: &str, arguments: &str) -> Self {
        Self::start_in(TempDir::new().unwrap(), url, node, arguments).await
    }

    pub fn command(folder: &Path, url: &str, node: &str, arguments: &str) -> Command {
        let mut command = collsynth_agent(&format!(
            "serve --device host --server {url} --node {node} {arguments}"
        ));
        command.arg("--stage-dir").arg(folder);
        command
    }

    pub async fn start_in(folder: TempDir, url: &str, node: &str, arguments: &str) -> Self {
        let process = Process::start(&mut Self::command(folder.path(), url, node, arguments));
        let client = connect(url).await;
        let nodes = async || client.list_nodes(Default::default()).await.unwrap().nodes;
        until(async || nodes().await.iter().any(|known| known.name == node)).await;
        Self { process, folder }
    }

    pub async fn stop(mut self) -> TempDir {
        self.process.stop().await;
        self.folder
    }

    pub fn index(&self, job: &str) -> Value {
        json_in(self.job_folder(job).join("job.json"))
    }

    pub fn job_folder(&self, job: &str) -> PathBuf {
        self.folder.path().join("jobs").join(job)
    }
}

pub fn json_in(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// With one need, which gets a plan.
pub fn create_job(server: &Server, id: &str, ranks: &str) -> Value {
    server.json(&format!(
        "job create {id} --ranks {ranks} --need allreduce:1M --prefer-plans --budget 0s"
    ))
}

/// `None` for a status of failure.
pub fn http_get(url: &str) -> Option<String> {
    let curl =
        Command::new("curl").args(["--fail", "--max-time", "5", "--noproxy", "*", url]).output();
    curl.ok().filter(|got| got.status.success()).map(|got| String::from_utf8(got.stdout).unwrap())
}

pub async fn connect(url: &str) -> Client {
    Client::connect(url, &ConnectOptions::default()).await.unwrap()
}

pub fn worker(postgres: &Postgres, arguments: &str) -> Process {
    Process::start(&mut collsynth(&format!("worker --database-url {} {arguments}", postgres.url)))
}

pub fn request(name: &str, kind: Kind, size: u64) -> Request {
    let topology = topology::named(name).unwrap();
    Request::new(topology.clone(), Collective::new(kind, topology.gpus(), 0).unwrap(), size)
        .unwrap()
}

/// Each number gives another request, which is quick to answer.
pub fn small(number: u32) -> Request {
    request(&format!("ring:{}", 3 + number / 20), Kind::Allgather, 1 << (number % 20 + 4))
}

/// Its first plan comes at once, and its search takes all of a long budget.
pub fn endless(number: u32) -> Request {
    Request {
        method: Some("smt".into()),
        ..request("mesh:4x5", Kind::Allgather, 1 << (20 + number))
    }
}

pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = attempt().await {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "it has not happened in {PATIENCE:?}");
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

pub async fn until(mut condition: impl AsyncFnMut() -> bool) {
    eventually(async || condition().await.then_some(())).await;
}

pub async fn entry(client: &Client, request: &Request) -> v1::Entry {
    client.entry(&request.key().to_string()).await.unwrap().entry.unwrap()
}

/// Every state that a watcher sees.
pub async fn watch(client: &Client, request: &Request) -> Vec<v1::Entry> {
    client.watch_entry(&request.key().to_string()).await.unwrap().try_collect().await.unwrap()
}

pub async fn verified(client: &Client, id: &str) -> Verified<Plan> {
    verify(collsynth_proto::decode_plan(&client.fetch_plan(id).await.unwrap()).unwrap()).unwrap()
}

/// What must hold after every fault: all accepted work ends, and all that is served is right.
pub async fn assert_sound(postgres: &Postgres, client: &Client) {
    until(async || postgres.count("entries where ticket is not null").await == 0).await;
    assert_eq!(postgres.count("engine_faults where count > 0").await, 0);
    let call = v1::ListEntriesRequest { page_size: 1000, ..Default::default() };
    for entry in client.list_entries(call).await.unwrap().entries {
        assert!(entry.plan.is_some() || entry.state() != v1::State::Done, "{entry:?}");
        if let Some(plan) = entry.plan {
            assert_eq!(verified(client, &plan.id).await.request.key().to_string(), entry.key);
        }
    }
}
