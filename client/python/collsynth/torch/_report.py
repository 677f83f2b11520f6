"""Asks the preloaded library which calls ran on a plan."""

import ctypes
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Usage:
    """This process's calls of one collective in one group, on one plan or on none."""

    ranks: tuple[int, ...]
    """The `RANK` of each of the group's processes. Without that variable, they count from 0."""
    collective: str
    plan_id: str | None
    """The plan's id, which for a staged plan is the server's. None for calls that went to NCCL."""
    calls: int
    bytes: int
    """The sum of the calls' sizes, each as in nccl-tests."""


def report() -> list[Usage]:
    """The collectives that this process has called so far. Empty if no launcher has started it."""
    calls: Counter[tuple[tuple[int, ...], str, str | None]] = Counter()
    sizes = calls.copy()
    for row in _rows():
        ranks = tuple(row["ranks"] or range(row["rank_count"]))
        # The library adds up the sizes of a row's calls together, wherever they ran.
        bytes_on_plan = row["bytes"] * row["on_plan"] // (row["on_plan"] + row["on_nccl"])
        for plan_id, count, size in [
            (row["plan_id"], row["on_plan"], bytes_on_plan),
            (None, row["on_nccl"], row["bytes"] - bytes_on_plan),
        ]:
            if count:
                calls[ranks, row["collective"], plan_id] += count
                sizes[ranks, row["collective"], plan_id] += size
    return [
        Usage(ranks=key[0], collective=key[1], plan_id=key[2], calls=count, bytes=sizes[key])
        for key, count in calls.items()
    ]


def _rows() -> Any:
    write_report = getattr(ctypes.CDLL(None), "collsynth_report", None)
    if write_report is None:
        return []
    write_report.argtypes = ctypes.c_char_p, ctypes.c_size_t
    write_report.restype = ctypes.c_size_t
    buffer = ctypes.create_string_buffer(0)
    # The report grows while other threads make calls.
    while (length := write_report(buffer, len(buffer))) > len(buffer):
        buffer = ctypes.create_string_buffer(length)
    return json.loads(buffer.raw[:length])["calls"]
