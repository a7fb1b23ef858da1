"""Each op's arguments, from which its schema comes.

Exported programs hold the schemas, so a record may only gain fields with defaults, at its end.
"""

import collections
from typing import Any, NamedTuple

from torch import Tensor

from ..backends.problem import CacheProblem, Problem


class Attention(NamedTuple):
    """`Problem` gives the meanings. A reach of None sets no limit."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    key_mask: Tensor | None
    q_offsets: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seed: Tensor | None
    q_offset: int | None
    left: int | None
    right: int | None
    scale: float | None
    dropout_p: float
    softcap: float | None
    backend: str
    deterministic: bool = False  # whether the gradients must repeat to the bit, whatever torch's own setting
    batch_invariant: bool = False
    training: bool = False  # the op's autograd sets it: a compiled graph's tensors do not tell


def _after(name: str, record: Any, **first: Any) -> Any:
    fields = first | record.__annotations__
    longer: Any = collections.namedtuple(name, fields, defaults=record._field_defaults.values())  # type: ignore[misc]
    longer.__annotations__ = fields
    return longer


AttentionBackward = _after("AttentionBackward", Attention, out=Tensor, lse=Tensor, dout=Tensor, dlse=Tensor | None)


class KVCache(NamedTuple):
    """`CacheProblem` gives the meanings."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    lengths: Tensor | None
    sinks: Tensor | None
    k: Tensor | None
    v: Tensor | None
    block_table: Tensor | None
    key_mask: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    length: int | None
    ring: bool
    left: int | None
    right: int | None
    scale: float | None
    softcap: float | None
    num_splits: int | None
    backend: str
    cu_seqlens_q: Tensor | None = None
    batch_invariant: bool = False


KVCacheOut = _after("KVCacheOut", KVCache, out=Tensor)


class Rope(NamedTuple):
    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    inverse: bool
    backend: str


def problem_from(kind: type[Problem] | type[CacheProblem], arguments: Any, **checked: Any) -> Any:
    """The problem with the `checked` values, and the arguments of the same names in its other fields."""
    return kind._make(checked[name] if name in checked else getattr(arguments, name) for name in kind._fields)
