"""What a buffer holds, as a custom collective sets it up and checks it."""

from __future__ import annotations

__all__ = ["Chunk", "ReduceChunk"]


class Chunk:
    """An input. Two are equal if they come from the same place."""

    def __init__(
        self, origin_rank: int, origin_index: int, dst_rank: int = -1, dst_index: int = -1
    ) -> None:
        self.origin_rank, self.origin_index = origin_rank, origin_index
        self.dst_rank, self.dst_index = dst_rank, dst_index

    def reduce(self, dst: int, chunk: Chunk | ReduceChunk) -> ReduceChunk:
        return ReduceChunk(dst, [self]).reduce(dst, chunk)

    def _origin(self) -> tuple[int, int]:
        return self.origin_rank, self.origin_index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Chunk) and self._origin() == other._origin()

    def __lt__(self, other: Chunk) -> bool:
        return self._origin() < other._origin()

    def __hash__(self) -> int:
        return hash(self._origin())

    def __repr__(self) -> str:
        return f"Chunk{self._origin()}"


class ReduceChunk:
    """A sum of inputs. Two are equal if they add the same ones, in any order."""

    def __init__(self, creation_rank: int, chunks: list[Chunk]) -> None:
        self.creation_rank, self.chunks = creation_rank, chunks

    def reduce(self, dst: int, chunk: Chunk | ReduceChunk) -> ReduceChunk:
        added = chunk.chunks if isinstance(chunk, ReduceChunk) else [chunk]
        return ReduceChunk(dst, [*self.chunks, *added])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ReduceChunk) and sorted(self.chunks) == sorted(other.chunks)

    def __hash__(self) -> int:
        return hash(tuple(sorted(self.chunks)))

    def __repr__(self) -> str:
        return " + ".join(map(repr, sorted(self.chunks)))
