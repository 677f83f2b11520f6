//! From a job's groups to the few requests that they come down to.

use std::collections::HashMap;

use collsynth_model::{
    Kind, NO_PEER_ACCESS, Request, RequestError, Runtime, Topology, TopologyError,
};
use collsynth_proto::job::tuned_size;
use collsynth_proto::{WireEnum, v1};
use collsynth_store::Registered;
use collsynth_topology::{ClusterNetwork, Member, Node, number_domains};
use itertools::Itertools;
use prost::Message;

use super::numberings::Numbering;
use super::ties::{self, TieWish};
use crate::Shared;
use crate::sources::read_node;

pub struct Resolved {
    /// Each on a canonical topology, but for those of ties.
    pub requests: Vec<Request>,
    /// One for each binding.
    pub wishes: Vec<Result<Wish, v1::Failure>>,
    pub ties: Vec<TieWish>,
}

pub struct Wish {
    /// An index into `requests`.
    pub request: usize,
    pub group_ranks: Vec<u32>,
}

pub fn fallback(reason: &str, message: impl ToString) -> v1::Failure {
    v1::Failure { reason: reason.into(), message: message.to_string() }
}

/// Why a node's groups cannot have plans, if they cannot.
pub fn absence(name: &str, node: Option<&Registered>) -> Option<v1::Failure> {
    match node {
        None => Some(fallback("UNKNOWN_NODE", format!("no agent has registered {name}"))),
        Some(node) if node.silent => {
            Some(fallback("SILENT_NODE", format!("the agent of {name} is silent")))
        }
        Some(_) => None,
    }
}

/// `spec` has been checked, and `bindings` are its empty ones.
pub fn resolve(
    spec: &v1::JobSpec,
    runtime: Runtime,
    bindings: &[v1::Binding],
    registered: &HashMap<String, Registered>,
    shared: &Shared,
) -> Resolved {
    let descriptions = registered.values().map(|node| node.topology.as_slice()).unique();
    let read = |bytes| read_node(&v1::TopologySource::decode(bytes)?);
    let machines = descriptions.map(|bytes| (bytes, read(bytes))).collect();
    let mut cluster = Cluster { spec, registered, machines, domains: HashMap::new() };
    cluster.domains = cluster.find_domains();
    let mut requests = Requests { runtime, list: Vec::new(), found: HashMap::new() };
    let (mut wishes, mut ties) = (Vec::new(), Vec::new());
    for of_set in bindings.chunk_by(|a, b| a.group_set == b.group_set) {
        let set = &spec.group_sets[of_set[0].group_set as usize];
        let placed = set.groups.iter().map(|group| cluster.members(group)).collect_vec();
        if runtime == Runtime::Agent {
            let first = wishes.len();
            for tie in ties::find(&placed, &shared.network, shared.limits.ranks) {
                ties.extend(tie.wishes(spec, of_set, first, &mut requests.list));
            }
        }
        let topologies = topologies(set, placed, &shared.network);
        for (of_group, topology) in of_set.chunk_by(|a, b| a.group == b.group).zip(topologies) {
            let place = |rank: u32| {
                &spec.ranks[set.groups[of_group[0].group as usize].ranks[rank as usize] as usize]
            };
            let mut numberings = HashMap::new();
            for binding in of_group {
                let need = &set.needs[binding.need as usize];
                let kind = Kind::from_wire(need.kind).expect("the spec has been checked");
                let root = kind.has_root().then_some(need.root as usize);
                wishes.push(topology.as_ref().map_err(Clone::clone).and_then(|topology| {
                    let numbering = numberings
                        .entry(root)
                        .or_insert_with(|| shared.numberings.of(topology, root));
                    let request = requests.add(numbering, kind, tuned_size(binding), need.in_place);
                    let request = request.map_err(|refusal| {
                        refusal.in_words(|rank| place(numbering.group_ranks[rank]))
                    })?;
                    Ok(Wish { request, group_ranks: numbering.group_ranks.clone() })
                }));
            }
        }
    }
    Resolved { requests: requests.list, wishes, ties }
}

/// A group's GPUs node by node, and their ranks within the group in that order. A group that must use
/// NCCL still loads the NICs of those of its nodes that are known.
pub type Placed<'a> = (Vec<Member<'a>>, Result<Vec<usize>, v1::Failure>);

/// One for each group, with the group's own ranks.
fn topologies(
    set: &v1::GroupSet,
    placed: Vec<Placed>,
    network: &ClusterNetwork,
) -> Vec<Result<Topology, v1::Failure>> {
    let (members, orders): (Vec<_>, Vec<_>) = placed.into_iter().unzip();
    let joined = set.groups.iter().zip(network.topologies(&members)).zip(orders);
    let topologies = joined.map(|((group, topology), order)| {
        if group.ranks.len() == 1 {
            return Err(fallback("ONE_RANK", "the group has one rank, and sends nothing"));
        }
        let order = order?;
        Ok(topology.map_err(|error| fallback("NO_PLAN", error))?.renumbered(&order))
    });
    topologies.collect()
}

struct Cluster<'a> {
    spec: &'a v1::JobSpec,
    registered: &'a HashMap<String, Registered>,
    /// By description, which most nodes have in common.
    machines: HashMap<&'a [u8], anyhow::Result<Node>>,
    /// The NVLink domain of each of the job's nodes that is known.
    domains: HashMap<&'a str, usize>,
}

impl<'a> Cluster<'a> {
    /// A silent node keeps its place in its rack.
    fn find_domains(&self) -> HashMap<&'a str, usize> {
        let names = self.spec.ranks.iter().map(|place| place.node.as_str()).unique();
        let known = names.filter_map(|name| {
            let description = self.registered.get(name)?.topology.as_slice();
            Some((name, self.machines[description].as_ref().ok()?))
        });
        let (names, nodes): (Vec<_>, Vec<_>) = known.unzip();
        names.into_iter().zip(number_domains(nodes)).collect()
    }

    fn members(&self, group: &v1::Group) -> Placed<'_> {
        let place = |rank: usize| &self.spec.ranks[group.ranks[rank] as usize];
        let by_node = (0..group.ranks.len()).into_group_map_by(|&rank| place(rank).node.as_str());
        let (mut members, mut order, mut failure) = (Vec::new(), Vec::new(), None);
        for (name, ranks) in by_node.into_iter().sorted_by_key(|(_, ranks)| ranks[0]) {
            match self.node(name) {
                Ok(node) => {
                    let gpus = ranks.iter().map(|&rank| place(rank).gpu as usize).collect();
                    members.push(Member { name, node, domain: self.domains[name], gpus });
                }
                Err(why) => failure = failure.or(Some(why)),
            }
            order.extend(ranks);
        }
        (members, failure.map_or(Ok(order), Err))
    }

    fn node(&self, name: &str) -> Result<&Node, v1::Failure> {
        absence(name, self.registered.get(name)).map_or(Ok(()), Err)?;
        let machine = self.machines[self.registered[name].topology.as_slice()].as_ref();
        machine
            .map_err(|error| fallback("UNKNOWN_NODE", format!("the topology of {name}: {error}")))
    }
}

/// A numbering's hash, the collective, the size, and whether it is in place.
type Question = ([u8; 32], Kind, u64, bool);

#[derive(Clone)]
enum Refusal {
    /// From one rank of a numbering to another.
    NoPath(usize, usize),
    Other(String),
}

impl Refusal {
    fn in_words<'a>(self, place: impl Fn(usize) -> &'a v1::Place) -> v1::Failure {
        let name = |rank| format!("GPU {} of {}", place(rank).gpu, place(rank).node);
        match self {
            Self::NoPath(from, to) => {
                fallback("NO_PLAN", format!("no path leads from {} to {}", name(from), name(to)))
            }
            Self::Other(cause) => fallback("NO_PLAN", cause),
        }
    }
}

struct Requests {
    runtime: Runtime,
    list: Vec<Request>,
    found: HashMap<Question, Result<usize, Refusal>>,
}

impl Requests {
    fn add(
        &mut self,
        numbering: &Numbering,
        kind: Kind,
        size: u64,
        in_place: bool,
    ) -> Result<usize, Refusal> {
        // The library runs one program for both placements, since each rank picks its own.
        let in_place = in_place && self.runtime != Runtime::Agent;
        let found = self.found.entry((numbering.hash, kind, size, in_place)).or_insert_with(|| {
            let request =
                numbering.request(kind, size).map_err(|error| match error.downcast_ref() {
                    Some(&RequestError::Topology(TopologyError::Disconnected { from, to })) => {
                        Refusal::NoPath(from, to)
                    }
                    _ => Refusal::Other(error.to_string()),
                })?;
            let request = Request { in_place, runtime: self.runtime, ..request }.at(size);
            if request.lacks_peer_access() {
                return Err(Refusal::Other(NO_PEER_ACCESS.into()));
            }
            self.list.push(request);
            Ok(self.list.len() - 1)
        });
        found.clone()
    }
}
