//! Counts of NVLinks or xGMI links, turned into wiring.

use collsynth_model::{LinkKind, SwitchKind};
use itertools::Itertools;

use crate::gpu_model::Form;
use crate::machine::{GPUS_IN_A_TRAY, Machine, TRAYS_IN_A_RACK, gpu_list};
use crate::{GpuModel, Nvlink, Options, peer_access};

/// The active links that each GPU reports.
#[derive(Clone, Debug)]
pub(super) struct Nvlinks {
    pub to_gpu: Vec<Vec<u32>>,
    pub to_switch: Vec<u32>,
}

impl Nvlinks {
    pub fn none(gpus: usize) -> Self {
        Self { to_gpu: vec![vec![0; gpus]; gpus], to_switch: vec![0; gpus] }
    }

    /// A link works only if both of its ends say so.
    fn between(&self, a: usize, b: usize) -> u32 {
        self.to_gpu[a][b].min(self.to_gpu[b][a])
    }

    fn of_each_gpu(&self) -> Vec<u32> {
        let gpus = 0..self.to_switch.len();
        let direct = |a| gpus.clone().map(|b| self.between(a, b)).sum::<u32>();
        gpus.clone().map(|gpu| self.to_switch[gpu] + direct(gpu)).collect()
    }

    pub fn most_on_one_gpu(&self) -> u32 {
        self.of_each_gpu().into_iter().max().unwrap_or(0)
    }

    /// Gives the machine these links, and what follows from `model`.
    /// All the NVSwitches of a machine are one vertex: a transfer is spread over all of them.
    pub fn wire(&self, machine: &mut Machine, model: GpuModel, options: &Options) {
        machine.wiring.generation = model.generation;
        peer_access::presume(machine, model.form == Form::GeForce, options);
        if model.is_stand_in {
            machine.warnings.push(format!(
                "These GPUs are of a model that collsynth does not know, and are priced as the {} \
                 class. --gpu-model and --link-bandwidth change that.",
                model.name()
            ));
        }
        if options.nvlink == Some(Nvlink::None) {
            return;
        }
        let link = options.link_bandwidth.unwrap_or(model.link_bandwidth);
        machine.one_nvlink = Some(link).filter(|_| !model.is_amd() && self.most_on_one_gpu() > 0);
        let mut switch = None;
        for (gpu, &count) in self.to_switch.iter().enumerate().filter(|&(_, &count)| count > 0) {
            let switch =
                *switch.get_or_insert_with(|| machine.wiring.add_switch(SwitchKind::Nvswitch));
            machine.wiring.join(gpu, switch, f64::from(count) * link, LinkKind::Nvlink);
        }
        if model.form == Form::Tray && switch.is_some() && self.to_switch.len() <= GPUS_IN_A_TRAY {
            machine.usual_domain = Some(TRAYS_IN_A_RACK);
        }
        let mut lopsided = Vec::new();
        for (a, b) in (0..self.to_switch.len()).tuple_combinations() {
            let count = self.between(a, b);
            if count > 0 {
                machine.wiring.join(a, b, f64::from(count) * link, LinkKind::Nvlink);
            }
            if self.to_gpu[a][b] != self.to_gpu[b][a] {
                lopsided.push(format!("{a}-{b}"));
            }
        }
        if !lopsided.is_empty() {
            machine.warnings.push(format!(
                "The two ends of {} report different numbers of links; the smaller one is used.",
                lopsided.join(", ")
            ));
        }
        self.warn_of_missing_links(machine, model, switch.is_some());
    }

    /// An MI250 card is two GPUs with four links between them, and boards give one of the two a
    /// link less than the other.
    fn has_equal_cards(&self, counts: &[u32]) -> bool {
        let gpus = 0..counts.len();
        let twin = |a| gpus.clone().find(|&b| self.between(a, b) == 4);
        let of_cards = gpus.clone().map(|gpu| Some(counts[gpu] + counts[twin(gpu)?]));
        of_cards.dedup().exactly_one().is_ok_and(|links| links.is_some())
    }

    /// On a switch every link of the model should be up. Elsewhere, links may lead to GPUs that
    /// the report leaves out, so the only measure is the other GPUs.
    fn warn_of_missing_links(&self, machine: &mut Machine, model: GpuModel, switched: bool) {
        let (counts, most) = (self.of_each_gpu(), self.most_on_one_gpu());
        let (expected, measure) = if switched && model.links > most {
            (model.links, format!("the {} class has", model.name()))
        } else {
            (most, "other GPUs have".to_owned())
        };
        let noun = if model.is_amd() { "xGMI links" } else { "NVLinks" };
        if !switched && model.is_amd() && self.has_equal_cards(&counts) {
            return;
        }
        for count in counts.iter().filter(|&&count| count < expected).sorted().dedup() {
            let gpus = machine.working_gpus().into_iter().filter(|&gpu| counts[gpu] == *count);
            let gpus = gpus.collect_vec();
            if gpus.is_empty() {
                continue;
            }
            let (who, have) = (gpu_list(&gpus), if gpus.len() == 1 { "has" } else { "have" });
            machine.warnings.push(format!(
                "{who} {have} {count} {noun} where {measure} {expected}; links may be down. \
                 Plans use only those that are listed."
            ));
        }
    }
}
