//! Runs one tile of a program of legs against the clock.
//!
//! Each rank has a clock for each stream, and each resource is a first-come queue. A group of NCCL's
//! costs what [`Group`] says, and a collective what NCCL's model does. A launch of our kernel starts once all ranks of its domain are ready,
//! and takes as long as their lanes or their links need.

use collsynth_model::{
    Buffer, Collective, Kind, Leg, Legs, LinkKind, Memory, Move, Program, Protocol, Rail, Rank,
    Resource, Route, Slot, Topology,
};

use crate::costs::{CostTable, Costs};
use crate::nccl::{Group, NCCL_COSTS, rail_us};
use crate::placement::{SimulateError, require};
use crate::prediction::{Prediction, Timeline};
use crate::replay::{PEERS_AT_ONCE, Span};

struct Clock<'a> {
    topology: &'a Topology,
    legs: &'a Legs,
    costs: Costs,
    chunk_bytes: f64,
    /// Of each resource, in bytes a microsecond.
    rates: Vec<f64>,
    busy_us: Vec<f64>,
    free_us: Vec<f64>,
    /// When each rank can start another message.
    posted_us: Vec<f64>,
}

/// One rank's share of a step of the kernel, in chunks.
#[derive(Clone, Copy, Default)]
struct Share {
    sent: u64,
    received: u64,
    copied: u64,
}

/// One domain's share of a launch.
#[derive(Clone, Default)]
struct Launch {
    /// What each pass over its steps costs apart from moving bytes.
    fixed_us: f64,
    links_us: f64,
    /// The most chunks that a rank receives in a step.
    most_received: u64,
    used: Vec<(Resource, f64)>,
}

/// A span's block is the leg's stream, and its step the leg's number.
pub(crate) fn timeline(
    program: &Program,
    legs: &Legs,
    topology: &Topology,
    size: u64,
    table: &'static CostTable,
    mut on_span: impl FnMut(Span),
) -> Result<Timeline, SimulateError> {
    let (ranks, gpus) = (program.ranks.len(), topology.gpus());
    if ranks != gpus {
        return Err(SimulateError::Ranks { ranks, gpus });
    }
    let hops = hops(program, legs)?;
    let chunk_bytes = size as f64 / program.buffer_chunks() as f64;
    let tiles = (chunk_bytes / f64::from(program.tile_bytes)).ceil().max(1.0);
    let mut clock = Clock {
        topology,
        legs,
        costs: Costs::new(table, topology, program.protocol),
        chunk_bytes: chunk_bytes / tiles,
        rates: topology.rates_under(program.pairs()).iter().map(|rate| rate * 1e3).collect(),
        busy_us: vec![0.0; topology.resources()],
        free_us: vec![0.0; topology.resources()],
        posted_us: vec![0.0; ranks],
    };
    // Assumed: a wait for another stream costs as much as a launch.
    let wait_us = clock.costs.host_launch_us();
    let mut streams_us = [0.0, wait_us, wait_us].map(|start_us| vec![start_us; ranks]);
    let (mut ends_us, mut tile_us) = (Vec::<Vec<f64>>::new(), 0.0_f64);
    for (step, leg) in legs.list.iter().enumerate() {
        let block = usize::from(leg.stream);
        let start_us = |rank: Rank| {
            let awaited = leg.after.iter().map(|&it| ends_us[it as usize][rank] + wait_us);
            awaited.fold(streams_us[block][rank], f64::max)
        };
        let starts_us = Vec::from_iter((0..ranks).map(start_us));
        let ends = match leg.collective {
            Some(kind) => clock.collective(leg, kind, &starts_us)?,
            None if leg.on_network => clock.group(leg, &starts_us)?,
            None => clock.launch(leg, &starts_us)?,
        };
        for (rank, (&start_us, &end_us)) in starts_us.iter().zip(&ends).enumerate() {
            tile_us = tile_us.max(end_us + if block > 0 { wait_us } else { 0.0 });
            if end_us > start_us {
                on_span(Span { rank, block, step, tile: 0, start_us, end_us });
            }
        }
        streams_us[block].clone_from(&ends);
        ends_us.push(ends);
    }
    let busy_us = Vec::from_iter(clock.busy_us.iter().map(|busy_us| busy_us * tiles));
    let busiest_us = busy_us.iter().copied().fold(0.0, f64::max);
    let prediction = Prediction { time_us: tile_us * tiles, hops, busiest_us };
    Ok(Timeline {
        prediction,
        busy_us,
        tiles: tiles as u64,
        replayed_tiles: 1,
        replayed_us: tile_us,
    })
}

impl<'a> Clock<'a> {
    fn route(&self, leg: &Leg, from: Rank, to: Rank) -> Result<Route<'a>, SimulateError> {
        let leaves_domain = self.topology.domain_of(from) != self.topology.domain_of(to);
        require(leg.on_network || !leaves_domain, "its kernel would reach across the network")?;
        self.topology.route(from, to).ok_or(SimulateError::NoRoute { from, to })
    }

    /// How long these chunks hold a resource.
    fn holding_us(&self, chunks: f64, resource: Resource, costs: &Costs) -> f64 {
        let rate = self.rates[resource] * costs.payload(self.topology.kind(resource));
        chunks * self.chunk_bytes / rate
    }

    /// Returns when the resource is free again.
    fn occupy(&mut self, resource: Resource, start_us: f64, holding_us: f64) -> f64 {
        self.busy_us[resource] += holding_us;
        self.free_us[resource] = self.free_us[resource].max(start_us) + holding_us;
        self.free_us[resource]
    }

    /// Returns when the leg ends on each rank.
    fn group(&mut self, leg: &Leg, starts_us: &[f64]) -> Result<Vec<f64>, SimulateError> {
        let (mut messages, mut counts) = (Vec::new(), vec![[0_u32; 2]; starts_us.len()]);
        let (mut loads, mut chunks) = (vec![0.0; self.rates.len()], vec![0; starts_us.len()]);
        for one in leg.moves() {
            for (from, to) in self.legs.pairs(one) {
                let route = self.route(leg, from, to)?;
                route
                    .uses
                    .iter()
                    .for_each(|&(it, share)| loads[it] += share * f64::from(one.count));
                counts[from][0] += 1;
                counts[to][1] += 1;
                chunks[to] += one.count;
                messages.push((from, to, f64::from(one.count), route));
            }
        }
        let links_us = |costs: &Costs| {
            let all = loads.iter().enumerate().filter(|(_, load)| **load > 0.0);
            all.map(|(it, &load)| self.holding_us(load, it, costs)).fold(0.0, f64::max)
        };
        let longest = messages.iter().map(|message| message.2).fold(0.0, f64::max);
        let most = f64::from(chunks.into_iter().max().unwrap_or(0));
        let group = Group::fastest(
            self.topology,
            most * self.chunk_bytes,
            longest * self.chunk_bytes,
            links_us,
        );

        let mut ready_us = starts_us.to_vec();
        for (rank, &[sends, receives]) in counts.iter().enumerate().filter(|it| *it.1 != [0; 2]) {
            ready_us[rank] += group.start_us(sends.max(receives));
            if sends > 0 {
                self.posted_us[rank] =
                    self.posted_us[rank].max(ready_us[rank]) + group.posting_us(sends);
            }
        }
        // The network holds nothing, so a message sets out only once its receiver is there.
        let start_us = |from: Rank, to: Rank| self.posted_us[from].max(ready_us[to]);
        let mut messages =
            Vec::from_iter(messages.into_iter().map(|it| (start_us(it.0, it.1), it)));
        messages.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut ends_us = starts_us.to_vec();
        for (start_us, (from, to, chunks, route)) in messages {
            let mut end_us = start_us;
            for &(resource, share) in route.uses {
                let holding_us = self.holding_us(chunks * share, resource, &group.costs);
                end_us = end_us.max(self.occupy(resource, start_us, holding_us));
            }
            end_us += group.end_us(route.kind, route.latency_us);
            [from, to].into_iter().for_each(|rank| ends_us[rank] = ends_us[rank].max(end_us));
        }
        Ok(ends_us)
    }

    /// Returns when the leg ends on each rank. Every rail is taken to be as slow as the slowest, and
    /// to load the links as a ring does.
    fn collective(
        &mut self,
        leg: &Leg,
        kind: Kind,
        starts_us: &[f64],
    ) -> Result<Vec<f64>, SimulateError> {
        let misshapen =
            || SimulateError::Malformed("a collective is not on rails across the network");
        let rails = self.legs.rails(leg, starts_us.len()).ok_or_else(misshapen)?;
        let (mut loads, mut latency_us) = (vec![0.0; self.rates.len()], 0.0_f64);
        for Rail { ranks, .. } in &rails {
            for (&from, &to) in ranks.iter().zip(ranks.iter().cycle().skip(1)) {
                let route = self.route(leg, from, to)?;
                route.uses.iter().for_each(|&(resource, share)| loads[resource] += share);
                latency_us = latency_us.max(route.latency_us);
            }
        }
        let used = Vec::from_iter(loads.into_iter().enumerate().filter(|&(_, load)| load > 0.0));
        let bandwidth = used
            .iter()
            .map(|&(it, load)| self.rates[it] / load / 1e3)
            .fold(f64::INFINITY, f64::min);
        let ranks = rails.iter().map(|rail| rail.ranks.len()).max().unwrap_or(0);
        let (chunks, laps) = if kind == Kind::Allreduce { (1.0, 2.0) } else { (ranks as f64, 1.0) };
        let collective = Collective::new(kind, ranks, 0).map_err(|_| misshapen())?;
        let size = (chunks * self.chunk_bytes).ceil() as u64;
        let time_us = rail_us(self.topology, &collective, size, (bandwidth, latency_us))
            .ok_or_else(misshapen)?;

        let start_us = starts_us.iter().copied().fold(0.0, f64::max);
        let sent = chunks * laps * (1.0 - 1.0 / ranks as f64);
        let costs = Costs::new(&NCCL_COSTS, self.topology, Protocol::Simple);
        let mut end_us = start_us + time_us;
        for (resource, load) in used {
            end_us = end_us.max(self.occupy(
                resource,
                start_us,
                self.holding_us(sent * load, resource, &costs),
            ));
        }
        Ok(vec![end_us; starts_us.len()])
    }

    /// Returns when the leg ends on each rank.
    fn launch(&mut self, leg: &Leg, starts_us: &[f64]) -> Result<Vec<f64>, SimulateError> {
        let (topology, costs, lanes) = (self.topology, self.costs, self.legs.lanes);
        let lane_bytes = self.chunk_bytes / f64::from(lanes);
        let mut launches = vec![Launch::default(); topology.domains()];
        let mut moving_us = vec![0.0; starts_us.len()];
        for step in &leg.steps {
            for (rank, share) in self.add_step(leg, step, &mut launches)?.into_iter().enumerate() {
                moving_us[rank] += (share.sent + share.received) as f64 * lane_bytes
                    / costs.block_rate()
                    + share.copied as f64 * lane_bytes / costs.copy_rate();
            }
        }
        let mut domains_us = vec![(0.0_f64, 0.0_f64); launches.len()];
        for (rank, (&start_us, &moving_us)) in starts_us.iter().zip(&moving_us).enumerate() {
            let latest = &mut domains_us[topology.domain_of(rank)];
            *latest = (latest.0.max(start_us), latest.1.max(moving_us));
        }
        let mut ends_us = Vec::<Option<f64>>::new();
        for (launch, (start_us, moving_us)) in launches.iter().zip(domains_us) {
            let start_us = start_us + costs.launch_us(lanes as usize);
            let received_bytes = launch.most_received as f64 * lane_bytes;
            let passes = (received_bytes / f64::from(self.legs.pass_bytes)).ceil().max(1.0);
            let lanes_us = passes * launch.fixed_us + (passes - 1.0) * costs.tile_us() + moving_us;
            // The links have done their work when the last lane begins to take in its last bytes.
            let last_us = launch.fixed_us + received_bytes / passes / costs.block_rate();
            let occupy = |&(resource, holding_us): &(Resource, f64)| {
                self.occupy(resource, start_us, holding_us)
            };
            let links_us =
                launch.used.iter().map(occupy).fold(start_us + launch.links_us, f64::max);
            let end_us = (start_us + lanes_us).max(links_us + last_us);
            ends_us.push((launch.fixed_us > 0.0).then_some(end_us));
        }
        let end_us =
            |(rank, &start_us): (Rank, &f64)| ends_us[topology.domain_of(rank)].unwrap_or(start_us);
        Ok(starts_us.iter().enumerate().map(end_us).collect())
    }

    /// A step is two bursts: one that sends and copies, and one that receives.
    fn add_step(
        &self,
        leg: &Leg,
        step: &[Move],
        launches: &mut [Launch],
    ) -> Result<Vec<Share>, SimulateError> {
        let (topology, costs) = (self.topology, &self.costs);
        let mut shares = vec![Share::default(); topology.gpus()];
        // By domain: its slowest route, and the most peers of a move.
        let mut widest = vec![((LinkKind::Nvlink, 0.0), 0); launches.len()];
        let mut loads = rustc_hash::FxHashMap::<Resource, (usize, f64)>::default();
        let mut pairs = rustc_hash::FxHashMap::<_, u64>::default();
        step.iter()
            .for_each(|one| *pairs.entry((one.from, one.to)).or_default() += u64::from(one.count));
        for ((from, to), chunks) in pairs {
            let (senders, receivers) = (self.legs.ranks(from), self.legs.ranks(to));
            if let ([rank], true) = (senders, receivers.contains(&senders[0])) {
                shares[*rank].copied += chunks;
            }
            let (slowest, peers) = &mut widest[topology.domain_of(senders[0])];
            *peers = (senders.len().max(receivers.len()) as u32).max(*peers);
            for (from, to) in self.legs.pairs(&Move { from, to, ..step[0] }) {
                let route = self.route(leg, from, to)?;
                shares[from].sent += chunks;
                shares[to].received += chunks;
                if (route.kind, route.latency_us) > *slowest {
                    *slowest = (route.kind, route.latency_us);
                }
                for &(resource, share) in route.uses {
                    let load = loads.entry(resource).or_insert((topology.domain_of(from), 0.0));
                    load.1 += share * chunks as f64;
                }
            }
        }
        let mut slowest_us = vec![[0.0_f64; 2]; launches.len()];
        for (resource, (domain, chunks)) in loads {
            let holding_us = self.holding_us(chunks, resource, costs);
            launches[domain].used.push((resource, holding_us));
            slowest_us[domain][1] = slowest_us[domain][1].max(holding_us);
        }
        for (rank, &Share { sent, received, copied }) in shares.iter().enumerate() {
            let domain = topology.domain_of(rank);
            let ((kind, latency_us), peers) = widest[domain];
            let wide_us =
                costs.wide_us() * f64::from(peers.saturating_sub(1).div_ceil(PEERS_AT_ONCE));
            let flight_us =
                if received > 0 { wide_us + costs.flight_us(kind, latency_us) } else { 0.0 };
            let fixed_us = costs.burst_us(sent + copied) + flight_us + costs.burst_us(received);
            slowest_us[domain][0] = slowest_us[domain][0].max(fixed_us);
            launches[domain].most_received = launches[domain].most_received.max(received);
        }
        for (launch, [fixed_us, links_us]) in launches.iter_mut().zip(slowest_us) {
            launch.fixed_us += fixed_us;
            launch.links_us += links_us;
        }
        Ok(shares)
    }
}

/// The longest chain of sends behind any chunk. This also checks all that the rest relies on.
fn hops(program: &Program, legs: &Legs) -> Result<u32, SimulateError> {
    let is_whole =
        program.chunks > 0 && program.tile_bytes > 0 && legs.lanes > 0 && legs.pass_bytes > 0;
    require(is_whole, "it has no chunks, no tile size or no lanes")?;
    let memory = |rank| Memory::of(&program.collective, program.chunks, program.in_place, rank);
    let cells = |rank: Rank| {
        let end = Slot { buffer: Buffer::Scratch, index: program.ranks[rank].scratch_chunks };
        vec![0_u16; memory(rank).locate(end)]
    };
    let mut cells: Vec<Vec<u16>> = (0..program.ranks.len()).map(cells).collect();
    let mut most = 0;
    for (number, leg) in legs.list.iter().enumerate() {
        let is_in_order = leg.after.iter().all(|&earlier| (earlier as usize) < number);
        require(is_in_order && usize::from(leg.stream) < Legs::STREAMS, "a leg is out of order")?;
        for one in leg.moves() {
            let (from, to) = (legs.ranks(one.from), legs.ranks(one.to));
            require(!from.is_empty() && !to.is_empty(), "a move names no team")?;
            let missing = SimulateError::Malformed("a move reaches past the end of a buffer");
            let behind = |rank: Rank, slot| -> Option<u16> {
                cells.get(rank)?.get(memory(rank).span(slot, one.count))?.iter().copied().max()
            };
            let terms =
                from.iter().map(|&rank| Some(behind(rank, one.source)? + u16::from(to != [rank])));
            let own = to.iter().filter_map(|&rank| Some(behind(rank, one.addend?)));
            let is_there = to.iter().all(|&rank| behind(rank, one.destination).is_some());
            let hops = terms.chain(own).try_fold(0_u16, |most, hops| hops.map(|it| it.max(most)));
            let hops = hops.filter(|_| is_there).ok_or(missing)?;
            for &rank in to {
                cells[rank][memory(rank).span(one.destination, one.count)].fill(hops);
            }
            most = hops.max(most);
        }
    }
    Ok(most.into())
}
