"""Times a layer of the 2b model beside torch's own kernels, which run without sinks."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...api import attention, attention_with_kvcache
from ..calls import WINDOW, Layer

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
OURS = "ours"
_SDPA = {"FlashAttention-2": SDPBackend.FLASH_ATTENTION, "cuDNN": SDPBackend.CUDNN_ATTENTION}


class Work(NamedTuple):
    """A decode step if there is one query, and otherwise a forward and a backward pass."""

    batch: int
    queries: int
    keys: int
    window: int | None = None

    def __str__(self) -> str:
        if self.queries == 1:
            return f"Decode step, {self.batch} x {self.keys:,}"
        return f"{'Window' if self.window else 'Full'} layer, {self.batch} x {self.keys:,}, forward and backward"

    @property
    def kernels(self) -> list[str]:
        """SDPA takes a window only as a dense mask, with which it computes every score."""
        return [OURS, *(("FlashAttention-2", "FlexAttention") if self.window else _SDPA)]


WORKS = Work(4, 8192, 8192, WINDOW), Work(4, 8192, 8192), Work(32, 1, 8192)


class Timed(NamedTuple):
    work: Work
    kernel: str


def warm(timed: Timed) -> None:
    """Leaves what must be compiled in the caches on disk."""
    step(*timed)()
    torch.cuda.synchronize()


def microseconds(timed: Timed) -> float:
    """From replays of a CUDA graph, so the host's time is left out."""
    import triton.testing

    call = step(*timed)
    torch.cuda.synchronize()  # the calls run on another stream
    return 1e3 * float(triton.testing.do_bench_cudagraph(call, rep=50, return_mode="median"))


def step(work: Work, kernel: str) -> Callable[[], tuple[Tensor, ...]]:
    """A function that does the work once. It returns `out`, and then any gradients."""
    q, k, v, sinks, dout = Layer("cuda").inputs((work.batch, work.queries), (work.batch, work.keys))
    if work.queries == 1:
        if kernel == OURS:
            return lambda: (attention_with_kvcache(q, k, v, work.keys, sinks),)
        return lambda: (_sdpa(kernel, q, k, v),)
    attend: Any = functools.partial(attention, window=work.window) if kernel == OURS else _peer(work, kernel)

    def train() -> tuple[Tensor, ...]:
        leaves = [x.detach().requires_grad_() for x in ((q, k, v, sinks) if kernel == OURS else (q, k, v))]
        out = attend(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, dout)

    return train


def _peer(work: Work, kernel: str) -> Attend:
    if (window := work.window) is None:
        return functools.partial(_sdpa, kernel)
    if kernel == "FlashAttention-2":
        flash, sizes = torch.ops.aten._flash_attention_forward.default, (None, None, work.queries, work.keys)
        return lambda *qkv: flash(*qkv, *sizes, 0.0, True, False, window_size_left=window - 1, window_size_right=0)[0]

    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query >= key) & (query - key < window)

    mask = create_block_mask(sees, None, None, work.queries, work.keys, device="cuda")
    flex: Any = torch.compile(flex_attention, dynamic=False, options={"compile_threads": 1})
    return lambda *qkv: flex(*(x.transpose(1, 2) for x in qkv), block_mask=mask, enable_gqa=True).transpose(1, 2)


def _sdpa(kernel: str, *qkv: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(_SDPA[kernel]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # before it raises, it explains why each other kernel was not taken
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)
    return out.transpose(1, 2)
