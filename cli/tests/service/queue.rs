//! Whose first plan comes first, and what is tried again.

use std::time::Duration;

use collsynth_client::v1;
use collsynth_store::{Demand, Store};
use collsynth_synthesize::ENGINE_VERSION;
use nix::sys::signal::Signal;

use crate::postgres::Postgres;
use crate::support::*;

/// Fault 20, the first half.
#[tokio::test]
async fn a_small_job_gets_its_plans_while_a_large_one_holds_every_slot() {
    let postgres = Postgres::start();
    let (server, worker) =
        (Server::on(&postgres, "--workers 0"), worker(&postgres, "--quick-slots 1"));
    let _agents = [
        Agent::start(&server.url, "large", "-t torus:16x16").await,
        Agent::start(&server.url, "small", "-t dgx1").await,
    ];
    let large =
        "job create large --ranks large:0-255 --need allreduce:1M..1G --budget 0s --deadline 1s";
    let mut creating = Process::start(collsynth(large).env("COLLSYNTH_SERVER", &server.url));
    let solver = worker.child().await;
    send(solver, Signal::SIGSTOP);
    let small = create_job(&server, "small", "small:0-4");
    send(solver, Signal::SIGKILL);
    assert_eq!(small["fallbacks"], 0);
    creating.wait().await;
}

#[tokio::test]
async fn a_caller_with_one_request_passes_one_with_many_and_finds_room_in_a_full_queue() {
    let postgres = Postgres::start();
    let store = Store::connect(&postgres.url.parse().unwrap()).await.unwrap();
    let ask = async |caller, number| {
        let demand = Demand { budget: NO_SEARCH, engine_version: ENGINE_VERSION, caller };
        store.request(&small(number), demand, 20).await
    };
    for number in 0..20 {
        ask(1, number).await.unwrap();
    }
    ask(1, 20).await.unwrap_err();
    ask(2, 21).await.unwrap();
    // Requests come in over some time, so the very first may still lead.
    let ahead = format!(
        "graphile_worker._private_jobs where run_at < (
            select run_at from graphile_worker._private_jobs where payload->>'key' = '{}'
        ) + interval '1 ms' - (select max(created_at) - min(created_at) from entries)",
        small(21).key()
    );
    assert!(postgres.count(&ahead).await <= 2);
}

/// Fault 20, the second half.
#[tokio::test]
async fn a_job_that_misses_its_deadline_while_it_is_resolved_still_serves_the_next() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let _agent = Agent::start(&server.url, "n1", "-t dgx-h100").await;
    let copies = "insert into nodes (name, topology, gpus, wiring, device, seen_at)
        select 'n' || n, topology, gpus, wiring, device, now() + interval '1 hour'
        from nodes, generate_series(2, 256) n";
    postgres.execute(copies).await;
    let needs = "--need allreduce:1M --need allgather:1M --budget 0s --deadline 0s";
    let job = server.json(&format!("job create wide --ranks n[1-256]:0-7 {needs}"));
    assert_eq!(job["bindings"][0]["fallback"]["reason"], "DEADLINE");
    until(async || postgres.count("entries where ranks = 2048 and state = 'queued'").await == 2)
        .await;
}

#[tokio::test]
async fn a_search_whose_solver_was_killed_is_tried_again_but_not_for_ever() {
    let postgres = Postgres::start();
    let (server, worker) = (Server::on(&postgres, "--workers 0"), worker(&postgres, ""));
    let (client, request) = (server.client().await, endless(0));
    for _ in 0..3 {
        client.request_plan(&request, LONG).await.unwrap();
        until(async || {
            postgres.count("entries where stage = 'deep' and state = 'running'").await == 1
        })
        .await;
        send(worker.child().await, Signal::SIGKILL);
        assert_eq!(watch(&client, &request).await.pop().unwrap().state(), v1::State::Failed);
    }
    let state = async |budget| client.request_plan(&request, budget).await.unwrap().entry.state();
    assert_eq!(state(LONG).await, v1::State::Failed);
    assert_ne!(state(LONG + Duration::from_secs(1)).await, v1::State::Failed);
}
