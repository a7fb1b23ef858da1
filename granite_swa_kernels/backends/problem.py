"""What a backend is given and what it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

# Kernels do position arithmetic in 32 bits. With these limits no sum of a reach, an offset and a length overflows.
MAX_TOKENS = 2**28
MAX_OFFSET = 2**29
UNBOUNDED = 2**30
MAX_HEAD_DIM = 256
HEAD_DIMS = range(8, MAX_HEAD_DIM + 1, 8)
MAX_SPLITS = 256
FP8 = torch.float8_e4m3fn
NARROW = 128  # the most keys a query for the window kernels
MIN_SCALE = 1e-30  # below this, or if negative, a scale cannot be applied after the mask and the row maximum


class Problem(NamedTuple):
    """One attention call, with its arguments checked and its defaults filled in.

    Query row `r` sits at key slot `p = offset + r` and sees the slots `p - left` to `p + right`, both included. The
    offset is `q_offsets[b]` if given, else `q_offset`. Packed sequences each align bottom-right.
    """

    q: Tensor  # [B, Sq, Hq, D], or packed [total_q, Hq, D]
    k: Tensor  # [B, Sk, Hkv, D], or packed [total_k, Hkv, D]
    v: Tensor  # as k, with head dim Dv
    sinks: Tensor | None  # [Hq], any float dtype
    key_mask: Tensor | None  # [B, Sk] bool; never with packed input
    q_offsets: Tensor | None  # 0-d or [B], int32 or int64; never with packed input
    cu_seqlens_q: Tensor | None  # [N + 1], int32 or int64
    cu_seqlens_k: Tensor | None
    seed: Tensor | None  # 0-d int64; given exactly when dropout_p > 0
    q_offset: int
    left: int  # 0 to UNBOUNDED
    right: int  # 0 to UNBOUNDED
    scale: float
    dropout_p: float
    softcap: float | None
    has_dlse: bool = False  # whether the backward pass is given a gradient of the LSE
    deterministic: bool = False  # whether its results must repeat to the bit, whatever torch's own setting
    batch_invariant: bool = False  # whether a token's results must not depend on the rest of the call
    training: bool = False  # whether this is a backward pass, or one will follow
    backend: str = "auto"  # as the caller named it

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def group(self) -> int:
        """Query heads for each key head."""
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def width(self) -> int:
        """The most keys that one query can see."""
        return self.left + self.right + 1


class CacheProblem(NamedTuple):
    """One call on a KV cache, with its arguments checked and its defaults filled in.

    A sequence has `lengths[b]` tokens in the cache, or else `length`, and then those of `k` and `v`. Its last query
    sits at the last of them. Token `t` lives in slot `t % capacity`. Packed, it has the same rows of q, k and v.

    The tensors' values are unchecked. A negative length, more tokens than `limit`, a visible token that a ring has
    lost, a page past the cache's last or an entry of `cu_seqlens_q` that is out of order or range is an error in a
    backend that reads it on the host, and makes the sequence's results NaN in one that does not.
    """

    q: Tensor  # [B, Sq, Hq, D], or packed [total_q, Hq, D]
    k_cache: Tensor  # [B, slots, Hkv, D], or [pages, page_size, Hkv, D]; q's dtype or FP8
    v_cache: Tensor
    lengths: Tensor | None  # 0-d or [B], int32 or int64
    sinks: Tensor | None
    k: Tensor | None  # [B, Sn, Hkv, D], or packed [total_q, Hkv, D], in q's dtype
    v: Tensor | None
    block_table: Tensor | None  # [B, max_pages]; a negative page is neither seen nor written
    key_mask: Tensor | None  # [B, T] bool, by token; tokens from T on are visible
    k_scale: Tensor | None  # float32, broadcasts to [B, Hkv]; only with FP8
    v_scale: Tensor | None
    length: int  # 0 if there are `lengths`
    capacity: int  # slots of a sequence
    limit: int  # `capacity`, or MAX_TOKENS for a ring
    left: int
    right: int
    scale: float
    softcap: float | None
    num_splits: int | None
    cu_seqlens_q: Tensor | None = None  # [B + 1], int32 or int64
    batch_invariant: bool = False

    @property
    def packed(self) -> bool:
        return self.cu_seqlens_q is not None

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def group(self) -> int:
        return self.q.shape[-2] // self.k_cache.shape[2]

    @property
    def width(self) -> int:
        return self.left + self.right + 1

    @property
    def new_tokens(self) -> int:
        """Of each sequence or, if packed, of all."""
        return 0 if self.k is None else self.k.shape[-3]

    @property
    def quantised(self) -> bool:
        return self.k_cache.dtype == FP8

    def read_lengths(self) -> list[int]:
        """Waits for the device."""
        return [self.length] * self.batch if self.lengths is None else self.lengths.expand(self.batch).tolist()


def check_length(length: int | None, new: int, limit: int) -> None:
    if length is None or length < 0 or length + new > limit:
        raise ValueError(f"cache_seqlens must be from 0 to {limit}, less the {new} new tokens, got {length}")


def check_ring(left: int, queries: int, new: int, capacity: int) -> None:
    if capacity < left + queries - new:
        raise ValueError(
            f"with window={left + 1}, {queries} queries and {new} new tokens, "
            f"a ring needs {left + queries - new} slots, and this one has {capacity}"
        )


class RopeProblem(NamedTuple):
    q: Tensor  # [B, S, Hq, D]
    k: Tensor  # [B, S, Hkv, D]
    cos: Tensor  # [B or 1, S, D / 2], any float dtype
    sin: Tensor
    sign: float  # -1 turns the other way


class ProjectionProblem(NamedTuple):
    """`gain * weight @ x` for one token, after an RMSNorm if `norm` is given. It is also the op's record.

    One of three things may follow. SiLU of the same product with `gate` multiplies it. `residual` is added to it. Or
    those with `k_weight` and `v_weight` are appended to it, and `cos` and `sin` rotate the heads of the first two.
    """

    x: Tensor  # [width]
    weight: Tensor  # [rows, width]
    norm: Tensor | None = None  # [width]
    eps: float = 0.0
    gain: float = 1.0
    gate: Tensor | None = None  # [rows, width]
    residual: Tensor | None = None  # [rows]
    k_weight: Tensor | None = None  # [k_rows, width]
    v_weight: Tensor | None = None
    cos: Tensor | None = None  # [D / 2], any float dtype
    sin: Tensor | None = None
    early: bool = False  # whether the matrices may be read while earlier kernels run, as in `common/dependent.py`
    backend: str = "auto"

    @property
    def q(self) -> Tensor:
        """By this name the choice of a backend finds the dtype and the device."""
        return self.x


AnyProblem = Problem | CacheProblem | RopeProblem | ProjectionProblem


def empty_results(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Uninitialised `out` and `lse`, with the shapes, dtypes and strides that every backend returns."""
    return q.new_empty(*q.shape[:-1], v.shape[-1]), empty_lse(q)


def empty_lse(q: Tensor) -> Tensor:
    *batch, tokens, heads, _ = q.shape
    return q.new_empty(*batch, heads, tokens, dtype=torch.promote_types(q.dtype, torch.float32))


class Gradients(NamedTuple):
    """Each is contiguous, with its input's shape and dtype. Without sinks, `dsinks` has no elements."""

    dq: Tensor
    dk: Tensor
    dv: Tensor
    dsinks: Tensor

    @classmethod
    def empty(cls, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> "Gradients":
        dsinks = q.new_empty(0) if sinks is None else sinks.new_empty(sinks.shape)
        return cls(q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), dsinks)
