//! A node's NICs: in its file, for GPUs that have none, and among its problems.

use collsynth_topology::{
    ClusterNetwork, Condition, Member, Network, Node, Options, SlurmNetwork, fold_hosts,
    named_with, parse, parse_hosts,
};
use itertools::Itertools;
use serde_json::{Value, json};

use crate::*;

/// The file of a DGX H100, with these fields for some of its NICs.
fn h100(changes: &[(usize, &str, Value)]) -> String {
    let file = named_with("dgx-h100", &Options::default()).unwrap().to_json();
    let mut file: Value = serde_json::from_str(&file).unwrap();
    for (nic, field, value) in changes {
        file["switches"][1 + nic][field] = value.clone();
    }
    file.to_string()
}

fn down(nic: usize) -> (usize, &'static str, Value) {
    (nic, "down", json!(true))
}

fn node(text: &str) -> Node {
    Node::parse(text, &Options::default()).unwrap()
}

/// For each of 8 groups with one GPU on each of these nodes, the GB/s from the first to the last.
fn rates_of_groups(network: &ClusterNetwork, nodes: &[(&str, &Node)]) -> Vec<f64> {
    let group = |gpu| {
        let member = |(domain, &(name, node))| Member { name, node, domain, gpus: vec![gpu] };
        nodes.iter().enumerate().map(member).collect_vec()
    };
    let topologies = network.topologies(&(0..8).map(group).collect_vec());
    topologies
        .into_iter()
        .map(|it| it.unwrap().route(0, nodes.len() - 1).unwrap().bandwidth)
        .collect()
}

#[test]
fn a_written_node_gives_the_same_topologies_alone_and_in_a_cluster() {
    let folder = corpus("nvidia-smi").into_iter().chain(corpus("plans"));
    let files = folder.flat_map(|it| std::fs::read_dir(it).into_iter().flatten().flatten());
    let texts = files.filter_map(|file| std::fs::read_to_string(file.path()).ok());
    for text in texts.chain([h100(&[down(3), (5, "bandwidth", json!("200 Gb/s"))])]) {
        let Some(alone) =
            parse(&text, &Options::default()).ok().filter(|it| it.topology.nodes() == 1)
        else {
            continue;
        };
        let written = alone.to_json();
        assert!(read(&written).topology == alone.topology, "{text}");
        if alone.nics > 0 && alone.topology.gpus() > 1 {
            let some = parse(&text, &picking("1,0")).unwrap().to_json();
            let apart = Options { nvlink_domain: Some(1), ..nodes(2) };
            let [again, first] = [
                parse(&some, &apart),
                parse(&text, &Options { gpus: vec![vec![1, 0]], ..apart.clone() }),
            ];
            assert_eq!(rate(&again.unwrap(), 0, 2), rate(&first.unwrap(), 0, 2), "{text}");
            let pair = |text| {
                parse(text, &Options { nvlink_domain: Some(1), ..nodes(2) }).unwrap().topology
            };
            assert!(pair(&written) == pair(&text), "{text}");
        }
    }
    let [named, written] = [
        named_with("gb300", &nodes(20)),
        parse(&named_with("gb300", &Options::default()).unwrap().to_json(), &nodes(20)),
    ];
    assert!(named.unwrap().topology == written.unwrap().topology);
}

#[test]
fn a_gpu_without_a_nic_shares_that_of_one_neighbour() {
    let mut lacking = vec![h100(&[down(3)])];
    lacking.extend(
        ["plans/h100-nic3-missing.txt", "plans/h100-one-lost-nic.json"]
            .into_iter()
            .filter_map(corpus_text),
    );
    let (healthy, flat) = (node(&h100(&[])), ClusterNetwork::default());
    for text in lacking {
        let lacking = node(&text);
        let rates = rates_of_groups(&flat, &[("a", &lacking), ("b", &healthy)]);
        assert_eq!(rates, [50.0, 50.0, 25.0, 25.0, 50.0, 50.0, 50.0, 50.0], "{text}");
        // The NICs after it stay on their rails.
        let on_rails =
            parse(&text, &Options { network: Network::Rails, ..nodes(2) }).unwrap().topology;
        assert_eq!(on_rails.network_links(&on_rails.route(3, 10).unwrap()), 2);
        assert_eq!(
            problems(&lacking.condition, &[], &[]),
            ["NIC 3 is missing", "NIC 3 is down"].map(|it| vec![it.to_owned()])
                [usize::from(text.contains("down"))]
        );
    }
    let two_down = node(&h100(&[down(3), down(4), (2, "bandwidth", json!("100 Gb/s"))]));
    let rates = rates_of_groups(&flat, &[("a", &two_down), ("b", &healthy)]);
    assert_eq!(rates, [50.0, 25.0, 12.5, 25.0, 25.0, 25.0, 50.0, 50.0]);
}

/// 8 GPUs on NVSwitch, and a hub of this kind for each `gpus_on_each`, with NICs of these Gb/s.
fn hubs(kind: &str, gpus_on_each: usize, rates: &[&[u32]]) -> Node {
    let link = |a: Value, b: Value, rate| json!({ "between": [a, b], "bandwidth": format!("{rate} GB/s") });
    let (mut switches, mut links) = (
        vec![json!({ "name": "s", "kind": "nvswitch" }), json!({ "name": "top", "kind": "cpu" })],
        Vec::new(),
    );
    for gpu in 0..8 {
        links.extend([
            link(json!(gpu), json!("s"), 450),
            link(json!(gpu), json!(format!("hub{}", gpu / gpus_on_each)), 64),
        ]);
    }
    for (hub, rates) in rates.iter().enumerate().map(|(at, rates)| (format!("hub{at}"), rates)) {
        switches.push(json!({ "name": hub, "kind": kind }));
        links.push(link(json!(hub), json!("top"), 64));
        for &rate in *rates {
            let name = format!("nic{}", switches.len());
            switches.push(json!({ "name": name, "kind": "nic", "bandwidth": format!("{} Gb/s", rate.max(1)), "down": rate == 0 }));
            links.push(link(json!(name), json!(hub), 64));
        }
    }
    node(
        &json!({ "gpus": 8, "idle_links": true, "switches": switches, "links": links }).to_string(),
    )
}

#[test]
fn only_the_gpus_beside_a_bad_nic_slow_down_however_the_host_is_built() {
    let (healthy, full) = (node(&h100(&[])), 400);
    let (one, two, four) = (&[full][..], &[full; 2][..], &[full; 4][..]);
    for (machine, slow, problem) in [
        (hubs("cpu", 4, &[&[full, full, full, 0], four]), vec![2, 3], Some("NIC 3 is down")),
        (
            hubs("pcie", 2, &[two, &[200, full], two, two]),
            vec![2, 3],
            Some("NIC 2 carries 200 of 400 Gb/s"),
        ),
        (hubs("pcie", 1, &[&[100, full], one, one, &[0, full], one, one, one, one]), vec![], None),
    ] {
        let rates =
            rates_of_groups(&ClusterNetwork::default(), &[("a", &machine), ("b", &healthy)]);
        assert_eq!(rates.iter().positions(|&rate| rate < 50.0).collect_vec(), slow, "{rates:?}");
        assert_eq!(problems(&machine.condition, &[], &[]), Vec::from_iter(problem));
    }
    let (had_nics, has_none) = (hubs("cpu", 4, &[four, four]), hubs("cpu", 4, &[&[], &[]]));
    assert_eq!(
        problems(&has_none.condition, &[&had_nics], &[]),
        ["the node has none of its 8 NICs"]
    );
}

#[test]
fn a_node_whose_nics_are_all_down_still_serves_its_own_groups() {
    let dark = node(&h100(&(0..8).map(down).collect_vec()));
    assert_eq!(problems(&dark.condition, &[], &[]).len(), 8);
    dark.pair().unwrap();
    let member = |(domain, name)| Member { name, node: &dark, domain, gpus: vec![0, 1] };
    let groups = [vec![member((0, "a"))], ["a", "b"].into_iter().enumerate().map(member).collect()];
    let [inside, across] = ClusterNetwork::default().topologies(&groups).try_into().unwrap();
    assert_eq!(inside.unwrap().route(0, 1).unwrap().bandwidth, 450.0);
    assert_refused(across, "all NICs of a are down");
}

#[test]
fn groups_share_the_uplinks_of_slurms_leaves() {
    let file = "SwitchName=l1 Nodes=a,b\nSwitchName=l2 Nodes=c,d\nSwitchName=s Switches=l[1-2]";
    let shape = Network::Slurm(SlurmNetwork::parse(file).unwrap());
    let network = ClusterNetwork { shape, oversubscription: vec![4.0], fabric: None };
    let healthy = node(&h100(&[]));
    assert_eq!(rates_of_groups(&network, &[("a", &healthy), ("b", &healthy)]), [50.0; 8]);
    // A leaf has 16 NICs, and a quarter of that upward.
    assert_eq!(rates_of_groups(&network, &[("a", &healthy), ("c", &healthy)]), [25.0; 8]);
}

#[test]
fn faults_in_a_nics_entry_are_named() {
    let refused = |text: String, words| assert_refused(parse(&text, &Options::default()), words);
    refused(h100(&[(0, "bandwidth", json!(400))]), "has no unit");
    refused(h100(&[(0, "device", json!("a\u{1b}[2J"))]), "not the name of a device");
    refused(
        h100(&[]).replace(r#""kind":"nvswitch""#, r#""kind":"nvswitch","down":true"#),
        "only a switch of the kind `nic`",
    );
    refused(r#"{"gpus": 2, "lost_gpus": [2]}"#.into(), "there is no GPU 2");
    refused(r#"{"gpus": 2, "lost_gpus": [0, 1]}"#.into(), "leaves no GPU");
}

fn problems(now: &Condition, past: &[&Node], peers: &[(&Node, usize)]) -> Vec<String> {
    let best = past
        .iter()
        .map(|it| &it.condition)
        .chain([now])
        .fold(Condition::default(), |best, it| it.best_since(&best));
    let fleet =
        peers.iter().map(|(it, count)| (it.condition.clone(), *count)).chain([(now.clone(), 1)]);
    let usual = Condition::usual_of_each_kind(&fleet.collect_vec());
    now.problems(&best, &usual).into_iter().map(|it| it.text).collect()
}

#[test]
fn what_is_even_within_a_node_shows_against_its_past_or_most_of_its_peers() {
    let healthy = node(&h100(&[]));
    let slow = node(&h100(&(0..8).map(|nic| (nic, "bandwidth", json!("200 Gb/s"))).collect_vec()));
    let other_kind = Node::named("dgx-b200", &Options::default()).unwrap();
    assert_eq!(problems(&slow.condition, &[], &[(&other_kind, 9)]), [""; 0]);
    assert_eq!(problems(&slow.condition, &[], &[(&slow, 5), (&healthy, 2)]), [""; 0]);
    assert_eq!(
        problems(&slow.condition, &[], &[(&healthy, 2)])[7],
        "NIC 7 carries 200 of 400 Gb/s"
    );
    assert_eq!(problems(&slow.condition, &[&healthy, &slow], &[]).len(), 8);
    assert_eq!(problems(&healthy.condition, &[&slow], &[(&slow, 5)]), [""; 0]);

    // An assumption is not remembered, and other hardware starts anew.
    let assumed = Node::named("dgx-h100", &Options::default()).unwrap();
    assert_eq!(problems(&slow.condition, &[&assumed], &[]), [""; 0]);
    assert_eq!(problems(&healthy.condition, &[&other_kind], &[]), [""; 0]);

    let [eight, seven] =
        ["ring:8", "ring:7"].map(|it| Node::named(it, &Options::default()).unwrap());
    assert_eq!(problems(&seven.condition, &[&eight, &seven], &[]), ["the node has 7 of 8 GPUs"]);
}

#[test]
fn no_machine_with_a_name_has_a_problem() {
    for name in ["dgx1", "dgx2", "dgx-a100", "dgx-h100", "gb200", "mi250", "mi300x", "star:5"] {
        let node = Node::named(name, &Options::default()).unwrap();
        assert_eq!(problems(&node.condition, &[&node], &[(&node, 3)]), [""; 0], "{name}");
    }
}

#[test]
fn a_folded_hostlist_has_the_same_names() {
    assert_eq!(
        fold_hosts(&["a", "gpu08", "gpu09", "gpu10", "gpu12", "n9", "n10", "x1"]),
        "a,gpu[08-10,12],n[9-10],x1"
    );
    let mut rng = fastrand::Rng::with_seed(0);
    for _ in 0..500 {
        let name = |_| {
            format!(
                "{}{:02$}",
                ["a", "a-", "r1n", "7"][rng.usize(..4)],
                rng.u32(..12),
                rng.usize(..3)
            )
        };
        let names = (0..12).map(name).sorted().collect_vec();
        assert_eq!(
            parse_hosts(&fold_hosts(&names.iter().map(String::as_str).collect_vec())).unwrap(),
            names
        );
    }
}
