//! The topologies of a job's groups, from the nodes that they lie on.

use std::collections::HashMap;

use collsynth_model::Topology;
use itertools::Itertools;

use super::error::{Result, bail};
use super::machine::Machine;
use super::{Loaded, Options, cluster, file, named_machine};

/// One machine of a cluster.
pub struct Node {
    machine: Machine,
    without_links: Vec<(usize, usize)>,
}

/// The GPUs that a group has on one node.
pub struct Member<'a> {
    /// Tells apart nodes that have one description.
    pub name: &'a str,
    pub node: &'a Node,
    /// Distinct GPUs of the node.
    pub gpus: Vec<usize>,
}

impl Node {
    /// A built-in machine. Of the options, those that pick GPUs or join nodes have no effect.
    pub fn named(name: &str, options: &Options) -> Result<Self> {
        Self::new(named_machine(name, options)?, options)
    }

    /// Like [`Self::named`], from the content of a file.
    pub fn parse(text: &str, options: &Options) -> Result<Self> {
        Self::new(file::machine(text, options)?, options)
    }

    fn new(mut machine: Machine, options: &Options) -> Result<Self> {
        if machine.nodes() > 1 {
            bail!("the topology has several nodes: give that of one");
        }
        machine.nic_per_gpu = options.nic_bandwidth.or(machine.nic_per_gpu);
        Ok(Self { machine, without_links: options.without_links.clone() })
    }

    pub fn gpus(&self) -> usize {
        self.machine.wiring.gpus()
    }

    /// Two such nodes on a network, which shows all that is known or assumed about one.
    pub fn pair(&self) -> Result<Loaded> {
        let alone = Options { without_links: self.without_links.clone(), ..Options::default() };
        cluster::assemble(std::slice::from_ref(&self.machine), &alone)?;
        let member = || Member { name: "", node: self, gpus: (0..self.gpus()).collect() };
        join(&[member(), member()], vec![self.machine.clone(); 2])
    }

    /// For each of the node's ports, whether these GPUs reach the network through it.
    fn ports_used(&self, gpus: &[usize]) -> Result<Vec<bool>> {
        let (outside, ports) = (self.gpus(), &self.machine.ports);
        let (topology, shift) = self.machine.with_outside()?;
        let routes = gpus.iter().filter_map(|&gpu| topology.route(gpu, outside));
        let links = routes.flat_map(|route| route.uses);
        let passed = links.filter_map(|&(link, _)| Some(topology.wiring().links.get(link)?.from));
        let passed = passed.collect_vec();
        Ok(ports.iter().map(|port| passed.contains(&shift(port.nic))).collect())
    }
}

/// A topology for each of some groups that run at once, with its ranks in the order of its members.
/// The nodes are on one non-blocking network. A NIC that several groups use gives each an equal share.
pub fn of_concurrent_groups(groups: &[Vec<Member>]) -> Vec<Result<Topology>> {
    let mut users = HashMap::<(&str, usize), u32>::new();
    for member in groups.iter().filter(|members| members.len() > 1).flatten() {
        // A node that is not valid fails its groups below.
        let used = member.node.ports_used(&member.gpus).unwrap_or_default();
        for port in used.into_iter().positions(|is_used| is_used) {
            *users.entry((member.name, port)).or_default() += 1;
        }
    }
    let shared = |member: &Member| {
        let mut machine = member.node.machine.clone();
        for (number, port) in machine.ports.iter_mut().enumerate() {
            port.bandwidth /= f64::from(users.get(&(member.name, number)).copied().unwrap_or(1));
        }
        machine
    };
    let topology = |members: &Vec<Member>| join(members, members.iter().map(shared).collect());
    groups.iter().map(|members| Ok(topology(members)?.topology)).collect()
}

fn join(members: &[Member], machines: Vec<Machine>) -> Result<Loaded> {
    if members.is_empty() {
        bail!("the group has no known node");
    }
    let mut options = Options::default();
    let mut first_gpu = 0;
    for Member { node, gpus, .. } in members {
        options.gpus.push(gpus.clone());
        let dead = node.without_links.iter().map(|&(a, b)| (first_gpu + a, first_gpu + b));
        options.without_links.extend(dead);
        first_gpu += node.gpus();
    }
    cluster::assemble(&machines, &options)
}
