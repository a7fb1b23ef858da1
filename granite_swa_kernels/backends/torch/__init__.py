"""The torch backend: torch's own cuDNN or FlashAttention-2 kernels, with the sinks folded in exactly.

Those kernels know no sink. Their `out` and LSE are corrected afterwards, and given the corrected ones, their backward
pass gives the gradients of attention with sinks.
"""

from .. import device
from ..declaration import Backend, Pass
from ..problem import MIN_SCALE, UNBOUNDED, Problem
from . import cudnn
from .libraries import CUDNN, library_for

_MOST_SEQUENCES = 65_000  # they lie along a grid's second axis
# FlashAttention-2 starts blocks for the longest sequence in each, and only the total is known to bound that. With
# `n * n` times this many tokens in `n` sequences, a quarter as many blocks exit at once as there are tiles to multiply.
_TOKENS_A_SQUARED_SEQUENCE = 1024


def _refusal(problem: Problem, which: Pass) -> str | None:
    q, k, v = problem.q, problem.k, problem.v
    if problem.dropout_p or problem.softcap is not None:
        return "it has no dropout or softcap"
    if problem.has_dlse:
        return "it has no gradient for the LSE"
    if problem.scale < MIN_SCALE:
        return f"it needs a positive scale, not {problem.scale}"
    if v.shape[-1] != q.shape[-1]:
        return f"it takes equal head dims, and these are {q.shape[-1]} and {v.shape[-1]}"
    if problem.key_mask is not None or problem.q_offsets is not None:
        return "it takes no key_mask and no tensor q_offset"
    if problem.width < 2 * UNBOUNDED:
        if problem.right != 0:
            return "it takes only causal windows"
        if problem.q_offset != k.shape[-3] - q.shape[-3]:
            return "it needs the last query at the last key"
    if problem.left < UNBOUNDED and (problem.packed or problem.left < problem.q_offset):
        return "it would read keys that no query sees, which may hold NaN"
    if _sequences(problem) > _MOST_SEQUENCES or max(q.numel(), k.numel()) >= 2**31:
        return f"it takes at most {_MOST_SEQUENCES} sequences and 2^31 elements"
    if q.is_cuda:
        device.current()  # Triton folds the sinks in
    return (
        "torch's own check turns down both its kernels for this device and dtype"
        if library_for(problem) is None
        else None
    )


def _sequences(problem: Problem) -> int:
    return problem.q.shape[0] if problem.cu_seqlens_q is None else problem.cu_seqlens_q.shape[0] - 1


def _is_slower(problem: Problem, which: Pass) -> bool:
    """Where cuDNN is the fastest, FlashAttention-2 is not the next: it lacks those GPUs' matrix instructions."""
    q = problem.q
    newer = q.is_cuda and q.shape[-1] <= 128 and cudnn.is_fastest(q.device)
    if newer and (which == "forward" or device.current().capability == 90):  # only sm_90 has a tuned backward of ours
        return library_for(problem) is not CUDNN
    return problem.packed and _sequences(problem) ** 2 * _TOKENS_A_SQUARED_SEQUENCE > problem.q.shape[0]


BACKEND = Backend(
    "torch",
    passes=("forward", "backward"),
    architectures=None,
    refusal=_refusal,
    repeatable=lambda problem: not problem.q.is_cuda,
    is_slower=_is_slower,
    tuned_for=lambda kind: kind.bits == 16 and kind.work != "decode",
)
