"""`python -m bench.rollouts` compares the log-probabilities of sampled tokens with those of the training pass."""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from granite_swa_kernels import enable

from . import machine, trained
from .__main__ import positive
from .finetune import examples
from .results import print_figures


def gaps(model: Any, prompts: Any, new_tokens: int) -> Tensor:
    """For each sampled token of a left-padded batch, how far apart the two log-probabilities are."""
    torch.manual_seed(0)
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": new_tokens, "max_new_tokens": new_tokens}
    rollout = model.eval().generate(**prompts, **sampling, return_dict_in_generate=True, output_logits=True)
    mask = torch.nn.functional.pad(prompts.attention_mask, (0, new_tokens - 1), value=1)
    inputs = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0), "use_cache": False}
    training = model.train()(rollout.sequences[:, :-1], **inputs, logits_to_keep=new_tokens).logits.detach()
    sampled = rollout.sequences[:, -new_tokens:, None]
    first, second = (x.double().log_softmax(2).gather(2, sampled) for x in (torch.stack(rollout.logits, 1), training))
    return (first - second).abs()


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.rollouts", description=__doc__)
    for name, default in (("batch", 2), ("tokens", 160), ("new-tokens", 32)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also save the figures as JSON")
    args = parser.parse_args(arguments)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    figures: dict[str, Any] = {"command": shlex.join(["python", "-m", "bench.rollouts", *arguments])}
    figures |= {"weights": trained.SOURCE, "dtype": "bfloat16", **machine.describe(device)}
    with tempfile.TemporaryDirectory() as scratch:
        trained.save_as_granite_swa(trained.download(), folder := Path(scratch))
        tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, attn_implementation="eager")
        torch.manual_seed(0)
        for layer in model.model.layers:
            torch.nn.init.normal_(layer.self_attn.sinks)
        prompts = tokenizer.pad(examples(tokenizer, args.batch, args.tokens), return_tensors="pt").to(device)
        model.to(device)
        for name, invariant in (("transformers_eager", None), ("default", False), ("batch_invariant", True)):
            gap = gaps(
                model if invariant is None else enable(model, batch_invariant=invariant), prompts, args.new_tokens
            )
            figures[name] = {"mean": gap.mean().item(), "largest": gap.max().item(), "equal": (gap == 0).sum().item()}
    print_figures(figures, args.output)


if __name__ == "__main__":
    main(sys.argv[1:])
