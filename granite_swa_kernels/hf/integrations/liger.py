"""Liger's fused loss and SwiGLU in GraniteSWA's training steps on a GPU, wherever they compute what the modules do."""

import functools
import importlib.util
import inspect
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.loss import loss_utils
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.granite_swa.modeling_granite_swa import GraniteSWAForCausalLM, GraniteSWAMLP

from ..mixins import Mixin, mix
from ..notices import say_once
from ..patches import Originals, forward_is_replaced, is_hooked

_POSITIONAL = list(inspect.signature(GraniteSWAForCausalLM.forward).parameters)[1:]
_MLP = Originals((GraniteSWAMLP, "forward"))
_LOSS = Originals((GraniteSWAForCausalLM, "forward"), (loss_utils, "fixed_cross_entropy"))
_LEAVES: dict[type, Originals] = {kind: Originals((kind, "forward")) for kind in (nn.Linear, nn.SiLU, SiLUActivation)}


def apply(model: nn.Module) -> None:
    own = next(x for x in type(model).__mro__ if "forward" in vars(x) and not issubclass(x, Mixin))
    if own is not GraniteSWAForCausalLM:
        raise NotImplementedError(f"liger=True serves GraniteSWAForCausalLM, not {type(model).__qualname__}")
    if importlib.util.find_spec("liger_kernel") is None:
        raise ImportError("liger=True needs Liger's kernels: pip install liger-kernel", name="liger_kernel")
    mix(model, FusedLoss)
    for module in model.modules():
        if type(module) is GraniteSWAMLP:
            mix(module, FusedSwiGLU)


class FusedSwiGLU(Mixin, name="liger_swiglu"):
    def forward(self: Any, x: Tensor) -> Any:
        if _trains_on_a_gpu(self, x):
            if _MLP.intact() and _is_plain(self.act_fn, nn.SiLU, SiLUActivation):
                from liger_kernel.transformers.functional import liger_swiglu

                gated = liger_swiglu(_ours_alone(self.gate_proj, x), _ours_alone(self.up_proj, x))
                return self.down_proj(_differentiated_once(gated))
            _skip("SwiGLU", "the MLP has another forward or activation, or a hook on its activation")
        return super().forward(x)


def _ours_alone(projection: nn.Module, x: Tensor) -> Any:
    """Liger's backward overwrites its inputs, so it gets a copy of an output that other code may have kept."""
    return projection(x) if _is_plain(projection, nn.Linear) else projection(x).clone()


class FusedLoss(Mixin, name="liger_loss"):
    @functools.wraps(GraniteSWAForCausalLM.forward)  # Trainer and `generate` read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(_POSITIONAL, args, strict=False), **kwargs)
        labels, kept = given.pop("labels", None), given.pop("logits_to_keep", 0)
        if labels is None or isinstance(kept, Tensor) or kept or not _fuses_loss(self):
            return super().forward(*args, **kwargs)
        as_dict = given.pop("return_dict", None)
        rest = dict(self.model(**given, return_dict=True))
        hidden = rest.pop("last_hidden_state") / self.config.logits_scaling
        output = CausalLMOutputWithPast(loss=_loss(hidden, self.lm_head.weight, labels, given), **rest)
        return output if (self.config.return_dict if as_dict is None else as_dict) else output.to_tuple()


def _fuses_loss(model: Any) -> bool:
    head = model.lm_head
    if not _trains_on_a_gpu(model, next(head.parameters())):
        return False
    if not (_is_plain(head, nn.Linear) and type(head.weight) is nn.Parameter and head.bias is None):
        return _skip("loss", "lm_head has an adapter, a hook, a bias or a sharded weight")
    if not _LOSS.intact() or model.loss_function is not loss_utils.ForCausalLMLoss:
        return _skip("loss", "the model's forward or loss function has been replaced")
    if (torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else head.weight.dtype) == torch.float16:
        # Liger makes the gradients before it knows their scale. A sum then overflows, and a mean underflows.
        return _skip("loss", "its gradients leave the range of float16. Train in bfloat16")
    return True


def _loss(hidden: Tensor, weight: Tensor, labels: Tensor, options: dict[str, Any]) -> Any:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    ignored, targets = options.get("ignore_index", -100), options.get("shift_labels")
    targets = F.pad(labels[..., 1:], (0, 1), value=ignored) if targets is None else targets
    hidden, targets = hidden.flatten(0, -2).to(weight.device), targets.to(weight.device).flatten()
    if len(targets) != len(hidden):
        raise ValueError(f"there must be a label for each of the {len(hidden)} tokens, got {len(targets)}")
    if weight.requires_grad and not hidden.requires_grad:  # or Liger would give the head no gradient
        hidden.requires_grad_()
    summed = {"ignore_index": ignored, "reduction": "sum", "accum_dtype": torch.float32}
    total = _differentiated_once(liger_fused_linear_cross_entropy(hidden, weight, targets, **summed))
    count = options.get("num_items_in_batch")
    return total / torch.as_tensor((targets != ignored).sum() if count is None else count).to(total.device)


def _differentiated_once(x: Any) -> Any:
    """Liger's backward kernels overwrite what their forward saved, and autograd does not notice."""
    passes = itertools.count()

    def refuse_a_second(gradient: Tensor) -> None:
        if next(passes):
            raise RuntimeError("liger=True allows one backward pass for each forward: sum the losses first")

    if x.requires_grad:
        x.register_hook(refuse_a_second)
    return x


def _trains_on_a_gpu(module: nn.Module, x: Tensor) -> bool:
    trains = module.training and torch.is_grad_enabled() and x.is_cuda
    if trains and torch.compiler.is_compiling():
        return _skip("code", "torch.compile fails on its loss, and fuses the model's own ops instead")
    return trains


def _is_plain(module: nn.Module, *kinds: type) -> bool:
    """Whether it is one of these classes, with no patch and no hook."""
    kind = type(module)
    return kind in kinds and _LEAVES[kind].intact() and not (is_hooked(module) or forward_is_replaced(module))


def _skip(part: str, cause: str) -> bool:
    say_once(f"Liger's {part} is not used: {cause}.")
    return False
