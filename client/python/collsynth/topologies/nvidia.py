"""NVIDIA's machines."""

from .._native import Wired
from .topology import Topology, load

__all__ = ["Topology", "dgx1", "dgx_a100", "nvlink_only"]


def dgx1() -> Topology:
    return load("dgx1")


def dgx_a100() -> Topology:
    return load("dgx-a100")


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """The NVLinks in the output of `nvidia-smi topo -m`, or else those of this machine."""
    machine = Wired.parse(nvidia_smi_topo) if nvidia_smi_topo else load("local")._machine()
    return Topology("NVLinkOnly", machine.links(only_nvlink=True))
