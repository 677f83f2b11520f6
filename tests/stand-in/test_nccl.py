"""The stand-in NCCL does what NCCL's manual says."""

import ctypes
import math
import socket
import struct
import threading
import time
from ctypes import byref, c_size_t, c_void_p

import pytest
from calls import (
    GLOBAL,
    I32,
    SUM,
    UniqueId,
    add_up,
    asked,
    cu,
    download,
    made,
    nccl,
    new_stream,
    new_unique_id,
    rank,
    refused,
    shared_unique_id,
    upload,
    use_device,
    world,
)

PRODUCT, MAX, MIN, AVERAGE = 1, 2, 3, 4
IN_PROGRESS = 7


def each_collective():
    comm, count, root = world(), 70_001, 1  # A part is longer than the rings that carry it.
    parts = [[[i + 7 * r + 100 * p for i in range(count)] for p in range(3)] for r in range(3)]
    sums = [[sum(values) for values in zip(*same_part)] for same_part in zip(*parts)]
    data = upload([value for part in parts[rank()] for value in part])
    for name, options, expected in [
        ("AllReduce", [SUM], [sums[0]]),
        ("ReduceScatter", [SUM], [sums[rank()]]),
        ("Reduce", [SUM, root], [sums[0]] * (rank() == root)),
        ("AllGather", [], [own[0] for own in parts]),
        ("AlltoAll", [], [own[rank()] for own in parts]),
        ("Broadcast", [root], [parts[root][0]]),
        ("Gather", [root], [own[0] for own in parts] * (rank() == root)),
        ("Scatter", [root], [parts[root][rank()]]),
    ]:
        output = upload([-1] * 3 * count)
        getattr(nccl, name)(data, output, c_size_t(count), I32, *options, comm, None)
        written = [value for part in expected for value in part]
        assert download(output, 3 * count) == written + [-1] * (3 * count - len(written)), name
    nccl.GroupStart()
    nccl.Send(data, c_size_t(count), I32, (rank() + 1) % 3, comm, new_stream())
    nccl.Recv(output, c_size_t(count), I32, (rank() - 1) % 3, comm, new_stream())
    nccl.GroupEnd()
    assert download(output, count) == parts[rank() - 1][0]
    nccl.Bcast(data, c_size_t(count), I32, root, comm, None)
    assert download(data, count) == parts[root][0]


def test_each_collective(run):
    run(each_collective, ranks=3)


def arithmetic():
    comm = world()
    # NCCL's type, struct's code, the operator, both ranks' values and the result.
    # bf16 and the floats of 8 bits are given by their bits.
    for kind, code, operator, values, expected in [
        (0, "b", SUM, [127, 2], -127),
        (0, "b", AVERAGE, [-3, -4], -3),
        (1, "B", MAX, [200, 100], 200),
        (2, "i", MIN, [-5, 3], -5),
        (3, "I", AVERAGE, [3, 4], 3),
        (4, "q", PRODUCT, [2**40, -3], -3 * 2**40),
        (5, "Q", MAX, [2**63, 1], 2**63),
        (6, "e", SUM, [2048, 3], 2052),
        (6, "e", SUM, [2**-24, 2**-23], 3 * 2**-24),
        (6, "e", SUM, [49152, 32768], math.inf),
        (6, "e", AVERAGE, [49152, 32768], 40960),
        (7, "f", AVERAGE, [2.0**127, 2.0**127], 2.0**127),
        (8, "d", SUM, [1, 2**-40], 1 + 2**-40),
        (9, "H", SUM, [0x4380, 0x4040], 0x4382),  # 256 + 3 rounds to 260.
        (10, "B", SUM, [0x38, 0x40], 0x44),  # 1 + 2
        (10, "B", SUM, [0x7E, 0x7E], 0x7E),  # 448 is the most.
        (11, "B", PRODUCT, [0x40, 0xC2], 0xC6),  # 2 * -3
    ]:
        data = upload([values[rank()]], code)
        nccl.AllReduce(data, data, c_size_t(1), kind, operator, comm, None)
        assert download(data, 1, code) == [expected], (kind, operator, values)
    operator, data = ctypes.c_int(), upload([5])
    nccl.RedOpCreatePreMulSum(byref(operator), byref(ctypes.c_int(2 + rank())), I32, 1, comm)
    nccl.AllReduce(data, data, c_size_t(1), I32, operator, comm, None)
    assert download(data) == [25]


def test_arithmetic(run):
    run(arithmetic, ranks=2)


def one_thread_for_all_gpus(how):
    comms = (c_void_p * 3)()
    if how == "all":
        nccl.CommInitAll(comms, 3, (ctypes.c_int * 3)(5, 4, 3))
    else:
        unique = new_unique_id()
        nccl.GroupStart()
        for place in range(3):
            use_device(5 - place)
            nccl.CommInitRank(byref(comms, 8 * place), 3, unique, place)
        nccl.GroupEnd()
    comms, buffers = [c_void_p(comm) for comm in comms], []
    for comm in comms:
        use_device(asked(nccl.CommCuDevice, comm))
        buffers.append(upload([asked(nccl.CommCuDevice, comm)]))
    nccl.GroupStart()
    for data, comm in zip(buffers, comms):
        add_up(data, comm)
    assert download(buffers[-1]) == [3]
    nccl.GroupEnd()
    assert download(buffers[-1]) == [12]


@pytest.mark.parametrize("how", ["all", "grouped"])
def test_one_thread_for_all_gpus(run, how):
    run(one_thread_for_all_gpus, how)


def split_and_shrink():
    comm, half, rest = world(), c_void_p(), c_void_p()
    nccl.CommSplit(comm, -1 if rank() == 1 else 0, -rank(), byref(half), None)
    if rank() == 1:
        assert not half
    else:
        assert asked(nccl.CommUserRank, half) == {3: 0, 2: 1, 0: 2}[rank()]
        add_up(data := upload([rank()]), half)
        assert download(data) == [5]
    if rank() != 2:
        add_up(upload([0]), comm, new_stream())  # Rank 2 never joins this.
        nccl.CommShrink(comm, byref(ctypes.c_int(2)), 1, byref(rest), None, 1)
        add_up(data := upload([rank()]), rest)
        assert download(data) == [4] and asked(nccl.CommCount, rest) == 3


def test_split_and_shrink(run):
    run(split_and_shrink, ranks=4)


def replay_between_eager_calls():
    comm, data, stream, graph = world(), upload([1]), new_stream(), c_void_p()
    cu.StreamBeginCapture_v2(stream, GLOBAL)
    add_up(data, comm, stream)
    cu.StreamEndCapture(stream, byref(graph))
    executable = made(cu.GraphInstantiateWithFlags, graph, c_size_t(0))
    for _ in range(3):
        # No event is needed: NCCL orders a communicator's kernels by itself.
        cu.GraphLaunch(executable, stream)
        add_up(data, comm, new_stream())
    assert download(data) == [2**6]


def test_replay_between_eager_calls(run):
    run(replay_between_eager_calls, ranks=2)


def lose_a_peer(error):
    comm, data = world(), upload([1])
    if rank() == 0:
        add_up(data, comm)
        nccl.CommDestroy(comm)
        return
    add_up(data, comm)
    add_up(data, comm)

    def watch():
        time.sleep(1.5)
        while asked(nccl.CommGetAsyncError, comm) != error:
            time.sleep(0.05)
        nccl.CommAbort(comm)

    watchdog = threading.Thread(target=watch)
    watchdog.start()
    assert download(data) == [2]
    watchdog.join()
    with refused(4):
        add_up(data, comm)


@pytest.mark.parametrize("nodes, error", [(1, 0), (2, 6)])
def test_abort_after_a_lost_peer(run, nodes, error):
    run(lose_a_peer, error, ranks=2, nodes=nodes)


def set_up_without_blocking():
    config = struct.pack("QIIi", 24, 0xCAFEBEEF, 23203, 0)
    unique, comms = new_unique_id(), [c_void_p(), c_void_p()]
    for place, comm in enumerate(comms):
        use_device(place)
        with refused(IN_PROGRESS):
            nccl.CommInitRankConfig(byref(comm), 2, unique, place, config)
        assert place or asked(nccl.CommGetAsyncError, comm) == IN_PROGRESS
    while asked(nccl.CommGetAsyncError, comms[0]) == IN_PROGRESS:
        time.sleep(0.01)
    assert asked(nccl.CommCount, comms[0]) == 2


def misuse():
    comm, data = world(), upload([1])
    with refused(5):
        nccl.GroupEnd()
    with refused(5):
        nccl.CommInitAll((c_void_p * 2)(), 2, (ctypes.c_int * 2)(1, 1))
    for arguments in [(2, I32, SUM, 0), (1, 12, SUM, 0), (1, I32, 5, 0), (1, I32, SUM, 1)]:
        nccl.GroupStart()
        with refused(4):
            nccl.Reduce(data, data, c_size_t(arguments[0]), *arguments[1:], comm, None)
        with refused(4):
            nccl.GroupEnd()


@pytest.mark.parametrize("program", [set_up_without_blocking, misuse])
def test_statuses(run, program):
    run(program)


def tell_the_version(expected):
    version = ctypes.c_int()
    nccl.GetVersion(byref(version))
    assert version.value == expected


def test_the_version_can_be_chosen(run):
    run(tell_the_version, 30000, STAND_IN_NCCL_VERSION=30000)


def read_unique_ids():
    one, other = bytes(new_unique_id()), bytes(new_unique_id())
    family, port, host = struct.unpack_from("HH4s", one, 8)
    assert (family, socket.inet_ntoa(host)) == (socket.AF_INET, "127.0.0.1") and port
    assert one[:8] != other[:8] and not any(one[16:])
    use_device()
    with refused(4):
        made(nccl.CommInitRank, 1, UniqueId(), 0)


def test_the_layout_of_a_unique_id(run):
    run(read_unique_ids)


def join_with_marks(marks, status):
    use_device(rank())
    unique = shared_unique_id("id")
    unique.bytes[127] = marks[rank()]
    with refused(status):
        made(nccl.CommInitRank, 2, unique, rank())


@pytest.mark.parametrize("marks, status", [([7, 7], 0), ([7, 0], 5)])
def test_the_end_of_a_unique_id_is_free_but_must_agree(run, marks, status):
    run(join_with_marks, marks, status, ranks=2)
