"""NCCL's windows: when they are real, what they reach, and how long they last."""

import os
from ctypes import byref, c_size_t, c_void_p

import pytest
from calls import (
    FAULT,
    IpcHandle,
    Toy,
    add_up,
    cu,
    download,
    from_rank_0,
    group,
    made,
    nccl,
    new_stream,
    one_thread_for,
    rank,
    refused,
    shifted,
    split,
    upload,
    use_device,
    world,
)

BYTES = 8192
RACK = {"STAND_IN_CLUSTER": 1}
CUDA_ERROR, INVALID_ARGUMENT, INVALID_USAGE = 1, 4, 5


def allocate():
    buffer = made(nccl.MemAlloc, c_size_t(BYTES))
    cu.MemsetD8_v2(buffer, 0, c_size_t(BYTES))
    cu.CtxSynchronize()
    return buffer


def register(comm, buffer, size=BYTES):
    window = c_void_p()
    nccl.CommWindowRegister(comm, buffer, c_size_t(size), byref(window), 0)
    return window


def pointer(window, peer, offset=0):
    address = c_void_p(1)
    nccl.GetPeerDevicePointer(window, c_size_t(offset), peer, byref(address))
    return address


def meet(comm):
    add_up(data := upload([0]), comm)
    download(data)


def write_to_the_team(cliques, team_size):
    os.environ["STAND_IN_CLIQUE"] = cliques[rank()]
    comm, buffer = world(), allocate()
    window = register(comm, buffer)
    assert bool(window) == bool(team_size)
    if not window:
        return
    in_team = [int(peer // team_size == rank() // team_size) for peer in range(4)]
    for peer in range(4):
        address = pointer(window, peer, 4 * rank())
        assert bool(address) == in_team[peer]
        if address:
            Toy()(None, address, blocks=rank() + 1)
    meet(comm)
    assert download(buffer, 4) == [(peer + 1) * in_team[peer] for peer in range(4)]


@pytest.mark.parametrize(
    "nodes, cliques, variables, team_size",
    [
        (1, "0000", {}, 4),
        (1, "0000", {"NCCL_MNNVL_ENABLE": 0, "STAND_IN_NO_PEER": 7}, 4),
        (1, "0000", {"STAND_IN_NO_PEER": 3}, 0),
        (1, "0000", {"NCCL_WIN_ENABLE": 0}, 0),
        (1, "0000", {"NCCL_CUMEM_ENABLE": 0}, 0),
        (2, "0000", {}, 0),
        (2, "0000", {"STAND_IN_GIN": 1}, 2),
        (2, "5555", RACK, 4),
        (2, "5555", RACK | {"NCCL_MNNVL_ENABLE": 0}, 0),
        (2, "5555", RACK | {"NCCL_P2P_DISABLE": 1}, 0),
        (4, "5566", RACK, 0),
        (4, "5566", RACK | {"STAND_IN_GIN": 1}, 2),
        (4, "5556", RACK | {"STAND_IN_GIN": 1}, 1),
    ],
)
def test_whom_a_window_reaches(run, nodes, cliques, variables, team_size):
    run(write_to_the_team, cliques, team_size, ranks=4, nodes=nodes, **variables)


def split_by_rack():
    os.environ["STAND_IN_CLUSTER"] = str(1 + rank() % 2)
    comm, rack, buffer = world(), c_void_p(), allocate()
    nccl.CommSplit(comm, rank() % 2, 0, byref(rack), None)
    assert not register(comm, buffer)
    Toy()(None, pointer(register(rack, buffer), 1 - rank() // 2), blocks=rank() + 1)
    meet(comm)
    assert download(buffer) == [(rank() + 2) % 4 + 1]


def test_a_child_within_a_rack_has_windows(run):
    run(split_by_rack, ranks=4, nodes=4)


def try_legacy_ipc():
    use_device()
    with refused(1):
        cu.IpcGetMemHandle(byref(IpcHandle()), allocate())
    cu.IpcGetMemHandle(byref(handle := IpcHandle()), upload([0]))
    handle = IpcHandle.from_buffer_copy(from_rank_0("handle", lambda: bytes(handle)))
    if rank() == 1:
        with refused(400):
            made(cu.IpcOpenMemHandle_v2, handle, 1)
    world()


def test_legacy_ipc_does_not_cross_a_rack(run):
    run(try_legacy_ipc, ranks=2, nodes=2, **RACK)


def register_from_one_thread(writer):
    comms, buffers = one_thread_for(devices=2), []
    for device in range(2):
        use_device(device)
        buffers.append([allocate(), allocate()])
    with group():
        windows = [[register(comm, one) for one in own] for comm, own in zip(comms, buffers)]
        assert not windows[0][0]
    use_device(writer)
    Toy()(None, pointer(windows[0][1], 1))
    assert [download(one) for one in buffers[1]] == [[0], [1]]


def test_a_pointer_is_only_for_its_own_gpu(attempt, run):
    run(register_from_one_thread, 0)
    assert "illegal address" in attempt(register_from_one_thread, 1).said


def register_at_different_offsets():
    comm, buffer = world(), allocate()
    Toy()(None, pointer(register(comm, shifted(buffer, 4096 * rank()), 4), 1 - rank()))
    meet(comm)
    assert download(shifted(buffer, 4096 * (1 - rank()))) == [1]


def test_a_peer_is_taken_to_have_the_same_offset(run):
    run(register_at_different_offsets, ranks=2)


def misuse():
    comm, buffer = world(), allocate()
    for start, size, status in [
        (None, BYTES, INVALID_ARGUMENT),
        (buffer, 0, INVALID_ARGUMENT),
        (shifted(buffer, 512), 4, INVALID_ARGUMENT),
        (buffer, (2 << 20) + 1, CUDA_ERROR),
        (upload([0]), 4, CUDA_ERROR),
    ]:
        with refused(status):
            register(comm, start, size)
    window = register(comm, buffer)
    for arguments in [(None, 0), (window, 1), (window, -1), (window, 0, BYTES)]:
        with refused(INVALID_ARGUMENT):
            pointer(*arguments)
    with refused(3):
        nccl.CommWindowDeregister(split(comm), window)
    with refused(CUDA_ERROR):
        nccl.MemFree(upload([0]))
    with refused(1):
        cu.MemFree_v2(buffer)
    nccl.CommWindowDeregister(comm, None)


def test_misuse(run):
    run(misuse)


def register_on_an_old_version():
    window = register(world(), allocate())
    assert window
    with refused(INVALID_USAGE):
        pointer(window, 0)


@pytest.mark.parametrize("enabled", [0, 1])
def test_no_pointers_before_2_29(run, enabled):
    run(register_on_an_old_version, STAND_IN_NCCL_VERSION=22809, NCCL_WIN_ENABLE=enabled)


def outlive_the_owner():
    comm, buffer = world(), allocate()
    window = register(comm, buffer)
    if rank() == 0:
        Toy()(None, buffer, blocks=7)
        cu.CtxSynchronize()
        nccl.CommWindowDeregister(comm, window)
        nccl.MemFree(buffer)
    meet(comm)
    if rank() == 1:
        assert download(pointer(window, 0)) == [7]


def test_a_mapping_keeps_freed_memory_alive(run):
    run(outlive_the_owner, ranks=2, nodes=2, **RACK)


def end_a_window(how, mistake):
    comm, buffer, toy = world(), allocate(), Toy()
    window = register(comm, buffer)
    address = pointer(window, 0)
    toy(stream := new_stream(), address)
    if mistake != "missing event":
        cu.StreamSynchronize(stream)
    getattr(nccl, how)(comm, window)
    with refused(INVALID_ARGUMENT):
        pointer(window, 0)
    toy(stream, address if mistake == "illegal address" else buffer)
    assert download(buffer) == [2]


@pytest.mark.parametrize("how", ["CommWindowDeregister", "CommDestroy", "CommAbort"])
def test_pointers_end_with_their_window(attempt, run, how):
    run(end_a_window, how, None)
    for mistake in ["missing event", "illegal address"]:
        outcome = attempt(end_a_window, how, mistake)
        assert outcome.statuses == [FAULT] and mistake in outcome.said
