//! Slurm's `topology.conf`: switches in a tree, or nodes in blocks.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::iter::zip;

use itertools::Itertools;

use super::hostlist::{MAX_NAMES, parse_hosts};
use crate::error::{Error, Result, bail, quoted};
use collsynth_formats::input::plain;

/// Real networks have two to four.
const MAX_LEVELS: usize = 16;

/// The switches of a cluster, and the nodes under them.
#[derive(Clone, Debug)]
pub struct SlurmNetwork {
    /// Every switch comes after its children.
    pub(super) switches: Vec<Switch>,
    /// In the file's order, each once.
    pub(super) hosts: Vec<String>,
    /// The switches that list each host. The first one counts.
    pub(super) switches_of: HashMap<String, Vec<usize>>,
    pub(super) has_blocks: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Switch {
    pub name: String,
    pub hosts: usize,
    pub children: Vec<usize>,
    /// 0 for a leaf.
    pub level: usize,
}

/// One `SwitchName=` or `BlockName=` line.
#[derive(Default)]
struct Record {
    line: usize,
    name: String,
    is_block: bool,
    hosts: Vec<String>,
    children: Vec<String>,
}

pub(crate) fn is_slurm(text: &str) -> bool {
    text.lines().any(starts_record)
}

fn starts_record(line: &str) -> bool {
    let key = line.split_once('=').map(|(key, _)| key.trim());
    key.is_some_and(|key| {
        key.eq_ignore_ascii_case("switchname") || key.eq_ignore_ascii_case("blockname")
    })
}

impl SlurmNetwork {
    /// Reads `topology.conf`, or the output of `scontrol show topology`.
    pub fn parse(text: &str) -> Result<Self> {
        let records = records(&plain(text)?)?;
        let levels = levels(&records)?;
        let has_blocks = records.iter().any(|record| record.is_block);
        let records = zip(levels, records).sorted_by_key(|&(level, _)| level).collect_vec();
        let place: HashMap<_, _> = records.iter().map(|(_, it)| it.name.clone()).zip(0..).collect();
        let (switches, hosts) = (Vec::new(), Vec::new());
        let mut network = Self { switches, hosts, switches_of: HashMap::new(), has_blocks };
        for (index, (level, Record { name, hosts, children, .. })) in (0..).zip(records) {
            let children = children.iter().map(|child| place[child]).unique().collect();
            let mut switch = Switch { name, hosts: 0, children, level };
            for host in hosts {
                match network.switches_of.entry(host) {
                    // `scontrol` lists a node again under each switch above its own.
                    Entry::Occupied(_) if switch.level > 0 => {}
                    Entry::Occupied(mut listed) => listed.get_mut().push(index),
                    Entry::Vacant(new) => {
                        network.hosts.push(new.key().clone());
                        new.insert(vec![index]);
                        switch.hosts += 1;
                    }
                }
            }
            network.switches.push(switch);
        }
        if network.hosts.is_empty() {
            bail!("no `SwitchName=` or `BlockName=` line lists any `Nodes=`");
        }
        Ok(network)
    }

    /// Such as "5 switches and 79 nodes".
    pub fn summary(&self) -> String {
        let noun = if self.has_blocks { "blocks" } else { "switches" };
        format!("{} {noun} and {} nodes", self.switches.len(), self.hosts.len())
    }
}

fn records(text: &str) -> Result<Vec<Record>> {
    let mut records = Vec::new();
    let mut names = 0;
    let mut lines =
        (1..).zip(text.lines().map(|line| line.split('#').next().unwrap_or(line).trim()));
    while let Some((number, first)) = lines.next() {
        let mut line = first.to_owned();
        while line.ends_with('\\') {
            line.pop();
            line += lines.next().map_or("", |(_, next)| next);
        }
        if starts_record(&line) {
            let record = record(number, &line).map_err(|error| error.on_line(number))?;
            names += 1 + record.hosts.len() + record.children.len();
            if names > 4 * MAX_NAMES {
                let message = format!("the file lists more than {} names", 4 * MAX_NAMES);
                return Err(Error::at(number, message));
            }
            records.push(record);
        } else if is_damaged_record(&line.to_lowercase()) {
            let message = format!("{} is not a `SwitchName=` or `BlockName=` line", quoted(&line));
            return Err(Error::at(number, message));
        }
    }
    Ok(records)
}

/// Other lines are prompts, titles, or settings such as `BlockSizes` that do not affect the wiring.
fn is_damaged_record(line: &str) -> bool {
    line.starts_with("include ") || line.contains("nodes=") || line.contains("switches=")
}

fn record(line: usize, text: &str) -> Result<Record> {
    let text = text.split('=').map(str::trim).join("=");
    let mut record = Record { line, ..Record::default() };
    for field in text.split_whitespace() {
        let Some((key, value)) = field.split_once('=') else {
            bail!("{} is not of the form Key=value", quoted(field));
        };
        let value = value.trim_matches('"');
        let list = |old: &[String]| match value {
            _ if !old.is_empty() => bail!("{} is given twice", quoted(key)),
            "" | "(null)" => Ok(Vec::new()),
            _ => parse_hosts(value),
        };
        match &*key.to_lowercase() {
            key @ ("switchname" | "blockname") if record.name.is_empty() => {
                (record.name, record.is_block) = (value.to_owned(), key == "blockname");
            }
            "nodes" => record.hosts = list(&record.hosts)?,
            "switches" => record.children = list(&record.children)?,
            "linkspeed" | "level" | "blockindex" | "blocksize" => {}
            _ => bail!("the key {} is not expected here", quoted(key)),
        }
    }
    if record.name.is_empty() {
        bail!("the switch or block has no name");
    }
    Ok(record)
}

/// How far each switch stands above the leaves.
fn levels(records: &[Record]) -> Result<Vec<usize>> {
    let mut index = HashMap::new();
    for (at, record) in records.iter().enumerate() {
        if index.insert(&record.name, at).is_some() {
            let message = format!("{} is defined twice", quoted(&record.name));
            return Err(Error::at(record.line, message));
        }
    }
    let mut edges = Vec::new();
    for (parent, record) in records.iter().enumerate() {
        for child in &record.children {
            let undefined =
                || Error::at(record.line, format!("the switch {} is not defined", quoted(child)));
            edges.push((parent, *index.get(child).ok_or_else(undefined)?));
        }
    }
    let mut levels = vec![0; records.len()];
    let mut settled = false;
    while !settled {
        settled = true;
        for &(parent, child) in &edges {
            if levels[parent] <= levels[child] {
                (levels[parent], settled) = (levels[child] + 1, false);
            }
            if levels[parent] >= MAX_LEVELS {
                let name = quoted(&records[parent].name);
                let message = format!(
                    "the switches under {name} form a loop, or more than {MAX_LEVELS} levels"
                );
                return Err(Error::at(records[parent].line, message));
            }
        }
    }
    Ok(levels)
}
