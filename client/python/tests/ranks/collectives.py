"""Each collective on a group with plans, against the same call on plain Gloo."""

import warnings
from datetime import timedelta

import torch
import torch.distributed as dist

import collsynth.torch

with warnings.catch_warnings(action="error"):
    dist.init_process_group("collsynth")
rank, size = dist.get_rank(), dist.get_world_size()
plain = dist.ProcessGroupGloo(
    dist.PrefixStore("plain", dist.group.WORLD.get_group_store()), rank, size
)


def inputs(elements, dtype=torch.float32):
    """All ranks' inputs, by way of the plain group."""
    torch.manual_seed(rank)
    own = torch.randint(1, 5, (elements,)).to(dtype)
    everyone = [torch.empty_like(own) for _ in range(size)]
    plain.allgather([everyone], [own]).wait()
    return own, torch.stack(everyone)


def check(actual, expected):
    torch.testing.assert_close(actual, expected.to(actual.dtype))


for elements, dtype in [
    (1, torch.int64),
    (7, torch.bfloat16),
    (1009, torch.float32),
    (4096, torch.int8),
]:
    for op in (dist.ReduceOp.SUM, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT):
        own, _ = inputs(elements, dtype)
        expected = own.clone()
        plain.allreduce([expected], op).wait()
        dist.all_reduce(own, op, async_op=True).wait()
        check(own, expected)

    own, everyone = inputs(elements, dtype)
    whole, pieces = own.new_empty(size * elements), [own.clone() for _ in range(size)]
    dist.all_gather_single(whole, own)
    check(whole, everyone.flatten())
    dist.all_gather(pieces, own)
    check(torch.stack(pieces), everyone)
    pieces = [torch.zeros_like(own) for _ in range(size)]
    dist.gather(own, pieces if rank == 1 else None, dst=1)
    check(torch.stack(pieces), everyone * (rank == 1))
    dist.scatter(own, list(everyone.flip(0)) if rank == 1 else None, src=1)
    check(own, everyone[size - 1 - rank])
    dist.broadcast(own, src=1)
    check(own, everyone[size - 2])
    own, _ = inputs(elements, dtype)
    dist.reduce(own, dst=1)
    if rank == 1:
        check(own, everyone.sum(0))

    own, everyone = inputs(size * elements, dtype)
    mine = everyone.view(size, size, elements)[:, rank]
    dist.all_to_all_single(whole, own)
    check(whole, mine.flatten())
    dist.reduce_scatter_single(pieces[0], own)
    check(pieces[0], mine.sum(0))

# A view with gaps, an average, and the user's own message in flight meanwhile.
own, everyone = inputs(20)
letter = torch.full((10,), float(rank))
posted = dist.isend(letter.clone(), (rank + 1) % size)
dist.all_reduce(own[::2], dist.ReduceOp.AVG)
check(own[::2], everyone.mean(0)[::2])
dist.recv(letter, (rank - 1) % size)
posted.wait()
assert letter[0] == (rank - 1) % size

# Groups of the job, by `new_group` and by a mesh, and one that the job does not have.
for groups in ([[0, 1], [2, 3]], [[0, 3], [1, 2]]):
    group, _ = dist.new_subgroups_by_enumeration(groups)
    own, everyone = inputs(50)
    dist.all_reduce(own, group=group)
    check(own, everyone[dist.get_process_group_ranks(group)].sum(0))
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2))
dist.all_reduce(own, group=mesh.get_group(1))

usage = collsynth.torch.report()
pair = (0, 1) if rank < 2 else (2, 3)
assert len({each.collective for each in usage if len(each.ranks) == size}) == 8, usage
assert all(bool(each.plan_id) == (each.ranks in (pair, (0, 1, 2, 3))) for each in usage), usage
assert sum(each.calls for each in usage if each.ranks == pair) == 2, usage

# Errors come out of `wait`, and do not hang.
dist.barrier()
group = dist.new_group([0, 1, 2, 3], timeout=timedelta(seconds=10))
if rank != 0:
    try:
        dist.all_reduce(torch.ones(8), group=group, async_op=True).wait()
    except RuntimeError:
        pass
    else:
        raise AssertionError("an allreduce has ended without rank 0")
dist.barrier()
dist.destroy_process_group()
