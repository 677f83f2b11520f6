"""A job that goes on until it is told to stop."""

import ctypes
import itertools
import random
import time
from ctypes import byref, c_void_p
from pathlib import Path

from calls import GLOBAL, cu, made, new_stream, rank, world
from jobs import Collective


def until_stopped(stop, comm=None, call=Collective, with_graph=False):
    """The ranks queue calls at their own pace, so that they are seldom at the same one."""
    comm, stream, pace = comm or world(), new_stream(), random.Random(rank())
    calls, last = [call(comm) for _ in range(4)], Path("last")
    calls[0].issue().check()
    if with_graph:
        captured, graph = call(comm), c_void_p()
        cu.StreamBeginCapture_v2(stream, GLOBAL)
        captured.issue(stream)
        cu.StreamEndCapture(stream, byref(graph))
        executable = made(cu.GraphInstantiateWithFlags, graph, ctypes.c_ulonglong(0))
    for step in itertools.count():
        if rank() == 0 and Path(stop).exists() and not last.exists():
            Path("draft").write_text(str(step + 3))
            Path("draft").rename(last)
        if last.exists() and step == int(last.read_text()):
            return
        for each in calls:
            each.fill(step)
        for each in calls:
            time.sleep(pace.random() / 10)
            each.issue(stream)
        if with_graph:
            captured.fill(step)
            cu.GraphLaunch(executable, stream)
        cu.StreamSynchronize(stream)
        for each in calls + ([captured] if with_graph else []):
            each.check()
