//! What Slurm knows of a cluster's network: switches in a tree, or nodes in blocks or rings.

mod conf;
mod layout;
mod yaml;

use std::sync::Arc;

use collsynth_formats::input::plain;
use itertools::Itertools;

pub(crate) use layout::{Kind, Layout};

use crate::error::{Result, bail, quoted};

/// The one layout of `topology.conf`, or those of `topology.yaml`.
#[derive(Clone, Debug)]
pub struct SlurmNetwork {
    /// At least one, and the preferred one first.
    layouts: Arc<[Layout]>,
}

pub(crate) fn is_slurm(text: &str) -> bool {
    conf::is_conf(text) || yaml::is_yaml(text)
}

impl SlurmNetwork {
    /// Reads `topology.conf`, `topology.yaml`, or the output of `scontrol show topology`.
    pub fn parse(text: &str) -> Result<Self> {
        let text = plain(text)?;
        let is_yaml = !conf::is_conf(&text) && yaml::is_yaml(&text);
        let mut layouts = if is_yaml { yaml::read(&text)? } else { vec![conf::read(&text)?] };
        layouts.retain(|layout| !layout.hosts.is_empty());
        match (layouts.is_empty(), is_yaml) {
            (false, _) => Ok(Self { layouts: layouts.into() }),
            (true, true) => {
                bail!("no topology of the file lists any `nodes`; if it is flat, use --nodes alone")
            }
            (true, false) => bail!(
                "this is not Slurm's topology.yaml, and no `SwitchName=`, `BlockName=` or \
                 `RingName=` line lists any `Nodes=`"
            ),
        }
    }

    /// Only the topology of `topology.yaml` that has this name.
    pub fn only(mut self, name: &str) -> Result<Self> {
        let names = self.layouts.iter().filter_map(|layout| layout.name.as_deref());
        let names = names.map(quoted).join(", ");
        self.layouts =
            self.layouts.iter().filter(|it| it.name.as_deref() == Some(name)).cloned().collect();
        if self.layouts.is_empty() {
            let known = if names.is_empty() { "it names none" } else { &format!("choose {names}") };
            bail!("the file has no topology {} that lists nodes: {known}", quoted(name));
        }
        Ok(self)
    }

    /// Such as "5 switches and 79 nodes".
    pub fn summary(&self) -> String {
        self.layouts[0].summary()
    }

    /// The job's nodes: those that are named, or else the first `count`.
    pub(crate) fn job<'a>(&'a self, named: &'a [String], count: usize) -> Result<Job<'a>> {
        if let Some(twice) = named.iter().duplicates().next() {
            bail!("--hosts names {} twice", quoted(twice));
        }
        let hosts = match self.layouts[0].hosts.get(..count) {
            _ if !named.is_empty() => named,
            Some(first) => first,
            None => bail!("the network has only {}", self.summary()),
        };
        let lacks = |layout: &Layout| hosts.iter().find(|&host| layout.leaf_of(host).is_none());
        let mut fitting = self.layouts.iter().filter(|layout| lacks(layout).is_none());
        let Some(layout) = fitting.clone().next() else {
            let first = &self.layouts[0];
            let (host, example) = (lacks(first).unwrap_or(&hosts[0]), &first.hosts[0]);
            bail!("the network has no node {}; its first one is {}", quoted(host), quoted(example));
        };
        let blocks = fitting.find(|layout| layout.kind == Kind::Blocks);
        Ok(Job { hosts, layout, blocks, is_one_of_several: self.layouts.len() > 1 })
    }
}

/// A job's place in the network.
pub(crate) struct Job<'a> {
    /// In rank order.
    pub hosts: &'a [String],
    /// The first that has all the job's nodes.
    pub layout: &'a Layout,
    /// The first such layout of blocks, which may stand beside a tree.
    pub blocks: Option<&'a Layout>,
    pub is_one_of_several: bool,
}
