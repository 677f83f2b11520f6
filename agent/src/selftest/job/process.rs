//! A child process that never outlives this one.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::ensure;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;

/// A driver needs a moment to clean up after a killed process.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

pub struct Process(Child);

impl Process {
    /// The process is killed when it is dropped, and also when this thread ends in any way.
    pub fn start(mut command: Command) -> io::Result<Self> {
        // SAFETY: this is one system call, which is safe between fork and exec.
        unsafe { command.pre_exec(|| Ok(set_pdeathsig(Signal::SIGKILL)?)) };
        command.spawn().map(Self)
    }

    pub fn wait(&mut self, deadline: Instant) -> anyhow::Result<ExitStatus> {
        loop {
            if let Some(status) = self.0.try_wait()? {
                return Ok(status);
            }
            ensure!(Instant::now() < deadline, "a process did not end in time");
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.wait(Instant::now() + KILL_PATIENCE);
    }
}
