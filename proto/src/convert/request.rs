use collsynth_model::{
    Calibration, Collective, Custom, CustomOutput, KernelCosts, Kind, Link, LinkKind, Request,
    SharedCap, Topology, Wiring,
};

use super::{Invalid, WireEnum, narrow, required, widen};
use crate::v1;
use crate::v1::request::{Guidance, Machine};

impl From<&Request> for v1::Request {
    fn from(request: &Request) -> Self {
        let Request { topology, collective, size, in_place, runtime, method, sketch, fewer_chunks } =
            request;
        Self {
            machine: Some(Machine::Topology(topology.into())),
            collective: Some(collective.into()),
            size: *size,
            in_place: *in_place,
            runtime: runtime.to_wire(),
            method: method.clone().unwrap_or_default(),
            fewer_chunks: fewer_chunks.unwrap_or(0),
            guidance: sketch.as_ref().map(|sketch| Guidance::Sketch(sketch.into())),
        }
    }
}

impl TryFrom<v1::Request> for Request {
    type Error = Invalid;

    /// The topology must be spelled out: only the server reads a `topology_source`.
    fn try_from(mut message: v1::Request) -> Result<Self, Invalid> {
        let Some(Machine::Topology(topology)) = message.machine.take() else {
            return required(None, "topology");
        };
        message.on(topology.try_into()?)
    }
}

impl v1::Request {
    /// This request on `topology`, whatever its own `machine` says.
    #[doc(hidden)]
    pub fn on(self, topology: Topology) -> Result<Request, Invalid> {
        let collective = required(self.collective, "collective")?.over(topology.gpus())?;
        let request = Request::new(topology, collective, self.size).map_err(Invalid::because)?;
        let sketch = match self.guidance {
            None => None,
            Some(Guidance::Sketch(sketch)) => Some(sketch.try_into()?),
            Some(Guidance::SketchText(_)) => {
                return Err(Invalid("only the server reads a `sketch_text`".into()));
            }
        };
        if self.fewer_chunks != 0 && !self.fewer_chunks.is_power_of_two() {
            return Err(Invalid("`fewer_chunks` must be 0 or a power of two".into()));
        }
        let request = Request {
            sketch,
            in_place: self.in_place,
            runtime: WireEnum::from_wire(self.runtime)?,
            method: Some(self.method).filter(|method| !method.is_empty()),
            ..request
        }
        .at(self.size);
        let given = Some(self.fewer_chunks).filter(|&n| n != 0 && Some(n) < request.most_chunks());
        Ok(Request { fewer_chunks: given.or(request.fewer_chunks), ..request })
    }
}

impl From<&Topology> for v1::Topology {
    fn from(topology: &Topology) -> Self {
        let Wiring {
            generation,
            fabric,
            no_peer_access,
            calibration,
            node_of_gpu,
            switches,
            links,
            shared_caps,
            barred,
        } = topology.wiring();
        let links = links.iter().map(|link| v1::Link {
            from: link.from as u32,
            to: link.to as u32,
            gigabytes_per_second: link.bandwidth,
            latency_us: Some(link.latency_us),
            kind: link.kind.to_wire(),
        });
        let shared_caps = shared_caps.iter().map(|cap| v1::SharedCap {
            sources: narrow(&cap.sources),
            destinations: narrow(&cap.destinations),
            gigabytes_per_second: cap.bandwidth,
        });
        Self {
            node_of_gpu: narrow(node_of_gpu),
            switches: switches.iter().map(|switch| switch.to_wire()).collect(),
            links: links.collect(),
            shared_caps: shared_caps.collect(),
            generation: generation.to_wire(),
            link_efficiency: calibration.link_efficiency,
            latency_scale: calibration.latency_scale,
            network_efficiency: calibration.network_efficiency,
            network_latency_scale: calibration.network_latency_scale,
            // Even an empty message would change the bytes of a plan, and so its id.
            kernel_costs: (calibration.kernel != KernelCosts::default())
                .then(|| calibration.kernel.into()),
            fabric: fabric.to_wire(),
            no_peer_access: *no_peer_access,
            barred: barred.iter().map(|&(a, b)| v1::GpuPair { a: a as u32, b: b as u32 }).collect(),
        }
    }
}

impl TryFrom<v1::Topology> for Topology {
    type Error = Invalid;

    fn try_from(message: v1::Topology) -> Result<Self, Invalid> {
        let links = message.links.iter().map(|link| {
            let kind = LinkKind::from_wire(link.kind)?;
            Ok(Link {
                from: link.from as usize,
                to: link.to as usize,
                bandwidth: link.gigabytes_per_second,
                latency_us: link.latency_us.unwrap_or(kind.usual_latency_us()),
                kind,
            })
        });
        let shared_caps = message.shared_caps.iter().map(|cap| SharedCap {
            sources: widen(&cap.sources),
            destinations: widen(&cap.destinations),
            bandwidth: cap.gigabytes_per_second,
        });
        let switches = message.switches.iter().map(|&switch| WireEnum::from_wire(switch));
        let wiring = Wiring {
            barred: message.barred.iter().map(|pair| (pair.a as usize, pair.b as usize)).collect(),
            generation: WireEnum::from_wire(message.generation)?,
            calibration: Calibration {
                link_efficiency: message.link_efficiency,
                latency_scale: message.latency_scale,
                network_efficiency: message.network_efficiency,
                network_latency_scale: message.network_latency_scale,
                kernel: message.kernel_costs.unwrap_or_default().into(),
            },
            fabric: WireEnum::from_wire(message.fabric)?,
            no_peer_access: message.no_peer_access,
            node_of_gpu: widen(&message.node_of_gpu),
            switches: switches.collect::<Result<_, _>>()?,
            links: links.collect::<Result<_, _>>()?,
            shared_caps: shared_caps.collect(),
        };
        Topology::new(wiring).map_err(Invalid::because)
    }
}

impl From<KernelCosts> for v1::KernelCosts {
    fn from(costs: KernelCosts) -> Self {
        Self {
            launch_us: costs.launch_us,
            start_us: costs.start_us,
            step_us: costs.step_us,
            simple_hop_us: costs.simple_hop_us,
            block_gigabytes_per_second: costs.block_bandwidth,
            ll_block_gigabytes_per_second: costs.ll_block_bandwidth,
        }
    }
}

impl From<v1::KernelCosts> for KernelCosts {
    fn from(message: v1::KernelCosts) -> Self {
        Self {
            launch_us: message.launch_us,
            start_us: message.start_us,
            step_us: message.step_us,
            simple_hop_us: message.simple_hop_us,
            block_bandwidth: message.block_gigabytes_per_second,
            ll_block_bandwidth: message.ll_block_gigabytes_per_second,
        }
    }
}

impl From<&Collective> for v1::Collective {
    fn from(collective: &Collective) -> Self {
        Self {
            kind: collective.kind().to_wire(),
            root: collective.root() as u32,
            custom: collective.definition().map(v1::Custom::from),
            lockstep_groups: if collective.is_in_lockstep() {
                collective.groups() as u32
            } else {
                0
            },
        }
    }
}

impl v1::Collective {
    pub(super) fn over(self, ranks: usize) -> Result<Collective, Invalid> {
        let collective = match (Kind::from_wire(self.kind)?, self.custom) {
            (kind, None) if self.lockstep_groups > 1 => {
                Collective::in_lockstep(kind, ranks, self.lockstep_groups as usize)
            }
            (kind, None) => Collective::new(kind, ranks, self.root as usize),
            (Kind::Custom, Some(custom)) if custom.ranks.len() == ranks => {
                Collective::custom(custom.into())
            }
            (Kind::Custom, Some(custom)) => {
                let given = custom.ranks.len();
                return Err(Invalid(format!("the collective has {given} ranks, not {ranks}")));
            }
            (kind, Some(_)) => return Err(Invalid(format!("{kind} takes no custom definition"))),
        };
        collective.map_err(Invalid::because)
    }
}

impl From<&Custom> for v1::Custom {
    fn from(custom: &Custom) -> Self {
        let input = |part: &Option<usize>| part.map_or(-1, |address| address as i64);
        let output = |part: &Option<CustomOutput>| {
            part.as_ref().map_or_else(Default::default, |output| v1::CustomOutput {
                address: output.address as u64,
                contributors: narrow(&output.contributors),
            })
        };
        let ranks = custom.inputs.iter().zip(&custom.outputs);
        let ranks = ranks.map(|(inputs, outputs)| v1::CustomRank {
            inputs: inputs.iter().map(input).collect(),
            outputs: outputs.iter().map(output).collect(),
        });
        Self { name: custom.name.clone(), ranks: ranks.collect() }
    }
}

impl From<v1::Custom> for Custom {
    fn from(message: v1::Custom) -> Self {
        let input = |&address: &i64| usize::try_from(address).ok();
        let output = |output: &v1::CustomOutput| {
            (!output.contributors.is_empty()).then(|| CustomOutput {
                address: output.address as usize,
                contributors: widen(&output.contributors),
            })
        };
        let ranks = || message.ranks.iter();
        Self {
            inputs: ranks().map(|rank| rank.inputs.iter().map(input).collect()).collect(),
            outputs: ranks().map(|rank| rank.outputs.iter().map(output).collect()).collect(),
            name: message.name,
        }
    }
}
