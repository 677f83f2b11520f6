//! TACCL's topology files.

use collsynth_topology::{Options, parse};

const NODE: &str = r#"{"name": "mine_32KB", "gpus_per_node": 8, "nics_per_node": 1, "alpha": 3,
    "node_betas_list": [6.25, 12.5], "remote_alpha": 26, "remote_beta": 31.25}"#;

#[test]
fn the_scale_of_the_costs_is_assumed_aloud_or_given() {
    let loaded = parse(NODE, &Options { nodes: Some(2), ..Options::default() }).unwrap();
    let bandwidth = |to| loaded.topology.route(0, to).map(|route| route.bandwidth);
    assert_eq!([1, 2, 5, 13].map(bandwidth), [Some(50.0), Some(25.0), None, Some(10.0)]);
    assert!((loaded.topology.route(0, 13).unwrap().latency_us - 2.6).abs() < 1e-9);
    assert!(
        loaded.assumptions[0].contains("32 KiB") && loaded.assumptions[1].contains("A cost of 10 ")
    );

    let scaled = Options { cost_chunk: Some(1 << 20), cost_scale: Some(1.0), ..Options::default() };
    let told = parse(NODE, &scaled).unwrap();
    assert_eq!((told.topology.route(0, 1).unwrap().bandwidth, told.assumptions.len()), (160.0, 1));
}

#[test]
fn a_custom_node_is_listed_by_destination() {
    let custom = r#"{"gpus_per_node": 2, "alpha": 0.3, "links": [[0, 2], [1, 0]], "betas": [[0, 40], [50, 0]]}"#;
    let topology = parse(custom, &Options::default()).unwrap().topology;
    let rates = [(1, 0), (0, 1)].map(|(from, to)| topology.route(from, to).unwrap().bandwidth);
    assert_eq!(rates, [50.0, 20.0]);
    for (right, wrong, cause) in
        [("[0, 2], ", "", "2 rows of 2"), ("40", "0", "bandwidth"), (": 2,", ": 0,", "1 to 256")]
    {
        let error = parse(&custom.replace(right, wrong), &Options::default()).unwrap_err();
        assert!(error.to_string().contains(cause));
    }
}
