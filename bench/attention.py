"""Measures attention alone: one layer, or a model's stack of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from . import simulator, timing
from .cases import BACKWARD_PASSES, BATCH_LAYOUTS, CHAIN_LAYERS, Case, Unsupported
from .check import check
from .implementations import Implementation
from .implementations.fold import Attend
from .timing import Fields, Run

_built: dict[tuple[str, Case], Attend] = {}


def built(implementation: Implementation, case: Case, window: int | None) -> Attend:
    """The function for the layers with this window. What it compiled stays with it for the life of the process."""
    key = implementation.name, replace(case, window=window)
    if key in _built:
        return _built[key]
    attend = implementation.build(key[1])
    if implementation.compiles:  # The others would hold their dense masks.
        _built[key] = attend
    return attend


class AttentionWork:
    """One case's inputs, and the measurements on them."""

    def __init__(self, case: Case) -> None:
        if case.layout not in BATCH_LAYOUTS:
            raise Unsupported(f"the {case.layout} layout is for the decode rows")
        self.case = case
        torch.manual_seed(0)
        model = case.model
        q, self.dout, k, v = (
            torch.randn(*case.shape, heads, model.dim, dtype=case.dtype, device=case.device)
            for heads in (model.heads, model.heads, model.kv_heads, model.kv_heads)
        )
        self.inputs = tuple(x.requires_grad_() for x in (q, k, v, case.sinks()))
        self._verdicts: dict[tuple[str, bool, bool], Fields] = {}

    def warm(self, implementation: Implementation, pass_: str) -> None:
        self._call(implementation, pass_, list(set(self.case.windows)))()

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        kind, device, windows = self.case.kind, self.case.device, self.case.windows
        if kind == "count":
            return self._count(implementation, pass_)
        if kind == "first-call":
            return self._first_call(implementation, pass_)
        verdict = self._check(implementation, pass_)
        run = self._call(implementation, pass_, windows)
        if kind == "host":
            return verdict | self._a_layer(pass_, timing.host_time(run, device, rounds))
        if kind == "held":
            from .contention import held_sms

            timing.device_time(run, device, 1)  # Loads every kernel and fills the allocator's cache.
            with held_sms(device):
                return verdict | timing.device_time(run, device, rounds)
        memory = {} if pass_ == "chain" else timing.peak_memory(run, device)
        times = timing.device_time(run, device, rounds) | timing.python_time(run, device, rounds)
        return verdict | memory | self._a_layer(pass_, times)

    def _a_layer(self, pass_: str, times: Fields) -> Fields:
        return timing.divided(times, CHAIN_LAYERS) if pass_ == "chain" else times

    def _layer(self, implementation: Implementation, window: int | None) -> Attend:
        return built(implementation, self.case, window)

    def _call(self, implementation: Implementation, pass_: str, windows: list[int | None]) -> Run:
        """One pass through layers with these windows. Every layer reads the same inputs."""
        by_window = {window: self._layer(implementation, window) for window in set(windows)}
        layers = [by_window[window] for window in windows]
        inputs, dout = self.inputs, self.dout
        wanted = inputs[:3] if implementation.role == "bare" else inputs
        if pass_ == "chain":
            return _chain(layers[0], inputs, dout, implementation.role != "bare")

        def forward() -> list[Tensor]:
            return [layer(*inputs) for layer in layers]

        def backward(outs: list[Tensor], again: bool) -> None:
            for out in reversed(outs):
                torch.autograd.grad(out, wanted, dout, retain_graph=again)

        if pass_ == "backward":
            outs = forward()
            return lambda: backward(outs, again=True)
        if pass_ == "both":
            return lambda: backward(forward(), again=False)
        return torch.no_grad()(forward) if pass_ == "inference" else forward

    def _check(self, implementation: Implementation, pass_: str) -> Fields:
        key = implementation.name, pass_ in BACKWARD_PASSES, pass_ != "inference"
        if key not in self._verdicts:
            dout, with_sinks = self.dout if key[1] else None, implementation.role != "bare"
            with torch.set_grad_enabled(key[2]):
                verdicts = [
                    check(
                        replace(self.case, window=w), built(implementation, self.case, w), self.inputs, dout, with_sinks
                    )
                    for w in set(self.case.windows)
                ]
            self._verdicts[key] = max(verdicts, key=lambda verdict: verdict["status"] != "ok")
        return self._verdicts[key]

    def _first_call(self, implementation: Implementation, pass_: str) -> Fields:
        run: Run = partial(self.warm, implementation, pass_)
        if pass_ == "backward":
            sinks = self.inputs[3]
            torch.autograd.grad(2 * sinks, sinks, sinks)  # Any first backward pays for torch's own imports.
            run = self._call(implementation, pass_, self.case.windows)
        return timing.summary([timing.once(run, self.case.device)]) | self._check(implementation, pass_)

    def _count(self, implementation: Implementation, pass_: str) -> Fields:
        """What the compiled sm_90 kernels do in the simulator. Work done by torch's own operators is not counted."""
        with simulator.h100() as gpu:
            verdict = self._check(implementation, pass_)
            run = self._call(implementation, pass_, self.case.windows)
            gpu.launches.clear()
            run()
        return verdict | simulator.counts(gpu.launches, self.case.tokens, self.case.work(pass_)[0])


def _chain(layer: Attend, inputs: Sequence[Tensor], dout: Tensor, with_sinks: bool) -> Run:
    """Each layer's result is the next one's q. Each has leaves of its own, so that autograd sums no gradients."""
    leaves = [[x.detach().requires_grad_() for x in inputs[1:]] for _ in range(CHAIN_LAYERS)]
    wanted = [inputs[0], *(x for own in leaves for x in (own if with_sinks else own[:2]))]

    def run() -> None:
        out = inputs[0]
        for own in leaves:
            out = layer(out, *own)
        torch.autograd.grad(out, wanted, dout)

    return run
