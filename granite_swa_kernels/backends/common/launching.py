"""Adds a launch of a Triton or Gluon kernel to a plan. Binding, specialising and compiling happen only now."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.jit import MockTensor

from .. import device, switches
from ..declaration import broken
from ..recording import Number, StandIn, derived, each_call, fixed, keep_alive, step, value_of

# A plan calls Triton's private launcher, and repeats its rules of specialisation. Both may change in any release.
NEWEST_TESTED = 3, 9


class _Misaligned(MockTensor):
    @staticmethod
    def data_ptr() -> int:
        return 1


class _Varying(NamedTuple):
    """The part of a descriptor that changes from call to call."""

    base: Any
    shape: Any
    strides: Any


def launch(kernel: Any, blocks: int | tuple[int, int], *args: Any, **options: Any) -> None:
    """`kernel[blocks](*args, **options)`, by the shorter way if `is_direct`."""
    grid = (*blocks, 1) if isinstance(blocks, tuple) else (blocks, 1, 1)
    named = {name: options.pop(name) for name in kernel.arg_names if name in options}
    given = inspect.signature(kernel.fn).bind(*args, **named)
    given.apply_defaults()
    options.setdefault("enable_fp_fusion", True)  # the exponents need it, and later releases make it optional
    if device.current().capability == device.INTERPRETER:
        return _through_triton(kernel, grid, given.args, options)
    args = tuple(fixed(x) if param.is_constexpr else x for param, x in zip(kernel.params, given.args, strict=True))
    examples = [_example(x, not param.do_not_specialize) for param, x in zip(kernel.params, args, strict=True)]
    try:
        with torch._C.DisableTorchFunction():  # Triton may make tensors, which a launcher may not
            compiled = kernel.warmup(*examples, grid=(1,), **options)
            compiled[1, 1, 1]  # loads it. `run` does so only once, even if that failed.
    except Exception as error:
        if "[CUDA]: out of memory" in str(error):  # it passes, and must not cost the process its kernels
            raise
        raise broken(f"its kernel {kernel.__name__} does not compile", error) from error
    if not is_direct():
        return _through_triton(kernel, grid, args, options)
    driver = triton.runtime.driver.active
    stream = each_call(driver.get_current_stream, driver.get_current_device())
    hooks = None, None, None
    step(compiled.run, *grid, stream, compiled.function, compiled.packed_metadata, *hooks, *map(_passed, args))
    keep_alive(compiled)  # its module is unloaded with it


def is_direct() -> bool:
    """Whether plans call the compiled launcher. That skips Triton's binding of arguments, and its launch hooks."""
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    return version <= NEWEST_TESTED and switches.DIRECT_LAUNCH not in switches.disabled()


def _through_triton(kernel: Any, grid: tuple[int, int, int], args: tuple[Any, ...], options: dict[str, Any]) -> None:
    makers = {i: _maker(x) for i, x in enumerate(args) if hasattr(x, "block_shape")}

    def run(grid: tuple[int, int, int], *args: Any) -> None:
        kernel[grid](*(makers[i](*x) if i in makers else x for i, x in enumerate(args)), **options)

    step(run, grid, *((x.base, x.shape, x.strides) if i in makers else x for i, x in enumerate(args)))


def _maker(descriptor: Any) -> Callable[..., Any]:
    """It takes the varying part, and keeps none of this call's tensors alive."""
    kind: Callable[..., Any] = type(descriptor)
    return functools.partial(kind, **_constants(descriptor))


def _constants(descriptor: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(descriptor).items() if name not in _Varying._fields}


def _example(x: Any, specialised: bool) -> Any:
    """An argument as Triton's compiler is to see it. What that assumes of it becomes a condition of the plan."""
    if isinstance(x, StandIn):
        return _Misaligned(x.dtype) if x.data_ptr() % 16 else MockTensor(x.dtype)
    if isinstance(x, tuple):  # `do_not_specialize` does not reach inside
        items = [_example(item, True) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else tuple(items)
    if hasattr(x, "block_shape"):  # a descriptor, whose sizes are always run-time values
        sizes = {name: list(map(value_of, getattr(x, name))) for name in ("shape", "strides")}
        return dataclasses.replace(x, base=_example(x.base, True), **sizes)
    if isinstance(x, Number) and isinstance(x.value, int):
        if specialised and not x & ~0x7FFF_FFF0:  # nearly every stride, in one test
            return x.value
        bool(derived("(-0x8000_0000 <= {} <= 0x7FFF_FFFF)", range(-(2**31), 2**31).__contains__, x))
        if specialised:
            bool(x == 1), bool(x % 16)
    return value_of(x)


def _passed(x: Any) -> Any:
    """An argument in the form that Triton's launcher takes fastest. It reads a descriptor only by its attributes."""
    if isinstance(x, StandIn):
        return x.data_ptr()
    if isinstance(x, tuple):
        return tuple(map(_passed, x))
    if hasattr(x, "block_shape"):
        return type("Descriptor", (_Varying,), _constants(x))(x.base, x.shape, x.strides)
    return x
