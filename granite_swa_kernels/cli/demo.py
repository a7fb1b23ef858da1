"""The `demo` command: one model, run with the fused attention and with transformers' eager attention."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..hf import NAME, decode_path, enable
from .backend_log import BackendLog, Use
from .machine import NOT_TIMED, default_device, describe_device, simulated
from .random_model import random_model

DEFAULT_PROMPT = "Sliding-window attention is faster than full attention because"
Result = TypeVar("Result")


class Run(NamedTuple):
    loss: float
    logits: Tensor
    gradients: dict[str, Tensor]
    train_seconds: float
    new_tokens: list[int]
    generate_seconds: float


def run(checkpoint: str | None, prompt: str | None, tokens: int | None, new_tokens: int) -> int:
    from safetensors import SafetensorError
    from transformers import AutoModelForCausalLM, AutoTokenizer  # after `hf`, which names the release that it needs

    device = default_device()
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    torch.manual_seed(0)
    tokenizer: Any = None
    if checkpoint is None:
        model = enable(random_model())
        tokens = tokens or (4096 if device.type == "cuda" else 1024)
    else:
        try:
            model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=dtype, attn_implementation="eager")
            tokenizer = AutoTokenizer.from_pretrained(checkpoint) if tokens is None else None
            enable(model)
        except (OSError, ValueError, SafetensorError) as error:
            sys.exit(f"granite-swa demo: cannot load --model {checkpoint}: {error}")
    # In evaluation mode there is no dropout, so the two runs compute the same function.
    model = model.to(device, dtype).eval()
    if tokens is None:
        ids = tokenizer(DEFAULT_PROMPT if prompt is None else prompt, return_tensors="pt").input_ids
        if ids.shape[1] < 2:
            sys.exit(f"granite-swa demo: --prompt must have at least 2 tokens to train on, got {ids.shape[1]}")
    else:
        ids = torch.randint(model.config.vocab_size, (1, tokens))
    ids = ids.to(device)

    _row("model", f"{checkpoint or 'random weights'}: {_describe(model)}")
    _row("device", f"{describe_device(device)}, {str(dtype).removeprefix('torch.')}")
    _row("work", f"a training step (forward, loss, backward) on {ids.shape[1]} tokens, then {new_tokens} new tokens")

    # On a CPU nothing compiles and `auto` has one choice, so a short warm-up is enough.
    warm_up = (ids, new_tokens) if device.type == "cuda" else (ids[:, :8], 2)
    uses: list[Use] = []
    enable(model, replay=False)  # a graph cannot be watched
    with BackendLog(uses.append):
        _train(model, warm_up[0])
        _generate(model, *warm_up)
    for windowed in dict.fromkeys(use.windowed for use in uses):
        passes = {use.which.replace("kvcache", "decode"): use.backend for use in uses if use.windowed == windowed}
        _row("backend", f"{'window' if windowed else 'full'} layers: " + ", ".join(map(" ".join, passes.items())))

    fused = _measure(enable(model, replay=True), ids, new_tokens)
    _row("decode step", path := decode_path(model))
    unreplayed = None
    if "not replayed" not in path:
        enable(model, replay=False)
        unreplayed = _timed(lambda: _generate(model, ids, new_tokens), device)[1]
    model.set_attn_implementation("eager")
    _train(model, warm_up[0])
    _generate(model, *warm_up)
    stock = _measure(model, ids, new_tokens)
    _report(fused, stock, unreplayed)
    if tokenizer is not None:
        print()
        _row(NAME, repr(tokenizer.decode(fused.new_tokens)))
        _row("stock eager", repr(tokenizer.decode(stock.new_tokens)))
    return 0


def _describe(model: Any) -> str:
    config = model.config
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return (
        f"{config.num_hidden_layers} layers, {heads}/{getattr(config, 'num_key_value_heads', heads)} heads, "
        f"head dim {head_dim}, window {getattr(config, 'sliding_window', None)}, "
        f"{model.num_parameters() / 1e6:.0f}M parameters"
    )


def _train(model: Any, ids: Tensor) -> Any:
    model.zero_grad()
    output = model(input_ids=ids, labels=ids, use_cache=False)
    output.loss.backward()
    return output


def _generate(model: Any, ids: Tensor, count: int) -> list[int]:
    # With no end-of-text token, both runs take the same number of steps.
    sequences = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, eos_token_id=None
    )
    return list(sequences[0, ids.shape[1] :].tolist())


def _measure(model: Any, ids: Tensor, new_tokens: int) -> Run:
    output, train_seconds = _timed(lambda: _train(model, ids), ids.device)
    # A second copy of every gradient might not fit beside a large model.
    gradients = {
        name: parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None and ("attn" in name or parameter.ndim == 1)
    }
    model.zero_grad()
    generated, generate_seconds = _timed(lambda: _generate(model, ids, new_tokens), ids.device)
    return Run(output.loss.item(), output.logits.detach(), gradients, train_seconds, generated, generate_seconds)


def _timed(work: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result and the median seconds: of five runs on a GPU, of one elsewhere."""
    synchronize = torch.get_device_module(device).synchronize
    seconds = []
    for _ in range(5 if device.type == "cuda" and not simulated() else 1):
        synchronize()
        start = time.perf_counter()
        result = work()
        synchronize()
        seconds.append(time.perf_counter() - start)
    return result, statistics.median(seconds)


def _report(fused: Run, stock: Run, unreplayed: float | None) -> None:
    _row("\n" + " " * 20, f"{NAME:>12}{'stock eager':>14}{'speed-up':>11}")
    for label, ours, theirs in (
        ("training step", fused.train_seconds, stock.train_seconds),
        ("generation", fused.generate_seconds, stock.generate_seconds),
        ("  without replay", unreplayed, stock.generate_seconds),
    ):
        if ours is not None:
            times = f"{ours * 1e3:9.1f} ms{theirs * 1e3:11.1f} ms{theirs / ours:10.2f}x"
            _row(label, NOT_TIMED if simulated() else times)
    _row("loss", f"{fused.loss:12.6f}{stock.loss:14.6f}")

    print("\ndifference from stock eager (norm of the difference over the norm of eager's values)")
    _row("logits", _difference([(fused.logits, stock.logits)]))
    pairs = {name: (fused.gradients[name], theirs) for name, theirs in stock.gradients.items()}
    _row("gradients", f"{_difference(list(pairs.values()))} (attention and norm weights)")
    if sinks := [pair for name, pair in pairs.items() if name.endswith("sinks")]:
        _row("sink gradients", _difference(sinks))
    equal = sum(ours == theirs for ours, theirs in zip(fused.new_tokens, stock.new_tokens, strict=True))
    _row("generated tokens", f"{equal} of {len(stock.new_tokens)} equal")


def _difference(pairs: list[tuple[Tensor, Tensor]]) -> str:
    error = torch.stack([(ours.float() - theirs.float()).norm() for ours, theirs in pairs]).norm()
    size = torch.stack([theirs.float().norm() for _, theirs in pairs]).norm()
    return f"{(error / size).item():.1e}" if error else "0"


def _row(label: str, text: str) -> None:
    print(f"{label:<20}{text}", flush=True)
