//! Our own topology file: short enough to write by hand, and strict, so that a slip is an error.

mod calibration;
mod read;
mod write;

use collsynth_model::{Generation, LinkKind, SwitchKind, Vertex, Wiring};

pub use calibration::write_calibration;
pub(super) use calibration::{is_only_calibration, read_calibration};
pub(super) use read::read;
pub use write::write_json;
pub(super) use write::write_machine;

const GENERATIONS: [(&str, Generation); 6] = [
    ("pascal", Generation::Pascal),
    ("volta", Generation::Volta),
    ("ampere", Generation::Ampere),
    ("ada", Generation::Ada),
    ("hopper", Generation::Hopper),
    ("blackwell", Generation::Blackwell),
];

const SWITCH_KINDS: [(&str, SwitchKind); 5] = [
    ("nvswitch", SwitchKind::Nvswitch),
    ("pcie", SwitchKind::Pcie),
    ("cpu", SwitchKind::Cpu),
    ("nic", SwitchKind::Nic),
    ("network", SwitchKind::Network),
];

const LINK_KINDS: [(&str, LinkKind); 4] = [
    ("nvlink", LinkKind::Nvlink),
    ("pcie", LinkKind::Pcie),
    ("socket", LinkKind::Socket),
    ("network", LinkKind::Network),
];

/// The kind of a link that does not name one.
fn implied_kind(wiring: &Wiring, a: Vertex, b: Vertex) -> LinkKind {
    use SwitchKind::{Cpu, Network, Nic, Nvswitch};
    match (wiring.switch_kind(a), wiring.switch_kind(b)) {
        (None, None) if wiring.node_of_gpu[a] != wiring.node_of_gpu[b] => LinkKind::Network,
        (Some(Network), _) | (_, Some(Network)) | (Some(Nic), Some(Nic)) => LinkKind::Network,
        (None | Some(Nvswitch), None | Some(Nvswitch)) => LinkKind::Nvlink,
        (Some(Cpu), Some(Cpu)) => LinkKind::Socket,
        _ => LinkKind::Pcie,
    }
}
