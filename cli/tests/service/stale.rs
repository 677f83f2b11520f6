//! Plans that were right once: after a ban, a change of wiring, or an upgrade of the engine.

use std::process::Stdio;

use collsynth_client::v1;
use collsynth_model::Kind;
use collsynth_renumber::renumbered;
use collsynth_synthesize::quick;
use serde_json::Value;
use tempfile::TempDir;

use crate::postgres::Postgres;
use crate::support::*;

fn id(answer: &Value) -> &str {
    answer["id"].as_str().unwrap()
}

#[test]
fn a_plan_keeps_a_mark_in_every_numbering_and_shares_none_with_other_plans() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut seen = Vec::<u64>::new();
    for (name, kind) in itertools::iproduct!(["dgx1", "dgx-h100", "ring:5"], Kind::STANDARD) {
        let plan = quick(&request(name, kind, 1 << rng.u32(10..28))).unwrap();
        let mut new_rank: Vec<_> = (0..plan.request.topology.gpus()).collect();
        rng.shuffle(&mut new_rank);
        let copy = renumbered((*plan).clone(), &new_rank).unwrap();
        assert_eq!(copy.marks().last(), plan.marks().last(), "{name} {kind}");
        assert!(!plan.marks().iter().any(|mark| seen.contains(mark)), "{name} {kind}");
        seen.extend(plan.marks());
    }
}

#[tokio::test]
async fn a_ban_holds_at_every_size_and_numbering_and_reaches_live_jobs() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let agent = Agent::start(&server.url, "a", "-t dgx-a100").await;
    let ask = |gpus: &str, size: &str| {
        server.json(&format!("plan allgather -t dgx-a100 --gpus {gpus} -s {size} --budget 0s"))
    };
    let create = "job create live --ranks a:3,1,2,0 --need allgather:2K --prefer-plans --budget 0s";
    let (job, banned, next) = (server.json(create), ask("0-3", "1K"), ask("0-3", "2K"));
    let client = server.client().await;
    let steps = async |answer: &Value| verified(&client, id(answer)).await.program.ranks.clone();
    let banned_steps = steps(&banned).await;
    assert_eq!(steps(&next).await, banned_steps);
    let unrelated = server.json("plan allreduce -t dgx-a100 --gpus 0-3 -s 1K --budget 0s");

    server.json(&format!("cache ban {} --reason hangs", id(&banned)));
    for (gpus, size) in [("0-3", "2K"), ("0-3", "512"), ("7,5,4,6", "1K")] {
        assert_ne!(steps(&ask(gpus, size)).await, banned_steps, "{gpus} {size}");
    }
    verified(&client, id(&unrelated)).await;
    for shown in [server.json(create), server.json("job show live")] {
        assert_eq!(shown["bindings"][0]["fallback"]["reason"], "BANNED");
        assert_eq!(shown["fallbacks"], 1);
    }
    assert!(agent.index("live")["groups"][0]["bindings"][0]["file"].is_null());
    let later = server.json(&create.replace("live", "later"));
    assert!(later["bindings"][0]["fallback"].is_null());
    assert_ne!(later["bindings"][0]["plan"]["id"], job["bindings"][0]["plan"]["id"]);

    server.json("job end later");
    server.json(&format!("cache evict {}", id(&next)));
    for plan in [&banned, &next] {
        assert_eq!(server.json(&format!("cache show {}", id(plan)))["bans"][0]["reason"], "hangs");
    }
    assert_sound(&postgres, &client).await;
}

/// Fault 21.
#[tokio::test]
async fn a_live_node_keeps_its_name_and_its_own_agent_can_restart() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let agent = Agent::start(&server.url, "gpu01", "-t dgx1 --without-link 3-7").await;
    let wiring = || server.json("node list")["nodes"][0]["wiring"].clone();
    let (degraded, folder) = (wiring(), TempDir::new().unwrap());
    let mut newcomer = Agent::command(folder.path(), &server.url, "gpu01", "-t dgx1");
    let said = Process::start(newcomer.stderr(Stdio::piped())).refusal(3);
    assert!(said.contains("has the name gpu01"), "{said}");
    assert_eq!(wiring(), degraded);

    let _agent = Agent::start_in(agent.stop().await, &server.url, "gpu01", "-t dgx1").await;
    until(async || wiring() != degraded).await;
}

/// Its agent would keep the files of a plan that has been withdrawn.
#[tokio::test]
async fn a_check_in_is_refused_if_a_job_has_no_version() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let jobs = vec![v1::JobReport { id: "j".into(), ..Default::default() }];
    let call = v1::CheckInRequest { node: "a".into(), jobs, ..Default::default() };
    let refusal = server.client().await.check_in(call).await.unwrap_err();
    assert!(refusal.to_string().contains("upgrade the agent"), "{refusal}");
}

/// Fault 22.
#[tokio::test]
async fn a_node_that_comes_back_with_less_gets_only_the_plans_that_it_can_still_run() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let mut agent = Agent::start(&server.url, "a", "-t dgx1").await;
    let create =
        "job create j --ranks a:0-7 --tp 4 --need tp:allreduce:1M --prefer-plans --budget 0s";
    assert_eq!(server.json(create)["fallbacks"], 0);
    for (wiring, fallbacks, cause) in [
        ("-t dgx1 --without-link 5-6", 1, "a has lost bandwidth from GPU 5 to GPU 6"),
        ("-t ring:7", 2, "a has come back with 7 GPUs"),
    ] {
        agent = Agent::start_in(agent.stop().await, &server.url, "a", wiring).await;
        until(async || {
            let job = server.json("job show j");
            job["fallbacks"] == fallbacks && job["stagings"][0]["state"] == "staged"
        })
        .await;
        assert!(String::from_utf8(server.run("job show j").stdout).unwrap().contains(cause));
        let index = agent.index("j");
        let has_plan = |group: usize| index["groups"][group]["bindings"][0]["file"].is_string();
        assert_eq!([has_plan(0), has_plan(1)], [fallbacks == 1, false]);
    }
}

#[tokio::test]
async fn after_an_upgrade_answers_and_jobs_rest_on_the_new_engines_times() {
    let postgres = Postgres::start();
    let mut server = Server::on(&postgres, "");
    let agent = Agent::start(&server.url, "a", "-t dgx1").await;
    let create = "job create ID --ranks a:0-5 --need allgather:1G --budget 0s";
    let right = server.json(&create.replace("ID", "before"))["bindings"][0].clone();
    assert!(right["fallback"].is_null());
    server.json(&format!("cache pin {}", id(&right["plan"])));
    server.process.stop().await;

    let server = Server::on(&postgres, "--workers 0");
    let _agent = Agent::start_in(agent.stop().await, &server.url, "a", "-t dgx1").await;
    let older =
        "update plans set engine_version = 1, predicted_us = 1e9, bound_us = 1, nccl_us = 2,
        use_nccl = true";
    postgres.execute(older).await;
    assert_eq!(server.json(&create.replace("ID", "after"))["bindings"][0], right);
}

#[tokio::test]
async fn for_an_msccl_runtime_the_server_makes_plans_that_divide_the_size_as_it_was_typed() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (client, _agent) = (server.client().await, Agent::start(&server.url, "a", "-t dgx1").await);
    let flags = "--runtime azure --budget 0s";
    let asked = server.json(&format!("plan allreduce -t dgx1 --gpus 0-5 -s 4000008 {flags}"));
    let job = server.json(&format!("job create j --ranks a:0-5 --need allreduce:4000008 {flags}"));
    for plan in [&asked, &job["bindings"][0]["plan"]] {
        assert_eq!(1_000_002 % verified(&client, id(plan)).await.program.chunks, 0);
    }
}

#[tokio::test]
async fn plan_shares_one_entry_with_jobs_and_other_numberings() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "a", "-t dgx1").await;
    server
        .json("job create one --ranks a:4,2,0,1,3 --need allgather:1M --prefer-plans --budget 0s");
    let ask = |gpus: &str| {
        server.json(&format!("plan allgather -t dgx1 --gpus {gpus} -s 1M --budget 0s"))
    };
    let (plain, mixed) = (ask("0-4"), ask("1,4,3,0,2"));
    assert_eq!((&plain["cached"], &mixed["cached"]), (&true.into(), &true.into()));
    assert_eq!(server.json("cache stats")["entries"], 1);
    assert_eq!((id(&ask("0-4")), id(&ask("1,4,3,0,2"))), (id(&plain), id(&mixed)));

    // An id stands for the plan in the numbering that was asked for.
    let client = server.client().await;
    let gpus = vec![vec![1, 4, 3, 0, 2]];
    let options = collsynth_topology::Options { gpus, ..Default::default() };
    let topology = collsynth_topology::named_with("dgx1", &options).unwrap().topology;
    let plan = verified(&client, id(&mixed)).await;
    let asked = collsynth_model::Request { topology, ..plan.request.clone() };
    assert_eq!(plan.request.key(), asked.key());

    server.json(&format!("cache pin {}", id(&mixed)));
    let pinned = entry(&client, &asked).await;
    assert!(pinned.pinned && pinned.plan.unwrap().id == id(&mixed));
    assert_eq!((id(&ask("0-4")), id(&ask("1,4,3,0,2"))), (id(&plain), id(&mixed)));

    server.json(&format!("cache ban {}", id(&plain)));
    server.refusal(&format!("show {}", id(&mixed)), 2);
    let other = client.renumber_plan(id(&ask("0,1,2")), &asked).await;
    assert!(other.unwrap_err().is_bad_request());

    // Here the canonical numbering differs in the switches too.
    let cluster = "plan allreduce -t dgx-a100 --nodes 2 --gpus 5,0,2 -s 1M --budget 0s";
    let first = server.json(cluster);
    server.json(&format!("cache pin {}", id(&first)));
    assert_eq!(server.json(&format!("cache show {}", id(&server.json(cluster))))["pinned"], true);
}
