"""`python -m bench.finetune` trains the same weights through `Trainer` with these kernels and with stock eager."""

import argparse
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

from granite_swa_kernels import GraniteSWAForCausalLM

from . import machine, trained
from .__main__ import positive
from .results import print_figures

WEIGHT_RATE = 2e-5
SINK_RATE = 5e-2  # A sink is a logit, so it has to move by whole units.


def examples(tokenizer: Any, count: int, tokens: int) -> list[dict[str, list[int]]]:
    """Pieces of the language reference that comes with Python, the shortest three quarters of `tokens` long."""
    text = tokenizer(" ".join(" ".join(topics.values()).split())).input_ids
    if count * tokens > len(text):
        raise ValueError(f"{count} examples of {tokens} tokens need more than the text's {len(text)}")
    return [{"input_ids": text[i * tokens : (i + 1) * tokens - i % 2 * tokens // 4]} for i in range(count)]


def finetune(folder: Path, fused: bool, steps: int, batch: int, tokens: int, layers: int | None = None) -> Any:
    """One run from sinks of 0: each step's loss, the final sinks and the time. Only the last `layers` layers learn."""
    loader = GraniteSWAForCausalLM if fused else transformers.GraniteSWAForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32)
    if layers:
        model.requires_grad_(False).model.layers[-layers:].requires_grad_()
    learning = {name: x for name, x in model.named_parameters() if x.requires_grad}
    for layer in model.model.layers:
        torch.nn.init.zeros_(layer.self_attn.sinks)
    sinks = [learning.pop(name) for name in list(learning) if name.endswith("sinks")]
    groups = [{"params": learning.values(), "lr": WEIGHT_RATE}, {"params": sinks, "lr": SINK_RATE}]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = transformers.TrainingArguments(
            scratch,
            max_steps=steps,
            per_device_train_batch_size=batch,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
            train_dataset=examples(tokenizer, steps * batch, tokens),
            optimizer_cls_and_kwargs=(torch.optim.AdamW, {"params": groups, "weight_decay": 0.0, "fused": True}),
        )
        seconds = trainer.train().metrics["train_runtime"]
    losses = torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
    return losses, torch.stack([sink.detach().cpu() for sink in sinks]), seconds


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.finetune", description=__doc__)
    for name, default in (("steps", 20), ("batch", 2), ("tokens", 256)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="default: %(default)s")
    parser.add_argument("--output", type=Path, metavar="FILE", help="also save the figures as JSON")
    args = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        trained.save_as_granite_swa(trained.download(), folder := Path(scratch))
        ours, stock = (finetune(folder, fused, args.steps, args.batch, args.tokens) for fused in (True, False))
    figures = {
        "command": shlex.join(["python", "-m", "bench.finetune", *arguments]),
        "weights": trained.SOURCE,
        "dtype": "float32",
        **machine.describe("cuda" if torch.cuda.is_available() else "cpu"),
        "losses": [round(loss, 6) for loss in ours[0].tolist()],
        "eager_losses": [round(loss, 6) for loss in stock[0].tolist()],
        "largest_loss_difference": (ours[0] - stock[0]).abs().max().item(),
        "rms_sink": ours[1].square().mean().sqrt().item(),
        "largest_sink_difference": (ours[1] - stock[1]).abs().max().item(),
        "seconds": ours[2],
        "eager_seconds": stock[2],
    }
    print_figures(figures, args.output)


if __name__ == "__main__":
    main(sys.argv[1:])
