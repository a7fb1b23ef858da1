"""vLLM's CPU worker, with stand-ins for CUDA graphs and for the compiled ops that these models need."""

import contextlib
import functools
import types

import torch
from vllm.config import CUDAGraphMode
from vllm.v1.worker.cpu_worker import CPUWorker  # first, since it patches torch

# isort: split
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager


class Worker(CPUWorker):
    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def compile_or_warm_up_model(self):
        self.model_runner.capture_model(profile_only=True)  # which only leaves a GPU's workspace unlocked
        return super().compile_or_warm_up_model()


@torch.inference_mode()
def capture(self, create_forward_fn, *others):
    """As in a graph, a replay has the tensors and the numbers of the capture, and nothing that was built later."""
    for batch in self._capture_descs.get(CUDAGraphMode.FULL, []):
        replay = functools.partial(create_forward_fn(batch), CUDAGraphMode.NONE)
        replay()
        self.graphs[batch] = types.SimpleNamespace(replay=replay)
    self._graphs_captured = True


CudaGraphManager.capture = capture


def op(name, arguments):
    torch.library.define(name, f"({arguments}) -> ()")
    return torch.library.impl(name, "cpu")


op("_C::init_cpu_memory_env", "int[] nodes")
torch.library.impl("_C::init_cpu_memory_env", "default", lambda nodes: None)


@op(
    "_C_cache_ops::reshape_and_cache_flash",
    "Tensor k, Tensor v, Tensor! kc, Tensor! vc, Tensor slots, str dtype, Tensor ks, Tensor vs",
)
def write(k, v, k_cache, v_cache, slots, dtype, k_scale, v_scale):
    tokens = (slots >= 0).nonzero()[:, 0]
    page, row = slots[tokens] // k_cache.shape[1], slots[tokens] % k_cache.shape[1]
    for x, cache, scale in ((k[tokens], k_cache, k_scale), (v[tokens], v_cache, v_scale)):
        if dtype.startswith("fp8"):
            x = (x.float() / scale.view(-1, 1)).clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        cache[page, row] = x


@op(
    "_moe_C::topk_softmax",
    "Tensor! weights, Tensor! ids, Tensor! unused, Tensor logits, bool renormalize, Tensor? bias, Tensor? padding",
)
def route(weights, ids, unused, logits, renormalize, bias, padding):
    assert (renormalize, bias) == (True, None)
    best, ids[:] = logits.topk(ids.shape[1])
    weights[:] = best.softmax(-1)


@UnquantizedFusedMoEMethod.register_oot(name="UnquantizedFusedMoEMethod")
class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def forward_native(self, layer, x, topk_weights, topk_ids, **others):
        hidden = torch.einsum("tkoi,ti->tko", layer.w13_weight[topk_ids], x)
        if self.moe.has_bias:  # gpt-oss
            hidden = hidden + layer.w13_bias[topk_ids]
            gate, up = hidden[..., ::2].clamp(max=7), hidden[..., 1::2].clamp(-7, 7)
            hidden, bias = gate * torch.sigmoid(1.702 * gate) * (up + 1), layer.w2_bias[topk_ids]
        else:
            gate, up = hidden.chunk(2, -1)
            hidden, bias = torch.nn.functional.silu(gate) * up, 0
        out = torch.einsum("tkoi,tki->tko", layer.w2_weight[topk_ids], hidden) + bias
        return (topk_weights[..., None] * out).sum(1).to(x.dtype)
