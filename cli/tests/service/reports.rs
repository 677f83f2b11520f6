//! What agents report of jobs, and how all that a cache knows moves to another.

use std::fs;

use collsynth_client::v1::item::Content;
use collsynth_client::{Client, v1};
use collsynth_model::Kind;
use collsynth_proto::decode_plan;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::postgres::Postgres;
use crate::support::*;

fn news(job: &str, user: &str, on_plan: u64) -> v1::JobNews {
    let savings = Some(v1::Savings { on_plan, on_nccl: 1, gpu_seconds: on_plan as f64 / 2.0 });
    v1::JobNews { job: job.into(), user: user.into(), savings, ..Default::default() }
}

fn won(plan_id: &str, software: &str) -> v1::Verdict {
    v1::Verdict {
        plan_id: plan_id.into(),
        conditions: Some(v1::Conditions { software: software.into(), calls: "<b>".into() }),
        size: 1000,
        plan_us: 10.0,
        nccl_us: 20.0,
        ..Default::default()
    }
}

async fn report(client: &Client, id: i64, jobs: Vec<v1::JobNews>) -> Vec<String> {
    client.report(v1::ReportRequest { node: "a".into(), id, jobs }).await.unwrap()
}

async fn report_verdicts(client: &Client, verdicts: Vec<v1::Verdict>) {
    report(client, 1, vec![v1::JobNews { verdicts, ..news("j", "u", 0) }]).await;
}

#[tokio::test]
async fn savings_add_up_by_job_team_and_date_and_a_repeat_counts_once() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--retention 4s");
    let (_agent, client) =
        (Agent::start(&server.url, "a", "-t ring:3").await, server.client().await);
    report(&client, 1, vec![news("old", "red", 100)]).await;
    postgres.execute("update savings set date = date - 30").await;
    create_job(&server, "declared", "a:0,1");
    postgres.execute("update jobs set team = 'blue'").await;
    for id in [2, 2, 3] {
        report(&client, id, vec![news("declared", "red", 4), news("loose", "red", 1)]).await;
    }
    let rows = |flags: &str| {
        let listed = server.json(&format!("job list {flags}"));
        let row =
            |row: &Value| json!([row["job"], row["team"], row["on_plan"], row["gpu_seconds"]]);
        Value::from_iter(listed["savings"].as_array().unwrap().iter().map(row))
    };
    assert_eq!(rows(""), json!([["declared", "blue", 8, 4.0], ["loose", "red", 2, 1.0]]));
    assert_eq!(rows("--by team --team red --since 40d"), json!([[null, "red", 102, 51.0]]));
    assert_eq!(rows("--by date --since 2020-01-01")[1], json!([null, null, 100, 50.0]));
    let metrics = http_get(&format!("{}/metrics", server.url)).unwrap();
    for line in [
        "job_calls_on_plans_total 110.0",
        "job_calls_on_nccl_total 5.0",
        "saved_gpu_seconds_total 55.0",
    ] {
        assert!(metrics.contains(line), "{line} is not in {metrics}");
    }
    assert!(http_get(&format!("{}/jobs/loose", server.url)).unwrap().contains("2 of 4"));
    assert!(http_get(&format!("{}/jobs/other", server.url)).is_none());

    postgres.execute("update savings set date = date - 400 where job = 'old'").await;
    until(async || postgres.count("savings where job = 'old'").await == 0).await;
    assert_eq!(postgres.count("savings where job = 'loose'").await, 1);
}

#[tokio::test]
async fn a_plan_that_has_won_is_bound_against_its_prediction_and_its_verdicts_are_bounded() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (_agent, client) =
        (Agent::start(&server.url, "a", "-t dgx-h100").await, server.client().await);
    let binding = |id: &str| {
        let create = format!("job create {id} --ranks a:0-7 --need allreduce:1G --budget 0s");
        server.json(&create)["bindings"][0].clone()
    };
    let doubted = binding("before");
    assert_eq!(doubted["fallback"]["reason"], "NCCL_IS_AS_GOOD");
    let id = doubted["plan"]["id"].as_str().unwrap();
    for first in [0, 100, 200] {
        report_verdicts(&client, (first..first + 100).map(|n| won(id, &n.to_string())).collect())
            .await;
    }
    assert_eq!(postgres.count("verdicts").await, 200);
    assert_eq!(postgres.count("verdicts where software::integer < 100").await, 0);
    assert_eq!(binding("after")["fallback"], Value::Null);
    until(async || client.stats().await.unwrap().model_error.is_some()).await;
}

#[tokio::test]
async fn an_agents_own_run_counts_against_a_plan() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    let source = Some(v1::topology_source::Source::Name("dgx1".into()));
    let topology = Some(v1::TopologySource { source, ..Default::default() });
    let (node, device) = (String::from("a"), String::from("cuda"));
    let register = v1::RegisterNodeRequest {
        node: node.clone(),
        topology,
        device: device.clone(),
        ..Default::default()
    };
    let plan =
        client.request_plan(&request("dgx1", Kind::Allreduce, 4096), NO_SEARCH).await.unwrap().plan;
    let run_with = async |ending| {
        client.register_node(register.clone()).await.unwrap();
        let check_in = |run| {
            client.check_in(v1::CheckInRequest { node: node.clone(), run, ..Default::default() })
        };
        let agent = async {
            let id = eventually(async || check_in(None).await.unwrap().run).await.id;
            check_in(Some(v1::RunReport { id, ending: Some(ending) })).await.unwrap();
        };
        let call = v1::RunPlanRequest {
            node: node.clone(),
            plan_id: plan.id.clone(),
            ..Default::default()
        };
        let ran = tokio::join!(client.run_plan(call), agent).0;
        let held = Some(v1::HeldPlan { id: plan.id.clone(), marks: Vec::new() });
        let known = client
            .verdict(v1::GetVerdictRequest { plan: held, conditions: Some(Default::default()) });
        let known = known.await.unwrap();
        (ran.is_ok(), known.ran_slowly, known.banned)
    };
    let took = |share: f64| {
        let (device, measured_us) = (device.clone(), share * plan.nccl_us.unwrap());
        v1::run_report::Ending::Measurement(v1::Measurement {
            device,
            size: 4096,
            measured_us,
            ..Default::default()
        })
    };
    assert_eq!(run_with(took(2.0)).await, (true, true, false));
    assert_eq!(run_with(took(0.5)).await, (true, false, false));
    let wrong = v1::run_report::Ending::WrongResult("3 elements are wrong".into());
    assert_eq!(run_with(wrong).await, (false, false, true));
    assert_eq!(client.stats().await.unwrap().wrong_results, 1);
}

#[tokio::test]
async fn an_export_carries_plans_pins_bans_and_verdicts_to_another_cache() {
    let (old_database, new_database, folder) =
        (Postgres::start(), Postgres::start(), TempDir::new().unwrap());
    let (old, new) = (Server::on(&old_database, ""), Server::on(&new_database, ""));
    let (_agent, from, to) =
        (Agent::start(&old.url, "a", "-t ring:3").await, old.client().await, new.client().await);
    let requests = [small(0), small(20), small(40)];
    let mut ids = Vec::new();
    for request in &requests {
        ids.push(from.request_plan(request, NO_SEARCH).await.unwrap().plan.id);
    }
    from.pin_plan(&ids[0]).await.unwrap();
    report_verdicts(&from, vec![won(&ids[1], "x")]).await;
    from.ban_plan(&ids[2], "it hangs").await.unwrap();
    assert_sound(&old_database, &from).await;
    // The new cache already serves the plan that the old one has banned.
    assert_eq!(to.request_plan(&requests[2], NO_SEARCH).await.unwrap().plan.id, ids[2]);

    let file = folder.path().join("cache").display().to_string();
    let exported = old.json(&format!("cache export {file}"));
    assert_eq!((&exported["pins"], &exported["verdicts"]), (&json!(1), &json!(1)));
    let whole = fs::read(&file).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for cut in [true, false].repeat(8) {
        let (mut damaged, place) = (whole.clone(), random.usize(..whole.len()));
        damaged[place] ^= 1 << random.u8(..8);
        fs::write(&file, if cut { &whole[..place] } else { &damaged }).unwrap();
        assert!(new.refusal(&format!("cache import {file}"), 2).contains("cannot read"));
    }
    assert_eq!((new_database.count("entries").await, new_database.count("bans").await), (1, 0));

    fs::write(&file, whole).unwrap();
    for _ in 0..2 {
        assert_eq!(new.json(&format!("cache import {file}")), exported);
    }
    let (pinned, raced) = (entry(&to, &requests[0]).await, to.entry(&ids[1]).await.unwrap());
    assert!(pinned.pinned && pinned.plan == entry(&from, &requests[0]).await.plan);
    let before = from.entry(&ids[1]).await.unwrap().verdicts;
    let unpriced =
        |verdicts: &[v1::Verdict]| v1::Verdict { predicted_us: None, ..verdicts[0].clone() };
    assert_eq!((raced.verdicts.len(), unpriced(&raced.verdicts)), (1, unpriced(&before)));
    assert!(to.fetch_plan(&ids[2]).await.unwrap_err().to_string().contains("it hangs"));
    assert_sound(&new_database, &to).await;
}

#[tokio::test]
async fn an_import_believes_neither_a_plans_program_nor_its_times() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let client = server.client().await;
    let honest = client.request_plan(&small(0), NO_SEARCH).await.unwrap().plan;
    let items: Vec<_> = client.items().await.unwrap().try_collect().await.unwrap();
    let Some(Content::Plan(stored)) = &items[0].content else { panic!("{items:?}") };
    let import = async |plan: &collsynth_model::Plan| {
        let stored =
            v1::StoredPlan { file: v1::PlanFile::from(plan).into_bytes(), ..stored.clone() };
        client.import_item(v1::Item { content: Some(Content::Plan(stored)) }).await
    };
    let mut plan = decode_plan(&stored.file).unwrap();
    (plan.predicted_us, plan.score.0) = (0.5, 0);
    import(&plan).await.unwrap();
    let plans = client.entry(&honest.id).await.unwrap().plans;
    assert_eq!(
        Vec::from_iter(plans.iter().map(|plan| plan.predicted_us)),
        [honest.predicted_us; 2]
    );

    let other = collsynth_model::Plan { request: small(20), ..plan.clone() };
    plan.program.ranks[0] = plan.program.ranks[1].clone();
    for wrong in [plan, other] {
        assert_eq!(import(&wrong).await.unwrap_err().reason().unwrap(), "BAD_REQUEST");
    }
    assert_eq!(postgres.count("plans").await, 2);
}

#[tokio::test]
async fn a_faulty_node_bans_only_a_few_plans_and_an_operator_brings_them_back() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (_agent, client) =
        (Agent::start(&server.url, "a", "-t ring:3").await, server.client().await);
    let mut ids = Vec::new();
    for number in 0..5 {
        ids.push(client.request_plan(&small(20 * number), NO_SEARCH).await.unwrap().plan.id);
    }
    let plans =
        Vec::from_iter(ids.iter().map(|id| v1::HeldPlan { id: id.clone(), marks: Vec::new() }));
    let wrong = v1::JobNews { wrong_plans: plans.clone(), plans, ..news("j", "u", 0) };
    let banned = report(&client, 1, vec![wrong]).await;
    assert_eq!((banned.len(), client.stats().await.unwrap().wrong_results), (3, 5));
    assert_sound(&postgres, &client).await;
    for id in &banned {
        server.json(&format!("cache unban {id}"));
    }
    assert_sound(&postgres, &client).await;
    for (number, id) in (0..).zip(&ids) {
        assert_eq!(&entry(&client, &small(20 * number)).await.plan.unwrap().id, id);
    }
}

#[tokio::test]
async fn a_job_is_bound_to_the_plan_that_won_and_not_to_a_better_one_that_lost() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let (_agent, client) =
        (Agent::start(&server.url, "a", "-t ring:3").await, server.client().await);
    let bound = |job: &str| {
        create_job(&server, job, "a:0-2")["bindings"][0]["plan"]["id"].as_str().unwrap().to_owned()
    };
    let best = bound("first");
    let mut other = decode_plan(&client.fetch_plan(&best).await.unwrap()).unwrap();
    other.method = "another".into();
    let file = v1::PlanFile::from(&other).into_bytes();
    let other = collsynth_model::PlanId::of(&file).to_string();
    let stored = v1::StoredPlan { file, pinned: false, verdicts: Vec::new() };
    client.import_item(v1::Item { content: Some(Content::Plan(stored)) }).await.unwrap();
    let served = client.entry(&best).await.unwrap().entry.unwrap().plan.unwrap().id;
    let spare = if served == best { other } else { best };
    let lost = v1::Verdict { plan_us: 30.0, ..won(&served, "x") };
    report_verdicts(&client, vec![lost, won(&spare, "x")]).await;
    assert_eq!(bound("second"), spare);
    client.pin_plan(&served).await.unwrap();
    assert_eq!(bound("third"), served);
}
