"""`torch.ops.granite_swa._project`, the step of `generate` at batch 1. It is no part of the public interface."""

from typing import Any

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import ProjectionProblem
from .checks import FLOATS, check_tensor
from .op import Op, Run, requiring_gradients, uncast


def project(a: ProjectionProblem) -> Tensor:
    return PROJECT.call(a)  # type: ignore[no-any-return]


def _project(a: ProjectionProblem) -> Tensor:
    out = _checked_result(a)
    dispatch.run("project", a, a.backend, out)
    return out


def _checked_result(a: ProjectionProblem) -> Tensor:
    x, device, dtypes = a.x, a.x.device, (a.x.dtype,)
    check_tensor("x", x, FLOATS, device)
    check_tensor("weight", a.weight, dtypes, device)
    if x.ndim != 1 or a.weight.ndim != 2 or a.weight.shape[1] != x.shape[0] or not a.weight.numel():
        raise ValueError(f"x and weight must be [width] and [rows, width], got {list(x.shape)}, {list(a.weight.shape)}")
    if (a.k_weight is None) != (a.v_weight is None) or (a.cos is None) != (a.sin is None):
        raise ValueError("k_weight and v_weight must be given together, and so must cos and sin")
    if sum(x is not None for x in (a.gate, a.k_weight, a.residual)) > 1 or (a.k_weight is None and a.cos is not None):
        raise ValueError("gate, k_weight and residual exclude each other, and cos needs k_weight")
    rows = total = a.weight.shape[0]
    for name, shape in (("norm", x.shape), ("gate", a.weight.shape), ("residual", (rows,))):
        if (given := getattr(a, name)) is not None:
            check_tensor(name, given, dtypes, device, (shape,))
    if a.k_weight is not None and a.v_weight is not None:
        k_rows, dim = a.k_weight.numel() // x.shape[0], 2 if a.cos is None else 2 * a.cos.numel()
        for name, given in (("k_weight", a.k_weight), ("v_weight", a.v_weight)):
            check_tensor(name, given, dtypes, device, ((k_rows, x.shape[0]),))
        for name, given in (("cos", a.cos), ("sin", a.sin)):
            if given is not None:
                check_tensor(name, given, FLOATS, device, ((dim // 2,),))
        if not dim or not k_rows or rows % dim or k_rows % dim:
            raise ValueError(f"weight and k_weight must hold whole heads of {dim}, got {rows} and {k_rows} rows")
        total = rows + 2 * k_rows
    return x.new_empty(total)


def _with_autograd(a: ProjectionProblem, run: Run) -> Any:
    if torch.is_grad_enabled() and requiring_gradients(a):
        raise NotImplementedError("_project has no gradient, and an input requires one: call it under torch.no_grad()")
    return run(a)


def _flops(a: ProjectionProblem) -> int:
    return 2 * sum(x.numel() for x in (a.weight, a.gate, a.k_weight, a.v_weight) if x is not None)


PROJECT = Op("_project", ProjectionProblem, _project, _checked_result, 1, _with_autograd, uncast)
PROJECT.register_flops(_flops)
