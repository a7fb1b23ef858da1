"""Holds some SMs from another stream, as NCCL's kernels do beside a training step."""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer

from .cases import HELD_SMS

WARPS = 32  # So many that a block which needs a whole SM's registers cannot share one with it.
MOST_NANOSECONDS = 10**10


@triton.jit
def _hold(flag, MOST_NANOSECONDS: tl.constexpr):  # type: ignore[no-untyped-def]
    end = globaltimer() + MOST_NANOSECONDS
    while (tl.load(flag, volatile=True) != 0) & (globaltimer() < end):
        tl.inline_asm_elementwise("nanosleep.u32 100000; mov.u32 $0, 0;", "=r", [], tl.int32, False, 1)


@contextlib.contextmanager
def held_sms(device: str) -> Iterator[None]:
    """Nothing inside may wait for the whole device, as loading a kernel for its first launch can."""
    flag, side = torch.ones(1, dtype=torch.int32, device=device), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        _hold[(HELD_SMS,)](flag, MOST_NANOSECONDS, num_warps=WARPS)
    try:
        yield
        if side.query():
            raise RuntimeError("the kernel that holds the SMs ended before the timing did")
    finally:
        flag.fill_(0)  # By the kernel that set it, which is therefore loaded.
        torch.cuda.synchronize()
