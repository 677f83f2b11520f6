"""Jobs that know only NCCL and CUDA. Each checks its own results."""

import ctypes
import os
import struct
import threading
import time
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

from calls import (
    GLOBAL,
    UniqueId,
    asked,
    cu,
    download,
    from_rank_0,
    made,
    nccl,
    new_stream,
    new_unique_id,
    one_thread_for,
    order,
    rank,
    refused,
    upload,
    use_device,
    world,
)

KINDS = [
    "AllReduce",
    "AllGather",
    "ReduceScatter",
    "AlltoAll",
    "Broadcast",
    "Reduce",
    "Gather",
    "Scatter",
]
TYPES = {"b": 0, "B": 1, "i": 2, "I": 3, "q": 4, "Q": 5, "e": 6, "f": 7, "d": 8}
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
INVALID_ARGUMENT = 4


class Collective:
    """One call, on fresh buffers. Odd ranks call in place, and every third is misaligned."""

    def __init__(self, comm, kind="AllReduce", count=1000, code="i", operator=SUM, root=1):
        self.comm, self.kind, self.count = comm, kind, count
        self.code, self.operator, self.root = code, operator, root
        self.rank, self.ranks = asked(nccl.CommUserRank, comm), asked(nccl.CommCount, comm)
        self.inputs = self.ranks if kind in ("ReduceScatter", "AlltoAll", "Scatter") else 1
        self.outputs = self.ranks if kind in ("AllGather", "AlltoAll", "Gather") else 1
        width, parts = struct.calcsize(code), max(self.inputs, self.outputs)

        def buffer():
            return upload([0] * (parts * count + 1), code).value + width * (self.rank % 3 == 0)

        self.input = self.output = buffer()
        if self.rank % 2 == 0 or kind == "AlltoAll":
            self.output = buffer()
        elif self.inputs != self.outputs:
            own = self.input + self.rank * count * width
            self.input, self.output = (own, self.output) if self.inputs == 1 else (self.input, own)
        self.fill(0)

    def values(self, of):
        return [1 + (of * 7 + at + self.seed) % 3 for at in range(self.inputs * self.count)]

    def fill(self, seed):
        self.seed = seed
        data = struct.pack(f"{self.inputs * self.count}{self.code}", *self.values(self.rank))
        cu.MemcpyHtoD_v2(c_void_p(self.input), data, c_size_t(len(data)))
        cu.StreamSynchronize(None)

    def issue(self, stream=None, suffix="", *more):
        operator = [self.operator] * ("Reduce" in self.kind)
        root = [self.root] * (self.kind in KINDS[4:])
        buffers = c_void_p(self.input), c_void_p(self.output), c_size_t(self.count)
        call = getattr(nccl, self.kind + suffix)
        call(*buffers, TYPES[self.code], *operator, *root, self.comm, stream, *more)
        return self

    def expected(self):
        rows = [self.values(of) for of in range(self.ranks)]
        own = slice(self.rank * self.count, (self.rank + 1) * self.count)
        if "Reduce" in self.kind:
            divide = (lambda a, b: a / b) if self.code in "efd" else (lambda a, b: a // b)
            reduce = [sum, product, max, min, lambda terms: divide(sum(terms), len(terms))]
            rows = [[reduce[self.operator](terms) for terms in zip(*rows, strict=True)]]
        elif self.kind in ("Broadcast", "Scatter"):
            rows = [rows[self.root]]
        return [value for row in rows for value in (row[own] if self.inputs > 1 else row)]

    def result(self):
        return download(c_void_p(self.output), self.outputs * self.count, self.code)

    def check(self):
        found = self.result()
        if self.kind not in ("Reduce", "Gather") or self.rank == self.root:
            assert found == self.expected(), vars(self)


def product(terms):
    return terms[0] * product(terms[1:]) if terms else 1


def sums(comm=None, counts=(1000, 1000, 50_000)):
    comm = comm or world()
    for count in counts:
        Collective(comm, count=count).issue().check()


def sums_on_gpu(device):
    """As `sums`, with all ranks in the job but each on the GPU that it is told."""
    use_device(device)
    sums(made(nccl.CommInitRank, int(os.environ["WORLD_SIZE"]), shared_id("id"), rank()))


def data_parallel(tp, per_node=None, backwards=False):
    """This rank's group of those that `--tp` leaves. Each node's ranks have its first GPUs."""
    use_device(rank() % (per_node or tp))
    everyone = made(nccl.CommInitRank, int(os.environ["WORLD_SIZE"]), shared_id("id"), rank())
    group = c_void_p()
    nccl.CommSplit(everyone, rank() % tp, -rank() if backwards else rank(), byref(group), None)
    return group


def wait_for_all():
    Path(f"done-{rank()}").touch()
    while len(list(Path().glob("done-*"))) < int(os.environ["WORLD_SIZE"]):
        time.sleep(0.02)


def leave_together(comm):
    """Rank 0 has the hub of every group, so it must not end before they have all met."""
    wait_for_all()
    nccl.CommDestroy(comm)


def shared_id(name):
    return UniqueId.from_buffer_copy(from_rank_0(name, lambda: bytes(new_unique_id())))


def every_collective(counts=(1, 1021, 4096)):
    comm = world()
    for kind in KINDS:
        for count in counts:
            Collective(comm, kind, count).issue().check()


def every_type_and_operator():
    comm = world()
    for code in TYPES:
        for operator in range(5):
            Collective(comm, "ReduceScatter", 301, code, operator).issue().check()


def average_of_the_largest_halves():
    comm, data = world(), upload([65504.0] * 64, "e")
    nccl.AllReduce(data, data, c_size_t(64), TYPES["e"], AVERAGE, comm, None)
    assert all(65000 < value <= 65504 for value in download(data, 64, "e"))


def halves_that_add_up_only_in_f32():
    """Past 2048 a half counts in twos, so a sum that is rounded on its way loses the ones."""
    comm, data = world(), upload([2048.0 if at % 8 == rank() else 1.0 for at in range(4096)], "e")
    nccl.AllReduce(data, data, c_size_t(4096), TYPES["e"], SUM, comm, None)
    assert download(data, 4096, "e") == [2056.0] * 4096


def plans_back_to_back():
    """Nothing waits in between, so a quick rank is in its next plan while a slow one is not."""
    comm, streams = world(), [new_stream(), new_stream()]
    shapes = [(kind, count) for count in (40, 30_000) for kind in KINDS]
    for kind, count in shapes:
        Collective(comm, kind, count).issue().check()
    calls = [Collective(comm, *shapes[index * 7 % len(shapes)]) for index in range(48)]
    for index, call in enumerate(calls):
        time.sleep(0.02 * (index % 5 == rank()))
        call.issue(streams[index // 3 % 2])
    for call in calls:
        call.check()


def one_thread_drives(devices):
    comms = (c_void_p * len(devices))()
    nccl.CommInitAll(comms, len(devices), (ctypes.c_int * len(devices))(*devices))
    drive(devices, map(c_void_p, comms))


def drive(devices, comms):
    ranks = list(zip(devices, comms, strict=True))
    for _ in range(2):
        calls = [(use_device(d), Collective(comm, kind)) for d, comm in ranks for kind in KINDS]
        nccl.GroupStart()
        for context, call in calls:
            cu.CtxSetCurrent(context)
            call.issue()
        nccl.GroupEnd()
        for context, call in calls:
            cu.CtxSetCurrent(context)
            call.check()
    for _, comm in ranks:
        nccl.CommDestroy(comm)


def in_threads(work, count):
    threads = [threading.Thread(target=work, args=[own]) for own in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


def a_thread_for_each_gpu(ranks):
    unique, done = new_unique_id(), []

    def be(own):
        use_device(own)
        sums(made(nccl.CommInitRank, ranks, unique, own))
        done.append(own)

    in_threads(be, ranks)
    assert len(done) == ranks


def graph_over_two_streams():
    comm, main, side, other = world(), new_stream(), new_stream(), new_stream()
    calls = [Collective(comm), Collective(comm, "AllGather"), Collective(comm, count=7)]
    for call in calls[:2]:
        call.issue().check()
    graph = c_void_p()
    cu.StreamBeginCapture_v2(main, GLOBAL)
    order(main, side)
    for call, stream in zip(calls, [main, side, main], strict=True):
        call.issue(stream)
    order(side, main)
    cu.StreamEndCapture(main, byref(graph))
    executable = made(cu.GraphInstantiateWithFlags, graph, ctypes.c_ulonglong(0))
    for seed in range(1, 4):
        eager = Collective(comm)
        for call in calls:
            call.fill(seed)
        cu.GraphLaunch(executable, main)
        for call in [eager.issue(other), *calls]:
            call.check()


def group_of_two_communicators():
    """On one stream: a call of NCCL's, a plan, and a message that only two of the ranks have."""
    first, second, stream = world("first"), world("second"), new_stream()
    sums(second, [1000])
    calls, data, fp8 = [Collective(second), Collective(second)], upload([0] * 8), 10
    nccl.GroupStart()
    nccl.AllReduce(data, data, c_size_t(16), fp8, SUM, first, stream)
    calls[0].issue(stream)
    # Without a config, this form is the plain one.
    calls[1].issue(stream, *(["Config", None] if rank() == 0 else []))
    if rank() < 2:
        message = nccl.Recv if rank() else nccl.Send
        message(c_void_p(data.value + 16), c_size_t(4), TYPES["i"], 1 - rank(), second, stream)
    nccl.GroupEnd()
    for call in calls:
        call.check()


def group_that_nccl_has_begun():
    """Only rank 0 has a call in it that must go to NCCL at once."""
    comm, stream = world(), new_stream()
    alone = made(nccl.CommInitRank, 1, new_unique_id(), 0)
    sums(comm, [1000])
    call, data, operator = Collective(comm), upload([1.0] * 8, "f"), ctypes.c_int()
    nccl.RedOpCreatePreMulSum(byref(operator), byref(ctypes.c_float(2)), TYPES["f"], 1, alone)
    nccl.GroupStart()
    call.issue(stream)
    if rank() == 0:
        nccl.AllReduce(data, data, c_size_t(8), TYPES["f"], operator, alone, stream)
    nccl.GroupEnd()
    call.check()
    assert download(data, 8, "f") == [2.0 if rank() == 0 else 1.0] * 8


def message_that_waits_beside_a_plan():
    """The last rank's message is sent before a sum, and received after it."""
    comm, main, side = world(), new_stream(), new_stream()
    last, data = asked(nccl.CommCount, comm) - 1, upload([7 + rank()] * 8)

    def message():
        if rank() in (0, last):
            call = nccl.Send if rank() else nccl.Recv
            call(data, c_size_t(8), TYPES["i"], last - rank(), comm, side)

    sums(comm, [1000])
    nccl.GroupStart()
    message()
    call = Collective(comm).issue(main)
    nccl.GroupEnd()
    call.check()
    assert download(data, 8) == [7 + (rank() or last)] * 8


def each_process_drives(devices):
    drive(range(devices), one_thread_for(devices))


def children(colors):
    parent, child = world(), c_void_p()
    nccl.CommSplit(parent, colors[rank()], -rank(), byref(child), None)
    sums(child, [1000])
    nccl.CommDestroy(child)
    # Rank 0 has the hub of every child, so it must not end before they have met.
    sums(parent, [1000])


def data_parallel_sums(tp):
    comm = data_parallel(tp)
    sums(comm, [1000])
    leave_together(comm)


def child_that_outlives_rank_0():
    parent, child = world(), c_void_p()
    nccl.CommSplit(parent, int(rank() > 0), rank(), byref(child), None)
    pid = from_rank_0("pid", lambda: str(os.getpid()).encode()).decode()
    if rank() > 0:
        sums(child, [1000])
    wait_for_all()
    if rank() > 0:
        while Path("/proc", pid).exists():
            time.sleep(0.02)
        sums(child, [9000] * 3 + [1000])


def sums_of_several_tiles(kind, mebibytes):
    """Bytes that repeat every 251, so that a piece in the wrong place shows."""
    comm, total = world(), mebibytes << 20
    ranks = asked(nccl.CommCount, comm)
    count = (total // ranks if kind != "AllReduce" else total) + 3
    inputs = ranks if kind == "ReduceScatter" else 1

    def repeated(pattern, start, length):
        return (bytes(pattern) * (length // 251 + 2))[start % 251 :][:length]

    patterns = [[(at * (of + 1)) % 29 for at in range(251)] for of in range(ranks)]
    summed = [sum(terms) for terms in zip(*patterns, strict=True)]
    expected = repeated(summed, rank() * count * (inputs > 1), count)
    if kind == "AllGather":
        expected = b"".join(repeated(pattern, 0, count) for pattern in patterns)
    given = repeated(patterns[rank()], 0, inputs * count)
    source, target = (made(cu.MemAlloc_v2, c_size_t(len(data))) for data in (given, expected))
    cu.MemcpyHtoD_v2(source, given, c_size_t(len(given)))
    cu.StreamSynchronize(None)
    operator = [SUM] * ("Reduce" in kind)
    getattr(nccl, kind)(source, target, c_size_t(count), TYPES["B"], *operator, comm, None)
    found = ctypes.create_string_buffer(len(expected))
    cu.MemcpyDtoH_v2(found, target, c_size_t(len(expected)))
    assert found.raw == expected


def group_over_two_streams():
    """Each call's buffers are written before it, and read after it, on the other call's stream."""
    comm, streams = world(), [new_stream(), new_stream()]
    sums(comm, [1000])
    calls, size = [Collective(comm), Collective(comm)], c_size_t(4000)
    spares = [upload(call.values(rank())) for call in calls]
    crossed = list(zip(calls, spares, reversed(streams), strict=True))
    for call, spare, stream in crossed:
        cu.MemcpyDtoDAsync_v2(c_void_p(call.input), spare, size, stream)
    nccl.GroupStart()
    for call, stream in zip(calls, streams, strict=True):
        call.issue(stream)
    nccl.GroupEnd()
    for call, spare, stream in crossed:
        cu.MemcpyDtoDAsync_v2(spare, c_void_p(call.output), size, stream)
    assert all(download(spare, 1000) == call.expected() for call, spare, _ in crossed)


def race_beside_a_waiting_receive():
    """Two threads. One's receive waits for a send that comes after a call of a new size."""
    ids, done = [new_unique_id(), new_unique_id()], []

    def be(own):
        use_device(own)
        comm, other = (made(nccl.CommInitRank, 2, unique, own) for unique in ids)
        stream, side = new_stream(), new_stream()
        sums(comm, [1000])
        call, message = Collective(comm, count=2000), (upload([0]), c_size_t(1), TYPES["i"])
        if own == 0:
            nccl.Recv(*message, 1, other, side)
        call.issue(stream)
        cu.StreamSynchronize(stream)
        if own == 1:
            nccl.Send(*message, 0, other, side)
        done.append(call.check())

    in_threads(be, 2)
    assert len(done) == 2


def abort_of_a_parent_that_shares():
    """Rank 0 never makes the child's second call."""
    parent, child, stream = world(), c_void_p(), new_stream()
    nccl.CommSplit(parent, 0, rank(), byref(child), None)
    sums(child, [1000])
    if rank() != 0:
        Collective(child).issue(stream)
    nccl.CommAbort(parent)
    cu.StreamSynchronize(stream)


def late_rank(seconds, is_new_size):
    comm = world()
    sums(comm, [1000])
    time.sleep(seconds * (rank() == 1))
    sums(comm, [9000 if is_new_size else 1000] * 3)


def ended_while_waiting(how):
    """Rank 0 never makes the second call."""
    comm, stream = world(), new_stream()
    sums(comm, [1000])
    if rank() != 0:
        Collective(comm).issue(stream)
        time.sleep(0.5)
        with refused(600):
            cu.StreamQuery(stream)
    if how == "abort":
        nccl.CommAbort(comm)
    elif how == "revoke":
        nccl.CommRevoke(comm, 0)
    elif rank() != 0:
        smaller = c_void_p()
        nccl.CommShrink(comm, byref(ctypes.c_int(0)), 1, byref(smaller), None, 1)
        sums(smaller)
    cu.StreamSynchronize(stream)


def free_bytes():
    free, total = c_size_t(), c_size_t()
    cu.MemGetInfo_v2(byref(free), byref(total))
    return free.value


def memory_comes_back(most_mebibytes=128):
    use_device(rank())
    for turn in range(12):
        call = Collective(world(f"turn{turn}"))
        before = free_bytes()
        call.issue().check()
        if turn == 0:
            assert 100 << 20 < before - free_bytes() <= most_mebibytes << 20
        (nccl.CommAbort if turn % 2 else nccl.CommDestroy)(call.comm)


def many_communicators(count):
    for comm in [world(f"number{number}") for number in range(count)]:
        sums(comm, [1000])


def calls_that_are_not_ours():
    comm = world()
    sums(comm, [1000])
    with refused(INVALID_ARGUMENT):
        Collective(comm, "Broadcast", root=9).issue()
    data, operator = upload([1.0 + rank()] * 8, "f"), ctypes.c_int()
    nccl.GroupStart()
    nccl.RedOpCreatePreMulSum(byref(operator), byref(ctypes.c_float(2)), TYPES["f"], 1, comm)
    nccl.AllReduce(data, data, c_size_t(8), TYPES["f"], operator, comm, None)
    nccl.RedOpDestroy(operator, comm)
    nccl.GroupEnd()
    assert download(data, 8, "f") == [6.0] * 8


def sums_with_config(blocking=1, most_blocks=-(2**31), split_share=-(2**31)):
    use_device(rank())
    fields = blocking, -(2**31), -(2**31), most_blocks, 0, split_share
    config = struct.pack("QII4iPi4x", 48, 0xCAFEBEEF, 21800, *fields)
    comm, state, ranks = c_void_p(), ctypes.c_int(7), int(os.environ["WORLD_SIZE"])
    raw = ctypes.CDLL("libnccl.so.2")
    assert raw.ncclCommInitRankConfig(byref(comm), ranks, shared_id("id"), rank(), config) in (0, 7)
    while state.value:
        nccl.CommGetAsyncError(comm, byref(state))
    if blocking:
        sums(comm)
