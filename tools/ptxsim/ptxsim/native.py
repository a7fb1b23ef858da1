"""ctypes bindings of core/api.cpp."""

import ctypes
import functools
import json
import re
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_uint32, c_uint64, c_void_p

from . import errors
from .build import core_library
from .cubin import assemble, cubin_resources

Question = ctypes.CFUNCTYPE(ctypes.c_bool)


class Options(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        *((name, c_uint32) for name in ("dynamic_shared", "registers", "sm_count", "resident_ctas")),
        *((name, c_uint32) for name in ("shuffle", "early", "hazards")),
        ("seed", c_uint64),
        ("idle_limit", c_uint64),
        ("wgmma_is_serialised", Question),
    )


@functools.cache
def library() -> ctypes.CDLL:
    lib = ctypes.CDLL(str(core_library()), mode=ctypes.RTLD_GLOBAL)
    signatures = {
        "load": [c_char_p],
        "describe": [c_void_p, c_char_p],
        "launch": [c_void_p, c_char_p, c_void_p, c_char_p, c_uint32, c_void_p, c_void_p],
        "encode_tensor_map": [c_void_p, c_uint32, c_uint32, c_uint64, *[c_void_p] * 4, *[c_uint32] * 3],
    }
    for name, argtypes in signatures.items():
        function = getattr(lib, f"ptxsim_{name}")
        function.argtypes, function.restype = argtypes, c_char_p
    lib.ptxsim_unload.argtypes = [c_void_p]
    return lib


def call(name: str, *args: object) -> dict:
    reply = json.loads(getattr(library(), f"ptxsim_{name}")(*args).decode(errors="replace"))
    if "error" in reply:
        raise getattr(errors, reply["error"])(reply["message"])
    return reply


def array(ctype: type, values: Sequence) -> ctypes.Array:
    return (ctype * len(values))(*values)


class Module:
    """Parsed PTX."""

    def __init__(self, ptx: str) -> None:
        self.ptx = ptx
        self.handle = call("load", ptx.encode())["module"]
        weakref.finalize(self, library().ptxsim_unload, self.handle)


class Kernel:
    """One decoded entry of a module, and what ptxas made of it."""

    def __init__(self, module: Module, name: str, cubin: bytes, ptxas: Callable[[], str]) -> None:
        self.module, self.name, self.cubin, self._ptxas = module, name, cubin, ptxas
        self.registers, self.spills = cubin_resources(cubin, name)
        facts = call("describe", module.handle, name.encode())
        self.params = facts["params"]
        self.static_shared = facts["static_shared"]
        self.max_threads = facts["max_threads"]
        self.required_threads = tuple(facts["required_threads"])
        self.ops = [(opcode, unit, line, facts["sources"][source]) for opcode, unit, line, source in facts["ops"]]

    @functools.cached_property
    def wgmma_serialised(self) -> str:
        """Why ptxas adds wgmma waits of its own; empty if it does not. Runs ptxas again."""
        if not any(opcode.startswith("wgmma") for opcode, *_ in self.ops):
            return ""
        _, log = assemble(self._ptxas(), self.module.ptx, self.name, 90)
        notes = re.findall(r"((?:due to|warpgroup.wait is injected) .*?) in (?:the )?function", log)
        return "; ".join(notes)

    @functools.cached_property
    def until_wait(self) -> "Kernel":
        """The same kernel, with each thread ending where it would wait for the kernels before it."""
        ptx = re.sub(r"griddepcontrol\.wait\s*;", "exit;", self.module.ptx)
        return Kernel(Module(ptx), self.name, self.cubin, self._ptxas)

    def pack(self, args: Sequence[bytes]) -> bytes:
        sizes = [size for _, size in self.params]
        if [len(arg) for arg in args] != sizes:
            raise errors.LaunchError(f"{self.name} takes arguments of {sizes} bytes, not {[len(a) for a in args]}")
        packed = b""
        for (offset, _), arg in zip(self.params, args, strict=False):
            packed = packed.ljust(offset, b"\0") + arg
        return packed

    def read_params(self, address: int) -> bytes:
        """Packs the arguments of a launch through CUDA, which come as an array of pointers."""
        pointers = (c_void_p * len(self.params)).from_address(address) if self.params else ()
        return self.pack([ctypes.string_at(at, size) for at, (_, size) in zip(pointers, self.params, strict=True)])

    def run(self, options: Options, params: bytes, regions: dict[tuple[int, int], str]) -> dict:
        bounds = array(c_uint64, [edge for region in regions for edge in region])
        names = array(c_char_p, [name.encode() for name in regions.values()])
        return call(
            "launch", self.module.handle, self.name.encode(), ctypes.byref(options), params, len(regions), bounds, names
        )


def encode_tensor_map(dtype, address, dims, byte_strides, box, swizzle, nan_fill) -> bytes:
    """Like cuTensorMapEncodeTiled: innermost dimension first, and no stride for it."""
    out = ctypes.create_string_buffer(128)
    shape = array(c_uint64, dims), array(c_uint64, byte_strides), array(c_uint32, box), array(c_uint32, [1] * len(box))
    call("encode_tensor_map", out, dtype, len(dims), address, *shape, 0, swizzle, nan_fill)
    return out.raw
