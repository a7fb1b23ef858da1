"""GraniteSWA's forward for one token of one sequence: four projections a layer, around the decode kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.granite_swa import modeling_granite_swa as stock

from ...backends.problem import ProjectionProblem
from ...ops.projection import project
from ..attention.functions import INVARIANT, append_and_attend
from ..attention.mask import Mask
from ..attention.modules import FusedAttention, FusedLayer, FusedNorm
from ..mixins import mixed
from ..patches import Originals

_BLOCKS = (stock.GraniteSWAForCausalLM, stock.GraniteSWAModel, stock.GraniteSWADecoderLayer, stock.GraniteSWAMLP)
MIRRORED = Originals(*((x, "forward") for x in (*_BLOCKS, stock.GraniteSWARMSNorm, nn.Linear, nn.SiLU, SiLUActivation)))


def serves(model: Any) -> bool:
    """Whether the modules are the stock ones, with plain 16-bit weights. `obstacles.py` looks for hooks."""
    if not isinstance(model, stock.GraniteSWAForCausalLM) or torch._C._is_any_autocast_enabled():
        return False
    if getattr(model, INVARIANT, False) or not MIRRORED.intact():
        return False
    body, dtype, norm = model.model, model.dtype, mixed(stock.GraniteSWARMSNorm, FusedNorm)

    def plain(parent: Any, kind: Any, *names: str) -> bool:
        for name in names:
            module = parent._modules[name]
            if type(module) is not kind or module._parameters.get("bias") is not None:
                return False
            if (weight := module.weight).dtype != dtype or not weight.is_contiguous():
                return False
        return True

    return (
        dtype in (torch.bfloat16, torch.float16)
        and isinstance(body, stock.GraniteSWAModel)
        and plain(body, nn.Embedding, "embed_tokens")
        and plain(body, norm, "norm")
        and plain(model, nn.Linear, "lm_head")
        and all(
            isinstance(layer, FusedLayer)
            and type(layer.self_attn) is mixed(stock.GraniteSWAAttention, FusedAttention)
            and isinstance(layer.mlp, stock.GraniteSWAMLP)
            and type(layer.mlp.act_fn) in (nn.SiLU, SiLUActivation)
            and plain(layer, norm, "input_layernorm", "post_attention_layernorm")
            and plain(layer.self_attn, nn.Linear, "q_proj", "k_proj", "v_proj", "o_proj")
            and plain(layer.mlp, nn.Linear, "gate_proj", "up_proj", "down_proj")
            for layer in body.layers
        )
    )


def forward(model: Any, token: Tensor, position: Tensor, masks: dict[str, Mask], cache: Any) -> Tensor:
    """The logits [1, 1, vocabulary]."""
    body = model.model
    config, x = body.config, body.embed_tokens(token).view(-1) * body.embedding_multiplier
    wide = x.new_empty(0, dtype=torch.float32)  # the tables take this one's dtype
    tables: dict[float, Any] = {0: (None, None)}
    for rotary in body.rotary_embs:
        both = rotary(wide, position_ids=position)
        tables[rotary.config.rope_parameters["rope_theta"]] = [table.view(2, -1)[0] for table in both]

    for index, layer in enumerate(body.layers[: config.num_hidden_layers]):
        attention, mlp, gain = layer.self_attn, layer.mlp, float(layer.residual_multiplier)
        (cos, sin), k_weight = tables[config.layer_rope_theta[index] or 0], attention.k_proj.weight
        others = {"k_weight": k_weight, "v_weight": attention.v_proj.weight, "cos": cos, "sin": sin}
        heads = _project(x, attention.q_proj, layer.input_layernorm, **others).view(1, 1, -1, attention.head_dim)
        kv_heads = len(k_weight) // attention.head_dim
        q, k, v = heads.split_with_sizes([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
        options = {"s_aux": attention.sinks, "scaling": attention.scaling}
        out = append_and_attend(cache.layers[attention.layer_idx], q, k, v, masks[config.layer_types[index]], options)
        if out is None:
            raise TypeError(f"the cache does not have the model's dtype {x.dtype}")
        x = _project(out.view(-1), attention.o_proj, residual=x, gain=gain)
        hidden = _project(x, mlp.up_proj, layer.post_attention_layernorm, gate=mlp.gate_proj.weight)
        x = _project(hidden, mlp.down_proj, residual=x, gain=gain)
    return _project(x, model.lm_head, body.norm, gain=1 / model.config.logits_scaling).view(1, 1, -1)


def _project(x: Tensor, linear: Any, norm: Any = None, **others: Any) -> Tensor:
    """No kernel of the step writes a weight, and the step begins with ordinary launches. So each may start early."""
    weight, eps = (None, 0.0) if norm is None else (norm.weight, norm.variance_epsilon)
    return project(ProjectionProblem(x, linear.weight, weight, eps, early=True, **others))
