//! What one group of NCCL's sends and receives costs across the network, beside its links' time.
//! These are the costs of NCCL's own alltoall, which is such a group.

use collsynth_model::{LinkKind, Topology};

use super::NCCL_COSTS;
use super::algorithm::{BUFFER_SLOTS, NO_LL128};
use super::channels::MOST_CHANNELS;
use crate::costs::Costs;

// Fitted: what a group of sends and receives costs on top of a launch.
pub(super) const GROUP_US: f64 = 1.0;
pub(super) const GROUP_US_PER_PEER: f64 = 0.15;

pub struct Group {
    pub costs: Costs,
    blocks: usize,
    /// What the blocks still have to do once the links are done.
    tail_us: f64,
}

impl Group {
    /// With the protocol and the blocks that suit it best. `bytes` is the most that a rank receives,
    /// and `links_us` tells how long the links are busy.
    pub fn fastest(
        topology: &Topology,
        bytes: f64,
        longest_message: f64,
        links_us: impl Fn(&Costs) -> f64,
    ) -> Self {
        let choices = NO_LL128.iter().flat_map(|&protocol| {
            let costs = Costs::new(&NCCL_COSTS, topology, protocol);
            let (links_us, slot_bytes) =
                (links_us(&costs), costs.nccl_buffer_bytes() / BUFFER_SLOTS);
            (1..=MOST_CHANNELS).map(move |blocks| {
                let block_us = |bytes: f64| bytes / blocks as f64 / costs.block_rate();
                let last_us = block_us(longest_message.min(blocks as f64 * slot_bytes));
                let group = Self {
                    costs,
                    blocks,
                    tail_us: (block_us(bytes) - links_us).max(0.0) + last_us,
                };
                (group.fixed_us(1) + links_us, group)
            })
        });
        choices.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a protocol").1
    }

    /// All but its links' time, if a rank has this many messages and nothing else goes on.
    pub fn fixed_us(&self, messages: u32) -> f64 {
        let latency_us = 2.0 * LinkKind::Network.usual_latency_us();
        self.start_us(messages)
            + self.posting_us(messages)
            + self.end_us(LinkKind::Network, latency_us)
    }

    pub(crate) fn start_us(&self, messages: u32) -> f64 {
        let own_us = self.costs.scaled_us(GROUP_US + GROUP_US_PER_PEER * f64::from(messages));
        self.costs.launch_us(self.blocks) + own_us + self.costs.step_us()
    }

    /// A GPU starts its messages one after another, also those of different groups.
    pub fn posting_us(&self, sends: u32) -> f64 {
        self.costs.message_us().max(f64::from(sends) * self.costs.peer_us())
    }

    pub(crate) fn end_us(&self, kind: LinkKind, latency_us: f64) -> f64 {
        self.costs.step_us() + self.costs.flight_us(kind, latency_us) + self.tail_us
    }
}
