"""Times the host's part of a replayed step, and whole calls of `generate`: `python -m bench.replay`.

It needs a CUDA device. Without a GPU, `scripts/simulate --dry python -m bench.replay` gives the first part. Its
model has the default config's 24 layers and one narrow head, and a replay is skipped, so the host never waits for one.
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
from granite_swa_kernels.cli.machine import simulated
from granite_swa_kernels.hf.generation import graph

from .step import stock_model

STEPS, PROMPT_TOKENS = 500, 256


def host_microseconds(model: Any, batch: int, steps: int = STEPS, prompt: int = PROMPT_TOKENS) -> dict[str, float]:
    """Medians over the replayed steps of one call. A GPU would idle only before the launch."""
    ends: list[float] = []
    launches: list[float] = []
    logits = torch.zeros(batch, 1, model.config.vocab_size, dtype=model.dtype, device=model.device)
    call = graph.Graph.__call__

    def without_the_replay(self: graph.Graph, function: Callable[[], Tensor]) -> Tensor:
        if not self.captured:
            return call(self, function)
        launches.append(time.perf_counter() - ends[-1])
        return logits.clone()

    def after_the_stop_check(*args: Any, **kwargs: Any) -> bool:
        ends.append(time.perf_counter())
        return len(ends) <= steps  # a device that computes nothing cannot say when to stop

    ids, never = torch.ones(batch, prompt, dtype=torch.long, device=model.device), model.config.vocab_size
    with (
        mock.patch.object(graph.Graph, "__call__", without_the_replay),
        mock.patch.object(model, "_has_unfinished_sequences", after_the_stop_check),
    ):
        model.generate(ids, max_new_tokens=steps, eos_token_id=never, pad_token_id=0)
    if not launches:
        raise RuntimeError(f"the step was {hf.decode_path(model)}")
    whole = statistics.median(b - a for a, b in itertools.pairwise(ends[-len(launches) - 1 :]))
    return {"A step": 1e6 * whole, "Before the launch": 1e6 * statistics.median(launches)}


def call_milliseconds(model: Any, batch: int, prompt: int, new: int, repeats: int = 3) -> list[float]:
    """With replay and without."""
    ids = torch.ones(batch, prompt, dtype=torch.long, device=model.device)
    times = []

    def call() -> None:
        model.generate(ids, attention_mask=ids, max_new_tokens=new, eos_token_id=None).cpu()

    for replays in (True, False):
        hf.enable(model, replay=replays)
        runs = timeit.repeat(call, number=1, repeat=1 + repeats)
        times.append(1e3 * statistics.median(runs[1:]))
    return times


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("bench.replay needs a CUDA device: run it under scripts/simulate --dry")
    print(f"Microseconds of the host, torch {torch.__version__}, transformers {transformers.__version__}")
    model = hf.enable(stock_model("cuda"))
    for batch in (1, 8):
        runs = [host_microseconds(model, batch) for _ in range(5)]
        print(f"Batch {batch}", *(f"{name} {min(run[name] for run in runs):,.0f}" for name in runs[0]), sep=" | ")
    if not simulated():
        print(f"Milliseconds of a call after 4,096 tokens, default config, {torch.cuda.get_device_name()}")
        with torch.device("cuda"):
            model = transformers.AutoModelForCausalLM.from_config(transformers.GraniteSWAConfig(), dtype=torch.bfloat16)
        for batch, new in itertools.product((1, 8), (2, 4, 8, 12, 32, 256)):
            ours, without = call_milliseconds(model.eval(), batch, 4096, new)
            print(f"Batch {batch} | {new} new tokens | {ours:,.1f} | without replay {without:,.1f}")


if __name__ == "__main__":
    main()
