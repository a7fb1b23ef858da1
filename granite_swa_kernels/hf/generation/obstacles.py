"""Why a decode step cannot be replayed: a graph repeats the device's work, and skips all that Python does around it.

So only code that is known to do nothing else may run in one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.integrations import moe

from .. import patches
from ..attention.mask import takes_fallback
from ..attention.modules import appends_in_place
from ..cache import GrowingLayer, RingLayer, is_plain
from ..compat import CACHE
from ..configs import NAME
from ..mixins import Mixin

_KNOWN_CODE = (
    *(f"torch.{name}" for name in ("nn.modules.", "utils._contextlib")),
    *(f"transformers.{name}" for name in ("models.", "activations", "utils.", "modeling_", "integrations.moe")),
    *(f"peft.{name}" for name in ("tuners.lora.layer", "tuners.lora.dora", "utils.other")),
    "granite_swa_kernels.hf.",
    "kernels.",  # its decorator of attention's forward
)
_KNOWN_INPUTS = {CACHE, "attention_mask", "position_ids", "inputs_embeds"}
_KNOWN_OPTIONS = {"use_cache", "logits_to_keep", "next_sequence_length"}
_CACHE_LAYERS = {DynamicLayer, DynamicSlidingWindowLayer, GrowingLayer, RingLayer}
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
# Bytes of experts that `batched_mm` may copy in a layer. A graph's pool would keep them until the model is freed, and
# moving more takes a GPU longer than Python takes to launch the layer.
MOST_COPIED = 2**30


def of_device(device: torch.device, dtype: torch.dtype) -> Iterator[str]:
    if takes_fallback(device, dtype):
        yield "the kernels do not serve this GPU or dtype"
    elif torch.cuda.get_allocator_backend() != "native":
        yield "the CUDA allocator is not torch's own"
    elif torch.cuda.is_current_stream_capturing():
        yield "the caller is capturing a graph"


def of_call(model: Any, inputs: dict[str, Any]) -> Iterator[str]:
    if model.config._attn_implementation != NAME or not getattr(model.config, "is_causal", True):
        yield f"the attention is not causal {NAME}"
    for name in _OUTPUTS:
        if inputs.get(name) or getattr(model.config, name, False):
            yield f"{name} is set"
    for name in inputs.keys() - _KNOWN_INPUTS - _KNOWN_OPTIONS - set(_OUTPUTS):
        if inputs[name] is not None:
            yield f"the call has {name}"
    cache: Any = inputs.get(CACHE)
    if not is_plain(cache, DynamicCache) or not {*map(type, cache.layers)} <= _CACHE_LAYERS:
        yield "the cache is not a DynamicCache that stays on the device, or its update is patched"
    elif (mask := inputs.get("attention_mask")) is not None and mask.shape[1:] != (cache.get_seq_length() + 1,):
        yield "the attention mask does not end where the cache does"
    modes = torch.overrides._get_current_function_mode_stack()
    if torch._C._len_torch_dispatch_stack() or any(type(mode) is not DeviceContext for mode in modes):
        yield "a torch mode is watching"
    if patches.global_hooks():
        yield "there is a global hook"


def of_modules(modules: list[Any], device: torch.device, batch: int) -> Iterator[str]:
    kinds: set[Any] = {*map(type, modules)}
    for kind in kinds:
        if not (_is_known(kind, "forward") and _is_known(kind, "__call__")):
            yield f"{kind.__name__} has a forward of its own"
        if not appends_in_place(kind):
            yield f"{kind.__name__} is a subclass, or its RoPE or its attention function is patched"
    for module in modules:
        if reason := _of_module(module, vars(module), device, batch):
            yield f"a {type(module).__name__} {reason}"


def _of_module(module: Any, own: dict[str, Any], device: torch.device, batch: int) -> str | None:
    if "__call__" in own or own.get("_compiled_call_impl"):
        return "is compiled"
    if "forward" in own and patches.forward_is_replaced(module):
        return "has a wrapped forward, as from a device_map over several devices"
    if (own["_forward_hooks"] or own["_forward_pre_hooks"]) and patches.is_hooked(module):
        return "has a hook"
    for tensors in (own["_parameters"], own["_buffers"]):
        for x in tensors.values():
            if x is not None and (type(x) not in (nn.Parameter, Tensor) or x.device != device):
                return "has weights that are sharded, quantized or on another device"
    if own["training"] and (own.get("p") or own.get("attention_dropout") or own.get("gradient_checkpointing")):
        return "is training, with dropout or checkpointing"
    if "rope_type" in own and own["rope_type"] not in ("default", "linear", "yarn", "llama3", "proportional"):
        return "changes its frequencies with the length"
    if own.get("lora_variant") and any(not type(x).__name__.startswith("Dora") for x in own["lora_variant"].values()):
        return "is a variant of LoRA other than DoRA"
    return _of_experts(module, device, batch) if "has_gate" in own else None


def _of_experts(experts: Any, device: torch.device, batch: int) -> str | None:
    """torch's grouped product has a kernel only for bfloat16 on sm_90 and sm_100. Elsewhere it loops on the host."""
    name, chosen = experts.config._experts_implementation, experts.config.num_experts_per_tok
    if name == "auto":  # it goes by shapes
        routing = torch.empty(batch, chosen, device="meta")
        name = moe.get_best_experts_implementation(experts, routing, routing)
    if name == "batched_mm":
        copied = batch * chosen * sum(x.nbytes for x in experts.parameters()) // experts.num_experts
        return "copies too many experts" if copied > MOST_COPIED else None
    grouped = name == "grouped_mm" and experts.down_proj.dtype == torch.bfloat16
    if grouped and torch.cuda.get_device_capability(device)[0] in (9, 10):
        return None
    return "reads its routing from the device"


def _is_known(kind: type, method: str) -> bool:
    """A mixin's method may run its parent's, so that one counts too."""
    for owner in (x for x in kind.__mro__ if method in vars(x)):
        if not all(home.startswith(_KNOWN_CODE) for home in patches.homes(vars(owner)[method])):
            return False
        if not issubclass(owner, Mixin):
            break
    return True
