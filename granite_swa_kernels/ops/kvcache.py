"""`torch.ops.granite_swa.attention_with_kvcache`: schema, fake tensors, autocast and FLOP formula."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from ..backends import registry
from ..backends.problem import FP8, empty_results
from . import flops
from .attention import below_autograd, without_autocast
from .cache_checks import checked_cache_problem
from .checks import FLOATS

_library = torch.library.Library("granite_swa", "FRAGMENT")
# The arguments of `checked_cache_problem`, then the backend's name.
_SCHEMA = (
    "(Tensor q, Tensor{} k_cache, Tensor{} v_cache, Tensor? lengths, Tensor? sinks, "
    "Tensor? k, Tensor? v, Tensor? block_table, Tensor? key_mask, Tensor? k_scale, Tensor? v_scale, SymInt? length, "
    "bool ring, SymInt? left, SymInt? right, float? scale, float? softcap, SymInt? num_splits, str backend)"
    " -> (Tensor, Tensor)"
)
_library.define("attention_with_kvcache" + _SCHEMA.format("(a!)", "(b!)"), tags=[torch.Tag.pt2_compliant_tag])
# For calls without k and v. Inductor may copy a whole cache around an op that says it writes it.
_library.define("_read_kvcache" + _SCHEMA.format("", ""), tags=[torch.Tag.pt2_compliant_tag])
attention_with_kvcache = torch.ops.granite_swa.attention_with_kvcache.default
read_kvcache = torch.ops.granite_swa._read_kvcache.default
_NEW = (0, 5, 6)  # q, k and v


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_cache_problem(*arguments[:-1])
    backend = registry.load(registry.choose(problem, arguments[-1], "kvcache"))
    out, lse = empty_results(problem.q, problem.v_cache)
    with torch.cuda.device_of(problem.q):
        backend.kvcache(problem, out, lse)
    return out, lse


def _fake(*arguments: Any) -> tuple[Tensor, Tensor]:
    problem = checked_cache_problem(*arguments[:-1])
    return empty_results(problem.q, problem.v_cache)


def _autograd(op: Any, *arguments: Any) -> Any:
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arguments[:11]):
        raise NotImplementedError(
            "attention_with_kvcache has no gradient, and an input requires one: call it under torch.no_grad()"
        )
    results = below_autograd(op, *arguments)
    if arguments[5] is not None:
        increment_version(arguments[1:3])  # so that autograd notices if it saved the old contents
    return results


def _autocast(device_type: str, op: Any, *arguments: Any) -> Any:
    """A cache cannot be cast, so q, k and v take its dtype."""
    dtype = arguments[1].dtype
    dtype = torch.get_autocast_dtype(device_type) if dtype == FP8 else dtype
    cast = [x.to(dtype) if i in _NEW and x is not None and x.dtype in FLOATS else x for i, x in enumerate(arguments)]
    return without_autocast(device_type, op, *cast)


def _flops(*arguments: Any, out_val: Any) -> int:
    return flops.cache_flops(checked_cache_problem(*arguments[:-1]))


for _op in (attention_with_kvcache, read_kvcache):
    _library.impl(_op, _attend, "CompositeExplicitAutograd")
    _library.impl(_op, partial(_autograd, _op), "Autograd")
    for _device_type, _key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA")):
        _library.impl(_op, partial(_autocast, _device_type, _op), _key)
    torch.library.register_fake(_op, _fake, lib=_library)
    flops.register(_op.overloadpacket, _flops)
