"""Which ranks can send to which, and how much."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from .._native import Wired

__all__ = ["Topology", "load"]

# Sources, destinations, the units that all their transfers share, and a name.
Switch = tuple[list[int], list[int], int, str]


class Topology:
    """`links[dst][src]` counts units of 25 GB/s."""

    def __init__(self, name: str, links: list[list[int]], switches: Sequence[Switch] = ()) -> None:
        self.name, self.links, self.switches = name, links, list(switches)
        self._loaded: Wired | None = None
        for _, _, units, switch in self.switches:
            if units <= 0:
                raise ValueError(f"the switch {switch} needs a bandwidth above zero")

    def num_nodes(self) -> int:
        return len(self.links)

    def nodes(self) -> range:
        return range(len(self.links))

    def link(self, src: int, dst: int) -> int:
        return self.links[dst][src]

    def sources(self, dst: int) -> Iterator[int]:
        return (src for src in self.nodes() if self.link(src, dst) > 0)

    def destinations(self, src: int) -> Iterator[int]:
        return (dst for dst in self.nodes() if self.link(src, dst) > 0)

    def bandwidth_constraints(self) -> Iterator[Switch]:
        """Each link as a switch of its own, and then the switches."""
        for dst in self.nodes():
            yield from (([s], [dst], self.link(s, dst), f"{s}→{dst}") for s in self.sources(dst))
        yield from self.switches

    def _machine(self) -> Wired:
        import json

        # Once it is edited, it is no longer the machine that was loaded.
        if (
            self._loaded
            and not self.switches
            and self.links == self._loaded.links(only_nvlink=False)
        ):
            return self._loaded
        return Wired.parse(json.dumps({"links": self.links, "switches": self.switches}))


def load(
    source: str | os.PathLike[str],
    *,
    nodes: int | None = None,
    gpus: Sequence[int] = (),
    without_links: Sequence[tuple[int, int]] = (),
) -> Topology:
    """A name or a file, as `-t` takes it. Plans for it are priced on its real links."""
    machine = Wired.load(os.fspath(source), nodes, gpus, without_links)
    topology = Topology(os.fspath(source), machine.links(only_nvlink=False))
    topology._loaded = machine
    return topology


def matrix(ranks: int, units: Callable[[int, int], int]) -> list[list[int]]:
    """Links from a function of the source and the destination."""
    return [
        [0 if src == dst else int(units(src, dst)) for src in range(ranks)] for dst in range(ranks)
    ]
