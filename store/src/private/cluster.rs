//! One folder of Postgres's data, and the programs that run on it.
//!
//! Postgres refuses to run as root, and its own user may be unable to walk to the folder, which can
//! lie inside root's home. So it gets the folder as an open descriptor, named `/proc/self/fd/N`.
//! That name also keeps the socket's path short, and the descriptor carries a lock that lasts for
//! as long as any process of that Postgres does.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid, User, getpid, getppid};
use sqlx::Connection;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use tokio::process::{Child, Command};
use tokio::time::sleep;

use super::programs::Programs;
use crate::Database;

const ROLE: &str = "collsynth";
const DATABASE: &str = "postgres";
/// Only part of the socket's name: nothing listens on the network.
const PORT: u16 = 5432;
/// Postgres's "fast" shutdown: end the sessions, write a checkpoint, exit.
const SHUT_DOWN: Signal = Signal::SIGINT;
const PATIENCE: Duration = Duration::from_secs(120);
const RETRY: Duration = Duration::from_millis(20);
const DESCRIPTORS: &str = "/proc/self/fd/";

pub struct Cluster {
    programs: Programs,
    path: PathBuf,
    /// Our own way to the socket. It is not locked.
    folder: File,
    /// The user and group that run the programs, if we are root.
    owner: Option<(u32, u32)>,
}

impl Cluster {
    pub fn open(programs: &Programs, path: &Path) -> Result<Self> {
        let folder = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
        let owner = match folder.metadata()? {
            _ if !Uid::effective().is_root() => None,
            existing if existing.uid() != 0 => Some((existing.uid(), existing.gid())),
            _ => {
                let user = User::from_name("postgres")?.or(User::from_name("nobody")?);
                let user =
                    user.context("as root, Postgres needs the user `postgres` or `nobody`")?;
                Some((user.uid.as_raw(), user.gid.as_raw()))
            }
        };
        Ok(Self { programs: programs.clone(), path: path.into(), folder, owner })
    }

    /// The folder must be empty, and closed to others.
    pub async fn create(programs: &Programs, path: &Path) -> Result<Self> {
        let cluster = Self::open(programs, path)?;
        let (user, group) = cluster.owner.unzip();
        std::os::unix::fs::chown(path, user, group)?;
        let folder = lock_folder(path).await?;
        let name = name_of(&folder);
        let mut initdb = cluster.command("initdb", folder);
        initdb.args(["-D", &name, "-U", ROLE, "--auth=trust", "--encoding=UTF8", "--locale=C"]);
        succeed(initdb).await.map(|()| cluster)
    }

    pub fn database(&self) -> Database {
        Database::new(
            PgConnectOptions::new_without_pgpass()
                .socket(name_of(&self.folder))
                .port(PORT)
                .ssl_mode(PgSslMode::Disable)
                .username(ROLE)
                .database(DATABASE),
        )
    }

    pub async fn start(&self) -> Result<Child> {
        let folder = lock_folder(&self.path).await?;
        self.clear_lock_files()?;
        let log_path = self.path.with_file_name("postgres.log");
        let log = File::options().create(true).append(true).open(&log_path)?;
        let name = name_of(&folder);
        let mut postgres = self
            .command("postgres", folder)
            .args(["-D", &name, "-k", &name, "-p", &PORT.to_string(), "-c", "listen_addresses="])
            .stderr(log)
            .spawn()
            .with_context(|| format!("cannot run postgres in {:?}", self.programs.folder))?;
        let began = Instant::now();
        loop {
            match self.database().connect().await {
                Ok(connection) => return Ok(connection.close().await.map(|()| postgres)?),
                Err(_) if postgres.try_wait()?.is_none() && began.elapsed() < PATIENCE => {
                    sleep(RETRY).await;
                }
                Err(_) => {
                    let log = String::from_utf8_lossy(&fs::read(&log_path)?).into_owned();
                    let fatal =
                        log.lines().rfind(|line| line.contains("FATAL")).unwrap_or_default();
                    bail!("Postgres did not start: see {}. {fatal}", log_path.display());
                }
            }
        }
    }

    /// Each starts with a process id and the name of the folder. Our lock proves those of our own
    /// Postgres stale, which Postgres cannot tell once the id is reused. Any other is left alone.
    fn clear_lock_files(&self) -> Result<()> {
        for name in ["postmaster.pid".to_owned(), format!(".s.PGSQL.{PORT}.lock")] {
            let path = self.path.join(name);
            let Ok(text) = fs::read_to_string(&path) else { continue };
            if text.lines().nth(1).is_none_or(|folder| folder.starts_with(DESCRIPTORS)) {
                fs::remove_file(&path)?;
            } else if let Some(pid) = text.lines().next().and_then(|pid| pid.parse::<i32>().ok()) {
                // In single-user mode the id is negative.
                ensure!(
                    kill(Pid::from_raw(pid.abs()), None) == Err(Errno::ESRCH),
                    "a Postgres that collsynth did not start runs on {}, as process {pid}: stop it",
                    self.path.display()
                );
            }
        }
        Ok(())
    }

    /// `pg_dump` or `pg_restore`, on the running Postgres.
    pub fn client(&self, program: &str) -> Result<Command> {
        let folder = self.folder.try_clone()?;
        let name = name_of(&folder);
        let mut command = self.command(program, folder);
        command.args(["-h", &name, "-p", &PORT.to_string(), "-U", ROLE, "-d", DATABASE]);
        Ok(command)
    }

    /// The program inherits `folder`, and is told to shut down when this process ends.
    fn command(&self, program: &str, folder: File) -> Command {
        let mut command = Command::new(self.programs.folder.join(program));
        // In a group of its own, so that Ctrl-C lets the workers hand back their tasks first.
        command.current_dir("/").process_group(0).stdin(Stdio::null()).stdout(Stdio::null());
        let environment = std::env::vars_os();
        command
            .env_clear()
            .envs(environment.filter(|(name, _)| !name.to_string_lossy().starts_with("PG")));
        if let Some((user, group)) = self.owner {
            command.uid(user).gid(group);
        }
        let parent = getpid();
        let prepare = move || {
            fcntl(&folder, FcntlArg::F_SETFD(FdFlag::empty()))?;
            // Sent when the spawning thread ends. The runtime's threads last as long as the process.
            set_pdeathsig(SHUT_DOWN)?;
            if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
        };
        // SAFETY: `prepare` only makes system calls, which is allowed between fork and exec.
        unsafe { command.pre_exec(prepare) };
        command
    }
}

pub async fn stop(mut postgres: Child) -> Result<()> {
    if let Some(pid) = postgres.id() {
        kill(Pid::from_raw(pid as i32), SHUT_DOWN)?;
    }
    Ok(postgres.wait().await.map(drop)?)
}

pub async fn succeed(mut command: Command) -> Result<()> {
    let program = command.as_std().get_program().to_owned();
    let child = command.stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let ended =
        child.with_context(|| format!("cannot run {program:?}"))?.wait_with_output().await?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "{program:?} failed: {}", complaint.trim());
    Ok(())
}

/// Waits until no process of an earlier Postgres is left on this folder.
pub async fn lock_folder(path: &Path) -> Result<File> {
    let folder = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
    let began = Instant::now();
    while folder.try_lock().is_err() {
        ensure!(began.elapsed() < PATIENCE, "an earlier Postgres still runs on {}", path.display());
        sleep(RETRY).await;
    }
    Ok(folder)
}

fn name_of(folder: &File) -> String {
    format!("{DESCRIPTORS}{}", folder.as_raw_fd())
}
