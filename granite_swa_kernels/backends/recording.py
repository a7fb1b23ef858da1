"""Runs host code once on stand-ins for its arguments, and writes a function that repeats what it did.

Checks and launchers are plain Python. Given stand-ins, each decision that they take on a size, a stride or an option
becomes a condition of the plan, and each allocation, copy and launch becomes one of its steps. A plan tests all its
conditions before its first step, and returns None if one fails. A size that nothing decided on may change freely.
"""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Result = TypeVar("Result")
Plan = Callable[[Any], Any]
_current: ContextVar["Recording"] = ContextVar("recording")
_LATE = frozenset({"known only once the steps run"})


class StalePlanError(Exception):
    """A step raises it once it has changed a `setting` of its plan. The call then starts again, on a new plan."""


def _binary(symbol: str, function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def apply(a: Any, b: Any) -> Any:
        if not isinstance(a, (Number, int, float)) or not isinstance(b, (Number, int, float)):
            return NotImplemented
        return derived(f"({{}} {symbol} {{}})", function, a, b)

    return apply, lambda a, b: apply(b, a)


class Number:
    """An int, a float or a comparison: its value in this call, and the code that gives it in a later one."""

    def __init__(self, value: Any, code: str, sources: frozenset[str] | None = None) -> None:
        self.value, self.code = value, code
        self.sources = frozenset({code}) if sources is None else sources  # the variables in `code`

    __add__, __radd__ = _binary("+", operator.add)
    __sub__, __rsub__ = _binary("-", operator.sub)
    __mul__, __rmul__ = _binary("*", operator.mul)
    __truediv__, __rtruediv__ = _binary("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _binary("//", operator.floordiv)
    __mod__, __rmod__ = _binary("%", operator.mod)
    __pow__, __rpow__ = _binary("**", operator.pow)
    __and__, __rand__ = _binary("&", operator.and_)
    __or__, __ror__ = _binary("|", operator.or_)
    __lt__, __gt__ = _binary("<", operator.lt)
    __le__, __ge__ = _binary("<=", operator.le)
    __eq__, __ne__ = _binary("==", operator.eq)[0], _binary("!=", operator.ne)[0]
    __hash__ = None  # type: ignore[assignment]  # a cache would keep it past its recording

    def __neg__(self) -> Any:
        return derived("(-{})", operator.neg, self)

    def __abs__(self) -> Any:
        return derived("abs({})", abs, self)

    def __bool__(self) -> bool:
        _current.get().require(self.code if self.value else f"not {self.code}", self.sources)
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(fixed(self))

    def __repr__(self) -> str:
        return repr(self.value)


class _NewAddress(Number):
    def __mod__(self, alignment: int) -> int:
        assert 64 % alignment == 0, "torch's allocators promise no more"
        return 0


def _product(sizes: tuple[Any, ...]) -> Any:
    """From the last size, since heads and dims are constants and then multiply now."""
    return math.prod(reversed(sizes))


class StandIn:
    """A tensor without its contents. It has no views: launchers work on strides, which costs a plan nothing."""

    def __init__(self, name: str, dtype: torch.dtype, device: torch.device, shape: tuple[Any, ...]) -> None:
        self.name = self.code = name
        self.dtype, self.device, self.shape, self.ndim = dtype, device, shape, len(shape)
        self.is_cuda = device.type == "cuda"

    def element_size(self) -> int:
        return self.dtype.itemsize

    def get_device(self) -> int:
        return self.device.index if self.is_cuda else -1

    def numel(self) -> Any:
        return _product(self.shape)

    def stride(self) -> Any:
        return tuple(_product(self.shape[axis + 1 :]) for axis in range(self.ndim))

    def is_contiguous(self) -> Any:
        return True

    def data_ptr(self) -> Any:
        return _NewAddress(0, f"{self.name}.data_ptr()", _LATE)

    def view(self, dtype: torch.dtype) -> "StandIn":
        assert dtype.itemsize == self.dtype.itemsize
        other = object.__new__(type(self))
        vars(other).update(vars(self), dtype=dtype, code=f"{self.name}.view({_current.get().constant(dtype)})")
        return other

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self._new("new_empty", shape, dtype or self.dtype)

    def new_zeros(self, *shape: Any, dtype: torch.dtype | None = None) -> "StandIn":
        return self._new("new_zeros", shape, dtype or self.dtype)

    def copy_(self, source: "StandIn") -> "StandIn":
        _current.get().steps.append(("{}.copy_({})", (self, source)))
        return self

    def _new(self, method: str, shape: tuple[Any, ...], dtype: torch.dtype) -> "StandIn":
        recording = _current.get()
        shape = shape[0] if isinstance(shape[0], tuple) else shape
        name, sizes = recording.variable(), ", ".join(["{}"] * len(shape)) or "()"
        keyword = "" if dtype == self.dtype else f", dtype={recording.constant(dtype)}"
        recording.steps.append((f"{name} = {self.code}.{method}({sizes}{keyword})", shape))
        return StandIn(name, dtype, self.device, shape)


class _Input(StandIn):
    """One of the caller's tensors. A plan reads its strides and its address only if the recording did."""

    def __init__(self, name: str, tensor: Tensor) -> None:
        recording, self._tensor = _current.get(), tensor
        super().__init__(name, tensor.dtype, tensor.device, recording.read(f"{name}.shape", tensor.shape))
        dtype, device, strided = map(recording.constant, (tensor.dtype, tensor.device, torch.strided))
        recording.require(f"{name}.dtype is {dtype} and {name}.device == {device} and {name}.layout is {strided}")
        recording.require(f"not ({name}.is_neg() or {name}._is_zerotensor())")  # their memory is not their values

    @cached_property
    def _strides(self) -> Any:
        return _current.get().read(f"{self.name}.stride()", self._tensor.stride())

    @cached_property
    def _address(self) -> Any:
        return _current.get().read(f"{self.name}.data_ptr()", self._tensor.data_ptr())

    def stride(self) -> Any:
        return self._strides

    def is_contiguous(self) -> Any:
        return Number(self._tensor.is_contiguous(), f"{self.name}.is_contiguous()")

    def data_ptr(self) -> Any:
        return self._address


class Recording:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {}  # values reach the plan by name, never as text
        self.reads: list[str] = []
        self.fixed: dict[str, str] = {}  # the variables that may have only one value, with its code
        self.conditions: dict[str, frozenset[str] | None] = {}  # statements, with the variables that they depend on
        self.steps: list[tuple[str, tuple[Any, ...]]] = []
        self.settings: dict[str, Any] = {}  # each as it was first read, so that all decisions agree
        self._variables = 0

    def variable(self) -> str:
        self._variables += 1
        return f"x{self._variables}"

    def constant(self, value: Any) -> str:
        name = f"c{id(value):x}"
        self.constants[name] = value
        return name

    def read(self, code: str, values: Any) -> Any:
        if not isinstance(values, tuple):
            self.reads.append(f"{(name := self.variable())} = {code}")
            return Number(values, name)
        numbers = tuple(Number(value, self.variable()) for value in values)
        self.reads.append(f"[{', '.join(x.code for x in numbers)}] = {code}")
        return numbers

    def require(self, code: str, sources: frozenset[str] | None = None) -> None:
        assert sources is None or not sources & _LATE, f"{code} is {_LATE}"
        self.conditions[f"if not ({code}): return None"] = sources

    def code(self, x: Any) -> str:
        if isinstance(x, Number):
            return self.code(x.value) if x.sources <= self.fixed.keys() else x.code
        if isinstance(x, StandIn):
            return x.code
        if isinstance(x, (tuple, list)):
            items = "".join(f"{self.code(item)}, " for item in x)
            if hasattr(x, "_fields"):
                return f"tuple.__new__({self.constant(type(x))}, ({items}))"
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        return repr(x) if x is None or type(x) in (int, bool) else self.constant(x)

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> str:
        return f"{self.constant(function)}({', '.join(map(self.code, arguments))})"

    def stand_in(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Input(name, value)
        if type(value) in (int, float):
            return Number(value, name)
        if value is not None:
            self.fixed[name] = self.code(value)
        return value

    def plan(self, names: tuple[str, ...], results: Any) -> Plan:
        tests = [*self.reads, *(f"if {name} != {code}: return None" for name, code in self.fixed.items())]
        tests += [line for line, sources in self.conditions.items() if sources is None or sources - self.fixed.keys()]
        steps = [template.format(*map(self.code, values)) for template, values in self.steps]
        lines = [
            "def plan(arguments):",
            f"    {', '.join(names)} = arguments",
            "    try:",
            *(f"        {line}" for line in tests),
            "    except (ValueError, RuntimeError):  # another number of dimensions, or a tensor without strides",
            "        return None",
            "    try:",
            *(f"        {line}" for line in steps),
            f"        return {self.code(results)}",
            f"    except {self.constant(StalePlanError)}:",
            "        return None",
        ]
        source, scope = "\n".join(lines), self.constants | {"__name__": __name__}
        exec(compile(source, f"<plan of {__name__}>", "exec"), scope)
        plan: Any = scope.pop("plan")
        plan.source = source
        return plan  # type: ignore[no-any-return]


def record(function: Callable[[Any], Any], arguments: Any) -> Plan:
    """The plan of `function(arguments)`, for named tuples whose fields have these ones' types. It runs no step."""
    token = _current.set(recording := Recording())
    try:
        stand_ins = arguments._make(map(recording.stand_in, arguments._fields, arguments))
        return recording.plan(arguments._fields, function(stand_ins))
    finally:
        _current.reset(token)


def value_of(x: Any) -> Any:
    """What a number is in this call. The caller answers for what the plan assumes of later ones."""
    return x.value if isinstance(x, Number) else x


def derived(template: str, function: Callable[..., Result], *operands: Any) -> Result:
    """`function(*operands)`, which `template` spells in Python."""
    value = function(*map(value_of, operands))
    sources = frozenset[str]().union(*(x.sources for x in operands if isinstance(x, Number)))
    if not sources or sources <= _current.get().fixed.keys():
        return value
    return Number(value, template.format(*map(_current.get().code, operands)), sources)  # type: ignore[return-value]


def fixed(x: Result) -> Result:
    """A number as a constant. A call in which it differs gets another plan."""
    if not isinstance(x, Number):
        return x
    recording = _current.get()
    if x.code.isidentifier():
        recording.fixed[x.code] = recording.code(x.value)
    else:
        recording.require(f"{x.code} == {recording.code(x.value)}", x.sources)
    return x.value  # type: ignore[no-any-return]


def each_call(function: Callable[..., Result], *arguments: Any) -> Result:
    """A number that a plan computes anew, by a function of numbers whose own decisions bind it to nothing."""
    value = function(*map(value_of, arguments))
    if (recording := _current.get(None)) is None:
        return value
    name = recording.variable()
    recording.conditions[f"{name} = {recording.call(function, arguments)}"] = None
    return Number(value, f"({name})")  # type: ignore[return-value]


def setting(function: Callable[..., Result], *arguments: Any) -> Result:
    """Reads state outside the call's arguments, such as one of torch's flags. The plan holds only while it stays so."""
    if (recording := _current.get(None)) is None:
        return function(*arguments)
    call = recording.call(function, arguments)
    value: Result = recording.settings.setdefault(call, function(*arguments))
    recording.require(f"{call} == {recording.constant(value)}")
    return value


def step(function: Callable[..., Any], *arguments: Any) -> None:
    """Calls `function` for its effect, with the real tensors and numbers of each call."""
    if (recording := _current.get(None)) is None:
        function(*arguments)
    else:
        recording.steps.append((f"{{}}({', '.join(['{}'] * len(arguments))})", (function, *arguments)))


def contiguous(x: Tensor | None) -> Any:
    """Also aligned: Triton would compile again for a slice that starts at an odd address."""
    if x is None or (x.is_contiguous() and not x.data_ptr() % 16):
        return x
    return x.new_empty(x.shape).copy_(x)


def keep_alive(x: Any) -> None:
    """For as long as the plan lives."""
    _current.get().constant(x)


class _NoRealTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **kwargs or {}), Tensor):
            raise TypeError(
                f"a launcher called {func.__name__}, whose tensor all later calls would share: "
                "call new_empty or new_zeros on a stand-in, or make it in a function given to recording.step"
            )
        return result


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """The block is a launcher's. If it raises, the plan loses the steps that it added."""
    steps = _current.get().steps
    count = len(steps)
    try:
        with _NoRealTensors():
            yield
    except Exception:
        del steps[count:]
        raise
