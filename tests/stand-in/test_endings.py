"""What an abort or a destruction ends, and what it waits for, also among split communicators."""

import struct
import threading
import time
from contextlib import nullcontext
from ctypes import byref, c_void_p

import pytest
from calls import (
    FAULT,
    IMPATIENT,
    Toy,
    add_up,
    asked,
    cu,
    download,
    group,
    made,
    nccl,
    new_stream,
    one_thread_for,
    pinned_counter,
    rank,
    receive,
    refused,
    shared_unique_id,
    split,
    upload,
    use_device,
    world,
)

SHARING = {"NCCL_COMM_SPLIT_SHARE_RESOURCES": 1}
TWO_NODES = {"ranks": 2, "nodes": 2}
INTERNAL_ERROR, REMOTE_ERROR = 3, 6


def wait_in_vain(comm):
    receive(upload([0]), 1 - rank(), comm, new_stream())


def abort_two_stuck_communicators(grouped):
    comms = [parent := world(), split(parent)]
    for comm in comms:
        wait_in_vain(comm)
    with group() if grouped else nullcontext():
        for comm in comms:
            nccl.CommAbort(comm)


def test_an_abort_waits_for_the_kernels_of_other_communicators(attempt, run):
    run(abort_two_stuck_communicators, True, **TWO_NODES, **IMPATIENT)
    for grouped, version in [(False, 23007), (True, 22105)]:
        old = {"STAND_IN_NCCL_VERSION": version}
        outcome = attempt(abort_two_stuck_communicators, grouped, **TWO_NODES, **IMPATIENT, **old)
        assert outcome.statuses == [FAULT] * 2 and "spinning: ncclRecv" in outcome.said


def end_behind_a_spinning_kernel(how, ended):
    comms, (flag, counter) = one_thread_for(devices=2), pinned_counter()
    Toy()(new_stream(), upload([0]), flag, 1)
    for comm in comms[::-1][:ended]:
        getattr(nccl, how)(comm)
    counter.value = 1
    cu.CtxSynchronize()


@pytest.mark.parametrize("how", ["CommAbort", "CommDestroy"])
def test_the_last_rank_of_a_process_waits_for_all_its_devices(attempt, run, how):
    run(end_behind_a_spinning_kernel, how, 1, **IMPATIENT)
    assert "deadlock" in attempt(end_behind_a_spinning_kernel, how, 2, **IMPATIENT).said


def outlive_the_parent():
    child = split(parent := world())
    nccl.CommAbort(parent)
    add_up(data := upload([1]), child)
    assert download(data) == [2] and asked(nccl.CommGetAsyncError, child) == 0


def test_a_child_outlives_its_parent(run):
    run(outlive_the_parent, **TWO_NODES)


def abort_one_of_a_family(aborted, split_share):
    use_device(rank())
    unset = -(2**31)
    config = struct.pack("QII4iPi", 44, 0xCAFEBEEF, 23203, *[unset] * 4, 0, split_share)
    parent = made(nccl.CommInitRankConfig, 2, shared_unique_id("id"), rank(), config)
    family = {"parent": parent, "child": split(parent)}
    comm = family.pop(aborted)
    wait_in_vain(*family.values())
    nccl.CommAbort(comm)


@pytest.mark.parametrize("aborted", ["parent", "child"])
def test_only_shared_resources_end_together(attempt, run, aborted):
    run(abort_one_of_a_family, aborted, 1, **TWO_NODES, **IMPATIENT)
    run(abort_one_of_a_family, aborted, 0, **TWO_NODES, **IMPATIENT, **SHARING)
    outcome = attempt(abort_one_of_a_family, aborted, 0, **TWO_NODES, **IMPATIENT)
    assert outcome.statuses == [FAULT] * 2


def lose_a_peer_of_the_child(error_of_parent):
    child = split(parent := world())
    if rank() == 0:
        return
    wait_in_vain(child)
    while asked(nccl.CommGetAsyncError, child) != REMOTE_ERROR:
        time.sleep(0.05)
    assert asked(nccl.CommGetAsyncError, parent) == error_of_parent


def test_only_a_parent_that_shares_tells_of_its_child(run):
    run(lose_a_peer_of_the_child, 0, **TWO_NODES)
    run(lose_a_peer_of_the_child, REMOTE_ERROR, **TWO_NODES, **SHARING)


def abort_during_a_split():
    comms = one_thread_for(devices=2)
    threading.Timer(0.3, nccl.CommAbort, [comms[0]]).start()
    with refused(INTERNAL_ERROR):
        nccl.CommSplit(comms[0], 0, 0, byref(child := c_void_p()), None)
    assert not child


def test_an_abort_ends_a_split(run):
    run(abort_during_a_split)


def split_twice(grouped):
    parent = world()
    with group() if grouped else nullcontext():
        children = [split(parent), split(parent)]
    assert all(children)


def test_two_splits_in_one_group(attempt, run):
    run(split_twice, False)
    assert "twice" in attempt(split_twice, True).said
