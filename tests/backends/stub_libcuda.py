"""Triton's own CUDA driver and launchers over a libcuda that only takes notes. The simulator replaces all of those.

python tests/backends/stub_libcuda.py           # do plans hand the driver what `kernel[grid](...)` does?
python tests/backends/stub_libcuda.py --time    # host time of this package and Triton, without the driver's
"""

import ctypes
import dataclasses
import importlib
import re
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from granite_swa_kernels import apply_rope, attention, attention_varlen, attention_with_kvcache
from granite_swa_kernels.backends import device, recording
from granite_swa_kernels.backends.common import launching
from granite_swa_kernels.flash_attn import flash_attn_func, flash_attn_with_kvcache

SOURCE = r"""
#include <string.h>
typedef unsigned long u64;
void (*on_launch)(void *config, void *function, void **params);
int cuLaunchKernelEx(void *config, void *function, void **params) {
  if (on_launch) on_launch(config, function, params);
  return 0;
}
int cuCtxGetCurrent(u64 *context) { *context = 1; return 0; }
int cuModuleLoadData(u64 *module, char *image) { *module = (u64)image; return 0; }
int cuModuleGetFunction(u64 *function, u64 module) { *function = module; return 0; }
int cuPointerGetAttribute(u64 *result, int which, u64 address) { *result = address; return 0; }
int cuFuncGetAttribute(int *result, int which) { *result = which ? 0 : 1024; return 0; }
int cuDeviceGetAttribute(int *result, int which) { *result = which == 16 ? 132 : 232448; return 0; }
int cuDriverGetVersion(int *version) { *version = 99000; return 0; }
int cuTensorMapEncodeTiled(u64 *map, int type, unsigned rank, u64 base, u64 *shape, u64 *strides, unsigned *box) {
  memset(map, 0, 128);
  map[0] = base, map[1] = type;
  for (int i = 0; i < rank; i++) map[2 + i] = shape[i] << 16 | box[i], map[8 + i] = i ? strides[i - 1] : 0;
  return 0;
}
"""


def install(folder):
    texts = [Path(nvidia.__file__).with_name(name).read_text() for name in ("driver.py", "driver.c")]
    names = {x + suffix for x in re.findall(r"\bcu[A-Z]\w+", "".join(texts)) for suffix in ("", "_v2")}
    others = "".join(f"int {name}() {{ return 0; }}\n" for name in names if f" {name}(" not in SOURCE)
    library = f"{folder}/libcuda.so.1"
    command = ["gcc", "-shared", "-fPIC", "-O2", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", library]
    subprocess.run(command, input=SOURCE + others, text=True, check=True)
    stub = ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    triton.knobs.nvidia.libcuda_path = folder
    driver = nvidia.CudaDriver()
    vars(driver).update(get_current_device=int, get_current_stream=abs, get_device_capability=lambda _: (9, 0))
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
    device.on_gpu, sys.modules["granite_swa_kernels._C"] = lambda x: True, None
    return stub


def calls(tokens):
    q, k, v = (torch.zeros(2, tokens, heads, 128, dtype=torch.bfloat16, requires_grad=True) for heads in (10, 2, 2))
    sinks, cu, lengths = torch.zeros(10), torch.tensor([0, 7, tokens]).int(), torch.tensor([5, 9]).int()
    plain_q, plain_k, plain_v, table = (x.detach() for x in (q, k, v, q[:, :, 0, :64]))
    one, new, packed = plain_q[:, :1], plain_k[:, :1], (plain_q[0], plain_k[0], plain_v[0])

    mixed, pool = q.new_zeros(2 * tokens, 20, 128), q.new_zeros(4, 16, 4, 128)
    paged = {"cu_seqlens_q": cu, "block_table": torch.zeros(2, 64).int()}

    def both(backend, window):
        torch.autograd.grad(attention(q, k, v, sinks, window=window, backend=backend), (q, k, v), plain_q)

    window = {"causal": True, "window_size": (127, 0), "learnable_sink": sinks}
    return {
        "window, no gradient": lambda: attention(plain_q, plain_k, plain_v, sinks, window=128),
        "full, no gradient": lambda: attention(plain_q, plain_k, plain_v, sinks),
        "window, forward": lambda: attention(q, k, v, sinks, window=128),
        "full, forward": lambda: attention(q, k, v, sinks),
        "window, both passes": lambda: both("hopper", 128),
        "full, both passes": lambda: both("hopper", None),
        "triton, both passes": lambda: both("triton", 128),
        "packed": lambda: attention_varlen(*packed, cu, cu, sinks, window=128),
        "flash_attn_func": lambda: flash_attn_func(plain_q, plain_k, plain_v, **window),
        "decode": lambda: attention_with_kvcache(one, plain_k, plain_v, lengths, sinks, k=new, v=new, window=128),
        "mixed batch": lambda: attention_with_kvcache(mixed, pool, pool, lengths, **paged),
        "flash_attn_with_kvcache": lambda: flash_attn_with_kvcache(
            one, plain_k, plain_v, new, new, None, None, lengths, **window
        ),
        "rope": lambda: apply_rope(plain_q, plain_k, table, table),
    }


def compare(stub):
    """Each launch of a plan recorded at another length is followed by Triton's own, on the same tensors."""
    launches, kernels = [], {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))
    def note(config, function, params):
        name, sizes = kernels.get(function, (None, ()))
        launches.append(
            (name, ctypes.string_at(config, 28), [ctypes.string_at(params[i], n) for i, n in enumerate(sizes)])
        )

    def own_way(kernel, options, descriptors, blocks, *args):
        options = dict(options)
        args = [
            x if like is None else dataclasses.replace(like, **x._asdict())
            for like, x in zip(descriptors, args, strict=True)
        ]
        kernel[blocks if isinstance(blocks, tuple) else (blocks,)](*args, enable_fp_fusion=True, **options)
        for compiled in kernel.device_caches[0][0].values():
            header = compiled.asm["ptx"].partition(".entry")[2].partition(")")[0]
            found = re.findall(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^\[\n]*(?:\[(\d+)\])?", header)
            kernels[compiled.function] = compiled.hash, [int(bits) // 8 * int(count or 1) for bits, count in found]

    def twice(kernel, blocks, *args, **options):
        launching.launch(kernel, blocks, *args, **options)
        descriptors = [x if hasattr(x, "block_shape") else None for x in args]
        args = [x if like is None else launching._passed(x) for like, x in zip(descriptors, args, strict=True)]
        recording.step(own_way, kernel, list(options.items()), descriptors, blocks, *args)

    ctypes.c_void_p.in_dll(stub, "on_launch").value = ctypes.cast(note, ctypes.c_void_p).value
    for module in ("common.arguments", "common.decoding", "triton.launch", "triton.cache_launch", "hopper.launch"):
        importlib.import_module(f"granite_swa_kernels.backends.{module}").launch = twice
    for first, second in zip(calls(150).values(), calls(171).values(), strict=True):
        first()
        launches.clear()
        with mock.patch.object(recording, "record", side_effect=AssertionError("planned again")):
            second()
        assert launches[0][2]
        assert launches[::2] == launches[1::2]
    print("same")


def time():
    for name, call in calls(16).items():
        first = timeit.timeit(call, number=1)  # With an empty TRITON_CACHE_DIR, that is the time to compile.
        later = min(timeit.repeat(call, number=200, repeat=25)) / 200
        print(f"{first:5.1f} s, then {later * 1e6:5.1f} us  {name}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stub = install(folder)
        time() if "--time" in sys.argv else compare(stub)
