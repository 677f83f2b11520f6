//! Which of a live job's plans a node can no longer run, after it has registered other wiring.

use std::collections::HashMap;

use collsynth_proto::job::{parts_of, tie_of};
use collsynth_proto::v1;
use collsynth_topology::{ClusterNetwork, Member, Node, number_domains};
use prost::Message;

use super::groups::fallback;
use crate::sources::read_node;

pub struct Rewiring<'a> {
    name: &'a str,
    new: Node,
    old: Option<Node>,
    /// By a group's GPUs on this node, and whether it also has some elsewhere.
    losses: HashMap<(Vec<usize>, bool), Option<String>>,
}

impl<'a> Rewiring<'a> {
    pub fn new(name: &'a str, new: Node, old: &[u8]) -> Self {
        let old = v1::TopologySource::decode(old).ok().and_then(|old| read_node(&old).ok());
        Self { name, new, old, losses: HashMap::new() }
    }

    pub fn harm(&mut self, spec: &v1::JobSpec, binding: &v1::Binding) -> Option<v1::Failure> {
        // Tied groups run one plan, and lose it together.
        let (set, own, _) = parts_of(spec, binding)?;
        match tie_of(set, binding) {
            Some(tie) => {
                tie.groups.iter().find_map(|&it| self.harm_to(spec, set.groups.get(it as usize)?))
            }
            None => self.harm_to(spec, own),
        }
    }

    fn harm_to(&mut self, spec: &v1::JobSpec, group: &v1::Group) -> Option<v1::Failure> {
        let ranks = &group.ranks;
        let places = ranks.iter().map(|&rank| &spec.ranks[rank as usize]);
        let here = places.filter(|place| place.node == self.name).map(|place| place.gpu as usize);
        let gpus: Vec<_> = here.collect();
        if gpus.is_empty() {
            return None;
        }
        let (old, new, spans_nodes) = (self.old.as_ref(), &self.new, gpus.len() < ranks.len());
        let found = self.losses.entry((gpus, spans_nodes));
        let loss = found.or_insert_with_key(|(gpus, _)| loss(old, new, gpus, spans_nodes));
        Some(fallback("WIRING_CHANGED", format!("{} {}", self.name, loss.as_ref()?)))
    }
}

fn loss(old: Option<&Node>, new: &Node, gpus: &[usize], spans_nodes: bool) -> Option<String> {
    // When a GPU goes, those after it get other numbers.
    let Some(old) = old.filter(|old| old.gpus() == new.gpus()) else {
        return Some(format!("has come back with {} GPUs", new.gpus()));
    };
    // The node as it was stands in for the group's other nodes, which may be in its rack or not.
    let in_other_racks = loss_beside(old, new, gpus, spans_nodes, 1);
    let is_tray = number_domains([old, old])[1] == 0;
    if in_other_racks.is_some() || !spans_nodes || !is_tray {
        return in_other_racks;
    }
    if number_domains([new, old])[1] != 0 {
        return Some("has left its NVLink domain".into());
    }
    loss_beside(old, new, gpus, spans_nodes, 0)
}

/// With the group's other nodes in `other_domain`, and this one in domain 0.
fn loss_beside(
    old: &Node,
    new: &Node,
    gpus: &[usize],
    spans_nodes: bool,
    other_domain: usize,
) -> Option<String> {
    let topology = |node| {
        let members = [("this", node, 0), ("other", old, other_domain)];
        let members = members.into_iter().take(1 + usize::from(spans_nodes));
        let members =
            members.map(|(name, node, domain)| Member { name, node, domain, gpus: gpus.to_vec() });
        ClusterNetwork::default().topologies(&[members.collect()]).remove(0).ok()
    };
    let Some((before, now)) = topology(old).zip(topology(new)) else {
        return Some("no longer joins the group's GPUs".into());
    };
    if now.wiring().no_peer_access && !before.wiring().no_peer_access {
        return Some("has lost peer access".into());
    }
    let mut pairs = itertools::iproduct!(0..before.gpus(), 0..before.gpus());
    let (a, b) = pairs.find(|&(from, to)| {
        let [before, now] = [&before, &now].map(|it| it.route(from, to).map(|r| r.bandwidth));
        now < before
    })?;
    let outside = if other_domain == 0 { "its rack" } else { "the network" };
    let end = |rank: usize| gpus.get(rank).map_or(outside.into(), |gpu| format!("GPU {gpu}"));
    Some(format!("has lost bandwidth from {} to {}", end(a), end(b)))
}
