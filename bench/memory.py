"""Peak memory on either device."""

import itertools

from torch.profiler import ProfilerActivity, profile

from . import timing
from .timing import Fields, Run


def peak(run: Run, device: str) -> Fields:
    """As `timing.peak_memory`. The CPU's allocator keeps no statistics, but it tells the profiler of every tensor."""
    if device != "cpu":
        return timing.peak_memory(run, device)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return {"peak_mb": round(max(held, default=0) / 1e6, 1)}
