"""The stand-in driver does what CUDA's manual says, and refuses what it forbids."""

import ctypes
import os
import signal
import subprocess
import sysconfig
import time
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import pytest
from calls import (
    GLOBAL,
    RELAXED,
    IpcHandle,
    Library,
    Toy,
    add_up,
    asked,
    cu,
    download,
    from_rank_0,
    made,
    new_stream,
    nvml,
    order,
    pinned_counter,
    rank,
    refused,
    upload,
    use_device,
    world,
)


def test_the_command_keeps_its_status_its_signal_and_its_folder(stand_in, tmp_path):
    script = "touch here; exit 7"
    assert subprocess.run([stand_in, "sh", "-c", script], cwd=tmp_path, check=False).returncode == 7
    assert (tmp_path / "here").exists()
    killed = subprocess.run([stand_in, "sh", "-c", "kill $$"], check=False)
    assert killed.returncode == -signal.SIGTERM


def text_of(query, *arguments):
    text = ctypes.create_string_buffer(96)
    query(*[text if argument is ... else argument for argument in arguments])
    return text.value


def find_visible_gpus_in_nvml():
    nvml.Init_v2()
    uuid = text_of(nvml.DeviceGetUUID, nvml_device(6), ..., 96)
    os.environ["CUDA_VISIBLE_DEVICES"] = f"3,{uuid.decode()},0,9,1"
    cu.Init(0)
    count, places = ctypes.c_int(), []
    cu.DeviceGetCount(byref(count))
    for device in range(count.value):
        handle = c_void_p()
        nvml.DeviceGetHandleByPciBusId_v2(
            text_of(cu.DeviceGetPCIBusId, ..., 96, device), byref(handle)
        )
        places.append(asked(nvml.DeviceGetIndex, handle))
    assert places == [3, 6, 0]
    raw = ctypes.create_string_buffer(16)
    cu.DeviceGetUuid_v2(raw, 1)
    assert raw.raw.hex() == uuid.decode()[4:].replace("-", "")


def nvml_device(index):
    handle = c_void_p()
    nvml.DeviceGetHandleByIndex_v2(index, byref(handle))
    return handle


def calls_need_a_context():
    with refused(3):
        new_stream()
    cu.Init(0)
    with refused(201):
        upload([0])
    use_device(0)
    toy, stream, event, data = Toy(), new_stream(), made(cu.EventCreate, 0), upload([0])
    cu.CtxPushCurrent_v2(made(cu.DevicePrimaryCtxRetain, 1))
    with refused(400):
        toy(stream, data)
    with refused(400):
        cu.EventRecord(event, None)
    made(cu.CtxPopCurrent_v2)
    toy(stream, data)
    assert download(data) == [1]


def pointers_are_checked():
    use_device()
    data = made(cu.MemAlloc_v2, c_size_t(8))
    assert download(data, 2) != [0, 0]
    with refused(1):
        download(data, 3)
    with refused(1):
        cu.MemFree_v2(c_void_p(data.value + 4))
    cu.MemFree_v2(data)
    with refused(1):
        download(data)


def streams_run_apart():
    use_device()
    toy, (flag, counter), one, other = Toy(), pinned_counter(), upload([0]), upload([0])
    held, free, event = new_stream(), new_stream(), made(cu.EventCreate, 0)
    toy(held, one, flag, 1)
    cu.EventRecord(event, held)
    toy(free, other)
    cu.StreamSynchronize(free)
    cu.StreamWaitEvent(free, event, 0)
    # A wait keeps to the record that it found.
    cu.EventRecord(event, new_stream())
    cu.EventQuery(event)
    for stream in [held, free]:
        with refused(600):
            cu.StreamQuery(stream)
    counter.value = 1
    cu.StreamSynchronize(free)
    cu.StreamQuery(held)


def the_legacy_stream_waits_for_blocking_ones():
    use_device()
    toy, (flag, counter), data, per_thread = Toy(), pinned_counter(), upload([0]), c_void_p(2)
    toy(per_thread, data, flag, 1)
    with refused(600):
        cu.StreamQuery(None)
    counter.value = 1
    cu.StreamBeginCapture_v2(new_stream(blocking=True), RELAXED)
    with refused(906):
        toy(None, data)


def instantiate(stream):
    graph = c_void_p()
    cu.StreamEndCapture(stream, byref(graph))
    executable = made(cu.GraphInstantiateWithFlags, graph, c_size_t(0))
    cu.GraphDestroy(graph)
    return executable


def a_graph_runs_only_when_replayed():
    use_device()
    toy, data, stream, side = Toy(), upload([0]), new_stream(), new_stream()
    cu.StreamBeginCapture_v2(stream, GLOBAL)
    toy(stream, data)
    order(stream, side)
    toy(side, data, blocks=2)
    order(side, stream)
    executable = instantiate(stream)
    assert download(data) == [0]
    for _ in range(4):
        cu.GraphLaunch(executable, new_stream())
    assert download(data) == [12]


def a_capture_must_join_its_streams():
    use_device()
    toy, data, stream, side = Toy(), upload([0]), new_stream(), new_stream()
    cu.StreamBeginCapture_v2(stream, GLOBAL)
    order(stream, side)
    toy(side, data)
    with refused(904):
        instantiate(stream)


def external_events_act_at_each_replay():
    use_device()
    toy, (flag, counter), data = Toy(), pinned_counter(), upload([0])
    stream, other, event = new_stream(), new_stream(), made(cu.EventCreate, 0)
    with refused(401):
        cu.EventRecordWithFlags(event, stream, 1)
    cu.StreamBeginCapture_v2(stream, GLOBAL)
    cu.StreamWaitEvent(stream, event, 1)
    toy(stream, data)
    cu.EventRecordWithFlags(event, stream, 1)
    executable = instantiate(stream)
    toy(other, data, flag, 1)
    cu.EventRecord(event, other)
    cu.GraphLaunch(executable, stream)
    with refused(600):
        cu.StreamQuery(stream)
    counter.value = 1
    cu.StreamWaitEvent(other, event, 0)
    toy(other, data)
    assert download(data) == [3]


def nvrtc_makes_what_the_driver_loads(file="libnvrtc.so.13"):
    use_device()
    nvrtc = Library("nvrtc", file)
    program, size = made(nvrtc.CreateProgram, b"", None, 0, None, None), c_size_t()
    nvrtc.CompileProgram(program, 1, byref(ctypes.c_char_p(b"--gpu-architecture=sm_90")))
    nvrtc.GetCUBINSize(program, byref(size))
    nvrtc.GetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
    module = made(cu.ModuleLoadData, cubin)
    with refused(500):
        made(cu.ModuleGetFunction, module, b"collsynth_absent")
    with refused(200):
        made(cu.ModuleLoadData, b"rubbish")


@pytest.mark.parametrize(
    "program",
    [
        find_visible_gpus_in_nvml,
        calls_need_a_context,
        pointers_are_checked,
        streams_run_apart,
        the_legacy_stream_waits_for_blocking_ones,
        a_graph_runs_only_when_replayed,
        a_capture_must_join_its_streams,
        external_events_act_at_each_replay,
        nvrtc_makes_what_the_driver_loads,
    ],
)
def test_rules(run, program):
    run(program)


@pytest.mark.torch
def test_the_nvrtc_of_pytorchs_wheel_runs_beside_the_driver(run):
    packages = sysconfig.get_path("purelib")
    run(nvrtc_makes_what_the_driver_loads, f"{packages}/nvidia/cu13/lib/libnvrtc.so.13")


def share_memory(status):
    use_device(rank())
    toy, data, handle = Toy(), upload([0]), IpcHandle()
    cu.IpcGetMemHandle(byref(handle), data)
    handle = IpcHandle.from_buffer_copy(from_rank_0("handle", lambda: bytes(handle)))
    with refused(status if rank() else 201):
        toy(None, made(cu.IpcOpenMemHandle_v2, handle, 1))
        cu.CtxSynchronize()
    if rank():
        Path("done").touch()
    while not Path("done").exists():
        time.sleep(0.01)
    assert download(data) == [rank() == 0 and status == 0]


@pytest.mark.parametrize(
    "status, options",
    [(0, {}), (400, {"nodes": 2}), (801, {"STAND_IN_NO_IPC": 1}), (217, {"STAND_IN_NO_PEER": 1})],
)
def test_memory_between_processes(run, status, options):
    run(share_memory, status, ranks=2, **options)


def fill_the_sms():
    use_device()
    toy, data = Toy(), upload([0])
    toy(None, data, data, 4, blocks=4, cooperative=True)
    with refused(720):
        toy(None, data, blocks=5, cooperative=True)
    toy(None, data, blocks=100)
    assert download(data) == [104]


def fill_the_memory():
    use_device()
    first = made(cu.MemAlloc_v2, c_size_t(3 << 20))
    with refused(2):
        made(cu.MemAlloc_v2, c_size_t(2 << 20))
    cu.MemFree_v2(first)
    made(cu.MemAlloc_v2, c_size_t(2 << 20))


def spoil_one_gpu():
    for device, expected in [(0, 2), (1, -1)]:
        use_device(device)
        Toy()(None, data := upload([0]), blocks=2)
        assert download(data) == [expected]


def outlast_the_process():
    use_device()
    toy, (flag, counter) = Toy(), pinned_counter()
    toy(None, flag)
    time.sleep(0.2)
    assert counter.value == 0


def find_no_nvml():
    with refused(9):
        nvml.Init_v2()


@pytest.mark.parametrize(
    "program, knob",
    [
        (fill_the_sms, {"STAND_IN_SMS": 4}),
        (fill_the_memory, {"STAND_IN_MEMORY_MIB": 4}),
        (spoil_one_gpu, {"STAND_IN_WRONG_GPU": 5, "CUDA_VISIBLE_DEVICES": "4,5"}),
        (outlast_the_process, {"STAND_IN_KERNEL_DELAY_US": 3_600_000_000}),
        (find_no_nvml, {"STAND_IN_NO_NVML": 1}),
    ],
)
def test_knobs(attempt, run, program, knob):
    run(program, **knob)
    assert attempt(program).statuses == [1]


def switch_work_off_and_on():
    comm, toy, data = world(), Toy(), upload([1])
    for instant, expected in [("1", 1), ("0", 4)]:
        os.environ["STAND_IN_INSTANT"] = instant
        cu.CtxSynchronize()
        toy(None, data)
        add_up(data, comm)
        assert download(data) == [expected]


def test_instant_calls_do_nothing(run):
    run(switch_work_off_and_on, ranks=2)
