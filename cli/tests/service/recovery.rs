//! Databases that move or take no writes, poolers, limits of the system, and restarts.

use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::Command;

use collsynth_client::v1;
use nix::sys::resource::{Resource, setrlimit};
use tempfile::TempDir;

use crate::postgres::{Postgres, as_owner, free_port};
use crate::proxy::Proxy;
use crate::support::*;

async fn until_ready(address: &str, is_ready: bool) {
    until(async || http_get(&format!("{address}/readyz")).is_some() == is_ready).await;
}

async fn assert_serves_a_miss(server: &Server, number: u32) {
    let (client, request) = (server.client().await, small(number));
    let attempt = || {
        tokio::time::timeout(
            std::time::Duration::from_secs(5),
            client.request_plan(&request, NO_SEARCH),
        )
    };
    until(async || matches!(attempt().await, Ok(Ok(_)))).await;
}

/// Fault 16.
#[tokio::test(flavor = "multi_thread")]
async fn servers_and_workers_leave_a_database_address_that_has_gone_silent() {
    let postgres = Postgres::start();
    let proxy = Proxy::to(&format!("127.0.0.1:{}", postgres.port)).await;
    let database = format!("--database-url postgres://test@{}/postgres", proxy.url);
    let server = Server::start(&mut collsynth(&format!("serve --workers 0 {database}")));
    let _worker = Process::start(&mut collsynth(&format!("worker {database}")));
    assert_serves_a_miss(&server, 0).await;
    proxy.silence_open_connections();
    assert_serves_a_miss(&server, 1).await;
    until_ready(&server.url, true).await;
}

/// Fault 17.
#[tokio::test]
async fn without_writes_or_workers_nothing_is_ready_and_afterwards_all_is() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    until_ready(&server.url, false).await;
    let probes = format!("127.0.0.1:{}", free_port());
    let _worker = worker(&postgres, &format!("--listen {probes}"));
    let read_only = |value: &str| {
        format!(
            "begin read write; alter role test set default_transaction_read_only = {value}; commit;"
        )
    };
    let reconnect = "select pg_terminate_backend(pid) from pg_stat_activity
        where datname is not null and pid <> pg_backend_pid()";
    let full_disk = "create function full_disk() returns trigger language plpgsql
            as $$ begin raise disk_full; end $$;
        do $$ declare name text; begin
            for name in select tablename from pg_tables where schemaname = 'public' loop
                execute format('create trigger t before insert on %I execute function full_disk()', name);
            end loop;
        end $$";
    for (number, (fault, cure)) in (0..).zip([
        (read_only("on") + reconnect, read_only("off")),
        (full_disk.into(), "drop function full_disk cascade".into()),
    ]) {
        for (change, is_ready) in [("select", true), (&fault, false), (&cure, true)] {
            postgres.execute(change).await;
            until_ready(&server.url, is_ready).await;
            until_ready(&probes, is_ready).await;
            assert!(http_get(&format!("{probes}/healthz")).is_some());
        }
        assert_serves_a_miss(&server, number).await;
    }
}

#[tokio::test]
async fn the_service_works_through_pgbouncer_in_session_mode() {
    let Some(pgbouncer) = crate::needs::path_from("COLLSYNTH_PGBOUNCER") else { return };
    let (postgres, folder, port) = (Postgres::start(), TempDir::new().unwrap(), free_port());
    let settings = format!(
        "[databases]\npostgres = host=127.0.0.1 port={} user=test\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
         listen_port = {port}\nunix_socket_dir =\nauth_type = any\npool_mode = session\ndefault_pool_size = 40\n",
        postgres.port
    );
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    std::fs::write(folder.path().join("pool.ini"), settings).unwrap();
    let mut pooler = as_owner(Command::new(pgbouncer));
    let _pooler = Process::start(pooler.args(["--quiet", "pool.ini"]).current_dir(&folder));
    until(async || TcpStream::connect(("127.0.0.1", port)).is_ok()).await;
    let serve = format!("serve --database-url postgres://test@127.0.0.1:{port}/postgres");
    assert_serves_a_miss(&Server::start(&mut collsynth(&serve)), 0).await;
}

/// Fault 18.
#[tokio::test]
async fn a_server_uses_all_the_files_that_it_may_and_then_turns_callers_away_aloud() {
    let (postgres, log) = (Postgres::start(), tempfile::NamedTempFile::new().unwrap());
    let mut serve = collsynth(&format!("serve --database-url {}", postgres.url));
    // SAFETY: this is one system call, which is safe between fork and exec.
    unsafe { serve.pre_exec(|| Ok(setrlimit(Resource::RLIMIT_NOFILE, 150, 400)?)) };
    let server = Server::start(serve.stderr(log.reopen().unwrap()));
    let crowd = |count| {
        let connect = |_| TcpStream::connect(server.url.trim_start_matches("http://")).unwrap();
        (0..count).map(connect).collect::<Vec<_>>()
    };
    let _idle = crowd(200);
    until_ready(&server.url, true).await;
    let client = server.client().await;
    client.stats().await.unwrap();
    let _more = crowd(120);
    until(async || std::fs::read_to_string(&log).unwrap().contains("limit of open files")).await;
    client.request_plan(&small(0), NO_SEARCH).await.unwrap();
}

/// Fault 19.
#[tokio::test]
async fn job_create_outlasts_a_restart_of_its_server() {
    let postgres = Postgres::start();
    let mut first = Server::on(&postgres, "--workers 0");
    let _agent = Agent::start(&first.url, "a", "-t ring:3").await;
    let create =
        "job create j --ranks a:0-2 --need allreduce:1M --prefer-plans --budget 0s --deadline 80s";
    let mut creating = Process::start(collsynth(create).env("COLLSYNTH_SERVER", &first.url));
    until(async || postgres.count("entries").await == 1).await;
    first.process.stop().await;
    let address = first.url.trim_start_matches("http://");
    let serve = format!("serve --listen {address} --database-url {}", postgres.url);
    let _second = Process::start(&mut collsynth(&serve));
    assert!(creating.wait().await.success());
    let job = connect(&first.url).await.job("j").await.unwrap();
    assert_eq!(job.stagings[0].state(), v1::StagingState::Staged);
}
