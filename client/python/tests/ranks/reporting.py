"""Makes a few calls, and prints rank 3's `report()` as JSON."""

import dataclasses
import json
import os

import torch
import torch.distributed as dist

import collsynth.torch

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
odd = dist.new_group([1, 3])
for count in (1024, 1000, 65536):
    dist.all_reduce(torch.ones(count).cuda())
if dist.get_rank() % 2:
    dist.broadcast(torch.ones(256).cuda(), 3, odd)
torch.cuda.synchronize()
if dist.get_rank() == 3:
    print(json.dumps([dataclasses.asdict(usage) for usage in collsynth.torch.report()]))
dist.destroy_process_group()
