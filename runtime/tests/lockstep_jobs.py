"""Jobs whose data-parallel groups keep the promise of `--lockstep`, or break it."""

import ctypes
import json
import os
import time
from ctypes import byref, c_uint64
from pathlib import Path

from calls import asked, cu, nccl, new_stream, rank, refused, replayed, split
from jobs import AVERAGE, KINDS, MAX, SUM, Collective, data_parallel, leave_together

INVALID_USAGE = 5


class Tied(Collective):
    """Each group has other numbers, so that a chunk in the wrong group shows."""

    def __init__(self, comm, kind="AllGather", count=1024, *more):
        self.group = rank() % (int(os.environ["WORLD_SIZE"]) // asked(nccl.CommCount, comm))
        super().__init__(comm, kind, count, *more)

    def values(self, of):
        first = 3 * (7 * of + 100 * self.group + self.seed)
        return [first + 3 * (at % 251) for at in range(self.inputs * self.count)]


def every_tied_collective(tp, per_node):
    comm = data_parallel(tp, per_node)
    for kind in KINDS[:4]:
        for count in 4099, 4096, 4096:
            Tied(comm, kind, count).issue().check()
    for code, operator in ("i", AVERAGE), ("d", MAX):
        Tied(comm, "ReduceScatter", 2048, code, operator).issue().check()
    Tied(comm, "Broadcast").issue().check()
    leave_together(comm)


def message_bytes():
    counts = c_uint64(), c_uint64()
    nccl.StandInMessageBytes(*map(byref, counts))
    return [count.value for count in counts]


def counted_calls(tp, count, folder):
    """Notes what the second call of each collective sends and receives across the network."""
    comm, counted = data_parallel(tp), {}
    for kind in "AllGather", "ReduceScatter":
        Tied(comm, kind, count).issue().check()
        before = message_bytes()
        Tied(comm, kind, count).issue().check()
        counted[kind] = [new - old for new, old in zip(message_bytes(), before, strict=True)]
    Path(folder, f"{rank()}.json").write_text(json.dumps(counted))
    leave_together(comm)


def groups_streams_and_graphs(tp):
    comm, streams = data_parallel(tp), [new_stream(), new_stream()]
    for _ in range(2):
        calls = [Tied(comm, kind) for kind in ("AllGather", "Broadcast", "ReduceScatter")]
        time.sleep(0.3 * (rank() % tp == 1))
        nccl.GroupStart()
        for index, call in enumerate(calls):
            call.issue(streams[index % 2])
        nccl.GroupEnd()
        for call in calls:
            call.check()
    call = Tied(comm)
    with replayed(streams[0]):
        call.issue(streams[0])
    call.check()
    Tied(comm).issue(streams[1]).check()
    leave_together(comm)


def one_allgather(tp, backwards=False):
    comm = data_parallel(tp, backwards=backwards)
    Tied(comm).issue().check()
    leave_together(comm)


def two_communicators_with_a_late_group(tp):
    """As in FSDP. One rank is so late for the first call that its group misses its own meeting."""
    gathers = data_parallel(tp)
    sums, stream = split(gathers), new_stream()
    time.sleep(21 * (rank() == tp - 1))
    for _ in range(5):
        Tied(gathers).issue(stream).check()
        Tied(sums, "ReduceScatter").issue(stream).check()
    leave_together(gathers)


def broken_promise(tp, how, good_calls=1):
    """The last group strays. Each other rank's call fails, and leaves its output as it was."""
    comm, strays = data_parallel(tp), rank() % tp == tp - 1
    for _ in range(good_calls):
        Tied(comm).issue().check()
    if strays and how == "ends":
        return nccl.CommDestroy(comm) if rank() >= tp else os._exit(0)
    if not (strays and how == "is silent"):
        other = {"size": ("AllGather", 1000), "kind": ("ReduceScatter", 1024, "i", SUM)}
        call = Tied(comm, *other[how]) if strays else Tied(comm)
        before = call.result()
        for _ in range(2):
            with refused(INVALID_USAGE):
                call.issue()
        assert call.result() == before
        assert asked(nccl.CommGetAsyncError, comm) == INVALID_USAGE
        last_error = ctypes.CDLL("libnccl.so.2").ncclGetLastError
        last_error.restype = ctypes.c_char_p
        assert b"broke the promise" in last_error(comm)
    if how == "ends":
        return cu.CtxSynchronize()
    return leave_together(comm)
