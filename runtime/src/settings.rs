//! What a launcher tells the library inside a job.

use std::path::PathBuf;

use collsynth_model::{JOB_BLOCKS, MOST_BLOCKS, Topology};
use collsynth_topology as topology;
use collsynth_topology::{Node, Options};
use serde::{Deserialize, Serialize};

/// Each field is a flag of `collsynth-agent exec`. Texts are as the user typed them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// A built-in name, an absolute path, or `local`.
    pub topology: String,
    /// Which GPU of the topology each GPU of this machine is, in the order of `nvidia-smi`.
    /// Empty if they have the same numbers.
    pub gpus: Vec<usize>,
    pub without_links: Vec<(usize, usize)>,
    pub gpu_model: Option<String>,
    pub nvlink: Option<String>,
    pub link_bandwidth: Option<String>,
    pub pcie_bandwidth: Option<String>,
    pub socket_bandwidth: Option<String>,
    pub nic_bandwidth: Option<String>,
    pub peer_access: Option<bool>,
    pub fabric: Option<String>,
    /// The content of a calibration file, so that all ranks have the same.
    pub calibration: Option<String>,
    /// Plans are checked, but not timed.
    pub prefer_plans: bool,
    pub max_blocks: usize,
    /// The folder that gets each process's report.
    pub report: Option<PathBuf>,
}

/// A node's wiring, with its NICs, in a form that ranks on other nodes can read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeDescription {
    /// The content of a file. Without one, `flags` names a built-in machine.
    text: Option<String>,
    flags: Settings,
}

impl NodeDescription {
    pub fn of(topology: &Topology) -> Self {
        Self { text: Some(topology::write_json(topology)), flags: Settings::default() }
    }

    pub fn node(&self) -> Result<Node, topology::Error> {
        let options = self.flags.options(Vec::new())?;
        match &self.text {
            Some(text) => Node::parse(text, &options),
            None => Node::named(&self.flags.topology, &options),
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            topology: "local".into(),
            gpus: Vec::new(),
            without_links: Vec::new(),
            gpu_model: None,
            nvlink: None,
            link_bandwidth: None,
            pcie_bandwidth: None,
            socket_bandwidth: None,
            nic_bandwidth: None,
            peer_access: None,
            fabric: None,
            calibration: None,
            prefer_plans: false,
            max_blocks: JOB_BLOCKS,
            report: None,
        }
    }
}

impl Settings {
    /// Holds the settings, as JSON.
    pub const VARIABLE: &str = "COLLSYNTH_SETTINGS";

    /// Refuses a mistake before the job starts. This machine itself is not read: a job on one that
    /// cannot be read still runs, on NCCL.
    pub fn check(&self) -> Result<(), String> {
        if !(1..=MOST_BLOCKS).contains(&self.max_blocks) {
            return Err(format!("--max-blocks must be from 1 to {MOST_BLOCKS}"));
        }
        let options = self.options(self.gpus.clone()).map_err(|error| error.to_string())?;
        match &*self.topology {
            "local" => Ok(()),
            "-" => Err("a job's ranks cannot read the topology from stdin: give a file".into()),
            name => topology::load(name, &options).map(drop).map_err(|error| error.to_string()),
        }
    }

    /// The number in the topology of one of this machine's GPUs.
    pub fn in_topology(&self, gpu: usize) -> Result<usize, String> {
        match self.gpus.get(gpu) {
            None if self.gpus.is_empty() => Ok(gpu),
            None => Err(format!("the job uses GPU {gpu}, but --gpus lists {}", self.gpus.len())),
            Some(&listed) => Ok(listed),
        }
    }

    /// The wiring of these GPUs of this machine, in this order.
    pub fn wiring(&self, gpus: &[usize]) -> Result<Topology, String> {
        let gpus = gpus.iter().map(|&gpu| self.in_topology(gpu)).collect::<Result<_, _>>()?;
        let loaded =
            self.options(gpus).and_then(|options| topology::load(&self.topology, &options));
        Ok(loaded.map_err(|error| error.to_string())?.topology)
    }

    /// Nodes that are alike give the same.
    pub fn describe(&self) -> Result<NodeDescription, Box<dyn std::error::Error>> {
        let whole = Options { without_links: Vec::new(), ..self.options(Vec::new())? };
        let text = match &*self.topology {
            "local" => Some(topology::load("local", &whole)?.to_json()),
            name if topology::named_with(name, &whole).is_ok() => None,
            path => Some(topology::read_text(path)?),
        };
        let topology = if text.is_some() { String::new() } else { self.topology.clone() };
        let flags = Self { topology, gpus: Vec::new(), report: None, ..self.clone() };
        Ok(NodeDescription { text, flags })
    }

    fn options(&self, gpus: Vec<usize>) -> Result<Options, topology::Error> {
        let rate =
            |text: &Option<String>| text.as_deref().map(topology::parse_bandwidth).transpose();
        Ok(Options {
            gpus: if gpus.is_empty() { Vec::new() } else { vec![gpus] },
            without_links: self.without_links.clone(),
            gpu_model: self.gpu_model.as_deref().map(str::parse).transpose()?,
            nvlink: self.nvlink.as_deref().map(str::parse).transpose()?,
            link_bandwidth: rate(&self.link_bandwidth)?,
            pcie_bandwidth: rate(&self.pcie_bandwidth)?,
            socket_bandwidth: rate(&self.socket_bandwidth)?,
            nic_bandwidth: rate(&self.nic_bandwidth)?,
            peer_access: self.peer_access,
            fabric: self.fabric.as_deref().map(str::parse).transpose()?,
            calibration: self
                .calibration
                .as_deref()
                .map(topology::parse_calibration)
                .transpose()?,
            ..Options::default()
        })
    }
}
