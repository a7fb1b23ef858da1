"""Cache layers that the decode kernel appends to in place. Window layers hold a ring: token `t` is in slot `t % slots`.

Each still does all that its parent does, so any model, attention or mask can carry on from one. Pickles and exported
programs hold the names of this module and of its classes, so those are public.
"""

import copy
from abc import ABCMeta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, StaticSlidingWindowLayer

from .compat import given_cache
from .patches import Originals

AnyCache = TypeVar("AnyCache", bound=Cache)
# A full layer that runs out of slots takes this many spare ones, or this share of its tokens if that is more.
SPARE_SLOTS = 128
SPARE_SHARE = 64
_KINDS = DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticCache, StaticLayer, StaticSlidingWindowLayer
_UPDATES = Originals(*((kind, "update") for kind in _KINDS))


class Slots(NamedTuple):
    keys: Tensor  # [B, slots, H, D]
    values: Tensor
    length: int | Tensor  # tokens so far


class InPlaceLayer:
    is_sliding: bool

    def slots(self, k: Tensor, v: Tensor) -> Slots | None:
        """Where the kernel can append k and v, [B, S, H, D]. None leaves them to `update`."""
        raise NotImplementedError

    def advance(self, tokens: int) -> None:
        """Counts the tokens that the kernel appended."""
        raise NotImplementedError


class _Exportable(ABCMeta):
    """`register_dynamic_cache_export_support` reads only `keys` and `values`, but refuses every subclass of a layer.

    It compares classes with `==`, so these equal `DynamicLayer`.
    """

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is DynamicLayer

    __hash__ = ABCMeta.__hash__


class GrowingLayer(DynamicLayer, InPlaceLayer, metaclass=_Exportable):
    """Holds either its parent's `keys` and `values`, or the kernel's slots, and moves to the form that is asked for.

    So a tensor that a caller or autograd has seen is never written.
    """

    _slots: Slots | None = None
    _keys: Any
    _values: Any

    @property
    def keys(self) -> Any:
        self._leave_slots()
        return self._keys

    @keys.setter
    def keys(self, keys: Any) -> None:
        self._leave_slots()
        self._keys = keys

    @property
    def values(self) -> Any:
        self._leave_slots()
        return self._values

    @values.setter
    def values(self, values: Any) -> None:
        self._leave_slots()
        self._values = values

    def __getstate__(self) -> dict[str, Any]:
        self._leave_slots()  # a shallow copy would share them
        return vars(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "GrowingLayer":
        """Keeps the form, which a program from transformers' exporters requires of its input."""
        layer = memo[id(self)] = object.__new__(type(self))
        vars(layer).update(copy.deepcopy(vars(self), memo))
        return layer

    def slots(self, k: Tensor, v: Tensor) -> Slots | None:
        return None if torch.compiler.is_compiling() or k.dtype != v.dtype else self.reserve(k.shape[1], k.dtype)

    def reserve(self, tokens: int, dtype: torch.dtype) -> Slots | None:
        """Slots with room for so many more tokens, if the layer can take that form and has that dtype."""
        slots = self._slots
        if slots is not None and self._can_write(slots, tokens) and dtype == slots.keys.dtype:
            return slots
        if not self.is_initialized or not self._can_enter_slots() or dtype != self._keys.dtype:
            return None
        length = self.get_seq_length()
        self._slots = Slots(self._spread(self._keys, tokens), self._spread(self._values, tokens), length)
        self._keys = self._values = None
        return self._slots

    def advance(self, tokens: int) -> None:
        assert self._slots is not None
        keys, values, length = self._slots
        self._slots = Slots(keys, values, length + tokens)

    def get_seq_length(self) -> int:
        return super().get_seq_length() if self._slots is None else int(self._slots.length)

    def crop(self, tokens_to_remove: int) -> None:
        tokens_to_remove = int(tokens_to_remove)  # assisted decoding may pass a tensor
        if self._slots is not None and not self.is_sliding and 0 <= -tokens_to_remove <= self._slots.length:
            self.advance(tokens_to_remove)
        else:
            super().crop(tokens_to_remove)

    @torch.compiler.disable  # Dynamo resolves the parent's own `super()` with `==`, and would loop
    def reset(self) -> None:
        super().reset()

    def reorder_cache(self, beam_idx: Any) -> None:
        """In place, since a graph may point to the slots."""
        slots = self._slots
        if slots is None or len(beam_idx) != len(slots.keys) or not self._can_write(slots, 0):
            super().reorder_cache(beam_idx)
        else:
            for used in (slots.keys[:, : slots.length], slots.values[:, : slots.length]):
                used.copy_(used.index_select(0, beam_idx.to(used.device)))

    def _can_write(self, slots: Slots, new: int) -> bool:
        room = self.is_sliding or slots.length + new <= slots.keys.shape[1]
        return bool(room) and (torch.is_inference_mode_enabled() or not slots.keys.is_inference())

    def _can_enter_slots(self) -> bool:
        return bool(self.keys.ndim == 4 and self.keys.dtype == self.values.dtype)

    def _spread(self, states: Tensor, new: int) -> Tensor:
        """[B, H, tokens, D] as slots, with room for `new` more."""
        batch, heads, length, dim = states.shape
        slots = states.new_empty(batch, length + new + max(SPARE_SLOTS, length // SPARE_SHARE), heads, dim)
        slots[:, :length] = states.transpose(1, 2)
        return slots

    def _gather(self, slots: Tensor, length: int) -> Tensor:
        """The inverse of `_spread`."""
        return slots[:, :length].transpose(1, 2).contiguous()

    def _leave_slots(self) -> None:
        if self._slots is not None:
            length = self.get_seq_length()
            self._keys, self._values = self._gather(self._slots.keys, length), self._gather(self._slots.values, length)
            self._slots = None


class RingLayer(GrowingLayer, DynamicSlidingWindowLayer):
    """A ring cannot roll back, so while the past is recorded this stays in its parent's form."""

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        states = super().update(key_states, value_states, *args, **kwargs)
        if key_states.shape[2] > 1 and not self.record_past:  # views, which would keep the whole prompt alive
            self.keys, self.values = self.keys.clone(), self.values.clone()
        return states

    def reserve(self, tokens: int, dtype: torch.dtype) -> Slots | None:
        return None if self.record_past else super().reserve(tokens, dtype)

    def advance(self, tokens: int) -> None:
        super().advance(tokens)
        self.cumulative_length += tokens

    def _kept(self, length: int) -> int:
        return min(length, self.sliding_window - 1)

    def _can_enter_slots(self) -> bool:
        return super()._can_enter_slots() and self.keys.shape[2] == self._kept(self.cumulative_length)

    def _spread(self, states: Tensor, new: int) -> Tensor:
        batch, heads, kept, dim = states.shape
        slots = states.new_empty(batch, self.sliding_window, heads, dim)
        slots[:, :kept] = states.transpose(1, 2)
        return slots.roll(self.cumulative_length - kept, 1)

    def _gather(self, slots: Tensor, length: int) -> Tensor:
        kept = self._kept(length)
        return super()._gather(slots.roll(kept - length, 1), kept)


class FixedLayer(StaticLayer, InPlaceLayer):
    """Its length lives on the device alone, so one graph serves every step."""

    keys: Any
    values: Any

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return super().update(*self._cast(key_states, value_states), *args, **kwargs)

    def slots(self, k: Tensor, v: Tensor) -> Slots | None:
        if not self.is_initialized or self.keys.dtype != self.values.dtype:
            return None
        return Slots(self.keys.transpose(1, 2), self.values.transpose(1, 2), self.cumulative_length)

    def advance(self, tokens: int) -> None:
        self.cumulative_length.add_(tokens)

    def _cast(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """For chunked prefill, `generate` allocates the cache in the weights' dtype even under autocast."""
        return (k.to(self.keys.dtype), v.to(self.values.dtype)) if self.is_initialized else (k, v)


class FixedRingLayer(FixedLayer):
    """`keys` and `values` are the ring itself. `update` returns the tokens in order, and then filler."""

    is_sliding = True
    is_croppable = False

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        if not self.is_initialized:
            return query_length, 0
        kept = self.max_cache_len - 1
        return kept + query_length, (self.cumulative_length - kept).clamp_(min=0)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        k, v = states = self._cast(key_states, value_states)
        slots, new = self.max_cache_len, k.shape[2]
        if self.is_initialized:
            count, first = self.get_mask_sizes(new)
            tokens, length = torch.arange(count, device=k.device) + first, self.cumulative_length
            index = torch.where(tokens < length, tokens % slots, (tokens - length).clamp(max=new - 1) + slots)
            states = torch.cat([self.keys, k], 2)[:, :, index], torch.cat([self.values, v], 2)[:, :, index]
        else:
            self.lazy_initialization(k, v)
        index = (torch.arange(max(new - slots, 0), new, device=k.device) + self.cumulative_length) % slots
        self.keys.index_copy_(2, index, k[:, :, -slots:])
        self.values.index_copy_(2, index, v[:, :, -slots:])
        self.advance(new)
        return states

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove and self.cumulative_length > self.max_cache_len:
            raise RuntimeError("a static cache cannot be cropped once the text is longer than the window")
        super().crop(tokens_to_remove)


def is_plain(cache: Any, *kinds: type) -> bool:
    """Whether it is of one of these classes, stays on the device, and has no patch that an append would skip."""
    return type(cache) in kinds and not cache.offloading and "update" not in vars(cache) and _UPDATES.intact()


def in_place(cache: AnyCache) -> AnyCache:
    """Gives a `DynamicCache` or an empty `StaticCache` the layers that `generate` makes for itself. Returns it."""
    if not isinstance(cache, Cache):
        raise TypeError(f"in_place needs a transformers cache, got {type(cache).__name__}")
    layers: list[Any] = cache.layers
    if not layers:
        raise ValueError("in_place needs a cache that knows its layers: make it with `config=model.config`")
    if cache.offloading:
        raise ValueError("in_place needs a cache that stays on the device, and this one is offloaded")
    if any(type(layer) is StaticSlidingWindowLayer and layer.get_seq_length() for layer in layers):
        raise ValueError("in_place needs a StaticCache to be empty: call its reset() first")
    limits = [layer.max_cache_len for layer in layers if type(layer) is StaticLayer]
    for layer in layers:
        if type(layer) is DynamicLayer or type(layer) is DynamicSlidingWindowLayer:
            vars(layer).update(_keys=vars(layer).pop("keys"), _values=vars(layer).pop("values"))
            layer.__class__ = RingLayer if layer.is_sliding else GrowingLayer
        elif type(layer) in (StaticLayer, StaticSlidingWindowLayer):
            # A window layer as long as the full ones never wraps.
            layer.__class__ = FixedLayer if layer.max_cache_len in limits else FixedRingLayer
    return cache


@torch.compiler.disable
def join_streams(cache: Any, device: torch.device) -> None:
    """After a layer's attention on an offloaded cache, each of its two streams waits for the other. The host does not.

    transformers 5.17 does not make the stream that prefetches wait at all. Later releases wait only for the default
    stream and only inside `update`, so beam search reorders a layer that is still arriving.
    """
    current = torch.cuda.current_stream(device)
    cache.prefetch_stream.wait_stream(current)
    if len(cache.layers) == 1:  # `update` would fetch it and read it with no wait between
        cache.prefetch(0, False)
    current.wait_stream(cache.prefetch_stream)


def after_attention(module: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
    """A forward hook for the attention modules of a model that is not enabled. Pickles hold its name."""
    if getattr(cache := given_cache(kwargs), "offloading", False):
        join_streams(cache, output[0].device)
