"""Compiles every entry of one architecture's table, with no GPU, and prints each kernel's resources as a JSON line.

    python tests/backends/compile_table.py 86 [CLASS ...]

Triton itself raises if a kernel does not fit. The calls have a key mask or pages unless `--plain` or `--packed`
is given. `--hopper` leaves out the other backends.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from granite_swa_kernels import attention, attention_varlen, attention_with_kvcache
from granite_swa_kernels.backends import tables

SHARED_BYTES = {80: 166_912, 86: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


class CompileOnlyDriver:
    def __init__(self, capability):
        self.capability, self.launched = capability, []
        properties = {"max_shared_mem": SHARED_BYTES[capability], "multiprocessor_count": 1}
        self.utils = SimpleNamespace(get_device_properties=lambda index: properties, load_binary=self.load)

    def get_current_device(self):
        return 0

    def get_current_stream(self, index):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_active_torch_device(self):
        return torch.device("cpu")

    def load(self, name, cubin, shared, index):
        with tempfile.NamedTemporaryFile() as file:
            file.write(cubin)
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
            sass = (
                subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
                if self.capability == 90
                else ""
            )
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        resources = {"kernel": name, "registers": registers, "spills": stack // 4, "shared": shared}
        resources |= {"wgmma": sass.count("HGMMA"), "wgmma_waits": sass.count("WARPGROUP.DEPBAR")}
        return None, resources, registers, stack // 4, 65536 // (-(-registers // 8) * 8)

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, resources, *rest: self.launched.append(resources)


def compile_class(name, backend, masked, packed):
    work, dim, bits = name.split("/")
    dtype = torch.bfloat16 if bits == "16bit" else torch.float32
    q = torch.empty(1, 1 if work == "decode" else 256, 5, int(dim[1:]), dtype=dtype, requires_grad=True)
    k = q.new_empty(1, 256, 1, q.shape[-1])
    key_mask = torch.ones(1, 256, dtype=torch.bool) if masked else None
    options = {"window": 128 if work == "window" else None, "key_mask": key_mask, "q_offset": 0, "backend": backend}
    if packed:
        cu_q, cu_k = (torch.tensor([0, x.shape[1]], dtype=torch.int32) for x in (q, k))
        out = attention_varlen(q[0], k[0], k[0], cu_q, cu_k, torch.zeros(5), window=options["window"], backend=backend)
    else:
        out = attention(q, k, k, torch.zeros(5), **options)
    out.backward(out)
    capability = triton.runtime.driver.active.capability
    tightest = capability in (86, 90)  # for their tiles' shared memory
    as_fp8 = (capability, name) == (100, "full/d128/16bit")  # Triton pipelines it differently, and no simulator runs it
    if work != "decode" and masked and backend == "triton" and (tightest or as_fp8):  # a chunk among decodes
        paged = {"block_table": torch.zeros(2, 64, dtype=torch.int32), "cu_seqlens_q": torch.tensor([0, 1, 256])}
        pool = k.view(16, 16, 1, -1).to(torch.float8_e4m3fn if as_fp8 else dtype)
        attention_with_kvcache(q[0].detach(), pool, pool, 256, window=options["window"], backend=backend, **paged)
    if work == "decode":
        pages, mask = {"block_table": torch.zeros(1, 2, dtype=torch.int32)}, {"key_mask": key_mask}
        fp8 = [(1, k.to(torch.float8_e4m3fn), pages)] if bits == "16bit" else []
        for tokens, cache, layout in [(1, k, mask), (16, k, pages | mask), *fp8]:
            new = k[:, :tokens]
            options = {"k": new, "v": new, "num_splits": 2, "backend": backend} | (layout if masked else {})
            attention_with_kvcache(q.new_empty(1, tokens, *q.shape[2:]), cache, cache, 0, torch.zeros(5), **options)


def main(capability, *arguments):
    driver = CompileOnlyDriver(int(capability))
    triton.runtime.driver.set_active(driver)
    table = tables.shipped(driver.capability)
    for name in [x for x in arguments if not x.startswith("--")] or table:
        for backend in sorted({key.partition(".")[0] for key in table[name] if "." in key}):
            if "--hopper" in arguments and backend != "hopper":
                continue
            driver.launched.clear()
            compile_class(name, backend, not {"--plain", "--packed"} & set(arguments), "--packed" in arguments)
            for resources in driver.launched:
                print(json.dumps({"class": name, "backend": backend} | resources), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
