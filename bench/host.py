"""The host's time for each kind of call, beside torch's SDPA: `python -m bench.host`.

Without a GPU, run it under `scripts/simulate --dry --sms 132`. That device computes nothing and its driver returns at
once, so what remains is the time of this package, torch and Triton. With an empty `TRITON_CACHE_DIR`, each first call
is the time to compile.
"""

import sys
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from granite_swa_kernels import (
    apply_rope,
    attention,
    attention_varlen,
    attention_with_kvcache,
    scaled_dot_product_attention,
)
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_with_kvcache

from . import machine
from .timing import Run

TOKENS, CALLS, ROUNDS = 256, 50, 60


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.zeros(shape, dtype=dtype, device="cuda")


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A full layer without sinks, with the transposes that `[B, S, H, D]` needs."""
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=q.shape[1] > 1, enable_gqa=True)
    return out.transpose(1, 2)


def calls() -> dict[str, tuple[Run, Run | None]]:
    """Ours, and SDPA's nearest call if it has one."""
    q, k, v = (zeros(1, TOKENS, heads, 128) for heads in (20, 4, 4))
    leaves = [x.clone().requires_grad_() for x in (q, k, v)]
    sinks, lengths, table = zeros(20, dtype=torch.float32), zeros(1, dtype=torch.int32), zeros(1, TOKENS, 64)
    one, new, packed, pool = q[:, :1], k[:, :1], (q[0], k[0], v[0]), zeros(64, 16, 4, 128)
    cu = torch.tensor([0, 7, TOKENS], dtype=torch.int32, device="cuda")
    requests, pages = zeros(2, dtype=torch.int32), zeros(2, 64, dtype=torch.int32)
    heads_first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    window, full = partial(attention, sinks=sinks, window=128), partial(attention, sinks=sinks)

    def both(attend: Callable[..., Any]) -> Run:
        return lambda: torch.autograd.grad(attend(*leaves), leaves, q)

    def under_autocast(attend: Callable[..., Any]) -> Run:
        return both(torch.autocast("cuda", torch.bfloat16)(attend))

    return {
        "Window, no gradient": (lambda: window(q, k, v), lambda: sdpa(q, k, v)),
        "Full, no gradient": (lambda: full(q, k, v), lambda: sdpa(q, k, v)),
        "Window, forward": (lambda: window(*leaves), lambda: sdpa(*leaves)),
        "Full, forward": (lambda: full(*leaves), lambda: sdpa(*leaves)),
        "Window, both passes": (both(window), both(sdpa)),
        "Full, both passes": (both(full), both(sdpa)),
        "Window, both passes, autocast": (under_autocast(window), under_autocast(sdpa)),
        "Packed": (lambda: attention_varlen(*packed, cu, cu, sinks, window=128), None),
        "Decode": (
            lambda: attention_with_kvcache(one, k, v, lengths, sinks, k=new, v=new, window=128),
            lambda: sdpa(one, k, v),
        ),
        "Mixed batch on pages": (
            lambda: attention_with_kvcache(packed[0], pool, pool, requests, cu_seqlens_q=cu, block_table=pages),
            None,
        ),
        "scaled_dot_product_attention": (
            lambda: scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True, sinks=sinks),
            lambda: torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True),
        ),
        "flash_attn_func": (
            lambda: flash_attn_func(q, k, v, causal=True, window_size=(127, 0), learnable_sink=sinks),
            lambda: sdpa(q, k, v),
        ),
        "flash_attn_with_kvcache": (
            lambda: flash_attn_with_kvcache(
                one, k, v, new, new, cache_seqlens=lengths, causal=True, window_size=(127, 0), learnable_sink=sinks
            ),
            lambda: sdpa(one, k, v),
        ),
        "apply_rope": (lambda: apply_rope(q, k, table, table), None),
    }


def microseconds(*runs: Run) -> list[float]:
    """The fastest of many short rounds of each, taken in turn, which other processes disturb the least."""
    rounds = [[timeit.timeit(run, torch.cuda.synchronize, number=CALLS) for run in runs] for _ in range(ROUNDS)]
    return [min(seconds) / CALLS * 1e6 for seconds in zip(*rounds, strict=True)]


def main() -> None:
    if not torch.cuda.is_available() or (machine.simulated("cuda") and not machine.dry()):
        sys.exit("bench.host needs a GPU, or `scripts/simulate --dry --sms 132 python -m bench.host`")
    about = machine.describe("cuda")
    print(f"Host time on {about['hardware']['cpu']}, driving {about['hardware']['name']}; torch {torch.__version__}.")
    print("| Call | First call, s | Ours, us | SDPA, us |\n|---|---|---|---|")
    for name, (ours, theirs) in calls().items():
        first = timeit.timeit(ours, number=1)
        times = [f"{us:.1f}" for us in microseconds(*filter(None, (ours, theirs)))]
        print(f"| {name} | {first:.1f} | {times[0]} | {times[1] if theirs else ''} |", flush=True)


if __name__ == "__main__":
    main()
