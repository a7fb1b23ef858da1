"""`torch.ops.granite_swa.attention_with_kvcache`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import FP8, empty_lse, empty_results
from . import flops
from .arguments import KVCache, KVCacheOut
from .cache_checks import check_out, checked_cache_problem
from .checks import FLOATS
from .op import Op, apply

Results = tuple[Tensor, Tensor]
_NO_GRADIENT = "attention_with_kvcache has no gradient, and an input requires one: call it under torch.no_grad()"


def attend(a: Any) -> Any:
    """What every interface calls, with values of any type. A `KVCache` gives `Results`, and a `KVCacheOut` the LSE."""
    read, append = (READ, APPEND) if isinstance(a, KVCache) else (READ_OUT, APPEND_OUT)
    op = read if a.k is None else append
    if (run := op.direct(a)) is None and (run := op.direct(a := op.converted(a))) is None:
        inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
        if torch.is_grad_enabled() and not inference and _requiring_gradients(a):
            raise NotImplementedError(_NO_GRADIENT)
        return op.overload(*a)
    return _with_autograd(a, run)


def _attend(a: KVCache) -> Results:
    problem = checked_cache_problem(a)
    results = empty_results(a.q, a.v_cache)
    dispatch.run("kvcache", problem, a.backend, *results)
    return results


def _fake(a: KVCache) -> Results:
    checked_cache_problem(a)
    return empty_results(a.q, a.v_cache)


def _attend_out(a: Any) -> Tensor:
    problem = checked_cache_problem(a)
    check_out(problem, a.out)
    dispatch.run("kvcache", problem, a.backend, a.out, lse := empty_lse(a.q))
    return lse


def _fake_out(a: Any) -> Tensor:
    check_out(checked_cache_problem(a), a.out)
    return empty_lse(a.q)


def _requiring_gradients(a: Any) -> list[Tensor]:
    return [x for x in a if isinstance(x, Tensor) and x.requires_grad]


class _RefusesBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: KVCache, run: Any, *inputs: Tensor) -> Any:
        return _with_autograd(a, run)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(_NO_GRADIENT)


def _in_a_program(a: KVCache, run: Callable[[Any], Any]) -> Any:
    """A step that was exported under `no_grad` may be called without it, so the op refuses only a backward pass."""
    if torch.is_grad_enabled() and (inputs := _requiring_gradients(a)):
        return apply(_RefusesBackward, a, run, *inputs)
    return _with_autograd(a, run)


def _with_autograd(a: Any, run: Callable[[Any], Any]) -> Any:
    if torch.is_grad_enabled() and _requiring_gradients(a):
        raise NotImplementedError(_NO_GRADIENT)
    results = run(a)
    if a.k is not None:
        torch._C._increment_version((a.k_cache, a.v_cache))  # so that autograd notices if it saved the old contents
    if not isinstance(a, KVCache):
        torch._C._increment_version((a.out,))
    return results


def _cast(a: KVCache) -> KVCache:
    """A cache cannot be cast, so q, k and v take its dtype."""
    dtype = torch.get_autocast_dtype(a.q.device.type) if a.k_cache.dtype == FP8 else a.k_cache.dtype
    new: dict[str, Any] = {"q": a.q, "k": a.k, "v": a.v}
    return a._replace(**{name: x.to(dtype) for name, x in new.items() if x is not None and x.dtype in FLOATS})


_CACHES = "k_cache", "v_cache"
APPEND = Op("attention_with_kvcache", KVCache, _attend, _fake, results=2, written=_CACHES)
# For calls without k and v. Inductor may copy a whole cache around an op that says it writes it.
READ = Op("_read_kvcache", KVCache, _attend, _fake, results=2)
# An op may not return one of its arguments, so these return the LSE alone.
APPEND_OUT = Op("_attention_with_kvcache_out", KVCacheOut, _attend_out, _fake_out, results=1, written=("out", *_CACHES))
READ_OUT = Op("_read_kvcache_out", KVCacheOut, _attend_out, _fake_out, results=1, written=("out",))
attention_with_kvcache, read_kvcache = APPEND.overload, READ.overload


def _register(op: Op) -> None:
    autograd = _in_a_program if op.record is KVCache else _with_autograd
    op.register_autograd(autograd)
    op.register_autocast(_cast, lambda a: op.overload(*a) if (run := op.direct(a)) is None else autograd(a, run))
    op.register_flops(lambda a: flops.cache_flops(checked_cache_problem(a)))


for _op in (APPEND, READ, APPEND_OUT, READ_OUT):
    _register(_op)
