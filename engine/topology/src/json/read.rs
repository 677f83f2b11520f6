//! Reads our topology file.

use std::collections::{BTreeSet, HashMap};
use std::num::NonZeroUsize;

use collsynth_model::{
    Fabric, Link, LinkKind, MAX_RANKS, SharedCap, SwitchKind, Topology, Vertex, Wiring,
};
use itertools::Itertools;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{GENERATIONS, LINK_KINDS, SWITCH_KINDS, calibration, implied_kind};
use crate::error::{Error, Result, bail, quoted};
use crate::machine::{Machine, Origin};
use crate::options::number_and_unit;
use crate::{Options, parse_bandwidth};

/// The entries of lists stay text at first, so that a fault in one can name its line.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `gpus` and `links`")]
struct File<'a> {
    gpus: usize,
    generation: Option<String>,
    fabric: Option<String>,
    peer_access: Option<bool>,
    nvlink_domain: Option<NonZeroUsize>,
    one_nvlink: Option<Value>,
    #[serde(default)]
    lost_gpus: BTreeSet<usize>,
    #[serde(default)]
    idle_links: bool,
    node_of_gpu: Option<Vec<usize>>,
    #[serde(default, borrow)]
    switches: Vec<&'a RawValue>,
    #[serde(default, borrow)]
    links: Vec<&'a RawValue>,
    #[serde(default, borrow)]
    shared: Vec<&'a RawValue>,
    #[serde(default)]
    barred: Vec<(usize, usize)>,
    #[serde(default)]
    calibration: calibration::Entry,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `name` and `kind`")]
struct SwitchEntry {
    name: String,
    kind: String,
    device: Option<String>,
    bandwidth: Option<Value>,
    down: Option<bool>,
}

/// What a file says about one NIC.
struct Nic {
    vertex: Vertex,
    device: Option<String>,
    bandwidth: Option<f64>,
    is_down: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `between` and `bandwidth`")]
struct LinkEntry {
    between: Option<Vec<Value>>,
    from: Option<Value>,
    to: Option<Value>,
    bandwidth: Value,
    latency: Option<Value>,
    kind: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with `from`, `to` and `bandwidth`")]
struct SharedEntry {
    from: Vec<usize>,
    to: Vec<usize>,
    bandwidth: Value,
}

pub(crate) fn read(text: &str, options: &Options) -> Result<Machine> {
    let file: File = serde_json::from_str(text)?;
    let mut wiring = gpus_of(&file)?;
    let (mut names, mut nics) = (HashMap::new(), Vec::new());
    for_each(text, &file.switches, |SwitchEntry { name, kind, device, bandwidth, down }| {
        let kind = choose("kind of switch", &kind, &SWITCH_KINDS)?;
        let vertex = wiring.add_switch(kind);
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "_-+.".contains(c);
        if let Some(odd) = device.as_ref().filter(|it| it.len() > 128 || !it.chars().all(is_plain))
        {
            bail!("{} is not the name of a device, such as mlx5_3", quoted(odd));
        }
        if kind == SwitchKind::Nic {
            let bandwidth = bandwidth.map(|it| parse_bandwidth(&as_text(&it))).transpose()?;
            nics.push(Nic { vertex, device, bandwidth, is_down: down == Some(true) });
        } else if device.is_some() || bandwidth.is_some() || down.is_some() {
            bail!("only a switch of the kind `nic` takes `device`, `bandwidth` or `down`");
        }
        let twice = Error::new(format!("two switches are called {}", quoted(&name)));
        names.insert(name, vertex).map_or(Ok(()), |_| Err(twice))
    })?;
    let mut listed = HashMap::new();
    for_each(text, &file.links, |entry: LinkEntry| {
        let links = entry.links(&wiring, &names)?;
        let form = (links[0].from, links.len());
        if links.iter().any(|it| *listed.entry((it.from, it.to, it.kind)).or_insert(form) != form) {
            bail!(
                "this link is already listed in another form; `between` makes both directions, \
                 and parallel links add up if they are written alike"
            );
        }
        wiring.links.extend(links);
        Ok(())
    })?;
    for_each(text, &file.shared, |SharedEntry { from, to, bandwidth }| {
        from.iter().chain(&to).try_for_each(|&gpu| check_gpu(&wiring, gpu).map(drop))?;
        let bandwidth = parse_bandwidth(&as_text(&bandwidth))?;
        wiring.shared_caps.push(SharedCap { sources: from, destinations: to, bandwidth });
        Ok(())
    })?;
    let mut machine = Machine::new(Origin::Spelled, Topology::new(wiring)?.wiring().clone());
    machine.has_real_generation = file.generation.is_some();
    machine.usual_domain = file.nvlink_domain.map(usize::from);
    machine.one_nvlink = file.one_nvlink.map(|it| parse_bandwidth(&as_text(&it))).transpose()?;
    machine.has_idle_links = file.idle_links;
    machine.lost_gpus =
        file.lost_gpus.iter().map(|&gpu| check_gpu(&machine.wiring, gpu)).try_collect()?;
    if machine.working_gpus().is_empty() {
        bail!("`lost_gpus` leaves no GPU");
    }
    find_ports(&mut machine, nics, options)?;
    Ok(machine)
}

fn gpus_of(file: &File) -> Result<Wiring> {
    if !(1..=MAX_RANKS).contains(&file.gpus) {
        bail!("`gpus` is {}; it must be from 1 to {MAX_RANKS}", file.gpus);
    }
    let node_of_gpu = file.node_of_gpu.clone().unwrap_or_else(|| vec![0; file.gpus]);
    if node_of_gpu.len() != file.gpus {
        bail!("`node_of_gpu` has {} entries for {} GPUs", node_of_gpu.len(), file.gpus);
    }
    let generation = file.generation.as_ref().map(|name| choose("generation", name, &GENERATIONS));
    let generation = generation.transpose()?.unwrap_or_default();
    let calibration = file.calibration.read()?;
    let fabric = file.fabric.as_deref().map(str::parse::<Fabric>).transpose();
    let fabric = fabric.map_err(|error| Error::new(error.to_string()))?.unwrap_or_default();
    let no_peer_access = file.peer_access == Some(false);
    let barred = file.barred.clone();
    Ok(Wiring {
        generation,
        fabric,
        no_peer_access,
        calibration,
        node_of_gpu,
        barred,
        ..Wiring::default()
    })
}

/// `entries` are slices of `text`.
fn for_each<'a, T: Deserialize<'a>>(
    text: &str,
    entries: &[&'a RawValue],
    mut take: impl FnMut(T) -> Result<()>,
) -> Result<()> {
    entries.iter().try_for_each(|entry| {
        let parsed = serde_json::from_str(entry.get()).map_err(Error::from);
        parsed.and_then(&mut take).map_err(|error| {
            let offset = entry.get().as_ptr().addr() - text.as_ptr().addr();
            error.on_line(text[..offset].matches('\n').count() + 1)
        })
    })
}

impl LinkEntry {
    fn links(&self, wiring: &Wiring, names: &HashMap<String, Vertex>) -> Result<Vec<Link>> {
        let (from, to) = match (self.between.as_deref(), &self.from, &self.to) {
            (Some([from, to]), None, None) | (None, Some(from), Some(to)) => (from, to),
            _ => bail!("a link has either `between` with two ends, or `from` and `to`"),
        };
        let vertex = |end: &Value| match end.as_u64() {
            Some(gpu) => check_gpu(wiring, gpu as usize),
            None => end.as_str().and_then(|name| names.get(name).copied()).ok_or_else(|| {
                let end = quoted(&as_text(end));
                Error::new(format!("{end} is neither a GPU's number nor a name in `switches`"))
            }),
        };
        let (from, to) = (vertex(from)?, vertex(to)?);
        if from == to {
            bail!("the link ends where it starts");
        }
        let kind = match &self.kind {
            Some(name) => choose("kind of link", name, &LINK_KINDS)?,
            None => implied_kind(wiring, from, to),
        };
        let latency_us = self.latency.as_ref().map(|value| parse_latency(&as_text(value)));
        let latency_us = latency_us.transpose()?.unwrap_or(kind.usual_latency_us());
        let bandwidth = parse_bandwidth(&as_text(&self.bandwidth))?;
        let link = Link { from, to, bandwidth, latency_us, kind };
        let back = self.between.is_some().then_some(Link { from: to, to: from, ..link });
        Ok([link].into_iter().chain(back).collect())
    }
}

/// A number where a string with a unit belongs then gets the same message as `"25"` would.
pub(super) fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn check_gpu(wiring: &Wiring, gpu: usize) -> Result<Vertex> {
    if gpu < wiring.gpus() {
        return Ok(gpu);
    }
    Err(Error::new(format!("there is no GPU {gpu}; the GPUs are 0 to {}", wiring.gpus() - 1)))
}

fn parse_latency(text: &str) -> Result<f64> {
    match number_and_unit(text) {
        (Some(number @ 0.0..), "ns") => Ok(number / 1e3),
        (Some(number @ 0.0..), "us" | "µs" | "μs") => Ok(number),
        (Some(number @ 0.0..), "ms") => Ok(number * 1e3),
        _ => bail!("the latency {} is not a time in ns, us or ms, such as `1.5 us`", quoted(text)),
    }
}

fn choose<T: Copy>(what: &str, name: &str, choices: &[(&str, T)]) -> Result<T> {
    let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(name.trim()));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let names = choices.iter().map(|(name, _)| name).join(", ");
        Error::new(format!("unknown {what} {}: choose one of {names}", quoted(name)))
    })
}

/// In a file without a network, the NICs are where `--nodes` plugs in the network.
fn find_ports(machine: &mut Machine, nics: Vec<Nic>, options: &Options) -> Result<()> {
    machine.nics = nics.len();
    if machine.wiring.links.iter().any(|link| link.kind == LinkKind::Network) {
        if machine.has_idle_links || nics.iter().any(|nic| nic.is_down || nic.bandwidth.is_some()) {
            bail!(
                "the file has network links, so it takes neither `idle_links` nor a NIC's \
                 `bandwidth` or `down`; change or remove the links instead"
            );
        }
        if machine.nodes() > 1 {
            return Ok(());
        }
        bail!(
            "the file has network links, which only join GPUs of different nodes, but all its GPUs \
             are on one; give `node_of_gpu`, as in [0, 0, 1, 1]"
        );
    }
    for Nic { vertex, device, bandwidth, is_down } in nics {
        let bandwidth = match options.nic_bandwidth.or(bandwidth) {
            _ if is_down => 0.0,
            known => known.unwrap_or_else(|| machine.assumed_nic_bandwidth(options)),
        };
        machine.add_port(vertex, bandwidth).name = device;
    }
    Ok(())
}
