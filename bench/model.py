"""Measures a whole GraniteSWA model with random weights: a training step, and prefill and decode in `generate`."""

import itertools
import os
import time
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from . import memory, timing
from .attention import built
from .cases import Case, Model, Unsupported
from .check import against, verdict
from .implementations import IMPLEMENTATIONS, Implementation
from .timing import Fields, Run

CHECKED_TOKENS = 192  # More than a window. Their logits do not depend on what follows, so the references stay short.
CHECKED_STEPS = 10  # enough for the last few to be replayed
SETTLING_STEPS = 6  # until a graph is captured
STEPS_PER_ROUND = 6
CACHE_ROOM = 256
ENABLED = ("auto", "no-replay", "static-cache", "compiled")
STOCK_MODELS = (*ENABLED, "by-name", "transformers")  # Any other implementation replaces the attention function.


class ModelWork:
    """One case's tokens, and the measurements on them. Each row builds the same weights afresh."""

    def __init__(self, case: Case) -> None:
        if not case.model.mlp:
            raise Unsupported("whole-model rows need a dense model")
        if case.length <= CHECKED_STEPS:
            raise Unsupported(f"whole-model rows need more than {CHECKED_STEPS} tokens")
        self.case = case
        torch.manual_seed(0)
        self.tokens = torch.randint(case.model.vocabulary, case.shape, device=case.device)
        self.inputs = _batch_inputs(case)
        # Padding or another document lies before the last one, so a leak shows in its logits.
        last = case.documents[0 if case.layout == "dense" else -1][:CHECKED_TOKENS]
        self.row, start = divmod(last.start, case.shape[1])
        self.checked = torch.arange(start, start + len(last), device=case.device)

    def warm(self, implementation: Implementation, pass_: str) -> None:
        """Compiles the same attention calls with a model small enough to share the device."""
        small = replace(self.case.model, layers=2, full_layers=1, mlp=256, vocabulary=256)
        model = self._model(implementation, pass_, small)
        tokens = self.tokens % small.vocabulary
        if pass_ == "train":
            training_step(model, tokens, self.inputs)
        else:
            _generate(model, tokens, 2 if pass_ == "decode" else 1)

    def checked_model(self, implementation: Implementation, pass_: str) -> tuple[Any, Fields]:
        """The row's model, and the verdict on its logits."""
        exact, plain = self._references
        if implementation.name == "transformers" and self.case.device == "cpu":
            _require_room_for_scores(self.case, pass_)
        model = self._model(implementation, pass_)
        logits = self._logits(model, pass_)
        rows = slice(-1 - CHECKED_STEPS, None) if pass_ == "decode" else slice(None)
        return model, verdict({"logits": against(logits, plain[rows], exact[rows])})

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        device, (model, fields) = self.case.device, self.checked_model(implementation, pass_)
        if pass_ == "decode":
            stamps: list[float] = []

            def stamp(tokens: Tensor, scores: Tensor) -> Tensor:
                stamps.append(time.perf_counter())  # the loop's stop check waits for the device
                return scores

            steps = 1 + SETTLING_STEPS + STEPS_PER_ROUND * rounds
            fields |= memory.peak(lambda: _generate(model, self.tokens, 2), device)
            _generate(model, self.tokens, steps, logits_processor=[stamp])
            seconds = [stop - start for start, stop in itertools.pairwise(stamps[SETTLING_STEPS:])]
            return fields | timing.summary(seconds)
        prefill: Run = partial(_generate, model, self.tokens, 1)
        run = training_step(model, self.tokens, self.inputs) if pass_ == "train" else prefill
        return fields | memory.peak(run, device) | timing.wall_time(run, device, rounds)

    def stock_logits(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The stock model's logits for one text, in a wider dtype and in the case's own."""
        model = self._model(IMPLEMENTATIONS["transformers"], "train").eval()
        with torch.no_grad():
            plain = model(tokens[None]).logits[0]
            wider = torch.float64 if self.case.dtype == torch.float32 else torch.float32
            return model.to(wider)(tokens[None]).logits[0], plain

    @cached_property
    def _references(self) -> tuple[Tensor, Tensor]:
        return self.stock_logits(self.tokens[self.row, self.checked])

    def _logits(self, model: Any, pass_: str) -> Any:
        """The logits of the checked tokens, through the attention calls that the pass makes."""
        if pass_ == "decode":
            tokens = self.tokens[:, :CHECKED_TOKENS]
            forced = [*tokens[0].tolist(), 0]
            generated = _generate(
                model,
                tokens[:, :-CHECKED_STEPS],
                CHECKED_STEPS + 1,
                prefix_allowed_tokens_fn=lambda row, so_far: [forced[len(so_far)]],
                output_logits=True,
                return_dict_in_generate=True,
            )
            return torch.stack(generated.logits)[:, 0]
        with torch.set_grad_enabled(pass_ == "train"):
            output = model(self.tokens, use_cache=pass_ == "prefill", logits_to_keep=self.checked, **self.inputs)
            return output.logits[self.row].detach()

    def _model(self, implementation: Implementation, pass_: str, shape: Model | None = None) -> Any:
        import transformers

        from granite_swa_kernels import hf

        case, shape = self.case, shape or self.case.model
        if pass_ == "decode" and not implementation.decodes:
            raise Unsupported("it is set up for as many queries as keys")
        if implementation.role == "bare":
            raise Unsupported("the model needs its sinks")
        if case.layout != "dense" and (pass_ != "train" or implementation.name not in STOCK_MODELS):
            raise Unsupported("only the training rows of ours and transformers take a padded or packed batch")
        name = hf.NAME if implementation.name == "by-name" else "eager"
        if implementation.name not in STOCK_MODELS:
            layers = {window: built(implementation, case, window) for window in set(case.windows)}

            def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any) -> tuple[Tensor, None]:
                q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
                return layers[options["sliding_window"]](q, k, v, options["s_aux"]), None

            transformers.AttentionInterface.register(name := "benchmarked", attend)
        config = transformers.AutoConfig.for_model(
            "granite_swa",
            vocab_size=shape.vocabulary,
            hidden_size=shape.heads * shape.dim,
            intermediate_size=shape.mlp,
            num_hidden_layers=shape.layers,
            num_attention_heads=shape.heads,
            num_key_value_heads=shape.kv_heads,
            layer_types=["sliding_attention" if window else "full_attention" for window in shape.windows(case.window)],
            sliding_window=case.window or 2 * case.length,
            attention_multiplier=case.scale,
            max_position_embeddings=2**20,
            bos_token_id=None,
            eos_token_id=None,
        )
        torch.manual_seed(0)
        with torch.device(case.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=case.dtype, attn_implementation=name)
        for layer in model.model.layers:
            layer.self_attn.sinks.data.copy_(case.sinks())
        if implementation.name in ENABLED:
            hf.enable(model, replay=implementation.name != "no-replay")
        if implementation.name == "static-cache":
            model.generation_config.update(cache_implementation="static", disable_compile=True)
        if implementation.name == "compiled":
            torch.compiler.reset()
            if pass_ == "decode":
                step = transformers.CompileConfig(fullgraph=True)
                vars(step)["_compile_all_devices"] = True
                # One length of cache, so that the check and the timing run one graph.
                settings = {"compile_config": step, "max_cache_len": case.length + CACHE_ROOM}
                model.generation_config.update(cache_implementation="static", **settings)
            else:
                model.compile(fullgraph=True)
        return model.train(pass_ == "train")


def _batch_inputs(case: Case) -> dict[str, Tensor]:
    """What tells a model of the batch's padding or packing."""
    if case.layout == "dense":
        return {}
    positions = torch.zeros(case.shape, dtype=torch.long)
    for document in case.documents:
        positions.view(-1)[document.start : document.stop] = torch.arange(len(document))
    padding = {"attention_mask": case.key_mask()} if case.layout == "padded" else {}
    return {"position_ids": positions.to(case.device), **padding}


def _require_room_for_scores(case: Case, pass_: str) -> None:
    """A host that runs out of memory ends the process. Eager attention keeps two sets of scores for each backward."""
    rows, tokens = case.shape
    copies = 3 + (2 * case.model.layers if pass_ == "train" else 0)
    needed = copies * rows * case.model.heads * tokens**2 * case.dtype.itemsize
    if needed > 0.75 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
        raise Unsupported(f"its scores would take about {needed / 1e9:.0f} GB of host memory")


def training_step(model: Any, tokens: Tensor, inputs: dict[str, Tensor]) -> Run:
    # With no learning rate, the optimiser does all its work and every step sees the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False, **inputs).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    step()  # Allocates the optimiser's state.
    return step


def _generate(model: Any, tokens: Tensor, steps: int, **options: Any) -> Any:
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=steps, **options)
