"""`context_parallel`: the model's call hands each rank its tokens of the batch, and puts the loss together."""

import inspect
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel

from ...distributed import Sharding, context_parallel_attention
from ...distributed.agreement import agreement, checked_group, checksum
from ..attention.functions import INVARIANT, scoring
from ..attention.packing import find_before_masks
from ..compat import given_cache
from ..configs import FUSED_TYPES, NAME, PARALLEL_NAME
from ..mixins import Mixin, mix
from ..model import Model, enable, outermost

# The keywords under which the layers get `context_parallel_attention` for this forward's sharding, and its key mask.
_SHARD, _KEY_MASK = "granite_swa_shard", "granite_swa_key_mask"
_PER_TOKEN = ("input_ids", "inputs_embeds", "position_ids", "labels", "shift_labels")
_SIZES = ("layer_types", "sliding_window", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim")
_DOCUMENTS = ("cu_seq_lens_q", "cu_seq_lens_k")


def context_parallel(model: Model, group: dist.ProcessGroup | None = None, *, balanced: bool = True) -> Model:
    """Spreads the tokens of each forward over `group`, whose ranks all pass the same whole batch. Returns the model.

    The loss is the whole batch's on every rank, and the gradients' mean over the ranks, which DDP and FSDP2 take, is
    its gradient. Logits and hidden states are those of the rank's own tokens, which `model.sharding` then gives.

    Args:
        model: A GraniteSWA, GraniteMoeSWA or GPT-OSS model, or a module that wraps one.
        group: Defaults to all ranks.
        balanced: Whether to even out the full layers' work. If false, each rank gets one run of tokens.
    """
    group = checked_group(group)
    if not isinstance(balanced, bool):
        raise TypeError(f"balanced must be True or False, got {balanced!r}")
    inner, parts = outermost(model, "context_parallel"), list(model.modules())
    # Attention is the only place where these models mix tokens, and they pass it their window.
    if inner.config.model_type not in FUSED_TYPES or not (
        inner.base_model is inner or isinstance(inner, GenerationMixin)
    ):
        raise NotImplementedError(
            f"context_parallel supports the base and causal language models of {', '.join(FUSED_TYPES)}, "
            f"not {type(inner).__name__}"
        )
    for rope in {part.rope_type for part in parts if hasattr(part, "rope_type")} & {"dynamic", "longrope"}:
        raise NotImplementedError(f"context_parallel does not support {rope} RoPE, which would differ between shards")
    for adapter in (x for part in parts for x in getattr(part, "peft_config", {}).values()):
        if adapter.is_prompt_learning or getattr(adapter, "alora_invocation_tokens", None):
            raise NotImplementedError(
                "context_parallel does not support prompt learning or activated LoRA, which need the whole sequence"
            )
    if getattr(inner, INVARIANT, False):
        raise NotImplementedError("context_parallel does not support batch_invariant: its ranks sum in another order")

    enable(model)
    inner.set_attn_implementation(PARALLEL_NAME)
    for part in parts:
        vars(part).pop("_context_parallel", None)
    mix(model, _ContextParallel)
    vars(model)["_context_parallel"] = _Ranks(model, inner, group, balanced)
    return model


def parallel_attention_forward(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: None, **options: Any
) -> tuple[Tensor, None]:
    if _SHARD not in options:
        raise RuntimeError(
            "under context parallelism, call the module that was given to context_parallel, not its forward or a part"
        )
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    sinks, shared = scoring(options, options["sliding_window"], False)
    del shared["batch_invariant"]
    dropout_p, key_mask = options.get("dropout", 0.0), options[_KEY_MASK]
    return options[_SHARD](q, k, v, sinks, dropout_p=dropout_p, key_mask=key_mask, **shared), None


class _ContextParallel(Mixin, name="context_parallel"):
    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = vars(self).get("_context_parallel")
        if ranks is None or not ranks.are_on():
            return super().__call__(*args, **kwargs)
        local = ranks.split(self, args, kwargs)
        return ranks.with_whole_loss(local, super().__call__(**local))

    def __getstate__(self: Any) -> Any:
        """A group cannot be copied, and a model that was switched off needs none."""
        state, ranks = super().__getstate__(), vars(self).get("_context_parallel")
        dropped = () if ranks is not None and ranks.are_on() else ("_context_parallel", "sharding")
        return {name: x for name, x in state.items() if name not in dropped}


class _Ranks:
    def __init__(self, model: nn.Module, inner: PreTrainedModel, group: dist.ProcessGroup, balanced: bool) -> None:
        self.inner, self.group, self.balanced = inner, group, balanced
        forward = inspect.signature(model.forward).parameters
        passes_on = any(x.kind is x.VAR_POSITIONAL for x in forward.values())  # as DDP does
        self.positional = list(inspect.signature(inner.forward).parameters if passes_on else forward)

    def are_on(self) -> bool:
        return bool(self.inner.config._attn_implementation == PARALLEL_NAME)

    @torch.compiler.disable
    def split(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        with agreement(self.group) as claims:
            given = dict(zip(self.positional, args, strict=False), **kwargs)
            given = {name: x for name, x in given.items() if x is not None}
            self._refuse(given)
            claims.shared = {f"the batch's {name}": _describe(x) for name, x in given.items()}
            claims.shared |= self._settings(_inputs(given).device.type)
            sharding, key_mask = self._layout(given)
            claims.shared |= {"the sharding": checksum(repr(sharding).encode())}
            local = self._shard(given, sharding)
        vars(model)["sharding"] = sharding
        # The ranks have now compared their batches, so no layer has to wait for the device.
        attend = partial(context_parallel_attention, group=self.group, sharding=sharding, check=False)
        return local | {"use_cache": False, _SHARD: attend, _KEY_MASK: key_mask}

    @torch.compiler.disable
    def with_whole_loss(self, local: dict[str, Any], output: Any) -> Any:
        if "labels" not in local or self.inner.base_model is self.inner:
            return output
        share = output[0]
        whole = share.detach() / self.group.size()
        dist.all_reduce(whole, group=self.group)
        loss = whole + (share - share.detach())
        if isinstance(output, tuple):
            return loss, *output[1:]
        output.loss = loss
        return output

    def _settings(self, device_type: str) -> dict[str, str]:
        """What else decides the number and the size of the messages."""
        base = self.inner.base_model
        return {f"the model's {name}": str(getattr(base.config, name, None)) for name in _SIZES} | {
            "the model's dtype": str(base.dtype),
            "autocast": str(torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)),
            "whether gradients are on": str(torch.is_grad_enabled()),
            "gradient checkpointing": str(base.gradient_checkpointing and base.training),
        }

    def _refuse(self, given: dict[str, Any]) -> None:
        def setting(name: str, default: bool) -> Any:
            return given.get(name, getattr(self.inner.config, name, default))

        kept = given.get("logits_to_keep", 0)
        if given_cache(given) is not None or given.get("use_cache") or isinstance(kept, Tensor) or kept:
            raise NotImplementedError(
                "context parallelism has no cache and no logits_to_keep. "
                f'To generate, first switch it off with model.set_attn_implementation("{NAME}")'
            )
        for name, supported in (("output_attentions", False), ("output_router_logits", False), ("is_causal", True)):
            if setting(name, supported) == (not supported):
                raise NotImplementedError(f"context parallelism does not support {name}={not supported}")

    def _layout(self, given: dict[str, Any]) -> tuple[Sharding, Tensor | None]:
        """The sharding, and the key mask if a batch that is not packed has padding."""
        batch, tokens = _inputs(given).shape[:2]
        for name in ("attention_mask", "labels", "shift_labels", "position_ids"):
            shapes = [(batch, tokens), (1, tokens)] if name == "position_ids" else [(batch, tokens)]
            if name in given and (shape := getattr(given[name], "shape", None)) not in shapes:
                got = type(given[name]).__name__ if shape is None else list(shape)
                raise ValueError(f"under context parallelism {name} must have shape {[batch, tokens]}, got {got}")

        cu_q, cu_k = (given.get(name) for name in _DOCUMENTS)
        if cu_q is not None and cu_k is not None and cu_q.tolist() != cu_k.tolist():
            raise ValueError("under context parallelism cu_seq_lens_q and cu_seq_lens_k must be equal")
        documents = find_before_masks(self.inner.base_model, batch, tokens, given).documents
        total, ranks = tokens if documents is None else batch * tokens, self.group.size()
        if total < ranks:
            raise ValueError(f"context parallelism needs a token for each of its {ranks} ranks, got {total}")
        sharding = (Sharding.balanced if self.balanced else Sharding.even)(total, ranks, documents)
        real = given.get("attention_mask")
        return sharding, real.bool() if documents is None and real is not None and not real.all() else None

    def _shard(self, given: dict[str, Any], sharding: Sharding) -> dict[str, Any]:
        """The arguments of this rank's forward."""
        inputs = _inputs(given)
        local = {name: x for name, x in given.items() if name not in ("attention_mask", *_DOCUMENTS)}
        positions = given.get("position_ids", torch.arange(inputs.shape[1], device=inputs.device)[None])
        local["position_ids"] = positions.expand(inputs.shape[:2]) if sharding.packed else positions
        if "labels" in given:
            ignored = given.get("ignore_index", -100)
            labels = local.setdefault("shift_labels", F.pad(given["labels"][:, 1:], (0, 1), value=ignored))
            # A rank's loss is its sum over the mean count, so that the mean of the ranks' losses is the batch's.
            count = given.get("num_items_in_batch", (labels != ignored).sum())
            local["num_items_in_batch"] = count / self.group.size()
        return local | {name: sharding.select(local[name], self.group.rank()) for name in _PER_TOKEN if name in local}


def _inputs(given: dict[str, Any]) -> Tensor:
    inputs = given.get("input_ids", given.get("inputs_embeds"))
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise ValueError("context parallelism needs input_ids [B, S] or inputs_embeds [B, S, hidden]")
    return inputs


def _describe(x: object) -> str:
    """Embeddings may differ in rounding or dropout, so only their shape counts."""
    if not isinstance(x, Tensor):
        return repr(x) if isinstance(x, (int, float)) else type(x).__name__
    values = "" if x.is_floating_point() else f", {checksum(x.cpu().numpy().tobytes())}"
    return f"shape {list(x.shape)}{values}"
