"""Modules with fewer ops: attention with the fused RoPE and the append in place, RMSNorm, and the residual sums.

Each has its parent's name, parameters and state, so a loaded module can take the class in place. Each runs its
parent's forward while the model's attention is not this package's.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.granite_swa import modeling_granite_swa
from transformers.models.granitemoe_swa import modeling_granitemoe_swa

from ..api import apply_rope
from . import compat
from .layer import NAME, PAGED_NAME, PARALLEL_NAME, append_and_attend, attend
from .mask import Mask

FUSED_MODELS = (
    modeling_granite_swa.GraniteSWAModel,
    modeling_granitemoe_swa.GraniteMoeSWAModel,
    modeling_gpt_oss.GptOssModel,
)
_NAMES = (NAME, PAGED_NAME, PARALLEL_NAME)
# The config of a module that was made from one of these classes, until `fuse` gives it its model's.
_OFF = SimpleNamespace(_attn_implementation_internal=None)


def _is_on(module: Any) -> bool:
    return module.config._attn_implementation_internal in _NAMES  # the property costs three times as much


class _Attention:
    """The rotation comes before the cache, and both are out of the attention function's reach."""

    angle_copies = 2  # how often the model's RoPE tables hold each angle

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Any,
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        cache, own_mask = options.pop(compat.CACHE, past_key_values), isinstance(attention_mask, Mask)
        if not own_mask and not _is_on(self):
            return self.stock.forward(self, hidden_states, position_embeddings, attention_mask, cache, **options)

        parts, (batch, tokens, _), dim = self._modules, hidden_states.shape, self.head_dim
        q = parts["q_proj"](hidden_states).view(batch, tokens, -1, dim)
        k = parts["k_proj"](hidden_states).view(batch, tokens, -1, dim)
        v = parts["v_proj"](hidden_states).view(batch, tokens, -1, dim)
        if position_embeddings is not None:
            q, k = apply_rope(q, k, *self._angles(position_embeddings, attention_mask.angles if own_mask else []))
        options["s_aux"], options["scaling"], options["sliding_window"] = self.sinks, self.scaling, self.sliding_window
        options["dropout"] = self.attention_dropout if self.training else 0.0

        out, weights, index = None, None, self.layer_idx
        if not own_mask:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            if cache is not None:
                k, v = compat.update_cache(cache, k, v, index, options)
            function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            out, weights = function(self, q, k, v, attention_mask, **options)
        elif cache is not None:
            layers = getattr(cache, "layers", ())
            out = append_and_attend(layers[index], q, k, v, attention_mask, options) if index < len(layers) else None
            if out is None:
                k, v = compat.update_cache(cache, k.transpose(1, 2), v.transpose(1, 2), index, options)
                k, v = k.transpose(1, 2), v.transpose(1, 2)
        if out is None:
            out, weights = attend(self, q, k, v, attention_mask, options)
        return parts["o_proj"](out.flatten(-2)), weights

    def _angles(self: Any, tables: tuple[Tensor, Tensor], last: list[Any]) -> Any:
        """The tables with each angle once. `last` holds the previous layer's, before and after."""
        if last and last[0] is tables:
            return last[1]
        (cos, sin), pairs = tables, self.head_dim // 2
        if cos.shape[-1] != pairs * self.angle_copies:
            raise ValueError(
                f"{self.stock.__name__} rotates whole heads of {self.head_dim}, but its RoPE tables cover "
                f"{2 * cos.shape[-1] // self.angle_copies}: remove partial_rotary_factor from the config"
            )
        angles = tables if self.angle_copies == 1 else (cos[..., :pairs], sin[..., :pairs])
        # A layer that is checkpointed or traced must run the same ops each time, and change nothing outside it.
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            last[:] = tables, angles
        return angles


class _Norm:
    config = _OFF

    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, weight, dtype = hidden_states, self.weight, hidden_states.dtype
        # The parent promotes mixed dtypes, and rounds float64 to float32.
        if not _is_on(self) or dtype != weight.dtype or dtype == torch.float64:
            return self.stock.forward(self, x)
        width, eps = x.shape[-1], self.variance_epsilon
        if x.is_cpu and x.numel() == width and x.element_size() == 2:
            # On a CPU torch fuses only LayerNorm, which is RMSNorm where the mean is 0. That pays for one 16-bit row.
            return weight * F.layer_norm(torch.cat([x, -x], -1), (2 * width,), eps=eps)[..., :width]
        out = F.rms_norm(x, (width,), weight, eps)
        return out if out.dtype == dtype else out.to(dtype)  # autocast may widen it


class GraniteSWADecoderLayer(modeling_granite_swa.GraniteSWADecoderLayer):
    stock, config = modeling_granite_swa.GraniteSWADecoderLayer, _OFF

    def forward(self: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        rounds_alpha = hidden_states.is_cpu and hidden_states.element_size() < 4  # to 16 bits, which would bias the sum
        # Inductor fuses the parent's sums, and fails on a dynamic `alpha` under checkpointing.
        if args or rounds_alpha or torch.compiler.is_compiling() or not _is_on(self):
            return self.stock.forward(self, hidden_states, *args, **options)
        options = {"attention_mask": None, "position_embeddings": None, **options}
        out, _ = self.self_attn(hidden_states=self.input_layernorm(hidden_states), **options)
        x = torch.add(hidden_states, out, alpha=self.residual_multiplier)
        return torch.add(x, self.mlp(self.post_attention_layernorm(x)), alpha=self.residual_multiplier)


class GraniteSWAAttention(_Attention, modeling_granite_swa.GraniteSWAAttention):
    stock = modeling_granite_swa.GraniteSWAAttention


class GraniteMoeSWAAttention(_Attention, modeling_granitemoe_swa.GraniteMoeSWAAttention):
    stock = modeling_granitemoe_swa.GraniteMoeSWAAttention


class GptOssAttention(_Attention, modeling_gpt_oss.GptOssAttention):
    stock = modeling_gpt_oss.GptOssAttention
    angle_copies = 1


class GraniteSWARMSNorm(_Norm, modeling_granite_swa.GraniteSWARMSNorm):
    stock = modeling_granite_swa.GraniteSWARMSNorm


class GraniteMoeSWARMSNorm(_Norm, modeling_granitemoe_swa.GraniteMoeSWARMSNorm):
    stock = modeling_granitemoe_swa.GraniteMoeSWARMSNorm


class GptOssRMSNorm(_Norm, modeling_gpt_oss.GptOssRMSNorm):
    stock = modeling_gpt_oss.GptOssRMSNorm


_CLASSES: list[Any] = [*_Attention.__subclasses__(), *_Norm.__subclasses__(), GraniteSWADecoderLayer]
_FUSED: dict[type, Any] = {x.stock: x for x in _CLASSES}


def fuse(model: PreTrainedModel) -> None:
    """Modules of any other class, subclasses included, keep their own forward."""
    for module in model.modules():
        if fused := _FUSED.get(type(module)):
            change_class(module, fused)
            vars(module).setdefault("config", model.config)


def change_class(module: Any, subclass: Any) -> None:
    module.__class__ = subclass
    if "_old_forward" in vars(module):  # what `device_map`'s hook calls, bound when it was attached
        module._old_forward = subclass.forward.__get__(module)
