"""Modules with fewer ops: attention with the fused RoPE and the append in place, RMSNorm, and the residual sums.

Each mirrors a forward of transformers. It runs that forward instead if anyone has patched it, or if the model's
attention is not this package's.
"""

from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.granite_swa import modeling_granite_swa as granite
from transformers.models.granitemoe_swa import modeling_granitemoe_swa as moe

from ...api import apply_rope
from .. import compat
from ..configs import NAME, PAGED_NAME, PARALLEL_NAME
from ..mixins import Mixin, mix
from ..patches import Originals
from .functions import append_and_attend, attend, attention_forward
from .mask import Mask

_NAMES = (NAME, PAGED_NAME, PARALLEL_NAME)


class _Fused(Mixin):
    config: Any = SimpleNamespace(_attn_implementation_internal=None)  # of a new module, until `fuse` gives it one
    _granite_swa_batch_invariant = False

    def _is_on(self) -> bool:
        name = self.config._attn_implementation_internal  # the property costs three times as much
        return name in _NAMES and MIRRORED[self._stock].intact()


class FusedAttention(_Fused, name="attention"):
    """The rotation comes before the cache, and both are out of the attention function's reach."""

    def forward(
        self: Any,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None,
        attention_mask: Any,
        past_key_values: Any = None,
        **options: Any,
    ) -> Any:
        cache, own_mask = options.pop(compat.CACHE, past_key_values), isinstance(attention_mask, Mask)
        if not self._is_on():  # by keyword, as the decoder layer calls it: a patch may look there
            options |= {"position_embeddings": position_embeddings, "attention_mask": attention_mask}
            return super().forward(hidden_states=hidden_states, **options, **{compat.CACHE: cache})

        parts, (batch, tokens, _), dim = self._modules, hidden_states.shape, self.head_dim
        q = parts["q_proj"](hidden_states).view(batch, tokens, -1, dim)
        k = parts["k_proj"](hidden_states).view(batch, tokens, -1, dim)
        v = parts["v_proj"](hidden_states).view(batch, tokens, -1, dim)
        if position_embeddings is not None:
            q, k = apply_rope(q, k, *self._angles(position_embeddings, attention_mask.angles if own_mask else []))
        options["s_aux"], options["scaling"], options["sliding_window"] = self.sinks, self.scaling, self.sliding_window
        options["dropout"] = self.attention_dropout if self.training else 0.0

        out, weights, index = None, None, self.layer_idx
        if not own_mask or ALL_ATTENTION_FUNCTIONS[NAME] is not attention_forward:
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            if cache is not None:
                k, v = compat.update_cache(cache, k, v, index, options)
            function = ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            out, weights = function(self, q, k, v, attention_mask, **options)
        elif cache is not None:
            layers, invariant = getattr(cache, "layers", ()), self._granite_swa_batch_invariant
            if index < len(layers):
                out = append_and_attend(layers[index], q, k, v, attention_mask, options, invariant)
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
        copies = 1 if self._stock is gpt_oss.GptOssAttention else 2  # how often the model's tables hold each angle
        if cos.shape[-1] != pairs * copies:
            raise ValueError(
                f"{type(self).__name__} rotates whole heads of {self.head_dim}, but its RoPE tables cover "
                f"{2 * cos.shape[-1] // copies}: remove partial_rotary_factor from the config"
            )
        angles = tables if copies == 1 else (cos[..., :pairs], sin[..., :pairs])
        # A layer that is checkpointed or traced must run the same ops each time, and change nothing outside it.
        if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
            last[:] = tables, angles
        return angles


class FusedNorm(_Fused, name="norm"):
    def forward(self: Any, hidden_states: Tensor) -> Any:
        x, weight, dtype = hidden_states, self.weight, hidden_states.dtype
        # The parent promotes mixed dtypes, and rounds float64 to float32.
        if not self._is_on() or dtype != weight.dtype or dtype == torch.float64:
            return super().forward(x)
        width, eps = x.shape[-1], self.variance_epsilon
        if x.is_cpu and x.numel() == width and x.element_size() == 2 and not self._granite_swa_batch_invariant:
            # On a CPU torch fuses only LayerNorm, which is RMSNorm where the mean is 0. That pays for one 16-bit row.
            return weight * F.layer_norm(torch.cat([x, -x], -1), (2 * width,), eps=eps)[..., :width]
        out = F.rms_norm(x, (width,), weight, eps)
        return out if out.dtype == dtype else out.to(dtype)  # autocast may widen it


class FusedLayer(_Fused, name="layer"):
    def forward(self: Any, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        rounds_alpha = hidden_states.is_cpu and hidden_states.element_size() < 4  # to 16 bits, which would bias the sum
        # Inductor fuses the parent's sums, and fails on a dynamic `alpha` under checkpointing. And on a CPU, how a sum
        # with `alpha` is rounded depends on its place in the batch.
        plain = rounds_alpha or torch.compiler.is_compiling() or self._granite_swa_batch_invariant
        if args or plain or not self._is_on():
            return super().forward(hidden_states, *args, **options)
        options, parts = {"attention_mask": None, "position_embeddings": None, **options}, self._modules
        out, _ = parts["self_attn"](hidden_states=parts["input_layernorm"](hidden_states), **options)
        x = torch.add(hidden_states, out, alpha=self.residual_multiplier)
        return torch.add(x, parts["mlp"](parts["post_attention_layernorm"](x)), alpha=self.residual_multiplier)


# Each class that is fused: its mixin, and the functions of its Python module that the mixin mirrors beside `forward`.
FUSED: dict[type, tuple[Any, ...]] = {
    granite.GraniteSWAAttention: (FusedAttention, (granite, "apply_rotary_pos_emb"), (granite, "rotate_half")),
    moe.GraniteMoeSWAAttention: (FusedAttention, (moe, "apply_rotary_pos_emb"), (moe, "rotate_half")),
    gpt_oss.GptOssAttention: (FusedAttention, (gpt_oss, "apply_rotary_pos_emb"), (gpt_oss, "_apply_rotary_emb")),
    granite.GraniteSWARMSNorm: (FusedNorm,),
    moe.GraniteMoeSWARMSNorm: (FusedNorm,),
    gpt_oss.GptOssRMSNorm: (FusedNorm,),
    granite.GraniteSWADecoderLayer: (FusedLayer,),
}
MIRRORED = {stock: Originals((stock, "forward"), *functions) for stock, (_, *functions) in FUSED.items()}
_ATTENTIONS = tuple(stock for stock, (mixin, *_) in FUSED.items() if mixin is FusedAttention)


def fuse(model: PreTrainedModel) -> None:
    """Modules of any other class, subclasses included, keep their own forward."""
    for module in model.modules():
        if type(module) in FUSED:
            mix(module, FUSED[type(module)][0])
            vars(module).setdefault("config", model.config)


def appends_in_place(kind: Any) -> bool:
    """False for a class of attention that calls the cache's `update`."""
    if not issubclass(kind, FusedAttention):
        return not issubclass(kind, _ATTENTIONS)
    return MIRRORED[kind._stock].intact() and ALL_ATTENTION_FUNCTIONS[NAME] is attention_forward
