"""A job that knows nothing of collsynth: a process for each GPU sums 1 MiB through NCCL's API.

Usage: [scripts/stand-in] [collsynth-agent exec --] python3 examples/nccl_job.py
"""

import ctypes
import subprocess
import sys
from array import array
from ctypes import byref, c_int, c_size_t, c_void_p

COUNT = 1 << 18
STEPS = 3
NCCL_FLOAT32, NCCL_SUM = 7, 0
TO_DEVICE, TO_HOST = 1, 2

cuda = ctypes.CDLL("libcudart.so.13")
nccl = ctypes.CDLL("libnccl.so.2")


class UniqueId(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 128),)


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(f"a call has returned {status}")


def run_rank(rank: int, ranks: int, unique_id: UniqueId) -> None:
    communicator, buffer = c_void_p(), c_void_p()
    size = c_size_t(4 * COUNT)
    check(cuda.cudaSetDevice(rank))
    check(cuda.cudaMalloc(byref(buffer), size))
    check(nccl.ncclCommInitRank(byref(communicator), ranks, unique_id, rank))
    for step in range(STEPS):
        numbers = array("f", [rank + step]) * COUNT
        on_host = c_void_p(numbers.buffer_info()[0])
        check(cuda.cudaMemcpy(buffer, on_host, size, TO_DEVICE))
        count = c_size_t(COUNT)
        check(nccl.ncclAllReduce(buffer, buffer, count, NCCL_FLOAT32, NCCL_SUM, communicator, None))
        check(cuda.cudaMemcpy(on_host, buffer, size, TO_HOST))
        if set(numbers) != {sum(range(step, step + ranks))}:
            sys.exit(f"rank {rank} has a wrong sum")
    check(nccl.ncclCommDestroy(communicator))


def start_ranks() -> None:
    gpus, unique_id = c_int(), UniqueId()
    check(cuda.cudaGetDeviceCount(byref(gpus)))
    check(nccl.ncclGetUniqueId(byref(unique_id)))
    common = [sys.executable, __file__, bytes(unique_id).hex(), str(gpus.value)]
    processes = [subprocess.Popen([*common, str(rank)]) for rank in range(gpus.value)]
    statuses = [process.wait() for process in processes]
    if any(statuses):
        sys.exit(f"the ranks have ended with {statuses}")
    print(f"{gpus.value} ranks got the right sum, {STEPS} times.")


if len(sys.argv) == 1:
    start_ranks()
else:
    id_in_hex, ranks, rank = sys.argv[1:]
    run_rank(int(rank), int(ranks), UniqueId.from_buffer_copy(bytes.fromhex(id_in_hex)))
