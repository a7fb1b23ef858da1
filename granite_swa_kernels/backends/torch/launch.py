"""Runs torch's kernel as one step of a plan, and the sinks' passes beside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..eager import sinks as with_torch_ops
from ..problem import Gradients, Problem
from ..recording import StalePlanError, contiguous, step
from . import cudnn
from .libraries import CUDNN, Library, library_for


def forward(problem: Problem, out: Tensor, lse: Tensor) -> None:
    step(_forward, library_for(problem), _contiguous_inputs(problem), out, lse)
    fold_sinks(out, lse, problem.sinks)


def backward(problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, dlse: None, grads: Gradients) -> None:
    out, lse, dout = map(contiguous, (out, lse, dout))
    step(_backward, library_for(problem), _contiguous_inputs(problem), out, lse, dout, grads)
    if problem.sinks is not None:
        sink_gradient(out, lse, dout, problem.sinks, grads.dsinks)


def fold_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> None:
    """Corrects a kernel's results in place. `lse` is contiguous."""
    if out.is_cuda:
        from . import kernels

        kernels.fold_sinks(out, lse, sinks)
    else:
        step(with_torch_ops.fold_sinks, out, lse, sinks)


def sink_gradient(out: Tensor, lse: Tensor, dout: Tensor, sinks: Tensor, dsinks: Tensor) -> None:
    """From an `out` and an LSE that include the sinks."""
    if out.is_cuda:
        from . import kernels

        kernels.sink_gradient(out, lse, dout, sinks, dsinks)
    else:
        step(with_torch_ops.sink_gradient, out, lse, dout, sinks, dsinks)


def _contiguous_inputs(problem: Problem) -> Problem:
    """The kernels lay their results out as their inputs, and cuDNN wants dO laid out as `out`."""
    return problem._replace(q=contiguous(problem.q), k=contiguous(problem.k), v=contiguous(problem.v))


def _forward(library: Library, problem: Problem, out: Tensor, lse: Tensor) -> None:
    _adopt((out, lse), lambda: library.forward(problem), library, problem)


def _backward(library: Library, problem: Problem, out: Tensor, lse: Tensor, dout: Tensor, grads: Gradients) -> None:
    _adopt(grads[:3], lambda: library.backward(problem, out, lse, dout), library, problem)


def _adopt(results: Sequence[Any], compute: Callable[[], Sequence[Tensor]], library: Library, problem: Problem) -> None:
    """The kernels allocate their own results. Ours give up their memory first, and then take over those."""
    for result in results:
        result.set_()
    try:
        computed = compute()
    except RuntimeError as error:
        if library != CUDNN or problem.backend != "auto" or isinstance(error, torch.OutOfMemoryError):
            raise
        cudnn.give_up(error)
        raise StalePlanError from error
    for result, found in zip(results, computed, strict=True):
        result.set_(found.contiguous())
