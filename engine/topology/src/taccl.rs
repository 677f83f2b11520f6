//! TACCL's topology file: one node, with costs for one chunk in a unit that the file does not name.

use collsynth_model::{Generation, LinkKind, SwitchKind, Wiring, format_size, parse_size};
use itertools::Itertools;
use serde::Deserialize;

use super::Options;
use super::built_in::DGX1;
use super::error::{Error, Result, bail};
use super::machine::{Machine, Origin};

const MAX_GPUS: usize = 256;
/// TACCL's examples count costs per MB, and call 1024 KB one MB.
const MB: u64 = 1 << 20;
/// The fixed cost of a send over NVLink, from which a file's scale is guessed.
const USUAL_ALPHA_US: f64 = 0.3;

#[derive(Deserialize)]
struct File {
    #[serde(default)]
    name: String,
    gpus_per_node: usize,
    #[serde(default)]
    nics_per_node: usize,
    alpha: f64,
    node_betas_list: Option<Vec<f64>>,
    /// Both by destination, and then by source.
    links: Option<Vec<Vec<f64>>>,
    betas: Option<Vec<Vec<f64>>>,
    remote_alpha: Option<f64>,
    remote_beta: Option<f64>,
}

pub(super) fn is_taccl(file: &serde_json::Value) -> bool {
    file.get("gpus_per_node").is_some()
}

pub(super) fn machine(text: &str, options: &Options) -> Result<Machine> {
    let file: File = serde_json::from_str(text)?;
    let (gpus, nics) = (file.gpus_per_node, file.nics_per_node);
    if !(1..=MAX_GPUS).contains(&gpus) || nics > gpus {
        bail!("a node takes 1 to {MAX_GPUS} GPUs, and at most a NIC for each");
    }
    let wiring = Wiring { generation: Generation::Volta, ..Wiring::with_gpus(gpus) };
    let mut machine = Machine::new(Origin::Priced, wiring);
    let (chunk, scale) = unit(&file, options, &mut machine);
    let bandwidth = |beta: f64| chunk as f64 / MB as f64 * 1e3 / (beta / scale);
    wire(&file, &mut machine, bandwidth)?;
    for link in &mut machine.wiring.links {
        link.latency_us =
            file.alpha / scale / if link.from.max(link.to) < gpus { 1.0 } else { 2.0 };
    }
    if nics > 0 {
        let (alpha, beta) = file.remote_alpha.zip(file.remote_beta).ok_or_else(|| {
            Error::new("with `nics_per_node`, the file needs `remote_alpha` and `remote_beta`")
        })?;
        let rate = options.nic_bandwidth.unwrap_or(bandwidth(beta));
        add_nics(&mut machine, nics, rate, alpha / scale);
    }
    Ok(machine)
}

/// The bytes that the costs are for, and the costs' units in a microsecond.
fn unit(file: &File, options: &Options, machine: &mut Machine) -> (u64, f64) {
    let in_name =
        file.name.rsplit(['_', '-', ' ']).next().filter(|word| word.ends_with(['B', 'b']));
    let in_name = in_name.and_then(|word| parse_size(word).ok()).filter(|&size| size > 0);
    let chunk = options.cost_chunk.or(in_name).unwrap_or(MB);
    let guessed = 10f64.powf((file.alpha / USUAL_ALPHA_US).log10().round().max(0.0));
    let scale = options.cost_scale.unwrap_or(guessed);
    if options.cost_chunk.is_none() {
        let size = format_size(chunk);
        let said = format!("The costs are for a chunk of {size}; --cost-chunk changes that.");
        machine.assume(None, said);
    }
    if options.cost_scale.is_none() {
        let said = format!("A cost of {scale} is one microsecond; --cost-scale changes that.");
        machine.assume(None, said);
    }
    (chunk, scale)
}

fn wire(file: &File, machine: &mut Machine, bandwidth: impl Fn(f64) -> f64) -> Result<()> {
    let (gpus, wiring) = (file.gpus_per_node, &mut machine.wiring);
    let is_square =
        |rows: &[Vec<f64>]| rows.len() == gpus && rows.iter().all(|row| row.len() == gpus);
    let shape = match (&file.links, &file.betas, file.node_betas_list.as_deref()) {
        (Some(links), Some(betas), _) if is_square(links) && is_square(betas) => {
            for (to, from) in (0..gpus).cartesian_product(0..gpus) {
                if from != to && links[to][from] != 0.0 {
                    let rate = links[to][from] * bandwidth(betas[to][from]);
                    wiring.add_link(from, to, rate, LinkKind::Nvlink);
                }
            }
            return Ok(());
        }
        (None, _, Some(&[beta])) => {
            let switch = wiring.add_switch(SwitchKind::Nvswitch);
            (0..gpus).for_each(|gpu| wiring.join(gpu, switch, bandwidth(beta), LinkKind::Nvlink));
            "One class of links means a switch, as in a DGX-2"
        }
        (None, _, Some(betas @ [_, _])) if gpus == 8 => {
            // An NDv2 is wired as a DGX-1.
            for ((_, pairs), &beta) in DGX1.iter().zip(betas) {
                pairs
                    .iter()
                    .for_each(|&(a, b)| wiring.join(a, b, bandwidth(beta), LinkKind::Nvlink));
            }
            "Two classes of links mean the wiring of an NDv2"
        }
        _ => bail!(
            "give `links` and `betas` as {gpus} rows of {gpus}, or `node_betas_list` with one \
                 cost for a switch or two for the 8 GPUs of an NDv2"
        ),
    };
    machine.assume(None, format!("{shape}; `links` and `betas` in the file change that."));
    Ok(())
}

/// Neighbouring GPUs share a NIC, which carries nothing between them.
fn add_nics(machine: &mut Machine, nics: usize, rate: f64, alpha_us: f64) {
    let (gpus, wiring) = (machine.wiring.gpus(), &mut machine.wiring);
    if wiring.switches.is_empty() {
        let linked = wiring.links.iter().map(|link| (link.from, link.to)).counts();
        let pairs = (0..gpus).cartesian_product(0..gpus);
        wiring.barred =
            pairs.filter(|pair| pair.0 != pair.1 && !linked.contains_key(pair)).collect();
    }
    let (first_nic, first_link) = (wiring.vertices(), wiring.links.len());
    wiring.switches.extend(vec![SwitchKind::Nic; nics]);
    (0..gpus).for_each(|gpu| {
        wiring.join(gpu, first_nic + gpu * nics / gpus, 2.0 * rate, LinkKind::Pcie)
    });
    let slot_us = (alpha_us / 2.0 - LinkKind::Network.usual_latency_us()).max(0.0);
    wiring.links[first_link..].iter_mut().for_each(|link| link.latency_us = slot_us);
    for nic in first_nic..first_nic + nics {
        machine.add_port(nic, rate);
    }
    machine.nics = nics;
}
