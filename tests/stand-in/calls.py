"""CUDA's driver and NCCL through ctypes, for programs that run on the stand-ins."""

import ctypes
import os
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from typing import Any

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
I32, SUM = 2, 0
FAULT = 70
IMPATIENT = {"STAND_IN_DEADLOCK_SECONDS": 1}


class Refused(Exception):
    """Holds the status that a call returned."""


class Library:
    def __init__(self, prefix: str, file: str) -> None:
        self.prefix, self.file = prefix, file

    def __getattr__(self, name: str) -> Callable[..., None]:
        function = getattr(ctypes.CDLL(self.file), self.prefix + name)

        def call(*arguments: Any) -> None:
            if status := function(*arguments):
                raise Refused(status)

        return call


cu = Library("cu", "libcuda.so.1")
nccl = Library("nccl", "libnccl.so.2")
nvml = Library("nvml", "libnvidia-ml.so.1")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


class IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@contextmanager
def refused(status: int) -> Iterator[None]:
    """The calls within must end with this status. 0 is success."""
    try:
        yield
    except Refused as refusal:
        assert refusal.args == (status,), f"expected status {status}"
    else:
        assert status == 0, f"succeeded, in place of status {status}"


def made(create: Callable[..., None], *arguments: Any) -> c_void_p:
    handle = c_void_p()
    create(byref(handle), *arguments)
    return handle


def asked(query: Callable[..., None], handle: c_void_p) -> int:
    answer = ctypes.c_int()
    query(handle, byref(answer))
    return answer.value


def shifted(address: c_void_p, by: int) -> c_void_p:
    return c_void_p((address.value or 0) + by)


def rank() -> int:
    return int(os.environ["RANK"])


def from_rank_0(name: str, make: Callable[[], bytes]) -> bytes:
    path = Path(name)
    if rank() == 0:
        Path("unfinished").write_bytes(make())
        Path("unfinished").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


def use_device(device: int = 0) -> c_void_p:
    cu.Init(0)
    context = made(cu.DevicePrimaryCtxRetain, device)
    cu.CtxSetCurrent(context)
    return context


def new_stream(blocking: bool = False) -> c_void_p:
    return made(cu.StreamCreate, int(not blocking))


def order(first: c_void_p, second: c_void_p) -> None:
    event = made(cu.EventCreate, 0)
    cu.EventRecord(event, first)
    cu.StreamWaitEvent(second, event, 0)


@contextmanager
def replayed(stream: c_void_p, times: int = 1) -> Iterator[None]:
    """Captures the work within, and launches its graph."""
    graph = c_void_p()
    cu.StreamBeginCapture_v2(stream, GLOBAL)
    yield
    cu.StreamEndCapture(stream, byref(graph))
    executable = made(cu.GraphInstantiateWithFlags, graph, c_size_t(0))
    for _ in range(times):
        cu.GraphLaunch(executable, stream)


def upload(values: Sequence[float], code: str = "i") -> c_void_p:
    data = struct.pack(f"{len(values)}{code}", *values)
    address = made(cu.MemAlloc_v2, c_size_t(len(data)))
    cu.MemcpyHtoD_v2(address, data, c_size_t(len(data)))
    cu.StreamSynchronize(None)
    return address


def download(address: c_void_p, count: int = 1, code: str = "i") -> list[Any]:
    data = ctypes.create_string_buffer(count * struct.calcsize(code))
    cu.CtxSynchronize()
    cu.MemcpyDtoH_v2(data, address, c_size_t(len(data)))
    return list(struct.unpack(f"{count}{code}", data))


def pinned_counter() -> tuple[c_void_p, ctypes.c_int]:
    address = made(cu.MemHostAlloc, c_size_t(4), 3)
    counter = ctypes.c_int.from_address(address.value or 0)
    counter.value = 0
    return address, counter


class Toy:
    """Launches the kernel of toy_kernel.cpp."""

    def __init__(self) -> None:
        module = made(cu.ModuleLoadData, b"\x7fELF")
        self.function = made(cu.ModuleGetFunction, module, b"collsynth_toy")

    def __call__(
        self,
        stream: c_void_p | None,
        raised: c_void_p,
        awaited: c_void_p | None = None,
        target: int = 0,
        blocks: int = 1,
        cooperative: bool = False,
    ) -> None:
        argument = struct.pack("PPl", raised.value, (awaited or raised).value, target)
        launch = cu.LaunchCooperativeKernel if cooperative else cu.LaunchKernel
        launch(
            self.function, blocks, 1, 1, 32, 1, 1, 0, stream, byref(ctypes.c_char_p(argument)), None
        )


def new_unique_id() -> UniqueId:
    unique = UniqueId()
    nccl.GetUniqueId(byref(unique))
    return unique


@contextmanager
def group() -> Iterator[None]:
    nccl.GroupStart()
    yield
    nccl.GroupEnd()


def shared_unique_id(name: str) -> UniqueId:
    return UniqueId.from_buffer_copy(from_rank_0(name, lambda: bytes(new_unique_id())))


def world(name: str = "world") -> c_void_p:
    """A communicator of all ranks, each on its own GPU."""
    use_device(rank())
    return made(nccl.CommInitRank, int(os.environ["WORLD_SIZE"]), shared_unique_id(name), rank())


def one_thread_for(devices: int) -> list[c_void_p]:
    """This process's ranks of a communicator in which each process has that many."""
    unique, ranks = shared_unique_id("world"), devices * int(os.environ["WORLD_SIZE"])
    comms = []
    with group():
        for device in range(devices):
            use_device(device)
            comms.append(made(nccl.CommInitRank, ranks, unique, devices * rank() + device))
    return comms


def split(parent: c_void_p) -> c_void_p:
    """A communicator of the same ranks."""
    child = c_void_p()
    nccl.CommSplit(parent, 0, 0, byref(child), None)
    return child


def send(
    data: c_void_p, peer: int, comm: c_void_p, stream: c_void_p | None = None, count: int = 1
) -> None:
    nccl.Send(data, c_size_t(count), I32, peer, comm, stream)


def receive(
    room: c_void_p, peer: int, comm: c_void_p, stream: c_void_p | None = None, count: int = 1
) -> None:
    nccl.Recv(room, c_size_t(count), I32, peer, comm, stream)


def add_up(data: c_void_p, comm: c_void_p, stream: c_void_p | None = None, count: int = 1) -> None:
    nccl.AllReduce(data, data, c_size_t(count), I32, SUM, comm, stream)
