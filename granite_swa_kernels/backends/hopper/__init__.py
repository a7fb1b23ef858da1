"""The Hopper backend: warp-specialised Gluon kernels for sm_90.

These choices were the fastest that were timed on an H100: two consumers in the full forward at head dim 128 and three
at 64, and each order of `backward_order.py` at head dim 128.

The kernels use nearly all their registers. ptxas gives a `wgmma` neither the first 24 of a warpgroup's registers nor
the last few, which fixes how the warpgroups split them. A kernel that spills may also wait after every `wgmma`, with no
warning from ptxas, so `tests/backends/test_hopper.py` checks both.
"""

import torch

from .. import device
from ..declaration import Backend, Pass
from ..problem import MIN_SCALE, NARROW, CacheProblem, Problem
from .options import KERNELS

# Each block of the window backward passes 128 queries that are not its own. On an H100 Triton's two kernels are faster
# with 16 and 62 queries of a key head for each SM, and slower with 993. Straight lines through those times cross here.
FEWEST_QUERIES_AN_SM = 224


def _refusal(problem: Problem | CacheProblem, which: Pass) -> str | None:
    v = problem.v if isinstance(problem, Problem) else problem.v_cache
    dim, v_dim = problem.q.shape[-1], v.shape[-1]
    if problem.q.dtype not in (torch.bfloat16, torch.float16):
        return f"it takes bfloat16 and float16, and q is {problem.q.dtype}"
    if v.dtype != problem.q.dtype:
        return "it takes no FP8 cache"
    if dim not in (64, 128) or v_dim != dim:
        return f"it takes head dims that are both 64 or both 128, and these are {dim} and {v_dim}"
    if getattr(problem, "dropout_p", 0) or problem.softcap is not None:
        return "it has no dropout or softcap"
    if problem.scale < MIN_SCALE:
        return f"it needs a positive scale, not {problem.scale}"
    return None


def _is_slower(problem: Problem | CacheProblem, which: Pass) -> bool:
    if isinstance(problem, CacheProblem):  # its tiles have 64 tokens or more of one head, where Triton's mix the heads
        return problem.q.shape[-3] < 64 or not BACKEND.launchers().has_chunks(problem)
    if which != "backward" or problem.width > NARROW:
        return False
    queries = problem.q.numel() // (problem.group * problem.q.shape[-1])
    return queries < FEWEST_QUERIES_AN_SM * device.current().processors


BACKEND = Backend(
    "hopper",
    passes=("forward", "backward", "kvcache"),
    architectures=range(90, 91),
    refusal=_refusal,
    repeatable=lambda problem: problem.width <= NARROW,
    is_slower=_is_slower,
    tuned_for=lambda kind: kind.light and kind.work != "decode",
    kernels=KERNELS,
)
