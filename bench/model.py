"""Measures a whole GraniteSWA model with random weights: a training step, and prefill and decode in `generate`."""

import itertools
import time
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from granite_swa_kernels import oracle

from . import timing
from .attention import built
from .cases import Case, Model, Unsupported
from .check import verdict
from .implementations import IMPLEMENTATIONS, Implementation
from .timing import Fields, Run

CHECKED_TOKENS = 192  # More than a window. Their logits do not depend on what follows, so the references stay short.
CHECKED_STEPS = 4
STEPS_PER_ROUND = 6


class ModelWork:
    """One case's tokens, and the measurements on them. Each row builds the same weights afresh."""

    def __init__(self, case: Case) -> None:
        if not case.model.mlp or case.layout != "dense":
            raise Unsupported("whole-model rows need a dense model and a dense batch")
        if case.length <= CHECKED_STEPS:
            raise Unsupported(f"whole-model rows need more than {CHECKED_STEPS} tokens")
        self.case = case
        torch.manual_seed(0)
        self.tokens = torch.randint(case.model.vocabulary, case.shape, device=case.device)

    def warm(self, implementation: Implementation, pass_: str) -> None:
        """Compiles the same attention calls with a model small enough to share the device."""
        small = replace(self.case.model, layers=2, full_layers=1, mlp=256, vocabulary=256)
        model = self._model(implementation, pass_, small)
        tokens = self.tokens % small.vocabulary
        if pass_ == "train":
            _training_step(model, tokens)
        else:
            _generate(model, tokens, 2 if pass_ == "decode" else 1)

    def measure(self, implementation: Implementation, pass_: str, rounds: int) -> Fields:
        device, (exact, plain) = self.case.device, self._references
        model = self._model(implementation, pass_)
        logits = self._logits(model, pass_)
        rows = slice(-1 - CHECKED_STEPS, None) if pass_ == "decode" else slice(None)
        ours, theirs = ((x - exact[rows]).abs() for x in (logits, plain[rows]))
        largest, rms = (ours.max().item(), 2 * theirs.max().item()), (_rms(ours), 2 * _rms(theirs))
        fields = verdict({"logits": oracle.Error(*largest, *rms)})
        if pass_ == "decode":
            stamps: list[float] = []

            def stamp(tokens: Tensor, scores: Tensor) -> Tensor:
                timing.synchronize(device)
                stamps.append(time.perf_counter())
                return scores

            steps = 3 + STEPS_PER_ROUND * rounds
            fields |= timing.peak_memory(lambda: _generate(model, self.tokens, 2), device)
            _generate(model, self.tokens, steps, logits_processor=[stamp])
            return fields | timing.summary([stop - start for start, stop in itertools.pairwise(stamps[2:])])
        run = _training_step(model, self.tokens) if pass_ == "train" else lambda: _generate(model, self.tokens, 1)
        return fields | timing.peak_memory(run, device) | timing.wall_time(run, device, rounds)

    @cached_property
    def _references(self) -> tuple[Tensor, Tensor]:
        """The stock model's logits for the checked tokens, in a wider dtype and in the case's own."""
        model = self._model(IMPLEMENTATIONS["transformers"], "prefill")
        tokens = self.tokens[:1, :CHECKED_TOKENS]
        with torch.no_grad():
            plain = model(tokens).logits[0]
            wider = torch.float64 if self.case.dtype == torch.float32 else torch.float32
            return model.to(wider)(tokens).logits[0], plain

    def _logits(self, model: Any, pass_: str) -> Any:
        """The logits of the checked tokens, through the attention calls that the pass makes."""
        tokens = self.tokens[:, :CHECKED_TOKENS]
        if pass_ == "decode":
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
            kept = torch.arange(tokens.shape[1], device=self.case.device)
            return model(self.tokens, use_cache=pass_ == "prefill", logits_to_keep=kept).logits[0].detach()

    def _model(self, implementation: Implementation, pass_: str, shape: Model | None = None) -> Any:
        """`auto` is the stock model after `enable`. Another implementation replaces only the attention function."""
        import transformers

        case, shape = self.case, shape or self.case.model
        if pass_ == "decode" and not implementation.decodes:
            raise Unsupported("it is set up for as many queries as keys")
        if implementation.role == "bare":
            raise Unsupported("the model needs its sinks")
        name = "eager"
        if implementation.name not in ("auto", "transformers"):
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
        if implementation.name == "auto":
            from granite_swa_kernels import hf

            hf.enable(model)
        return model.train(pass_ == "train")


def _training_step(model: Any, tokens: Tensor) -> Run:
    # With no learning rate, the optimiser does all its work and every step sees the same weights.
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> None:
        model(tokens, labels=tokens, use_cache=False).loss.backward()
        optimiser.step()
        optimiser.zero_grad()

    step()  # Allocates the optimiser's state.
    return step


def _generate(model: Any, tokens: Tensor, steps: int, **options: Any) -> Any:
    return model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=steps, **options)


def _rms(errors: Tensor) -> float:
    return errors.square().mean().sqrt().item()
