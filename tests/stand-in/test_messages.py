"""Sends and receives between nodes: what they wait for, and the faults that are caught in them."""

import time
from contextlib import nullcontext
from ctypes import c_size_t

import pytest
from calls import (
    FAULT,
    IMPATIENT,
    asked,
    cu,
    download,
    group,
    nccl,
    new_stream,
    one_thread_for,
    order,
    rank,
    receive,
    refused,
    replayed,
    send,
    shifted,
    split,
    upload,
    use_device,
    world,
)

NOT_READY = 600


def swap(grouped, count):
    comm, data, room = world(), upload([rank()] * 2), upload([-1] * 2)
    with group() if grouped else nullcontext():
        send(data, 1 - rank(), comm, count=count)
        receive(room, 1 - rank(), comm, count=count)
    assert download(room, count) == [1 - rank()] * count


@pytest.mark.parametrize("count", [0, 2])
def test_both_ranks_send_first(attempt, run, count):
    run(swap, True, count, ranks=2, nodes=2, **IMPATIENT)
    outcome = attempt(swap, False, count, ranks=2, nodes=2, **IMPATIENT)
    assert outcome.statuses == [FAULT] * 2
    assert "spinning: ncclSend" in outcome.said


def send_twice_to_a_late_receiver():
    comm, data, stream = world(), upload([1]), new_stream()
    if rank() == 0:
        with group():
            send(data, 1, comm, stream)
            send(data, 1, comm, stream)
        time.sleep(0.5)
        with refused(NOT_READY):
            cu.StreamQuery(stream)
    else:
        receive(data, 0, comm, stream)
        cu.StreamSynchronize(stream)
    split(comm)  # The hosts meet here.
    if rank() == 1:
        receive(data, 0, comm, stream)
    cu.StreamSynchronize(stream)


def test_each_send_waits_for_its_own_receive(run):
    run(send_twice_to_a_late_receiver, ranks=2, nodes=2)


def many_messages_in_a_group():
    comm, counts = world(), [3, 70_001, 0, 1]
    peers = [(rank() + step) % 3 for step in range(3)]
    sent = [upload([10 * rank() + turn] * (count + 1)) for turn, count in enumerate(counts)]
    rooms = {(peer, turn): upload([-1] * 70_002) for peer in peers for turn in range(4)}
    with group():
        for peer, turn in rooms:
            send(sent[turn], peer, comm, count=counts[turn])
        for (peer, turn), room in rooms.items():
            receive(room, peer, comm, count=counts[turn])
    for (peer, turn), room in rooms.items():
        assert download(room, counts[turn] + 1) == [10 * peer + turn] * counts[turn] + [-1]


def test_a_group_progresses_together_and_matches_in_order(run):
    run(many_messages_in_a_group, ranks=3, nodes=3)


def lengths_that_differ(sent, received):
    comm, data = world(), upload([1, 1])
    send(data, 1, comm, count=sent) if rank() == 0 else receive(data, 0, comm, count=received)
    download(data)


@pytest.mark.parametrize("sent, received", [(1, 2), (2, 1)])
def test_lengths_that_differ(attempt, sent, received):
    outcome = attempt(lengths_that_differ, sent, received, ranks=2, nodes=2)
    assert outcome.statuses[1] == FAULT and "ranks disagree" in outcome.said


def receive_beside_a_send(distance):
    comm, data = world(), upload([1] * 4)
    with group():
        send(data, 1 - rank(), comm, count=2)
        receive(shifted(data, distance), 1 - rank(), comm, count=2)
    download(data)


def test_buffers_that_overlap_in_a_group(attempt, run):
    run(receive_beside_a_send, 8, ranks=2, nodes=2)
    outcome = attempt(receive_beside_a_send, 4, ranks=2, nodes=2)
    assert outcome.statuses == [FAULT] * 2 and "overlaps" in outcome.said


def swap_on_a_side_stream(captured, mistake):
    comm, main, side = split(world()), new_stream(), new_stream()
    total, data, room = upload([rank() + 1]), upload([0]), upload([0])
    with replayed(main, times=3) if captured else nullcontext():
        order(main, side)
        cu.MemcpyDtoDAsync_v2(data, total, c_size_t(4), main)
        if mistake != "sends too early":
            order(main, side)
        with group():
            send(data, 1 - rank(), comm, side)
            receive(room, 1 - rank(), comm, side)
        if mistake == "overwrites what is sent":
            cu.MemsetD8Async(data, 0, c_size_t(4), main)
        if mistake != "reads too early":
            order(side, main)
        cu.MemcpyDtoDAsync_v2(total, room, c_size_t(4), main)
        order(side, main)
    assert download(total) == [2 - rank()]


@pytest.mark.parametrize("captured", [False, True])
def test_a_side_stream_needs_its_events(attempt, run, captured):
    run(swap_on_a_side_stream, captured, None, ranks=2, nodes=2)
    for mistake in ["sends too early", "overwrites what is sent", "reads too early"]:
        outcome = attempt(swap_on_a_side_stream, captured, mistake, ranks=2, nodes=2)
        assert outcome.statuses == [FAULT] * 2 and "missing event" in outcome.said, mistake


def pass_round_from_one_thread(captured):
    parents, comms = one_thread_for(devices=2), []
    with group():
        for parent in parents:
            comms.append(split(parent))
    ranks = []
    for device, comm in enumerate(comms):
        use_device(device)
        place = asked(nccl.CommUserRank, comm)
        ranks.append((place, comm, upload([place]), upload([-1]), new_stream()))
    use_device(0)
    main = new_stream()
    with replayed(main) if captured else nullcontext():
        for *_, side in ranks:
            order(main, side)
        with group():
            for place, comm, data, room, side in ranks:
                send(data, (place + 1) % 4, comm, side)
                receive(room, (place - 1) % 4, comm, side)
        for device, (*_, side) in enumerate(ranks):
            use_device(device)
            order(side, main)
    cu.StreamSynchronize(main)
    assert all(download(room) == [(place - 1) % 4] for place, _, _, room, _ in ranks)


@pytest.mark.parametrize("captured", [False, True])
def test_several_ranks_in_one_thread(run, captured):
    run(pass_round_from_one_thread, captured, ranks=2, nodes=2)
