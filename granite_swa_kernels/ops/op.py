"""What the ops share: a schema from the record of their arguments, and the short way from a call to its plan."""

import functools
import operator
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from ..backends.plans import Plans
from ..backends.recording import step
from .values import CONVERTERS

Run = Callable[[Any], Any]  # runs a record below autograd
library = torch.library.Library("granite_swa", "DEF")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_AUTOCAST_KEYS = [name for name in DispatchKey.__members__ if name.startswith("Autocast")]
_AUTOCAST = functools.reduce(operator.or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in _AUTOCAST_KEYS))
# Dispatch modes, vmap, functionalization and tracing each add a key to the thread's own, which are these.
_OBSERVERS = ~DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView).raw_repr()
_AUTOGRAD = DispatchKey.AutogradFunctionality
# What calls an argument in messages, where the public functions have one for two of the op's.
_PUBLIC_NAMES = {"q_offsets": "q_offset", "lengths": "cache_seqlens", "length": "cache_seqlens"}


class Op:
    """A custom op whose arguments are the fields of `record`, a named tuple with a tensor `q`.

    `function` checks a record and runs it, on the stand-ins of `backends/recording.py`. `fake` only makes the results.
    `autograd` takes a record and its `Run`. `cast` takes a record and autocast's dtype; without it autocast is ignored.
    """

    def __init__(
        self,
        name: str,
        record: Any,
        function: Callable[[Any], Any],
        fake: Callable[[Any], Any],
        results: int,
        autograd: Callable[[Any, Run], Any],
        cast: Callable[[Any, torch.dtype], Any] | None = None,
        written: tuple[str, ...] = (),
    ) -> None:
        self.record, self._function, self._autograd, self._cast = record, function, autograd, cast
        self._written = written
        self._fields = [(field, *_kind(record.__annotations__[field])) for field in record._fields]
        self._plans: dict[tuple[type, ...], Plans] = {}
        self._runs: dict[tuple[type, ...], Run] = {}
        returns = ", ".join(["Tensor"] * results)
        library.define(f"{name}({self._schema()}) -> ({returns})", tags=[torch.Tag.pt2_compliant_tag])
        self.overload = getattr(torch.ops.granite_swa, name).default
        self.register("CompositeExplicitAutograd", self._implementation)
        self.register("Autograd", self._at_autograd)
        for key in _AUTOCAST_KEYS if cast else ():
            self.register(key, self._at_autocast)
        if written:
            self.register("ADInplaceOrView", self._at_writes)
            self.register("Negative", self._at_negated)
        torch.library.register_fake(self.overload, lambda *values: fake(record(*values)), lib=library)

    def register(self, key: str, function: Callable[[Any], Any]) -> None:
        # Where a compiled program calls the op outside a graph, Dynamo would otherwise trace into it.
        library.impl(self.overload, torch._disable_dynamo(lambda *values: function(self.record(*values))), key)

    def register_flops(self, formula: Callable[[Any], int]) -> None:
        register = register_flop_formula(self.overload.overloadpacket, get_raw=True)
        register(lambda *values, out_val: formula(self.record(*values)))

    def call(self, arguments: Any) -> Any:
        """The results of a record with values of any type."""
        if (results := self.directly(arguments)) is None:
            arguments = self.converted(arguments)
            results = self.directly(arguments)
        return self.overload(*arguments) if results is None else results

    def directly(self, arguments: Any, autograd: Callable[[Any, Run], Any] | None = None) -> Any:
        """The results without the dispatcher, or None if anything is watching or a value is to convert."""
        if (run := self._direct(arguments)) is None:
            return None
        if self._cast is None or not torch._C._is_any_autocast_enabled():
            return (autograd or self._autograd)(arguments, run)
        device = "cuda" if arguments.q.is_cuda else "cpu"
        if torch.is_autocast_enabled(device):
            arguments = self._cast(arguments, torch.get_autocast_dtype(device))
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):  # it would round the eager backend's float32 products
            return (autograd or self._autograd)(arguments, run)

    def converted(self, arguments: Any) -> Any:
        """The record with each value in its field's type. Raises TypeError, with the name, for one that has none."""
        values = [
            None if x is None and optional else CONVERTERS[kind](_PUBLIC_NAMES.get(name, name), x)
            for (name, kind, optional), x in zip(self._fields, arguments)  # noqa: B905
        ]
        return self.record(*values)

    def _direct(self, arguments: Any) -> Run | None:
        if (
            torch.compiler.is_compiling()
            or torch._C._dispatch_tls_local_include_set().raw_repr() & _OBSERVERS
            or torch._C._is_torch_function_mode_enabled()
            or torch._C._autograd._profiler_enabled()
            or forward_ad._current_level >= 0
            or (torch.is_grad_enabled() and torch._C._dispatch_tls_is_dispatch_key_excluded(_AUTOGRAD))
        ):
            return None
        types = tuple(map(type, arguments))
        run = self._runs.get(types) or self._new_run(types)
        return run if run and (arguments.q.is_cuda or arguments.q.is_cpu) else None

    def _new_run(self, types: tuple[type, ...]) -> Run | None:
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

        return self._runs.setdefault(types, run)

    def _plans_for(self, types: tuple[type, ...]) -> Plans:
        return self._plans.get(types) or self._plans.setdefault(types, Plans(self._planned))

    def _planned(self, arguments: Any) -> Any:
        if self._written:  # so that autograd notices if it saved the old contents
            step(torch._C._increment_version, [getattr(arguments, name) for name in self._written])
        return self._function(arguments)

    def _implementation(self, arguments: Any) -> Any:
        plans = self._plans_for(tuple(map(type, arguments)))
        return plans.run(arguments) if (results := plans.replay(arguments)) is None else results

    def _at_autocast(self, arguments: Any) -> Any:
        assert self._cast is not None
        arguments = self._cast(arguments, torch.get_autocast_dtype(arguments.q.device.type))
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return self.call(arguments)

    def _at_autograd(self, arguments: Any) -> Any:
        if forward_ad._current_level >= 0 and any(
            isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in arguments
        ):
            raise NotImplementedError(f"{self.overload.name()} has no derivative in forward mode")
        return self._autograd(arguments, self._direct(arguments) or self._redispatch)

    def _at_writes(self, arguments: Any) -> Any:
        """A plan counts the write on the tensors that it sees. These may be wrappers of those."""
        torch._C._increment_version([getattr(arguments, name) for name in self._written])
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.overload(*arguments)

    def _at_negated(self, arguments: Any) -> Any:
        """torch's own way of resolving lazily negated tensors holds only for ops that return what they write."""
        resolved = self.record(*(x.resolve_neg() if isinstance(x, Tensor) else x for x in arguments))
        results = self.overload(*resolved)
        for name in self._written:
            if (given := getattr(arguments, name)).is_neg():
                given.copy_(getattr(resolved, name))
        return results

    def _redispatch(self, arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return self.overload(*arguments)

    def _schema(self) -> str:
        parts, written = [], self._written
        for name, kind, optional in self._fields:
            alias = f"({'abcdefgh'[written.index(name)]}!)" if name in written else ""
            default = f"={self.record._field_defaults[name]!r}" if name in self.record._field_defaults else ""
            parts.append(f"{_SCHEMA_TYPES[kind]}{alias}{'?' * optional} {name}{default}")
        return ", ".join(parts)


def apply(function: type[torch.autograd.Function], arguments: Any, run: Run, *inputs: Any) -> Any:
    """`function.apply` without its Python part, which takes as long as a launch.

    That part takes a function through the levels of `torch.func`. The dispatcher has done so, and this is one level.
    """
    if not torch._C._are_functorch_transforms_active():
        return super(torch.autograd.Function, function).apply(arguments, run, *inputs)  # type: ignore[misc]

    def in_outer_levels(arguments: Any) -> Any:
        with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):  # `apply` turns them off for every level
            return run(arguments)

    with enable_single_level_autograd_function():
        return _for_one_level(function).apply(arguments, in_outer_levels, *inputs)


@functools.cache
def _for_one_level(function: Any) -> Any:
    passes = {name: staticmethod(getattr(function, name)) for name in ("forward", "backward")}
    return type(function.__name__, (torch.autograd.function._SingleLevelFunction,), passes)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Any, run: Run, message: str, *inputs: Tensor) -> Any:
        ctx.message = message
        return run(arguments)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(ctx.message)


def refusing_backward(message: str, arguments: Any, run: Run) -> Any:
    """Runs a record. A backward pass through its results raises the message."""
    if torch.is_grad_enabled() and (inputs := requiring_gradients(arguments)):
        return apply(_NoDerivative, arguments, run, message, *inputs)
    return run(arguments)


def requiring_gradients(arguments: Any) -> list[Tensor]:
    return [x for x in arguments if isinstance(x, Tensor) and x.requires_grad]


def uncast(arguments: Any, dtype: torch.dtype) -> Any:
    """The `cast` of an op that only needs autocast to be off inside it."""
    return arguments


def _kind(annotation: Any) -> tuple[type, bool]:
    """The type of `X` or `X | None`, and which of the two it is."""
    options = typing.get_args(annotation)
    return (options[0], True) if options else (annotation, False)


def _holds_its_values(x: Tensor) -> bool:
    """If not, the dispatcher has work to do on the tensor."""
    dense = (x.is_cpu or x.is_cuda) and x.layout == torch.strided and not x.is_nested
    return dense and not (x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x))
