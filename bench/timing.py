"""The clocks. Each returns a row's timing fields, in microseconds."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

Run = Callable[[], object]
Fields = dict[str, Any]

BURST_SECONDS = 0.012
MOST_CALLS = 8
LEAST_REST_SECONDS, MOST_REST_SECONDS = 0.015, 0.1
CYCLES_PER_SECOND = 2e9  # No less than a GPU's clock rate, or nearly: a slower clock only lengthens the rest.
MOST_HOST_CALLS, HOST_SECONDS = 20, 0.02
TIMES = {"us", "low", "high", "python_us"}


def summary(seconds: Sequence[float]) -> Fields:
    """The median and the quartiles."""
    quartiles = statistics.quantiles(seconds, method="inclusive") if len(seconds) > 1 else [seconds[0]] * 3
    low, median, high = (float(f"{1e6 * value:.4g}") for value in quartiles)
    return {"us": median, "low": low, "high": high, "samples": len(seconds)}


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def once(run: Run, device: str) -> float:
    """Wall-clock seconds from an idle device to an idle device."""
    synchronize(device)
    start = time.perf_counter()
    run()
    synchronize(device)
    return time.perf_counter() - start


def wall_time(run: Run, device: str, rounds: int) -> Fields:
    """Host and device together, after one call to warm up. Short calls are repeated more."""
    calls = max(1, min(MOST_CALLS, int(0.2 / once(run, device))))
    return summary([once(run, device) for _ in range(rounds * calls)])


def divided(fields: Fields, layers: int) -> Fields:
    """The times of one layer, from those of a call that ran several."""
    return fields | {name: round(fields[name] / layers, 2) for name in fields.keys() & TIMES}


def untimed(fields: Fields) -> Fields:
    """What remains true of a row that ran on a simulated device."""
    kept = {name: value for name, value in fields.items() if name not in {*TIMES, "samples", "host_bound"}}
    return {"note": "checked on a simulated device, and not timed"} | kept


def host_time(run: Run, device: str, rounds: int) -> Fields:
    """The time until a call returns, without waiting for the device."""
    return summary(_back_to_back(run, device, 1 + 3 * rounds, wait=False)[1:])


def python_time(run: Run, device: str, rounds: int) -> Fields:
    """What a loop in Python gets: calls back to back, then one wait. The slower of host and device decides it."""
    return {} if device == "cpu" else {"python_us": summary(_back_to_back(run, device, rounds, wait=True))["us"]}


def _back_to_back(run: Run, device: str, samples: int, wait: bool) -> list[float]:
    calls, seconds = max(1, min(MOST_HOST_CALLS, int(HOST_SECONDS / once(run, device)))), []
    for _ in range(samples):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        if wait:
            synchronize(device)
        seconds.append((time.perf_counter() - start) / calls)
    return seconds


def device_time(run: Run, device: str, rounds: int) -> Fields:
    """The device's time for one call, with a cold L2 cache and no waiting for the host.

    Each round queues a short burst of calls behind a kernel that only spins. The spin lets the host get ahead, and
    gives every implementation the same rest from the power limit. `host_bound` is set if the host did not get ahead.
    """
    if device == "cpu":
        return wall_time(run, device, rounds)
    evictor = torch.empty(2 * torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.uint8, device=device)
    trial, host_seconds, _ = _burst(run, evictor, calls=1, rest=0)
    calls = max(1, min(MOST_CALLS, int(BURST_SECONDS / trial[0])))
    rest = min(MOST_REST_SECONDS, max(LEAST_REST_SECONDS, calls * trial[0], 2 * calls * host_seconds))
    samples: list[float] = []
    host_bound = False
    for _ in range(rounds):
        seconds, _, ahead = _burst(run, evictor, calls, rest)
        if not ahead and not host_bound:
            seconds, _, ahead = _burst(run, evictor, calls, 3 * rest)
        samples += seconds
        host_bound |= not ahead
    return summary(samples) | ({"host_bound": True} if host_bound else {})


def _burst(run: Run, evictor: torch.Tensor, calls: int, rest: float) -> tuple[list[float], float, bool]:
    """Each call's device seconds, the host's seconds for all, and whether all were queued before the rest ended."""
    rested, *events = (torch.cuda.Event(enable_timing=True) for _ in range(1 + 2 * calls))
    pairs = list(zip(events[::2], events[1::2], strict=True))
    stream = torch.cuda.current_stream()  # Another stream may be holding SMs, so the whole device is not waited for.
    stream.synchronize()
    began = time.perf_counter()
    torch.cuda._sleep(int(rest * CYCLES_PER_SECOND))
    rested.record()
    for start, end in pairs:
        evictor.zero_()
        start.record()
        run()
        end.record()
    host_seconds, ahead = time.perf_counter() - began, not rested.query()
    stream.synchronize()
    return [start.elapsed_time(end) / 1e3 for start, end in pairs], host_seconds, ahead


def peak_memory(run: Run, device: str) -> Fields:
    """The most device memory that a call holds at once, beyond what was allocated before it."""
    if device == "cpu":
        return {}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return {"peak_mb": round((torch.cuda.max_memory_allocated() - before) / 1e6, 1)}
