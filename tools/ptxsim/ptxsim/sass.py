"""How often each SASS instruction of a launch would issue, worked out from how often its PTX ran."""

import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import networkx
import triton


class SassInstruction(NamedTuple):
    address: int
    text: str
    ptx_line: int
    executed: int  # by one warp each time


def loops(cubin: bytes, executed: dict[int, int]) -> list[list[SassInstruction]]:
    """The outermost loops, busiest first. In a warp-specialised kernel each warpgroup has its own.

    ptxas moves instructions between basic blocks, so a block takes the median count of the PTX lines that it came from.
    """
    blocks = dict(_blocks(cubin))
    flow = networkx.DiGraph()
    for name, following in zip(blocks, [*list(blocks)[1:], None], strict=True):
        last = blocks[name][-1].text if blocks[name] else ""
        if "BSSY" not in last:
            flow.add_edges_from((name, target) for target in re.findall(r"\.L_x_\d+", last) if target in blocks)
        if following and not re.match(r"BRA `|BRX|EXIT|RET", last):
            flow.add_edge(name, following)
    found = []
    for names in networkx.strongly_connected_components(flow):
        loop = []
        for name in names:
            block, repeats = blocks[name], flow.has_edge(name, name)
            retries = repeats and len(block) == 2 and "TRYWAIT" in block[0].text  # only while a barrier is not ready
            if (len(names) > 1 or repeats) and block and not retries:
                count = statistics.median_low(executed.get(x.ptx_line, 0) for x in block)
                loop += [x._replace(executed=count) for x in block]
        found += [sorted(loop)] if loop else []
    return sorted(found, key=lambda loop: -sum(x.executed for x in loop))


def _blocks(cubin: bytes) -> Iterator[tuple[str, list[SassInstruction]]]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--print-line-info-ptx", file.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    name, block, ptx_line = "entry", [], 0
    for line in listing.splitlines():
        if found := re.search(r"//## File .* line (\d+)", line):
            ptx_line = int(found[1])
        elif found := re.match(r"(\.L_x_\d+):", line):
            yield name, block
            name, block = found[1], []
        elif found := re.match(r"\s+/\*([0-9a-f]+)\*/\s+(.*?)\s*;", line):
            block.append(SassInstruction(int(found[1], 16), found[2], ptx_line, 0))
            if re.search(r"\b(BRA|BRXU?|EXIT|RET)\b", found[2]):
                yield name, block
                name, block = f"after {found[1]}", []
    yield name, block
