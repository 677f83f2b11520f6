//! The processes of a job, as the selftest sees them: it gives orders, and waits for the answers.
//!
//! Both are lines of JSON, on a socket that is each rank's stdin. NCCL logs to stdout.

use std::io::{self, BufRead, BufReader, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use collsynth_model::Rank;
use serde::de::DeserializeOwned;

use super::process::Process;
use super::rank::Order;

/// For one order. NCCL's set-up and the compiling of kernels take longest.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct Ranks {
    processes: Vec<(Process, UnixStream)>,
    /// `None` once a rank has closed its socket.
    lines: Receiver<(Rank, Option<String>)>,
    deadline: Instant,
}

impl Ranks {
    /// No wait lasts beyond `deadline`.
    pub fn start(commands: Vec<Command>, deadline: Instant) -> anyhow::Result<Self> {
        let (mut processes, (sender, lines)) = (Vec::new(), channel());
        for (rank, mut command) in commands.into_iter().enumerate() {
            let (ours, theirs) = UnixStream::pair()?;
            command.stdin(OwnedFd::from(theirs)).stdout(io::stderr());
            let (answers, sender) = (BufReader::new(ours.try_clone()?), sender.clone());
            processes.push((Process::start(command).context("cannot start a rank")?, ours));
            std::thread::spawn(move || {
                let mut lines = answers.lines().map_while(Result::ok).map(Some).chain([None]);
                lines.try_for_each(|line| sender.send((rank, line)))
            });
        }
        Ok(Self { processes, lines, deadline })
    }

    /// Gives each rank its order, and returns the first rank's answer once all have answered. After
    /// a failure the ranks are out of step, and of no more use.
    pub fn ask<T: DeserializeOwned>(&mut self, order: impl Fn(Rank) -> Order) -> anyhow::Result<T> {
        for (rank, (_, socket)) in self.processes.iter_mut().enumerate() {
            // A rank that has died is found below.
            let _ = writeln!(socket, "{}", serde_json::to_string(&order(rank))?);
        }
        let deadline = self.deadline.min(Instant::now() + PATIENCE);
        let (mut silent, mut first) = (Vec::from_iter(0..self.processes.len()), None);
        while !silent.is_empty() {
            let left = deadline.saturating_duration_since(Instant::now());
            let Ok((rank, line)) = self.lines.recv_timeout(left) else {
                bail!("ranks {silent:?} did not answer in time");
            };
            let Some(line) = line else {
                bail!("rank {rank} ended early, with {}", self.processes[rank].0.wait(deadline)?);
            };
            let answer: Result<T, String> = serde_json::from_str(&line)?;
            let answer = answer.map_err(|reason| anyhow!("rank {rank}: {reason}"))?;
            first = first.or((rank == 0).then_some(answer));
            silent.retain(|&other| other != rank);
        }
        first.context("there is no rank")
    }

    /// Has the ranks destroy their communicator and exit.
    pub fn finish(&mut self) -> anyhow::Result<()> {
        self.ask::<()>(|_| Order::Leave)?;
        for (_, socket) in &self.processes {
            socket.shutdown(std::net::Shutdown::Write)?;
        }
        let deadline = self.deadline.min(Instant::now() + PATIENCE);
        for (rank, (process, _)) in self.processes.iter_mut().enumerate() {
            let status = process.wait(deadline)?;
            ensure!(status.success(), "rank {rank} ended with {status}");
        }
        Ok(())
    }
}
