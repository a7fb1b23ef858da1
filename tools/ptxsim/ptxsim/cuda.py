"""Serves the calls that cudart/runtime.cpp forwards from a module's host code."""

import contextlib
import ctypes
import struct
import sys
from collections.abc import Iterator

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import errors, native
from .errors import LaunchError, OutOfBounds, Unsupported
from .fatbin import load_kernel
from .simulator import Simulator, storage_bounds
from .targets import SHARED_WITHOUT_OPT_IN

Hook = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64), ctypes.c_int, ctypes.c_void_p, ctypes.c_int
)

LAUNCH_FAILURE = 719
ERROR_CODES = {
    errors.LaunchError: 1,
    errors.OutOfBounds: 700,
    errors.DeviceAssert: 710,
    errors.IllegalInstruction: 715,
    errors.Misaligned: 716,
    errors.Unsupported: 801,
}

# Like the real attribute, an opt-in lasts as long as the process: host code often sets it only once.
_allowed_shared: dict[tuple[int, int], int] = {}


def _store_ints(address: int, *values: int) -> None:
    (ctypes.c_int * len(values)).from_address(address)[:] = values


class Runtime:
    """One method for each forwarded call. Pointers arrive as integers."""

    def __init__(self, sim: Simulator) -> None:
        self.sim = sim
        self.allocations: dict[int, torch.Tensor] = {}
        self.last_error: Exception | None = None

    def serve(self, call: bytes, args, count: int, message: int, message_size: int) -> int:
        try:
            getattr(self, call.decode())(*args[:count])
        except BaseException as error:  # Nothing may propagate through the host code's frames.
            self.last_error = error
            self.sim.unreported.append(error)
            text = f"ptxsim {type(error).__name__}: {error}"
            print(text, file=sys.stderr)  # The host code may well exit.
            data = text.encode()[: message_size - 1] + b"\0"
            ctypes.memmove(message, data, len(data))
            return ERROR_CODES.get(type(error), LAUNCH_FAILURE)
        return 0

    def error_reported(self) -> None:
        if self.last_error in self.sim.unreported:
            self.sim.unreported.remove(self.last_error)

    def note(self, tensor: torch.Tensor) -> None:
        name = f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        self.sim.seen[storage_bounds(tensor)] = StorageWeakRef(tensor.untyped_storage()), name

    def _check_range(self, what: str, address: int, size: int) -> None:
        regions = self.sim.seen_regions() | self.sim.registered_regions()
        if size and not any(begin <= address and address + size <= end for begin, end in regions):
            raise OutOfBounds(f"{what} of {size} bytes at {address:#x} is outside every tensor")

    def _load(self, fatbin: int, name: int) -> tuple[native.Kernel, int]:
        if not fatbin:
            raise LaunchError("the function is not a kernel of this module")
        return load_kernel(fatbin, ctypes.string_at(name).decode(), self.sim.target.capability)

    def _shared_limit(self, fatbin: int, name: int) -> int:
        return _allowed_shared.get((fatbin, name), SHARED_WITHOUT_OPT_IN - self._load(fatbin, name)[0].static_shared)

    def launch(self, fatbin, name, args, shared, cooperative, cluster, dependent, *sizes) -> None:
        kernel, _ = self._load(fatbin, name)
        if cluster > 1:
            raise Unsupported(f"{kernel.name}: thread-block clusters are not supported")
        if shared > (limit := self._shared_limit(fatbin, name)):
            raise LaunchError(
                f"{kernel.name}: {shared} bytes of dynamic shared memory exceed its limit of {limit}; "
                "raise it with cudaFuncAttributeMaxDynamicSharedMemorySize"
            )
        params = kernel.read_params(args)
        words = struct.unpack_from(f"<{len(params) // 8}Q", params)
        passed = {
            (begin, end): label
            for (begin, end), label in self.sim.seen_regions().items()
            if any(begin <= word <= end for word in words)
        }
        self.sim.launch(kernel, sizes[:3], sizes[3:], shared, params, passed, cooperative)
        self.sim.launches[-1].dependent = bool(dependent)

    def allow_shared(self, fatbin, name, size) -> None:
        kernel, limit = self._load(fatbin, name)[0], self.sim.target.shared_per_cta
        if kernel.static_shared + size > limit:
            raise LaunchError(f"{kernel.name}: {kernel.static_shared} + {size} bytes of shared memory exceed {limit}")
        _allowed_shared[fatbin, name] = size

    def kernel_attributes(self, fatbin, name, out) -> None:
        (kernel, ptx_capability), target = self._load(fatbin, name), self.sim.target
        threads = min(target.max_threads(kernel.registers), kernel.max_threads or 1024)
        shared = kernel.static_shared, self._shared_limit(fatbin, name)
        _store_ints(out, kernel.registers, 4 * kernel.spills, *shared, threads, ptx_capability, target.capability)

    def occupancy(self, fatbin, name, out, threads, shared) -> None:
        kernel, _ = self._load(fatbin, name)
        ctas = self.sim.target.occupancy(threads, kernel.registers, kernel.static_shared + shared)
        _store_ints(out, ctas if shared <= self._shared_limit(fatbin, name) else 0)

    def set_device(self, device) -> None:
        if device != 0:
            raise LaunchError(f"there is no device {ctypes.c_int64(device).value}: the simulator is device 0")

    def attribute(self, out, attribute, device) -> None:
        self.set_device(device)
        values = self.sim.target.attributes
        if attribute not in values:
            raise Unsupported(f"cudaDeviceGetAttribute({attribute}) is not supported")
        _store_ints(out, values[attribute])

    def malloc(self, out, size) -> None:
        tensor = torch.full((size,), 0xFF, dtype=torch.uint8)
        self.allocations[tensor.data_ptr()] = tensor
        ctypes.c_uint64.from_address(out).value = tensor.data_ptr()

    def free(self, address) -> None:
        if address and self.allocations.pop(address, None) is None:
            raise LaunchError(f"cudaFree of {address:#x}, which cudaMalloc did not return")

    def memset(self, address, value, size) -> None:
        self._check_range("cudaMemset", address, size)
        ctypes.memset(address, value, size)

    def memcpy(self, to, source, size, to_device, from_device) -> None:
        for address, on_device in ((to, to_device), (source, from_device)):
            if on_device:
                self._check_range("cudaMemcpy", address, size)
        ctypes.memmove(to, source, size)

    def encode_tensor_map(self, out, *args) -> None:
        if out % 64:
            raise LaunchError("tensor map: the CUtensorMap itself is not aligned to 64 bytes")
        native.call("encode_tensor_map", out, *args)

    def missing_entry_point(self, symbol) -> None:
        raise Unsupported(f"the driver function {ctypes.string_at(symbol).decode()} is not supported")


@contextlib.contextmanager
def installed(sim: Simulator) -> Iterator[None]:
    runtime = Runtime(sim)
    hook = Hook(runtime.serve)
    slot = ctypes.c_void_p.in_dll(native.library(), "ptxsim_runtime_hook")
    previous_hook, previous_method = slot.value, vars(torch.Tensor).get("data_ptr")

    def data_ptr(tensor: torch.Tensor) -> int:
        """Host code gets plain addresses, so this is where the simulator learns the storages' bounds."""
        address = super(torch.Tensor, tensor).data_ptr()
        if address and tensor.device.type == "cpu":
            runtime.note(tensor)
        return address

    slot.value = ctypes.cast(hook, ctypes.c_void_p).value
    torch.Tensor.data_ptr = data_ptr
    try:
        yield
    finally:
        slot.value = previous_hook
        if previous_method is None:
            del torch.Tensor.data_ptr
        else:
            torch.Tensor.data_ptr = previous_method
