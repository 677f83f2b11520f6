"""Counts which calls ran on a plan."""

import atexit
import os
import sys
import threading
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Usage:
    """This process's calls of one collective in one group, on one plan or on none."""

    ranks: tuple[int, ...]
    """The group's global ranks."""
    collective: str
    plan_id: str | None
    """The plan's id in the server's cache. None for calls that went to NCCL or Gloo."""
    calls: int
    bytes: int
    """The sum of the calls' sizes, each as in nccl-tests."""


_lock = threading.Lock()
_totals: dict[tuple[tuple[int, ...], str, str | None], tuple[int, int]] = {}


def report() -> list[Usage]:
    """The collectives that this process has called so far."""
    with _lock:
        return [
            Usage(ranks=ranks, collective=collective, plan_id=plan_id, calls=calls, bytes=size)
            for (ranks, collective, plan_id), (calls, size) in _totals.items()
        ]


def count(ranks: tuple[int, ...], collective: str, plan: str | None, size: int) -> None:
    with _lock:
        calls, sizes = _totals.get((ranks, collective, plan), (0, 0))
        _totals[ranks, collective, plan] = calls + 1, sizes + size


@atexit.register
def _print_report() -> None:
    if os.environ.get("COLLSYNTH_REPORT", "") in ("", "0"):
        return
    for usage in report():
        way = f"on plan {usage.plan_id[:12]}" if usage.plan_id else "on no plan"
        sys.stderr.write(
            f"collsynth: {usage.collective} in a group of {len(usage.ranks)} from rank "
            f"{usage.ranks[0]}: {usage.calls} calls, {usage.bytes} bytes, {way}\n"
        )
