"""Programmatic dependent launch: from sm_90, a kernel may start while those before it in the stream still run.

A kernel lets the next one start before it waits itself, so an early start overlaps a whole chain of such kernels and
the one ahead of the chain. Each therefore keeps two rules. Before `wait`, it stores nothing and loads only weights that
none of those write. And every block waits, so that a kernel's end implies the end of all before it.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from .. import device


def options(wanted: bool = True) -> dict[str, bool]:
    """The keywords of `launch`, for a kernel that passes its `EARLY` to `wait`."""
    early = wanted and device.dependent_launch()
    return {"EARLY": early, "launch_pdl": early}


@triton.jit
def wait(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
