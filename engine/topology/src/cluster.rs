//! From machines to a topology: copies them into nodes, and joins those.

use std::collections::HashMap;

use collsynth_model::{Link, LinkKind, MAX_RANKS, SwitchKind, Topology, Wiring};
use itertools::Itertools;

use super::domains::{self, Domains};
use super::error::{Result, bail};
use super::machine::{Interconnect, Machine, Origin, Port, copy_links};
use super::picking::{pick_gpus, remove_links, warn_of_lone_links, without_lost_gpus};
use super::{Loaded, Options, network, peer_access, plausible, prune};

/// The most links, switches and members of shared limits in all nodes together.
const MAX_PARTS: usize = 1 << 22;

/// `machines` has one for all nodes, or one for each. A machine that has several nodes is copied
/// as a whole. `known_domains` has a number for each machine, or else the options decide.
pub(super) fn assemble(
    machines: &[Machine],
    known_domains: Option<&[usize]>,
    options: &Options,
) -> Result<Loaded> {
    network::check(options)?;
    let count = count_copies(machines, options)?;
    let mut nodes: Vec<Machine> = machines.iter().cycle().take(count).cloned().collect();
    let (mut first_gpus, mut first_nodes) = (vec![0], vec![0]);
    for (number, node) in nodes.iter().enumerate() {
        first_gpus.push(first_gpus[number] + node.wiring.gpus());
        first_nodes.push(first_nodes[number] + node.nodes());
    }
    let job = network::slurm_job(options, first_nodes[count])?;
    let domains = match known_domains {
        Some(known) => Domains::by_key(&nodes, known.iter().map(Some)),
        None => domains::find(&nodes, options, job.as_ref())?,
    };
    let has_network = domains.count() > 1;
    let to_bar = remove_links(&mut nodes, &first_gpus, &options.without_links)?;

    let mut gpu_numbers = Vec::new();
    let mut nic_bandwidth = 0.0;
    for (number, node) in nodes.iter_mut().enumerate() {
        if has_network && node.ports.is_empty() {
            give_each_gpu_a_nic(node, options);
        }
        node.number_nodes();
        node.ports.retain(|port| port.bandwidth > 0.0);
        nic_bandwidth += node.ports.iter().map(|port| port.bandwidth).sum::<f64>();
        let working = without_lost_gpus(node);
        let picked = options.gpus.get(number).or(options.gpus.first()).or(working.as_ref());
        let picked = pick_gpus(node, picked)?;
        gpu_numbers.extend(picked.iter().map(|gpu| first_gpus[number] + gpu));
        peer_access::settle(node, &picked, options)?;
        if node.origin != Origin::Spelled || node.has_idle_links || known_domains.is_some() {
            let may_share = domains.is_shared(number) || count == 1 && node.usual_domain.is_some();
            prune::keep_used_parts(node, has_network, may_share)?;
        }
    }

    let (mut cluster, ports) = concatenate(&nodes, &first_nodes, &domains.firsts);
    options.overrule(&mut cluster.wiring);
    if options.fabric.is_none() && !nodes.iter().map(|node| node.wiring.fabric).all_equal() {
        let fabric = cluster.wiring.fabric;
        let warning = format!("The nodes name different fabrics; all are priced as {fabric}.");
        cluster.warnings.push(warning);
    }
    domains.assumptions.into_iter().for_each(|text| cluster.assume(None, text));
    cluster.warnings.extend(domains.warnings);
    if let Some(job) = &job {
        network::say_what_was_taken(&mut cluster, job, options);
    }
    if has_network {
        let per_node = nic_bandwidth / ports.len() as f64;
        network::join(&mut cluster, &ports, per_node, job.as_ref(), options);
    }
    let rank = |gpu| gpu_numbers.iter().position(|&number| number == gpu);
    for (a, b) in to_bar.into_iter().filter_map(|(a, b)| rank(a).zip(rank(b))) {
        cluster.wiring.barred.extend([(a, b), (b, a)]);
    }

    if !options.gpus.is_empty() || !options.without_links.is_empty() {
        let numbering = machines.iter().filter_map(|machine| machine.numbering_warning);
        cluster.warnings.extend(numbering.map(String::from));
        warn_of_lone_links(&mut cluster, &gpu_numbers);
    }
    cluster.warnings.extend(plausible::warnings(&cluster.wiring, machines, &gpu_numbers, options));

    if machines.iter().any(|machine| machine.origin == Origin::Spelled) {
        cluster.warnings.extend(slow_direct_link(&cluster.wiring)?);
    }

    let Machine { wiring, nics, assumptions, warnings, .. } = cluster;
    let kinds: Vec<LinkKind> = wiring.links.iter().map(|link| link.kind).unique().collect();
    let assumptions =
        assumptions.into_iter().filter(|said| said.about.is_none_or(|kind| kinds.contains(&kind)));
    Ok(Loaded {
        topology: Topology::new(wiring)?,
        interconnect: Interconnect::of(&machines[0].wiring),
        nics,
        whole_node: None,
        gpu_numbers,
        link_unit: machines[0].link_unit,
        usual_domain: options
            .nvlink_domain
            .or(machines[0].usual_domain)
            .filter(|_| first_nodes[count] == 1),
        assumptions: assumptions.map(|said| said.text).unique().collect(),
        warnings: warnings.into_iter().unique().collect(),
    })
}

/// One node as the options leave it, with its NICs and all that leads to them. `None` if it has
/// nothing that its topology lacks.
pub(super) fn whole_node(machine: &Machine, options: &Options) -> Result<Option<Machine>> {
    if machine.ports.is_empty() && machine.nic_per_gpu.is_none() && machine.lost_gpus.is_empty() {
        return Ok(None);
    }
    let mut nodes = [machine.clone()];
    let to_bar = remove_links(&mut nodes, &[0, machine.wiring.gpus()], &options.without_links)?;
    let [mut node] = nodes;
    node.wiring.barred.extend(to_bar.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]));
    node.has_idle_links |= node.origin != Origin::Spelled;
    if node.ports.is_empty() && node.nic_per_gpu.is_some() {
        give_each_gpu_a_nic(&mut node, options);
    }
    let picked = pick_gpus(&mut node, options.gpus.first())?;
    peer_access::settle(&mut node, &picked, options)?;
    // The other GPUs' NICs would otherwise pass to these.
    if !options.gpus.is_empty() {
        prune::keep_used_parts(&mut node, true, true)?;
    }
    options.overrule(&mut node.wiring);
    node.usual_domain = options.nvlink_domain.or(node.usual_domain);
    node.wiring = Topology::new(node.wiring)?.wiring().clone();
    Ok(Some(node))
}

/// Routes prefer NVLink and few links to speed, which surprises whoever adds a slow link by hand.
fn slow_direct_link(wiring: &Wiring) -> Result<Option<String>> {
    let mut switched = wiring.clone();
    let is_direct = |link: &mut Link| link.from.max(link.to) < wiring.gpus();
    let direct = Vec::from_iter(switched.links.extract_if(.., is_direct));
    let (whole, switched) = (Topology::new(wiring.clone())?, Topology::new(switched)?);
    Ok(direct.into_iter().find_map(|Link { from, to, .. }| {
        let (fast, slow) = (switched.route(from, to)?.bandwidth, whole.route(from, to)?.bandwidth);
        (fast > 1.5 * slow).then(|| format!(
            "GPU {from} sends to GPU {to} over their direct link, as hardware does. It carries {slow} \
             GB/s, and the switches between them {fast} GB/s. Leave the link out to use those."
        ))
    }))
}

/// Everything that counts the nodes must agree.
fn count_copies(machines: &[Machine], options: &Options) -> Result<usize> {
    options.check_nvlink_domain()?;
    let (hosts, listed) = (options.hosts.len(), machines.iter().map(Machine::nodes).sum::<usize>());
    let by_hosts = match machines.len() {
        _ if hosts == 0 => None,
        _ if listed == machines.len() => Some(hosts),
        1 if hosts.is_multiple_of(listed) => Some(hosts / listed),
        several if hosts == listed => Some(several),
        _ => bail!("--hosts counts {hosts} nodes, but the topology comes in sets of {listed}"),
    };
    let several = |count: usize| (count > 1).then_some(count);
    let counts = [
        ("--nodes", options.nodes),
        ("--hosts", by_hosts),
        ("--gpus", several(options.gpus.len())),
        ("the list of topologies", several(machines.len())),
    ];
    let mut counts = counts.into_iter().filter_map(|(source, count)| Some((source, count?)));
    let (source, count) = counts.next().unwrap_or(("", 1));
    if let Some((other, other_count)) = counts.find(|&(_, other_count)| other_count != count) {
        bail!("{source} counts {count} nodes, but {other} counts {other_count}");
    }
    if !(1..=MAX_RANKS).contains(&count) {
        bail!("there must be 1 to {MAX_RANKS} nodes, not {count}");
    }
    let mut links = machines.iter().filter(|it| it.nodes() > 1).flat_map(|it| &it.wiring.links);
    if count > 1 && links.any(|link| link.kind == LinkKind::Network) {
        bail!(
            "the topology already has several nodes on a network, so {source} cannot make more; \
             to carry its calibration to other nodes, give it as --calibration"
        );
    }
    if source == "--gpus" && machines.len() == 1 && listed > 1 {
        bail!("the topology has {listed} nodes, whose GPUs --gpus counts through in one list");
    }
    let parts = |Machine { wiring, .. }: &Machine| {
        let caps = wiring.shared_caps.iter().map(|cap| cap.sources.len() + cap.destinations.len());
        wiring.vertices() + wiring.links.len() + wiring.barred.len() + caps.sum::<usize>()
    };
    let nodes = || machines.iter().cycle().take(count);
    let gpus: usize = match options.gpus.len() {
        0 => nodes().map(|machine| machine.wiring.gpus()).sum(),
        _ => options.gpus.iter().cycle().take(count).map(Vec::len).sum(),
    };
    if gpus > MAX_RANKS {
        bail!("the topology has {gpus} GPUs, and the limit is {MAX_RANKS}");
    }
    if nodes().map(parts).sum::<usize>() > MAX_PARTS {
        bail!("{count} such nodes have more than {MAX_PARTS} links and switches");
    }
    Ok(count)
}

pub(super) fn give_each_gpu_a_nic(node: &mut Machine, options: &Options) {
    if node.nic_per_gpu.is_none() {
        let text = "The topology lists no NIC, so each GPU gets its own; to change that, edit the \
                    file that `collsynth topology --output` writes.";
        node.assume(None, text);
    }
    let bandwidth = node.assumed_nic_bandwidth(options);
    // A card has one slot for its peers and for the network.
    let is_card =
        matches!(Interconnect::of(&node.wiring), Interconnect::Pcie | Interconnect::Bridged);
    for gpu in 0..node.wiring.gpus() {
        let is_slot = |link: &&Link| {
            let far_end = node.wiring.switch_kind(link.to);
            link.from == gpu && matches!(far_end, Some(SwitchKind::Pcie | SwitchKind::Cpu))
        };
        let slot = node.wiring.links.iter().find(is_slot).filter(|_| is_card);
        node.attach_nic(slot.map_or(gpu, |slot| slot.to), bandwidth);
    }
    node.nics = node.ports.len();
}

/// All machines side by side, and the ports of each node. Those of one domain have their first
/// NVSwitch in common, and their second, and so on.
fn concatenate(
    nodes: &[Machine],
    first_nodes: &[usize],
    domains: &[usize],
) -> (Machine, Vec<Vec<Port>>) {
    let generations = nodes.iter().map(|node| node.wiring.generation);
    let generation = generations.clone().min().unwrap_or_default();
    let calibration = nodes[0].wiring.calibration;
    let fabrics = nodes.iter().map(|node| node.wiring.fabric);
    let fabric = fabrics.max_by_key(|&fabric| fabric as u8).unwrap_or_default();
    let no_peer_access = nodes.iter().any(|node| node.wiring.no_peer_access);
    let whole = Wiring { generation, fabric, no_peer_access, calibration, ..Wiring::default() };
    let mut cluster = Machine::new(Origin::Spelled, whole);
    if generations.unique().count() > 1 {
        cluster.warnings.push(format!(
            "The nodes have GPUs of different generations; all are priced as {generation:?}."
        ));
    }
    if nodes.iter().any(|node| node.wiring.calibration != calibration) {
        let warning = "The nodes are calibrated differently; all are priced as the first.";
        cluster.warnings.push(warning.into());
    }
    for (node, first) in nodes.iter().zip(first_nodes) {
        cluster.wiring.node_of_gpu.extend(node.wiring.node_of_gpu.iter().map(|own| first + own));
    }
    let mut first_gpu = 0;
    let mut ports = vec![Vec::new(); first_nodes[nodes.len()]];
    let mut shared = HashMap::new();
    for (number, node) in nodes.iter().enumerate() {
        let gpus = node.wiring.gpus();
        let mut places = (first_gpu..first_gpu + gpus).collect_vec();
        let mut nvswitches = 0;
        for &kind in &node.wiring.switches {
            let mut add = || cluster.wiring.add_switch(kind);
            places.push(if kind == SwitchKind::Nvswitch {
                nvswitches += 1;
                *shared.entry((domains[number], nvswitches)).or_insert_with(add)
            } else {
                add()
            });
        }
        copy_links(&node.wiring, &mut cluster.wiring, |vertex| Some(places[vertex]));
        for port in &node.ports {
            ports[first_nodes[number] + port.node]
                .push(Port { nic: places[port.nic], ..port.clone() });
        }
        cluster.nics += node.nics;
        let prefixed = |text: &String| format!("{}{text}", node.prefix);
        node.assumptions.iter().for_each(|said| cluster.assume(said.about, prefixed(&said.text)));
        cluster.warnings.extend(node.warnings.iter().map(prefixed));
        first_gpu += gpus;
    }
    (cluster, ports)
}
