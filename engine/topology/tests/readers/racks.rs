//! NVLink domains of several nodes.

use collsynth_model::{Fabric, LinkKind, Topology};
use collsynth_topology::{
    ClusterNetwork, Loaded, Member, Network, Node, Options, SlurmNetwork, load_nodes, named_with,
    number_domains, parse, parse_hosts, write_json,
};
use itertools::Itertools;

use crate::{assert_refused, assert_says, nodes, picking, rate, rate_together, read};

/// NCCL's dump of trays with two GPUs, each with a NIC.
fn dump(trays: usize) -> String {
    let gpu = |dev| {
        format!(
            r#"<pci busid="000{dev}:01:00.0" link_speed="2.5 GT/s"><gpu dev="{dev}" sm="100">
                 <nvlink target="fffffff:ff:ff.0" count="18"/><c2c bw="45000" count="5"/></gpu></pci>
               <pci busid="000{dev}:03:00.0" link_speed="32 GT/s"><nic><net speed="400000"/></nic></pci>"#
        )
    };
    let cpu = |(host, dev)| format!(r#"<cpu host_hash="{host}">{}</cpu>"#, gpu(dev));
    format!("<system>{}</system>", (0..trays).cartesian_product(0..2).map(cpu).join("\n"))
}

fn in_domains_of(size: usize, options: Options) -> Options {
    Options { nvlink_domain: Some(size), ..options }
}

fn on(slurm: &str, hosts: &str) -> Options {
    let network = Network::Slurm(SlurmNetwork::parse(slurm).unwrap());
    Options { network, hosts: parse_hosts(hosts).unwrap(), ..Options::default() }
}

fn domain_of_each_node(loaded: &Loaded) -> Vec<usize> {
    let topology = &loaded.topology;
    let firsts = (0..topology.gpus()).unique_by(|&gpu| topology.node_of(gpu));
    firsts.map(|gpu| topology.domain_of(gpu)).collect()
}

fn has_network(topology: &Topology) -> bool {
    topology.wiring().links.iter().any(|link| link.kind == LinkKind::Network)
}

#[test]
fn a_rack_is_one_switch_and_no_network() {
    let rack = named_with("gb200", &nodes(18)).unwrap();
    let Loaded { topology, warnings, assumptions, .. } = &rack;
    assert_eq!((topology.gpus(), topology.nodes(), topology.domains()), (72, 18, 1));
    assert_eq!((topology.wiring().switches.len(), warnings.len()), (1, 0));
    assert_eq!(rate_together(&rack, &[(0, 1), (0, 71)]), 450.0);
    assert_says(assumptions, "up to 18 nodes; --nvlink-domain");
    assert_eq!(read(&write_json(topology)).topology, *topology);
}

#[test]
fn racks_are_joined_by_the_network() {
    for (name, nic) in [("gb200", 50.0), ("gb300", 100.0)] {
        let racks = named_with(name, &nodes(37)).unwrap();
        assert_eq!([71, 72, 147].map(|to| rate(&racks, 0, to)), [900.0, nic, nic]);
        assert_eq!((racks.topology.domains(), racks.warnings.len()), (3, 0));
        assert_says(&racks.assumptions, "Each 18 trays in a row");
    }
}

#[test]
fn the_flag_sets_the_domain_of_any_machine_with_nvswitches() {
    let domains = |name, size| {
        let loaded = named_with(name, &in_domains_of(size, nodes(5))).unwrap();
        assert!(!loaded.assumptions.concat().contains("--nvlink-domain"));
        domain_of_each_node(&loaded)
    };
    assert_eq!(domains("gb200", 1), [0, 1, 2, 3, 4]);
    assert_eq!(domains("gb200", 2), [0, 0, 1, 1, 2]);
    assert_eq!(domains("dgx-h100", 32), [0; 5]);
    assert_eq!(named_with("dgx-b200", &nodes(5)).unwrap().topology.domains(), 5);
    assert_refused(named_with("gb200", &in_domains_of(0, nodes(2))), "at least 1");
}

#[test]
fn flags_without_effect_are_named() {
    for (name, options, flag) in [
        ("dgx1", in_domains_of(2, nodes(2)), "--nvlink-domain"),
        ("gb200", in_domains_of(2, nodes(1)), "--nvlink-domain"),
        ("gb200", Options { fabric: Some(Fabric::Efa), ..nodes(18) }, "--fabric"),
        ("gb200", Options { nic_bandwidth: Some(25.0), ..nodes(18) }, "--nic-bandwidth"),
        ("gb200", Options { network: Network::Rails, ..nodes(18) }, "--network"),
        ("gb200", Options { peer_access: Some(false), ..nodes(1) }, "--peer-access"),
        ("gb200", Options { socket_bandwidth: Some(9.0), ..nodes(1) }, "--socket-bandwidth"),
    ] {
        let warnings = named_with(name, &options).unwrap().warnings;
        assert_eq!(warnings, [format!("{flag} has no effect on this topology.")]);
    }
}

#[test]
fn other_nodes_among_the_trays_stay_outside() {
    let mixed = load_nodes(&["gb200", "dgx-b200", "gb300", "ring:2"], &Options::default());
    assert_eq!(domain_of_each_node(&mixed.unwrap()), [0, 1, 0, 2]);
}

#[test]
fn one_gpu_of_each_tray_keeps_its_nvlinks() {
    let options = Options { nodes: Some(19), ..picking("1") };
    for loaded in [named_with("gb200", &options).unwrap(), parse(&dump(1), &options).unwrap()] {
        assert_eq!([rate(&loaded, 0, 17), rate(&loaded, 0, 18)], [900.0, 50.0]);
    }
}

#[test]
fn a_dump_is_a_tray_only_beside_a_grace() {
    assert_eq!(parse(&dump(1), &nodes(3)).unwrap().topology.domains(), 1);
    let server = parse(&dump(1).replace("<c2c", "<other"), &nodes(3)).unwrap();
    assert_eq!(server.topology.domains(), 3);
    assert_says(&server.assumptions, "NVLink stops at each node");
}

#[test]
fn a_domain_of_several_nodes_is_copied_as_a_whole() {
    let written = write_json(&read(&dump(2)).topology);
    for text in [dump(2), written] {
        let copies = parse(&text, &nodes(3)).unwrap();
        assert_eq!(domain_of_each_node(&copies), [0, 0, 1, 1, 2, 2]);
        assert_eq!(rate_together(&copies, &[(0, 4), (1, 5), (2, 6), (3, 7)]), 50.0);
        assert_says(&copies.assumptions, "Each copy");
        let larger = parse(&text, &in_domains_of(5, nodes(3))).unwrap();
        assert_eq!(domain_of_each_node(&larger), [0, 0, 0, 0, 1, 1]);
        assert_refused(parse(&text, &in_domains_of(1, nodes(3))), "at least 2");
        assert_refused(parse(&text, &picking("0/1")), "in one list");

        let rails = Options { network: Network::Rails, oversubscription: vec![8.0], ..nodes(2) };
        let rails = parse(&text, &rails).unwrap();
        assert_eq!([4, 5, 6].map(|to| rate(&rails, 0, to)), [50.0, 25.0, 50.0]);

        let leaves = "SwitchName=a Nodes=n1,n3\nSwitchName=b Nodes=n2,n4";
        let placed = Options { oversubscription: vec![4.0], ..on(leaves, "n[1-4]") };
        let placed = parse(&text, &placed).unwrap();
        assert_eq!(rate_together(&placed, &[(0, 4), (1, 5)]), 50.0);
        assert_eq!(rate_together(&placed, &[(0, 6), (1, 7)]), 25.0);
        assert_refused(parse(&text, &on(leaves, "n[1-3]")), "sets of 2");
    }
    let cluster = write_json(&named_with("dgx-h100", &nodes(2)).unwrap().topology);
    assert_refused(parse(&cluster, &nodes(2)), "already has several nodes on a network");
}

#[test]
fn a_block_of_trays_is_a_domain() {
    let blocks = "BlockName=a Nodes=n[01-18]\nBlockName=b Nodes=n[19-54]";
    let straddling = named_with("gb200", &on(blocks, "n[17-20],n01")).unwrap();
    assert_eq!(domain_of_each_node(&straddling), [0, 0, 1, 1, 0]);
    assert_says(&straddling.assumptions, "each of Slurm's blocks are one NVLink domain");
    let inside = named_with("gb200", &on(blocks, "n[01-18]")).unwrap();
    assert_eq!(inside.topology, named_with("gb200", &nodes(18)).unwrap().topology);
    assert_eq!(inside.warnings, [""; 0]);

    let outsize = named_with("gb200", &on(blocks, "n[19-54]")).unwrap();
    assert_says(&outsize.warnings, "The block `b` is taken as an NVLink domain of 144 GPUs");
    let cut = named_with("gb200", &in_domains_of(18, on(blocks, "n[18-54]"))).unwrap();
    assert_eq!((cut.topology.domains(), cut.warnings.len()), (3, 0));

    let servers = named_with("dgx-h100", &on(blocks, "n[01-02]")).unwrap();
    assert_eq!(servers.topology.domains(), 2);
    assert_says(&servers.assumptions, "NVLink stops at each node, also within a block");
}

#[test]
fn a_tree_gives_the_network_and_blocks_beside_it_the_domains() {
    let yaml = "- topology: racks
  block: {blocks: [{block: a, nodes: 'n[1-2]'}, {block: b, nodes: 'n[3-4]'}]}
- topology: leaves
  cluster_default: true
  tree: {switches: [{switch: a, nodes: 'n1,n3'}, {switch: b, nodes: 'n2,n4'}]}";
    let options = Options { oversubscription: vec![16.0], ..on(yaml, "n[1-4]") };
    let loaded = named_with("gb200", &options).unwrap();
    assert_eq!([4, 8, 12].map(|to| rate(&loaded, 0, to)), [900.0, 50.0, 25.0]);
}

fn node(name: &str, options: Options, clique: &str) -> Node {
    let clique = Some(clique.to_owned()).filter(|clique| !clique.is_empty());
    Node::named(name, &options).unwrap().in_clique(clique)
}

#[test]
fn a_jobs_nodes_are_in_the_domain_that_they_name_or_else_fill_racks() {
    let [a, b, tray] = ["a", "b", ""].map(|clique| node("gb200", Options::default(), clique));
    assert_eq!(number_domains([&a, &b, &tray, &a, &tray, &b]), [0, 1, 2, 0, 2, 1]);
    assert_eq!(number_domains([&tray; 37])[17..].iter().dedup().collect_vec(), [&0, &1, &2]);
    assert!(number_domains([&a; 37]).iter().all_equal());
    let alone = node("gb200", in_domains_of(1, Options::default()), "a");
    let mesh = node("dgx1", Options::default(), "a");
    let server = node("dgx-b200", Options::default(), "");
    assert!(
        number_domains([&a, &alone, &alone, &mesh, &mesh, &server, &server]).iter().all_unique()
    );
    assert_says(&a.pair().unwrap().assumptions, "the clique `a`");
    assert_eq!(a.pair().unwrap().topology, b.pair().unwrap().topology);
}

#[test]
fn a_group_within_a_domain_takes_no_share_of_a_nic() {
    let one_nic = r#"{"gpus": 2, "fabric": "efa",
        "switches": [{"name": "s", "kind": "nvswitch"}, {"name": "n", "kind": "nic"}],
        "links": [{"between": [0, "s"], "bandwidth": "300 GB/s"}, {"between": [1, "s"], "bandwidth": "300 GB/s"},
                  {"between": [0, "n"], "bandwidth": "32 GB/s"}, {"between": [1, "n"], "bandwidth": "32 GB/s"}]}"#;
    let node = Node::parse(one_nic, &Options::default()).unwrap();
    let member = |name, domain, gpu| Member { name, node: &node, domain, gpus: vec![gpu] };
    let groups =
        [vec![member("a", 0, 0), member("b", 0, 0)], vec![member("a", 0, 1), member("c", 1, 1)]];
    let found = ClusterNetwork::default().topologies(&groups).into_iter().map(Result::unwrap).map(
        |topology| {
            (
                topology.route(0, 1).unwrap().bandwidth,
                has_network(&topology),
                topology.wiring().fabric,
            )
        },
    );
    assert_eq!(
        found.collect_vec(),
        [(300.0, false, Fabric::Infiniband), (25.0, true, Fabric::Efa)]
    );
}
