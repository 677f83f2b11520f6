//! Jobs, as schedulers create them and agents stage them.

use std::collections::BTreeSet;
use std::process::Command;

use collsynth_model::{LinkKind, Plan};
use collsynth_topology as topology;
use collsynth_verify::{Verified, verify};
use itertools::Itertools;
use serde_json::Value;

use crate::postgres::Postgres;
use crate::support::*;

/// Each group's ranks, with each of its staged plans.
fn staged(agent: &Agent, job: &str) -> Vec<(Vec<usize>, Verified<Plan>)> {
    let read = |name: &str| std::fs::read(agent.job_folder(job).join(name)).unwrap();
    let index = agent.index(job);
    let plans = index["groups"].as_array().unwrap().iter().flat_map(|group| {
        let ranks: Vec<usize> = serde_json::from_value(group["ranks"].clone()).unwrap();
        let files =
            group["bindings"].as_array().unwrap().iter().filter_map(|plan| plan["file"].as_str());
        files.map(move |file| {
            (ranks.clone(), verify(collsynth_proto::decode_plan(&read(file)).unwrap()).unwrap())
        })
    });
    plans.collect()
}

fn each<'a>(list: &'a Value, field: &'a str) -> impl Iterator<Item = &'a Value> {
    list.as_array().unwrap().iter().map(move |item| item.pointer(field).unwrap_or(&Value::Null))
}

#[tokio::test]
async fn a_job_on_32_mixed_nodes_with_shuffled_ranks_gets_a_right_plan_for_each_group() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let wiring = |node: usize| match node {
        0 => ("dgx1", vec![(3, 7)]),
        _ if node.is_multiple_of(2) => ("dgx1", vec![]),
        _ => ("dgx-a100", vec![]),
    };
    let mut agents = Vec::new();
    for node in 0..32 {
        let dead = if node == 0 { "--without-link 3-7" } else { "" };
        agents.push(
            Agent::start(
                &server.url,
                &format!("n{node}"),
                &format!("-t {} {dead}", wiring(node).0),
            )
            .await,
        );
    }
    let mut rng = fastrand::Rng::with_seed(1);
    let mut shuffled = |count| {
        let mut order = (0..count).collect_vec();
        rng.shuffle(&mut order);
        order
    };
    let places = shuffled(32)
        .into_iter()
        .flat_map(|node| shuffled(8).into_iter().map(move |gpu| (node, gpu)));
    let places: Vec<(usize, usize)> = places.collect();
    let ranks = places.iter().map(|(node, gpu)| format!("n{node}:{gpu}")).join(" ");
    let needs =
        "--need tp:allgather:16M --need dp:allreduce:64M --prefer-plans --budget 0s --deadline 5m";
    let job = server.json(&format!("job create big --tp 8 {needs} --ranks {ranks}"));
    assert_eq!((&job["fallbacks"], &job["ready_nodes"]), (&0.into(), &32.into()));
    // Three kinds of node, and one shape of the data-parallel groups.
    assert_eq!(postgres.count("entries").await, 4);

    for (node, agent) in agents.iter().enumerate() {
        let plans = staged(agent, "big");
        assert_eq!(plans.len(), 1 + 8);
        let options = topology::Options { without_links: wiring(node).1, ..Default::default() };
        let machine = topology::named_with(wiring(node).0, &options).unwrap().topology;
        for (ranks, plan) in plans {
            for (from, to) in plan.program.pairs() {
                let (a, b) = (places[ranks[from]], places[ranks[to]]);
                let priced = plan.request.topology.route(from, to).unwrap();
                if ranks.len() == 8 {
                    assert_eq!(
                        machine.route(a.1, b.1).map(|route| route.bandwidth),
                        Some(priced.bandwidth)
                    );
                } else {
                    assert!(a.0 != b.0 && priced.kind == LinkKind::Network);
                }
            }
        }
    }
}

#[tokio::test]
async fn a_job_is_fixed_once_and_its_files_last_as_long_as_it_does() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let agent = Agent::start(&server.url, "a", "-t dgx1").await;
    let create = "job create j1 --ranks a:4,2,0,6 --need broadcast@1:1K..1M --prefer-plans --runtime agent --measure --budget 0s";
    let job = server.json(create);
    assert_eq!(each(&job["bindings"], "/max_size").collect_vec(), [4096, 65536, 1 << 20]);
    assert!(staged(&agent, "j1").iter().all(|(_, plan)| plan.request.collective.root() == 1));
    let plan = job["bindings"][0]["plan"]["id"].as_str().unwrap();
    assert!(server.refusal(&format!("cache evict {plan}"), 2).contains("job j1 holds"));
    let run = job["runs"].as_array().unwrap().iter().find(|run| run["plan_id"] == plan).unwrap();
    let run_again = format!("node run a {plan} --gpus {}", each(&run["gpus"], "").join(","));
    assert!(server.refusal(&run_again, 2).contains("in use by job j1"));
    assert!(server.refusal(&format!("node run a {plan} --gpus 0,5,2,7"), 2).contains("wired"));
    assert_eq!(server.json(create)["bindings"], job["bindings"]);
    assert!(server.refusal(&create.replace("4,2", "2,4"), 2).contains("exists"));
    assert!(each(&job["runs"], "/measurement/device").all(|it| it == "host"));
    assert!(run["measurement"]["predicted_in_graph_us"].is_null());

    server.json("job end j1");
    until(async || !agent.job_folder("j1").exists()).await;
    assert!(server.refusal(create, 2).contains("take a new id"));
    assert_eq!(server.json(&run_again)["measurement"]["device"], "host");
    assert_eq!(server.json(&format!("cache show {plan}"))["runs"].as_array().unwrap().len(), 2);

    server.json(&format!("{} --lifetime 3s", create.replace("j1", "j2")));
    until(async || {
        server.json("job show j2")["state"] == "expired" && !agent.job_folder("j2").exists()
    })
    .await;
    assert_eq!(server.json("job list")["jobs"], serde_json::json!([]));
}

#[tokio::test]
async fn what_cannot_have_a_plan_uses_nccl_and_says_why() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let _agents = [
        Agent::start(&server.url, "a", "-t dgx1").await,
        Agent::start(&server.url, "b", "-t dgx1 --max-disk 1K").await,
    ];
    let create = |id: &str, more: &str| {
        server.json(&format!("job create {id} --ranks a,b,stranger:0-3 --tp 4 --need tp:allreduce:1G --budget 0s {more}"))
    };
    let reasons = |job: &Value| {
        each(&job["bindings"], "/fallback/reason")
            .map(|it| it.as_str().unwrap_or("").to_owned())
            .collect_vec()
    };
    let late = create("late", "--deadline 8s");
    assert_eq!(reasons(&late), ["DEADLINE", "DEADLINE", "UNKNOWN_NODE"]);

    let _worker = worker(&postgres, "");
    let timely = create("timely", "--prefer-plans");
    assert_eq!(reasons(&timely), ["", "", "UNKNOWN_NODE"]);
    assert_eq!(
        each(&timely["stagings"], "/state").collect_vec(),
        ["staged", "failed", "not_needed"]
    );
    assert!(timely["stagings"][1]["message"].as_str().unwrap().contains("--max-disk"));
    assert_eq!(create("late", "")["bindings"], late["bindings"]);
    let plain = create("plain", "--need tp:allreduce:64K");
    assert_eq!(reasons(&plain)[..2], ["", "NCCL_IS_AS_GOOD"]);

    let across = server.json("plan allgather -t dgx1 --nodes 2 --gpus 0,1 -s 1K --budget 0s");
    assert!(
        server
            .refusal(&format!("node run a {}", across["id"].as_str().unwrap()), 2)
            .contains("spans 2 nodes")
    );
    for (arguments, cause) in [
        ("../x --ranks a:0,1 --need allreduce:1M", "cannot name a job"),
        ("x --ranks a:0,8 --need allreduce:1M", "no GPU 8"),
        ("x --ranks a:0 a:0 --need allreduce:1M", "two ranks"),
        ("x --ranks a:0-2 --tp 2 --need allreduce:1M", "is not the job's 3 ranks"),
        ("x --ranks a:0,1 --need allreduce@1:1M", "has no root"),
        ("x --ranks a:0,1 --need experts:allreduce:1M", "no set `experts`"),
    ] {
        assert!(
            server.refusal(&format!("job create {arguments}"), 2).contains(cause),
            "{arguments}"
        );
    }
}

#[tokio::test]
async fn a_node_without_an_agent_is_not_shown_as_ready() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "a", "-t dgx1").await;
    let alone = create_job(&server, "alone", "stranger:0-3");
    // A scheduler that waits for `ready_nodes` must not wait for it.
    assert_eq!((&alone["ready_nodes"], &alone["nodes_without_agent"]), (&1.into(), &1.into()));
    create_job(&server, "sound", "a:4-7");
    server.json("job create half --ranks a,stranger:0-3 --tp 4 --need tp:allreduce:1M --budget 0s");
    for (command, words) in [
        ("job show alone", "alone live 4 0 of 1 (1 without an agent) 0 of 1 "),
        ("job show alone", "stranger none: no agent has registered stranger UNKNOWN_NODE"),
        ("job show half", "as bound, counting only 1 of 2 bindings "),
        ("job list", "half live 8 1 of 2 (1 without an agent) "),
        ("job list", "sound live 4 1 of 1 1 of 1 "),
    ] {
        let shown = server.text(command);
        assert!(shown.contains(words), "no `{words}` in {shown}");
    }
    assert!(!server.text("job show sound").contains("counting only"));
}

#[tokio::test]
async fn a_bindings_times_come_with_the_size_that_they_are_for() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let _agent = Agent::start(&server.url, "a", "-t dgx1").await;
    let needs = "--need allreduce:64K..1M --need allgather:3M";
    let job = server.json(&format!("job create j --ranks a:0-3 {needs} --budget 0s"));
    let shown = server.text("job show j");
    assert!(shown.contains("sizes plan priced at predicted"), "{shown}");
    for (at, sizes, priced) in [(0, "64 KiB to 1 MiB", "256 KiB"), (1, "3 MiB", "4 MiB")] {
        let binding = &job["bindings"][at];
        let id = binding["plan"]["id"].as_str().unwrap();
        assert!(shown.contains(&format!("{sizes} {id:.12} {priced} ")), "{shown}");
        let entry = server.json(&format!("cache show {id}"));
        assert_eq!(binding["priced_size"], entry["size"]);
    }
}

#[tokio::test]
async fn groups_that_share_a_nic_are_each_priced_with_their_share() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "");
    let file = tempfile::NamedTempFile::new().unwrap();
    let node = r#"{"gpus_per_node": 2, "nics_per_node": 1, "alpha": 0.3, "node_betas_list": [8], "remote_alpha": 2.6, "remote_beta": 100}"#;
    std::fs::write(&file, node).unwrap();
    let topology = format!("-t {}", file.path().display());
    let _agents = [
        Agent::start(&server.url, "a", &topology).await,
        Agent::start(&server.url, "b", &topology).await,
    ];
    let bounds = |id: &str, groups: &str| {
        let job = server.json(&format!(
            "job create {id} --ranks a,b:0,1 --groups dp={groups} --need dp:allreduce:1G --budget 0s"
        ));
        each(&job["bindings"], "/plan/bound_us")
            .map(|us| us.as_f64().unwrap() as u64 / 1000)
            .collect::<BTreeSet<_>>()
    };
    let alone = bounds("alone", "0,2").pop_first().unwrap();
    assert_eq!(bounds("together", "0,2/1,3").into_iter().map(|ms| ms / 2).collect_vec(), [alone]);
}

#[tokio::test]
async fn a_job_may_have_no_time_to_wait_and_groups_of_any_of_its_ranks() {
    let postgres = Postgres::start();
    let server = Server::on(&postgres, "--workers 0");
    let job = server.json(
        "job create wide --ranks n[1-300]:0-7 --groups halves=0-1199/1200-2399 \
         --need halves:allreduce:1M --deadline 0s",
    );
    assert_eq!((&job["nodes"], &job["fallbacks"]), (&300.into(), &2.into()));
    assert_eq!(job["bindings"][1]["ranks"][1199], 2399);
}

#[tokio::test]
async fn a_run_on_gpus_is_timed_in_a_graph_and_compared_with_a_prediction_for_that() {
    let postgres = Postgres::start();
    let (server, folder) = (Server::on(&postgres, ""), tempfile::tempdir().unwrap());
    let calibration = folder.path().join("kernel.json");
    std::fs::write(&calibration, r#"{"calibration": {"kernel": {"launch_us": 900}}}"#).unwrap();
    let mut agent = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/stand-in"));
    agent.arg(collsynth_agent("").get_program()).env_remove("COLLSYNTH_NVRTC");
    agent.args(["serve", "--node", "a", "--server", &server.url, "--calibration"]).arg(calibration);
    agent.arg("--stage-dir").arg(folder.path().join("staged"));
    let _agent = Process::start(
        agent.env("COLLSYNTH_LOG", "error").env("COLLSYNTH_CACHE_DIR", folder.path()),
    );
    until(async || server.json("node list")["nodes"][0].is_object()).await;

    let create = "job create j --ranks a:0-1 --need allreduce:4K --prefer-plans --budget 0s";
    let run = &server.json(&format!("{create} --measure"))["runs"][0];
    let in_graph_us = run["measurement"]["predicted_in_graph_us"].as_f64().expect("it has run");
    assert!((run["predicted_us"].as_f64().unwrap() - in_graph_us - 900.0).abs() < 0.01, "{run}");
}

#[test]
fn a_profile_that_does_not_fit_its_job_gets_a_warning() {
    let (postgres, folder) = (Postgres::start(), tempfile::tempdir().unwrap());
    let (server, path) = (Server::on(&postgres, ""), folder.path().join("profile.json"));
    let create = |id: &str, gpus: u32, groups: &[&[u32]], flags: &str, status| {
        let needs = groups.iter().map(|ranks| {
            serde_json::json!({ "collective": "allreduce", "gpus": ranks.len(), "ranks": ranks, "min_size": 5, "max_size": 8 })
        });
        let profile = serde_json::json!({ "gpus": gpus, "needs": Value::from_iter(needs) });
        std::fs::write(&path, profile.to_string()).unwrap();
        let flags = format!("--profile {} --budget 0s {flags}", path.display());
        server.refusal(&format!("job create {id} --ranks a:0-3 {flags}"), status)
    };
    assert!(!create("whole", 4, &[&[0, 2], &[1, 3]], "", 0).contains("profile"));
    assert!(!create("named", 4, &[&[0, 1]], "--tp 2", 0).contains("profile"));
    assert!(create("part", 4, &[&[0, 1]], "", 0).contains("with 2 of its 4 ranks"));
    assert!(create("smaller", 2, &[&[0, 1]], "--tp 2", 0).contains("has 2 ranks and the job 4"));
    assert!(create("empty", 4, &[], "", 2).contains("no call that a plan could take"));
}
