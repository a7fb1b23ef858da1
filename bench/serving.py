"""Measures one layer of a serving engine's step: packed queries over pages, with the keys already in the cache."""

import importlib
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from granite_swa_kernels import attention_with_kvcache, oracle
from granite_swa_kernels.backends import registry

from . import simulator, timing
from .cases import Case, Unsupported
from .check import verdict
from .decode import FP8, PAGE_SIZE
from .implementations import Implementation
from .timing import Fields

PROBE_QUERIES = 16


class ServingWork:
    """One case's cache, in vLLM's layout with its pages in random order, and the measurements on it."""

    def __init__(self, case: Case) -> None:
        self.case, model, device = case, case.model, case.device
        if case.layout not in ("paged", "fp8", "ragged", "skewed"):
            raise Unsupported("serving rows need a paged, fp8, ragged or skewed cache")
        torch.manual_seed(0)
        pages = [-(-length // PAGE_SIZE) for length in case.cached]
        order = torch.randperm(sum(pages), dtype=torch.int32).split(pages)
        self.table = torch.nn.utils.rnn.pad_sequence(list(order), batch_first=True).to(device)
        self.lengths = torch.tensor(case.cached, dtype=torch.int32, device=device)
        cache = torch.randn(sum(pages), PAGE_SIZE, model.kv_heads, 2 * model.dim, dtype=case.dtype, device=device)
        self.k, self.v = cache.to(FP8 if case.layout == "fp8" else case.dtype).chunk(2, 3)
        self.sinks = case.sinks().to(case.dtype)

    def warm(self, implementation: Implementation, pass_: str) -> None:
        self._call(implementation, pass_)[0]()

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        case, (run, check) = self.case, self._call(implementation, pass_)
        if case.kind == "serving-count":
            drawn = nullcontext() if case.window else simulator.a_block_for_each_item()
            with drawn, simulator.h100(extension=implementation.name not in ("triton", "invariant")) as gpu:
                run()
            (most, mean), tokens = simulator.busiest_sm(gpu.launches), sum(case.seen(pass_))
            fields = check() | {"busiest_sm": round(most / mean, 2)}
            if pass_ in ("single", "drafts"):
                fields["instructions_per_token"] = simulator.instructions(simulator.busiest(gpu.launches), tokens)
            return fields | simulator.counts(gpu.launches, tokens, case.work(pass_)[0])
        run()
        if case.device == "cpu":
            return check() | timing.wall_time(run, case.device, rounds)
        fields = check()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
        return fields | timing.device_time(graph.replay, case.device, rounds) | timing.python_time(run, "cuda", rounds)

    def _call(self, implementation: Implementation, pass_: str) -> tuple[Callable[[], Any], Callable[[], Fields]]:
        case, name, queries = self.case, implementation.name.removesuffix("-bare"), self.case.queries(pass_)
        torch.manual_seed(0)
        q = torch.randn(sum(queries), case.model.heads, case.model.dim, dtype=case.dtype, device=case.device)
        cu = torch.tensor([0, *itertools.accumulate(queries)], dtype=torch.int32, device=case.device)
        out, sinks = torch.empty_like(q), None if implementation.role == "bare" else self.sinks
        shared: dict[str, Any] = {"cu_seqlens_q": cu, "block_table": self.table, "out": out}
        if name in ("auto", "invariant", *registry.CACHE_BACKENDS):
            shared |= {"window": case.window, "scale": case.scale}
            shared |= {"backend": "triton", "batch_invariant": True} if name == "invariant" else {"backend": name}
            run = partial(attention_with_kvcache, q, self.k, self.v, self.lengths, sinks, **shared)
        elif name in ("vllm-fa3", "vllm-triton", "vllm-unsplit") and case.layout != "fp8":
            shared |= {"max_seqlen_q": max(queries), "max_seqlen_k": max(case.cached), "seqused_k": self.lengths}
            shared |= {"softmax_scale": case.scale, "causal": True, "softcap": 0.0}
            shared["window_size"] = [case.window - 1, 0] if case.window else [-1, -1]
            kernel = _vllm_fa3(sinks) if name == "vllm-fa3" else _vllm_triton(case, q, sinks, name == "vllm-triton")
            run = partial(kernel, q=q, k=self.k, v=self.v, **shared)
        else:
            raise Unsupported("the peers on pages are vLLM's kernels, on a 16-bit cache")
        return run, partial(self._check, q.split(queries), out, sinks)

    def _check(self, queries: tuple[Tensor, ...], out: Tensor, sinks: Tensor | None) -> Fields:
        """The last queries of the first and the last sequence, one key head at a time."""
        case, errors, results = self.case, {}, out.split([len(q) for q in queries])
        for row, head in itertools.product({0, case.batch - 1}, range(case.model.kv_heads)):
            group = case.model.heads // case.model.kv_heads
            heads, length = slice(head * group, (head + 1) * group), case.cached[row]
            q, result = (x[row][None, -PROBE_QUERIES:, heads] for x in (queries, results))
            pages = self.table[row, : -(-length // PAGE_SIZE)]
            k, v = (x[:, :, head][pages].to(q.dtype).view(1, -1, 1, q.shape[3])[:, :length] for x in (self.k, self.v))
            inputs = q, k, v, None if sinks is None else sinks[heads]
            found = oracle.errors({"out": result}, *inputs, window=case.window, scale=case.scale)
            errors[f"out of sequence {row}, key head {head}"] = found["out"]
        return verdict(errors, [] if out.isfinite().all() else ["out is not finite"])


def _vllm_fa3(sinks: Tensor | None) -> Callable[..., Any]:
    """Its schedule is made in each call, as ours is."""
    library = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    if not library.is_fa_version_supported(3):
        raise Unsupported(library.fa_version_unsupported_reason(3))
    return partial(library.flash_attn_varlen_func, fa_version=3, s_aux=sinks)


def _vllm_triton(case: Case, q: Tensor, sinks: Tensor | None, splits: bool) -> Callable[..., Any]:
    """With the buffers and the threshold that vLLM's backend gives it for splitting keys. Under a threshold of 0 it
    never splits them, as under `VLLM_BATCH_INVARIANT=1`.
    """
    library = importlib.import_module("vllm.v1.attention.ops.triton_unified_attention")
    most, segments = 128 // case.model.kv_heads, 16
    new = partial(q.new_empty, dtype=torch.float32)
    shape = most, case.model.heads, segments
    options: dict[str, Any] = {"seq_threshold_3D": most if splits else 0, "num_par_softmax_segments": segments}
    options |= {"softmax_segm_output": new(*shape, q.shape[2]), "softmax_segm_max": new(shape)}
    options |= {"softmax_segm_expsum": new(shape), "q_descale": None, "k_descale": None, "v_descale": None}
    return partial(library.unified_attention, sinks=sinks, **options)
