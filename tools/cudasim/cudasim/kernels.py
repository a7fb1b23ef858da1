"""Runs the kernels that reach the driver in ptxsim: Triton's, Inductor's, and those that nvcc embedded in a module."""

import contextlib
import ctypes
import dataclasses
import functools
import os
from collections.abc import Iterator
from pathlib import Path

from ptxsim import Simulator, native
from ptxsim.cubin import cubin_resources
from ptxsim.fatbin import load_kernel
from ptxsim.targets import TARGETS

from . import work

_MOST_REGIONS = 4096
_functions: dict[int, tuple[bytes, str]] = {}
_recorders: list[Simulator] = []


def _new_simulator() -> Simulator:
    return Simulator(dataclasses.replace(TARGETS[os.environ["CUDASIM_ARCH"]], sm_count=int(os.environ["CUDASIM_SMS"])))


def _simulator() -> Simulator:
    """Outside `recording`, the counts of a launch are dropped with its simulator."""
    return _recorders[-1] if _recorders else _new_simulator()


@contextlib.contextmanager
def recording() -> Iterator[Simulator]:
    """Yields what `ptxsim.device` would: its `launches` gets each kernel that runs, and its options can be set."""
    _recorders.append(simulator := _new_simulator())
    try:
        yield simulator
    finally:
        _recorders.pop()


@functools.cache
def _compiled(cubin: bytes, name: str) -> tuple[native.Kernel, bool]:
    """The kernel, and whether Triton placed its waits. The driver gets only the cubin; the PTX is in Triton's cache."""
    from triton.backends.nvidia.compiler import get_ptxas

    for path in Path(os.environ["TRITON_CACHE_DIR"]).glob(f"*/{name[:150]}.cubin"):
        if len(cubin) <= path.stat().st_size < len(cubin) + 64 and (whole := path.read_bytes()).startswith(cubin):
            module = native.Module(path.with_suffix(".ptx").read_text())
            return native.Kernel(module, name, whole, lambda: get_ptxas(90).path), path.with_suffix(".ttir").exists()
    raise LookupError(f"no PTX for {name} in Triton's cache")


def _get_function(function: int, image: int, size: int, name: int) -> None:
    _functions[function] = ctypes.string_at(image, size), ctypes.string_at(name).decode()


def _function_attribute(out: int, which: int, function: int) -> None:
    registers, spills = cubin_resources(*_functions[function])
    values = {0: _simulator().target.max_threads(registers), 3: 4 * spills, 4: registers}  # by CUfunction_attribute
    ctypes.c_int.from_address(out).value = values.get(which, 0)


def _launch(
    kernel: native.Kernel, trusted: bool, device: int, stream: int, args: int, shared: int, dependent: int, *sizes: int
) -> int:
    params = kernel.read_params(args)

    def run() -> None:
        bounds = (ctypes.c_uint64 * (2 * _MOST_REGIONS))()
        edges = bounds[: 2 * work.driver.cudasim_regions(device, bounds, _MOST_REGIONS)]
        regions = dict.fromkeys(zip(edges[::2], edges[1::2], strict=True), f"memory of cuda:{device}")
        simulator = _simulator()
        simulator.launch(kernel, sizes[:3], sizes[3:], shared, params, regions, False, trusted)
        simulator.launches[-1].dependent = bool(dependent)

    return work.submit(stream, run)


def _launch_embedded(binary: int, name: int, *rest: int) -> int:
    text = ctypes.string_at(name).decode()
    if text.startswith(("_ZN2at", "_ZN3c10")):
        raise NotImplementedError(f"torch launched {text[:200]} outside any op that is simulated")
    return _launch(load_kernel(binary, text, _simulator().target.capability)[0], False, *rest)


def _encode_tensor_map(*args: int) -> None:
    native.call("encode_tensor_map", *args)


def install() -> None:
    work.calls.update(
        get_function=_get_function,
        function_attribute=_function_attribute,
        launch=lambda function, *rest: _launch(*_compiled(*_functions[function]), *rest),
        launch_embedded=_launch_embedded,
        encode_tensor_map=_encode_tensor_map,
    )
