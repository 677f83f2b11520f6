//! The topologies of a job's groups, from the nodes that they lie on.

use std::collections::HashMap;

use collsynth_model::{Fabric, Resource, Topology};
use itertools::Itertools;

use super::domains::Filling;
use super::error::{Result, bail, quoted};
use super::machine::{Machine, Port};
use super::{Condition, Loaded, Network, Options, cluster, file, named_machine, nics};

/// One machine of a cluster.
pub struct Node {
    machine: Machine,
    without_links: Vec<(usize, usize)>,
    /// The name of its NVLink domain, where that is known.
    clique: Option<String>,
    /// The most nodes in its domain, where the options say so.
    domain_size: Option<usize>,
    pub condition: Condition,
}

/// What joins a cluster's nodes. The default is one non-blocking switch.
#[derive(Clone, Debug, Default)]
pub struct ClusterNetwork {
    pub shape: Network,
    /// As in [`Options`].
    pub oversubscription: Vec<f64>,
    /// In the place of what the nodes say.
    pub fabric: Option<Fabric>,
}

/// The GPUs that a group has on one node.
#[derive(Clone)]
pub struct Member<'a> {
    /// Tells apart nodes that have one description.
    pub name: &'a str,
    pub node: &'a Node,
    /// As [`number_domains`] gives it.
    pub domain: usize,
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
        options.overrule(&mut machine.wiring);
        options.check_nvlink_domain()?;
        let (without_links, domain_size) = (options.without_links.clone(), options.nvlink_domain);
        let first_spare = nics::number_rails(&mut machine);
        let condition = Condition::of(&machine, first_spare, &without_links);
        nics::choose(&mut machine);
        Ok(Self { machine, without_links, clique: None, domain_size, condition })
    }

    /// The node as one of those that have this name for their NVLink domain.
    pub fn in_clique(self, clique: Option<String>) -> Self {
        Self { clique, ..self }
    }

    /// The most nodes that it shares its NVSwitches with, itself included.
    fn most_in_domain(&self) -> usize {
        let named = self.clique.as_ref().map(|_| usize::MAX);
        let most = self.domain_size.or(named).or(self.machine.usual_domain);
        most.filter(|_| self.machine.is_on_nvswitch()).unwrap_or(1)
    }

    pub fn gpus(&self) -> usize {
        self.machine.wiring.gpus()
    }

    /// Two such nodes on a network, which shows all that is known or assumed about one.
    pub fn pair(&self) -> Result<Loaded> {
        let alone = Options { without_links: self.without_links.clone(), ..Options::default() };
        cluster::assemble(std::slice::from_ref(&self.machine), None, &alone)?;
        let member =
            |domain| Member { name: "", node: self, domain, gpus: self.machine.working_gpus() };
        let mut pair =
            join(&[member(0), member(1)], vec![self.machine.clone(); 2], Options::default())?;
        pair.assumptions.extend(match (self.most_in_domain(), &self.clique) {
            (1, _) => None,
            (_, Some(clique)) => Some(format!(
                "The node shares NVLink with those of the clique {}; --nvlink-domain 1 ends that.",
                quoted(clique)
            )),
            (size, None) => Some(format!(
                "Each {size} such nodes of a job, in the order of their ranks, are one NVLink \
                 domain; --nvlink-clique names this node's rack instead."
            )),
        });
        Ok(pair)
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

    /// The GB/s at which each of these sets of GPUs reaches the network while all send.
    pub fn network_rates(&self, sets: &[&[usize]]) -> Result<Vec<f64>> {
        let (outside, mut machine) = (self.gpus(), self.machine.clone());
        if machine.ports.is_empty() {
            cluster::give_each_gpu_a_nic(&mut machine, &Options::default());
        }
        let (topology, _) = machine.with_outside()?;
        let uses = |gpu: usize| topology.route(gpu, outside).map_or(&[][..], |route| route.uses);
        let all = sets.iter().copied().flatten().flat_map(|&gpu| uses(gpu)).copied();
        let users: HashMap<Resource, f64> = all.into_grouping_map().sum();
        let rate = |&gpu: &usize| {
            let rates = uses(gpu).iter().map(|(link, _)| topology.rates()[*link] / users[link]);
            rates.reduce(f64::min).unwrap_or(0.0)
        };
        Ok(sets.iter().map(|gpus| gpus.iter().map(rate).sum()).collect())
    }
}

/// The NVLink domain of each of a job's nodes, which come in the order of their first ranks. Those
/// that name none fill one domain after another.
pub fn number_domains<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> Vec<usize> {
    let (mut filling, mut numbers) = (Filling::new(), HashMap::new());
    let number = |node: &'a Node| {
        let (size, next) = (node.most_in_domain(), numbers.len());
        *numbers.entry(filling.place((&node.clique, size), 1, size)).or_insert(next)
    };
    nodes.into_iter().map(number).collect()
}

fn needs_network(members: &[Member]) -> bool {
    !members.iter().map(|member| member.domain).all_equal()
}

/// Names what keeps a group from having a topology, in the words of its nodes.
fn check(members: &[Member]) -> Result<()> {
    let needs_network = needs_network(members);
    for Member { name, node: Node { machine, .. }, gpus, .. } in members {
        if let Some(gpu) = gpus.iter().find(|gpu| machine.lost_gpus.contains(gpu)) {
            bail!("GPU {gpu} of {name} is lost or forbidden");
        }
        let is_down = |port: &Port| port.bandwidth == 0.0;
        if needs_network && !machine.ports.is_empty() && machine.ports.iter().all(is_down) {
            bail!("all NICs of {name} are down");
        }
    }
    Ok(())
}

impl ClusterNetwork {
    /// Refuses figures that its shape has no use for.
    pub fn check(&self) -> Result<()> {
        let (network, oversubscription) = (self.shape.clone(), self.oversubscription.clone());
        super::network::check(&Options {
            network,
            oversubscription,
            nodes: Some(1),
            ..Options::default()
        })
    }

    /// A topology for each of some groups that run at once, with its ranks in the order of its
    /// members. A NIC, or the uplink of a leaf switch, gives each group that uses it an equal share.
    pub fn topologies(&self, groups: &[Vec<Member>]) -> Vec<Result<Topology>> {
        let (mut users, mut leavers) =
            (HashMap::<(&str, usize), u32>::new(), HashMap::<_, u32>::new());
        let mut known = HashMap::new();
        for members in groups.iter().filter(|members| needs_network(members)) {
            for Member { name, node, gpus, .. } in members {
                // A node that is not valid fails its groups below.
                let used = known
                    .entry((std::ptr::from_ref(*node), gpus))
                    .or_insert_with(|| node.ports_used(gpus).unwrap_or_default());
                for port in used.iter().positions(|&is_used| is_used) {
                    *users.entry((name, port)).or_default() += 1;
                }
            }
            self.leaves_left(members)
                .into_iter()
                .for_each(|leaf| *leavers.entry(leaf).or_default() += 1);
        }
        let shared = |member: &Member| {
            let mut machine = member.node.machine.clone();
            for (number, port) in machine.ports.iter_mut().enumerate() {
                port.bandwidth /=
                    f64::from(users.get(&(member.name, number)).copied().unwrap_or(1));
            }
            machine
        };
        let topology = |members: &Vec<Member>| {
            check(members)?;
            let sharers = self
                .leaves_left(members)
                .iter()
                .filter_map(|leaf| leavers.get(leaf))
                .max()
                .copied();
            let options = self.options(members, sharers.unwrap_or(1));
            Ok(join(members, members.iter().map(shared).collect(), options)?.topology)
        };
        groups.iter().map(topology).collect()
    }

    /// The leaf switches of a group's nodes in Slurm's network, if those are several.
    fn leaves_left(&self, members: &[Member]) -> Vec<usize> {
        let Network::Slurm(slurm) = &self.shape else { return Vec::new() };
        let hosts = members.iter().map(|member| member.name.to_owned()).collect_vec();
        let Ok(job) = slurm.job(&hosts, hosts.len()) else { return Vec::new() };
        let leaves =
            hosts.iter().filter_map(|host| job.layout.leaf_of(host)).unique().collect_vec();
        if leaves.len() > 1 { leaves } else { Vec::new() }
    }

    /// For a group that shares its leaf switches' uplinks with so many groups, itself included.
    fn options(&self, members: &[Member], sharers: u32) -> Options {
        // Groups that use no network share their plans, whatever the fabric.
        if !needs_network(members) {
            return Options { fabric: Some(Fabric::default()), ..Options::default() };
        }
        let Self { shape: network, mut oversubscription, fabric } = self.clone();
        let mut hosts = Vec::new();
        if matches!(network, Network::Slurm(_)) {
            hosts.extend(members.iter().map(|member| member.name.to_owned()));
            oversubscription.resize(oversubscription.len().max(1), 1.0);
            oversubscription[0] *= f64::from(sharers);
        }
        Options { network, oversubscription, fabric, hosts, ..Options::default() }
    }
}

fn join(members: &[Member], machines: Vec<Machine>, mut options: Options) -> Result<Loaded> {
    if members.is_empty() {
        bail!("the group has no known node");
    }
    let mut first_gpu = 0;
    for Member { node, gpus, .. } in members {
        options.gpus.push(gpus.clone());
        let dead = node.without_links.iter().map(|&(a, b)| (first_gpu + a, first_gpu + b));
        options.without_links.extend(dead);
        first_gpu += node.gpus();
    }
    let domains = members.iter().map(|member| member.domain).collect_vec();
    cluster::assemble(&machines, Some(&domains), &options)
}
