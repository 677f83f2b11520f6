"""Builds a sysfs tree for the stand-ins' GPUs, to be named by COLLSYNTH_SYSFS.

The files follow the kernel's Documentation/ABI (sysfs-class-infiniband, sysfs-bus-pci and
sysfs-class-net) and Documentation/networking/bonding.rst.
"""

import argparse
import os
from collections.abc import Container, Sequence
from pathlib import Path

GPUS = 8
SPEED_NAMES = {100: "4X EDR", 200: "4X HDR", 400: "4X NDR"}


def write(folder: Path, **files: object) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(f"{content}\n")


def link(path: Path, target: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


def address(bus: int, slot: int = 0, function: int = 0) -> str:
    return f"0000:{bus:02x}:{slot:02x}.{function}"


class Sysfs:
    """Each GPU is behind a PCIe switch of its own, and each of two CPUs has four of those."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        for gpu in range(GPUS):
            self.pci_function(gpu, 0, 0, vendor="0x10de")

    def pci_function(self, gpu: int, slot: int, function: int, **files: object) -> Path:
        """In a slot of this GPU's switch, or with a slot below 0 straight on its CPU."""
        bus = 0x1A + 0x1C * gpu
        folder = self.root / f"devices/pci0000:{bus - 3:02x}"
        if slot < 0:
            folder /= f"{address(bus - 3, 2)}/{address(bus + 9, 0, function)}"
        else:
            folder /= f"{address(bus - 3, 1)}/{address(bus - 2)}/{address(bus - 1, slot)}"
            folder /= address(bus + slot, 0, function)
        usual = {"current_link_speed": "32.0 GT/s PCIe", "current_link_width": 16}
        write(folder, numa_node=gpu // 4, **usual | files)
        link(self.root / "bus/pci/devices" / folder.name, folder)
        return folder

    def nic(
        self,
        name: str,
        gpu: int,
        *,
        slot: int = 1,
        function: int = 0,
        rate: int = 400,
        up: bool = True,
        layer: str = "InfiniBand",
        **pci_files: object,
    ) -> Path:
        """Returns the folder of its PCI function."""
        device = self.pci_function(gpu, slot, function, **{"vendor": "0x15b3"} | pci_files)
        folder = device / "infiniband" / name
        write(folder, node_type="1: CA")
        write(
            folder / "ports/1",
            state="4: ACTIVE" if up else "1: DOWN",
            phys_state="5: LinkUp" if up else "2: Polling",
            rate=f"{rate} Gb/sec ({SPEED_NAMES[rate]})" if up else "10 Gb/sec (4X SDR)",
            link_layer=layer,
        )
        link(folder / "device", device)
        link(self.root / "class/infiniband" / name, folder)
        return device

    def bond(self, gpu: int, ports_up: Sequence[bool], has_backup: bool = False) -> None:
        """A RoCE card whose ports of 200 Gb/s are one bond, and one RDMA device."""
        first = self.nic(f"mlx5_bond_{gpu}", gpu, rate=200, layer="Ethernet", up=any(ports_up))
        bond = self.root / f"devices/virtual/net/bond{gpu}"
        names = [f"eth{gpu}p{port}" for port in range(len(ports_up))]
        write(
            bond / "bonding",
            slaves=" ".join(names),
            mode="active-backup 1" if has_backup else "802.3ad 4",
            active_slave=names[0] if has_backup else "",
        )
        link(self.root / "class/net" / bond.name, bond)
        for port, (name, up) in enumerate(zip(names, ports_up, strict=True)):
            device = self.pci_function(gpu, 1, port, vendor="0x15b3") if port else first
            folder = device / "net" / name
            write(folder, speed=200_000 if up else -1)
            write(folder / "bonding_slave", mii_status="up" if up else "down")
            link(folder / "device", device)
            link(folder / "master", bond)
            link(self.root / "class/net" / name, folder)


def infiniband(
    root: Path, down: Container[int] = (), slow: Container[int] = (), missing: Container[int] = ()
) -> Sysfs:
    """A NIC of 400 Gb/s for each GPU, and a slower one for storage on each CPU."""
    tree = Sysfs(root)
    for gpu in range(GPUS):
        if gpu not in missing:
            tree.nic(f"mlx5_{gpu}", gpu, rate=200 if gpu in slow else 400, up=gpu not in down)
    for cpu in range(2):
        tree.nic(f"mlx5_{GPUS + cpu}", 4 * cpu, slot=-1, rate=100)
    return tree


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a folder that does not exist yet")
    for fault in ("down", "slow", "missing"):
        parser.add_argument(f"--{fault}", type=int, nargs="+", default=[], metavar="NIC")
    infiniband(**vars(parser.parse_args()))
