"""Each fault must be caught, and the same program without it must pass."""

import threading
import time
from contextlib import nullcontext
from ctypes import byref, c_size_t, c_void_p

import pytest
from calls import (
    FAULT,
    GLOBAL,
    I32,
    IMPATIENT,
    RELAXED,
    SUM,
    THREAD_LOCAL,
    Toy,
    add_up,
    cu,
    download,
    made,
    nccl,
    new_stream,
    order,
    pinned_counter,
    rank,
    refused,
    replayed,
    upload,
    use_device,
    world,
)

ONE_QUEUE = {"CUDA_DEVICE_MAX_CONNECTIONS": 1}


def hand_over(producer, consumer, has_event, captured):
    comm, toy = world(), Toy()
    data, other, first, second = upload([1]), upload([1]), new_stream(), new_stream()
    writers = {
        "fill": lambda: cu.MemsetD8Async(data, 1, c_size_t(4), first),
        "kernel": lambda: toy(first, data),
        "nccl": lambda: add_up(data, comm, first),
    }
    users = {
        "copy": lambda: cu.MemcpyDtoDAsync_v2(other, data, c_size_t(4), second),
        "kernel": lambda: toy(second, data),
        "nccl": lambda: nccl.AllReduce(data, other, c_size_t(1), I32, SUM, comm, second),
    }
    if captured:
        cu.StreamBeginCapture_v2(first, GLOBAL)
        order(first, second)
    writers[producer]()
    # However long ago the work has finished, the program has no way to know it.
    time.sleep(0.05)
    if has_event:
        order(first, second)
    users[consumer]()
    if captured:
        graph = c_void_p()
        order(second, first)
        cu.StreamEndCapture(first, byref(graph))
        cu.GraphLaunch(made(cu.GraphInstantiateWithFlags, graph, c_size_t(0)), first)
    cu.CtxSynchronize()


@pytest.mark.parametrize(
    "producer, consumer, captured",
    [
        ("fill", "copy", False),
        ("kernel", "kernel", False),
        ("kernel", "nccl", False),
        ("nccl", "kernel", False),
        ("kernel", "copy", True),
    ],
)
def test_a_missing_event(attempt, run, producer, consumer, captured):
    run(hand_over, producer, consumer, True, captured)
    outcome = attempt(hand_over, producer, consumer, False, captured)
    assert outcome.statuses == [FAULT]
    assert "missing event" in outcome.said


@pytest.mark.parametrize("captured", [False, True])
def test_one_queue_does_not_replace_an_event(attempt, run, captured):
    run(hand_over, "kernel", "copy", True, captured, **ONE_QUEUE)
    outcome = attempt(hand_over, "kernel", "copy", False, captured, **ONE_QUEUE)
    assert "missing event" in outcome.said


def wait_for_a_later_stream():
    use_device()
    toy, data, later = Toy(), upload([0]), new_stream()
    toy(new_stream(), data)
    toy(later, upload([0]))
    cu.StreamSynchronize(later)
    toy(later, data)


def test_one_queue_does_not_replace_a_wait_of_the_host(attempt):
    assert "missing event" in attempt(wait_for_a_later_stream, **ONE_QUEUE).said


def launch_after_a_plain_copy(blocking):
    use_device()
    toy, data = Toy(), upload([0])
    cu.MemcpyHtoD_v2(data, b"\5\0\0\0", c_size_t(4))
    toy(new_stream(blocking), data)
    assert download(data) == [6]


def test_only_a_blocking_stream_waits_for_a_plain_copy(attempt, run):
    run(launch_after_a_plain_copy, True)
    assert "missing event" in attempt(launch_after_a_plain_copy, False).said


def wait_under_capture(name, mode, on_other_thread, status):
    use_device()
    stream, other, data = new_stream(), new_stream(), upload([0])
    outside, inside = made(cu.EventCreate, 0), made(cu.EventCreate, 0)
    cu.EventRecord(outside, other)
    cu.StreamBeginCapture_v2(stream, mode)
    cu.EventRecord(inside, stream)
    call = {
        "own stream": lambda: cu.StreamSynchronize(stream),
        "other stream": lambda: cu.StreamSynchronize(other),
        "device": lambda: cu.CtxSynchronize(),
        "captured event": lambda: cu.EventQuery(inside),
        "other event": lambda: cu.EventSynchronize(outside),
        "stream for other event": lambda: cu.StreamWaitEvent(stream, outside, 0),
        "allocation": lambda: made(cu.MemAlloc_v2, c_size_t(4)),
        "free": lambda: cu.MemFree_v2(data),
        "module": Toy,
    }[name]
    as_expected = []

    def make_the_call():
        use_device()
        with refused(status):
            call()
        as_expected.append(True)

    if on_other_thread:
        thread = threading.Thread(target=make_the_call)
        thread.start()
        thread.join()
    else:
        make_the_call()
    assert as_expected
    with refused(901 if status else 0):
        cu.StreamEndCapture(stream, byref(c_void_p()))


@pytest.mark.parametrize(
    "name, mode, on_other_thread, status",
    [
        ("own stream", RELAXED, False, 900),
        ("device", RELAXED, True, 900),
        ("captured event", RELAXED, False, 907),
        ("stream for other event", RELAXED, False, 905),
        ("other stream", GLOBAL, False, 900),
        ("other stream", RELAXED, False, 0),
        ("other event", THREAD_LOCAL, False, 900),
        ("other event", THREAD_LOCAL, True, 0),
        ("other event", GLOBAL, True, 900),
        ("allocation", GLOBAL, False, 900),
        ("allocation", RELAXED, False, 0),
        ("free", GLOBAL, False, 900),
        ("module", GLOBAL, False, 900),
    ],
)
def test_a_wait_under_capture(run, name, mode, on_other_thread, status):
    run(wait_under_capture, name, mode, on_other_thread, status)


def two_kernels_that_need_each_other(same_stream):
    use_device()
    toy, one, other, stream = Toy(), upload([0]), upload([0]), new_stream()
    toy(stream, one, other, 1)
    toy(stream if same_stream else new_stream(), other, one, 1)
    cu.CtxSynchronize()


def test_two_kernels_that_spin_on_each_other(attempt, run):
    run(two_kernels_that_need_each_other, False, STAND_IN_SMS=2, **IMPATIENT)
    for same_stream, sms in [(True, 2), (False, 1)]:
        outcome = attempt(
            two_kernels_that_need_each_other, same_stream, STAND_IN_SMS=sms, **IMPATIENT
        )
        assert outcome.statuses == [FAULT]
        assert "deadlock" in outcome.said and "spinning: collsynth_toy" in outcome.said


def wait_for_another_stream(waiter_first, captured):
    use_device()
    toy, data, flag, first, second = Toy(), upload([0]), upload([0]), new_stream(), new_stream()
    steps = [
        lambda: toy(first, data, flag, 1),
        lambda: cu.MemsetD8Async(flag, 1, c_size_t(1), second),
    ]
    with replayed(first) if captured else nullcontext():
        order(first, second)
        for step in steps if waiter_first else reversed(steps):
            step()
        order(second, first)
    cu.CtxSynchronize()


@pytest.mark.parametrize("captured", [False, True])
def test_streams_that_must_overlap_on_one_queue(attempt, run, captured):
    run(wait_for_another_stream, True, captured, CUDA_DEVICE_MAX_CONNECTIONS=2, **IMPATIENT)
    run(wait_for_another_stream, False, captured, **ONE_QUEUE, **IMPATIENT)
    outcome = attempt(wait_for_another_stream, True, captured, **ONE_QUEUE, **IMPATIENT)
    assert outcome.statuses == [FAULT]
    assert "spinning: collsynth_toy" in outcome.said and "cannot start: a fill" in outcome.said


def wait_for_another_device():
    flags = []
    for device in range(2):
        use_device(device)
        flags.append(pinned_counter()[0])
    for device in range(2):
        use_device(device)
        Toy()(new_stream(), flags[device], flags[1 - device], 1)
        cu.StreamSynchronize(None)
    cu.CtxSynchronize()


def test_each_device_has_its_own_queue(run):
    run(wait_for_another_device, **ONE_QUEUE, **IMPATIENT)


def two_communicators(crossed, late_by):
    comms, data = [world("one"), world("other")], upload([1])
    if rank() == 1:
        time.sleep(late_by)
    for comm in reversed(comms) if crossed and rank() == 1 else comms:
        add_up(data, comm)
    assert download(data) == [9]


def test_kernels_that_start_in_different_orders_on_two_ranks(attempt):
    outcome = attempt(two_communicators, True, 0, ranks=3, **IMPATIENT)
    assert outcome.statuses == [FAULT] * 3
    assert "spinning: ncclAllReduce" in outcome.said


def test_a_late_rank_is_no_deadlock(run):
    run(two_communicators, False, 3, ranks=3, **IMPATIENT)


def test_a_slow_kernel_is_no_deadlock(run):
    run(two_communicators, False, 0, ranks=3, STAND_IN_NCCL_DELAY_US=1_600_000, **IMPATIENT)


def a_thread_for_each_gpu():
    use_device(0)
    toy, (flag, _), data = Toy(), pinned_counter(), upload([0])

    def be_late():
        use_device(1)
        late_toy = Toy()
        upload([0])
        time.sleep(3)
        late_toy(None, flag)

    threading.Thread(target=be_late).start()
    toy(None, data, flag, 1)
    cu.CtxSynchronize()


def test_a_late_thread_is_no_deadlock(run):
    run(a_thread_for_each_gpu, **IMPATIENT)


def call_behind_a_spinning_kernel(name):
    use_device()
    toy, (flag, counter), data, spare = Toy(), pinned_counter(), upload([0]), upload([0])
    toy(new_stream(), data, flag, 1)
    {"free": lambda: cu.MemFree_v2(spare), "load": Toy, "allocate": lambda: upload([0])}[name]()
    counter.value = 1
    cu.CtxSynchronize()


def test_a_free_and_a_load_wait_for_the_device(attempt, run):
    run(call_behind_a_spinning_kernel, "allocate", **IMPATIENT)
    for name in ["free", "load"]:
        assert "deadlock" in attempt(call_behind_a_spinning_kernel, name, **IMPATIENT).said


def write_to_a_peer(enables_access):
    peer = use_device(1)
    data = upload([0])
    use_device(0)
    if enables_access:
        cu.CtxEnablePeerAccess(peer, 0)
    Toy()(None, data)
    assert download(data) == [1]


def test_peer_access_that_was_not_enabled(attempt, run):
    run(write_to_a_peer, True)
    assert "illegal address" in attempt(write_to_a_peer, False).said


def counts_that_differ():
    comm = world()
    add_up(data := upload([1, 1]), comm, count=1 + rank())
    download(data)


def test_ranks_whose_calls_differ(attempt):
    assert "ranks disagree" in attempt(counts_that_differ, ranks=2).said
