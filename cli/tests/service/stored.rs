//! What a release has stored must open in every later one. Never edit a sample: add another.

use crate::postgres::Postgres;
use crate::support::*;

#[test]
fn a_plan_file_of_format_1_is_checked_exported_and_run() {
    let plan = "tests/samples/format-1.plan";
    for mut command in [
        collsynth(&format!("check {plan}")),
        collsynth(&format!("export {plan} --format msccl-json -o -")),
        collsynth_agent(&format!("run {plan} --device host -b 1001 -n 1")),
    ] {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
    }
    let shown = collsynth(&format!("show {plan} --json")).output().unwrap().stdout;
    let shown: serde_json::Value = serde_json::from_slice(&shown).unwrap();
    assert_eq!((&shown["collective"], &shown["ranks"]), (&"allreduce".into(), &3.into()));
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
