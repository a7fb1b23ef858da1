"""What ptxas makes of a kernel."""

import re
import struct
import subprocess
import tempfile
from pathlib import Path

from .errors import LaunchError


def assemble(ptxas: str, ptx: str, kernel: str, capability: int) -> tuple[bytes, str]:
    """The cubin of one kernel, and what ptxas had to say."""
    suffix = re.search(r"\.target\s+sm_\d+([af]?)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        command = [ptxas, "-v", f"-arch=sm_{capability}{suffix}", "-e", kernel, source, "-o", cubin]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        if result.returncode:
            raise LaunchError(f"ptxas refuses {kernel}:\n{result.stderr}")
        return cubin.read_bytes(), result.stdout + result.stderr


def cubin_resources(cubin: bytes, kernel: str) -> tuple[int, int]:
    """Registers per thread, and 4-byte words of stack (what Triton calls n_spills), from a cubin's .nv.info."""
    (table,) = struct.unpack_from("<Q", cubin, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", cubin, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", cubin, table + i * entry_size) for i in range(count)]

    def string(section: bytes, offset: int) -> str:
        return section[offset : section.index(b"\0", offset)].decode()

    contents = [cubin[offset : offset + size] for _, offset, size in headers]
    sections = {string(contents[names_index], header[0]): data for header, data in zip(headers, contents, strict=False)}
    symbols = [string(sections[".strtab"], name) for (name,) in struct.iter_unpack("<I20x", sections[".symtab"])]
    register_count, frame_size, stack_size, sized_format = 0x2F, 0x11, 0x12, 4
    info, at, values = sections[".nv.info"], 0, {}
    while at < len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        if form == sized_format and attribute in (register_count, frame_size, stack_size):
            symbol, value = struct.unpack_from("<II", info, at + 4)
            if symbols[symbol] == kernel:
                values[attribute] = value
        at += 4 + (size if form == sized_format else 0)
    return values[register_count], values.get(stack_size, values.get(frame_size, 0)) // 4
