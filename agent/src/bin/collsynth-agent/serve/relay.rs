//! Stands between the node's jobs and the server. It passes their questions on, and sums up their news.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixListener as BoundSocket;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::Context;
use collsynth_client::v1::local_question::About;
use collsynth_client::{Client, v1};
use collsynth_proto::news::{MOST_JOBS, SOCKET};
use nix::unistd::{Uid, User};
use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

const REPORT_EVERY: Duration = Duration::from_secs(10);
const REPORT_TIME: Duration = Duration::from_secs(8);
const QUESTION_TIME: Duration = Duration::from_secs(30);
const MOST_QUESTION_BYTES: u64 = 8 << 20;
const QUESTIONS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct Relay(Mutex<State>);

#[derive(Default)]
struct State {
    /// `None` while the server is away, so that no job waits for it.
    client: Option<Client>,
    /// By job, since the last report.
    news: BTreeMap<String, v1::JobNews>,
    /// Among the plans of the last report.
    banned: Vec<String>,
}

/// Every user may connect. The socket stays when the agent ends, which tells jobs to expect one.
pub fn bind(folder: &Path) -> std::io::Result<UnixListener> {
    let path = folder.join(SOCKET);
    if path.symlink_metadata().is_ok_and(|old| old.file_type().is_socket()) {
        fs::remove_file(&path)?;
    }
    let socket = BoundSocket::bind(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    socket.set_nonblocking(true)?;
    UnixListener::from_std(socket)
}

impl Relay {
    pub fn use_client(&self, client: Option<Client>) {
        self.state().client = client;
    }

    /// Never returns.
    pub async fn listen(self: Arc<Self>, listener: UnixListener) {
        let turns = Arc::new(Semaphore::new(QUESTIONS_AT_ONCE));
        loop {
            let turn = turns.clone().acquire_owned().await;
            let Ok((socket, _)) = listener.accept().await else {
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let relay = self.clone();
            tokio::spawn(async move {
                if let Ok(Err(error)) = timeout(QUESTION_TIME, relay.converse(socket)).await {
                    tracing::debug!("a job gets no answer: {error:#}");
                }
                drop(turn);
            });
        }
    }

    async fn converse(&self, mut socket: UnixStream) -> anyhow::Result<()> {
        let (user, mut question) = (socket.peer_cred()?.uid(), Vec::new());
        (&mut socket).take(MOST_QUESTION_BYTES).read_to_end(&mut question).await?;
        let client = || self.state().client.clone().context("the server is away");
        let mut answer = v1::LocalAnswer::default();
        match v1::LocalQuestion::decode(&question[..])?.about {
            Some(About::News(news)) => answer.banned = self.take(news, user).await?,
            Some(About::Offer(call)) => answer.offer = Some(client()?.offer_plan(*call).await?),
            Some(About::Verdict(call)) => answer.verdict = Some(client()?.verdict(call).await?),
            Some(About::File(id)) => answer.file = Some(client()?.fetch_plan(&id).await?),
            _ => {}
        }
        Ok(socket.write_all(&answer.encode_to_vec()).await?)
    }

    /// Returns the bans that are known.
    async fn take(&self, mut news: v1::JobNews, user: u32) -> anyhow::Result<Vec<String>> {
        let known = self.state().news.get(&news.job).map(|earlier| earlier.user.clone());
        news.user = match known {
            Some(name) => name,
            // A directory service may be slow.
            None => tokio::task::spawn_blocking(move || name_of(user)).await?,
        };
        let mut state = self.state();
        if let Some(earlier) = state.news.get_mut(&news.job) {
            earlier.add(news);
        } else if news.has_names() && state.news.len() < MOST_JOBS {
            state.news.insert(news.job.clone(), news.checked());
        }
        Ok(state.banned.clone())
    }

    /// Never returns. A report that fails is sent again as it was, while later news add up.
    pub async fn report(self: Arc<Self>, node: String) {
        let mut unsent = None;
        loop {
            // Jitter keeps a thousand agents from reporting at once.
            sleep(REPORT_EVERY.mul_f64(0.9 + fastrand::f64() / 10.0)).await;
            let Some(client) = self.state().client.clone() else { continue };
            let report = unsent.take().unwrap_or_else(|| v1::ReportRequest {
                node: node.clone(),
                id: fastrand::i64(1..),
                jobs: std::mem::take(&mut self.state().news).into_values().collect(),
            });
            if report.jobs.is_empty() {
                continue;
            }
            match timeout(REPORT_TIME, client.report(report.clone())).await {
                Ok(Ok(banned)) => self.state().banned = banned,
                Ok(Err(error)) if !error.is_transient() => {
                    tracing::warn!("a report is lost: {error}")
                }
                _ => unsent = Some(report),
            }
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

fn name_of(user: u32) -> String {
    let found = User::from_uid(Uid::from_raw(user)).ok().flatten();
    found.map_or_else(|| user.to_string(), |found| found.name)
}
