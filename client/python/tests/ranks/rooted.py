"""Makes calls whose roots and peers are not rank 0."""

import os

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
data = torch.ones(10).cuda()
dist.all_reduce(data)
dist.broadcast(data, 2)
dist.reduce(data, 3)
if rank == 3:
    dist.send(data, 1)
if rank == 1:
    dist.recv(data, 3)
torch.cuda.synchronize()
dist.destroy_process_group()
