//! Asking for plans, and what an operator does with them.

use std::time::Duration;

use collsynth_client::v1;
use collsynth_client::v1::request::{Guidance, Machine};
use collsynth_client::v1::topology_source::Source;
use collsynth_model::{Kind, Request};
use collsynth_store::{Demand, Store};
use futures::future::try_join_all;
use itertools::Itertools;
use tempfile::TempDir;
use tonic::Code;

use crate::postgres::Postgres;
use crate::support::*;

#[tokio::test]
async fn a_private_service_keeps_its_cache_across_a_restart_and_leaves_no_process() {
    let folder = TempDir::new().unwrap();
    let ask = "plan allreduce -t dgx1 --gpus 0,1,2,3,4 -s 64M --budget 0s";
    let mut ids = Vec::new();
    for is_cached in [false, true] {
        let mut server = Server::start(collsynth("serve --data-dir").arg(folder.path()));
        let answer = server.json(ask);
        assert_eq!(answer["cached"], is_cached);
        ids.push(answer["id"].as_str().unwrap().to_owned());
        let run =
            format!("run {} --device host -b 1K -n 1 --json --server {}", &ids[0][..8], server.url);
        let ran: serde_json::Value =
            serde_json::from_slice(&collsynth_agent(&run).output().unwrap().stdout).unwrap();
        assert_eq!((&ran["device"], &ran["rows"][0]["wrong"]), (&"host".into(), &0.into()));

        let children = server.process.children();
        assert!(!children.is_empty());
        server.process.stop().await;
        assert!(!children.into_iter().any(is_alive));
        assert!(server.refusal(ask, 3).contains("cannot reach the server"));
    }
    assert_eq!(ids[0], ids[1]);
}

#[tokio::test]
async fn a_watcher_sees_the_plans_of_z3_and_of_highs_replace_the_first() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    for method in ["smt", "milp"] {
        let request =
            Request { method: Some(method.into()), ..request("ring:5", Kind::Allgather, 1 << 26) };
        let first = client.request_plan(&request, Duration::from_secs(30)).await.unwrap();
        let later = watch(&client, &request).await.into_iter().filter_map(|entry| entry.plan);
        let plans = std::iter::once(first.plan).chain(later).dedup().collect_vec();
        assert_eq!(plans[0].method, "trees");
        assert!(
            plans[1..].iter().tuple_windows().all(|(old, new)| new.predicted_us < old.predicted_us)
        );
        assert_eq!(plans.last().unwrap().method, method);
    }
    assert_sound(&postgres, &client).await;
}

/// Fault 5.
#[tokio::test]
async fn equal_requests_on_two_servers_and_three_workers_share_one_synthesis() {
    let postgres = Postgres::start();
    let servers = [(); 2].map(|()| Server::on(&postgres, "--workers 0"));
    let _workers = [(); 3].map(|()| worker(&postgres, ""));
    let clients = [servers[0].client().await, servers[1].client().await];
    let request = request("dgx1", Kind::Allreduce, 1 << 20);
    let calls = (0..200).map(async |call| {
        // Some come while the first plan is being published.
        tokio::time::sleep(Duration::from_millis((call as u64).saturating_sub(100) * 5)).await;
        clients[call % 2].request_plan(&request, NO_SEARCH).await
    });
    let answers = try_join_all(calls.map(Box::pin)).await.unwrap();
    assert!(answers.iter().map(|answer| &answer.plan.id).all_equal());
    assert_eq!(entry(&clients[0], &request).await.syntheses, 1);
    assert_eq!(postgres.count("plans").await, 1);
}

#[tokio::test]
async fn reads_that_share_a_query_each_get_their_own_entry_or_none() {
    let postgres = Postgres::start();
    let store = Store::connect(&postgres.url.parse().unwrap()).await.unwrap();
    for number in 0..10 {
        let demand = Demand { budget: NO_SEARCH, engine_version: 0, caller: 0 };
        store.request(&small(number), demand, 100).await.unwrap();
    }
    let keys = (0..20).map(|number| small(number).key()).collect_vec();
    let reads = keys.iter().cycle().take(2500).map(|&key| store.entry(key));
    for (read, entry) in try_join_all(reads).await.unwrap().into_iter().enumerate() {
        assert_eq!(entry.map(|entry| entry.key()), keys[..10].get(read % 20).copied());
    }
}

#[tokio::test]
async fn a_first_answer_comes_while_every_deep_slot_is_busy() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 1");
    let client = server.client().await;
    for number in 0..2 {
        client.request_plan(&endless(number), LONG).await.unwrap();
    }
    let is_full = async || {
        client.stats().await.is_ok_and(|stats| (stats.deep_running, stats.deep_queued) == (1, 1))
    };
    until(is_full).await;
    assert!(!client.request_plan(&small(0), NO_SEARCH).await.unwrap().cached);
    assert!(is_full().await);
}

#[tokio::test]
async fn bad_requests_are_refused_with_their_cause_and_store_nothing() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--max-ranks 16 --max-budget 10s");
    let client = server.client().await;
    let good = v1::Request::from(&small(0));
    let from = |source| {
        let source = v1::TopologySource { source: Some(source), ..Default::default() };
        v1::Request { machine: Some(Machine::TopologySource(source)), ..good.clone() }
    };
    let rooted = v1::Collective { kind: v1::Kind::Broadcast.into(), root: 3, ..Default::default() };
    let sketch =
        r#"{"nnodes": 1, "intranode_sketch": {"strategy": "none"}, "symmetry_offsets": [[1, 2]]}"#;
    for (request, cause) in [
        (from(Source::Text(r#"{"links": [[0, 0], [0, 0]]}"#.into())), "disconnected"),
        (from(Source::Name("/etc/passwd".into())), "unknown topology"),
        (from(Source::Name("ring:17".into())), "limit is 16"),
        (v1::Request { collective: Some(rooted), ..good.clone() }, "root 3 is out of range"),
        (v1::Request { size: 0, ..good.clone() }, "the size must be"),
        (v1::Request { method: "magic".into(), ..good.clone() }, "unknown method"),
        (
            v1::Request { guidance: Some(Guidance::SketchText(sketch.into())), ..good.clone() },
            "symmetry_offsets",
        ),
        (v1::Request::default(), "topology is missing"),
    ] {
        let error = client.request_plan(request, NO_SEARCH).await.unwrap_err();
        assert!(
            error.code() == Code::InvalidArgument && error.to_string().contains(cause),
            "{error}"
        );
    }
    assert_eq!(client.request_plan(good, LONG).await.unwrap_err().reason().unwrap(), "OVER_LIMIT");
    assert_eq!(client.fetch_plan("abcd").await.unwrap_err().code(), Code::NotFound);
    assert_eq!(postgres.count("entries").await, 0);
}

#[tokio::test]
async fn an_operator_lists_submits_pins_bans_and_evicts() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let folder = TempDir::new().unwrap();
    let slow = folder.path().join("slow.plan").display().to_string();
    let id = |answer: &serde_json::Value| answer["id"].as_str().unwrap().to_owned();
    let ask = || id(&server.json("plan allgather -t dgx1 -s 64M --budget 0s"));
    let best = ask();
    server.json("plan reduce -t ring:3 -s 1K --budget 0s");
    let page = server.json("cache list --limit 1");
    let rest = server.json(&format!("cache list --page {}", page["next_page"].as_str().unwrap()));
    assert_eq!(
        (&page["entries"][0]["collective"], id(&rest["entries"][0]["plan"])),
        (&"reduce".into(), id(&server.json(&format!("cache show {best}"))["plan"]))
    );
    assert_eq!(
        server.json("cache list --ranks 3 --collective allgather")["entries"],
        serde_json::json!([])
    );

    let ring = format!("plan allgather -t dgx1 -s 64M --budget 0s --method ring -o {slow}");
    assert!(collsynth(&ring).output().unwrap().status.success());
    assert_eq!(server.json(&format!("cache submit {slow} -t dgx1 -s 64M"))["served"], false);
    let pinned = id(&server.json(&format!("cache submit {slow} -t dgx1 -s 64M --pin"))["plan"]);
    assert_eq!(ask(), pinned);
    assert!(server.refusal(&format!("cache evict {pinned}"), 2).contains("pinned"));
    server.json(&format!("cache unpin {pinned}"));
    assert_eq!(ask(), best);
    assert_eq!(server.json(&format!("cache show {best}"))["plans"].as_array().unwrap().len(), 2);

    server.json(&format!("cache ban {best} --reason hangs"));
    assert_ne!(ask(), best);
    assert!(server.refusal(&format!("show {best}"), 2).contains("hangs"));
    server.json(&format!("cache evict {pinned}"));
    assert_ne!(ask(), best);

    let only_ring = "plan allgather -t dgx1 -s 1M --budget 0s --method ring";
    server.json(&format!("cache ban {}", id(&server.json(only_ring))));
    assert!(server.refusal(only_ring, 2).contains("banned"));
    // The first ban took a plan and its copy.
    assert_eq!(server.json("cache stats")["banned_plans"], 3);
}

#[tokio::test]
async fn retention_spares_what_is_pinned_or_held_by_a_job() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--retention 2s");
    let client = server.client().await;
    let _agent = Agent::start(&server.url, "a", "-t ring:4").await;
    server.json("job create held --ranks a:0-3 --need allreduce:1M --prefer-plans --budget 0s");
    client
        .pin_plan(&client.request_plan(&small(0), NO_SEARCH).await.unwrap().plan.id)
        .await
        .unwrap();
    client.request_plan(&small(1), NO_SEARCH).await.unwrap();
    until(async || postgres.count("entries").await < 3).await;
    assert_eq!(
        postgres.count("entries where collective = 'allreduce' or pinned_id is not null").await,
        2
    );
    server.json("job end held");
    until(async || postgres.count("entries").await == 1).await;
    assert!(entry(&client, &small(0)).await.pinned);
}

#[tokio::test]
async fn hits_are_counted_and_a_ban_falls_back_to_the_method_that_was_asked_for() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let ask = "plan allreduce -t ring:4 -s 64M --method smt --budget 20s";
    let best = server.json(ask)["id"].as_str().unwrap().to_owned();
    server.json(ask);
    let shown = server.json(&format!("cache show {best}"));
    let by_smt = shown["plans"].as_array().unwrap().iter().filter(|plan| plan["method"] == "smt");
    assert!(by_smt.count() > 1);
    assert_eq!(server.json("cache stats")["hits"], 1);

    assert_eq!(server.json(&format!("cache ban {best}"))["id"], best);
    let client = server.client().await;
    let key = server.json("cache list")["entries"][0]["key"].as_str().unwrap().to_owned();
    let mut changes = client.watch_entry(&key).await.unwrap();
    while let Some(entry) = futures::StreamExt::next(&mut changes).await {
        assert_eq!(entry.unwrap().plan.unwrap().method, "smt");
    }
}
