//! Workers and solvers that die, freeze or lie. `docs/operating.md` lists the faults by number.

use std::time::Duration;

use collsynth_client::v1;
use collsynth_model::Kind;
use collsynth_store::{Demand, Store};
use collsynth_synthesize::ENGINE_VERSION;
use nix::sys::signal::Signal;
use prost::Message;
use tokio_util::sync::CancellationToken;
use tonic::Code;

use crate::postgres::Postgres;
use crate::support::*;

const SEARCHING: &str = "entries where stage = 'deep' and state = 'running'";

/// Fault 1.
#[tokio::test]
async fn a_killed_workers_search_is_taken_over_and_its_solver_ends() {
    let postgres = Postgres::start();
    let (server, first) = (Server::on(&postgres, "--workers 0"), worker(&postgres, ""));
    let client = server.client().await;
    client.request_plan(&endless(0), LONG).await.unwrap();
    until(async || postgres.count(SEARCHING).await == 1).await;
    let solver = first.child().await;
    drop(first);
    until(async || !is_alive(solver)).await;
    let _second = worker(&postgres, "");
    until(async || postgres.count(&format!("{SEARCHING} and starts = 2")).await == 1).await;
    client.cancel_synthesis(&endless(0).key().to_string()).await.unwrap();
    assert_sound(&postgres, &client).await;
}

/// Fault 2.
#[tokio::test]
async fn a_worker_that_wakes_after_its_lease_worsens_nothing() {
    let postgres = Postgres::start();
    let (server, sleeper) = (Server::on(&postgres, "--workers 0"), worker(&postgres, ""));
    let client = server.client().await;
    client.request_plan(&endless(0), Duration::from_secs(3)).await.unwrap();
    until(async || postgres.count(SEARCHING).await == 1).await;
    sleeper.signal(Signal::SIGSTOP);
    let _other = worker(&postgres, "");
    let settled = watch(&client, &endless(0)).await.pop().unwrap();
    sleeper.signal(Signal::SIGCONT);
    until(async || sleeper.children().is_empty()).await;
    let after = entry(&client, &endless(0)).await;
    assert_eq!((after.state(), &after.plan), (v1::State::Done, &settled.plan));
    assert_sound(&postgres, &client).await;
}

/// Fault 3.
#[tokio::test]
async fn a_worker_killed_at_any_step_of_publishing_leaves_all_or_nothing() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let client = server.client().await;
    let stall = "begin perform pg_advisory_xact_lock_shared(7); return new; end";
    postgres
        .execute(&format!(
            "create function stall() returns trigger language plpgsql as $$ {stall} $$"
        ))
        .await;
    for (number, (step, table)) in (0..).zip([
        ("insert", "plans"),
        ("insert", "plan_pieces"),
        ("update of best_id", "entries"),
        ("update of searched_ms", "entries"),
    ]) {
        let (caller, request) = (client.clone(), small(number));
        let answer = tokio::spawn(async move { caller.request_plan(&request, NO_SEARCH).await });
        until(async || postgres.count("entries where state = 'queued'").await == 1).await;
        postgres.execute(&format!("create trigger stall before {step} on {table} for each row execute function stall()")).await;
        let mut gate = postgres.connect().await;
        sqlx::query("select pg_advisory_lock(7)").execute(&mut gate).await.unwrap();
        let doomed = worker(&postgres, "");
        until(async || {
            postgres
                .count("pg_locks where locktype = 'advisory' and objid = 7 and not granted")
                .await
                > 0
        })
        .await;
        drop((doomed, gate));
        postgres.execute(&format!("drop trigger stall on {table}")).await;
        let stored = postgres.count("plans").await;
        assert_eq!(postgres.count("plan_pieces").await, stored, "{step} on {table}");
        assert_eq!(
            postgres.count("entries where best_id is not null").await,
            stored,
            "{step} on {table}"
        );

        let mut heir = worker(&postgres, "");
        answer.await.unwrap().unwrap();
        assert_sound(&postgres, &client).await;
        heir.stop().await;
    }
}

/// Fault 6.
#[tokio::test]
async fn a_cancel_is_final_and_ends_its_solver_and_a_caller_who_leaves_takes_nothing_along() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let client = server.client().await;
    let ask = |request| {
        let client = client.clone();
        tokio::spawn(async move { client.request_plan(&request, LONG).await })
    };
    let (leaver, stayer) = (ask(endless(0)), ask(endless(0)));
    until(async || postgres.count("entries").await == 1).await;
    leaver.abort();
    let worker = worker(&postgres, "");
    let key = stayer.await.unwrap().unwrap().entry.key;
    until(async || postgres.count(SEARCHING).await == 1).await;
    let solver = worker.child().await;
    assert_eq!(client.cancel_synthesis(&key).await.unwrap().state(), v1::State::Cancelled);
    until(async || !is_alive(solver)).await;

    let mut endings = Vec::new();
    for number in 0..12 {
        let call = ask(small(number));
        until(async || client.entry(&small(number).key().to_string()).await.is_ok()).await;
        tokio::time::sleep(Duration::from_millis(8 * u64::from(number))).await;
        endings.push(client.cancel_synthesis(&small(number).key().to_string()).await.unwrap());
        assert!(call.await.unwrap().err().is_none_or(|error| error.code() == Code::Aborted));
    }
    until(async || worker.children().is_empty()).await;
    for (number, ending) in (0..).zip(endings) {
        let now = entry(&client, &small(number)).await;
        assert_eq!((now.state, now.plan), (ending.state, ending.plan));
    }
    assert_sound(&postgres, &client).await;
}

/// Fault 10.
#[tokio::test]
async fn a_solver_that_aborts_hangs_or_runs_out_of_memory_costs_one_synthesis() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let client = server.client().await;
    let worker = worker(&postgres, "--solver-memory 150M");
    for (number, signal, state) in
        [(0, Signal::SIGABRT, v1::State::Failed), (1, Signal::SIGSTOP, v1::State::Done)]
    {
        client.request_plan(&endless(number), Duration::from_secs(4)).await.unwrap();
        until(async || postgres.count(SEARCHING).await == 1).await;
        let solver = worker.child().await;
        send(solver, signal);
        let ended = watch(&client, &endless(number)).await.pop().unwrap();
        assert!(ended.state() == state && ended.plan.is_some(), "{ended:?}");
        until(async || !is_alive(solver)).await;
    }
    // Four million transfers, which take several times the cap.
    let huge = request("torus:45x45", Kind::Allgather, 1 << 30);
    let error = client.request_plan(&huge, NO_SEARCH).await.unwrap_err();
    assert_eq!((error.code(), error.reason().unwrap()), (Code::Aborted, "SOLVER_FAILED".into()));
    // A failure is no answer, so the next request tries again.
    client.request_plan(&huge, NO_SEARCH).await.unwrap_err();
    assert_eq!(entry(&client, &huge).await.syntheses, 2);
    client.request_plan(&small(0), NO_SEARCH).await.unwrap();
    assert_sound(&postgres, &client).await;
}

/// Fault 11, the first half.
#[tokio::test]
async fn the_solvers_own_bugs_are_counted_and_its_wrong_program_is_never_stored() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let mut plan = v1::PlanFile::from(&*collsynth_synthesize::quick(&small(0)).unwrap());
    plan.program.as_mut().unwrap().steps.as_mut().unwrap().destination_indices.fill(0);
    // A solver's report is a message whose first field is the file.
    let report = plan.into_bytes().encode_to_vec();
    let frame = tempfile::NamedTempFile::new().unwrap();
    // Its fourth is a bug that it has met.
    let reports = [b"\x22\x03bug".to_vec(), report];
    let framed = reports.map(|report| [&(report.len() as u32).to_be_bytes()[..], &report].concat());
    std::fs::write(&frame, framed.concat()).unwrap();
    let liar = move || {
        let mut command = tokio::process::Command::new("sh");
        command.args(["-c", "cat \"$0\" >&0; exec sleep 60"]).arg(frame.path());
        command
    };
    let config = collsynth_worker::Config {
        quick_slots: 1,
        deep_slots: 0,
        memory_cap: 1 << 30,
        quick_timeout: LONG,
        child: Box::new(liar),
    };
    let store = Store::connect(&postgres.url.parse().unwrap()).await.unwrap();
    let client = server.client().await;
    let request = small(0);
    tokio::select! {
        () = collsynth_worker::run(store, config, CancellationToken::new()) => panic!("the worker has ended"),
        answer = client.request_plan(&request, NO_SEARCH) => assert_eq!(answer.unwrap_err().reason().unwrap(), "WRONG_PLAN"),
    }
    assert_eq!(postgres.count("plans").await, 0);
    let metrics = http_get(&format!("{}/metrics", server.url)).unwrap();
    assert!(metrics.contains("collsynth_engine_faults_total 1\n"), "{metrics}");
}

/// Fault 11, the second half.
#[tokio::test]
async fn a_damaged_plan_is_not_served_and_is_made_again() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    let id = client.request_plan(&small(0), NO_SEARCH).await.unwrap().plan.id;
    postgres
        .execute("update plan_pieces set data = set_byte(data, 99, get_byte(data, 99) # 1)")
        .await;
    assert_eq!(client.fetch_plan(&id).await.unwrap_err().code(), Code::DataLoss);
    assert_eq!(client.request_plan(&small(0), NO_SEARCH).await.unwrap().plan.id, id);
    assert_sound(&postgres, &client).await;
}

/// Fault 14.
#[tokio::test]
async fn servers_migrate_at_once_though_one_is_killed_and_an_old_worker_leaves_new_work_alone() {
    let postgres = Postgres::start();
    let serve = || {
        Process::start(&mut collsynth(&format!(
            "serve --listen 127.0.0.1:0 --database-url {}",
            postgres.url
        )))
    };
    let (doomed, _rival) = (serve(), serve());
    until(async || {
        postgres.count("pg_stat_activity where usename = 'test' and datname is not null").await > 1
    })
    .await;
    drop(doomed);
    let server = Server::on(&postgres, "");
    let files =
        std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../migrations")).unwrap().count();
    assert_eq!(postgres.count("_sqlx_migrations where success").await, files as i64);

    let store = Store::connect(&postgres.url.parse().unwrap()).await.unwrap();
    store
        .request(
            &small(0),
            Demand { budget: NO_SEARCH, engine_version: ENGINE_VERSION + 1, caller: 0 },
            10,
        )
        .await
        .unwrap();
    let client = server.client().await;
    client.request_plan(&small(1), NO_SEARCH).await.unwrap();
    assert_eq!(entry(&client, &small(0)).await.state(), v1::State::Queued);
}
