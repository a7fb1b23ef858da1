"""Which rank holds which tokens. It is plain arithmetic, so every rank can work out what every other needs."""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..ops.values import integer
from .balance import balanced_chunks


@dataclass(frozen=True)
class Sharding:
    """Made by `contiguous`, `even` or `balanced`, with the same arguments on every rank.

    `cu_seqlens`, from 0 to the number of tokens, gives the borders of packed documents in the whole sequence.
    """

    chunks: tuple[tuple[range, ...], ...]  # each rank's runs of tokens, in rising order
    borders: tuple[int, ...]  # of the documents, from 0 to the number of tokens
    packed: bool

    @classmethod
    def contiguous(cls, lengths: Sequence[int], cu_seqlens: Tensor | Sequence[int] | None = None) -> "Sharding":
        """Rank `r` holds the next `lengths[r]` tokens."""
        if not isinstance(lengths, Sequence) or not lengths:
            raise TypeError(f"lengths must be a list of each rank's number of tokens, got {lengths!r}")
        cuts = [0, *itertools.accumulate(_at_least(0, "a shard's length", length) for length in lengths)]
        chunks = tuple((range(start, stop),) if stop > start else () for start, stop in itertools.pairwise(cuts))
        return cls(chunks, _borders(cuts[-1], cu_seqlens), cu_seqlens is not None)

    @classmethod
    def even(cls, tokens: int, ranks: int, cu_seqlens: Tensor | Sequence[int] | None = None) -> "Sharding":
        """`contiguous`, with lengths that differ by 1 at most."""
        tokens, ranks = _at_least(0, "tokens", tokens), _at_least(1, "ranks", ranks)
        return cls.contiguous([(tokens + rank) // ranks for rank in range(ranks)], cu_seqlens)

    @classmethod
    def balanced(cls, tokens: int, ranks: int, cu_seqlens: Tensor | Sequence[int] | None = None) -> "Sharding":
        """Each rank gets an equal share of both the tokens and a full layer's work, in about two runs of tokens."""
        borders = _borders(_at_least(0, "tokens", tokens), cu_seqlens)
        return cls(balanced_chunks(borders, _at_least(1, "ranks", ranks)), borders, cu_seqlens is not None)

    @property
    def tokens(self) -> int:
        return self.borders[-1]

    def select(self, x: Tensor, rank: int) -> Tensor:
        """A copy of one rank's tokens of `x`, `[B, S, ...]`. If packed, the rows are first laid end to end."""
        whole = x.flatten(0, 1)[None] if self.packed and x.ndim > 1 else x
        if x.ndim < 2 or whole.shape[1] != self.tokens:
            raise ValueError(f"the sharding is of {self.tokens} tokens, but x, [B, S, ...], has shape {list(x.shape)}")
        if not 0 <= rank < len(self.chunks):
            raise ValueError(f"rank counts within the sharding's {len(self.chunks)} ranks, got {rank}")
        return torch.cat([whole[:, chunk.start : chunk.stop] for chunk in self.chunks[rank] or (range(0),)], 1)

    def length(self, rank: int) -> int:
        return sum(map(len, self.chunks[rank]))

    def held(self, rank: int, start: int, stop: int) -> range:
        """Where in its shard a rank keeps those of the tokens `start` to `stop` that it has."""
        return range(*(sum(bisect.bisect_left(chunk, end) for chunk in self.chunks[rank]) for end in (start, stop)))

    def document(self, token: int) -> range:
        after = bisect.bisect_right(self.borders, token)
        return range(self.borders[after - 1], self.borders[after])

    def borders_inside(self, chunk: range) -> tuple[int, ...]:
        return self.borders[
            bisect.bisect_right(self.borders, chunk.start) : bisect.bisect_left(self.borders, chunk.stop)
        ]


def cu_seqlens_on(device: torch.device, borders: Sequence[int]) -> Tensor:
    """A blocking copy would wait for the device."""
    return torch.tensor(borders, dtype=torch.int32, device="cpu").to(device, non_blocking=True)


def _at_least(least: int, name: str, value: int) -> int:
    if integer(name, value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def _borders(tokens: int, cu_seqlens: Tensor | Sequence[int] | None) -> tuple[int, ...]:
    given = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else (0, tokens) if cu_seqlens is None else cu_seqlens
    borders = [integer("each entry of cu_seqlens", border) for border in given]
    if borders[:1] != [0] or borders[-1] != tokens or borders != sorted(borders):
        shown = borders if len(borders) <= 12 else [*borders[:6], ..., *borders[-6:]]
        raise ValueError(f"cu_seqlens must rise from 0 to the whole sequence's {tokens} tokens, got {shown}")
    return tuple(dict.fromkeys(borders))
