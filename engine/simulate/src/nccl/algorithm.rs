//! One of NCCL's algorithms, reduced to the few numbers that set its time.

use collsynth_model::{LinkKind, Protocol};

use super::channels::MOST_CHANNELS;
use super::limits::Limits;
use super::paths::Reach;
use crate::costs::Costs;

/// NCCL_STEPS.
pub(super) const BUFFER_SLOTS: f64 = 8.0;

pub(super) const NO_LL128: &[Protocol] = &[Protocol::Simple, Protocol::Ll];

/// Their kind, their latency, and how many of them.
pub(super) type Hops = (LinkKind, f64, f64);

pub(super) struct Algorithm {
    pub(super) name: &'static str,
    pub(super) protocols: &'static [Protocol],
    /// The hops that the data takes one after another.
    pub(super) hops: Vec<Hops>,
    pub(super) fixed_us: f64,
    /// How many hops across the network must wait for their connection's first message.
    pub(super) remote_starts: f64,
    /// The connections that a GPU starts for each of those.
    pub(super) remote_peers: f64,
    /// How many more messages follow on one connection.
    pub(super) remote_messages: f64,
    /// What the links allow, and the multiple of the size that must pass at that rate.
    pub(super) limits: Limits,
    pub(super) traffic: f64,
    /// The share of the size that the blocks move besides, such as what the last step receives.
    pub(super) tail: f64,
    /// The hops that the first piece must pass before all links are at work.
    pub(super) pipeline_depth: f64,
    /// The steps that a piece costs on each of those hops, on average.
    pub(super) steps_per_piece: f64,
    pub(super) most_blocks: usize,
    pub(super) reach: Reach,
}

impl Algorithm {
    pub(super) fn new(
        name: &'static str,
        protocols: &'static [Protocol],
        limits: Limits,
        traffic: f64,
    ) -> Self {
        Self {
            name,
            protocols,
            hops: Vec::new(),
            fixed_us: 0.0,
            remote_starts: 0.0,
            remote_peers: 1.0,
            remote_messages: 0.0,
            limits,
            traffic,
            tail: 0.0,
            pipeline_depth: 0.0,
            steps_per_piece: 1.0,
            most_blocks: MOST_CHANNELS,
            reach: Reach::Nvlink,
        }
    }

    /// Its time, and the number of channels that gives it.
    pub(super) fn time_us(&self, size: f64, costs: &Costs) -> (f64, usize) {
        let hop_us =
            |&(kind, latency_us, _): &Hops| costs.step_us() + costs.flight_us(kind, latency_us);
        let chain_us: f64 = self.hops.iter().map(|hops| hops.2 * hop_us(hops)).sum();
        let remote_hop_us = self.hops.iter().find(|hops| hops.0 == LinkKind::Network).map(hop_us);
        let messages_us = self.remote_messages * costs.message_us() + remote_hop_us.unwrap_or(0.0);
        let piece_us = self.steps_per_piece * costs.step_us();
        let first_us = costs.message_us().max(self.remote_peers * costs.peer_us());
        let start_us =
            costs.scaled_us(self.fixed_us) + self.remote_starts * first_us + costs.step_us();
        let links_us = size * self.traffic / self.limits.rate(costs);
        // Blocks take data in while the links work, so only what is left at the end adds time.
        // NVLink keeps a connection's buffer full. Slower links leave one of its slots.
        let on_nvlink = self.hops.iter().all(|hops| hops.0 == LinkKind::Nvlink);
        let backlog_bytes = costs.nccl_buffer_bytes() / if on_nvlink { 1.0 } else { BUFFER_SLOTS };
        let on_blocks = |blocks: usize| {
            let block_us = |bytes: f64| bytes / blocks as f64 / costs.block_rate();
            let moving_us = links_us.max(block_us(size * self.traffic));
            // With p pieces, filling costs depth * moving / p, and their steps cost p * piece.
            let unpipelined_us = self.pipeline_depth * moving_us;
            let filling_us = unpipelined_us.min(2.0 * (unpipelined_us * piece_us).sqrt());
            let last_bytes = (size * self.tail).min(blocks as f64 * backlog_bytes);
            let data_us =
                (moving_us + block_us(last_bytes)).max(block_us(size * (self.traffic + self.tail)));
            costs.launch_us(blocks) + (chain_us + data_us + filling_us).max(messages_us)
        };
        let choices = (1..=self.most_blocks).map(|blocks| (start_us + on_blocks(blocks), blocks));
        choices.min_by(|a, b| a.0.total_cmp(&b.0)).expect("there is a block")
    }
}
