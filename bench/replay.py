"""Times the host's part of a replayed step and, on a GPU, whole calls of `generate`: `python -m bench.replay`.

For the first, a graph that does nothing stands in, and the model has the default config's 24 layers and one narrow
head, on a CPU. A GPU would idle only before the launch.
"""

import itertools
import statistics
import time
import timeit
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
import transformers
from torch import Tensor

from granite_swa_kernels import hf
from granite_swa_kernels.hf import capture, obstacles, replay

from .step import stock_model

STEPS, PROMPT_TOKENS = 500, 256


def host_microseconds(model: Any, batch: int, steps: int = STEPS) -> dict[str, float]:
    """Medians over the steps of one call, and the time that the call spent on preparing to capture."""
    ends: list[float] = []
    launches: list[float] = []
    preparing: list[float] = []
    logits = torch.zeros(batch, 1, model.config.vocab_size, dtype=model.dtype)
    goes_on, prepare = model._has_unfinished_sequences, replay.Replay._prepare

    class Graph:
        captured = True

        def __init__(self, *unused: Any) -> None:
            pass

        def __call__(self, function: Callable[[], Tensor]) -> Tensor:
            launches.append(time.perf_counter() - ends[-1])
            return logits.clone()

    def after_the_stop_check(*args: Any, **kwargs: Any) -> Any:
        ends.append(time.perf_counter())
        return goes_on(*args, **kwargs)

    def timed_prepare(*args: Any) -> None:
        prepare(*args)
        preparing.append(time.perf_counter() - ends[-1])

    ids, never = torch.ones(batch, PROMPT_TOKENS, dtype=torch.long), model.config.vocab_size
    with (
        mock.patch.object(capture, "Graph", Graph),
        mock.patch.object(obstacles, "of_device", return_value=iter(())),
        mock.patch.object(replay.Replay, "_prepare", timed_prepare),
        mock.patch.object(model, "_has_unfinished_sequences", after_the_stop_check),
    ):
        model.generate(ids, attention_mask=ids, max_new_tokens=steps, eos_token_id=never, pad_token_id=0)
    whole = statistics.median(b - a for a, b in itertools.pairwise(ends))
    return {"A step": 1e6 * whole, "Before the launch": 1e6 * statistics.median(launches), "Once": 1e6 * sum(preparing)}


def call_milliseconds(model: Any, batch: int, prompt: int, new: int) -> list[float]:
    """With replay and without."""
    ids = torch.ones(batch, prompt, dtype=torch.long, device=model.device)
    times = []

    def call() -> None:
        model.generate(ids, attention_mask=ids, max_new_tokens=new, eos_token_id=None).cpu()

    for replays in (True, False):
        hf.enable(model, replay=replays)
        runs = timeit.repeat(call, number=1, repeat=4)
        times.append(1e3 * statistics.median(runs[1:]))
    return times


def main() -> None:
    print(f"Microseconds of the host, torch {torch.__version__}, transformers {transformers.__version__}")
    model = hf.enable(stock_model("cpu"))
    for batch in (1, 8):
        runs = [host_microseconds(model, batch) for _ in range(5)]
        print(f"Batch {batch}", *(f"{name} {min(run[name] for run in runs):,.0f}" for name in runs[0]), sep=" | ")
    if torch.cuda.is_available():
        print(f"Milliseconds of a call after 4,096 tokens, default config, {torch.cuda.get_device_name()}")
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.GraniteSWAConfig(), dtype=torch.bfloat16)
        for batch, new in itertools.product((1, 8), (2, 4, 8, 12, 32, 256)):
            ours, without = call_milliseconds(model.eval(), batch, 4096, new)
            print(f"Batch {batch} | {new} new tokens | {ours:,.1f} | without replay {without:,.1f}")


if __name__ == "__main__":
    main()
