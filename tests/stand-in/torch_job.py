"""A PyTorch job that checks its own results, on GPUs or on the stand-ins.

    scripts/stand-in torchrun --standalone --nproc-per-node 4 tests/stand-in/torch_job.py ddp

The stand-ins skip PyTorch's own kernels, so there all arithmetic is done on the CPU and copied.
"""

import argparse
import os
from collections.abc import Callable
from contextlib import nullcontext

import torch
import torch.distributed as dist
from arithmetic_on_cpu import ArithmeticOnCpu
from torch import Tensor, nn
from torch.cuda import CUDAGraph
from torch.distributed import ProcessGroup, ReduceOp
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

STEPS = 3
WIDTH = 128


def data_of(rank: int, count: int, dtype: torch.dtype = torch.float32, salt: int = 0) -> Tensor:
    """Small whole numbers, whose sums are exact in every type."""
    return ((torch.arange(count) * (rank + 2) + rank + salt) % 13 - 6).to(dtype)


def check(name: str, found: Tensor, expected: Tensor) -> None:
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


def graph() -> None:
    """Replays of a captured allreduce take turns with eager ones."""
    ranks, data, captured = range(dist.get_world_size()), torch.empty(4099).cuda(), CUDAGraph()
    dist.all_reduce(data)
    with torch.cuda.graph(captured):
        dist.all_reduce(data)
    for step in range(2 * STEPS):
        inputs = torch.stack([data_of(rank, len(data), salt=step) for rank in ranks])
        data.copy_(inputs[dist.get_rank()])
        if step % 2:
            dist.all_reduce(data)
        else:
            captured.replay()
        check(f"step {step} of the graph", data, inputs.sum(0))


def new_model() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))


def train(model: nn.Module, ranks: range, device: str) -> None:
    """Each step takes a batch of each of these ranks."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, foreach=False)
    for step in range(STEPS):
        batch = torch.cat([data_of(rank, 2 * WIDTH, salt=step) for rank in ranks]).view(-1, WIDTH)
        optimizer.zero_grad()
        model(batch.to(device)).square().sum(1).mean().backward()
        optimizer.step()


def check_training(distribute: Callable[[nn.Sequential], nn.Module]) -> None:
    """The weights must end as those of one process that trains on all ranks' data."""
    alone = new_model()
    train(alone, range(dist.get_world_size()), "cpu")
    with ArithmeticOnCpu() if "stand-in" in torch.cuda.get_device_name() else nullcontext():
        model = distribute(new_model().cuda())
        train(model, range(dist.get_rank(), dist.get_rank() + 1), "cuda")
    for found, (name, expected) in zip(model.parameters(), alone.named_parameters()):
        if isinstance(found, DTensor):
            found, expected = (
                found.to_local(),
                expected.chunk(dist.get_world_size())[dist.get_rank()],
            )
        check(f"weights {name}", found, expected)


def ddp() -> None:
    check_training(nn.parallel.DistributedDataParallel)


def fsdp() -> None:
    def shard(model: nn.Sequential) -> nn.Module:
        fully_shard(model[0])
        return fully_shard(model)

    check_training(shard)


MODES: dict[str, Callable[[], None]] = {
    "collectives": collectives,
    "graph": graph,
    "ddp": ddp,
    "fsdp": fsdp,
}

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
