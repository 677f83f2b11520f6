//! What a release has stored must open in every later one. Never edit a sample: add another.

use serde_json::{Value, json};

use crate::postgres::Postgres;
use crate::support::*;

const TORCH_PLAN: &str = "tests/samples/format-1-torch.plan";

#[test]
fn plan_files_of_every_format_are_checked_exported_and_run() {
    for (plan, collective) in [
        ("tests/samples/format-1.plan", "allreduce"),
        (TORCH_PLAN, "broadcast"),
        ("tests/samples/format-2.plan", "allreduce"),
    ] {
        for mut command in [
            collsynth(&format!("check {plan}")),
            collsynth(&format!("export {plan} --format msccl-json -o -")),
            collsynth(&format!("export {plan} --format msccl-xml --same-root -o -")),
            collsynth(&format!("show {plan} --runtime torch")),
            collsynth(&format!("show {plan} --runtime msccl")),
            collsynth_agent(&format!("run {plan} --device host -b 1001 -n 1")),
        ] {
            let output = command.output().unwrap();
            assert!(output.status.success(), "{output:?}");
        }
        let shown = collsynth(&format!("show {plan} --json")).output().unwrap().stdout;
        let shown: Value = serde_json::from_slice(&shown).unwrap();
        assert_eq!((&shown["collective"], &shown["ranks"]), (&collective.into(), &3.into()));
        assert_eq!(shown["runtime"], "agent");
    }
}

#[tokio::test]
async fn a_database_of_schema_3_keeps_its_plans_pins_bans_jobs_and_runs() {
    let postgres = Postgres::start();
    postgres.execute(include_str!("../samples/schema-3.sql")).await;
    let server = Server::on(&postgres, "--retention 1000y");

    let hit = server.json("plan allreduce -t ring:3 -s 1K --budget 0s");
    assert_eq!(hit["cached"], true);
    let entry = server.json(&format!("cache show {}", hit["id"].as_str().unwrap()));
    assert_eq!(entry["runs"][0]["measurement"]["device"], "host");
    assert_eq!(server.json("cache list --pinned")["entries"][0]["plan"]["id"], hit["id"]);
    assert_eq!(server.json("cache stats")["banned_plans"], 1);
    assert_eq!(server.json("node list")["nodes"][0]["gpus"], 3);
    let job = server.json("job show stored");
    verified(&server.client().await, job["bindings"][0]["plan"]["id"].as_str().unwrap()).await;
    assert_eq!(server.json("plan gather -t ring:3 -s 1K --budget 0s")["cached"], false);
}

#[tokio::test]
async fn what_was_stored_for_torch_holds_for_the_agent() {
    let postgres = Postgres::start();
    postgres.execute(include_str!("../samples/schema-4-torch.sql")).await;
    postgres.execute("update jobs set ends_at = now() + interval '1 day'").await;
    let plans = postgres.count("plans").await;
    let mut server = Server::on(&postgres, "--retention 1000y --workers 0");
    assert_eq!(postgres.count("plans").await, plans);
    assert_eq!(postgres.count("entries where runtime <> 1").await, 0);
    assert_eq!(postgres.count("entries where collective = 'gather' and state = 'queued'").await, 1);
    server.process.stop().await;

    let server = Server::on(&postgres, "--retention 1000y");
    let client = server.client().await;
    let plan = |collective: &str, runtime: &str| {
        server.json(&format!("plan {collective} -t ring:3 -s 1K --budget 0s --runtime {runtime}"))
    };
    // Pinned for torch alone, for torch beside an entry for the agent, and for both.
    let pins = [("allreduce", "83150db9"), ("allgather", "fe868c43"), ("reduce", "9add3bb2")];
    for ((collective, id), runtime) in itertools::iproduct!(pins, ["torch", "agent"]) {
        assert!(plan(collective, runtime)["id"].as_str().unwrap().starts_with(id), "{collective}");
    }
    let outranked_pin = "3b7d1897";
    verified(&client, outranked_pin).await;

    // A plan that is not pinned stays, beside those that the search makes for the kernel.
    assert_sound(&postgres, &client).await;
    verified(&client, "96f7c2af").await;
    assert_eq!(plan("scatter", "torch")["cached"], true);
    assert_eq!(postgres.count("bans join entries using (key) where reason = 'slow'").await, 1);

    // This plan was banned, and its entry then evicted.
    let refusal = server.refusal(&format!("cache submit {TORCH_PLAN} -t ring:3 -s 1K"), 2);
    assert!(refusal.contains("it hung"), "{refusal}");

    let job = server.json("job show stored");
    verified(&client, job["bindings"][0]["plan"]["id"].as_str().unwrap()).await;
    let create = "job create stored --ranks node:0-2 --need alltoall:1K --prefer-plans \
        --budget 0s --lifetime 365d";
    assert_eq!(server.json(create)["bindings"], job["bindings"]);
    server.refusal(&format!("{create} --runtime msccl"), 2);
}

#[tokio::test]
async fn a_database_of_schema_4_and_its_staged_job_go_on_working() {
    let postgres = Postgres::start();
    postgres.execute(include_str!("../samples/schema-4.sql")).await;
    postgres.execute("update jobs set ends_at = now() + interval '1 day'").await;
    let server = Server::on(&postgres, "--retention 1000y");
    let folder = tempfile::TempDir::new().unwrap();
    std::fs::create_dir(folder.path().join("jobs")).unwrap();
    let mut copy = std::process::Command::new("cp");
    copy.args(["-r", "tests/samples/staged-1"])
        .arg(folder.path().join("jobs/stored"))
        .status()
        .unwrap();
    let agent = Agent::start_in(folder, &server.url, "node", "-t ring:3").await;
    let has = |name: &str| agent.job_folder("stored").join(name).exists();
    until(async || has("job.json.kept-1") && has("job.json")).await;
    assert!(agent.index("stored")["job_version"].is_string());
    assert_eq!(server.json("job show stored")["fallbacks"], 0);

    let pinned = server.json("plan allreduce -t ring:3 -s 1K --budget 0s");
    let summary = &server.json("cache list --pinned")["entries"][0]["plan"];
    for field in ["id", "predicted_us", "nccl_us", "use_nccl"] {
        assert_eq!(pinned[field], summary[field]);
    }
    assert_eq!(server.json("cache show 304b347d")["bans"][0]["reason"], "it hung");

    // The ban reaches the copy at the next size, though nobody asks for its own.
    until(async || !server.run("show 0fab7f38").status.success()).await;
    assert!(server.refusal("show 0fab7f38", 2).contains("it hung"));
}

#[test]
fn a_topology_keeps_every_field() {
    let (sample, folder) = ("tests/samples/topology-0.1.json", tempfile::tempdir().unwrap());
    let copy = folder.path().join("copy.json");
    let output = collsynth(&format!("topology {sample} -o")).arg(&copy).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(json_in(copy), json_in(sample));
}

#[test]
fn a_recording_keeps_every_call() {
    let output = collsynth("profile tests/samples/recording-1.jsonl --json").output().unwrap();
    let profile: Value = serde_json::from_slice(&output.stdout).unwrap();
    let totals = profile["operations"].as_array().unwrap().iter();
    let totals = Value::from_iter(totals.map(|it| json!([it["collective"], it["bytes"]])));
    assert_eq!(totals, json!([["allreduce", 3 << 20], ["recv", 4096], ["send", 4096]]));
    assert_eq!(profile["communicators"][0]["mean_us_by_rank"]["1"], 30.0);
}

#[tokio::test]
async fn a_profile_gives_a_job_its_needs() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "node", "-t ring:3").await;
    let flags = "--ranks node:0-2 --profile tests/samples/profile-0.1.json --budget 0s";
    let job = server.json(&format!("job create profiled {flags}"));
    let need = |it: &Value| json!([it["collective"], it["root"], it["min_size"], it["max_size"]]);
    let needs = Value::from_iter(job["bindings"].as_array().unwrap().iter().map(need));
    assert_eq!(needs, json!([["allreduce", null, 8193, 16384], ["broadcast", 1, 513, 1024]]));
}

#[test]
fn a_cache_file_keeps_its_pin_and_its_ban() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    server.json("cache import tests/samples/cache-1.cache");
    let pinned = server.json("plan allreduce -t ring:3 -s 1K --budget 0s");
    assert!(pinned["id"].as_str().unwrap().starts_with("866b1856"));
    assert_eq!(server.json("cache list --pinned")["entries"][0]["plan"]["id"], pinned["id"]);
    assert!(
        server
            .refusal("show ffa7a25f81453df9007de110fd1ca8664f1dbadd7f6e031385383cc24bf32c54", 2)
            .contains("it hung")
    );
}
