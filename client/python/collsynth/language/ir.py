"""The language's constants."""

from enum import Enum

__all__ = ["Buffer", "ThreadblockPolicy"]


class _Named(Enum):
    def __str__(self) -> str:
        return str(self.value)


class Buffer(_Named):
    """Any other name of a buffer, such as a string, means an area of scratch."""

    input = "i"
    output = "o"
    scratch = "s"


class ThreadblockPolicy(_Named):
    """With `manual`, the `sendtb` and `recvtb` of each operation choose its thread blocks."""

    auto = "auto"
    manual = "manual"
