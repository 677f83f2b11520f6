"""A PyTorch job that checks its own results, on GPUs or on the stand-ins.

    scripts/stand-in torchrun --standalone --nproc-per-node 4 tests/stand-in/torch_job.py ddp

The stand-ins skip PyTorch's own kernels, so all arithmetic here is done on the CPU and copied.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.fsdp import fully_shard

STEPS = 3
WIDTH = 6720  # Any number of ranks up to 8 divides it.


def data_of(rank: int, count: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> Tensor:
    """Small whole numbers, whose sums are exact in every type."""
    return ((torch.arange(count) * (rank + 2) + rank + salt) % 13 - 6).to(dtype)


def check(name: str, found: Tensor, expected: Tensor) -> None:
    # An average is inexact unless the number of ranks is a power of two.
    if not torch.allclose(found.cpu().double(), expected.double(), rtol=0, atol=1e-4):
        raise AssertionError(f"rank {dist.get_rank()} has a wrong result: {name}")


def check_collectives(group: ProcessGroup, count: int, dtype: torch.dtype) -> None:
    members = dist.get_process_group_ranks(group)
    ranks, rank, root = len(members), group.rank(), len(members) - 1
    inputs = torch.stack([data_of(member, ranks * count, dtype) for member in members])
    parts = inputs.view(ranks, ranks, count)
    firsts = parts[:, 0]

    def verify(name: str, found: Tensor, expected: Tensor) -> None:
        check(f"{name} of {count} {dtype} among {members}", found, expected.flatten())

    def room(part_count: int) -> Tensor:
        return torch.full([part_count * count], 99, dtype=dtype).cuda()

    reductions = {ReduceOp.SUM: parts.sum(0), ReduceOp.MAX: parts.amax(0)}
    if dtype == torch.float32:
        reductions[ReduceOp.AVG] = parts.mean(0)
    for op, reduced in reductions.items():
        data = firsts[rank].cuda()
        dist.all_reduce(data, op, group)
        verify(f"allreduce {op}", data, reduced[0])

        output = room(1)
        dist.reduce_scatter_tensor(output, inputs[rank].cuda(), op, group)
        verify(f"reduce-scatter {op}", output, reduced[rank])

        data = firsts[rank].cuda()
        dist.reduce(data, members[root], op, group)
        if rank == root:
            verify(f"reduce {op}", data, reduced[0])

    output = room(ranks)
    work = dist.all_gather_into_tensor(output, firsts[rank].cuda(), group, async_op=True)
    work.wait()
    verify("allgather", output, firsts)

    output = room(ranks)
    dist.all_to_all_single(output, inputs[rank].cuda(), group=group)
    verify("alltoall", output, parts[:, rank])

    data = firsts[rank].cuda()
    dist.broadcast(data, members[root], group)
    verify("broadcast", data, firsts[root])

    outputs = [room(1) for _ in members] if rank == root else None
    dist.gather(firsts[rank].cuda(), outputs, members[root], group)
    for output, expected in zip(outputs or [], firsts):
        verify("gather", output, expected)

    output = room(1)
    offered = [part.cuda() for part in parts[root]] if rank == root else None
    dist.scatter(output, offered, members[root], group)
    verify("scatter", output, parts[root, rank])


def collectives() -> None:
    ranks = range(dist.get_world_size())
    groups = [dist.group.WORLD]
    for members in (ranks[0::2], ranks[1::2], ranks[1:]):
        group = dist.new_group(list(members)) if len(members) > 1 else None
        if isinstance(group, ProcessGroup):
            groups.append(group)
    for group in groups:
        for count, dtype in [(4099, torch.float32), (65536, torch.bfloat16), (3, torch.int64)]:
            check_collectives(group, count, dtype)
    dist.barrier()


class GivenGradient(torch.autograd.Function):
    """Passes its input on, and gives the weight a gradient that was made on the CPU."""

    @staticmethod
    def forward(context: Any, value: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return value.clone()

    @staticmethod
    def backward(context: Any, outer: Tensor) -> tuple[Tensor, Tensor, None]:
        return outer, context.gradient.cuda(), None


class Layer(nn.Module):
    """Checks that its weight is rank 0's whenever it runs."""

    def __init__(self, number: int, rank: int) -> None:
        super().__init__()
        self.number, self.step = number, 0
        self.weight = nn.Parameter(data_of(rank, WIDTH, salt=number).cuda())

    def gradient_of(self, rank: int) -> Tensor:
        return data_of(rank, WIDTH, salt=self.number + 5 * self.step)

    def mean_gradient(self) -> Tensor:
        return torch.stack([self.gradient_of(r) for r in range(dist.get_world_size())]).mean(0)

    def forward(self, value: Tensor) -> Tensor:
        self.step += 1
        return GivenGradient.apply(value, self.weight, self.gradient_of(dist.get_rank()))


def train_step(model: nn.Module) -> None:
    model.zero_grad()
    model(torch.ones(4).cuda()).backward(torch.ones(4).cuda())


def average(_: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP itself divides with a kernel, and then sums."""
    work = dist.all_reduce(bucket.buffer(), ReduceOp.AVG, async_op=True)
    return work.get_future().then(lambda future: future.value()[0])


def ddp() -> None:
    layers = [Layer(number, rank=0) for number in range(3)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers), init_sync=False)
    model.register_comm_hook(None, average)
    for _ in range(STEPS):
        train_step(model)
        for layer in layers:
            check("DDP's gradient", layer.weight.grad, layer.mean_gradient())


def fsdp() -> None:
    layers = [Layer(number, rank=0) for number in range(3)]
    for layer in layers:
        fully_shard(layer)
    model = fully_shard(nn.Sequential(*layers))
    for _ in range(STEPS):
        train_step(model)


MODES: dict[str, Callable[[], None]] = {"collectives": collectives, "ddp": ddp, "fsdp": fsdp}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="+", choices=MODES)
    modes = parser.parse_args().modes
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    for mode in modes:
        MODES[mode]()
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            print(f"{mode}: ok", flush=True)
    dist.destroy_process_group()
