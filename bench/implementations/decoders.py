"""Each peer's way to attend from a few queries to the keys that they see."""

import importlib
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ..cases import Case, Unsupported
from . import Implementation, flex
from .fold import Attend, folded

_WITH_KVCACHE = {"fa2": "flash_attn", "fa3": "flash_attn_interface", "fa3-fwd": "fa3_fwd_interface"}
_ONE_QUERY = ("torch-cudnn", "torch-cpu", "sdpa", "flex", "transformers")  # they need no mask for it


def decoder(implementation: Implementation, case: Case) -> Attend:
    """`case.length` is the number of queries."""
    name, sinks = implementation.name.removesuffix("-bare"), implementation.role != "bare"
    case = replace(case, window=None) if case.length == 1 else case
    if name in _WITH_KVCACHE:
        library = importlib.import_module(_WITH_KVCACHE[name])
        if not hasattr(library, "flash_attn_with_kvcache"):
            raise ImportError(f"{library.__name__} has no flash_attn_with_kvcache")
        options: dict[str, Any] = {"softmax_scale": case.scale, "causal": True, "return_softmax_lse": True}
        options["window_size"] = (case.window - 1, 0) if case.window else (-1, -1)
        return folded(lambda q, k, v: library.flash_attn_with_kvcache(q, k, v, **options)[:2], sinks)
    if name not in ("torch-flash", "fa4", *(_ONE_QUERY if case.length == 1 else ())):
        raise Unsupported(f"it is not set up for {case.length} queries on a cache")
    if name == "flex":
        flex.configure_compiler()
        attend = partial(torch.compile(flex.attend, fullgraph=True, dynamic=False), mask=None, scale=case.scale)
        return lambda q, k, v, sink_logits: attend(q, k, v, sink_logits if sinks else None)
    return implementation.build(case)
