"""What `granite-swa run` does in the program's processes: it enables each model once that is built, or says why not.

This is imported while transformers' `modeling_utils` is, so the modules that need that one are imported later.
"""

import functools
import os
import weakref
from contextvars import ContextVar
from importlib import import_module
from typing import Any

from transformers.utils.versions import require_version

from ..backends.problem import HEAD_DIMS
from . import flash_path
from .run import KEEP_ATTENTION
from .supervisor import mark_enabled, say

# The attention that each undecided model asked for. Only `__init__` sees it, and then fills in a default.
_asked: weakref.WeakKeyDictionary[Any, str | None] = weakref.WeakKeyDictionary()
# By the id of a config: the model that is being built from it, and the multimodal model whose config holds it.
_builders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_holders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_loading: ContextVar[type | None] = ContextVar("loading", default=None)


def install(base: Any) -> None:
    """Patches `PreTrainedModel`. A model is built at its `post_init`, or once `from_pretrained` has its weights."""
    require_version("transformers>=5.17")
    init, post_init, from_pretrained = base.__init__, base.post_init, base.from_pretrained.__func__
    keep = bool(os.environ.get(KEEP_ATTENTION))

    @functools.wraps(init)
    def noting(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        import_module("granite_swa_kernels.hf")  # which registers our name
        asked = getattr(config, "_attn_implementation", None)
        init(self, config, *args, **kwargs)
        if _builders.setdefault(id(config), self) is self:  # not the base model inside a model with a head
            _asked[self] = asked
            inner = (getattr(config, name, None) for name in config.sub_configs)
            _holders.update({id(x): self for x in inner if hasattr(x, "sub_configs")})

    @functools.wraps(post_init)
    def finishing(self: Any) -> None:
        post_init(self)
        if type(self) is not _loading.get():
            _decide(self, keep)

    @functools.wraps(from_pretrained)
    def loading(cls: type, *args: Any, **kwargs: Any) -> Any:
        token = _loading.set(cls)
        try:
            result = from_pretrained(cls, *args, **kwargs)
        finally:
            _loading.reset(token)
        _decide(result[0] if isinstance(result, tuple) else result, keep)  # a tuple with `output_loading_info`
        return result

    base.__init__, base.post_init, base.from_pretrained = noting, finishing, classmethod(loading)
    if not keep:
        flash_path.install(base)


def _decide(model: Any, keep: bool) -> None:
    from .. import hf

    if model not in _asked:
        return
    asked, config, name = _asked.pop(model), model.config, type(model).__name__
    _builders.pop(id(config), None)
    if not keep and flash_path.serves(config._attn_implementation):
        mark_enabled()
        say(f"enabled {name} beneath {config._attn_implementation}")
    elif config.model_type not in hf.MODEL_TYPES:
        return
    elif reason := _reason_to_leave(model, None if asked == hf.NAME else asked, keep):
        if config._attn_implementation == hf.NAME and _odd_head_dims(model):  # from an enabled model's config
            model.set_attn_implementation("eager")
        say(f"left {name} on {config._attn_implementation}: {reason}")
    else:
        hf.model.adopt(model)  # with no copies: the program may go on to change the config that it passed
        hf.enable(model)
        mark_enabled()
        say(f"enabled {name}" + ("" if asked in (None, hf.NAME) else f" in place of {asked}"))


def _reason_to_leave(model: Any, asked: str | None, keep: bool) -> str | None:
    if (holder := _holders.get(id(model.config))) is not None:
        return f"it is a part of {type(holder).__name__}, which builds its masks"
    if odd := _odd_head_dims(model):
        return f"the kernels take no head dim of {min(odd)}"
    if getattr(model.config, "use_bidirectional_attention", False):
        return "use_bidirectional_attention is set"
    if not model._can_set_attn_implementation():
        return "transformers cannot switch the attention of this class"
    if asked is None:
        return None
    if keep:
        return "the program asks for it, and --keep-attention was given"
    if asked not in ("eager", "flex_attention"):
        return "the program asks for it"
    if not any("sink" in name.rpartition(".")[2] for name, _ in model.named_parameters()):
        return "the program asks for it, and the model has no sinks"
    if _is_replaced(asked):
        return "the program has registered its own function under that name"
    return None


def _odd_head_dims(model: Any) -> set[Any]:
    return {vars(x).get(key) for x in model.modules() for key in ("head_dim", "v_head_dim")} - {None, *HEAD_DIMS}


def _is_replaced(name: str) -> bool:
    from transformers.integrations.flex_attention import flex_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    return ALL_ATTENTION_FUNCTIONS.get(name) not in (None, flex_attention_forward)
