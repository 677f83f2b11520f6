//! The network between nodes: one switch, a rail for each NIC, or the tree that Slurm knows.

mod hostlist;
pub(super) mod slurm;

use std::collections::BTreeMap;

use collsynth_model::{Link, LinkKind, MAX_BANDWIDTH, SwitchKind, Vertex};
use itertools::Itertools;

pub use hostlist::{fold_hosts, parse_hosts};
pub use slurm::SlurmNetwork;
use slurm::{Job, Kind, Layout};

use super::Options;
use super::error::{Error, Result, quoted};
use super::machine::{Machine, Port};

/// A hop between two switches. The usual latency of a network link is mostly its NIC's.
const SWITCH_HOP_US: f64 = 0.3;

#[derive(Clone, Debug, Default)]
pub enum Network {
    /// Every NIC on one non-blocking switch.
    #[default]
    Flat,
    /// The nth NIC of every node on the nth leaf switch, and a spine above the leaves.
    Rails,
    Slurm(SlurmNetwork),
}

/// Finds the flags that need another flag, whatever the number of nodes.
pub(super) fn check(options: &Options) -> Result<()> {
    let problem = match (&options.network, options.hosts.is_empty()) {
        (Network::Slurm(_), true) if options.nodes.is_none() && options.gpus.len() < 2 => {
            "name the job's nodes with --hosts, as in --hosts \"$SLURM_JOB_NODELIST\", or count them with --nodes"
        }
        (Network::Flat | Network::Rails, false) => {
            "--hosts needs Slurm's topology.conf or topology.yaml; give it with --network"
        }
        (Network::Flat, _) if !options.oversubscription.is_empty() => {
            "--oversubscription needs leaf switches; give --network rails, or --network with Slurm's topology.conf"
        }
        _ => return Ok(()),
    };
    Err(Error::new(problem))
}

/// Where a job of `count` nodes lies, if the network is Slurm's.
pub(super) fn slurm_job(options: &Options, count: usize) -> Result<Option<Job<'_>>> {
    let Network::Slurm(slurm) = &options.network else { return Ok(None) };
    slurm.job(&options.hosts, count).map(Some)
}

/// Which nodes and which of the file's topologies, where the user has not said so.
pub(super) fn say_what_was_taken(cluster: &mut Machine, job: &Job, options: &Options) {
    if options.hosts.is_empty() && job.hosts.len() > 1 {
        let nodes = format!("the first {} nodes of the network", job.hosts.len());
        cluster.assume(None, format!("The job has {nodes}; --hosts changes that."));
    }
    if let Some(name) = job.layout.name.as_deref().filter(|_| job.is_one_of_several) {
        let name = quoted(name);
        let text =
            format!("The network is Slurm's topology {name}; --network FILE:NAME takes another.");
        cluster.assume(LinkKind::Network, text);
    }
}

/// `nodes` has the ports of each node, as vertices of the whole cluster. `per_node` is the mean
/// bandwidth of all of a node's NICs, those that the picked GPUs do not use included.
pub(super) fn join(
    cluster: &mut Machine,
    nodes: &[Vec<Port>],
    per_node: f64,
    job: Option<&Job>,
    options: &Options,
) {
    match (job, &options.network) {
        (Some(job), _) => tree(cluster, nodes, per_node, job, options),
        (None, Network::Rails) => rails(cluster, nodes, options),
        (None, _) => {
            let switch = cluster.wiring.add_switch(SwitchKind::Network);
            nodes.iter().flatten().for_each(|port| plug(cluster, port, switch));
            cluster
                .assume(None, "The nodes are on one non-blocking network; --network changes that.");
        }
    }
}

fn plug(cluster: &mut Machine, port: &Port, switch: Vertex) {
    cluster.wiring.join(port.nic, switch, port.bandwidth, LinkKind::Network);
}

fn join_switches(
    cluster: &mut Machine,
    lower: Vertex,
    upper: Vertex,
    bandwidth: f64,
    options: &Options,
) {
    let (bandwidth, kind) = (bandwidth.min(MAX_BANDWIDTH), LinkKind::Network);
    for (from, to) in [(lower, upper), (upper, lower)] {
        cluster.wiring.links.push(Link { from, to, bandwidth, latency_us: SWITCH_HOP_US, kind });
    }
    if options.oversubscription.is_empty() {
        let text = "Each network switch has as much bandwidth upward as from below; --oversubscription changes that.";
        cluster.assume(None, text);
    }
}

fn oversubscription(options: &Options, level: usize) -> f64 {
    options.oversubscription.get(level).copied().unwrap_or(1.0)
}

fn rails(cluster: &mut Machine, nodes: &[Vec<Port>], options: &Options) {
    let mut leaves = BTreeMap::new();
    for port in nodes.iter().flatten() {
        let new_leaf = || (cluster.wiring.add_switch(SwitchKind::Network), 0.0);
        let (leaf, from_below) = leaves.entry(port.rail).or_insert_with(new_leaf);
        *from_below += port.bandwidth;
        plug(cluster, port, *leaf);
    }
    if leaves.len() > 1 {
        let spine = cluster.wiring.add_switch(SwitchKind::Network);
        for (leaf, from_below) in leaves.into_values() {
            join_switches(cluster, leaf, spine, from_below / oversubscription(options, 0), options);
        }
    }
}

/// Builds the part of the tree that lies between the job's nodes.
fn tree(cluster: &mut Machine, nodes: &[Vec<Port>], per_node: f64, job: &Job, options: &Options) {
    let slurm = job.layout;
    let mut leaves = Vec::new();
    for host in job.hosts {
        let listed = &slurm.switches_of[host];
        if listed.iter().any(|&other| other != listed[0]) {
            let (host, leaf) = (quoted(host), quoted(&slurm.switches[listed[0]].name));
            let warning = format!("{host} is listed under several switches; only {leaf} is used.");
            cluster.warnings.push(warning);
        }
        leaves.push(listed[0]);
    }
    let unit = match slurm.kind {
        Kind::Tree => None,
        Kind::Blocks => Some("block"),
        Kind::Rings => Some("ring"),
        Kind::Toruses => Some("torus"),
    };
    if let Some(unit) = unit {
        let text = format!(
            "The NICs of each {unit} are on one leaf switch, since Slurm does not tell how they \
             are cabled; to change that, edit the file that `collsynth topology --output` writes."
        );
        cluster.assume(None, text);
    }

    let edges = uplinks(slurm, per_node, options);
    let top = slurm.switches.len();
    let used = used_switches(&edges, &leaves, top + 1);
    let add = |&used: &bool| used.then(|| cluster.wiring.add_switch(SwitchKind::Network));
    let vertices: Vec<_> = used.iter().map(add).collect();
    if used[top] && unit.is_none() {
        let text = "No switch of the file joins all the job's nodes, so one is put on top; \
                    a fuller file for --network changes that.";
        cluster.assume(None, text);
    }
    for (ports, leaf) in nodes.iter().zip(leaves) {
        let leaf = vertices[leaf].expect("a switch with a node of the job is used");
        ports.iter().for_each(|port| plug(cluster, port, leaf));
    }
    for &Edge { lower, upper, bandwidth } in &edges {
        if let (Some(lower), Some(upper)) = (vertices[lower], vertices[upper]) {
            join_switches(cluster, lower, upper, bandwidth, options);
        }
    }
}

struct Edge {
    lower: usize,
    upper: usize,
    bandwidth: f64,
}

/// The links between switches, lowest first, as if every node of the cluster were like the job's.
/// Each switch with no parent gets a link to one more switch, numbered last.
fn uplinks(slurm: &Layout, per_node: f64, options: &Options) -> Vec<Edge> {
    let top = slurm.switches.len();
    let mut parents = vec![Vec::new(); top];
    for (parent, switch) in slurm.switches.iter().enumerate() {
        switch.children.iter().for_each(|&child| parents[child].push(parent));
    }
    let mut from_below = vec![0.0; top + 1];
    let mut edges = Vec::new();
    for (lower, (switch, mut parents)) in slurm.switches.iter().zip(parents).enumerate() {
        if parents.is_empty() {
            parents.push(top);
        }
        let total = from_below[lower] + switch.hosts as f64 * per_node;
        let bandwidth = total / oversubscription(options, switch.level) / parents.len() as f64;
        for upper in parents {
            from_below[upper] += bandwidth;
            edges.push(Edge { lower, upper, bandwidth });
        }
    }
    edges
}

/// The switches above the job's nodes, up to the lowest ones that have all of those under them.
fn used_switches(edges: &[Edge], leaves: &[usize], switches: usize) -> Vec<bool> {
    let mut used = vec![false; switches];
    // A real tree is shallow, so one walk from each leaf is short.
    let distinct: Vec<_> = leaves.iter().copied().unique().collect();
    let first_edge = |lower| edges.partition_point(|edge| edge.lower < lower);
    let mut leaves_under = vec![0; switches];
    let mut last_walk = vec![None; switches];
    for &leaf in &distinct {
        used[leaf] = true;
        let mut pending = vec![leaf];
        while let Some(switch) = pending.pop() {
            if last_walk[switch].replace(leaf) != Some(leaf) {
                leaves_under[switch] += 1;
                let upward = &edges[first_edge(switch)..first_edge(switch + 1)];
                pending.extend(upward.iter().map(|edge| edge.upper));
            }
        }
    }
    for edge in edges {
        used[edge.upper] |= used[edge.lower] && leaves_under[edge.lower] < distinct.len();
    }
    used
}
