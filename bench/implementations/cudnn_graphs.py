"""cuDNN's own sinks and window, through nvidia-cudnn-frontend."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..cases import Case
from .fold import Attend, sink_gradient

_OUTPUTS = {"sdpa": ("o", "stats"), "sdpa_backward": ("dq", "dk", "dv")}


def build(case: Case, sinks: bool = True) -> Attend:
    case.require_one_length()
    graphs = Graphs(case)
    return lambda q, k, v, sink_logits: _Attention.apply(graphs, q, k, v, sink_logits.float() if sinks else None)


@functools.cache
def _handle() -> Any:
    return importlib.import_module("cudnn").create_handle()


class Graphs:
    """One case's graphs, each built on first use for the strides that it is then given.

    Tensors go by the frontend's argument names. Those with tokens are [B, S, H, D]; packed, "stats" is too, with D = 1.
    """

    def __init__(self, case: Case) -> None:
        self.cudnn = importlib.import_module("cudnn")
        self.case, self.packed = case, case.layout != "dense"
        self._built: dict[tuple[Any, ...], tuple[Any, dict[int, int], int]] = {}
        self._constants: list[Tensor] = []

    def run(self, operation: str, **tensors: Tensor) -> None:
        key = (operation, *(tensor.stride() for tensor in tensors.values()))
        self.cudnn.set_stream(handle=_handle(), stream=torch.cuda.current_stream().cuda_stream)
        if key not in self._built:
            graph, constants = self.describe(operation, tensors, handle=_handle())
            graph.build_operation_graph()
            graph.create_execution_plans([self.cudnn.heur_mode.A, self.cudnn.heur_mode.FALLBACK])
            graph.check_support()
            graph.build_plans()
            self._built[key] = graph, constants, max(1, graph.get_workspace_size())
        graph, constants, workspace_bytes = self._built[key]
        workspace = torch.empty(workspace_bytes, dtype=torch.uint8, device=self.case.device)
        pointers = {uid: tensor.data_ptr() for uid, tensor in enumerate(tensors.values(), 1)}
        graph.execute(pointers | constants, workspace.data_ptr(), handle=_handle())

    def describe(self, operation: str, tensors: dict[str, Tensor], **device: Any) -> tuple[Any, dict[int, int]]:
        """The validated graph, in which `tensors` have the ids 1, 2, ..., and the addresses of its other inputs."""
        case, types = self.case, self.cudnn.data_type
        graph = self.cudnn.pygraph(
            io_data_type=types.BFLOAT16, intermediate_data_type=types.FLOAT, compute_data_type=types.FLOAT, **device
        )
        constants: dict[int, int] = {}

        def constant(values: Tensor) -> Any:
            self._constants.append(values)
            uid = 100 + len(constants)
            constants[uid] = values.data_ptr()
            return graph.tensor(dim=[len(values), 1, 1, 1], stride=[1, 1, 1, 1], data_type=values.dtype, uid=uid)

        def declare(name: str, port: Any = None) -> Any:
            tensor, uid = tensors[name], list(tensors).index(name) + 1
            if tensor.ndim == 1:
                dim, stride = [1, len(tensor), 1, 1], [len(tensor), 1, 1, 1]
            else:
                dim, stride = list(tensor.transpose(1, 2).shape), list(tensor.transpose(1, 2).stride())
                if self.packed:
                    dim[0], dim[2], stride[0] = len(case.segments) - 1, case.longest, case.longest * stride[2]
            if port is None:
                port = graph.tensor(dim=dim, stride=stride, data_type=tensor.dtype, name=name, uid=uid)
            else:
                port.set_uid(uid).set_output(True).set_dim(dim).set_stride(stride).set_data_type(tensor.dtype)
            if self.packed and tensor.ndim > 1:
                port.set_ragged_offset(constant(case.cu_seqlens().long() * stride[2]))
            return port

        arguments = {name: declare(name) for name in tensors if name not in _OUTPUTS[operation]}
        arguments |= {"attn_scale": case.scale, "diagonal_band_left_bound": case.window, "diagonal_band_right_bound": 0}
        if operation == "sdpa":
            arguments["generate_stats"] = True
        if self.packed:
            lengths = case.cu_seqlens().diff()
            arguments |= {"use_padding_mask": True, "seq_len_q": constant(lengths), "seq_len_kv": constant(lengths)}
            if operation == "sdpa_backward":
                total = -(-case.segments[-1] // 64) * 64
                arguments |= {"max_total_seq_len_q": total, "max_total_seq_len_kv": total}
        for name, port in zip(_OUTPUTS[operation], getattr(graph, operation)(name=operation, **arguments), strict=True):
            declare(name, port)
        graph.validate()
        return graph, constants


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graphs: Graphs, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
        batch, tokens, heads, _ = q.shape
        out = q.new_empty(q.shape)
        if graphs.packed:
            stats = q.new_empty(batch, tokens, heads, 1, dtype=torch.float32)
        else:
            stats = q.new_empty(batch, heads, tokens, 1, dtype=torch.float32).transpose(1, 2)
        graphs.run("sdpa", q=q, k=k, v=v, o=out, stats=stats, **({} if sinks is None else {"sink_token": sinks}))
        ctx.graphs = graphs
        ctx.save_for_backward(q, k, v, sinks, out, stats)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, stats = ctx.saved_tensors
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tensors = {"q": q, "k": k, "v": v, "o": out, "dO": dout, "stats": stats, "dq": dq, "dk": dk, "dv": dv}
        if sinks is None:
            dsinks = None
        elif ctx.graphs.packed:  # cuDNN finds this gradient only for dense batches.
            dsinks = sink_gradient(out, dout, stats.squeeze(3).transpose(1, 2), sinks)
        else:
            dsinks = torch.zeros_like(sinks)
            tensors |= {"sink_token": sinks, "dSink_token": dsinks}
        ctx.graphs.run("sdpa_backward", **tensors)
        return None, dq, dk, dv, dsinks
