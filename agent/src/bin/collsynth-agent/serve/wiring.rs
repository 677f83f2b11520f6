//! This node's topology, as the server takes it.

use anyhow::Context;
use collsynth_client::v1;
use collsynth_client::v1::topology_source::Source;
use collsynth_topology as topology;
use collsynth_topology::{Node, Options};

#[derive(clap::Args)]
#[group(id = "wiring")]
#[command(next_help_heading = "Topology")]
pub struct Arguments {
    /// A name such as dgx-h100, a file such as the output of `nvidia-smi topo -m`, or `local`
    #[arg(short, long, env = "COLLSYNTH_TOPOLOGY", default_value = "local")]
    topology: String,
    /// A link that must not be used, such as 3-7
    #[arg(long, value_name = "A-B", value_delimiter = ',', value_parser = topology::parse_pair)]
    without_link: Vec<(usize, usize)>,
    /// The GPUs' model, such as a100, where the file does not tell
    #[arg(long, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// Of every NIC, such as 400Gb/s
    #[arg(long, value_name = "RATE")]
    nic_bandwidth: Option<String>,
    /// Of the link between two CPU sockets, such as 40GB/s
    #[arg(long, value_name = "RATE")]
    socket_bandwidth: Option<String>,
    /// Whether GPUs can write to each other over PCIe
    #[arg(long, value_name = "yes|no", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    peer_access: Option<bool>,
    /// The kind of network, which sets the cost of a message. InfiniBand unless told
    #[arg(long, value_name = "infiniband|roce|efa|slingshot|tcp")]
    fabric: Option<String>,
    /// Measured figures, from `collsynth calibrate -o` or `collsynth-agent selftest -o`. Repeat it
    /// for both
    #[arg(long, value_name = "FILE")]
    calibration: Vec<String>,
    /// The most nodes that share their NVLink switches. 1 means that NVLink stops at this node
    #[arg(long, value_name = "N")]
    nvlink_domain: Option<u32>,
    /// A name for this node's NVLink domain, such as its rack's [default: what NVML tells]
    #[arg(long, value_name = "NAME", env = "COLLSYNTH_NVLINK_CLIQUE", value_parser = parse_clique)]
    nvlink_clique: Option<String>,
}

fn parse_clique(name: &str) -> anyhow::Result<String> {
    anyhow::ensure!((1..=128).contains(&name.len()), "it must have 1 to 128 bytes");
    Ok(name.into())
}

impl Arguments {
    pub fn is_local(&self) -> bool {
        self.topology == "local"
    }

    /// Fails for what the server would refuse.
    pub fn read(&self) -> anyhow::Result<v1::TopologySource> {
        let name = self.topology.as_str();
        let rate =
            |text: &Option<String>| text.as_deref().map(topology::parse_bandwidth).transpose();
        let options = Options {
            without_links: self.without_link.clone(),
            gpu_model: self.gpu_model.as_deref().map(str::parse).transpose()?,
            nic_bandwidth: rate(&self.nic_bandwidth)?,
            socket_bandwidth: rate(&self.socket_bandwidth)?,
            peer_access: self.peer_access,
            fabric: self.fabric.as_deref().map(str::parse).transpose()?,
            nvlink_domain: self.nvlink_domain.map(|nodes| nodes as usize),
            calibration: topology::load_calibrations(&self.calibration)?,
            ..Options::default()
        };
        let whole =
            topology::load(name, &Options { without_links: Vec::new(), ..options.clone() })?;
        let (node, source) = if let Ok(node) = Node::named(name, &options) {
            (node, Source::Name(name.into()))
        } else {
            let text = match name {
                "local" => whole.to_json(),
                path => topology::read_text(path).with_context(|| format!("cannot read {path}"))?,
            };
            (Node::parse(&text, &options)?, Source::Text(text))
        };
        node.pair()?;
        // No name or file tells which rack a node is in.
        let clique = self.nvlink_clique.clone().or_else(topology::local_clique);
        let pair = |&(a, b): &(usize, usize)| v1::GpuPair { a: a as u32, b: b as u32 };
        Ok(v1::TopologySource {
            source: Some(source),
            without_links: self.without_link.iter().map(pair).collect(),
            gpu_model: self.gpu_model.clone().unwrap_or_default(),
            nic_bandwidth: self.nic_bandwidth.clone().unwrap_or_default(),
            socket_bandwidth: self.socket_bandwidth.clone().unwrap_or_default(),
            peer_access: self.peer_access,
            fabric: self.fabric.clone().unwrap_or_default(),
            nvlink_domain: self.nvlink_domain,
            nvlink_clique: clique.unwrap_or_default(),
            calibration: options.calibration.map(topology::write_calibration).unwrap_or_default(),
            ..Default::default()
        })
    }
}
