//! The launchers' flags, and the settings that they make.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use collsynth_runtime::Settings;
use collsynth_topology as topology;

use crate::preload;

const TOPOLOGY: &str = "Topology";

#[derive(clap::Args)]
#[group(id = "launch")]
pub struct Arguments {
    /// Use every plan that gives right results, without timing it against NCCL
    #[arg(long)]
    prefer_plans: bool,
    /// Have each process write a JSON file here, of which calls ran where and why
    #[arg(long, value_name = "DIR")]
    report: Option<PathBuf>,
    /// The most blocks of a GPU that a plan may take [default: 32]
    #[arg(long, value_name = "N")]
    max_blocks: Option<usize>,
    /// The NCCL to use, in place of the one that the command would load
    #[arg(long, value_name = "FILE")]
    nccl: Option<PathBuf>,
    /// This machine: a name such as dgx-h100, or a file such as the output of `nvidia-smi topo -m`
    /// [default: what the driver tells]
    #[arg(short, long, help_heading = TOPOLOGY)]
    topology: Option<String>,
    /// Which of the topology's GPUs this machine has, in the order of nvidia-smi, such as 4-7
    #[arg(long, help_heading = TOPOLOGY, value_name = "LIST")]
    gpus: Option<String>,
    /// A link that must not be used, such as 3-7, in the GPUs' numbers before --gpus
    #[arg(long, help_heading = TOPOLOGY, value_name = "A-B", value_delimiter = ',')]
    #[arg(value_parser = topology::parse_pair)]
    without_link: Option<Vec<(usize, usize)>>,
    /// The GPUs' model, such as a100, where the file does not tell
    #[arg(long, help_heading = TOPOLOGY, value_name = "MODEL")]
    gpu_model: Option<String>,
    /// How the NVLinks are wired, where the file does not tell
    #[arg(long, help_heading = TOPOLOGY, value_name = "switch|mesh|none")]
    nvlink: Option<String>,
    /// Of one NVLink, one link of a named shape, or one msccl-tools unit, such as 25GB/s
    #[arg(long, help_heading = TOPOLOGY, value_name = "RATE")]
    link_bandwidth: Option<String>,
    /// Of every PCIe link, such as 32GB/s
    #[arg(long, help_heading = TOPOLOGY, value_name = "RATE")]
    pcie_bandwidth: Option<String>,
    /// Of the link between two CPU sockets, such as 40GB/s
    #[arg(long, help_heading = TOPOLOGY, value_name = "RATE")]
    socket_bandwidth: Option<String>,
    /// Of every NIC, such as 400Gb/s
    #[arg(long, help_heading = TOPOLOGY, value_name = "RATE")]
    nic_bandwidth: Option<String>,
    /// The kind of network, which sets the cost of a message. InfiniBand unless told
    #[arg(long, help_heading = TOPOLOGY, value_name = "infiniband|roce|efa|slingshot|tcp")]
    fabric: Option<String>,
    /// Whether GPUs can write to each other over PCIe
    #[arg(long, help_heading = TOPOLOGY, value_name = "yes|no", hide_possible_values = true)]
    #[arg(value_parser = clap::builder::BoolishValueParser::new())]
    peer_access: Option<bool>,
    /// Measured figures, from `collsynth calibrate -o` or `collsynth-agent selftest -o`. Repeat it
    /// for both
    #[arg(long, help_heading = TOPOLOGY, value_name = "FILE")]
    calibration: Vec<String>,
}

impl Arguments {
    /// What no flag sets is as an outer launcher has set it, if there is one.
    pub(crate) fn settings(&self) -> anyhow::Result<Settings> {
        let outer = std::env::var(Settings::VARIABLE).ok();
        let outer: Settings =
            outer.and_then(|json| serde_json::from_str(&json).ok()).unwrap_or_default();
        // The outer launcher's flags of the topology describe no other topology.
        let machine = match &self.topology {
            Some(name) => Settings { topology: topology_for_ranks(name)?, ..Settings::default() },
            None => outer.clone(),
        };
        let calibration = topology::load_calibrations(&self.calibration)?;
        let settings = Settings {
            prefer_plans: self.prefer_plans || outer.prefer_plans,
            report: self.report.as_deref().map(report_folder).transpose()?.or(outer.report),
            max_blocks: self.max_blocks.unwrap_or(outer.max_blocks),
            gpus: self.gpus.as_deref().map(gpus_of_one_node).transpose()?.unwrap_or(machine.gpus),
            without_links: self.without_link.clone().unwrap_or(machine.without_links),
            gpu_model: self.gpu_model.clone().or(machine.gpu_model),
            nvlink: self.nvlink.clone().or(machine.nvlink),
            link_bandwidth: self.link_bandwidth.clone().or(machine.link_bandwidth),
            pcie_bandwidth: self.pcie_bandwidth.clone().or(machine.pcie_bandwidth),
            socket_bandwidth: self.socket_bandwidth.clone().or(machine.socket_bandwidth),
            nic_bandwidth: self.nic_bandwidth.clone().or(machine.nic_bandwidth),
            fabric: self.fabric.clone().or(machine.fabric),
            peer_access: self.peer_access.or(machine.peer_access),
            calibration: calibration.map(topology::write_calibration).or(machine.calibration),
            ..machine
        };
        settings.check().map_err(|why| anyhow!(why))?;
        Ok(settings)
    }

    /// The loader would go on without a file that is no library, and so run another NCCL.
    pub(crate) fn nccl(&self) -> anyhow::Result<Option<PathBuf>> {
        let Some(given) = &self.nccl else { return Ok(None) };
        let (path, mut magic) = (std::path::absolute(given)?, Vec::new());
        let read = File::open(&path).and_then(|file| file.take(4).read_to_end(&mut magic));
        read.with_context(|| format!("--nccl: cannot read {}", given.display()))?;
        ensure!(magic == b"\x7fELF", "--nccl: {} is not a shared library", given.display());
        preload::check_path(&path).context("--nccl")?;
        Ok(Some(path))
    }
}

/// Each rank reads a file again, and may be in another working directory by then.
fn topology_for_ranks(name: &str) -> anyhow::Result<String> {
    if name == "local" || topology::named(name).is_ok() || !Path::new(name).exists() {
        return Ok(name.into());
    }
    ensure!(
        Path::new(name).is_file(),
        "each rank reads the topology, so {name} must be a plain file"
    );
    let path = fs::canonicalize(name)?.into_os_string().into_string();
    path.map_err(|path| anyhow!("the path {} is not UTF-8", path.display()))
}

fn report_folder(given: &Path) -> anyhow::Result<PathBuf> {
    let made = fs::create_dir_all(given).and_then(|()| fs::canonicalize(given));
    made.with_context(|| format!("--report: cannot make the folder {}", given.display()))
}

fn gpus_of_one_node(text: &str) -> anyhow::Result<Vec<usize>> {
    let lists = topology::parse_gpus(text).context("--gpus")?;
    ensure!(lists.len() == 1, "--gpus takes one list, for this machine");
    Ok(lists.concat())
}
