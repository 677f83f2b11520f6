//! Topologies by name, and from the files that users have.
//!
//! Each reader makes a `Machine`. `cluster` then applies the options that all of them share.
//!
//! Internal to collsynth: this interface may change in any release.

mod built_in;
mod cluster;
mod condition;
mod domains;
mod file;
mod gpu_model;
mod json;
mod machine;
mod network;
mod nics;
mod nodes;
mod options;
mod peer_access;
mod picking;
mod plausible;
mod probed;
mod prune;
mod taccl;

use std::io::ErrorKind;
use std::path::Path;

use collsynth_model::{Calibration, LinkKind, Topology, Wiring};
use itertools::Itertools;

use collsynth_formats::error;
pub use collsynth_formats::error::Error;
pub use collsynth_formats::input::read_description as read_text;
pub use condition::{Condition, Part, Problem};
use error::{Result, bail, quoted};
pub use gpu_model::GpuModel;
pub use json::{write_calibration, write_json};
pub use machine::Interconnect;
use machine::{Machine, Origin};
pub use network::{Network, SlurmNetwork, fold_hosts, parse_hosts};
pub use nodes::{ClusterNetwork, Member, Node, number_domains};
pub use options::{
    Nvlink, Options, parse_bandwidth, parse_gpus, parse_lists, parse_pair, parse_ratio,
};
pub use probed::clique::local_clique;
pub use prune::subset;

/// A topology, and what its user should know about how it was understood.
#[derive(Clone, Debug)]
pub struct Loaded {
    pub topology: Topology,
    /// Of the first node, before any GPUs were picked.
    pub interconnect: Interconnect,
    /// The NICs that the nodes have. The topology holds only those that transfers use.
    pub nics: usize,
    whole_node: Option<Machine>,
    /// For each rank, its GPU's number before `gpus` picked among them, counted through all nodes.
    pub gpu_numbers: Vec<usize>,
    /// For a file of msccl-tools, the GB/s of one of its units.
    pub link_unit: Option<f64>,
    /// Of a single tray: how many such share their NVLink switches.
    pub usual_domain: Option<usize>,
    /// Whole sentences, each naming the flag that overrides it.
    pub assumptions: Vec<String>,
    pub warnings: Vec<String>,
}

impl Loaded {
    pub fn calibrated(mut self, calibration: Calibration) -> Result<Self> {
        self.topology = Topology::new(Wiring { calibration, ..self.topology.wiring().clone() })?;
        self.whole_node.iter_mut().for_each(|node| node.wiring.calibration = calibration);
        Ok(self)
    }

    /// Our own file, from which the same topology is read. That of one node keeps its NICs.
    pub fn to_json(&self) -> String {
        json::write_machine(self.whole_node.as_ref().unwrap_or(&Machine {
            usual_domain: self.usual_domain,
            ..Machine::new(Origin::Spelled, self.topology.wiring().clone())
        }))
    }
}

/// A built-in topology, such as `dgx1` or `torus:8x8`.
pub fn named(name: &str) -> Result<Topology> {
    Ok(named_with(name, &Options::default())?.topology)
}

/// A built-in topology. This never touches the file system.
pub fn named_with(name: &str, options: &Options) -> Result<Loaded> {
    finish(vec![named_machine(name, options)?], options)
}

fn named_machine(name: &str, options: &Options) -> Result<Machine> {
    let unknown = || format!("unknown topology {}: choose {}", quoted(name), built_in::NAMES);
    built_in::machine(name, options).ok_or_else(|| Error::new(unknown()))?
}

/// The content of a file in any of the formats. This never touches the file system.
pub fn parse(text: &str, options: &Options) -> Result<Loaded> {
    finish(vec![file::machine(text, options)?], options)
}

/// A built-in name, `local` for this machine, `-` for stdin, or else a file.
pub fn load(name_or_path: &str, options: &Options) -> Result<Loaded> {
    load_nodes(&[name_or_path], options)
}

/// Like [`load`], with a name or file for each node if there are several.
pub fn load_nodes(sources: &[impl AsRef<str>], options: &Options) -> Result<Loaded> {
    let sources = sources.iter().map(AsRef::as_ref);
    let mut machines: Vec<Machine> =
        sources.clone().map(|source| load_machine(source, options)).try_collect()?;
    if !sources.clone().all_equal() {
        for (machine, source) in machines.iter_mut().zip(sources) {
            machine.prefix = format!("{source}: ");
        }
    }
    finish(machines, options)
}

/// The calibration in the content of a file. This never touches the file system.
pub fn parse_calibration(text: &str) -> Result<Calibration> {
    file::calibration(text)
}

/// The figures of all these files. Where two have the same figure, the later one counts.
pub fn load_calibrations(paths: &[String]) -> Result<Option<Calibration>> {
    let load = |path: &String| {
        let text = read_text(path).map_err(|error| Error::new(error.to_string()));
        text.and_then(|text| parse_calibration(&text)).map_err(|error| error.in_file(path))
    };
    paths.iter().map(load).process_results(|all| all.reduce(|earlier, later| later.or(earlier)))
}

/// `flat`, `rails`, or else the path of Slurm's `topology.conf` or `topology.yaml`. `PATH:NAME`
/// takes one of the latter's topologies.
pub fn load_network(name_or_path: &str) -> Result<Network> {
    match &*name_or_path.to_lowercase() {
        "flat" => return Ok(Network::Flat),
        "rails" | "rail" => return Ok(Network::Rails),
        _ => {}
    }
    let named = name_or_path.rsplit_once(':').filter(|_| !Path::new(name_or_path).exists());
    let (path, name) = named.map_or((name_or_path, None), |(path, name)| (path, Some(name)));
    let read = || {
        let expected = "`flat`, `rails` or a readable Slurm topology.conf or topology.yaml";
        let text =
            read_text(path).map_err(|error| Error::new(format!("not {expected}: {error}")))?;
        let network = SlurmNetwork::parse(&text)?;
        if let Some(name) = name { network.only(name) } else { Ok(network) }
    };
    read().map(Network::Slurm).map_err(|error| error.in_file(path))
}

fn load_machine(source: &str, options: &Options) -> Result<Machine> {
    if let Some(machine) = built_in::machine(source, options) {
        return machine;
    }
    if source == "local" {
        return probed::nvml::read(options);
    }
    let name = if source == "-" { "stdin" } else { source };
    match read_text(source) {
        Ok(text) => file::machine(&text, options).map_err(|error| error.in_file(name)),
        Err(error) if error.kind() == ErrorKind::NotFound => bail!(
            "`{source}` is neither a file nor a known topology: choose local, {}",
            built_in::NAMES
        ),
        Err(error) => Err(Error::new(error.to_string()).in_file(name)),
    }
}

fn finish(mut machines: Vec<Machine>, options: &Options) -> Result<Loaded> {
    if machines.is_empty() {
        bail!("no topology is given");
    }
    let as_read = machines[0].clone();
    for machine in &mut machines {
        nics::number_rails(machine);
        nics::choose(machine);
    }
    let mut loaded = cluster::assemble(&machines, None, options)?;
    if loaded.topology.nodes() == 1 {
        loaded.whole_node = cluster::whole_node(
            if options.gpus.is_empty() { &as_read } else { &machines[0] },
            options,
        )?;
    }
    let any = |origin| machines.iter().any(|machine| machine.origin == origin);
    let copied = loaded.topology.nodes() > machines[0].nodes();
    let has = |kind| loaded.topology.wiring().links.iter().any(|link| link.kind == kind);
    let (has_pcie, has_network) = (has(LinkKind::Pcie), has(LinkKind::Network));
    let has_sockets = any(Origin::Probed) && has(LinkKind::Socket);
    let could_share = copied && machines.iter().any(Machine::is_on_nvswitch);
    // Slurm's blocks also tell the domains.
    let places_nodes = has_network || matches!(options.network, Network::Slurm(_));
    let counts_links = any(Origin::Probed) || any(Origin::Counted);
    let flags = [
        ("--gpu-model", options.gpu_model.is_some(), any(Origin::Probed)),
        ("--nvlink", options.nvlink.is_some(), any(Origin::Probed)),
        ("--pcie-bandwidth", options.pcie_bandwidth.is_some(), any(Origin::Probed) && has_pcie),
        ("--link-bandwidth", options.link_bandwidth.is_some(), counts_links),
        ("--cost-chunk", options.cost_chunk.is_some(), any(Origin::Priced)),
        ("--cost-scale", options.cost_scale.is_some(), any(Origin::Priced)),
        (
            "--nic-bandwidth",
            options.nic_bandwidth.is_some(),
            copied && has_network || loaded.whole_node.is_some(),
        ),
        ("--socket-bandwidth", options.socket_bandwidth.is_some(), has_sockets),
        ("--peer-access", options.peer_access.is_some(), has_pcie),
        ("--nvlink-domain", options.nvlink_domain.is_some(), could_share),
        ("--fabric", options.fabric.is_some(), has_network),
        ("--network", !matches!(options.network, Network::Flat), copied && places_nodes),
    ];
    for (flag, ..) in flags.into_iter().filter(|&(_, given, applies)| given && !applies) {
        loaded.warnings.push(format!("{flag} has no effect on this topology."));
    }
    Ok(loaded)
}
