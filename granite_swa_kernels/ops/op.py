"""What the ops share: a schema from the record of their arguments, and the short way from a call to its plan."""

import functools
import operator
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from ..backends.plans import Plans
from .values import CONVERTERS

library = torch.library.Library("granite_swa", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_AUTOCAST_KEYS = [name for name in DispatchKey.__members__ if name.startswith("Autocast")]
_AUTOCAST = functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in _AUTOCAST_KEYS))
# Dispatch modes, vmap, functionalization and tracing each add a key to the thread's own, which are these.
_OBSERVERS = ~DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()
# A key among the thread's excluded ones is off. torch's own test for any autocast misses MPS before 2.16.
_AUTOCAST_BITS, _AUTOGRAD_BIT = _AUTOCAST.raw_repr(), DispatchKeySet(DispatchKey.AutogradFunctionality).raw_repr()
# What calls an argument in messages, where the public functions have one for two of the op's.
_PUBLIC_NAMES = {"q_offsets": "q_offset", "lengths": "cache_seqlens", "length": "cache_seqlens"}


class Op:
    """A custom op whose arguments are the fields of `record`, a named tuple with a tensor `q`.

    `function` checks a record and runs it, on the stand-ins of `backends/recording.py`. `fake` only makes the results.
    """

    def __init__(
        self,
        name: str,
        record: Any,
        function: Callable[[Any], Any],
        fake: Callable[[Any], Any],
        results: int,
        written: tuple[str, ...] = (),
    ) -> None:
        self.record, self._function, self._casts = record, function, False
        self._fields = [(field, *_kind(record.__annotations__[field])) for field in record._fields]
        self._plans: dict[tuple[type, ...], Plans] = {}
        self._direct: dict[tuple[type, ...], Callable[[Any], Any]] = {}
        returns = ", ".join(["Tensor"] * results)
        library.define(f"{name}({self._schema(written)}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.granite_swa, name).default
        self.register("CompositeExplicitAutograd", self._implementation)
        torch.library.register_fake(self.overload, lambda *values: fake(record(*values)), lib=library)

    def register(self, key: str, function: Callable[[Any], Any]) -> None:
        # Where a compiled program calls the op outside a graph, Dynamo would otherwise trace into it.
        library.impl(self.overload, torch._disable_dynamo(lambda *values: function(self.record(*values))), key)

    def register_autograd(self, function: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
        """`function` takes a record, and what runs one below autograd."""
        self.register("Autograd", lambda arguments: function(arguments, self.direct(arguments) or self._redispatch))

    def register_autocast(self, cast: Callable[[Any], Any], call: Callable[[Any], Any]) -> None:
        """Autocast is off inside the op, where it would round the eager backend's float32 products."""

        def without_autocast(arguments: Any) -> Any:
            arguments = cast(arguments)
            with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
                return call(arguments)

        self._casts = True
        for key in _AUTOCAST_KEYS:
            self.register(key, without_autocast)

    def register_flops(self, formula: Callable[[Any], int]) -> None:
        register = register_flop_formula(self.overload.overloadpacket, get_raw=True)
        register(lambda *values, out_val: formula(self.record(*values)))

    def direct(self, arguments: Any) -> Callable[[Any], Any] | None:
        """What runs such a record without the dispatcher, or None if anything is watching or a value is to convert."""
        if (
            torch.compiler.is_compiling()
            or torch._C._dispatch_tls_local_include_set().raw_repr() & _OBSERVERS
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._autograd._profiler_enabled()
        ):
            return None
        excluded = torch._C._dispatch_tls_local_exclude_set().raw_repr()
        if (self._casts and ~excluded & _AUTOCAST_BITS) or (excluded & _AUTOGRAD_BIT and torch.is_grad_enabled()):
            return None
        types = tuple(map(type, arguments))
        return self._direct.get(types) or self._new_direct(types)

    def converted(self, arguments: Any) -> Any:
        """The record with each value in its field's type. Raises TypeError, with the name, for one that has none."""
        values = [
            None if x is None and optional else CONVERTERS[kind](_PUBLIC_NAMES.get(name, name), x)
            for (name, kind, optional), x in zip(self._fields, arguments)  # noqa: B905
        ]
        return self.record(*values)

    def _new_direct(self, types: tuple[type, ...]) -> Callable[[Any], Any] | None:
        for (_, kind, optional), given in zip(self._fields, types, strict=True):
            if not (given is kind or (kind, given) == (Tensor, nn.Parameter) or (optional and given is type(None))):
                return None
        plans = self._plans_for(types)

        def run(arguments: Any) -> Any:
            if (results := plans.replay(arguments)) is not None:
                return results
            if all(_holds_its_values(x) for x in arguments if isinstance(x, Tensor)):
                return plans.run(arguments)
            return self._redispatch(self.converted(arguments))

        return self._direct.setdefault(types, run)

    def _plans_for(self, types: tuple[type, ...]) -> Plans:
        return self._plans.get(types) or self._plans.setdefault(types, Plans(self._function))

    def _implementation(self, arguments: Any) -> Any:
        plans = self._plans_for(tuple(map(type, arguments)))
        return plans.run(arguments) if (results := plans.replay(arguments)) is None else results

    def _redispatch(self, arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def _schema(self, written: tuple[str, ...]) -> str:
        parts = []
        for name, kind, optional in self._fields:
            alias = f"({'abcdefgh'[written.index(name)]}!)" if name in written else ""
            default = f"={self.record._field_defaults[name]!r}" if name in self.record._field_defaults else ""
            parts.append(f"{_SCHEMA_TYPES[kind]}{alias}{'?' * optional} {name}{default}")
        return ", ".join(parts)


def apply(function: type[torch.autograd.Function], *arguments: Any) -> Any:
    """`function.apply`, whose Python part takes as long as a launch and serves only `torch.func`."""
    if torch._C._are_functorch_transforms_active():
        return function.apply(*arguments)
    return super(torch.autograd.Function, function).apply(*arguments)  # type: ignore[misc]


def refuse_forward_mode(name: str, *inputs: Tensor | None) -> None:
    if forward_ad._current_level >= 0 and any(
        forward_ad.unpack_dual(x).tangent is not None for x in inputs if x is not None
    ):
        raise NotImplementedError(f"granite_swa {name} has no derivative in forward mode")


def _kind(annotation: Any) -> tuple[type, bool]:
    """The type of `X` or `X | None`, and which of the two it is."""
    options = typing.get_args(annotation)
    return (options[0], True) if options else (annotation, False)


def _holds_its_values(x: Tensor) -> bool:
    """If not, the dispatcher has work to do on the tensor."""
    dense = (x.is_cpu or x.is_cuda) and x.layout == torch.strided and not x.is_nested
    return dense and not (x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x))
