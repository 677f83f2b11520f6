//! Links, servers and databases that fail. `docs/operating.md` lists the faults by number.

use std::time::Duration;

use collsynth_client::v1;
use collsynth_client::v1::run::Ending;
use collsynth_model::{Kind, Request};
use collsynth_store::Store;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use nix::sys::signal::Signal;
use tokio::time::timeout;
use tonic::Code;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::health_client::HealthClient;

use crate::postgres::Postgres;
use crate::proxy::Proxy;
use crate::support::*;

/// Fault 4.
#[tokio::test]
async fn a_call_whose_reply_is_lost_can_be_repeated() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (_agent, proxy) =
        (Agent::start(&server.url, "a", "-t ring:4").await, Proxy::to(&server.url).await);
    let need =
        v1::Need { kind: v1::Kind::Allreduce.into(), min_size: 1 << 20, ..Default::default() };
    let set = v1::GroupSet {
        name: "all".into(),
        groups: vec![v1::Group { ranks: vec![0, 1, 2] }],
        needs: vec![need],
        lockstep: false,
    };
    let ranks = (0..3).map(|gpu| v1::Place { node: "a".into(), gpu }).collect();
    let runtime = v1::Runtime::Torch.into();
    let spec = Some(v1::JobSpec { ranks, group_sets: vec![set], runtime, ..Default::default() });
    let call = v1::CreateJobRequest { id: "once".into(), spec, ..Default::default() };
    let deaf = connect(&proxy.url).await;
    proxy.lose(false, true);
    tokio::select! {
        reply = deaf.create_job(call.clone()) => panic!("{reply:?} has come through"),
        () = until(async || postgres.count("jobs").await == 1) => {}
    }
    let client = server.client().await;
    let fixed = client.job("once").await.unwrap().bindings;
    assert_eq!(client.create_job(call).await.unwrap().bindings, fixed);
    assert_eq!(postgres.count("jobs, entries where syntheses = 1").await, 1);
}

/// Fault 7.
#[tokio::test]
async fn a_crash_of_postgres_loses_no_accepted_request_and_needs_no_restart() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    let channel =
        tonic::transport::Endpoint::from_shared(server.url.clone()).unwrap().connect_lazy();
    let is_serving = async |service: &str| {
        let answer = HealthClient::new(channel.clone())
            .check(HealthCheckRequest { service: service.into() })
            .await;
        answer.unwrap().get_ref().status() == ServingStatus::Serving
    };
    let requests = (0..40).map(|number| v1::RequestPlanRequest {
        request: Some((&small(number)).into()),
        budget: Some(Default::default()),
        no_wait: true,
    });
    let mut planner = v1::planner_client::PlannerClient::new(channel.clone());
    let accepted =
        planner.request_plans(v1::RequestPlansRequest { requests: requests.collect() }).await;
    assert_eq!(accepted.unwrap().get_ref().responses.len(), 40);
    assert!(postgres.crash());
    assert_eq!(
        client.request_plan(&small(0), NO_SEARCH).await.unwrap_err().code(),
        Code::Unavailable
    );
    until(async || !is_serving("collsynth.v1.Planner").await).await;
    assert!(is_serving("").await);
    postgres.resume();
    until(async || is_serving("collsynth.v1.Planner").await).await;
    assert_sound(&postgres, &client).await;
    assert_eq!(postgres.count("entries where state = 'done'").await, 40);
}

/// Fault 8.
#[tokio::test]
async fn work_and_watchers_go_on_without_notifications() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    postgres.execute("drop trigger announce on entries").await;
    let listeners = "pg_stat_activity where query ilike 'listen%'";
    until(async || postgres.count(listeners).await > 0).await;
    let cut_off = async {
        loop {
            postgres.execute(&format!("select pg_terminate_backend(pid) from {listeners}")).await;
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    };
    let follow = async {
        client.request_plan(&endless(0), Duration::from_secs(1)).await.unwrap();
        watch(&client, &endless(0)).await.pop().unwrap()
    };
    tokio::select! {
        () = cut_off => {}
        last = follow => assert_eq!(last.state(), v1::State::Done),
    }
}

/// Fault 9.
#[tokio::test]
async fn dropped_calls_and_a_full_pool_leave_no_open_transaction_and_cost_no_lease() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    for number in 0..100 {
        let request = small(number % 40);
        _ = timeout(
            Duration::from_micros(100 * u64::from(number)),
            client.request_plan(&request, NO_SEARCH),
        )
        .await;
    }
    assert_sound(&postgres, &client).await;
    // Postgres would end such a session by itself after 15 s.
    let stuck = "pg_stat_activity where state like 'idle in trans%' and state_change < now() - interval '2s'";
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(postgres.count(stuck).await, 0);

    client.request_plan(&endless(0), LONG).await.unwrap();
    until(async || postgres.count("entries where stage = 'deep' and state = 'running'").await == 1)
        .await;
    let mut blocker = postgres.connect().await;
    sqlx::raw_sql("begin; lock table bans").execute(&mut blocker).await.unwrap();
    let calls = join_all((0..40).map(|_| timeout(Duration::from_secs(8), client.stats()))).await;
    assert!(calls.into_iter().flatten().any(|call| call.is_err_and(|error| error.is_transient())));
    drop(blocker);
    assert_eq!(postgres.count("entries where state = 'running' and starts = 1").await, 1);
    client.cancel_synthesis(&endless(0).key().to_string()).await.unwrap();
    assert_eq!(postgres.count("entries where state = 'cancelled'").await, 1);
}

/// Fault 12.
#[tokio::test]
async fn a_stopped_server_hands_back_its_work_and_its_watchers_resume_elsewhere() {
    let postgres = Postgres::start();
    let (mut first, second) = (Server::on(&postgres, ""), Server::on(&postgres, "--workers 0"));
    let client = first.client().await;
    let key = client.request_plan(&endless(0), Duration::from_secs(4)).await.unwrap().entry.key;
    until(async || postgres.count("entries where stage = 'deep' and state = 'running'").await == 1)
        .await;
    let watching = client.watch_entry(&key).await.unwrap();
    let _idle = std::net::TcpStream::connect(first.url.trim_start_matches("http://")).unwrap();
    let ((), seen) = tokio::join!(first.process.stop(), watching.collect::<Vec<_>>());
    assert!(seen.last().unwrap().as_ref().unwrap_err().is_transient());
    assert_eq!(postgres.count("entries where state = 'queued' and starts = 0").await, 1);
    let (_worker, client) = (worker(&postgres, ""), second.client().await);
    assert_eq!(watch(&client, &endless(0)).await.pop().unwrap().state(), v1::State::Done);
}

/// Fault 13.
#[tokio::test]
async fn a_large_plan_reaches_a_default_client_past_a_stalled_watcher_and_a_large_request_is_refused()
 {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    let key = client.request_plan(&endless(0), Duration::from_secs(1)).await.unwrap().entry.key;
    let _never_read = client.watch_entry(&key).await.unwrap();
    let large =
        Request { method: Some("ring".into()), ..request("ring:500", Kind::Allgather, 1 << 10) };
    let plan = client.request_plan(&large, NO_SEARCH).await.unwrap().plan;
    assert!(client.fetch_plan(&plan.id).await.unwrap().len() > 4 << 20);
    let oversized = v1::Request { method: "x".repeat(9 << 20), ..(&small(0)).into() };
    assert_eq!(
        client.request_plan(oversized, NO_SEARCH).await.unwrap_err().code(),
        Code::OutOfRange
    );
    assert_eq!(postgres.count("entries").await, 2);
}

/// Fault 15. The agent's own tests have the rank that never starts.
#[tokio::test]
async fn a_run_whose_agent_falls_silent_stores_no_time_and_the_next_run_works() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (client, proxy) = (server.client().await, Proxy::to(&server.url).await);
    let agent = Agent::start(&proxy.url, "a", "-t dgx1").await;
    let plan = client
        .request_plan(&request("dgx1", Kind::Allreduce, 1 << 20), NO_SEARCH)
        .await
        .unwrap()
        .plan
        .id;
    let call = v1::RunPlanRequest { node: "a".into(), plan_id: plan, ..Default::default() };
    let fall_silent = async {
        agent.process.child().await;
        proxy.lose(true, true);
    };
    let (run, ()) = tokio::join!(client.run_plan(call.clone()), fall_silent);
    assert_eq!(run.unwrap().ending, Some(Ending::Failure("the agent fell silent".into())));
    proxy.lose(false, false);
    until(async || !client.list_nodes(Default::default()).await.unwrap().nodes[0].silent).await;

    let hurried =
        v1::RunPlanRequest { timeout: Duration::from_millis(1).try_into().ok(), ..call.clone() };
    assert!(matches!(client.run_plan(hurried).await.unwrap().ending, Some(Ending::Failure(_))));
    assert_eq!(postgres.count("runs where measured_us is not null").await, 0);
    let Some(Ending::Measurement(measured)) = client.run_plan(call).await.unwrap().ending else {
        panic!()
    };
    assert_eq!(measured.device, "host");
    until(async || agent.process.children().is_empty()).await;
}

#[tokio::test]
async fn an_idle_service_leaves_its_database_in_peace() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    server.client().await.request_plan(&small(0), NO_SEARCH).await.unwrap();
    let began = std::time::Instant::now();
    tokio::time::sleep(Duration::from_secs(3)).await;
    // Setting up takes a few hundred, and a loop that never pauses makes thousands a second.
    let most = 1000 + 100 * began.elapsed().as_secs();
    assert_eq!(postgres.count(&format!("pg_stat_database where xact_commit > {most}")).await, 0);
}

#[tokio::test]
async fn silent_connections_to_the_database_hold_up_only_their_own_reads() {
    let postgres = Postgres::start();
    let store = Store::connect(&postgres.url.parse().unwrap()).await.unwrap();
    let key = small(0).key();
    join_all((0..2000).map(|_| store.entry(key))).await;
    let others =
        "select pid from pg_stat_activity where datname is not null and pid <> pg_backend_pid()";
    let backends = sqlx::query_scalar(others).fetch_all(&mut postgres.connect().await).await;
    let backends: Vec<i32> = backends.unwrap();
    backends.iter().for_each(|&pid| send(pid as u32, Signal::SIGSTOP));

    let mut reads = FuturesUnordered::new();
    until(async || {
        reads.push(store.entry(key));
        matches!(reads.next().now_or_never(), Some(Some(Ok(None))))
    })
    .await;
    backends.iter().for_each(|&pid| send(pid as u32, Signal::SIGCONT));
}
