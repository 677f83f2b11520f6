"""Writes the flight recorder's dumps of a job on Gloo whose rank 2 has left out a call.

Usage: dumping.py FOLDER
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

dist.init_process_group("gloo")
rank, pair = dist.get_rank(), dist.new_group([1, 2])
dist.all_reduce(torch.ones(10))
dist.all_gather([torch.ones(5) for _ in range(4)], torch.ones(5))
if rank in (1, 2):
    dist.broadcast(torch.ones(7), 1, group=pair)
dist.barrier()


def dump():
    for form, data in ("pickle", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json()):
        Path(sys.argv[1], form).mkdir(exist_ok=True)
        Path(sys.argv[1], form, f"trace_{rank}").write_bytes(data)


if rank == 2:
    dump()
dist.all_reduce(torch.ones(10))
if rank != 2:
    dump()
dist.destroy_process_group()
