//! A communicator's nodes, as one topology. The first rank of each describes its own.

use std::error::Error;

use collsynth_model::{Rank, Topology};
use collsynth_runtime::{NodeDescription, Settings, digest};
use collsynth_topology::{self as topology, ClusterNetwork, Node, number_domains};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::machine::Member;
use super::node::OwnNode;
use super::session::{Session, Stop};
use super::window::Window;

/// Each field is that of [`super::machine::Machine`].
pub struct Cluster {
    pub topology: Result<Topology, String>,
    pub nodes: usize,
    pub has_racks: bool,
    pub domain: Vec<Rank>,
    pub hardware: String,
}

#[derive(Debug, Serialize, Deserialize)]
struct Host {
    description: NodeDescription,
    clique: Option<String>,
    ranks: Vec<Rank>,
    /// For each of those, its GPU in the description.
    gpus: Vec<usize>,
}

impl Cluster {
    pub fn of_one(own: &OwnNode) -> Self {
        let (topology, hardware) =
            (Ok(own.topology.clone()), format!("{:?}", own.topology.wiring()));
        Self { topology, nodes: 1, has_racks: false, domain: own.ranks.clone(), hardware }
    }

    pub fn survey(
        session: &mut Session,
        members: &[Member],
        own: &OwnNode,
        settings: &Settings,
    ) -> Result<Self, Stop> {
        let described = (session.rank == own.ranks[0]).then(|| describe(own, settings)).transpose();
        let hosts = session.share(described.map_err(unknown))?.into_iter().flatten().collect_vec();
        let read = |host: &Host| {
            Ok(host.description.node().map_err(unknown)?.in_clique(host.clique.clone()))
        };
        let nodes = session.confirm(hosts.iter().map(read).collect::<Result<Vec<_>, String>>())?;

        let racks = number_domains(&nodes);
        let here = hosts.iter().position(|host| host.ranks == own.ranks).ok_or(Stop::Missed)?;
        let in_rack = hosts.iter().zip(&racks).filter(|(_, rack)| **rack == racks[here]);
        let rack = in_rack.flat_map(|(host, _)| &host.ranks).copied().sorted().collect_vec();
        // A window needs a communicator of all its ranks, which tied groups lack.
        let is_tie = session.groups > 1;
        let has_racks =
            !is_tie && !racks.iter().all_unique() && Window::is_possible(session, &rack)?;
        let (domains, domain) = match has_racks {
            true => (racks, rack),
            false => ((0..hosts.len()).collect(), own.ranks.clone()),
        };
        let topology = match is_tie {
            true => Err("a tie takes only plans that were staged for it".into()),
            false => Budget::admit_planning(members.len(), hosts.len())
                .and_then(|()| join(&hosts, &nodes, &domains, &own.barred).map_err(unknown)),
        };
        // The network between other hosts may be another.
        let named = hosts
            .iter()
            .map(|host| digest(&[format!("{host:?} {}", members[host.ranks[0]].host).as_bytes()]));
        let hardware = format!("{} {has_racks} {:?}", named.format(" "), own.barred);
        Ok(Self { topology, nodes: hosts.len(), has_racks, domain, hardware })
    }
}

fn unknown(cause: impl std::fmt::Display) -> String {
    format!("the wiring is unknown: {cause}")
}

fn describe(own: &OwnNode, settings: &Settings) -> Result<Host, Box<dyn Error>> {
    let (ranks, numbers) = (own.ranks.clone(), own.ranks.iter().map(|&rank| own.gpu_numbers[rank]));
    if !numbers.clone().all_unique() {
        let (description, gpus) = (NodeDescription::of(&own.topology), (0..ranks.len()).collect());
        return Ok(Host { description, clique: None, ranks, gpus });
    }
    let gpus = numbers.map(|number| settings.in_topology(number)).try_collect()?;
    Ok(Host { description: settings.describe()?, clique: topology::local_clique(), ranks, gpus })
}

fn join(
    hosts: &[Host],
    nodes: &[Node],
    domains: &[usize],
    barred: &[(Rank, Rank)],
) -> Result<Topology, Box<dyn Error>> {
    let names = (0..hosts.len()).map(|number| number.to_string()).collect_vec();
    let members =
        itertools::izip!(&names, nodes, domains, hosts).map(|(name, node, &domain, host)| {
            topology::Member { name, node, domain, gpus: host.gpus.clone() }
        });
    let joined = ClusterNetwork::default().topologies(&[members.collect()]).remove(0)?;
    let ranks = hosts.iter().flat_map(|host| &host.ranks).copied().collect_vec();
    Ok(joined.renumbered(&ranks).without_peer_access(barred)?)
}
