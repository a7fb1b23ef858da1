"""Measures one layer's decode step on a KV cache.

Our rows append the new tokens and read their lengths on the device. A peer is handed just the visible keys, the new
ones already among them.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from granite_swa_kernels import attention_with_kvcache, oracle
from granite_swa_kernels.backends import registry

from . import simulator, timing
from .cases import NEW_TOKENS, Case, Unsupported
from .check import verdict
from .implementations import Implementation
from .implementations.decoders import decoder
from .timing import Fields

PAGE_SIZE = 16
FP8 = torch.float8_e4m3fn


class DecodeWork:
    """One case's tokens, and the measurements on them. `length` counts the new tokens too."""

    def __init__(self, case: Case) -> None:
        self.case, model = case, case.model
        if case.layout not in ("dense", "paged", "fp8") or case.length < max(NEW_TOKENS.values()):
            raise Unsupported("decode rows need a dense, paged or fp8 cache of at least 16 tokens")
        torch.manual_seed(0)
        normal = partial(torch.randn, dtype=case.dtype, device=case.device)
        self.q = normal(case.batch, max(NEW_TOKENS.values()), model.heads, model.dim)
        kept = min(case.length, (case.window or case.length) + self.q.shape[1])
        self.k, self.v = (normal(case.batch, kept, model.kv_heads, model.dim) for _ in "kv")
        if case.layout == "fp8":
            self.k, self.v = (x.to(FP8).to(case.dtype) for x in (self.k, self.v))
        self.sinks = case.sinks()

    def warm(self, implementation: Implementation, pass_: str) -> None:
        self._call(implementation, pass_)()

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        case, run = self.case, self._call(implementation, pass_)
        if case.kind == "cache-count":
            with simulator.h100(extension=implementation.name == "cuda") as gpu:
                fields = self._check(run(), pass_, implementation)
            fields["blocks"] = math.prod(simulator.busiest(gpu.launches).grid)
            return fields | simulator.counts(gpu.launches, case.visible(pass_) * case.batch, case.work(pass_)[0])
        fields = self._check(run(), pass_, implementation)
        if pass_ == "call":
            return fields | timing.host_time(run, case.device, rounds)
        if case.device == "cpu":
            return fields | timing.wall_time(run, case.device, rounds)
        # A window layer is too short to time alone, so a graph holds a model's worth, each on a cache of its own.
        layers = [run, *(self._call(implementation, pass_) for _ in range(case.model.layers - 1 if case.window else 0))]
        torch.cuda.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for layer in layers:
                layer()
        timed = timing.device_time(graph.replay, case.device, rounds)
        return fields | timing.divided(timed, len(layers)) | timing.python_time(run, case.device, rounds)

    def _call(self, implementation: Implementation, pass_: str) -> Callable[[], Tensor]:
        case, new = self.case, NEW_TOKENS[pass_]
        q = self.q[:, :new].contiguous()
        if implementation.name not in ("auto", *registry.CACHE_BACKENDS):
            if case.layout != "dense":
                raise Unsupported("the peers are measured on dense caches")
            k, v = (x[:, -case.visible(pass_) :].clone() for x in (self.k, self.v))
            return partial(decoder(implementation, replace(case, length=new)), q, k, v, self.sinks)

        length, slots = case.length - new, case.window or case.length
        options: dict[str, Any] = {"k": self.k[:, -new:].clone(), "v": self.v[:, -new:].clone(), "scale": case.scale}
        options |= {"window": case.window, "ring": bool(case.window), "backend": implementation.name}
        order = None
        if case.layout == "paged":
            slots += -slots % PAGE_SIZE
            order = torch.randperm(case.batch * slots // PAGE_SIZE, device=case.device)
            options["block_table"] = order.argsort().int().view(case.batch, -1)
        old, caches = torch.arange(max(case.length - case.visible(pass_), 0), length, device=case.device), []
        for x in (self.k, self.v):
            cache = x.new_zeros(case.batch, slots, *x.shape[2:])
            cache[:, old % slots] = x[:, old - case.length]
            cache = cache if order is None else cache.view(-1, PAGE_SIZE, *x.shape[2:])[order]
            caches.append(cache.to(FP8) if case.layout == "fp8" else cache)
        lengths = torch.full((case.batch,), length, dtype=torch.int32, device=case.device)
        return lambda: attention_with_kvcache(q, caches[0], caches[1], lengths, self.sinks, **options)

    def _check(self, out: Tensor, pass_: str, implementation: Implementation) -> Fields:
        """The last sequence, one key head at a time."""
        case, new = self.case, NEW_TOKENS[pass_]
        errors = {}
        for head, (result, q, sinks) in enumerate(
            zip(*(x.chunk(case.model.kv_heads, at) for x, at in ((out, 2), (self.q, 2), (self.sinks, 0))), strict=True)
        ):
            k, v = (x[-1:, :, head, None] for x in (self.k, self.v))
            inputs = q[-1:, :new], k, v, None if implementation.role == "bare" else sinks
            found = oracle.errors({"out": result[-1:]}, *inputs, window=case.window, scale=case.scale)
            errors[f"out of key head {head}"] = found["out"]
        return verdict(errors, [] if out.isfinite().all() else ["out is not finite"])
