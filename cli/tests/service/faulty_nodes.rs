//! Nodes with bad NICs: their problems, and jobs whose groups are tied to get round them.

use collsynth_browser::Browser;
use collsynth_model::Fabric;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use crate::postgres::Postgres;
use crate::support::*;

/// The agent of a DGX H100 whose NICs have these Gb/s in the place of 400.
async fn h100(server: &Server, folder: TempDir, node: &str, rates: &[(usize, u32)]) -> Agent {
    let written = collsynth("topology dgx-h100 -o -").output().unwrap().stdout;
    let mut machine: Value = serde_json::from_slice(&written).unwrap();
    for &(nic, rate) in rates {
        let (field, value) = if rate > 0 {
            ("bandwidth", json!(format!("{rate} Gb/s")))
        } else {
            ("down", json!(true))
        };
        machine["switches"][1 + nic][field] = value;
    }
    let file = folder.path().join("node.json");
    std::fs::write(&file, machine.to_string()).unwrap();
    Agent::start_in(folder, &server.url, node, &format!("-t {}", file.display())).await
}

/// The nodes n1 to n6. The second has lost NIC 3, and the third has NIC 5 at half rate.
async fn six_nodes(server: &Server) -> Vec<Agent> {
    let mut agents = Vec::new();
    for (node, rates) in (1..).zip([&[][..], &[(3, 0)], &[(5, 200)], &[], &[], &[]]) {
        agents.push(h100(server, TempDir::new().unwrap(), &format!("n{node}"), rates).await);
    }
    agents
}

fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|it| it[field].clone()).collect()
}

#[tokio::test]
async fn problems_are_shown_filtered_and_counted() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agents = six_nodes(&server).await;
    let shown = server.json("node show n2");
    assert_eq!(
        (&shown["problems"], &shown["nics"][3]["bandwidth"]),
        (&json!(["NIC 3 is down"]), &json!(0.0))
    );
    assert!(server.text("node show n3").contains("up NIC 5 carries 200 of 400 Gb/s"));
    assert_eq!(server.json("node show n1")["problems"], json!([]));
    assert!(server.refusal("node show n7", 2).contains("no node n7"));

    let listed = |flags: &str| column(&server.json(&format!("node list {flags}"))["nodes"], "name");
    assert_eq!(listed("--problems"), json!(["n2", "n3"]));
    assert_eq!(listed("--problems --limit 1 --page n2"), json!(["n3"]));
    assert_eq!(listed("--problems DOWN"), json!(["n2"]));
    assert_eq!(listed("--problems nvlink"), json!([]));

    let metrics = http_get(&format!("{}/metrics", server.url)).unwrap();
    for line in [
        "nodes_with_problems 2",
        r#"node_problems{part="nic"} 2"#,
        r#"node_problems{part="gpu"} 0"#,
    ] {
        assert!(metrics.contains(&format!("\ncollsynth_{line}\n")), "{line} is not in {metrics}");
    }
    let mut browser = Browser::start();
    browser.open(&server.url);
    assert_eq!(
        browser.texts("#agents td:last-child")[..3],
        ["-", "NIC 3 is down", "NIC 5 carries 200 of 400 Gb/s"]
    );
}

#[tokio::test]
async fn a_node_is_held_to_its_past_for_30_days() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let folder = h100(&server, TempDir::new().unwrap(), "a", &[]).await.stop().await;
    let halved = Vec::from_iter((0..8).map(|nic| (nic, 200)));
    let _agent = h100(&server, folder, "a", &halved).await;
    until(async || server.json("node show a")["problems"][0] == "NIC 0 carries 200 of 400 Gb/s")
        .await;
    postgres.execute("update nodes set condition_since = now() - interval '31 days'").await;
    assert_eq!(server.json("node show a")["problems"], json!([]));
}

const JOB: &str = "--ranks n[1-6]:0-7 --tp 8 --pp 2 --need dp:allgather:1G --budget 0s";

#[tokio::test]
async fn only_groups_that_gain_are_tied_and_only_with_the_promise() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let agents = six_nodes(&server).await;
    let apart = server.json(&format!("job create apart {JOB}"));
    assert_eq!((&apart["fallbacks"], &apart["gain"]["speedup"]), (&json!(16), &json!(1.0)));
    let offer = &apart["gain"]["with_lockstep"][0];
    assert!(offer["set"] == "dp" && offer["speedup"].as_f64() > Some(1.6), "{offer}");
    assert!(server.text("job show apart").contains("with --lockstep dp"));
    assert!(!agents[0].index("apart").to_string().contains("tied_groups"));

    let tied = server.json(&format!("job create tied {JOB} --lockstep dp --measure"));
    let (first_stage, none) = (vec![json!([0, 1, 2, 3, 4, 5, 6, 7]); 8], vec![Value::Null; 8]);
    assert_eq!(column(&tied["bindings"], "tied_groups"), json!([first_stage, none].concat()));
    assert_eq!(
        (&tied["gain"]["speedup"], &tied["gain"]["with_lockstep"]),
        (&offer["speedup"], &json!([]))
    );
    assert_eq!(server.json("cache stats")["entries"], 4);
    let shown = server.text("job show tied");
    for words in [
        "dp 0-7 allgather",
        "the plan, in lockstep",
        "n[1-3] staged -",
        "n[4-6] staged NCCL_IS_AS_GOOD",
    ] {
        assert!(shown.contains(words), "no `{words}` in {shown}");
    }

    let twin = "--groups ep=0,8,16 --need ep:allgather:1M --lockstep dp";
    let with_twin = server.json(&format!("job create twin {JOB} {twin}"));
    assert_eq!(column(&with_twin["bindings"], "tied_groups"), json!(vec![Value::Null; 17]));
    assert!(
        server
            .refusal(&format!("job create a {JOB} --lockstep ep"), 2)
            .contains("there is no set `ep`")
    );
    assert!(
        server
            .refusal(&format!("job create a {JOB} --lockstep dp --runtime msccl"), 2)
            .contains("only the runtime `agent`")
    );
}

#[tokio::test]
async fn tied_groups_lose_their_plan_together() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let mut agents = six_nodes(&server).await;
    let needs = format!("{JOB} --need dp:reduce-scatter:1G --lockstep dp");
    let job = server.json(&format!("job create tied {needs}"));
    assert_eq!(job["fallbacks"], 16);
    server.json(&format!("cache ban {}", job["bindings"][0]["plan"]["id"].as_str().unwrap()));
    assert_eq!(server.json("job show tied")["fallbacks"], 24);
    let _slower = h100(&server, agents.remove(0).stop().await, "n1", &[(6, 100)]).await;
    until(async || server.json("job show tied")["fallbacks"] != 24).await;
    assert_eq!(server.json("job show tied")["fallbacks"], 32);
}

#[tokio::test]
async fn jobs_are_priced_on_the_servers_network() {
    let (postgres, file) = (Postgres::start(), NamedTempFile::new().unwrap());
    std::fs::write(
        &file,
        "SwitchName=l1 Nodes=n[1,4]\nSwitchName=l2 Nodes=n5\nSwitchName=s Switches=l[1-2]",
    )
    .unwrap();
    let server = Server::on(
        &postgres,
        &format!("--network {} --oversubscription 4:1 --fabric roce", file.path().display()),
    );
    let _agents = six_nodes(&server).await;
    let binding = |id: &str, nodes: &str| {
        let job = format!(
            "job create {id} --ranks {nodes}:0-7 --tp 8 --need dp:allgather:1G --budget 0s"
        );
        server.json(&job)["bindings"][0].clone()
    };
    let (near, far) =
        (binding("near", "n1,n4")["plan"].clone(), binding("far", "n1,n5")["plan"].clone());
    let slowdown = far["nccl_us"].as_f64().unwrap() / near["nccl_us"].as_f64().unwrap();
    assert!((3.8..4.1).contains(&slowdown), "{slowdown}");
    let plan = verified(&server.client().await, near["id"].as_str().unwrap()).await;
    assert_eq!(plan.request.topology.wiring().fabric, Fabric::Roce);
    assert!(
        binding("elsewhere", "n1,n6")["fallback"]
            .to_string()
            .contains("the network has no node `n6`")
    );
    assert!(server.refusal("serve --oversubscription 2", 2).contains("needs leaf switches"));
}

#[tokio::test]
async fn gpus_that_no_path_joins_are_named_by_their_places() {
    let (postgres, file) = (Postgres::start(), NamedTempFile::new().unwrap());
    std::fs::write(&file, r#"{"gpus": 8, "links": [{"between": [4, 5], "bandwidth": "25GB/s"}]}"#)
        .unwrap();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "a", &format!("-t {}", file.path().display())).await;
    let message =
        create_job(&server, "j", "a:6-7")["bindings"][0]["fallback"]["message"].to_string();
    assert!(message.contains("GPU 6 of a") && message.contains("GPU 7 of a"), "{message}");
}
