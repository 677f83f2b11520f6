"""The client of a collsynth server. Sizes are bytes or texts such as "64M", and times are seconds.

A call that fails raises `ServerError`, with gRPC's `code` and the server's stable `reason`.
"""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any

from ._native import Connection, ServerError, parse_size
from .language import MSCCLProgram
from .topologies import Topology, load

__all__ = ["Answer", "Binding", "Client", "GroupSet", "Job", "Need", "Plan", "Submission"]

_File = str | os.PathLike[str] | None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All its times are predicted."""

    id: str
    method: str
    predicted_us: float
    bound_us: float
    limited_by: str
    nccl_us: float | None
    use_nccl: bool


@dataclass(frozen=True, kw_only=True)
class Answer:
    key: str
    plan: Plan
    cached: bool


@dataclass(frozen=True, kw_only=True)
class Submission:
    key: str
    plan: Plan
    served: bool


@dataclass(frozen=True)
class Need:
    collective: str
    min_size: int | str
    max_size: int | str | None = None
    _: KW_ONLY
    root: int = 0


@dataclass(frozen=True)
class GroupSet:
    """Groups of ranks that make the same calls at the same time."""

    name: str
    groups: Sequence[Sequence[int]]
    needs: Sequence[Need]
    _: KW_ONLY
    lockstep: bool = False
    """A promise that they also make them in the same order, and so may use each other's NICs."""


@dataclass(frozen=True, kw_only=True)
class Binding:
    set: str
    ranks: list[int]
    collective: str
    root: int | None
    min_size: int
    max_size: int
    plan: Plan | None
    priced_size: int | None = None
    """The size that the plan's times are for."""
    fallback: str | None
    """Why the group uses NCCL, if it does."""


@dataclass(frozen=True, kw_only=True)
class Job:
    id: str
    state: str
    bindings: list[Binding]
    stagings: dict[str, str]
    """Each node's staging state."""


class Client:
    """Each argument but the last has a `COLLSYNTH_` variable, as on the command line.

    `insecure` lets a token go to another machine without TLS. While the server is away, as during a
    restart, a call is repeated for `patience` seconds.
    """

    def __init__(
        self,
        server: str | None = None,
        *,
        token_file: _File = None,
        ca_file: _File = None,
        insecure: bool = False,
        patience: float = 30,
    ) -> None:
        self._connection = Connection(
            server or os.environ.get("COLLSYNTH_SERVER") or "127.0.0.1:7470",
            token_file or os.environ.get("COLLSYNTH_TOKEN_FILE") or None,
            ca_file or os.environ.get("COLLSYNTH_CA_FILE") or None,
            insecure or os.environ.get("COLLSYNTH_INSECURE") == "1",
            patience,
        )

    def plan(
        self,
        collective: str,
        topology: str | Topology,
        size: int | str,
        *,
        root: int = 0,
        in_place: bool = False,
        runtime: str = "agent",
        method: str | None = None,
        budget: float = 5,
    ) -> Answer:
        """The best plan so far. The search then goes on for `budget`: see `watch`."""
        question = {
            "collective": collective,
            "root": root,
            "size": parse_size(str(size)),
            "in_place": in_place,
            "runtime": runtime,
            "method": method,
        }
        machine = (load(topology) if isinstance(topology, str) else topology)._machine()
        answer = json.loads(self._connection.plan(machine, question, budget))
        return Answer(key=answer["key"], plan=_plan(answer["plan"]), cached=answer["cached"])

    def watch(self, key: str) -> Iterator[Plan]:
        """The plan now, and each better one until the search ends."""
        last = None
        for entry in self._states(key):
            if (plan := json.loads(entry)["plan"]) not in (None, last):
                last = plan
                yield _plan(plan)

    def _states(self, key: str) -> Iterator[str]:
        while True:
            states = self._connection.watch(key)
            try:
                yield from states
            except ServerError as error:
                if error.code != "UNAVAILABLE":
                    raise
            else:
                return

    def fetch(self, plan_id: str) -> bytes:
        """A plan's file, checked against its id."""
        return self._connection.fetch(plan_id)

    def submit(
        self, program: MSCCLProgram, size: int | str, *, runtime: str = "agent", pin: bool = False
    ) -> Submission:
        """Offers a program for its topology. It is served if it beats the cache's plan."""
        machine, size = program.topo._machine(), parse_size(str(size))
        answer = json.loads(self._connection.submit(program.lower(), machine, size, runtime, pin))
        return Submission(key=answer["key"], plan=_plan(answer["plan"]), served=answer["served"])

    def create_job(
        self,
        job_id: str,
        ranks: Sequence[tuple[str, int]],
        group_sets: Sequence[GroupSet],
        *,
        runtime: str = "agent",
        prefer_plans: bool = False,
        lifetime: float | None = None,
        deadline: float = 30,
    ) -> Job:
        """Fixes a plan, or NCCL, for each need. `ranks` has the node and the GPU of each rank."""
        spec = {
            "ranks": ranks,
            "sets": [
                (each.name, each.groups, [_need(n) for n in each.needs], each.lockstep)
                for each in group_sets
            ],
            "runtime": runtime,
            "prefer_plans": prefer_plans,
            "lifetime": lifetime,
        }
        return _job(self._connection.create_job(job_id, spec, deadline))

    def job(self, job_id: str) -> Job:
        return _job(self._connection.job(job_id))

    def end_job(self, job_id: str) -> None:
        self._connection.end_job(job_id)


def _need(need: Need) -> tuple[str, int, int, int]:
    least, most = (parse_size(str(size)) for size in (need.min_size, need.max_size or 0))
    return need.collective, need.root, least, most


def _plan(plan: dict[str, Any]) -> Plan:
    return Plan(**{field.name: plan[field.name] for field in fields(Plan)})


def _binding(binding: dict[str, Any]) -> Binding:
    binding["plan"] = binding["plan"] and _plan(binding["plan"])
    binding["fallback"] = binding["fallback"] and binding["fallback"]["reason"]
    return Binding(**{field.name: binding[field.name] for field in fields(Binding)})


def _job(text: str) -> Job:
    job = json.loads(text)
    return Job(
        id=job["id"],
        state=job["state"],
        bindings=[_binding(each) for each in job["bindings"]],
        stagings={each["node"]: each["state"] for each in job["stagings"]},
    )
