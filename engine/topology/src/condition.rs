//! What a node has of all that can break, and what it lacks against its own past and its peers.

use std::collections::{BTreeMap, BTreeSet};

use collsynth_model::LinkKind;
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::machine::{Interconnect, Machine};

/// Less than this share of a rate is a problem. Makers' figures for one rate differ a little.
const WHOLE: f64 = 0.95;

/// Rates are in GB/s.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Condition {
    generation: String,
    is_on_switch: bool,
    fabric: String,
    /// By GPU, all its NVLinks together.
    nvlinks: Vec<f64>,
    one_nvlink: Option<f64>,
    lost_gpus: Vec<usize>,
    unused_links: Vec<(usize, usize)>,
    /// By rail. A NIC that is down has 0.
    nics: BTreeMap<usize, f64>,
    nic_names: BTreeMap<usize, String>,
    nics_are_assumed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Gpu,
    Nvlink,
    Nic,
}

impl Part {
    pub const ALL: [Self; 3] = [Self::Gpu, Self::Nvlink, Self::Nic];

    pub fn name(self) -> &'static str {
        match self {
            Self::Gpu => "gpu",
            Self::Nvlink => "nvlink",
            Self::Nic => "nic",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub part: Part,
    /// Such as "NIC 3 is down".
    pub text: String,
}

impl Condition {
    /// `first_spare` is as [`super::nics::number_rails`] gives it.
    pub(super) fn of(
        machine: &Machine,
        first_spare: usize,
        unused_links: &[(usize, usize)],
    ) -> Self {
        let (wiring, gpus) = (&machine.wiring, machine.wiring.gpus());
        let (mut nvlinks, mut slots) = (vec![0.0; gpus], vec![0.0_f64; wiring.vertices()]);
        for link in &wiring.links {
            match link.kind {
                LinkKind::Nvlink if link.from < gpus => nvlinks[link.from] += link.bandwidth,
                _ => slots[link.from] = slots[link.from].max(link.bandwidth),
            }
        }
        let ports = machine.ports.iter().filter(|port| port.rail < first_spare);
        let listed = ports.clone().map(|port| (port.rail, port.bandwidth.min(slots[port.nic])));
        let assumed = machine.nic_per_gpu.filter(|_| machine.ports.is_empty());
        let assumed = assumed.into_iter().flat_map(|rate| (0..gpus).map(move |gpu| (gpu, rate)));
        Self {
            generation: format!("{:?}", wiring.generation),
            is_on_switch: Interconnect::of(wiring) == Interconnect::Switch,
            fabric: wiring.fabric.to_string(),
            nvlinks,
            one_nvlink: machine.one_nvlink,
            lost_gpus: machine.lost_gpus.clone(),
            unused_links: unused_links.into(),
            nics: listed.chain(assumed).collect(),
            nic_names: ports.filter_map(|port| Some((port.rail, port.name.clone()?))).collect(),
            nics_are_assumed: machine.ports.is_empty(),
        }
    }

    fn gpus(&self) -> usize {
        self.nvlinks.len()
    }

    fn kind(&self) -> (&str, usize, bool) {
        (&self.generation, self.gpus(), self.is_on_switch)
    }

    fn is_like(&self, other: &Self) -> bool {
        self.kind() == other.kind()
    }

    fn is_peer_of(&self, other: &Self) -> bool {
        self.is_like(other) && self.fabric == other.fabric
    }

    /// The most that the node has had, if `best` is that up to now. Other hardware starts anew.
    pub fn best_since(&self, best: &Self) -> Self {
        if self.generation == best.generation && self.gpus() < best.gpus() {
            return best.clone();
        }
        let mut new = self.clone();
        // Beside a lost GPU, NICs may have other numbers.
        new.nics.retain(|_, _| !self.nics_are_assumed && self.lost_gpus.is_empty());
        if self.is_like(best) {
            new.raise_to(best);
        }
        new
    }

    fn raise_to(&mut self, other: &Self) {
        for (own, &other) in self.nvlinks.iter_mut().zip(&other.nvlinks) {
            *own = own.max(other);
        }
        for (&rail, &other) in &other.nics {
            let own = self.nics.entry(rail).or_default();
            *own = own.max(other);
        }
    }

    /// What its own parts say that the others should have.
    fn evened(&self) -> Self {
        let mut even = self.clone();
        if self.is_on_switch {
            even.nvlinks.fill(self.nvlinks.iter().copied().fold(0.0, f64::max));
        }
        // The GPUs' first NICs are alike, and so are their second ones, but for a spare here and there.
        for (layer, nics) in self.nics.iter().into_group_map_by(|(rail, _)| *rail / self.gpus()) {
            let has_one_each = 2 * nics.len() > self.gpus();
            let least = if layer == 0 { f64::MIN_POSITIVE } else { 0.0 };
            let fastest = nics.iter().map(|(_, rate)| **rate).fold(least, f64::max);
            let all = (layer * self.gpus()..).take(self.gpus()).filter(|_| has_one_each);
            let listed = nics.iter().map(|(rail, _)| **rail).filter(|_| layer == 0);
            even.nics.extend(listed.chain(all).map(|rail| (rail, fastest)));
        }
        even
    }

    /// For each kind of node, what at least half of them have. `fleet` counts the nodes in each condition.
    pub fn usual_of_each_kind(fleet: &[(Self, usize)]) -> Vec<Self> {
        fleet
            .iter()
            .unique_by(|(it, _)| (it.kind(), &it.fabric))
            .map(|(first, _)| first.usual(fleet))
            .collect()
    }

    fn usual(&self, fleet: &[(Self, usize)]) -> Self {
        let median = |values: Vec<(f64, usize)>| {
            let mut left = values.iter().map(|it| it.1).sum::<usize>().div_ceil(2);
            let mut falling = values.into_iter().sorted_by(|a, b| b.0.total_cmp(&a.0));
            let middle = falling.find(|&(_, nodes)| {
                left = left.saturating_sub(nodes);
                left == 0
            });
            middle.map_or(0.0, |it| it.0)
        };
        let peers = fleet.iter().filter(|(peer, _)| self.is_peer_of(peer)).collect_vec();
        let of_gpu = |gpu: usize| {
            median(peers.iter().map(|(it, nodes)| (it.nvlinks[gpu], *nodes)).collect())
        };
        let with_nics = peers.iter().filter(|(peer, _)| !peer.nics.is_empty());
        let of_rail = |rail: &usize| {
            let rate =
                |(it, nodes): &&(Self, usize)| (it.nics.get(rail).copied().unwrap_or(0.0), *nodes);
            (*rail, median(with_nics.clone().map(rate).collect()))
        };
        let rails = BTreeSet::from_iter(peers.iter().flat_map(|(peer, _)| peer.nics.keys()));
        Self {
            nvlinks: (0..self.gpus()).map(of_gpu).collect(),
            nics: rails.into_iter().map(of_rail).collect(),
            ..self.clone()
        }
    }

    /// `best` is from [`Self::best_since`], and `usual` from [`Self::usual_of_each_kind`].
    pub fn problems(&self, best: &Self, usual: &[Self]) -> Vec<Problem> {
        let mut expected = self.evened();
        usual.iter().filter(|it| self.is_peer_of(it)).for_each(|it| expected.raise_to(it));
        let mut found = Vec::new();
        let mut say = |part, text| found.push(Problem { part, text });
        if self.is_like(best) {
            expected.raise_to(best);
        } else if self.gpus() < best.gpus() {
            say(Part::Gpu, format!("the node has {} of {} GPUs", self.gpus(), best.gpus()));
        }
        for (gpu, (&rate, &whole)) in self.nvlinks.iter().zip(&expected.nvlinks).enumerate() {
            match self.one_nvlink {
                _ if self.lost_gpus.contains(&gpu) => {
                    say(Part::Gpu, format!("GPU {gpu} is lost or forbidden"))
                }
                _ if rate >= WHOLE * whole
                    && self.one_nvlink.is_none_or(|one| whole - rate < one / 2.0) => {}
                Some(one) => {
                    let [links, all] = [rate, whole].map(|it| (it / one).round());
                    say(Part::Nvlink, format!("GPU {gpu} has {links} of {all} NVLinks"));
                }
                None => {
                    say(Part::Nvlink, format!("GPU {gpu} has {rate} of {whole} GB/s of NVLink"))
                }
            }
        }
        for (a, b) in &self.unused_links {
            say(Part::Nvlink, format!("the link from GPU {a} to GPU {b} is out of use"));
        }
        let expected_nics = expected.nics.values().filter(|&&rate| rate > 0.0).count();
        if self.nics.is_empty() && expected_nics > 0 {
            say(Part::Nic, format!("the node has none of its {expected_nics} NICs"));
        }
        // Nothing tells where the NIC of a lost GPU is.
        let is_known =
            |rail: &usize| !self.nics.is_empty() && !self.lost_gpus.contains(&(rail % self.gpus()));
        for (rail, &whole) in
            expected.nics.iter().filter(|(rail, whole)| is_known(rail) && **whole > 0.0)
        {
            let state = match self.nics.get(rail) {
                None => "is missing".into(),
                Some(0.0) => "is down".into(),
                Some(&rate) if rate < WHOLE * whole => {
                    format!("carries {:.0} of {:.0} Gb/s", 8.0 * rate, 8.0 * whole)
                }
                Some(_) => continue,
            };
            let name = self.nic_names.get(rail).map_or(String::new(), |name| format!(" ({name})"));
            say(Part::Nic, format!("NIC {rail} {state}{name}"));
        }
        found
    }

    /// For each NIC that is known, its number, its name if it has one, and its GB/s.
    pub fn nics(&self) -> impl Iterator<Item = (usize, Option<&str>, f64)> {
        let name = |rail| self.nic_names.get(rail).map(String::as_str);
        let known = self.nics.iter().filter(|_| !self.nics_are_assumed);
        known.map(move |(rail, &rate)| (*rail, name(rail), rate))
    }
}
