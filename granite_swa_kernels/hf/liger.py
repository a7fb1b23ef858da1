"""Liger's fused loss and SwiGLU in GraniteSWA's training steps on a GPU. Anything else runs the stock forward."""

import functools
import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.granite_swa import modeling_granite_swa as stock

from ..backends import device
from . import models
from .modules import change_class

try:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy, liger_swiglu
except ImportError as error:
    raise ImportError(
        f"liger=True needs Liger's kernels: pip install liger-kernel ({error})", name="liger_kernel"
    ) from error

_POSITIONAL = list(inspect.signature(stock.GraniteSWAForCausalLM.forward).parameters)[1:]


def _trains_on_a_gpu(module: nn.Module, x: Tensor) -> bool:
    return module.training and torch.is_grad_enabled() and device.on_gpu(x)


def _differentiated_once(x: Any) -> Any:
    """Liger's backward kernels overwrite what their forward saved, and autograd does not notice."""
    passes = itertools.count()

    def refuse_a_second(gradient: Tensor) -> None:
        if next(passes):
            raise RuntimeError("liger=True allows one backward pass for each forward: sum the losses first")

    if x.requires_grad and not torch.compiler.is_compiling():
        x.register_hook(refuse_a_second)
    return x


class GraniteSWAMLP(stock.GraniteSWAMLP):
    def forward(self: Any, x: Tensor) -> Any:
        if self.config.hidden_act not in ("silu", "swish") or not _trains_on_a_gpu(self, x):
            return super().forward(x)
        return self.down_proj(_differentiated_once(liger_swiglu(self.gate_proj(x), self.up_proj(x))))


class _FusedLoss:
    @functools.wraps(stock.GraniteSWAForCausalLM.forward)  # Trainer and `generate` read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        labels, kept = given.pop("labels", None), given.pop("logits_to_keep", 0)
        if labels is None or isinstance(kept, Tensor) or kept or not self._has_plain_loss():
            return stock.GraniteSWAForCausalLM.forward(self, *args, **kwargs)
        as_dict = given.pop("return_dict", None)
        rest = dict(self.model(**given, return_dict=True))
        output = CausalLMOutputWithPast(loss=self._loss(rest.pop("last_hidden_state"), labels, given), **rest)
        return output if (self.config.return_dict if as_dict is None else as_dict) else output.to_tuple()

    def _has_plain_loss(self: Any) -> bool:
        """The fused loss reads the head's weight, and so would skip an adapter, a hook or a gather of shards."""
        head = self.lm_head
        plain = type(head) is nn.Linear and type(head.weight) is nn.Parameter and head.bias is None
        hooked = head._forward_hooks or head._forward_pre_hooks or "forward" in vars(head)
        return plain and not hooked and self.loss_function is ForCausalLMLoss and _trains_on_a_gpu(self, head.weight)

    def _loss(self: Any, hidden: Tensor, labels: Tensor, given: dict[str, Any]) -> Any:
        weight, ignored = self.lm_head.weight, given.get("ignore_index", -100)
        targets = given.get("shift_labels")
        targets = F.pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
        targets = targets.to(weight.device).flatten()
        hidden = hidden.flatten(0, -2).to(weight.device) / self.config.logits_scaling
        if len(targets) != len(hidden):
            raise ValueError(f"there must be a label for each of the {len(hidden)} tokens, got {len(targets)}")
        if weight.requires_grad and not hidden.requires_grad:  # or Liger would give the head no gradient
            hidden.requires_grad_()
        options = {"ignore_index": ignored, "reduction": "sum", "accum_dtype": torch.float32}
        total = _differentiated_once(liger_fused_linear_cross_entropy(hidden, weight, targets, **options))
        count = given.get("num_items_in_batch")
        return total / torch.as_tensor((targets != ignored).sum() if count is None else count).to(total.device)


class StockWithLiger(_FusedLoss, stock.GraniteSWAForCausalLM):
    pass


class WrapperWithLiger(_FusedLoss, models.GraniteSWAForCausalLM):
    pass


_CLASSES = {x.__bases__[-1]: x for x in (GraniteSWAMLP, StockWithLiger, WrapperWithLiger)}
StockWithLiger.__name__ = WrapperWithLiger.__name__ = "GraniteSWAForCausalLM"  # saved in `config.architectures`


def apply(model: PreTrainedModel) -> None:
    if type(model) not in (*_CLASSES, *_CLASSES.values()):
        raise NotImplementedError(f"liger=True serves GraniteSWAForCausalLM, not {type(model).__qualname__}")
    for module in model.modules():
        if changed := _CLASSES.get(type(module)):
            change_class(module, changed)
