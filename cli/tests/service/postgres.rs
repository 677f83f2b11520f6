//! A Postgres that several processes can share, and that a test can crash.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use nix::unistd::{Uid, User};
use sqlx::{AssertSqlSafe, Connection, PgConnection};
use tempfile::TempDir;

pub struct Postgres {
    folder: TempDir,
    pub url: String,
    pub port: u16,
}

impl Postgres {
    pub fn start() -> Self {
        let folder = TempDir::new_in("/tmp").unwrap();
        std::os::unix::fs::chown(&folder, owner().map(|user| user.uid.as_raw()), None).unwrap();
        let port = free_port();
        let postgres =
            Self { folder, port, url: format!("postgres://test@127.0.0.1:{port}/postgres") };
        assert!(postgres.run("initdb", &["--no-sync", "-A", "trust", "-U", "test"]));
        postgres.resume();
        postgres
    }

    pub fn resume(&self) {
        let options = format!("-p {} -h 127.0.0.1 -k '' -F -N 200", self.port);
        assert!(self.run("pg_ctl", &["start", "-w", "-l", "log", "-o", &options]));
    }

    pub fn crash(&self) -> bool {
        self.run("pg_ctl", &["stop", "-w", "-m", "immediate"])
    }

    pub async fn connect(&self) -> PgConnection {
        PgConnection::connect(&self.url).await.unwrap()
    }

    pub async fn execute(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut self.connect().await).await.unwrap();
    }

    /// The rows of `select from {rest}`.
    pub async fn count(&self, rest: &str) -> i64 {
        let count = sqlx::query_scalar(AssertSqlSafe(format!("select count(*) from {rest}")));
        count.fetch_one(&mut self.connect().await).await.unwrap()
    }

    fn run(&self, name: &str, arguments: &[&str]) -> bool {
        as_owner(Command::new(program(name)))
            .args(arguments)
            .args(["-D", "data"])
            .current_dir(&self.folder)
            .output()
            .unwrap()
            .status
            .success()
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.crash();
    }
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// One of the system's Postgres.
pub fn program(name: &str) -> PathBuf {
    let versions = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    versions.map(|version| version.path().join("bin").join(name)).max().unwrap_or(name.into())
}

pub fn as_owner(mut command: Command) -> Command {
    if let Some(user) = owner() {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
    }
    command
}

/// Postgres refuses to run as root.
fn owner() -> Option<User> {
    Uid::effective().is_root().then(|| User::from_name("nobody").unwrap().unwrap())
}
