"""The stand-ins skip PyTorch's own kernels. Under this mode they run on the CPU, on copies."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

WITHOUT_KERNEL = ("empty", "new_empty", "record_stream", "set_", "resize_", "is_pinned")


def span(tensor: Tensor) -> Tensor:
    """All memory from its first element to its last, which one plain copy can move."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.as_strided([last + 1 if tensor.numel() else 0], [1])


class Copies:
    """The CPU's copies of one operator's arguments."""

    def __init__(self) -> None:
        self.originals: list[tuple[Tensor, Tensor, Tensor]] = []

    def to_cpu(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not (isinstance(value, Tensor) and value.is_cuda):
            return value
        copy = span(value).cpu()
        self.originals.append((value, copy, copy.clone()))
        return copy.as_strided(value.shape, value.stride())

    def write_back(self) -> None:
        for original, copy, before in self.originals:
            if not torch.equal(copy.view(torch.uint8), before.view(torch.uint8)):
                span(original).copy_(copy)

    def to_gpu(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        for original, copy, _ in self.originals:
            if value.untyped_storage() is copy.untyped_storage():
                offset = original.storage_offset() + value.storage_offset()
                return original.as_strided(value.shape, value.stride(), offset)
        return span(value).cuda().as_strided(value.shape, value.stride())


class ArithmeticOnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back with its local tensors.
        kwargs = kwargs or {}
        tensors = [value for value in tree_flatten(args)[0] if isinstance(value, Tensor)]
        source = tensors[0].device if tensors else torch.device("cpu")
        target = kwargs.get("device") or source
        uses_gpu = target.type == "cuda" or any(tensor.is_cuda for tensor in tensors)
        computes = op.namespace in ("aten", "fsdp") and not op.__name__.startswith(WITHOUT_KERNEL)
        # Other types are fake tensors, with which DTensor works out shapes.
        if types or op.is_view or not (uses_gpu and computes):
            return op(*args, **kwargs)
        copies = Copies()
        result = op(*tree_map(copies.to_cpu, args), **tree_map(copies.to_cpu, kwargs))
        copies.write_back()
        return tree_map(copies.to_gpu, result) if target.type == "cuda" else result
