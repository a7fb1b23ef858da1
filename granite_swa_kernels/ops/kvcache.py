"""`torch.ops.granite_swa.attention_with_kvcache`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import FP8, empty_lse, empty_results
from . import flops
from .arguments import KVCache, KVCacheOut
from .cache_checks import check_out, checked_cache_problem
from .checks import FLOATS
from .op import Op, Run, refusing_backward, requiring_gradients

Results = tuple[Tensor, Tensor]
_NO_GRADIENT = "attention_with_kvcache has no gradient, and an input requires one: call it under torch.no_grad()"


def attend(a: Any) -> Any:
    """What every interface calls, with values of any type. A `KVCache` gives `Results`, and a `KVCacheOut` the LSE."""
    read, append = (READ, APPEND) if isinstance(a, KVCache) else (READ_OUT, APPEND_OUT)
    op = read if a.k is None else append
    if (results := op.directly(a, _without_gradient)) is None:
        results = op.directly(a := op.converted(a), _without_gradient)
    if results is not None:
        return results
    inference = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    if torch.is_grad_enabled() and not inference and requiring_gradients(a):
        raise NotImplementedError(_NO_GRADIENT)
    return op.overload(*a)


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


def _without_gradient(a: Any, run: Run) -> Any:
    if torch.is_grad_enabled() and requiring_gradients(a):
        raise NotImplementedError(_NO_GRADIENT)
    return run(a)


def _cast(a: KVCache, dtype: torch.dtype) -> KVCache:
    """A cache cannot be cast, so q, k and v take its dtype."""
    dtype = dtype if a.k_cache.dtype == FP8 else a.k_cache.dtype
    new: dict[str, Any] = {}
    for name, x in (("q", a.q), ("k", a.k), ("v", a.v)):
        if x is not None and x.dtype is not dtype and x.dtype in FLOATS:
            new[name] = x.to(dtype=dtype)
    return a._replace(**new) if new else a


_CACHES = "k_cache", "v_cache"
# A step that was exported under `no_grad` may be called without it, so these two ops refuse only a backward pass.
_WITH_RESULT = KVCache, _attend, _fake, 2, partial(refusing_backward, _NO_GRADIENT), _cast
APPEND = Op("attention_with_kvcache", *_WITH_RESULT, written=_CACHES)
# For calls without k and v. Inductor may copy a whole cache around an op that says it writes it.
READ = Op("_read_kvcache", *_WITH_RESULT)
# An op may not return one of its arguments, so these return the LSE alone.
_WITH_OUT = KVCacheOut, _attend_out, _fake_out, 1, _without_gradient, _cast
APPEND_OUT = Op("_attention_with_kvcache_out", *_WITH_OUT, written=("out", *_CACHES))
READ_OUT = Op("_read_kvcache_out", *_WITH_OUT, written=("out",))
attention_with_kvcache, read_kvcache = APPEND.overload, READ.overload

for _op in (APPEND, READ, APPEND_OUT, READ_OUT):
    _op.register_flops(lambda a: flops.cache_flops(checked_cache_problem(a)))
