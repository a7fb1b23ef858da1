"""Measures the host's time when the length changes on every call, so that nothing kept for one length can be reused."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from . import timing
from .attention import AttentionWork
from .cases import BACKWARD_PASSES, Case, Unsupported
from .check import check
from .implementations import Implementation
from .timing import Fields

MOST_LENGTHS = 512


class ChangingWork(AttentionWork):
    """Lengths count down from just under the case's, and a later pass goes on where the last one stopped."""

    def __init__(self, case: Case) -> None:
        if case.layout != "dense" or case.length < 4:
            raise Unsupported("a changing length needs a dense batch of at least 4 tokens")
        super().__init__(case)
        self._cuts = [self._cut(length) for length in range(case.length - 1, 1, -1)[:MOST_LENGTHS]]
        self._turns: dict[str, Iterator[int]] = defaultdict(lambda: itertools.cycle(range(len(self._cuts))))

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        case, middle, turns = self.case, self._cuts[len(self._cuts) // 2], self._turns[implementation.name]
        layer, dout = self._layer(implementation, case.window), middle.dout if pass_ in BACKWARD_PASSES else None
        with torch.set_grad_enabled(pass_ != "inference"):
            shorter = replace(case, length=middle.dout.shape[1])
            verdict = check(shorter, layer, middle.inputs, dout, implementation.role != "bare")
        runs = [cut._call(implementation, pass_, case.windows) for cut in self._cuts]
        return verdict | self._a_layer(pass_, timing.host_time(lambda: runs[next(turns)](), case.device, rounds))

    def _cut(self, length: int) -> AttentionWork:
        """This work on contiguous tensors of another length, in the same memory."""

        def cut(x: Tensor) -> Tensor:
            shape = torch.Size((len(x), length, *x.shape[2:]))
            return x.detach().flatten()[: shape.numel()].view(shape)

        work = copy.copy(self)
        work.inputs = (*(cut(x).requires_grad_() for x in self.inputs[:3]), self.inputs[3])
        work.dout = cut(self.dout)
        return work
