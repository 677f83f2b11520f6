//! The hashes that name requests and plans.

use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::{
    Collective, Crossings, Fabric, Generation, LinkKind, Policy, Request, Runtime, Sketch,
    SwitchKind, Wiring,
};

/// Changing the encoding below orphans every cached plan. A new field of a request is therefore
/// added with [`Encoder::optional`], which leaves the keys of requests without it as they are.
const ENCODING: &str = "collsynth request 1";

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("`{text}` is not a {what}, which has 64 hexadecimal digits")]
pub struct HashError {
    text: String,
    what: &'static str,
}

macro_rules! hash_type {
    ($(#[$doc:meta])* $name:ident, $what:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub [u8; 32]);

        /// Lower-case hexadecimal. A precision shortens it: `{:.12}`.
        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&hex::encode(self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl FromStr for $name {
            type Err = HashError;

            fn from_str(text: &str) -> Result<Self, HashError> {
                let bytes = hex::FromHex::from_hex(text.trim());
                bytes.map(Self).map_err(|_| HashError { text: text.to_owned(), what: $what })
            }
        }
    };
}

hash_type!(
    /// The SHA-256 of a plan's file.
    PlanId,
    "plan id"
);

hash_type!(
    /// Equal for equal requests, however they were written down.
    RequestKey,
    "request key"
);

impl PlanId {
    pub fn of(file: &[u8]) -> Self {
        Self(Sha256::digest(file).into())
    }
}

impl Request {
    pub fn key(&self) -> RequestKey {
        self.key_under(self.runtime.name())
    }

    /// Where release 0.1 stored this request if it named the runtime `torch`.
    pub fn torch_key(&self) -> Option<RequestKey> {
        (self.runtime == Runtime::Agent).then(|| self.key_under("torch"))
    }

    fn key_under(&self, runtime: &str) -> RequestKey {
        let Request {
            topology,
            collective,
            size,
            in_place,
            runtime: _,
            method,
            sketch,
            fewer_chunks,
        } = self;
        let mut encoder = Encoder(Sha256::new());
        encoder.text(ENCODING);
        encoder.wiring(topology.wiring());
        encoder.collective(collective);
        encoder.number(size.next_power_of_two());
        encoder.number(u64::from(*in_place));
        encoder.text(runtime);
        encoder.optional("method", method.as_deref(), Encoder::text);
        encoder.optional("sketch", sketch.clone().map(Sketch::normalized), Encoder::sketch);
        encoder.optional("chunks", fewer_chunks.map(u64::from), Encoder::number);
        RequestKey(encoder.0.finalize().into())
    }
}

/// Lists and texts carry their length, so no two requests encode alike.
struct Encoder(Sha256);

impl Encoder {
    fn number(&mut self, number: u64) {
        self.0.update(number.to_le_bytes());
    }

    fn index(&mut self, index: usize) {
        self.number(index as u64);
    }

    fn real(&mut self, real: f64) {
        // Adding zero turns -0 into 0.
        self.number((real + 0.0).to_bits());
    }

    fn text(&mut self, text: &str) {
        self.index(text.len());
        self.0.update(text);
    }

    fn list<T>(&mut self, items: &[T], mut each: impl FnMut(&mut Self, &T)) {
        self.index(items.len());
        items.iter().for_each(|item| each(self, item));
    }

    fn indices(&mut self, indices: &[usize]) {
        self.list(indices, |encoder, &index| encoder.index(index));
    }

    fn pairs(&mut self, pairs: &[(usize, usize)]) {
        self.list(pairs, |encoder, &(first, second)| encoder.indices(&[first, second]));
    }

    fn optional<T>(&mut self, name: &str, value: Option<T>, encode: impl FnOnce(&mut Self, T)) {
        if let Some(value) = value {
            self.text(name);
            encode(self, value);
        }
    }

    fn wiring(&mut self, wiring: &Wiring) {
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
        } = wiring;
        self.text(match generation {
            Generation::Pascal => "pascal",
            Generation::Volta => "volta",
            Generation::Ampere => "ampere",
            Generation::Ada => "ada",
            Generation::Hopper => "hopper",
            Generation::Blackwell => "blackwell",
        });
        self.indices(node_of_gpu);
        self.list(switches, |encoder, switch| {
            encoder.text(match switch {
                SwitchKind::Nvswitch => "nvswitch",
                SwitchKind::Pcie => "pcie",
                SwitchKind::Cpu => "cpu",
                SwitchKind::Nic => "nic",
                SwitchKind::Network => "network",
            });
        });
        self.list(links, |encoder, link| {
            encoder.index(link.from);
            encoder.index(link.to);
            encoder.real(link.bandwidth);
            encoder.real(link.latency_us);
            encoder.text(match link.kind {
                LinkKind::Nvlink => "nvlink",
                LinkKind::Pcie => "pcie",
                LinkKind::Socket => "socket",
                LinkKind::Network => "network",
            });
        });
        self.list(shared_caps, |encoder, cap| {
            encoder.indices(&cap.sources);
            encoder.indices(&cap.destinations);
            encoder.real(cap.bandwidth);
        });
        self.optional("link efficiency", calibration.link_efficiency, Self::real);
        self.optional("latency scale", calibration.latency_scale, Self::real);
        self.optional("barred", (!barred.is_empty()).then_some(&barred[..]), Self::pairs);
        self.optional("fabric", (*fabric != Fabric::default()).then(|| fabric.name()), Self::text);
        self.optional("no peer access", no_peer_access.then_some(1), Self::number);
        self.optional("network efficiency", calibration.network_efficiency, Self::real);
        self.optional("network latency scale", calibration.network_latency_scale, Self::real);
        let kernel = calibration.kernel;
        self.optional("kernel launch", kernel.launch_us, Self::real);
        self.optional("kernel start", kernel.start_us, Self::real);
        self.optional("kernel step", kernel.step_us, Self::real);
        self.optional("kernel Simple hop", kernel.simple_hop_us, Self::real);
        self.optional("kernel block bandwidth", kernel.block_bandwidth, Self::real);
        self.optional("kernel LL block bandwidth", kernel.ll_block_bandwidth, Self::real);
    }

    fn sketch(&mut self, sketch: Sketch) {
        self.index(sketch.nodes);
        self.list(&sketch.switches, |encoder, gpus| encoder.indices(gpus));
        self.text(sketch.policy.map_or("", |policy| match policy {
            Policy::FewestPeers => "fewest peers",
            Policy::MostPeers => "most peers",
            Policy::LowestPeak => "lowest peak",
            Policy::HighestFloor => "highest floor",
        }));
        match &sketch.crossings {
            Crossings::All => self.text("all"),
            Crossings::SameNumber => self.text("same number"),
            Crossings::Listed(pairs) => {
                self.text("listed");
                self.pairs(pairs);
            }
        }
        self.pairs(&sketch.relays);
        self.number(u64::from(sketch.own_chunks_first));
        self.pairs(&sketch.symmetries);
        self.number(sketch.chunks.into());
    }

    fn collective(&mut self, collective: &Collective) {
        self.text(collective.kind().name());
        self.index(collective.root());
        if collective.is_in_lockstep() {
            self.text("lockstep");
            self.index(collective.groups());
        }
        let Some(custom) = collective.definition() else { return };
        self.text(&custom.name);
        self.list(&custom.inputs, |encoder, parts| {
            encoder.list(parts, |encoder, address| encoder.indices(address.as_slice()));
        });
        self.list(&custom.outputs, |encoder, parts| {
            encoder.list(parts, |encoder, part| {
                encoder.list(part.as_slice(), |encoder, output| {
                    encoder.index(output.address);
                    encoder.indices(&output.contributors);
                });
            });
        });
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::{Custom, CustomOutput, Kind, SharedCap, Topology};

    fn on_triangle(change: impl FnOnce(&mut Wiring)) -> Request {
        let mut wiring = Wiring::with_gpus(3);
        for gpu in 0..3 {
            wiring.join(gpu, (gpu + 1) % 3, 25.0, LinkKind::Nvlink);
        }
        change(&mut wiring);
        let collective = Collective::new(Kind::Broadcast, 3, 0).unwrap();
        Request::new(Topology::new(wiring).unwrap(), collective, 1000).unwrap()
    }

    fn rank_0_takes_from(source: usize) -> Collective {
        let output = CustomOutput { address: source, contributors: vec![source] };
        let inputs = (0..3).map(|rank| vec![Some(rank)]).collect();
        let outputs = vec![vec![Some(output)], vec![None], vec![None]];
        Collective::custom(Custom { name: "take".into(), inputs, outputs }).unwrap()
    }

    #[test]
    fn the_encoding_never_changes() {
        let key = "4d624049e6c11443ced4733d037e27b849604678b336d50cd9e7cc73cf39572a";
        assert_eq!(on_triangle(|_| ()).key().to_string(), key);
    }

    #[test]
    fn the_way_a_request_is_written_does_not_matter() {
        let key = on_triangle(|_| ()).key();
        assert_eq!(on_triangle(|wiring| wiring.links.reverse()).key(), key);
        assert_eq!(on_triangle(|wiring| wiring.node_of_gpu.fill(7)).key(), key);
        assert_eq!(Request { size: 513, ..on_triangle(|_| ()) }.key(), key);
        let with_latency = |us| on_triangle(|wiring| wiring.links[0].latency_us = us).key();
        assert_eq!(with_latency(-0.0), with_latency(0.0));
    }

    #[test]
    fn every_field_matters() {
        let plain = || on_triangle(|_| ());
        let with = |collective| Request { collective, ..plain() };
        let sketched = |sketch| Request { sketch: Some(sketch), ..plain() };
        let cap = SharedCap { sources: vec![0], destinations: vec![1, 2], bandwidth: 30.0 };
        let requests = [
            plain(),
            on_triangle(|wiring| wiring.generation = Generation::Hopper),
            on_triangle(|wiring| wiring.calibration.link_efficiency = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.latency_scale = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.network_efficiency = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.network_latency_scale = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.launch_us = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.start_us = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.step_us = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.simple_hop_us = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.block_bandwidth = Some(0.5)),
            on_triangle(|wiring| wiring.calibration.kernel.ll_block_bandwidth = Some(0.5)),
            on_triangle(|wiring| wiring.fabric = Fabric::Efa),
            on_triangle(|wiring| wiring.links[0].kind = LinkKind::Pcie),
            on_triangle(|wiring| {
                (wiring.links[0].kind, wiring.no_peer_access) = (LinkKind::Pcie, true)
            }),
            on_triangle(|wiring| wiring.node_of_gpu[2] = 1),
            on_triangle(|wiring| wiring.switches.push(SwitchKind::Nic)),
            on_triangle(|wiring| wiring.switches.push(SwitchKind::Cpu)),
            on_triangle(|wiring| wiring.links[0].bandwidth = 24.0),
            on_triangle(|wiring| wiring.links[0].latency_us = 1.0),
            on_triangle(|wiring| wiring.links[0].kind = LinkKind::Socket),
            on_triangle(|wiring| wiring.links.truncate(5)),
            on_triangle(|wiring| wiring.shared_caps.push(cap)),
            with(Collective::new(Kind::Broadcast, 3, 1).unwrap()),
            with(Collective::new(Kind::Reduce, 3, 0).unwrap()),
            with(rank_0_takes_from(1)),
            with(rank_0_takes_from(2)),
            Request { size: 2048, ..plain() },
            Request { in_place: true, ..plain() },
            Request { runtime: Runtime::Rccl, ..plain() },
            Request { method: Some("ring".into()), ..plain() },
            sketched(Sketch::open(1)),
            sketched(Sketch::open(3)),
            sketched(Sketch { switches: vec![vec![0, 1]], ..Sketch::open(1) }),
            sketched(Sketch { policy: Some(Policy::MostPeers), ..Sketch::open(1) }),
            sketched(Sketch { crossings: Crossings::Listed(vec![(0, 1)]), ..Sketch::open(1) }),
            sketched(Sketch { relays: vec![(0, 1)], ..Sketch::open(1) }),
            sketched(Sketch { own_chunks_first: true, ..Sketch::open(1) }),
            sketched(Sketch { symmetries: vec![(0, 1)], ..Sketch::open(1) }),
            sketched(Sketch { chunks: 2, ..Sketch::open(1) }),
        ];
        let keys: HashSet<_> = requests.iter().map(Request::key).collect();
        assert_eq!(keys.len(), requests.len());
    }

    #[test]
    fn an_id_is_the_sha256_of_the_file() {
        let text = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
        assert_eq!(PlanId::of(b"abc").to_string(), text);
        assert_eq!(format!("{:.8}", PlanId::of(b"abc")), text[..8]);
        assert_eq!(text.to_uppercase().parse(), Ok(PlanId::of(b"abc")));
        assert!(text[..62].parse::<PlanId>().is_err());
    }
}
